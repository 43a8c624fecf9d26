"""Fill one iteration's token budget, a sequence at a time. Nothing outside the draft changes."""

from typing import TypeVar

import numpy as np

from jblend.config.limits import Limits
from jblend.messages.plan import Build, Compute, Decodes, PageTable, Placement, Probe, read_only
from jblend.messages.request import Chunk
from jblend.profiles import ENDING_TOKENS
from jblend.scheduler.sequence import NOTHING, Sequence, outline_key
from jblend.store.memory import ChunkCache, Entry

Whole = TypeVar("Whole", Build, Placement, Probe)


class Work:
    """A build, a chunk's placement and a probe cannot be split. One that is over the budget fits an empty plan only."""

    def __init__(self, limits: Limits, chunks: ChunkCache, alone: bool) -> None:
        """`alone` says that just one request is running or due."""
        self._limits, self._cache, self._alone = limits, chunks, alone
        self.budget, self.cost, self._outputs_left = limits.max_batched_tokens, 0, limits.max_outputs
        self.builds: list[Build] = []
        self.placements: list[Placement] = []
        self.computes: list[Compute] = []
        self.probes: list[Probe] = []
        self.pinned: dict[tuple[int, bytes], None] = {}
        self.loading = False
        self._decoding: list[Sequence] = []
        self._building: set[bytes] = set()

    @property
    def left(self) -> int:
        return max(self.budget - self.cost, 0)

    def decode(self, sequences: list[Sequence]) -> int:
        """A row each for as many as fit. Returns how many."""
        fitting = sequences[: min(self.left, self._outputs_left)]
        self._decoding += fitting
        self.cost += len(fitting)
        self._outputs_left -= len(fitting)
        return len(fitting)

    def decodes(self, grown: dict[int, PageTable]) -> Decodes:
        decoding = self._decoding
        return Decodes(
            tuple([each.id for each in decoding]),
            tuple([each.tokens for each in decoding]),
            tuple([each.frontier for each in decoding]),
            tuple([grown.get(each.id, each.pages) for each in decoding]),
            tuple([each.sampling_metadata for each in decoding]),
        )

    def advance(self, sequence: Sequence, pages: PageTable, pending: np.ndarray) -> bool:
        """Add as much of the sequence's next work as fits. False if the budget kept it from doing any."""
        before, request = self.cost, sequence.request
        if sequence.placed < len(request.chunks):
            unbuilt, awaited = self._gather(sequence, pages)
            self.loading |= awaited
            if unbuilt or request.encode_only:
                return self.cost > before or unbuilt <= self._building
            chunks, absent = self._placeable(sequence)
            for chunk, kv, final in chunks:
                if not self._add(self.placements, self._placement(sequence, chunk, kv, final, pages, pending)):
                    return self.cost > before
            if sequence.selected is None and not sequence.needs_probe:  # it selects by the drift of this very plan
                return True
            if absent:  # recompute goes in ascending position, so what lies before that chunk need not wait for it
                pending = pending[pending < absent.start]
                if not len(pending) or self.probes_next(sequence, pending):
                    return True
        if self.probes_next(sequence, pending):
            self._probe(sequence, pages, pending)
        elif not len(pending):  # a trunk that is ready to fork, or a beam that waits for the others
            return True
        else:
            self._compute(sequence, pages, pending)
        return self.cost > before

    def probes_next(self, sequence: Sequence, pending: np.ndarray) -> bool:
        return sequence.selected is None and len(pending) <= self._limits.short_prefix

    def _add(self, kind: list[Whole], work: Whole) -> bool:
        if self.cost and work.cost > self.left:
            return False
        kind.append(work)
        self.cost += work.cost
        return True

    def _gather(self, sequence: Sequence, pages: PageTable) -> tuple[set[bytes], bool]:
        """Pin the sequence's entries, and build those that no tier has.

        Returns the keys that it must have built before it goes on, and whether it waits for any to load.
        """
        unbuilt, awaited, chunks = set(), False, sequence.request.chunks[sequence.placed :]
        # A build takes the pages past the placed chunks for scratch, so it must not come between showing and probing.
        may_build, scratch = sequence.selected is not None or sequence.shown == sequence.placed, None
        for chunk in chunks:
            keys = _keys(sequence, chunk)
            lacking = [key for key in keys if sequence.entry(self._cache, key) is None]
            waits = self._limits.tiered and any(key not in sequence.fetched for key in lacking)
            awaited |= waits
            for key in reversed(lacking) if may_build and not waits else ():  # the digest first, to be stored with it
                unbuilt.add(key)
                if key not in self._building:
                    scratch = self._scratch(pages, chunks[0]) if scratch is None else scratch
                    if not self._add(self.builds, Build(sequence.id, key, chunk, scratch)):
                        break
                    self._building.add(key)
            for key in keys:
                if key not in sequence.pins and (key not in lacking or key in self._building):
                    self.pinned[sequence.id, key] = None
        return unbuilt, awaited

    def _scratch(self, pages: PageTable, unplaced: Chunk) -> PageTable:
        limits = self._limits
        blank = pages[limits.pages_for(unplaced.start) :]
        return read_only(np.concatenate([np.arange(limits.scratch_pages) + limits.pages, blank]))

    def _placeable(self, sequence: Sequence) -> tuple[list[tuple[Chunk, Entry, bool]], Chunk | None]:
        """The chunks to place now, each with its KV and whether that is final; and the first that keeps it waiting.

        For a probe an outline will do, and nothing is placed until every chunk can be shown.
        """
        request, selecting = sequence.request, sequence.selected is None
        found: list[tuple[Chunk, Entry, bool]] = []
        first = sequence.shown if selecting else sequence.placed
        final = first == sequence.placed
        for chunk in request.chunks[first:]:
            kv, *ranking = (sequence.entry(self._cache, key) for key in _keys(sequence, chunk))
            final &= kv is not None
            if kv is None and selecting:
                kv = sequence.fetched.get(outline_key(chunk, request.layers))
            if kv is None or any(each is None for each in ranking):
                return ([], request.chunks[0]) if sequence.awaits_probe else (found, chunk)
            found.append((chunk, kv, final))
        return found, None

    def _placement(
        self, sequence: Sequence, chunk: Chunk, kv: Entry, final: bool, pages: PageTable, pending: np.ndarray
    ) -> Placement:
        keys, request, first = _keys(sequence, chunk), sequence.request, chunk.start - sequence.span[0]
        ranking = sequence.entry(self._cache, keys[1]) if len(keys) > 1 else None
        features = None if request.features is None else read_only(request.features[first : first + len(chunk.ids)])
        renewed, tokens = _renewed(sequence, chunk, pending), sequence.tokens
        return Placement(sequence.id, chunk, kv, ranking, pages, tokens, renewed, request.learned, features, final)

    def _compute(self, sequence: Sequence, pages: PageTable, positions: np.ndarray) -> None:
        """Take the lowest pending positions that have slots."""
        count, positions = self.left, positions[: positions.searchsorted(self._limits.slots_in(len(pages)))]
        if self._alone and len(positions) > count:
            # The odd remainder goes first, where rows have the fewest keys and a half-empty tile wastes the least.
            count = min(count, (len(positions) - 1) % self._limits.max_batched_tokens + 1)
        silent = min(int(positions.searchsorted(sequence.first_output)), count)
        positions = positions[: min(count, silent + self._outputs_left)]
        if count := len(positions):
            outputs, scoring = count - silent, bool(sequence.forced)
            self.computes.append(
                Compute(sequence.id, sequence.tokens, positions, pages, outputs, sequence.sampling_metadata, scoring)
            )
            self.cost += count
            self._outputs_left -= outputs

    def _probe(self, sequence: Sequence, pages: PageTable, pending: np.ndarray) -> None:
        """What is pending of the prefix rides along, and stays pending: that is cheaper than a step of its own."""
        request = sequence.request
        offset, length = request.prompt.question_span or (0, len(request.prompt.question))
        rows = read_only(np.concatenate([pending, np.arange(offset + length) + sequence.span[1]]))
        learned = request.learned if request.learned and request.learned.layers == request.layers else None
        ending = min(ENDING_TOKENS, length) if offset + length == len(request.prompt.question) else 0
        probe = Probe(
            sequence.id, sequence.tokens, rows, length, request.layers, pages, learned, ending, request.adapter
        )
        self._add(self.probes, probe)


def _renewed(sequence: Sequence, chunk: Chunk, pending: np.ndarray) -> np.ndarray:
    """The rows of a chunk's drift pass. They read the prefix, so what is pending of it goes with the first chunk."""
    if not sequence.request.drifts:
        return NOTHING
    prefix = pending[pending < chunk.start] if chunk.start == sequence.span[0] else NOTHING
    return read_only(np.concatenate([prefix, np.arange(len(chunk.ids)) + chunk.start]))


def _keys(sequence: Sequence, chunk: Chunk) -> tuple[bytes, ...]:
    """Only the probe needs a digest, so a request that resumes with its selection does not."""
    return (chunk.key, chunk.digest_key) if chunk.digest_key and sequence.selected is None else (chunk.key,)
