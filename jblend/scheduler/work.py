"""Fill one iteration's token budget, a sequence at a time. No sequence changes."""

from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from jblend.messages.plan import Build, Compute, Decodes, PageTable, Placement, Probe, read_only
from jblend.messages.request import Chunk
from jblend.profiles import ENDING_TOKENS
from jblend.scheduler.kv_state import EMPTY
from jblend.scheduler.phase import Phase
from jblend.scheduler.sequence import Sequence
from jblend.scheduler.state import State
from jblend.store.memory import CacheEntry

Indivisible = TypeVar("Indivisible", Build, Placement, Probe)


class ReadyChunk(NamedTuple):
    """A chunk that can be placed now, with the cache entries that it takes."""

    chunk: Chunk
    kv: CacheEntry
    ranking: CacheEntry | None
    is_final: bool  # not if it, or a chunk before it, is only an outline


class Work:
    """The back end's work in a plan that is being made.

    A prefill is split to fit. A build or a probe is split only if it is over the whole budget, and a build only
    between its calls. A placement never is. What cannot be split, and does not fit, needs an empty plan.
    A sequence's `phase`, `pages` and `pending` are passed beside it, since this very plan may admit it or add a page.
    """

    def __init__(self, state: State, is_alone: bool) -> None:
        limits = state.limits
        self._limits = limits
        self._cache = state.cache
        self._unfinished_build = state.unfinished_build
        self._scratch_is_taken = False  # by a build of this plan that spans iterations
        self._is_alone = is_alone  # just one request is running or has arrived
        self.budget = limits.max_batched_tokens
        self.cost = 0
        self.builds: list[Build] = []
        self.placements: list[Placement] = []
        self.computes: list[Compute] = []
        self.probes: list[Probe] = []
        self.pinned: dict[tuple[int, bytes], None] = {}  # (sequence id, key), in order
        self.loading = False
        self._decoding: list[Sequence] = []
        self._keys_being_built: set[bytes] = set()
        self._output_rows_left = limits.max_outputs

    @property
    def budget_left(self) -> int:
        return max(self.budget - self.cost, 0)

    def add_decodes(self, sequences: list[Sequence]) -> list[Sequence]:
        """Add a row each for as many as fit, and return the rest."""
        count = min(len(sequences), self.budget_left, self._output_rows_left)
        self._decoding += sequences[:count]
        self.cost += count
        self._output_rows_left -= count
        return sequences[count:]

    def decodes(self, grown: dict[int, PageTable]) -> Decodes:
        """Return the decode rows. `grown` has the page tables that this plan has changed."""
        decoding = self._decoding
        return Decodes(
            sequence_ids=tuple([sequence.id for sequence in decoding]),
            tokens=tuple([sequence.tokens.ids for sequence in decoding]),
            positions=tuple([sequence.tokens.last_position for sequence in decoding]),
            pages=tuple([grown.get(sequence.id, sequence.kv.pages) for sequence in decoding]),
            metadata=tuple([sequence.sampling_metadata for sequence in decoding]),
        )

    def advance(self, sequence: Sequence, phase: Phase, pages: PageTable, pending: np.ndarray) -> bool:
        """Add as much of a sequence's next work as fits. Return False if the budget kept it from doing any."""
        cost_before = self.cost
        fitted = self._add_for_phase(sequence, phase, pages, pending)
        return fitted or self.cost > cost_before

    def is_ready_to_probe(self, phase: Phase, pending: np.ndarray) -> bool:
        """Say whether so little before the chunks is pending that it can ride along with the probe."""
        return phase is Phase.SELECTING and len(pending) <= self._limits.short_prefix

    # The methods below that return a bool return False if the budget refused something.

    def _add_for_phase(self, sequence: Sequence, phase: Phase, pages: PageTable, pending: np.ndarray) -> bool:
        """Add a sequence's next work.

        A blend builds its missing chunks, places them, probes, and then computes the positions that were selected.
        A chunk that this plan builds is placed in a later one.
        """
        if phase is Phase.WAITING_FOR_BEAMS:
            return True
        if phase is Phase.PREFILLING:
            return self._add_compute(sequence, pages, pending)

        unbuilt_keys = self._pin_or_build_chunks(sequence, pages)
        if unbuilt_keys or phase is Phase.ENCODING:
            unfinished = self._unfinished_build
            waits_for_scratch = unfinished is not None and unfinished.sequence_id != sequence.id
            return waits_for_scratch or unbuilt_keys.issubset(self._keys_being_built)
        ready_chunks, first_missing = self._ready_chunks(sequence)
        for ready in ready_chunks:
            if not self._add_indivisible(self.placements, _placement(sequence, ready, pages, pending)):
                return False

        if phase is Phase.PLACING:
            if first_missing:  # recompute goes in ascending position, so what lies before that chunk need not wait
                pending = pending[pending < sequence.blend.round.gap_start(first_missing)]
            return self._add_compute(sequence, pages, pending)

        assert phase is Phase.SELECTING
        if not sequence.blend.needs_probe:  # it selects by the drift that the placements measure
            return True
        if not self.is_ready_to_probe(phase, pending):
            return self._add_compute(sequence, pages, pending)
        if first_missing:
            return True
        probe = _probe(sequence, pages, pending)
        if len(probe.all_positions) > self._limits.max_batched_tokens:
            stop = min(probe.rows.start + (self.budget_left or self._limits.max_batched_tokens), probe.rows.stop)
            probe = replace(probe, rows=slice(probe.rows.start, stop))
        return self._add_indivisible(self.probes, probe)

    def _add_indivisible(self, added: list[Indivisible], work: Indivisible) -> bool:
        if self.cost and work.cost > self.budget_left:
            return False
        added.append(work)
        self.cost += work.cost
        return True

    def _add_compute(self, sequence: Sequence, pages: PageTable, pending: np.ndarray) -> bool:
        """Add the next piece of a chunked prefill: the lowest pending positions that have slots."""
        if not len(pending):  # a parent that is ready to fork, or a blend that waits for a chunk
            return True
        positions = pending[: pending.searchsorted(self._limits.slots_in(len(pages)))]
        max_rows = self.budget_left
        if self._is_alone and len(positions) > max_rows:
            # The odd remainder goes first, where rows have the fewest keys and a half-empty tile wastes the least.
            max_rows = min(max_rows, (len(positions) - 1) % self._limits.max_batched_tokens + 1)
        num_rows_without_output = min(int(positions.searchsorted(sequence.next_output_position)), max_rows)
        positions = positions[: min(max_rows, num_rows_without_output + self._output_rows_left)]
        if not len(positions):
            return False
        compute = Compute(
            sequence_id=sequence.id,
            tokens=sequence.tokens.ids,
            positions=positions,
            pages=pages,
            outputs=len(positions) - num_rows_without_output,
            sampling_metadata=sequence.sampling_metadata,
            scoring=sequence.scoring.is_active,
            keeps_cached=sequence.blend.keeps_cached,
        )
        self.computes.append(compute)
        self.cost += len(positions)
        self._output_rows_left -= compute.outputs
        return True

    def _pin_or_build_chunks(self, sequence: Sequence, pages: PageTable) -> set[bytes]:
        """Pin the entries of the chunks that are not placed yet, and build those that no tier has.

        Return the keys that must be built before the sequence goes on, whether or not the budget had room for them.
        """
        blend = sequence.blend
        # A build takes the pages past the placed chunks for scratch, so it must not come between outlines and a probe.
        # An outline is a chunk's KV with only what a probe reads.
        may_build = blend.selected is not None or blend.num_placed_for_selection == blend.num_placed
        unbuilt_keys = set()
        for chunk in blend.unplaced:
            keys = blend.keys_for(chunk)
            missing_keys = [key for key in keys if blend.find(self._cache, key) is None]
            if self._limits.tiered and any(key not in blend.loaded for key in missing_keys):
                self.loading = True
            elif may_build:
                for key in reversed(missing_keys):  # the ranking first, so that it is stored with the KV
                    unbuilt_keys.add(key)
                    if key not in self._keys_being_built and not self._add_build(sequence, chunk, key, pages):
                        break
            for key in keys:
                if key not in blend.pinned and (key not in missing_keys or key in self._keys_being_built):
                    self.pinned[sequence.id, key] = None
        return unbuilt_keys

    def _add_build(self, sequence: Sequence, chunk: Chunk, key: bytes, pages: PageTable) -> bool:
        """Add a build, or its next calls. Return False if the budget or the scratch pages had no room for any."""
        unfinished = self._unfinished_build
        if self._scratch_is_taken or (unfinished and (unfinished.sequence_id, unfinished.key) != (sequence.id, key)):
            return False
        is_digest = key != chunk.key
        calls = chunk.build_calls(self._limits, is_digest)
        cost = sum(len(call.rows) for call in calls)
        scratch = unfinished.pages if unfinished else self._scratch_pages(pages, sequence.blend.unplaced[0])
        build = Build(sequence.id, key, chunk, scratch, calls, cost)
        if cost > self._limits.max_batched_tokens:
            build = _next_part(build, unfinished.outputs if unfinished else (), self.budget_left)
        if not build.is_last and self.builds:  # the back end runs digests before encodes, so none may share its plan
            return False
        if not self._add_indivisible(self.builds, build):
            return False
        # If this plan fails and runs again, what the earlier calls wrote must still be there.
        self._scratch_is_taken = bool(build.earlier_outputs) or not build.is_last
        if build.is_last:
            self._keys_being_built.add(key)
        return True

    def _scratch_pages(self, pages: PageTable, first_unplaced: Chunk) -> PageTable:
        """Return the pages that a build may overwrite: the pool's scratch pages, and the sequence's blank ones."""
        limits = self._limits
        blank = pages[limits.pages_for(first_unplaced.start) :]
        return read_only(np.concatenate([np.arange(limits.scratch_pages) + limits.pages, blank]))

    def _ready_chunks(self, sequence: Sequence) -> tuple[list[ReadyChunk], Chunk | None]:
        """Return the chunks to place now, and the first that has to wait, if any.

        For a probe an outline will do, and nothing is placed until every chunk has at least that.
        """
        blend = sequence.blend
        chunks = blend.round.chunks
        is_selecting = blend.selected is None
        first = blend.num_placed_for_selection if is_selecting else blend.num_placed
        is_final = first == blend.num_placed
        ready: list[ReadyChunk] = []
        for chunk in chunks[first:]:
            kv = blend.find(self._cache, chunk.key)
            if kv is None:
                is_final = False
                kv = blend.loaded.get(blend.outline_key(chunk)) if is_selecting else None
            ranking_key = chunk.digest_key if blend.needs_rankings else None
            ranking = blend.find(self._cache, ranking_key) if ranking_key else None
            if kv is None or (ranking_key and ranking is None):
                return ([], chunks[0]) if blend.awaits_probe else (ready, chunk)
            ready.append(ReadyChunk(chunk, kv, ranking, is_final))
        return ready, None


def _next_part(whole: Build, earlier_outputs: tuple[object, ...], budget: int) -> Build:
    """Return a build's next call, with as many more of the same pass as fit in the budget."""
    first, *later = whole.calls[len(earlier_outputs) :]
    calls = [first]
    cost = len(first.rows)
    for call in later:
        if call.piece != first.piece or cost + len(call.rows) > budget:
            break
        calls.append(call)
        cost += len(call.rows)
    is_last = calls[-1] == whole.calls[-1]
    return replace(whole, calls=tuple(calls), cost=cost, earlier_outputs=earlier_outputs, is_last=is_last)


def _placement(sequence: Sequence, ready: ReadyChunk, pages: PageTable, pending: np.ndarray) -> Placement:
    request = sequence.request
    chunk = ready.chunk
    own_tokens = slice(chunk.first_token, chunk.first_token + len(chunk.rows))
    return Placement(
        sequence_id=sequence.id,
        chunk=chunk,
        kv=ready.kv,
        ranking=ready.ranking,
        pages=pages,
        tokens=sequence.tokens.ids,
        drift_positions=_drift_positions(sequence, chunk, pending) if request.measures_drift else EMPTY,
        edits=tuple(edit.of_rows(own_tokens) for edit in request.edits),
        is_final=ready.is_final,
    )


def _drift_positions(sequence: Sequence, chunk: Chunk, pending: np.ndarray) -> np.ndarray:
    """Return the rows of a chunk's drift pass. They read all before them, so that goes first if it has no KV yet."""
    round = sequence.blend.round
    prefix = pending[pending < round.start] if chunk is round.chunks[0] else EMPTY
    return read_only(np.concatenate([prefix, np.arange(round.gap_start(chunk), chunk.stop)]))


def _probe(sequence: Sequence, pages: PageTable, pending: np.ndarray) -> Probe:
    """Describe the rest of the probe. The gaps, and what is pending before the chunks, ride along and stay pending."""
    request = sequence.request
    round = sequence.blend.round
    question = round.question
    positions = read_only(np.concatenate([pending, round.gaps, np.arange(round.stop, question.stop)]))
    return Probe(
        sequence_id=sequence.id,
        tokens=sequence.tokens.ids,
        all_positions=positions,
        rows=slice(sequence.blend.num_probed_rows, len(positions)),
        num_measured_rows=len(question),
        layers=request.probed_layers,
        pages=pages,
        head_weights=request.head_weights,
        num_ending_rows=min(ENDING_TOKENS, len(question)) if question.stop == round.end else 0,
        takes_max=request.takes_max,
        adapter=request.adapter,
    )
