"""Look after a store without its model: count, verify, remove and collect garbage."""

import logging
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from jblend.errors import JblendError, UnknownDocument
from jblend.store import encoders, entry
from jblend.store.catalog import ABANDONED_SECONDS
from jblend.store.documents import REGISTERED, DamagedRecord, Document, Documents, record_key, record_name
from jblend.store.filesystem import PARTIAL_NAME
from jblend.store.folder import TOMBSTONES, Folder, chunk_name
from jblend.store.segment import IndexEntry
from jblend.store.text_index import INDEXES, SEGMENT_NAME, TextIndex

log = logging.getLogger(__name__)

KEY_BYTES = 32
TOMBSTONE_SECONDS = 86_400  # no request waits as long


class StoreStats(NamedTuple):
    """What `jblend store stats` prints, under these names."""

    documents: int
    chunks: int
    bytes: int
    limit: int | None
    dtype: str | None
    registered: int  # the documents of all salts, which are not among `documents`
    link_tokens: int
    index_bytes: int


class Fault(NamedTuple):
    """A file that cannot be used."""

    name: str
    cause: str
    damaged: bool  # if so, `--fix` deletes it. It leaves a later release's file, an unreadable one, and an adapter's.


def stats(folder: Folder) -> StoreStats:
    """Count a store's documents, chunks and bytes from a listing."""
    sizes = [file.size for _, file in folder.chunks()]
    settings = folder.read_settings()
    documents, *registered = (sum(1 for _ in records.record_names()) for records in Documents(folder).of_all_owners())
    index_files = folder.file_system.list_files(INDEXES)
    return StoreStats(
        documents=documents,
        chunks=len(sizes),
        bytes=sum(sizes),
        limit=settings.limit,
        dtype=settings.dtype,
        registered=sum(registered),
        link_tokens=settings.link_tokens or 0,
        index_bytes=sum(file.size for file in index_files if SEGMENT_NAME.fullmatch(file.name)),
    )


def readable_documents(folder: Folder, salt: str = "", after: str | None = None) -> Iterator[Document]:
    """Yield the operator's documents, or a salt's, and log a warning for each record that cannot be read.

    They come in the order of their records' names, and with `after` only those that follow that id.
    """
    records = Documents(folder).of_salt(salt)
    last_skipped = "" if after is None else record_name(after, records.owner)
    for name in records.record_names():
        if name <= last_skipped:
            continue
        try:
            document = records.read_record(name)
            if document:
                yield document
        except JblendError as error:
            log.warning("%s", error)


def passages(folder: Folder) -> Iterator[tuple[str, str]]:
    """Yield the id and the text of every chunk of the documents that can be read."""
    taken_names = Documents(folder).taken_names()
    for document in readable_documents(folder):
        yield from document.passages(taken_names)


def verify(folder: Folder) -> Iterator[Fault | None]:
    """Read every file in full, and yield its fault, or None if it is sound."""
    for key, file in folder.chunks():
        try:
            reader = folder.reader(key)
            reader.read(reader.tensors)
            if folder.file_system.size(file.name) != reader.expected_size:
                raise entry.DamagedFile("it has bytes after its end")
            yield None
        except FileNotFoundError:
            pass  # evicted since the listing
        except (entry.DamagedFile, entry.NewerFormat, OSError) as error:
            yield Fault(file.name, str(error), damaged=isinstance(error, entry.DamagedFile))
    records = Documents(folder)
    for name in (name for owned in records.of_all_owners() for name in owned.record_names()):
        try:
            records.read_record(name)
            yield None
        except DamagedRecord:
            yield Fault(name, "the record is damaged", damaged=True)
        except (JblendError, OSError) as error:
            yield Fault(name, str(error), damaged=False)
    for index in TextIndex.all_in(folder):
        segments, unusable = index.read()
        yield from [None] * len(segments)
        for name, cause in unusable.items():
            yield Fault(name, str(cause), damaged=isinstance(cause, entry.DamagedFile))
    for name in encoders.record_names(folder):
        try:
            if adapter := encoders.read_record(folder, name):
                encoders.read_arrays(folder, adapter)
            yield None
        except (JblendError, OSError) as error:
            yield Fault(name, f"{error}; restore {encoders.ENCODERS}/, or index into a new store", damaged=False)


def remove(folder: Folder, names: Sequence[str], salt: str = "") -> set[bytes]:
    """Delete the operator's documents by id, or a salt's, with the KV that no other of theirs has.

    The operator may also name chunk files, by their key in hex.
    Returns the keys that went. If a name is unknown, nothing is removed.
    """
    records = Documents(folder).of_salt(salt)
    ids = set()
    document_keys: set[bytes] = set()
    named_keys = set()
    for name in names:
        document = records.get(name)
        if document:
            ids.add(name)
            document_keys |= document.keys
            continue
        if salt:
            raise UnknownDocument(f"no document {name[:200]!r} is registered under that cache_salt")
        key = _as_stored_key(folder, name)
        if key is None:
            document, _ = records.resolve(name)  # raises, unless the name is ID#N
            raise JblendError(f"{name!r} is one chunk of {document.id!r}; only a whole document can be removed")
        named_keys.add(key)

    if document_keys:
        for document in readable_documents(folder, salt):
            if document.id not in ids:
                document_keys -= document.keys

    # The chunks and the index go before the records, so that after a kill the same command finishes the job.
    removed_keys = document_keys | named_keys
    chunk_names = [chunk_name(key) for key in removed_keys]
    record_keys = {record_key(id, records.owner) for id in ids}
    tombstones = [*removed_keys, *record_keys]
    try:
        folder.note_removed(tombstones)
    except OSError:  # a full disk may be why they are being removed
        folder.catalog.delete_files(chunk_names)
        folder.note_removed(tombstones)
    folder.catalog.delete_files(chunk_names)
    _remove_from_indexes(folder, record_keys, records.owner)
    for id in ids:
        records.remove(id)
    folder.update_settings(removal=secrets.token_hex(8))
    # An indexer may have added them meanwhile. One that does so from here on sees `removal`, and takes them out itself.
    _remove_from_indexes(folder, record_keys, records.owner)
    return removed_keys


def _remove_from_indexes(folder: Folder, record_keys: set[bytes], owner: str) -> None:
    """Take documents out of every index that can have them. The operator may have indexed them under any salt."""
    for index in TextIndex.all_in(folder) if record_keys else ():
        if owner in ("", index.salt_hash):
            index.remove(record_keys)


def collect_garbage(folder: Folder, unlisted: bool) -> None:
    """Delete what killed writers left and what is outdated in the indexes, list the files anew, and keep the quota.

    With `unlisted`, also delete the KV that belongs to no document.
    """
    listing = [
        file for name in ("chunks", "documents", REGISTERED, INDEXES) for file in folder.file_system.list_files(name)
    ]
    old_names = [file.name for file in listing if time.time() - file.modified >= ABANDONED_SECONDS]
    garbage = [name for name in old_names if PARTIAL_NAME.fullmatch(name)]
    tombstones = folder.file_system.list_files(TOMBSTONES)
    garbage += [file.name for file in tombstones if time.time() - file.modified >= TOMBSTONE_SECONDS]
    if unlisted:
        # An indexer writes a record before its chunks, so the chunks must be listed before the records are read.
        orphan_keys = {key for key, _ in folder.chunks()}
        for records in Documents(folder).of_all_owners():
            for document in records:
                orphan_keys -= document.keys
        garbage += map(chunk_name, orphan_keys)
    for name in garbage:
        folder.file_system.remove(name)
    for index in TextIndex.all_in(folder):
        index.remove_outdated(partial(_is_current, Documents(folder).of_owner(index.salt_hash)))
    folder.catalog.relist()
    limit = folder.read_settings().limit
    if limit is not None:
        folder.catalog.evict_to(limit)


def _is_current(registered: Documents, indexed: IndexEntry) -> bool:
    """Say whether an entry of a salt's index agrees with its record. `registered` are that salt's own records."""
    records = registered if indexed.is_registered else registered.of_owner("")
    try:
        document = records.get_by_key(indexed.key)
    except JblendError:  # `verify` reports it
        return True
    return document is not None and document.stamp == indexed.stamp


def _as_stored_key(folder: Folder, name: str) -> bytes | None:
    """Return the key that `name` spells in hex, if the store has such a chunk."""
    with suppress(ValueError, FileNotFoundError):
        key = bytes.fromhex(name)
        if len(key) == KEY_BYTES:
            folder.file_system.size(chunk_name(key))  # raises if there is no such file
            return key
    return None
