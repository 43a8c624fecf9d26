"""Rotary position embedding (RoPE), with the linear, Llama 3 and YaRN scalings."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from jblend.config.model import ModelConfig


class RopeTables(NamedTuple):
    """The rotation of each pair of dimensions, at each token's position."""

    cos: Float[Array, "tokens 1 pairs"]
    sin: Float[Array, "tokens 1 pairs"]


def rope_tables(config: ModelConfig, positions: Int[Array, " tokens"]) -> RopeTables:
    """Compute the tables, in float32 whatever the model's dtype: bfloat16 cannot tell position 257 from 256."""
    inv_freq, attention_factor = _rope_parameters(config)
    angles = positions.astype(jnp.float32)[:, None, None] * inv_freq.reshape(1, 1, -1)
    # Without the barrier XLA fuses the tables into their users, and computes them anew for every layer and head.
    return lax.optimization_barrier(RopeTables(jnp.cos(angles) * attention_factor, jnp.sin(angles) * attention_factor))


def apply_rope(x: Float[Array, "*layers tokens any_heads head_dim"], tables: RopeTables) -> Array:
    """Rotate queries or keys. Dimension i pairs with i + head_dim / 2, as in transformers."""
    first, second = jnp.split(x.astype(jnp.float32), 2, -1)
    cos, sin = (jnp.broadcast_to(table, first.shape) for table in tables)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


def _rope_parameters(config: ModelConfig) -> tuple[Float[np.ndarray, " pairs"], float]:
    """Return inv_freq (each pair's radians per position) and the attention factor, which multiplies cos and sin.

    It rounds to float32 where transformers does, since at a late position the last bit of a frequency shows.
    """
    rope = config.rope
    options = dict(rope.options)
    exponents = np.arange(0, config.head_dim, 2, dtype=np.float32) / config.head_dim
    inv_freq = 1 / (rope.theta ** exponents.astype(np.float64)).astype(np.float32)
    if rope.kind == "default":
        return inv_freq, 1.0

    attention_factor = 1.0
    interpolation = np.ones_like(inv_freq)  # for each pair, from 0 (left as it is) to 1 (divided by `factor`)
    if rope.kind == "llama3":
        rotations = options["original_max_position_embeddings"] * inv_freq / (2 * math.pi)
        band = max(options["high_freq_factor"] - options["low_freq_factor"], 1e-9)
        interpolation = np.clip((options["high_freq_factor"] - rotations) / band, 0, 1)
    elif rope.kind == "yarn":
        interpolation = _yarn_interpolation(options, rope.theta, config.head_dim)
        attention_factor = _yarn_attention_factor(options)
    scaled = inv_freq / options["factor"] * interpolation + inv_freq * (1 - interpolation)
    return scaled, options.get("attention_factor", attention_factor)


def _yarn_interpolation(options: dict[str, Any], theta: float, head_dim: int) -> Float[np.ndarray, " pairs"]:
    """Return YaRN's ramp (Peng et al., arXiv 2309.00071), between the pairs that turn beta_fast and beta_slow times."""
    first_pair_rotations = options["original_max_position_embeddings"] / (2 * math.pi)
    low = head_dim / 2 * math.log(first_pair_rotations / (options.get("beta_fast") or 32), theta)
    high = head_dim / 2 * math.log(first_pair_rotations / (options.get("beta_slow") or 1), theta)
    if options.get("truncate", True):
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, head_dim - 1)
    return np.clip((np.arange(head_dim // 2, dtype=np.float32) - low) / ((high - low) or 1e-3), 0, 1)


def _yarn_attention_factor(options: dict[str, Any]) -> float:
    log_factor = math.log(max(options["factor"], 1))
    if options.get("mscale") and options.get("mscale_all_dim"):
        return (1 + 0.1 * options["mscale"] * log_factor) / (1 + 0.1 * options["mscale_all_dim"] * log_factor)
    return 1 + 0.1 * log_factor
