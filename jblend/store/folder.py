"""A store's folder: its settings, and its chunk files under a quota. docs/store.md has the layout."""

import errno
import json
import os
import re
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial as bound
from typing import Any

from jblend import errors
from jblend.config.settings import STORE_DTYPES
from jblend.errors import JblendError
from jblend.host import files
from jblend.store import entry
from jblend.store.catalog import Catalog
from jblend.store.filesystem import FileSystem, Listed, partial

MARKER = "jblend-store.json"
CHUNK = re.compile(r"chunks/[0-9a-f]{2}/([0-9a-f]{64})\.safetensors")


@dataclass(frozen=True)
class Marker:
    dtype: str | None = None  # None is the model's own
    limit: int | None = None
    removal: str = ""  # changes whenever something is removed by hand, which tells running engines to look

    def __post_init__(self) -> None:
        errors.require_known("dtype", [self.dtype] if self.dtype is not None else [], STORE_DTYPES)
        if self.limit is not None:
            errors.require_int("limit", self.limit)


def chunk_name(key: bytes) -> str:
    return f"chunks/{key.hex()[:2]}/{key.hex()}.safetensors"


class Folder:
    """Opening reads one small file, and creates nothing. Methods raise `OSError`, but for `open` and `existing`."""

    def __init__(self, place: FileSystem, new: Marker) -> None:
        self.place, self.catalog, self._new = place, Catalog(place), new

    def __str__(self) -> str:
        return str(self.place)

    @staticmethod
    def open(url: str, dtype: str | None = None, limit: int | None = None) -> "Folder":
        """`dtype` and `limit` are those of a new store. An old one must have that dtype, and takes that limit."""
        folder = Folder(FileSystem(url), Marker(dtype, limit))
        with files.reporting_errors("open the store", folder):
            if (found := folder._read_marker()) is None:
                folder._require_a_home()
            elif dtype not in (None, found.dtype):
                kept = found.dtype or "the model's own dtype"
                raise JblendError(f"the store {folder} holds {kept}; leave store_dtype out, or use another store")
            else:
                folder._new = found
                if limit not in (None, found.limit):
                    folder.change(limit=limit)
                    folder.catalog.trim(limit or 0)
        return folder

    @staticmethod
    def existing(url: str) -> "Folder":
        folder = Folder(FileSystem(url), Marker())
        with files.reporting_errors("open the store", folder):
            if (found := folder._read_marker()) is None:
                raise JblendError(f"{folder} is not a store: it has no {MARKER}; `jblend index` makes one")
        folder._new = found
        return folder

    @property
    def dtype(self) -> str | None:
        return self._new.dtype

    @property
    def exists(self) -> bool:
        return self._read_marker() is not None

    def marker(self) -> Marker:
        """As it is now, since other processes change it."""
        return self._read_marker() or self._new

    def create(self) -> Marker:
        return self._read_marker() or self.change()

    def change(self, **changes: Any) -> Marker:
        with self.catalog.locked():
            marker = replace(self.marker(), **changes)
            self.place.write(MARKER, json.dumps({"version": 1} | asdict(marker)).encode() + b"\n")
        return marker

    def reader(self, key: bytes) -> entry.Reader:
        return entry.Reader(key, bound(self.place.read, chunk_name(key)))

    def holds(self, key: bytes, digest: bytes | None) -> bool:
        """By its header and its size alone. A newer file counts, since it is never replaced."""
        try:
            reader = self.reader(key)
            whole = self.place.size(chunk_name(key)) == reader.size
        except (FileNotFoundError, entry.Damaged):
            return False
        except entry.Newer:
            return True
        return whole and (digest is None or reader.notes.get("digest") == digest.hex())

    def put(self, key: bytes, data: bytes, spared: Container[str] = ()) -> int:
        """Returns how many files were evicted for it."""
        draft = partial(name := chunk_name(key))
        evicted = self.catalog.reserve(draft, len(data), self.create().limit, spared)
        try:
            self.place.fill(draft, data)
            self.catalog.publish(draft, name, len(data))
        except OSError:
            with suppress(OSError):
                self.catalog.remove([draft])
            raise
        return evicted

    def chunks(self) -> Iterator[tuple[bytes, Listed]]:
        for each in self.place.under("chunks"):
            if found := CHUNK.fullmatch(each.name):
                yield bytes.fromhex(found[1]), each

    def _read_marker(self) -> Marker | None:
        try:
            data = self.place.read(MARKER)
        except FileNotFoundError:
            return None
        with errors.prefixed(f"{self}/{MARKER}"):
            table = files.parse_object(data.decode("utf-8-sig", "jblend-mark"))
            files.require_version(table.pop("version", None))
            return errors.build(Marker, "the settings", table)

    def _require_a_home(self) -> None:
        if self.place.local:
            nearest = self.place.root
            while not os.path.lexists(nearest):
                nearest = os.path.dirname(nearest)
            if not os.access(nearest, os.W_OK | os.X_OK):
                raise OSError(errno.EACCES, f"{nearest} cannot be written to")
