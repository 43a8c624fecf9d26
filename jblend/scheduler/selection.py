"""Run a request's selector on its evidence, and keep what that chose."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jblend import errors
from jblend.host.clock import Clock
from jblend.messages.plan import PlanResult, join_attention
from jblend.scheduler.kv_state import EMPTY
from jblend.scheduler.sequence import Sequence
from jblend.selectors.base import Evidence
from jblend.selectors.selecting import select


class Selection(NamedTuple):
    """What a selector returned, or the error that it raised."""

    indices: Int[np.ndarray, " selected"]  # among the chunk tokens
    scores: Float[np.ndarray, " chunk_tokens"]
    keeps_cached: Bool[np.ndarray, "layers chunk_tokens"] | None = None
    seconds: float = 0
    error: str | None = None
    cause: BaseException | None = None


def needs_evidence(sequence: Sequence) -> bool:
    """Say whether its selector must wait for the model: for a probe, or for the drift pass."""
    return sequence.blend.needs_probe or bool(sequence.request.measures_drift and sequence.request.chunks)


def can_select(sequence: Sequence, result: PlanResult) -> bool:
    """Say whether `result` brings the last of the evidence."""
    blend = sequence.blend
    if blend.needs_probe or blend.selected is not None:
        return sequence.id in result.attention
    return len(blend.drift) + len(result.drift.get(sequence.id, ())) == len(sequence.request.chunks)


def run_selector(sequence: Sequence, result: PlanResult, clock: Clock) -> Selection:
    """Ask the selector which tokens to recompute. It may be the user's code, so nothing changes yet."""
    started = clock.now()
    request = sequence.request
    if not request.chunks or request.selector.ratio <= 0:
        return Selection(EMPTY, sequence.blend.scores)
    evidence = _evidence(sequence, result)
    try:
        with errors.running_users_code(f"the selector {type(request.selector).__name__}"):
            indices, scores, keeps_cached = select(request.selector, evidence, request.is_extra)
    except errors.JblendError as error:
        return Selection(EMPTY, sequence.blend.scores, error=str(error), cause=error.__cause__)
    return Selection(indices, scores, keeps_cached, clock.now() - started)


def apply_selection(sequence: Sequence, selection: Selection) -> None:
    """Give the sequence its selection, or fail it with the selector's error."""
    if selection.error:
        sequence.fail(selection.error, selection.cause)
        return
    sequence.select(selection.indices, selection.scores, selection.keeps_cached)
    if len(selection.indices):
        sequence.timings.add("select", selection.seconds)


def _evidence(sequence: Sequence, result: PlanResult) -> Evidence:
    request = sequence.request
    blend = sequence.blend
    attention = None
    if sequence.id in result.attention:
        last_piece = result.attention[sequence.id][..., blend.start : blend.stop]
        by_layer = np.atleast_2d(join_attention(blend.probed_attention, last_piece, request.takes_max))
        attention = by_layer.mean(0)
    elif request.probed_layers:  # there is no question to probe with
        attention = np.zeros(blend.stop - blend.start)
    drift_by_chunk = blend.drift + result.drift.get(sequence.id, [])
    drift = np.concatenate(drift_by_chunk, 1) if drift_by_chunk else None
    token_ids = sequence.tokens.ids[blend.start : blend.stop].copy()
    return Evidence(token_ids, request.prompt.chunk_spans, attention, drift, request.staleness, request.model_layers)
