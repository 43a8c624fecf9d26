"""The causal and sliding-window mask. Every attention implementation takes it from here, and nowhere else.

It goes by true position and never by row, because the tokens that a blend recomputes are scattered over the sequence.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

NO_WINDOW = 2**30  # a window longer than any context
# Below any score, but finite, so that a row with nothing visible in a block yields no NaN.
MASKED = -1e30


class AttentionWindow(NamedTuple):
    """A query sees the last `size` positions up to its own, and the first `sinks`. Both may be traced values."""

    size: Array | int = NO_WINDOW
    sinks: Array | int = 0


def visible(query_positions: Array, key_positions: Array, window: AttentionWindow) -> Array:
    """Return whether each key is visible from each query. The two arrays of positions broadcast together."""
    causal = key_positions <= query_positions
    return causal & ((key_positions > query_positions - window.size) | (key_positions < window.sinks))


def visible_ranges(query_positions: Array, window: AttentionWindow, include_self: bool = True) -> Array:
    """Return `visible` as one (sinks, start, stop) for each query, which sees the keys [0, sinks) and [start, stop)."""
    stop = query_positions + include_self  # one past the query itself, if that is included
    return jnp.stack([jnp.minimum(window.sinks, stop), jnp.maximum(query_positions - window.size + 1, 0), stop], 1)


class KeyBlocks(NamedTuple):
    """The blocks of keys that a tile must visit: those that hold the sinks, and then those of the window."""

    total: Array
    sink_blocks: Array
    first_window_block: Array

    def block_at(self, i: Array) -> Array:
        """Return the index within the sequence of the i-th block to visit."""
        return jnp.where(i < self.sink_blocks, i, i - self.sink_blocks + self.first_window_block)


def visible_blocks(first_position: Array, last_position: Array, window: AttentionWindow, block_size: int) -> KeyBlocks:
    """Return the blocks that hold a key which some query from `first_position` to `last_position` can see."""
    first_window_block = lax.div(jnp.maximum(first_position - window.size + 1, 0), block_size)
    sink_blocks = jnp.minimum(lax.div(window.sinks + block_size - 1, block_size), first_window_block)
    total = lax.div(last_position, block_size) + 1 - first_window_block + sink_blocks
    return KeyBlocks(total, sink_blocks, first_window_block)


def count_unmasked_blocks(
    first_position: Array, last_position: Array, window: AttentionWindow, block_size: int
) -> Array:
    """Count the leading `visible_blocks` that are wholly visible to all those queries, and so need no mask."""
    return jnp.where(last_position < window.size, lax.div(first_position + 1, block_size), 0)
