"""What the Triton and Mosaic kernels share: split-K, a program's inputs and outputs, and the online softmax."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.layout import BatchTilings, Layout, Tiles, Tiling
from pallas_kernels.tuning import Tuning
from pallas_kernels.visibility import AttentionWindow, count_unmasked_blocks, visible

LOG2_E = math.log2(math.e)  # the kernels work in base 2, since exp2 is one instruction
MIN_ROW_SUM = 1e-30  # the softmax denominator of a program that met no keys
TARGET_PROGRAMS = 1024  # enough to fill a large card several times over
MAX_SHORT_ROWS = 16  # of a run that gets the narrow tiling
MIN_SHORT_SPLITS = 4  # a large batch may hold a single decode beside a prefill, so short runs are always split
WIDE_TILE_WEIGHT = 8  # how many programs a wide tile counts as, towards TARGET_PROGRAMS
# Under this many wide programs, each is split at least in two. Otherwise an H100's 132 SMs wait for the longest few.
FEW_WIDE_PROGRAMS = 192
MAX_TILE_ROWS = 128
PLANE_ALIGNMENT = 16  # rows

Refs = dict[str, Any]  # a kernel's Pallas references, by name


def choose_tilings(tuning: Tuning, rows: int, group: int, planes: int, sequences: int, max_splits: int) -> BatchTilings:
    """Return the tuned tilings, with split-K wherever the tiles alone would leave the card idle."""

    def split_keys(tiling: Tiling, tiles: int, min_splits: int) -> Tiling:
        splits = TARGET_PROGRAMS // (tiles * planes)
        return replace(tiling, splits=min(max(splits, min_splits), max_splits))

    wide_tiles = math.ceil(rows / tuning.wide.rows)
    min_wide_splits = 2 if wide_tiles * planes < FEW_WIDE_PROGRAMS else 1
    return BatchTilings(
        max_short_rows=max(MAX_SHORT_ROWS, group),
        narrow=split_keys(tuning.narrow, min(sequences, rows // group), MIN_SHORT_SPLITS),
        wide=split_keys(tuning.wide, WIDE_TILE_WEIGHT * wide_tiles, min_wide_splits),
    )


def split_range(num_blocks: Array, split: Array, splits: int) -> tuple[Array, Array]:
    """Return the range [begin, end) of a tile's blocks that falls to one split."""
    return lax.div(num_blocks * split, splits), lax.div(num_blocks * (split + 1), splits)


class Task(NamedTuple):
    """What one program of the attention kernel works on: one of the `Tiles`, in one plane."""

    exists: Array  # false for the programs past the last tile, since the grid's size is static
    tile: Array
    start_row: Array
    sequence: Array
    first_position: Array
    last_position: Array
    layer: Array
    pool_plane: Array  # layer * kv_heads + KV head, which indexes the keys and values
    window: AttentionWindow


def read_task(refs: Refs, plane: Array, kv_heads: int, program: Array) -> Task:
    """Read a program's task. Program 0 gets the last tile: later tiles have more keys, so they start first.

    `plane` indexes the queries, whose planes are those of the picked layers only.
    """
    num_tiles = refs["num_tiles"][0]
    tile = jnp.maximum(num_tiles - 1 - program, 0)
    layer = refs["layers"][lax.div(plane, kv_heads)]
    return Task(
        tile=tile,
        layer=layer,
        start_row=refs["start_row"][tile],
        sequence=refs["sequence"][tile],
        first_position=refs["first_position"][tile],
        last_position=refs["last_position"][tile],
        pool_plane=layer * kv_heads + lax.rem(plane, kv_heads),
        exists=program < num_tiles,
        window=read_window(refs),
    )


def read_window(refs: Refs) -> AttentionWindow:
    """Read the attention window from a kernel's inputs."""
    return AttentionWindow(size=refs["sliding_window"][0], sinks=refs["sliding_window"][1])


def look_up_slots(refs: Refs, sequence: Array, positions: Array, page_size: int) -> Array:
    """Translate a sequence's positions into slots of the pool, through its page table."""
    return refs["tables"][sequence, lax.div(positions, page_size)] * page_size + lax.rem(positions, page_size)


class SoftmaxState(NamedTuple):
    """What the online softmax carries from one block to the next: FlashAttention's m, l and O."""

    row_max: Array  # [rows]: the highest scaled score so far, in base 2
    row_sum: Array  # [rows]: the sum of exp2(score - row_max)
    accumulator: Any  # [rows, head_dim], whole or in parts: those weights times the values. None without values.


class SoftmaxStep(NamedTuple):
    """The online softmax after one more block."""

    weights: Array  # [rows, keys]: the block's exp2(score - row_max)
    rescale: Array  # [rows]: the factor that brings the earlier accumulator to the new row_max
    row_max: Array
    row_sum: Array


def loop_over_blocks(
    visit_block: Callable[[bool, Array, SoftmaxState], SoftmaxState], state: SoftmaxState,
    task: Task, begin: Array, end: Array, tiling: Tiling, probe_mask: Array | None,
) -> SoftmaxState:  # fmt: skip
    """Fold `visit_block(needs_mask, i, state)` over the tile's visible blocks from `begin` to `end`.

    A mask costs as much as the softmax and few blocks need one, so the others go first, in a loop of their own.
    """
    if probe_mask is None:
        unmasked = count_unmasked_blocks(task.first_position, task.last_position, task.window, tiling.keys)
        first_masked = jnp.minimum(jnp.maximum(unmasked, begin), end)
        state = lax.fori_loop(begin, first_masked, partial(visit_block, False), state)
        begin = first_masked
    return lax.fori_loop(begin, end, partial(visit_block, True), state)


def softmax_step(scores: Array, state: SoftmaxState, head_dim: int) -> SoftmaxStep:
    """Advance the online softmax by one block of unscaled [rows, keys] scores.

    Masked scores are -inf. `row_max` starts finite, so a row that has seen nothing yet gets zeros and no NaN.
    """
    scale = head_dim**-0.5 * LOG2_E
    row_max = jnp.maximum(state.row_max, scores.max(1) * scale)
    weights = jnp.exp2(scores * scale - per_row(row_max, scores))
    rescale = jnp.exp2(state.row_max - row_max)
    return SoftmaxStep(weights, rescale, row_max, row_sum=state.row_sum * rescale + weights.sum(1))


def add_received(
    totals: Array, scores: Array, shifts: Array, in_run: Array,
    query_positions: Array, key_positions: Array, window: AttentionWindow, head_dim: int, take_max: bool,
) -> Array:  # fmt: skip
    """Add exp(score - shift) over a [keys, rows] tile of scores to each key's total, counting only rows `in_run`.

    With `take_max`, keep the largest that comes from a later position instead.
    """
    counted = in_run & visible(query_positions, key_positions, window)
    probabilities = jnp.exp2(scores * (head_dim**-0.5 * LOG2_E) - shifts)
    if take_max:
        return jnp.maximum(totals, jnp.where(counted & (key_positions < query_positions), probabilities, 0.0).max(1))
    return totals + jnp.where(counted, probabilities, 0.0).sum(1)


def per_row(vector: Array, like: Array) -> Array:
    """Broadcast one value for each row to the shape of the matrix `like`."""
    return lax.broadcast_in_dim(vector, like.shape, (0,))


def per_column(vector: Array, like: Array) -> Array:
    """Broadcast one value for each column to the shape of the matrix `like`."""
    return lax.broadcast_in_dim(vector, like.shape, (1,))


def attention_inputs(
    queries: Array, keys: Array, values: Array | None, layers: Array,
    layout: Layout, tiles: Tiles, window: AttentionWindow,
) -> dict[str, Array]:  # fmt: skip
    """Return the inputs of the attention kernel, whose programs each own a tile of rows."""
    inputs = _common_inputs(queries, keys, layers, layout, window)
    inputs |= {name: getattr(tiles, name) for name in ("start_row", "sequence", "first_position", "last_position")}
    inputs["num_tiles"] = tiles.num_tiles[None]
    if values is not None:
        inputs["values"] = values.reshape(inputs["keys"].shape)
    return inputs


def received_inputs(
    queries: Array, keys: Array, layers: Array, layout: Layout, window: AttentionWindow, shifts: Array
) -> dict[str, Array]:
    """Return the inputs of the `received` kernel, whose programs each visit all the rows of one sequence."""
    in_sequence = layout.sequences[None] == jnp.arange(len(layout.tables))[:, None]  # [sequences, rows]
    start_row = in_sequence.argmax(1).astype(jnp.int32)
    return _common_inputs(queries, keys, layers, layout, window) | {
        "start_row": start_row,
        "end_row": start_row + in_sequence.sum(1, dtype=jnp.int32),
        "last_position": jnp.where(in_sequence, layout.positions[None], -1).max(1),  # -1 for a sequence with no rows
        "shifts": _pad_rows(shifts.reshape(-1, shifts.shape[-1]) * LOG2_E, axis=1),
    }


def _common_inputs(
    queries: Array, keys: Array, layers: Array, layout: Layout, window: AttentionWindow
) -> dict[str, Array]:
    rows, head_dim = queries.shape[2:]
    return {
        "queries": _pad_rows(queries.reshape(-1, rows, head_dim), axis=1),  # [planes, rows, head_dim]
        "positions": _pad_rows(layout.positions, axis=0),
        "keys": keys.reshape(keys.shape[0] * keys.shape[1], -1, head_dim),  # [the pool's planes, slots, head_dim]
        "tables": layout.tables,
        "layers": layers,
        "sliding_window": jnp.array(window, jnp.int32),
    }


def _pad_rows(array: Array, axis: int) -> Array:
    """Pad the axis of rows, so that a tile may start at any row and load without a mask, and planes are aligned."""
    padding = [(0, 0)] * array.ndim
    padding[axis] = (0, MAX_TILE_ROWS + -array.shape[axis] % PLANE_ALIGNMENT)
    return jnp.pad(array, padding)


def attention_outputs(queries: Array, tiles: Tiles, has_values: bool) -> dict[str, jax.ShapeDtypeStruct]:
    """Return the shapes that the attention kernel writes, by [split, plane, tile, row of the tile].

    Each program writes a whole tile of its own, so neighbours in a ragged batch never race.
    """
    picked, kv_heads, _, head_dim = queries.shape
    shape = (tiles.tiling.splits, picked * kv_heads, len(tiles.start_row), tiles.tiling.rows)
    outputs = {"lse": jax.ShapeDtypeStruct(shape, jnp.float32)}  # in base 2
    if has_values:
        outputs["output"] = jax.ShapeDtypeStruct((*shape, head_dim), queries.dtype)
    return outputs


def merge_splits(outputs: dict[str, Array], queries: Array, tiles: Tiles) -> Array:
    """Merge the splits of `attention_outputs` by their log-sum-exp, and put the rows back in the batch's order.

    Tiles that do not exist hold anything, and are never read. Rows that are in no tile get zeros.
    The barriers keep each reduction in a kernel of its own. Fused into a gather, it would be repeated for every
    element, and XLA would copy one number at a time.
    """
    picked, kv_heads, rows, _ = queries.shape

    def merge(lse: Array, output: Array | None = None) -> Array:
        if output is None:
            return jax.nn.logsumexp(lse, 0, keepdims=True)
        if len(output) == 1:
            return output
        shares = lax.optimization_barrier(jax.nn.softmax(lax.optimization_barrier(lse), 0))
        return lax.optimization_barrier((shares * output).sum(0, keepdims=True).astype(queries.dtype))

    def untile(tiled: Array) -> Array:
        splits, planes, _, tile_rows, columns = tiled.shape
        index = tiles.tile_of_row * tile_rows + jnp.arange(rows) - tiles.start_row[tiles.tile_of_row]
        return jnp.take(tiled.reshape(splits, planes, -1, columns), index, 2, mode="clip")

    partials = [outputs["lse"][..., None] / LOG2_E]
    if "output" in outputs:
        partials.append(outputs["output"])
    if rows <= len(tiles.start_row) * tiles.max_rows:  # merge whichever is smaller: the rows, or the tiles
        merged = merge(*map(untile, partials))
    else:
        merged = untile(merge(*(tiled[..., : tiles.max_rows, :] for tiled in partials)))
    return jnp.where(tiles.covers_row[None, None, :, None], merged.reshape(picked, kv_heads, rows, -1), 0)
