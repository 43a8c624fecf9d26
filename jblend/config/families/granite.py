"""Granite: a Llama with multipliers on its embeddings, attention scores, residual branches and logits."""

from typing import Any

from jblend.config.family import Family, all_biases
from jblend.config.fields import ConfigFields


def multipliers(fields: ConfigFields) -> dict[str, Any]:
    return {
        "embedding_multiplier": fields.positive("embedding_multiplier", 1),
        "query_multiplier": fields.positive("attention_multiplier", 1) * fields.head_dim**0.5,
        "residual_multiplier": fields.positive("residual_multiplier", 1),
        "logits_multiplier": 1 / fields.positive("logits_scaling", 1),
    }


FAMILY = Family("granite", "GraniteForCausalLM", options=lambda fields: all_biases(fields) | multipliers(fields))
