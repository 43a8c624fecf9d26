"""Time the kernels on a card: their workloads, what those cost, the baselines, and the tile sizes worth trying."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.attention import Kernels
from pallas_kernels.layout import Tiling
from pallas_kernels.visibility import AttentionWindow, visible

LAYERS = 3
PAGE_SIZE = 64
# (rows, keys, warps, stages), the most promising first.
CANDIDATES = {
    "triton": {
        "wide": [(128, 64, 8, 3), (128, 128, 8, 2), (64, 64, 4, 3), (128, 32, 8, 3)],
        "narrow": [(16, 64, 4, 2), (16, 128, 4, 2), (16, 32, 4, 4)],
        "received": [(128, 64, 4, 2), (64, 64, 4, 3), (128, 128, 8, 2)],
    },
    "mosaic": {
        "wide": [(128, 128, 4, 3), (128, 64, 4, 4), (64, 64, 4, 2)],
        "narrow": [(64, 64, 4, 3), (64, 128, 4, 3)],
        "received": [(128, 64, 4, 2), (64, 64, 4, 3)],
    },
}


def candidates(backend: str, kernel: str) -> list[Tiling]:
    return [Tiling(rows, keys, 1, warps, stages) for rows, keys, warps, stages in CANDIDATES[backend][kernel]]


@dataclass(frozen=True)
class Workload:
    """Sequences of `keys` tokens in bfloat16, with queries scattered over them, or with `at_end` in the last places."""

    op: str
    sequences: int
    queries: int
    keys: int
    at_end: bool = False
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128

    @property
    def positions(self) -> np.ndarray:
        chosen = np.arange(self.keys) if self.at_end else np.random.default_rng(0).permutation(self.keys)
        return np.sort(chosen[-self.queries :]).astype(np.int32)

    @property
    def operations(self) -> int:
        """Two products for each visible pair: QK and PV, or for importance QK twice in every layer."""
        pairs = self.sequences * int((self.positions.astype(np.int64) + 1).sum()) * self.heads
        return 4 * self.head_dim * pairs * (LAYERS if self.op == "importance" else 1)

    @property
    def bytes(self) -> int:
        """Each array once: K, V, the queries and the output; or for importance K and the queries twice a layer."""
        vectors = self.sequences * (self.keys * self.kv_heads + self.queries * self.heads)
        return 2 * vectors * self.head_dim * 2 * (LAYERS if self.op == "importance" else 1)

    def arrays(self) -> tuple[Array, ...]:
        """Queries, keys, values, positions, sequences and scattered page tables."""
        width = math.ceil(self.keys / PAGE_SIZE)
        normal = lambda seed, *shape: jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16)
        pool = (LAYERS, self.kv_heads, self.sequences * width, PAGE_SIZE, self.head_dim)
        owners = np.repeat(np.arange(self.sequences), self.queries)
        indices = (
            np.tile(self.positions, self.sequences),
            owners,
            np.random.default_rng(0).permutation(pool[2]).reshape(-1, width),
        )
        queries = normal(0, LAYERS, len(owners), self.heads, self.head_dim)
        return queries, normal(1, *pool), normal(2, *pool), *(jnp.asarray(each, jnp.int32) for each in indices)


def time_kernel(kernels: Kernels, workload: Workload, arrays: tuple[Array, ...]) -> float:
    """Seconds for importance, or for one layer's attention. As in a step, the layers share one tile map."""

    def run(queries: Array, keys: Array, values: Array, positions: Array, sequences: Array, tables: Array) -> Any:
        if workload.op == "importance":
            layout = kernels.lay_out(positions, sequences, tables, keys, workload.heads, LAYERS)
            return kernels.importance(queries, keys, jnp.arange(LAYERS), layout, jnp.ones(len(positions)))
        layout = kernels.lay_out(positions, sequences, tables, keys, workload.heads)
        return [kernels.attend(queries[layer], keys, values, layer, layout) for layer in range(LAYERS)]

    return seconds(run, *arrays) / (1 if workload.op == "importance" else LAYERS)


def time_stock(implementation: Any, workload: Workload, arrays: tuple[Array, ...]) -> float:
    """Seconds for one layer of JAX's own attention. At all positions or the last alone, it is given dense KV;
    otherwise it needs a gather and a dense mask."""
    queries, keys, values, _, _, tables = arrays
    attend = partial(jax.nn.dot_product_attention, implementation=implementation)
    queries = queries.reshape(LAYERS, workload.sequences, workload.queries, workload.heads, -1)

    def gather(pool: Array, layer: int) -> Array:
        return jnp.moveaxis(pool[layer][:, tables].reshape(workload.kv_heads, len(tables), -1, workload.head_dim), 0, 2)

    if workload.queries in (1, workload.keys):
        layers = [(queries[layer], gather(keys, layer), gather(values, layer)) for layer in range(LAYERS)]
        return (
            seconds(lambda layers: [attend(*each, is_causal=workload.queries > 1) for each in layers], layers) / LAYERS
        )

    def masked(queries: Array, keys: Array, values: Array, positions: Array) -> list[Array]:
        mask = visible(positions[:, None], jnp.arange(tables.shape[1] * PAGE_SIZE)[None], AttentionWindow())[None, None]
        return [attend(queries[n], gather(keys, n), gather(values, n), mask=mask) for n in range(LAYERS)]

    return seconds(masked, queries, keys, values, jnp.asarray(workload.positions)) / LAYERS


def ceilings(size: int) -> tuple[float, float]:
    """The device's operations and bytes a second, from a large matrix product and a large copy."""
    square = jax.random.normal(jax.random.key(0), (size, size), jnp.bfloat16)
    long = jnp.tile(square, (8, 1))
    return 2 * size**3 / seconds(jnp.dot, square, square), 2 * long.nbytes / seconds(jnp.negative, long)


def seconds(function: Callable[..., Any], *arguments: Any) -> float:
    """The median of five bursts after a warm-up. A burst keeps the device busy, so dispatch is not counted."""
    jitted, bursts = jax.jit(function), []
    rounds, calls = (1, 1) if jax.default_backend() == "cpu" else (5, 10)
    for _ in range(1 + rounds):
        started = perf_counter()
        for _ in range(calls):
            result = jitted(*arguments)
        jax.block_until_ready(result)
        bursts.append((perf_counter() - started) / calls)
    return median(bursts[1:])
