"""Load and save chunks in the cache tiers below the device: host memory, then a store's folder."""

import logging
import os
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any, NamedTuple, Protocol, TypeVar
from weakref import WeakSet

from jblend.errors import JblendError, StoreUnavailable, UnknownDocument
from jblend.host import files
from jblend.host.forks import require_same_process
from jblend.store import entry, parts
from jblend.store.documents import Documents
from jblend.store.entry import Arrays
from jblend.store.folder import Folder, chunk_name
from jblend.store.memory import CacheEntry, ChunkCache
from jblend.store.parts import Part, Ranks
from jblend.store.workers import ThreadPool
from jblend.text.prompt import TokenIds

log = logging.getLogger(__name__)
Result = TypeVar("Result")

MAX_UNWRITTEN_BYTES = 2**30  # of device memory that waits for the writers, before encoding waits for them
WRITE_STALL_SECONDS = 60
REMOVAL_POLL_SECONDS = 1
_ALL_TIERS: "WeakSet[Tiers]" = WeakSet()  # those of every engine in this process


class DeviceTransfers(Protocol):
    """Copies a chunk's KV from the device to host arrays, and back. Any thread may call these."""

    def download(self, kv: CacheEntry, tokens: int) -> Arrays: ...

    def upload(self, arrays: Arrays) -> CacheEntry: ...


class HostEntry(NamedTuple):
    """An entry of the host cache."""

    arrays: Arrays

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())


class Save(NamedTuple):
    """A chunk to write through: its KV, still on the device, and its digest's ranks if it has them."""

    key: bytes
    ids: TokenIds
    kv: CacheEntry
    digest_key: bytes | None
    ranks: Ranks | None
    requested_at: float  # in seconds since the epoch; a chunk that was removed after this is not written back


class PendingWrite(NamedTuple):
    """A save that is queued or under way."""

    save: Save
    future: Future[None]


class Tiers:
    """One engine's host cache and store. All their I/O runs on other threads, so a slow store never blocks a step.

    A failed read is a cache miss. A failed write costs no request, and is raised by the next `flush`.
    """

    def __init__(
        self, folder: Folder | None, host_bytes: int, deadline: float, transfers: DeviceTransfers, model_key: bytes
    ) -> None:
        self.folder = folder
        self.deadline = deadline  # the seconds that a read may take
        self.transfers = transfers
        self.documents = None if folder is None else Documents(folder)
        self.in_use: Collection[bytes] = ()  # the loop keeps these keys up to date, and eviction spares their files
        self._model_key = model_key
        self._host_cache = ChunkCache(host_bytes)
        self._lock = threading.RLock()
        self._counts: Counter[str] = Counter()
        self._warned_about: set[str] = set()

        # Separate pools, so that reads and writes that hang hold up neither host hits nor chores.
        self._readers = ThreadPool(max_threads=4, stall_seconds=deadline)
        self._writers = ThreadPool(max_threads=4, stall_seconds=WRITE_STALL_SECONDS)
        self._uploader = ThreadPool(max_threads=1, stall_seconds=deadline)
        self._chores = ThreadPool(max_threads=1, stall_seconds=deadline)

        self._selection_reads: list[Future[CacheEntry | None]] = []  # of ranks and outlines; whole chunks wait for them
        self._damaged_keys: set[bytes] = set()
        self._pending_writes: dict[bytes, PendingWrite] = {}
        self._removed_saves: set[bytes] = set()  # keys that were not written, since `rm` had come in between
        self._process_id = os.getpid()
        self._unwritten_bytes = 0
        self._write_error: str | None = None  # the latest that has not been raised
        self._captured_saves: list[Save] | None = None  # a list only during a dry run
        self._removal_token = folder.read_settings().removal if folder else ""
        self._last_removal_poll = monotonic()
        for other in list(_ALL_TIERS):  # so that what an earlier engine of this process encoded is a hit
            other._writers.wait()
        _ALL_TIERS.add(self)

    @property
    def counts(self) -> Counter[str]:
        """The counters, by their names in `Stats`."""
        with self._lock:
            host = self._host_cache
            return self._counts + Counter(host_cache_bytes=host.nbytes, host_evictions=host.evictions)

    def count(self, name: str, amount: int = 1) -> None:
        with self._lock:
            self._counts[name] += amount

    def load(self, part: Part) -> Future[CacheEntry | None]:
        """Start loading a part from the nearest tier that has it. The result is None for a miss, whatever its cause."""
        with self._lock:
            pending = self._pending_writes.get(part.key)
            if pending and part.kind == "kv":
                return _resolved(pending.save.kv)
            if pending and part.kind == "ranks" and pending.save.digest_key == part.digest_key:
                return _resolved(pending.save.ranks)
            host_key = part.digest_key if part.kind == "ranks" else part.key
            if host_key is not None and host_key in self._host_cache:
                if part.kind == "outline":  # the whole chunk will arrive as soon as its outline could
                    return _resolved(None)
                return self._load_from_host(host_key, part)
        if self.folder is None or part.key in self._damaged_keys:
            return _resolved(None)
        if self._readers.stalled:
            if part.kind == "kv":
                self.count("store_timeouts")
            return _resolved(None)
        self._selection_reads = [read for read in self._selection_reads if not read.done()]
        earlier_reads = self._selection_reads.copy() if part.kind == "kv" else []
        future = self._readers.submit(lambda: self._read_from_store(part, earlier_reads))
        if part.kind != "kv":
            self._selection_reads.append(future)
        return future

    def save(self, save: Save) -> None:
        """Start writing a chunk to both tiers. Returns at once, unless the writers are far behind."""
        if self._captured_saves is not None:
            self._captured_saves.append(save)
            return
        progressing = self._writers.wait(until=lambda: self._unwritten_bytes < MAX_UNWRITTEN_BYTES)
        if not progressing and self._unwritten_bytes >= MAX_UNWRITTEN_BYTES:
            self._report_write_error("it has stalled")
            return
        with self._lock:
            pending = self._pending_writes.get(save.key)
            earlier_writes = [pending.future] if pending else []
            self._unwritten_bytes += save.kv.nbytes
            future = self._writers.submit(lambda: self._write_through(save, earlier_writes))
            self._pending_writes[save.key] = PendingWrite(save, future)

    @contextmanager
    def capturing_saves(self) -> Iterator[list[Save]]:
        """For a dry run: inside the block nothing is written, and saves go into the list that this yields."""
        self._captured_saves = []
        try:
            yield self._captured_saves
        finally:
            self._captured_saves = None

    def wait(self) -> None:
        """Wait until all writes and chores have ended or stalled."""
        require_same_process(self._process_id)
        if not self._writers.wait():
            self._report_write_error("it has stalled")
        self._chores.wait()

    def wait_for_chores(self) -> None:
        """Wait until the chores that are queued now have ended, or for the deadline."""
        wait([self._chores.submit(lambda: None)], self.deadline)

    def flush(self) -> None:
        self.wait()
        self.raise_write_error()

    def raise_write_error(self) -> None:
        """Raise if a write has failed since the last call."""
        with self._lock:
            message = self._write_error
            self._write_error = None
        if message:
            raise JblendError(message)

    def touch(self, keys: Iterable[bytes]) -> None:
        """Mark chunks' files as just used, whichever tier serves them."""
        names = list(map(chunk_name, keys))
        folder = self.folder
        if folder and self._captured_saves is None:
            self.later(lambda: folder.catalog.touch(names) if folder.exists() else None)

    def later(self, chore: Callable[[], object]) -> None:
        """Run a chore in the background, and ignore its errors. A read-only or stalled store does without it."""
        if not self._chores.stalled:
            self._chores.submit(chore)

    def by_deadline(self, read: Callable[[], Result]) -> Result:
        """Run a read that encoding cannot stand in for, and return its result. Raises if it fails or is late."""
        future = ThreadPool(max_threads=1, stall_seconds=self.deadline).submit(read)
        if not wait([future], timeout=self.deadline).done:
            raise StoreUnavailable(f"the store {self.folder} did not answer in {self.deadline:g} s (store_deadline)")
        try:
            with files.reporting_errors("read the store", self.folder):
                return future.result()
        except UnknownDocument:
            raise
        except JblendError as error:
            raise StoreUnavailable(str(error)) from None

    def removed(self, device_keys: Callable[[], Iterable[bytes]]) -> Future[set[bytes]] | None:
        """Start looking for cached chunks that another process has removed. Returns None if no look is due."""
        if self.folder is None or monotonic() - self._last_removal_poll < REMOVAL_POLL_SECONDS or self._chores.stalled:
            return None
        self._last_removal_poll = monotonic()
        return self._chores.submit(lambda: self._find_removed(device_keys))

    def take_removed_saves(self) -> set[bytes]:
        """Return, once, the keys of chunks that were removed while a request was encoding them."""
        with self._lock:
            keys = self._removed_saves
            self._removed_saves = set()
        return keys

    def forget(self, keys: Iterable[bytes]) -> None:
        """Drop these entries from the host cache."""
        with self._lock:
            self._host_cache.discard(keys)

    def serialize(self, save: Save, kv: Arrays) -> bytes:
        """Return the bytes of a chunk's file. `kv` is `save.kv`, downloaded."""
        metadata = {"model": self._model_key.hex()}
        if save.digest_key:
            metadata["digest"] = save.digest_key.hex()
        return entry.serialize(save.key, parts.tensors_to_store(save.ids, kv, save.ranks), metadata)

    def _load_from_host(self, key: bytes, part: Part) -> Future[CacheEntry | None]:
        """Start uploading an entry of the host cache, and pin it meanwhile. The caller holds the lock."""

        def unpin(_: object) -> None:
            with self._lock:
                self._host_cache.unpin(key)

        host_entry = self._host_cache[key]
        assert isinstance(host_entry, HostEntry)
        self._host_cache.pin(key, host_entry)
        if part.kind == "kv":
            self.count("host_hits")
        future: Future[CacheEntry | None] = self._uploader.submit(lambda: self._upload(part, host_entry.arrays))
        future.add_done_callback(unpin)
        return future

    def _read_from_store(self, part: Part, earlier_reads: list[Future[CacheEntry | None]]) -> CacheEntry | None:
        """On a reader's thread: let `earlier_reads` have the bandwidth, then read a part and upload it."""
        assert self.folder is not None
        wait(earlier_reads, timeout=self.deadline / 2)
        try:
            try:
                arrays = parts.read_part(self.folder.reader(part.key), part)
            except entry.DamagedFile:  # it may only have been replaced between two of our reads, so try once more
                arrays = parts.read_part(self.folder.reader(part.key), part)
        except FileNotFoundError:
            return None
        except (entry.DamagedFile, entry.NewerFormat, OSError) as error:
            if isinstance(error, entry.DamagedFile):
                self._damaged_keys.add(part.key)
            self.count("store_errors")
            self._warn_once("read", f"encoding a chunk, since {self.folder}/{chunk_name(part.key)} failed: {error}")
            return None
        if arrays is None:
            return None
        if part.kind != "outline":
            self._cache_on_host(part.digest_key or part.key, arrays)
        if part.kind == "kv":
            self.count("store_hits")
        return self._upload(part, arrays)

    def _upload(self, part: Part, arrays: Arrays) -> CacheEntry:
        """Turn a part's arrays into a back end's entry. Ranks stay on the host."""
        return arrays["ranks"] if part.kind == "ranks" else self.transfers.upload(arrays)

    def _write_through(self, save: Save, earlier_writes: list[Future[None]]) -> None:
        """On a writer's thread: wait for any earlier write of this chunk, then download it into both tiers."""
        try:
            wait(earlier_writes)
            self._write(save)
        except Exception as error:  # nobody waits on this thread, so whatever goes wrong is reported from here
            self._report_write_error(getattr(error, "strerror", None) or error)
        finally:
            with self._lock:
                self._unwritten_bytes -= save.kv.nbytes
                if self._pending_writes[save.key].save is save:
                    del self._pending_writes[save.key]

    def _write(self, save: Save) -> None:
        folder = self.folder
        if folder and folder.removed_since(save.key, save.requested_at):
            self._note_removed(save)
            return
        folder_lacks_it = folder and (save.key in self._damaged_keys or not folder.holds(save.key, save.digest_key))
        if not folder_lacks_it and not self._host_cache.limit:
            return
        kv = self.transfers.download(save.kv, len(save.ids))
        self._cache_on_host(save.key, kv)
        if save.digest_key and save.ranks is not None:
            self._cache_on_host(save.digest_key, {"ranks": save.ranks})
        if folder and folder_lacks_it:
            data = self.serialize(save, kv)
            evicted = folder.put(save.key, data, in_use={chunk_name(key) for key in self.in_use})
            self.count("store_evictions", evicted)
            self.count("store_written_bytes", len(data))
            self.count("store_writes")
            self._damaged_keys.discard(save.key)
            if folder.removed_since(save.key, save.requested_at):
                folder.catalog.delete_files([chunk_name(save.key)])
                self._note_removed(save)

    def _note_removed(self, save: Save) -> None:
        with self._lock:
            self._removed_saves.add(save.key)

    def _report_write_error(self, cause: object) -> None:
        self._write_error = f"cannot write to the store {self.folder}: {cause}"
        self.count("store_write_errors")
        self._warn_once("write", self._write_error)

    def _cache_on_host(self, key: bytes, arrays: Arrays) -> None:
        with self._lock:
            self._host_cache.add(key, HostEntry(arrays))

    def _find_removed(self, device_keys: Callable[[], Iterable[bytes]]) -> set[bytes]:
        """If the store has had a removal since the last look, return the cached keys that it has no file for."""
        assert self.folder is not None
        with suppress(OSError, JblendError):
            token = self.folder.read_settings().removal
            if token != self._removal_token:
                with self._lock:
                    keys = {*device_keys(), *self._host_cache.held()}
                gone = {key for key in keys if key not in self._pending_writes and not self.folder.holds(key, None)}
                self._removal_token = token
                return gone
        return set()

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned_about:
            self._warned_about.add(kind)
            log.warning("%s; engine.stats counts any more", message)


def _resolved(result: Any) -> Future[Any]:
    """Return a future that already has its result."""
    future: Future[Any] = Future()
    future.set_result(result)
    return future
