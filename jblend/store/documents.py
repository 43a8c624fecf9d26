"""Keep a record of each indexed document: the text of its chunks, and the keys of their KV.

Records outlive eviction, so a prompt that names a document can always encode it again.
A record is the operator's, as `jblend index` writes them, or belongs to the salt that registered it.
"""

import copy
import hashlib
import json
import re
import threading
import time
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, NamedTuple, cast

from jblend import errors
from jblend.errors import JblendError
from jblend.host.hashing import tagged_hash
from jblend.store.filesystem import PARTIAL_NAME, FileInfo
from jblend.store.folder import Folder, chunk_name
from jblend.store.memory import ChunkCache

REGISTERED = "registered"  # the folder that has a folder of records for each salt
RECORD_NAME = re.compile(r"(documents/[0-9a-f]{2}|registered/[0-9a-f]{32})/[0-9a-f]{64}\.json")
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
    link_tokens: int = 0  # each chunk is encoded behind this many tokens of the chunks before it
    owner: str = ""  # the `salt_hash` of the salt that registered it, or "" for the operator

    @property
    def key(self) -> bytes:
        return record_key(self.id, self.owner)

    @property
    def stamp(self) -> int:
        """A hash of all that the text index takes from this record."""
        covered = json.dumps([self.chunks, self.link_tokens]).encode()
        return int.from_bytes(hashlib.sha256(covered).digest()[:8])

    def passages(self, taken_names: Container[str]) -> Iterator[tuple[str, str]]:
        """Yield each chunk as (the id that names just that chunk, its text), given `Documents.taken_names`.

        That is ID#N. Where another document has or had that very id, N gets leading zeros.
        """
        if len(self.chunks) == 1:
            yield self.id, self.chunks[0]
            return
        for number, text in enumerate(self.chunks, 1):
            ids = (f"{self.id}#{'0' * zeros}{number}" for zeros in count())
            yield next(id for id in ids if record_name(id, self.owner) not in taken_names), text


def salt_hash(salt: str) -> str:
    """Return what stands for a salt in the store, which never holds the salt itself."""
    return tagged_hash(salt=salt.encode()).hex()[:32]


def record_key(id: str, owner: str = "") -> bytes:
    """Return the hash that names a document's record, its tombstone and its entries in the text index."""
    return tagged_hash(owner=owner.encode(), id=id.encode()) if owner else hashlib.sha256(id.encode()).digest()


def record_name(id: str, owner: str = "") -> str:
    """Return the name of the file that holds a document's record."""
    return _name_of_key(record_key(id, owner), owner)


def _name_of_key(key: bytes, owner: str) -> str:
    folder = f"{REGISTERED}/{owner}" if owner else f"documents/{key.hex()[:2]}"
    return f"{folder}/{key.hex()}.json"


class _ParsedRecord(NamedTuple):
    """An entry of the cache of records."""

    file_version: str
    document: Document
    nbytes: int


class Documents:
    """The records of one owner, who at first is the operator.

    Methods raise `OSError` if the folder fails, and `JblendError` for a bad record.
    """

    def __init__(self, folder: Folder) -> None:
        self.owner = ""
        self.folder = folder
        self._parsed = ChunkCache(MAX_CACHED_CHARACTERS)
        self._parsed_lock = threading.Lock()

    def of_owner(self, owner: str) -> "Documents":
        """Return another owner's records. They share the cache of parsed ones."""
        records = copy.copy(self)
        records.owner = owner
        return records

    def of_salt(self, salt: str) -> "Documents":
        """Return the records that a salt has registered. Those of the empty salt are the operator's."""
        return self.of_owner(salt_hash(salt) if salt else "")

    def of_all_owners(self) -> list["Documents"]:
        return [self.of_owner(owner) for owner in ["", *self.folder.file_system.list_subfolders(REGISTERED)]]

    def get(self, id: str) -> Document | None:
        return self.read_record(record_name(id, self.owner))

    def get_by_key(self, key: bytes) -> Document | None:
        return self.read_record(_name_of_key(key, self.owner))

    def get_unless_damaged(self, id: str) -> Document | None:
        try:
            return self.get(id)
        except DamagedRecord:
            return None

    def resolve(self, name: str) -> tuple[Document, slice]:
        """Return a document, and which of its chunks are meant: an id means all, and ID#N means the Nth.

        A name that means none of a salt's own documents is looked up among the operator's.
        """
        document = self._get_cached(name)
        if document:
            return document, slice(None)
        chunk_id = CHUNK_ID.fullmatch(name)
        document = self._get_cached(chunk_id["document_id"]) if chunk_id else None
        if chunk_id is None or document is None or self._is_retired(name):
            if self.owner:
                return self.of_owner("").resolve(name)
            raise errors.UnknownDocument(
                f"the store at {self.folder} has no document {name[:200]!r}; `jblend store ls` lists the ids"
            )
        number = int(chunk_id["number"])
        if number > len(document.chunks):
            raise errors.UnknownDocument(f"the document {document.id[:200]!r} has only {len(document.chunks):,} chunks")
        return document, slice(number - 1, number)

    def put(self, id: str, source: str, chunks: Sequence[str], keys: Iterable[bytes], link_tokens: int = 0) -> None:
        """Write a document's record. It inherits the keys of any earlier record of that id."""
        self.folder.create()
        with self.folder.catalog.locked():
            earlier = self.get_unless_damaged(id)
            earlier_keys = earlier.keys if earlier else frozenset()
            self._write_record(Document(id, source, tuple(chunks), earlier_keys.union(keys), link_tokens, self.owner))

    def link(self, id: str, keys: Collection[bytes]) -> None:
        """Add keys to a document's record, so that removing the document finds that KV too."""
        self.link_by_key(record_key(id, self.owner), keys)

    def link_by_key(self, document_key: bytes, keys: Collection[bytes]) -> None:
        """Do `link` for the document that has this `record_key`."""
        started = time.time()
        with self.folder.catalog.locked():
            document = self.get_by_key(document_key)
            if document and not document.keys.issuperset(keys):
                self._write_record(replace(document, keys=document.keys.union(keys)))
            if document is None or self.folder.removed_since(document_key, started):  # `rm` did not know these keys
                self.folder.file_system.remove(_name_of_key(document_key, self.owner))
                self.folder.note_removed(keys)
                self.folder.catalog.delete_files([chunk_name(key) for key in keys])

    def remove(self, id: str, retire: bool = True) -> None:
        """Delete a document's record. With `retire`, an id of the form ID#N never comes to mean a chunk of ID."""
        file_system = self.folder.file_system
        name = record_name(id, self.owner)
        with self.folder.catalog.locked():
            if retire and CHUNK_ID.fullmatch(id):
                file_system.write_atomically(name + RETIRED, b'{"version": 1}')
            for file in file_system.list_subfolder(name.rpartition("/")[0]):
                if file.name.startswith(name) and PARTIAL_NAME.fullmatch(file.name):  # a killed writer's copy
                    file_system.remove(file.name)
            file_system.remove(name)

    def taken_names(self) -> set[str]:
        """Return the record names of all the ids that name a document, or are retired."""
        return {file.name.removesuffix(RETIRED) for file in self._list()}

    def record_names(self) -> Iterator[str]:
        """Yield the names of the records' files, in order."""
        return (file.name for file in self._list() if RECORD_NAME.fullmatch(file.name))

    def __iter__(self) -> Iterator[Document]:
        return filter(None, map(self.read_record, self.record_names()))

    def read_record(self, name: str) -> Document | None:
        """Read and check the record in the file `name`. Returns None if there is no such file."""
        try:
            data = self.folder.file_system.read(name)
        except FileNotFoundError:
            return None
        path = f"{self.folder}/{name}"
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            table = json.loads(data)
            if table["version"] not in (1, 2):
                raise errors.invalid_value(f"the version of {path}", "1 or 2", table["version"])
            keys = frozenset(map(bytes.fromhex, table["keys"]))
            document = Document(table["id"], table["source"], tuple(table["chunks"]), keys)
            if table["version"] == 2:
                document = replace(document, link_tokens=table["link_tokens"], owner=table["owner"])
            if table["checksum"] == _checksum(document) and record_name(document.id, document.owner) == name:
                return document
        raise DamagedRecord(f"{path} is damaged; index its document again, or `jblend store verify --fix`")

    def _list(self) -> Iterator[FileInfo]:
        if self.owner:
            return self.folder.file_system.list_subfolder(f"{REGISTERED}/{self.owner}")
        return self.folder.file_system.list_files("documents")

    def _is_retired(self, id: str) -> bool:
        with suppress(FileNotFoundError):
            return self.folder.file_system.size(record_name(id, self.owner) + RETIRED) > 0
        return False

    def _get_cached(self, id: str) -> Document | None:
        """Do `get`, but parse a record again only if its file has changed. One passage of a book then costs little."""
        try:
            file_version = self.folder.file_system.version(record_name(id, self.owner))
        except FileNotFoundError:
            file_version = None
        key = record_key(id, self.owner)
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
        table = _fields(document)
        table = {"version": 2 if "owner" in table else 1} | table | {"checksum": _checksum(document)}
        self.folder.file_system.write_atomically(record_name(document.id, document.owner), json.dumps(table).encode())


def _fields(document: Document) -> dict[str, Any]:
    """Return the fields of a record's file. One that needs neither of those that version 2 adds stays at version 1."""
    keys = sorted(key.hex() for key in document.keys)
    table: dict[str, Any] = {"id": document.id, "source": document.source, "chunks": document.chunks, "keys": keys}
    if document.link_tokens or document.owner:
        table |= {"link_tokens": document.link_tokens, "owner": document.owner}
    return table


def _checksum(document: Document) -> str:
    covered = json.dumps(list(_fields(document).values()), separators=(",", ":"))
    return hashlib.sha256(covered.encode()).hexdigest()
