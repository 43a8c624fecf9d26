"""Qwen2 and Qwen2.5: biases on queries, keys and values, and windows by layer."""

from jblend.config.family import Family
from jblend.config.fields import ConfigFields


def windows(fields: ConfigFields) -> list[int | None]:
    """With `use_sliding_window`, give a window to the layers from `max_window_layers` on."""
    if not fields.get("use_sliding_window"):
        return fields.window_sizes(None, [False] * fields.layers)
    first = 0 if fields.get("layer_types") else fields.size("max_window_layers", least=0)
    slides = [layer >= first for layer in range(fields.layers)]
    return fields.window_sizes(fields.optional_size("sliding_window"), slides)


FAMILY = Family(
    "qwen2",
    "Qwen2ForCausalLM",
    defaults={
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "max_window_layers": 28,
    },
    options=lambda fields: {"attention_bias": True},
    windows=windows,
)
