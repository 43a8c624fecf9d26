"""SmolLM3: a Llama in which some layers have no RoPE."""

from typing import Any

from jblend import errors
from jblend.config.family import Family, all_biases
from jblend.config.fields import ConfigFields
from jblend.config.rope import parse_rope, rope_table


def has_rope(fields: ConfigFields) -> list[bool]:
    """Say which layers have RoPE. Despite its name, `no_rope_layers` is 1 at those that do."""
    interval = fields.size("no_rope_layer_interval", default=4)
    flags = fields.by_layer("no_rope_layers", [(layer + 1) % interval != 0 for layer in range(fields.layers)])
    if any(flag not in (0, 1) for flag in flags):
        raise errors.invalid_value("no_rope_layers in config.json", "a 0 or a 1 for each layer", flags)
    return [bool(flag) for flag in flags]


def options(fields: ConfigFields) -> dict[str, Any]:
    rope = parse_rope(fields, rope_table(fields), fields.head_dim)
    return all_biases(fields) | {"layer_ropes": tuple(rope if each else None for each in has_rope(fields))}


def windows(fields: ConfigFields) -> list[int | None]:
    slides = [fields.flag("use_sliding_window") and not each for each in has_rope(fields)]
    return fields.window_sizes(fields.optional_size("sliding_window"), slides)


FAMILY = Family(
    "smollm3",
    "SmolLM3ForCausalLM",
    defaults={
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    },
    options=options,
    windows=windows,
)
