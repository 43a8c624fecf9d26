"""Our own selector, and the default."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jblend.selectors.base import Evidence, Needs, Selector


@dataclass(frozen=True)
class Calibrated(Selector):
    """Correct each chunk's KV as it is placed, then recompute what the answer will attend to and is still likely wrong.

    The score is the question's attention, with a weight for each head, times the token's staleness. `jblend calibrate`
    learns the correction, the weights and the staleness. For a model without them, this is `QCFuse(ratio, digest=1.0)`.

    Args:
        ratio: The share of chunk tokens to recompute.
    """

    def needs(self) -> Needs:
        return Needs(attention="critical", calibrated=True)

    def score(self, evidence: Evidence) -> Float[np.ndarray, " chunk_tokens"]:
        return evidence.attention * evidence.staleness
