"""Feed a corpus through the engine's loop, whose write-through fills the store.

No journal is needed to resume: a file in the store is whole, and so is done.
"""

import hashlib
import logging
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from itertools import islice
from time import perf_counter

import numpy as np

from jblend import errors
from jblend.engine.indexing import sources
from jblend.engine.indexing.sources import Columns, Found, Paths, Source
from jblend.engine.indexing.splitting import split
from jblend.engine.input_processor import InputProcessor
from jblend.errors import JblendError
from jblend.host import files
from jblend.messages.request import Request
from jblend.scheduler.loop import Loop
from jblend.scheduler.results import completion, unless_failed
from jblend.scheduler.sequence import Sequence
from jblend.selectors import QCFuse
from jblend.store.documents import Documents, Unreadable
from jblend.store.folder import Folder

log = logging.getLogger(__name__)
AT_ONCE = 32  # documents that are split and looked up side by side, since a URL answers slowly
SHOWN_ERRORS, TIMED_CHUNKS = 20, 4


@dataclass(frozen=True)
class Options:
    chunk_tokens: int | None = None
    digests: bool = True
    shard: str | None = None
    dry_run: bool = False
    text_column: str | None = None
    id_column: str | None = None
    cache_salt: str = ""

    def __post_init__(self) -> None:
        (
            errors.require_bool("digests", self.digests),
            errors.require_bool("dry_run", self.dry_run),
            errors.parse_shard(self.shard),
        )
        errors.require_int("chunk_tokens", 16 if self.chunk_tokens is None else self.chunk_tokens, 16)
        for name in ("text_column", "id_column", "cache_salt"):
            errors.require_text(name, getattr(self, name) or "")


@dataclass(frozen=True)
class Indexed:
    """chunks = encoded + duplicates + done. For a dry run, `bytes` and `seconds` are estimates."""

    documents: int = 0
    replaced: int = 0  # of them, those whose id had another text
    chunks: int = 0
    encoded: int = 0
    duplicates: int = 0
    done: int = 0
    tokens: int = 0  # of those encoded
    bytes: int = 0
    seconds: float = 0
    evicted: int = 0
    failed: int = 0  # files and rows


class Indexer:
    def __init__(self, processor: InputProcessor, loop: Loop, folder: Folder, options: Options) -> None:
        assert loop.loader is not None
        self._processor, self._loop, self._tiers, self._options = processor, loop, loop.loader.tiers, options
        self._folder, self._records = folder, Documents(folder)
        room = min(processor.limits.context, processor.limits.slots_in(processor.limits.pages))
        self._most = errors.require_int("chunk_tokens", options.chunk_tokens or min(512, room // 2), most=room)
        self._selector = QCFuse() if options.digests else None
        self._counts: Counter[str] = Counter()
        self._read = 0.0  # the share of the input

    def run(self, paths: Paths) -> Indexed:
        self._processor.tokenize_document("")  # refuses a model without a tokenizer
        started, before = perf_counter(), self._tiers.counts
        requests = self._unfinished(self._documents(sources.find(paths, self._folder.place.root)))
        if self._options.dry_run:
            size, seconds = self._estimate(requests)
            return Indexed(**self._counts, bytes=size, seconds=seconds)
        self._encode(requests)
        new, seconds = self._tiers.counts - before, perf_counter() - started
        return Indexed(
            **self._counts, bytes=new["store_written_bytes"], seconds=seconds, evicted=new["store_evictions"]
        )

    def _documents(self, found: list[Source]) -> Iterator[Found]:
        """Those of this shard, each once."""
        mine, shards = errors.parse_shard(self._options.shard)
        columns = Columns(self._options.text_column, self._options.id_column)
        seen: dict[bytes, bytes] = {}
        total, finished, blank = sum(each.size for each in found) or 1, 0, 0
        for source in found:
            characters = 0
            for each in sources.read(source, columns):
                if isinstance(each, JblendError):
                    self._fail(each)
                    continue
                characters += len(each.text)
                self._read = (finished + min(characters, source.size)) / total
                id, text = _hash(each.id), _hash(each.text)
                blank += not each.text
                if not each.text or int.from_bytes(id[:8]) % shards != mine - 1:
                    continue
                if id not in seen:
                    seen[id] = text
                    yield each
                elif seen[id] != text:
                    self._fail(
                        JblendError(f"{each.where}: an earlier document with another text has its id, {each.id!r}")
                    )
            finished += source.size
        if blank:
            log.warning("files or rows passed over, as they have no text: %d", blank)

    def _unfinished(self, documents: Iterator[Found]) -> Iterator[Request]:
        seen: set[bytes] = set()
        with ThreadPoolExecutor(8) as threads:
            while batch := list(islice(documents, AT_ONCE)):
                for chunks, replaced in list(threads.map(self._record, batch)):
                    self._counts.update(documents=1, replaced=int(replaced), chunks=len(chunks))
                    for request, stored in chunks:
                        (chunk,) = request.chunks
                        kind = "duplicates" if chunk.key in seen else "done" if stored else "encoded"
                        self._counts[kind] += 1
                        seen.add(chunk.key)
                        if kind == "encoded":
                            self._counts["tokens"] += len(chunk.ids)
                            yield request

    def _record(self, found: Found) -> tuple[list[tuple[Request, bool]], bool]:
        """Returns each chunk's request with whether it is stored, and whether the id had another text.

        The record goes first, so that `rm` finds whatever a killed run has stored. An unchanged document keeps its
        cuts, whichever model made them.
        """
        processor, source = self._processor, f"{_hash(found.text).hex()}/{self._most}"
        with files.reporting_errors("write to the store", self._folder):
            try:
                old = self._records.get(found.id)
            except Unreadable:
                old = None
            same = old is not None and old.source == source
            texts = old.chunks if old and same else split(found.text, self._most, self._tokens, found.markdown)
            with errors.prefixed(found.where):
                requests = processor.document_requests(texts, self._selector, self._options.cache_salt)
            chunks = [each.chunks[0] for each in requests]
            keys = {each.key for each in chunks}
            if not self._options.dry_run and not (old and same and keys <= old.keys):
                self._records.put(found.id, source, texts, keys)
            stored = [self._folder.holds(each.key, each.digest_key) for each in chunks]
        return list(zip(requests, stored, strict=True)), old is not None and old.source[:32] != source[:32]

    def _tokens(self, text: str) -> int:
        """Text that cannot fit is not tokenized, since the splitter tries ever larger pieces."""
        assert self._processor.tokenizer is not None
        return len(text) if len(text) > 16 * self._most else len(self._processor.tokenizer.chunk(text))

    def _encode(self, requests: Iterator[Request]) -> None:
        loop, started, shown, done = self._loop, perf_counter(), 0.0, 0
        flying: deque[Sequence] = deque()
        try:
            while True:
                for request in islice(requests, 2 * self._processor.limits.max_sequences - len(flying)):
                    self._forget(request)
                    flying.append(loop.sequence(request, loop.clock.now()))
                    loop.submit(flying[-1])
                if not flying:
                    break
                loop.step()
                while flying and flying[0].finish_reason:
                    done += len(unless_failed([flying.popleft()])[0].request.prompt.ids)
                self._tiers.require_writes()
                if done and (spent := perf_counter() - started) > shown + 2:
                    shown, whole = spent, self._counts["tokens"] / self._read
                    left = timedelta(seconds=round(spent * (whole / done - 1)))
                    log.info(f"{done:,} tokens encoded, {done / spent:,.0f} a second; about {left} left")
        finally:
            loop.cancel(list(flying))
        self._tiers.flush()

    def _estimate(self, requests: Iterable[Request]) -> tuple[int, float]:
        """Bytes and seconds, scaled up from a sample that is encoded and thrown away."""
        sample: list[Request] = []
        random = np.random.default_rng(0)
        for count, request in enumerate(requests, 1):
            if count <= TIMED_CHUNKS:
                sample.append(request)
            elif (at := random.integers(count)) < TIMED_CHUNKS:
                sample[at] = request
        tokens = sum(len(each.prompt.ids) for each in sample) or 1
        size, seconds = np.sum([(0, 0), *map(self._trial, sample)], 0) * self._counts["tokens"] / tokens
        return int(size), float(seconds)

    def _trial(self, request: Request) -> tuple[float, float]:
        loop = self._loop
        for _ in range(2):  # the first compiles
            self._forget(request)
            with self._tiers.diverted() as saves:
                (ended,) = unless_failed(loop.finish([request], loop.clock.now()))
        self._forget(request)
        times = completion(ended).blend.times
        kv = self._tiers.transfers.download(saves[-1].kv, len(request.prompt.ids))
        return len(self._tiers.serialize(saves[-1], kv)), times.get("encode", 0) + times.get("digest", 0)

    def _forget(self, request: Request) -> None:
        """A chunk that is found in memory would not be written."""
        assert self._loop.loader is not None
        self._loop.loader.forget(self._loop.state, request.keys)

    def _fail(self, error: JblendError) -> None:
        self._counts["failed"] += 1
        if self._counts["failed"] <= SHOWN_ERRORS:
            log.warning("%s", error)


def _hash(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()[:16]
