"""Stand in for a store's files in this process's memory, so that an engine without a store can register documents.

fsspec's `memory://` is shared by the whole process, outlives its users, and lists a folder by scanning every file.
"""

import errno
import threading
import time
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from jblend.store.filesystem import FileInfo, FileSystem


class _File(NamedTuple):
    data: bytes
    modified: float
    version: int


class MemoryFiles(FileSystem):
    """Does what records and the text index need of a `FileSystem`. It never holds KV."""

    def __init__(self) -> None:
        super().__init__("memory://")
        self._folders: dict[str, dict[str, _File]] = {}
        self._versions = count()
        self._lock = threading.Lock()

    def __str__(self) -> str:
        return "in this engine's memory"

    def read(self, name: str, start: int | None = None, stop: int | None = None) -> bytes:
        return self._file(name).data[start:stop]

    def size(self, name: str) -> int:
        return len(self._file(name).data)

    def version(self, name: str) -> str:
        return str(self._file(name).version)

    def write_atomically(self, name: str, data: bytes) -> None:
        with self._lock:
            self._folders.setdefault(_parent(name), {})[name] = _File(data, time.time(), next(self._versions))

    def remove(self, name: str) -> None:
        with self._lock:
            files = self._folders.get(_parent(name), {})
            files.pop(name, None)
            if not files:
                self._folders.pop(_parent(name), None)

    def list_subfolders(self, folder: str) -> list[str]:
        with self._lock:
            return sorted(name.rpartition("/")[2] for name in self._folders if _parent(name) == folder)

    def list_subfolder(self, subfolder: str) -> Iterator[FileInfo]:
        with self._lock:
            files = sorted(self._folders.get(subfolder, {}).items())
        return (FileInfo(name, len(file.data), file.modified) for name, file in files)

    def _file(self, name: str) -> _File:
        file = self._folders.get(_parent(name), {}).get(name)
        if file is None:
            raise FileNotFoundError(errno.ENOENT, "No such file", name)
        return file


def _parent(name: str) -> str:
    return name.rpartition("/")[0]
