"""Choose next tokens on the device. Every setting is data, so one executable serves all requests."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Float, Int, UInt32


@struct.dataclass
class Draws:
    """For each output row: temperature 0 is greedy, and top_k 0 and top_p 1 keep everything."""

    temperature: Float[Array | np.ndarray, " outputs"]
    top_k: Int[Array | np.ndarray, " outputs"]
    top_p: Float[Array | np.ndarray, " outputs"]
    seed: UInt32[Array | np.ndarray, "outputs 2"]
    position: Int[Array | np.ndarray, " outputs"]


@jax.jit
def sample(logits: Float[Array, "outputs vocabulary"], draws: Draws) -> Int[Array, " outputs"]:
    """A draw depends on its seed and position alone, never on its neighbours or on earlier draws."""
    greedy, warm = logits.argmax(-1), draws.temperature > 0
    # The branch spares an all-greedy batch the sort.
    return lax.cond(warm.any(), lambda: jnp.where(warm, jax.vmap(_draw)(logits, draws), greedy), lambda: greedy)


def _draw(logits: Array, draw: Draws) -> Array:
    scaled = (logits - logits.max()) / jnp.maximum(draw.temperature, 1e-20)
    ranked = -jnp.sort(-scaled, stable=False)
    in_top_k = (jnp.arange(len(ranked)) < draw.top_k) | (draw.top_k == 0)
    shares = jax.nn.softmax(jnp.where(in_top_k, ranked, -jnp.inf))
    in_top_p = (jnp.cumsum(shares) - shares < draw.top_p) | (draw.top_p >= 1)
    floor = ranked[jnp.maximum((in_top_k & in_top_p).sum() - 1, 0)]
    key = jax.random.wrap_key_data(jnp.asarray(draw.seed), impl="threefry2x32")
    key = jax.random.fold_in(jax.random.fold_in(key, 0), draw.position)  # (seed, beam, position)
    return jax.random.categorical(key, jnp.where(scaled >= floor, scaled, -jnp.inf))
