"""The passes that yield a selector's evidence: the attention that a question pays, and the drift of cached KV."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P, lax
from jaxtyping import Bool, Float, Int

from jblend.errors import JblendError
from jblend.model.batch import Batch, kv_slots, page_tables_by_group
from jblend.model.forward import attention_layout, attention_window, forward
from jblend.model.parallel import split_on_axis
from jblend.model.pool import Pool, read_kv, write_kv
from jblend.model.sharded import POOL, sharded
from jblend.model.weights import Model
from pallas_kernels.layout import Layout
from pallas_kernels.visibility import AttentionWindow

MAX_UNROLLED_GROUPS = 4  # past this many, a CPU loops over the groups of layers
Queries = Float[Array, "picked tokens heads head_dim"]  # `picked` runs over the probed layers


@partial(jax.jit, donate_argnames="pool", static_argnames="layers")
@sharded(returns=(split_on_axis(2), POOL))
def probe(model: Model, pool: Pool, batch: Batch, layers: Sequence[int]) -> tuple[Queries, Pool]:
    """Run a question over placed KV, up to the deepest of `layers`, and return its queries for `importance`.

    Of each placed chunk it sees only the digest that `place` was given.

    Args:
        model: From `load`.
        pool: It is consumed. Only the batch's own slots are written: they get provisional KV, which `importance`
            needs for its softmax and `step` must then overwrite.
        batch: The question's tokens.
        layers: The layers to take queries from, as a tuple or a range.

    Returns:
        The rotated queries, [len(layers), tokens, heads, head_dim], and the new pool. Whatever the model's
        attention scale, their scores are `queries @ keys / sqrt(head_dim)`.
    """
    config = model.config
    # The other layers get an index past the end, so their writes are dropped.
    past_the_end = jnp.full(config.layers, len(layers))
    index_of_layer = past_the_end.at[_checked_layers(model, layers)].set(jnp.arange(len(layers)))
    empty = jnp.zeros((len(layers), len(batch.ids), config.heads, config.head_dim), pool.keys.dtype)

    def record_queries(recorded: Array, layer: Array, queries: Array, keys: Array, values: Array) -> Array:
        return recorded.at[index_of_layer[layer]].set(queries.astype(recorded.dtype), mode="drop")

    state = forward(
        model, pool, batch, stop_layer=max(layers), use_probe_mask=True, recorded=empty, record_qkv=record_queries
    )
    return state.recorded.astype(model.dtype), state.pool


@partial(jax.jit, static_argnames="layers")
def importance(
    model: Model,
    pool: Pool,
    batch: Batch,
    queries: Queries,
    layers: Sequence[int],
    weights: Float[Array | np.ndarray, " tokens"] | Float[Array | np.ndarray, "picked tokens heads"] | None = None,
) -> Float[Array, "sequences context"]:
    """Return the attention that each position gets from the queries. The softmax is over all keys, digest or not.

    Args:
        model: From `load`.
        pool: The one that `probe` returned. It is only read.
        batch: As given to `probe`.
        queries: From `probe`.
        layers: As given to `probe`.
        weights: Sum each run's queries by these, and do not average them. They are [tokens] or
            [len(layers), tokens, heads], and not negative. Zero leaves a query out.

    Returns:
        The softmax probabilities, [runs, positions], averaged over layers, heads and each run's queries.
    """
    if len(queries) != len(layers):
        raise JblendError(f"the queries are of {len(queries)} layers, and {len(layers)} are named")
    if weights is None:
        run_lengths = jnp.bincount(batch.sequence_of_row, length=len(batch.page_tables) + 1)  # the last is padding's
        weights = 1 / run_lengths[batch.sequence_of_row]
    _checked_layers(model, layers)
    weights = jnp.asarray(weights, jnp.float32)
    by_head = jnp.broadcast_to(weights[None, :, None] if weights.ndim == 1 else weights, queries.shape[:3])
    return _importance(model, pool, batch, queries, layers, by_head)


@sharded(returns=P(), queries=split_on_axis(2), weights=split_on_axis(2))
def _importance(model: Model, pool: Pool, batch: Batch, queries: Array, layers: Sequence[int], weights: Array) -> Array:
    def sum_over_layers(call: _GroupCall) -> Array:
        picked, pool_layers, layout, window = call
        mean = model.kernels.importance(queries[picked], pool.keys, pool_layers, layout, weights[picked], window)
        return (mean * len(pool_layers))[None]

    sums, _ = _map_groups(sum_over_layers, model, pool, batch, layers)
    return model.parallel.all_reduce(sums.sum(0)) / (len(layers) * model.parallel.devices)


@partial(jax.jit, static_argnames="layers")
@sharded(returns=P(), queries=split_on_axis(2))
def peak_attention(
    model: Model, pool: Pool, batch: Batch, queries: Queries, layers: Sequence[int], counts: Bool[Array, " tokens"]
) -> Float[Array, "picked sequences context"]:
    """Return, by layer, the most attention that a position gets from any head of a later row that `counts`."""
    # The kernel takes every row, so the others become padding, which must come last.
    order = jnp.argsort(~counts, stable=True)
    sequence_of_row = jnp.where(counts, batch.sequence_of_row, len(batch.page_tables))
    batch = replace(batch, positions=batch.positions[order], sequence_of_row=sequence_of_row[order])
    queries = queries[:, order]

    def peak_by_layer(call: _GroupCall) -> Array:
        return model.kernels.peak(queries[call.picked], pool.keys, call.pool_layers, call.layout, call.window)

    peaks, by_group = _map_groups(peak_by_layer, model, pool, batch, layers)
    layer_order = _as_index(np.argsort(by_group).tolist(), len(layers))
    return model.parallel.all_reduce_max(peaks[layer_order])


@partial(jax.jit, donate_argnames="pool", static_argnames="layer")
@sharded(returns=(P(), POOL))
def drift(model: Model, pool: Pool, batch: Batch, layer: int) -> tuple[Float[Array, "2 tokens"], Pool]:
    """Recompute placed tokens up to the KV of `layer`, and return how far their keys and their values moved there.

    The distances are squared. Both keys are rotated to one position, which leaves their distance as it was.
    The probe mask stays as it is.
    """
    slots = kv_slots(batch, pool)
    layers = jnp.array([layer])
    # The barrier puts the read before the write, so that the pool is not copied.
    cached, pool = lax.optimization_barrier((read_kv(pool, layers, slots), pool))
    if not model.unroll:  # a CPU drops that barrier, and keeps the order only if a write depends on the read
        pool = write_kv(pool, layers, slots, *cached)
    new_pool = forward(model, pool, batch, stop_layer=layer).pool
    difference = read_kv(new_pool, layers, slots).astype(jnp.float32) - cached.astype(jnp.float32)
    distances = model.parallel.all_reduce((difference**2).sum((1, 3, 4))) / model.parallel.kv_head_copies
    return distances, replace(new_pool, probe_mask=pool.probe_mask)


class _GroupCall(NamedTuple):
    """What a kernel needs for the probed layers that are in one of `Pool.groups`."""

    picked: slice | np.ndarray | Array  # their index among the probed layers
    pool_layers: Int[Array, " picked"]  # their index on the pool's first axis
    layout: Layout
    window: AttentionWindow


def _map_groups(
    function: Callable[[_GroupCall], Array], model: Model, pool: Pool, batch: Batch, layers: Sequence[int]
) -> tuple[Array, list[int]]:
    """Call a function for each group that has probed layers, and join its results along their first axis.

    Also returns the indices into `layers`, in the order of the calls. Gemma 3 has up to 34 groups, whose kernels a CPU
    takes minutes to compile one by one. So there, the groups with as many probed layers share one loop.
    """
    picked_by_group = [[index for index, layer in enumerate(layers) if layer in members] for members in pool.groups]
    loops = not model.unroll and len(pool.groups) > MAX_UNROLLED_GROUPS
    alike: dict[int, list[int]] = defaultdict(list)
    for group, picked in enumerate(picked_by_group):
        if picked:
            alike[len(picked) if loops else group].append(group)

    def call_for(groups: list[int]) -> Array:
        picked = [picked_by_group[group] for group in groups]
        in_pool = [[pool.groups[group].index(layers[index]) for index in picked_by_group[group]] for group in groups]
        layout = attention_layout(model, pool, batch, layers_per_call=len(picked[0]), group=groups[0])
        if len(groups) == 1:
            window = attention_window(model, groups[0])
            pool_layers = jnp.array(in_pool[0], jnp.int32)
            return function(_GroupCall(_as_index(picked[0], len(layers)), pool_layers, layout, window))
        page_tables = page_tables_by_group(batch, pool)

        def loop_body(inputs: tuple[Array, ...]) -> Array:
            group, own_picked, pool_layers = inputs
            own_layout = replace(layout, tables=page_tables[group])
            return function(_GroupCall(own_picked, pool_layers, own_layout, attention_window(model, group)))

        stacked = lax.map(loop_body, tuple(jnp.array(each, jnp.int32) for each in (groups, picked, in_pool)))
        return stacked.reshape(-1, *stacked.shape[2:])

    order = [index for groups in alike.values() for group in groups for index in picked_by_group[group]]
    return jnp.concatenate([call_for(groups) for groups in alike.values()]), order


def _as_index(indices: list[int], length: int) -> slice | np.ndarray:
    """Return an index into an axis of this length. All of it, in order, becomes a slice, which copies nothing."""
    return slice(None) if indices == list(range(length)) else np.array(indices)


def _checked_layers(model: Model, layers: Sequence[int]) -> Array:
    if not layers or len(set(layers) & set(range(model.config.layers))) < len(layers):
        raise JblendError(f"layers must differ and lie from 0 to {model.config.layers - 1}, not {layers}")
    return jnp.array(tuple(layers), jnp.int32)
