"""The one layer body, and the loop over layers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jblend.model.batch import Batch, slots, tables
from jblend.model.pool import Pool, hide, write
from jblend.model.rope import rotate, rotation
from jblend.model.weights import Layer, LowRank, Model
from pallas_kernels.layout import Layout
from pallas_kernels.visibility import NO_WINDOW, Sight

FEW_ROWS = 128
Carry = TypeVar("Carry")
# use(function, *arguments) is function(this layer's weights, *arguments).
Use = Callable[..., Array]
# record(notes, layer, rotated queries, keys before RoPE, values) is the new notes.
Record = Callable[[Any, Array, Array, Array, Array], Any]


def forward(
    model: Model,
    pool: Pool,
    batch: Batch,
    until: int | None = None,
    probing: bool = False,
    notes: Any = None,
    record: Record = lambda notes, *_: notes,
    record_output: Callable[[Any, Array, Array], Any] | None = None,
) -> tuple[Float[Array, "tokens hidden"], Pool, Any]:
    """Run every layer, or stop at the queries, keys and values of layer `until`.

    In each layer the rows overwrite their own KV, then attend by true position.
    `record_output` takes the notes, a layer and its output.
    """
    config = model.config
    norm = partial(rms_norm, epsilon=config.norm_epsilon)
    turn, where = rotation(config, jnp.asarray(batch.positions)), slots(batch, pool)
    layout, by_group, adapted = lay_out(model, pool, batch), tables(batch, pool), _adapted(model, batch)
    pool = hide(pool, where, False)  # whatever was placed in these slots before, a probe sees computed tokens

    def linear(use: Use, kind: str, x: Array, summed: bool = False) -> Array:
        y = use(partial(_times, kind), x, adapted)
        y = model.split.total(y) if summed else y
        return y if getattr(model.layers[0], kind).bias is None else y + use(lambda w: getattr(w, kind).bias)[None]

    @jax.named_scope("project")
    def project(index: Array, use: Use, x: Array, pool: Pool, notes: Any) -> tuple[Array, Pool, Any]:
        qkv = linear(use, "qkv", norm(x, use(lambda w: w.attention_norm))).reshape(len(x), -1, config.head_dim)
        queries, keys, values = jnp.split(qkv, [config.heads, config.heads + config.kv_heads], 1)
        if config.qk_norm:
            queries, keys = norm(queries, use(lambda w: w.query_norm)), norm(keys, use(lambda w: w.key_norm))
        queries = rotate(queries, turn)
        pool = write(pool, index[None], where, rotate(keys, turn)[None], values[None])
        return queries, pool, record(notes, index, queries, keys, values)

    def layer(index: Array, use: Use, carry: tuple[Array, Pool, Any]) -> tuple[Array, Pool, Any]:
        x, (queries, pool, notes) = carry[0], project(index, use, *carry)
        with jax.named_scope("attend"):
            (group, place), hidden = pool.home(index), pool.hidden if probing else None
            mine = replace(layout, tables=by_group[group])
            mixed = model.kernels.attend(queries, pool.keys, pool.values, place, mine, sight(model, group), hidden)
            x += linear(use, "out", mixed.reshape(len(x), -1), summed=True)
        with jax.named_scope("mlp"):
            gate, up = jnp.split(linear(use, "gate_up", norm(x, use(lambda w: w.mlp_norm))), 2, 1)
            x += linear(use, "down", jax.nn.silu(gate) * up, summed=True)
        if record_output:  # without the barrier, XLA keeps every layer's whole output, to record them all at the end
            x, notes = lax.optimization_barrier((x, record_output(notes, index, x)))
        return x, pool, notes

    x, pool, notes = over_layers(model.layers[:until], model.unroll, layer, (model.embedding[batch.ids], pool, notes))
    if until is not None:
        _, pool, notes = project(jnp.int32(until), partial(_apply, model.layers[until]), x, pool, notes)
    return x, pool, notes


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
        positions, sequences, tables(batch, pool)[group], pool.keys, model.config.heads, picked
    )


def sight(model: Model, group: Array | int) -> Sight:
    windows = (model.config.windows[layers[0]] for layers in model.config.groups)
    sights = [Sight(size or NO_WINDOW, sinks) for size, sinks in windows]
    return sights[group] if isinstance(group, int) else Sight(*jnp.array(sights, jnp.int32)[group])


def _adapted(model: Model, batch: Batch) -> Bool[Array, "tokens slots"] | None:
    """Which slot of the bank each row uses, if any."""
    if not (bank := model.layers[0].bank):
        return None
    mine = jnp.asarray(batch.adapters).at[batch.sequences].get(mode="clip")
    return mine[:, None] == jnp.arange(bank["qkv"].down.shape[1])[None]


def _times(kind: str, layer: Layer, x: Float[Array, "tokens inputs"], adapted: Array | None) -> Array:
    y = product(x, getattr(layer, kind).weight, x.dtype)
    return y if adapted is None else y + _low_rank(layer.bank[kind], x, adapted)


def _low_rank(bank: LowRank, x: Array, adapted: Array) -> Array:
    """Each adapter's columns keep just its own group of rows, so no weight is gathered.

    Off a TPU, that is also how `lax.ragged_dot` multiplies groups of rows, and it would need them sorted.
    """
    times = lambda x, weight: product(x, weight.reshape(-1, x.shape[1]), x.dtype)
    narrow = jnp.where(adapted[:, None, :, None], times(x, bank.down).reshape(len(x), *bank.down.shape[:3]), 0)
    return jnp.concatenate([times(narrow[:, at].reshape(len(x), -1), up) for at, up in enumerate(bank.up)], 1)


@partial(jax.jit, static_argnames="dtype", inline=True)  # traced once for all layers
def product(
    x: Float[Array, "tokens inputs"], weight: Float[Array, "outputs inputs"], dtype: Any
) -> Float[Array, "tokens outputs"]:
    """`x @ weight.T`, in the form that the platform runs fastest."""
    # HIGHEST keeps a GPU from rounding float32 to 10 bits, and changes nothing for 16-bit types.
    multiply = partial(jnp.einsum, "ai,bi->ab", precision=lax.Precision.HIGHEST, preferred_element_type=dtype)

    def widened(x: Array, weight: Array) -> Array:
        """A CPU's bfloat16 instructions need two rows and a float32 result. Otherwise XLA converts the whole weight."""
        rows = jnp.pad(x, ((0, int(len(x) == 1)), (0, 0)))
        return multiply(rows, weight, preferred_element_type=jnp.float32)[: len(x)].astype(dtype)

    def swapped(x: Array, weight: Array) -> Array:
        """A CPU repacks the right operand at every call, so the smaller goes there. XLA would swap them back."""
        return lax.optimization_barrier(multiply(weight, lax.optimization_barrier(x.T).T)).T

    if x.dtype == jnp.bfloat16:
        return lax.platform_dependent(x, weight, cpu=widened, default=multiply)
    if 1 < len(x) <= FEW_ROWS:
        return lax.platform_dependent(x, weight, cpu=swapped, default=multiply)
    return multiply(x, weight)


def rms_norm(x: Float[Array, "*rows width"], weight: Float[Array, " width"], epsilon: float) -> Array:
    wide, weight = x.astype(jnp.float32), jnp.broadcast_to(weight, x.shape)
    return (wide * lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + epsilon)).astype(x.dtype) * weight
