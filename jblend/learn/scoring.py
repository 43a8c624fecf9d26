"""Learn which of the probe's heads, and which features, predict the tokens whose stale KV harms the answer."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array
from jaxtyping import Float

from jblend.selectors.base import budget

CRITICAL_LAYER_COUNT = 3
LEARNED_LAYER_COUNT = 6
TRAINING_STEPS = 120
LEARNING_RATE = 0.1
HEAD_WEIGHT_DECAY = 1e-4
FEATURE_WEIGHT_DECAY = 1e-3


class TrainingExample(NamedTuple):
    """One question: what a selector can see of each chunk token, and the harm that it is to predict."""

    attention: Float[np.ndarray, "2 layers heads chunk_tokens"]  # of the whole question, and of its ending
    features: Float[np.ndarray, "chunk_tokens features"]
    harm: Float[np.ndarray, " chunk_tokens"]  # sums to 1


class ScoreWeights(NamedTuple):
    """The fields of `Learned` that decide a token's score."""

    layers: tuple[int, ...]
    heads: Float[np.ndarray, "2 picked heads"]
    staleness: Float[np.ndarray, " features"]


class Scorer(nnx.Module):
    """The logarithm of `Calibrated`'s score, times a sharpness that changes no ranking."""

    def __init__(self, heads: int, features: int) -> None:
        self.log_head_weights = nnx.Param(jnp.zeros(heads))
        self.feature_weights = nnx.Param(jnp.zeros(features))
        self.log_sharpness = nnx.Param(jnp.zeros(()))

    def __call__(self, attention: Float[Array, "tokens heads"], features: Float[Array, "tokens features"]) -> Array:
        log_attention = jnp.log(attention @ jnp.exp(self.log_head_weights[...]) + 1e-9)
        return (log_attention + features @ self.feature_weights[...]) * jnp.exp(self.log_sharpness[...])


def find_critical_layers(examples: Sequence[TrainingExample], ratio: float) -> tuple[int, ...]:
    """Return the layers whose top tokens, by the question's plain attention, hold the most harm. The best is first."""
    harm_by_layer = 0
    for example in examples:
        attention = example.attention[0].mean(1)  # [layers, chunk_tokens]
        top_tokens = np.argsort(-attention)[:, : budget(len(example.harm), ratio)]
        harm_by_layer += example.harm[top_tokens].sum(1)
    return tuple(np.argsort(-harm_by_layer, kind="stable")[:CRITICAL_LAYER_COUNT].tolist())


def learn_score_weights(examples: Sequence[TrainingExample], deepest_layer: int) -> ScoreWeights:
    """Train on all layers up to the deepest, keep those that carry the most of the score, and train on them again."""
    first_pass = _train(examples, list(range(deepest_layer + 1)))
    attention_by_head = np.mean([example.attention[:, : deepest_layer + 1].sum(-1) for example in examples], 0)
    score_by_layer = (first_pass.heads * attention_by_head).sum((0, 2))
    return _train(examples, sorted(np.argsort(-score_by_layer)[:LEARNED_LAYER_COUNT].tolist()))


def _train(examples: Sequence[TrainingExample], layers: list[int]) -> ScoreWeights:
    """Minimize the cross-entropy from each question's harm to the softmax of its scores."""
    # All examples' tokens form one ragged batch, with a column of attention for each head of each layer, twice.
    attention = np.concatenate([example.attention[:, layers].reshape(-1, len(example.harm)).T for example in examples])
    features = np.concatenate([example.features for example in examples])
    harm = np.concatenate([example.harm for example in examples])
    count = len(examples)
    segment_ids = np.repeat(np.arange(count), [len(example.harm) for example in examples])

    scorer = Scorer(attention.shape[1], features.shape[1])
    schedule = optax.cosine_decay_schedule(LEARNING_RATE, TRAINING_STEPS, alpha=0.1)
    optimizer = nnx.Optimizer(scorer, optax.adam(schedule), wrt=nnx.Param)

    def loss(scorer: Scorer, attention: Array, features: Array, harm: Array, segment_ids: Array) -> Array:
        scores = scorer(attention, features)
        maxima = jax.lax.stop_gradient(jax.ops.segment_max(scores, segment_ids, count))
        logsumexps = maxima + jnp.log(jax.ops.segment_sum(jnp.exp(scores - maxima[segment_ids]), segment_ids, count))
        decay = HEAD_WEIGHT_DECAY * (scorer.log_head_weights[...] ** 2).sum()
        decay += FEATURE_WEIGHT_DECAY * (scorer.feature_weights[...] ** 2).sum()
        return (logsumexps.sum() - harm @ scores) / count + decay

    @nnx.jit
    def step(scorer: Scorer, optimizer: nnx.Optimizer, batch: tuple[Array, ...]) -> None:
        optimizer.update(scorer, nnx.grad(loss)(scorer, *batch))

    batch = jax.device_put((attention, features, harm, segment_ids))
    for _ in range(TRAINING_STEPS):
        step(scorer, optimizer, batch)
    heads = np.exp(np.asarray(scorer.log_head_weights[...])).reshape(2, len(layers), -1)
    heads = 0.5 * heads / heads.mean()  # the same mean as `even_heads`
    return ScoreWeights(tuple(layers), heads, np.asarray(scorer.feature_weights[...]))
