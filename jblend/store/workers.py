"""A thread pool for work that can hang for ever, as a lost network disk makes it.

The standard library's pool would then hang the process at its exit. This one delays the exit only until work stalls.
"""

import concurrent.futures.thread  # noqa: F401  # so that its exit hook is registered before ours
import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from time import monotonic
from typing import Any, TypeVar
from weakref import WeakSet

Result = TypeVar("Result")
MAX_WAIT_SECONDS = 3600  # in one call, since a huge timeout overflows
_ALL_POOLS: "WeakSet[ThreadPool]" = WeakSet()


class ThreadPool:
    """Starts jobs in order on daemon threads. Threads exist only while there are jobs, so nothing needs closing."""

    def __init__(self, max_threads: int, stall_seconds: float) -> None:
        """Work counts as stalled once no job has ended for `stall_seconds`. Each kind of work has a pool of its own."""
        self._max_threads = max_threads
        self._stall_seconds = stall_seconds
        self._queue: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._changed = threading.Condition()
        self._live_threads = 0
        self._last_progress = 0.0  # when a thread last started, or ended a job
        self._delaying_exit = False
        _ALL_POOLS.add(self)

    def submit(self, job: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()
        with self._changed:
            self._queue.append((future, job))
            if self._live_threads < self._max_threads:
                threading.Thread(target=self._work, name="jblend-store", daemon=True).start()
                self._live_threads += 1
                self._last_progress = monotonic()
            if not self._delaying_exit and not self.stalled:
                threading.Thread(target=self._delay_exit, name="jblend-store-exit", daemon=False).start()
                self._delaying_exit = True
        return future

    @property
    def stalled(self) -> bool:
        """Whether a new job would not start: all threads are busy, and no job has ended for `stall_seconds`."""
        return self._live_threads == self._max_threads and monotonic() - self._last_progress > self._stall_seconds

    def wait(self, until: Callable[[], bool] = lambda: False) -> bool:
        """Wait for all jobs to end, or for `until()` to be true. Returns False if work has stalled first."""
        with self._changed:
            while self._live_threads and not until():
                seconds_left = self._last_progress + self._stall_seconds - monotonic()
                if seconds_left <= 0:
                    return False
                self._changed.wait(min(seconds_left, MAX_WAIT_SECONDS))
        return True

    def _delay_exit(self) -> None:
        """Wait for the jobs on a thread that is no daemon, and so keeps the interpreter alive."""
        with self._changed:
            self.wait()
            self._delaying_exit = False

    def _work(self) -> None:
        while True:
            with self._changed:
                self._last_progress = monotonic()
                self._changed.notify_all()
                if not self._queue:
                    self._live_threads -= 1
                    return
                future, job = self._queue.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except Exception as error:
                    future.set_exception(error)
            del future, job  # they may hold device memory, which must be free before waiters wake


def _finish_all_jobs() -> None:
    for pool in list(_ALL_POOLS):
        pool.wait()


# At exit Python first stops its own thread pools, and s3fs cannot write without one. Only this hook runs before that.
threading._register_atexit(_finish_all_jobs)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_ALL_POOLS.clear)  # a child has none of their threads
