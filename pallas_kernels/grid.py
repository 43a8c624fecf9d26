"""What the GPU kernels share: tile sizes, what a program is given, and how programs' partial results are joined."""

import json
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.layout import Layout, Tiles, Tiling
from pallas_kernels.visibility import Sight

LOG2_E = math.log2(math.e)  # kernels work in base 2, which is one instruction
TINY = 1e-30  # the softmax denominator of a program that met no keys
PROGRAMS = 512  # enough to fill a large card a few times over
MOST_SPLITS = 32
TABLE = Path(__file__).with_name("tilings.json")

Refs = dict[str, Any]
Kernel = Callable[[Refs, Refs], None]


@cache
def table() -> dict[str, Any]:
    return json.loads(TABLE.read_text())


def tuned(backend: str, kernel: str, keys: Array) -> Tiling:
    """The tiling of `kernel` (narrow, wide or received) for a pool of this type."""
    return Tiling(**table()["cards"]["any"][backend][kernel])


def tilings(
    backend: str, rows: int, group: int, planes: int, sequences: int, keys: Array
) -> tuple[int, Tiling, Tiling]:
    """Tuned tilings, with the keys split wherever the tiles alone would leave the card idle."""
    narrow, wide = tuned(backend, "narrow", keys), tuned(backend, "wide", keys)

    def splits(tiles: int, least: int) -> int:
        return min(max(PROGRAMS // (tiles * planes), least), MOST_SPLITS)

    # A large batch may hold a single decode beside a prefill, so short runs are always split.
    narrow = replace(narrow, splits=splits(min(sequences, rows // group), 4))
    return max(narrow.rows, group), narrow, replace(wide, splits=splits(2 * -(-rows // wide.rows), 1))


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
    sight: Sight


def task(refs: Refs, plane: Array, heads: int, index: Array) -> Task:
    """Later tiles have more keys, so they start first."""
    live = refs["live"][0]
    tile = jnp.maximum(live - 1 - index, 0)
    layer = refs["layers"][lax.div(plane, heads)]
    start, sequence, first, last = (refs[name][tile] for name in ("start", "sequence", "first", "last"))
    source = layer * heads + lax.rem(plane, heads)
    return Task(index < live, tile, start, sequence, first, last, layer, source, sight(refs))


def sight(refs: Refs) -> Sight:
    return Sight(refs["sight"][0], refs["sight"][1])


def tile_inputs(
    queries: Array, keys: Array, values: Array | None, layers: Array,
    layout: Layout, tiles: Tiles, sight: Sight, hidden: Array | None,
) -> dict[str, Array]:  # fmt: skip
    """The inputs of a kernel whose programs each own a tile of rows."""
    inputs = _inputs(queries, keys, layers, layout, sight, tiles.tiling)
    inputs |= {name: getattr(tiles, name) for name in ("start", "sequence", "first", "last")}
    inputs["live"] = tiles.live[None]
    if values is not None:
        inputs["values"] = values.reshape(inputs["keys"].shape)
    if hidden is not None:
        inputs["hidden"] = hidden.reshape(len(hidden), -1)
    return inputs


def run_inputs(
    queries: Array, keys: Array, layers: Array, layout: Layout, sight: Sight, shifts: Array, tiling: Tiling
) -> dict[str, Array]:
    """The inputs of a kernel whose programs each visit all the rows of one sequence."""
    mine = layout.sequences[None] == jnp.arange(len(layout.tables))[:, None]
    start = mine.argmax(1).astype(jnp.int32)
    return _inputs(queries, keys, layers, layout, sight, tiling) | {
        "start": start,
        "end": start + mine.sum(1, dtype=jnp.int32),
        "last": jnp.where(mine, layout.positions[None], -1).max(1),
        "shifts": jnp.pad(shifts.reshape(-1, shifts.shape[-1]) * LOG2_E, ((0, 0), (0, tiling.rows))),
    }


def _inputs(
    queries: Array, keys: Array, layers: Array, layout: Layout, sight: Sight, tiling: Tiling
) -> dict[str, Array]:
    """Rows are padded by one tile, so that a tile may start at any row and load without a mask."""
    rows, head_dim = queries.shape[2:]
    return {
        "queries": jnp.pad(queries.reshape(-1, rows, head_dim), ((0, 0), (0, tiling.rows), (0, 0))),
        "positions": jnp.pad(layout.positions, (0, tiling.rows)),
        "keys": keys.reshape(keys.shape[0] * keys.shape[1], -1, head_dim),
        "tables": layout.tables,
        "layers": layers,
        "sight": jnp.array(sight, jnp.int32),
    }


def tile_outputs(queries: Array, tiles: Tiles, mixes: bool) -> dict[str, jax.ShapeDtypeStruct]:
    """Each program writes a whole tile of its own, so neighbours in a ragged batch never race."""
    picked, heads, _, head_dim = queries.shape
    shape = (tiles.tiling.splits, picked * heads, len(tiles.start), tiles.tiling.rows)
    outputs = {"lse": jax.ShapeDtypeStruct(shape, jnp.float32)}
    if mixes:
        outputs["mixed"] = jax.ShapeDtypeStruct((*shape, head_dim), queries.dtype)
    return outputs


def merge(outputs: dict[str, Array], queries: Array, tiles: Tiles) -> Array:
    """Join the splits, back in the order of the rows. Tiles that do not exist were never written."""
    picked, heads, rows, _ = queries.shape
    splits, size = tiles.tiling.splits, tiles.tiling.rows
    index = jnp.where(tiles.covers, tiles.tile_of_row * size + jnp.arange(rows) - tiles.start[tiles.tile_of_row], 0)

    def in_rows(tiled: Array) -> Array:
        return jnp.take(tiled.reshape(splits, picked, heads, len(tiles.start) * size, -1), index, 3, mode="clip")

    lse = in_rows(outputs["lse"]) / LOG2_E
    if "mixed" not in outputs:
        merged = jax.nn.logsumexp(lse, 0)
    elif splits == 1:
        merged = in_rows(outputs["mixed"])[0]
    else:
        merged = (jax.nn.softmax(lse, 0) * in_rows(outputs["mixed"])).sum(0).astype(queries.dtype)
    return jnp.where(tiles.covers[:, None], merged, 0)
