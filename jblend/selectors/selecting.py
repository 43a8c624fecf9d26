"""Run a selector, and check what it returned."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jblend.errors import JblendError
from jblend.selectors.base import Evidence, Selector, top_k


class Selection(NamedTuple):
    """The chunk tokens that a selector chose, and the scores of all."""

    indices: Int[np.ndarray, " selected"]  # ascending; among the chunk tokens, and not in the prompt
    scores: Float[np.ndarray, " chunk_tokens"]
    # True where a chosen token keeps its cached KV in a layer. None if all are replaced in every layer.
    keeps_cached: Bool[np.ndarray, "layers chunk_tokens"] | None = None


def select(
    selector: Selector, evidence: Evidence, is_extra: Bool[np.ndarray, " chunk_tokens"] | None = None
) -> Selection:
    """Run a selector. It cannot choose an encoder's extra tokens, which have no ids to be computed from."""
    count = len(evidence.token_ids)
    is_real = np.ones(count, bool) if is_extra is None else ~is_extra
    if selector._selects_for_itself:
        by_layer = _masks_by_layer(selector.select(evidence), count, evidence.layers) & is_real
        in_any_layer = by_layer.any(0)
        keeps_cached = in_any_layer & ~by_layer
        return Selection(np.flatnonzero(in_any_layer), by_layer.mean(0), keeps_cached if keeps_cached.any() else None)

    scores = np.array(selector.score(evidence), np.float64)
    if scores.shape != (count,):
        raise JblendError(f"it returned scores of shape {scores.shape} for {count} chunk tokens")
    if np.isnan(scores).any():
        raise JblendError("its scores hold NaN")
    candidates = np.flatnonzero(is_real)
    best = top_k(scores[candidates], selector._budget_for(evidence, len(candidates)))
    return Selection(candidates[best], scores)


def _masks_by_layer(chosen: Any, count: int, layers: int) -> Bool[np.ndarray, "sets chunk_tokens"]:
    """Return what `Selector.select` returned as masks: one for all layers, or one for each."""
    items = _as_list(chosen)
    if not items or not _is_collection(items[0]):
        return _as_mask(items, count)[None]
    if len(items) != layers:
        raise JblendError(f"it returned {len(items)} sets of tokens, and the model has {layers} layers")
    return np.stack([_as_mask(_as_list(item), count) for item in items])


def _is_collection(value: Any) -> bool:
    return isinstance(value, list | tuple | set | frozenset | range) or getattr(value, "ndim", 0) > 0


def _as_list(chosen: Any) -> list[Any]:
    if not _is_collection(chosen):
        raise JblendError(f"select must return indices or a mask, not {type(chosen).__name__}")
    return list(np.asarray(chosen) if hasattr(chosen, "ndim") else chosen)


def _as_mask(items: list[Any], count: int) -> Bool[np.ndarray, " chunk_tokens"]:
    array = np.array(items) if items else np.zeros(0, int)
    if array.dtype == bool and array.shape == (count,):
        return array
    if array.dtype.kind not in "iu" or array.ndim != 1:
        shape = f"{array.dtype}{list(array.shape)}"
        raise JblendError(f"select must return whole numbers, or a mask of {count} booleans, not {shape}")
    outside = array[(array < 0) | (array >= count)]
    if len(outside):
        raise JblendError(f"it chose the index {outside[0]}, and the chunk tokens are 0 to {count - 1}")
    mask = np.zeros(count, bool)
    mask[array] = True
    return mask
