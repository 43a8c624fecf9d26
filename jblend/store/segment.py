"""One file of the text index: the token ids of some documents, and the hashes of windows of those ids.

A segment never changes. docs/formats.md describes version 1 of its format.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from jaxtyping import Bool, Int, UInt
from safetensors import SafetensorError
from xxhash import xxh3_64, xxh3_64_intdigest

from jblend.store.entry import LENGTH_BYTES, DamagedFile, NewerFormat
from jblend.text.prompt import TokenIds

# These four are part of the format.
VERSION = 1
WINDOW = 16  # tokens in a hashed window
STRIDE = 8  # a chunk has a window at every so many tokens
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

MAX_PLACES = 8  # of one window in one segment: text that repeats more often is found at its first places only
FILTER_BITS = 4  # the filter has 2**4 bits or more for each window, so few absent ones pass it
KEY_BYTES = 32


class IndexEntry(NamedTuple):
    """One document, as the index has it."""

    key: bytes  # of its record
    is_registered: bool  # whether that record is a salt's own, and not the operator's
    stamp: int  # changes with the record's text, cuts and link
    link_tokens: int
    ids: UInt[np.ndarray, " tokens"]  # of all its chunks
    chunk_lengths: Int[np.ndarray, " chunks"]

    @staticmethod
    def of_chunks(
        key: bytes, is_registered: bool, stamp: int, link_tokens: int, chunks: Sequence[TokenIds]
    ) -> "IndexEntry":
        ids = np.fromiter(chain.from_iterable(chunks), np.uint32)
        lengths = np.array([len(chunk) for chunk in chunks if chunk], np.int64)
        return IndexEntry(key, is_registered, stamp, link_tokens, ids, lengths)


@dataclass(frozen=True, eq=False)
class Segment:
    """Documents in the order of their keys. The fields are the file's tensors, and a place is an offset in `ids`."""

    ids: UInt[np.ndarray, " tokens"]
    chunk_starts: Int[np.ndarray, " chunks_and_end"]
    chunk_hashes: UInt[np.ndarray, " chunks"]
    first_chunks: Int[np.ndarray, " documents_and_end"]  # the number of each document's first chunk
    document_keys: UInt[np.ndarray, "documents 32"]
    is_registered: Bool[np.ndarray, " documents"]
    stamps: UInt[np.ndarray, " documents"]
    link_tokens: Int[np.ndarray, " documents"]
    window_hashes: UInt[np.ndarray, " windows"]  # ascending
    window_places: UInt[np.ndarray, " windows"]

    @staticmethod
    def build(entries: Iterable[IndexEntry]) -> "Segment":
        """Make a segment of one or more documents, each with another key."""
        documents = sorted(entries, key=lambda document: document.key)
        ids = np.concatenate([document.ids for document in documents])
        ids = ids.astype(np.uint16 if ids.max(initial=0) < 2**16 else np.uint32)
        chunk_starts = _starts(np.concatenate([document.chunk_lengths for document in documents]))
        chunk_hashes = [_chunk_hash(ids[start:stop]) for start, stop in pairwise(chunk_starts.tolist())]
        keys = np.frombuffer(b"".join(document.key for document in documents), np.uint8)
        window_hashes, window_places = _window_table(ids, chunk_starts)
        return Segment(
            ids=ids,
            chunk_starts=chunk_starts,
            chunk_hashes=np.array(chunk_hashes, np.uint64),
            first_chunks=_starts(np.array([len(document.chunk_lengths) for document in documents])),
            document_keys=keys.reshape(-1, KEY_BYTES),
            is_registered=np.array([document.is_registered for document in documents], bool),
            stamps=np.array([document.stamp for document in documents], np.uint64),
            link_tokens=np.array([document.link_tokens for document in documents], np.int32),
            window_hashes=window_hashes,
            window_places=window_places,
        )

    @staticmethod
    def parse(data: bytes, index_name: str) -> "Segment":
        """Read and check a file of the index `index_name`. Raises `DamagedFile` or `NewerFormat`."""
        try:
            header_end = LENGTH_BYTES + int.from_bytes(data[:LENGTH_BYTES], "little")
            metadata = json.loads(data[LENGTH_BYTES:header_end])["__metadata__"]
            version = int(metadata["version"])
            if version > VERSION:
                raise NewerFormat(f"it has format version {version}, and this jblend reads {VERSION}")
            tensors = safetensors.numpy.load(data)
            if metadata["checksum"] != _checksum(tensors, index_name):
                raise DamagedFile("its checksum is wrong")
        except (SafetensorError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise DamagedFile("it is cut short, or its header is damaged") from None
        return Segment(**tensors)

    def serialize(self, index_name: str) -> bytes:
        """Return the bytes of a file that only the index `index_name` will accept."""
        tensors = {field.name: getattr(self, field.name) for field in fields(self)}
        metadata = {"format": "jblend index", "version": str(VERSION), "checksum": _checksum(tensors, index_name)}
        return safetensors.numpy.save(tensors, metadata)

    @cached_property
    def stamp_by_key(self) -> dict[bytes, int]:
        return {key.tobytes(): stamp for key, stamp in zip(self.document_keys, self.stamps.tolist(), strict=True)}

    def may_have(self, hashes: UInt[np.ndarray, " windows"]) -> Bool[np.ndarray, " windows"]:
        """Rule out most of the hashes that `window_hashes` lacks, far more cheaply than a binary search would."""
        slots = self._filter_slots(hashes)
        return (self._filter.take(slots >> 3) >> (slots & 7) & 1).astype(bool)

    def entries(self) -> Iterator[IndexEntry]:
        """Yield the documents that `build` was given."""
        lengths = np.diff(self.chunk_starts)
        for number, (first, end) in enumerate(pairwise(self.first_chunks.tolist())):
            yield IndexEntry(
                key=self.document_keys[number].tobytes(),
                is_registered=bool(self.is_registered[number]),
                stamp=int(self.stamps[number]),
                link_tokens=int(self.link_tokens[number]),
                ids=self.ids[self.chunk_starts[first] : self.chunk_starts[end]],
                chunk_lengths=lengths[first:end],
            )

    def first_chunk_equal_to(self, ids: TokenIds) -> "IndexedChunk | None":
        """Return the chunk of the lowest rank that has exactly these ids."""
        wanted = np.array(ids, np.uint32)
        for number in np.flatnonzero(self.chunk_hashes == np.uint64(_chunk_hash(wanted))):
            chunk = IndexedChunk(self, int(number))
            if np.array_equal(chunk.ids, wanted):
                return chunk
        return None

    @cached_property
    def _filter(self) -> UInt[np.ndarray, " bytes"]:
        """A bit for each value of a hash's highest bits, which is set if any window has that value."""
        is_set = np.zeros(2**self._filter_bits, bool)
        is_set[self._filter_slots(self.window_hashes)] = True
        return np.packbits(is_set, bitorder="little")

    @property
    def _filter_bits(self) -> int:
        return len(self.window_hashes).bit_length() + FILTER_BITS

    def _filter_slots(self, hashes: UInt[np.ndarray, " windows"]) -> Int[np.ndarray, " windows"]:
        return (hashes >> np.uint64(64 - self._filter_bits)).view(np.int64)


class IndexedChunk(NamedTuple):
    """One chunk of a segment."""

    segment: Segment
    number: int

    @property
    def ids(self) -> UInt[np.ndarray, " tokens"]:
        starts = self.segment.chunk_starts
        return self.segment.ids[starts[self.number] : starts[self.number + 1]]

    @property
    def context(self) -> UInt[np.ndarray, " tokens"]:
        """The last `link_tokens` of the ids of the document's earlier chunks."""
        segment = self.segment
        document = self._document
        document_start = segment.chunk_starts[segment.first_chunks[document]]
        stop = segment.chunk_starts[self.number]
        return segment.ids[max(document_start, stop - segment.link_tokens[document]) : stop]

    @property
    def document_key(self) -> bytes:
        return self.segment.document_keys[self._document].tobytes()

    @property
    def is_registered(self) -> bool:
        return bool(self.segment.is_registered[self._document])

    @property
    def rank(self) -> tuple[bytes, int]:
        """What decides between chunks that serve equally well. It is the same whichever segments they are in."""
        document = self._document
        return self.segment.document_keys[document].tobytes(), self.number - int(self.segment.first_chunks[document])

    @property
    def _document(self) -> int:
        return int(self.segment.first_chunks.searchsorted(self.number, "right")) - 1


def hash_windows(ids: UInt[np.ndarray, " tokens"], starts: Int[np.ndarray, " windows"]) -> UInt[np.ndarray, " windows"]:
    """Hash the `WINDOW` ids from each start, as a polynomial modulo 2**64."""
    hashes = np.zeros(len(starts), np.uint64)
    for offset in range(WINDOW):
        hashes += ids[offset:].take(starts)
        hashes *= HASH_MULTIPLIER
    return hashes


def ranges(starts: Int[np.ndarray, " n"], counts: Int[np.ndarray, " n"], step: int = 1) -> Int[np.ndarray, " total"]:
    """Return `counts[i]` numbers from `starts[i]` on, for each i in turn."""
    within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    return np.repeat(starts, counts) + step * within


def _window_table(ids: np.ndarray, chunk_starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted hashes of the chunks' windows, and their places. No window crosses a chunk's end."""
    counts = np.maximum((np.diff(chunk_starts) - WINDOW) // STRIDE + 1, 0)
    places = ranges(chunk_starts[:-1], counts, STRIDE)
    hashes = hash_windows(ids, places)
    order = np.argsort(hashes, kind="stable")
    hashes = hashes[order]
    is_kept = np.ones(len(hashes), bool)
    is_kept[MAX_PLACES:] = hashes[MAX_PLACES:] != hashes[:-MAX_PLACES]
    return hashes[is_kept], places[order][is_kept].astype(np.uint32)


def _starts(lengths: np.ndarray) -> np.ndarray:
    """Return where each of some consecutive pieces starts, and then where the last ends."""
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)


def _chunk_hash(ids: np.ndarray) -> int:
    return xxh3_64_intdigest(ids.astype("<u4").tobytes())


def _checksum(tensors: dict[str, np.ndarray], index_name: str) -> str:
    hasher = xxh3_64(index_name.encode())
    for name, array in sorted(tensors.items()):
        hasher.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        hasher.update(array.reshape(-1).view(np.uint8).data)
    return hasher.hexdigest()
