"""Quantize a chunk's KV to the dtype that the cache and the store keep it in, and back.

In 8 bits, keys are scaled by channel and values by token, after KIVI (arXiv 2402.02750): a few channels of the keys
are far larger than the rest, and before RoPE they stay in those channels.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jblend.ops.chunks import KV

# Named as in a store's file: keys and values, and in 8 bits also key_centers, key_steps and value_steps.
StoredKV = dict[str, Array]
PER_TOKEN_ARRAYS = ("keys", "values", "value_steps")  # their second axis is tokens; the others are the whole chunk's
KeyRange = Float[Array, "2 layers 1 kv_heads head_dim"]  # each channel's least and greatest key in a chunk
MAX_INT8 = 127


def extend_key_range(key_range: KeyRange, kv: KV, rows: Array) -> KeyRange:
    """Return the range, extended to cover the keys of one more block. Only its first `rows` are not padding."""
    is_token = (jnp.arange(kv.keys.shape[1]) < rows)[None, :, None, None]
    keys = kv.keys.astype(jnp.float32)
    block_min = jnp.where(is_token, keys, jnp.inf).min(1, keepdims=True)
    block_max = jnp.where(is_token, keys, -jnp.inf).max(1, keepdims=True)
    return jnp.stack([jnp.minimum(key_range[0], block_min), jnp.maximum(key_range[1], block_max)])


def quantize(kv: KV, key_range: KeyRange, dtype: str) -> StoredKV:
    """Convert a block of KV to `dtype`. Only int8 uses `key_range`, which must cover the whole chunk."""
    if dtype != "int8":
        return {"keys": kv.keys.astype(dtype), "values": kv.values.astype(dtype)}
    key_centers = _round_to_float16(key_range.mean(0))
    values = kv.values.astype(jnp.float32)
    key_steps = _step_size(jnp.maximum(key_range[1] - key_centers, key_centers - key_range[0]))
    value_steps = _step_size(jnp.abs(values).max(-1, keepdims=True))
    integers = {"keys": _to_int8(kv.keys - key_centers, key_steps), "values": _to_int8(values, value_steps)}
    scales = {"key_centers": key_centers, "key_steps": key_steps, "value_steps": value_steps}
    return integers | {name: scale.astype(jnp.float16) for name, scale in scales.items()}


def dequantize(stored: StoredKV, dtype: Any) -> KV:
    """Convert a stored block back to floats of `dtype`."""
    arrays = {name: array.astype(jnp.float32) for name, array in stored.items()}
    keys = arrays["keys"]
    values = arrays["values"]
    if "key_steps" in arrays:
        keys = keys * arrays["key_steps"] + arrays["key_centers"]
        values = values * arrays["value_steps"]
    return KV(keys.astype(dtype), values.astype(dtype))


def _to_int8(x: Array, step_size: Array) -> Array:
    return jnp.clip(jnp.round(x / step_size), -MAX_INT8, MAX_INT8).astype(jnp.int8)


def _step_size(max_magnitude: Array) -> Array:
    return _round_to_float16(jnp.maximum(max_magnitude / MAX_INT8, jnp.finfo(jnp.float16).tiny.astype("float32")))


def _round_to_float16(x: Array) -> Array:
    """Round without changing the dtype. A GPU's compiler would drop a cast there and back."""
    return lax.reduce_precision(x, exponent_bits=5, mantissa_bits=10)
