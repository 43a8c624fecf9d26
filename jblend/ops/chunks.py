"""Take a chunk's KV out of a forward pass, and put it back at any position."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Bool, Float

from jblend.errors import JblendError
from jblend.model.batch import Batch, slots
from jblend.model.forward import forward
from jblend.model.pool import Pool, hide, write
from jblend.model.rope import rotate, rotation
from jblend.model.weights import Model


@struct.dataclass
class KV:
    """Keys are before RoPE, so these tokens have no position."""

    keys: Float[Array, "layers tokens kv_heads head_dim"]
    values: Float[Array, "layers tokens kv_heads head_dim"]


@partial(jax.jit, donate_argnames="pool")
def encode(model: Model, pool: Pool, batch: Batch) -> tuple[KV, Pool]:
    """Compute the batch's tokens behind whatever their pages already hold, and return their KV, row for row."""
    config = model.config
    empty = jnp.zeros((config.layers, len(batch.ids), config.kv_heads, config.head_dim), pool.keys.dtype)

    def record(kv: KV, layer: Array, queries: Array, keys: Array, values: Array) -> KV:
        return KV(kv.keys.at[layer].set(keys), kv.values.at[layer].set(values))

    _, pool, kv = forward(model, pool, batch, config.layers, notes=KV(empty, empty), record=record)
    return kv, pool


@partial(jax.jit, donate_argnames="pool")
def place(
    model: Model, pool: Pool, batch: Batch, kv: KV, digest: Bool[Array | np.ndarray, "layers tokens"] | None = None
) -> Pool:
    """Write `kv` at the batch's positions, keys rotated to them. Probes will see only `digest`; without it, all."""
    if kv.keys.shape[1] != len(batch.ids):
        raise JblendError(f"the KV has {kv.keys.shape[1]} rows and the batch has {len(batch.ids)}; pad both alike")
    where, keys = slots(batch, pool), rotate(kv.keys, rotation(model.config, jnp.asarray(batch.positions)))
    pool = write(pool, jnp.arange(model.config.layers), where, keys, kv.values)
    return hide(pool, where, False if digest is None else ~jnp.asarray(digest))
