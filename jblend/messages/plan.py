"""What one iteration will do, and what came of it: frozen plain data between the scheduler and a back end.

The ids in a plan are those of sequences. A request is one sequence, and has another for each sample or beam.
"""

from collections import Counter
from dataclasses import dataclass, field
from math import ceil
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Float, Int

from jblend.config.limits import BuildCall
from jblend.hooks import Encoder
from jblend.messages.completion import RowDetail
from jblend.messages.request import Adapter, Chunk, Edit, Sampling
from jblend.profiles import EncodingAdapter
from jblend.store.memory import CacheEntry
from jblend.text.grammar import TokenMask
from jblend.text.prompt import TokenIds

PageTable = Int[np.ndarray, " width"]  # a sequence's page ids, in order of position
DeferralReason = Literal["sequence_budget", "token_budget", "kv_capacity", "adapter_slots"]

# What one token of an iteration's budget pays for.
# Placing only copies: a CPU places about 120 tokens in the time that it computes one. This errs on the safe side.
PLACED_TOKENS_PER_BUDGET_TOKEN = 64
# Measuring drift takes a token through one layer and into the next.
DRIFT_TOKENS_PER_BUDGET_TOKEN = 16


def read_only(array: np.ndarray) -> np.ndarray:
    """Return a view that cannot be written through, as every array in a plan is."""
    view = array.view()
    view.setflags(write=False)
    return view


def mean_of_last(rows: int, *counts: int) -> Float[np.ndarray, "counts tokens"]:
    """Return, for each count, the weights over `rows` rows that average the last `count` of them."""
    return np.array([(np.arange(rows) >= rows - count) / max(count, 1) for count in counts], np.float32)


def join_attention(earlier: Any, later: np.ndarray, takes_max: bool) -> np.ndarray:
    """Join what two pieces of one probe measured. `earlier` is 0 before the first."""
    return np.maximum(earlier, later) if takes_max else earlier + later


class Admission(NamedTuple):
    """A waiting sequence starts, or resumes after a preemption, with these pages."""

    sequence_id: int
    pages: PageTable
    num_matched: int  # so many of its first pages are hits in the prefix cache
    num_verified: int  # the cached pages whose tokens were compared with the sequence's
    has_blended_pages: bool = False  # the hits reach past the chunks of an earlier round


@dataclass(frozen=True)
class Build:
    """Make a missing entry of the chunk cache: encode a chunk's KV, or rank its tokens for digests.

    One that is over an iteration's budget is split like a prefill. Until it ends, no other may touch its pages.
    """

    sequence_id: int
    key: bytes  # the chunk's `key` or its `digest_key`
    chunk: Chunk
    pages: PageTable  # scratch space, which may be overwritten
    calls: tuple[BuildCall, ...]  # those that this plan runs
    cost: int  # in tokens of the budget
    earlier_outputs: tuple[Any, ...] = ()  # what the back end returned for each call that earlier plans ran
    is_last: bool = True  # the entry is complete after this plan

    @property
    def is_digest(self) -> bool:
        return self.key != self.chunk.key


class Placement(NamedTuple):
    """Copy a chunk's cached KV into a sequence's pages, and then run CacheBlend's drift pass if that is wanted.

    The pass overwrites what it measures against, so only together are the two harmless to repeat.
    """

    sequence_id: int
    chunk: Chunk
    kv: CacheEntry
    ranking: CacheEntry | None  # says which of its tokens a probe sees
    pages: PageTable
    tokens: Int[np.ndarray, " context"]  # the whole sequence
    drift_positions: Int[np.ndarray, " tokens"]  # the rows of the drift pass; empty if there is none
    edits: tuple[Edit, ...]  # with the features of this chunk's tokens
    is_final: bool  # if not, it is only there for the probe, and is placed again after the selection

    @property
    def cost(self) -> int:
        placing = ceil(len(self.chunk.rows) / PLACED_TOKENS_PER_BUDGET_TOKEN)
        drift_pass = ceil(len(self.drift_positions) / DRIFT_TOKENS_PER_BUDGET_TOKEN)
        return placing + drift_pass


class SamplingMetadata(NamedTuple):
    """What the back end needs to run and sample a sequence's rows, besides their tokens. Only the mask changes."""

    group_id: int  # the request's id, which is not that of its samples or beams
    branch: int  # which of those it is, from 0
    prompt_length: int
    sampling: Sampling
    adapter: Adapter | None
    attention_exponent: float = 1.0
    token_mask: TokenMask | None = None  # the tokens that its grammar allows next


class StepOptions(NamedTuple):
    """What a step can do beyond the plain one, which pays for neither. Each combination has its own executables."""

    by_layer: bool = False  # rows may keep their cached KV in some layers
    reweighs: bool = False  # sequences may have an `attention_exponent`


@dataclass(frozen=True)
class Compute:
    """One piece of a chunked prefill: run these positions of a sequence through the model, and write their KV.

    A blend's recompute is one of these too, whose positions are the selected ones and the question's.
    """

    sequence_id: int
    tokens: Int[np.ndarray, " context"]  # the whole sequence, which is final up to the last of `positions`
    positions: Int[np.ndarray, " tokens"]  # ascending, with gaps where a blend reuses cached KV
    pages: PageTable
    outputs: int  # so many of the last rows yield logits
    sampling_metadata: SamplingMetadata
    scoring: bool  # each of those returns its whole distribution, and samples no token
    # By position, where a row is computed but leaves the cached KV as it is. None if every row writes in every layer.
    keeps_cached: Bool[np.ndarray, "layers context"] | None = None


class Decodes(NamedTuple):
    """The step's first rows: one for each decoding sequence. They are in columns because there are hundreds."""

    sequence_ids: tuple[int, ...] = ()
    tokens: tuple[Int[np.ndarray, " context"], ...] = ()
    positions: tuple[int, ...] = ()
    pages: tuple[PageTable, ...] = ()
    metadata: tuple[SamplingMetadata, ...] = ()


@dataclass(frozen=True)
class Probe:
    """Run the question over the placed chunks, and measure the attention that it pays to each position.

    A question that is over an iteration's budget is split like a prefill, and `join_attention` joins the pieces.
    """

    sequence_id: int
    tokens: Int[np.ndarray, " context"]  # the whole sequence
    all_positions: Int[np.ndarray, " all_tokens"]
    rows: slice  # those of `all_positions` that this plan runs
    num_measured_rows: int  # the attention of so many last rows is averaged
    layers: tuple[int, ...]
    pages: PageTable
    head_weights: Float[np.ndarray, "2 layers heads"] | None  # for the measured rows, and for the ending
    num_ending_rows: int  # with `head_weights`, so many last rows count again
    takes_max: bool  # it reports each layer's maximum over heads and measured rows, in place of one mean
    adapter: Adapter | None

    @property
    def positions(self) -> Int[np.ndarray, " tokens"]:
        return self.all_positions[self.rows]

    @property
    def is_last(self) -> bool:
        return self.rows.stop == len(self.all_positions)

    @property
    def weights(self) -> Float[np.ndarray, "2 tokens"]:
        """The weights over its rows that give the mean of the measured ones, and the mean of the ending."""
        return mean_of_last(len(self.all_positions), self.num_measured_rows, self.num_ending_rows)[:, self.rows]

    @property
    def kind(self) -> tuple[tuple[int, ...], int, bool]:
        """Probes of one kind can share a call."""
        return self.layers, id(self.head_weights), self.takes_max

    @property
    def cost(self) -> int:
        return len(self.positions)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """All that one iteration does. Running a plan twice is harmless."""

    # What the back end does, in this order. The decodes and the computes share one step of the model.
    copies: tuple[tuple[int, int], ...]  # copy-on-write: from a page that samples or beams share, to a new one
    builds: tuple[Build, ...]
    placements: tuple[Placement, ...]
    decodes: Decodes
    computes: tuple[Compute, ...]
    probes: tuple[Probe, ...]
    cost: int  # of all that, in tokens of the budget

    # What the commit changes in the queues, the pool and the chunk cache.
    admitted: tuple[Admission, ...]
    grown: tuple[tuple[int, PageTable], ...]  # a sequence that had run out of slots, and its new page table
    preempted: tuple[int, ...]  # their pages are free only after the commit, so a failed run cannot have touched them
    allocated: tuple[int, ...]  # pages
    evicted: tuple[int, ...]  # those of `allocated` that the prefix cache gives up
    allocation_failures: int
    pinned: tuple[tuple[int, bytes], ...]  # a sequence, and an entry that the chunk cache has or this plan builds

    # Who has to wait.
    loading: bool  # some sequence waits for a chunk from host memory or the store
    deferred: tuple[tuple[int, DeferralReason], ...]
    queued: int  # requests that are due, and were not considered
    starved: int | None  # this sequence's work did not fit beside the decodes, and opens the next plan

    @property
    def sequence_ids(self) -> set[int]:
        """The ids of the sequences that the back end works for."""
        work_by_kind = (self.builds, self.placements, self.computes, self.probes)
        return {work.sequence_id for kind in work_by_kind for work in kind}.union(self.decodes.sequence_ids)

    @property
    def stalled(self) -> bool:
        """Whether no sequence advances. Some may be preempted, so that others can in the next plan."""
        return not (self.cost or self.pinned or self.loading or self.admitted)

    @property
    def idle(self) -> bool:
        """Whether there is nothing to do until a chunk arrives."""
        return self.loading and not (self.cost or self.pinned or self.admitted or self.preempted or self.grown)


@dataclass(frozen=True)
class PlanResult:
    """What a back end returns for a plan. A dict whose keys are ints goes by sequence id.

    Attributes:
        built: The new entries for the chunk cache, by key.
        unfinished_outputs: For a build that goes on in a later plan, what each of its calls so far has returned.
        decoded: The (token, logprob) of each decode, in the plan's order.
        tokens: The (token, logprob) of each compute that reached the end of its sequence.
        distributions: For a compute that scores, the log-probabilities at each output row.
        prompt_logprobs: If asked for, each prompt token's log-probability and the likeliest tokens in its place.
        details: What else was asked of a row that sampled a token.
        attention: What each probe measured. One that takes the maximum has a row for each of its layers.
        drift: What the drift pass measured in the keys and in the values, for each placed chunk.
        seconds: The time of each kind of work: copy, encode, digest, place, drift, step and probe.
    """

    built: dict[bytes, CacheEntry] = field(default_factory=dict)
    unfinished_outputs: list[Any] = field(default_factory=list)
    decoded: list[tuple[int, float]] = field(default_factory=list)
    tokens: dict[int, tuple[int, float]] = field(default_factory=dict)
    distributions: dict[int, list[Float[np.ndarray, " vocabulary"]]] = field(default_factory=dict)
    prompt_logprobs: dict[int, list[tuple[float, dict[int, float] | None]]] = field(default_factory=dict)
    details: dict[int, RowDetail] = field(default_factory=dict)
    attention: dict[int, Float[np.ndarray, "*layers context"]] = field(default_factory=dict)
    drift: dict[int, list[Float[np.ndarray, "2 tokens"]]] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)


class Warmup(NamedTuple):
    """Which executables a back end should compile ahead."""

    tokens: int  # the most in one step
    blends: bool  # chunks will be encoded and placed
    probes: list[tuple[tuple[int, ...], bool]]  # each kind's layers, and whether it takes the maximum
    digests: bool
    drifts: bool
    edits: list[tuple[Edit, ...]]  # those of each kind of placement, with no rows of features
    encoders: list[tuple[Encoder, TokenIds]]  # each with its preamble
    encoding_adapters: list[EncodingAdapter | None]  # those that the engine's own encoding may run with
    step_options: StepOptions  # each that some request may need


class Backend(Protocol):
    """Carries out plans. It owns bytes, padding and executables, and knows nothing of queues.

    After any error but `EngineDeadError`, it can go on.
    """

    @property
    def counts(self) -> Counter[str]:
        """Its share of the engine's statistics."""

    def run(self, plan: Plan) -> PlanResult: ...

    def warmup(self, wanted: Warmup) -> None: ...
