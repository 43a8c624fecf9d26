"""The sizes of a store's chunk files and when each was last used, which is what its quota needs.

The files are the truth, and a catalog that is lost or damaged is listed anew. Reading a chunk never asks it. A kill can
leave it counting a file that is gone, but never missing one that is there.
"""

import errno
import os
import sqlite3
import threading
import time
from collections.abc import Container, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress

from filelock import FileLock

from jblend.store.filesystem import PARTIAL, FileSystem

FILE, LOCK = "catalog-1.sqlite", "lock"
ABANDONED = 600  # seconds after which an unfinished file has no writer
RELISTED = 600  # seconds for which one process's listing of a URL stands
SCHEMA = (
    "CREATE TABLE files (name TEXT PRIMARY KEY, size INTEGER, used REAL) WITHOUT ROWID",
    "CREATE INDEX by_use ON files (used)",
    "CREATE TABLE total AS SELECT 0 AS size",
    "CREATE TRIGGER added AFTER INSERT ON files BEGIN UPDATE total SET size = size + new.size; END",
    "CREATE TRIGGER dropped AFTER DELETE ON files BEGIN UPDATE total SET size = size - old.size; END",
)


class Catalog:
    """A folder has one for all processes, behind a file lock. A URL has no locks, so each process keeps its own."""

    def __init__(self, place: FileSystem) -> None:
        self._place, self._lock = place, threading.RLock()
        self._file_lock = FileLock(place.path(LOCK), timeout=60, poll_interval=0.005) if place.local else None
        self._own: sqlite3.Connection | None = None
        self._listed = 0.0

    def __del__(self) -> None:
        if self._own:
            self._own.close()

    def locked(self) -> AbstractContextManager[object]:
        return self._file_lock or self._lock

    def reserve(self, draft: str, size: int, limit: int | None, spared: Container[str]) -> int:
        """Count a file before it is written. Returns how many others were evicted for it."""
        if limit is not None and size > limit:
            raise OSError(errno.EFBIG, f"a chunk of {size:,} bytes is over the store's limit of {limit:,}")
        with self._transaction(limit is not None) as db:
            evicted = 0 if limit is None else self._evict(db, limit - size, spared)
            if fits := limit is None or _total(db) + size <= limit:
                _set(db, draft, size, time.time())
        if not fits:
            raise OSError(errno.ENOSPC, f"chunks in use fill the store's limit of {limit:,} bytes")
        return evicted

    def publish(self, draft: str, name: str, size: int) -> None:
        if not self._place.local:  # a rename there is slow, and no lock keeps other processes out anyway
            self._place.rename(draft, name)
        with self._transaction() as db:
            if self._place.local:
                self._place.rename(draft, name)
            db.execute("DELETE FROM files WHERE name = ?", (draft,))
            _set(db, name, size, time.time())

    def remove(self, names: Iterable[str]) -> None:
        with self._transaction() as db:
            for name in names:
                self._remove(db, name)

    def touch(self, names: Iterable[str]) -> None:
        with self._transaction() as db:
            db.executemany("UPDATE files SET used = ? WHERE name = ?", [(time.time(), name) for name in names])

    def trim(self, limit: int) -> int:
        with self._transaction(listed=True) as db:
            return self._evict(db, limit, ())

    def relist(self) -> None:
        with self._transaction() as db:
            self._list(db)

    def _evict(self, db: sqlite3.Connection, most: int, spared: Container[str]) -> int:
        evicted = passed = 0
        while _total(db) > most:
            if not (
                row := db.execute("SELECT name, used FROM files ORDER BY used LIMIT 1 OFFSET ?", (passed,)).fetchone()
            ):
                break
            if row[0] in spared or (PARTIAL.fullmatch(row[0]) and time.time() - row[1] < ABANDONED):
                passed += 1
            else:
                self._remove(db, row[0])
                evicted += 1
        return evicted

    def _remove(self, db: sqlite3.Connection, name: str) -> None:
        self._place.remove(name)
        db.execute("DELETE FROM files WHERE name = ?", (name,))
        if draft := PARTIAL.fullmatch(name):  # its writer may have died just after the rename
            with suppress(FileNotFoundError):
                _set(db, draft[1], self._place.size(draft[1]), time.time())

    def _list(self, db: sqlite3.Connection) -> None:
        used = dict(db.execute("SELECT name, used FROM files"))
        listed = list(self._place.under("chunks"))
        for name in used.keys() - {each.name for each in listed}:
            if not PARTIAL.fullmatch(name) or time.time() - used[name] >= ABANDONED:
                db.execute("DELETE FROM files WHERE name = ?", (name,))
        for name, size, written in listed:
            if not (name in used and PARTIAL.fullmatch(name)):  # a draft is still growing to what it reserved
                _set(db, name, size, used.get(name, written))
        self._listed = time.time()

    @contextmanager
    def _transaction(self, listed: bool = False) -> Iterator[sqlite3.Connection]:
        """With `listed`, a URL's catalog is brought up to date first."""
        with self.locked():
            try:
                with self._connection() as db, db:
                    db.execute("BEGIN IMMEDIATE")
                    if listed and not self._place.local and time.time() - self._listed > RELISTED:
                        self._list(db)
                    yield db
            except sqlite3.Error as error:
                self._discard_if_damaged(error)
                raise OSError(f"the store's catalog failed: {error}") from error

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        """A folder's is opened each time, since another process may have replaced the file."""
        if not self._place.local:
            self._own = self._own or self._connect(":memory:")
            yield self._own
            return
        try:
            db = self._connect(self._place.path(FILE))
        except sqlite3.Error as error:
            self._discard_if_damaged(error)
            db = self._connect(self._place.path(FILE))
        with closing(db):
            yield db

    def _connect(self, path: str) -> sqlite3.Connection:
        db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        try:
            db.execute("PRAGMA synchronous = OFF")  # safe against a kill; after a power cut, `gc` lists anew
            if not db.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
                with db:
                    db.execute("BEGIN IMMEDIATE")
                    for statement in SCHEMA:
                        db.execute(statement)
                    if self._place.local:
                        self._list(db)
        except BaseException:
            db.close()
            raise
        return db

    def _discard_if_damaged(self, error: sqlite3.Error) -> None:
        if self._place.local and getattr(error, "sqlite_errorname", "") in ("SQLITE_NOTADB", "SQLITE_CORRUPT"):
            os.remove(self._place.path(FILE))


def _set(db: sqlite3.Connection, name: str, size: int, used: float) -> None:
    db.execute("DELETE FROM files WHERE name = ?", (name,))
    db.execute("INSERT INTO files VALUES (?, ?, ?)", (name, size, used))


def _total(db: sqlite3.Connection) -> int:
    return db.execute("SELECT size FROM total").fetchone()[0]
