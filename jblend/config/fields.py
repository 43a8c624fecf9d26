"""Read the fields of a config.json, each checked and named in its error."""

from collections.abc import Sequence
from typing import Any

from jblend import errors
from jblend.config.model import per_layer

MAX_LAYERS = 1024
FULL = "full_attention"  # the two values of `layer_types` that the layer body has
SLIDING = "sliding_attention"


class ConfigFields:
    """A config.json, over its family's defaults. A field that is null counts as absent."""

    def __init__(self, raw: dict[str, Any]) -> None:
        self.raw = raw

    def get(self, name: str, default: Any = None) -> Any:
        """Return a field unchecked."""
        return default if self.raw.get(name) is None else self.raw[name]

    def size(self, name: str, default: int | None = None, least: int = 1) -> int:
        return errors.require_int(f"{name} in config.json", self.get(name, default), least)

    def optional_size(self, name: str) -> int | None:
        return None if self.get(name) is None else self.size(name)

    def flag(self, name: str) -> bool:
        return errors.require_bool(f"{name} in config.json", self.get(name) or False)

    def positive(self, name: str, default: float | None = None) -> float:
        return errors.require_positive(f"{name} in config.json", self.get(name, default))

    def by_layer(self, name: str, default: Sequence[Any]) -> tuple[Any, ...]:
        """Return a field that has a value for each layer. The values are unchecked."""
        return per_layer(f"{name} in config.json", self.get(name, default), self.layers)

    @property
    def layers(self) -> int:
        return errors.require_int("num_hidden_layers in config.json", self.get("num_hidden_layers"), 1, MAX_LAYERS)

    @property
    def head_dim(self) -> int:
        return self.size("head_dim", default=self.size("hidden_size") // self.size("num_attention_heads"))

    def window_sizes(self, size: int | None, slides: Sequence[bool]) -> list[int | None]:
        """Return each layer's window by `layer_types`. Without that field, the layers that `slides` marks have one."""
        layer_types = self.by_layer("layer_types", [SLIDING if size and each else FULL for each in slides])
        errors.require_known("layer type", layer_types, [FULL, SLIDING] if size else [FULL])
        return [size if layer_type == SLIDING else None for layer_type in layer_types]
