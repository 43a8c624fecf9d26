"""QCFuse (arXiv 2606.05875)."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields

import numpy as np
from jaxtyping import Float

from jblend import errors
from jblend.selectors.base import Evidence, Needs, Selector


@dataclass(frozen=True)
class QCFuse(Selector):
    """Recompute what the question attends to at a few critical layers. From QCFuse (arXiv 2606.05875).

    The question runs only up to the deepest of them. On its way it sees a digest of each chunk: the few tokens that
    stand in for it. The method as published also has the setting `preamble="none"`.

    Args:
        ratio: The share of chunk tokens to recompute.
        digest: The share of each chunk in its digest, from 0 to 1. At 1 the whole cache is probed, and none is built.
        layers: The critical layers, counted from 0. By default, those of the model's profile.
        reduce: "mean" or "max", over the heads and the question's queries.
    """

    digest: float = 0.1
    layers: Sequence[int] | None = None
    reduce: str = field(default="mean", kw_only=True)

    def __post_init__(self) -> None:
        if self.layers is not None:
            object.__setattr__(self, "layers", errors.require_list("layers", self.layers, "numbers"))
        super().__post_init__()

    def __repr__(self) -> str:
        """Leave the default `reduce` out, since a sweep's stored rows know their selector by this text."""
        shown = [each.name for each in fields(self) if each.repr and (each.name != "reduce" or self.reduce != "mean")]
        return f"{type(self).__qualname__}({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"

    def needs(self) -> Needs:
        layers = "critical" if self.layers is None else self.layers
        return Needs(attention=layers, digest=self.digest, reduce=self.reduce)

    def score(self, evidence: Evidence) -> Float[np.ndarray, " chunk_tokens"]:
        return evidence.attention
