"""Step the engine in one thread, behind a bounded queue that the HTTP thread fills."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf
from queue import Empty, SimpleQueue
from threading import Lock
from time import monotonic

from jblend.engine import Engine
from jblend.errors import EngineDeadError, JblendError
from jblend.messages.request import Request
from jblend.selectors import FullPrefill
from jblend.server.api_error import CLIENT_CLOSED_REQUEST, SHUTTING_DOWN, APIError, field_named_by
from jblend.server.request_state import ChoiceCursor, RequestState
from jblend.server.reuse import ReuseMonitor

log = logging.getLogger(__name__)
MAX_STEP_SECONDS = 600  # after this, the device counts as hung
IDLE_POLL_SECONDS = 0.1  # how long an idle thread waits before it looks for a shutdown


class AsyncEngine:
    """Lets asyncio tasks share an `Engine`, which only the thread that calls `run_engine_loop` may drive.

    Other threads may call `admit`, `add_request`, `abort`, `forget_chunks` and `drain`, and read the attributes.
    None of that waits.
    """

    def __init__(self, engine: Engine, max_requests: int, detects_documents: bool = False) -> None:
        self.stats = engine.stats  # a snapshot, renewed after each step
        self.reuse = ReuseMonitor(detects_documents)
        self.open_choices = 0  # of all admitted requests; `max_requests` bounds it
        self.warmed_up = False
        self.closed = False
        # Called for each answered prompt, with the seconds to its first token and to its last.
        self.record_latencies: Callable[[float | None, float], None] = lambda ttft, latency: None
        self._engine = engine
        self._max_requests = max_requests
        # Calls that other threads ask the engine's thread to make, in order.
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._admitted: set[RequestState] = set()  # being tokenized, in `_commands`, or in the engine
        self._admission_lock = Lock()
        self._in_engine: dict[RequestState, None] = {}  # an ordered set
        self._drain_deadline = inf  # infinite until a drain begins
        self._step_started_at = inf  # infinite while no step runs
        self._failure: str | None = None

    @property
    def failure(self) -> str | None:
        """Why the engine is dead or hung, or None while it is healthy."""
        hung = monotonic() - self._step_started_at > MAX_STEP_SECONDS
        return self._failure or (f"the engine has been in one step for over {MAX_STEP_SECONDS} s" if hung else None)

    @property
    def draining(self) -> bool:
        return self._drain_deadline < inf

    def drain_timed_out(self) -> bool:
        return monotonic() >= self._drain_deadline

    def admit(self, num_choices: int, stream: bool) -> RequestState:
        """Reserve room in the queue for an HTTP request, before it is tokenized. Raises `APIError` if there is none."""
        limit = self._max_requests
        if num_choices > limit:
            raise APIError(400, f"it asks for {num_choices:,} answers, over this server's limit of {limit:,} at once")
        with self._admission_lock:
            if self.failure or self.draining or self.closed:
                raise APIError(503, self.failure or SHUTTING_DOWN)
            if self.open_choices + num_choices > limit:
                raise APIError(429, f"the queue of {limit:,} is full; try again", code="queue_full")
            state = RequestState(num_choices, stream, arrival=self._engine.now)
            self._admitted.add(state)
            self.open_choices += num_choices
        return state

    def add_request(self, state: RequestState, engine_requests: list[Request]) -> None:
        """Hand an admitted request to the engine's thread, now that it is tokenized."""
        state.engine_requests = engine_requests
        self._commands.put(partial(self._submit, state))

    def abort(self, state: RequestState) -> None:
        """Free whatever a request still holds, once its route has ended for any reason."""
        if not state.engine_requests:
            self._free_queue_room(state)
        elif state.outcome is None:
            error = APIError(CLIENT_CLOSED_REQUEST, "the client has left")
            self._commands.put(partial(self._finish_with_error, state, error))

    def forget_chunks(self, keys: set[bytes]) -> None:
        """Have the engine drop this KV from memory, before it takes in any later request."""
        self._commands.put(partial(self._engine.forget_chunks, keys))

    def drain(self, seconds: float) -> None:
        """Admit nothing new, and stop once all has ended or the time is up. A signal handler may call this."""
        self._drain_deadline = min(self._drain_deadline, monotonic() + seconds)

    def run_engine_loop(self) -> None:
        """Take in requests, step, and hand out the outputs, until the drain is over or the engine has failed."""
        self.stats = self._engine.stats  # first, so that whoever sees it ready sees the warm-up's compiles too
        self.warmed_up = True
        try:
            while not self.drain_timed_out() and (self._admitted or not self.draining):
                self._run_commands()
                if self._in_engine:
                    self._step()
                self.stats = self._engine.stats
                self._process_outputs()
                self.reuse.log_if_due()
        except Exception as error:
            self.mark_failed(error)

    def mark_failed(self, error: Exception) -> None:
        """Record that the engine is dead, so that `/health` and every later request get a 503."""
        self._failure = str(error) if isinstance(error, JblendError) else f"the engine has failed: {error!r}"
        log.error("%s", self._failure)

    def close(self) -> None:
        """Admit nothing more, and send each client that still waits an error that says why."""
        with self._admission_lock:
            self.closed = True
            unfinished = list(self._admitted)
        for state in unfinished:
            self._free_queue_room(state)
            state.finish(APIError(500, self._failure) if self._failure else APIError(503, SHUTTING_DOWN))

    def _run_commands(self) -> None:
        """Run the commands that are queued now. If the engine is idle, wait a short while for one."""
        idle = not self._in_engine
        with suppress(Empty):
            for _ in range(max(self._commands.qsize(), 1)):
                command = self._commands.get(block=idle, timeout=IDLE_POLL_SECONDS)
                command()

    def _submit(self, state: RequestState) -> None:
        """Submit the engine requests, and number their choices: the first prompt's samples, then the next one's."""
        state.handles = [self._engine.submit_request(request, state.arrival) for request in state.engine_requests]
        for handle in state.handles:
            if not handle.request.encode_only:
                for answer in handle.partial_answers():
                    state.cursors.append(ChoiceCursor(choice_index=len(state.cursors), handle=handle, answer=answer))
        self._in_engine[state] = None

    def _step(self) -> None:
        """Run one step. If the device refuses it, as for want of memory, fail the newest request of the batch.

        Otherwise the scheduler would make the same batch again.
        """
        self._step_started_at = monotonic()
        try:
            self._engine.step()
        except EngineDeadError:
            raise
        except JblendError as error:
            batch_ids = self._engine.requests_of_failed_step()
            if not batch_ids:
                raise
            state_by_id = {handle.id: state for state in self._in_engine for handle in state.handles}
            self._finish_with_error(state_by_id[max(batch_ids)], APIError(500, str(error)))
        finally:
            self._step_started_at = inf

    def _process_outputs(self) -> None:
        """Finish the requests that have ended, and pass new tokens to those that stream."""
        for state in list(self._in_engine):
            error = next((handle.error for handle in state.handles if handle.error), None)
            if error:
                field = field_named_by(error)  # as when a client's schema proves too much for the grammar engine
                self._finish_with_error(state, APIError(400 if field else 500, error, param=field))
            elif all(handle.finished for handle in state.handles):
                self._finish(state)
            elif state.stream and state.collect_deltas():
                state.wake_route()

    def _finish(self, state: RequestState) -> None:
        """Hand a request's last deltas and its usage to its route."""
        state.collect_deltas()
        for handle in state.handles:
            if not handle.request.encode_only:
                self.record_latencies(handle.ttft, self._engine.now - state.arrival)
                self.reuse.record(handle.usage, wants_reuse=not isinstance(handle.request.selector, FullPrefill))
        del self._in_engine[state]
        self._free_queue_room(state)
        state.finish([handle.usage for handle in state.handles])

    def _finish_with_error(self, state: RequestState, error: APIError) -> None:
        """Cancel whatever of a request still runs, and hand the error to its route, unless it has ended already."""
        if state.outcome is not None:
            return
        for handle in state.handles:
            self._engine.cancel(handle)
        if error.status == 500:
            log.warning("a request failed: %s", error.message)
        self._in_engine.pop(state, None)
        self._free_queue_room(state)
        state.finish(error)

    def _free_queue_room(self, state: RequestState) -> None:
        """Undo `admit`. A second call does nothing."""
        with self._admission_lock:
            if state in self._admitted:
                self._admitted.remove(state)
                self.open_choices -= state.num_choices
