"""A chunk's KV in fewer bits, as every tier keeps it.

In 8 bits, keys are scaled by channel and values by token, after KIVI (arXiv 2402.02750): a few channels of the keys
are far larger than the rest, and before RoPE they stay in those channels.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jblend.ops.chunks import KV

StoredKV = dict[str, Array]  # named as in a store's file
Extent = Float[Array, "2 layers 1 kv_heads head_dim"]
BY_TOKEN = ("keys", "values", "value_steps")  # their second axis; the others belong to the whole chunk


def widen(extent: Extent, kv: KV, rows: Array) -> Extent:
    """The least and the greatest key of each channel, so far and in the first `rows`."""
    real = (jnp.arange(kv.keys.shape[1]) < rows)[None, :, None, None]
    keys = kv.keys.astype(jnp.float32)
    least, most = (
        jnp.where(real, keys, jnp.inf).min(1, keepdims=True),
        jnp.where(real, keys, -jnp.inf).max(1, keepdims=True),
    )
    return jnp.stack([jnp.minimum(extent[0], least), jnp.maximum(extent[1], most)])


def quantize(kv: KV, extent: Extent, dtype: str) -> StoredKV:
    if dtype != "int8":
        return {"keys": kv.keys.astype(dtype), "values": kv.values.astype(dtype)}
    centers, values = _half(extent.mean(0)), kv.values.astype(jnp.float32)
    key_steps = _step(jnp.maximum(extent[1] - centers, centers - extent[0]))
    value_steps = _step(jnp.abs(values).max(-1, keepdims=True))
    whole = lambda x, step: jnp.clip(jnp.round(x / step), -127, 127).astype(jnp.int8)
    scales = {"key_centers": centers, "key_steps": key_steps, "value_steps": value_steps}
    found = {"keys": whole(kv.keys - centers, key_steps), "values": whole(values, value_steps)}
    return found | {name: each.astype(jnp.float16) for name, each in scales.items()}


def dequantize(packed: StoredKV, dtype: Any) -> KV:
    wide = {name: each.astype(jnp.float32) for name, each in packed.items()}
    keys, values = wide["keys"], wide["values"]
    if "key_steps" in wide:
        keys, values = keys * wide["key_steps"] + wide["key_centers"], values * wide["value_steps"]
    return KV(keys.astype(dtype), values.astype(dtype))


def _step(reach: Array) -> Array:
    return _half(jnp.maximum(reach / 127, jnp.finfo(jnp.float16).tiny.astype("float32")))


def _half(x: Array) -> Array:
    """Rounded to float16. A GPU's compiler would drop a cast there and back."""
    return lax.reduce_precision(x, exponent_bits=5, mantissa_bits=10)
