"""The kernels in Pallas on Mosaic GPU, for Hopper: TMA copies into a ring of shared-memory buffers, and wgmma."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Float, Int

from pallas_kernels import grid
from pallas_kernels.grid import Refs, SoftmaxState, per_column, per_row
from pallas_kernels.layout import Layout, Tiles, Tiling
from pallas_kernels.visibility import MASKED, AttentionWindow, visible, visible_blocks

WARPGROUP_ROWS = 64  # of one wgmma
TMA_ROW_ALIGNMENT = 8  # a tiled TMA copy can start only at a multiple of this many rows
MAX_TILE_COLUMNS = 64  # in shared memory: the widest swizzle is of 128 bytes
PRODUCER_REGISTERS = 40  # for each thread; the producer gives up registers so that the consumers can have more
CONSUMER_REGISTERS = 232
# How a matrix lies in registers. `.reduce(1)` is the layout of one value a row, and `.reduce(0)` of one a column.
MATRIX = plgpu.Layout.WGMMA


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

    The warpgroups are specialized. The last, the producer, only walks the page table and copies blocks of keys and
    values into rings of `tiling.stages` buffers. Each of the others, the consumers, runs the online softmax of 64 rows.
    A buffer has two barriers: "full" once its copies have landed, and "free" once every consumer has read it.
    """
    picked, kv_heads, _, head_dim = queries.shape
    page_size = keys.shape[3]
    dtype = queries.dtype
    tiling = tiles.tiling
    consumers = tiling.rows // WARPGROUP_ROWS
    rings = ("keys",) if values is None else ("keys", "values")
    # The interpreter of jax 0.11 takes neither wgmma's left operand from registers nor a filled accumulator.
    weights_through_smem = interpret and jax.__version_info__ < (0, 12)

    def kernel(refs: Refs, outs: Refs, smem: Refs) -> None:
        plane, split, warpgroup = (lax.axis_index(name) for name in ("plane", "split", "warpgroup"))
        task = grid.read_task(refs, plane, kv_heads, lax.axis_index("tile"))
        blocks = visible_blocks(task.first_position, task.last_position, task.window, tiling.keys)
        begin, end = grid.split_range(blocks.total, split, tiling.splits)

        @pl.when(task.exists & (warpgroup == consumers))
        def produce() -> None:
            if consumers > 1:
                plgpu.set_max_registers(PRODUCER_REGISTERS, action="decrease")

            @pl.loop(begin, end)
            def fetch_block(i: Array) -> None:
                stage = lax.rem(i - begin, tiling.stages)
                slots = _copy_starts(refs, task.sequence, blocks.block_at(i), task.last_position, tiling, page_size)
                for ring in rings:
                    is_refill = i - begin >= tiling.stages
                    pl.when(is_refill)(partial(plgpu.barrier_wait, smem[f"{ring} free"].at[stage]))
                    _fetch(refs[ring], task.pool_plane, slots, smem[ring].at[stage], smem[f"{ring} full"].at[stage])

        @pl.when(task.exists & (warpgroup < consumers))
        def consume() -> None:
            if consumers > 1:
                plgpu.set_max_registers(CONSUMER_REGISTERS, action="increase")
            # The queries go through registers, since a tile need not start at a multiple of TMA_ROW_ALIGNMENT.
            own_rows = pl.ds(task.start_row + warpgroup * WARPGROUP_ROWS, WARPGROUP_ROWS)
            row_buffer = smem["rows"].at[warpgroup]  # holds the queries, and at the end the output
            row_buffer[...] = _load(refs["queries"].at[plane, own_rows], MATRIX)
            plgpu.commit_smem()
            query_positions = _load(refs["positions"].at[own_rows], MATRIX.reduce(1))

            def with_block(ring: str, i: Array, compute: Callable[[Any], Array]) -> Array:
                """Wait for the i-th block of a ring, return `compute(its buffer)`, and free that if it is needed."""
                stage = lax.rem(i - begin, tiling.stages)
                plgpu.barrier_wait(smem[f"{ring} full"].at[stage])
                result = compute(smem[ring].at[stage])
                pl.when(i + tiling.stages < end)(partial(plgpu.barrier_arrive, smem[f"{ring} free"].at[stage]))
                return result

            def visit_block(needs_mask: bool, i: Array, state: SoftmaxState) -> SoftmaxState:
                scores = with_block("keys", i, partial(_matmul_transposed, row_buffer))
                if needs_mask:
                    first_key = blocks.block_at(i) * tiling.keys
                    key_positions = plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=MATRIX) + first_key
                    mask = visible(per_row(query_positions, scores), key_positions, task.window)
                    if probe_mask is not None:
                        is_masked = refs["is_masked"].at[task.sequence, pl.ds(first_key, tiling.keys)]
                        mask &= per_column(_load(is_masked, MATRIX.reduce(0)), scores) == 0
                    scores = jnp.where(mask, scores, -jnp.inf)
                step = grid.softmax_step(scores, state, head_dim)
                if state.accumulator is None:
                    return SoftmaxState(step.row_max, step.row_sum, None)
                weights = step.weights.astype(dtype)
                rescaled = state.accumulator * per_row(step.rescale, state.accumulator)
                if weights_through_smem:
                    smem["weights"][warpgroup] = weights
                    plgpu.commit_smem()
                    accumulator = rescaled + with_block("values", i, partial(_matmul, smem["weights"].at[warpgroup]))
                else:
                    accumulator = with_block("values", i, partial(_add_matmul, rescaled, weights))
                return SoftmaxState(step.row_max, step.row_sum, accumulator)

            state = SoftmaxState(_fill_rows(MASKED, WARPGROUP_ROWS), _fill_rows(0.0, WARPGROUP_ROWS), None)
            if values is not None:
                state = state._replace(accumulator=plgpu.layout_cast(jnp.zeros(row_buffer.shape, jnp.float32), MATRIX))
            state = grid.loop_over_blocks(visit_block, state, task, begin, end, tiling, probe_mask)
            row_sum = jnp.maximum(state.row_sum, grid.MIN_ROW_SUM)
            out_index = (split, plane, task.tile, pl.ds(warpgroup * WARPGROUP_ROWS, WARPGROUP_ROWS))
            outs["lse"][out_index] = state.row_max + jnp.log(row_sum) * grid.LOG2_E
            if state.accumulator is not None:
                row_buffer[...] = (state.accumulator * per_row(1 / row_sum, state.accumulator)).astype(dtype)
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(row_buffer, outs["output"].at[out_index])
                plgpu.wait_smem_to_gmem(0)

    smem = {"rows": _smem_buffers(consumers, WARPGROUP_ROWS, head_dim, dtype)}
    if weights_through_smem:
        smem["weights"] = _smem_buffers(consumers, WARPGROUP_ROWS, tiling.keys, dtype)
    for ring in rings:
        smem[ring] = _smem_buffers(tiling.stages, tiling.keys, head_dim, dtype)
        smem[f"{ring} full"] = plgpu.Barrier(num_arrivals=pl.cdiv(tiling.keys, page_size), num_barriers=tiling.stages)
        smem[f"{ring} free"] = plgpu.Barrier(num_arrivals=consumers, num_barriers=tiling.stages)
    inputs = grid.attention_inputs(queries, keys, values, layers, layout, tiles, window)
    if probe_mask is not None:  # gathered into [sequences, context], so that a block's mask is one aligned load
        by_position = probe_mask[layers[0], layout.tables].reshape(len(layout.tables), -1).astype(jnp.int32)
        inputs["is_masked"] = jnp.pad(by_position, ((0, 0), (0, -by_position.shape[1] % tiling.keys)))
    programs = {"tile": len(tiles.start_row), "split": tiling.splits, "plane": picked * kv_heads}
    out_shapes = grid.attention_outputs(queries, tiles, has_values=values is not None)
    outputs = _launch(kernel, "paged_attention", programs, out_shapes, smem, inputs, interpret, consumers + 1)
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

    One program owns a block of keys, and loops over its sequence's tiles in each KV head, fetching `tiling.stages`
    ahead. It takes K times Q, so that the sum over queries is a sum along registers.
    """
    picked, kv_heads, _, head_dim = queries.shape
    page_size = keys.shape[3]
    sequences, width = layout.tables.shape

    def kernel(refs: Refs, outs: Refs, smem: Refs) -> None:
        block, sequence, layer_index = (lax.axis_index(name) for name in ("block", "sequence", "pick"))
        start_row, end_row, last_position = (refs[name][sequence] for name in ("start_row", "end_row", "last_position"))
        aligned_row = lax.div(start_row, TMA_ROW_ALIGNMENT) * TMA_ROW_ALIGNMENT
        block_has_keys = block * tiling.keys <= last_position
        tiles_per_head = jnp.where(block_has_keys, lax.div(end_row - aligned_row + tiling.rows - 1, tiling.rows), 0)
        slots = _copy_starts(refs, sequence, block, jnp.maximum(last_position, 0), tiling, page_size)
        window = grid.read_window(refs)
        layer = refs["layers"][layer_index]

        def locate(i: Array) -> tuple[Array, Array, Array]:
            """Return the ring's stage, the KV head and the first row of the loop's i-th tile."""
            stage = lax.rem(i, tiling.stages)
            head = lax.div(i, tiles_per_head)
            return stage, head, aligned_row + lax.rem(i, tiles_per_head) * tiling.rows

        def fetch_tile(i: Array) -> None:
            stage, head, first_row = locate(i)
            _fetch(refs["keys"], layer * kv_heads + head, slots, smem["keys"].at[stage], smem["full"].at[stage])
            plane = layer_index * kv_heads + head
            _fetch(refs["queries"], plane, [first_row], smem["rows"].at[stage], smem["full"].at[stage])

        def visit_tile(i: Array, totals: Array) -> Array:
            stage, head, first_row = locate(i)
            plgpu.barrier_wait(smem["full"].at[stage])
            scores = _matmul_transposed(smem["keys"].at[stage], smem["rows"].at[stage])  # [keys, rows]
            pl.when(i + tiling.stages < kv_heads * tiles_per_head)(partial(fetch_tile, i + tiling.stages))
            key_offsets = plgpu.broadcasted_iota(jnp.int32, scores.shape, 0, layout=MATRIX)
            row_offsets = plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=MATRIX)
            tile_rows = pl.ds(first_row, tiling.rows)
            query_positions = per_column(_load(refs["positions"].at[tile_rows], MATRIX.reduce(0)), scores)
            plane = layer_index * kv_heads + head
            row_shifts = per_column(_load(refs["shifts"].at[plane, tile_rows], MATRIX.reduce(0)), scores)
            in_run = (row_offsets >= start_row - first_row) & (row_offsets < end_row - first_row)
            key_positions = key_offsets + block * tiling.keys
            return grid.add_received(
                totals, scores, row_shifts, in_run, query_positions, key_positions, window, head_dim, take_max
            )

        pl.loop(0, jnp.minimum(kv_heads * tiles_per_head, tiling.stages))(fetch_tile)  # fills the ring
        totals = lax.fori_loop(0, kv_heads * tiles_per_head, visit_tile, _fill_rows(0.0, tiling.keys))
        outs["received"][layer_index, sequence, pl.ds(block * tiling.keys, tiling.keys)] = totals

    smem = {
        "keys": _smem_buffers(tiling.stages, tiling.keys, head_dim, keys.dtype),
        "rows": _smem_buffers(tiling.stages, tiling.rows, head_dim, keys.dtype),
        # It waits for one copy of each page of keys, and one of the queries.
        "full": plgpu.Barrier(num_arrivals=pl.cdiv(tiling.keys, page_size) + 1, num_barriers=tiling.stages),
    }
    blocks = pl.cdiv(width * page_size, tiling.keys)
    out_shapes = {"received": jax.ShapeDtypeStruct((picked, sequences, blocks * tiling.keys), jnp.float32)}
    inputs = grid.received_inputs(queries, keys, layers, layout, window, shifts)
    programs = {"sequence": sequences, "pick": picked, "block": blocks}
    outputs = _launch(kernel, "attention_received", programs, out_shapes, smem, inputs, interpret, warpgroups=1)
    return outputs["received"][..., : width * page_size]


def _copy_starts(
    refs: Refs, sequence: Array, block: Array, last_position: Array, tiling: Tiling, page_size: int
) -> list[Array]:
    """Return the first slot of each TMA copy that fills a block. Past the sequence's end, its last page stands in."""
    copy_size = min(page_size, tiling.keys)
    slots = []
    for offset in range(0, tiling.keys, copy_size):
        position = jnp.minimum(block * tiling.keys + offset, lax.div(last_position, copy_size) * copy_size)
        slots.append(grid.look_up_slots(refs, sequence, position, page_size))
    return slots


def _fetch(source: Any, plane: Array, starts: list[Array], buffer: Any, barrier: Any) -> None:
    """Start TMA copies of equal size, one from each of `starts`, that fill `buffer`. Each arrives at `barrier`."""
    size = buffer.shape[0] // len(starts)
    for index, start in enumerate(starts):
        plgpu.copy_gmem_to_smem(source.at[plane, pl.ds(start, size)], buffer.at[pl.ds(index * size, size)], barrier)


def _matmul_transposed(left: Any, right: Any) -> Array:
    """Return `left @ right.T`."""
    return _matmul(left, right.transpose((1, 0)))


def _matmul(left: Any, right: Any) -> Array:
    """Return `left @ right` by wgmma. Reading the accumulator waits for it, so both buffers are free afterwards."""

    def multiply(accumulator: Any) -> Array:
        plgpu.wgmma(accumulator, left, right)
        return accumulator[...]

    return pl.run_scoped(multiply, plgpu.ACC((left.shape[0], right.shape[1]), jnp.float32))


def _add_matmul(addend: Array, left: Any, right: Any) -> Array:
    """Return `addend + left @ right` by one wgmma."""
    return pl.run_state(lambda accumulator: plgpu.wgmma(accumulator, left, right))(plgpu.ACC.init(addend))


def _load(ref: Any, layout: Any) -> Array:
    """Load from global memory into registers."""
    return plgpu.load(ref, layout=layout, optimized=False)


def _fill_rows(value: float, rows: int) -> Array:
    """Return a vector in registers that has `value` for each row of a matrix."""
    return plgpu.layout_cast(jnp.full((rows,), value, jnp.float32), MATRIX.reduce(1))


def _smem_buffers(count: int, rows: int, columns: int, dtype: Any) -> Any:
    """Describe `count` matrices in shared memory, tiled and swizzled as wgmma wants them.

    A tile is as wide as the swizzle, and whole tiles must fill a row. So a head of 96 gets tiles of 32 columns.
    """
    tile_columns = math.gcd(columns, MAX_TILE_COLUMNS)
    swizzle_bytes = tile_columns * jnp.dtype(dtype).itemsize
    transforms = plgpu.TilingTransform((8, tile_columns)), plgpu.SwizzleTransform(swizzle_bytes)
    return plgpu.SMEM((count, rows, columns), dtype, transforms=transforms)


def _launch(
    kernel: Callable[[Refs, Refs, Refs], None], name: str, programs: dict[str, int],
    out_shapes: dict[str, jax.ShapeDtypeStruct], smem: Refs, inputs: dict[str, Array], interpret: bool, warpgroups: int,
) -> dict[str, Array]:  # fmt: skip
    """Run `kernel(input refs, output refs, shared memory)` over a grid of `programs`. Returns its outputs by name."""

    def body(*flat_refs: Any) -> None:
        refs = iter(flat_refs)
        kernel(*({key: next(refs) for key in group} for group in (inputs, out_shapes, smem)))

    body.__name__ = name
    # With the default of 5 TMA threads, the race detector misses a missing wait.
    interpreter = plgpu.InterpretGPUParams(detect_races=True, num_tma_threads_per_device=64) if interpret else None
    call = plgpu.kernel(
        body,
        out_type=list(out_shapes.values()),
        scratch_types=list(smem.values()),
        grid=tuple(programs.values()),
        grid_names=tuple(programs),
        num_threads=warpgroups,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
        interpret=interpreter,
    )
    return dict(zip(out_shapes, call(*inputs.values()), strict=True))
