"""Read and write the files under a local path or an fsspec URL."""

import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any, NamedTuple

import fsspec
from fsspec.implementations.local import LocalFileSystem

from jblend.errors import JblendError

# A file is written under a partial name, and then renamed, so that no reader sees half of it.
PARTIAL_NAME = re.compile(r"(?P<final_name>.*)\.[0-9a-f]{16}\.partial")
URL_SECRETS = re.compile(r"(?<=://)[^/]*@|\?.*")  # the user with any password, and the query


class FileInfo(NamedTuple):
    """One file of a listing."""

    name: str
    size: int
    modified: float  # in seconds since the epoch, or 0 if the protocol does not say


def new_partial_name(final_name: str) -> str:
    """Return a name to write a file under, which no other writer has."""
    return f"{final_name}.{secrets.token_hex(8)}.partial"


class FileSystem:
    """The files under one root. Names start from it and use slashes. Every failure of a method is an `OSError`."""

    def __init__(self, url: str) -> None:
        is_url = "://" in url
        self._display_name = URL_SECRETS.sub("", url) if is_url else url
        try:
            self._fsspec, root = fsspec.core.url_to_fs(url) if is_url else (LocalFileSystem(), url)
        except Exception as error:  # each protocol has errors of its own
            raise JblendError(f"cannot open the store {self}: {error}") from None
        self.is_local = isinstance(self._fsspec, LocalFileSystem)
        self.root: str = os.path.abspath(os.path.expanduser(root)) if self.is_local else root.rstrip("/")

    def __str__(self) -> str:
        return self._display_name

    def read(self, name: str, start: int | None = None, stop: int | None = None) -> bytes:
        """Return a file's bytes, or a range of them. A range that passes the end comes back short."""
        with _as_os_errors():
            # A local read allocates its buffer first, and a damaged header can ask for any size.
            if self.is_local and stop is not None:
                stop = max(min(stop, self.size(name)), start or 0)
            return self._fsspec.cat_file(self.path(name), start=start, end=stop)

    def size(self, name: str) -> int:
        with _as_os_errors():
            self._fsspec.invalidate_cache()
            return self._fsspec.size(self.path(name))

    def write_atomically(self, name: str, data: bytes) -> None:
        """Write a file so that readers see either the old one or the new one."""
        partial_name = new_partial_name(name)
        self.write_partial(partial_name, data)
        self.rename(partial_name, name)

    def write_partial(self, partial_name: str, data: bytes) -> None:
        """Write a file that is still to be renamed, and sync it to the disk."""
        with _as_os_errors(), self._removing_on_error(partial_name):
            self._fsspec.makedirs(os.path.dirname(self.path(partial_name)), exist_ok=True)
            with self._fsspec.open(self.path(partial_name), "wb") as file:
                file.write(data)
                if self.is_local:
                    file.flush()
                    os.fsync(file.fileno())

    def rename(self, partial_name: str, final_name: str) -> None:
        move = os.replace if self.is_local else self._fsspec.mv
        with _as_os_errors(), self._removing_on_error(partial_name):
            move(self.path(partial_name), self.path(final_name))

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError), _as_os_errors():
            self._fsspec.rm_file(self.path(name))

    def list_files(self, folder: str) -> Iterator[FileInfo]:
        """Yield the files that match `folder/*/*`, in order of name."""
        for subfolder in self._list_folder(self.path(folder)):
            if subfolder["type"] != "directory":
                continue
            for details in self._list_folder(subfolder["name"]):
                if details["type"] == "file":
                    name = "/".join([folder, *details["name"].split("/")[-2:]])
                    yield FileInfo(name, int(details["size"]), _modified_time(details))

    def path(self, name: str) -> str:
        return f"{self.root}/{name}"

    def _list_folder(self, path: str) -> list[dict[str, Any]]:
        with suppress(FileNotFoundError), _as_os_errors():
            self._fsspec.invalidate_cache()
            return sorted(self._fsspec.ls(path, detail=True), key=lambda details: details["name"])
        return []

    @contextmanager
    def _removing_on_error(self, partial_name: str) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with suppress(OSError):
                self.remove(partial_name)
            raise


def _modified_time(details: dict[str, Any]) -> float:
    """Find the time in fsspec's details of a file. Each protocol has its own word for it."""
    for field in ("mtime", "LastModified", "last_modified", "created"):
        modified = details.get(field)
        if isinstance(modified, datetime | int | float):
            return modified.timestamp() if isinstance(modified, datetime) else float(modified)
    return 0.0


@contextmanager
def _as_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        raise OSError(f"{type(error).__name__}: {error}") from error
