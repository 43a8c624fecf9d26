"""What each executable does: one op, in the calling convention of `Executables.get`."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jblend import ops
from jblend.messages.request import DRIFT_LAYER
from jblend.model.batch import Batch
from jblend.model.pool import Pool
from jblend.model.weights import LowRank, Model
from jblend.ops import placing, probing, quantizing, sampling, stepping
from jblend.ops.chunks import KV
from jblend.ops.quantizing import StoredKV
from jblend.ops.sampling import Listed, SamplingParams


class Tables(NamedTuple):
    """A row for each running sequence, which stays on the device; see sequences.py. Or the changes to such rows."""

    pages: Any
    token_counts: Any


def step(model: Model, pool: Pool, tables: Tables, host: tuple[Batch, Array, Tables]) -> tuple[Any, Pool, Tables]:
    """Any mix of prefill, recompute and decode. Returns the output rows, and those rows after each layer."""
    batch, slots, changes = host
    tables = update(tables, changes)
    hidden, states, pool = stepping.step_by_layer(model, pool, replace(batch, tables=tables.pages[slots]))
    return (hidden, states), pool, tables


def decode(
    model: Model, pool: Pool, tables: Tables, host: tuple[Batch, Array, Tables], outputs: int
) -> tuple[Any, Pool, Tables]:
    """`step` for decodes alone, less what they do not need. It pads to `outputs` rows, which `sample` takes."""
    batch, slots, changes = host
    tables = update(tables, changes)
    hidden, pool = ops.step(model, pool, replace(batch, tables=tables.pages[slots], decodes_only=True))
    return (jnp.pad(hidden, ((0, outputs - len(hidden)), (0, 0))), None), pool, tables


def update(tables: Tables, changes: Tables) -> Tables:
    """Write each table's changes: its rows, columns and new values. A row past its end is padding."""

    def write(table: Array, entries: Array) -> Array:
        rows, columns, values = entries
        return table.at[rows, columns].set(values.astype(table.dtype), mode="drop")

    return jax.tree.map(write, tables, changes)


def sample(
    model: Model, hidden: Array, token_counts: Array, host: tuple[Array, Array], random: bool, truncates: bool
) -> tuple[Array, Array]:
    """Returns what was drawn, as one array to download, and the logits.

    It is apart from `step`, so that the ladders of tokens and of outputs do not multiply.
    """
    settings, slots = host
    logits = ops.logits(model, hidden[: len(slots)])
    drawn = sampling.sample(logits, SamplingParams.from_words(settings), token_counts[slots], random, truncates)
    return jnp.stack([lax.bitcast_convert_type(each, jnp.int32) for each in drawn]), logits


def list_best(logits: Array, token_counts: Array, host: tuple[Array, Array, Array]) -> Listed:
    settings, slots, penalize = host
    return sampling.list_best(logits, SamplingParams.from_words(settings), token_counts[slots], penalize)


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
    return quantizing.widen(extent, kv, rows)


def quantize(kv: KV, extent: Array, host: Any, dtype: str) -> StoredKV:
    return quantizing.quantize(kv, extent, dtype)


def place(
    model: Model, pool: Pool, blocks: list[StoredKV], table: Array | None, host: tuple[Batch, Array, Array], **kind: Any
) -> tuple[None, Pool]:
    """`kind` only keeps apart the executables for each type of block, with a correction and without."""
    batch, digest, features = host
    correction = None if table is None else (features, table)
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
