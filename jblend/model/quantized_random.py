"""Make random `Quantized` matrices, of the shapes that a quantized checkpoint's would have."""

from functools import partial
from math import gcd
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jblend.config.model import ModelConfig
from jblend.config.quantization import Scheme, int8_scheme
from jblend.model.parallel import TensorParallel, WeightSpec
from jblend.model.quantizing import inputs_per_device, takes_int8
from pallas_kernels.quantized import INT4_ZERO, Quantized

DEVIATIONS = {"int8": 74, "fp8": 100, "int4": 4.3}  # of the random codes


def expected_scheme(config: ModelConfig, weight: WeightSpec) -> Scheme | None:
    """Return the scheme that a weight will have, as far as the config tells. None is a plain array."""
    name, shape = next(iter(weight.tensors.items()))
    if config.quantization and len(shape) == 2 and weight.split_axis is not None:
        scheme = config.quantization.expected_scheme(name.removesuffix(".weight"))
        if scheme:
            return scheme
    return int8_scheme(shape[1]) if takes_int8(config, weight) else None


def random_quantized(seed: int, weight: WeightSpec, scheme: Scheme, parallel: TensorParallel) -> Quantized:
    """Return seeded codes on the devices, with scales for a variance of about 1 / inputs."""
    shapes = list(weight.tensors.values())
    inputs = shapes[0][1]
    group = gcd(scheme.block_inputs or inputs, inputs_per_device(weight, scheme.kind, parallel))
    shape = (sum(shape[0] for shape in shapes), inputs)
    return _random(seed, parallel.row_order(weight), shape, scheme, group, parallel.on(weight.partition_spec))


@partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _random(seed: Any, row_order: Any, shape: tuple[int, int], scheme: Scheme, group: int, sharding: Any) -> Quantized:
    outputs, inputs = shape
    bits = jax.random.bits(jax.random.key(seed), (outputs, inputs // 2 if scheme.kind == "int4" else inputs), jnp.uint8)
    scales = jnp.full((outputs, inputs // group), inputs**-0.5 / DEVIATIONS[scheme.kind], jnp.float32)
    zeros = None if scheme.symmetric else jnp.full(scales.shape, INT4_ZERO, jnp.uint8)
    matrix = Quantized(_centred_codes(bits, scheme.kind), scales, zeros, scheme.kind)
    if row_order is not None:
        matrix = matrix[row_order]
    return matrix if sharding is None else lax.with_sharding_constraint(matrix, sharding)


def _centred_codes(bits: Array, kind: str) -> Array:
    """Turn random bytes into codes whose mean is zero, and none of which is NaN."""
    if kind == "int8":
        return jnp.maximum(lax.bitcast_convert_type(bits, jnp.int8), -127)
    if kind == "fp8":
        return jnp.where(bits & 0x7F == 0x7F, 0, bits)
    low = jnp.where(bits & 15 == 0, INT4_ZERO, bits & 15)
    high = jnp.where(bits >> 4 == 0, INT4_ZERO, bits >> 4)
    return low | high << 4
