"""Time the phases of an iteration without making the host wait between them."""

from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter

import jax

from jblend.backends.executables import Executables
from jblend.backends.threads import submit_or_run


class PhaseTimer:
    """Times one iteration. While the host launches phase after phase, a thread notes when the device ends each.

    A phase runs from the end of the one before it, so the phases add up to the iteration.
    """

    def __init__(self, executables: Executables, thread: ThreadPoolExecutor) -> None:
        self._executables = executables
        self._thread = thread
        self._start_time = perf_counter()
        self._end_times: dict[str, Future[float]] = {}  # of all phases but the current one
        self._current = ""

    def begin(self, phase: str) -> None:
        """Count the calls from now on as this phase."""
        if self._current:
            self._end_times[self._current] = submit_or_run(self._thread, _time_when_ready, self._executables.latest)
        self._current = phase

    def seconds(self) -> dict[str, float]:
        """Return each phase's seconds. Call it when the device has done them all."""
        now = perf_counter()
        seconds = {}
        start = self._start_time
        for phase, end_time in self._end_times.items():
            end = min(end_time.result(), now)
            seconds[phase] = end - start
            start = end
        if self._current:
            seconds[self._current] = now - start
        return seconds

    def failed_phase(self) -> str:
        """After an error, return the first phase that the device failed in, or else the one being launched."""
        return next((phase for phase, end_time in self._end_times.items() if end_time.exception()), self._current)


def _time_when_ready(flag: jax.Array | None) -> float:
    jax.block_until_ready(flag)
    return perf_counter()
