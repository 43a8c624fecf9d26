"""Hold the model and the KV pool, and launch the programs on them, with work padded to buckets."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jblend.backends import programs
from jblend.backends.bank import AdapterBank, with_encoding_adapter
from jblend.backends.calls import Bucketing
from jblend.backends.executables import Executables
from jblend.backends.hooks import HookRunner
from jblend.config.buckets import Buckets
from jblend.config.limits import Limits
from jblend.hooks import Encoder
from jblend.host.interrupts import uninterrupted
from jblend.messages.plan import PageTable
from jblend.messages.request import Adapter, Edit
from jblend.model.batch import Batch, Run, pad_batch, padded
from jblend.model.pool import Pool, new_pool
from jblend.model.weights import Model
from jblend.ops.chunks import KV
from jblend.ops.placing import RowDetails
from jblend.ops.quantizing import PER_TOKEN_ARRAYS, StoredKV
from jblend.profiles import EncodingAdapter, even_heads
from jblend.text.prompt import TokenIds

COPIED_AT_ONCE = 4  # pages, in one call
Adapters = Sequence[Adapter | None]  # one for each run


class PlacedRows(NamedTuple):
    """The rows of some blocks of cached KV, and where they go. A position of -1 marks a row of padding."""

    positions: Int[np.ndarray, " tokens"]
    ids: Int[np.ndarray, " tokens"]
    chunk: Int[np.ndarray, " tokens"]
    offset_in_chunk: Int[np.ndarray, " tokens"]
    in_digest: Bool[np.ndarray, "tokens layers"]  # whether probes will see it


class Runner:
    """Owns the pool. Each method launches the program of its name, and does not wait; `StepRunner` launches steps.

    `min_bucket` asks for a bucket larger than the work needs, as warm-up does with no work at all.
    It allocates the pool, unless it is given one: compiling for a card that is not there takes only its shapes.
    """

    def __init__(self, bank: AdapterBank, limits: Limits, executables: Executables, pool: Pool | None = None) -> None:
        self.bank = bank
        self.limits = limits
        self.executables = executables
        self.pool = pool or new_pool(bank.model, limits.pages + limits.scratch_pages, limits.page_size)
        # For placing and sampling, which run no layer: a call takes time for each array that it is given.
        self.model_without_layers = replace(bank.model, layers=())
        # Without the LoRA bank, which this would keep in memory after an adapter's load has replaced it.
        without_adapters = replace(bank.model, layers=tuple(replace(layer, bank={}) for layer in bank.model.layers))
        self._with_encoding_adapter = lru_cache(1)(partial(with_encoding_adapter, without_adapters))
        self.bucketing = Bucketing(limits)
        self.hooks = HookRunner(bank.model, self.bucketing)
        self.table_width = self._table_width_for(limits.context)
        # A chunk is encoded behind the preamble, and digested before the instruction. The scratch pages hold those.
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

    def encode(
        self,
        runs: Sequence[Run],
        adapters: Adapters = (),
        min_bucket: int = 0,
        encoding_adapter: EncodingAdapter | None = None,
    ) -> list[KV]:
        """Return the runs' KV in blocks, without those that hold only padding."""
        batch = self._make_batch(runs, adapters, self.bucketing.encodes, min_bucket, self._chunk_table_width)
        model = self.model
        static = {"block": self.bucketing.block}
        if encoding_adapter:
            model = self._with_encoding_adapter(encoding_adapter)
            batch = replace(batch, adapter_slots=np.zeros_like(batch.adapter_slots))
            static["encoding_rank"] = encoding_adapter.rank
        call = self.executables.get(programs.encode, len(batch.ids), (model, self.pool), batch, **static)
        blocks = self._keep_pool(call)
        return blocks[: self.bucketing.blocks(_token_count(runs) or min_bucket)]

    def encode_by_hook(
        self, encoder: Encoder, ids: TokenIds, preamble: Sequence[StoredKV], preamble_tokens: int, min_bucket: int = 0
    ) -> list[KV]:
        """Return what an encoder makes of a whole chunk, as `encode` does. It needs no pages."""
        bucket = self.bucketing.whole_chunk(max(len(ids), min_bucket), preamble_tokens)
        hook = self.hooks.on_device(encoder)
        on_device = (self.model, hook, list(preamble))
        from_host = (padded(ids, bucket, 0), np.array(len(ids), np.int32))
        static = {"block": self.bucketing.block, "preamble_tokens": preamble_tokens, "skeleton": hook.skeleton}
        blocks = self.executables.get(programs.encode_by_hook, bucket, on_device, from_host, **static)()
        return blocks[: self.bucketing.blocks(len(ids))]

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

    def place(self, blocks: Sequence[StoredKV], rows: PlacedRows, pages: PageTable, edits: Sequence[Edit] = ()) -> None:
        """Write up to `blocks_at_once` blocks into one sequence's pages, through the transforms of `edits`."""
        block_count = self.bucketing.blocks_at_once
        bucket = block_count * self.bucketing.block
        run = Run(rows.ids, rows.positions.clip(0), pages, outputs=0)
        batch = pad_batch([run], tokens=bucket, sequences=1, width=self._chunk_table_width, outputs=0)
        is_padding = rows.positions < 0
        batch.sequence_of_row[: len(is_padding)] = np.where(is_padding, len(batch.page_tables), 0)

        details = None
        if edits:
            features = tuple(None if edit.features is None else pad_rows(edit.features, bucket) for edit in edits)
            details = RowDetails(padded(rows.chunk, bucket, 0), padded(rows.offset_in_chunk, bucket, 0), features)
        transforms = tuple(self.hooks.on_device(edit.transform) for edit in edits)
        kinds = tuple((edit.transform._skeleton, edit.feature_count) for edit in edits)
        padded_blocks = [*blocks, *[blocks[0]] * (block_count - len(blocks))]
        from_host = (batch, pad_rows(rows.in_digest, bucket).T, details)
        dtype = blocks[0]["keys"].dtype
        on_device = (self.model_without_layers, self.pool, padded_blocks, transforms)
        self._keep_pool(self.executables.get(programs.place, bucket, on_device, from_host, dtype=dtype, kinds=kinds))

    def probe(
        self,
        runs: Sequence[Run],
        row_weights: Float[np.ndarray, "2 tokens"],
        layers: tuple[int, ...],
        head_weights: Float[np.ndarray, "2 layers heads"] | None = None,
        takes_max: bool = False,
        adapters: Adapters = (),
        min_bucket: int = 0,
    ) -> Float[jax.Array, "sequences *layers context"]:
        """Return the attention that each run pays to its sequence. `row_weights` are `Probe.weights`, end to end."""
        sequences = self.bucketing.probes_per_call
        batch = self._make_batch(runs, adapters, self.bucketing.probes, min_bucket, self.table_width, sequences)
        row_weights = np.pad(row_weights.astype(np.float32), ((0, 0), (0, len(batch.ids) - row_weights.shape[1])))
        if takes_max:
            return self._launch(programs.peak, len(batch.ids), (batch, row_weights[0] > 0), layers=layers)
        if head_weights is None:
            head_weights = even_heads(len(layers), self.model.config.heads)
        from_host = (batch, row_weights, head_weights.astype(np.float32))
        return self._launch(programs.probe, len(batch.ids), from_host, layers=layers)

    def digest(
        self, runs: Sequence[Run], first_query: int = 0, adapters: Adapters = (), min_bucket: int = 0
    ) -> Float[jax.Array, "1 layers context"]:
        """Return, by layer and position, the most attention that a row pays from the position `first_query` on."""
        batch = self._make_batch(runs, adapters, self.bucketing.passes, min_bucket, self._chunk_table_width)
        layers = tuple(range(self.model.config.layers))
        from_host = (batch, batch.positions >= first_query)
        return self._launch(programs.peak, len(batch.ids), from_host, layers=layers, of_one_chunk=True)

    def drift(self, runs: Sequence[Run], adapters: Adapters = (), min_bucket: int = 0) -> jax.Array:
        """Return how far each row's keys and values move when recomputed, as [2, bucket]."""
        batch = self._make_batch(runs, adapters, self.bucketing.passes, min_bucket, self.table_width)
        return self._launch(programs.drift, len(batch.ids), batch)

    def _launch(self, program: Callable[..., Any], bucket: int, from_host: Any, **static: Any) -> Any:
        """Call a program that takes the model and the pool."""
        return self._keep_pool(self.executables.get(program, bucket, (self.model, self.pool), from_host, **static))

    def _keep_pool(self, call: Callable[[], tuple[Any, Pool]]) -> Any:
        """Make the call, keep the pool that it returns, and return the rest."""
        with uninterrupted():  # the call consumes the old pool
            result, self.pool = call()
        return result

    def _make_batch(
        self, runs: Sequence[Run], adapters: Adapters, buckets: Buckets, min_bucket: int, width: int, sequences: int = 1
    ) -> Batch:
        bucket = self.bucketing.pad(buckets, _token_count(runs), min_bucket)
        return pad_batch(runs, bucket, sequences, width, outputs=0, adapters=self.bank.ensure_loaded(adapters))

    def _table_width_for(self, tokens: int) -> int:
        """Return how many entries a page table needs for a sequence of up to this many tokens."""
        width = self.limits.pages_for(min(tokens, self.limits.model_context))
        if all(window.size for window in self.limits.windows):
            return width
        # Some layer keeps every token, so no sequence can be longer than the pool.
        return min(width, self.pool.pages * self.limits.num_layer_groups)


def pad_rows(rows: np.ndarray, size: int, filler: int = 0) -> np.ndarray:
    """Pad the first axis to `size`."""
    return np.concatenate([rows, np.full((size - len(rows), *rows.shape[1:]), filler, rows.dtype)])


def _token_count(runs: Sequence[Run]) -> int:
    return sum(len(run.ids) for run in runs)
