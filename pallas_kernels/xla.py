"""The reference kernels, in plain XLA: serial loops over tiles. They run anywhere, and are the fallback."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from pallas_kernels.layout import Layout, Tiles, Tiling
from pallas_kernels.visibility import MASKED, AttentionWindow, key_blocks, visible

BUNCH = 4
SAFE_TOTALS = 2.0**-80, 2.0**80  # what underflows is then negligible, and a sum of values is far from overflow
Carry = TypeVar("Carry")


def tilings(rows: int, group: int, page_size: int) -> tuple[int, Tiling, Tiling]:
    """The longest short run, and the tilings of short and of long runs."""
    whole_pages = lambda count: max(1, count // page_size) * page_size
    even = -(-rows // -(-rows // 512))  # tiles of up to 512 rows that divide a full bucket with nothing over
    return 8 * group, Tiling(group, whole_pages(128)), Tiling(even, whole_pages(256))


def attend(
    queries: Float[Array, "picked kv_heads rows head_dim"],
    keys: Float[Array, "layers kv_heads pages page_size head_dim"],
    values: Float[Array, "layers kv_heads pages page_size head_dim"] | None,
    layers: Int[Array, " picked"],
    layout: Layout,
    tiles: Tiles,
    sight: AttentionWindow,
    hidden: Int[Array, "layers pages page_size"] | None,
    interpret: bool,
) -> Float[Array, "picked kv_heads rows _"]:
    """Attention for the rows of `tiles`, zero for the others. Without `values`, each row's log-sum-exp.

    Keeping a running maximum would take a fifth of the time, and float32 has the range to do without one for nearly
    every row. So scores go into `exp` as they are. A tile in which some row's total then lies outside `SAFE_TOTALS`
    finds that row's maximum, and goes again.
    """
    _, heads, rows, head_dim = queries.shape
    size = tiles.tiling.rows
    width = 1 if values is None else head_dim
    wide = jnp.float32 if queries.dtype == jnp.float16 else queries.dtype  # weights need float32's exponents
    filled = lambda columns, value: jnp.full((heads, size, columns), value, jnp.float32)

    def one_layer(queries: Array, layer: Array) -> Array:
        queries = jnp.pad(queries, ((0, 0), (0, size), (0, 0)))

        def one_tile(tile: Array, out: Array) -> Array:
            real = (jnp.arange(size) < tiles.count[tile])[None, :, None]
            over_keys = partial(_over_keys, queries, keys, layer, layout, tiles, tile, sight, hidden)
            unsafe = lambda total: real & ((total < SAFE_TOTALS[0]) | (total > SAFE_TOTALS[1]))

            def attempt(state: tuple[Array, ...]) -> tuple[Array, ...]:
                def add(scores: Array, pages: Array, key_at: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
                    (mixed, total), weights = sums, jnp.exp(scores - shift)
                    if values is not None:
                        block = _gather(values, layer, pages).astype(wide)
                        mixed += _product("hqk,hkd->hqd", weights.astype(wide), block)
                    return mixed, total + weights.sum(-1, keepdims=True)

                tries, _, _, total = state
                peaks = lambda: jnp.where(unsafe(total), over_keys(_higher, filled(1, MASKED), bunch=1), 0)
                shift = lax.cond(tries > 0, peaks, lambda: filled(1, 0))
                return tries + 1, shift, *over_keys(add, (filled(width, 0), filled(1, 0)))

            nothing: tuple[Array, ...] = jnp.int32(0), filled(1, 0), filled(width, 0), filled(1, 0)
            _, shift, mixed, total = lax.while_loop(lambda s: (s[0] < 2) & unsafe(s[-1]).any(), attempt, nothing)
            new = shift + jnp.log(total) if values is None else (mixed / total).astype(out.dtype)
            # Tiles go in ascending order, so the zeros past this one's end overwrite nothing.
            return lax.dynamic_update_slice_in_dim(out, jnp.where(real, new, 0), tiles.start[tile], 1)

        out = jnp.zeros((heads, rows + size, width), jnp.float32 if values is None else queries.dtype)
        return lax.fori_loop(0, tiles.live, one_tile, out)[:, :rows]

    return _each(one_layer, queries, layers)


def received(
    queries: Float[Array, "picked kv_heads rows head_dim"],
    keys: Float[Array, "layers kv_heads pages page_size head_dim"],
    layers: Int[Array, " picked"],
    layout: Layout,
    sight: AttentionWindow,
    shifts: Float[Array, "picked kv_heads rows"],
    peak: bool,
    tiling: None,
    interpret: bool,
) -> Float[Array, "picked sequences context"]:
    """exp(score - shift) at each key: summed over rows and heads, or with `peak` the largest from a later row."""
    sequences, width = layout.tables.shape

    def one_layer(queries: Array, shifts: Array, layer: Array) -> Array:
        out = jnp.zeros((sequences, width * keys.shape[3]), jnp.float32)
        for tiles in layout.tiles:
            out = _add_received(out, queries, shifts, keys, layer, layout, tiles, sight, peak)
        return out

    return _each(one_layer, queries, shifts, layers)


def _add_received(
    out: Array, queries: Array, shifts: Array, keys: Array, layer: Array,
    layout: Layout, tiles: Tiles, sight: AttentionWindow, peak: bool,
) -> Array:  # fmt: skip
    size = tiles.tiling.rows
    queries = jnp.pad(queries, ((0, 0), (0, size), (0, 0)))
    shifts, positions = jnp.pad(shifts, ((0, 0), (0, size))), jnp.pad(layout.positions, (0, size))

    def one_tile(tile: Array, out: Array) -> Array:
        shift = lax.dynamic_slice_in_dim(shifts, tiles.start[tile], size, 1)[..., None]
        query_at = lax.dynamic_slice_in_dim(positions, tiles.start[tile], size)[:, None]
        counts = jnp.arange(size)[:, None] < tiles.count[tile]

        def visit(scores: Array, pages: Array, key_at: Array, out: Array) -> Array:
            heard = counts & (key_at[None] < query_at) if peak else counts
            shares = jnp.where(heard, jnp.exp(scores - shift), 0).reshape(-1, len(key_at))
            mine = out.at[tiles.sequence[tile], key_at]
            return mine.max(shares.max(0), mode="drop") if peak else mine.add(shares.sum(0), mode="drop")

        return _over_keys(queries, keys, layer, layout, tiles, tile, sight, None, visit, out)

    return lax.fori_loop(0, tiles.live, one_tile, out)


def _higher(scores: Array, pages: Array, key_at: Array, peak: Array) -> Array:
    return jnp.maximum(peak, scores.max(-1, keepdims=True))


def _over_keys(
    queries: Array, keys: Array, layer: Array, layout: Layout, tiles: Tiles, tile: Array, sight: AttentionWindow,
    hidden: Array | None, visit: Callable[[Array, Array, Array, Carry], Carry], carry: Carry, bunch: int = BUNCH,
) -> Carry:  # fmt: skip
    """Fold `visit(masked scores, pages, key positions, carry)` over the keys that a tile can see.

    Large products run a third faster and small ones overshoot less, so blocks go in bunches until few are left.
    """
    size, block_size = tiles.tiling.rows, tiles.tiling.keys
    *_, page_size, head_dim = keys.shape
    mine = lax.dynamic_slice_in_dim(queries, tiles.start[tile], size, 1)
    query_at = layout.positions.at[tiles.start[tile] + jnp.arange(size)].get(mode="clip")[:, None]
    count, block_at = key_blocks(tiles.first[tile], tiles.last[tile], sight, block_size)

    def visit_blocks(blocks: Array, carry: Carry) -> Carry:
        key_at = (block_at(blocks)[:, None] * block_size + jnp.arange(block_size)[None]).ravel()
        pages = layout.tables.at[tiles.sequence[tile], key_at[::page_size] // page_size].get(mode="clip")
        seen = visible(query_at, key_at[None], sight)
        if hidden is not None:
            seen &= hidden.at[layer, pages].get(mode="clip").reshape(1, -1) == 0
        scores = _product("hqd,hkd->hqk", mine, _gather(keys, layer, pages).astype(mine.dtype)) * head_dim**-0.5
        return visit(jnp.where(seen[None], scores, MASKED), pages, key_at, carry)

    bunches = jnp.int32(0)
    if bunch > 1 and layout.tables.shape[1] * page_size >= bunch * block_size:
        bunches = count // bunch
        carry = lax.fori_loop(0, bunches, lambda i, carry: visit_blocks(i * bunch + jnp.arange(bunch), carry), carry)
    return lax.fori_loop(bunches * bunch, count, lambda i, carry: visit_blocks(i[None], carry), carry)


def _gather(pool: Array, layer: Array, pages: Array) -> Float[Array, "kv_heads keys head_dim"]:
    """Whole pages of one layer. Indexing a flat view keeps XLA from slicing or transposing the pool."""
    _, heads, count, page_size, head_dim = pool.shape
    index = (layer * heads + jnp.arange(heads))[:, None] * count + pages[None]
    return pool.reshape(-1, page_size, head_dim).at[index].get(mode="clip").reshape(heads, -1, head_dim)


def _product(spec: str, left: Array, right: Array) -> Array:
    return jnp.einsum(spec, left, right, precision=lax.Precision.HIGHEST, preferred_element_type=jnp.float32)


def _each(function: Callable[..., Array], *stacked: Array) -> Array:
    """Map over layers one at a time, so that one layer's scores stay in the CPU's cache."""
    if len(stacked[0]) == 1:
        return function(*(array[0] for array in stacked))[None]
    return lax.map(lambda arrays: function(*arrays), stacked)
