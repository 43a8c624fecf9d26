"""Attention by true position over pages, and the attention that keys receive, on any back end."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from importlib import import_module
from typing import Any

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from pallas_kernels import grid, xla
from pallas_kernels.cpu.library import instruction_sets
from pallas_kernels.cpu.native import Native
from pallas_kernels.layout import Layout, lay_out
from pallas_kernels.tuning import ANY, Tuning, tuned
from pallas_kernels.visibility import AttentionWindow

CAUSAL = AttentionWindow()


@dataclass(frozen=True)
class Kernels:
    """A back end (xla, native, triton or mosaic), and a GPU one's tile sizes. With `interpret` a CPU runs that.

    Keys in slots that a query cannot see may hold anything. Values must be finite, since they meet a weight of zero.
    """

    name: str = "xla"
    tuning: Tuning | None = None
    interpret: bool = False
    most_splits: int = 32  # of one tile's keys
    native: Native | None = None  # for that back end, which also has products

    @staticmethod
    def of(name: str, dtype: Any, head_dim: int, card: str = ANY, interpret: bool = False) -> "Kernels":
        """With the table's tile sizes for this card. Few splits for an interpreter, which is slow on every program."""
        if name == "native":
            return Kernels(name, native=Native(instruction_sets()[0]))
        most_splits = 2 if interpret else Kernels.most_splits
        return Kernels(name, None if name == "xla" else tuned(card, name, dtype, head_dim), interpret, most_splits)

    @property
    def module(self) -> Any:
        """What has this back end's `attend` and `received`."""
        return self.native or import_module(f"pallas_kernels.{self.name}")

    def lay_out(
        self,
        positions: Int[Array, " tokens"],
        sequences: Int[Array, " tokens"],
        tables: Int[Array, "sequences width"],
        keys: Float[Array, "layers kv_heads pages page_size head_dim"],
        heads: int,
        picked: int = 1,
        decodes_only: bool = False,
    ) -> Layout:
        """Tile a batch for calls over `picked` layers at a time; see `layout.lay_out` for what it must look like.

        `decodes_only` promises that each sequence has one token, so that no kernel for long runs is launched.
        """
        group, page_size = heads // keys.shape[1], keys.shape[3]
        rows = len(positions) * group
        if self.native:
            short, narrow, wide = rows, self.native.tiling(page_size), None
        elif self.tuning is None:
            short, narrow, wide = xla.tilings(rows, group, page_size)
        else:
            planes = picked * keys.shape[1]
            short, narrow, wide = grid.tilings(self.tuning, rows, group, planes, len(tables), self.most_splits)
        if decodes_only:
            short, wide = group, None
        return lay_out(jnp.repeat(positions, group), jnp.repeat(sequences, group), tables, group, short, narrow, wide)

    def attend(
        self,
        queries: Float[Array, "tokens heads head_dim"],
        keys: Float[Array, "layers kv_heads pages page_size head_dim"],
        values: Float[Array, "layers kv_heads pages page_size head_dim"],
        layer: Int[Array, ""] | int,
        layout: Layout,
        sight: AttentionWindow = CAUSAL,
        hidden: Int[Array, "layers pages page_size"] | None = None,
    ) -> Float[Array, "tokens heads head_dim"]:
        """Each query attends to what it can see of its own sequence, less the `hidden` slots. Padding gets zeros."""
        rows = _in_rows(queries[None], keys)
        mixed = self._over_tiles(rows, keys, values, jnp.array([layer], jnp.int32), layout, sight, hidden)[0]
        return mixed.reshape(len(mixed), len(queries), -1, mixed.shape[-1]).swapaxes(0, 1).reshape(queries.shape)

    def importance(
        self,
        queries: Float[Array, "picked tokens heads head_dim"],
        keys: Float[Array, "layers kv_heads pages page_size head_dim"],
        layers: Int[Array, " picked"],
        layout: Layout,
        weights: Float[Array, " tokens"] | Float[Array, "picked tokens heads"],
        sight: AttentionWindow = CAUSAL,
    ) -> Float[Array, "sequences context"]:
        """Each key's softmax probability: the mean over layers and heads of queries' shares times `weights` (>= 0)."""
        picked, _, heads, _ = queries.shape
        rows = _in_rows(queries, keys)
        lse = self._over_tiles(rows, keys, None, layers, layout, sight, None)[..., 0]
        # weight * exp(score - lse) is exp(score - shift), and a weight of zero is a shift of infinity.
        weights = jnp.broadcast_to(weights[None, :, None] if weights.ndim == 1 else weights, queries.shape[:3])
        shifts = lse - jnp.log(_in_rows(weights[..., None], keys)[..., 0] / (picked * heads))
        return self._received(rows, keys, layers, layout, sight, shifts, False).sum(0)

    def peak(
        self,
        queries: Float[Array, "picked tokens heads head_dim"],
        keys: Float[Array, "layers kv_heads pages page_size head_dim"],
        layers: Int[Array, " picked"],
        layout: Layout,
        sight: AttentionWindow = CAUSAL,
    ) -> Float[Array, "picked sequences context"]:
        """In each layer, the most attention that a key gets from any head of any later query."""
        rows = _in_rows(queries, keys)
        lse = self._over_tiles(rows, keys, None, layers, layout, sight, None)[..., 0]
        return self._received(rows, keys, layers, layout, sight, lse, True)

    def _received(self, *arguments: Any) -> Array:
        return self.module.received(*arguments, self.tuning and self.tuning.received, self.interpret)

    def _over_tiles(
        self, rows: Array, keys: Array, values: Array | None, layers: Array,
        layout: Layout, sight: AttentionWindow, hidden: Array | None,
    ) -> Array:  # fmt: skip
        attend = self.module.attend
        parts = (attend(rows, keys, values, layers, layout, t, sight, hidden, self.interpret) for t in layout.tiles)
        return reduce(jnp.add, parts)


@contextmanager
def ignoring_triton_deprecation() -> Iterator[None]:
    """Lower kernels without JAX's notice that Triton is deprecated, which a user cannot act on."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated")
        yield


def _in_rows(
    queries: Float[Array, "picked tokens heads head_dim"], keys: Array
) -> Float[Array, "picked kv_heads rows head_dim"]:
    picked, tokens, _, head_dim = queries.shape
    kv_heads = keys.shape[1]
    return (
        queries.reshape(picked, tokens, kv_heads, -1, head_dim).swapaxes(1, 2).reshape(picked, kv_heads, -1, head_dim)
    )
