"""Ask the lower tiers for what requests lack, and hand it to them as it arrives.

This touches only `Sequence.fetched`. The planner reads that, and the commit moves entries from there into the cache.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field

from jblend.messages.plan import Plan, PlanResult
from jblend.scheduler.sequence import Sequence, outline_key
from jblend.scheduler.state import State
from jblend.store.memory import Entry
from jblend.store.parts import Part, has_outline
from jblend.store.tiers import Save, Tiers


@dataclass
class Load:
    future: Future[Entry | None]
    kind: str
    started: float
    waiters: dict[int, Sequence] = field(default_factory=dict)


class Loader:
    def __init__(self, tiers: Tiers) -> None:
        self.tiers = tiers
        self._loads: dict[bytes, Load] = {}  # by the key under which a sequence gets it
        self._removed: Future[set[bytes]] | None = None

    def start(self, state: State, plan: Plan, now: float) -> None:
        """For all who will run, and for the next in line. What a selection needs goes first, then chunks in order."""
        admitted = [state.open[each.request] for each in plan.admitted]
        following = state.waiting[len(admitted) : min(len(admitted) + 1, state.due(now))]
        sequences = [each for each in (*state.running, *admitted, *following) if each.placed < len(each.request.chunks)]
        self.tiers.in_use = frozenset().union(*(each.request.chunk_keys for each in sequences))
        for sequence in sequences:
            for key, part in sorted(_lacking(state, sequence), key=lambda each: each[1].kind == "kv"):
                if key not in self._loads:
                    self._loads[key] = Load(self.tiers.load(part), part.kind, now)
                self._loads[key].waiters[sequence.id] = sequence
        if used := [key for each in admitted for key in each.request.chunk_keys]:
            self.tiers.touch(used)

    def collect(self, state: State, now: float) -> None:
        for key, load in list(self._loads.items()):
            waiters = [each for each in load.waiters.values() if not each.finish_reason]
            done, late = load.future.done(), now - load.started >= self.tiers.deadline
            if done or late or not waiters:
                del self._loads[key]
                load.future.cancel()
                entry = load.future.result() if done and not load.future.exception() else None
                if entry is None and load.kind == "kv" and waiters and self.tiers.folder:
                    self.tiers.count("store_misses")
                    self.tiers.count("store_timeouts", not done)
                for sequence in waiters:
                    sequence.receive(key, entry, load.kind == "outline", now - load.started)
        self._forget_the_removed(state)

    def wait(self, seconds: float) -> None:
        """Until something arrives, or for so long."""
        wait([each.future for each in self._loads.values()], seconds, FIRST_COMPLETED)

    def save(self, state: State, plan: Plan, result: PlanResult) -> None:
        """Write through what a plan built."""
        found = {}
        for build in plan.builds:
            chunk, sequence = build.chunk, state.open[build.request]
            keys = chunk.key, chunk.digest_key
            kv, ranks = (result.built.get(key, sequence.entry(state.cache, key)) if key else None for key in keys)
            if kv is not None:
                digest_key = None if ranks is None else chunk.digest_key
                found[chunk.key] = Save(chunk.key, chunk.ids, kv, digest_key, ranks)  # type: ignore[arg-type]
        for save in found.values():
            self.tiers.save(save)

    def forget(self, state: State, keys: Iterable[bytes]) -> None:
        state.cache.discard(keys := list(keys))
        self.tiers.forget(keys)

    def _forget_the_removed(self, state: State) -> None:
        if self._removed is None:
            self._removed = self.tiers.removed(state.cache.held)
        elif self._removed.done():
            self.forget(state, self._removed.result())
            self._removed = None


def _lacking(state: State, sequence: Sequence) -> Iterator[tuple[bytes, Part]]:
    request, lacks = sequence.request, lambda key: key not in state.cache and key not in sequence.fetched
    selects_early = sequence.awaits_probe and not request.drifts and not request.encode_only
    for index, chunk in enumerate(request.chunks[sequence.placed :], sequence.placed):
        if chunk.digest_key and sequence.selected is None and lacks(chunk.digest_key):
            yield chunk.digest_key, Part("ranks", chunk.key, chunk.ids, chunk.digest_key)
        if lacks(chunk.key):
            yield chunk.key, Part("kv", chunk.key, chunk.ids)
            key = outline_key(chunk, request.layers)
            if selects_early and index >= sequence.shown and has_outline(len(chunk.ids), chunk.digest) and lacks(key):
                yield key, Part("outline", chunk.key, chunk.ids, chunk.digest_key, request.layers)
