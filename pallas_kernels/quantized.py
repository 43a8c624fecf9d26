"""A weight matrix kept as 8-bit or 4-bit codes with scales, and how XLA turns it back into numbers."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

RUN = 32  # 4-bit codes lie in runs of this many: byte i has code i in its low half, and code i + 16 in its high half
INT4_ZERO = 8  # the 4-bit code that stands for zero, in a matrix without `zeros`


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quantized:
    """A matrix whose weights are `(code - zero) * scale`, with a scale for each group of a row's consecutive inputs.

    All three arrays share every axis but the last. So rows are picked, fused and stacked by `jax.tree.map`, and a
    plain matrix's partition spec fits each of them. It is a constant to JAX: no gradient goes to its scales.
    """

    # JAX arrays, or NumPy's while a checkpoint loads.
    codes: Any  # [*stack, outputs, bytes]: int8 for "int8"; uint8 for "int4", and for the e4m3 bits of "fp8"
    scales: Any  # [*stack, outputs, groups], float32
    zeros: Any  # as `scales`, uint8; None but for asymmetric "int4"
    kind: str = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the matrix that it stands for."""
        *leading, row_bytes = self.codes.shape
        return (*leading, 2 * row_bytes if self.kind == "int4" else row_bytes)

    @property
    def ndim(self) -> int:
        return len(self.codes.shape)

    @property
    def group(self) -> int:
        """How many consecutive inputs share a scale."""
        return self.shape[-1] // self.scales.shape[-1]

    def __len__(self) -> int:
        return self.codes.shape[0]

    def __getitem__(self, index: Any) -> "Quantized":
        """Index any axes but the last."""
        return jax.tree.map(lambda array: array[index], self)


Matrix = Array | Quantized


def dequantize(weight: Matrix, dtype: Any) -> Float[Array, "*stack outputs inputs"]:
    """Return a matrix's weights as `dtype`, whether it is quantized or not."""
    if not isinstance(weight, Quantized):
        return weight.astype(dtype)
    codes = jnp.asarray(weight.codes)
    if weight.kind == "fp8":
        codes = lax.bitcast_convert_type(codes, jnp.float8_e4m3fn)
    elif weight.kind == "int4":
        runs = codes.reshape(*codes.shape[:-1], codes.shape[-1] // (RUN // 2), RUN // 2)
        codes = jnp.concatenate([runs & 15, runs >> 4], -1)
    grouped = codes.astype(jnp.float32).reshape(*weight.scales.shape, weight.group)
    if weight.kind == "int4":
        grouped -= INT4_ZERO if weight.zeros is None else weight.zeros.astype(jnp.float32)[..., None]
    return (grouped * lax.stop_gradient(weight.scales)[..., None]).reshape(weight.shape).astype(dtype)
