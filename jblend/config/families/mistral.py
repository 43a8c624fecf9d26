"""Mistral 7B: a Llama with a sliding window."""

from jblend.config.family import Family, window_in_every_layer

FAMILY = Family(
    "mistral",
    "MistralForCausalLM",
    defaults={"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    windows=window_in_every_layer,
)
