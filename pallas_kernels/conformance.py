"""Random cases, and a dense float64 reference, that every back end must match."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.attention import Kernels
from pallas_kernels.visibility import NO_WINDOW, AttentionWindow

OPS = ("attention", "importance", "peak")
LAYERS = np.array([1, 0], np.int32)
# The largest error allowed, as a share of the largest expected value in the same row.
TOLERANCE = {"float32": 1e-4, "bfloat16": 2e-2, "float16": 3e-3}


@dataclass(frozen=True)
class Case:
    """Each run is (queries, keys): its queries stand at scattered positions, the last at the last key."""

    runs: tuple[tuple[int, int], ...]
    group: int = 4
    kv_heads: int = 2
    head_dim: int = 64
    page_size: int = 16
    dtype: str = "bfloat16"
    window: int = NO_WINDOW
    sinks: int = 0
    hides: bool = False
    padding: int = 3


class Inputs(NamedTuple):
    queries: Any
    keys: Any
    values: Any
    hidden: Any
    positions: Any
    sequences: Any
    tables: Any
    weights: Any
    sight: AttentionWindow


def inputs(case: Case, seed: int = 0) -> Inputs:
    """Pages are scattered, scores are peaked, and each slot that no sequence owns has a NaN key and a huge value."""
    random, size = np.random.default_rng(seed), case.page_size
    widths = [-(-keys // size) for _, keys in case.runs]
    pages = sum(widths) + 1
    normal = lambda *shape: random.standard_normal(shape, np.float32)
    pool = np.full((2, len(LAYERS), case.kv_heads, pages * size, case.head_dim), np.nan, jnp.dtype(case.dtype))
    pool[1] = 6e4
    hidden, free = np.zeros((len(LAYERS), pages * size), np.int8), random.permutation(pages - 1) + 1
    tables, positions = np.zeros((len(widths) + 1, max(widths)), np.int32), []
    for sequence, ((queries, keys), width) in enumerate(zip(case.runs, widths, strict=True)):
        tables[sequence, :width], free = free[:width], free[width:]
        positions.append(np.append(np.sort(random.choice(keys - 1, queries - 1, replace=False)), keys - 1))
        slots = tables[sequence, np.arange(keys) // size] * size + np.arange(keys) % size
        pool[:, :, :, slots] = normal(*pool.shape[:3], keys, case.head_dim)
        hidden[:, slots] = random.random((len(LAYERS), keys)) < 0.8
        hidden[:, slots[positions[-1]]] = 0
    sequences = np.repeat([*range(len(widths)), len(tables)], [*map(len, positions), case.padding])
    tokens, pool = len(sequences), pool.reshape(*pool.shape[:3], pages, size, -1)
    return Inputs(
        queries=np.asarray(2 * normal(len(LAYERS), tokens, case.kv_heads * case.group, case.head_dim), pool.dtype),
        keys=pool[0],
        values=pool[1],
        hidden=hidden.reshape(len(LAYERS), pages, size) if case.hides else None,
        positions=np.concatenate([*positions, np.zeros(case.padding)]).astype(np.int32),
        sequences=sequences.astype(np.int32),
        tables=tables,
        weights=np.where(np.arange(tokens) % 5 == 1, 0, random.random(tokens)).astype(np.float32),
        sight=AttentionWindow(np.int32(case.window), np.int32(case.sinks)),  # type: ignore[arg-type]
    )


@partial(jax.jit, static_argnums=(0, 1))
def compute(kernels: Kernels, op: str, given: Inputs) -> jax.Array:
    picked, _, heads, _ = given.queries.shape
    picked, layers = 1 if op == "attention" else picked, jnp.asarray(LAYERS)
    layout = kernels.lay_out(given.positions, given.sequences, given.tables, given.keys, heads, picked)
    if op == "attention":
        return kernels.attend(given.queries[0], given.keys, given.values, layers[0], layout, given.sight, given.hidden)
    if op == "importance":
        return kernels.importance(given.queries, given.keys, layers, layout, given.weights, given.sight)
    return kernels.peak(given.queries, given.keys, layers, layout, given.sight)


def expected(op: str, given: Inputs) -> np.ndarray:
    """One head at a time, with a dense mask, and none of the kernels' code."""
    picked, tokens, heads, head_dim = given.queries.shape
    group, (count, width), size = heads // given.keys.shape[1], given.tables.shape, given.keys.shape[3]
    mixed, shares = np.zeros((tokens, heads, head_dim)), np.zeros((picked, count, width * size))
    for sequence in set(given.sequences.tolist()) - {count}:
        mine, table = given.sequences == sequence, given.tables[sequence]
        query_at = given.positions[mine][:, None]
        key_at = np.arange(query_at.max() + 1)[None]
        seen = (key_at <= query_at) & ((query_at - key_at < given.sight.window) | (key_at < given.sight.sinks))
        where = table[key_at[0] // size], key_at[0] % size
        if op == "attention" and given.hidden is not None:
            seen &= given.hidden[LAYERS[0]][where] == 0
        for pick, head in np.ndindex(1 if op == "attention" else picked, heads):
            keys, values = (
                pool[LAYERS[pick], head // group][where].astype(float) for pool in (given.keys, given.values)
            )
            scores = np.where(seen, given.queries[pick, mine, head].astype(float) @ keys.T / head_dim**0.5, -np.inf)
            p = np.exp(scores - scores.max(1, keepdims=True))
            p /= p.sum(1, keepdims=True)
            row = shares[pick, sequence, : key_at.size]
            if op == "attention":
                mixed[mine, head] = p @ values
            elif op == "importance":
                row += given.weights[mine] @ p / (picked * heads)
            else:
                np.maximum(row, np.where(key_at < query_at, p, 0).max(0), out=row)
    return {"attention": mixed, "importance": shares.sum(0), "peak": shares}[op]


def error(got: Any, want: Any) -> float:
    """The largest difference, relative to the largest value of its row. NaN counts as infinite."""
    got, want = np.asarray(got, float), np.asarray(want, float)
    errors = np.abs(got - want) / (np.abs(want).max(-1, keepdims=True) + 1e-12)
    return float(np.nan_to_num(errors, nan=np.inf).max())
