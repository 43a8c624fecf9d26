"""Hold the model and the KV pool, and launch the programs on them, with work padded to buckets."""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jblend.backends import programs
from jblend.backends.bank import AdapterBank
from jblend.backends.calls import Bucketing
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
from jblend.ops.quantizing import PER_TOKEN_ARRAYS, StoredKV
from jblend.profiles import Learned, even_heads

COPIED_AT_ONCE = 4  # pages, in one call
Adapters = Sequence[Adapter | None]  # one for each run


class Runner:
    """Owns the pool. Each method launches the program of its name, and does not wait; `StepRunner` launches steps.

    `min_bucket` asks for a bucket larger than the work needs, as warm-up does with no work at all.
    """

    def __init__(self, bank: AdapterBank, limits: Limits, executables: Executables) -> None:
        self.bank = bank
        self.limits = limits
        self.executables = executables
        self.pool = new_pool(bank.model, limits.pages + limits.scratch_pages, limits.page_size)
        self.bucketing = Bucketing(limits)
        self._uploaded_corrections: WeakKeyDictionary[Learned, jax.Array] = WeakKeyDictionary()
        self.table_width = self._table_width_for(limits.context)
        # A chunk is encoded behind the preamble, and digested twice over. The scratch pages hold what that adds.
        self._chunk_table_width = self._table_width_for(limits.context + limits.slots_in(limits.scratch_pages))

    @property
    def model(self) -> Model:
        """The model with its current adapters. Loading an adapter replaces it, so do not keep it."""
        return self.bank.model

    def __str__(self) -> str:
        model = self.model
        devices = model.norm.addressable_shards[0].device.device_kind
        if model.parallel.devices > 1:
            devices = f"{model.parallel.devices} x {devices}"
        return (
            f"{model.config.layers} layers in {model.dtype} on {devices}, "
            f"{model.kernels.name} attention, {self.limits.pages:,} pages of {self.limits.page_size}"
        )

    def copy_pages(self, page_pairs: Sequence[tuple[int, int]]) -> None:
        """Copy each pair's first page to its second, for up to `COPIED_AT_ONCE` pairs."""
        padding = [(self.pool.pages, self.pool.pages)] * (COPIED_AT_ONCE - len(page_pairs))
        self._launch(programs.copy, COPIED_AT_ONCE, np.array([*page_pairs, *padding], np.int32))

    def encode(self, runs: Sequence[Run], adapters: Adapters = (), min_bucket: int = 0) -> list[KV]:
        """Return the runs' KV in blocks, without those that hold only padding."""
        batch = self._make_batch(runs, adapters, self.bucketing.encodes, min_bucket, self._chunk_table_width)
        blocks = self._launch(programs.encode, len(batch.ids), batch, block=self.bucketing.block)
        return blocks[: self.bucketing.blocks(_token_count(runs) or min_bucket)]

    def quantize(self, blocks: Sequence[KV], tokens: int, dtype: str | None) -> list[StoredKV]:
        """Convert the blocks of one chunk, which has `tokens` tokens, to `dtype`. None leaves them in the model's."""
        if dtype in (None, self.model.dtype.name):
            return [{"keys": kv.keys, "values": kv.values} for kv in blocks]
        config = self.model.config
        block_size = self.bucketing.block
        empty_range = np.array([np.inf, -np.inf], np.float32).reshape(2, 1, 1, 1, 1)
        empty_range = np.tile(empty_range, (config.layers, 1, config.kv_heads, config.head_dim))
        key_range = self.model.parallel.device_put_kv(empty_range, head_axis=3)
        if dtype == "int8":
            for index, kv in enumerate(blocks):
                tokens_left = np.array(tokens - index * block_size, np.int32)
                key_range = self.executables.get(programs.extend_key_range, block_size, (kv, key_range), tokens_left)()
        stored = [
            self.executables.get(programs.quantize, block_size, (kv, key_range), (), dtype=dtype)() for kv in blocks
        ]
        chunk_scales = {name: array for name, array in stored[0].items() if name not in PER_TOKEN_ARRAYS}
        return [block | chunk_scales for block in stored]  # equal in all blocks, so one copy is kept

    def place(
        self,
        blocks: Sequence[StoredKV],
        positions: Int[np.ndarray, " tokens"],
        pages: PageTable,
        in_digest: Bool[np.ndarray, "layers tokens"] | bool = True,
        learned: Learned | None = None,
        features: Float[np.ndarray, "tokens features"] | float = 0,
    ) -> None:
        """Write up to `blocks_at_once` blocks into one sequence's pages. A position of -1 marks a row of padding.

        Probes will see the tokens where `in_digest` is true. With `learned`, its correction is added, by `features`.
        """
        block_count = self.bucketing.blocks_at_once
        bucket = block_count * self.bucketing.block
        rows = len(positions)
        keys = blocks[0]["keys"]
        run = Run(np.zeros(rows, np.int32), positions.clip(0), pages, outputs=0)  # placing reads no ids
        batch = pad_batch([run], tokens=bucket, sequences=1, width=self._chunk_table_width, outputs=0)
        batch.sequence_of_row[:rows] = np.where(positions < 0, len(batch.page_tables), 0)  # as `Batch` marks padding
        padded_digest = np.zeros((len(keys), bucket), bool)
        padded_digest[:, :rows] = in_digest

        correction = None
        padded_features = None
        if learned:
            correction = self._correction_on_device(learned)
            padded_features = np.zeros((bucket, len(learned.staleness)), np.float32)
            padded_features[:rows] = features
        padded_blocks = [*blocks, *[blocks[0]] * (block_count - len(blocks))]
        from_host = (batch, padded_digest, padded_features)
        self._launch(
            programs.place, bucket, from_host, padded_blocks, correction, dtype=keys.dtype, corrected=bool(learned)
        )

    def probe(
        self,
        runs: Sequence[Run],
        row_weights: Float[np.ndarray, "2 tokens"],
        layers: tuple[int, ...],
        learned: Learned | None = None,
        adapters: Adapters = (),
        min_bucket: int = 0,
    ) -> Float[jax.Array, "sequences context"]:
        """Return the attention that each run pays to its sequence. `row_weights` are `Probe.weights`, end to end."""
        sequences = self.bucketing.probes_per_call
        batch = self._make_batch(runs, adapters, self.bucketing.probes, min_bucket, self.table_width, sequences)
        row_weights = np.pad(row_weights.astype(np.float32), ((0, 0), (0, len(batch.ids) - row_weights.shape[1])))
        head_weights = learned.heads if learned else even_heads(len(layers), self.model.config.heads)
        from_host = (batch, row_weights, head_weights.astype(np.float32))
        return self._launch(programs.probe, len(batch.ids), from_host, layers=layers)

    def digest(self, runs: Sequence[Run], adapters: Adapters = (), min_bucket: int = 0) -> jax.Array:
        """Return, by layer and position, the most attention that a later row pays."""
        batch = self._make_batch(runs, adapters, self.bucketing.passes, min_bucket, self._chunk_table_width)
        return self._launch(programs.digest, len(batch.ids), batch)

    def drift(self, runs: Sequence[Run], adapters: Adapters = (), min_bucket: int = 0) -> jax.Array:
        """Return how far each row's keys and values move when recomputed, as [2, bucket]."""
        batch = self._make_batch(runs, adapters, self.bucketing.passes, min_bucket, self.table_width)
        return self._launch(programs.drift, len(batch.ids), batch)

    def _launch(self, program: Callable[..., Any], bucket: int, from_host: Any, *on_device: Any, **static: Any) -> Any:
        """Call a program that takes the model and the pool, keep the pool that it returns, and return the rest."""
        call = self.executables.get(program, bucket, (self.model, self.pool, *on_device), from_host, **static)
        with uninterrupted():  # the call consumes the old pool
            result, self.pool = call()
        return result

    def _make_batch(
        self, runs: Sequence[Run], adapters: Adapters, buckets: Buckets, min_bucket: int, width: int, sequences: int = 1
    ) -> Batch:
        bucket = self.bucketing.pad(buckets, _token_count(runs), min_bucket)
        return pad_batch(runs, bucket, sequences, width, outputs=0, adapters=self.bank.ensure_loaded(adapters))

    def _correction_on_device(self, learned: Learned) -> jax.Array:
        if learned not in self._uploaded_corrections:
            correction = learned.correction.astype(self.model.dtype)
            self._uploaded_corrections[learned] = self.model.parallel.device_put_kv(correction, head_axis=3)
        return self._uploaded_corrections[learned]

    def _table_width_for(self, tokens: int) -> int:
        """Return how many entries a page table needs for a sequence of up to this many tokens."""
        width = self.limits.pages_for(min(tokens, self.limits.model_context))
        if all(window.size for window in self.limits.windows):
            return width
        # Some layer keeps every token, so no sequence can be longer than the pool.
        return min(width, self.pool.pages * self.limits.num_layer_groups)


def _token_count(runs: Sequence[Run]) -> int:
    return sum(len(run.ids) for run in runs)
