"""Multiply rows by a quantized matrix on a GPU, in Pallas on Triton. Weights are widened only in registers."""

from math import gcd
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton
from jaxtyping import Float, Int

from pallas_kernels.quantized import INT4_ZERO, RUN, Quantized

MIN_BLOCK = 16  # of each axis, for the tensor cores
MAX_DEPTH = 128
MAX_ROWS = 128
OUTPUTS = 64  # rows of the weight in one program
ENOUGH_PROGRAMS = 256  # to fill a card; with fewer, the inputs are split between programs too
MAX_SPLITS = 8


def block_depth(weight: Quantized) -> int:
    """Return how many inputs to load at a time, so that a row has one scale for them. 0 if groups are too small."""
    depth = gcd(weight.group, MAX_DEPTH)
    return depth if depth >= (RUN if weight.kind == "int4" else MIN_BLOCK) else 0


def load_block(
    refs: Quantized, rows: Int[Array, " rows"], start: Any, depth: int, dtype: Any
) -> Float[Array, "rows depth"]:
    """In a kernel, return the weights of these rows from input `start`, which is a multiple of `depth`."""
    group = lax.div(jnp.int32(start), jnp.int32(refs.group))
    scales = refs.scales[rows, group]
    if refs.kind == "int4":
        first_byte = lax.div(jnp.int32(start), jnp.int32(depth)) * (depth // 2)  # so that Triton sees its alignment
        pairs = refs.codes[rows[:, None], (first_byte + jnp.arange(depth // 2, dtype=jnp.int32))[None]]
        halves = (len(rows), depth // RUN, 2, RUN // 2)
        runs = jnp.broadcast_to(pairs.reshape(len(rows), depth // RUN, 1, RUN // 2), halves).astype(jnp.int32)
        codes = ((runs >> 4 * lax.broadcasted_iota(jnp.int32, halves, 2)) & 15).reshape(len(rows), depth)
        codes -= INT4_ZERO if refs.zeros is None else refs.zeros[rows, group].astype(jnp.int32)[:, None]
    else:
        codes = refs.codes[rows[:, None], (start + jnp.arange(depth, dtype=jnp.int32))[None]]
    if refs.kind == "fp8":  # by way of float16's bits, which gives 1/256 of the value; an A100 has no e4m3 of its own
        bits = codes.astype(jnp.int16)
        codes = lax.bitcast_convert_type((bits + (bits & 0x80)) << 7, jnp.float16)
        scales *= 256
    return (codes.astype(jnp.float32) * scales[:, None]).astype(dtype)


def quantized_product(
    x: Float[Array, "rows inputs"], weight: Quantized, dtype: Any, interpret: bool
) -> Float[Array, "rows outputs"]:
    """Return `x @ weight.T` as `dtype`, summed in float32. `block_depth(weight)` must not be 0."""
    rows, inputs = x.shape
    outputs = len(weight)
    is_float32 = x.dtype == jnp.float32
    height = min(max(pl.next_power_of_2(rows), MIN_BLOCK), MAX_ROWS // 4 if is_float32 else MAX_ROWS)
    has_registers = height <= 32 and not is_float32 and weight.kind != "int4"
    depth = min(block_depth(weight), MAX_DEPTH if has_registers else MAX_DEPTH // 2)
    blocks = (pl.cdiv(rows, height), pl.cdiv(outputs, OUTPUTS))
    wanted_splits = min(pl.cdiv(ENOUGH_PROGRAMS, blocks[0] * blocks[1]), MAX_SPLITS)
    splits = max(count for count in range(1, wanted_splits + 1) if inputs // depth % count == 0)
    steps = inputs // depth // splits
    precision = lax.Precision.HIGHEST if is_float32 else None

    def kernel(x_ref: Any, weight_refs: Quantized, out_ref: Any) -> None:
        row_block, output_block, split = (pl.program_id(axis) for axis in range(3))
        own_rows = row_block * height + jnp.arange(height, dtype=jnp.int32)
        own_outputs = output_block * OUTPUTS + jnp.arange(OUTPUTS, dtype=jnp.int32)
        x_rows = jnp.minimum(own_rows, rows - 1)
        weight_rows = jnp.minimum(own_outputs, outputs - 1)

        def add_block(step: Array, sums: Array) -> Array:
            start = (split * steps + step) * depth
            block = load_block(weight_refs, weight_rows, start, depth, x.dtype)
            x_block = x_ref[x_rows[:, None], (start + jnp.arange(depth, dtype=jnp.int32))[None]]
            return sums + lax.dot_general(block, x_block, (((1,), (1,)), ((), ())), precision, jnp.float32)

        # The weights are the left operand, which the tensor cores take from registers.
        sums = lax.fori_loop(jnp.int32(0), jnp.int32(steps), add_block, jnp.zeros((OUTPUTS, height), jnp.float32))
        corner = (split, pl.ds(row_block * height, height), pl.ds(output_block * OUTPUTS, OUTPUTS))
        out_ref[corner] = sums.T.astype(out_ref.dtype)

    padded = (splits, blocks[0] * height, blocks[1] * OUTPUTS)
    by_split = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(padded, dtype if splits == 1 else jnp.float32),
        grid=(*blocks, splits),
        name="quantized_product",
        compiler_params=pltriton.CompilerParams(num_warps=4, num_stages=3),
        interpret=interpret,
    )(x, weight)
    return by_split[:, :rows, :outputs].sum(0).astype(dtype)
