"""Decide who runs in an iteration: first pages for sequences that have filled theirs, then work, then admissions.

No request starves. Pages go to the earliest arrival, which may preempt every later one and alone always fits. None is
admitted while an earlier one is deferred. Work that does not fit beside the decodes opens the next iteration.
"""

from collections import Counter
from itertools import groupby
from operator import attrgetter

import numpy as np

from jblend.messages.plan import Admission, DeferralReason, PageTable, Plan, read_only
from jblend.scheduler.pages import PageReservation
from jblend.scheduler.phase import Phase
from jblend.scheduler.sequence import Sequence
from jblend.scheduler.state import State
from jblend.scheduler.work import Work


def plan(state: State, now: float) -> Plan:
    """Return the next iteration's plan, and change nothing. Of the waiting queue, only the head is looked at."""
    return _Planner(state, state.num_arrived(now)).plan()


class _Planner:
    """Collects the decisions of one plan."""

    def __init__(self, state: State, num_arrived: int) -> None:
        self._state = state
        self._limits = state.limits
        self._num_arrived = num_arrived
        self._reservation = PageReservation(state.pool)
        self._work = Work(state, is_alone=len(state.running) + num_arrived == 1)
        self._admitted: list[Admission] = []
        self._grown: dict[int, PageTable] = {}
        self._copies: list[tuple[int, int]] = []
        self._num_copies_of: Counter[int] = Counter()  # by page
        self._preempted: list[int] = []
        self._deferred: dict[int, DeferralReason] = {}
        self._starved: int | None = None
        self._only_decodes_so_far = True
        self._allocation_failures = 0

    def plan(self) -> Plan:
        runnable = self._grow()
        self._schedule_running(runnable)
        num_considered = self._schedule_waiting()
        work = self._work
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
            allocated=tuple(self._reservation.allocated),
            evicted=tuple(sorted(self._reservation.evicted)),
            allocation_failures=self._allocation_failures,
            pinned=tuple(work.pinned),
            loading=work.loading,
            deferred=tuple(self._deferred.items()),
            queued=self._num_arrived - num_considered,
            starved=self._starved,
        )

    def _grow(self) -> list[Sequence]:
        """Give a page to each running sequence that has no slot for its next position. Return those that can run.

        Where there is no page, the latest arrivals are preempted until they will have freed one, and it waits a step.
        """
        running = self._state.running.copy()
        out_of_slots = [
            sequence
            for sequence in running
            if sequence.tokens.last_position >= sequence.kv.num_slots  # the cheap test first
            and sequence.next_position >= sequence.kv.num_slots
        ]
        without_pages = [sequence for sequence in out_of_slots if not self._try_append_pages(sequence)]
        num_needed = self._limits.num_layer_groups  # a page for each group of layers
        num_to_be_freed = 0
        for sequence in without_pages:
            if sequence.priority > running[-1].priority:  # it has just been preempted, as have all after it
                break
            self._deferred[sequence.id] = "kv_capacity"
            self._allocation_failures += 1
            while num_to_be_freed < num_needed and running[-1].group_id != sequence.group_id:
                num_to_be_freed += self._preempt_latest(running)
            num_to_be_freed = max(num_to_be_freed - num_needed, 0)
        return [sequence for sequence in running if sequence.id not in self._deferred] if self._deferred else running

    def _try_append_pages(self, sequence: Sequence) -> bool:
        """Make room for the sequence's next position. Return False if the pool has too few pages.

        A child's last page may be part full. It copies that on write, unless it will be the only owner left.
        """
        table = sequence.kv.pages
        num_layer_groups = self._limits.num_layer_groups
        part_full = table[-num_layer_groups:].tolist() if sequence.kv.num_slots % self._limits.page_size else []
        if part_full and self._state.pool.ref_counts[part_full[0]] - self._num_copies_of[part_full[0]] <= 1:
            self._grown[sequence.id] = table
            return True
        new_pages = self._reservation.take(num_layer_groups)
        if new_pages is None:
            return False
        if part_full:
            self._copies += zip(part_full, new_pages, strict=True)
            self._num_copies_of[part_full[0]] += 1
        table = np.concatenate((table[: len(table) - len(part_full)], new_pages))
        table.setflags(write=False)
        self._grown[sequence.id] = table
        return True

    def _preempt_latest(self, running: list[Sequence]) -> int:
        """Preempt the last request in `running`, with all its children. Return how many pages that will free."""
        group_id = running[-1].group_id
        self._preempted.append(group_id)
        references: Counter[int] = Counter()
        while running[-1].group_id == group_id:
            references.update(self._state.pool_pages(running.pop().kv.pages))
        return len([page for page, count in references.items() if self._state.pool.ref_counts[page] == count])

    def _schedule_running(self, running: list[Sequence]) -> None:
        """Spend the token budget on running sequences, in the policy's order."""
        work = self._work
        starved = None if self._state.starved is None else self._state.open.get(self._state.starved)
        if starved is not None and starved in running:
            running.remove(starved)
            work.budget = 0  # which buys just the one piece of work that an empty plan always takes
            self._schedule_prefill(starved, starved.phase, self._pages_of(starved), starved.kv.pending)
            work.budget = self._limits.max_batched_tokens
        decoding = Phase.DECODING  # looked up once, since that is slow
        if self._limits.policy == "decode_first":
            others = [sequence for sequence in running if sequence.phase is not decoding]
            running = [sequence for sequence in running if sequence.phase is decoding] + others
        for phase, neighbours in groupby(running, attrgetter("phase")):
            if phase is decoding:
                for sequence in work.add_decodes(list(neighbours)):
                    self._deferred[sequence.id] = "token_budget"
            else:
                for sequence in neighbours:
                    self._schedule_prefill(sequence, phase, self._pages_of(sequence), sequence.kv.pending)

    def _pages_of(self, sequence: Sequence) -> PageTable:
        return self._grown.get(sequence.id, sequence.kv.pages)

    def _schedule_prefill(self, sequence: Sequence, phase: Phase, pages: PageTable, pending: np.ndarray) -> None:
        """Add the next work of a sequence that is not decoding, or defer it.

        If that work cannot be split, and only decodes have crowded it out, it goes first in the next plan.
        """
        cost_before = self._work.cost
        if not self._work.advance(sequence, phase, pages, pending):
            self._deferred[sequence.id] = "token_budget"
            is_indivisible = not sequence.blend.all_placed or self._work.is_ready_to_probe(phase, pending)
            if self._only_decodes_so_far and is_indivisible:
                self._starved = sequence.id
        # One that only waits, as for a later request's build, must not keep that request from its turn.
        if self._work.cost > cost_before or sequence.id in self._deferred:
            self._only_decodes_so_far = False

    def _schedule_waiting(self) -> int:
        """Admit waiting requests until one is deferred. Return how many were considered."""
        for index in range(self._num_arrived):
            sequence = self._state.waiting[index]
            reason = self._reason_to_defer(sequence) or self._try_admit(sequence)
            if reason:
                self._deferred[sequence.id] = reason
            if sequence.id in self._deferred:  # which includes one that was admitted, and got no work
                return index + 1
        return self._num_arrived

    def _reason_to_defer(self, sequence: Sequence) -> DeferralReason | None:
        """Say what, other than a lack of pages, keeps a waiting request from starting."""
        state = self._state
        others = [*state.running, *(state.open[admission.sequence_id] for admission in self._admitted)]
        used_slots = len(others)
        if state.parent_ids:
            used_slots += sum(other.num_sequence_slots - 1 for other in others if other.children)
        if used_slots + sequence.num_sequence_slots > self._limits.max_sequences:
            return "sequence_budget"
        if self._deferred:  # it must not overtake an earlier request
            return next(iter(self._deferred.values()))
        if sequence.request.adapter:
            adapters = {member.request.adapter for member in (sequence, *others)} - {None}
            if len(adapters) > self._limits.max_adapters:
                return "adapter_slots"
        return None if self._work.budget_left else "token_budget"

    def _try_admit(self, sequence: Sequence) -> DeferralReason | None:
        """Look up a waiting request's prefix, reserve its pages and add its first work; or say why it cannot start.

        It takes pages for all the tokens that it has, since chunks are placed ahead of what is computed.
        """
        limits = self._limits
        num_pages = limits.pages_for(sequence.num_slots_at_admission(limits))
        max_hit = 0
        if limits.prefix_cache:
            max_hit = min(sequence.num_hittable_tokens, sequence.next_output_position, limits.slots_in(num_pages) - 1)
        max_pages = max_hit // limits.page_size * limits.num_layer_groups
        match = self._state.pool.prefix_index.match(sequence.kv.hashes, max_pages, self._reservation.evicted)
        num_hit_tokens = self._outside_rounds(sequence, limits.slots_in(len(match.pages)))
        matched = match.pages[: limits.pages_for(num_hit_tokens)]  # every group of layers, or none

        # Children grow back a step at a time, and starting without room for that would only waste the prompt's work.
        num_replay_pages = sum(
            limits.pages_for(child.tokens.last_position - sequence.tokens.last_position)
            for child in sequence.unfinished_children()
        )
        fits = self._reservation.num_available + len(matched) >= min(num_pages + num_replay_pages, limits.pages)
        new_pages = self._reservation.take(num_pages - len(matched), matched) if fits else None
        if new_pages is None:
            self._allocation_failures += 1
            return "kv_capacity"

        pages = read_only(np.array(matched + new_pages))
        skips_rounds = sequence.round_after(num_hit_tokens).number > 0
        self._admitted.append(Admission(sequence.id, pages, len(matched), match.num_verified, skips_rounds))
        if not skips_rounds:  # otherwise the commit must first move it to its round
            self._schedule_prefill(sequence, sequence.prefill_phase, pages, sequence.pending_after(num_hit_tokens))
        return None

    def _outside_rounds(self, sequence: Sequence, num_tokens: int) -> int:
        """Shorten a hit that ends among a round's chunks. Their selection needs all of them as they were cached."""
        page_size = self._limits.page_size
        for round in reversed(sequence.request.rounds):
            if round.chunks and round.start < num_tokens < round.stop:
                num_tokens = round.start // page_size * page_size
        return num_tokens
