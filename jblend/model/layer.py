"""The one layer body: all of a decoder layer but its attention, whose KV may be in pages or in plain arrays."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jblend.model.products import gated_matmul, matmul_with_adapters, native_for
from jblend.model.weights import Layer, Model

# `with_weights(function, *arrays)` returns `function(the current Layer, *arrays)`. A layer is not simply handed its
# weights, since on a CPU the choice between them is made at run time; see `_run_layers` in forward.py.
WithWeights = Callable[..., Array]
AdapterMask = Bool[Array, "tokens slots"] | None  # true at each row's LoRA slot; None if the model has no slots


class QKV(NamedTuple):
    """A layer's projections of some rows, before RoPE."""

    queries: Float[Array, "tokens heads head_dim"]
    keys: Float[Array, "tokens kv_heads head_dim"]
    values: Float[Array, "tokens kv_heads head_dim"]


class LayerBody:
    """The arithmetic before and after attention, for one layer and some rows."""

    def __init__(self, model: Model, with_weights: WithWeights, adapter_mask: AdapterMask) -> None:
        self._model = model
        self._with_weights = with_weights
        self._adapter_mask = adapter_mask

    def project_qkv(self, hidden: Float[Array, "tokens hidden"]) -> QKV:
        config = self._model.config
        x = self._norm("attention_norm", hidden)
        qkv = self._linear("qkv", x).reshape(len(x), -1, config.head_dim)
        queries, keys, values = jnp.split(qkv, [config.heads, config.heads + config.kv_heads], 1)
        if config.qk_norm:
            queries = self._norm("query_norm", queries)
            keys = self._norm("key_norm", keys)
        return QKV(queries, keys, values)

    def add_attention_and_mlp(
        self, hidden: Float[Array, "tokens hidden"], attended: Float[Array, "tokens heads head_dim"]
    ) -> Float[Array, "tokens hidden"]:
        """Add attention's output, and then the MLP's, to the residual stream."""
        with jax.named_scope("attend"):
            hidden += self._linear("out", attended.reshape(len(hidden), -1), all_reduce=True)
        with jax.named_scope("mlp"):
            return hidden + self._linear("down", self._swiglu(self._norm("mlp_norm", hidden)), all_reduce=True)

    def _norm(self, name: str, x: Array) -> Array:
        return rms_norm(x, self._with_weights(lambda layer: getattr(layer, name)), self._model.config.norm_epsilon)

    def _swiglu(self, x: Array) -> Float[Array, "tokens intermediate"]:
        """Return silu(gate) * up. A native kernel fuses it, unless a bias or an adapter comes before the activation."""
        native = native_for(self._model.kernels, x)
        if native and self._adapter_mask is None and not self._model.config.mlp_bias:
            return self._with_weights(lambda layer, x: gated_matmul(native, x, layer.gate_up.weight), x)
        gate, up = jnp.split(self._linear("gate_up", x), 2, 1)
        return jax.nn.silu(gate) * up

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


def rms_norm(x: Float[Array, "*rows width"], weight: Float[Array, " width"], epsilon: float) -> Array:
    """Normalize the last axis in float32, and scale it in the dtype of `x`."""
    x32 = x.astype(jnp.float32)
    weight = jnp.broadcast_to(weight, x.shape)
    return (x32 * lax.rsqrt(jnp.mean(x32 * x32, -1, keepdims=True) + epsilon)).astype(x.dtype) * weight
