"""The one step that prefills, recomputes and decodes, and the logits of its outputs."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, P, lax
from jaxtyping import Float, Int

from jblend.model.batch import Batch
from jblend.model.forward import forward, rms_norm
from jblend.model.pool import Pool
from jblend.model.products import product
from jblend.model.sharded import POOL, sharded
from jblend.model.weights import Model


@partial(jax.jit, donate_argnames="pool")
@sharded((P(), POOL))
def step(model: Model, pool: Pool, batch: Batch) -> tuple[Float[Array, "outputs hidden"], Pool]:
    """Compute the batch's tokens through every layer. Returns the final hidden state of each run's output rows."""
    x, pool, _ = forward(model, pool, batch)
    return rms_norm(x, model.norm, model.config.norm_epsilon), pool


@sharded((P(), P(), POOL))
def step_by_layer(
    model: Model, pool: Pool, batch: Batch
) -> tuple[Float[Array, "outputs hidden"], Float[Array, "layers outputs hidden"], Pool]:
    """`step`, which also returns the output rows as each layer leaves them."""
    empty = jnp.zeros((model.config.layers, len(batch.outputs), model.config.hidden), pool.keys.dtype)
    keep = lambda kept, layer, x: kept.at[layer].set(x.astype(kept.dtype))
    x, pool, states = forward(model, pool, batch, notes=empty, record_output=keep)
    # A plain update would become a copy of its own on a GPU, outside the step's command buffer.
    is_last = jnp.arange(len(states)) == len(states) - 1
    states = jnp.where(is_last[:, None, None], x[None].astype(states.dtype), states)
    return rms_norm(x, model.norm, model.config.norm_epsilon), states, pool


@sharded(POOL)
def copy_pages(model: Model, pool: Pool, moves: Int[Array, "moves 2"]) -> Pool:
    """From the first page of each pair to the second. A pair past the pool's end is padding."""
    planes = jnp.arange(pool.keys.shape[0] * pool.keys.shape[1])[:, None, None]
    at = jnp.where(moves[None] < pool.pages, planes * pool.pages + moves[None], len(planes) * pool.pages)

    def copied(kept: Array) -> Array:
        flat = kept.reshape(-1, *kept.shape[3:])
        # The barrier puts the read before the write, so that the pool is not copied.
        read, flat = lax.optimization_barrier((flat.at[at[..., 0]].get(mode="clip"), flat))
        return flat.at[at[..., 1]].set(read, mode="drop").reshape(kept.shape)

    return replace(pool, keys=copied(pool.keys), values=copied(pool.values))


@jax.jit
def logits(model: Model, hidden: Float[Array, "outputs hidden"]) -> Float[Array, "outputs vocabulary"]:
    head = model.embedding if model.head is None else model.head
    return product(model.kernels, hidden, head, jnp.float32)
