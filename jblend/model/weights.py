"""The weights as a pytree. `assemble` describes each one once; loading, random weights and sharding go through it."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Float

from jblend.config.model import ModelConfig
from jblend.model.parallel import WHOLE, TensorParallel, Weight
from pallas_kernels.attention import Kernels

BY_OUTPUTS = ("qkv", "gate_up")  # devices share out these matrices' outputs, and the others' inputs


@struct.dataclass
class Linear:
    weight: Float[Array, "outputs inputs"]
    bias: Float[Array, " outputs"] | None


@struct.dataclass
class LowRank:
    """Every slot's adapter for one `Linear`. `up` has an array for each of the matrices that it joins."""

    down: Float[Array, "parts slots rank inputs"]
    up: tuple[Float[Array, "outputs slots rank"], ...]


@struct.dataclass
class Layer:
    attention_norm: Float[Array, " hidden"]
    qkv: Linear
    query_norm: Float[Array, " head_dim"] | None
    key_norm: Float[Array, " head_dim"] | None
    out: Linear
    mlp_norm: Float[Array, " hidden"]
    gate_up: Linear
    down: Linear
    bank: dict[str, LowRank] = struct.field(default_factory=dict)  # by the name of the `Linear`


@struct.dataclass
class Model:
    embedding: Float[Array, "vocabulary hidden"]
    layers: tuple[Layer, ...]
    norm: Float[Array, " hidden"]
    head: Float[Array, "vocabulary hidden"] | None  # None where it is tied to the embedding
    config: ModelConfig = struct.field(pytree_node=False)
    kernels: Kernels = struct.field(pytree_node=False, default=Kernels())
    unroll: bool = struct.field(pytree_node=False, default=False)
    parallel: TensorParallel = struct.field(pytree_node=False, default=WHOLE)


def assemble(config: ModelConfig, source: Callable[[Weight], Any]) -> Model:
    hidden = config.hidden
    biased = {"qkv": config.attention_bias, "out": config.out_bias, "gate_up": config.mlp_bias, "down": config.mlp_bias}

    def whole(name: str, *shape: int) -> Array:
        return source(Weight({f"{name}.weight": shape}))

    def linear(layer: str, kind: str) -> Linear:
        parts, by_outputs = config.projections[kind].items(), kind in BY_OUTPUTS
        weight = Weight({f"{layer}.{name}.weight": shape for name, shape in parts}, 0 if by_outputs else 1)
        bias = Weight({f"{layer}.{name}.bias": shape[:1] for name, shape in parts}, 0 if by_outputs else None)
        return Linear(source(weight), source(bias) if biased[kind] else None)

    def layer(name: str) -> Layer:
        return Layer(
            attention_norm=whole(f"{name}.input_layernorm", hidden),
            qkv=linear(name, "qkv"),
            query_norm=whole(f"{name}.self_attn.q_norm", config.head_dim) if config.qk_norm else None,
            key_norm=whole(f"{name}.self_attn.k_norm", config.head_dim) if config.qk_norm else None,
            out=linear(name, "out"),
            mlp_norm=whole(f"{name}.post_attention_layernorm", hidden),
            gate_up=linear(name, "gate_up"),
            down=linear(name, "down"),
        )

    return Model(
        embedding=whole("model.embed_tokens", config.vocabulary, hidden),
        layers=tuple(layer(f"model.layers.{index}") for index in range(config.layers)),
        norm=whole("model.norm", hidden),
        head=None if config.tied else whole("lm_head", config.vocabulary, hidden),
        config=config,
    )


def random_model(config: ModelConfig, dtype: str, parallel: TensorParallel = WHOLE) -> Model:
    """Seeded weights, made on the device, at a scale that keeps activations finite and attention uneven."""
    seeds = itertools.count()

    def source(weight: Weight) -> Array:
        shapes = list(weight.tensors.values())
        shape = sum(shape[0] for shape in shapes), *shapes[0][1:]
        return _random(next(seeds), parallel.rows(weight), shape, dtype, parallel.on(weight.spec))

    return replace(assemble(config, source), parallel=parallel)


@partial(jax.jit, static_argnums=(2, 3, 4))
def _random(seed: Any, rows: Any, shape: tuple[int, ...], dtype: str, sharding: Any) -> Array:
    if len(shape) == 1:
        drawn = jnp.ones(shape, dtype)
    else:
        limit = (3 / shape[1]) ** 0.5
        drawn = jax.random.uniform(jax.random.key(seed), shape, dtype, -limit, limit)
    drawn = drawn if rows is None else drawn[rows]
    return drawn if sharding is None else jax.lax.with_sharding_constraint(drawn, sharding)
