"""Rows times a weight matrix, in the form that the platform runs fastest."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from pallas_kernels.attention import Kernels
from pallas_kernels.cpu.library import has_bfloat16_instructions
from pallas_kernels.cpu.native import Native

FEW_ROWS = 128
DECODE_ROWS = 16  # so few are bound by reading the weights


def native_for(kernels: Kernels, x: Array) -> Native | None:
    """The native kernels, if they are in use and are the fastest way to multiply these rows."""
    if kernels.native and x.dtype == jnp.bfloat16 and len(x) > DECODE_ROWS and has_bfloat16_instructions():
        return None
    return kernels.native


@partial(jax.jit, static_argnames=("kernels", "dtype"), inline=True)  # traced once for all layers
def product(
    kernels: Kernels, x: Float[Array, "tokens inputs"], weight: Float[Array, "outputs inputs"], dtype: Any
) -> Float[Array, "tokens outputs"]:
    """`x @ weight.T` as `dtype`. The weight may have fewer bits than `x`, which only the native kernels gain from."""
    if native := native_for(kernels, x):
        return native.product(x, weight).astype(dtype)
    weight = weight.astype(x.dtype)
    # HIGHEST keeps a GPU from rounding float32 to 10 bits, and changes nothing for 16-bit types.
    multiply = partial(jnp.einsum, "ai,bi->ab", precision=lax.Precision.HIGHEST, preferred_element_type=dtype)

    def widened(x: Array, weight: Array) -> Array:
        """A CPU's bfloat16 instructions need two rows and a float32 result. Otherwise XLA converts the whole weight."""
        rows = jnp.pad(x, ((0, int(len(x) == 1)), (0, 0)))
        return multiply(rows, weight, preferred_element_type=jnp.float32)[: len(x)].astype(dtype)

    def swapped(x: Array, weight: Array) -> Array:
        """A CPU repacks the right operand at every call, so the smaller goes there. XLA would swap them back."""
        return lax.optimization_barrier(multiply(weight, lax.optimization_barrier(x.T).T)).T

    if x.dtype == jnp.bfloat16:
        return lax.platform_dependent(x, weight, cpu=widened, default=multiply)
    if 1 < len(x) <= FEW_ROWS:
        return lax.platform_dependent(x, weight, cpu=swapped, default=multiply)
    return multiply(x, weight)


@partial(jax.jit, static_argnames="native", inline=True)
def gated_product(
    native: Native, x: Float[Array, "tokens inputs"], weight: Float[Array, "outputs inputs"]
) -> Float[Array, "tokens _"]:
    """`silu(x @ gate.T) * (x @ up.T)` in one kernel, for a weight that joins the two."""
    return native.product(x, weight, gated=True).astype(x.dtype)
