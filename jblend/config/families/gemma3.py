"""Gemma 3's text model: norms on both sides of attention and the MLP, and local layers with a RoPE of their own."""

from typing import Any

from jblend.config.family import Family, Multimodal, attention_biases
from jblend.config.fields import FULL, SLIDING, ConfigFields
from jblend.config.model import Rope
from jblend.config.rope import parse_rope, require_table, rotary_dims
from jblend.config.tensor_names import TensorNames


def windows(fields: ConfigFields) -> list[int | None]:
    period = fields.size("sliding_window_pattern", default=6)
    slides = [(layer + 1) % period != 0 for layer in range(fields.layers)]
    return fields.window_sizes(fields.size("sliding_window"), slides)


def rope_of(fields: ConfigFields, layer_type: str) -> Rope:
    """Read the RoPE of one type of layer. transformers 4 has its theta at the top level, and scales only the global."""
    table = require_table(require_table(fields.get("rope_parameters")).get(layer_type))
    if layer_type == FULL:
        table |= require_table(fields.get("rope_scaling"))
    else:
        table.setdefault("rope_theta", fields.get("rope_local_base_freq", 1e4))
    return parse_rope(fields, table, rotary_dims(fields, table, may_be_partial=False))


def options(fields: ConfigFields) -> dict[str, Any]:
    global_rope = rope_of(fields, FULL)
    local_rope = rope_of(fields, SLIDING)
    return attention_biases(fields) | {
        "rope": global_rope,
        "layer_ropes": tuple(local_rope if size else global_rope for size in windows(fields)),
        "qk_norm": True,
        "output_norms": True,
        "norm_offset": 1.0,
        "activation": "gelu_tanh",
        "embedding_multiplier": fields.size("hidden_size") ** 0.5,
        "query_multiplier": (fields.head_dim / fields.positive("query_pre_attn_scalar")) ** 0.5,
        "overflows_float16": True,
    }


FAMILY = Family(
    "gemma3_text",
    "Gemma3ForCausalLM",
    multimodal=Multimodal("gemma3", "Gemma3ForConditionalGeneration"),
    defaults={  # a multimodal config leaves out every field that has its default
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    },
    options=options,
    windows=windows,
    tensor_names=TensorNames(
        mlp_norm="pre_feedforward_layernorm",
        renamed=(("language_model.", ""), ("model.language_model.", "model.")),
        skipped=("vision_tower.", "multi_modal_projector.", "model.vision_tower.", "model.multi_modal_projector."),
    ),
    only_values={
        "hidden_activation": "gelu_pytorch_tanh",
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
        "use_bidirectional_attention": False,
    },
)
