"""Put a request's evidence before its selector, and keep what that chose."""

from traceback import format_exception_only
from typing import NamedTuple

import numpy as np

from jblend.host.clock import Clock
from jblend.messages.plan import PlanResult
from jblend.scheduler.sequence import NOTHING, Sequence
from jblend.selectors.base import Evidence, select


class Choice(NamedTuple):
    """What a selector made of a request: indices among its chunk tokens and their scores, or an error."""

    selected: np.ndarray
    scores: np.ndarray
    seconds: float = 0
    error: str | None = None
    cause: Exception | None = None


def can_select(sequence: Sequence, result: PlanResult) -> bool:
    """Whether `result` brings the last of the evidence."""
    if sequence.needs_probe or sequence.selected is not None:
        return sequence.id in result.attention
    return len(sequence.drift) + len(result.drift.get(sequence.id, ())) == len(sequence.request.chunks)


def consult(sequence: Sequence, result: PlanResult, clock: Clock) -> Choice:
    """Run the selector. It may be the user's code, so nothing changes yet."""
    request, (start, stop), started = sequence.request, sequence.span, clock.now()
    attention, drift = result.attention.get(sequence.id), sequence.drift + result.drift.get(sequence.id, [])
    if not request.chunks or request.selector.ratio <= 0:
        return Choice(NOTHING, sequence.scores)
    evidence = Evidence(
        sequence.tokens[start:stop].copy(),
        request.prompt.chunk_spans,
        (np.zeros(stop - start) if attention is None else attention[start:stop]) if request.layers else None,
        np.concatenate(drift, 1) if drift else None,
        np.exp(request.features @ request.learned.staleness) if request.learned else None,
    )
    try:
        return Choice(*select(request.selector, evidence), clock.now() - started)
    except Exception as error:
        said = "".join(format_exception_only(error)).strip()  # which survives a broken __str__
        return Choice(
            NOTHING, sequence.scores, 0, f"the selector {type(request.selector).__name__} failed: {said}", error
        )


def choose(sequence: Sequence, choice: Choice) -> None:
    if choice.error:
        return sequence.fail(choice.error, choice.cause)
    selected = sequence.span[0] + choice.selected
    sequence.selected = selected[selected < sequence.frontier]  # the last token is `computed`
    sequence.scores, sequence.drift = choice.scores, []
    wanted = sequence.request.keys  # outlines have served their purpose
    sequence.fetched = {key: entry for key, entry in sequence.fetched.items() if key in wanted}
    if len(choice.selected):
        sequence.times["select"] += choice.seconds
