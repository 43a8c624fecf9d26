"""The paged KV pool: arrays of fixed shape, which are donated to each call and updated in place."""

from dataclasses import replace
from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jblend import errors
from jblend.model.loading import on_cpu, require_memory
from jblend.model.parallel import split_on_axis
from jblend.model.weights import Model
from pallas_kernels.choice import misfit

POOL_SPECS: dict[str, Any] = {"keys": split_on_axis(1), "values": split_on_axis(1), "probe_mask": split_on_axis(None)}


@struct.dataclass
class Pool:
    """The KV of all sequences, in pages. A slot is one token's place in it: page * page_size + offset.

    Attributes:
        keys: The keys, rotated to their positions. Over more devices than KV heads, each head is repeated.
        values: The values, in the same shape.
        probe_mask: 1 where a probe skips the slot: at placed tokens that are outside their chunk's digest.
        groups: The layers that share a window, and so a page table. A page holds the layers of one group, and the
            arrays' first axis is as long as one group. Unless the windows differ, one group has all the layers.
    """

    keys: Float[Array, "layers kv_heads pages page_size head_dim"]
    values: Float[Array, "layers kv_heads pages page_size head_dim"]
    probe_mask: Int[Array, "layers pages page_size"]
    groups: tuple[tuple[int, ...], ...] = struct.field(pytree_node=False)

    def locate_layers(self, layers: Array) -> tuple[Array | int, Array]:
        """Return each layer's group, and its index in that group, which is its index on the arrays' first axis."""
        if len(self.groups) == 1:
            return 0, layers
        index_in_all_groups = jnp.asarray(np.argsort(np.ravel(self.groups)), jnp.int32)
        return jnp.divmod(index_in_all_groups[layers], len(self.keys))

    @property
    def pages(self) -> int:
        return self.keys.shape[2]

    @property
    def page_size(self) -> int:
        return self.keys.shape[3]


def new_pool(model: Model, pages: int, page_size: int = 16) -> Pool:
    """Allocate an empty KV pool.

    Args:
        model: The model that will write to it.
        pages: How many pages it has.
        page_size: The tokens in a page.

    Returns:
        A pool whose `keys` and `values` are [layers, kv_heads, pages, page_size, head_dim], in the model's dtype on
        a GPU and in float32 on a CPU.
    """
    config = model.config
    parallel = model.parallel
    pages = errors.require_int("pages", pages, 1)
    page_size = errors.require_int("page_size", page_size, 1)
    reason = misfit(model.kernels.name, model.dtype.name, config.head_dim, page_size)
    if reason:
        raise errors.JblendError(f"{model.kernels.name} attention cannot use this pool: {reason}")
    # To write one row of a 16-bit array, XLA's CPU back end converts all of it and back.
    dtype = jnp.dtype(jnp.float32) if model.kernels.name in ("xla", "native") and on_cpu() else model.dtype
    layers = len(config.groups[0])
    shape = (layers, config.kv_heads * parallel.kv_head_copies, pages, page_size, config.head_dim)
    what = f"a pool of {pages:,} pages of {page_size:,} tokens"
    way_out = "fewer pages" if on_cpu() or dtype.itemsize == 2 else "fewer pages, or a smaller dtype"
    require_memory(2 * prod(shape) * dtype.itemsize, what, way_out, parallel)
    return Pool(
        probe_mask=jnp.zeros((layers, pages, page_size), jnp.int8, device=parallel.on(POOL_SPECS["probe_mask"])),
        keys=jnp.zeros(shape, dtype, device=parallel.on(POOL_SPECS["keys"])),
        values=jnp.zeros(shape, dtype, device=parallel.on(POOL_SPECS["values"])),
        groups=config.groups,
    )


def write_kv(
    pool: Pool,
    layers: Int[Array, " picked"],
    slots: Int[Array, "groups tokens"],
    keys: Float[Array, "picked tokens kv_heads head_dim"],
    values: Float[Array, "picked tokens kv_heads head_dim"],
) -> Pool:
    """Write rotated keys and values to these slots of these layers. A slot past the pool's end is padding.

    A value that is not finite would reach the page's next owner through a weight of zero. So it becomes a NaN in its
    key instead, where it still fails its own request but a mask stops it.
    """
    finite = jnp.isfinite(values)
    keys = jnp.where(finite, keys, jnp.nan)
    values = jnp.where(finite, values, 0)
    layer_count, heads, pages, page_size, head_dim = pool.keys.shape
    if keys.shape[:2] == (1, 1):  # XLA turns a scatter of one update into a slice, and then copies the pool
        slots, keys, values = (array.repeat(2, 1) for array in (slots, keys, values))
    group, index_in_group = pool.locate_layers(layers)
    # The pool is viewed as [layers * heads, slots, head_dim], and one update is all of a token's heads in one layer.
    # In this form XLA neither transposes the pool nor reorders the updates.
    first_heads, slots = jnp.broadcast_arrays(index_in_group[:, None] * heads, jnp.atleast_2d(slots[group]))
    starts = jnp.stack([first_heads, slots], -1).reshape(-1, 2)
    axes = lax.ScatterDimensionNumbers((1, 2, 3), (), (0, 1))

    def scatter(array: Array, updates: Array) -> Array:
        flat = array.reshape(layer_count * heads, pages * page_size, head_dim)
        updates = updates.reshape(-1, heads, 1, head_dim).astype(array.dtype)
        return lax.scatter(flat, starts, updates, axes, mode="drop").reshape(array.shape)

    return replace(pool, keys=scatter(pool.keys, keys), values=scatter(pool.values, values))


def read_kv(
    pool: Pool, layers: Int[Array, " picked"], slots: Int[Array, "groups tokens"]
) -> Float[Array, "2 picked tokens kv_heads head_dim"]:
    """Return the rotated keys and the values in these slots of these layers. Padding reads zeros."""
    layer_count, heads, pages, page_size, head_dim = pool.keys.shape
    slot_count = pages * page_size
    group, index_in_group = pool.locate_layers(layers)
    slots = jnp.atleast_2d(slots[group])[..., None]
    # These index a flat view. Given several index axes, XLA would transpose the whole pool.
    layer_heads = index_in_group[:, None, None] * heads + jnp.arange(heads)[None, None]
    rows = jnp.where(slots < slot_count, layer_heads * slot_count + slots, layer_count * heads * slot_count)
    return jnp.stack(
        [array.reshape(-1, head_dim).at[rows].get(mode="fill", fill_value=0) for array in (pool.keys, pool.values)]
    )


def set_probe_mask(pool: Pool, slots: Int[Array, "groups tokens"], masked: Bool[Array, "layers tokens"] | bool) -> Pool:
    """Set, in every layer, whether probes skip these slots."""
    layer_count = len(pool.probe_mask)
    slot_count = pool.pages * pool.page_size
    group, index_in_group = pool.locate_layers(jnp.arange(layer_count * len(pool.groups)))
    slots = jnp.atleast_2d(slots[group])
    flat_index = jnp.where(slots < slot_count, index_in_group[:, None] * slot_count + slots, layer_count * slot_count)
    flat_mask = pool.probe_mask.reshape(-1).at[flat_index].set(jnp.asarray(masked, jnp.int8), mode="drop")
    return replace(pool, probe_mask=flat_mask.reshape(pool.probe_mask.shape))
