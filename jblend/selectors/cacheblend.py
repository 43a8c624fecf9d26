"""CacheBlend (EuroSys 2025)."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jblend import errors
from jblend.selectors.base import Evidence, Needs, Selector


@dataclass(frozen=True)
class CacheBlend(Selector):
    """Recompute the tokens whose cached KV is furthest from fresh KV at layer 1. From CacheBlend (EuroSys 2025).

    It runs layer 0 on every chunk token to measure that, and keeps the fresh KV of layer 1. The question plays no part.

    Args:
        ratio: The share of chunk tokens to recompute.
        by: "values" or "keys": which of the two the squared distance is taken of.
    """

    by: str = "values"

    def __post_init__(self) -> None:
        if self.by not in ("values", "keys"):
            raise errors.invalid_value("by", '"values" or "keys"', self.by)
        super().__post_init__()

    def needs(self) -> Needs:
        return Needs(drift=True)

    def score(self, evidence: Evidence) -> Float[np.ndarray, " chunk_tokens"]:
        return evidence.value_drift if self.by == "values" else evidence.key_drift
