"""APE (arXiv 2502.05431)."""

from dataclasses import dataclass
from typing import Any

from jblend import errors
from jblend.hooks import Encoder, Place, Transform


@dataclass(frozen=True)
class APE(Encoder, Transform):
    """Encode each chunk behind the prompt's own prefix, and sharpen attention to it."""

    temperature: float = 0.9

    def __post_init__(self) -> None:
        errors.require_positive("temperature", self.temperature)

    def preamble(self) -> str:
        return "prefix"

    def apply(self, keys: Any, values: Any, place: Place) -> tuple[Any, Any]:
        return keys / self.temperature, values
