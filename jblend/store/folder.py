"""Open a store's folder, and read and write its settings and its chunk files. docs/formats.md has the layout."""

import json
import re
import time
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from jblend import errors
from jblend.config.settings import STORE_DTYPES
from jblend.errors import JblendError
from jblend.host import files
from jblend.store import entry
from jblend.store.catalog import Catalog
from jblend.store.filesystem import FileInfo, FileSystem, new_partial_name

SETTINGS_FILE = "jblend-store.json"
TOMBSTONES = "removed"  # the folder that says when each thing was removed
CHUNK_NAME = re.compile(r"chunks/[0-9a-f]{2}/(?P<key>[0-9a-f]{64})\.safetensors")


@dataclass(frozen=True)
class StoreSettings:
    """The fields of `SETTINGS_FILE`, which is what makes a folder a store."""

    dtype: str | None = None  # of the stored KV; None is the model's own
    limit: int | None = None  # the quota for chunk files, in bytes
    removal: str = ""  # a random token that each `rm` changes, which tells running engines to look for what has gone
    link_tokens: int | None = None  # for new documents; None if none was ever linked, and only then is the version 1

    def __post_init__(self) -> None:
        if self.dtype is not None:
            errors.require_known("dtype", [self.dtype], STORE_DTYPES)
        if self.limit is not None:
            errors.require_int("limit", self.limit)
        if self.link_tokens is not None:
            errors.require_int("link_tokens", self.link_tokens)


def chunk_name(key: bytes) -> str:
    """Return the name of the file that holds a chunk's KV."""
    return f"chunks/{key.hex()[:2]}/{key.hex()}.safetensors"


def _tombstone_name(key: bytes) -> str:
    return f"{TOMBSTONES}/{key.hex()[:2]}/{key.hex()}.json"


class Folder:
    """A store, on a disk or at a URL. Opening one reads one small file; a new one is created by its first write.

    Methods raise `OSError`, but for `open` and `open_existing`, which raise `JblendError`.
    """

    def __init__(self, file_system: FileSystem, settings: StoreSettings) -> None:
        self.file_system = file_system
        self.catalog = Catalog(file_system)
        self._initial_settings = settings
        self._before_first_chunk: Mapping[str, bytes] = {}
        self.is_linked = False  # whether it may hold linked documents, as of the last time that its settings were read

    def __str__(self) -> str:
        return str(self.file_system)

    @staticmethod
    def open(url: str, dtype: str | None = None, limit: int | None = None) -> "Folder":
        """Open a store, new or not. One that exists must have `dtype`, and takes `limit` as its quota, if given."""
        folder = Folder(FileSystem(url), StoreSettings(dtype, limit))
        with files.reporting_errors("open the store", folder):
            settings = folder._read_settings_file()
            if settings is None:
                folder.file_system.require_creatable()
                return folder
            if dtype is not None and dtype != settings.dtype:
                stored_as = settings.dtype or "the model's own dtype"
                raise JblendError(f"the store {folder} holds {stored_as}; leave store_dtype out, or use another store")
            folder._initial_settings = settings
            if limit is not None and limit != settings.limit:
                folder.update_settings(limit=limit)
                folder.catalog.evict_to(limit)
        return folder

    @staticmethod
    def open_existing(url: str) -> "Folder":
        folder = Folder(FileSystem(url), StoreSettings())
        with files.reporting_errors("open the store", folder):
            settings = folder._read_settings_file()
        if settings is None:
            raise JblendError(f"{folder} is not a store: it has no {SETTINGS_FILE}; `jblend index` makes one")
        folder._initial_settings = settings
        return folder

    @property
    def dtype(self) -> str | None:
        return self._initial_settings.dtype

    def exists(self) -> bool:
        return self._read_settings_file() is not None

    def read_settings(self) -> StoreSettings:
        """Return the settings as they are now, since other processes change them."""
        return self._read_settings_file() or self._initial_settings

    def create(self) -> StoreSettings:
        """Write the settings file unless it is there, and return the settings."""
        return self._read_settings_file() or self.update_settings()

    def update_settings(self, **changes: Any) -> StoreSettings:
        with self.catalog.locked():
            settings = replace(self.read_settings(), **changes)
            table = {"version": 2} | asdict(settings)
            if settings.link_tokens is None:
                table["version"] = 1
                del table["link_tokens"]
            self.file_system.write_atomically(SETTINGS_FILE, (json.dumps(table) + "\n").encode())
            self.is_linked = settings.link_tokens is not None
        return settings

    def reader(self, key: bytes) -> entry.Reader:
        """Open a chunk's file, which reads its header."""
        return entry.Reader(key, partial(self.file_system.read, chunk_name(key)))

    def holds(self, key: bytes, digest_key: bytes | None) -> bool:
        """Say whether a chunk is stored, with that digest if one is given, judging by its header and size alone."""
        try:
            reader = self.reader(key)
            is_whole = self.file_system.size(chunk_name(key)) == reader.expected_size
        except (FileNotFoundError, entry.DamagedFile):
            return False
        except entry.NewerFormat:
            return True  # it must never be replaced
        return is_whole and (digest_key is None or reader.metadata.get("digest") == digest_key.hex())

    def write_before_first_chunk(self, data_by_name: Mapping[str, bytes]) -> None:
        """Have the first `put` write these files in order, but for those that another writer has made by then."""
        self._before_first_chunk = data_by_name

    def put(self, key: bytes, data: bytes, in_use: Container[str] = ()) -> int:
        """Write a chunk's file within the quota, and return how many files were evicted. Those `in_use` never are."""
        final_name = chunk_name(key)
        partial_name = new_partial_name(final_name)
        settings = self.create()
        if self._before_first_chunk:
            self._write_first_files()
        evicted = self.catalog.reserve(partial_name, len(data), settings.limit, in_use)
        try:
            if self.file_system.is_local:
                self.file_system.write_partial(partial_name, data)
                with self.catalog.locked():  # so that no eviction comes between the two
                    self.file_system.rename(partial_name, final_name)
                    self.catalog.publish(partial_name, final_name, len(data))
            else:
                self.file_system.write_atomically(final_name, data)
                self.catalog.publish(partial_name, final_name, len(data))
        except OSError:
            with suppress(OSError):
                self.catalog.delete_files([partial_name])
            raise
        return evicted

    def note_removed(self, keys: Iterable[bytes]) -> None:
        """Record the time at which these chunks, or documents by the hash of their id, are removed."""
        tombstone = json.dumps({"version": 1, "time": time.time()}).encode()
        for key in keys:
            self.file_system.write_atomically(_tombstone_name(key), tombstone)

    def removed_since(self, key: bytes, moment: float) -> bool:
        """Say whether this was removed after `moment`, so that work which began then must not bring it back.

        A writer asks after it has written, and `rm` deletes after `note_removed`, so one of the two sees the other.
        """
        with suppress(FileNotFoundError, ValueError, LookupError, TypeError):
            return json.loads(self.file_system.read(_tombstone_name(key)))["time"] > moment
        return False

    def chunks(self) -> Iterator[tuple[bytes, FileInfo]]:
        """Yield the key and the file of each stored chunk."""
        for file in self.file_system.list_files("chunks"):
            match = CHUNK_NAME.fullmatch(file.name)
            if match:
                yield bytes.fromhex(match["key"]), file

    def _write_first_files(self) -> None:
        with self.catalog.locked():
            for name, data in self._before_first_chunk.items():
                try:
                    self.file_system.size(name)
                except FileNotFoundError:
                    self.file_system.write_atomically(name, data)
            self._before_first_chunk = {}

    def _read_settings_file(self) -> StoreSettings | None:
        try:
            data = self.file_system.read(SETTINGS_FILE)
        except FileNotFoundError:
            return None
        with errors.prefixed(f"{self}/{SETTINGS_FILE}"):
            table = files.parse_object(data.decode("utf-8-sig", files.MARK_BAD_BYTES))
            version = table.pop("version", None)
            if version != (2 if "link_tokens" in table else 1):
                raise errors.invalid_value("version", "1, or 2 with link_tokens, which this jblend reads", version)
            settings = errors.build(StoreSettings, "the settings", table)
        self.is_linked = settings.link_tokens is not None
        return settings
