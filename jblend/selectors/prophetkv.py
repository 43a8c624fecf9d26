"""ProphetKV (arXiv 2602.02579)."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jblend.selectors.base import Evidence, Needs, Selector


@dataclass(frozen=True)
class ProphetKV(Selector):
    """Recompute what the question attends to, averaged over all layers. From ProphetKV (arXiv 2602.02579).

    The question runs through the whole model first, and sees every cached chunk token on its way.

    Args:
        ratio: The share of chunk tokens to recompute.
    """

    def needs(self) -> Needs:
        return Needs(attention="all")

    def score(self, evidence: Evidence) -> Float[np.ndarray, " chunk_tokens"]:
        return evidence.attention
