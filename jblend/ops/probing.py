"""Probe with a question, and measure the attention that its queries pay to each position."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jblend.errors import JblendError
from jblend.model.batch import Batch
from jblend.model.forward import forward, lay_out
from jblend.model.pool import Pool
from jblend.model.weights import Model

Queries = Float[Array, "picked tokens heads head_dim"]


@partial(jax.jit, donate_argnames="pool", static_argnames="layers")
def probe(model: Model, pool: Pool, batch: Batch, layers: Sequence[int]) -> tuple[Queries, Pool]:
    """The batch's rotated queries at `layers` (a tuple or a range), seeing of each placed chunk only its digest.

    The prefix and the chunks are only read. The batch's own slots get scratch KV, which `importance` needs for its
    denominator and `step` then overwrites.
    """
    config = model.config
    rows = jnp.full(config.layers, len(layers)).at[_checked(model, layers)].set(jnp.arange(len(layers)))
    empty = jnp.zeros((len(layers), len(batch.ids), config.heads, config.head_dim), pool.keys.dtype)

    def record(kept: Array, layer: Array, queries: Array, keys: Array, values: Array) -> Array:
        return kept.at[rows[layer]].set(queries, mode="drop")

    _, pool, queries = forward(model, pool, batch, max(layers), probing=True, notes=empty, record=record)
    return queries, pool


@partial(jax.jit, static_argnames="layers")
def importance(
    model: Model,
    pool: Pool,
    batch: Batch,
    queries: Queries,
    layers: Sequence[int],
    weights: Float[Array | np.ndarray, " tokens"] | None = None,
) -> Float[Array, "sequences context"]:
    """Each position's softmax probability over all keys, averaged over heads, `layers` and its sequence's queries.

    With `weights` (not negative), queries are summed by them instead: zero leaves a query out.
    """
    if len(queries) != len(layers):
        raise JblendError(f"the queries are of {len(queries)} layers, and {len(layers)} are named")
    if weights is None:
        weights = 1 / jnp.bincount(batch.sequences, length=len(batch.tables) + 1)[batch.sequences]
    layout = lay_out(model, pool, batch, len(layers))
    return model.kernels.importance(queries, pool.keys, _checked(model, layers), layout, jnp.asarray(weights))


@jax.jit
def peak_attention(
    model: Model, pool: Pool, batch: Batch, queries: Queries
) -> Float[Array, "layers sequences context"]:
    """The digest's score: in each layer, the most attention that any head of any later token gives a position."""
    count = model.config.layers
    return model.kernels.peak(queries, pool.keys, jnp.arange(count), lay_out(model, pool, batch, count))


def _checked(model: Model, layers: Sequence[int]) -> Array:
    if not layers or len(set(layers) & set(range(model.config.layers))) < len(layers):
        raise JblendError(f"layers must differ and lie from 0 to {model.config.layers - 1}, not {layers}")
    return jnp.array(tuple(layers), jnp.int32)
