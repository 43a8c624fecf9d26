"""The exact baseline."""

from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float

from jblend.selectors.base import Evidence, Selector


@dataclass(frozen=True)
class FullPrefill(Selector):
    """Compute every token, and neither read nor fill the chunk cache. It takes no arguments.

    This is ordinary prefill, which every other selector approximates. The prefix cache still applies.
    """

    ratio: float = field(default=1.0, init=False, repr=False)

    def score(self, evidence: Evidence) -> Float[np.ndarray, " chunk_tokens"]:
        return np.zeros(len(evidence.chunk))
