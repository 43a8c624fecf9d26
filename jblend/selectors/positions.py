"""A selection that the caller makes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Bool

from jblend import errors
from jblend.errors import JblendError
from jblend.selectors.base import Evidence, Selector
from jblend.text.prompt import TokenPrompt


@dataclass(frozen=True)
class Positions(Selector):
    """Recompute just these positions of the prompt, counted as in `blend.recomputed`."""

    ratio: float = field(default=1.0, init=False, repr=False)
    positions: Sequence[int] = ()

    def __post_init__(self) -> None:
        given = errors.require_list("positions", self.positions, "whole numbers")
        object.__setattr__(self, "positions", tuple(sorted({errors.require_int("a position", each) for each in given})))

    def score(self, evidence: Evidence) -> Bool[np.ndarray, " chunk_tokens"]:
        return np.isin(evidence.positions, self.positions)

    def _budget(self, tokens: int) -> int:
        return len(self.positions)

    def _check(self, prompt: TokenPrompt) -> None:
        start, stop = len(prompt.prefix), len(prompt.ids) - len(prompt.question)
        if outside := [each for each in self.positions if not start <= each < stop]:
            where = f"those are {start:,} to {stop - 1:,}" if stop > start else "this prompt has none"
            raise JblendError(f"position {outside[0]:,} is not that of a chunk token; {where}")
