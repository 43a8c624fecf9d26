"""The indexed documents: for each id, the text of its chunks and the keys of their KV.

They outlive eviction, so a prompt that names one can always encode it again.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace

from jblend import errors
from jblend.errors import JblendError
from jblend.store.folder import Folder

RECORD = re.compile(r"documents/[0-9a-f]{2}/[0-9a-f]{64}\.json")


@dataclass(frozen=True)
class Document:
    id: str
    source: str  # what it was cut from, and how: while that stays, so do the cuts
    chunks: tuple[str, ...]
    keys: frozenset[bytes]  # under every model and setting, and of its earlier texts too

    @property
    def passages(self) -> list[tuple[str, str]]:
        """Each chunk's text, with the id that names just that."""
        one = len(self.chunks) == 1
        return [(self.id if one else f"{self.id}#{at}", text) for at, text in enumerate(self.chunks, 1)]


def record_name(id: str) -> str:
    hashed = hashlib.sha256(id.encode()).hexdigest()
    return f"documents/{hashed[:2]}/{hashed}.json"


class Documents:
    """Methods raise `OSError` if the folder fails, and `JblendError` for a damaged record."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._place = folder, folder.place

    def get(self, id: str) -> Document | None:
        return self.read(record_name(id))

    def resolve(self, name: str) -> tuple[Document, slice]:
        """`name` is an id, or ID#N for that document's Nth chunk."""
        if found := self.get(name):
            return found, slice(None)
        if (part := re.fullmatch(r"(.*)#([1-9][0-9]{0,8})", name, re.S)) and (found := self.get(part[1])):
            if int(part[2]) <= len(found.chunks):
                return found, slice(int(part[2]) - 1, int(part[2]))
            raise errors.UnknownDocument(f"the document {part[1][:200]!r} has only {len(found.chunks):,} chunks")
        raise errors.UnknownDocument(
            f"the store {self._folder} has no document {name[:200]!r}; `jblend store ls` lists the ids"
        )

    def put(self, id: str, source: str, chunks: Sequence[str], keys: Iterable[bytes]) -> None:
        self._folder.create()
        with self._folder.catalog.locked():
            try:
                old = self.get(id)
            except Unreadable:
                old = None
            self._write(Document(id, source, tuple(chunks), frozenset(keys) | (old.keys if old else frozenset())))

    def link(self, id: str, keys: Iterable[bytes]) -> None:
        """More of its KV, so that removing the document finds that too."""
        with self._folder.catalog.locked():
            if old := self.get(id):
                self._write(replace(old, keys=old.keys.union(keys)))

    def names(self) -> Iterator[str]:
        return (each.name for each in self._place.under("documents") if RECORD.fullmatch(each.name))

    def __iter__(self) -> Iterator[Document]:
        return filter(None, map(self.read, self.names()))

    def read(self, name: str) -> Document | None:
        try:
            data = self._place.read(name)
        except FileNotFoundError:
            return None
        try:
            table = json.loads(data)
            if table["version"] != 1:
                raise errors.invalid_value(f"the version of {self._folder}/{name}", "1", table["version"])
            keys = frozenset(map(bytes.fromhex, table["keys"]))
            found = Document(table["id"], table["source"], tuple(table["chunks"]), keys)
            if table["checksum"] == _checksum(found) and record_name(found.id) == name:
                return found
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            pass
        raise Unreadable(f"{self._folder}/{name} is damaged; index its document again, or `jblend store verify --fix`")

    def _write(self, document: Document) -> None:
        table = {"version": 1} | asdict(document) | {"keys": _hex(document.keys)}
        self._place.write(record_name(document.id), json.dumps(table | {"checksum": _checksum(document)}).encode())


class Unreadable(JblendError):
    """A record is damaged."""


def _hex(keys: frozenset[bytes]) -> list[str]:
    return sorted(key.hex() for key in keys)


def _checksum(document: Document) -> str:
    covered = json.dumps([document.id, document.source, document.chunks, _hex(document.keys)], separators=(",", ":"))
    return hashlib.sha256(covered.encode()).hexdigest()
