"""The weights as a pytree. `assemble` describes each one once; loading and random weights both go through it."""

import itertools
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Float

from jblend.config import ModelConfig
from pallas_kernels.attention import Kernels


@struct.dataclass
class Linear:
    weight: Float[Array, "inputs outputs"]
    bias: Float[Array, " outputs"] | None


@struct.dataclass
class Layer:
    attention_norm: Float[Array, " hidden"]
    qkv: Linear
    out: Linear
    mlp_norm: Float[Array, " hidden"]
    gate_up: Linear
    down: Linear


@struct.dataclass
class Model:
    embedding: Float[Array, "vocabulary hidden"]
    layers: tuple[Layer, ...]
    norm: Float[Array, " hidden"]
    head: Float[Array, "vocabulary hidden"] | None  # None where it is tied to the embedding
    config: ModelConfig = struct.field(pytree_node=False)
    kernels: Kernels = struct.field(pytree_node=False, default=Kernels())
    unroll: bool = struct.field(pytree_node=False, default=False)


# Makes one array from checkpoint tensors (name: shape), joined along their first axis and then, if asked, transposed.
Source = Callable[[dict[str, tuple[int, ...]], bool], Array]


def assemble(config: ModelConfig, source: Source) -> Model:
    hidden, queries, keys = config.hidden, config.heads * config.head_dim, config.kv_heads * config.head_dim

    def whole(name: str, *shape: int) -> Array:
        return source({f"{name}.weight": shape}, False)

    def linear(module: str, inputs: int, biased: bool, **outputs: int) -> Linear:
        weights: dict[str, tuple[int, ...]] = {
            f"{module}.{n}_proj.weight": (size, inputs) for n, size in outputs.items()
        }
        biases: dict[str, tuple[int, ...]] = {f"{module}.{n}_proj.bias": (size,) for n, size in outputs.items()}
        return Linear(source(weights, True), source(biases, False) if biased else None)

    def layer(name: str) -> Layer:
        return Layer(
            attention_norm=whole(f"{name}.input_layernorm", hidden),
            qkv=linear(f"{name}.self_attn", hidden, config.attention_bias, q=queries, k=keys, v=keys),
            out=linear(f"{name}.self_attn", queries, config.attention_bias, o=hidden),
            mlp_norm=whole(f"{name}.post_attention_layernorm", hidden),
            gate_up=linear(f"{name}.mlp", hidden, config.mlp_bias, gate=config.intermediate, up=config.intermediate),
            down=linear(f"{name}.mlp", config.intermediate, config.mlp_bias, down=hidden),
        )

    return Model(
        embedding=whole("model.embed_tokens", config.vocabulary, hidden),
        layers=tuple(layer(f"model.layers.{index}") for index in range(config.layers)),
        norm=whole("model.norm", hidden),
        head=None if config.tied else whole("lm_head", config.vocabulary, hidden),
        config=config,
    )


def random_model(config: ModelConfig, dtype: str) -> Model:
    """Seeded weights, made on the device, at a scale that keeps activations finite and attention uneven."""
    seeds = itertools.count()

    def source(tensors: dict[str, tuple[int, ...]], transposed: bool) -> Array:
        shapes = list(tensors.values())
        return _random(next(seeds), (sum(shape[0] for shape in shapes), *shapes[0][1:]), transposed, dtype)

    return assemble(config, source)


@partial(jax.jit, static_argnums=(1, 2, 3))
def _random(seed: Array | int, shape: tuple[int, ...], transposed: bool, dtype: str) -> Array:
    if len(shape) == 1:
        return jnp.ones(shape, dtype)
    limit = (3 / shape[1]) ** 0.5
    return jax.random.uniform(jax.random.key(seed), shape[::-1] if transposed else shape, dtype, -limit, limit)
