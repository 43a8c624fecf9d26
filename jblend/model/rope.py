"""Rotary position embedding: the one owner of position tables."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from jblend.config.model import ModelConfig


class Rotation(NamedTuple):
    cos: Float[Array, "tokens 1 pairs"]
    sin: Float[Array, "tokens 1 pairs"]


def rotation(config: ModelConfig, positions: Int[Array, " tokens"]) -> Rotation:
    """Angles are float32 whatever the model's type: bfloat16 cannot tell position 257 from 256."""
    speeds, scale = _frequencies(config)
    angles = positions.astype(jnp.float32)[:, None, None] * speeds.reshape(1, 1, -1)
    # Without the barrier XLA fuses the tables into their users, and computes them anew for every layer and head.
    return lax.optimization_barrier(Rotation(jnp.cos(angles) * scale, jnp.sin(angles) * scale))


def rotate(x: Float[Array, "*layers tokens any_heads head_dim"], by: Rotation) -> Array:
    """Dimension i pairs with i + head_dim / 2."""
    first, second = jnp.split(x.astype(jnp.float32), 2, -1)
    cos, sin = (jnp.broadcast_to(table, first.shape) for table in by)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


def _frequencies(config: ModelConfig) -> tuple[np.ndarray, float]:
    """Radians per position for each pair, and the factor on cos and sin.

    Rounded to float32 where transformers rounds, since at a late position the last bit of a frequency shows.
    """
    kind, theta, options, size = config.rope.kind, config.rope.theta, dict(config.rope.options), config.head_dim
    exponents = np.arange(0, size, 2, dtype=np.float32) / size
    speeds = 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)
    if kind == "default":
        return speeds, 1.0
    factor, scale = options["factor"], 1.0
    slowed = np.ones_like(speeds)  # per pair, from 0 (left as it is) to 1 (divided by the factor)
    if kind == "llama3":
        turns = options["original_max_position_embeddings"] * speeds / (2 * math.pi)
        low, high = options["low_freq_factor"], options["high_freq_factor"]
        slowed = np.clip((high - turns) / max(high - low, 1e-9), 0, 1)
    elif kind == "yarn":  # Peng et al., arXiv 2309.00071
        turns_of_first = options["original_max_position_embeddings"] / (2 * math.pi)
        pair_that_turns = lambda turns: size / 2 * math.log(turns_of_first / turns, theta)
        low, high = pair_that_turns(options.get("beta_fast") or 32), pair_that_turns(options.get("beta_slow") or 1)
        if options.get("truncate", True):
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, size - 1)
        slowed = np.clip((np.arange(size // 2, dtype=np.float32) - low) / ((high - low) or 1e-3), 0, 1)
        gain = lambda strength: 1 + 0.1 * strength * math.log(max(factor, 1))
        both = options.get("mscale") and options.get("mscale_all_dim")
        scale = gain(options["mscale"]) / gain(options["mscale_all_dim"]) if both else gain(1)
    return speeds / factor * slowed + speeds * (1 - slowed), options.get("attention_factor", scale)
