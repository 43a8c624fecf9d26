"""EPIC (arXiv 2410.15332)."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from jblend.selectors.base import Evidence, Selector


@dataclass(frozen=True)
class EPIC(Selector):
    """Recompute the first tokens of each chunk. From EPIC (arXiv 2410.15332).

    That is where a chunk encoded alone grows an attention sink. It needs no pass through the model to choose.

    Args:
        ratio: The share of chunk tokens to recompute.
    """

    def score(self, evidence: Evidence) -> Int[np.ndarray, " chunk_tokens"]:
        return -evidence.offset_in_chunk
