"""Run any number of requests through an engine in bounded memory."""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import TypeVar

from jblend.engine import Engine, Handle
from jblend.errors import JblendError
from jblend.messages.completion import Completion

Tag = TypeVar("Tag")
WAITING = 256  # enough that the scheduler never runs dry
HELD = 8192  # requests and results, behind one that has not ended


def in_order(
    engine: Engine, submissions: Iterator[tuple[Tag, Handle | JblendError]]
) -> Iterator[tuple[Tag, Completion | JblendError]]:
    """Each item of `submissions` submits a request as it is drawn, or says why not. Results keep their order.

    If a step raises, or Ctrl-C comes, the results that were waiting for an earlier one are given first.
    """
    open: deque[tuple[Tag, Handle | JblendError]] = deque()
    while True:
        open.extend(islice(submissions, max(min(WAITING - engine.stats.waiting, HELD - len(open)), not open)))
        if not open:
            return
        if _outcome(open[0][1]) is None:
            try:
                engine.step()
            except BaseException:
                yield from ((tag, outcome) for tag, each in open if (outcome := _outcome(each)) is not None)
                raise
        while open and (outcome := _outcome(open[0][1])) is not None:
            yield open.popleft()[0], outcome


def _outcome(submitted: Handle | JblendError) -> Completion | JblendError | None:
    return submitted.completion if isinstance(submitted, Handle) else submitted
