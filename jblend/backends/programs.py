"""The functions that the back end compiles: each is an op, in the calling convention of `Executables.get`.

First come the arguments that are on the device already, then one pytree that the host uploads, then static ones.
Arguments named `pool` and `tables` are donated.
An `executable_key` is never read: it tells apart the executables whose shapes or hooks differ.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jblend import ops
from jblend.messages.request import DRIFT_LAYER
from jblend.model.batch import Batch
from jblend.model.pool import Pool
from jblend.model.traced_hook import TracedHook
from jblend.model.weights import LowRank, Model
from jblend.ops import placing, probing, quantizing, sampling, stepping
from jblend.ops.chunks import KV, run_encoder
from jblend.ops.placing import RowDetails
from jblend.ops.quantizing import KeyRange, StoredKV
from jblend.ops.sampling import SamplingParams, TopTokens


class Tables(NamedTuple):
    """The tables that stay on the device, with a row for each sequence slot; see sequences.py.

    Changes to them have the same fields. Each is then [3, changes]: rows, columns and new values.
    """

    pages: Any  # [slots, width]
    token_counts: Any  # [slots, vocabulary], for the penalties


# A batch without page tables, the slot of each of its sequences, and the changes to the tables.
StepInputs = tuple[Batch, Array, Tables]
# The output rows' final hidden states, [outputs, hidden], and perhaps those after each layer.
HiddenStates = tuple[Array, Array | None]


def step(
    model: Model, pool: Pool, tables: Tables, from_host: StepInputs, **executable_key: Any
) -> tuple[HiddenStates, Pool, Tables]:
    """Bring the tables up to date, and run any mix of prefill, recompute and decode through the model."""
    batch, sequence_slots, changes = from_host
    tables = update(tables, changes)
    batch = replace(batch, page_tables=tables.pages[sequence_slots])
    # This is `ops.step`, which also keeps each layer's output rows. The host downloads them only if a request asks.
    hidden, hidden_by_layer, pool = stepping.step_with_hidden_states(model, pool, batch)
    return (hidden, hidden_by_layer), pool, tables


def decode(
    model: Model, pool: Pool, tables: Tables, from_host: StepInputs, outputs: int
) -> tuple[HiddenStates, Pool, Tables]:
    """Do `step` for decodes alone, with no prefill kernel and no states by layer. Pad to `outputs` rows, as it does."""
    batch, sequence_slots, changes = from_host
    tables = update(tables, changes)
    batch = replace(batch, page_tables=tables.pages[sequence_slots], decodes_only=True)
    hidden, pool = ops.step(model, pool, batch)
    return (jnp.pad(hidden, ((0, outputs - len(hidden)), (0, 0))), None), pool, tables


def update(tables: Tables, changes: Tables) -> Tables:
    """Write the changes into the tables. A change to a row past the end is padding."""

    def write(table: Array, entries: Array) -> Array:
        rows, columns, values = entries
        return table.at[rows, columns].set(values.astype(table.dtype), mode="drop")

    return jax.tree.map(write, tables, changes)


def sample(
    model: Model,
    hidden: Array,
    token_counts: Array,
    token_masks: Array,
    from_host: tuple[Array, Array],
    random: bool,
    truncates: bool,
) -> tuple[Array, Array]:
    """Return the `SampledTokens`, stacked as one int32 array to download, and the logits.

    It is apart from `step`, so that the buckets of tokens and of output rows do not multiply.
    """
    records, sequence_slots = from_host
    logits = ops.logits(model, hidden[: len(sequence_slots)])
    params = SamplingParams.from_records(records)
    sampled = sampling.sample(logits, params, token_counts[sequence_slots], random, truncates, token_masks)
    return jnp.stack([lax.bitcast_convert_type(column, jnp.int32) for column in sampled]), logits


def top_tokens(logits: Array, token_counts: Array, from_host: tuple[Array, Array, Array]) -> TopTokens:
    """Return each row's best tokens, for top_logprobs or for a beam search."""
    records, sequence_slots, penalize = from_host
    return sampling.top_tokens(logits, SamplingParams.from_records(records), token_counts[sequence_slots], penalize)


def copy(model: Model, pool: Pool, page_pairs: Array) -> tuple[None, Pool]:
    """Copy each pair's first page to its second."""
    return None, stepping.copy_pages(model, pool, page_pairs)


def write_adapter(bank: dict[str, LowRank], adapter: dict[str, LowRank], slot: Array) -> dict[str, LowRank]:
    """Return one layer's bank with the adapter, itself a bank of one slot, in this slot."""
    return jax.tree.map(lambda old, new: lax.dynamic_update_slice_in_dim(old, new, slot, 1), bank, adapter)


def encode(model: Model, pool: Pool, batch: Batch, block: int, **executable_key: Any) -> tuple[list[KV], Pool]:
    """Return the batch's KV in arrays of `block` tokens, so that the cache can drop those that hold only padding."""
    kv, pool = ops.encode(model, pool, batch)
    # Without the barrier, XLA joins the layers and cuts the blocks in one kernel, which spills in a deep model.
    return _in_blocks(lax.optimization_barrier(kv), block), pool


def encode_by_hook(
    model: Model,
    encoder: TracedHook,
    preamble: list[StoredKV],
    from_host: tuple[Array, Array],
    block: int,
    preamble_tokens: int,
    **executable_key: Any,
) -> list[KV]:
    """Return what an encoder makes of a whole chunk, in blocks as `encode` does."""
    ids, length = from_host
    past = None
    if preamble_tokens:
        keys, values = (jnp.concatenate([kv[name] for kv in preamble], 1) for name in ("keys", "values"))
        past = KV(keys[:, :preamble_tokens], values[:, :preamble_tokens])
    kv = run_encoder(encoder, model, ids, length, past)
    padding = ((0, 0), (0, -len(ids) % block), (0, 0), (0, 0))
    return _in_blocks(KV(jnp.pad(kv.keys, padding), jnp.pad(kv.values, padding)), block)


def _in_blocks(kv: KV, block: int) -> list[KV]:
    block_count = kv.keys.shape[1] // block
    return list(map(KV, jnp.split(kv.keys, block_count, 1), jnp.split(kv.values, block_count, 1)))


def extend_key_range(kv: KV, key_range: KeyRange, rows: Array) -> KeyRange:
    """Extend a chunk's range of keys by the first `rows` of one block."""
    return quantizing.extend_key_range(key_range, kv, rows)


def quantize(kv: KV, key_range: KeyRange, from_host: tuple[()], dtype: str) -> StoredKV:
    """Convert one block to the dtype that the cache keeps."""
    return quantizing.quantize(kv, key_range, dtype)


def place(
    model: Model,
    pool: Pool,
    blocks: list[StoredKV],
    transforms: tuple[TracedHook, ...],
    from_host: tuple[Batch, Array, RowDetails | None],
    **executable_key: Any,
) -> tuple[None, Pool]:
    """Place cached blocks, through the transforms."""
    batch, digest, details = from_host
    return None, placing.place_blocks(model, pool, batch, blocks, model.dtype, digest, transforms, details)


def probe(
    model: Model, pool: Pool, from_host: tuple[Batch, Array, Array], layers: tuple[int, ...]
) -> tuple[Array, Pool]:
    """Run the questions, and return the weighted attention that each position gets from them.

    There are two sets of weights, for the whole question and for its ending, and their results add up.
    """
    batch, row_weights, head_weights = from_host  # [2, tokens] and [2, len(layers), heads]
    weights = (row_weights[:, None, :, None] * head_weights[:, :, None]).sum(0)
    queries, pool = ops.probe(model, pool, batch, layers)
    return ops.importance(model, pool, batch, queries, layers, weights), pool


def drift(model: Model, pool: Pool, batch: Batch) -> tuple[Array, Pool]:
    """Return how far placed tokens' keys and values move when they are recomputed, which CacheBlend selects by."""
    return probing.drift(model, pool, batch, DRIFT_LAYER)


def peak(
    model: Model, pool: Pool, from_host: tuple[Batch, Array], layers: tuple[int, ...], **executable_key: Any
) -> tuple[Array, Pool]:
    """Run the batch, and return the most attention that each position gets from the rows that count.

    The result is [sequences, layers, context]. Digests go by it, and so does a probe that takes the maximum.
    """
    batch, counts = from_host
    queries, pool = ops.probe(model, pool, batch, layers)
    return probing.peak_attention(model, pool, batch, queries, layers, counts).swapaxes(0, 1), pool
