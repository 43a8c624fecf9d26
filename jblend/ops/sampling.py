"""Choose next tokens on the device. Settings are data, and the host only picks how much work to launch."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float, Int, UInt32

from jblend.messages.request import MAX_TOP_TOKENS

# One row of `SamplingParams` as the host keeps it, so that a step's rows are gathered and uploaded in one piece.
DRAW_SETTINGS = np.dtype(
    [
        ("temperature", "f4"),
        ("top_k", "i4"),
        ("top_p", "f4"),
        ("min_p", "f4"),
        ("penalties", "f4", 3),
        ("seed", "u4", 2),
        ("branch", "i4"),
        ("position", "i4"),
        ("given", "i4"),
        ("searches", "i4"),
    ]
)


@struct.dataclass
class SamplingParams:
    """For each output row: temperature 0 is greedy, and top_k 0, top_p 1 and min_p 0 keep everything."""

    temperature: Float[Array | np.ndarray, " outputs"]
    top_k: Int[Array | np.ndarray, " outputs"]
    top_p: Float[Array | np.ndarray, " outputs"]
    min_p: Float[Array | np.ndarray, " outputs"]
    penalties: Float[Array | np.ndarray, "outputs 3"]  # repetition, presence and frequency
    seed: UInt32[Array | np.ndarray, "outputs 2"]
    branch: Int[Array | np.ndarray, " outputs"]
    position: Int[Array | np.ndarray, " outputs"]
    given: Int[Array | np.ndarray, " outputs"]  # the prompt's next token, or one past the vocabulary
    searches: Bool[Array | np.ndarray, " outputs"]

    @staticmethod
    def from_words(words: Int[Array | np.ndarray, "outputs words"]) -> "SamplingParams":
        """From records of `DRAW_SETTINGS`, viewed as int32."""
        fields = {}
        for name, (dtype, offset, *_) in (DRAW_SETTINGS.fields or {}).items():
            columns = words[:, offset // 4 : (offset + dtype.itemsize) // 4]
            fields[name] = lax.bitcast_convert_type(columns, dtype.base).reshape(-1, *dtype.shape)
        return SamplingParams(**fields | {"searches": fields["searches"] != 0})


class Listed(NamedTuple):
    """A row's best tokens."""

    tokens: Int[Array, "outputs listed"]
    scores: Float[Array, "outputs listed"]
    logprobs: Float[Array, "outputs listed"]


class Drawn(NamedTuple):
    tokens: Int[Array, " outputs"]
    logprobs: Float[Array, " outputs"]
    totals: Float[Array, " outputs"]  # logits less these are log-probabilities


@partial(jax.jit, static_argnames=("random", "truncates"))
def sample(
    logits: Float[Array, "outputs vocabulary"],
    draws: SamplingParams,
    seen: Int[Array, "outputs vocabulary"],
    random: bool = True,
    truncates: bool = True,
) -> Drawn:
    """Draw each row's next token, by its seed, branch and position alone, never by its neighbours or earlier draws.

    `seen` has twice a token's count in the answer, and one more if it is in the prompt.
    `random` may be false if every row is greedy, and `truncates` if none has top-k or top-p. The host knows both, and
    a branch on the device would stop a GPU.
    """
    totals = jax.nn.logsumexp(logits, -1, keepdims=True)
    scores = _penalized(logits, totals, draws, seen)
    tokens = scores.argmax(-1)
    if random:
        tokens = jnp.where(draws.temperature > 0, _draw(scores, draws, truncates), tokens)
    tokens = jnp.where(draws.given < logits.shape[1], draws.given, tokens)
    logprobs = jnp.take_along_axis(logits, tokens[:, None], 1) - totals
    return Drawn(tokens, logprobs[:, 0], totals[:, 0])


def list_best(
    logits: Float[Array, "outputs vocabulary"],
    draws: SamplingParams,
    seen: Int[Array, "outputs vocabulary"],
    penalize: Array,
) -> Listed:
    """Each row's best tokens: by the model alone, or with `penalize` as they are offered to a beam search."""
    totals = jax.nn.logsumexp(logits, -1, keepdims=True)
    scores = jnp.where(penalize, _penalized(logits, totals, draws, seen), logits)
    best, tokens = lax.top_k(scores, min(MAX_TOP_TOKENS, logits.shape[1]))
    return Listed(tokens, best, jnp.take_along_axis(logits, tokens, 1) - totals)


def _penalized(logits: Array, totals: Array, draws: SamplingParams, seen: Array) -> Float[Array, "outputs vocabulary"]:
    # As in transformers, a beam search penalizes log-probabilities, and sampling penalizes logits.
    scores = jnp.where(draws.searches[:, None], logits - totals, logits)
    repetition, presence, frequency = jnp.split(jnp.asarray(draws.penalties), 3, 1)
    counts = seen // 2
    scores = jnp.where(seen > 0, jnp.where(scores < 0, scores * repetition, scores / repetition), scores)
    return scores - presence * (counts > 0) - frequency * counts


def _draw(logits: Float[Array, "outputs vocabulary"], draws: SamplingParams, truncates: bool) -> Int[Array, " outputs"]:
    gaps = (logits.max(-1, keepdims=True) - logits) / jnp.maximum(draws.temperature, 1e-20)[:, None]
    within = lambda widest: gaps <= widest[:, None]
    kept = within(-jnp.log(draws.min_p))
    if truncates:
        top = within(_widest(gaps, jnp.ones_like(gaps), draws.top_k, draws.top_k > 0))
        shares = jnp.where(top, jnp.exp(-gaps), 0)
        kept &= top & within(_widest(gaps, shares, draws.top_p * shares.sum(-1), draws.top_p < 1))

    def one(scaled: Array, draw: SamplingParams) -> Array:
        key = jax.random.wrap_key_data(jnp.asarray(draw.seed), impl="threefry2x32")
        return jax.random.categorical(jax.random.fold_in(jax.random.fold_in(key, draw.branch), draw.position), scaled)

    return jax.vmap(one)(jnp.where(kept, -gaps, -jnp.inf), draws)


def _widest(gaps: Array, weights: Array, wanted: Array | np.ndarray, asks: Array | np.ndarray) -> Array:
    """For each row that asks, the least gap within which the weights reach `wanted`. For the others, infinity.

    Floats that are not negative have the order of their bits, so it is found a bit at a time. On a CPU, sorting the
    vocabulary would take longer than a small model's step.
    """
    bits = lax.bitcast_convert_type(jnp.abs(gaps), jnp.int32)

    def settle(index: Array, found: Array) -> Array:
        tried = found | 2**30 >> index
        return jnp.where(jnp.where(bits < tried[:, None], weights, 0).sum(-1) < wanted, tried, found)

    found = lax.bitcast_convert_type(lax.fori_loop(0, 31, settle, jnp.zeros(len(gaps), jnp.int32)), jnp.float32)
    return jnp.where(asks & ~jnp.isnan(found), found, jnp.inf)  # rounding can leave `wanted` out of reach
