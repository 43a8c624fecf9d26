"""Keep a store's text indexes in memory and up to date, for threads that must not fail or hang with the store."""

import logging
import threading
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from time import monotonic
from typing import NamedTuple

from jblend.store.documents import salt_hash
from jblend.store.folder import Folder
from jblend.store.matching import find_matches
from jblend.store.segment import IndexedChunk, Segment
from jblend.store.text_index import IndexFiles, TextIndex
from jblend.store.workers import ThreadPool
from jblend.text.prompt import Found, Source, TokenIds

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5  # an index that is in use is listed this often, in the background
MAX_AGE_SECONDS = 1.5  # a caller waits for a new listing rather than use an older one than this
MAX_SALTS = 256  # whose indexes stay in memory
WARNING_SECONDS = 60  # between two warnings of one kind


class _Read(NamedTuple):
    """A read of an index, which may still be under way."""

    started: float
    future: Future[IndexFiles]


@dataclass
class _Watched:
    """One salt's index, and the last two reads of it."""

    index: TextIndex
    latest: _Read | None = None
    previous: _Read | None = None


class IndexWatcher:
    """The indexes of one tokenizer, by salt. Each is read when it is first asked for. Any thread may call this."""

    def __init__(self, folder: Folder, tokenizer_hash: str, deadline: float) -> None:
        self._folder = folder
        self._tokenizer_hash = tokenizer_hash
        self._deadline = deadline
        self._readers = ThreadPool(max_threads=4, stall_seconds=deadline)
        self._by_salt: OrderedDict[str, _Watched] = OrderedDict()  # the least recently used is first
        self._lock = threading.Lock()
        self._last_warned: dict[str, float] = {}

    def index(self, salt: str) -> TextIndex:
        """Return a salt's index, to change it. Call `expire` after that."""
        with self._lock:
            return self._watched(salt).index

    def expire(self) -> None:
        """Make the next calls wait for new listings, so that they see what this process has just changed."""
        with self._lock:
            for watched in self._by_salt.values():
                watched.latest = None
                watched.previous = None

    def find(self, ids: Sequence[int], salt: str) -> list[Found]:
        """Return the runs of `ids` that are slices of a salt's chunks, as `find_matches` chooses them."""
        return [
            Found(start, stop, Source(tuple(chunk.ids.tolist()), offset, tuple(chunk.context.tolist())))
            for start, stop, chunk, offset in find_matches(ids, self.segments(salt) or [])
        ]

    def chunk_equal_to(self, ids: TokenIds, salt: str) -> IndexedChunk | None:
        """Return the chunk of a salt that has exactly these ids. Of several, it is the one that `find` would choose."""
        firsts = [segment.first_chunk_equal_to(ids) for segment in self.segments(salt) or []]
        return min(filter(None, firsts), key=lambda chunk: chunk.rank, default=None)

    def is_absent(self, salt: str) -> bool:
        """Say whether the store has answered that a salt has no index."""
        return self.segments(salt) == []

    def segments(self, salt: str) -> list[Segment] | None:
        """Return a salt's sound segments. If the store fails or is late, warn and return None."""
        read = self._recent_read(salt)
        if read and not read.future.done():
            wait([read.future], max(min(read.started + self._deadline - monotonic(), threading.TIMEOUT_MAX), 0))
        if read is None or not read.future.done():
            self._warn("late", f"finding no documents, since {self._folder} did not answer in {self._deadline:g} s")
            return None
        error = read.future.exception()
        if error:
            self._warn("failed", f"finding no documents, since the index of {self._folder} failed: {error}")
            return None
        files = read.future.result()
        for name, cause in files.unusable.items():
            self._warn("unusable", f"some documents are not found, since {self._folder}/{name} failed: {cause}")
        return list(files.segments.values())

    def _recent_read(self, salt: str) -> _Read | None:
        """Start a read if one is due, and return the best there is. Returns None if the store's reads hang."""
        with self._lock:
            watched = self._watched(salt)
            now = monotonic()
            latest = watched.latest
            if latest is None or (latest.future.done() and now - latest.started >= POLL_SECONDS):
                if self._readers.stalled:
                    return None
                watched.previous = latest
                latest = _Read(now, self._readers.submit(watched.index.read))
                watched.latest = latest
            if latest.future.done() or (watched.previous and now - watched.previous.started >= MAX_AGE_SECONDS):
                watched.previous = None
            return watched.previous or latest

    def _watched(self, salt: str) -> _Watched:
        """Return a salt's entry, as the most recently used. The caller holds the lock."""
        name = f"{salt_hash(salt)}-{self._tokenizer_hash}"
        if name not in self._by_salt:
            self._by_salt[name] = _Watched(TextIndex(self._folder, name))
        self._by_salt.move_to_end(name)
        if len(self._by_salt) > MAX_SALTS:
            self._by_salt.popitem(last=False)
        return self._by_salt[name]

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._last_warned or monotonic() - self._last_warned[kind] > WARNING_SECONDS:
            self._last_warned[kind] = monotonic()
            log.warning("%s", message)
