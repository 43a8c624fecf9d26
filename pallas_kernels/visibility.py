"""What a query can see. Every attention implementation asks here, and nowhere else."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

NO_WINDOW = 2**30
# Below any score, but finite, so that a row with nothing visible in a block yields no NaN.
MASKED = -1e30


class AttentionWindow(NamedTuple):
    """A query sees the last `window` positions up to its own, and the first `sinks`. Both are data."""

    window: Array | int = NO_WINDOW
    sinks: Array | int = 0


def visible(query: Array, key: Array, sight: AttentionWindow) -> Array:
    """Whether the key at one true position is visible from the query at another."""
    return (key <= query) & ((key > query - sight.window) | (key < sight.sinks))


def visible_ranges(queries: Array, sight: AttentionWindow, itself: bool = True) -> Array:
    """`visible` as rows of (sinks, start, stop): a query sees the keys in [0, sinks) and in [start, stop)."""
    stop = queries + itself
    return jnp.stack([jnp.minimum(sight.sinks, stop), jnp.maximum(queries - sight.window + 1, 0), stop], 1)


def key_blocks(first: Array, last: Array, sight: AttentionWindow, size: int) -> tuple[Array, Callable[[Array], Array]]:
    """The blocks of `size` keys that queries at positions `first` to `last` can see: their count, and the i-th."""
    begin = lax.div(jnp.maximum(first - sight.window + 1, 0), size)
    sinks = jnp.minimum(lax.div(sight.sinks + size - 1, size), begin)
    return lax.div(last, size) + 1 - begin + sinks, lambda i: jnp.where(i < sinks, i, i - sinks + begin)


def clear_blocks(first: Array, last: Array, sight: AttentionWindow, size: int) -> Array:
    """How many of the leading `key_blocks` are wholly visible to all those queries, and so need no mask."""
    return jnp.where(last < sight.window, lax.div(first + 1, size), 0)
