"""The selector of FusionRAG (arXiv 2601.12904)."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jblend.selectors.base import Evidence, Needs, Selector


@dataclass(frozen=True)
class FusionRAG(Selector):
    """Recompute what the question attends to at the last layer. From FusionRAG (arXiv 2601.12904).

    The question reaches that layer without seeing any chunk. The paper's encoding behind related chunks is left out.

    Args:
        ratio: The share of chunk tokens to recompute.
    """

    def needs(self) -> Needs:
        return Needs(attention="last", digest=0.0)

    def score(self, evidence: Evidence) -> Float[np.ndarray, " chunk_tokens"]:
        return evidence.attention
