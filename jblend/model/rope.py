"""Rotary position embedding (RoPE), with the linear, Llama 3, YaRN and longrope scalings."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from jblend.config.model import ModelConfig, Rope


class RopeTables(NamedTuple):
    """The rotation of each pair of dimensions, at each token's position."""

    cos: Float[Array, "*layers tokens 1 pairs"]
    sin: Float[Array, "*layers tokens 1 pairs"]


class LayerRopes:
    """The tables of each distinct RoPE of a model at some positions. They are computed once, for all layers."""

    def __init__(self, config: ModelConfig, positions: Int[Array, " tokens"]) -> None:
        by_layer = config.layer_ropes or (config.rope,)
        distinct = list(dict.fromkeys(by_layer))
        self._index_by_layer = np.array([distinct.index(rope) for rope in by_layer], np.int32)
        self._tables = [_rope_tables(rope, config.head_dim - config.unrotated_dims, positions) for rope in distinct]

    def of(self, layers: Int[Array, "*layers"]) -> RopeTables:
        """Return the tables of a layer, or of several. Which they are may be known only at run time."""
        chosen = self._tables[0]
        for index, other in enumerate(self._tables[1:], 1):  # a choice fuses into the rotation, where a gather may not
            is_other = (jnp.asarray(self._index_by_layer)[layers] == index)[..., None, None, None]
            cos = lax.select(*jnp.broadcast_arrays(is_other, other.cos, chosen.cos))
            sin = lax.select(*jnp.broadcast_arrays(is_other, other.sin, chosen.sin))
            chosen = RopeTables(cos, sin)
        return chosen


def apply_rope(x: Float[Array, "*layers tokens any_heads head_dim"], tables: RopeTables) -> Array:
    """Rotate queries or keys. As in transformers, dimension i pairs with i + pairs, and any past those stay."""
    pairs = tables.cos.shape[-1]
    boundaries = [pairs] if 2 * pairs == x.shape[-1] else [pairs, 2 * pairs]
    first, second, *unrotated = jnp.split(x.astype(jnp.float32), boundaries, -1)
    cos, sin = (jnp.broadcast_to(table, first.shape) for table in tables)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, *unrotated], -1).astype(x.dtype)


def _rope_tables(rope: Rope | None, dims: int, positions: Int[Array, " tokens"]) -> RopeTables:
    """Compute the tables, in float32 whatever the model's dtype: bfloat16 cannot tell position 257 from 256."""
    if rope is None:
        shape = (len(positions), 1, dims // 2)
        return RopeTables(jnp.ones(shape, jnp.float32), jnp.zeros(shape, jnp.float32))
    inv_freq, attention_factor = _rope_parameters(rope, dims)
    angles = positions.astype(jnp.float32)[:, None, None] * inv_freq.reshape(1, 1, -1)
    # Without the barrier XLA fuses the tables into their users, and computes them anew for every layer and head.
    return lax.optimization_barrier(RopeTables(jnp.cos(angles) * attention_factor, jnp.sin(angles) * attention_factor))


def _rope_parameters(rope: Rope, dims: int) -> tuple[Float[np.ndarray, " pairs"], float]:
    """Return inv_freq (each pair's radians per position) and the attention factor, which multiplies cos and sin.

    It rounds to float32 where transformers does, since at a late position the last bit of a frequency shows.
    """
    options = dict(rope.options)
    exponents = np.arange(0, dims, 2, dtype=np.float32) / dims
    positions_per_radian = (rope.theta ** exponents.astype(np.float64)).astype(np.float32)
    if rope.kind == "longrope":  # the context ends before `long_factor` would take over
        return 1 / (np.array(options["short_factor"], np.float32) * positions_per_radian), options["attention_factor"]
    inv_freq = 1 / positions_per_radian
    if rope.kind == "default":
        return inv_freq, 1.0

    attention_factor = 1.0
    interpolation = np.ones_like(inv_freq)  # for each pair, from 0 (left as it is) to 1 (divided by `factor`)
    if rope.kind == "llama3":
        rotations = options["original_max_position_embeddings"] * inv_freq / (2 * math.pi)
        band = max(options["high_freq_factor"] - options["low_freq_factor"], 1e-9)
        interpolation = np.clip((options["high_freq_factor"] - rotations) / band, 0, 1)
    elif rope.kind == "yarn":
        interpolation = _yarn_interpolation(options, rope.theta, dims)
        attention_factor = _yarn_attention_factor(options)
    scaled = inv_freq / options["factor"] * interpolation + inv_freq * (1 - interpolation)
    return scaled, options.get("attention_factor", attention_factor)


def _yarn_interpolation(options: dict[str, Any], theta: float, dims: int) -> Float[np.ndarray, " pairs"]:
    """Return YaRN's ramp (Peng et al., arXiv 2309.00071), between the pairs that turn beta_fast and beta_slow times."""
    first_pair_rotations = options["original_max_position_embeddings"] / (2 * math.pi)
    low = dims / 2 * math.log(first_pair_rotations / (options.get("beta_fast") or 32), theta)
    high = dims / 2 * math.log(first_pair_rotations / (options.get("beta_slow") or 1), theta)
    if options.get("truncate", True):
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, dims - 1)
    return np.clip((np.arange(dims // 2, dtype=np.float32) - low) / ((high - low) or 1e-3), 0, 1)


def _yarn_attention_factor(options: dict[str, Any]) -> float:
    log_factor = math.log(max(options["factor"], 1))
    if options.get("mscale") and options.get("mscale_all_dim"):
        return (1 + 0.1 * options["mscale"] * log_factor) / (1 + 0.1 * options["mscale_all_dim"] * log_factor)
    return 1 + 0.1 * log_factor
