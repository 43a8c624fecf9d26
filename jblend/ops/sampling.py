"""Sample next tokens on the device. Sampling parameters are data, so changing them compiles nothing."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float, Int, UInt32

from jblend.messages.request import MAX_TOP_TOKENS
from jblend.text.grammar import MASK_BITS

# Twice the times that a token is in the answer, plus one if it is in the prompt.
TokenCounts = Int[Array, "outputs vocabulary"]
Logits = Float[Array, "outputs vocabulary"]
TokenMasks = UInt32[Array, "outputs mask_words"]  # a bit for each token, lowest first, that is set if it is allowed

# One row of `SamplingParams` as the host keeps it, so that a step's rows are gathered and uploaded in one piece.
SAMPLING_RECORD = np.dtype(
    [
        ("temperature", "f4"),
        ("top_k", "i4"),
        ("top_p", "f4"),
        ("min_p", "f4"),
        ("penalties", "f4", 3),
        ("seed", "u4", 2),
        ("branch", "i4"),
        ("position", "i4"),
        ("forced_token", "i4"),
        ("beam_search", "i4"),
    ]
)


@struct.dataclass
class SamplingParams:
    """How each output row is sampled. Temperature 0 is greedy, and top_k 0, top_p 1 and min_p 0 keep every token."""

    temperature: Float[Array | np.ndarray, " outputs"]
    top_k: Int[Array | np.ndarray, " outputs"]
    top_p: Float[Array | np.ndarray, " outputs"]
    min_p: Float[Array | np.ndarray, " outputs"]
    penalties: Float[Array | np.ndarray, "outputs 3"]  # repetition, presence and frequency
    seed: UInt32[Array | np.ndarray, "outputs 2"]
    branch: Int[Array | np.ndarray, " outputs"]  # which of its request's samples or beams the row is of
    position: Int[Array | np.ndarray, " outputs"]
    forced_token: Int[Array | np.ndarray, " outputs"]  # inside a prompt, its next token; else the vocabulary's size
    beam_search: Bool[Array | np.ndarray, " outputs"]

    @staticmethod
    def from_records(records: Int[Array | np.ndarray, "outputs words"]) -> "SamplingParams":
        """Unpack records of `SAMPLING_RECORD`, which the host has viewed as int32."""
        fields = {}
        for name, (dtype, offset, *_) in (SAMPLING_RECORD.fields or {}).items():
            columns = records[:, offset // 4 : (offset + dtype.itemsize) // 4]
            fields[name] = lax.bitcast_convert_type(columns, dtype.base).reshape(-1, *dtype.shape)
        fields["beam_search"] = fields["beam_search"] != 0
        return SamplingParams(**fields)


class SampledTokens(NamedTuple):
    """Each row's next token. Log-probabilities are the model's own, before penalties and temperature."""

    tokens: Int[Array, " outputs"]
    logprobs: Float[Array, " outputs"]
    logsumexp: Float[Array, " outputs"]  # a row's logits less this are its log-probabilities


class TopTokens(NamedTuple):
    """Each row's best tokens, in descending order of `scores`."""

    tokens: Int[Array, "outputs top"]
    scores: Float[Array, "outputs top"]
    logprobs: Float[Array, "outputs top"]


@partial(jax.jit, static_argnames=("random", "truncates"))
def sample(
    logits: Logits,
    params: SamplingParams,
    token_counts: TokenCounts,
    random: bool = True,
    truncates: bool = True,
    token_masks: TokenMasks | None = None,
) -> SampledTokens:
    """Sample each row's next token. The random key comes from its seed, branch and position, and from nothing else.

    `random` may be false if every row is greedy, and `truncates` if none has top-k or top-p. The host knows both, and
    a conditional on the device would stop a GPU. `token_masks` rule tokens out before temperature and the filters.
    """
    logsumexp = jax.nn.logsumexp(logits, -1, keepdims=True)
    scores = _apply_penalties(logits, logsumexp, params, token_counts)
    if token_masks is not None:
        scores = jnp.where(_unpack(token_masks, logits.shape[1]), scores, -jnp.inf)
    tokens = scores.argmax(-1)
    if random:
        tokens = jnp.where(params.temperature > 0, _sample_randomly(scores, params, truncates), tokens)
    tokens = jnp.where(params.forced_token < logits.shape[1], params.forced_token, tokens)
    logprobs = jnp.take_along_axis(logits, tokens[:, None], 1) - logsumexp
    return SampledTokens(tokens, logprobs[:, 0], logsumexp[:, 0])


def top_tokens(logits: Logits, params: SamplingParams, token_counts: TokenCounts, penalize: Array) -> TopTokens:
    """Return each row's best tokens: by the logits alone, or with `penalize` as candidates for a beam search."""
    logsumexp = jax.nn.logsumexp(logits, -1, keepdims=True)
    scores = jnp.where(penalize, _apply_penalties(logits, logsumexp, params, token_counts), logits)
    top_scores, tokens = lax.top_k(scores, min(MAX_TOP_TOKENS, logits.shape[1]))
    return TopTokens(tokens, top_scores, jnp.take_along_axis(logits, tokens, 1) - logsumexp)


def _unpack(masks: TokenMasks, vocabulary: int) -> Bool[Array, "outputs vocabulary"]:
    bits = (masks[:, :, None] >> jnp.arange(MASK_BITS, dtype=jnp.uint32)[None, None]) & 1
    return bits.reshape(len(masks), -1)[:, :vocabulary] != 0


def _apply_penalties(logits: Logits, logsumexp: Array, params: SamplingParams, token_counts: TokenCounts) -> Logits:
    """Apply the repetition penalty to the prompt's and the answer's tokens, and the other two to the answer's."""
    # As in transformers, a beam search penalizes log-probabilities, and sampling penalizes logits.
    scores = jnp.where(params.beam_search[:, None], logits - logsumexp, logits)
    repetition, presence, frequency = jnp.split(jnp.asarray(params.penalties), 3, 1)
    times_in_answer = token_counts // 2
    scores = jnp.where(token_counts > 0, jnp.where(scores < 0, scores * repetition, scores / repetition), scores)
    return scores - presence * (times_in_answer > 0) - frequency * times_in_answer


def _sample_randomly(logits: Logits, params: SamplingParams, truncates: bool) -> Int[Array, " outputs"]:
    """Sample after temperature, min-p, top-k and top-p. Each filter is a limit on a token's gap to the best one."""
    gaps = (logits.max(-1, keepdims=True) - logits) / jnp.maximum(params.temperature, 1e-20)[:, None]
    allowed = gaps <= (-jnp.log(params.min_p))[:, None]
    if truncates:
        in_top_k = gaps <= _cutoff_gap(gaps, jnp.ones_like(gaps), params.top_k, params.top_k > 0)[:, None]
        mass = jnp.where(in_top_k, jnp.exp(-gaps), 0)
        in_top_p = gaps <= _cutoff_gap(gaps, mass, params.top_p * mass.sum(-1), params.top_p < 1)[:, None]
        allowed &= in_top_k & in_top_p

    def sample_row(row_logits: Array, row: SamplingParams) -> Array:
        key = jax.random.wrap_key_data(jnp.asarray(row.seed), impl="threefry2x32")
        key = jax.random.fold_in(jax.random.fold_in(key, row.branch), row.position)
        return jax.random.categorical(key, row_logits)

    return jax.vmap(sample_row)(jnp.where(allowed, -gaps, -jnp.inf), params)


def _cutoff_gap(gaps: Array, weights: Array, target: Array | np.ndarray, enabled: Array | np.ndarray) -> Array:
    """Return each row's least gap within which the tokens' weights add up to `target`; infinity if not `enabled`.

    Floats that are not negative have the order of their bits, so this is a binary search, from the highest bit down.
    On a CPU, sorting the vocabulary would take longer than a small model's step.
    """
    gap_bits = lax.bitcast_convert_type(jnp.abs(gaps), jnp.int32)

    def decide_bit(index: Array, cutoff_bits: Array) -> Array:
        with_bit = cutoff_bits | (2**30 >> index)
        weight_below = jnp.where(gap_bits < with_bit[:, None], weights, 0).sum(-1)
        return jnp.where(weight_below < target, with_bit, cutoff_bits)

    cutoff = lax.bitcast_convert_type(lax.fori_loop(0, 31, decide_bit, jnp.zeros(len(gaps), jnp.int32)), jnp.float32)
    return jnp.where(enabled & ~jnp.isnan(cutoff), cutoff, jnp.inf)  # rounding can leave `target` out of reach
