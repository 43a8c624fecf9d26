"""The control."""

import zlib
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jblend import errors
from jblend.selectors.base import Evidence, Selector


@dataclass(frozen=True)
class Random(Selector):
    """Recompute tokens at random. The draw follows from `seed` and the chunks, so it repeats only with both."""

    seed: int = 0

    def __post_init__(self) -> None:
        errors.require_int("seed", self.seed)
        super().__post_init__()

    def score(self, evidence: Evidence) -> Float[np.ndarray, " chunk_tokens"]:
        chunks = zlib.crc32(evidence.token_ids.astype("<u4").tobytes())
        return np.random.default_rng([chunks, self.seed]).random(len(evidence.token_ids))
