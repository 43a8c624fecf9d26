"""The forward pass over plain arrays of KV, with no pages. It is pure and differentiable."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Float, Int

from jblend.model.layer import LayerBody, bind_weights, rms_norm
from jblend.model.products import PROJECTED
from jblend.model.rope import LayerRopes, apply_rope
from jblend.model.weights import Layer, LowRank, Model
from pallas_kernels.cpu.product import GATE_AND_UP
from pallas_kernels.visibility import NO_WINDOW, AttentionWindow

MAX_KEPT_BYTES = 2**30  # of activations that one call's gradient may keep on a CPU, so as not to compute them again
ATTENDED = "attended"  # for `jax.checkpoint`: the name of attention's output
LayerKV = Float[Array, "context kv_heads head_dim"]
AllKV = Float[Array, "layers context kv_heads head_dim"]


class _LayerInputs(NamedTuple):
    """What differs from layer to layer."""

    number: Int[Array, ""]
    bank: dict[str, LowRank]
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

    `positions` must ascend. `banks` has each layer's LoRA matrices, in one slot.
    Returns the final hidden states, the keys and the values.
    A gradient computes each layer again from its input, but for what `_worth_keeping` names.
    """
    config = model.config
    row_ropes = LayerRopes(config, positions)
    context_ropes = LayerRopes(config, jnp.arange(keys.shape[1]))
    adapter_mask = jnp.ones((len(positions), 1), bool) if banks else None

    def run_layer(hidden: Array, weights: Layer, layer: _LayerInputs) -> tuple[Array, tuple[LayerKV, LayerKV]]:
        weights = replace(weights, bank=layer.bank)
        body = LayerBody(replace(model, layers=(weights,)), bind_weights(weights), adapter_mask)
        new = body.project_qkv(hidden)
        keys = layer.keys.at[positions].set(new.keys)
        values = layer.values.at[positions].set(new.values)
        queries = apply_rope(new.queries, row_ropes.of(layer.number))
        rotated_keys = apply_rope(keys, context_ropes.of(layer.number))
        attended = model.kernels.attend_dense(queries, rotated_keys, values, positions, layer.window)
        return body.add_attention_and_mlp(hidden, checkpoint_name(attended, ATTENDED)), (keys, values)

    weights = [replace(layer, bank={}) for layer in model.layers]
    banks = banks or [{} for _ in weights]
    windows = [AttentionWindow(*jnp.array([size or NO_WINDOW, sinks], jnp.int32)) for size, sinks in config.windows]
    numbers = jnp.arange(len(weights))
    if model.unroll or not _are_alike(weights):  # a GPU has no room for a stacked copy of the weights
        traced_once = jax.jit(jax.checkpoint(run_layer))
        hidden = embeddings
        by_layer = []
        for layer_weights, layer in zip(weights, map(_LayerInputs, numbers, banks, windows, keys, values), strict=True):
            hidden, layer_kv = traced_once(hidden, layer_weights, layer)
            by_layer.append(layer_kv)
        keys, values = _stack(by_layer)
    else:  # a CPU compiles one layer far sooner
        frozen = lax.stop_gradient(weights)

        @partial(jax.checkpoint, prevent_cse=False, policy=_worth_keeping(model, len(positions)))
        def loop_body(hidden: Array, inputs: tuple[Layer, _LayerInputs]) -> Any:
            from_stack, layer = inputs
            chosen = lax.switch(layer.number, [partial(lambda each: each, each) for each in frozen])
            return run_layer(hidden, jax.tree.map(_with_derivative_of, chosen, from_stack), layer)

        layers = _LayerInputs(numbers, _stack(banks), _stack(windows), keys, values)
        hidden, (keys, values) = lax.scan(loop_body, embeddings, (_stack(weights), layers))
    return rms_norm(hidden, model.norm, config), keys, values


def _are_alike(layers: list[Layer]) -> bool:
    """Return whether one loop can run all layers. A checkpoint may quantize only some, or some otherwise."""
    forms = {(jax.tree.structure(layer), *((x.shape, x.dtype) for x in jax.tree.leaves(layer))) for layer in layers}
    return len(forms) == 1


def _worth_keeping(model: Model, rows: int) -> Callable[..., bool] | None:
    """Return the policy for what a gradient keeps of a layer besides its input, or None to keep nothing."""
    config = model.config
    outputs = sum(shape[0] for parts in config.projections.values() for shape in parts.values())
    size = config.layers * rows * (outputs + config.heads * config.head_dim) * model.dtype.itemsize
    if size > MAX_KEPT_BYTES:
        return None
    return jax.checkpoint_policies.save_only_these_names(PROJECTED, GATE_AND_UP, ATTENDED)


@jax.custom_jvp
def _with_derivative_of(value: Array, equal: Array) -> Array:
    """Return `value`, and send its gradient to `equal`, whose own numbers are never read.

    The loop takes a layer's weights from a switch, since stacking them would copy them all, in 32 bits, at every call.
    But a gradient through a switch fills every other layer's with zeros, in every layer.
    So the gradient goes to a stack, which the compiler removes from the forward pass.
    """
    return value


@partial(_with_derivative_of.defjvp, symbolic_zeros=True)
def _pass_on_derivative(arrays: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Any]:
    return _with_derivative_of(*arrays), tangents[1]


def _stack(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)
