"""Qwen3: a norm on each head's queries and keys, and Qwen2's windows."""

from jblend.config.families import qwen2
from jblend.config.family import Family, attention_biases

FAMILY = Family(
    "qwen3",
    "Qwen3ForCausalLM",
    defaults={**qwen2.FAMILY.defaults, "head_dim": 128},
    options=lambda fields: attention_biases(fields) | {"qk_norm": True},
    windows=qwen2.windows,
)
