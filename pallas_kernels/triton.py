"""The kernels in Pallas on Triton, for any NVIDIA card from the A100 on."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton
from jaxtyping import Float, Int

from pallas_kernels import grid
from pallas_kernels.grid import Refs
from pallas_kernels.layout import Layout, Tiles, Tiling
from pallas_kernels.visibility import MASKED, AttentionWindow, key_blocks, visible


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
    """Attention for the rows of `tiles`, zero for the others. Without `values`, each row's log-sum-exp."""
    picked, heads, _, head_dim = queries.shape
    tiling, page_size = tiles.tiling, keys.shape[3]

    def kernel(refs: Refs, outs: Refs) -> None:
        plane, split = lax.div(pl.program_id(0), tiling.splits), lax.rem(pl.program_id(0), tiling.splits)
        task = grid.task(refs, plane, heads, pl.program_id(1))

        @pl.when(task.exists)
        def _() -> None:
            mine = pl.ds(task.start, tiling.rows)
            query, query_at = refs["queries"][plane, mine, :], refs["positions"][mine]
            count, block_at = key_blocks(task.first, task.last, task.sight, tiling.keys)

            def one_block(masks: bool, i: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
                first = block_at(i) * tiling.keys
                slots = _slots(refs, task.sequence, first, task.last, tiling, page_size)
                scores = _product(query, refs["keys"][task.source, slots, :], 1)
                if masks:
                    seen = visible(query_at[:, None], (first + jnp.arange(tiling.keys))[None], task.sight)
                    if hidden is not None:
                        seen &= (refs["hidden"][task.layer, slots] == 0)[None]
                    scores = jnp.where(seen, scores, -jnp.inf)
                weights, fade, peak, total = grid.softmax_step(scores, carry[0], carry[1], head_dim)
                if values is None:
                    return peak, total
                block = refs["values"][task.source, slots, :]
                return peak, total, carry[2] * fade[:, None] + _product(weights.astype(block.dtype), block, 0)

            filled = lambda value, *columns: jnp.full((tiling.rows, *columns), value, jnp.float32)
            nothing = (filled(MASKED), filled(0)) + (() if values is None else (filled(0, head_dim),))
            begin, end = grid.share(count, split, tiling.splits)
            peak, total, *mixed = grid.over_blocks(one_block, nothing, task, begin, end, tiling, hidden)
            total = jnp.maximum(total, grid.TINY)
            outs["lse"][split, plane, task.tile, :] = peak + jnp.log(total) * grid.LOG2_E
            if values is not None:
                outs["mixed"][split, plane, task.tile, :, :] = (mixed[0] * (1 / total)[:, None]).astype(queries.dtype)

    inputs = grid.tile_inputs(queries, keys, values, layers, layout, tiles, sight)
    if hidden is not None:
        inputs["hidden"] = hidden.reshape(len(hidden), -1)
    outputs = grid.tile_outputs(queries, tiles, values is not None)
    programs = (picked * heads * tiling.splits, len(tiles.start))
    return grid.merge(_call(kernel, "paged_attention", programs, tiling, outputs, inputs, interpret), queries, tiles)


def received(
    queries: Float[Array, "picked kv_heads rows head_dim"],
    keys: Float[Array, "layers kv_heads pages page_size head_dim"],
    layers: Int[Array, " picked"],
    layout: Layout,
    sight: AttentionWindow,
    shifts: Float[Array, "picked kv_heads rows"],
    peak: bool,
    tiling: Tiling,
    interpret: bool,
) -> Float[Array, "picked sequences context"]:
    """exp(score - shift) at each key: summed over rows and heads, or with `peak` the largest from a later row.

    One program owns a block of keys and visits all of its sequence's rows, so nothing needs atomics.
    """
    picked, heads, _, head_dim = queries.shape
    page_size, (sequences, width) = keys.shape[3], layout.tables.shape

    def kernel(refs: Refs, outs: Refs) -> None:
        block, sequence, pick = (pl.program_id(axis) for axis in range(3))
        start, end, last = (refs[name][sequence] for name in ("start", "end", "last"))
        sight, layer = grid.sight(refs), refs["layers"][pick]
        key_at = (block * tiling.keys + jnp.arange(tiling.keys))[:, None]
        slots = _slots(refs, sequence, block * tiling.keys, jnp.maximum(last, 0), tiling, page_size)
        steps = jnp.where(block * tiling.keys <= last, lax.div(end - start + tiling.rows - 1, tiling.rows), 0)

        # One loop over heads and row tiles together lets Triton prefetch the next head's keys.
        def one_tile(i: Array, total: Array) -> Array:
            head, row = lax.div(i, steps), start + lax.rem(i, steps) * tiling.rows
            plane, mine = pick * heads + head, pl.ds(row, tiling.rows)
            scores = _product(refs["keys"][layer * heads + head, slots, :], refs["queries"][plane, mine, :], 1)
            query_at, shift = refs["positions"][mine][None], refs["shifts"][plane, mine][None]
            heard = (row + jnp.arange(tiling.rows) < end)[None]
            return grid.receive(total, scores, shift, heard, query_at, key_at, sight, head_dim, peak)

        total = lax.fori_loop(0, heads * steps, one_tile, jnp.zeros(tiling.keys, jnp.float32))
        outs["received"][pick, sequence, pl.ds(block * tiling.keys, tiling.keys)] = total

    blocks = pl.cdiv(width * page_size, tiling.keys)
    outputs = {"received": jax.ShapeDtypeStruct((picked, sequences, blocks * tiling.keys), jnp.float32)}
    inputs = grid.run_inputs(queries, keys, layers, layout, sight, shifts)
    out = _call(kernel, "attention_received", (blocks, sequences, picked), tiling, outputs, inputs, interpret)
    return out["received"][..., : width * page_size]


def _slots(refs: Refs, sequence: Array, first: Array, last: Array, tiling: Tiling, page_size: int) -> Any:
    """The slots of a block of keys: one slice if it lies within a page, else a gather that stays in the page table."""
    if page_size % tiling.keys == 0:
        return pl.ds(grid.slots(refs, sequence, jnp.where(first <= last, first, 0), page_size), tiling.keys)
    return grid.slots(refs, sequence, jnp.minimum(first + jnp.arange(tiling.keys), last), page_size)


def _product(left: Array, right: Array, axis: int) -> Array:
    return lax.dot_general(left, right, (((1,), (axis,)), ((), ())), lax.Precision.HIGHEST, jnp.float32)


def _call(
    kernel: Callable[[Refs, Refs], None], name: str, programs: tuple[int, ...], tiling: Tiling,
    outputs: dict[str, jax.ShapeDtypeStruct], inputs: dict[str, Array], interpret: bool,
) -> dict[str, Array]:  # fmt: skip
    options = pltriton.CompilerParams(num_warps=tiling.warps, num_stages=tiling.stages)
    call = pl.pallas_call(kernel, [outputs], grid=programs, name=name, compiler_params=options, interpret=interpret)
    return call(inputs)[0]
