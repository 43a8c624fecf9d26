"""The weights as a pytree. `assemble` describes each one once; loading, random weights and sharding go through it."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Float

from jblend.config.model import ModelConfig
from jblend.model.parallel import WHOLE, TensorParallel, WeightSpec
from jblend.model.quantized_random import expected_scheme, random_quantized
from pallas_kernels.attention import Kernels
from pallas_kernels.quantized import Matrix

COLUMN_PARALLEL = ("qkv", "gate_up")  # devices split these matrices' outputs, and the other matrices' inputs


@struct.dataclass
class Linear:
    """A projection, which may fuse several of the checkpoint's along its outputs."""

    weight: Matrix  # [outputs, inputs]
    bias: Float[Array, " outputs"] | None


@struct.dataclass
class LowRank:
    """The LoRA matrices of every adapter slot, for one `Linear`. Its parts are the matrices that it fuses."""

    down: Float[Array, "parts slots rank inputs"]  # LoRA's A
    up: tuple[Float[Array, "outputs slots rank"], ...]  # LoRA's B, for each part


@struct.dataclass
class Layer:
    """The weights of one decoder layer."""

    attention_norm: Float[Array, " hidden"] | None
    qkv: Linear
    query_norm: Float[Array, " query_width"] | None  # as wide as a head, or as all heads
    key_norm: Float[Array, " key_width"] | None
    out: Linear
    mlp_norm: Float[Array, " hidden"] | None
    gate_up: Linear
    down: Linear
    bank: dict[str, LowRank] = struct.field(default_factory=dict)  # the adapters, by the name of their `Linear`
    attention_output_norm: Float[Array, " hidden"] | None = None
    mlp_output_norm: Float[Array, " hidden"] | None = None
    # With a router, `gate_up` and `down` hold every expert's matrix, one after another along their outputs.
    router: Float[Array, "experts hidden"] | None = None


@struct.dataclass
class Model:
    """A model's weights, with how to run them. Its `config` has its shape: layers, heads, head_dim and so on."""

    embedding: Matrix  # [vocabulary, hidden]
    layers: tuple[Layer, ...]
    norm: Float[Array, " hidden"]  # after the last layer
    lm_head: Matrix | None  # [vocabulary, hidden]; None where it is tied to the embedding
    config: ModelConfig = struct.field(pytree_node=False)
    kernels: Kernels = struct.field(pytree_node=False, default=Kernels())
    unroll: bool = struct.field(pytree_node=False, default=False)  # the loop over layers; true on a GPU
    parallel: TensorParallel = struct.field(pytree_node=False, default=WHOLE)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of activations. Matrices may be kept in fewer bits."""
        return self.norm.dtype


def assemble(config: ModelConfig, make_leaf: Callable[[WeightSpec], Any]) -> Model:
    """Build a `Model` by calling `make_leaf` for each weight. Its order of calls seeds the random weights."""
    hidden = config.hidden
    names = config.tensor_names
    biased = {"qkv": config.attention_bias, "out": config.out_bias, "gate_up": config.mlp_bias, "down": config.mlp_bias}

    def replicated(name: str, *shape: int) -> Array:
        return make_leaf(WeightSpec({f"{name}.weight": shape}))

    def linear(prefix: str, projection: str) -> Linear:
        if projection not in config.projections:
            return Linear(make_leaf(_experts_spec(config, f"{prefix}.mlp.experts", projection)), None)
        parts = config.stored_projections(projection).items()
        splits_outputs = projection in COLUMN_PARALLEL
        weight = WeightSpec({f"{prefix}.{name}.weight": shape for name, shape in parts}, 0 if splits_outputs else 1)
        if len(parts) < len(config.projections[projection]):
            weight = weight._replace(parts=dict(config.projections[projection]))
        bias = WeightSpec({f"{prefix}.{name}.bias": shape[:1] for name, shape in parts}, 0 if splits_outputs else None)
        return Linear(make_leaf(weight), make_leaf(bias) if biased[projection] else None)

    def norm(name: str, is_present: bool) -> Array | None:
        return replicated(name, hidden) if is_present else None

    def qk_norm(name: str, heads: int) -> Array | None:
        if config.qk_norm_spans_heads:
            return make_leaf(WeightSpec({f"{name}.weight": (heads * config.head_dim,)}, split_axis=0))
        return replicated(name, config.head_dim) if config.qk_norm else None

    def layer(prefix: str) -> Layer:
        return Layer(
            attention_norm=norm(f"{prefix}.{names.attention_norm}", config.input_norms),
            qkv=linear(prefix, "qkv"),
            query_norm=qk_norm(f"{prefix}.self_attn.q_norm", config.heads),
            key_norm=qk_norm(f"{prefix}.self_attn.k_norm", config.kv_heads),
            out=linear(prefix, "out"),
            mlp_norm=norm(f"{prefix}.{names.mlp_norm}", config.input_norms),
            gate_up=linear(prefix, "gate_up"),
            down=linear(prefix, "down"),
            attention_output_norm=norm(f"{prefix}.{names.attention_output_norm}", config.output_norms),
            mlp_output_norm=norm(f"{prefix}.{names.mlp_output_norm}", config.output_norms),
            router=replicated(f"{prefix}.mlp.gate", config.experts.count, hidden) if config.experts else None,
        )

    return Model(
        embedding=replicated("model.embed_tokens", config.vocabulary, hidden),
        layers=tuple(layer(f"model.layers.{index}") for index in range(config.layers)),
        norm=replicated("model.norm", hidden),
        lm_head=None if config.tied else replicated("lm_head", config.vocabulary, hidden),
        config=config,
    )


def _experts_spec(config: ModelConfig, prefix: str, projection: str) -> WeightSpec:
    """Describe "gate_up" or "down" of all a layer's experts. The devices split each expert as they would one MLP."""
    assert config.experts
    parts = replace(config, experts=None).projections[projection]
    tensors = {
        f"{prefix}.{expert}.{name.removeprefix('mlp.')}.weight": shape
        for expert in range(config.experts.count)
        for name, shape in parts.items()
    }
    outputs, inputs = next(iter(parts.values()))
    stacked = (f"{prefix}.{projection}_proj", (config.experts.count, len(parts) * outputs, inputs))
    return WeightSpec(dict(tensors), 0 if projection in COLUMN_PARALLEL else 1, stacked=stacked)


def random_model(config: ModelConfig, dtype: str, parallel: TensorParallel = WHOLE) -> Model:
    """Make seeded weights on the device, at a scale that keeps activations finite and attention uneven."""
    seeds = itertools.count()

    def make_weight(weight: WeightSpec) -> Matrix:
        scheme = expected_scheme(config, weight)
        if scheme:
            return random_quantized(next(seeds), weight, scheme, parallel)
        shapes = list(weight.tensors.values())
        fused_shape = (sum(shape[0] for shape in shapes), *shapes[0][1:])
        sharding = parallel.on(weight.partition_spec)
        return _random_weight(next(seeds), parallel.row_order(weight), fused_shape, dtype, sharding)

    return replace(assemble(config, make_weight), parallel=parallel)


@partial(jax.jit, static_argnums=(2, 3, 4))
def _random_weight(seed: Any, row_order: Any, shape: tuple[int, ...], dtype: str, sharding: Any) -> Array:
    if len(shape) == 1:
        weight = jnp.ones(shape, dtype)
    else:
        limit = (3 / shape[1]) ** 0.5  # for a variance of 1 / inputs
        weight = jax.random.uniform(jax.random.key(seed), shape, dtype, -limit, limit)
    if row_order is not None:
        weight = weight[row_order]
    return weight if sharding is None else jax.lax.with_sharding_constraint(weight, sharding)
