"""What a family of models is: a description of its config.json and its tensors, for the one layer body."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jblend import errors
from jblend.config.fields import ConfigFields
from jblend.config.model import Experts
from jblend.config.tensor_names import TensorNames

MAX_EXPERTS = 1024


class Multimodal(NamedTuple):
    """A larger model that holds the family's text model, with its fields under `text_config`."""

    model_type: str
    architecture: str


@dataclass(frozen=True)
class Family:
    """How one architecture differs from Llama. Each file in `jblend/config/families` has one, as `FAMILY`.

    Attributes:
        model_type: As in config.json.
        architecture: The class in transformers that it computes the same as.
        defaults: What transformers assumes for an absent field, where that differs from Llama's.
        options: Returns the fields of `ModelConfig` that the family sets. They replace those that all families share.
        windows: Returns the size of each layer's sliding window, or None where it has full attention.
        tensor_names: What its checkpoints call their tensors.
        only_values: Fields of config.json with the one value that the layer body has. Any other is refused.
        partial_rope: Whether it follows `partial_rotary_factor`. If not, that must be 1.
        rope_aliases: Other names that its configs have for a type of RoPE.
        multimodal: The larger model whose checkpoints it is also read from.
    """

    model_type: str
    architecture: str
    defaults: Mapping[str, Any] = field(default_factory=dict)
    options: Callable[[ConfigFields], dict[str, Any]] = lambda fields: {}
    windows: Callable[[ConfigFields], Sequence[int | None]] = lambda fields: [None] * fields.layers
    tensor_names: TensorNames = field(default_factory=TensorNames)
    only_values: Mapping[str, Any] = field(default_factory=lambda: {"hidden_act": "silu", "rope_interleaved": False})
    partial_rope: bool = False
    rope_aliases: Mapping[str, str] = field(default_factory=dict)
    multimodal: Multimodal | None = None


def attention_biases(fields: ConfigFields) -> dict[str, Any]:
    """Return the options for `attention_bias`, which puts a bias on all four of attention's projections."""
    return dict.fromkeys(("attention_bias", "out_bias"), fields.flag("attention_bias"))


def all_biases(fields: ConfigFields) -> dict[str, Any]:
    """Return the options for `attention_bias` and `mlp_bias`."""
    return attention_biases(fields) | {"mlp_bias": fields.flag("mlp_bias")}


def experts(fields: ConfigFields, renormalize: bool) -> dict[str, Any]:
    """Return the option for a mixture of experts in every layer. transformers has two names for their count."""
    name = "num_local_experts" if fields.get("num_experts") is None else "num_experts"
    count = errors.require_int(f"{name} in config.json", fields.get(name), 1, MAX_EXPERTS)
    active = errors.require_int("num_experts_per_tok in config.json", fields.get("num_experts_per_tok"), 1, count)
    return {"experts": Experts(count, active, renormalize)}


def window_in_every_layer(fields: ConfigFields) -> list[int | None]:
    """Give all layers the config's `sliding_window`, if it has one."""
    return fields.window_sizes(fields.optional_size("sliding_window"), [True] * fields.layers)
