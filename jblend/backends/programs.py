"""What each executable does: one op, in the calling convention of `Executables.get`."""

from typing import Any

import jax
from jax import Array, lax

from jblend import ops
from jblend.model.batch import Batch
from jblend.model.pool import Pool
from jblend.model.weights import LowRank, Model
from jblend.ops import packing, probing, sampling, stepping
from jblend.ops.chunks import KV
from jblend.ops.packing import Packed
from jblend.ops.sampling import Drawn, Draws
from jblend.request import DRIFT_LAYER


def step(model: Model, pool: Pool, host: tuple[Batch, Draws]) -> tuple[tuple[tuple[Array, Draws], Array], Pool]:
    """The draws pass through to `sample`, which then needs no upload of its own."""
    hidden, states, pool = stepping.step_by_layer(model, pool, host[0])
    return ((hidden, host[1]), states), pool


def sample(model: Model, outputs: tuple[Array, Draws], seen: Array, host: Any) -> tuple[Drawn, Array]:
    """Apart from `step`, so that the ladders of tokens and of outputs do not multiply."""
    hidden, draws = jax.tree.map(lambda each: each[: len(seen)], outputs)
    logits = ops.logits(model, hidden)
    return sampling.sample(logits, draws, seen), logits


def copy(model: Model, pool: Pool, moves: Array) -> tuple[None, Pool]:
    return None, stepping.copy_pages(model, pool, moves)


def fill(bank: dict[str, LowRank], one: dict[str, LowRank], slot: Array) -> dict[str, LowRank]:
    """A layer's bank, with `one` adapter in this slot."""
    return jax.tree.map(lambda old, new: lax.dynamic_update_slice_in_dim(old, new, slot, 1), bank, one)


def encode(model: Model, pool: Pool, batch: Batch) -> tuple[KV, Pool]:
    return ops.encode(model, pool, batch)


def widen(kv: KV, extent: Array, rows: Array) -> Array:
    return packing.widen(extent, kv, rows)


def pack(kv: KV, extent: Array, host: Any, dtype: str) -> Packed:
    return packing.pack(kv, extent, dtype)


def unpack(packed: Packed, host: Any, dtype: str) -> KV:
    return packing.unpack(packed, dtype)


def place(
    model: Model, pool: Pool, kv: KV, table: Array | None, host: tuple[Batch, Array, Array], corrected: bool
) -> tuple[None, Pool]:
    batch, digest, traits = host
    return None, ops.place(model, pool, batch, kv, digest, (traits, table) if corrected else None)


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
