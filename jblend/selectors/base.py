"""What every selector shares: the work that it can ask for, the evidence that it scores, and the top-k."""

from abc import ABC
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float, Int, Real

from jblend import errors
from jblend.errors import JblendError
from jblend.text.prompt import TokenPrompt, positions_in


@dataclass(frozen=True, kw_only=True)
class Needs:
    """The work that the engine must do before a selector can score. `Selector.needs` returns one.

    Attributes:
        attention: Ask for `evidence.attention` at these layers: "critical" (those of the model's profile), "all",
            "last", or their numbers from 0. The engine then runs the question over the cached KV, which is the probe.
        digest: The share of each chunk, from 0 to 1, that the probe sees on its way to those layers.
        drift: Ask for `evidence.key_drift` and `evidence.value_drift`. The engine then runs CacheBlend's pass, which
            also replaces every chunk token's KV at layer 1 by the fresh one.
        calibrated: Ask for what the profile has learned: corrected KV, `evidence.staleness`, and for "critical" its
            own layers and weighted heads.
        reduce: How `evidence.attention` joins the heads and the question's queries: their "mean", or their "max".
            Either way, the layers are then averaged.
    """

    attention: str | Sequence[int] | None = None
    digest: float = 1.0
    drift: bool = False
    calibrated: bool = False
    reduce: str = "mean"

    def __post_init__(self) -> None:
        object.__setattr__(self, "digest", errors.require_finite("digest", self.digest, 0, 1))
        errors.require_bool("drift", self.drift)
        errors.require_bool("calibrated", self.calibrated)
        if self.reduce not in ("mean", "max"):
            raise errors.invalid_value("reduce", '"mean" or "max"', self.reduce)
        is_named = isinstance(self.attention, str) and self.attention in ("critical", "all", "last")
        if self.attention is None or is_named:
            return
        layers = errors.require_list("layers", self.attention, "numbers")
        layers = tuple(errors.require_int("a layer", layer) for layer in layers)
        if not layers or len(set(layers)) < len(layers):
            raise errors.invalid_value("layers", "one or more different layers", self.attention)
        object.__setattr__(self, "attention", layers)

    def _layers(self, critical: tuple[int, ...], count: int) -> tuple[int, ...]:
        """Return the ascending layers to probe in a model of `count` layers. Refuses one that it does not have."""
        if isinstance(self.attention, str):
            return tuple(sorted({"critical": critical, "all": range(count), "last": [count - 1]}[self.attention]))
        layers = tuple(sorted(self.attention or ()))
        if layers and layers[-1] >= count:
            raise JblendError(f"layer {layers[-1]} does not exist; this model's layers are 0 to {count - 1}")
        return layers


@dataclass(frozen=True)
class Evidence:
    """What a selector scores by. Each array has one entry for each chunk token, in the order of the prompt.

    `token_ids`, `positions`, `chunk` and `offset_in_chunk` are always there, as is `layers`, the model's number of
    layers. `Needs` asks for the others. In a conversation a selector is asked once for each round, with its chunks.
    """

    token_ids: Int[np.ndarray, " chunk_tokens"]
    _spans: Sequence[tuple[int, int]]  # the (start, stop) positions of each chunk
    _attention: Float[np.ndarray, " chunk_tokens"] | None = None
    _drift: Float[np.ndarray, "2 chunk_tokens"] | None = None  # of keys, then of values
    _staleness: Float[np.ndarray, " chunk_tokens"] | None = None
    layers: int = 1

    @cached_property
    def positions(self) -> Int[np.ndarray, " chunk_tokens"]:
        """Each token's position in the whole prompt."""
        return positions_in(self._spans)

    @cached_property
    def chunk(self) -> Int[np.ndarray, " chunk_tokens"]:
        """The index of each token's chunk."""
        return np.repeat(np.arange(len(self._spans)), [stop - start for start, stop in self._spans])

    @cached_property
    def offset_in_chunk(self) -> Int[np.ndarray, " chunk_tokens"]:
        """Each token's position in its own chunk, from 0."""
        return np.concatenate([np.arange(stop - start) for start, stop in self._spans])

    @property
    def attention(self) -> Float[np.ndarray, " chunk_tokens"]:
        """The question's attention to each token, at the layers asked for; see `Needs.reduce`."""
        if self._attention is None:
            raise JblendError('to read evidence.attention, define needs() to return Needs(attention="critical")')
        return self._attention

    @property
    def staleness(self) -> Float[np.ndarray, " chunk_tokens"]:
        """A factor for how wrong each token's KV is likely to be. It is 1 where nothing learned is in use."""
        return np.ones(len(self.token_ids)) if self._staleness is None else self._staleness

    @property
    def key_drift(self) -> Float[np.ndarray, " chunk_tokens"]:
        """The squared distance between each token's cached and fresh keys at layer 1."""
        return self._drifts()[0]

    @property
    def value_drift(self) -> Float[np.ndarray, " chunk_tokens"]:
        """The squared distance between each token's cached and fresh values at layer 1."""
        return self._drifts()[1]

    def _drifts(self) -> Float[np.ndarray, "2 chunk_tokens"]:
        if self._drift is None:
            raise JblendError("to read the drift, define needs() to return Needs(drift=True)")
        return self._drift


@dataclass(frozen=True)
class Selector(ABC):  # noqa: B024
    """The base of all selectors. A selector scores chunk tokens, and the engine recomputes those that score highest.

    A subclass is a frozen dataclass that defines `score`, and `needs` if it wants more than ids and positions.
    For a budget of its own, or a set of tokens for each layer, it defines `select` in place of `score`.

    Args:
        ratio: The share of chunk tokens to recompute, rounded down, but at least one token if it is above 0.
            At 0 all cached KV is reused, and at 1 the result is that of full prefill.

    Example:
        @dataclass(frozen=True)
        class EarlyAttention(Selector):
            def needs(self):
                return Needs(attention="critical")

            def score(self, evidence):
                return evidence.attention / (1 + evidence.offset_in_chunk)
    """

    ratio: float = 0.15

    def __post_init__(self) -> None:
        object.__setattr__(self, "ratio", errors.require_finite("ratio", self.ratio))
        if type(self).score is Selector.score and not self._selects_for_itself:
            raise JblendError(f"the selector {type(self).__name__} must define score(evidence) or select(evidence)")
        self.needs()  # so that bad arguments are refused now, and not at the first request

    def needs(self) -> Needs:
        """Return the work that must be done before `score`. By default, none."""
        return Needs()

    def score(self, evidence: Evidence) -> Real[np.ndarray, " chunk_tokens"]:
        """Return a number for each chunk token, and no NaN. The highest are recomputed; ties go to the earlier."""
        raise NotImplementedError

    def select(self, evidence: Evidence) -> Any:
        """Return the chunk tokens to recompute, however many. By default they are the top `ratio` by `score`.

        They are indices into the evidence's arrays, or a boolean mask over those. `ratio` is the method's to use or
        to ignore, but at 0 nothing is asked and nothing recomputed.

        A list with one such set for each layer says where a token's cached KV is replaced. A token that is in any
        of the sets runs through every layer, so `usage` and `compute_share` count the union.
        """
        return top_k(np.asarray(self.score(evidence)), self._budget_for(evidence, len(evidence.token_ids)))

    @property
    def _selects_for_itself(self) -> bool:
        return type(self).select is not Selector.select

    def _budget_for(self, evidence: Evidence, candidates: int) -> int:
        return budget(candidates, self.ratio)

    def _check(self, prompt: TokenPrompt) -> None:  # noqa: B027
        """Refuse a prompt that this selector cannot serve."""


def budget(tokens: int, ratio: float) -> int:
    """Return how many of so many chunk tokens to recompute. Any positive ratio buys at least one."""
    return min(tokens, max(1, int(tokens * min(ratio, 1)))) if ratio > 0 else 0


def top_k(scores: Real[np.ndarray, " tokens"], k: int) -> Int[np.ndarray, " k"]:
    """Return the ascending indices of the `k` highest scores. Ties go to the earlier."""
    if not k:
        return np.zeros(0, int)
    kth_score = np.partition(scores, len(scores) - k)[len(scores) - k]
    chosen = scores > kth_score
    tied = np.flatnonzero(scores == kth_score)
    chosen[tied[: k - chosen.sum()]] = True
    return np.flatnonzero(chosen)
