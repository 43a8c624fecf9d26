"""The kernels in Pallas on Mosaic GPU, for Hopper: TMA copies into a ring of buffers, and wgmma."""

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
from pallas_kernels.grid import Refs, per_column, per_row
from pallas_kernels.layout import Layout, Tiles, Tiling
from pallas_kernels.visibility import MASKED, AttentionWindow, key_blocks, visible

WARPGROUP_ROWS = 64  # of one wgmma
MATRIX = plgpu.Layout.WGMMA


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

    One warpgroup only walks the page table and issues copies. Each of the others computes 64 rows.
    """
    picked, heads, _, head_dim = queries.shape
    tiling, page_size, dtype = tiles.tiling, keys.shape[3], queries.dtype
    consumers, streams = tiling.rows // WARPGROUP_ROWS, ("keys",) if values is None else ("keys", "values")
    # The interpreter of jax 0.11 takes neither wgmma's left operand from registers nor a filled accumulator.
    through_smem = interpret and jax.__version_info__ < (0, 12)

    def kernel(refs: Refs, outs: Refs, smem: Refs) -> None:
        plane, split, thread = (lax.axis_index(name) for name in ("plane", "split", "warpgroup"))
        task = grid.task(refs, plane, heads, lax.axis_index("tile"))
        count, block_at = key_blocks(task.first, task.last, task.sight, tiling.keys)
        begin, end = grid.share(count, split, tiling.splits)

        @pl.when(task.exists & (thread == consumers))
        def produce() -> None:
            if consumers > 1:
                plgpu.set_max_registers(40, action="decrease")

            @pl.loop(begin, end)
            def _(i: Array) -> None:
                stage = lax.rem(i - begin, tiling.stages)
                slots = _slots(refs, task.sequence, block_at(i), task.last, tiling, page_size)
                for name in streams:
                    pl.when(i - begin >= tiling.stages)(partial(plgpu.barrier_wait, smem[f"{name} free"].at[stage]))
                    _fetch(refs[name], task.source, slots, smem[name].at[stage], smem[f"{name} full"].at[stage])

        @pl.when(task.exists & (thread < consumers))
        def consume() -> None:
            if consumers > 1:
                plgpu.set_max_registers(232, action="increase")
            # Through registers, since a tiled TMA copy can start only at a multiple of 8 rows.
            mine, staged = pl.ds(task.start + thread * WARPGROUP_ROWS, WARPGROUP_ROWS), smem["rows"].at[thread]
            staged[...] = _load(refs["queries"].at[plane, mine], MATRIX)
            plgpu.commit_smem()
            query_at = _load(refs["positions"].at[mine], MATRIX.reduce(1))

            def use(name: str, i: Array, compute: Callable[[Any], Array]) -> Array:
                stage = lax.rem(i - begin, tiling.stages)
                plgpu.barrier_wait(smem[f"{name} full"].at[stage])
                result = compute(smem[name].at[stage])
                pl.when(i + tiling.stages < end)(partial(plgpu.barrier_arrive, smem[f"{name} free"].at[stage]))
                return result

            def one_block(masks: bool, i: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
                scores = use("keys", i, partial(_scores, staged))
                if masks:
                    first = block_at(i) * tiling.keys
                    key_at = plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=MATRIX) + first
                    seen = visible(per_row(query_at, scores), key_at, task.sight)
                    if hidden is not None:
                        marks = _load(refs["hidden"].at[task.sequence, pl.ds(first, tiling.keys)], MATRIX.reduce(0))
                        seen &= per_column(marks, scores) == 0
                    scores = jnp.where(seen, scores, -jnp.inf)
                weights, fade, peak, total = grid.softmax_step(scores, carry[0], carry[1], head_dim)
                if values is None:
                    return peak, total
                left, mixed = weights.astype(dtype), carry[2] * per_row(fade, carry[2])
                if through_smem:
                    smem["weights"][thread] = left
                    plgpu.commit_smem()
                    return peak, total, mixed + use("values", i, partial(_product, smem["weights"].at[thread]))
                return peak, total, use("values", i, partial(_accumulate, mixed, left))

            nothing = _column(MASKED, WARPGROUP_ROWS), _column(0.0, WARPGROUP_ROWS)
            zeros = () if values is None else (plgpu.layout_cast(jnp.zeros(staged.shape, jnp.float32), MATRIX),)
            peak, total, *mixed = grid.over_blocks(one_block, nothing + zeros, task, begin, end, tiling, hidden)
            total, out = (
                jnp.maximum(total, grid.TINY),
                (split, plane, task.tile, pl.ds(thread * WARPGROUP_ROWS, WARPGROUP_ROWS)),
            )
            outs["lse"][out] = peak + jnp.log(total) * grid.LOG2_E
            if values is not None:
                staged[...] = (mixed[0] * per_row(1 / total, mixed[0])).astype(dtype)
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(staged, outs["mixed"].at[out])
                plgpu.wait_smem_to_gmem(0)

    smem = {"rows": _buffers(consumers, WARPGROUP_ROWS, head_dim, dtype)}
    if through_smem:
        smem["weights"] = _buffers(consumers, WARPGROUP_ROWS, tiling.keys, dtype)
    for name in streams:
        smem[name] = _buffers(tiling.stages, tiling.keys, head_dim, dtype)
        smem[f"{name} full"] = plgpu.Barrier(num_arrivals=pl.cdiv(tiling.keys, page_size), num_barriers=tiling.stages)
        smem[f"{name} free"] = plgpu.Barrier(num_arrivals=consumers, num_barriers=tiling.stages)
    inputs = grid.tile_inputs(queries, keys, values, layers, layout, tiles, sight)
    if hidden is not None:  # by position, so that a block's marks are one aligned load
        marks = hidden[layers[0], layout.tables].reshape(len(layout.tables), -1).astype(jnp.int32)
        inputs["hidden"] = jnp.pad(marks, ((0, 0), (0, -marks.shape[1] % tiling.keys)))
    programs = {"tile": len(tiles.start), "split": tiling.splits, "plane": picked * heads}
    outputs = grid.tile_outputs(queries, tiles, values is not None)
    return grid.merge(
        _call(kernel, "paged_attention", programs, consumers + 1, outputs, smem, inputs, interpret), queries, tiles
    )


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

    One program owns a block of keys. It takes K times Q, so that the sum over queries is a sum along registers.
    """
    picked, heads, _, head_dim = queries.shape
    page_size, (sequences, width) = keys.shape[3], layout.tables.shape

    def kernel(refs: Refs, outs: Refs, smem: Refs) -> None:
        block, sequence, pick = (lax.axis_index(name) for name in ("block", "sequence", "pick"))
        start, end, last = (refs[name][sequence] for name in ("start", "end", "last"))
        base = lax.div(start, 8) * 8  # where a tiled TMA copy can start
        steps = jnp.where(block * tiling.keys <= last, lax.div(end - base + tiling.rows - 1, tiling.rows), 0)
        slots = _slots(refs, sequence, block, jnp.maximum(last, 0), tiling, page_size)
        sight, layer = grid.sight(refs), refs["layers"][pick]

        def locate(i: Array) -> tuple[Array, Array, Array]:
            return lax.rem(i, tiling.stages), lax.div(i, steps), base + lax.rem(i, steps) * tiling.rows

        def fetch(i: Array) -> None:
            stage, head, row = locate(i)
            _fetch(refs["keys"], layer * heads + head, slots, smem["keys"].at[stage], smem["full"].at[stage])
            _fetch(refs["queries"], pick * heads + head, [row], smem["rows"].at[stage], smem["full"].at[stage])

        def one_tile(i: Array, total: Array) -> Array:
            stage, head, row = locate(i)
            plgpu.barrier_wait(smem["full"].at[stage])
            scores = _scores(smem["keys"].at[stage], smem["rows"].at[stage])
            pl.when(i + tiling.stages < heads * steps)(partial(fetch, i + tiling.stages))
            key_at, rows = (plgpu.broadcasted_iota(jnp.int32, scores.shape, axis, layout=MATRIX) for axis in (0, 1))
            mine, load = pl.ds(row, tiling.rows), lambda ref: per_column(_load(ref, MATRIX.reduce(0)), scores)
            query_at, shift = load(refs["positions"].at[mine]), load(refs["shifts"].at[pick * heads + head, mine])
            heard = (rows >= start - row) & (rows < end - row)
            key_at += block * tiling.keys
            return grid.receive(total, scores, shift, heard, query_at, key_at, sight, head_dim, peak)

        pl.loop(0, jnp.minimum(heads * steps, tiling.stages))(fetch)
        total = lax.fori_loop(0, heads * steps, one_tile, _column(0.0, tiling.keys))
        outs["received"][pick, sequence, pl.ds(block * tiling.keys, tiling.keys)] = total

    smem = {
        "keys": _buffers(tiling.stages, tiling.keys, head_dim, keys.dtype),
        "rows": _buffers(tiling.stages, tiling.rows, head_dim, keys.dtype),
        "full": plgpu.Barrier(num_arrivals=pl.cdiv(tiling.keys, page_size) + 1, num_barriers=tiling.stages),
    }
    blocks = pl.cdiv(width * page_size, tiling.keys)
    outputs = {"received": jax.ShapeDtypeStruct((picked, sequences, blocks * tiling.keys), jnp.float32)}
    inputs = grid.run_inputs(queries, keys, layers, layout, sight, shifts)
    programs = {"sequence": sequences, "pick": picked, "block": blocks}
    out = _call(kernel, "attention_received", programs, 1, outputs, smem, inputs, interpret)
    return out["received"][..., : width * page_size]


def _slots(refs: Refs, sequence: Array, block: Array, last: Array, tiling: Tiling, page_size: int) -> list[Array]:
    """The first slot of each copy that fills a block. Past the sequence's end, its last page stands in."""
    size = min(page_size, tiling.keys)
    firsts = (jnp.minimum(block * tiling.keys + at, lax.div(last, size) * size) for at in range(0, tiling.keys, size))
    return [grid.slots(refs, sequence, first, page_size) for first in firsts]


def _fetch(source: Any, plane: Array, starts: list[Array], buffer: Any, barrier: Any) -> None:
    size = buffer.shape[0] // len(starts)
    for index, start in enumerate(starts):
        plgpu.copy_gmem_to_smem(source.at[plane, pl.ds(start, size)], buffer.at[pl.ds(index * size, size)], barrier)


def _scores(left: Any, right: Any) -> Array:
    return _product(left, right.transpose((1, 0)))


def _product(left: Any, right: Any) -> Array:
    """Reading the accumulator waits for it, so both buffers are free afterwards."""

    def multiply(accumulator: Any) -> Array:
        plgpu.wgmma(accumulator, left, right)
        return accumulator[...]

    return pl.run_scoped(multiply, plgpu.ACC((left.shape[0], right.shape[1]), jnp.float32))


def _accumulate(onto: Array, left: Any, right: Any) -> Array:
    return pl.run_state(lambda accumulator: plgpu.wgmma(accumulator, left, right))(plgpu.ACC.init(onto))


def _load(ref: Any, layout: Any) -> Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def _column(value: float, size: int) -> Array:
    return plgpu.layout_cast(jnp.full((size,), value, jnp.float32), MATRIX.reduce(1))


def _buffers(count: int, rows: int, columns: int, dtype: Any) -> Any:
    transforms = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)
    return plgpu.SMEM((count, rows, columns), dtype, transforms=transforms)


def _call(
    kernel: Callable[[Refs, Refs, Refs], None], name: str, programs: dict[str, int], warpgroups: int,
    outputs: dict[str, jax.ShapeDtypeStruct], smem: Refs, inputs: dict[str, Array], interpret: bool,
) -> dict[str, Array]:  # fmt: skip
    def body(*flat: Any) -> None:
        refs = iter(flat)
        kernel(*({key: next(refs) for key in group} for group in (inputs, outputs, smem)))

    body.__name__ = name
    # With the default of 5 TMA threads, the race detector misses a missing wait.
    interpreter = plgpu.InterpretGPUParams(detect_races=True, num_tma_threads_per_device=64) if interpret else None
    call = plgpu.kernel(
        body,
        out_type=list(outputs.values()),
        scratch_types=list(smem.values()),
        grid=tuple(programs.values()),
        grid_names=tuple(programs),
        num_threads=warpgroups,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
        interpret=interpreter,
    )
    return dict(zip(outputs, call(*inputs.values()), strict=True))
