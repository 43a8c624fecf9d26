"""Read a Hugging Face config.json, as transformers 4 or 5 writes it, into a `ModelConfig`."""

from dataclasses import replace
from typing import Any

from jblend import errors
from jblend.config.families import all_families
from jblend.config.family import Family
from jblend.config.fields import FULL, ConfigFields
from jblend.config.model import ModelConfig
from jblend.config.quantization import parse_quantization
from jblend.config.rope import parse_rope, rope_table, rotary_dims, scaled_context
from jblend.errors import JblendError

# What the layer body lacks, with the fields of config.json that give it away.
MISSING_PARTS = {
    "latent attention": ("kv_lora_rank",),
    "state-space layers": ("mamba_d_state", "ssm_cfg", "ssm_state_size", "state_size"),
    "linear attention": ("linear_conv_kernel_dim",),
}


def parse_hf_config(raw: dict[str, Any], max_model_len: int | None = None) -> ModelConfig:
    """Return the config that a config.json describes. Whatever we would compute wrongly is refused by name.

    A `max_model_len` past the stated context says that the config states the length before RoPE's scaling.
    """
    family = _find_family(raw)
    fields = ConfigFields({**family.defaults, **_text_config(raw, family)})
    for name, only_value in family.only_values.items():
        if fields.get(name, only_value) != only_value:
            raise JblendError(f"{name} {fields.get(name)!r} in config.json is not supported, only {only_value!r}")

    if fields.get("per_layer_config"):
        raise JblendError("per_layer_config in config.json is not supported: all layers must have the same fields")

    config = replace(_shared_fields(fields, family), **family.options(fields))
    config = replace(config, quantization=parse_quantization(raw) or parse_quantization(fields.raw))
    config = replace(config, context=scaled_context(config.context, config.rope, max_model_len))
    return config.windowed(family.windows(fields), sinks=0)


def _shared_fields(fields: ConfigFields, family: Family) -> ModelConfig:
    """Read what all families spell alike. The result is a Llama without biases or windows."""
    heads = fields.size("num_attention_heads")
    kv_heads = fields.size("num_key_value_heads", default=heads)
    head_dim = fields.head_dim
    if heads % kv_heads or head_dim % 2:
        raise JblendError(
            f"config.json has {heads} heads of size {head_dim} over {kv_heads} KV heads; the size must be even and "
            "the heads must divide evenly"
        )
    table = rope_table(fields)
    rotated = rotary_dims(fields, table, family.partial_rope)
    return ModelConfig(
        vocabulary=fields.size("vocab_size"),
        hidden=fields.size("hidden_size"),
        intermediate=fields.size("intermediate_size"),
        layers=fields.layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        context=fields.size("max_position_embeddings", default=2048),
        norm_epsilon=errors.require_finite("rms_norm_eps in config.json", fields.raw.get("rms_norm_eps", 1e-6), 0),
        rope=parse_rope(fields, table, rotated, family.rope_aliases),
        tied=fields.flag("tie_word_embeddings"),
        attention_bias=False,
        out_bias=False,
        mlp_bias=False,
        qk_norm=False,
        windows=(),
        unrotated_dims=head_dim - rotated,
        tensor_names=family.tensor_names,
    )


def _find_family(raw: dict[str, Any]) -> Family:
    """Return the family of a config.json, or refuse it, naming what the layer body lacks if that is plain."""
    architectures = raw.get("architectures")
    supported = []
    for family in all_families():
        for each in (family, family.multimodal) if family.multimodal else (family,):
            if raw.get("model_type") == each.model_type and (not architectures or architectures == [each.architecture]):
                return family
            supported.append(each.architecture)
    inner = raw.get("text_config")
    stated = raw | inner if isinstance(inner, dict) else raw
    missing = [part for part, names in MISSING_PARTS.items() if any(stated.get(name) for name in names)]
    layer_types = stated.get("layer_types")
    if layer_types and isinstance(layer_types, list) and all(each in ("attention", FULL) for each in layer_types):
        missing = [part for part in missing if part == "latent attention"]  # dense Granite 4 states unused sizes
    reason = f", which has {' and '.join(missing)}," if missing else ""
    name = architectures or raw.get("model_type")
    raise JblendError(f"the architecture {name}{reason} is not supported; jblend runs {', '.join(supported)}")


def _text_config(raw: dict[str, Any], family: Family) -> dict[str, Any]:
    """Return the text model's fields. In a multimodal config, only whether the head is tied comes from outside them."""
    if raw["model_type"] == family.model_type:
        return raw
    inner = raw.get("text_config") or {}
    if not isinstance(inner, dict):
        raise errors.invalid_value("text_config in config.json", "an object", inner)
    return inner | {name: raw[name] for name in ("tie_word_embeddings",) if raw.get(name) is not None}
