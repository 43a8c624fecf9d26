"""Qwen3-MoE: a Qwen3 whose MLPs are mixtures of experts, and whose window is the same in every layer."""

from typing import Any

from jblend.config.family import Family, attention_biases, experts, window_in_every_layer
from jblend.config.fields import ConfigFields
from jblend.errors import JblendError


def options(fields: ConfigFields) -> dict[str, Any]:
    for name, only_value in (("mlp_only_layers", []), ("decoder_sparse_step", 1)):
        if fields.get(name, only_value) != only_value:
            cause = f"{name} in config.json is {fields.get(name)!r}"
            raise JblendError(f"dense layers among layers of experts are not supported ({cause})")
    own = {"qk_norm": True, "intermediate": fields.size("moe_intermediate_size")}
    return attention_biases(fields) | experts(fields, renormalize=fields.flag("norm_topk_prob")) | own


def windows(fields: ConfigFields) -> list[int | None]:
    return window_in_every_layer(fields) if fields.flag("use_sliding_window") else [None] * fields.layers


FAMILY = Family(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    defaults={
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
    },
    options=options,
    windows=windows,
)
