"""Take a chunk's KV out of a forward pass."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Float

from jblend.model.batch import Batch
from jblend.model.forward import forward
from jblend.model.parallel import along
from jblend.model.pool import Pool
from jblend.model.sharded import POOL, sharded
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
