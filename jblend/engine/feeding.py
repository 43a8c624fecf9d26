"""Run any number of requests through an engine in bounded memory."""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import TypeVar

from jblend.engine.engine import Engine
from jblend.engine.handle import Handle
from jblend.errors import JblendError
from jblend.messages.completion import Completion

Tag = TypeVar("Tag")
MAX_WAITING = 256  # enough that the scheduler never runs dry
MAX_HELD = 8192  # requests and results, behind one that has not ended


def in_order(
    engine: Engine, submissions: Iterator[tuple[Tag, Handle | JblendError]]
) -> Iterator[tuple[Tag, Completion | JblendError]]:
    """Step the engine, and yield each submission's tag and outcome in the order of submission.

    Drawing an item from `submissions` submits its request, or gives the error that refused it.
    If a step raises, or Ctrl-C comes, the results that were waiting for an earlier one are yielded first.
    """
    held: deque[tuple[Tag, Handle | JblendError]] = deque()
    while True:
        room = min(MAX_WAITING - engine.stats.waiting, MAX_HELD - len(held))
        held.extend(islice(submissions, max(room, 0 if held else 1)))
        if not held:
            return
        if not _has_ended(held[0][1]):
            try:
                engine.step()
            except BaseException:
                yield from ((tag, _outcome(submitted)) for tag, submitted in held if _has_ended(submitted))
                raise
        while held and _has_ended(held[0][1]):
            tag, submitted = held.popleft()
            yield tag, _outcome(submitted)


def _has_ended(submitted: Handle | JblendError) -> bool:
    return isinstance(submitted, JblendError) or submitted.finished


def _outcome(submitted: Handle | JblendError) -> Completion | JblendError:
    return submitted if isinstance(submitted, JblendError) else submitted.result()
