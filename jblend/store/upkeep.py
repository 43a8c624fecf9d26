"""Look after a store without its model: count, verify, remove and collect."""

import logging
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from jblend.errors import JblendError
from jblend.store import entry
from jblend.store.catalog import ABANDONED
from jblend.store.documents import Document, Documents, Unreadable, record_name
from jblend.store.filesystem import PARTIAL
from jblend.store.folder import Folder, chunk_name

log = logging.getLogger(__name__)


class Fault(NamedTuple):
    name: str
    cause: str
    damaged: bool  # if not, a later release wrote it or it could not be read, and it stays


def stats(folder: Folder) -> dict[str, Any]:
    sizes, marker = [each.size for _, each in folder.chunks()], folder.marker()
    documents = sum(1 for _ in Documents(folder).names())
    return {
        "documents": documents,
        "chunks": len(sizes),
        "bytes": sum(sizes),
        "limit": marker.limit,
        "dtype": marker.dtype,
    }


def readable(folder: Folder) -> Iterator[Document]:
    """The documents, with a warning for each record that cannot be read."""
    documents = Documents(folder)
    for name in documents.names():
        try:
            yield from filter(None, [documents.read(name)])
        except JblendError as error:
            log.warning("%s", error)


def verify(folder: Folder) -> Iterator[Fault | None]:
    """Read every file in full. None stands for one that is sound."""
    documents = Documents(folder)
    for key, listed in folder.chunks():
        try:
            reader = folder.reader(key)
            reader.read(reader.tensors)
            if folder.place.size(listed.name) != reader.size:
                raise entry.Damaged("it has bytes after its end")
            yield None
        except FileNotFoundError:
            pass  # evicted since the listing
        except (entry.Damaged, entry.Newer, OSError) as error:
            yield Fault(listed.name, str(error), isinstance(error, entry.Damaged))
    for name in documents.names():
        try:
            documents.read(name)
            yield None
        except (JblendError, OSError) as error:
            damaged = isinstance(error, Unreadable)
            yield Fault(name, "the record is damaged" if damaged else str(error), damaged)


def remove(folder: Folder, names: Sequence[str]) -> set[bytes]:
    """Documents by id, with the KV that no other has, and chunk files by key. Returns the keys that went.

    If a name is unknown, nothing is removed.
    """
    documents, ids = Documents(folder), set()
    keys: set[bytes] = set()
    named: set[bytes] = set()
    for name in names:
        if found := documents.get(name):
            ids.add(name)
            keys |= found.keys
        elif key := _stored_key(folder, name):
            named.add(key)
        else:
            whole, _ = documents.resolve(name)
            raise JblendError(f"{name!r} is one chunk of {whole.id!r}; only a whole document can be removed")
    for other in readable(folder) if keys else ():
        keys -= set() if other.id in ids else other.keys
    folder.catalog.remove(map(chunk_name, keys | named))  # first, so that after a kill the same command finishes
    for id in ids:
        folder.place.remove(record_name(id))
    folder.change(removal=secrets.token_hex(8))
    return keys | named


def collect(folder: Folder, unlisted: bool) -> None:
    """Delete what killed writers left, list the files anew, and keep the quota.

    With `unlisted`, also delete the KV that belongs to no document.
    """
    everything = [each for part in ("chunks", "documents") for each in folder.place.under(part)]
    old = [each.name for each in everything if time.time() - each.written >= ABANDONED]
    doomed = [name for name in old if PARTIAL.fullmatch(name)]
    if unlisted:
        stored = [key for key, _ in folder.chunks()]  # before the records, which an indexer writes first
        doomed += map(chunk_name, set(stored).difference(*(each.keys for each in Documents(folder))))
    for name in doomed:
        folder.place.remove(name)
    folder.catalog.relist()
    if (limit := folder.marker().limit) is not None:
        folder.catalog.trim(limit)


def _stored_key(folder: Folder, name: str) -> bytes | None:
    with suppress(ValueError, FileNotFoundError):
        if len(key := bytes.fromhex(name)) == 32:
            folder.place.size(chunk_name(key))
            return key
    return None
