"""Run the programs on the pool, with work padded to buckets."""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jblend.backends import programs
from jblend.backends.bank import Bank
from jblend.backends.calls import Calls
from jblend.backends.executables import Executables
from jblend.config.buckets import Buckets
from jblend.config.limits import Limits
from jblend.host.interrupts import uninterrupted
from jblend.messages.plan import PageTable
from jblend.messages.request import Adapter
from jblend.model.batch import Batch, Run, pad_batch
from jblend.model.pool import new_pool
from jblend.model.weights import Model
from jblend.ops.chunks import KV
from jblend.ops.quantizing import BY_TOKEN, StoredKV
from jblend.profiles import Learned, even_heads

COPIED_AT_ONCE = 4
Adapters = Sequence[Adapter | None]  # one for each run


class Runner:
    """Each method is one executable on one ladder, and does not wait for the device.

    `size` asks for a bucket larger than the work needs, as warm-up does with no work at all.
    """

    def __init__(self, bank: Bank, limits: Limits, executables: Executables) -> None:
        self.bank, self.limits, self.executables = bank, limits, executables
        self.pool = new_pool(bank.model, limits.pages + limits.scratch_pages, limits.page_size)
        self.calls = Calls(limits)
        self._corrections: WeakKeyDictionary[Learned, jax.Array] = WeakKeyDictionary()
        self.width = self._width_for(limits.context)
        # A chunk is encoded behind the preamble, and digested twice over. The scratch pages hold what that adds.
        self._encoding_width = self._width_for(limits.context + limits.slots_in(limits.scratch_pages))

    @property
    def model(self) -> Model:
        return self.bank.model

    def __str__(self) -> str:
        count, limits = self.model.parallel.devices, self.limits
        devices = f"{count} x " * (count > 1) + self.model.norm.addressable_shards[0].device.device_kind
        return (
            f"{self.model.config.layers} layers in {self.model.norm.dtype} on {devices}, "
            f"{self.model.kernels.name} attention, {limits.pages:,} pages of {limits.page_size}"
        )

    def copy(self, moves: Sequence[tuple[int, int]]) -> None:
        """At most `COPIED_AT_ONCE` pages."""
        padded = np.array([*moves, *[(self.pool.pages,) * 2] * (COPIED_AT_ONCE - len(moves))], np.int32)
        self._run(programs.copy, COPIED_AT_ONCE, padded)

    def encode(self, runs: Sequence[Run], adapters: Adapters = (), size: int = 0) -> list[KV]:
        """The KV in blocks, without those that hold only padding."""
        batch = self._pack(runs, adapters, self.calls.encodes, size, self._encoding_width)
        blocks = self._run(programs.encode, len(batch.ids), batch, block=self.calls.block)
        return blocks[: self.calls.blocks(_rows(runs) or size)]

    def quantize(self, blocks: Sequence[KV], tokens: int, dtype: str | None) -> list[StoredKV]:
        """The KV of one chunk of so many tokens, as it is kept. With no `dtype`, as it is."""
        if dtype in (None, self.model.norm.dtype.name):
            return [{"keys": each.keys, "values": each.values} for each in blocks]
        get, config, size = self.executables.get, self.model.config, self.calls.block
        nothing = np.array([np.inf, -np.inf], np.float32).reshape(2, 1, 1, 1, 1)
        extent = self.model.parallel.put_kv(np.tile(nothing, (config.layers, 1, config.kv_heads, config.head_dim)), 3)
        for index, kv in enumerate(blocks) if dtype == "int8" else ():
            extent = get(programs.widen, size, (kv, extent), np.array(tokens - index * size, np.int32))()
        packed = [get(programs.quantize, size, (kv, extent), (), dtype=dtype)() for kv in blocks]
        shared = {name: each for name, each in packed[0].items() if name not in BY_TOKEN}
        return [each | shared for each in packed]

    def place(
        self,
        blocks: Sequence[StoredKV],
        positions: Int[np.ndarray, " tokens"],
        pages: PageTable,
        digest: Bool[np.ndarray, "layers tokens"] | bool = True,
        learned: Learned | None = None,
        features: Float[np.ndarray, "tokens features"] | float = 0,
    ) -> None:
        """Write up to `blocks_at_once` blocks into one sequence's pages. A position of -1 marks a row of padding."""
        count, rows, keys = self.calls.blocks_at_once, len(positions), blocks[0]["keys"]
        size = count * self.calls.block
        no_ids = np.zeros(rows, np.int32)
        batch = pad_batch([Run(no_ids, positions.clip(0), pages, 0)], size, 1, self._encoding_width, 0)
        batch.sequences[:rows] = np.where(positions < 0, len(batch.tables), 0)  # as `Batch` marks padding
        shown = np.zeros((len(keys), size), bool)
        shown[:, :rows] = digest
        table, padded = None, None
        if learned:
            if learned not in self._corrections:
                correction = learned.correction.astype(self.model.norm.dtype)
                self._corrections[learned] = self.model.parallel.put_kv(correction, 3)
            table, padded = self._corrections[learned], np.zeros((size, len(learned.staleness)), np.float32)
            padded[:rows] = features
        filled = [*blocks, *[blocks[0]] * (count - len(blocks))]
        self._run(
            programs.place, size, (batch, shown, padded), filled, table, dtype=keys.dtype, corrected=bool(learned)
        )

    def probe(
        self,
        runs: Sequence[Run],
        weights: np.ndarray,
        layers: tuple[int, ...],
        learned: Learned | None = None,
        adapters: Adapters = (),
        size: int = 0,
    ) -> jax.Array:
        """The attention paid to each position of each run's sequence. `weights` sum the rows, and then their ending."""
        batch = self._pack(runs, adapters, self.calls.probes, size, self.width, self.calls.probes_at_once)
        weights = np.pad(weights.astype(np.float32), ((0, 0), (0, len(batch.ids) - weights.shape[1])))
        heads = learned.heads if learned else even_heads(len(layers), self.model.config.heads)
        return self._run(programs.probe, len(batch.ids), (batch, weights, heads.astype(np.float32)), layers=layers)

    def digest(self, runs: Sequence[Run], adapters: Adapters = (), size: int = 0) -> jax.Array:
        """By layer and position, the most attention paid by a later row."""
        batch = self._pack(runs, adapters, self.calls.passes, size, self._encoding_width)
        return self._run(programs.digest, len(batch.ids), batch)

    def drift(self, runs: Sequence[Run], adapters: Adapters = (), size: int = 0) -> jax.Array:
        batch = self._pack(runs, adapters, self.calls.passes, size, self.width)
        return self._run(programs.drift, len(batch.ids), batch)

    def _run(self, program: Callable[..., Any], size: int, host: Any, *resident: Any, **static: Any) -> Any:
        """Call a program that takes the model and the pool, and keep the pool that it returns."""
        call = self.executables.get(program, size, (self.model, self.pool, *resident), host, **static)
        with uninterrupted():  # the call consumes the old pool
            result, self.pool = call()
        return result

    def _pack(
        self, runs: Sequence[Run], adapters: Adapters, buckets: Buckets, size: int, width: int, sequences: int = 1
    ) -> Batch:
        size = self.calls.pad(buckets, _rows(runs), size)
        return pad_batch(runs, size, sequences, width, 0, self.bank.slots(adapters))

    def _width_for(self, tokens: int) -> int:
        """The entries of a page table for a sequence of up to so many tokens."""
        width = self.limits.pages_for(min(tokens, self.limits.model_context))
        if all(each.size for each in self.limits.windows):
            return width
        return min(width, self.pool.pages * self.limits.groups)  # no sequence can then be longer than the pool


def _rows(runs: Sequence[Run]) -> int:
    return sum(len(run.ids) for run in runs)
