"""The tiers below the device, for an engine: host memory, then a folder. Their work runs on other threads."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any, NamedTuple, Protocol, TypeVar
from weakref import WeakSet

import numpy as np

from jblend.errors import JblendError
from jblend.host import files
from jblend.store import entry, parts
from jblend.store.documents import Documents
from jblend.store.entry import Arrays
from jblend.store.folder import Folder, chunk_name
from jblend.store.memory import ChunkCache, Entry
from jblend.store.parts import Part
from jblend.store.workers import Workers
from jblend.text.prompt import TokenIds

log = logging.getLogger(__name__)
Outcome = TypeVar("Outcome")

UNWRITTEN_BYTES = 2**30  # of device memory that waits for the writers, before encoding waits for them
WRITE_PATIENCE = 60  # seconds
REMOVALS_EVERY = 1  # seconds between looks at what other processes have removed
_OPEN: "WeakSet[Tiers]" = WeakSet()


class Transfers(Protocol):
    """Between a back end's entries and the arrays of a file. Any thread may call these."""

    def download(self, kv: Entry, tokens: int) -> Arrays: ...

    def upload(self, arrays: Arrays) -> Entry: ...


class Held(NamedTuple):
    """In host memory."""

    arrays: Arrays

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.arrays.values())


class Save(NamedTuple):
    key: bytes
    ids: TokenIds
    kv: Entry
    digest_key: bytes | None
    ranks: np.ndarray | None


class Tiers:
    def __init__(
        self, folder: Folder | None, host_bytes: int, deadline: float, transfers: Transfers, model: bytes
    ) -> None:
        self.folder, self.deadline, self.transfers = folder, deadline, transfers
        self.documents = None if folder is None else Documents(folder)
        self.in_use: Collection[bytes] = ()  # the loop keeps this up to date, and eviction spares them
        self._model, self._host, self._lock = model, ChunkCache(host_bytes), threading.RLock()
        self._readers, self._writers = Workers(4, deadline), Workers(4, WRITE_PATIENCE)
        # A stalled folder holds up its own threads, and not these.
        self._uploads, self._chores = Workers(1, deadline), Workers(1, deadline)
        self._counts: Counter[str] = Counter()
        self._saving: dict[bytes, tuple[Save, Future[None]]] = {}
        self._urgent: list[Future[Entry | None]] = []  # a selection needs these, so whole chunks wait for them
        self._unwritten = 0
        self._diverted: list[Save] | None = None
        self._damaged: set[bytes] = set()
        self._warned: set[str] = set()
        self._failure: str | None = None  # of a write, since the last flush
        self._removal, self._looked = folder.marker().removal if folder else "", monotonic()
        for other in list(_OPEN):  # what an earlier engine of this process encoded is a hit
            other._writers.wait()
        _OPEN.add(self)

    @property
    def counts(self) -> Counter[str]:
        with self._lock:
            return self._counts + Counter(host_cache_bytes=self._host.nbytes, host_evictions=self._host.evictions)

    def count(self, name: str, amount: int = 1) -> None:
        with self._lock:
            self._counts[name] += amount

    def load(self, part: Part) -> Future[Entry | None]:
        """None is a miss, whatever its cause."""
        with self._lock:
            saving, key = self._saving.get(part.key), part.digest_key if part.kind == "ranks" else part.key
            if saving and part.kind == "kv":
                return _done(saving[0].kv)
            if saving and part.kind == "ranks" and saving[0].digest_key == key:
                return _done(saving[0].ranks)
            if key is not None and key in self._host:
                if part.kind == "outline":  # the whole is as near
                    return _done(None)
                self._host.pin(key, self._host[key])
                return self._from_host(key, part)
        if self.folder is None or part.key in self._damaged:
            return _done(None)
        if self._readers.stalled:
            self.count("store_timeouts", part.kind == "kv")
            return _done(None)
        self._urgent = [each for each in self._urgent if not each.done()]
        ahead = self._urgent.copy() if part.kind == "kv" else []
        future = self._readers.submit(lambda: self._read(part, ahead))
        if part.kind != "kv":
            self._urgent.append(future)
        return future

    def save(self, save: Save) -> None:
        """Returns at once, unless the writers are far behind."""
        if self._diverted is not None:
            return self._diverted.append(save)
        if not self._writers.wait(lambda: self._unwritten < UNWRITTEN_BYTES) and self._unwritten >= UNWRITTEN_BYTES:
            return self._failed_to_write("it has stalled")
        with self._lock:
            before = self._saving.get(save.key)
            self._unwritten += save.kv.nbytes
            self._saving[save.key] = save, self._writers.submit(lambda: self._write(save, before and before[1]))

    @contextmanager
    def diverted(self) -> Iterator[list[Save]]:
        """For a dry run: what would be written goes into this list."""
        self._diverted = []
        try:
            yield self._diverted
        finally:
            self._diverted = None

    def wait(self) -> None:
        if not self._writers.wait():
            self._failed_to_write("it has stalled")
        self._chores.wait()

    def flush(self) -> None:
        self.wait()
        self.require_writes()

    def require_writes(self) -> None:
        """Raises if one has failed since the last call."""
        with self._lock:
            failure, self._failure = self._failure, None
        if failure:
            raise JblendError(failure)

    def touch(self, keys: Iterable[bytes]) -> None:
        """Mark chunks as used, whichever tier serves them."""
        names = list(map(chunk_name, keys))
        if (folder := self.folder) and self._diverted is None:
            self.later(lambda: folder.catalog.touch(names) if folder.exists else None)

    def later(self, chore: Callable[[], object]) -> None:
        """For what a read-only or stalled folder can do without."""
        if not self._chores.stalled:
            self._chores.submit(chore)

    def by_deadline(self, job: Callable[[], Outcome]) -> Outcome:
        """For a read that nothing can stand in for."""
        future = Workers(1, self.deadline).submit(job)
        if not wait([future], self.deadline).done:
            raise JblendError(f"the store {self.folder} did not answer in {self.deadline:g} s (store_deadline)")
        with files.reporting_errors("read the store", self.folder):
            return future.result()

    def removed(self, held: Callable[[], Iterable[bytes]]) -> Future[set[bytes]] | None:
        """Now and then, look for removals by other processes. Returns which keys of `held()` the folder has lost."""
        if self.folder is None or monotonic() - self._looked < REMOVALS_EVERY or self._chores.stalled:
            return None
        self._looked = monotonic()
        return self._chores.submit(lambda: self._removed(held))

    def forget(self, keys: Iterable[bytes]) -> None:
        with self._lock:
            self._host.discard(keys)

    def serialize(self, save: Save, kv: Arrays) -> bytes:
        notes = {"model": self._model.hex()} | ({"digest": save.digest_key.hex()} if save.digest_key else {})
        return entry.serialize(save.key, parts.contents(save.ids, kv, save.ranks), notes)

    def _from_host(self, key: bytes, part: Part) -> Future[Entry | None]:
        def unpin(_: object) -> None:
            with self._lock:
                self._host.unpin(key)

        held = self._host[key]
        assert isinstance(held, Held)
        self._counts["host_hits"] += part.kind == "kv"
        future: Future[Entry | None] = self._uploads.submit(lambda: self._as_entry(part, held.arrays))
        future.add_done_callback(unpin)
        return future

    def _read(self, part: Part, ahead: list[Future[Entry | None]]) -> Entry | None:
        assert self.folder is not None
        wait(ahead, self.deadline / 2)
        try:
            try:
                arrays = parts.read(self.folder.reader(part.key), part)
            except entry.Damaged:  # or it was replaced between two reads
                arrays = parts.read(self.folder.reader(part.key), part)
        except FileNotFoundError:
            return None
        except (entry.Damaged, entry.Newer, OSError) as error:
            if isinstance(error, entry.Damaged):
                self._damaged.add(part.key)
            self.count("store_errors")
            self._warn("read", f"encoding a chunk, since {self.folder}/{chunk_name(part.key)} failed: {error}")
            return None
        if arrays is None:
            return None
        if part.kind != "outline":
            self._hold(part.digest_key or part.key, arrays)
        self.count("store_hits", part.kind == "kv")
        return self._as_entry(part, arrays)

    def _as_entry(self, part: Part, arrays: Arrays) -> Entry:
        return arrays["ranks"] if part.kind == "ranks" else self.transfers.upload(arrays)

    def _write(self, save: Save, before: Future[None] | None) -> None:
        try:
            wait([before] if before else [])
            self._hold(save.key, kv := self.transfers.download(save.kv, len(save.ids)))
            if save.digest_key and save.ranks is not None:
                self._hold(save.digest_key, {"ranks": save.ranks})
            if self.folder and (save.key in self._damaged or not self.folder.holds(save.key, save.digest_key)):
                spared = {chunk_name(key) for key in self.in_use}
                self.count("store_evictions", self.folder.put(save.key, data := self.serialize(save, kv), spared))
                self.count("store_written_bytes", len(data))
                self.count("store_writes")
                self._damaged.discard(save.key)
        except Exception as error:  # nobody waits on this thread, so whatever goes wrong is reported from here
            self._failed_to_write(getattr(error, "strerror", None) or error)
        finally:
            with self._lock:
                self._unwritten -= save.kv.nbytes
                if self._saving[save.key][0] is save:
                    del self._saving[save.key]

    def _failed_to_write(self, cause: object) -> None:
        self._failure = f"cannot write to the store {self.folder}: {cause}"
        self.count("store_write_errors")
        self._warn("write", self._failure)

    def _hold(self, key: bytes, arrays: Arrays) -> None:
        with self._lock:
            self._host.pin(key, Held(arrays))
            self._host.unpin(key)
            self._host.trim()

    def _removed(self, held: Callable[[], Iterable[bytes]]) -> set[bytes]:
        assert self.folder is not None
        with suppress(OSError, JblendError):
            if (removal := self.folder.marker().removal) != self._removal:
                with self._lock:
                    keys = {*held(), *self._host.held()}
                gone = {key for key in keys if key not in self._saving and not self.folder.holds(key, None)}
                self._removal = removal
                return gone
        return set()

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            log.warning("%s; engine.stats counts any more", message)


def _done(outcome: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(outcome)
    return future
