"""Move a chunk's rows into and out of a padded prompt's KV. Starts and lengths are traced, so they compile nothing."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jblend.config.buckets import Buckets
from jblend.ops.chunks import KV

SMALLEST_BUCKET = 64
SMALLEST_CONTEXT_BUCKET = 512


def row_buckets(context: int) -> Buckets:
    """Return the sizes that a chunk or a question is padded to. An encoder gets the same in the engine."""
    return Buckets.graded(SMALLEST_BUCKET, context, rungs=2)


def context_buckets(context: int) -> Buckets:
    """Return the sizes that a whole prompt is padded to."""
    return Buckets.listed(
        (size for size in Buckets.doubling(context).sizes if size >= SMALLEST_CONTEXT_BUCKET), context
    )


@jax.jit
def add(first: Any, second: Any) -> Any:
    """Add two pytrees of the same shapes."""
    return jax.tree.map(jnp.add, first, second)


@jax.jit
def write_rows(kv: KV, rows: KV, start: Array, length: Array, skipped: Array | int = 0) -> KV:
    """Put `length` of the rows at `start`. The `skipped` rows before them, and the padding after, are dropped."""
    positions = _positions(start, length, skipped, rows.keys.shape[1], outside=kv.keys.shape[1])
    return jax.tree.map(lambda array, new: array.at[:, positions].set(new, mode="drop"), kv, rows)


@partial(jax.jit, static_argnames="bucket")
def read_rows(kv: KV, start: Array, length: Array, bucket: int, skipped: Array | int = 0) -> KV:
    """Return `skipped` rows of zeros, `length` rows from `start`, and then zeros up to the bucket."""
    positions = _positions(start, length, skipped, bucket, outside=kv.keys.shape[1])
    return jax.tree.map(lambda array: array.at[:, positions].get(mode="fill", fill_value=0), kv)


def _positions(start: Array, length: Array, skipped: Array | int, bucket: int, outside: int) -> Array:
    offsets = jnp.arange(bucket) - skipped
    return jnp.where((offsets >= 0) & (offsets < length), start + offsets, outside)
