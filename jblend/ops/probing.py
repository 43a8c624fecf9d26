"""The passes that yield a selector's evidence: the attention that a question pays, and the drift of cached KV."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P, lax
from jaxtyping import Float

from jblend.errors import JblendError
from jblend.model.batch import Batch, slots
from jblend.model.forward import forward, lay_out, sight
from jblend.model.parallel import along
from jblend.model.pool import Pool, read, write
from jblend.model.sharded import POOL, sharded
from jblend.model.weights import Model

Queries = Float[Array, "picked tokens heads head_dim"]


@partial(jax.jit, donate_argnames="pool", static_argnames="layers")
@sharded((along(2), POOL))
def probe(model: Model, pool: Pool, batch: Batch, layers: Sequence[int]) -> tuple[Queries, Pool]:
    """The batch's rotated queries at `layers` (a tuple or a range), seeing of each placed chunk only its digest.

    The prefix and the chunks are only read. The batch's own slots get scratch KV, which `importance` needs for its
    denominator and `step` then overwrites.
    """
    config = model.config
    rows = jnp.full(config.layers, len(layers)).at[_checked(model, layers)].set(jnp.arange(len(layers)))
    empty = jnp.zeros((len(layers), len(batch.ids), config.heads, config.head_dim), pool.keys.dtype)

    def record(kept: Array, layer: Array, queries: Array, keys: Array, values: Array) -> Array:
        return kept.at[rows[layer]].set(queries.astype(kept.dtype), mode="drop")

    _, pool, queries = forward(model, pool, batch, max(layers), probing=True, notes=empty, record=record)
    return queries.astype(model.norm.dtype), pool


@partial(jax.jit, static_argnames="layers")
def importance(
    model: Model,
    pool: Pool,
    batch: Batch,
    queries: Queries,
    layers: Sequence[int],
    weights: Float[Array | np.ndarray, " tokens"] | Float[Array | np.ndarray, "picked tokens heads"] | None = None,
) -> Float[Array, "sequences context"]:
    """Each position's softmax probability over all keys, averaged over heads, `layers` and its sequence's queries.

    With `weights` (not negative), queries are summed by them instead: zero leaves a query out. They may differ by
    layer and head.
    """
    if len(queries) != len(layers):
        raise JblendError(f"the queries are of {len(queries)} layers, and {len(layers)} are named")
    if weights is None:
        weights = 1 / jnp.bincount(batch.sequences, length=len(batch.tables) + 1)[batch.sequences]
    _checked(model, layers)
    weights = jnp.asarray(weights)
    by_head = jnp.broadcast_to(weights[None, :, None] if weights.ndim == 1 else weights, queries.shape[:3])
    return _importance(model, pool, batch, queries, layers, by_head)


@sharded(P(), queries=along(2), weights=along(2))
def _importance(model: Model, pool: Pool, batch: Batch, queries: Array, layers: Sequence[int], weights: Array) -> Array:
    shares = [
        model.kernels.importance(queries[mine], pool.keys, places, layout, weights[mine], seen) * len(places)
        for mine, places, layout, seen in _by_group(model, pool, batch, layers)
    ]
    return model.parallel.all_reduce(jnp.stack(shares).sum(0)) / (len(layers) * model.parallel.devices)


@jax.jit
@sharded(P(), queries=along(2))
def peak_attention(
    model: Model, pool: Pool, batch: Batch, queries: Queries
) -> Float[Array, "layers sequences context"]:
    """The digest's score: in each layer, the most attention that any head of any later token gives a position."""
    groups = _by_group(model, pool, batch, range(model.config.layers))
    peaks = jnp.concatenate([model.kernels.peak(queries[mine], pool.keys, *rest) for mine, *rest in groups])
    return model.parallel.all_reduce_max(peaks[_index(np.argsort(np.ravel(pool.groups)).tolist(), len(peaks))])


@partial(jax.jit, donate_argnames="pool", static_argnames="layer")
@sharded((P(), POOL))
def drift(model: Model, pool: Pool, batch: Batch, layer: int) -> tuple[Float[Array, "2 tokens"], Pool]:
    """Compute the batch's placed tokens up to the KV of `layer`. Returns how far their keys and their values moved.

    The distances are squared. Both keys are rotated to one position, which leaves their distance as it was.
    """
    where, layers = slots(batch, pool), jnp.array([layer])
    # The barrier puts the read before the write, so that the pool is not copied.
    cached, pool = lax.optimization_barrier((read(pool, layers, where), pool))
    if not model.unroll:  # a CPU drops that barrier, and keeps the order only if a write depends on the read
        pool = write(pool, layers, where, *cached)
    _, renewed, _ = forward(model, pool, batch, layer)
    moved = read(renewed, layers, where).astype(jnp.float32) - cached.astype(jnp.float32)
    return model.parallel.all_reduce((moved**2).sum((1, 3, 4))) / model.parallel.kv_head_copies, replace(
        renewed, hidden=pool.hidden
    )


def _by_group(model: Model, pool: Pool, batch: Batch, layers: Sequence[int]) -> Iterator[tuple[Any, ...]]:
    """For each group with some of `layers`: an index of those, their places in its pages, its layout and its sight."""
    for group, members in enumerate(pool.groups):
        if mine := [at for at, layer in enumerate(layers) if layer in members]:
            places = jnp.array([members.index(layers[at]) for at in mine], jnp.int32)
            yield _index(mine, len(layers)), places, lay_out(model, pool, batch, len(mine), group), sight(model, group)


def _index(picked: list[int], count: int) -> Any:
    """Taking all in their order copies nothing."""
    return slice(None) if picked == list(range(count)) else np.array(picked)


def _checked(model: Model, layers: Sequence[int]) -> Array:
    if not layers or len(set(layers) & set(range(model.config.layers))) < len(layers):
        raise JblendError(f"layers must differ and lie from 0 to {model.config.layers - 1}, not {layers}")
    return jnp.array(tuple(layers), jnp.int32)
