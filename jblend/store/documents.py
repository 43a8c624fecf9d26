"""Keep a record of each indexed document: the text of its chunks, and the keys of their KV.

Records outlive eviction, so a prompt that names a document can always encode it again.
"""

import hashlib
import json
import re
import threading
import time
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import count
from typing import NamedTuple, cast

from jblend import errors
from jblend.errors import JblendError
from jblend.store.folder import Folder, chunk_name
from jblend.store.memory import ChunkCache

RECORD_NAME = re.compile(r"documents/[0-9a-f]{2}/[0-9a-f]{64}\.json")
RETIRED = ".retired"  # after the name of a removed record, whose id must not come to mean another's chunk
CHUNK_ID = re.compile(r"(?P<document_id>.*)#0*(?P<number>[1-9][0-9]{0,8})", re.DOTALL)
MAX_CACHED_CHARACTERS = 2**26  # of the records that a process keeps parsed


class DamagedRecord(JblendError):
    """A record cannot be parsed, or fails its checksum."""


@dataclass(frozen=True)
class Document:
    """The record of one indexed document. Its file spells the names of these fields."""

    id: str
    source: str  # "TEXT_HASH/CHUNK_TOKENS": while that stays the same, the document is not split again
    chunks: tuple[str, ...]
    keys: frozenset[bytes]  # under every model and setting, and of its earlier texts too

    def passages(self, taken_names: Container[str]) -> Iterator[tuple[str, str]]:
        """Yield each chunk as (the id that names just that chunk, its text), given `Documents.taken_names`.

        That is ID#N. Where another document has or had that very id, N gets leading zeros.
        """
        if len(self.chunks) == 1:
            yield self.id, self.chunks[0]
            return
        for number, text in enumerate(self.chunks, 1):
            ids = (f"{self.id}#{'0' * zeros}{number}" for zeros in count())
            yield next(id for id in ids if record_name(id) not in taken_names), text


def id_hash(id: str) -> bytes:
    return hashlib.sha256(id.encode()).digest()


def record_name(id: str) -> str:
    """Return the name of the file that holds a document's record."""
    digits = id_hash(id).hex()
    return f"documents/{digits[:2]}/{digits}.json"


class _ParsedRecord(NamedTuple):
    """An entry of the cache of records."""

    file_version: str
    document: Document
    nbytes: int


class Documents:
    """A store's records. Methods raise `OSError` if the folder fails, and `JblendError` for a bad record."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._parsed = ChunkCache(MAX_CACHED_CHARACTERS)
        self._parsed_lock = threading.Lock()

    def get(self, id: str) -> Document | None:
        return self.read_record(record_name(id))

    def get_unless_damaged(self, id: str) -> Document | None:
        try:
            return self.get(id)
        except DamagedRecord:
            return None

    def resolve(self, name: str) -> tuple[Document, slice]:
        """Return a document, and which of its chunks are meant: an id means all, and ID#N means the Nth."""
        document = self._get_cached(name)
        if document:
            return document, slice(None)
        chunk_id = CHUNK_ID.fullmatch(name)
        document = self._get_cached(chunk_id["document_id"]) if chunk_id else None
        if chunk_id is None or document is None or self._is_retired(name):
            raise errors.UnknownDocument(
                f"the store {self._folder} has no document {name[:200]!r}; `jblend store ls` lists the ids"
            )
        number = int(chunk_id["number"])
        if number > len(document.chunks):
            raise errors.UnknownDocument(f"the document {document.id[:200]!r} has only {len(document.chunks):,} chunks")
        return document, slice(number - 1, number)

    def put(self, id: str, source: str, chunks: Sequence[str], keys: Iterable[bytes]) -> None:
        """Write a document's record. It inherits the keys of any earlier record of that id."""
        self._folder.create()
        with self._folder.catalog.locked():
            earlier = self.get_unless_damaged(id)
            earlier_keys = earlier.keys if earlier else frozenset()
            self._write_record(Document(id, source, tuple(chunks), earlier_keys.union(keys)))

    def link(self, id: str, keys: Collection[bytes]) -> None:
        """Add keys to a document's record, so that removing the document finds that KV too."""
        started = time.time()
        with self._folder.catalog.locked():
            document = self.get(id)
            if document:
                self._write_record(replace(document, keys=document.keys.union(keys)))
            if document is None or self._folder.removed_since(id_hash(id), started):  # `rm` did not know these keys
                self._folder.file_system.remove(record_name(id))
                self._folder.note_removed(keys)
                self._folder.catalog.delete_files([chunk_name(key) for key in keys])

    def remove(self, id: str) -> None:
        """Delete a document's record."""
        file_system = self._folder.file_system
        with self._folder.catalog.locked():
            if CHUNK_ID.fullmatch(id):
                file_system.write_atomically(record_name(id) + RETIRED, b'{"version": 1}')
            file_system.remove(record_name(id))

    def taken_names(self) -> set[str]:
        """Return the record names of all the ids that name a document, or are retired."""
        return {file.name.removesuffix(RETIRED) for file in self._folder.file_system.list_files("documents")}

    def record_names(self) -> Iterator[str]:
        listing = self._folder.file_system.list_files("documents")
        return (file.name for file in listing if RECORD_NAME.fullmatch(file.name))

    def __iter__(self) -> Iterator[Document]:
        return filter(None, map(self.read_record, self.record_names()))

    def read_record(self, name: str) -> Document | None:
        """Read and check the record in the file `name`. Returns None if there is no such file."""
        try:
            data = self._folder.file_system.read(name)
        except FileNotFoundError:
            return None
        path = f"{self._folder}/{name}"
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            table = json.loads(data)
            if table["version"] != 1:
                raise errors.invalid_value(f"the version of {path}", "1", table["version"])
            keys = frozenset(map(bytes.fromhex, table["keys"]))
            document = Document(table["id"], table["source"], tuple(table["chunks"]), keys)
            if table["checksum"] == _checksum(document) and record_name(document.id) == name:
                return document
        raise DamagedRecord(f"{path} is damaged; index its document again, or `jblend store verify --fix`")

    def _is_retired(self, id: str) -> bool:
        with suppress(FileNotFoundError):
            return self._folder.file_system.size(record_name(id) + RETIRED) > 0
        return False

    def _get_cached(self, id: str) -> Document | None:
        """Do `get`, but parse a record again only if its file has changed. One passage of a book then costs little."""
        try:
            file_version = self._folder.file_system.version(record_name(id))
        except FileNotFoundError:
            file_version = None
        key = id_hash(id)
        with self._parsed_lock:
            if key in self._parsed:
                cached = cast(_ParsedRecord, self._parsed[key])
                if cached.file_version == file_version:
                    return cached.document
            self._parsed.discard([key])
        document = self.get(id) if file_version else None
        if document and file_version:
            size = sum(map(len, document.chunks)) + 100 * len(document.keys)
            with self._parsed_lock:
                self._parsed.add(key, _ParsedRecord(file_version, document, size))
        return document

    def _write_record(self, document: Document) -> None:
        table = {"version": 1} | asdict(document) | {"keys": _hex_keys(document), "checksum": _checksum(document)}
        self._folder.file_system.write_atomically(record_name(document.id), json.dumps(table).encode())


def _hex_keys(document: Document) -> list[str]:
    return sorted(key.hex() for key in document.keys)


def _checksum(document: Document) -> str:
    covered = json.dumps([document.id, document.source, document.chunks, _hex_keys(document)], separators=(",", ":"))
    return hashlib.sha256(covered.encode()).hexdigest()
