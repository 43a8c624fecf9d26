"""The paged KV pool: fixed shapes, donated to each call and updated in place."""

from dataclasses import replace
from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Float, Int

from jblend import errors
from jblend.model.loading import on_cpu, require_memory
from jblend.model.parallel import along
from jblend.model.weights import Model
from pallas_kernels.choice import misfit

POOL_SPECS: dict[str, Any] = {"keys": along(1), "values": along(1), "hidden": along(None)}


@struct.dataclass
class Pool:
    """Keys here are rotated to their positions. `hidden` marks placed tokens outside the digest, which probes skip.

    A page holds the layers of one of `groups`, which are all of them unless the layers' windows differ.
    """

    keys: Float[Array, "layers kv_heads pages page_size head_dim"]
    values: Float[Array, "layers kv_heads pages page_size head_dim"]
    hidden: Int[Array, "layers pages page_size"]
    groups: tuple[tuple[int, ...], ...] = struct.field(pytree_node=False)

    def home(self, layers: Array) -> tuple[Array | int, Array]:
        """Each layer's group, and its place in that group's pages."""
        if len(self.groups) == 1:
            return 0, layers
        return jnp.divmod(jnp.asarray(np.argsort(np.ravel(self.groups)), jnp.int32)[layers], len(self.keys))

    @property
    def pages(self) -> int:
        return self.keys.shape[2]

    @property
    def page_size(self) -> int:
        return self.keys.shape[3]


def new_pool(model: Model, pages: int, page_size: int = 16) -> Pool:
    config, pages, page_size = (
        model.config,
        errors.require_int("pages", pages, 1),
        errors.require_int("page_size", page_size, 1),
    )
    if reason := misfit(model.kernels.name, model.norm.dtype.name, config.head_dim, page_size):
        raise errors.JblendError(f"{model.kernels.name} attention cannot use this pool: {reason}")
    # To write one row of a 16-bit array, XLA's CPU back end converts all of it and back.
    dtype = jnp.dtype(jnp.float32) if model.kernels.name in ("xla", "native") and on_cpu() else model.norm.dtype
    parallel, layers = model.parallel, len(config.groups[0])
    shape = layers, config.kv_heads * parallel.kv_head_copies, pages, page_size, config.head_dim
    require_memory(2 * prod(shape) * dtype.itemsize, f"a pool of {pages:,} pages of {page_size:,} tokens", parallel)
    zeros = lambda name, shape, dtype: jnp.zeros(shape, dtype, device=parallel.on(POOL_SPECS[name]))
    hidden = zeros("hidden", (layers, pages, page_size), jnp.int8)
    return Pool(zeros("keys", shape, dtype), zeros("values", shape, dtype), hidden, config.groups)


def write(
    pool: Pool,
    layers: Int[Array, " picked"],
    slots: Int[Array, "groups tokens"],
    keys: Float[Array, "picked tokens kv_heads head_dim"],
    values: Float[Array, "picked tokens kv_heads head_dim"],
) -> Pool:
    """A slot past the pool's end is padding, and writes nothing.

    A value that is not finite would reach the page's next owner through a weight of zero. So it becomes a NaN in its
    key instead, where it still fails its own request but a mask stops it.
    """
    finite = jnp.isfinite(values)
    keys, values = jnp.where(finite, keys, jnp.nan), jnp.where(finite, values, 0)
    count, heads, pages, page_size, head_dim = pool.keys.shape
    if keys.shape[:2] == (1, 1):  # XLA turns a scatter of one update into a slice, and then copies the pool
        slots, keys, values = (each.repeat(2, 1) for each in (slots, keys, values))
    group, layers = pool.home(layers)
    planes, slots = jnp.broadcast_arrays(layers[:, None] * heads, jnp.atleast_2d(slots[group]))
    starts = jnp.stack([planes, slots], -1).reshape(-1, 2)
    # One update is all of a token's heads. In this form XLA neither transposes the pool nor reorders the updates.
    axes = lax.ScatterDimensionNumbers((1, 2, 3), (), (0, 1))

    def put(old: Array, new: Array) -> Array:
        flat, new = old.reshape(count * heads, pages * page_size, head_dim), new.reshape(-1, heads, 1, head_dim)
        return lax.scatter(flat, starts, new.astype(old.dtype), axes, mode="drop").reshape(old.shape)

    return replace(pool, keys=put(pool.keys, keys), values=put(pool.values, values))


def read(
    pool: Pool, layers: Int[Array, " picked"], slots: Int[Array, "groups tokens"]
) -> Float[Array, "2 picked tokens kv_heads head_dim"]:
    """Rotated keys, and values. Padding reads zeros."""
    rows = _rows(pool, layers, slots)
    get = lambda kept: kept.reshape(-1, kept.shape[-1]).at[rows].get(mode="fill", fill_value=0)
    return jnp.stack([get(pool.keys), get(pool.values)])


def _rows(pool: Pool, layers: Array, slots: Array) -> Int[Array, "picked tokens kv_heads"]:
    """Rows of a flat view: given several index axes, XLA would transpose the whole pool."""
    count, heads, pages, page_size, _ = pool.keys.shape
    group, layers = pool.home(layers)
    size, slots = pages * page_size, jnp.atleast_2d(slots[group])[..., None]
    planes = layers[:, None, None] * heads + jnp.arange(heads)[None, None]
    return jnp.where(slots < size, planes * size + slots, count * heads * size)


def hide(pool: Pool, slots: Int[Array, "groups tokens"], hidden: Array | bool) -> Pool:
    """Set, for every layer, whether probes skip these slots. `hidden` is [layers, tokens], or one value for all."""
    count, size = len(pool.hidden), pool.pages * pool.page_size
    group, layers = pool.home(jnp.arange(count * len(pool.groups)))
    slots = jnp.atleast_2d(slots[group])
    index = jnp.where(slots < size, layers[:, None] * size + slots, count * size)
    marks = pool.hidden.reshape(-1).at[index].set(jnp.asarray(hidden, jnp.int8), mode="drop")
    return replace(pool, hidden=marks.reshape(pool.hidden.shape))
