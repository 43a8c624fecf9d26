"""Time the kernels on a card: their workloads, what those cost, the baselines, and the tile sizes worth trying."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.attention import CAUSAL, Kernels
from pallas_kernels.layout import Tiling
from pallas_kernels.visibility import visible

LAYERS = 3
PAGE_SIZE = 64
BFLOAT16_BYTES = 2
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


def candidate_tilings(backend: str, kernel: str) -> list[Tiling]:
    """Return the tilings that a sweep tries for `kernel`, which is a field of `Tuning`."""
    return [Tiling(rows, keys, warps=warps, stages=stages) for rows, keys, warps, stages in CANDIDATES[backend][kernel]]


class Arrays(NamedTuple):
    """The inputs of a `Workload`, on the device. `queries` has a leading axis of `LAYERS`."""

    queries: Array
    keys: Array
    values: Array
    positions: Array
    sequences: Array
    tables: Array


@dataclass(frozen=True)
class Workload:
    """A batch of equal sequences in bfloat16, to time one op on."""

    op: str  # "attention" or "importance"
    sequences: int
    queries: int  # tokens of each sequence that attend
    keys: int  # the length of each sequence
    at_end: bool = False  # the queries are the last tokens, and not scattered over the sequence
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128

    @property
    def positions(self) -> np.ndarray:
        """The positions of one sequence's queries, ascending."""
        order = np.arange(self.keys) if self.at_end else np.random.default_rng(0).permutation(self.keys)
        return np.sort(order[-self.queries :]).astype(np.int32)

    @property
    def flops(self) -> int:
        """The operations of two products for each visible pair: QK and PV, or for importance QK twice a layer."""
        pairs = self.sequences * int((self.positions.astype(np.int64) + 1).sum()) * self.heads
        return 4 * self.head_dim * pairs * (LAYERS if self.op == "importance" else 1)

    @property
    def bytes_moved(self) -> int:
        """The bytes of K, V, the queries and the output; or for importance, of K and the queries twice a layer."""
        vectors = 2 * self.sequences * (self.keys * self.kv_heads + self.queries * self.heads)
        return vectors * self.head_dim * BFLOAT16_BYTES * (LAYERS if self.op == "importance" else 1)

    def make_arrays(self) -> Arrays:
        """Make random inputs, with the pages scattered over the pool."""

        def normal(seed: int, shape: tuple[int, ...]) -> Array:
            return jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16)

        width = math.ceil(self.keys / PAGE_SIZE)
        pages = self.sequences * width
        pool_shape = (LAYERS, self.kv_heads, pages, PAGE_SIZE, self.head_dim)
        return Arrays(
            queries=normal(0, (LAYERS, self.sequences * self.queries, self.heads, self.head_dim)),
            keys=normal(1, pool_shape),
            values=normal(2, pool_shape),
            positions=jnp.asarray(np.tile(self.positions, self.sequences), jnp.int32),
            sequences=jnp.asarray(np.repeat(np.arange(self.sequences), self.queries), jnp.int32),
            tables=jnp.asarray(np.random.default_rng(0).permutation(pages).reshape(-1, width), jnp.int32),
        )


def time_kernel(kernels: Kernels, workload: Workload, arrays: Arrays) -> float:
    """Return the seconds for importance, or for one layer's attention. As in a step, the layers share one layout."""

    def run(queries: Array, keys: Array, values: Array, positions: Array, sequences: Array, tables: Array) -> Any:
        if workload.op == "importance":
            layout = kernels.lay_out(positions, sequences, tables, keys, workload.heads, picked=LAYERS)
            return kernels.importance(queries, keys, jnp.arange(LAYERS), layout, weights=jnp.ones(len(positions)))
        layout = kernels.lay_out(positions, sequences, tables, keys, workload.heads)
        attend = jax.jit(kernels.attend)  # so that the kernels are lowered once
        return [attend(queries[layer], keys, values, layer, layout) for layer in range(LAYERS)]

    return _time_jitted(run, *arrays) / (1 if workload.op == "importance" else LAYERS)


def time_jax_attention(implementation: Any, workload: Workload, arrays: Arrays) -> float:
    """Return the seconds for one layer of `jax.nn.dot_product_attention`, the baseline.

    For a full prefill or a decode it is handed contiguous KV. Scattered queries need a gather and a dense mask.
    """
    attend = partial(jax.nn.dot_product_attention, implementation=implementation)
    queries = arrays.queries.reshape(LAYERS, workload.sequences, workload.queries, workload.heads, -1)
    tables = arrays.tables

    def gather(pool: Array, layer: int) -> Array:
        """Return one layer as [sequences, keys, kv_heads, head_dim]."""
        return jnp.moveaxis(pool[layer][:, tables].reshape(workload.kv_heads, len(tables), -1, workload.head_dim), 0, 2)

    def contiguous(qkv_by_layer: list[tuple[Array, Array, Array]]) -> list[Array]:
        return [attend(*qkv, is_causal=workload.queries > 1) for qkv in qkv_by_layer]

    def masked(queries: Array, keys: Array, values: Array, positions: Array) -> list[Array]:
        mask = visible(positions[:, None], jnp.arange(tables.shape[1] * PAGE_SIZE)[None], CAUSAL)[None, None]
        return [attend(queries[i], gather(keys, i), gather(values, i), mask=mask) for i in range(LAYERS)]

    if workload.queries in (1, workload.keys):
        qkv_by_layer = [(queries[i], gather(arrays.keys, i), gather(arrays.values, i)) for i in range(LAYERS)]
        return _time_jitted(contiguous, qkv_by_layer) / LAYERS
    return _time_jitted(masked, queries, arrays.keys, arrays.values, jnp.asarray(workload.positions)) / LAYERS


def measure_roofline(size: int) -> tuple[float, float]:
    """Return the device's FLOPs and bytes a second, from a product of [size, size] matrices and a large copy."""
    square = jax.random.normal(jax.random.key(0), (size, size), jnp.bfloat16)
    tall = jnp.tile(square, (8, 1))
    return 2 * size**3 / _time_jitted(jnp.dot, square, square), 2 * tall.nbytes / _time_jitted(jnp.negative, tall)


def _time_jitted(function: Callable[..., Any], *arguments: Any) -> float:
    """Return the median seconds of a call. Calls go in bursts that keep the device busy, so dispatch is not counted."""
    jitted = jax.jit(function)
    bursts, calls = (1, 1) if jax.default_backend() == "cpu" else (5, 40)
    seconds = []
    for _ in range(1 + bursts):  # the first is a warm-up
        started = perf_counter()
        for _ in range(calls):
            result = jitted(*arguments)
        jax.block_until_ready(result)
        seconds.append((perf_counter() - started) / calls)
    return median(seconds[1:])
