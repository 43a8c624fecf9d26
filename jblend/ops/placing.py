"""Put cached KV into the pool, at any position."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P, lax
from jax.typing import DTypeLike
from jaxtyping import Bool, Float

from jblend.errors import JblendError
from jblend.model.batch import Batch, slots
from jblend.model.parallel import along
from jblend.model.pool import Pool, hide, read, write
from jblend.model.rope import Rotation, rotate, rotation
from jblend.model.sharded import POOL, sharded
from jblend.model.weights import Model
from jblend.ops.chunks import KV
from jblend.ops.quantizing import StoredKV, dequantize

Digest = Bool[Array | np.ndarray, "layers tokens"]
Correction = tuple[Float[Array, "tokens features"], Float[Array, "layers features 2 kv_heads head_dim"]]


@partial(jax.jit, donate_argnames="pool")
def place(
    model: Model, pool: Pool, batch: Batch, kv: KV, digest: Digest | None = None, correction: Correction | None = None
) -> Pool:
    """Write `kv` at the batch's positions, keys rotated to them. Probes will see only `digest`; without it, all.

    The product of the two arrays of `correction` is added to the keys and the values first.
    """
    if kv.keys.shape[1] != len(batch.ids):
        raise JblendError(f"the KV has {kv.keys.shape[1]} rows and the batch has {len(batch.ids)}; pad both alike")
    return place_blocks(model, pool, batch, [{"keys": kv.keys, "values": kv.values}], kv.keys.dtype, digest, correction)


@sharded(POOL, blocks=along(2), correction=(P(), along(3)))
def place_blocks(
    model: Model,
    pool: Pool,
    batch: Batch,
    blocks: Sequence[StoredKV],
    dtype: DTypeLike,
    digest: Digest | None,
    correction: Correction | None,
) -> Pool:
    """`place`, for KV that lies in several arrays, packed as the cache keeps it. It is unpacked to `dtype`."""
    where, turn = slots(batch, pool), rotation(model.config, jnp.asarray(batch.positions))
    # A GPU does all layers in one fused rotate-and-scatter. A CPU cannot fuse them, and one layer stays in its cache.
    at_once = model.config.layers if model.unroll else 1

    def some_layers(index: Array, pool: Pool) -> Pool:
        some = lambda each: lax.dynamic_slice_in_dim(each, index * at_once, at_once, allow_negative_indices=False)
        parts = [dequantize(jax.tree.map(some, block), dtype) for block in blocks]
        keys = jnp.concatenate([part.keys for part in parts], 1)
        values = jnp.concatenate([part.values for part in parts], 1)
        if correction is not None:
            features, table = correction[0].astype(dtype), some(correction[1]).astype(dtype)
            keys += _corrections(features, table[:, :, 0])
            values += _corrections(features, table[:, :, 1])
        return write(pool, index * at_once + jnp.arange(at_once), where, rotate(keys, turn), values)

    pool = lax.fori_loop(0, model.config.layers // at_once, some_layers, pool)
    return hide(pool, where, False if digest is None else ~jnp.asarray(digest))


def _corrections(
    features: Float[Array, "tokens features"], table: Float[Array, "layers features kv_heads head_dim"]
) -> Float[Array, "layers tokens kv_heads head_dim"]:
    """As one flat product a layer, which takes a CPU two thirds of an einsum's time."""
    added = jnp.matmul(features[None], table.reshape(*table.shape[:2], -1), precision=lax.Precision.HIGHEST)
    return added.reshape(*added.shape[:2], *table.shape[2:])


@jax.jit
@sharded(along(2))
def placed(model: Model, pool: Pool, batch: Batch, layer: Array) -> Float[Array, "2 tokens kv_heads head_dim"]:
    """What the batch's slots hold at one layer, in float32: keys as they were before RoPE, and values."""
    keys, values = read(pool, layer[None], slots(batch, pool))[:, 0].astype(jnp.float32)
    cos, sin = rotation(model.config, jnp.asarray(batch.positions))
    scale = cos**2 + sin**2
    return jnp.stack([rotate(keys, Rotation(cos / scale, -sin / scale)), values])
