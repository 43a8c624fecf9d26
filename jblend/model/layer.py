"""The one layer body: all of a decoder layer but its attention, whose KV may be in pages or in plain arrays."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jblend.config.model import ModelConfig
from jblend.model.experts import mix_experts, route, router_logits
from jblend.model.products import gated_matmul, matmul_with_adapters, native_for
from jblend.model.weights import Layer, Model
from pallas_kernels.quantized import dequantize

# `with_weights(function, *arrays)` returns `function(the current Layer, *arrays)`. A layer is not simply handed its
# weights, since on a CPU the choice between them is made at run time; see `_run_layers` in forward.py.
WithWeights = Callable[..., Array]
AdapterMask = Bool[Array, "tokens slots"] | None  # true at each row's LoRA slot; None if the model has no slots
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu_tanh": lambda x: jax.nn.gelu(x.astype(jnp.float32), approximate=True).astype(x.dtype),
}


class QKV(NamedTuple):
    """A layer's projections of some rows, before RoPE."""

    queries: Float[Array, "tokens heads head_dim"]
    keys: Float[Array, "tokens kv_heads head_dim"]
    values: Float[Array, "tokens kv_heads head_dim"]


class LayerBody:
    """The arithmetic before and after attention, for one layer and some rows."""

    def __init__(
        self,
        model: Model,
        with_weights: WithWeights,
        adapter_mask: AdapterMask,
        is_padding: Bool[Array, " tokens"] | None = None,
    ) -> None:
        self._model = model
        self._with_weights = with_weights
        self._adapter_mask = adapter_mask
        self._is_padding = is_padding

    def project_qkv(self, hidden: Float[Array, "tokens hidden"]) -> QKV:
        """Project the rows. The queries carry any scale of attention's own, so that no kernel needs to know of it."""
        config = self._model.config
        x = self._norm("attention_norm", hidden)
        qkv = self._linear("qkv", x).reshape(len(x), -1, config.head_dim)
        queries, keys, values = jnp.split(qkv, [config.heads, config.heads + config.kv_heads], 1)
        qk_norm = self._norm_over_heads if config.qk_norm_spans_heads else self._norm
        queries = scaled(qk_norm("query_norm", queries), config.query_multiplier)
        return QKV(queries, qk_norm("key_norm", keys), values)

    def add_attention_and_mlp(
        self, hidden: Float[Array, "tokens hidden"], attended: Float[Array, "tokens heads head_dim"]
    ) -> Float[Array, "tokens hidden"]:
        """Add attention's output, and then the MLP's, to the residual stream."""
        multiplier = self._model.config.residual_multiplier
        with jax.named_scope("attend"):
            output = self._linear("out", attended.reshape(len(hidden), -1), all_reduce=True)
            hidden += scaled(self._norm("attention_output_norm", output), multiplier)
        with jax.named_scope("mlp"):
            output = self._mlp(self._norm("mlp_norm", hidden))
            return hidden + scaled(self._norm("mlp_output_norm", output), multiplier)

    def _mlp(self, x: Float[Array, "tokens hidden"]) -> Float[Array, "tokens hidden"]:
        model = self._model
        if not model.config.experts:
            return self._linear("down", self._gated(x), all_reduce=True)
        logits = self._with_weights(partial(router_logits, model.kernels), x)
        routing = route(model.config.experts, logits, self._is_padding)
        return model.parallel.all_reduce(self._with_weights(partial(mix_experts, model.kernels), x, *routing))

    def _norm(self, name: str, x: Array, mean_square: Array | None = None) -> Array:
        """Apply the norm of this name, if the model's layers have it."""
        if getattr(self._model.layers[0], name) is None:
            return x
        return rms_norm(x, self._with_weights(lambda layer: getattr(layer, name)), self._model.config, mean_square)

    def _norm_over_heads(self, name: str, x: Float[Array, "tokens any_heads head_dim"]) -> Array:
        """Apply one norm to all heads, of which each device has an equal share. Copies of KV heads change no mean."""
        parallel = self._model.parallel
        rows = x.reshape(len(x), -1)
        own_mean_square = jnp.mean(rows.astype(jnp.float32) ** 2, -1, keepdims=True)
        return self._norm(name, rows, parallel.all_reduce(own_mean_square) / parallel.devices).reshape(x.shape)

    def _gated(self, x: Array) -> Float[Array, "tokens intermediate"]:
        """Return activation(gate) * up. A native kernel fuses SiLU, unless a bias or an adapter comes before it."""
        config = self._model.config
        native = native_for(self._model.kernels, x)
        has_adapter = self._adapter_mask is not None and "gate_up" in self._model.layers[0].bank
        if native and config.activation == "silu" and not has_adapter and not config.mlp_bias:
            return self._with_weights(lambda layer, x: gated_matmul(native, x, layer.gate_up.weight), x)
        gate, up = jnp.split(self._linear("gate_up", x), 2, 1)
        return ACTIVATIONS[config.activation](gate) * up

    def _linear(self, projection: str, x: Array, all_reduce: bool = False) -> Float[Array, "tokens outputs"]:
        """Apply the `Linear` of this name. `all_reduce` is for those whose inputs are split over the devices."""
        y = self._with_weights(partial(matmul_with_adapters, self._model.kernels, projection), x, self._adapter_mask)
        if all_reduce:
            y = self._model.parallel.all_reduce(y)
        if getattr(self._model.layers[0], projection).bias is None:
            return y
        return y + self._with_weights(lambda layer: getattr(layer, projection).bias)[None]


def bind_weights(layer: Layer) -> WithWeights:
    return lambda function, *arrays: function(layer, *arrays)


def embed_tokens(model: Model, ids: Int[Array | np.ndarray, " tokens"]) -> Float[Array, "tokens hidden"]:
    """Return what enters the first layer for these tokens."""
    return scaled(dequantize(model.embedding[ids], model.dtype), model.config.embedding_multiplier)


def scaled(x: Array, multiplier: float) -> Array:
    """Multiply in float32, so that the multiplier is not rounded to 16 bits. A multiplier of 1 costs nothing."""
    return x if multiplier == 1 else (x.astype(jnp.float32) * multiplier).astype(x.dtype)


def rms_norm(
    x: Float[Array, "*rows width"],
    weight: Float[Array, " width"],
    config: ModelConfig,
    mean_square: Float[Array, "*rows 1"] | None = None,
) -> Array:
    """Normalize the last axis in float32, and scale it. `mean_square` is given where `x` is a part of each row."""
    x32 = x.astype(jnp.float32)
    weight = jnp.broadcast_to(weight, x.shape)
    if mean_square is None:
        mean_square = jnp.mean(x32 * x32, -1, keepdims=True)
    normalized = x32 * lax.rsqrt(mean_square + config.norm_epsilon)
    if config.norm_offset:  # in 16 bits, the sum would lose most of a small weight
        return (normalized * (config.norm_offset + weight.astype(jnp.float32))).astype(x.dtype)
    return normalized.astype(x.dtype) * weight
