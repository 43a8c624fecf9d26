"""APE (arXiv 2502.05431)."""

from dataclasses import dataclass
from typing import Any

from jblend import errors
from jblend.hooks import Encoder, Place, Transform


@dataclass(frozen=True)
class APE(Encoder, Transform):
    """Encode each chunk behind the prompt's prefix, and rescale attention to the chunks. From APE (arXiv 2502.05431).

    It is an encoder and a transform in one, and recomputes nothing.
    The authors' code also gives all chunks the same positions. Here they follow each other, as in every method.

    Args:
        temperature: Divides the scores of reused keys, so that below 1 attention among them is sharper.
        scale: The log-sum-exp of those scores is multiplied by `scale * temperature`, so that below 1 the chunks
            as a whole get less attention.

    Example:
        engine.generate(prompt, selector=APE(temperature=0.9, scale=0.9))
    """

    temperature: float = 0.9
    scale: float = 0.9

    def __post_init__(self) -> None:
        errors.require_positive("temperature", self.temperature)
        errors.require_positive("scale", self.scale)

    def preamble(self) -> str:
        return "prefix"

    def apply(self, keys: Any, values: Any, place: Place) -> tuple[Any, Any]:
        return keys / self.temperature, values

    def attention_exponent(self) -> float:
        return self.scale * self.temperature
