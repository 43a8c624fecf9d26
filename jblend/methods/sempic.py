"""SemPIC (arXiv 2607.28069), after jn12-29/SemPIC."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from jblend import errors, ops
from jblend.errors import JblendError
from jblend.hooks import Encoder, EncoderInput
from jblend.methods.parameters import checked_array, require_weights_hash

MAX_RANK = 256


@dataclass(frozen=True, eq=False)
class SemPIC(Encoder):
    """Encode each chunk alone, with a learned LoRA adapter. All else in the prompt is computed without it.

    Args:
        lora_a: LoRA's A by projection, such as "q_proj". Each is [layers, rank, inputs].
        lora_b: LoRA's B for the same projections. Each is [layers, outputs, rank].
        alpha: A projection's weight changes by `alpha / rank * B @ A`.
        weights_hash: That of the model that it was trained for. Training sets it.

    Example:
        sempic = learn.train(engine, SemPIC.untrained, texts)
        engine.generate(prompt, selector=sempic)
    """

    lora_a: Mapping[str, np.ndarray] = field(repr=False)
    lora_b: Mapping[str, np.ndarray] = field(repr=False)
    alpha: float = 16.0
    weights_hash: bytes | None = field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "lora_a", _checked_matrices("lora_a", self.lora_a, "rank", "inputs"))
        object.__setattr__(self, "lora_b", _checked_matrices("lora_b", self.lora_b, "outputs", "rank"))
        object.__setattr__(self, "alpha", errors.require_positive("alpha", self.alpha))
        require_weights_hash(self.weights_hash)
        if self.lora_a.keys() != self.lora_b.keys():
            raise JblendError(f"lora_a is for {sorted(self.lora_a)}, and lora_b for {sorted(self.lora_b)}")
        ranks = {a.shape[1] for a in self.lora_a.values()} | {b.shape[2] for b in self.lora_b.values()}
        if len(ranks) > 1 or 0 in ranks:
            raise errors.invalid_value("the rank", "above 0, and the same in all matrices", sorted(ranks))

    @classmethod
    def untrained(cls, model: Any, *, rank: int = 8, alpha: float = 16.0, seed: int = 0) -> Self:
        """Make an adapter on attention's four projections that changes nothing yet: as in peft, A is random and B is 0.

        Args:
            model: From `ops.load`.
            rank: That of the adapter.
            alpha: Over `rank`, this is its scale.
            seed: Of the draw.

        Returns:
            A starting point for `learn.train`.
        """
        rank = errors.require_int("rank", rank, 1, MAX_RANK)
        random = np.random.default_rng(errors.require_int("seed", seed))
        config = model.config
        lora_a = {}
        lora_b = {}
        for name, (outputs, inputs) in (config.projections["qkv"] | config.projections["out"]).items():
            projection = name.removeprefix("self_attn.")
            bound = inputs**-0.5
            lora_a[projection] = random.uniform(-bound, bound, (config.layers, rank, inputs))
            lora_b[projection] = np.zeros((config.layers, outputs, rank))
        return cls(lora_a, lora_b, alpha)

    def preamble(self) -> str:
        return "none"

    def trained_for(self) -> bytes | None:
        return self.weights_hash

    def encode(self, model: Any, chunk: EncoderInput) -> ops.KV:
        adapter = {name: (a, self.lora_b[name] * (self.alpha / a.shape[1])) for name, a in self.lora_a.items()}
        return ops.prefill(model, chunk.ids, adapter=adapter)[1]


def _checked_matrices(name: str, matrices: Any, *axes: str) -> dict[str, np.ndarray]:
    if not isinstance(matrices, Mapping) or not matrices:
        raise errors.invalid_value(name, 'a dict of arrays by projection, such as "q_proj"', matrices)
    return {
        errors.require_text(f"a key of {name}", projection): checked_array(
            f"{name}[{projection!r}]", matrix, "layers", *axes
        )
        for projection, matrix in matrices.items()
    }
