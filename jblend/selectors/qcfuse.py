"""QCFuse (arXiv 2606.05875)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jblend import errors
from jblend.selectors.base import Evidence, Needs, Selector


@dataclass(frozen=True)
class QCFuse(Selector):
    """Recompute what the question attends to at a few critical layers, probing through a digest of each chunk.

    `digest=1.0` probes the whole cache, and needs no digest. Without `layers`, the model's profile names them.
    """

    digest: float = 0.1
    layers: Sequence[int] | None = None

    def __post_init__(self) -> None:
        if self.layers is not None:
            object.__setattr__(self, "layers", errors.require_list("layers", self.layers, "numbers"))
        super().__post_init__()

    def needs(self) -> Needs:
        return Needs(attention="critical" if self.layers is None else self.layers, digest=self.digest)

    def score(self, evidence: Evidence) -> Float[np.ndarray, " chunk_tokens"]:
        return evidence.attention
