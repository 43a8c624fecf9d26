"""Cut a ragged batch into tiles of query rows, once a step, for all layers to share.

The query heads of one KV head are packed into rows (row = token * group + head), so a tile is full at any group size.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import register_dataclass
from jaxtyping import Bool, Int


@dataclass(frozen=True)
class Tiling:
    """The tile sizes and launch options of one kernel. tilings.json spells these fields by name."""

    rows: int  # query rows in a tile
    keys: int  # keys in a block
    splits: int = 1  # programs that share one tile's blocks (split-K)
    warps: int = 4  # Triton's num_warps
    stages: int = 2  # blocks in flight in the software pipeline


class BatchTilings(NamedTuple):
    """How to tile a batch: runs of up to `max_short_rows` (decodes) by `narrow`, and longer ones by `wide`."""

    max_short_rows: int
    narrow: Tiling
    wide: Tiling | None  # None if the batch has no longer run


@register_dataclass
@dataclass(frozen=True)
class Tiles:
    """The tiles of one kernel launch. Each is consecutive rows of one sequence. Entries past `num_tiles` are junk."""

    tiling: Tiling = field(metadata={"static": True})
    max_rows: int = field(metadata={"static": True})  # no tile has more rows than this
    num_tiles: Int[Array, ""]
    start_row: Int[Array, " tiles"]
    row_count: Int[Array, " tiles"]
    sequence: Int[Array, " tiles"]
    first_position: Int[Array, " tiles"]  # the true position of the tile's first row
    last_position: Int[Array, " tiles"]
    covers_row: Bool[Array, " rows"]  # whether the row is in one of these tiles
    tile_of_row: Int[Array, " rows"]


@register_dataclass
@dataclass(frozen=True)
class Layout:
    """A batch's attention metadata: each row's position and sequence, the page tables, and the tiles."""

    positions: Int[Array, " rows"]
    sequences: Int[Array, " rows"]
    tables: Int[Array, "sequences width"]
    tiles: tuple[Tiles, ...]  # those of the short runs, then those of the long runs, if any; no row is in both
    group: int = field(metadata={"static": True})  # query heads for each KV head, and so the rows of one token


def lay_out(
    positions: Int[Array, " rows"],
    sequences: Int[Array, " rows"],
    tables: Int[Array, "sequences width"],
    group: int,
    tilings: BatchTilings,
) -> Layout:
    """Cut a batch's rows into tiles.

    Each sequence must be one run of ascending positions. Padding comes last, with a sequence past the end of `tables`.
    """
    max_short_rows, narrow, wide = tilings
    rows = len(positions)
    row = jnp.arange(rows)
    # For each row, the bounds [run_start, run_end) of the run that it is in.
    run_end = lax.cummin(jnp.where(sequences != jnp.append(sequences[1:], -1), row + 1, rows), reverse=True)
    run_start = lax.cummax(jnp.where(sequences != jnp.append(-1, sequences[:-1]), row, 0))

    def cut_into_tiles(covers_row: Array, tiling: Tiling, max_run_rows: int, max_tiles: int) -> Tiles:
        # Tiles are counted from the run's end, so that the partial tile is the one with the fewest keys to visit.
        rows_to_tile_end = (run_end - row - 1) % tiling.rows + 1
        starts_tile = covers_row & ((rows_to_tile_end == tiling.rows) | (row == run_start))
        tile_of_row = jnp.cumsum(starts_tile) - 1
        start_row = jnp.zeros(max_tiles, jnp.int32)
        start_row = start_row.at[jnp.where(starts_tile, tile_of_row, max_tiles)].set(row, mode="drop")
        row_count = rows_to_tile_end[start_row]
        return Tiles(
            tiling=tiling,
            max_rows=min(tiling.rows, max_run_rows),
            start_row=start_row,
            row_count=row_count,
            first_position=positions[start_row],
            last_position=positions[start_row + row_count - 1],
            num_tiles=tile_of_row[-1] + 1,
            sequence=sequences[start_row],
            covers_row=covers_row,
            tile_of_row=jnp.maximum(tile_of_row, 0),
        )

    is_real = sequences < len(tables)
    is_short = run_end - run_start <= max_short_rows
    # Shapes are static, so there is room for the worst case: the full tiles, and one partial tile for each run.
    max_runs = min(len(tables), rows // group)
    max_narrow_tiles = min(max_runs * math.ceil(max_short_rows / narrow.rows), rows // narrow.rows + max_runs)
    tiles = [cut_into_tiles(is_real & is_short, narrow, min(max_short_rows, rows), max_narrow_tiles)]
    if wide is not None and rows > max_short_rows:
        max_long_runs = min(max_runs, rows // (max_short_rows + 1))
        tiles.append(cut_into_tiles(is_real & ~is_short, wide, rows, rows // wide.rows + max_long_runs))
    # Without the barrier, XLA repeats the cumulative sums in every layer, for each number of attention's output.
    return Layout(positions, sequences, tables, lax.optimization_barrier(tuple(tiles)), group)
