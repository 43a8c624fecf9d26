"""Multiply rows by a weight matrix in the C++ kernels, under a derivative too."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Float

from pallas_kernels.cpu import library
from pallas_kernels.cpu.derivatives import call_differentiably, call_linear

GATE_AND_UP = "gate_and_up"  # for `jax.checkpoint`: the name of a gated product's result before its activation
_matmul = partial(jnp.matmul, precision=lax.Precision.HIGHEST)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def product(
    instruction_set: str, x: Float[Array, "rows inputs"], weight: Float[Array, "outputs inputs"]
) -> Float[Array, "rows outputs"]:
    """Return `x @ weight.T`, for rows in float32."""
    return library.call(instruction_set, "jblend_product", (len(x), len(weight)), x, weight, gated=False)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def gated_product(
    instruction_set: str, x: Float[Array, "rows inputs"], weight: Float[Array, "outputs inputs"]
) -> Float[Array, "rows _"]:
    """Return `silu(gate) * up`, where `gate` and `up` are the two halves of `product`."""
    return library.call(instruction_set, "jblend_product", (len(x), len(weight) // 2), x, weight, gated=True)


def _product_gradient(instruction_set: str, gradient: Array, weight: Array) -> Float[Array, "rows inputs"]:
    """Return `gradient @ weight`."""
    native = partial(library.call, instruction_set, "jblend_product_gradient", (len(gradient), weight.shape[1]))
    return call_differentiably(native, lambda rows, weight: _matmul(rows, weight.astype(rows.dtype)), gradient, weight)


@partial(product.defjvp, symbolic_zeros=True)
def _differentiate_product(instruction_set: str, arrays: Any, tangents: Any) -> tuple[Array, Array]:
    """The derivative by the rows is native. That by the weight is XLA's, and is skipped for a frozen weight."""
    x, weight = arrays
    x_tangent, weight_tangent = tangents
    terms: list[Array] = []
    if not isinstance(x_tangent, SymbolicZero):
        terms += call_linear(
            lambda weight, rows: [product(instruction_set, rows, weight)],
            lambda weight, gradient: [_product_gradient(instruction_set, gradient, weight)],
            constants=[weight],
            inputs=[x_tangent],
        )
    if not isinstance(weight_tangent, SymbolicZero):
        terms.append(_matmul(x, weight_tangent.astype(x.dtype).T))
    return product(instruction_set, x, weight), sum(terms[1:], terms[0])


@partial(gated_product.defjvp, symbolic_zeros=True)
def _differentiate_gated_product(instruction_set: str, arrays: Any, tangents: Any) -> tuple[Array, Array]:
    """A derivative needs the gate and the up projection, so here the activation is not fused."""

    def activate(gate_and_up: Array) -> Array:
        gate, up = jnp.split(checkpoint_name(gate_and_up, GATE_AND_UP), 2, 1)
        return jax.nn.silu(gate) * up

    gate_and_up, tangent = _differentiate_product(instruction_set, arrays, tangents)
    return jax.jvp(activate, [gate_and_up], [tangent])
