"""What the GPU kernels share: how work is split, what a program is given, its arithmetic, and joining the results."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.layout import Layout, Tiles, Tiling
from pallas_kernels.tuning import Tuning
from pallas_kernels.visibility import AttentionWindow, clear_blocks, visible

LOG2_E = math.log2(math.e)  # kernels work in base 2, which is one instruction
TINY = 1e-30  # the softmax denominator of a program that met no keys
PROGRAMS = 1024  # enough to fill a large card several times over
SHORT_RUN = 16  # rows
MOST_ROWS = 128  # of a tile

Refs = dict[str, Any]


def tilings(
    tuning: Tuning, rows: int, group: int, planes: int, sequences: int, most: int
) -> tuple[int, Tiling, Tiling]:
    """The longest short run, and both tilings, with the keys split wherever tiles alone would leave the card idle."""
    splits = lambda tiles, least: min(max(PROGRAMS // (tiles * planes), least), most)
    # A large batch may hold a single decode beside a prefill, so short runs are always split.
    narrow = replace(tuning.narrow, splits=splits(min(sequences, rows // group), 4))
    return max(SHORT_RUN, group), narrow, replace(tuning.wide, splits=splits(8 * -(-rows // tuning.wide.rows), 1))


def share(count: Array, split: Array, splits: int) -> tuple[Array, Array]:
    """The range of `count` key blocks that falls to one split."""
    return lax.div(count * split, splits), lax.div(count * (split + 1), splits)


class Task(NamedTuple):
    """One program's tile. `source` indexes the pool's [layers x kv_heads] planes."""

    exists: Array
    tile: Array
    start: Array
    sequence: Array
    first: Array
    last: Array
    layer: Array
    source: Array
    sight: AttentionWindow


def task(refs: Refs, plane: Array, heads: int, index: Array) -> Task:
    """Later tiles have more keys, so they start first."""
    live = refs["live"][0]
    tile = jnp.maximum(live - 1 - index, 0)
    layer = refs["layers"][lax.div(plane, heads)]
    start, sequence, first, last = (refs[name][tile] for name in ("start", "sequence", "first", "last"))
    source = layer * heads + lax.rem(plane, heads)
    return Task(index < live, tile, start, sequence, first, last, layer, source, sight(refs))


def sight(refs: Refs) -> AttentionWindow:
    return AttentionWindow(refs["sight"][0], refs["sight"][1])


def slots(refs: Refs, sequence: Array, positions: Array, page_size: int) -> Array:
    return refs["tables"][sequence, lax.div(positions, page_size)] * page_size + lax.rem(positions, page_size)


def over_blocks(
    one_block: Callable[[bool, Array, Any], Any], carry: Any,
    task: Task, begin: Array, end: Array, tiling: Tiling, hidden: Array | None,
) -> Any:  # fmt: skip
    """Fold `one_block(whether to mask, i, carry)`. A mask costs as much as the softmax, and few blocks need one."""
    if hidden is None:
        clear = jnp.minimum(jnp.maximum(clear_blocks(task.first, task.last, task.sight, tiling.keys), begin), end)
        begin, carry = clear, lax.fori_loop(begin, clear, partial(one_block, False), carry)
    return lax.fori_loop(begin, end, partial(one_block, True), carry)


def softmax_step(scores: Array, peak: Array, total: Array, head_dim: int) -> tuple[Array, Array, Array, Array]:
    """One block of the online softmax: its weights, the factor on earlier ones, and the new peak and total.

    Masked scores are -inf. `peak` starts finite, so a row that has seen nothing yet gets zeros and no NaN.
    """
    scale = head_dim**-0.5 * LOG2_E
    new_peak = jnp.maximum(peak, scores.max(1) * scale)
    weights, fade = jnp.exp2(scores * scale - per_row(new_peak, scores)), jnp.exp2(peak - new_peak)
    return weights, fade, new_peak, total * fade + weights.sum(1)


def receive(
    total: Array, scores: Array, shift: Array, heard: Array,
    query_at: Array, key_at: Array, sight: AttentionWindow, head_dim: int, peak: bool,
) -> Array:  # fmt: skip
    """Add a [keys, rows] tile to each key's total, counting only the `heard` rows."""
    heard &= visible(query_at, key_at, sight)
    shares = jnp.exp2(scores * (head_dim**-0.5 * LOG2_E) - shift)
    if peak:
        return jnp.maximum(total, jnp.where(heard & (key_at < query_at), shares, 0.0).max(1))
    return total + jnp.where(heard, shares, 0.0).sum(1)


def per_row(column: Array, like: Array) -> Array:
    return lax.broadcast_in_dim(column, like.shape, (0,))


def per_column(row: Array, like: Array) -> Array:
    return lax.broadcast_in_dim(row, like.shape, (1,))


def tile_inputs(
    queries: Array,
    keys: Array,
    values: Array | None,
    layers: Array,
    layout: Layout,
    tiles: Tiles,
    sight: AttentionWindow,
) -> dict[str, Array]:
    """The inputs of a kernel whose programs each own a tile of rows."""
    inputs = _inputs(queries, keys, layers, layout, sight)
    inputs |= {name: getattr(tiles, name) for name in ("start", "sequence", "first", "last")}
    inputs["live"] = tiles.live[None]
    if values is not None:
        inputs["values"] = values.reshape(inputs["keys"].shape)
    return inputs


def run_inputs(
    queries: Array, keys: Array, layers: Array, layout: Layout, sight: AttentionWindow, shifts: Array
) -> dict[str, Array]:
    """The inputs of a kernel whose programs each visit all the rows of one sequence."""
    mine = layout.sequences[None] == jnp.arange(len(layout.tables))[:, None]
    start = mine.argmax(1).astype(jnp.int32)
    return _inputs(queries, keys, layers, layout, sight) | {
        "start": start,
        "end": start + mine.sum(1, dtype=jnp.int32),
        "last": jnp.where(mine, layout.positions[None], -1).max(1),
        "shifts": _padded(shifts.reshape(-1, shifts.shape[-1]) * LOG2_E, 1),
    }


def _inputs(queries: Array, keys: Array, layers: Array, layout: Layout, sight: AttentionWindow) -> dict[str, Array]:
    rows, head_dim = queries.shape[2:]
    return {
        "queries": _padded(queries.reshape(-1, rows, head_dim), 1),
        "positions": _padded(layout.positions, 0),
        "keys": keys.reshape(keys.shape[0] * keys.shape[1], -1, head_dim),
        "tables": layout.tables,
        "layers": layers,
        "sight": jnp.array(sight, jnp.int32),
    }


def _padded(rows: Array, axis: int) -> Array:
    """A tile may start at any row and load without a mask, and each plane starts at a multiple of 16 rows."""
    more = MOST_ROWS + -rows.shape[axis] % 16
    return jnp.pad(rows, [(0, more if each == axis else 0) for each in range(rows.ndim)])


def tile_outputs(queries: Array, tiles: Tiles, mixes: bool) -> dict[str, jax.ShapeDtypeStruct]:
    """Each program writes a whole tile of its own, so neighbours in a ragged batch never race."""
    picked, heads, _, head_dim = queries.shape
    shape = (tiles.tiling.splits, picked * heads, len(tiles.start), tiles.tiling.rows)
    outputs = {"lse": jax.ShapeDtypeStruct(shape, jnp.float32)}
    if mixes:
        outputs["mixed"] = jax.ShapeDtypeStruct((*shape, head_dim), queries.dtype)
    return outputs


def merge(outputs: dict[str, Array], queries: Array, tiles: Tiles) -> Array:
    """Join the splits, and put the rows back in order. Tiles that do not exist hold anything, and are never picked."""
    picked, heads, rows, _ = queries.shape

    def join(lse: Array, mixed: Array | None = None) -> Array:
        if mixed is None:
            return jax.nn.logsumexp(lse, 0, keepdims=True)
        if len(mixed) == 1:
            return mixed
        return (jax.nn.softmax(lse, 0) * mixed).sum(0, keepdims=True).astype(queries.dtype)

    def in_order(tiled: Array) -> Array:
        index = tiles.tile_of_row * tiled.shape[3] + jnp.arange(rows) - tiles.start[tiles.tile_of_row]
        return jnp.take(tiled.reshape(len(tiled), picked * heads, -1, tiled.shape[4]), index, 2, mode="clip")

    parts = [outputs["lse"][..., None] / LOG2_E, *([outputs["mixed"]] if "mixed" in outputs else [])]
    if rows <= len(tiles.start) * tiles.longest:  # join whichever is smaller: the rows, or the tiles
        merged = join(*map(in_order, parts))
    else:
        merged = in_order(join(*(part[..., : tiles.longest, :] for part in parts)))
    return jnp.where(tiles.covers[None, None, :, None], merged.reshape(picked, heads, rows, -1), 0)
