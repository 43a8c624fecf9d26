"""ProphetKV (arXiv 2602.02579)."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jblend.selectors.base import Evidence, Needs, Selector


@dataclass(frozen=True)
class ProphetKV(Selector):
    """Recompute what the question attends to, over all layers and the whole cache."""

    def needs(self) -> Needs:
        return Needs(attention="all")

    def score(self, evidence: Evidence) -> Float[np.ndarray, " chunk_tokens"]:
        return evidence.attention
