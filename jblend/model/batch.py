"""The flat, ragged batch that every operation takes, and how the host builds one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Int

from jblend import errors
from jblend.errors import JblendError
from jblend.model.pool import Pool
from jblend.model.weights import Model

Numbers = Sequence[int] | np.ndarray
NO_ADAPTER = 2**30  # a slot past the end of any bank


@dataclass(frozen=True)
class Run:
    """Some tokens of one sequence at ascending positions, its page table, and how many last rows yield an output."""

    ids: Numbers
    positions: Numbers
    pages: Numbers
    outputs: int = 1


@struct.dataclass
class Batch:
    """Runs laid end to end. Padding rows come last, and their sequence is past the end of `tables`.

    Padding in `outputs` is a row past the last.
    """

    ids: Int[Array | np.ndarray, " tokens"]
    positions: Int[Array | np.ndarray, " tokens"]
    sequences: Int[Array | np.ndarray, " tokens"]
    tables: Int[Array | np.ndarray, "sequences width"]
    outputs: Int[Array | np.ndarray, " outputs"]
    adapters: Int[Array | np.ndarray, " sequences"]  # slots in the model's bank
    decodes_only: bool = struct.field(pytree_node=False, default=False)  # a promise that each run is one token


def only_outputs(batch: Batch) -> Batch:
    """A batch of just the output rows."""
    pick = lambda column, filler: jnp.asarray(column).at[batch.outputs].get(mode="fill", fill_value=filler)
    return replace(
        batch,
        ids=pick(batch.ids, 0),
        positions=pick(batch.positions, 0),
        sequences=pick(batch.sequences, len(batch.tables)),
        outputs=jnp.arange(len(batch.outputs)),
    )


def tables(batch: Batch, pool: Pool) -> Int[Array, "groups sequences columns"]:
    """A run's table has the pages of every group of layers side by side."""
    return jnp.moveaxis(jnp.asarray(batch.tables).reshape(len(batch.tables), -1, len(pool.groups)), 2, 0)


def slots(batch: Batch, pool: Pool) -> Int[Array, "groups tokens"]:
    """Each row's slot. Padding gets one past the pool's end, since a scatter to -1 would write the last slot."""
    column, offset = jnp.divmod(batch.positions, pool.page_size)
    pages = tables(batch, pool).at[:, batch.sequences, column].get(mode="fill", fill_value=pool.pages)
    return pages * pool.page_size + offset[None]


def pad_batch(
    runs: Sequence[Run], tokens: int, sequences: int, width: int, outputs: int, adapters: Numbers = ()
) -> Batch:
    """Pad trusted runs to the given sizes."""
    ids, positions = np.zeros((2, tokens), np.int32)
    owners, tables = np.full(tokens, sequences, np.int32), np.zeros((sequences, width), np.int32)
    wanted: list[int] = []
    stop = 0
    for index, run in enumerate(runs):
        start, stop = stop, stop + len(run.ids)
        ids[start:stop], positions[start:stop], owners[start:stop] = run.ids, run.positions, index
        tables[index, : len(run.pages)] = run.pages[:width]
        wanted += range(stop - run.outputs, stop)
    return Batch(
        ids, positions, owners, tables, padded(wanted, outputs, tokens), padded(adapters, sequences, NO_ADAPTER)
    )


def padded(numbers: Numbers, size: int, filler: int) -> Int[np.ndarray, " size"]:
    array = np.empty(size, np.int32)
    array[: len(numbers)] = numbers
    array[len(numbers) :] = filler
    return array


def batch(model: Model, pool: Pool, *runs: Run, size: int | None = None) -> Batch:
    """Check runs on the host, where a bad index can still raise, and pad them to `size` rows."""
    if not runs:
        raise JblendError("a batch needs at least one run")
    for index, run in enumerate(runs):
        name = f"run {index}"
        ids = errors.require_in_vocabulary(name, errors.require_token_ids(name, run.ids), model.config.vocabulary)
        positions, pages = np.asarray(run.positions), np.asarray(run.pages)
        if not ids or positions.shape != (len(ids),) or positions.dtype.kind not in "iu":
            raise JblendError(f"{name} needs at least one id, and a whole-numbered position for each")
        if pages.ndim != 1 or pages.dtype.kind not in "iu":
            raise errors.invalid_value(f"the pages of {name}", "a list of page numbers", run.pages)
        if len(pages) % len(pool.groups):
            raise JblendError(f"{name} needs its pages in sets of {len(pool.groups)}, one for each group of layers")
        if positions[0] < 0 or (positions[1:] <= positions[:-1]).any():
            raise JblendError(f"the positions of {name} must ascend, from 0 or later")
        if positions[-1] >= (room := min(len(pages) // len(pool.groups) * pool.page_size, model.config.context)):
            raise JblendError(
                f"{name} reaches position {positions[-1]:,}; its pages and the model hold {room:,} tokens"
            )
        if pages.min() < 0 or pages.max() >= pool.pages or len(set(pages.tolist())) < len(pages):
            raise JblendError(f"the pages of {name} must differ, and lie from 0 to {pool.pages - 1}")
        if errors.require_int("outputs", run.outputs) > len(ids):
            raise JblendError(f"{name} asks for {run.outputs} outputs from {len(ids)} tokens")
    tokens = sum(len(run.ids) for run in runs)
    tokens = tokens if size is None else errors.require_int("size", size, tokens)
    return pad_batch(runs, tokens, len(runs), max(len(run.pages) for run in runs), sum(run.outputs for run in runs))
