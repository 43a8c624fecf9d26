"""Plan, prepare, run, commit: the same loop over a real back end and clock, or simulated ones."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from jblend.config.limits import Limits
from jblend.errors import EngineDeadError, JblendError
from jblend.host.clock import Clock
from jblend.host.interrupts import uninterrupted
from jblend.messages.plan import Backend, PageTable, Plan, PlanResult
from jblend.messages.request import Request
from jblend.scheduler import planner
from jblend.scheduler.commit import commit, prepare
from jblend.scheduler.selection import can_select, choose, consult
from jblend.scheduler.sequence import NOTHING, Sequence
from jblend.scheduler.state import State
from jblend.scheduler.trace import Trace
from jblend.text.tokenizer import TextStream, Tokenizer

if TYPE_CHECKING:
    from jblend.scheduler.loading import Loader

LONGEST_WAIT = 0.02  # for a chunk, in one step: then its caller gets a turn, and deadlines are looked at


class Loop:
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
        """Over several hosts each runs its own loop, and all must make the same plans."""
        self.loader, self.spans_hosts = loader, spans_hosts
        self.state, self.backend, self.clock = State(limits), backend, clock
        self.trace = Trace(trace)
        self.failure: str | None = None
        self.observers: list[Callable[[Plan, PlanResult], None]] = []  # called after the back end has run a plan
        self._tokenizer, self._eos = tokenizer, eos
        self._ids = itertools.count()
        self._busy = False
        self._leaving: list[Sequence] = []
        self._running: Plan | None = None

    def sequence(self, request: Request, arrival: float) -> Sequence:
        """Ready to submit. A selector that needs nothing from the model has run."""
        self._refuse_if_failed()
        stream = TextStream(self._tokenizer, request.sampling.stop, request.prompt.ids[-1])
        new = lambda group_id: Sequence(
            next(self._ids), request, arrival, self.state.limits, stream.copy(), self._eos, group_id
        )
        sequence = new(None)
        if request.branches > 1:
            sequence.branches = [new(sequence.id) for _ in range(request.branches)]
        if not (sequence.needs_probe or (request.drifts and request.chunks) or request.encode_only):
            choose(sequence, consult(sequence, PlanResult(), self.clock))
        return sequence

    def submit(self, sequence: Sequence) -> None:
        """One whose selector has failed stays open until the next step, so that `run` reports it in its place."""
        with uninterrupted():
            self.state.submit(sequence)
            if sequence.finish_reason:
                self._leaving.append(sequence)

    def cancel(self, sequences: list[Sequence]) -> None:
        """A signal handler, or the collector closing a stream, can get here in mid-step; that waits for the commit."""
        self._leaving += sequences
        if self._leaving and not self._busy:
            with uninterrupted():
                self._busy = True
                while self._leaving:
                    sequence = self._leaving.pop()
                    if self.state.open.get(sequence.id) is sequence:
                        sequence.finish_reason = sequence.finish_reason or "cancelled"
                        self.state.release(sequence)
                self._busy = False

    def step(self) -> str:
        self._refuse_if_failed()
        if self._busy:
            raise JblendError("the engine is in the middle of a step; use it from one thread, and not from a selector")
        self.cancel([])
        try:
            self._busy = True
            state, now = self.state, self.clock.now()
            if self.loader:
                with uninterrupted():
                    self.loader.collect(state, now)
            if state.running or state.due(now):
                status = self._iterate(now)
            else:
                status = self._idle(now) if state.open else "complete"
            self._busy = False  # again below, since Ctrl-C can land on the first line of a `finally`
        finally:
            self._busy = False
            self.cancel([])
        return status

    def attempted(self) -> list[Sequence]:
        """After a step that the back end refused: those that it was working for."""
        plan, self._running = self._running, None
        return [self.state.open[id] for id in plan.requests] if plan else []

    def finish(self, requests: list[Request], arrival: float) -> list[Sequence]:
        """Step until these have ended, with or without an error."""
        with self.submitted(requests, arrival) as sequences:
            for sequence in sequences:
                while not sequence.finish_reason:
                    self.step()
        return sequences

    @contextmanager
    def submitted(self, requests: list[Request], arrival: float) -> Iterator[list[Sequence]]:
        """The requests do not outlive the block, however it ends."""
        sequences = [self.sequence(request, arrival) for request in requests]
        try:
            for sequence in sequences:
                self.submit(sequence)
            yield sequences
        finally:
            self.cancel(sequences)

    @contextmanager
    def finish_and_retain(self, request: Request) -> Iterator[tuple[Sequence, PageTable]]:
        """Run an `inspected` request to its end, and keep its pages from everyone else until the block ends."""
        sequence = self.sequence(request, self.clock.now())
        try:
            self.submit(sequence)
            while not sequence.finish_reason:
                self.step()
            yield sequence, self.state.retained.get(sequence.id, NOTHING)
        finally:
            with uninterrupted():
                self.cancel([sequence])
                self.state.release_retained(sequence)

    @contextmanager
    def using_the_backend(self) -> Iterator[None]:
        self._refuse_if_failed()
        try:
            yield
        except EngineDeadError as error:
            raise self._fail(error) from error

    def _idle(self, now: float) -> str:
        if self.loader and self.state.running:
            self.loader.wait(LONGEST_WAIT)
        else:
            self.clock.wait_until(self.state.waiting[0].arrival)
        self.state.counts.update(("iterations", "idle_iterations"))
        self.trace.record(self.state, now, self.clock.now(), None, PlanResult(), (), {})
        return "progressed"

    def _iterate(self, now: float) -> str:
        state = self.state
        plan = planner.plan(state, now)
        if self.loader:
            with uninterrupted():
                self.loader.start(state, plan, now)
        if plan.idle:
            return self._idle(now)
        if plan.evicted:
            with uninterrupted():
                prepare(state, plan)
        self._running = plan
        with self.using_the_backend():
            result = self.backend.run(plan)
        self._running = None
        for observer in self.observers:
            observer(plan, result)
        if self.loader:
            self.loader.save(state, plan, result)
        self._commit(plan, result, now)
        return "stalled" if plan.stalled else "progressed"

    def _commit(self, plan: Plan, result: PlanResult, started: float) -> None:
        state, clock = self.state, self.clock
        informed = [state.open[id] for id in {*result.attention, *result.drift}]
        choices = {each.id: consult(each, result, clock) for each in informed if can_select(each, result)}
        tables = self.trace.tables(state, plan)
        with uninterrupted():
            try:
                ended = commit(state, plan, result, choices, now := clock.now())
            except Exception as error:  # out of memory, or a fault of ours: either way the state is half changed
                raise self._fail(error) from error
            self.trace.record(state, started, now, plan, result, ended, tables)

    def _fail(self, error: Exception) -> EngineDeadError:
        """End every open request with the error, and keep it for every later caller."""
        with uninterrupted():
            self.failure = f"the engine has failed, so make a new one: {str(error) or type(error).__name__}"
            old, self.state = self.state, State(self.state.limits)
            self.state.counts, self.state.cache.evictions = old.counts, old.cache.evictions
            for sequence in old.open.values():
                sequence.fail(self.failure, error)
                old.counts["failed"] += sequence.group_id == sequence.id and not sequence.request.encode_only
        return EngineDeadError(self.failure)

    def _refuse_if_failed(self) -> None:
        if self.failure:
            raise EngineDeadError(self.failure)
