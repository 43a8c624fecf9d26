"""The reference kernels, in plain XLA: serial loops over tiles. They run anywhere, and are the fallback.

Every back end has `attend` and `received` with these signatures, so here `interpret` and `tiling` are unused.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from pallas_kernels.layout import BatchTilings, Layout, Tiles, Tiling
from pallas_kernels.visibility import MASKED, AttentionWindow, visible, visible_blocks

MAX_SHORT_TOKENS = 8  # of a run that is tiled one token at a time
MAX_TILE_ROWS = 512
BLOCKS_AT_ONCE = 4
# Between these softmax denominators what underflows is negligible, and a sum of values is far from overflow.
MIN_SAFE_SUM = 2.0**-80
MAX_SAFE_SUM = 2.0**80
Carry = TypeVar("Carry")


def choose_tilings(rows: int, group: int, page_size: int) -> BatchTilings:
    """Return the tilings for a batch of `rows`. A block of keys is always whole pages."""

    def in_whole_pages(keys: int) -> int:
        return max(1, keys // page_size) * page_size

    wide_tiles = math.ceil(rows / MAX_TILE_ROWS)  # of equal size, so that they divide a full bucket with nothing over
    return BatchTilings(
        max_short_rows=MAX_SHORT_TOKENS * group,
        narrow=Tiling(rows=group, keys=in_whole_pages(128)),
        wide=Tiling(rows=math.ceil(rows / wide_tiles), keys=in_whole_pages(256)),
    )


class _Attempt(NamedTuple):
    """The softmax of one tile after `tries` passes over its keys. The arrays are [kv_heads, tile rows, columns]."""

    tries: Array
    shift: Array  # what was subtracted from each row's scores
    accumulator: Array  # the sum of exp(score - shift) times the values
    row_sum: Array  # the sum of exp(score - shift)


def attend(
    queries: Float[Array, "picked kv_heads rows head_dim"],
    keys: Float[Array, "layers kv_heads pages page_size head_dim"],
    values: Float[Array, "layers kv_heads pages page_size head_dim"] | None,
    layers: Int[Array, " picked"],
    layout: Layout,
    tiles: Tiles,
    window: AttentionWindow,
    probe_mask: Int[Array, "layers pages page_size"] | None,
    interpret: bool,
) -> Float[Array, "picked kv_heads rows _"]:
    """Return attention for the rows of `tiles`, and zero for the others. Without `values`, each row's log-sum-exp.

    This is not an online softmax. A running maximum would take a fifth of the time, and float32 has the range to do
    without one for nearly every row. So scores go into `exp` as they are. A tile in which some row's sum then lies
    outside the safe range finds that row's maximum, and goes again.
    """
    _, kv_heads, rows, head_dim = queries.shape
    tile_rows = tiles.tiling.rows
    out_columns = 1 if values is None else head_dim
    weight_dtype = jnp.float32 if queries.dtype == jnp.float16 else queries.dtype  # weights need float32's exponents

    def full(columns: int, value: float | int) -> Array:
        return jnp.full((kv_heads, tile_rows, columns), value, jnp.float32)

    def attend_layer(queries: Array, layer: Array) -> Array:
        queries = jnp.pad(queries, ((0, 0), (0, tile_rows), (0, 0)))

        def attend_tile(tile: Array, out: Array) -> Array:
            in_tile = (jnp.arange(tile_rows) < tiles.row_count[tile])[None, :, None]
            fold_over_keys = partial(_fold_over_keys, queries, keys, layer, layout, tiles, tile, window, probe_mask)

            def is_unsafe(row_sum: Array) -> Array:
                return in_tile & ((row_sum < MIN_SAFE_SUM) | (row_sum > MAX_SAFE_SUM))

            def try_softmax(previous: _Attempt) -> _Attempt:
                def max_of_unsafe_rows() -> Array:
                    unsafe = is_unsafe(previous.row_sum)
                    return jnp.where(unsafe, fold_over_keys(_update_max, full(1, MASKED), blocks_at_once=1), 0)

                shift = lax.cond(previous.tries > 0, max_of_unsafe_rows, lambda: full(1, 0))

                def add_block(scores: Array, pages: Array, _: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
                    accumulator, row_sum = sums
                    weights = jnp.exp(scores - shift)
                    if values is not None:
                        value_block = _gather_pages(values, layer, pages).astype(weight_dtype)
                        accumulator += _einsum("hqk,hkd->hqd", weights.astype(weight_dtype), value_block)
                    return accumulator, row_sum + weights.sum(-1, keepdims=True)

                tries = previous.tries + 1
                accumulator, row_sum = fold_over_keys(add_block, (full(out_columns, 0), full(1, 0)))
                return _Attempt(tries, shift, accumulator, row_sum)

            # A sum of zero is unsafe, so the loop runs once, and a second time only if it must.
            untried = _Attempt(jnp.int32(0), shift=full(1, 0), accumulator=full(out_columns, 0), row_sum=full(1, 0))
            final = lax.while_loop(lambda last: (last.tries < 2) & is_unsafe(last.row_sum).any(), try_softmax, untried)
            if values is None:
                result = final.shift + jnp.log(final.row_sum)
            else:
                result = (final.accumulator / final.row_sum).astype(out.dtype)
            # Tiles go in ascending order, so the zeros past this one's end overwrite nothing.
            return lax.dynamic_update_slice_in_dim(out, jnp.where(in_tile, result, 0), tiles.start_row[tile], 1)

        out = jnp.zeros((kv_heads, rows + tile_rows, out_columns), jnp.float32 if values is None else queries.dtype)
        return lax.fori_loop(0, tiles.num_tiles, attend_tile, out)[:, :rows]

    return _map_layers(attend_layer, queries, layers)


def received(
    queries: Float[Array, "picked kv_heads rows head_dim"],
    keys: Float[Array, "layers kv_heads pages page_size head_dim"],
    layers: Int[Array, " picked"],
    layout: Layout,
    window: AttentionWindow,
    shifts: Float[Array, "picked kv_heads rows"],
    take_max: bool,
    tiling: None,
    interpret: bool,
) -> Float[Array, "picked sequences context"]:
    """Return each key's sum of exp(score - shift) over rows and heads; with `take_max`, the largest from a later row.

    Where a row's shift is its log-sum-exp, exp(score - shift) is the attention probability that it gives the key.
    """
    sequences, width = layout.tables.shape
    page_size = keys.shape[3]

    def received_in_layer(queries: Array, shifts: Array, layer: Array) -> Array:
        totals = jnp.zeros((sequences, width * page_size), jnp.float32)
        for tiles in layout.tiles:
            totals = _add_received(totals, queries, shifts, keys, layer, layout, tiles, window, take_max)
        return totals

    return _map_layers(received_in_layer, queries, shifts, layers)


def _add_received(
    totals: Array, queries: Array, shifts: Array, keys: Array, layer: Array,
    layout: Layout, tiles: Tiles, window: AttentionWindow, take_max: bool,
) -> Array:  # fmt: skip
    """Add to the [sequences, context] `totals` what the keys of one layer receive from the rows of `tiles`."""
    tile_rows = tiles.tiling.rows
    queries = jnp.pad(queries, ((0, 0), (0, tile_rows), (0, 0)))
    shifts = jnp.pad(shifts, ((0, 0), (0, tile_rows)))
    positions = jnp.pad(layout.positions, (0, tile_rows))

    def add_tile(tile: Array, totals: Array) -> Array:
        shift = lax.dynamic_slice_in_dim(shifts, tiles.start_row[tile], tile_rows, 1)[..., None]
        query_positions = lax.dynamic_slice_in_dim(positions, tiles.start_row[tile], tile_rows)[:, None]
        in_tile = jnp.arange(tile_rows)[:, None] < tiles.row_count[tile]

        def add_block(scores: Array, pages: Array, key_positions: Array, totals: Array) -> Array:
            counted = (in_tile & (key_positions[None] < query_positions)) if take_max else in_tile
            probabilities = jnp.where(counted, jnp.exp(scores - shift), 0).reshape(-1, len(key_positions))
            block_totals = totals.at[tiles.sequence[tile], key_positions]
            if take_max:
                return block_totals.max(probabilities.max(0), mode="drop")
            return block_totals.add(probabilities.sum(0), mode="drop")

        return _fold_over_keys(queries, keys, layer, layout, tiles, tile, window, None, add_block, totals)

    return lax.fori_loop(0, tiles.num_tiles, add_tile, totals)


def _update_max(scores: Array, pages: Array, key_positions: Array, row_max: Array) -> Array:
    return jnp.maximum(row_max, scores.max(-1, keepdims=True))


def _fold_over_keys(
    queries: Array, keys: Array, layer: Array, layout: Layout, tiles: Tiles, tile: Array,
    window: AttentionWindow, probe_mask: Array | None,
    visit: Callable[[Array, Array, Array, Carry], Carry], carry: Carry, blocks_at_once: int = BLOCKS_AT_ONCE,
) -> Carry:  # fmt: skip
    """Fold `visit(masked scores, pages, key positions, carry)` over the blocks of keys that one tile can see.

    Large products run a third faster and small ones overshoot less, so blocks go several at once until few are left.
    """
    tile_rows = tiles.tiling.rows
    block_size = tiles.tiling.keys
    *_, page_size, head_dim = keys.shape
    query_tile = lax.dynamic_slice_in_dim(queries, tiles.start_row[tile], tile_rows, 1)
    query_positions = layout.positions.at[tiles.start_row[tile] + jnp.arange(tile_rows)].get(mode="clip")[:, None]
    blocks = visible_blocks(tiles.first_position[tile], tiles.last_position[tile], window, block_size)

    def visit_blocks(indices: Array, carry: Carry) -> Carry:
        key_positions = (blocks.block_at(indices)[:, None] * block_size + jnp.arange(block_size)[None]).ravel()
        pages = layout.tables.at[tiles.sequence[tile], key_positions[::page_size] // page_size].get(mode="clip")
        mask = visible(query_positions, key_positions[None], window)
        if probe_mask is not None:
            mask &= probe_mask.at[layer, pages].get(mode="clip").reshape(1, -1) == 0
        key_block = _gather_pages(keys, layer, pages).astype(query_tile.dtype)
        scores = _einsum("hqd,hkd->hqk", query_tile, key_block) * head_dim**-0.5
        return visit(jnp.where(mask[None], scores, MASKED), pages, key_positions, carry)

    def visit_several(i: Array, carry: Carry) -> Carry:
        return visit_blocks(i * blocks_at_once + jnp.arange(blocks_at_once), carry)

    large_steps = jnp.int32(0)
    if blocks_at_once > 1 and layout.tables.shape[1] * page_size >= blocks_at_once * block_size:
        large_steps = blocks.total // blocks_at_once
        carry = lax.fori_loop(0, large_steps, visit_several, carry)
    blocks_done = large_steps * blocks_at_once
    return lax.fori_loop(blocks_done, blocks.total, lambda i, carry: visit_blocks(i[None], carry), carry)


def _gather_pages(pool: Array, layer: Array, pages: Array) -> Float[Array, "kv_heads keys head_dim"]:
    """Gather whole pages of one layer. Indexing a flat view keeps XLA from slicing or transposing the pool."""
    _, kv_heads, num_pages, page_size, head_dim = pool.shape
    index = (layer * kv_heads + jnp.arange(kv_heads))[:, None] * num_pages + pages[None]
    return pool.reshape(-1, page_size, head_dim).at[index].get(mode="clip").reshape(kv_heads, -1, head_dim)


def _einsum(spec: str, left: Array, right: Array) -> Array:
    return jnp.einsum(spec, left, right, precision=lax.Precision.HIGHEST, preferred_element_type=jnp.float32)


def _map_layers(function: Callable[..., Array], *stacked: Array) -> Array:
    """Map over the leading axis one layer at a time, so that one layer's scores stay in the CPU's cache."""
    if len(stacked[0]) == 1:
        return function(*(array[0] for array in stacked))[None]
    return lax.map(lambda arrays: function(*arrays), stacked)
