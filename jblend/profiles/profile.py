"""A profile in memory."""

import hashlib
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float

from jblend.host.hashing import ids_to_bytes
from jblend.text.prompt import TokenIds

ENDING_TOKENS = 2  # the prompt's last tokens look where the answer will, so their queries get weights of their own


@dataclass(frozen=True, eq=False)
class Learned:
    """It holds for one model's weights and one preamble. `heads` weighs the whole question, then its ending."""

    preamble: str  # a hash
    layers: tuple[int, ...]
    heads: Float[np.ndarray, "2 picked heads"]
    staleness: Float[np.ndarray, " features"]  # as logarithms
    correction: Float[np.ndarray, "layers features 2 kv_heads head_dim"]  # of keys before RoPE, and of values


@dataclass(frozen=True)
class Profile:
    critical_layers: tuple[int, ...]
    learned: Learned | None = None

    def for_preamble(self, preamble: TokenIds) -> "Profile":
        """Without what was learned behind another preamble."""
        fits = self.learned is not None and self.learned.preamble == preamble_hash(preamble)
        return self if fits else replace(self, learned=None)

    @property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(ids_to_bytes(self.critical_layers))
        if learned := self.learned:
            for part in (np.array(learned.layers, "<u4"), learned.heads, learned.staleness, learned.correction):
                digest.update(part.tobytes())
        return digest.hexdigest()[:16]


def even_heads(picked: int, heads: int) -> Float[np.ndarray, "2 picked heads"]:
    """The weights of the published methods: every head alike, and nothing more for the ending."""
    return np.stack([np.ones((picked, heads), np.float32), np.zeros((picked, heads), np.float32)])


def preamble_hash(preamble: TokenIds) -> str:
    return hashlib.sha256(ids_to_bytes(preamble)).hexdigest()
