"""Time the phases of an iteration without making the host wait between them."""

from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter

import jax

from jblend.backends.executables import Executables
from jblend.backends.threads import submit_or_run


class Phases:
    """The host launches one phase after another. Meanwhile the `watcher` thread notes when the device ends each.

    A phase runs from the end of the one before it, so the phases add up to the iteration.
    """

    def __init__(self, executables: Executables, watcher: ThreadPoolExecutor) -> None:
        self._executables, self._watcher = executables, watcher
        self._started = perf_counter()
        self._ends: dict[str, Future[float]] = {}
        self._current = ""

    def begin(self, name: str) -> None:
        """The calls from now on belong to this phase."""
        if self._current:
            self._ends[self._current] = submit_or_run(self._watcher, _time_when_ready, self._executables.latest)
        self._current = name

    def seconds(self) -> dict[str, float]:
        """By phase. Call it when the device has done them all."""
        now = perf_counter()
        found, last = {}, self._started
        for name, end in self._ends.items():
            stop = min(end.result(), now)
            found[name] = stop - last
            last = stop
        return found | ({self._current: now - last} if self._current else {})

    def failed(self) -> str:
        """After an error: the first phase that the device failed in, or else the one being launched."""
        return next((name for name, end in self._ends.items() if end.exception()), self._current)


def _time_when_ready(flag: jax.Array | None) -> float:
    jax.block_until_ready(flag)
    return perf_counter()
