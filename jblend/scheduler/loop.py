"""First come, first served. A request takes all its pages when it is admitted, so none is ever preempted."""

from collections import Counter

import numpy as np

from jblend.config import Limits
from jblend.plan import Plan, Result
from jblend.scheduler.planner import Planner
from jblend.scheduler.sequence import Sequence
from jblend.store.memory import ChunkCache


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.cache = ChunkCache(limits.chunk_cache_bytes)
        self.free = list(range(limits.pages))[::-1]  # taken from the end
        self.waiting: dict[int, Sequence] = {}
        self.running: dict[int, Sequence] = {}
        self.counts: Counter[str] = Counter()

    def submit(self, sequence: Sequence) -> None:
        self.waiting[sequence.id] = sequence
        if sequence.finish_reason:
            self._release(sequence)

    def cancel(self, sequence: Sequence) -> None:
        if not sequence.finish_reason:
            sequence.finish_reason = "cancelled"
            self._release(sequence)

    def plan(self) -> Plan:
        """Decodes first, then the other running requests, then new ones. Changes nothing."""
        planner, free, places = Planner(self.limits, self.cache), len(self.free), self.limits.max_sequences
        for sequence in sorted(self.running.values(), key=lambda each: each.phase != "decode"):
            if planner.tokens_left > 0:
                planner.advance(sequence, sequence.pages)
        for sequence, _ in zip(self.waiting.values(), range(len(self.running), places), strict=False):
            pages = self.limits.pages_for(sequence.request.slots)
            if pages > free or planner.tokens_left <= 0:
                break
            planner.admit(sequence, np.array(self.free[free - pages : free][::-1], np.int32))
            free -= pages
        return planner.plan()

    def commit(self, plan: Plan, result: Result, now: float) -> None:
        for id, pages in plan.admitted:
            self.running[id] = self.waiting.pop(id)
            self.running[id].pages = pages
            del self.free[-len(pages) :]
        self._commit_chunks(plan, result)
        for compute in plan.computes:
            sequence = self.running[compute.request]
            sequence.times[sequence.phase] += result.seconds["step"]
            sequence.pending = sequence.pending[len(compute.positions) :]
            if compute.outputs and sequence.ttft is None:
                sequence.ttft = now - sequence.arrival
            if compute.outputs and compute.scoring:
                sequence.append_scores(result.distributions[sequence.id])
            elif compute.outputs:
                sequence.append(*result.tokens[sequence.id])
        for probe in plan.probes:
            self.running[probe.request].times["probe"] += result.seconds["probe"]
            self.running[probe.request].choose(result.attention[probe.request])
        for sequence in [each for each in self.running.values() if each.finish_reason]:
            self._release(sequence)
        self.counts["iterations"] += 1

    def _commit_chunks(self, plan: Plan, result: Result) -> None:
        built = [(build.request, build.key, result.built[build.key]) for build in plan.builds]
        for id, key, entry in (*plan.found, *built):  # hits first, so that new entries evict something else
            sequence = self.running[id]
            sequence.held[key] = entry
            self.cache.keep(key, entry)
        for id, key, _ in plan.found:
            self.counts["chunk_hits"] += any(chunk.key == key for chunk in self.running[id].request.chunks)
        for build in plan.builds:
            if not build.is_digest:
                self.running[build.request].encoded += len(build.chunk.ids)
                self.counts["chunk_misses"] += 1
        for id, phase in {(build.request, "digest" if build.is_digest else "encode") for build in plan.builds}:
            self.running[id].times[phase] += result.seconds[phase]
        for id in {placement.request for placement in plan.placements}:
            self.running[id].placed, self.running[id].held = True, {}
            self.running[id].times["place"] += result.seconds["place"]
        for sequence in self.running.values():
            chunks = sequence.request.chunks
            if sequence.request.encode_only and len(sequence.held) == sum(
                2 if each.digest_key else 1 for each in chunks
            ):
                sequence.finish_reason = "length"

    def _release(self, sequence: Sequence) -> None:
        """The one way out, for a request that finished, failed or was cancelled."""
        self.waiting.pop(sequence.id, None)
        self.running.pop(sequence.id, None)
        self.free += sequence.pages[::-1].tolist()
        sequence.pages, sequence.held = sequence.pages[:0], {}
        sequence.stream.close()
        if not sequence.request.encode_only:
            self.counts[
                {"cancelled": "cancelled", "error": "failed"}.get(str(sequence.finish_reason), "completed")
            ] += 1
