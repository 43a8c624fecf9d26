"""Keep a record of each indexed document: the text of its chunks, and the keys of their KV.

Records outlive eviction, so a prompt that names a document can always encode it again.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace

from jblend import errors
from jblend.errors import JblendError
from jblend.store.folder import Folder

RECORD_NAME = re.compile(r"documents/[0-9a-f]{2}/[0-9a-f]{64}\.json")
CHUNK_ID = re.compile(r"(?P<document_id>.*)#(?P<number>[1-9][0-9]{0,8})", re.DOTALL)


class DamagedRecord(JblendError):
    """A record cannot be parsed, or fails its checksum."""


@dataclass(frozen=True)
class Document:
    """The record of one indexed document. Its file spells the names of these fields."""

    id: str
    source: str  # "TEXT_HASH/CHUNK_TOKENS": while that stays the same, the document is not split again
    chunks: tuple[str, ...]
    keys: frozenset[bytes]  # under every model and setting, and of its earlier texts too

    @property
    def passages(self) -> list[tuple[str, str]]:
        """Each chunk as (the id that names just that chunk, its text)."""
        if len(self.chunks) == 1:
            return [(self.id, self.chunks[0])]
        return [(f"{self.id}#{number}", text) for number, text in enumerate(self.chunks, 1)]


def record_name(id: str) -> str:
    """Return the name of the file that holds a document's record."""
    id_hash = hashlib.sha256(id.encode()).hexdigest()
    return f"documents/{id_hash[:2]}/{id_hash}.json"


class Documents:
    """A store's records. Methods raise `OSError` if the folder fails, and `JblendError` for a bad record."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def get(self, id: str) -> Document | None:
        return self.read_record(record_name(id))

    def get_unless_damaged(self, id: str) -> Document | None:
        try:
            return self.get(id)
        except DamagedRecord:
            return None

    def resolve(self, name: str) -> tuple[Document, slice]:
        """Return a document, and which of its chunks are meant: an id means all, and ID#N means the Nth."""
        document = self.get(name)
        if document:
            return document, slice(None)
        chunk_id = CHUNK_ID.fullmatch(name)
        document = self.get(chunk_id["document_id"]) if chunk_id else None
        if chunk_id is None or document is None:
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

    def link(self, id: str, keys: Iterable[bytes]) -> None:
        """Add keys to a document's record, so that removing the document finds that KV too."""
        with self._folder.catalog.locked():
            document = self.get(id)
            if document:
                self._write_record(replace(document, keys=document.keys.union(keys)))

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

    def _write_record(self, document: Document) -> None:
        table = {"version": 1} | asdict(document) | {"keys": _hex_keys(document), "checksum": _checksum(document)}
        self._folder.file_system.write_atomically(record_name(document.id), json.dumps(table).encode())


def _hex_keys(document: Document) -> list[str]:
    return sorted(key.hex() for key in document.keys)


def _checksum(document: Document) -> str:
    covered = json.dumps([document.id, document.source, document.chunks, _hex_keys(document)], separators=(",", ":"))
    return hashlib.sha256(covered.encode()).hexdigest()
