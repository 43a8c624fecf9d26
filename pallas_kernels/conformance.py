"""Random inputs, and a dense float64 reference, that every back end must match."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.attention import Kernels
from pallas_kernels.visibility import NO_WINDOW, AttentionWindow

OPS = ("attention", "importance", "peak")
LAYERS = np.array([1, 0], np.int32)  # the pool's layer for each layer of the queries; attention uses only the first
# The largest error allowed, as a share of the largest expected value in the same row.
TOLERANCE = {"float32": 1e-4, "bfloat16": 2e-2, "float16": 3e-3}
HUGE_VALUE = 6e4  # nearly the largest float16
MASKED_SHARE = 0.8  # of the slots, under a probe mask


@dataclass(frozen=True)
class Case:
    """The shape of a random batch. A sequence's queries stand at scattered positions, the last at its last key."""

    runs: tuple[tuple[int, int], ...]  # (queries, keys) for each sequence
    group: int = 4  # query heads for each KV head
    kv_heads: int = 2
    head_dim: int = 64
    page_size: int = 16
    dtype: str = "bfloat16"
    window: int = NO_WINDOW
    sinks: int = 0
    has_probe_mask: bool = False
    padding: int = 3  # tokens at the batch's end


class Inputs(NamedTuple):
    """The arrays that the methods of `Kernels` take under these names. `queries` has a leading axis for `LAYERS`."""

    queries: Any
    keys: Any
    values: Any
    probe_mask: Any
    positions: Any
    sequences: Any
    tables: Any
    weights: Any
    window: AttentionWindow


def random_inputs(case: Case, seed: int = 0) -> Inputs:
    """Make hard inputs: pages are scattered, scores are peaked, and unowned slots have a NaN key and a huge value."""
    random = np.random.default_rng(seed)
    page_size = case.page_size
    widths = [math.ceil(num_keys / page_size) for _, num_keys in case.runs]
    pages = sum(widths) + 1  # no sequence owns page 0, which pads the tables
    kv = np.full((2, len(LAYERS), case.kv_heads, pages * page_size, case.head_dim), np.nan, jnp.dtype(case.dtype))
    kv[1] = HUGE_VALUE
    probe_mask = np.zeros((len(LAYERS), pages * page_size), np.int8)
    free_pages = random.permutation(pages - 1) + 1
    tables = np.zeros((len(widths) + 1, max(widths)), np.int32)  # the last sequence has no tokens

    positions = []
    for sequence, ((num_queries, num_keys), width) in enumerate(zip(case.runs, widths, strict=True)):
        tables[sequence, :width] = free_pages[:width]
        free_pages = free_pages[width:]
        scattered = np.sort(random.choice(num_keys - 1, num_queries - 1, replace=False))
        positions.append(np.append(scattered, num_keys - 1))
        slots = tables[sequence, np.arange(num_keys) // page_size] * page_size + np.arange(num_keys) % page_size
        kv[:, :, :, slots] = random.standard_normal((*kv.shape[:3], num_keys, case.head_dim), np.float32)
        probe_mask[:, slots] = random.random((len(LAYERS), num_keys)) < MASKED_SHARE
        probe_mask[:, slots[positions[-1]]] = 0  # a query always sees itself

    sequences = np.repeat([*range(len(widths)), len(tables)], [*map(len, positions), case.padding])
    tokens = len(sequences)
    keys, values = kv.reshape(*kv.shape[:3], pages, page_size, -1)
    queries = random.standard_normal((len(LAYERS), tokens, case.kv_heads * case.group, case.head_dim), np.float32)
    return Inputs(
        queries=np.asarray(2 * queries, kv.dtype),
        keys=keys,
        values=values,
        probe_mask=probe_mask.reshape(len(LAYERS), pages, page_size) if case.has_probe_mask else None,
        positions=np.concatenate([*positions, np.zeros(case.padding)]).astype(np.int32),
        sequences=sequences.astype(np.int32),
        tables=tables,
        weights=np.where(np.arange(tokens) % 5 == 1, 0, random.random(tokens)).astype(np.float32),  # some are zero
        window=AttentionWindow(np.int32(case.window), np.int32(case.sinks)),  # type: ignore[arg-type]
    )


@partial(jax.jit, static_argnums=(0, 1))
def compute(kernels: Kernels, op: str, inputs: Inputs) -> jax.Array:
    """Run one of `OPS` on a back end."""
    queries, keys, values, probe_mask, positions, sequences, tables, weights, window = inputs
    picked = 1 if op == "attention" else len(queries)
    layers = jnp.asarray(LAYERS)
    layout = kernels.lay_out(positions, sequences, tables, keys, heads=queries.shape[2], picked=picked)
    if op == "attention":
        return kernels.attend(queries[0], keys, values, layers[0], layout, window, probe_mask)
    if op == "importance":
        return kernels.importance(queries, keys, layers, layout, weights, window)
    return kernels.peak(queries, keys, layers, layout, window)


def expected(op: str, inputs: Inputs) -> np.ndarray:
    """Return what `compute` should: in float64, one head at a time, with a dense mask and none of the kernels' code."""
    picked, tokens, heads, head_dim = inputs.queries.shape
    _, kv_heads, _, page_size, _ = inputs.keys.shape
    num_sequences, width = inputs.tables.shape
    group = heads // kv_heads
    output = np.zeros((tokens, heads, head_dim))
    received = np.zeros((picked, num_sequences, width * page_size))
    for sequence in set(inputs.sequences.tolist()) - {num_sequences}:  # less the padding
        in_sequence = inputs.sequences == sequence
        query_positions = inputs.positions[in_sequence][:, None]
        key_positions = np.arange(query_positions.max() + 1)
        distances = query_positions - key_positions
        mask = (distances >= 0) & ((distances < inputs.window.size) | (key_positions < inputs.window.sinks))
        slots = (inputs.tables[sequence, key_positions // page_size], key_positions % page_size)
        if op == "attention" and inputs.probe_mask is not None:
            mask &= inputs.probe_mask[LAYERS[0]][slots] == 0
        for layer_index, head in np.ndindex(1 if op == "attention" else picked, heads):
            plane = (LAYERS[layer_index], head // group)
            queries = inputs.queries[layer_index, in_sequence, head].astype(float)
            keys = inputs.keys[plane][slots].astype(float)
            scores = np.where(mask, queries @ keys.T / head_dim**0.5, -np.inf)
            probabilities = np.exp(scores - scores.max(1, keepdims=True))
            probabilities /= probabilities.sum(1, keepdims=True)
            totals = received[layer_index, sequence, : len(key_positions)]  # a view
            if op == "attention":
                output[in_sequence, head] = probabilities @ inputs.values[plane][slots].astype(float)
            elif op == "importance":
                totals += inputs.weights[in_sequence] @ probabilities / (picked * heads)
            else:
                np.maximum(totals, np.where(distances > 0, probabilities, 0).max(0), out=totals)
    return {"attention": output, "importance": received.sum(0), "peak": received}[op]


def error(got: Any, want: Any) -> float:
    """Return the largest difference, relative to the largest wanted value of its row. NaN counts as infinite."""
    got = np.asarray(got, float)
    want = np.asarray(want, float)
    errors = np.abs(got - want) / (np.abs(want).max(-1, keepdims=True) + 1e-12)
    return float(np.nan_to_num(errors, nan=np.inf).max())
