"""The one layer body, and the loop over layers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jblend.model.batch import Batch, only_outputs, slots, tables
from jblend.model.pool import Pool, hide, write
from jblend.model.products import gated_product, native_for, product
from jblend.model.rope import rotate, rotation
from jblend.model.weights import Layer, LowRank, Model
from pallas_kernels.attention import Kernels
from pallas_kernels.layout import Layout
from pallas_kernels.visibility import NO_WINDOW, AttentionWindow

Carry = TypeVar("Carry")
# use(function, *arguments) is function(this layer's weights, *arguments).
Use = Callable[..., Array]
# record(notes, layer, rotated queries, keys before RoPE, values) is the new notes.
Record = Callable[[Any, Array, Array, Array, Array], Any]


class Rows(NamedTuple):
    """What every layer needs to know of the rows that go through it."""

    layout: Layout
    adapted: Bool[Array, "tokens slots"] | None


def forward(
    model: Model,
    pool: Pool,
    batch: Batch,
    until: int | None = None,
    probing: bool = False,
    notes: Any = None,
    record: Record = lambda notes, *_: notes,
    record_output: Callable[[Any, Array, Array], Any] | None = None,
) -> tuple[Float[Array, "outputs hidden"], Pool, Any]:
    """Run every layer, and return the batch's output rows. With `until`, stop at that layer's queries, keys and values.

    In each layer the rows overwrite their own KV, then attend by true position. The last layer goes on from there
    with the output rows alone, since nothing reads the others.
    `record_output` takes the notes, a layer and its output rows. It may not get those of the last, which are returned.
    """
    config, kernels = model.config, model.kernels
    norm = partial(rms_norm, epsilon=config.norm_epsilon)
    turn, where = rotation(config, jnp.asarray(batch.positions)), slots(batch, pool)
    by_group, every_row = tables(batch, pool), _rows(model, pool, batch)
    pool = hide(pool, where, False)  # whatever was placed in these slots before, a probe sees computed tokens

    def linear(use: Use, kind: str, x: Array, rows: Rows, summed: bool = False) -> Array:
        y = use(partial(_times, kernels, kind), x, rows.adapted)
        y = model.parallel.all_reduce(y) if summed else y
        return y if getattr(model.layers[0], kind).bias is None else y + use(lambda w: getattr(w, kind).bias)[None]

    def gated(use: Use, x: Array, rows: Rows) -> Array:
        native = native_for(kernels, x)
        if native and rows.adapted is None and not config.mlp_bias:  # nothing is added before the activation
            return use(lambda w, x: gated_product(native, x, w.gate_up.weight), x)
        gate, up = jnp.split(linear(use, "gate_up", x, rows), 2, 1)
        return jax.nn.silu(gate) * up

    @jax.named_scope("project")
    def project(index: Array, use: Use, x: Array, pool: Pool, notes: Any) -> tuple[Array, Pool, Any]:
        qkv = linear(use, "qkv", norm(x, use(lambda w: w.attention_norm)), every_row)
        qkv = qkv.reshape(len(x), -1, config.head_dim)
        queries, keys, values = jnp.split(qkv, [config.heads, config.heads + config.kv_heads], 1)
        if config.qk_norm:
            queries, keys = norm(queries, use(lambda w: w.query_norm)), norm(keys, use(lambda w: w.key_norm))
        queries = rotate(queries, turn)
        pool = write(pool, index[None], where, rotate(keys, turn)[None], values[None])
        return queries, pool, record(notes, index, queries, keys, values)

    def attend_and_mlp(index: Array, use: Use, x: Array, queries: Array, pool: Pool, rows: Rows) -> Array:
        with jax.named_scope("attend"):
            (group, place), hidden = pool.home(index), pool.hidden if probing else None
            layout = replace(rows.layout, tables=by_group[group])
            mixed = kernels.attend(queries, pool.keys, pool.values, place, layout, sight(model, group), hidden)
            x += linear(use, "out", mixed.reshape(len(x), -1), rows, summed=True)
        with jax.named_scope("mlp"):
            return x + linear(use, "down", gated(use, norm(x, use(lambda w: w.mlp_norm)), rows), rows, summed=True)

    def layer(index: Array, use: Use, carry: tuple[Array, Pool, Any]) -> tuple[Array, Pool, Any]:
        queries, pool, notes = project(index, use, *carry)
        x = attend_and_mlp(index, use, carry[0], queries, pool, every_row)
        if record_output:  # without the barrier, XLA keeps every layer's whole output, to record them all at the end
            x, notes = lax.optimization_barrier((x, record_output(notes, index, x[batch.outputs])))
        return x, pool, notes

    x = model.embedding[batch.ids].astype(model.norm.dtype)
    if until is None and len(batch.outputs) >= len(batch.ids):  # there are no rows to save
        x, pool, notes = over_layers(model.layers, model.unroll, layer, (x, pool, notes))
        return x[batch.outputs], pool, notes
    last = config.layers - 1 if until is None else until
    x, pool, notes = over_layers(model.layers[:last], model.unroll, layer, (x, pool, notes))
    index, use = jnp.int32(last), partial(_apply, model.layers[last])
    queries, pool, notes = project(index, use, x, pool, notes)
    x = x[batch.outputs]
    if until is not None or not len(x):
        return x, pool, notes
    output_rows = _rows(model, pool, only_outputs(batch))
    return attend_and_mlp(index, use, x, queries[batch.outputs], pool, output_rows), pool, notes


def _rows(model: Model, pool: Pool, batch: Batch) -> Rows:
    return Rows(lay_out(model, pool, batch), _adapted(model, batch))


def over_layers(
    layers: tuple[Layer, ...], unroll: bool, body: Callable[[Array, Use, Carry], Carry], carry: Carry
) -> Carry:
    """Neither form copies a weight, as a scan over stacked weights does.

    A GPU wants the layers unrolled, since it would stop for the host at every branch. On a CPU a branch is free, and
    one body that switches between the layers' weights compiles five times faster and runs as fast.
    """
    if unroll or not layers:
        traced_once = jax.jit(lambda index, weights, carry: body(index, partial(_apply, weights), carry))
        for index, weights in enumerate(layers):
            carry = traced_once(jnp.int32(index), weights, carry)
        return carry

    def looped(index: Array, carry: Carry) -> Carry:
        return body(index, lambda function, *xs: lax.switch(index, [partial(function, w) for w in layers], *xs), carry)

    return lax.fori_loop(jnp.int32(0), len(layers), looped, carry)


def _apply(weights: Layer, function: Use, *arguments: Array | None) -> Array:
    return function(weights, *arguments)


def lay_out(model: Model, pool: Pool, batch: Batch, picked: int = 1, group: int = 0) -> Layout:
    positions, sequences = map(jnp.asarray, (batch.positions, batch.sequences))
    return model.kernels.lay_out(
        positions, sequences, tables(batch, pool)[group], pool.keys, model.config.heads, picked, batch.decodes_only
    )


def sight(model: Model, group: Array | int) -> AttentionWindow:
    windows = (model.config.windows[layers[0]] for layers in model.config.groups)
    sights = [AttentionWindow(size or NO_WINDOW, sinks) for size, sinks in windows]
    return sights[group] if isinstance(group, int) else AttentionWindow(*jnp.array(sights, jnp.int32)[group])


def _adapted(model: Model, batch: Batch) -> Bool[Array, "tokens slots"] | None:
    """Which slot of the bank each row uses, if any."""
    if not (bank := model.layers[0].bank):
        return None
    mine = jnp.asarray(batch.adapters).at[batch.sequences].get(mode="clip")
    return mine[:, None] == jnp.arange(bank["qkv"].down.shape[1])[None]


def _times(kernels: Kernels, kind: str, layer: Layer, x: Float[Array, "tokens inputs"], adapted: Array | None) -> Array:
    y = product(kernels, x, getattr(layer, kind).weight, x.dtype)
    return y if adapted is None else y + _low_rank(kernels, layer.bank[kind], x, adapted)


def _low_rank(kernels: Kernels, bank: LowRank, x: Array, adapted: Array) -> Array:
    """Each adapter's columns keep just its own group of rows, so no weight is gathered.

    Off a TPU, that is also how `lax.ragged_dot` multiplies groups of rows, and it would need them sorted.
    """
    times = lambda x, weight: product(kernels, x, weight.reshape(-1, x.shape[1]), x.dtype)
    narrow = jnp.where(adapted[:, None, :, None], times(x, bank.down).reshape(len(x), *bank.down.shape[:3]), 0)
    return jnp.concatenate([times(narrow[:, at].reshape(len(x), -1), up) for at, up in enumerate(bank.up)], 1)


def rms_norm(x: Float[Array, "*rows width"], weight: Float[Array, " width"], epsilon: float) -> Array:
    wide, weight = x.astype(jnp.float32), jnp.broadcast_to(weight, x.shape)
    return (wide * lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + epsilon)).astype(x.dtype) * weight
