"""The one thread that owns the engine, and the bounded queue in front of it."""

import logging
from collections.abc import Callable
from contextlib import suppress
from math import inf
from queue import Empty, SimpleQueue
from threading import Lock
from time import monotonic

from jblend.errors import EngineDeadError, JblendError
from jblend.messages.request import Request
from jblend.scheduler.loop import Loop
from jblend.scheduler.results import usage
from jblend.scheduler.stats import Stats
from jblend.server.jobs import Cursor, Job
from jblend.server.refusal import STOPPING, Refusal

log = logging.getLogger(__name__)
LONGEST_STEP = 600  # seconds, after which the device counts as hung


class Worker:
    """Other threads may call `admit`, `start`, `cancel` and `drain`, and read the attributes. None of that waits."""

    def __init__(self, loop: Loop, stats: Callable[[], Stats], places: int) -> None:
        self._loop, self._stats, self._places = loop, stats, places
        self._inbox: SimpleQueue[tuple[Callable[[Job], None], Job]] = SimpleQueue()
        self._admitted: set[Job] = set()
        self._started: dict[Job, None] = {}
        self._lock = Lock()  # for the admitted
        self._deadline = self._step_began = inf
        self._failure: str | None = None
        self.stats, self.taken, self.warm, self.closed = stats(), 0, False, False
        self.on_end: Callable[[float | None, float], None] = lambda first, last: None  # a request's two latencies

    @property
    def failure(self) -> str | None:
        hung = monotonic() - self._step_began > LONGEST_STEP
        return self._failure or (f"the engine has been in one step for over {LONGEST_STEP} s" if hung else None)

    @property
    def draining(self) -> bool:
        return self._deadline < inf

    @property
    def overdue(self) -> bool:
        return monotonic() >= self._deadline

    def admit(self, size: int, streams: bool) -> Job:
        if size > self._places:
            raise Refusal(400, f"it asks for {size:,} answers, over this server's limit of {self._places:,} at once")
        with self._lock:
            if self.failure or self.draining or self.closed:
                raise Refusal(503, self.failure or STOPPING)
            if self.taken + size > self._places:
                raise Refusal(429, f"the queue of {self._places:,} is full; try again", "queue_full")
            self._admitted.add(job := Job(size, streams, self._loop.clock.now()))
            self.taken += size
        return job

    def start(self, job: Job, requests: list[Request]) -> None:
        job.requests = requests
        self._inbox.put((self._submit, job))

    def cancel(self, job: Job) -> None:
        if not job.requests:
            self._release(job)
        elif job.outcome is None:
            self._inbox.put((lambda job: self._end(job, Refusal(499, "the client has left")), job))

    def drain(self, seconds: float) -> None:
        """Take nothing new, and stop once all has ended or the time is up. A signal handler may call this."""
        self._deadline = min(self._deadline, monotonic() + seconds)

    def run(self) -> None:
        """Returns when drained, or when the engine has failed."""
        self.stats, self.warm = self._stats(), True  # whoever sees it ready sees the warm-up's compiles too
        try:
            while not self.overdue and (self._admitted or not self.draining):
                self._receive()
                if self._started:
                    self._step()
                self._deliver()
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        self._failure = str(error) if isinstance(error, JblendError) else f"the engine has failed: {error!r}"
        log.error("%s", self._failure)

    def close(self) -> None:
        """Every client that still waits is told why it gets no more."""
        with self._lock:
            self.closed = True
            jobs = list(self._admitted)
        for job in jobs:
            self._release(job)
            job.outcome = Refusal(500, self._failure) if self._failure else Refusal(503, STOPPING)
            job.wake()

    def _receive(self) -> None:
        """With no work it waits, though not so long that a signal goes unseen."""
        with suppress(Empty):
            waits = not self._started
            for _ in range(max(self._inbox.qsize(), 1)):
                act, job = self._inbox.get(waits, 0.1)
                if job.outcome is None:
                    act(job)

    def _submit(self, job: Job) -> None:
        job.sequences = [self._loop.sequence(each, job.arrival) for each in job.requests]
        for each in job.sequences:
            self._loop.submit(each)
        answering = [each for each in job.sequences if not each.request.encode_only]
        answers = [(trunk, each) for trunk in answering for each in trunk.branches or [trunk]]
        job.cursors = [Cursor(choice, *each) for choice, each in enumerate(answers)]
        self._started[job] = None

    def _step(self) -> None:
        """A plan that the device refuses, as for want of memory, would come again. Its newest request gives way."""
        self._step_began = monotonic()
        try:
            self._loop.step()
        except JblendError as error:
            if isinstance(error, EngineDeadError) or not (tried := self._loop.attempted()):
                raise
            newest = max(each.group_id for each in tried)
            job = next(job for job in self._started if any(each.id == newest for each in job.sequences))
            self._end(job, Refusal(500, str(error)))
        finally:
            self._step_began = inf

    def _deliver(self) -> None:
        self.stats = self._stats()
        for job in list(self._started):
            if error := next((each.error for each in job.sequences if each.error), None):
                self._end(job, Refusal(500, error))
            elif all(each.finish_reason for each in job.sequences):
                job.gather(ended=True)
                self._end(job, None)
            elif job.gather(ended=False):
                job.wake()

    def _end(self, job: Job, refusal: Refusal | None) -> None:
        if refusal:
            self._loop.cancel(job.sequences)
            if refusal.status == 500:
                log.warning("a request failed: %s", refusal.message)
        else:
            for each in job.sequences:
                if not each.request.encode_only:
                    self.on_end(each.ttft, self._loop.clock.now() - job.arrival)
        self._started.pop(job, None)
        self._release(job)
        job.outcome, job.sequences, job.cursors = refusal or list(map(usage, job.sequences)), [], []
        job.wake()

    def _release(self, job: Job) -> None:
        with self._lock:
            if job in self._admitted:
                self._admitted.remove(job)
                self.taken -= job.size
