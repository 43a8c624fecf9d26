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
    """Recompute just the positions that the caller names.

    Args:
        positions: Positions in the whole prompt, as in `completion.blend.recomputed`. Each must be a chunk token's.
    """

    ratio: float = field(default=1.0, init=False, repr=False)
    positions: Sequence[int] = ()

    def __post_init__(self) -> None:
        positions = errors.require_list("positions", self.positions, "whole numbers")
        distinct = {errors.require_int("a position", position) for position in positions}
        object.__setattr__(self, "positions", tuple(sorted(distinct)))

    def score(self, evidence: Evidence) -> Bool[np.ndarray, " chunk_tokens"]:
        return np.isin(evidence.positions, self.positions)

    def _budget_for(self, evidence: Evidence, candidates: int) -> int:
        return int(self.score(evidence).sum())

    def _check(self, prompt: TokenPrompt) -> None:
        outside = sorted(set(self.positions).difference(prompt.chunk_positions.tolist()))
        if outside:
            spans = prompt.chunk_spans
            where = (
                f"those are {spans[0][0]:,} to {spans[-1][1] - 1:,}" if any(prompt.chunks) else "this prompt has none"
            )
            but = ", but for the gaps" if prompt.gaps else ""
            raise JblendError(f"position {outside[0]:,} is not that of a chunk token; {where}{but}")
