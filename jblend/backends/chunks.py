"""Build a chunk's cache entries on the device, and place them."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import cast

import jax
import numpy as np
from jaxtyping import Float, Int

from jblend.backends.runner import Runner
from jblend.config.buckets import Buckets
from jblend.messages.plan import PageTable, Placement
from jblend.messages.request import Adapter, Chunk
from jblend.model.batch import Run
from jblend.ops.chunks import KV
from jblend.ops.quantizing import BY_TOKEN, StoredKV
from jblend.profiles import Learned
from jblend.store.keys import DIGEST_OPENING
from jblend.store.memory import Entry
from jblend.text.prompt import TokenIds

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Encoded:
    """A chunk's KV on the device, in blocks of one size. The last is padded. Scales for the whole chunk are shared."""

    blocks: Sequence[StoredKV]

    @cached_property
    def nbytes(self) -> int:
        first = self.blocks[0]
        return sum(each.nbytes * (len(self.blocks) if name in BY_TOKEN else 1) for name, each in first.items())


class Chunks:
    """Each chunk is encoded alone, so that not even its rounding depends on the request that brought it."""

    def __init__(self, runner: Runner, instruction: TokenIds, dtype: str | None) -> None:
        """KV is rounded to `dtype` as it is encoded, so a fresh chunk has the very bytes of a stored one."""
        self._runner, self._instruction, self.dtype = runner, instruction, dtype
        # An engine has one for the model and one for each adapter in its bank, and a sweep has a few.
        self._preambles: dict[tuple[TokenIds, bytes | None], list[StoredKV]] = {}

    def preamble(self, ids: TokenIds, adapter: Adapter | None = None) -> list[StoredKV]:
        runner, key = self._runner, (ids, adapter.key if adapter else None)
        if key not in self._preambles:
            kv = self._encode(ids, 0, np.arange(runner.limits.pages, runner.pool.pages), adapter)
            kept = {old: each for old, each in self._preambles.items() if old[1] is None or old[1] in runner.bank.held}
            self._preambles = kept | {key: runner.quantize(kv, len(ids), None)}
        return self._preambles[key]

    def encode(self, chunk: Chunk, pages: PageTable) -> Encoded:
        log.info("encoding a document of %d tokens", len(chunk.ids))
        preamble = self.preamble(chunk.preamble, chunk.adapter)[: self._runner.calls.blocks(chunk.preamble_length)]
        self._place_blocks(preamble, self._in_blocks(np.arange(chunk.preamble_length), -1), pages)
        kv = self._encode(chunk.ids, chunk.preamble_length, pages, chunk.adapter)
        return Encoded(self._runner.quantize(kv, len(chunk.ids), self.dtype))

    def digest(self, chunk: Chunk, pages: PageTable) -> list[list[jax.Array]]:
        """Launch the digest pass. Returns the peaks of each piece's calls, which `rank` takes once downloaded."""
        log.info("digesting a document of %d tokens", len(chunk.ids))
        calls, peaks = self._runner.calls, []
        for piece in calls.digest_pieces(chunk.ids, len(self._instruction)):
            runs = _runs(calls.passes, piece + self._instruction + piece, 0, pages)
            peaks.append([self._runner.digest([run], [chunk.adapter]) for run in runs])
        return peaks

    def rank(self, chunk: Chunk, peaks: list[list[np.ndarray]]) -> Int[np.ndarray, "layers tokens"]:
        """Each token's rank in each layer: a digest of n tokens holds the ranks below n."""
        pieces = self._runner.calls.digest_pieces(chunk.ids, len(self._instruction))
        scores = [
            np.max([each[:, : len(piece)] for each in some], 0) for piece, some in zip(pieces, peaks, strict=True)
        ]
        joined = np.concatenate(scores, 1)
        joined[:, :DIGEST_OPENING] = np.inf
        return np.argsort(-joined, kind="stable").argsort().astype(np.int32)

    def place(self, placements: Sequence[Placement]) -> None:
        """Place chunks of one request. A call takes a fixed number of blocks, whichever chunks they are of."""
        blocks: list[StoredKV] = []
        positions, shown, features = [], [], []
        for each in placements:
            rows, ranks = np.arange(len(each.chunk.ids)), cast(np.ndarray | None, each.ranking)
            ranks = np.broadcast_to(rows if ranks is None else ranks, (self._runner.model.config.layers, len(rows)))
            blocks += cast(Encoded, each.kv).blocks
            positions.append(self._in_blocks(rows + each.chunk.start, -1))
            in_digest = ranks < each.chunk.digest  # which holds so many of the best ranks
            shown.append(self._in_blocks(in_digest.T, False))
            if each.features is not None:
                features.append(self._in_blocks(each.features, 0))
        first, known = placements[0], np.concatenate(features) if features else None
        self._place_blocks(
            blocks, np.concatenate(positions), first.pages, np.concatenate(shown).T, first.learned, known
        )

    def drift(self, placement: Placement) -> list[jax.Array]:
        """Launch the drift pass of a chunk that has just been placed. `joined_drift` takes the results."""
        pieces = (
            placement.drift_positions[rows] for rows in self._runner.calls.passes.pieces(len(placement.drift_positions))
        )
        runs = [Run(placement.tokens[at], at, placement.pages, outputs=0) for at in pieces]
        return [self._runner.drift([run], [placement.chunk.adapter]) for run in runs]

    def download(self, kv: Entry, tokens: int) -> dict[str, np.ndarray]:
        """Joined and without padding or copied heads, so that a file does not depend on the engine's sizes."""
        copies = self._runner.model.parallel.kv_head_copies
        blocks = jax.tree.map(lambda each: each[:, :, ::copies], jax.device_get(cast(Encoded, kv).blocks))
        rows = np.diff([*range(0, tokens, self._runner.calls.block), tokens])
        join = lambda name: np.concatenate([each[name][:, :count] for each, count in zip(blocks, rows, strict=True)], 1)
        return {name: join(name) if name in BY_TOKEN else np.array(first) for name, first in blocks[0].items()}

    def upload(self, arrays: dict[str, np.ndarray]) -> Encoded:
        size, put = self._runner.calls.block, partial(self._runner.model.parallel.put_kv, axis=2)
        shared = {name: put(each) for name, each in arrays.items() if name not in BY_TOKEN}
        blocks = [
            shared | {name: put(_cut(each, start, size)) for name, each in arrays.items() if name in BY_TOKEN}
            for start in range(0, arrays["keys"].shape[1], size)
        ]
        return Encoded(jax.block_until_ready(blocks))

    def _encode(self, ids: TokenIds, start: int, pages: PageTable, adapter: Adapter | None) -> list[KV]:
        runs = _runs(self._runner.calls.encodes, ids, start, pages)
        return [block for run in runs for block in self._runner.encode([run], [adapter])]

    def _place_blocks(
        self,
        blocks: Sequence[StoredKV],
        positions: np.ndarray,
        pages: PageTable,
        shown: np.ndarray | None = None,
        learned: Learned | None = None,
        features: np.ndarray | None = None,
    ) -> None:
        size, count = self._runner.calls.block, self._runner.calls.blocks_at_once
        for first in range(0, len(blocks), count):
            rows = slice(first * size, (first + count) * size)
            digest = True if shown is None else shown[:, rows]
            some = blocks[first : first + count]
            self._runner.place(some, positions[rows], pages, digest, learned, 0 if features is None else features[rows])

    def _in_blocks(self, rows: np.ndarray, filler: int) -> np.ndarray:
        """Padded along the first axis to whole blocks."""
        padding = np.full((-len(rows) % self._runner.calls.block, *rows.shape[1:]), filler, rows.dtype)
        return np.concatenate([rows, padding])


def joined_drift(placement: Placement, calls: list[np.ndarray]) -> Float[np.ndarray, "2 tokens"]:
    """The drift of the chunk's keys and values. Only the last call is padded."""
    stop = len(placement.drift_positions)
    return np.concatenate(calls, 1)[:, stop - len(placement.chunk.ids) : stop]


def _runs(buckets: Buckets, ids: TokenIds, start: int, pages: PageTable) -> Iterator[Run]:
    for rows in buckets.pieces(len(ids)):
        yield Run(ids[rows.start : rows.stop], np.arange(rows.start, rows.stop) + start, pages, outputs=0)


def _cut(array: np.ndarray, start: int, size: int) -> np.ndarray:
    """`size` rows from `start`, padded. They begin on a multiple of 64 bytes, where a CPU takes them without a copy."""
    layers, _, heads, width = array.shape
    raw = np.zeros((nbytes := layers * size * heads * width * array.itemsize) + 64, np.uint8)
    padded = raw[-raw.ctypes.data % 64 :][:nbytes].view(array.dtype).reshape(layers, size, heads, width)
    rows = array[:, start : start + size]
    padded[:, : rows.shape[1]] = rows
    return padded
