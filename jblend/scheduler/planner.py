"""Decide who runs in an iteration: pages for those that grow, then the running, then the waiting.

Nobody starves. Pages go to the earliest arrival, which may pause every later one and alone always fits. Nobody is
admitted while an earlier request is deferred. Work that does not fit beside the decodes opens the next step.
"""

from collections import Counter
from itertools import groupby
from operator import attrgetter

import numpy as np

from jblend.messages.plan import Admission, DeferralReason, PageTable, Plan, read_only
from jblend.scheduler.pages import Draft
from jblend.scheduler.sequence import Sequence
from jblend.scheduler.state import State
from jblend.scheduler.work import Work


def plan(state: State, now: float) -> Plan:
    """Changes nothing. It looks at the running and at the head of the queue, never at the rest."""
    return _Planner(state, state.due(now)).plan()


class _Planner:
    def __init__(self, state: State, due: int) -> None:
        self._state, self._limits, self._due = state, state.limits, due
        self._draft = Draft(state.pool)
        self._work = Work(state.limits, state.cache, alone=len(state.running) + due == 1)
        self._admitted: list[Admission] = []
        self._grown: dict[int, PageTable] = {}
        self._copies: list[tuple[int, int]] = []
        self._copied: Counter[int] = Counter()
        self._preempted: list[int] = []
        self._deferred: dict[int, DeferralReason] = {}
        self._starved: int | None = None
        self._only_decodes = True
        self._failures = 0

    def plan(self) -> Plan:
        self._run(self._grow())
        considered, work = self._admit(), self._work
        return Plan(
            copies=tuple(self._copies),
            builds=tuple(work.builds),
            placements=tuple(work.placements),
            decodes=work.decodes(self._grown),
            computes=tuple(work.computes),
            probes=tuple(work.probes),
            cost=work.cost,
            admitted=tuple(self._admitted),
            grown=tuple(self._grown.items()),
            preempted=tuple(self._preempted),
            allocated=tuple(self._draft.allocated),
            evicted=tuple(sorted(self._draft.evicted)),
            allocation_failures=self._failures,
            pinned=tuple(work.pinned),
            loading=work.loading,
            deferred=tuple(self._deferred.items()),
            queued=self._due - considered,
            starved=self._starved,
        )

    def _grow(self) -> list[Sequence]:
        """Room for each that has none left. Returns those that can run.

        Where there is no page, the latest arrivals are paused until they will have freed some, and it waits a step.
        """
        running, wanted, promised = self._state.running.copy(), self._limits.groups, 0
        full = [each for each in running if each.frontier >= each.room and each.upcoming >= each.room]
        for sequence in [each for each in full if not self._extend(each)]:
            if sequence.rank > running[-1].rank:
                break
            self._deferred[sequence.id] = "kv_capacity"
            self._failures += 1
            while promised < wanted and running[-1].group_id != sequence.group_id:
                promised += self._pause_the_last(running)
            promised = max(promised - wanted, 0)
        return [each for each in running if each.id not in self._deferred] if self._deferred else running

    def _extend(self, sequence: Sequence) -> bool:
        """With new pages, unless its last are part full. Those it copies, if another branch still has them."""
        table, groups = sequence.pages, self._limits.groups
        partial = table[-groups:].tolist() if sequence.room % self._limits.page_size else []
        if not partial or self._state.pool.owners[partial[0]] - self._copied[partial[0]] > 1:
            if (new := self._draft.take(groups)) is None:
                return False
            if partial:
                self._copies += zip(partial, new, strict=True)
                self._copied[partial[0]] += 1
            table = np.concatenate((table[: len(table) - len(partial)], new))
            table.setflags(write=False)
        self._grown[sequence.id] = table
        return True

    def _pause_the_last(self, running: list[Sequence]) -> int:
        """With all its branches. Returns how many pages that frees."""
        self._preempted.append(group_id := running[-1].group_id)
        held: Counter[int] = Counter()
        while running[-1].group_id == group_id:
            held.update(self._state.held(running.pop().pages))
        return sum(self._state.pool.owners[page] == count for page, count in held.items())

    def _run(self, running: list[Sequence]) -> None:
        work = self._work
        if self._state.starved is not None and (starved := self._state.open.get(self._state.starved)) in running:
            running.remove(starved)
            work.budget = 0  # which buys just the one piece of work that an empty plan always takes
            self._advance(starved, self._grown.get(starved.id, starved.pages), starved.pending)
            work.budget = self._limits.max_batched_tokens
        if self._limits.policy == "decode_first":
            running.sort(key=attrgetter("decoding"), reverse=True)  # which keeps the order among equals
        for decoding, group in groupby(running, attrgetter("decoding")):
            if decoding:
                decodes = list(group)
                for sequence in decodes[work.decode(decodes) :]:
                    self._deferred[sequence.id] = "token_budget"
            else:
                for sequence in group:
                    self._advance(sequence, self._grown.get(sequence.id, sequence.pages), sequence.pending)

    def _advance(self, sequence: Sequence, pages: PageTable, pending: np.ndarray) -> None:
        if not self._work.advance(sequence, pages, pending):
            self._deferred[sequence.id] = "token_budget"
            probes = self._work.probes_next(sequence, pending)
            if self._only_decodes and (probes or sequence.placed < len(sequence.request.chunks)):
                self._starved = sequence.id
        self._only_decodes = False

    def _admit(self) -> int:
        """Start waiting requests until one cannot. Returns how many were considered."""
        for index in range(self._due):
            sequence = self._state.waiting[index]
            if reason := self._obstacle(sequence) or self._start(sequence):
                self._deferred[sequence.id] = reason
            if sequence.id in self._deferred:
                return index + 1
        return self._due

    def _obstacle(self, sequence: Sequence) -> DeferralReason | None:
        state = self._state
        others = [*state.running, *(state.open[each.request] for each in self._admitted)]
        sequence_slots = sum(each.sequence_slots for each in others) if state.trunks else len(others)
        if sequence_slots + sequence.sequence_slots > self._limits.max_sequences:
            return "sequence_budget"
        if self._deferred:
            return next(iter(self._deferred.values()))
        adapter = sequence.request.adapter
        if adapter and len({adapter, *(each.request.adapter for each in others)} - {None}) > self._limits.max_adapters:
            return "adapter_slots"
        return None if self._work.left else "token_budget"

    def _start(self, sequence: Sequence) -> DeferralReason | None:
        """It takes pages for all the tokens it has, since chunks are placed ahead of what is computed."""
        limits, wanted = self._limits, self._limits.pages_for(sequence.reserved(self._limits))
        reusable = min(sequence.exact, sequence.first_output, limits.slots_in(wanted) - 1) if limits.prefix_cache else 0
        most = reusable // limits.page_size * limits.groups
        matched, verified = self._state.pool.index.match(sequence.chain, most, self._draft.evicted)
        matched = matched[: len(matched) // limits.groups * limits.groups]
        # Branches grow back a step at a time, and starting without room for that would only waste the prompt's work.
        replays = (each.frontier - sequence.frontier for each in sequence.branches if not each.finish_reason)
        fits = self._draft.available + len(matched) >= min(wanted + sum(map(limits.pages_for, replays)), limits.pages)
        new = self._draft.take(wanted - len(matched), matched) if fits else None
        if new is None:
            self._failures += 1
            return "kv_capacity"
        pages = read_only(np.array(matched + new))
        self._admitted.append(Admission(sequence.id, pages, len(matched), verified))
        self._advance(sequence, pages, sequence.pending_from(limits.slots_in(len(matched))))
        return None
