"""KV Packet (arXiv 2604.13226), after ChuangtaoChen-TUM/KVPacket."""

from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jblend import errors, ops
from jblend.errors import JblendError
from jblend.hooks import Encoder, EncoderInput
from jblend.methods.parameters import checked_array, require_weights_hash
from pallas_kernels.quantized import Matrix, dequantize

MAX_SOFT_TOKENS = 1024  # on each side


@dataclass(frozen=True, eq=False)
class KVPacket(Encoder):
    """Encode each chunk alone, between learned soft tokens that stay with it in the prompt.

    Args:
        header: The input embeddings before each chunk, [tokens, hidden].
        trailer: Those after it, [tokens, hidden].
        weights_hash: That of the model that it was trained for. Training sets it.

    Example:
        packet = learn.train(engine, KVPacket.untrained, texts)
        engine.generate(prompt, selector=packet)
    """

    header: np.ndarray = field(repr=False)
    trailer: np.ndarray = field(repr=False)
    weights_hash: bytes | None = field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "header", checked_array("header", self.header, "tokens", "hidden"))
        object.__setattr__(self, "trailer", checked_array("trailer", self.trailer, "tokens", "hidden"))
        require_weights_hash(self.weights_hash)

    @classmethod
    def untrained(cls, model: Any, *, header_tokens: int = 8, trailer_tokens: int = 8, seed: int = 0) -> Self:
        """Draw soft tokens from a normal distribution with the mean and the spread of the model's embeddings.

        Args:
            model: From `ops.load`.
            header_tokens: How many stand before each chunk.
            trailer_tokens: How many stand after it.
            seed: Of the draw.

        Returns:
            A starting point for `learn.train`.
        """
        header_tokens = errors.require_int("header_tokens", header_tokens, 0, MAX_SOFT_TOKENS)
        trailer_tokens = errors.require_int("trailer_tokens", trailer_tokens, 0, MAX_SOFT_TOKENS)
        random = np.random.default_rng(errors.require_int("seed", seed))
        # Rounded, so that devices that sum in another order make the same draw.
        mean, deviation = (round(float(moment), 4) for moment in _mean_and_deviation(model.embedding))
        tokens = random.normal(mean, deviation, (header_tokens + trailer_tokens, model.config.hidden))
        tokens *= model.config.embedding_multiplier
        return cls(tokens[:header_tokens], tokens[header_tokens:])

    def preamble(self) -> str:
        return "none"

    def extra_tokens(self) -> tuple[int, int]:
        return len(self.header), len(self.trailer)

    def trained_for(self) -> bytes | None:
        return self.weights_hash

    def encode(self, model: Any, chunk: EncoderInput) -> ops.KV:
        for tokens in (self.header, self.trailer):
            if tokens.shape[1] != model.config.hidden:
                raise JblendError(f"its soft tokens are {tokens.shape[1]} wide, and the model is {model.config.hidden}")
        trailer_rows = chunk.length - len(self.trailer) + jnp.arange(len(self.trailer))
        embeddings = ops.embed(model, chunk.ids)
        embeddings = embeddings.at[: len(self.header)].set(self.header)
        embeddings = embeddings.at[trailer_rows].set(self.trailer)
        return ops.prefill(model, None, embeddings=embeddings)[1]


@jax.jit
def _mean_and_deviation(embedding: Matrix) -> tuple[jax.Array, jax.Array]:
    wide = dequantize(embedding, jnp.float32)
    return wide.mean(), wide.std()
