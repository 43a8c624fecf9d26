"""What every selector shares: what it may ask for, what it is shown, the budget and the top-k."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int, Real

from jblend import errors
from jblend.errors import JblendError
from jblend.text.prompt import TokenPrompt


@dataclass(frozen=True, kw_only=True)
class Needs:
    """The work that must be done before a selector can score.

    `attention` names the layers at which the question's attention is wanted: "critical" (the model's profile), "all",
    "last", or their numbers. `digest` is the share of each chunk that the probe sees on its way there. `drift` asks for
    CacheBlend's pass, which also replaces every chunk token's KV at layer 1 by the fresh one. `calibrated` asks for
    what the profile has learned: corrected KV, `staleness`, and for "critical" its own layers and weighted heads.
    """

    attention: str | Sequence[int] | None = None
    digest: float = 1.0
    drift: bool = False
    calibrated: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "digest", errors.require_finite("digest", self.digest, 0, 1))
        errors.require_bool("drift", self.drift), errors.require_bool("calibrated", self.calibrated)
        if self.attention is None or (
            isinstance(self.attention, str) and self.attention in ("critical", "all", "last")
        ):
            return
        layers = tuple(
            errors.require_int("a layer", each) for each in errors.require_list("layers", self.attention, "numbers")
        )
        if not layers or len(set(layers)) < len(layers):
            raise errors.invalid_value("layers", "one or more different layers", self.attention)
        object.__setattr__(self, "attention", layers)

    def _layers(self, critical: tuple[int, ...], count: int) -> tuple[int, ...]:
        """The ascending layers to probe in a model of `count` layers."""
        if isinstance(self.attention, str):
            return tuple(sorted({"critical": critical, "all": range(count), "last": [count - 1]}[self.attention]))
        layers = tuple(sorted(self.attention or ()))
        if layers and layers[-1] >= count:
            raise JblendError(f"layer {layers[-1]} does not exist; this model's layers are 0 to {count - 1}")
        return layers


@dataclass(frozen=True)
class Evidence:
    """What is known about a prompt's chunk tokens, in the order of the prompt."""

    token_ids: Int[np.ndarray, " chunk_tokens"]
    _spans: Sequence[tuple[int, int]]
    _attention: Float[np.ndarray, " chunk_tokens"] | None = None
    _drift: Float[np.ndarray, "2 chunk_tokens"] | None = None
    _staleness: Float[np.ndarray, " chunk_tokens"] | None = None

    @cached_property
    def positions(self) -> Int[np.ndarray, " chunk_tokens"]:
        return np.arange(self._spans[0][0], self._spans[-1][1])

    @cached_property
    def chunk(self) -> Int[np.ndarray, " chunk_tokens"]:
        return np.repeat(np.arange(len(self._spans)), [stop - start for start, stop in self._spans])

    @cached_property
    def offset_in_chunk(self) -> Int[np.ndarray, " chunk_tokens"]:
        return np.concatenate([np.arange(stop - start) for start, stop in self._spans])

    @property
    def attention(self) -> Float[np.ndarray, " chunk_tokens"]:
        """The question's attention to each token, averaged over its queries, the heads and the layers asked for."""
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
        return self._drifts()[1]

    def _drifts(self) -> Float[np.ndarray, "2 chunk_tokens"]:
        if self._drift is None:
            raise JblendError("to read the drift, define needs() to return Needs(drift=True)")
        return self._drift


@dataclass(frozen=True)
class Selector(ABC):
    """Scores chunk tokens; the best `ratio` of them are recomputed. A subclass is a frozen dataclass with `score`."""

    ratio: float = 0.15

    def __post_init__(self) -> None:
        object.__setattr__(self, "ratio", errors.require_finite("ratio", self.ratio))
        self.needs()

    def needs(self) -> Needs:
        return Needs()

    @abstractmethod
    def score(self, evidence: Evidence) -> Real[np.ndarray, " chunk_tokens"]:
        """A number for each chunk token: the higher, the sooner it is recomputed."""

    def _budget(self, tokens: int) -> int:
        return budget(tokens, self.ratio)

    def _check(self, prompt: TokenPrompt) -> None:  # noqa: B027
        """Refuse a prompt that this selector cannot serve."""


def budget(tokens: int, ratio: float) -> int:
    """How many of `tokens` to recompute. Any positive ratio buys at least one."""
    return min(tokens, max(1, int(tokens * min(ratio, 1)))) if ratio > 0 else 0


def select(
    selector: Selector, evidence: Evidence
) -> tuple[Int[np.ndarray, " selected"], Float[np.ndarray, " chunk_tokens"]]:
    """The ascending indices of the best chunk tokens, ties going to the earlier, and the scores of all."""
    count = len(evidence.token_ids)
    scores = np.array(selector.score(evidence), np.float64)
    if scores.shape != (count,):
        raise JblendError(f"it returned scores of shape {scores.shape} for {count} chunk tokens")
    if np.isnan(scores).any():
        raise JblendError("its scores hold NaN")
    if not (most := selector._budget(count)):
        return np.zeros(0, int), scores
    lowest = np.partition(scores, count - most)[count - most]
    chosen = scores > lowest
    chosen[np.flatnonzero(scores == lowest)[: most - chosen.sum()]] = True
    return np.flatnonzero(chosen), scores
