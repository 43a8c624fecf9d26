"""The kernels in Pallas on Triton, for any NVIDIA card from the A100 on.

Triton's arrays have sizes that are powers of two. So a head is handled as a list of parts, such as 64 and 32 columns
for a head of 96, and nothing is padded.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton
from jaxtyping import Float, Int

from pallas_kernels import grid
from pallas_kernels.grid import Refs, SoftmaxState
from pallas_kernels.layout import Layout, Tiles, Tiling
from pallas_kernels.visibility import MASKED, AttentionWindow, visible, visible_blocks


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

    This is FlashAttention over a page table, with split-K. One program takes one split of one tile in one plane.
    """
    picked, kv_heads, _, head_dim = queries.shape
    page_size = keys.shape[3]
    tiling = tiles.tiling
    parts = _head_parts(head_dim)

    def kernel(refs: Refs, outs: Refs) -> None:
        plane = lax.div(pl.program_id(0), tiling.splits)
        split = lax.rem(pl.program_id(0), tiling.splits)
        task = grid.read_task(refs, plane, kv_heads, pl.program_id(1))

        @pl.when(task.exists)
        def attend_tile() -> None:
            tile_rows = pl.ds(task.start_row, tiling.rows)
            query_tile = [refs["queries"][plane, tile_rows, part] for part in parts]
            query_positions = refs["positions"][tile_rows]
            blocks = visible_blocks(task.first_position, task.last_position, task.window, tiling.keys)

            def visit_block(needs_mask: bool, i: Array, state: SoftmaxState) -> SoftmaxState:
                first_key = blocks.block_at(i) * tiling.keys
                slots = _block_slots(refs, task.sequence, first_key, task.last_position, tiling, page_size)
                scores = _scores(query_tile, [refs["keys"][task.pool_plane, slots, part] for part in parts])
                if needs_mask:
                    mask = visible(query_positions[:, None], (first_key + jnp.arange(tiling.keys))[None], task.window)
                    if probe_mask is not None:
                        mask &= (refs["is_masked"][task.layer, slots] == 0)[None]
                    scores = jnp.where(mask, scores, -jnp.inf)
                step = grid.softmax_step(scores, state, head_dim)
                if state.accumulator is None:
                    return SoftmaxState(step.row_max, step.row_sum, None)

                def add_values(accumulator: Array, part: pl.Slice) -> Array:
                    value_block = refs["values"][task.pool_plane, slots, part]
                    accumulator *= step.rescale[:, None]
                    return accumulator + _dot(step.weights.astype(value_block.dtype), value_block, right_axis=0)

                return SoftmaxState(step.row_max, step.row_sum, list(map(add_values, state.accumulator, parts)))

            state = SoftmaxState(
                row_max=jnp.full((tiling.rows,), MASKED, jnp.float32),
                row_sum=jnp.full((tiling.rows,), 0, jnp.float32),
                accumulator=None,
            )
            if values is not None:
                zeros = [jnp.full((tiling.rows, part.size), 0, jnp.float32) for part in parts]
                state = state._replace(accumulator=zeros)
            begin, end = grid.split_range(blocks.total, split, tiling.splits)
            state = grid.loop_over_blocks(visit_block, state, task, begin, end, tiling, probe_mask)
            row_sum = jnp.maximum(state.row_sum, grid.MIN_ROW_SUM)
            outs["lse"][split, plane, task.tile, :] = state.row_max + jnp.log(row_sum) * grid.LOG2_E
            if state.accumulator is not None:
                for accumulator, part in zip(state.accumulator, parts, strict=True):
                    output = accumulator * (1 / row_sum)[:, None]
                    outs["output"][split, plane, task.tile, :, part] = output.astype(queries.dtype)

    inputs = grid.attention_inputs(queries, keys, values, layers, layout, tiles, window)
    if probe_mask is not None:
        inputs["is_masked"] = probe_mask.reshape(len(probe_mask), -1)  # [layers, slots]
    out_shapes = grid.attention_outputs(queries, tiles, has_values=values is not None)
    programs = (picked * kv_heads * tiling.splits, len(tiles.start_row))
    outputs = _launch(kernel, "paged_attention", programs, tiling, out_shapes, inputs, interpret)
    return grid.merge_splits(outputs, queries, tiles)


def received(
    queries: Float[Array, "picked kv_heads rows head_dim"],
    keys: Float[Array, "layers kv_heads pages page_size head_dim"],
    layers: Int[Array, " picked"],
    layout: Layout,
    window: AttentionWindow,
    shifts: Float[Array, "picked kv_heads rows"],
    take_max: bool,
    tiling: Tiling,
    interpret: bool,
) -> Float[Array, "picked sequences context"]:
    """Return each key's sum of exp(score - shift) over rows and heads; with `take_max`, the largest from a later row.

    One program owns a block of keys and visits all of its sequence's rows, so nothing needs atomics.
    """
    picked, kv_heads, _, head_dim = queries.shape
    page_size = keys.shape[3]
    sequences, width = layout.tables.shape
    parts = _head_parts(head_dim)

    def kernel(refs: Refs, outs: Refs) -> None:
        block, sequence, layer_index = (pl.program_id(axis) for axis in range(3))
        start_row, end_row, last_position = (refs[name][sequence] for name in ("start_row", "end_row", "last_position"))
        window = grid.read_window(refs)
        layer = refs["layers"][layer_index]
        key_positions = (block * tiling.keys + jnp.arange(tiling.keys))[:, None]
        slots = _block_slots(refs, sequence, block * tiling.keys, jnp.maximum(last_position, 0), tiling, page_size)
        block_has_keys = block * tiling.keys <= last_position
        tiles_per_head = jnp.where(block_has_keys, lax.div(end_row - start_row + tiling.rows - 1, tiling.rows), 0)

        # One loop over heads and row tiles together lets Triton prefetch the next head's keys.
        def visit_tile(i: Array, totals: Array) -> Array:
            head = lax.div(i, tiles_per_head)
            first_row = start_row + lax.rem(i, tiles_per_head) * tiling.rows
            plane = layer_index * kv_heads + head
            tile_rows = pl.ds(first_row, tiling.rows)
            key_block = [refs["keys"][layer * kv_heads + head, slots, part] for part in parts]
            scores = _scores(key_block, [refs["queries"][plane, tile_rows, part] for part in parts])
            query_positions = refs["positions"][tile_rows][None]
            row_shifts = refs["shifts"][plane, tile_rows][None]
            in_run = (first_row + jnp.arange(tiling.rows) < end_row)[None]
            return grid.add_received(
                totals, scores, row_shifts, in_run, query_positions, key_positions, window, head_dim, take_max
            )

        totals = lax.fori_loop(0, kv_heads * tiles_per_head, visit_tile, jnp.zeros(tiling.keys, jnp.float32))
        outs["received"][layer_index, sequence, pl.ds(block * tiling.keys, tiling.keys)] = totals

    blocks = pl.cdiv(width * page_size, tiling.keys)
    out_shapes = {"received": jax.ShapeDtypeStruct((picked, sequences, blocks * tiling.keys), jnp.float32)}
    inputs = grid.received_inputs(queries, keys, layers, layout, window, shifts)
    outputs = _launch(kernel, "attention_received", (blocks, sequences, picked), tiling, out_shapes, inputs, interpret)
    return outputs["received"][..., : width * page_size]


def _block_slots(
    refs: Refs, sequence: Array, first_key: Array, last_position: Array, tiling: Tiling, page_size: int
) -> Any:
    """Return the slots of the block of keys from position `first_key`: a slice if it lies in one page, else a gather.

    Positions past `last_position` are replaced by earlier ones, so that the look-up stays in the page table.
    """
    if page_size % tiling.keys == 0:
        position = jnp.where(first_key <= last_position, first_key, 0)
        return pl.ds(grid.look_up_slots(refs, sequence, position, page_size), tiling.keys)
    positions = jnp.minimum(first_key + jnp.arange(tiling.keys), last_position)
    return grid.look_up_slots(refs, sequence, positions, page_size)


def _head_parts(head_dim: int) -> list[pl.Slice]:
    """Cut a head's columns into slices whose sizes are powers of two, the largest first."""
    parts = []
    start = 0
    while start < head_dim:
        size = 2 ** ((head_dim - start).bit_length() - 1)
        parts.append(pl.Slice(start, size))
        start += size
    return parts


def _scores(left_parts: list[Array], right_parts: list[Array]) -> Array:
    """Return `left @ right.T` for two matrices that are cut into `_head_parts`."""
    return reduce(lax.add, map(partial(_dot, right_axis=1), left_parts, right_parts))


def _dot(left: Array, right: Array, right_axis: int) -> Array:
    """Return `left @ right` if `right_axis` is 0, and `left @ right.T` if it is 1, in float32."""
    return lax.dot_general(left, right, (((1,), (right_axis,)), ((), ())), lax.Precision.HIGHEST, jnp.float32)


def _launch(
    kernel: Callable[[Refs, Refs], None], name: str, programs: tuple[int, ...], tiling: Tiling,
    out_shapes: dict[str, jax.ShapeDtypeStruct], inputs: dict[str, Array], interpret: bool,
) -> dict[str, Array]:  # fmt: skip
    """Run `kernel(input refs, output refs)` over a grid of `programs`, and return its outputs by name."""
    options = pltriton.CompilerParams(num_warps=tiling.warps, num_stages=tiling.stages)
    call = pl.pallas_call(kernel, [out_shapes], grid=programs, name=name, compiler_params=options, interpret=interpret)
    return call(inputs)[0]
