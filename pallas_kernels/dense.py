"""Attention over plain arrays of KV, with no pages, in XLA. JAX can differentiate it."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from pallas_kernels.visibility import MASKED, AttentionWindow, visible

QUERIES_AT_ONCE = 256  # bounds the [heads, queries, context] scores that exist at a time


def attend(
    queries: Float[Array, "tokens heads head_dim"],
    keys: Float[Array, "context kv_heads head_dim"],
    values: Float[Array, "context kv_heads head_dim"],
    positions: Int[Array, " tokens"],
    window: AttentionWindow,
) -> Float[Array, "tokens heads head_dim"]:
    """Compute grouped-query attention with a dense mask, for a block of queries at a time."""
    tokens, heads, head_dim = queries.shape
    context, kv_heads, _ = keys.shape
    block_count = -(-tokens // QUERIES_AT_ONCE)
    block_size = -(-tokens // block_count)
    padding = block_count * block_size - tokens
    einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST, preferred_element_type=jnp.float32)
    keys = keys.swapaxes(0, 1)
    values = values.swapaxes(0, 1)

    def attend_block(block: tuple[Array, Array]) -> Array:
        # g: KV heads, q: the block's tokens times the query heads of one KV head, k: keys, d: head_dim
        block_queries, block_positions = block
        grouped = block_queries.reshape(block_size, kv_heads, -1).swapaxes(0, 1).reshape(kv_heads, -1, head_dim)
        mask = visible(block_positions.repeat(heads // kv_heads)[:, None], jnp.arange(context)[None], window)
        scores = einsum("gqd,gkd->gqk", grouped, keys) * head_dim**-0.5
        probabilities = jax.nn.softmax(jnp.where(mask[None], scores, MASKED))
        output = einsum("gqk,gkd->gqd", probabilities.astype(values.dtype), values)
        return output.reshape(kv_heads, block_size, -1).swapaxes(0, 1).astype(queries.dtype)

    padded_queries = jnp.pad(queries, ((0, padding), (0, 0), (0, 0))).reshape(block_count, block_size, heads, head_dim)
    padded_positions = jnp.pad(positions, (0, padding)).reshape(block_count, block_size)
    outputs = lax.map(jax.checkpoint(attend_block, prevent_cse=False), (padded_queries, padded_positions))
    return outputs.reshape(-1, heads, head_dim)[:tokens]
