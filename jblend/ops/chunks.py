"""Encode a chunk: compute its KV in a form that can later be placed at any position."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Float

from jblend.errors import JblendError
from jblend.hooks import EncoderInput
from jblend.model.batch import Batch
from jblend.model.forward import forward
from jblend.model.parallel import split_on_axis
from jblend.model.pool import Pool
from jblend.model.sharded import POOL, sharded
from jblend.model.traced_hook import TracedHook
from jblend.model.weights import Model


@struct.dataclass
class KV:
    """The keys and values of some tokens, in every layer.

    Attributes:
        keys: [layers, tokens, kv_heads, head_dim], before RoPE, so the tokens have no position.
        values: In the same shape.
    """

    keys: Float[Array, "layers tokens kv_heads head_dim"]
    values: Float[Array, "layers tokens kv_heads head_dim"]


@partial(jax.jit, donate_argnames="pool")
@sharded(returns=(split_on_axis(2), POOL))
def encode(model: Model, pool: Pool, batch: Batch) -> tuple[KV, Pool]:
    """Compute the KV of the batch's tokens, to be cached and given to `place`.

    Args:
        model: From `load`.
        pool: It is consumed. The batch's slots are overwritten.
        batch: The tokens. They attend to what their pages already hold, so to use a preamble, `step` it first.

    Returns:
        The KV, with a row for each row of the batch, and the new pool.
    """
    config = model.config
    empty = jnp.zeros((config.layers, len(batch.ids), config.kv_heads, config.head_dim), pool.keys.dtype)

    def record_kv(kv: KV, layer: Array, queries: Array, keys: Array, values: Array) -> KV:
        return jax.tree.map(lambda array, new: array.at[layer].set(new.astype(array.dtype)), kv, KV(keys, values))

    def queue_kv(queue: list[KV], layer: Array, queries: Array, keys: Array, values: Array) -> list[KV]:
        return [*queue[1:], KV(keys.astype(empty.dtype), values.astype(empty.dtype))]

    run = partial(forward, model, pool, batch, stop_layer=config.layers - 1)
    if model.unroll:  # a GPU would launch each write into an array apart, outside the step's one graph
        state = run(recorded=[KV(empty[0], empty[0])] * config.layers, record_qkv=queue_kv)
        kv = jax.tree.map(lambda *layers: jnp.stack(layers), *state.recorded)
    else:
        state = run(recorded=KV(empty, empty), record_qkv=record_kv)
        kv = state.recorded
    return jax.tree.map(lambda array: array.astype(model.dtype), kv), state.pool


def run_encoder(encoder: TracedHook, model: Model, ids: Array, length: Array, past: KV | None) -> KV:
    """Call an encoder's `encode`, check what it returns, and give that the model's dtype."""
    config = model.config
    kv = encoder.hook.encode(model, EncoderInput(ids, length, past))
    if not isinstance(kv, KV):
        raise JblendError(f"encode must return an ops.KV, not a {type(kv).__name__}")
    shape = (config.layers, len(ids), config.kv_heads, config.head_dim)
    if kv.keys.shape != shape or kv.values.shape != shape:
        raise JblendError(f"encode must return KV with a row for each of chunk.ids, {shape}, not {kv.keys.shape}")
    return KV(kv.keys.astype(model.dtype), kv.values.astype(model.dtype))
