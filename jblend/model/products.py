"""Multiply rows by a weight matrix, in the form that the platform runs fastest, and add their LoRA adapters."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Bool, Float

from jblend.model.weights import Layer, LowRank
from pallas_kernels.attention import Kernels
from pallas_kernels.cpu.derivatives import call_differentiably
from pallas_kernels.cpu.library import has_bfloat16_instructions
from pallas_kernels.cpu.native import Native
from pallas_kernels.quantized import Matrix, Quantized, dequantize

MAX_ROWS_TO_SWAP = 128  # up to this many, a CPU is faster with the operands swapped
MAX_MEMORY_BOUND_ROWS = 16  # up to this many, the time goes into reading the weights
PROJECTED = "projected"  # for `jax.checkpoint`: the name of what `matmul_with_adapters` returns


def native_for(kernels: Kernels, x: Array) -> Native | None:
    """Return the native CPU kernels, if they are in use and are the fastest way to multiply these rows."""
    if kernels.native and x.dtype == jnp.bfloat16 and len(x) > MAX_MEMORY_BOUND_ROWS and has_bfloat16_instructions():
        return None
    return kernels.native


@partial(jax.jit, static_argnames=("kernels", "dtype"), inline=True)  # traced once for all layers
def matmul(
    kernels: Kernels, x: Float[Array, "tokens inputs"], weight: Matrix, dtype: Any
) -> Float[Array, "tokens outputs"]:
    """Return `x @ weight.T` as `dtype`. The weight may be quantized, or have fewer bits than `x`."""
    if isinstance(weight, Quantized):
        return _quantized_matmul(kernels, x, weight, dtype)
    native = native_for(kernels, x)
    if native:
        return native.product(x, weight).astype(dtype)
    weight = weight.astype(x.dtype)
    # HIGHEST keeps a GPU from rounding float32 to 10 bits, and changes nothing for 16-bit types.
    multiply = partial(jnp.einsum, "ai,bi->ab", precision=lax.Precision.HIGHEST, preferred_element_type=dtype)

    def cpu_bfloat16(x: Array, weight: Array) -> Array:
        """A CPU's bfloat16 instructions need two rows and a float32 result. Otherwise XLA converts the whole weight."""
        rows = jnp.pad(x, ((0, 1 if len(x) == 1 else 0), (0, 0)))
        return multiply(rows, weight, preferred_element_type=jnp.float32)[: len(x)].astype(dtype)

    def cpu_swapped(x: Array, weight: Array) -> Array:
        """A CPU repacks the right operand at every call, so the smaller goes there. Barriers stop XLA undoing that."""
        return lax.optimization_barrier(multiply(weight, lax.optimization_barrier(x.T).T)).T

    if x.dtype == jnp.bfloat16:
        return lax.platform_dependent(x, weight, cpu=cpu_bfloat16, default=multiply)
    if 1 < len(x) <= MAX_ROWS_TO_SWAP:
        return lax.platform_dependent(x, weight, cpu=cpu_swapped, default=multiply)
    return multiply(x, weight)


def _quantized_matmul(kernels: Kernels, x: Array, weight: Quantized, dtype: Any) -> Float[Array, "tokens outputs"]:
    """Multiply in a kernel that reads the codes. Without one, and under a GPU's gradients, XLA widens the matrix."""

    def widened(x: Array, weight: Quantized) -> Array:
        return matmul(kernels, x, dequantize(weight, x.dtype), dtype)

    def in_float32(x: Array, weight: Quantized) -> Array:
        """As the native kernels do, which never round a dequantized weight to 16 bits."""
        return widened(x.astype(jnp.float32), weight)

    if kernels.native:
        return kernels.native.product(x, weight).astype(dtype)
    if kernels.name != "xla" and len(x):
        from pallas_kernels import quantized_triton

        if quantized_triton.block_depth(weight):
            kernel = partial(quantized_triton.quantized_product, dtype=dtype, interpret=kernels.interpret)
            return call_differentiably(kernel, widened, x, weight)
    return lax.platform_dependent(x, weight, cpu=in_float32, default=widened)


@partial(jax.jit, static_argnames="native", inline=True)
def gated_matmul(
    native: Native, x: Float[Array, "tokens inputs"], weight: Matrix
) -> Float[Array, "tokens intermediate"]:
    """Return `silu(x @ gate.T) * (x @ up.T)` from one kernel, for a weight that fuses the two."""
    return native.product(x, weight, gated=True).astype(x.dtype)


def matmul_with_adapters(
    kernels: Kernels, projection: str, layer: Layer, x: Array, adapter_mask: Bool[Array, "tokens slots"] | None
) -> Float[Array, "tokens outputs"]:
    """Multiply by the layer's matrix of this name, and add what each row's own adapter adds. There is no bias here."""
    y = matmul(kernels, x, getattr(layer, projection).weight, x.dtype)
    if adapter_mask is not None and projection in layer.bank:
        y += _lora_delta(kernels, layer.bank[projection], x, adapter_mask)
    return checkpoint_name(y, PROJECTED)


def _lora_delta(kernels: Kernels, lora: LowRank, x: Array, adapter_mask: Array) -> Float[Array, "tokens outputs"]:
    """Run every row through all adapters, with all but its own zeroed between A and B, so that no weight is gathered.

    Off a TPU, that is also how `lax.ragged_dot` multiplies groups of rows, and it would need them sorted.
    """

    def multiply(rows: Array, weight: Array) -> Array:
        return matmul(kernels, rows, weight.reshape(-1, rows.shape[1]), rows.dtype)

    is_own_adapter = adapter_mask[:, None, :, None]
    low_rank = multiply(x, lora.down).reshape(len(x), *lora.down.shape[:3])  # [tokens, parts, slots, rank]
    low_rank = jnp.where(is_own_adapter, low_rank, 0)
    return jnp.concatenate([multiply(low_rank[:, part].reshape(len(x), -1), up) for part, up in enumerate(lora.up)], 1)
