"""Learn which heads of the probe foresee the tokens whose stale KV harms the answer."""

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

CRITICAL, LEARNED = 3, 6  # how many layers
STEPS, RATE = 120, 0.1
HEAD_DECAY, TRAIT_DECAY = 1e-4, 1e-3


class Lesson(NamedTuple):
    """One question. `harm` sums to 1."""

    attention: Float[np.ndarray, "2 layers heads chunk_tokens"]
    features: Float[np.ndarray, "chunk_tokens features"]
    harm: Float[np.ndarray, " chunk_tokens"]


class Scorer(nnx.Module):
    """The logarithm of `Calibrated`'s score, times a sharpness that changes no ranking."""

    def __init__(self, heads: int, features: int) -> None:
        self.heads, self.features = nnx.Param(jnp.zeros(heads)), nnx.Param(jnp.zeros(features))
        self.sharpness = nnx.Param(jnp.zeros(()))

    def __call__(self, attention: Float[Array, "tokens heads"], features: Float[Array, "tokens features"]) -> Array:
        score = jnp.log(attention @ jnp.exp(self.heads[...]) + 1e-9) + features @ self.features[...]
        return score * jnp.exp(self.sharpness[...])


def critical_layers(lessons: Sequence[Lesson], ratio: float) -> tuple[int, ...]:
    """Those whose best tokens, by the question's plain attention, hold the most of the harm. The best comes first."""
    held = 0
    for attention, _, harm in lessons:
        best = np.argsort(-attention[0].mean(1))[:, : budget(len(harm), ratio)]
        held += harm[best].sum(1)
    return tuple(np.argsort(-held, kind="stable")[:CRITICAL].tolist())


def learn_scores(
    lessons: Sequence[Lesson], deepest: int
) -> tuple[tuple[int, ...], Float[np.ndarray, "2 picked heads"], Float[np.ndarray, " features"]]:
    """Train on all layers up to `deepest`, keep those that carry the most of the score, and train on them again."""
    heads, _ = _train(lessons, list(range(deepest + 1)))
    carried = heads * np.mean([each.attention[:, : deepest + 1].sum(-1) for each in lessons], 0)
    layers = sorted(np.argsort(-carried.sum((0, 2)))[:LEARNED].tolist())
    return tuple(layers), *_train(lessons, layers)


def _train(lessons: Sequence[Lesson], layers: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Minimize the cross-entropy from each question's harm to the softmax of its scores."""
    attention = np.concatenate([each.attention[:, layers].reshape(-1, len(each.harm)).T for each in lessons])
    features, harm = (np.concatenate([each[at] for each in lessons]) for at in (1, 2))
    owners = np.repeat(np.arange(len(lessons)), [len(each.harm) for each in lessons])
    scorer = Scorer(attention.shape[1], features.shape[1])
    optimizer = nnx.Optimizer(scorer, optax.adam(optax.cosine_decay_schedule(RATE, STEPS, 0.1)), wrt=nnx.Param)

    def loss(scorer: Scorer, attention: Array, features: Array, harm: Array, owners: Array) -> Array:
        scores = scorer(attention, features)
        peaks = jax.lax.stop_gradient(jax.ops.segment_max(scores, owners, len(lessons)))
        totals = peaks + jnp.log(jax.ops.segment_sum(jnp.exp(scores - peaks[owners]), owners, len(lessons)))
        decay = HEAD_DECAY * (scorer.heads[...] ** 2).sum() + TRAIT_DECAY * (scorer.features[...] ** 2).sum()
        return (totals.sum() - harm @ scores) / len(lessons) + decay

    @nnx.jit
    def step(scorer: Scorer, optimizer: nnx.Optimizer, data: tuple[Array, ...]) -> None:
        optimizer.update(scorer, nnx.grad(loss)(scorer, *data))

    data = jax.device_put((attention, features, harm, owners))
    for _ in range(STEPS):
        step(scorer, optimizer, data)
    heads = np.exp(np.asarray(scorer.heads[...])).reshape(2, len(layers), -1)
    return 0.5 * heads / heads.mean(), np.asarray(scorer.features[...])
