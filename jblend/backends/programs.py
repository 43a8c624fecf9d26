"""What each executable does: one op, in the calling convention of `Executables.get`."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jblend import ops
from jblend.model.batch import Batch
from jblend.model.pool import Pool
from jblend.model.weights import LowRank, Model
from jblend.ops import packing, placing, probing, sampling, stepping
from jblend.ops.chunks import KV
from jblend.ops.packing import Packed
from jblend.ops.sampling import Drawn, Draws, Listed
from jblend.request import DRIFT_LAYER


def step(model: Model, pool: Pool, page_tables: Array, host: tuple[Batch, Array]) -> tuple[tuple[Array, Array], Pool]:
    """Any mix of prefill, recompute and decode. Returns the output rows, and those rows after each layer."""
    batch, slots = host
    hidden, states, pool = stepping.step_by_layer(model, pool, replace(batch, tables=page_tables[slots]))
    return (hidden, states), pool


def decode(
    model: Model, pool: Pool, page_tables: Array, host: tuple[Batch, Array], outputs: int
) -> tuple[tuple[Array, None], Pool]:
    """`step` for decodes alone, less what they do not need. It pads to `outputs` rows, which `sample` takes."""
    batch, slots = host
    hidden, pool = ops.step(model, pool, replace(batch, tables=page_tables[slots], decodes_only=True))
    return (jnp.pad(hidden, ((0, outputs - len(hidden)), (0, 0))), None), pool


def sample(
    model: Model, hidden: Array, token_counts: Array, host: tuple[Draws, Array], random: bool, truncates: bool
) -> tuple[Drawn, Array]:
    """Apart from `step`, so that the ladders of tokens and of outputs do not multiply."""
    draws, slots = host
    logits = ops.logits(model, hidden[: len(slots)])
    return sampling.sample(logits, draws, token_counts[slots], random, truncates), logits


def list_best(logits: Array, token_counts: Array, host: tuple[Draws, Array, Array]) -> Listed:
    draws, slots, penalize = host
    return sampling.list_best(logits, draws, token_counts[slots], penalize)


def update(tables: tuple[Array, ...], changes: tuple[Array, ...]) -> tuple[Array, ...]:
    """Write each table's changes: its rows, columns and new values. A row past its end is padding."""
    return tuple(
        table.at[rows, columns].set(values.astype(table.dtype), mode="drop")
        for table, (rows, columns, values) in zip(tables, changes, strict=True)
    )


def copy(model: Model, pool: Pool, moves: Array) -> tuple[None, Pool]:
    return None, stepping.copy_pages(model, pool, moves)


def fill(bank: dict[str, LowRank], one: dict[str, LowRank], slot: Array) -> dict[str, LowRank]:
    """A layer's bank, with `one` adapter in this slot."""
    return jax.tree.map(lambda old, new: lax.dynamic_update_slice_in_dim(old, new, slot, 1), bank, one)


def encode(model: Model, pool: Pool, batch: Batch, block: int) -> tuple[list[KV], Pool]:
    """Returns the KV in arrays of `block` tokens, so that the cache can drop those that hold only padding."""
    kv, pool = ops.encode(model, pool, batch)
    count = len(batch.ids) // block
    return list(map(KV, jnp.split(kv.keys, count, 1), jnp.split(kv.values, count, 1))), pool


def widen(kv: KV, extent: Array, rows: Array) -> Array:
    return packing.widen(extent, kv, rows)


def pack(kv: KV, extent: Array, host: Any, dtype: str) -> Packed:
    return packing.pack(kv, extent, dtype)


def place(
    model: Model, pool: Pool, blocks: list[Packed], table: Array | None, host: tuple[Batch, Array, Array], **kind: Any
) -> tuple[None, Pool]:
    """`kind` only keeps apart the executables for each type of block, with a correction and without."""
    batch, digest, traits = host
    correction = None if table is None else (traits, table)
    return None, placing.place_blocks(model, pool, batch, blocks, model.norm.dtype, digest, correction)


def probe(model: Model, pool: Pool, host: tuple[Batch, Array, Array], layers: tuple[int, ...]) -> tuple[Array, Pool]:
    """Two sets of weights for the rows, each with its own for the heads."""
    batch, rows, heads = host
    weights = (rows[:, None, :, None] * heads[:, :, None]).sum(0)
    queries, pool = ops.probe(model, pool, batch, layers)
    return ops.importance(model, pool, batch, queries, layers, weights), pool


def drift(model: Model, pool: Pool, batch: Batch) -> tuple[Array, Pool]:
    return probing.drift(model, pool, batch, DRIFT_LAYER)


def digest(model: Model, pool: Pool, batch: Batch) -> tuple[Array, Pool]:
    queries, pool = ops.probe(model, pool, batch, range(model.config.layers))
    return probing.peak_attention(model, pool, batch, queries)[:, 0], pool
