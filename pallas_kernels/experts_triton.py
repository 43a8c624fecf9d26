"""The mixture-of-experts MLP in Pallas on Triton: two grouped products over the tiles of experts.py.

A program multiplies one tile of rows by one block of its expert's outputs. It reads the rows and the weights where
they lie, so neither is gathered or widened in the card's memory. The programs of unused tiles end at once.
"""

from math import gcd
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton
from jaxtyping import Float, Int

from pallas_kernels.experts import MAX_TILE_ROWS, Routing, combine, expert_count, tile_by_expert, tile_rows_for
from pallas_kernels.quantized import Matrix, Quantized
from pallas_kernels.quantized_triton import MIN_BLOCK, block_depth, load_block

KERNEL_NAME = "grouped_product"
MAX_BLOCK_BYTES = 128  # of one row's inputs or outputs; larger blocks spill registers in float32


def can_run(gate_up: Matrix, down: Matrix) -> bool:
    """Return whether both weights' inputs, and any groups that share a scale, can be cut into whole blocks."""
    return all(
        block_depth(weight) if isinstance(weight, Quantized) else weight.shape[1] % MIN_BLOCK == 0
        for weight in (gate_up, down)
    )


def mix_experts(
    x: Float[Array, "rows hidden"], routing: Routing, gate_up: Matrix, down: Matrix, interpret: bool
) -> Float[Array, "rows hidden"]:
    """Return what `experts.mix_experts` does."""
    experts = expert_count(x, down)
    tiles = tile_by_expert(routing.chosen, experts, tile_rows_for(routing, experts, MIN_BLOCK, MAX_TILE_ROWS))
    activations = _grouped_product(x, tiles.rows, tiles.experts, gate_up, experts, gated=True, interpret=interpret)
    own_slots = jnp.arange(tiles.rows.size, dtype=jnp.int32).reshape(tiles.rows.shape)
    by_slot = _grouped_product(activations, own_slots, tiles.experts, down, experts, gated=False, interpret=interpret)
    return combine(by_slot, tiles, routing)


def _grouped_product(
    x: Float[Array, "rows inputs"], tile_rows: Int[Array, "tiles tile_rows"], tile_experts: Int[Array, " tiles"],
    weight: Matrix, experts: int, gated: bool, interpret: bool,
) -> Float[Array, "slots outputs"]:  # fmt: skip
    """Multiply each tile's rows of `x` by its expert's part of `weight`. The slots of unused tiles are not written.

    If `gated`, an expert's part is a gate and an up projection, and the result is `silu(gate) * up`.
    """
    tiles, height = tile_rows.shape
    inputs = x.shape[1]
    parts = 2 if gated else 1
    outputs = weight.shape[0] // experts // parts
    width = gcd(outputs, MAX_BLOCK_BYTES // x.dtype.itemsize)
    depth = gcd(_unbroken_inputs(weight), MAX_BLOCK_BYTES // x.dtype.itemsize)
    is_int4 = isinstance(weight, Quantized) and weight.kind == "int4"
    warps = 8 if is_int4 and height > MIN_BLOCK else 4  # with 4, unpacking for a tall tile spills registers

    def kernel(x_ref: Any, rows_ref: Any, experts_ref: Any, weight_ref: Any, out_ref: Any) -> None:
        first_output = pl.program_id(0) * width
        tile = pl.program_id(1)
        expert = experts_ref[tile]

        @pl.when(expert >= 0)
        def multiply_tile() -> None:
            rows = rows_ref[tile, :]

            def add_block(block: Array, sums: list[Array]) -> list[Array]:
                x_block = x_ref[rows, pl.ds(block * depth, depth)]
                new_sums = []
                for part, so_far in enumerate(sums):
                    first_row = (expert * parts + part) * outputs + first_output
                    weight_block = _read_block(weight_ref, first_row, width, block * depth, depth, x.dtype)
                    new_sums.append(so_far + _times_transposed(weight_block, x_block))
                return new_sums

            # The weights are the left operand, which the tensor cores take from registers.
            zeros = [jnp.zeros((width, height), jnp.float32)] * parts
            sums = lax.fori_loop(jnp.int32(0), jnp.int32(inputs // depth), add_block, zeros)
            result = jax.nn.silu(sums[0]) * sums[1] if gated else sums[0]
            out_ref[pl.ds(tile * height, height), pl.ds(first_output, width)] = result.T.astype(x.dtype)

    call = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((tiles * height, outputs), x.dtype),
        grid=(outputs // width, tiles),
        name=KERNEL_NAME,
        compiler_params=pltriton.CompilerParams(num_warps=warps, num_stages=3),
        interpret=interpret,
    )
    return call(x, tile_rows, tile_experts, weight)


def _unbroken_inputs(weight: Matrix) -> int:
    """Return the length of the runs of inputs that a block must not straddle."""
    return weight.group if isinstance(weight, Quantized) else weight.shape[1]


def _read_block(weight: Any, first_row: Array, rows: int, first_input: Array, inputs: int, dtype: Any) -> Array:
    """Return one block of a weight, as `dtype`."""
    if isinstance(weight, Quantized):
        return load_block(weight, first_row + jnp.arange(rows, dtype=jnp.int32), first_input, inputs, dtype)
    return weight[pl.ds(first_row, rows), pl.ds(first_input, inputs)].astype(dtype)


def _times_transposed(left: Array, right: Array) -> Array:
    return lax.dot_general(left, right, (((1,), (1,)), ((), ())), lax.Precision.HIGHEST, jnp.float32)
