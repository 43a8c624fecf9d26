"""The native kernels as JAX functions, with the interface of `pallas_kernels.xla`.

They work under `jit` and `vmap`. Their derivatives are those of the XLA kernels.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from pallas_kernels import xla
from pallas_kernels.cpu import library
from pallas_kernels.layout import Layout, Tiles, Tiling
from pallas_kernels.visibility import AttentionWindow, visible_ranges


@dataclass(frozen=True)
class Native:
    """The kernels of one instruction set. They compute in float32, and take the pool in float32, as a CPU keeps it."""

    instruction_set: str

    def tiling(self, page_size: int) -> Tiling:
        """One tiling serves runs of any length. Its `keys` matter only to the derivatives."""
        return Tiling(rows=library.tile_rows(self.instruction_set), keys=page_size)

    def product(
        self, x: Float[Array, "rows inputs"], weight: Float[Array, "outputs inputs"], gated: bool = False
    ) -> Float[Array, "rows _"]:
        """`x @ weight.T` in float32. The weight is read as it lies, in 16 or 32 bits.

        If `gated`, the weight's two halves are a gate and an up projection, and the result is `silu(gate) * up`.
        """
        shape = len(x), len(weight) // 2 if gated else len(weight)

        def native(x: Array, weight: Array) -> Array:
            return self._call("jblend_product", shape, x, weight, gated=gated)

        def reference(x: Array, weight: Array) -> Array:
            y = jnp.matmul(x, weight.astype(x.dtype).T, precision=lax.Precision.HIGHEST)
            return jax.nn.silu(y[:, : shape[1]]) * y[:, shape[1] :] if gated else y

        return _differentiable(native, reference, x.astype(jnp.float32), weight)

    def attend(
        self,
        queries: Float[Array, "picked kv_heads rows head_dim"],
        keys: Float[Array, "layers kv_heads pages page_size head_dim"],
        values: Float[Array, "layers kv_heads pages page_size head_dim"] | None,
        layers: Int[Array, " picked"],
        layout: Layout,
        tiles: Tiles,
        sight: AttentionWindow,
        hidden: Int[Array, "layers pages page_size"] | None,
        interpret: bool,
    ) -> Float[Array, "picked kv_heads rows _"]:
        """Attention for the rows of `tiles`, zero for the others. Without `values`, each row's log-sum-exp."""

        def native(
            queries: Array, keys: Array, values: Array | None, layers: Array,
            layout: Layout, tiles: Tiles, sight: AttentionWindow, hidden: Array | None,
        ) -> Array:  # fmt: skip
            paged = _paged(queries, keys, layers, layout, tiles, visible_ranges(layout.positions, sight))
            hidden = jnp.zeros((0,), jnp.int8) if hidden is None else hidden.astype(jnp.int8)
            if values is None:
                return self._call(
                    "jblend_attention", (*queries.shape[:3], 1), *paged, jnp.zeros(0, jnp.float32), hidden
                )
            mixed = self._call("jblend_attention", paged[0].shape, *paged, values.astype(jnp.float32), hidden)
            return mixed.swapaxes(1, 2).reshape(queries.shape).astype(queries.dtype)

        reference = partial(xla.attend, interpret=interpret)
        return _differentiable(native, reference, queries, keys, values, layers, layout, tiles, sight, hidden)

    def received(
        self,
        queries: Float[Array, "picked kv_heads rows head_dim"],
        keys: Float[Array, "layers kv_heads pages page_size head_dim"],
        layers: Int[Array, " picked"],
        layout: Layout,
        sight: AttentionWindow,
        shifts: Float[Array, "picked kv_heads rows"],
        peak: bool,
        tiling: None,
        interpret: bool,
    ) -> Float[Array, "picked sequences context"]:
        """exp(score - shift) at each key: summed over rows and heads, or with `peak` the largest from a later row."""

        def native(
            queries: Array, keys: Array, layers: Array, layout: Layout, sight: AttentionWindow, shifts: Array
        ) -> Array:
            (tiles,) = layout.tiles
            sequences, width = layout.tables.shape
            ranges = visible_ranges(layout.positions, sight, itself=not peak)
            paged = _paged(queries, keys, layers, layout, tiles, ranges)
            shape = len(layers), sequences, width * keys.shape[3]
            return self._call("jblend_received", shape, *paged, shifts.astype(jnp.float32), peak=peak)

        reference = partial(xla.received, peak=peak, tiling=tiling, interpret=interpret)
        return _differentiable(native, reference, queries, keys, layers, layout, sight, shifts)

    def _call(self, handler: str, shape: tuple[int, ...], *arrays: Array, **attributes: Any) -> Array:
        """Call a handler of handlers.cc, which returns one float32 array of `shape`."""
        library.load()
        function = jax.ffi.ffi_call(handler, jax.ShapeDtypeStruct(shape, jnp.float32), vmap_method="sequential")
        return function(*arrays, instruction_set=self.instruction_set, **attributes)


def _paged(queries: Array, keys: Array, layers: Array, layout: Layout, tiles: Tiles, ranges: Array) -> list[Array]:
    """The arguments that make a `PagedQueries` of kernels.h."""
    listed = jnp.stack([tiles.start, tiles.count, tiles.sequence], 1)
    indices = [each.astype(jnp.int32) for each in (layers, layout.tables, listed, tiles.live, ranges)]
    # Back in the model's order. XLA cancels this against the transpose that made the rows, so neither runs.
    by_token = queries.reshape(*queries.shape[:2], -1, layout.group, queries.shape[3]).swapaxes(1, 2)
    return [by_token.astype(jnp.float32), keys.astype(jnp.float32), *indices]


def _differentiable(native: Callable[..., Array], reference: Callable[..., Array], *arguments: Any) -> Array:
    """Call `native`, unless JAX is taking a derivative, which it cannot do through C++."""
    leaves, tree = jax.tree.flatten(arguments)
    function = jax.custom_jvp(lambda *leaves: native(*jax.tree.unflatten(tree, leaves)))
    function.defjvp(partial(jax.jvp, lambda *leaves: reference(*jax.tree.unflatten(tree, leaves))))
    return function(*leaves)
