"""Run a request's selector on its evidence, and keep what that chose."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jblend import errors
from jblend.host.clock import Clock
from jblend.messages.plan import PlanResult, join_attention
from jblend.messages.request import Request, Round
from jblend.scheduler.kv_state import EMPTY
from jblend.scheduler.sequence import Sequence
from jblend.selectors.base import Evidence
from jblend.selectors.selecting import select


class Selection(NamedTuple):
    """What a selector returned, or the error that it raised."""

    round: Round
    indices: Int[np.ndarray, " selected"]  # among the round's chunk tokens
    scores: Float[np.ndarray, " chunk_tokens"]
    keeps_cached: Bool[np.ndarray, "layers chunk_tokens"] | None = None
    seconds: float = 0
    error: str | None = None
    cause: BaseException | None = None


def needs_evidence(request: Request, round: Round) -> bool:
    """Say whether the selector must wait for the model: for a probe, or for the drift pass."""
    return request.needs_probe(round) or bool(request.measures_drift and round.chunks)


def can_select(sequence: Sequence, result: PlanResult) -> bool:
    """Say whether `result` brings the last of the evidence for the sequence's round."""
    blend = sequence.blend
    if blend.needs_probe or blend.selected is not None:
        return sequence.id in result.attention
    return len(blend.drift) + len(result.drift.get(sequence.id, ())) == len(blend.round.chunks)


def run_selector(sequence: Sequence, round: Round, result: PlanResult, clock: Clock) -> Selection:
    """Ask the selector which of a round's tokens to recompute. It may be the user's code, so nothing changes yet."""
    started = clock.now()
    request = sequence.request
    nothing = Selection(round, EMPTY, sequence.blend.scores[round.tokens])
    if not round.chunks or request.selector.ratio <= 0:
        return nothing
    evidence = _evidence(sequence, round, result)
    is_extra = None if request.is_extra is None else request.is_extra[round.tokens]
    try:
        with errors.running_users_code(f"the selector {type(request.selector).__name__}"):
            indices, scores, keeps_cached = select(request.selector, evidence, is_extra)
    except errors.JblendError as error:
        return nothing._replace(error=str(error), cause=error.__cause__)
    return Selection(round, indices, scores, keeps_cached, clock.now() - started)


def apply_selection(sequence: Sequence, selection: Selection) -> None:
    """Give the sequence its selection, or fail it with the selector's error."""
    if selection.error:
        sequence.fail(selection.error, selection.cause)
        return
    sequence.select(selection.round, selection.indices, selection.scores, selection.keeps_cached)
    if len(selection.indices):
        sequence.timings.add("select", selection.seconds)


def _evidence(sequence: Sequence, round: Round, result: PlanResult) -> Evidence:
    request = sequence.request
    blend = sequence.blend
    attention = None
    if sequence.id in result.attention:
        last_piece = result.attention[sequence.id][..., round.positions]
        by_layer = np.atleast_2d(join_attention(blend.probed_attention, last_piece, request.takes_max))
        attention = by_layer.mean(0)
    elif request.probed_layers:  # there is no question to probe with
        attention = np.zeros(len(round.positions))
    drift_by_chunk = blend.drift + result.drift.get(sequence.id, [])
    drift = np.concatenate(drift_by_chunk, 1) if drift_by_chunk else None
    staleness = None if request.staleness is None else request.staleness[round.tokens]
    token_ids = sequence.tokens.ids[round.positions]
    return Evidence(token_ids, round.spans, attention, drift, staleness, request.model_layers)
