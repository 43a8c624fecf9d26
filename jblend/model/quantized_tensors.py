"""Turn the tensors of an FP8 or compressed-tensors checkpoint into `Quantized` matrices on the host."""

from collections.abc import Callable, Container
from math import gcd
from typing import Any

import ml_dtypes
import numpy as np

from jblend.config.quantization import Quantization, Scheme
from jblend.errors import JblendError
from jblend.model.quantizing import pack_int4
from pallas_kernels.quantized import RUN, Quantized

SCALE_SUFFIXES = ("_scale_inv", "_scale")  # after a weight's name. Despite its name, the first multiplies too.
# Activations and KV stay unquantized, so the tensors that would quantize them are not read.
ACTIVATION_TENSORS = (
    "activation_scale",
    *(f".{what}_{number}" for what in ("input", "output", "q", "k", "v", "kv") for number in ("scale", "zero_point")),
)


def is_quantized(name: str, stored: Container[str]) -> bool:
    """Return whether the weight of this name has scales among the `stored` tensors."""
    return any(name + suffix in stored for suffix in SCALE_SUFFIXES)


def read_quantized(
    name: str, shape: tuple[int, ...], quantization: Quantization, stored: Container[str], read: Callable[[str], Any]
) -> Quantized:
    """Return the weight of this name and shape, from its codes, scales and zero points. `read` returns a tensor."""
    scale_name = next(name + suffix for suffix in SCALE_SUFFIXES if name + suffix in stored)
    scales = read(scale_name)
    is_packed = f"{name}_packed" in stored
    kind, codes = _packed_codes(name, shape, stored, read) if is_packed else _codes(name, shape, read(name))
    zeros = read(f"{name}_zero_point") if f"{name}_zero_point" in stored else None
    if zeros is not None and zeros.dtype != np.int32 and not zeros.astype(np.float32).any():
        zeros = None  # early versions of compressed-tensors stored those of symmetric weights

    fitting = [each for each in quantization.schemes if each.kind == kind and _has_grid(scales, shape, each)]
    scheme = next((each for each in fitting if each.symmetric == (zeros is None)), None)
    if scheme is None:
        raise JblendError(
            f"the tensor {name} holds {kind} of shape {shape} with scales of shape {scales.shape} and "
            f"{'no ' if zeros is None else ''}zero points, which the quantization_config does not describe"
        )
    if scales.dtype.kind in "iub" or not np.isfinite(scales.astype(np.float32)).all():
        raise JblendError(f"the tensor {scale_name} must hold finite floating-point numbers")
    if zeros is not None:
        zeros = _for_each_row(_int4_zeros(name, zeros, scales.shape), shape, scheme)
    return Quantized(codes, _for_each_row(scales.astype(np.float32), shape, scheme), zeros, kind)


def _codes(name: str, shape: tuple[int, ...], tensor: np.ndarray) -> tuple[str, Any]:
    """Return the kind and the codes of a weight that is stored a byte each."""
    if tensor.shape != shape:
        raise JblendError(f"the tensor {name} has shape {tensor.shape}, but config.json implies {shape}")
    if tensor.dtype == np.int8:
        return "int8", tensor
    if tensor.dtype != ml_dtypes.float8_e4m3fn:
        raise JblendError(f"the tensor {name} has scales, so it must be int8 or float8_e4m3fn, and is {tensor.dtype}")
    bits = tensor.view(np.uint8)
    if (bits & 0x7F).max() == 0x7F:  # the kernels would read it as 480
        raise JblendError(f"the tensor {name} holds a NaN")
    return "fp8", bits


def _packed_codes(
    name: str, shape: tuple[int, ...], stored: Container[str], read: Callable[[str], Any]
) -> tuple[str, Any]:
    """Return the kind and the codes of a weight that compressed-tensors packed into int32, lowest bits first."""
    words = read(f"{name}_packed")
    stated = tuple(read(f"{name}_shape").ravel()[:4].tolist()) if f"{name}_shape" in stored else shape
    *leading, inputs = shape
    if words.dtype == np.int32 and stated == shape:
        if words.shape == (*leading, -(-inputs // 4)):
            return "int8", (words.view(np.uint8)[..., :inputs] ^ 0x80).view(np.int8)
        if words.shape == (*leading, inputs / 8) and inputs % RUN == 0:
            return "int4", pack_int4(_nibbles(words))
    raise JblendError(
        f"the tensor {name}_packed is {words.dtype} of shape {words.shape} for a weight of shape {stated}, but "
        f"config.json implies int32 for {shape}, whose rows at 4 bits must be a multiple of {RUN}"
    )


def _nibbles(words: np.ndarray) -> np.ndarray:
    pairs = np.ascontiguousarray(words).view(np.uint8)
    return np.stack([pairs & 15, pairs >> 4], -1).reshape(*words.shape[:-1], -1)


def _int4_zeros(name: str, zeros: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return zero points as codes from 0 to 15. Those of groups and of channels are stored packed along the rows."""
    if zeros.dtype == np.int8 and zeros.shape == shape and zeros.min() >= -8 and zeros.max() < 8:
        return (zeros + 8).astype(np.uint8)
    if zeros.dtype == np.int32 and len(shape) > 1 and zeros.shape == (*shape[:-2], -(-shape[-2] // 8), shape[-1]):
        return _nibbles(zeros.swapaxes(-1, -2))[..., : shape[-2]].swapaxes(-1, -2)
    raise JblendError(f"the tensor {name}_zero_point, {zeros.dtype} of shape {zeros.shape}, does not fit its scales")


def _block(shape: tuple[int, ...], scheme: Scheme) -> tuple[int, int]:
    """Return the rows and the columns that share a scale. The last blocks may be smaller."""
    outputs, inputs = shape[-2:]
    return min(scheme.block_outputs or outputs, outputs), min(scheme.block_inputs or inputs, inputs)


def _grid(shape: tuple[int, ...], scheme: Scheme) -> tuple[int, ...]:
    """Return the shape of a weight's scales."""
    rows, columns = _block(shape, scheme)
    return (*shape[:-2], -(-shape[-2] // rows), -(-shape[-1] // columns))


def _has_grid(scales: np.ndarray, shape: tuple[int, ...], scheme: Scheme) -> bool:
    """Return whether the scales are this scheme's. Writers differ in whether they keep axes of length 1."""
    return scales.squeeze().shape == tuple(size for size in _grid(shape, scheme) if size != 1)


def _for_each_row(by_block: np.ndarray, shape: tuple[int, ...], scheme: Scheme) -> Any:
    """Repeat each block's number for its rows, and for groups so small that none is cut short by the row's end."""
    outputs, inputs = shape[-2:]
    rows, columns = _block(shape, scheme)
    group = gcd(columns, inputs)
    by_row = by_block.reshape(_grid(shape, scheme)).take(np.arange(outputs) // rows, -2)
    return by_row.take(np.arange(0, inputs, group) // columns, -1)
