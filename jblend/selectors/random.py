"""The random baseline."""

import zlib
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jblend import errors
from jblend.selectors.base import Evidence, Selector


@dataclass(frozen=True)
class Random(Selector):
    """Recompute tokens at random, as the control that other selectors are measured against.

    Args:
        ratio: The share of chunk tokens to recompute.
        seed: The draw follows from this and the chunks' tokens, so it repeats only when both do.
    """

    seed: int = 0

    def __post_init__(self) -> None:
        errors.require_int("seed", self.seed)
        super().__post_init__()

    def score(self, evidence: Evidence) -> Float[np.ndarray, " chunk_tokens"]:
        chunks_hash = zlib.crc32(evidence.token_ids.astype("<u4").tobytes())
        return np.random.default_rng([chunks_hash, self.seed]).random(len(evidence.token_ids))
