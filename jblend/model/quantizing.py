"""Make `Quantized` matrices on the host: round plain ones to int8, and fuse the parts of one."""

from dataclasses import replace
from math import gcd
from typing import Any

import jax
import numpy as np

from jblend.config.model import ModelConfig
from jblend.config.quantization import int8_scheme
from jblend.errors import JblendError
from jblend.model.parallel import TensorParallel, WeightSpec
from pallas_kernels.quantized import RUN, Quantized, dequantize

HostMatrix = np.ndarray | Quantized  # here a `Quantized` holds NumPy arrays
ROUNDED_AT_A_TIME = 2**20  # weights, so that no float32 copy of a large matrix is made
TABLES = ("embed_tokens.weight", "lm_head.weight")


def takes_int8(config: ModelConfig, weight: WeightSpec) -> bool:
    """Return whether `weight_dtype` rounds this weight: every matrix but a router, which is small."""
    name, shape = next(iter(weight.tensors.items()))
    is_large = weight.split_axis is not None or name.endswith(TABLES)
    return config.weight_dtype == "int8" and len(shape) == 2 and is_large


def round_to_int8(name: str, matrix: np.ndarray) -> Quantized:
    """Round each group to the nearest of 255 even steps that reach its largest weight."""
    outputs, inputs = matrix.shape
    group = int8_scheme(inputs).block_inputs or inputs
    codes: Any = np.empty((outputs, inputs), np.int8)
    scales: Any = np.empty((outputs, inputs // group), np.float32)
    step = max(ROUNDED_AT_A_TIME // inputs, 1)
    for start in range(0, outputs, step):
        rows = slice(start, start + step)
        groups = matrix[rows].astype(np.float32).reshape(-1, inputs // group, group)
        scales[rows] = np.abs(groups).max(-1) / np.float32(127)
        if not np.isfinite(scales[rows]).all():
            raise JblendError(f"{name}, or a tensor fused with it, holds a number that is not finite")
        groups /= np.maximum(scales[rows], np.finfo(np.float32).tiny)[..., None]
        codes[rows] = np.rint(groups).reshape(-1, inputs)
    return Quantized(codes, scales, None, "int8")


def pack_int4(codes: np.ndarray) -> np.ndarray:
    """Lay out codes from 0 to 15 as `Quantized` keeps them."""
    halves = codes.astype(np.uint8).reshape(*codes.shape[:-1], -1, 2, RUN // 2)
    return (halves[..., 0, :] | halves[..., 1, :] << 4).reshape(*codes.shape[:-1], -1)


def inputs_per_device(weight: WeightSpec, kind: str, parallel: TensorParallel) -> int:
    """Return how many of a matrix's inputs each device has, which its groups must divide."""
    name, shape = next(iter(weight.tensors.items()))
    inputs = shape[-1] // (parallel.devices if weight.split_axis == 1 else 1)
    if kind == "int4" and inputs % RUN:
        raise JblendError(
            f"4-bit weights need a multiple of {RUN} inputs on each device, and {name} has {inputs:,} with "
            f"tensor_parallel={parallel.devices}"
        )
    return inputs


def fuse(parts: list[HostMatrix], weight: WeightSpec, config: ModelConfig, parallel: TensorParallel) -> HostMatrix:
    """Join a weight's parts along their rows, rounding plain ones to int8 if `weight_dtype` says so.

    Parts that are not all of one kind cannot share a kernel, so they are widened.
    """
    if len({(part.kind, part.zeros is None) if isinstance(part, Quantized) else None for part in parts}) > 1:
        parts = [np.asarray(dequantize(part, np.float32)) if isinstance(part, Quantized) else part for part in parts]
    plain = [part for part in parts if not isinstance(part, Quantized)]
    if plain and not takes_int8(config, weight):
        is_mixed = len({part.dtype for part in plain}) > 1
        return np.concatenate([part.astype(np.float32) for part in plain] if is_mixed else plain)
    name = next(iter(weight.tensors))
    quantized = [part if isinstance(part, Quantized) else round_to_int8(name, part) for part in parts]
    group = gcd(inputs_per_device(weight, quantized[0].kind, parallel), *(part.group for part in quantized))
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *(_regrouped(part, group) for part in quantized))


def _regrouped(matrix: Quantized, group: int) -> Quantized:
    """Return the same weights in groups of a size that divides their own."""
    scales, zeros = jax.tree.map(lambda array: array.repeat(matrix.group // group, -1), (matrix.scales, matrix.zeros))
    return replace(matrix, scales=scales, zeros=zeros)
