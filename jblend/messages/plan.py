"""What one iteration will do, and what came of it: frozen plain data between the scheduler and a back end."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

import numpy as np
from jaxtyping import Float, Int

from jblend.messages.completion import RowDetail
from jblend.messages.request import Adapter, Chunk, Sampling
from jblend.profiles import Learned
from jblend.store.memory import Entry

PageTable = Int[np.ndarray, " width"]
DeferralReason = Literal["sequence_budget", "token_budget", "kv_capacity", "adapter_slots"]

# Placing only copies: a CPU places about 120 tokens in the time that it computes one. This errs on the safe side.
PLACED_FOR_A_TOKEN = 64
# Measuring drift takes a token through one layer and into the next.
DRIFTS_FOR_A_TOKEN = 16


def read_only(array: np.ndarray) -> np.ndarray:
    """A view that cannot be written through, as every array in a plan is."""
    view = array.view()
    view.setflags(write=False)
    return view


def mean_of_last(rows: int, *counts: int) -> Float[np.ndarray, "counts tokens"]:
    """For each count, the weights that average so many last rows."""
    return np.array([(np.arange(rows) >= rows - count) / max(count, 1) for count in counts], np.float32)


class Admission(NamedTuple):
    """A request starts or resumes. The first `matched` of its pages are hits in the prefix cache."""

    request: int
    pages: PageTable
    matched: int
    verified: int  # the cached pages whose tokens were compared with the request's


@dataclass(frozen=True)
class Build:
    """Make a missing cache entry: a chunk's KV, or the ranking behind its digests. `pages` may be overwritten."""

    request: int
    key: bytes
    chunk: Chunk
    pages: PageTable

    @property
    def is_digest(self) -> bool:
        return self.key != self.chunk.key

    @property
    def cost(self) -> int:
        return len(self.chunk.ids) * (2 if self.is_digest else 1)


class Placement(NamedTuple):
    """With the chunk in place, the positions `drift_positions` of `tokens` go through the drift pass.

    The pass overwrites what it measures against, so only together are the two harmless to repeat.
    """

    request: int
    chunk: Chunk
    kv: Entry
    ranking: Entry | None
    pages: PageTable
    tokens: Int[np.ndarray, " context"]
    drift_positions: Int[np.ndarray, " tokens"]
    learned: Learned | None  # its correction is added, by the chunk's `features`
    features: Float[np.ndarray, "chunk_tokens features"] | None
    final: bool  # if not it is there for the probe, and is placed again after the selection

    @property
    def cost(self) -> int:
        return -(-len(self.chunk.ids) // PLACED_FOR_A_TOKEN) - (-len(self.drift_positions) // DRIFTS_FOR_A_TOKEN)


class SamplingMetadata(NamedTuple):
    """What a sequence's rows need besides their tokens. It never changes."""

    group_id: int  # the request's id, which is not that of its samples or beams
    branch: int
    prompt_length: int
    sampling: Sampling
    adapter: Adapter | None


@dataclass(frozen=True)
class Compute:
    """Rows of the step. The last `outputs` of them yield a token, or when `scoring` a whole distribution.

    `tokens` is the whole sequence, and is final up to the last of `positions`.
    """

    request: int
    tokens: Int[np.ndarray, " context"]
    positions: Int[np.ndarray, " tokens"]
    pages: PageTable
    outputs: int
    sampling_metadata: SamplingMetadata
    scoring: bool


class Decodes(NamedTuple):
    """The step's first rows, one a request, each yielding a token. They are in columns because there are hundreds."""

    requests: tuple[int, ...] = ()
    tokens: tuple[Int[np.ndarray, " context"], ...] = ()
    positions: tuple[int, ...] = ()
    pages: tuple[PageTable, ...] = ()
    metadata: tuple[SamplingMetadata, ...] = ()


@dataclass(frozen=True)
class Probe:
    """Run these positions of the sequence `tokens`, and measure the attention of the last `counted` of them.

    With `learned` its heads are weighted, and the last `ending` rows count again by weights of their own.
    """

    request: int
    tokens: Int[np.ndarray, " context"]
    positions: Int[np.ndarray, " tokens"]
    counted: int
    layers: tuple[int, ...]
    pages: PageTable
    learned: Learned | None
    ending: int
    adapter: Adapter | None

    @property
    def weights(self) -> Float[np.ndarray, "2 tokens"]:
        return mean_of_last(len(self.positions), self.counted, self.ending)

    @property
    def kind(self) -> tuple[tuple[int, ...], int]:
        """Probes of one kind can share a call."""
        return self.layers, id(self.learned)

    @property
    def cost(self) -> int:
        return len(self.positions)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A back end does copies, builds, placements, a step and probes, in that order. Doing a plan twice is harmless."""

    copies: tuple[tuple[int, int], ...]  # from a page that branches share, to one's own
    builds: tuple[Build, ...]
    placements: tuple[Placement, ...]
    decodes: Decodes
    computes: tuple[Compute, ...]
    probes: tuple[Probe, ...]
    cost: int  # of all that, in tokens of the budget

    admitted: tuple[Admission, ...]
    grown: tuple[tuple[int, PageTable], ...]  # a sequence, and its page table with room to go on
    preempted: tuple[int, ...]  # their pages are free only after the commit, so a failed run cannot have touched them
    allocated: tuple[int, ...]
    evicted: tuple[int, ...]  # those of `allocated` that the prefix cache gives up
    allocation_failures: int
    pinned: tuple[tuple[int, bytes], ...]  # a request, and an entry that the chunk cache has or this plan builds

    loading: bool  # somebody waits for a lower tier
    deferred: tuple[tuple[int, DeferralReason], ...]
    queued: int  # requests that are due, and were not considered
    starved: int | None  # this request's work did not fit beside the decodes, and opens the next plan

    @property
    def requests(self) -> set[int]:
        """Those that the back end works for."""
        work = self.builds, self.placements, self.computes, self.probes
        return {each.request for kind in work for each in kind}.union(self.decodes.requests)

    @property
    def stalled(self) -> bool:
        """Nobody moves on, though somebody may be paused so that others can."""
        return not (self.cost or self.pinned or self.loading or self.admitted)

    @property
    def idle(self) -> bool:
        """There is nothing to do until a chunk arrives."""
        return self.loading and not (self.cost or self.pinned or self.admitted or self.preempted or self.grown)


@dataclass(frozen=True)
class PlanResult:
    """`built` goes by key, `seconds` by phase (copy, encode, digest, place, drift, step, probe), the rest by id."""

    built: dict[bytes, Entry] = field(default_factory=dict)
    decoded: list[tuple[int, float]] = field(default_factory=list)  # as `tokens`, but in the order of the decodes
    tokens: dict[int, tuple[int, float]] = field(default_factory=dict)  # with their log-probabilities
    distributions: dict[int, list[Float[np.ndarray, " vocabulary"]]] = field(default_factory=dict)
    given: dict[int, list[tuple[float, dict[int, float] | None]]] = field(default_factory=dict)  # of prompts' tokens
    details: dict[int, RowDetail] = field(default_factory=dict)
    attention: dict[int, Float[np.ndarray, " context"]] = field(default_factory=dict)
    drift: dict[int, list[Float[np.ndarray, "2 tokens"]]] = field(default_factory=dict)  # of keys and values, by chunk
    seconds: dict[str, float] = field(default_factory=dict)


class Warmup(NamedTuple):
    """What to compile for: steps of up to `tokens` tokens, and the layers of each kind of probe."""

    tokens: int
    blends: bool
    probes: list[tuple[int, ...]]
    digests: bool
    drifts: bool
    learned: Learned | None


class Backend(Protocol):
    """Owns bytes, padding and executables, and knows nothing of queues. After any error but `EngineDeadError`, it can go on."""

    @property
    def counts(self) -> Counter[str]:
        """Its share of the engine's statistics."""

    def run(self, plan: Plan) -> PlanResult: ...

    def warmup(self, wanted: Warmup) -> None: ...
