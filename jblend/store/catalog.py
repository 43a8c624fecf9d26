"""Keep a store under its quota, by a SQLite table of each chunk file's size and last use.

The files are the truth, and a catalog that is lost or damaged is rebuilt from a listing. Reading a chunk never asks it.
A kill can leave it counting a file that is gone, but never missing one that is there.
"""

import errno
import os
import sqlite3
import threading
import time
from collections.abc import Container, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress

from filelock import FileLock

from jblend.store.filesystem import PARTIAL_NAME, FileSystem

CATALOG_FILE = "catalog-1.sqlite"
LOCK_FILE = "lock"
ABANDONED_SECONDS = 600  # the writer of a partial file this old is taken for dead
RELIST_SECONDS = 600  # how long one process trusts its listing of a URL
SCHEMA = (
    "CREATE TABLE files (name TEXT PRIMARY KEY, size INTEGER, used REAL) WITHOUT ROWID",
    "CREATE INDEX by_use ON files (used)",
    "CREATE TABLE total AS SELECT 0 AS size",
    "CREATE TRIGGER added AFTER INSERT ON files BEGIN UPDATE total SET size = size + new.size; END",
    "CREATE TRIGGER dropped AFTER DELETE ON files BEGIN UPDATE total SET size = size - old.size; END",
)


class Catalog:
    """Counts a store's chunk files, and evicts the least recently used.

    A local store has one for all processes, behind a file lock. A URL has no locks, so each process keeps its own.
    """

    def __init__(self, file_system: FileSystem) -> None:
        self._file_system = file_system
        self._in_memory_db: sqlite3.Connection | None = None  # only for a URL
        self._last_listed = 0.0
        self._lock: AbstractContextManager[object] = threading.RLock()
        if file_system.is_local:
            self._lock = FileLock(file_system.path(LOCK_FILE), timeout=60, poll_interval=0.005)

    def __del__(self) -> None:
        if self._in_memory_db:
            self._in_memory_db.close()

    def locked(self) -> AbstractContextManager[object]:
        """Return the store's write lock, which is reentrant."""
        return self._lock

    def reserve(self, partial_name: str, size: int, limit: int | None, in_use: Container[str]) -> int:
        """Count a file before it is written, and return how many others were evicted for it. Those `in_use` stay."""
        if limit is not None and size > limit:
            raise OSError(errno.EFBIG, f"a chunk of {size:,} bytes is over the store's limit of {limit:,}")
        with self._transaction(relist_if_stale=limit is not None) as db:
            evicted = 0 if limit is None else self._evict(db, limit - size, in_use)
            fits = limit is None or _total_bytes(db) + size <= limit
            if fits:
                _set_row(db, partial_name, size, time.time())
        if not fits:  # raised out here, so that the evictions are committed
            raise OSError(errno.ENOSPC, f"chunks in use fill the store's limit of {limit:,} bytes")
        return evicted

    def publish(self, partial_name: str, final_name: str, size: int) -> None:
        """Rename a file that was reserved and written, and count it under its final name."""
        if not self._file_system.is_local:  # a rename there is slow, and no lock keeps other processes out anyway
            self._file_system.rename(partial_name, final_name)
        with self._transaction() as db:
            if self._file_system.is_local:
                self._file_system.rename(partial_name, final_name)
            _delete_row(db, partial_name)
            _set_row(db, final_name, size, time.time())

    def delete_files(self, names: Iterable[str]) -> None:
        with self._transaction() as db:
            for name in names:
                self._delete_file(db, name)

    def touch(self, names: Iterable[str]) -> None:
        """Mark files as just used."""
        with self._transaction() as db:
            db.executemany("UPDATE files SET used = ? WHERE name = ?", [(time.time(), name) for name in names])

    def evict_to(self, limit: int) -> int:
        with self._transaction(relist_if_stale=True) as db:
            return self._evict(db, limit, in_use=())

    def relist(self) -> None:
        """Make the table agree with the files that are there now."""
        with self._transaction() as db:
            self._relist(db)

    def _evict(self, db: sqlite3.Connection, max_bytes: int, in_use: Container[str]) -> int:
        """Delete the least recently used files until `max_bytes` are left, and return how many went."""
        evicted = 0
        skipped = 0
        while _total_bytes(db) > max_bytes:
            oldest = db.execute("SELECT name, used FROM files ORDER BY used LIMIT 1 OFFSET ?", (skipped,)).fetchone()
            if oldest is None:
                break
            name, last_used = oldest
            if name in in_use or _is_being_written(name, last_used):
                skipped += 1
            else:
                self._delete_file(db, name)
                evicted += 1
        return evicted

    def _delete_file(self, db: sqlite3.Connection, name: str) -> None:
        self._file_system.remove(name)
        _delete_row(db, name)
        partial = PARTIAL_NAME.fullmatch(name)
        if partial:  # its writer may have died just after the rename, and left a file that has no row
            with suppress(FileNotFoundError):
                _set_row(db, partial["final_name"], self._file_system.size(partial["final_name"]), time.time())

    def _relist(self, db: sqlite3.Connection) -> None:
        last_used = dict(db.execute("SELECT name, used FROM files"))
        listing = list(self._file_system.list_files("chunks"))
        for name in last_used.keys() - {file.name for file in listing}:
            if not _is_being_written(name, last_used[name]):
                _delete_row(db, name)
        for name, size, modified in listing:
            is_reserved = name in last_used and PARTIAL_NAME.fullmatch(name)  # and still growing to its row's size
            if not is_reserved:
                _set_row(db, name, size, last_used.get(name, modified))
        self._last_listed = time.time()

    @contextmanager
    def _transaction(self, relist_if_stale: bool = False) -> Iterator[sqlite3.Connection]:
        """Run the block as one transaction, under the lock. Only a URL's catalog goes stale, as others write there."""
        with self.locked():
            try:
                with self._connection() as db, db:  # `with db` commits, or rolls back
                    db.execute("BEGIN IMMEDIATE")
                    is_stale = not self._file_system.is_local and time.time() - self._last_listed > RELIST_SECONDS
                    if relist_if_stale and is_stale:
                        self._relist(db)
                    yield db
            except sqlite3.Error as error:
                self._discard_if_damaged(error)
                raise OSError(f"the store's catalog failed: {error}") from error

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        """Yield the database. A local one is opened each time, since another process may have replaced the file."""
        if not self._file_system.is_local:
            self._in_memory_db = self._in_memory_db or self._connect(":memory:")
            yield self._in_memory_db
            return
        try:
            db = self._connect(self._file_system.path(CATALOG_FILE))
        except sqlite3.Error as error:
            self._discard_if_damaged(error)
            db = self._connect(self._file_system.path(CATALOG_FILE))
        with closing(db):
            yield db

    def _connect(self, path: str) -> sqlite3.Connection:
        """Open a database, and create its tables if it has none."""
        db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        try:
            db.execute("PRAGMA synchronous = OFF")  # safe against a kill; after a power cut, `gc` lists anew
            if not db.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
                with db:
                    db.execute("BEGIN IMMEDIATE")
                    for statement in SCHEMA:
                        db.execute(statement)
                    if self._file_system.is_local:
                        self._relist(db)
        except BaseException:
            db.close()
            raise
        return db

    def _discard_if_damaged(self, error: sqlite3.Error) -> None:
        if self._file_system.is_local and getattr(error, "sqlite_errorname", "") in ("SQLITE_NOTADB", "SQLITE_CORRUPT"):
            os.remove(self._file_system.path(CATALOG_FILE))


def _is_being_written(name: str, last_used: float) -> bool:
    return PARTIAL_NAME.fullmatch(name) is not None and time.time() - last_used < ABANDONED_SECONDS


def _set_row(db: sqlite3.Connection, name: str, size: int, last_used: float) -> None:
    _delete_row(db, name)  # a REPLACE would not fire the trigger that lowers the total
    db.execute("INSERT INTO files VALUES (?, ?, ?)", (name, size, last_used))


def _delete_row(db: sqlite3.Connection, name: str) -> None:
    db.execute("DELETE FROM files WHERE name = ?", (name,))


def _total_bytes(db: sqlite3.Connection) -> int:
    return db.execute("SELECT size FROM total").fetchone()[0]
