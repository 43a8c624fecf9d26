"""Take a chunk's KV out of a forward pass, and put it back at any position."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, P, lax
from jaxtyping import Bool, Float

from jblend.errors import JblendError
from jblend.model.batch import Batch, slots
from jblend.model.forward import forward
from jblend.model.pool import Pool, hide, read, write
from jblend.model.rope import Rotation, rotate, rotation
from jblend.model.sharded import POOL, sharded
from jblend.model.split import along
from jblend.model.weights import Model


@struct.dataclass
class KV:
    """Keys are before RoPE, so these tokens have no position."""

    keys: Float[Array, "layers tokens kv_heads head_dim"]
    values: Float[Array, "layers tokens kv_heads head_dim"]


@partial(jax.jit, donate_argnames="pool")
@sharded((along(2), POOL))
def encode(model: Model, pool: Pool, batch: Batch) -> tuple[KV, Pool]:
    """Compute the batch's tokens behind whatever their pages already hold, and return their KV, row for row."""
    config = model.config
    empty = jnp.zeros((config.layers, len(batch.ids), config.kv_heads, config.head_dim), pool.keys.dtype)

    def record(kv: KV, layer: Array, queries: Array, keys: Array, values: Array) -> KV:
        return jax.tree.map(lambda kept, new: kept.at[layer].set(new.astype(kept.dtype)), kv, KV(keys, values))

    _, pool, kv = forward(model, pool, batch, config.layers - 1, notes=KV(empty, empty), record=record)
    return jax.tree.map(lambda kept: kept.astype(model.norm.dtype), kv), pool


@partial(jax.jit, donate_argnames="pool")
@sharded(POOL, kv=along(2), correction=(P(), along(3)))
def place(
    model: Model,
    pool: Pool,
    batch: Batch,
    kv: KV,
    digest: Bool[Array | np.ndarray, "layers tokens"] | None = None,
    correction: tuple[Float[Array, "tokens traits"], Float[Array, "layers traits 2 kv_heads head_dim"]] | None = None,
) -> Pool:
    """Write `kv` at the batch's positions, keys rotated to them. Probes will see only `digest`; without it, all.

    The product of the two arrays of `correction` is added to the keys and the values first.
    """
    if kv.keys.shape[1] != len(batch.ids):
        raise JblendError(f"the KV has {kv.keys.shape[1]} rows and the batch has {len(batch.ids)}; pad both alike")
    where, turn = slots(batch, pool), rotation(model.config, jnp.asarray(batch.positions))
    # A GPU does all layers in one fused rotate-and-scatter. A CPU cannot fuse them, and one layer stays in its cache.
    at_once = model.config.layers if model.unroll else 1

    def some_layers(index: Array, pool: Pool) -> Pool:
        some = lambda each: lax.dynamic_slice_in_dim(each, index * at_once, at_once)
        keys, values = some(kv.keys), some(kv.values)
        if correction is not None:
            added = _corrections(correction[0].astype(keys.dtype), some(correction[1]).astype(keys.dtype))
            keys, values = keys + added[:, :, 0], values + added[:, :, 1]
        return write(pool, index * at_once + jnp.arange(at_once), where, rotate(keys, turn), values)

    pool = lax.fori_loop(0, model.config.layers // at_once, some_layers, pool)
    return hide(pool, where, False if digest is None else ~jnp.asarray(digest))


def _corrections(traits: Array, table: Array) -> Float[Array, "layers tokens 2 kv_heads head_dim"]:
    """As one flat product a layer, which takes a CPU two thirds of an einsum's time."""
    added = jnp.matmul(traits[None], table.reshape(*table.shape[:2], -1), precision=lax.Precision.HIGHEST)
    return added.reshape(*added.shape[:2], *table.shape[2:])


@jax.jit
@sharded(along(2))
def placed(model: Model, pool: Pool, batch: Batch, layer: Array) -> Float[Array, "2 tokens kv_heads head_dim"]:
    """What the batch's slots hold at one layer, in float32: keys as they were before RoPE, and values."""
    keys, values = read(pool, layer[None], slots(batch, pool))[:, 0].astype(jnp.float32)
    cos, sin = rotation(model.config, jnp.asarray(batch.positions))
    scale = cos**2 + sin**2
    return jnp.stack([rotate(keys, Rotation(cos / scale, -sin / scale)), values])
