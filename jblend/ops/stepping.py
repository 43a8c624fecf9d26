"""The one step that prefills, recomputes and decodes, and the logits of its outputs."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, P, lax
from jaxtyping import Float, Int

from jblend.model.batch import Batch
from jblend.model.forward import forward
from jblend.model.layer import rms_norm, scaled
from jblend.model.pool import Pool
from jblend.model.products import matmul
from jblend.model.sharded import POOL, sharded
from jblend.model.weights import Model


@partial(jax.jit, donate_argnames="pool")
@sharded(returns=(P(), POOL))
def step(model: Model, pool: Pool, batch: Batch) -> tuple[Float[Array, "outputs hidden"], Pool]:
    """Compute the batch's tokens through every layer, and write their KV.

    This is prefill for consecutive positions, decode for one, and selective recompute for scattered ones.

    Args:
        model: From `load`.
        pool: It is consumed. It must hold the KV of every earlier position that is not in the batch.
        batch: The tokens.

    Returns:
        The final hidden states of each run's last `outputs` tokens, [outputs, hidden], and the new pool.
    """
    state = forward(model, pool, batch)
    return rms_norm(state.hidden, model.norm, model.config), state.pool


@sharded(returns=(P(), P(), POOL))
def step_with_hidden_states(
    model: Model, pool: Pool, batch: Batch
) -> tuple[Float[Array, "outputs hidden"], Float[Array, "layers outputs hidden"], Pool]:
    """Do what `step` does, and also return the output rows' hidden states after each layer."""
    empty = jnp.zeros((model.config.layers, len(batch.output_rows), model.config.hidden), pool.keys.dtype)

    def record_hidden(recorded: Array, layer: Array, hidden: Array) -> Array:
        return recorded.at[layer].set(hidden.astype(recorded.dtype))

    hidden, pool, by_layer = forward(model, pool, batch, recorded=empty, record_output=record_hidden)
    # Add the last layer's. A plain update would become a copy of its own on a GPU, outside the step's command buffer.
    is_last = jnp.arange(len(by_layer)) == len(by_layer) - 1
    by_layer = jnp.where(is_last[:, None, None], hidden[None].astype(by_layer.dtype), by_layer)
    return rms_norm(hidden, model.norm, model.config), by_layer, pool


@sharded(returns=POOL)
def copy_pages(model: Model, pool: Pool, page_pairs: Int[Array, "pairs 2"]) -> Pool:
    """Copy the KV and the mask of each pair's first page to its second. A pair past the pool's end is padding."""
    # These index a view of the pool as [layers * kv_heads * pages, page_size, head_dim].
    layer_heads = jnp.arange(pool.keys.shape[0] * pool.keys.shape[1])[:, None, None]
    past_the_end = len(layer_heads) * pool.pages
    flat_pairs = jnp.where(page_pairs[None] < pool.pages, layer_heads * pool.pages + page_pairs[None], past_the_end)

    def copy_within(array: Array) -> Array:
        flat = array.reshape(-1, *array.shape[3:])
        # The barrier puts the read before the write, so that the pool is not copied.
        sources, flat = lax.optimization_barrier((flat.at[flat_pairs[..., 0]].get(mode="clip"), flat))
        return flat.at[flat_pairs[..., 1]].set(sources, mode="drop").reshape(array.shape)

    sources = pool.probe_mask.at[:, page_pairs[:, 0]].get(mode="clip")
    probe_mask = pool.probe_mask.at[:, page_pairs[:, 1]].set(sources, mode="drop")
    return replace(pool, keys=copy_within(pool.keys), values=copy_within(pool.values), probe_mask=probe_mask)


@jax.jit
def logits(model: Model, hidden: Float[Array, "outputs hidden"]) -> Float[Array, "outputs vocabulary"]:
    """Apply the language-model head.

    Args:
        model: From `load`.
        hidden: From `step`.

    Returns:
        The logits, [outputs, vocabulary], in float32.
    """
    lm_head = model.embedding if model.lm_head is None else model.lm_head
    return scaled(matmul(model.kernels, hidden, lm_head, jnp.float32), model.config.logits_multiplier)
