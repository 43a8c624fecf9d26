"""The mixture-of-experts MLP in XLA, and the grouping of rows by expert that the GPU kernel shares.

A layer's experts lie one after another along the rows of two matrices. `gate_up` has each expert's gate and then its
up projection, and `down` has each one's down projection. A pair is one row with one of the experts that it chose.

`lax.ragged_dot` is not used: off a TPU it multiplies every row by every expert, and masks the result.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from pallas_kernels.quantized import Matrix, dequantize

MAX_TILE_ROWS = 64


class Routing(NamedTuple):
    """Which experts each row goes to."""

    chosen: Int[Array, "rows active"]  # distinct in each row; a padding row has -1, and goes to none
    shares: Float[Array, "rows active"]  # the weight of each one's output, in float32


class ExpertTiles(NamedTuple):
    """The pairs in order of expert, in tiles that each belong to one expert. Unused tiles come last."""

    rows: Int[Array, "tiles tile_rows"]  # the row in each slot; 0 in an empty one
    experts: Int[Array, " tiles"]  # -1 for an unused tile
    slots: Int[Array, "rows active"]  # of each pair, counted through all tiles; past the last for padding


def expert_count(x: Array, down: Matrix) -> int:
    return down.shape[0] // x.shape[1]


def tile_rows_for(routing: Routing, experts: int, least: int, most: int) -> int:
    """Return the power of two, between these two, that holds an expert's rows when all are equally busy."""
    mean_rows = -(-routing.chosen.size // experts)
    return min(max(1 << (mean_rows - 1).bit_length(), least), most)


def tile_by_expert(chosen: Int[Array, "rows active"], experts: int, tile_rows: int) -> ExpertTiles:
    """Group the pairs by expert, with a counting sort."""
    rows, _ = chosen.shape
    busy_experts = min(experts, chosen.size)
    most_tiles = (chosen.size + busy_experts * (tile_rows - 1)) // tile_rows

    is_chosen = (chosen[:, :, None] == jnp.arange(experts)[None, None]).any(1)
    rows_so_far = jnp.cumsum(is_chosen, 0, jnp.int32)
    tile_counts = (rows_so_far[-1] + tile_rows - 1) // tile_rows
    tile_stops = jnp.cumsum(tile_counts, dtype=jnp.int32)
    first_slots = (tile_stops - tile_counts) * tile_rows
    slots = first_slots[chosen] + jnp.take_along_axis(rows_so_far, chosen, 1) - 1
    slots = jnp.where(chosen < 0, most_tiles * tile_rows, slots)
    slots = lax.optimization_barrier(slots)  # or `combine` computes these sums again for every column, and spills

    row_of_pair = jnp.broadcast_to(jnp.arange(rows, dtype=jnp.int32)[:, None], chosen.shape)
    row_of_slot = jnp.zeros(most_tiles * tile_rows, jnp.int32).at[slots].set(row_of_pair, mode="drop")
    expert_of_tile = (jnp.arange(most_tiles)[:, None] >= tile_stops[None]).sum(1, jnp.int32)
    expert_of_tile = jnp.where(expert_of_tile < experts, expert_of_tile, -1)
    return ExpertTiles(row_of_slot.reshape(most_tiles, tile_rows), expert_of_tile, slots)


def combine(by_slot: Float[Array, "slots hidden"], tiles: ExpertTiles, routing: Routing) -> Float[Array, "rows hidden"]:
    """Return each row's weighted sum of its experts' outputs, in float32. No empty slot is read."""
    by_pair = by_slot.at[tiles.slots].get(mode="fill", fill_value=0)
    return (by_pair.astype(jnp.float32) * routing.shares[:, :, None]).sum(1)


def mix_experts(
    x: Float[Array, "rows hidden"], routing: Routing, gate_up: Matrix, down: Matrix
) -> Float[Array, "rows hidden"]:
    """Return each row's weighted sum of its experts' SwiGLU MLPs, in float32. Padding rows get zeros.

    It loops over the tiles, and takes one expert's weights at a time.
    """
    experts = expert_count(x, down)
    tiles = tile_by_expert(routing.chosen, experts, tile_rows_for(routing, experts, 1, MAX_TILE_ROWS))

    def multiply(rows: Array, stacked: Matrix, expert: Array) -> Array:
        outputs = stacked.shape[0] // experts
        own = jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, expert * outputs, outputs), stacked)
        weight = dequantize(own, rows.dtype)
        return jnp.einsum(
            "ai,bi->ab", rows, weight, precision=lax.Precision.HIGHEST, preferred_element_type=jnp.float32
        )

    def run_expert(rows: Array, expert: Array) -> Array:
        gate, up = jnp.split(multiply(rows, gate_up, expert), 2, 1)
        return multiply((jax.nn.silu(gate) * up).astype(x.dtype), down, expert).astype(x.dtype)

    @jax.checkpoint  # or a gradient would keep a copy of the weights for every tile
    def run_tile(tile: tuple[Array, Array]) -> Array:
        rows, expert = tile
        return lax.cond(expert >= 0, run_expert, lambda rows, _: jnp.zeros_like(rows), rows, expert)

    by_slot = lax.map(run_tile, (x[tiles.rows], tiles.experts))
    return combine(by_slot.reshape(-1, x.shape[1]), tiles, routing)
