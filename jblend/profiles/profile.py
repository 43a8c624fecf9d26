"""A model's profile: its critical layers, and what calibration has learned about it."""

import hashlib
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jblend.host.hashing import ids_to_bytes
from jblend.profiles.adapter import EncodingAdapter
from jblend.text.prompt import TokenIds

ENDING_TOKENS = 2  # the prompt's last tokens look where the answer will, so their queries get weights of their own


class KVMap(NamedTuple):
    """A low-rank linear map from a token's cached keys and values to their error, in each layer.

    There is one for a chunk that opens the prompt, and one for a later chunk.
    """

    down: Float[np.ndarray, "layers places rank 2 kv_heads head_dim"]
    up: Float[np.ndarray, "layers places rank 2 kv_heads head_dim"]


@dataclass(frozen=True, eq=False)
class Learned:
    """What `jblend calibrate` learned. It holds only for one model's weights and one preamble."""

    preamble: str  # its `preamble_hash`
    layers: tuple[int, ...]  # to probe, ascending
    heads: Float[np.ndarray, "2 probed_layers heads"]  # weights for the whole question, then for its `ENDING_TOKENS`
    staleness: Float[np.ndarray, " features"]  # a token's staleness is exp(its features @ this)
    # A token's features @ this is added to its cached keys (before RoPE) and values.
    correction: Float[np.ndarray, "layers features 2 kv_heads head_dim"]
    kv_map: KVMap | None = None  # what it predicts is added too


@dataclass(frozen=True)
class Profile:
    """What selectors know about a model, and how its chunks are best encoded."""

    critical_layers: tuple[int, ...]  # where the question's attention best shows what to recompute; best first
    learned: Learned | None = None
    # What was learned holds with it and without, so an engine may replace it by that of its store.
    adapter: EncodingAdapter | None = None

    def for_preamble(self, preamble: TokenIds) -> "Profile":
        """Return this profile, but without what it has learned if that was behind another preamble."""
        name = preamble_hash(preamble)
        learned = self.learned if self.learned and self.learned.preamble == name else None
        adapter = self.adapter if self.adapter and self.adapter.preamble == name else None
        return replace(self, learned=learned, adapter=adapter)

    @property
    def fingerprint(self) -> str:
        """A short hash of the layers and the learned arrays, which tells profiles apart."""
        digest = hashlib.sha256(ids_to_bytes(self.critical_layers))
        learned = self.learned
        if learned:
            arrays = np.array(learned.layers, "<u4"), learned.heads, learned.staleness, learned.correction
            for array in (*arrays, *(learned.kv_map or ())):
                digest.update(array.tobytes())
        if self.adapter:
            digest.update(self.adapter.key)
        return digest.hexdigest()[:16]


def even_heads(picked: int, heads: int) -> Float[np.ndarray, "2 picked heads"]:
    """Return the published methods' `Learned.heads` for `picked` layers: all alike, and nothing more for the ending."""
    return np.stack([np.ones((picked, heads), np.float32), np.zeros((picked, heads), np.float32)])


def preamble_hash(preamble: TokenIds) -> str:
    """Return the hash by which a profile names the preamble that it was learned behind."""
    return hashlib.sha256(ids_to_bytes(preamble)).hexdigest()
