"""The device's work on chunks: encode and digest them, place them in prompts, and move them to and from the host."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import cast

import jax
import numpy as np
from jaxtyping import Float, Int

from jblend.backends.jax_settings import default_numerics
from jblend.backends.runner import PlacedRows, Runner, pad_rows
from jblend.messages.plan import Build, PageTable, Placement
from jblend.messages.request import Adapter, Chunk, Edit
from jblend.model.batch import Run
from jblend.ops.chunks import KV
from jblend.ops.quantizing import PER_TOKEN_ARRAYS, StoredKV
from jblend.store.keys import DIGEST_OPENING
from jblend.store.memory import CacheEntry
from jblend.text.prompt import TokenIds

log = logging.getLogger(__name__)

ALIGNMENT_BYTES = 64  # on a CPU, JAX takes a host array without a copy if it starts on a multiple of this
MAX_PREAMBLES = 8  # whose KV is kept, beside one for each adapter


@dataclass(frozen=True)
class EncodedChunk:
    """A chunk's KV on the device, in blocks of one size. The last is padded. Scales for the whole chunk are shared."""

    blocks: Sequence[StoredKV]

    @cached_property
    def nbytes(self) -> int:
        arrays = self.blocks[0].items()
        return sum(array.nbytes * (len(self.blocks) if name in PER_TOKEN_ARRAYS else 1) for name, array in arrays)


class ChunkRunner:
    """Cuts the work on a chunk into calls of the `Runner`.

    Each chunk is encoded alone, so that not even its rounding depends on the request that brought it. Its KV is
    rounded to `cache_dtype` at once, so a fresh chunk has the very bytes of a stored one.
    """

    def __init__(self, runner: Runner, instruction: TokenIds, cache_dtype: str | None) -> None:
        self._runner = runner
        self._bucketing = runner.bucketing
        self._instruction = instruction
        self.cache_dtype = cache_dtype
        # By ids and adapter key. The least recently used comes first.
        self._preambles: dict[tuple[TokenIds, bytes | None], list[StoredKV]] = {}

    def preamble_kv(self, ids: TokenIds, adapter: Adapter | None = None) -> list[StoredKV]:
        """Return a preamble's KV. The first time, encode it in the scratch pages, and forget unloaded adapters'."""
        runner = self._runner
        key = (ids, adapter.key if adapter else None)
        if key not in self._preambles:
            scratch_pages = np.arange(runner.limits.pages, runner.pool.pages)
            runs = (_run_of(ids, rows, 0, scratch_pages) for rows in self._bucketing.encodes.pieces(len(ids)))
            kv = [block for run in runs for block in runner.encode([run], [adapter])]
            loaded_keys = {None, *runner.bank.slot_by_key}
            still_useful = {other: blocks for other, blocks in self._preambles.items() if other[1] in loaded_keys}
            most_recent = list(still_useful.items())[1 - MAX_PREAMBLES - runner.limits.max_adapters :]
            self._preambles = dict(most_recent) | {key: runner.quantize(kv, len(ids), dtype=None)}
        self._preambles[key] = self._preambles.pop(key)
        return self._preambles[key]

    def encode(self, build: Build) -> list[list[KV]]:
        """Launch a build's calls, each of which gives blocks of KV. The first places the preamble before the chunk."""
        chunk = build.chunk
        if not build.earlier_outputs:
            log.info("encoding a document of %d tokens", len(chunk.ids))
            preamble = self.preamble_kv(chunk.preamble, chunk.adapter)[: self._bucketing.blocks(chunk.preamble_length)]
            if chunk.encoder:
                return [self._runner.encode_by_hook(chunk.encoder, chunk.ids, preamble, chunk.preamble_length)]
            self._place_blocks(preamble, self.rows_of(chunk.preamble[: chunk.preamble_length]), build.pages)
        context_size = len(chunk.context)
        blocks_by_call = []
        for call in build.calls:
            rows = range(call.rows.start + context_size, call.rows.stop + context_size)
            run = _run_of(chunk.context + chunk.ids, rows, chunk.preamble_length, build.pages)
            blocks = self._runner.encode([run], [chunk.adapter], encoding_adapter=chunk.encoding_adapter)
            blocks_by_call.append(blocks if call.rows.start >= 0 else [])  # the context's KV is not kept
        return blocks_by_call

    def join_encoded(self, chunk: Chunk, blocks_by_call: Sequence[list[KV]]) -> EncodedChunk:
        """Make the cache's entry from what all of a chunk's calls of `encode` gave."""
        blocks = [block for blocks in blocks_by_call for block in blocks]
        return EncodedChunk(self._runner.quantize(blocks, len(chunk.ids), self.cache_dtype))

    def digest(self, build: Build) -> list[jax.Array]:
        """Launch a build's calls of the digest pass, which runs a piece of the chunk and then the instruction.

        Each gives the peak attention that the instruction pays, which `rank_tokens` takes once it is downloaded.
        """
        chunk = build.chunk
        if not build.earlier_outputs:
            log.info("digesting a document of %d tokens", len(chunk.ids))
        peaks = []
        for call in build.calls:
            piece = chunk.ids[call.piece.start : call.piece.stop]
            run = _run_of(piece + self._instruction, call.rows, 0, build.pages)
            # A model without a tokenizer has no instruction, and the piece's last token stands in.
            first_query = len(piece) if self._instruction else len(piece) - 1
            peaks.append(self._runner.digest([run], first_query, [chunk.adapter]))
        return peaks

    def rank_tokens(self, chunk: Chunk, peak_by_call: Sequence[np.ndarray]) -> Int[np.ndarray, "layers tokens"]:
        """Return each token's rank in each layer, by peak attention. A digest of n tokens holds the ranks below n."""
        calls = self._runner.limits.build_calls(len(chunk.ids), is_digest=True)
        scores = np.full((self._runner.model.config.layers, len(chunk.ids)), -np.inf, np.float32)
        for (piece, _), peak in zip(calls, peak_by_call, strict=True):
            of_piece = scores[:, piece.start : piece.stop]
            np.maximum(of_piece, peak[0, :, : len(piece)], out=of_piece)
        scores[:, :DIGEST_OPENING] = np.inf
        return np.argsort(-scores, kind="stable").argsort().astype(np.int32)

    def place(self, placements: Sequence[Placement]) -> None:
        """Place chunks of one request. A call takes a fixed number of blocks, whichever chunks they are of."""
        blocks: list[StoredKV] = []
        rows_by_chunk = []
        block_size = self._bucketing.block
        for placement in placements:
            chunk = placement.chunk
            ranks = cast(np.ndarray | None, placement.ranking)
            if ranks is None:  # the digest is then all of the chunk or none of it, so any order does
                ranks = np.arange(len(chunk.ids))[None]
            in_digest = ranks[:, chunk.rows.start : chunk.rows.stop] < chunk.digest_size
            first_block, skipped = divmod(chunk.rows.start, block_size)
            blocks += cast(EncodedChunk, placement.kv).blocks[first_block : self._bucketing.blocks(chunk.rows.stop)]
            ids = placement.tokens[chunk.start : chunk.stop]
            rows_by_chunk.append(self.rows_of(ids, chunk.start, chunk.index, in_digest.T, skipped))
        rows = PlacedRows(*map(np.concatenate, zip(*rows_by_chunk, strict=True)))
        edits = [self._join_edits(placements, index) for index in range(len(placements[0].edits))]
        self._place_blocks(blocks, rows, placements[0].pages, edits)

    def rows_of(
        self,
        ids: TokenIds | np.ndarray,
        start: int = 0,
        chunk: int = 0,
        in_digest: np.ndarray | bool = True,
        skipped: int = 0,
    ) -> PlacedRows:
        """Describe the rows of a text that goes to the position `start`, padded to whole blocks.

        A slice of a chunk starts `skipped` rows into its first block.
        """
        offsets = np.arange(len(ids))
        pad = partial(self._pad_to_blocks, skipped=skipped)
        return PlacedRows(
            positions=pad(offsets + start, filler=-1),
            ids=pad(np.asarray(ids, np.int32)),
            chunk=pad(np.full(len(ids), chunk)),
            offset_in_chunk=pad(offsets),
            in_digest=pad(np.broadcast_to(in_digest, (len(ids), self._runner.model.config.layers))),
        )

    def drift(self, placement: Placement) -> list[jax.Array]:
        """Launch the drift pass of a chunk that has just been placed. `join_drift` takes the results."""
        drift_by_call = []
        for rows in self._bucketing.passes.pieces(len(placement.drift_positions)):
            positions = placement.drift_positions[rows]
            run = Run(placement.tokens[positions], positions, placement.pages, outputs=0)
            drift_by_call.append(self._runner.drift([run], [placement.chunk.adapter]))
        return drift_by_call

    @default_numerics()
    def download(self, kv: CacheEntry, tokens: int) -> dict[str, np.ndarray]:
        """Return a chunk's arrays without blocks, padding or copied heads, so that a file suits any engine's sizes."""
        copies = self._runner.model.parallel.kv_head_copies
        blocks = jax.tree.map(lambda array: array[:, :, ::copies], jax.device_get(cast(EncodedChunk, kv).blocks))
        block_lengths = np.diff([*range(0, tokens, self._bucketing.block), tokens])

        def join(name: str) -> np.ndarray:
            parts = [block[name][:, :length] for block, length in zip(blocks, block_lengths, strict=True)]
            return np.concatenate(parts, 1)

        return {name: join(name) if name in PER_TOKEN_ARRAYS else np.array(array) for name, array in blocks[0].items()}

    @default_numerics()
    def upload(self, arrays: dict[str, np.ndarray]) -> EncodedChunk:
        """Put what `download` returned on the device, and wait until it is there."""
        size = self._bucketing.block
        device_put = partial(self._runner.model.parallel.device_put_kv, head_axis=2)
        per_token = {name: array for name, array in arrays.items() if name in PER_TOKEN_ARRAYS}
        chunk_scales = {name: device_put(array) for name, array in arrays.items() if name not in PER_TOKEN_ARRAYS}
        blocks = [
            chunk_scales | {name: device_put(_aligned_block(array, start, size)) for name, array in per_token.items()}
            for start in range(0, arrays["keys"].shape[1], size)
        ]
        return EncodedChunk(jax.block_until_ready(blocks))

    def _place_blocks(
        self, blocks: Sequence[StoredKV], rows: PlacedRows, pages: PageTable, edits: Sequence[Edit] = ()
    ) -> None:
        """Do `Runner.place` for any number of blocks."""
        size = self._bucketing.block
        for first in range(0, len(blocks), self._bucketing.blocks_at_once):
            stop = first + self._bucketing.blocks_at_once
            part = slice(first * size, stop * size)
            part_of_rows = PlacedRows(*(column[part] for column in rows))
            self._runner.place(blocks[first:stop], part_of_rows, pages, [edit.of_rows(part) for edit in edits])

    def _join_edits(self, placements: Sequence[Placement], index: int) -> Edit:
        """Lay one transform's features for several chunks end to end, as their blocks are."""
        features = []
        for placement in placements:
            own = placement.edits[index].features
            if own is not None:
                features.append(self._pad_to_blocks(own, skipped=placement.chunk.rows.start % self._bucketing.block))
        return Edit(placements[0].edits[index].transform, np.concatenate(features) if features else None)

    def _pad_to_blocks(self, rows: np.ndarray, filler: int = 0, skipped: int = 0) -> np.ndarray:
        """Put `skipped` rows of filler first, and pad the first axis to whole blocks."""
        if skipped:
            rows = np.concatenate([np.full((skipped, *rows.shape[1:]), filler, rows.dtype), rows])
        return pad_rows(rows, self._bucketing.blocks(len(rows)) * self._bucketing.block, filler)


def join_drift(placement: Placement, drift_by_call: list[np.ndarray]) -> Float[np.ndarray, "2 tokens"]:
    """Return the drift of the chunk's keys and values. Its tokens end the pass, and only the last call is padded."""
    stop = len(placement.drift_positions)
    return np.concatenate(drift_by_call, 1)[:, stop - len(placement.chunk.rows) : stop]


def _run_of(ids: TokenIds, rows: range, start: int, pages: PageTable) -> Run:
    """Return some rows of a text whose first token is at position `start`."""
    return Run(ids[rows.start : rows.stop], np.arange(rows.start, rows.stop) + start, pages, outputs=0)


def _aligned_block(array: np.ndarray, start: int, size: int) -> np.ndarray:
    """Copy `size` tokens from `start` into an aligned array, padded with zeros."""
    layers, _, heads, width = array.shape
    nbytes = layers * size * heads * width * array.itemsize
    buffer = np.zeros(nbytes + ALIGNMENT_BYTES, np.uint8)
    offset = -buffer.ctypes.data % ALIGNMENT_BYTES
    block = buffer[offset : offset + nbytes].view(array.dtype).reshape(layers, size, heads, width)
    rows = array[:, start : start + size]
    block[:, : rows.shape[1]] = rows
    return block
