"""Wrap the C++ kernels as JAX functions, with the interface of `pallas_kernels.xla`.

They work under `jit` and `vmap`. Products and dense attention have native gradients.
The derivatives of the paged kernels are those of the XLA kernels.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from pallas_kernels import experts, xla
from pallas_kernels.cpu import dense, library
from pallas_kernels.cpu.derivatives import call_differentiably
from pallas_kernels.cpu.product import gated_product, product
from pallas_kernels.cpu.quantized import operands, quantized_product
from pallas_kernels.layout import Layout, Tiles, Tiling
from pallas_kernels.quantized import Matrix, Quantized
from pallas_kernels.visibility import AttentionWindow, visible_ranges


@dataclass(frozen=True)
class Native:
    """The C++ kernels of one instruction set. They compute in float32, and take the pool so, as a CPU keeps it."""

    instruction_set: str

    def tiling(self, page_size: int) -> Tiling:
        """Return the one tiling that serves runs of any length. Its `keys` matter only to the derivatives."""
        return Tiling(rows=library.tile_rows(self.instruction_set), keys=page_size)

    def product(self, x: Float[Array, "rows inputs"], weight: Matrix, gated: bool = False) -> Float[Array, "rows _"]:
        """Return `x @ weight.T` in float32. The weight is read as it is stored, quantized or not.

        If `gated`, the weight's two halves are a gate and an up projection, and the result is `silu(gate) * up`.
        """
        if isinstance(weight, Quantized):
            return quantized_product(self.instruction_set, x.astype(jnp.float32), weight, gated)
        multiply = gated_product if gated else product
        return multiply(self.instruction_set, x.astype(jnp.float32), weight)

    def mix_experts(self, x: Array, routing: experts.Routing, gate_up: Matrix, down: Matrix) -> Array:
        """Return what `experts.mix_experts` does, with the weights read as they are stored."""
        weights = [*operands(gate_up), *operands(down)]
        return self._call("jblend_experts", x.shape, x.astype(jnp.float32), *weights, *routing)

    def attend_dense(
        self, queries: Array, keys: Array, values: Array, positions: Array, window: AttentionWindow
    ) -> Array:
        """Return attention over plain arrays of KV, as `Kernels.attend_dense` describes."""
        widened = (array.astype(jnp.float32) for array in (queries, keys, values))
        return dense.attend(self.instruction_set, *widened, positions, window).astype(queries.dtype)

    def attend(
        self,
        queries: Float[Array, "picked kv_heads rows head_dim"],
        keys: Float[Array, "layers kv_heads pages page_size head_dim"],
        values: Float[Array, "layers kv_heads pages page_size head_dim"] | None,
        layers: Int[Array, " picked"],
        layout: Layout,
        tiles: Tiles,
        window: AttentionWindow,
        probe_mask: Int[Array, "layers pages page_size"] | None,
        interpret: bool,
    ) -> Float[Array, "picked kv_heads rows _"]:
        """Return attention for the rows of `tiles`, zero for the others. Without `values`, each row's log-sum-exp."""

        def native(
            queries: Array, keys: Array, values: Array | None, layers: Array,
            layout: Layout, tiles: Tiles, window: AttentionWindow, probe_mask: Array | None,
        ) -> Array:  # fmt: skip
            paged = _paged_queries(queries, keys, layers, layout, tiles, visible_ranges(layout.positions, window))
            # The handler takes an empty array for None.
            probe_mask = jnp.zeros((0,), jnp.int8) if probe_mask is None else probe_mask.astype(jnp.int8)
            if values is None:
                lse_shape = (*queries.shape[:3], 1)
                return self._call("jblend_attention", lse_shape, *paged, jnp.zeros(0, jnp.float32), probe_mask)
            by_token = self._call("jblend_attention", paged[0].shape, *paged, values.astype(jnp.float32), probe_mask)
            return by_token.swapaxes(1, 2).reshape(queries.shape).astype(queries.dtype)

        reference = partial(xla.attend, interpret=interpret)
        return call_differentiably(native, reference, queries, keys, values, layers, layout, tiles, window, probe_mask)

    def received(
        self,
        queries: Float[Array, "picked kv_heads rows head_dim"],
        keys: Float[Array, "layers kv_heads pages page_size head_dim"],
        layers: Int[Array, " picked"],
        layout: Layout,
        window: AttentionWindow,
        shifts: Float[Array, "picked kv_heads rows"],
        take_max: bool,
        tiling: None,
        interpret: bool,
    ) -> Float[Array, "picked sequences context"]:
        """Return each key's sum of exp(score - shift) over all rows; with `take_max`, the largest from a later row."""

        def native(
            queries: Array, keys: Array, layers: Array, layout: Layout, window: AttentionWindow, shifts: Array
        ) -> Array:
            (tiles,) = layout.tiles
            sequences, width = layout.tables.shape
            ranges = visible_ranges(layout.positions, window, include_self=not take_max)
            paged = _paged_queries(queries, keys, layers, layout, tiles, ranges)
            out_shape = (len(layers), sequences, width * keys.shape[3])
            return self._call("jblend_received", out_shape, *paged, shifts.astype(jnp.float32), peak=take_max)

        reference = partial(xla.received, take_max=take_max, tiling=tiling, interpret=interpret)
        return call_differentiably(native, reference, queries, keys, layers, layout, window, shifts)

    def _call(self, handler: str, out_shape: tuple[int, ...], *arrays: Array, **attributes: Any) -> Array:
        return library.call(self.instruction_set, handler, out_shape, *arrays, **attributes)


def _paged_queries(
    queries: Array, keys: Array, layers: Array, layout: Layout, tiles: Tiles, ranges: Array
) -> list[Array]:
    """Return the arguments that make a `PagedQueries` of kernels.h, the queries first."""
    tile_table = jnp.stack([tiles.start_row, tiles.row_count, tiles.sequence], 1)
    indices = [array.astype(jnp.int32) for array in (layers, layout.tables, tile_table, tiles.num_tiles, ranges)]
    # Back in the model's order. XLA cancels this against the transpose that made the rows, so neither runs.
    picked, kv_heads, _, head_dim = queries.shape
    by_token = queries.reshape(picked, kv_heads, -1, layout.group, head_dim).swapaxes(1, 2)
    return [by_token.astype(jnp.float32), keys.astype(jnp.float32), *indices]
