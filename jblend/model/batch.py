"""The flat, ragged batch that every operation takes, and how the host builds one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Bool, Float, Int

from jblend import errors
from jblend.errors import JblendError
from jblend.model.pool import Pool
from jblend.model.weights import Model

Ints = Sequence[int] | np.ndarray
NO_ADAPTER = 2**30  # an adapter slot past the end of any bank


@dataclass(frozen=True)
class Run:
    """The tokens of one sequence in a batch.

    Attributes:
        ids: The token ids.
        positions: Each token's position in the sequence. They ascend, and may have gaps.
        pages: The sequence's page table: a page of the pool for every `page_size` positions. Where the layers'
            windows differ, it has a page for each of `pool.groups`, side by side.
        outputs: How many of the last tokens yield a hidden state.
    """

    ids: Ints
    positions: Ints
    pages: Ints
    outputs: int = 1


@struct.dataclass
class Batch:
    """Runs laid end to end, a row for each token, and padded to fixed shapes. `batch` makes one."""

    ids: Int[Array | np.ndarray, " tokens"]
    positions: Int[Array | np.ndarray, " tokens"]
    sequence_of_row: Int[Array | np.ndarray, " tokens"]  # padding rows come last, and point past `page_tables`
    page_tables: Int[Array | np.ndarray, "sequences width"]
    output_rows: Int[Array | np.ndarray, " outputs"]  # those that yield a hidden state; padding points past the last
    adapter_slots: Int[Array | np.ndarray, " sequences"]  # each sequence's LoRA adapter, or `NO_ADAPTER`
    decodes_only: bool = struct.field(pytree_node=False, default=False)  # a promise that each run is one token
    # Where a row goes through a layer without writing its KV there, and so attends to what its slot already holds.
    keeps_cached: Bool[Array | np.ndarray, "layers tokens"] | None = None
    # For each sequence, the power that the softmax's sum over its slots in `Pool.probe_mask` is raised to.
    attention_exponents: Float[Array | np.ndarray, " sequences"] | None = None


def batch(model: Model, pool: Pool, *runs: Run, size: int | None = None) -> Batch:
    """Check runs and lay them end to end. The check is on the host, since the device clamps a bad index silently.

    Args:
        model: The model that will compute them.
        pool: The pool that their pages are in.
        runs: One or more, each of another sequence.
        size: Pad to this many tokens. Each new shape compiles, so a fixed size reuses an executable.

    Returns:
        The batch that the other operations take.
    """
    if not runs:
        raise JblendError("a batch needs at least one run")
    for index, run in enumerate(runs):
        _check_run(f"run {index}", run, model, pool)
    tokens = sum(len(run.ids) for run in runs)
    if size is not None:
        tokens = errors.require_int("size", size, tokens)
    width = max(len(run.pages) for run in runs)
    return pad_batch(runs, tokens, sequences=len(runs), width=width, outputs=sum(run.outputs for run in runs))


def pad_batch(runs: Sequence[Run], tokens: int, sequences: int, width: int, outputs: int, adapters: Ints = ()) -> Batch:
    """Lay unchecked runs end to end, padded to these sizes. `width` is a page table's; `adapters` are bank slots."""
    ids, positions = np.zeros((2, tokens), np.int32)
    sequence_of_row = np.full(tokens, sequences, np.int32)
    page_tables = np.zeros((sequences, width), np.int32)
    output_rows: list[int] = []
    start = 0
    for index, run in enumerate(runs):
        stop = start + len(run.ids)
        ids[start:stop] = run.ids
        positions[start:stop] = run.positions
        sequence_of_row[start:stop] = index
        page_tables[index, : len(run.pages)] = run.pages[:width]
        output_rows += range(stop - run.outputs, stop)
        start = stop
    adapter_slots = padded(adapters, sequences, NO_ADAPTER)
    return Batch(ids, positions, sequence_of_row, page_tables, padded(output_rows, outputs, tokens), adapter_slots)


def padded(numbers: Ints, size: int, filler: int) -> Int[np.ndarray, " size"]:
    """Return the numbers as int32, with `filler` after them up to `size`."""
    array = np.empty(size, np.int32)
    array[: len(numbers)] = numbers
    array[len(numbers) :] = filler
    return array


def only_output_rows(batch: Batch) -> Batch:
    """Return the batch without the rows that yield no output."""

    def select(column: Array | np.ndarray, filler: int) -> Array:
        return jnp.asarray(column).at[batch.output_rows].get(mode="fill", fill_value=filler)

    return replace(
        batch,
        ids=select(batch.ids, 0),
        positions=select(batch.positions, 0),
        sequence_of_row=select(batch.sequence_of_row, len(batch.page_tables)),
        output_rows=jnp.arange(len(batch.output_rows)),
    )


def page_tables_by_group(batch: Batch, pool: Pool) -> Int[Array, "groups sequences columns"]:
    """Split the page tables, which have the pages of all groups of layers side by side, into one for each group."""
    side_by_side = jnp.asarray(batch.page_tables).reshape(len(batch.page_tables), -1, len(pool.groups))
    return jnp.moveaxis(side_by_side, 2, 0)


def kv_slots(batch: Batch, pool: Pool) -> Int[Array, "groups tokens"]:
    """Return where each row's KV lies in the pool, as page * page_size + offset.

    Padding gets a slot past the pool's end, since a scatter to -1 would write the last slot.
    """
    column, offset = jnp.divmod(batch.positions, pool.page_size)
    page_tables = page_tables_by_group(batch, pool)
    pages = page_tables.at[:, batch.sequence_of_row, column].get(mode="fill", fill_value=pool.pages)
    return pages * pool.page_size + offset[None]


def _check_run(name: str, run: Run, model: Model, pool: Pool) -> None:
    ids = errors.require_in_vocabulary(name, errors.require_token_ids(name, run.ids), model.config.vocabulary)
    positions = np.asarray(run.positions)
    pages = np.asarray(run.pages)
    if not ids or positions.shape != (len(ids),) or positions.dtype.kind not in "iu":
        raise JblendError(f"{name} needs at least one id, and a whole-numbered position for each")
    if pages.ndim != 1 or pages.dtype.kind not in "iu":
        raise errors.invalid_value(f"the pages of {name}", "a list of page numbers", run.pages)
    if len(pages) % len(pool.groups):
        raise JblendError(f"{name} needs its pages in sets of {len(pool.groups)}, one for each group of layers")
    if positions[0] < 0 or (positions[1:] <= positions[:-1]).any():
        raise JblendError(f"the positions of {name} must ascend, from 0 or later")
    room = min(len(pages) // len(pool.groups) * pool.page_size, model.config.context)
    if positions[-1] >= room:
        raise JblendError(f"{name} reaches position {positions[-1]:,}; its pages and the model hold {room:,} tokens")
    if pages.min() < 0 or pages.max() >= pool.pages or len(set(pages.tolist())) < len(pages):
        raise JblendError(f"the pages of {name} must differ, and lie from 0 to {pool.pages - 1}")
    if errors.require_int("outputs", run.outputs) > len(ids):
        raise JblendError(f"{name} asks for {run.outputs} outputs from {len(ids)} tokens")
