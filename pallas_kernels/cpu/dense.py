"""Attend over plain arrays of KV in the C++ kernels, under a derivative too."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from pallas_kernels import dense
from pallas_kernels.cpu import library
from pallas_kernels.cpu.derivatives import call_differentiably, call_linear
from pallas_kernels.visibility import AttentionWindow, visible_ranges


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def attend(
    instruction_set: str,
    queries: Float[Array, "tokens heads head_dim"],
    keys: Float[Array, "context kv_heads head_dim"],
    values: Float[Array, "context kv_heads head_dim"],
    positions: Int[Array, " tokens"],
    window: AttentionWindow,
) -> Float[Array, "tokens heads head_dim"]:
    """Return what `pallas_kernels.dense.attend` does, for float32 arrays and ascending positions."""
    paged = _as_one_page(instruction_set, queries, keys, values, positions, window)
    no_probe_mask = jnp.zeros(0, jnp.int8)
    return library.call(instruction_set, "jblend_attention", queries.shape, *paged, no_probe_mask)


@attend.defjvp
def _differentiate(instruction_set: str, arguments: Any, tangents: Any) -> tuple[Array, Array]:
    """Reverse mode is native, and needs only the queries, the keys and the values. Forward mode is XLA's."""
    queries, keys, values, positions, window = arguments

    def reference(positions: Array, size: Array, sinks: Array) -> Any:
        return partial(dense.attend, positions=positions, window=AttentionWindow(size, sinks))

    def tangent(queries: Array, keys: Array, values: Array, positions: Array, *rest: Array) -> list[Array]:
        size, sinks, *tangents = rest
        return [jax.jvp(reference(positions, size, sinks), [queries, keys, values], tangents)[1]]

    def reference_gradients(queries: Array, keys: Array, values: Array, positions: Array, *rest: Array) -> list[Array]:
        size, sinks, gradient = rest
        return list(jax.vjp(reference(positions, size, sinks), queries, keys, values)[1](gradient))

    gradients = partial(call_differentiably, partial(_gradients, instruction_set), reference_gradients)
    constants = [queries, keys, values, positions, *window]
    (output_tangent,) = call_linear(tangent, gradients, constants, tangents[:3])
    return attend(instruction_set, *arguments), output_tangent


def _gradients(
    instruction_set: str, queries: Array, keys: Array, values: Array,
    positions: Array, size: Array, sinks: Array, gradient: Array,
) -> list[Array]:  # fmt: skip
    """Return the gradients of the queries, the keys and the values, given that of the output."""
    paged = _as_one_page(instruction_set, queries, keys, values, positions, AttentionWindow(size, sinks))
    by_head = keys.swapaxes(0, 1).shape
    shapes = [queries.shape, by_head, by_head]
    of_queries, of_keys, of_values = library.call(
        instruction_set, "jblend_attention_gradient", shapes, *paged, gradient
    )
    return [of_queries, of_keys.swapaxes(0, 1), of_values.swapaxes(0, 1)]


def _as_one_page(
    instruction_set: str, queries: Array, keys: Array, values: Array, positions: Array, window: AttentionWindow
) -> list[Array]:
    """Return the arguments that make a `PagedQueries` of kernels.h, and then the values. The context is one page."""
    tokens, heads, head_dim = queries.shape
    context, kv_heads, _ = keys.shape
    group = heads // kv_heads
    # Tiles are counted from the end, so that the partial tile is the one with the fewest keys to visit.
    tile_rows = library.tile_rows(instruction_set)
    stops = np.arange(tokens * group, 0, -tile_rows)[::-1]
    starts = np.maximum(stops - tile_rows, 0)
    tiles = np.stack([starts, stops - starts, np.zeros_like(starts)], 1)
    ranges = visible_ranges(positions.clip(0, context - 1).repeat(group), window)
    layers = [0]
    page_tables = [[0]]
    return [
        queries.reshape(1, tokens, kv_heads, group, head_dim),
        keys.swapaxes(0, 1)[None, :, None],
        *(jnp.asarray(indices, jnp.int32) for indices in (layers, page_tables, tiles, len(tiles), ranges)),
        values.swapaxes(0, 1)[None, :, None],
    ]
