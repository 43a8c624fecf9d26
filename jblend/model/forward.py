"""The forward pass over the paged pool, and its loop over layers. Prefill, recompute, decode and probes all use it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jblend.model.batch import Batch, kv_slots, only_output_rows, page_tables_by_group
from jblend.model.layer import AdapterMask, LayerBody, WithWeights, bind_weights, embed_tokens
from jblend.model.pool import Pool, set_probe_mask, write_kv
from jblend.model.rope import LayerRopes, apply_rope
from jblend.model.weights import Layer, Model
from pallas_kernels.layout import Layout
from pallas_kernels.visibility import NO_WINDOW, AttentionWindow

# Takes (recorded, layer index, rotated queries, keys before RoPE, values), and returns the new `recorded`.
RecordQKV = Callable[[Any, Array, Array, Array, Array], Any]
# Takes (recorded, layer index, the output rows after that layer), and returns the new `recorded`.
RecordOutput = Callable[[Any, Array, Array], Any]


class ForwardState(NamedTuple):
    """What goes from layer to layer, and what `forward` returns."""

    hidden: Float[Array, "tokens hidden"]
    pool: Pool
    recorded: Any  # a pytree of fixed shapes, in which the caller collects what it wants from the layers


class RowMetadata(NamedTuple):
    """What every layer needs to know of the rows that go through it."""

    layout: Layout  # the attention kernel's tiles
    adapter_mask: AdapterMask
    attention_exponents: Float[Array, " tokens"] | None
    is_padding: Bool[Array, " tokens"]


def forward(
    model: Model,
    pool: Pool,
    batch: Batch,
    stop_layer: int | None = None,
    use_probe_mask: bool = False,
    recorded: Any = None,
    record_qkv: RecordQKV | None = None,
    record_output: RecordOutput | None = None,
) -> ForwardState:
    """Run the batch through the layers. The result's `hidden` has only the output rows, before the final norm.

    Args:
        stop_layer: Stop once this layer has written its KV, before its attention.
        use_probe_mask: Do not attend to the slots in `pool.probe_mask`.
        recorded: The first value of what the two callbacks update.
        record_qkv: Called in each layer, before attention.
        record_output: Called after each layer. It may miss the last, whose output is returned.
    """
    decoder = DecoderLayer(model, pool, batch, use_probe_mask, record_qkv)
    pool = set_probe_mask(pool, decoder.kv_slots, False)  # probes see a computed token, whatever its slot held before

    def run_layer(index: Array, with_weights: WithWeights, state: ForwardState) -> ForwardState:
        queries, state = decoder.project_qkv(index, with_weights, state)
        hidden = decoder.attend_and_mlp(index, with_weights, state.hidden, queries, state.pool, decoder.all_rows)
        recorded = state.recorded
        if record_output:
            recorded = record_output(recorded, index, hidden[batch.output_rows])
            # Without the barrier, XLA keeps every layer's whole output, to record them all at the end.
            hidden, recorded = lax.optimization_barrier((hidden, recorded))
        return ForwardState(hidden, state.pool, recorded)

    state = ForwardState(embed_tokens(model, batch.ids), pool, recorded)
    if stop_layer is None and len(batch.output_rows) >= len(batch.ids):  # dropping rows would save nothing
        state = _run_layers(model.layers, model.unroll, run_layer, state)
        return state._replace(hidden=state.hidden[batch.output_rows])

    # The last layer writes every row's KV, and goes on with only the output rows, since nothing reads the others.
    last = model.config.layers - 1 if stop_layer is None else stop_layer
    state = _run_layers(model.layers[:last], model.unroll, run_layer, state)
    index = jnp.int32(last)
    with_weights = bind_weights(model.layers[last])
    queries, state = decoder.project_qkv(index, with_weights, state)
    hidden = state.hidden[batch.output_rows]
    if stop_layer is None and len(hidden):
        rows = _row_metadata(model, state.pool, only_output_rows(batch))
        hidden = decoder.attend_and_mlp(index, with_weights, hidden, queries[batch.output_rows], state.pool, rows)
    return state._replace(hidden=hidden)


class DecoderLayer:
    """The layer body around paged attention, for one batch. What all layers share is computed once, here."""

    def __init__(
        self, model: Model, pool: Pool, batch: Batch, use_probe_mask: bool, record_qkv: RecordQKV | None
    ) -> None:
        self._model = model
        self._use_probe_mask = use_probe_mask
        self._record_qkv = record_qkv
        self._ropes = LayerRopes(model.config, jnp.asarray(batch.positions))
        self.kv_slots = kv_slots(batch, pool)
        self._keeps_cached = batch.keeps_cached
        self._page_tables = page_tables_by_group(batch, pool)
        self.all_rows = _row_metadata(model, pool, batch)

    @jax.named_scope("project")
    def project_qkv(self, index: Array, with_weights: WithWeights, state: ForwardState) -> tuple[Array, ForwardState]:
        """Overwrite each row's KV in the pool. Return the rotated queries, and the state with `hidden` unchanged."""
        queries, keys, values = LayerBody(self._model, with_weights, self.all_rows.adapter_mask).project_qkv(
            state.hidden
        )
        rope = self._ropes.of(index)
        queries = apply_rope(queries, rope)
        slots = self.kv_slots
        if self._keeps_cached is not None:  # a slot past the pool's end is not written
            slots = jnp.where(self._keeps_cached[index][None], state.pool.pages * state.pool.page_size, slots)
        pool = write_kv(state.pool, index[None], slots, apply_rope(keys, rope)[None], values[None])
        recorded = state.recorded
        if self._record_qkv:
            recorded = self._record_qkv(recorded, index, queries, keys, values)
        return queries, ForwardState(state.hidden, pool, recorded)

    def attend_and_mlp(
        self,
        index: Array,
        with_weights: WithWeights,
        hidden: Float[Array, "tokens hidden"],
        queries: Float[Array, "tokens heads head_dim"],
        pool: Pool,
        rows: RowMetadata,
    ) -> Float[Array, "tokens hidden"]:
        """Add paged attention, and then the MLP, to the residual stream. The causal mask goes by true position."""
        with jax.named_scope("attend"):
            group, index_in_group = pool.locate_layers(index)
            layout = replace(rows.layout, tables=self._page_tables[group])
            window = attention_window(self._model, group)
            paged = (queries, pool.keys, pool.values, index_in_group, layout, window)
            if rows.attention_exponents is None:
                attended = self._model.kernels.attend(*paged, pool.probe_mask if self._use_probe_mask else None)
            else:
                attended = self._model.kernels.attend_reweighed(*paged, pool.probe_mask, rows.attention_exponents)
        body = LayerBody(self._model, with_weights, rows.adapter_mask, rows.is_padding)
        return body.add_attention_and_mlp(hidden, attended)


def attention_layout(model: Model, pool: Pool, batch: Batch, layers_per_call: int = 1, group: int = 0) -> Layout:
    """Cut the batch's rows into the attention kernel's tiles, over the page tables of one group of layers."""
    positions = jnp.asarray(batch.positions)
    sequence_of_row = jnp.asarray(batch.sequence_of_row)
    page_tables = page_tables_by_group(batch, pool)[group]
    return model.kernels.lay_out(
        positions, sequence_of_row, page_tables, pool.keys, model.config.heads, layers_per_call, batch.decodes_only
    )


def attention_window(model: Model, group: Array | int) -> AttentionWindow:
    """Return the sliding window and the sinks of a group of layers. `group` may be known only at run time."""
    configured = (model.config.windows[layers[0]] for layers in model.config.groups)
    windows = [AttentionWindow(size or NO_WINDOW, sinks) for size, sinks in configured]
    if isinstance(group, int):
        return windows[group]
    return AttentionWindow(*jnp.array(windows, jnp.int32)[group])


def _row_metadata(model: Model, pool: Pool, batch: Batch) -> RowMetadata:
    def by_row(by_sequence: Any) -> Array:
        return jnp.asarray(by_sequence).at[batch.sequence_of_row].get(mode="clip")

    layout = attention_layout(model, pool, batch)
    exponents = None if batch.attention_exponents is None else by_row(batch.attention_exponents)
    is_padding = jnp.asarray(batch.sequence_of_row) >= len(batch.page_tables)
    bank = model.layers[0].bank
    if not bank:
        return RowMetadata(layout, None, exponents, is_padding)
    slot_count = bank["qkv"].down.shape[1]
    adapter_mask = by_row(batch.adapter_slots)[:, None] == jnp.arange(slot_count)[None]
    return RowMetadata(layout, adapter_mask, exponents, is_padding)


def _run_layers(
    layers: tuple[Layer, ...],
    unroll: bool,
    run_layer: Callable[[Array, WithWeights, ForwardState], ForwardState],
    state: ForwardState,
) -> ForwardState:
    """Run the layers in order, unrolled or as a loop. Neither form copies a weight, as a scan over stacked ones does.

    A GPU wants the layers unrolled, since it would stop for the host at every branch. On a CPU a branch is free, and
    one body that switches between the layers' weights compiles five times faster and runs as fast.
    """
    if unroll or not layers:
        traced_once = jax.jit(lambda index, layer, state: run_layer(index, bind_weights(layer), state))
        for index, layer in enumerate(layers):
            state = traced_once(jnp.int32(index), layer, state)
        return state

    def loop_body(index: Array, state: ForwardState) -> ForwardState:
        def with_weights(function: Callable[..., Array], *arrays: Array | None) -> Array:
            return lax.switch(index, [partial(function, layer) for layer in layers], *arrays)

        return run_layer(index, with_weights, state)

    return lax.fori_loop(jnp.int32(0), len(layers), loop_body, state)
