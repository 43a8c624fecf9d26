"""The forward pass over plain arrays of KV, with no pages. It is pure and differentiable."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jblend.model.layer import LayerBody, bind_weights, rms_norm
from jblend.model.rope import apply_rope, rope_tables
from jblend.model.weights import Layer, LowRank, Model
from pallas_kernels.visibility import MASKED, NO_WINDOW, AttentionWindow, visible

QUERIES_AT_ONCE = 256  # bounds the [heads, queries, context] scores that exist at a time
LayerKV = Float[Array, "context kv_heads head_dim"]
AllKV = Float[Array, "layers context kv_heads head_dim"]


class _LayerInputs(NamedTuple):
    """What differs from layer to layer."""

    weights: Layer
    window: AttentionWindow
    keys: LayerKV  # before RoPE
    values: LayerKV


def dense_forward(
    model: Model,
    embeddings: Float[Array, "rows hidden"],
    positions: Int[Array, " rows"],
    keys: AllKV,
    values: AllKV,
    banks: list[dict[str, LowRank]] | None,
) -> tuple[Float[Array, "rows hidden"], AllKV, AllKV]:
    """Run rows through the layers. In each they overwrite their own KV, and then attend by true position.

    `banks` has each layer's LoRA matrices, in one slot. Returns the final hidden states, the keys and the values.
    A gradient computes each layer again, and so keeps only its input.
    """
    config = model.config
    row_rope = rope_tables(config, positions)
    context_rope = rope_tables(config, jnp.arange(keys.shape[1]))
    adapter_mask = jnp.ones((len(positions), 1), bool) if banks else None

    @jax.jit  # so that it is traced once
    @partial(jax.checkpoint, prevent_cse=model.unroll)
    def run_layer(hidden: Array, layer: _LayerInputs) -> tuple[Array, tuple[LayerKV, LayerKV]]:
        body = LayerBody(model, bind_weights(layer.weights), adapter_mask)
        new = body.project_qkv(hidden)
        keys = layer.keys.at[positions].set(new.keys)
        values = layer.values.at[positions].set(new.values)
        queries = apply_rope(new.queries, row_rope)
        attended = _attend(queries, positions, apply_rope(keys, context_rope), values, layer.window)
        return body.add_attention_and_mlp(hidden, attended), (keys, values)

    weights = [replace(layer, bank=banks[index] if banks else {}) for index, layer in enumerate(model.layers)]
    windows = [AttentionWindow(*jnp.array([size or NO_WINDOW, sinks], jnp.int32)) for size, sinks in config.windows]
    if model.unroll:  # a GPU has no room for a stacked copy of the weights
        hidden = embeddings
        by_layer = []
        for layer in map(_LayerInputs, weights, windows, keys, values):
            hidden, layer_kv = run_layer(hidden, layer)
            by_layer.append(layer_kv)
        keys, values = _stack(by_layer)
    else:  # a CPU compiles one layer far sooner
        layers = _LayerInputs(_stack(weights), _stack(windows), keys, values)
        hidden, (keys, values) = lax.scan(run_layer, embeddings, layers)
    return rms_norm(hidden, model.norm, config.norm_epsilon), keys, values


def _attend(
    queries: Float[Array, "rows heads head_dim"],
    positions: Int[Array, " rows"],
    keys: LayerKV,
    values: LayerKV,
    window: AttentionWindow,
) -> Float[Array, "rows heads head_dim"]:
    """Compute grouped-query attention with a dense mask, for a block of queries at a time."""
    rows, heads, head_dim = queries.shape
    context, kv_heads, _ = keys.shape
    block_count = -(-rows // QUERIES_AT_ONCE)
    block_size = -(-rows // block_count)
    padding = block_count * block_size - rows
    einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST, preferred_element_type=jnp.float32)
    keys = keys.swapaxes(0, 1)
    values = values.swapaxes(0, 1)

    def attend_block(block: tuple[Array, Array]) -> Array:
        # g: KV heads, q: the block's tokens times the query heads of one KV head, k: keys, d: head_dim
        block_queries, block_positions = block
        grouped = block_queries.reshape(block_size, kv_heads, -1).swapaxes(0, 1).reshape(kv_heads, -1, head_dim)
        mask = visible(block_positions.repeat(heads // kv_heads)[:, None], jnp.arange(context)[None], window)
        scores = einsum("gqd,gkd->gqk", grouped, keys) * head_dim**-0.5
        probabilities = jax.nn.softmax(jnp.where(mask[None], scores, MASKED))
        output = einsum("gqk,gkd->gqd", probabilities.astype(values.dtype), values)
        return output.reshape(kv_heads, block_size, -1).swapaxes(0, 1).astype(queries.dtype)

    padded_queries = jnp.pad(queries, ((0, padding), (0, 0), (0, 0))).reshape(block_count, block_size, heads, head_dim)
    padded_positions = jnp.pad(positions, (0, padding)).reshape(block_count, block_size)
    outputs = lax.map(jax.checkpoint(attend_block, prevent_cse=False), (padded_queries, padded_positions))
    return outputs.reshape(-1, heads, head_dim)[:rows]


def _stack(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)
