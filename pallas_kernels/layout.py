"""Cut a ragged batch into tiles of query rows, once a step, for all layers to share.

The query heads of one KV head are packed into rows (row = token * group + head), so a tile is full at any group size.
"""

from dataclasses import dataclass, field

import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import register_dataclass
from jaxtyping import Bool, Int


@dataclass(frozen=True)
class Tiling:
    """A tile is `rows` queries, which meet `keys` keys at a time; `splits` programs share its keys."""

    rows: int
    keys: int
    splits: int = 1
    warps: int = 4
    stages: int = 2


@register_dataclass
@dataclass(frozen=True)
class Tiles:
    """Runs of rows that each belong to one sequence. Only the first `live` tiles exist."""

    tiling: Tiling = field(metadata={"static": True})
    longest: int = field(metadata={"static": True})  # no tile has more rows than this
    live: Int[Array, ""]
    start: Int[Array, " tiles"]
    count: Int[Array, " tiles"]
    sequence: Int[Array, " tiles"]
    first: Int[Array, " tiles"]  # the true position of the tile's first row
    last: Int[Array, " tiles"]
    covers: Bool[Array, " rows"]
    tile_of_row: Int[Array, " rows"]


@register_dataclass
@dataclass(frozen=True)
class Layout:
    """Where each row stands. Short runs (decodes) have small tiles of their own, so no row is in two `tiles`."""

    positions: Int[Array, " rows"]
    sequences: Int[Array, " rows"]
    tables: Int[Array, "sequences width"]
    tiles: tuple[Tiles, ...]
    group: int = field(metadata={"static": True})  # the rows of one token


def lay_out(
    positions: Int[Array, " rows"],
    sequences: Int[Array, " rows"],
    tables: Int[Array, "sequences width"],
    group: int,
    short: int,
    narrow: Tiling,
    wide: Tiling | None,
) -> Layout:
    """Tile runs of at most `short` rows by `narrow`, and the others by `wide`. Without `wide` there must be no others.

    Each sequence is one run of ascending positions. Padding comes last, with a sequence past the end of `tables`.
    """
    rows, most = len(positions), len(tables)
    row = jnp.arange(rows)
    end = lax.cummin(jnp.where(sequences != jnp.append(sequences[1:], -1), row + 1, rows), reverse=True)
    begin = lax.cummax(jnp.where(sequences != jnp.append(-1, sequences[:-1]), row, 0))

    def cut(covers: Array, tiling: Tiling, longest_run: int, bound: int) -> Tiles:
        # Counted from the run's end, so that the partial tile is the one with the fewest keys to visit.
        left = (end - row - 1) % tiling.rows + 1
        opens = covers & ((left == tiling.rows) | (row == begin))
        tile = jnp.cumsum(opens) - 1
        start = jnp.zeros(bound, jnp.int32).at[jnp.where(opens, tile, bound)].set(row, mode="drop")
        count = left[start]
        first, last = positions[start], positions[start + count - 1]
        longest, live = min(tiling.rows, longest_run), tile[-1] + 1
        return Tiles(tiling, longest, live, start, count, sequences[start], first, last, covers, jnp.maximum(tile, 0))

    real, is_short = sequences < most, end - begin <= short
    runs = min(most, rows // group)
    tiles = [
        cut(real & is_short, narrow, min(short, rows), min(runs * -(-short // narrow.rows), rows // narrow.rows + runs))
    ]
    if wide is not None and rows > short:
        tiles.append(cut(real & ~is_short, wide, rows, rows // wide.rows + min(runs, rows // (short + 1))))
    return Layout(positions, sequences, tables, tuple(tiles), group)
