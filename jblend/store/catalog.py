"""Keep a store under its quota, by a SQLite table of each chunk file's size and last use.

The files are the truth, and a catalog that is lost or damaged is rebuilt from a listing. Reading a chunk never asks it.
A kill can leave it counting a file that is gone, but never missing one that is there.
"""

import errno
import os
import re
import sqlite3
import threading
import time
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from typing import TypeVar

from filelock import FileLock

from jblend.store.filesystem import PARTIAL_NAME, FileSystem

CATALOG_FILE = "catalog-1.sqlite"
LOCK_FILE = "lock"
ABANDONED_SECONDS = 600  # the writer of a partial file this old is taken for dead
RELIST_SECONDS = 600  # how long one process trusts its listing of a URL
FILE_NAME = re.compile(r"chunks/[^/\0]+/[^/\0]+")
# What using a damaged catalog, or another user's, can raise; and SQLite's errors that a new one would not mend.
DAMAGE = (sqlite3.Error, ValueError, TypeError)
DISK_ERRORS = ("SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_BUSY")
Result = TypeVar("Result")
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
        self._is_verified = False  # this process has checked the whole table
        self._lock: AbstractContextManager[object] = threading.RLock()
        if file_system.is_local:  # who may use the lock is for the folder's permissions to say
            self._lock = FileLock(file_system.path(LOCK_FILE), timeout=60, mode=0o666, poll_interval=0.005)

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

        def make_room(db: sqlite3.Connection) -> tuple[int, bool]:
            evicted = 0 if limit is None else self._evict(db, limit - size, in_use)
            fits = limit is None or _total_bytes(db) + size <= limit
            if fits:
                _set_row(db, partial_name, size, time.time())
            return evicted, fits

        evicted, fits = self._transact(make_room)
        if not fits:  # raised out here, so that the evictions are committed
            raise OSError(errno.ENOSPC, f"chunks in use fill the store's limit of {limit:,} bytes")
        return evicted

    def publish(self, partial_name: str, final_name: str, size: int) -> None:
        """Count a file that was reserved, and has been written, under its final name."""

        def move_row(db: sqlite3.Connection) -> None:
            _delete_row(db, partial_name)
            _set_row(db, final_name, size, time.time())

        self._transact(move_row)

    def delete_files(self, names: Collection[str]) -> None:
        def delete(db: sqlite3.Connection) -> None:
            for name in names:
                self._delete_file(db, name)

        self._transact(delete)

    def touch(self, names: Iterable[str]) -> None:
        """Mark files as just used."""
        rows = [(time.time(), name) for name in names]
        self._transact(lambda db: db.executemany("UPDATE files SET used = ? WHERE name = ?", rows))

    def evict_to(self, limit: int) -> int:
        return self._transact(lambda db: self._evict(db, limit, in_use=()))

    def relist(self) -> None:
        """Make the table agree with the files that are there now."""

        def verify_and_relist(db: sqlite3.Connection) -> None:
            _verify(db)
            self._relist(db)

        self._transact(verify_and_relist)

    def _evict(self, db: sqlite3.Connection, max_bytes: int, in_use: Container[str]) -> int:
        """Delete the least recently used files until `max_bytes` are left, and return how many went."""
        if not self._is_verified:  # a wrong total would evict everything, or nothing
            _verify(db)
            self._is_verified = True
        if not self._file_system.is_local and time.time() - self._last_listed > RELIST_SECONDS:  # others write there
            self._relist(db)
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

    def _transact(self, work: Callable[[sqlite3.Connection], Result]) -> Result:
        """Run `work` as one transaction, under the lock. If the catalog is of no use, make a new one and try again."""
        with self.locked():
            try:
                return self._transact_once(work)
            except DAMAGE as error:
                if not self._file_system.is_local or getattr(error, "sqlite_errorname", "").startswith(DISK_ERRORS):
                    raise OSError(f"the store's catalog failed: {error}") from error
            for suffix in ("", "-journal", "-wal", "-shm"):
                self._file_system.remove(CATALOG_FILE + suffix)
            try:
                return self._transact_once(work)
            except sqlite3.Error as error:
                raise OSError(f"the store's catalog failed: {error}") from error

    def _transact_once(self, work: Callable[[sqlite3.Connection], Result]) -> Result:
        with self._connection() as db, db:  # `with db` commits, or rolls back
            db.execute("BEGIN IMMEDIATE")
            return work(db)

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        """Yield the database. A local one is opened each time, since another process may have replaced the file."""
        if not self._file_system.is_local:
            self._in_memory_db = self._in_memory_db or self._connect(":memory:")
            yield self._in_memory_db
            return
        path = self._file_system.path(CATALOG_FILE)
        if not os.path.exists(path):  # SQLite would make it 0644, whatever the umask
            open(path, "ab").close()
            self._file_system.share(CATALOG_FILE)
        with closing(self._connect(path)) as db:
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


def _verify(db: sqlite3.Connection) -> None:
    """Raise if the table is damaged. Much damage raises nothing by itself, and only gives wrong counts."""
    statements = {sql for (sql,) in db.execute("SELECT sql FROM sqlite_master WHERE name != 'total'")}
    rows = db.execute("SELECT name, size, used FROM files").fetchall()
    is_sound = (
        db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        and statements == {statement for statement in SCHEMA if "TABLE total" not in statement}
        and all(FILE_NAME.fullmatch(name) and isinstance(last_used, float) for name, _, last_used in rows)
        and db.execute("SELECT size FROM total").fetchall() == [(sum(size for _, size, _ in rows),)]
    )
    if not is_sound:
        raise sqlite3.DatabaseError("it is damaged")


def _is_being_written(name: str, last_used: float) -> bool:
    return PARTIAL_NAME.fullmatch(name) is not None and time.time() - last_used < ABANDONED_SECONDS


def _set_row(db: sqlite3.Connection, name: str, size: int, last_used: float) -> None:
    _delete_row(db, name)  # a REPLACE would not fire the trigger that lowers the total
    db.execute("INSERT INTO files VALUES (?, ?, ?)", (name, size, last_used))


def _delete_row(db: sqlite3.Connection, name: str) -> None:
    db.execute("DELETE FROM files WHERE name = ?", (name,))


def _total_bytes(db: sqlite3.Connection) -> int:
    return db.execute("SELECT size FROM total").fetchone()[0]
