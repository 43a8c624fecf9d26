"""Fill one plan, a sequence at a time, within the iteration's budget. Nothing outside the draft changes."""

import numpy as np

from jblend.config import Limits
from jblend.plan import Build, Compute, Pages, Placement, Plan, Probe
from jblend.scheduler.sequence import Sequence
from jblend.store.memory import ChunkCache, Entry


class Planner:
    """Builds and probes cannot be split, so the last one to enter may overdraw the budget."""

    def __init__(self, limits: Limits, cache: ChunkCache) -> None:
        self._limits, self._cache = limits, cache
        self.tokens_left, self._outputs_left = limits.max_batched_tokens, limits.max_outputs
        self._admitted: list[tuple[int, Pages]] = []
        self._found: list[tuple[int, bytes, Entry]] = []
        self._builds: dict[bytes, Build] = {}
        self._placements: list[Placement] = []
        self._computes: list[Compute] = []
        self._probes: list[Probe] = []

    def plan(self) -> Plan:
        parts = (self._admitted, self._found, self._builds.values(), self._placements, self._computes, self._probes)
        return Plan(*map(tuple, parts))  # type: ignore[arg-type]

    def admit(self, sequence: Sequence, pages: Pages) -> None:
        self._admitted.append((sequence.id, pages))
        self.advance(sequence, pages)

    def advance(self, sequence: Sequence, pages: Pages) -> None:
        """Add as much of the sequence's next work as fits."""
        if not sequence.placed:
            held = self._gather(sequence, pages)
            if held is None or sequence.request.encode_only:
                return
            for chunk in sequence.request.chunks:
                ranking = held[chunk.digest_key] if chunk.digest_key else None
                self._placements.append(Placement(sequence.id, chunk, held[chunk.key], ranking, pages))
        if sequence.selected is None and len(sequence.pending) <= self._limits.short_prefix:
            self._probe(sequence, pages)
        else:
            self._compute(sequence, pages)

    def _gather(self, sequence: Sequence, pages: Pages) -> dict[bytes, Entry] | None:
        """The sequence's cache entries if all exist. Otherwise None, and builds for the missing ones."""
        held, complete, limits = dict(sequence.held), True, self._limits
        # Nothing is in the sequence's own pages yet, so they serve as scratch too.
        scratch = np.concatenate([np.arange(limits.pages, limits.pages + limits.scratch_pages), pages])
        for chunk in sequence.request.chunks:
            for key in (chunk.key, chunk.digest_key):
                if key is None or key in held:
                    continue
                if (entry := self._cache.peek(key)) is not None:
                    held[key] = entry
                    self._found.append((sequence.id, key, entry))
                    continue
                complete = False
                if key not in self._builds and self.tokens_left > 0:
                    self._builds[key] = build = Build(sequence.id, key, chunk, scratch)
                    self.tokens_left -= len(chunk.ids) * (2 if build.is_digest else 1)
        return held if complete else None

    def _compute(self, sequence: Sequence, pages: Pages) -> None:
        """Take the lowest pending positions."""
        request, positions = sequence.request, sequence.pending
        if len(positions) > self.tokens_left:
            # The odd remainder goes first, where rows have the fewest keys and a half-empty tile wastes the least.
            odd = (len(positions) - 1) % self._limits.max_batched_tokens + 1
            positions = positions[: min(odd, self.tokens_left) if not self._computes else self.tokens_left]
        silent = int(positions.searchsorted(len(request.prompt.ids) - 1))
        positions = positions[: silent + self._outputs_left]
        if count := len(positions):
            ids, scoring = sequence.tokens[positions], bool(request.forced)
            self._computes.append(
                Compute(sequence.id, ids, positions, pages, count - silent, request.sampling, scoring)
            )
            self.tokens_left -= count
            self._outputs_left -= count - silent

    def _probe(self, sequence: Sequence, pages: Pages) -> None:
        """What is pending of the prefix rides along, and stays pending: that is cheaper than a step of its own."""
        prompt = sequence.request.prompt
        offset, length = prompt.question_span or (0, len(prompt.question))
        question = np.arange(offset + length) + len(prompt.ids) - len(prompt.question)
        rows = np.concatenate([sequence.pending, question])
        self._probes.append(Probe(sequence.id, sequence.tokens[rows], rows, length, sequence.request.layers, pages))
        self.tokens_left -= len(rows)
