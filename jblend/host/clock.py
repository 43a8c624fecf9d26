"""The scheduler's only source of time, real or simulated."""

import time
from typing import Protocol

MAX_SLEEP_SECONDS = 3600  # in one call, since a huge one overflows


class Clock(Protocol):
    """Tells the time, and waits."""

    def now(self) -> float:
        """Return the seconds since the clock was made."""

    def wait_until(self, moment: float) -> None: ...


class WallClock:
    """Real time. Waiting sleeps."""

    def __init__(self) -> None:
        self._start = time.perf_counter()

    def now(self) -> float:
        return time.perf_counter() - self._start

    def wait_until(self, moment: float) -> None:
        seconds_left = moment - self.now()
        while seconds_left > 0:
            time.sleep(min(seconds_left, MAX_SLEEP_SECONDS))
            seconds_left = moment - self.now()


class SimulatedClock:
    """Time that passes only by waiting, which returns at once."""

    def __init__(self) -> None:
        self._now = 0.0

    def now(self) -> float:
        return self._now

    def wait_until(self, moment: float) -> None:
        self._now = max(self._now, moment)
