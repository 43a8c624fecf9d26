"""The kernels in Pallas on Triton, for any NVIDIA card from the A100 on."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton
from jaxtyping import Float, Int

from pallas_kernels import grid
from pallas_kernels.layout import Layout, Tiles, Tiling
from pallas_kernels.visibility import MASKED, Sight, key_blocks, visible


def tilings(rows: int, group: int, planes: int, sequences: int, keys: Array) -> tuple[int, Tiling, Tiling]:
    """The longest short run, and the tilings of short and of long runs."""
    return grid.tilings("triton", rows, group, planes, sequences, keys)


def attend(
    queries: Float[Array, "picked kv_heads rows head_dim"],
    keys: Float[Array, "layers kv_heads pages page_size head_dim"],
    values: Float[Array, "layers kv_heads pages page_size head_dim"] | None,
    layers: Int[Array, " picked"],
    layout: Layout,
    tiles: Tiles,
    sight: Sight,
    hidden: Int[Array, "layers pages page_size"] | None,
    interpret: bool,
) -> Float[Array, "picked kv_heads rows _"]:
    """Attention for the rows of `tiles`, zero for the others. Without `values`, each row's log-sum-exp."""
    picked, heads, _, head_dim = queries.shape
    tiling, page_size = tiles.tiling, keys.shape[3]
    scale = head_dim**-0.5 * grid.LOG2_E

    def kernel(refs: grid.Refs, outs: grid.Refs) -> None:
        plane, split = lax.div(pl.program_id(0), tiling.splits), lax.rem(pl.program_id(0), tiling.splits)
        task = grid.task(refs, plane, heads, pl.program_id(1))

        @pl.when(task.exists)
        def _() -> None:
            mine = pl.ds(task.start, tiling.rows)
            query, query_at = refs["queries"][plane, mine, :], refs["positions"][mine]
            count, block_at = key_blocks(task.first, task.last, task.sight, tiling.keys)

            def one_block(i: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
                mixed, peak, total = carry
                key_at = block_at(i) * tiling.keys + jnp.arange(tiling.keys)
                slots = _slots(refs, task.sequence, jnp.minimum(key_at, task.last), page_size)
                seen = visible(query_at[:, None], key_at[None], task.sight)
                if hidden is not None:
                    seen &= (refs["hidden"][task.layer, slots] == 0)[None]
                scores = jnp.where(seen, _product(query, refs["keys"][task.source, slots, :], 1) * scale, MASKED)
                new_peak = jnp.maximum(peak, scores.max(1))
                weights, fade = jnp.exp2(scores - new_peak[:, None]), jnp.exp2(peak - new_peak)
                if values is not None:
                    block = refs["values"][task.source, slots, :]
                    mixed = mixed * fade[:, None] + _product(weights.astype(block.dtype), block, 0)
                return mixed, new_peak, total * fade + weights.sum(1)

            filled = lambda value, *columns: jnp.full((tiling.rows, *columns), value, jnp.float32)
            nothing = filled(0, 1 if values is None else head_dim), filled(MASKED), filled(0)
            mixed, peak, total = lax.fori_loop(*grid.share(count, split, tiling.splits), one_block, nothing)
            total = jnp.maximum(total, grid.TINY)
            outs["lse"][split, plane, task.tile, :] = peak + jnp.log2(total)
            if values is not None:
                outs["mixed"][split, plane, task.tile, :, :] = (mixed * (1 / total)[:, None]).astype(
                    outs["mixed"].dtype
                )

    inputs = grid.tile_inputs(queries, keys, values, layers, layout, tiles, sight, hidden)
    outputs = grid.tile_outputs(queries, tiles, values is not None)
    programs = (picked * heads * tiling.splits, len(tiles.start))
    return grid.merge(_call(kernel, "paged_attention", programs, tiling, outputs, inputs, interpret), queries, tiles)


def received(
    queries: Float[Array, "picked kv_heads rows head_dim"],
    keys: Float[Array, "layers kv_heads pages page_size head_dim"],
    layers: Int[Array, " picked"],
    layout: Layout,
    sight: Sight,
    shifts: Float[Array, "picked kv_heads rows"],
    peak: bool,
    interpret: bool,
) -> Float[Array, "picked sequences context"]:
    """exp(score - shift) at each key: summed over rows and heads, or with `peak` the largest from a later row.

    One program owns a block of keys and visits all of its sequence's rows, so nothing needs atomics.
    """
    picked, heads, _, head_dim = queries.shape
    tiling, page_size = grid.tuned("triton", "received", keys), keys.shape[3]
    scale = head_dim**-0.5 * grid.LOG2_E

    def kernel(refs: grid.Refs, outs: grid.Refs) -> None:
        block, sequence, pick = (pl.program_id(axis) for axis in range(3))
        start, end, last = (refs[name][sequence] for name in ("start", "end", "last"))
        sight, layer = grid.sight(refs), refs["layers"][pick]
        key_at = block * tiling.keys + jnp.arange(tiling.keys)
        slots = _slots(refs, sequence, jnp.minimum(key_at, jnp.maximum(last, 0)), page_size)
        steps = jnp.where(block * tiling.keys <= last, lax.div(end - start + tiling.rows - 1, tiling.rows), 0)

        # One loop over heads and row tiles together lets Triton prefetch the next head's keys.
        def one_tile(i: Array, total: Array) -> Array:
            head, row = lax.div(i, steps), start + lax.rem(i, steps) * tiling.rows
            plane, mine = pick * heads + head, pl.ds(row, tiling.rows)
            scores = _product(refs["keys"][layer * heads + head, slots, :], refs["queries"][plane, mine, :], 1) * scale
            query_at = refs["positions"][mine][None]
            heard = visible(query_at, key_at[:, None], sight) & (row + jnp.arange(tiling.rows) < end)[None]
            if peak:
                heard &= key_at[:, None] < query_at
            shares = jnp.where(heard, jnp.exp2(scores - refs["shifts"][plane, mine][None]), 0)
            return jnp.maximum(total, shares.max(1)) if peak else total + shares.sum(1)

        total = lax.fori_loop(0, heads * steps, one_tile, jnp.zeros(tiling.keys, jnp.float32))
        outs["received"][pick, sequence, pl.ds(block * tiling.keys, tiling.keys)] = total

    sequences, width = layout.tables.shape
    blocks = pl.cdiv(width * page_size, tiling.keys)
    outputs = {"received": jax.ShapeDtypeStruct((picked, sequences, blocks * tiling.keys), jnp.float32)}
    inputs = grid.run_inputs(queries, keys, layers, layout, sight, shifts, tiling)
    out = _call(kernel, "attention_received", (blocks, sequences, picked), tiling, outputs, inputs, interpret)
    return out["received"][..., : width * page_size]


def _slots(refs: grid.Refs, sequence: Array, positions: Array, page_size: int) -> Array:
    """Callers clamp `positions` to the sequence's end: slots past it hold anything, and zero times NaN is NaN."""
    return refs["tables"][sequence, lax.div(positions, page_size)] * page_size + lax.rem(positions, page_size)


def _product(left: Array, right: Array, axis: int) -> Array:
    return lax.dot_general(left, right, (((1,), (axis,)), ((), ())), lax.Precision.HIGHEST, jnp.float32)


def _call(
    kernel: grid.Kernel, name: str, programs: tuple[int, ...], tiling: Tiling,
    outputs: dict[str, jax.ShapeDtypeStruct], inputs: dict[str, Array], interpret: bool,
) -> dict[str, Array]:  # fmt: skip
    options = pltriton.CompilerParams(num_warps=tiling.warps, num_stages=tiling.stages)
    call = pl.pallas_call(kernel, [outputs], grid=programs, name=name, compiler_params=options, interpret=interpret)
    return call(inputs)[0]
