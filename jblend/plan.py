"""What one iteration will do, and what came of it: frozen plain data between the scheduler and a back end."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from jaxtyping import Float, Int

from jblend.request import Chunk, Sampling
from jblend.store.memory import Entry

Pages = Int[np.ndarray, " width"]

# The digest pass holds a piece twice, and its scratch pages are set aside for good.
LONGEST_DIGEST_PIECE = 2048


@dataclass(frozen=True)
class Build:
    """Make a missing cache entry: a chunk's KV, or the ranking behind its digests. `pages` may be overwritten."""

    request: int
    key: bytes
    chunk: Chunk
    pages: Pages

    @property
    def is_digest(self) -> bool:
        return self.key != self.chunk.key


@dataclass(frozen=True)
class Placement:
    request: int
    chunk: Chunk
    kv: Entry
    ranking: Entry | None
    pages: Pages


@dataclass(frozen=True)
class Compute:
    """Rows of the step. The last `outputs` of them yield a token, or when `scoring` a whole distribution."""

    request: int
    ids: Int[np.ndarray, " tokens"]
    positions: Int[np.ndarray, " tokens"]
    pages: Pages
    outputs: int
    sampling: Sampling
    scoring: bool


@dataclass(frozen=True)
class Probe:
    """Run these rows, and measure the attention of the last `counted` of them."""

    request: int
    ids: Int[np.ndarray, " tokens"]
    positions: Int[np.ndarray, " tokens"]
    counted: int
    layers: tuple[int, ...]
    pages: Pages


@dataclass(frozen=True)
class Plan:
    """A back end does builds, placements, computes and probes in that order. Doing a plan twice is harmless."""

    admitted: tuple[tuple[int, Pages], ...] = ()
    found: tuple[tuple[int, bytes, Entry], ...] = ()  # hits in the chunk cache
    builds: tuple[Build, ...] = ()
    placements: tuple[Placement, ...] = ()
    computes: tuple[Compute, ...] = ()
    probes: tuple[Probe, ...] = ()


@dataclass(frozen=True)
class Result:
    """`built` goes by key, `seconds` by phase (encode, digest, place, step, probe), and the rest by request."""

    built: dict[bytes, Entry] = field(default_factory=dict)
    tokens: dict[int, tuple[int, float]] = field(default_factory=dict)  # with their log-probabilities
    distributions: dict[int, Float[np.ndarray, "outputs vocabulary"]] = field(default_factory=dict)
    attention: dict[int, Float[np.ndarray, " context"]] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)


class Backend(Protocol):
    """Owns bytes, padding and executables, and knows nothing of queues."""

    def run(self, plan: Plan) -> Result: ...
