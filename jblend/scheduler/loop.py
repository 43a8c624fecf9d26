"""Plan, prepare, run, commit: the same loop over a real back end and clock, or simulated ones."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from jblend.config.limits import Limits
from jblend.errors import EngineDeadError, JblendError
from jblend.host.clock import Clock
from jblend.host.forks import require_same_process
from jblend.host.interrupts import uninterrupted
from jblend.messages.plan import Backend, PageTable, Plan, PlanResult, Warmup
from jblend.messages.request import Request
from jblend.scheduler import planner
from jblend.scheduler.commit import commit, prepare
from jblend.scheduler.kv_state import EMPTY
from jblend.scheduler.selection import apply_selection, can_select, needs_evidence, run_selector
from jblend.scheduler.sequence import Sequence
from jblend.scheduler.state import State
from jblend.scheduler.trace import Trace
from jblend.text.stream import answer_stream
from jblend.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jblend.scheduler.loading import Loader

MAX_LOAD_WAIT_SECONDS = 0.02  # in one step: then its caller gets a turn, and deadlines are looked at


class Loop:
    """The continuous-batching loop. Its caller drives it, a `step` at a time.

    An error or Ctrl-C before the commit changes no request, so the step can be repeated. Changes to the state
    hold Ctrl-C back. Over several hosts each runs its own loop, and all must make the same plans.
    """

    def __init__(
        self,
        limits: Limits,
        backend: Backend,
        clock: Clock,
        tokenizer: Tokenizer | None,
        eos: frozenset[int],
        trace: int,
        loader: "Loader | None" = None,
        spans_hosts: bool = False,
    ) -> None:
        self.state = State(limits)
        self.backend = backend
        self.clock = clock
        self.loader = loader
        self.spans_hosts = spans_hosts
        self.trace = Trace(capacity=trace)
        self.failure: str | None = None  # once this is set, every call raises it
        self.observers: list[Callable[[Plan, PlanResult], None]] = []  # called after the back end has run a plan
        self._tokenizer = tokenizer
        self._eos = eos
        self._process_id = os.getpid()
        self._next_id = 0
        self._busy = False  # in a step, or releasing cancelled sequences
        self._to_cancel: list[Sequence] = []
        self._plan_in_flight: Plan | None = None

    def make_sequence(self, request: Request, arrival: float) -> Sequence:
        """Make a request's sequence, ready to submit. A selector that needs nothing from the model runs here."""
        self._raise_if_failed()
        id = self._next_id
        self._next_id += 1 + request.branches if request.branches > 1 else 1  # its children take the next ids
        stream = answer_stream(self._tokenizer, request.sampling.stop, request.prompt.ids, request.call_parser)
        sequence = Sequence(id, request, arrival, self.state.limits, stream, self._eos)
        for round in () if request.encode_only else request.rounds:
            if not needs_evidence(request, round) and not sequence.error:
                apply_selection(sequence, run_selector(sequence, round, PlanResult(), self.clock))
        return sequence

    def submit(self, sequence: Sequence) -> None:
        """Queue a sequence. One whose selector has failed stays open until the next step, so `Engine.run` sees it."""
        with uninterrupted():
            self.state.submit(sequence)
            if sequence.finish_reason:
                self._to_cancel.append(sequence)

    def cancel(self, sequences: list[Sequence]) -> None:
        """End these sequences, and free what they hold.

        A signal handler, or the garbage collector closing a stream, can get here in mid-step. They then end after it.
        """
        self._to_cancel += sequences
        self._release_cancelled()

    def step(self) -> str:
        """Run one iteration, or wait for an arrival or a chunk. `Engine.step` describes the result."""
        self._raise_if_failed()
        if self._busy:
            raise JblendError("the engine is in the middle of a step; use it from one thread, and not from a selector")
        self._release_cancelled()
        try:
            self._busy = True
            state = self.state
            now = self.clock.now()
            if self.loader:
                with uninterrupted():
                    self.loader.collect(state, now)
            if state.running or state.num_arrived(now):
                status = self._iterate(now)
            else:
                status = self._wait(now) if state.open else "complete"
            self._busy = False  # again below, since Ctrl-C can land on the first line of a `finally`
        finally:
            self._busy = False
            self._release_cancelled()
        return status

    def warmup(self, wanted: Warmup) -> None:
        """Have the back end compile ahead. An unfinished build starts again, since this uses the scratch pages."""
        self.state.unfinished_build = None
        with self.using_the_backend():
            self.backend.warmup(wanted)

    def attempted(self) -> list[Sequence]:
        """After the back end has raised: return, once, the sequences that it was working for."""
        plan = self._plan_in_flight
        self._plan_in_flight = None
        return [self.state.open[id] for id in plan.sequence_ids] if plan else []

    def run_to_completion(self, requests: list[Request], arrival: float) -> list[Sequence]:
        """Submit requests, and step until all have ended, with or without an error."""
        with self.submitted(requests, arrival) as sequences:
            for sequence in sequences:
                while not sequence.finish_reason:
                    self.step()
        return sequences

    @contextmanager
    def submitted(self, requests: list[Request], arrival: float) -> Iterator[list[Sequence]]:
        """Submit requests, and cancel those that are left when the block ends, however it ends."""
        sequences = [self.make_sequence(request, arrival) for request in requests]
        try:
            for sequence in sequences:
                self.submit(sequence)
            yield sequences
        finally:
            self.cancel(sequences)

    @contextmanager
    def run_and_retain(self, request: Request) -> Iterator[tuple[Sequence, PageTable]]:
        """Run an `inspected` request to its end, and keep its pages from everyone else until the block ends."""
        sequence = self.make_sequence(request, self.clock.now())
        try:
            self.submit(sequence)
            while not sequence.finish_reason:
                self.step()
            yield sequence, self.state.retained.get(sequence.id, EMPTY)
        finally:
            with uninterrupted():
                self.cancel([sequence])
                self.state.release_retained(sequence)

    @contextmanager
    def using_the_backend(self) -> Iterator[None]:
        """Guard a call to the back end: if it loses a buffer, the whole engine fails."""
        self._raise_if_failed()
        try:
            yield
        except EngineDeadError as error:
            raise self._fail(error) from error

    def _iterate(self, now: float) -> str:
        """Plan, run and commit one iteration, and return its status."""
        state = self.state
        plan = planner.plan(state, now)
        if self.loader:
            with uninterrupted():
                self.loader.start(state, plan, now)
        if plan.idle:
            return self._wait(now)
        if plan.evicted:
            with uninterrupted():
                prepare(state, plan)
        self._plan_in_flight = plan
        with self.using_the_backend():
            result = self.backend.run(plan)
        self._plan_in_flight = None
        for observer in self.observers:
            observer(plan, result)
        if self.loader:
            self.loader.save(state, plan, result)
        self._select_and_commit(plan, result, now)
        return "stalled" if plan.stalled else "progressed"

    def _select_and_commit(self, plan: Plan, result: PlanResult, started: float) -> None:
        """Run the selectors whose evidence is now complete, and then commit with Ctrl-C held back."""
        state = self.state
        still_probing = {probe.sequence_id for probe in plan.probes if not probe.is_last}
        selections = {
            id: run_selector(state.open[id], state.open[id].blend.round, result, self.clock)
            for id in {*result.attention, *result.drift} - still_probing
            if can_select(state.open[id], result)
        }
        page_tables = self.trace.tables(state, plan)
        with uninterrupted():
            try:
                now = self.clock.now()
                finished = commit(state, plan, result, selections, now)
            except Exception as error:  # out of memory, or a fault of ours: either way the state is half changed
                raise self._fail(error) from error
            self.trace.record(state, started, now, plan, result, finished, page_tables)

    def _wait(self, now: float) -> str:
        """Spend an idle iteration waiting for a chunk to load, or for the next arrival."""
        if self.loader and self.state.running:
            self.loader.wait(MAX_LOAD_WAIT_SECONDS)
        else:
            self.clock.wait_until(self.state.waiting[0].arrival)
        self.state.counts.update(("iterations", "idle_iterations"))
        self.trace.record(self.state, now, self.clock.now(), None, PlanResult(), ended=(), tables={})
        return "progressed"

    def _release_cancelled(self) -> None:
        if not self._to_cancel or self._busy:
            return
        with uninterrupted():
            self._busy = True
            while self._to_cancel:
                sequence = self._to_cancel.pop()
                if self.state.open.get(sequence.id) is sequence:
                    sequence.finish("cancelled")
                    self.state.release(sequence)
            self._busy = False

    def _fail(self, error: Exception) -> EngineDeadError:
        """End every open request with the error, and keep it for every later caller. Return what to raise."""
        with uninterrupted():
            self.failure = f"the engine has failed, so make a new one: {str(error) or type(error).__name__}"
            old_state = self.state
            self.state = State(old_state.limits)
            self.state.counts = old_state.counts
            self.state.cache.evictions = old_state.cache.evictions
            for sequence in old_state.open.values():
                sequence.fail(self.failure, error)
                self.state.count_finished(sequence, "error")
        return EngineDeadError(self.failure)

    def _raise_if_failed(self) -> None:
        require_same_process(self._process_id)
        if self.failure:
            raise EngineDeadError(self.failure)
