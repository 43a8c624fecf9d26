"""Multiply rows by a quantized matrix in the C++ kernels, which read its codes as they are."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Float

from pallas_kernels.cpu import library
from pallas_kernels.cpu.derivatives import call_linear
from pallas_kernels.cpu.product import GATE_AND_UP
from pallas_kernels.quantized import Matrix, Quantized


def operands(weight: Matrix) -> list[Array]:
    """Return the weight, scales and zeros that `describe_weight` of handlers.cc takes. An empty array is none."""
    no_zeros = jnp.zeros(0, jnp.uint8)
    if not isinstance(weight, Quantized):
        return [weight, jnp.zeros(0, jnp.float32), no_zeros]
    return [weight.codes, lax.stop_gradient(weight.scales), no_zeros if weight.zeros is None else weight.zeros]


def quantized_product(
    instruction_set: str, x: Float[Array, "rows inputs"], weight: Quantized, gated: bool
) -> Float[Array, "rows _"]:
    """Return `x @ weight.T` for rows in float32, or if `gated`, `silu(gate) * up` of its two halves."""
    return _product(instruction_set, gated, x, *operands(weight))


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _product(instruction_set: str, gated: bool, x: Array, *weight: Array) -> Array:
    shape = (len(x), len(weight[0]) // 2 if gated else len(weight[0]))
    return library.call(instruction_set, "jblend_quantized_product", shape, x, *weight, gated=gated)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _gradient(instruction_set: str, inputs: int, gradient: Array, *weight: Array) -> Array:
    """Return `gradient @ weight`."""
    shape = (len(gradient), inputs)
    return library.call(instruction_set, "jblend_quantized_product_gradient", shape, gradient, *weight)


def _linear_pair(instruction_set: str, inputs: int) -> tuple[Any, Any]:
    """Return the product and its transpose, as `call_linear` takes them: the weight's operands, then the rows."""
    return (
        lambda *arrays: [_product(instruction_set, False, arrays[-1], *arrays[:-1])],
        lambda *arrays: [_gradient(instruction_set, inputs, arrays[-1], *arrays[:-1])],
    )


@_product.defjvp
def _differentiate_product(instruction_set: str, gated: bool, arrays: Any, tangents: Any) -> tuple[Array, Array]:
    """A derivative needs the gate and the up projection, so here the activation is not fused."""
    x, *weight = arrays
    forward, backward = _linear_pair(instruction_set, x.shape[1])
    y = _product(instruction_set, False, x, *weight)
    (tangent,) = call_linear(forward, backward, weight, tangents[:1])

    def activate(gate_and_up: Array) -> Array:
        gate, up = jnp.split(checkpoint_name(gate_and_up, GATE_AND_UP), 2, 1)
        return jax.nn.silu(gate) * up

    return jax.jvp(activate, [y], [tangent]) if gated else (y, tangent)


@_gradient.defjvp
def _differentiate_gradient(instruction_set: str, inputs: int, arrays: Any, tangents: Any) -> tuple[Array, Array]:
    forward, backward = _linear_pair(instruction_set, inputs)
    (tangent,) = call_linear(backward, forward, arrays[1:], tangents[:1])
    return _gradient(instruction_set, inputs, *arrays), tangent
