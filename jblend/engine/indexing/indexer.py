"""Feed a corpus through the engine's loop, whose write-through fills the store.

No journal is needed to resume: a file in the store is whole, and so is done.
"""

import logging
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from itertools import islice
from time import perf_counter
from typing import NamedTuple

import numpy as np

from jblend import errors
from jblend.engine.handle import Handle, raise_first_error
from jblend.engine.indexing.columns import Columns
from jblend.engine.indexing.recording import Recorder, SplitDocument, choose_chunk_tokens, text_hash
from jblend.engine.indexing.sources import (
    MAX_NAMED,
    Paths,
    SourceDocument,
    SourceFile,
    find_files,
    name_some,
    read_documents,
)
from jblend.engine.input_processor import InputProcessor
from jblend.errors import JblendError
from jblend.host import files
from jblend.messages.request import Request
from jblend.scheduler.loop import Loop
from jblend.scheduler.sequence import Sequence
from jblend.selectors import QCFuse
from jblend.store.documents import CHUNK_ID, Documents
from jblend.store.folder import Folder
from jblend.text.prompt import MAX_LINK_TOKENS

log = logging.getLogger(__name__)

MIN_CHUNK_TOKENS = 16
LOOKUP_BATCH = 32  # documents that are split and looked up side by side, since a URL answers slowly
MAX_LOGGED_ERRORS = 20
DRY_RUN_CHUNKS = 4
PROGRESS_SECONDS = 2


@dataclass(frozen=True)
class Options:
    """The keywords of `Engine.index`. docs/indexing.md describes them."""

    chunk_tokens: int | None = None
    digests: bool = True
    shard: str | None = None
    dry_run: bool = False
    text_column: str | None = None
    id_column: str | None = None
    cache_salt: str = ""
    encoding: str | None = None
    link_tokens: int | None = None

    def __post_init__(self) -> None:
        files.require_encoding(self.encoding)
        errors.require_bool("digests", self.digests)
        errors.require_bool("dry_run", self.dry_run)
        errors.parse_shard(self.shard)
        if self.chunk_tokens is not None:
            errors.require_int("chunk_tokens", self.chunk_tokens, MIN_CHUNK_TOKENS)
        if self.link_tokens is not None:
            errors.require_int("link_tokens", self.link_tokens, most=MAX_LINK_TOKENS)
        for name in ("text_column", "id_column", "cache_salt"):
            errors.require_text(name, getattr(self, name) or "")


@dataclass(frozen=True)
class Indexed:
    """What one run of `Engine.index` did. After a dry run it is what a real one would do.

    Attributes:
        documents: The documents that were read. With `shard`, only those of that shard.
        replaced: Those of them whose id had another text in the store.
        chunks: The chunks of those documents: `encoded + duplicates + done`.
        encoded: The chunks that the store lacked, or had without the digest that was asked for.
        duplicates: The chunks that repeat an earlier one of this run.
        done: The chunks that were stored already.
        tokens: The tokens of the `encoded` chunks.
        bytes: The size of the chunk files that were written. For a dry run, an estimate.
        seconds: The time that the run took. For a dry run, an estimate of the time to encode.
        evicted: The files that were deleted to keep the store's quota. A dry run does not estimate it.
        failed: The files and rows that were left out. The causes of the first 20 are logged as warnings.

    Example:
        estimate = engine.index("notes/", dry_run=True)
        print(f"{estimate.tokens} tokens to encode, in about {estimate.seconds:.0f} s")
    """

    documents: int = 0
    replaced: int = 0
    chunks: int = 0
    encoded: int = 0
    duplicates: int = 0
    done: int = 0
    tokens: int = 0
    bytes: int = 0
    seconds: float = 0
    evicted: int = 0
    failed: int = 0


class LookedUp(NamedTuple):
    """A document's chunks, and what the store has of them."""

    document: SplitDocument
    stored: list[bool]  # for each chunk, whether the store has it already


class Indexer:
    """One run of `Engine.index`. Its stages are generators, so a corpus is read only as fast as it is encoded."""

    def __init__(self, processor: InputProcessor, loop: Loop, folder: Folder, options: Options) -> None:
        assert loop.loader is not None
        processor.tokenize_document("")  # refuses a model without a tokenizer
        self._processor = processor
        self._loop = loop
        self._tiers = loop.loader.tiers
        self._folder = folder
        self._records = Documents(folder)
        self._options = options
        chunk_tokens = choose_chunk_tokens(processor, options.chunk_tokens)
        selector = QCFuse() if options.digests else None  # its requests make digests too
        salt = options.cache_salt or ""
        with files.reporting_errors("read the store", folder):
            self._recorder = Recorder(processor, self._records, salt, selector, chunk_tokens, options.link_tokens)
        self._counts: Counter[str] = Counter()  # by the fields of `Indexed`
        self._fraction_read = 0.0
        self._ids_like_chunks: dict[str, tuple[str, int]] = {}  # by what stands before the "#": the first id, and its N

    def run(self, paths: Paths) -> Indexed:
        started = perf_counter()
        counts_before = self._tiers.counts
        sources = find_files(paths, self._folder.file_system.root)
        requests = self._requests_for_missing_chunks(self._read_shard(sources))
        if self._options.dry_run:
            size, seconds = self._estimate_bytes_and_seconds(requests)
            return Indexed(**self._counts, bytes=size, seconds=seconds)
        self._encode(requests)
        self._warn_of_clashes()
        added = self._tiers.counts - counts_before
        seconds = perf_counter() - started
        return Indexed(
            **self._counts, bytes=added["store_written_bytes"], seconds=seconds, evicted=added["store_evictions"]
        )

    def _read_shard(self, sources: list[SourceFile]) -> Iterator[SourceDocument]:
        """Yield the documents of this shard, each id once."""
        shard, shard_count = errors.parse_shard(self._options.shard)  # it counts from 1
        text_hash_by_id: dict[bytes, bytes] = {}
        empty_count = 0
        first_empty: list[str] = []
        for document in self._read_all(sources):
            if not document.text:
                empty_count += 1
                first_empty = [*first_empty, document.location][:MAX_NAMED]
                continue
            id_hash = text_hash(document.id)
            if int.from_bytes(id_hash[:8]) % shard_count != shard - 1:
                continue
            if id_hash not in text_hash_by_id:
                text_hash_by_id[id_hash] = text_hash(document.text)
                self._note_if_like_a_chunk(document.id)
                yield document
            elif text_hash_by_id[id_hash] != text_hash(document.text):
                self._fail(f"{document.location}: an earlier document with another text has its id, {document.id!r}")
        if empty_count:
            log.warning("files or rows passed over, as they have no text: %s", name_some(first_empty, empty_count))

    def _note_if_like_a_chunk(self, id: str) -> None:
        match = CHUNK_ID.fullmatch(id)
        if match:
            self._ids_like_chunks.setdefault(match["document_id"], (id, int(match["number"])))

    def _warn_of_clashes(self) -> None:
        """Name the documents whose id, such as "faq#2", would otherwise mean a chunk of another."""
        for other_id, (id, number) in self._ids_like_chunks.items():
            with files.reporting_errors("read the store", self._folder):
                other = self._records.get_unless_damaged(other_id)
            if other and len(other.chunks) >= max(number, 2):
                log.warning(
                    "%r is a document, so `passages` names chunk %d of %r with a leading 0", id, number, other_id
                )

    def _read_all(self, sources: list[SourceFile]) -> Iterator[SourceDocument]:
        """Yield the documents that can be read, and keep `_fraction_read` up to date, taking characters for bytes."""
        columns = Columns(self._options.text_column, self._options.id_column)
        total_bytes = sum(source.size for source in sources) or 1
        finished_bytes = 0
        for source in sources:
            characters = 0
            for document in read_documents(source, columns, self._options.encoding):
                if isinstance(document, JblendError):
                    self._fail(str(document))
                    continue
                characters += len(document.text)
                self._fraction_read = (finished_bytes + min(characters, source.size)) / total_bytes
                yield document
            finished_bytes += source.size

    def _requests_for_missing_chunks(self, documents: Iterator[SourceDocument]) -> Iterator[Request]:
        """Yield a request for each distinct chunk that the store lacks, and count all chunks."""
        seen_keys: set[bytes] = set()
        for document, stored in self._split_in_parallel(documents):
            self._counts.update(documents=1, replaced=int(document.replaces_a_text), chunks=len(document.requests))
            for request, is_stored in zip(document.requests, stored, strict=True):
                (chunk,) = request.chunks
                if chunk.key in seen_keys:
                    self._counts["duplicates"] += 1
                elif is_stored:
                    self._counts["done"] += 1
                else:
                    self._counts.update(encoded=1, tokens=len(chunk.ids))
                    yield request
                seen_keys.add(chunk.key)

    def _split_in_parallel(self, documents: Iterator[SourceDocument]) -> Iterator[LookedUp]:
        with ThreadPoolExecutor(8) as threads:
            for batch in iter(lambda: list(islice(documents, LOOKUP_BATCH)), []):
                with files.reporting_errors("write to the store", self._folder):
                    looked_up = list(threads.map(self._split_and_record, batch))
                    self._recorder.publish_if_due()
                yield from looked_up

    def _split_and_record(self, document: SourceDocument) -> LookedUp:
        """Split a document, write its record, and look its chunks up in the store."""
        split = self._recorder.split(document, self._records.get_unless_damaged(document.id))
        if not self._options.dry_run:
            self._recorder.record(split)
        chunks = [request.chunks[0] for request in split.requests]
        return LookedUp(split, stored=[self._folder.holds(chunk.key, chunk.digest_key) for chunk in chunks])

    def _encode(self, requests: Iterator[Request]) -> None:
        """Step the loop, with enough requests in flight to fill its batches, until every chunk is in the store."""
        loop = self._loop
        max_in_flight = 2 * self._processor.limits.max_sequences
        in_flight: deque[Sequence] = deque()
        encoded_tokens = 0
        started = perf_counter()
        last_logged = started
        try:
            while True:
                for request in islice(requests, max_in_flight - len(in_flight)):
                    self._drop_from_memory(request)
                    in_flight.append(loop.make_sequence(request, loop.clock.now()))
                    loop.submit(in_flight[-1])
                if not in_flight:
                    break
                loop.step()
                while in_flight and in_flight[0].finish_reason:
                    handle = Handle(in_flight.popleft())
                    raise_first_error([handle])
                    encoded_tokens += len(handle.request.prompt.ids)
                self._tiers.raise_write_error()
                with files.reporting_errors("write to the store", self._folder):
                    self._recorder.publish_if_due()
                if encoded_tokens and perf_counter() > last_logged + PROGRESS_SECONDS:
                    last_logged = perf_counter()
                    self._log_progress(encoded_tokens, seconds=last_logged - started)
        finally:
            loop.cancel(list(in_flight))
        with files.reporting_errors("write to the store", self._folder):
            self._recorder.publish()
        self._tiers.flush()

    def _log_progress(self, encoded_tokens: int, seconds: float) -> None:
        expected_tokens = self._counts["tokens"] / self._fraction_read
        time_left = timedelta(seconds=round(seconds * (expected_tokens / encoded_tokens - 1)))
        log.info(f"{encoded_tokens:,} tokens encoded, {encoded_tokens / seconds:,.0f} a second; about {time_left} left")

    def _estimate_bytes_and_seconds(self, requests: Iterable[Request]) -> tuple[int, float]:
        """Encode a few random chunks, chosen by reservoir sampling, and scale their costs up to all tokens."""
        sample: list[Request] = []
        random = np.random.default_rng(0)
        for count, request in enumerate(requests, 1):
            if count <= DRY_RUN_CHUNKS:
                sample.append(request)
                continue
            index = random.integers(count)
            if index < DRY_RUN_CHUNKS:
                sample[index] = request
        costs = [self._measure_bytes_and_seconds(request) for request in sample]
        sample_tokens = sum(len(request.prompt.ids) for request in sample) or 1
        total_bytes = sum(size for size, _ in costs) * self._counts["tokens"] / sample_tokens
        total_seconds = sum(seconds for _, seconds in costs) * self._counts["tokens"] / sample_tokens
        return int(total_bytes), float(total_seconds)

    def _measure_bytes_and_seconds(self, request: Request) -> tuple[int, float]:
        """Encode one chunk without storing it, and return the size of its file and the model's time."""
        for _ in range(2):  # the first run compiles
            self._drop_from_memory(request)
            with self._tiers.capturing_saves() as saves:
                (sequence,) = self._loop.run_to_completion([request], self._loop.clock.now())
            handle = Handle(sequence)
            raise_first_error([handle])
        self._drop_from_memory(request)
        times = handle.result().blend.times
        kv = self._tiers.transfers.download(saves[-1].kv, len(request.prompt.ids))
        return len(self._tiers.serialize(saves[-1], kv)), times.get("encode", 0) + times.get("digest", 0)

    def _drop_from_memory(self, request: Request) -> None:
        """Drop a chunk from the device and host caches: a hit there would not be written to the store."""
        assert self._loop.loader is not None
        self._loop.loader.forget(self._loop.state, request.keys)

    def _fail(self, message: str) -> None:
        """Count a file or row as left out."""
        self._counts["failed"] += 1
        if self._counts["failed"] <= MAX_LOGGED_ERRORS:
            log.warning("%s", message)
