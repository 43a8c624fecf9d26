"""The one interface to the kernels: paged attention, and the attention that each key receives, on any back end."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from pallas_kernels import dense, experts, grid, xla
from pallas_kernels.cpu.derivatives import call_differentiably
from pallas_kernels.cpu.library import instruction_sets
from pallas_kernels.cpu.native import Native
from pallas_kernels.layout import BatchTilings, Layout, lay_out
from pallas_kernels.quantized import Matrix
from pallas_kernels.tuning import ANY_CARD, Tuning, load_tuning
from pallas_kernels.visibility import MASKED, AttentionWindow

CAUSAL = AttentionWindow()
MAX_INTERPRETED_SPLITS = 2  # an interpreter is slow on every program, so it gets few


@dataclass(frozen=True)
class Kernels:
    """An attention back end and its settings. Call `lay_out` once a step, and pass the result to the other methods.

    Keys in slots that a query cannot see may hold anything. Values must be finite, since they meet a weight of zero.
    """

    name: str = "xla"  # or "native", "triton" or "mosaic"
    tuning: Tuning | None = None  # the tile sizes of a GPU back end
    interpret: bool = False  # run a GPU back end in Pallas's interpreter, on a CPU
    most_splits: int = 32  # the limit on split-K: how many programs may share one tile's keys
    native: Native | None = None  # the C++ kernels, for that back end; they also multiply by weights

    @staticmethod
    def of(name: str, dtype: Any, head_dim: int, card: str = ANY_CARD, interpret: bool = False) -> "Kernels":
        """Return the named back end, with the tile sizes for this card. Only `choice.choose` checks that it runs."""
        if name == "native":
            return Kernels(name, native=Native(instruction_sets()[0]))
        tuning = None if name == "xla" else load_tuning(card, name, dtype, head_dim)
        max_splits = MAX_INTERPRETED_SPLITS if interpret else Kernels.most_splits
        return Kernels(name, tuning, interpret, max_splits)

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
        """Tile a batch for calls that cover `picked` layers at a time. `layout.lay_out` says how it must be ordered.

        Only the shape of `keys` is read. `decodes_only` promises that each sequence has one token, so that no kernel
        for long runs is launched.
        """
        _, kv_heads, _, page_size, _ = keys.shape
        group = heads // kv_heads
        rows = len(positions) * group
        if self.native:
            tilings = BatchTilings(max_short_rows=rows, narrow=self.native.tiling(page_size), wide=None)
        elif self.tuning is None:
            tilings = xla.choose_tilings(rows, group, page_size)
        else:
            planes = picked * kv_heads
            tilings = grid.choose_tilings(self.tuning, rows, group, planes, len(tables), self.most_splits)
        if decodes_only:
            tilings = tilings._replace(max_short_rows=group, wide=None)
        return lay_out(jnp.repeat(positions, group), jnp.repeat(sequences, group), tables, group, tilings)

    def attend(
        self,
        queries: Float[Array, "tokens heads head_dim"],
        keys: Float[Array, "layers kv_heads pages page_size head_dim"],
        values: Float[Array, "layers kv_heads pages page_size head_dim"],
        layer: Int[Array, ""] | int,
        layout: Layout,
        window: AttentionWindow = CAUSAL,
        probe_mask: Int[Array, "layers pages page_size"] | None = None,
    ) -> Float[Array, "tokens heads head_dim"]:
        """Return one layer's attention output. Padding tokens get zeros.

        Each query attends to the keys of its own sequence that are in its window, less the slots in `probe_mask`.
        """
        rows = _pack_rows(queries[None], keys)
        output = self._attend_rows(rows, keys, values, jnp.array([layer], jnp.int32), layout, window, probe_mask)[0]
        kv_heads, _, head_dim = output.shape
        return output.reshape(kv_heads, len(queries), -1, head_dim).swapaxes(0, 1).reshape(queries.shape)

    def attend_reweighed(
        self,
        queries: Float[Array, "tokens heads head_dim"],
        keys: Float[Array, "layers kv_heads pages page_size head_dim"],
        values: Float[Array, "layers kv_heads pages page_size head_dim"],
        layer: Int[Array, ""] | int,
        layout: Layout,
        window: AttentionWindow,
        marked: Int[Array, "layers pages page_size"],
        exponents: Float[Array, " tokens"],
    ) -> Float[Array, "tokens heads head_dim"]:
        """Do what `attend` does, with the softmax's sum over the `marked` slots raised to each token's exponent.

        The marked slots and the others are attended to apart, and merged by their log-sum-exps. That is four passes.
        """
        rows = _pack_rows(queries[None], keys)
        layers = jnp.array([layer], jnp.int32)

        def attend_without(mask: Array) -> tuple[Array, Array]:
            output = self.attend(queries, keys, values, layer, layout, window, mask)
            lse = self._attend_rows(rows, keys, None, layers, layout, window, mask)[0]
            lse = lse.reshape(len(lse), len(queries), -1).swapaxes(0, 1).reshape(*queries.shape[:2], 1)
            return output.astype(jnp.float32), lse

        others, others_lse = attend_without(marked)
        of_marked, marked_lse = attend_without(1 - marked)
        share = jax.nn.sigmoid(exponents[:, None, None] * marked_lse - others_lse)
        sees_marked = marked_lse > MASKED / 2  # what a kernel gives a row that sees no key is not defined
        return jnp.where(sees_marked, others + share * (of_marked - others), others).astype(queries.dtype)

    def attend_dense(
        self,
        queries: Float[Array, "tokens heads head_dim"],
        keys: Float[Array, "context kv_heads head_dim"],
        values: Float[Array, "context kv_heads head_dim"],
        positions: Int[Array, " tokens"],
        window: AttentionWindow = CAUSAL,
    ) -> Float[Array, "tokens heads head_dim"]:
        """Return attention over one sequence's KV in plain arrays, for queries at ascending positions.

        It needs no `lay_out`, and has a gradient. The GPU back ends leave it to XLA.
        """
        attend = self.native.attend_dense if self.native else dense.attend
        return attend(queries, keys, values, positions, window)

    def importance(
        self,
        queries: Float[Array, "picked tokens heads head_dim"],
        keys: Float[Array, "layers kv_heads pages page_size head_dim"],
        layers: Int[Array, " picked"],
        layout: Layout,
        weights: Float[Array, " tokens"] | Float[Array, "picked tokens heads"],
        window: AttentionWindow = CAUSAL,
    ) -> Float[Array, "sequences context"]:
        """Return the attention that each key receives, summed over the queries and averaged over layers and heads.

        A query's softmax probabilities are multiplied by its entry of `weights`, which must not be negative. There
        are two passes, so that no [queries x keys] array exists: each query's log-sum-exp, and then each key's sum.
        """
        picked, _, heads, _ = queries.shape
        rows = _pack_rows(queries, keys)
        lse = self._log_sum_exp(rows, keys, layers, layout, window)
        # weight * exp(score - lse) is exp(score - shift), and a weight of zero is a shift of infinity.
        weights = jnp.broadcast_to(weights[None, :, None] if weights.ndim == 1 else weights, queries.shape[:3])
        shifts = lse - jnp.log(_pack_rows(weights[..., None], keys)[..., 0] / (picked * heads))
        return self._received(rows, keys, layers, layout, window, shifts, take_max=False).sum(0)

    def peak(
        self,
        queries: Float[Array, "picked tokens heads head_dim"],
        keys: Float[Array, "layers kv_heads pages page_size head_dim"],
        layers: Int[Array, " picked"],
        layout: Layout,
        window: AttentionWindow = CAUSAL,
    ) -> Float[Array, "picked sequences context"]:
        """Return, in each layer, the highest attention probability that a key gets from any head of any later query."""
        rows = _pack_rows(queries, keys)
        lse = self._log_sum_exp(rows, keys, layers, layout, window)
        return self._received(rows, keys, layers, layout, window, shifts=lse, take_max=True)

    def mix_experts(
        self, x: Float[Array, "rows hidden"], routing: experts.Routing, gate_up: Matrix, down: Matrix
    ) -> Float[Array, "rows hidden"]:
        """Return each row's weighted sum of its experts' MLPs, in float32. experts.py says how the weights lie.

        Both GPU back ends use the Triton kernel. Under a derivative, every back end leaves it to XLA.
        """
        if self.native:
            return call_differentiably(self.native.mix_experts, experts.mix_experts, x, routing, gate_up, down)
        if self.name != "xla":
            from pallas_kernels import experts_triton

            if experts_triton.can_run(gate_up, down):
                kernel = partial(experts_triton.mix_experts, interpret=self.interpret)
                return call_differentiably(kernel, experts.mix_experts, x, routing, gate_up, down)
        return experts.mix_experts(x, routing, gate_up, down)

    @property
    def _backend(self) -> Any:
        """The module or object with this back end's `attend` and `received`. xla.py describes the two."""
        return self.native or import_module(f"pallas_kernels.{self.name}")

    def _attend_rows(
        self, rows: Array, keys: Array, values: Array | None, layers: Array,
        layout: Layout, window: AttentionWindow, probe_mask: Array | None,
    ) -> Array:  # fmt: skip
        """Launch a kernel for the short runs and one for the long. Each gives zeros for the other's rows."""
        outputs = (
            self._backend.attend(rows, keys, values, layers, layout, tiles, window, probe_mask, self.interpret)
            for tiles in layout.tiles
        )
        return reduce(jnp.add, outputs)

    def _log_sum_exp(self, rows: Array, keys: Array, layers: Array, layout: Layout, window: AttentionWindow) -> Array:
        """Return the log-sum-exp of each row's scores, which is what the attention kernel gives without values."""
        return self._attend_rows(rows, keys, None, layers, layout, window, probe_mask=None)[..., 0]

    def _received(
        self, rows: Array, keys: Array, layers: Array,
        layout: Layout, window: AttentionWindow, shifts: Array, take_max: bool,
    ) -> Array:  # fmt: skip
        tiling = self.tuning.received if self.tuning else None
        return self._backend.received(rows, keys, layers, layout, window, shifts, take_max, tiling, self.interpret)


@contextmanager
def ignoring_triton_deprecation() -> Iterator[None]:
    """Silence JAX's notice that Triton is deprecated while kernels are lowered. A user cannot act on it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated")
        yield


def _pack_rows(
    queries: Float[Array, "picked tokens heads head_dim"], keys: Array
) -> Float[Array, "picked kv_heads rows head_dim"]:
    """Gather the query heads under their KV head, as row = token * group + head. Only the shape of `keys` is read."""
    picked, tokens, _, head_dim = queries.shape
    kv_heads = keys.shape[1]
    by_kv_head = queries.reshape(picked, tokens, kv_heads, -1, head_dim).swapaxes(1, 2)
    return by_kv_head.reshape(picked, kv_heads, -1, head_dim)
