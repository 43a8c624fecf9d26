"""CacheBlend (EuroSys 2025)."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jblend import errors
from jblend.selectors.base import Evidence, Needs, Selector


@dataclass(frozen=True)
class CacheBlend(Selector):
    """Recompute the tokens whose values, or with `by="keys"` whose keys, are furthest from fresh ones at layer 1."""

    by: str = "values"

    def __post_init__(self) -> None:
        if self.by not in ("values", "keys"):
            raise errors.invalid_value("by", '"values" or "keys"', self.by)
        super().__post_init__()

    def needs(self) -> Needs:
        return Needs(drift=True)

    def score(self, evidence: Evidence) -> Float[np.ndarray, " chunk_tokens"]:
        return evidence.value_drift if self.by == "values" else evidence.key_drift
