"""Ask host memory and the store for the chunks that sequences lack, and hand them over as they arrive.

This fills only `BlendState.loaded`. The planner reads that, and the commit moves entries from there into the cache.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import Any

from jblend.messages.plan import Plan, PlanResult
from jblend.messages.request import Request
from jblend.scheduler.sequence import Sequence
from jblend.scheduler.state import State
from jblend.store.memory import CacheEntry
from jblend.store.parts import Part, has_outline
from jblend.store.tiers import Save, Tiers
from jblend.store.watching import MAX_AGE_SECONDS


@dataclass
class Load:
    """A read that is under way, and the sequences that wait for it."""

    future: Future[CacheEntry | None]
    kind: str  # as in `Part`
    started: float
    waiters: dict[int, Sequence] = field(default_factory=dict)


class Loader:
    """The scheduler's side of the tiers below the device. It runs between steps, on the loop's thread."""

    def __init__(self, tiers: Tiers) -> None:
        self.tiers = tiers
        self._loads: dict[bytes, Load] = {}  # by their key in `BlendState.loaded`
        self._removed_keys: Future[set[bytes]] | None = None

    def start(self, state: State, plan: Plan, now: float) -> None:
        """Start loads for all that will run and for the next in line: what a selection needs, then chunks in order."""
        admitted = [state.open[admission.sequence_id] for admission in plan.admitted]
        next_in_line = state.waiting[len(admitted) : min(len(admitted) + 1, state.num_arrived(now))]
        # Until a conversation runs, it is not known which of its rounds the prefix cache has.
        starting = [sequence for sequence in (*admitted, *next_in_line) if sequence.blend.in_last_round]
        sequences = [sequence for sequence in (*state.running, *starting) if not sequence.blend.all_placed]
        self.tiers.in_use = frozenset().union(*(sequence.request.chunk_keys for sequence in sequences))
        for sequence in sequences:
            for key, part in sorted(_missing_parts(state, sequence), key=lambda pair: pair[1].kind == "kv"):
                if key not in self._loads:
                    self._loads[key] = Load(self.tiers.load(part), part.kind, now)
                self._loads[key].waiters[sequence.id] = sequence
        used_keys = [key for sequence in admitted for key in sequence.request.chunk_keys]
        if used_keys:
            self.tiers.touch(used_keys)

    def collect(self, state: State, now: float) -> None:
        """Hand finished loads to their sequences. One that failed, or is past the deadline, is a miss."""
        for key, load in list(self._loads.items()):
            waiters = [sequence for sequence in load.waiters.values() if not sequence.finish_reason]
            is_done = load.future.done()
            seconds = now - load.started
            if waiters and not is_done and seconds < self.tiers.deadline:
                continue
            del self._loads[key]
            load.future.cancel()
            entry = load.future.result() if is_done and not load.future.exception() else None
            if entry is None and load.kind == "kv" and waiters and self.tiers.folder:
                self.tiers.count("store_misses")
                if not is_done:
                    self.tiers.count("store_timeouts")
            for sequence in waiters:
                was_needed = sequence.blend.receive(key, entry, is_outline=load.kind == "outline")
                if was_needed and entry is not None:
                    sequence.timings.note_load(seconds)
        self._forget_removed(state)

    def wait(self, seconds: float) -> None:
        """Block until a load finishes, or for so long."""
        wait([load.future for load in self._loads.values()], seconds, FIRST_COMPLETED)

    def save(self, state: State, plan: Plan, result: PlanResult) -> None:
        """Write through to the tiers what a plan has built, and what it finds cached for a request that only encodes.

        The store may lack the latter, after an eviction or a write that failed.
        """
        chunks = [(build.sequence_id, build.chunk) for build in plan.builds if build.is_last]
        for id, key in plan.pinned:
            request = state.open[id].request
            if request.encode_only and key in state.cache and self.tiers.folder:
                chunks += [(id, chunk) for chunk in request.chunks if chunk.key == key]
        saves = {}
        for id, chunk in chunks:
            sequence = state.open[id]
            kv = result.built.get(chunk.key, sequence.blend.find(state.cache, chunk.key))
            ranking: Any = None
            if chunk.digest_key:
                ranking = result.built.get(chunk.digest_key, sequence.blend.find(state.cache, chunk.digest_key))
            if kv is not None and chunk.is_stored:
                digest_key = None if ranking is None else chunk.digest_key
                saves[chunk.key] = Save(chunk.key, chunk.ids, kv, digest_key, ranking, _known_at(sequence.request))
        for save in saves.values():
            self.tiers.save(save)

    def forget(self, state: State, keys: Iterable[bytes]) -> None:
        """Drop entries from the chunk cache and from host memory."""
        keys = list(keys)
        state.cache.discard(keys)
        self.tiers.forget(keys)

    def _forget_removed(self, state: State) -> None:
        """Drop the chunks that other processes have removed from the store. Another thread looks for them."""
        self.forget(state, self.tiers.take_removed_saves())
        if self._removed_keys is None:
            self._removed_keys = self.tiers.removed(state.cache.held)
        elif self._removed_keys.done():
            self.forget(state, self._removed_keys.result())
            self._removed_keys = None


def _known_at(request: Request) -> float:
    """Return when the request's documents were last known to exist. A search may have used an index of some age."""
    return request.created_at - (2 * MAX_AGE_SECONDS if request.prompt.is_searched else 0)


def _missing_parts(state: State, sequence: Sequence) -> Iterator[tuple[bytes, Part]]:
    """Yield the key and the stored part of each entry that the sequence needs, and has no outcome for yet."""
    request = sequence.request
    blend = sequence.blend

    def is_missing(key: bytes) -> bool:
        return key not in state.cache and key not in blend.loaded

    reads_whole_chunks = request.measures_drift or request.edits or request.encode_only
    can_use_outlines = blend.awaits_probe and not reads_whole_chunks
    for index, chunk in enumerate(blend.unplaced, blend.num_placed):
        if chunk.digest_key and blend.needs_rankings and is_missing(chunk.digest_key):
            yield chunk.digest_key, Part("ranks", chunk.key, chunk.ids, chunk.digest_key)
        if is_missing(chunk.key):
            yield chunk.key, Part("kv", chunk.key, chunk.ids)
            needs_outline = can_use_outlines and index >= blend.num_placed_for_selection
            outline_key = blend.outline_key(chunk)
            if needs_outline and has_outline(len(chunk.ids), chunk.digest_size) and is_missing(outline_key):
                yield outline_key, Part("outline", chunk.key, chunk.ids, chunk.digest_key, request.probed_layers)
