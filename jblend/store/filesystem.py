"""Read and write the files under a local path or an fsspec URL."""

import errno
import os
import re
import secrets
import stat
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
# These have buckets and no folders, and a file appears whole or not at all.
OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "abfs", "abfss", "az")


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
        self.is_object_store = is_url and url.partition("://")[0] in OBJECT_STORES
        # With a cached listing, a file that another process has written since would read as absent.
        options = {"use_listings_cache": False} if self.is_object_store else {}
        try:
            self._fsspec, root = fsspec.core.url_to_fs(url, **options) if is_url else (LocalFileSystem(), url)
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

    def version(self, name: str) -> str:
        """Return a text that changes whenever the file does."""
        with _as_os_errors():
            self._fsspec.invalidate_cache()
            return self._fsspec.ukey(self.path(name))

    def write_atomically(self, name: str, data: bytes) -> None:
        """Write a file so that readers see either the old one or the new one."""
        if self.is_object_store:
            with _as_os_errors():
                self._fsspec.pipe_file(self.path(name), data)
            return
        partial_name = new_partial_name(name)
        self.write_partial(partial_name, data)
        self.rename(partial_name, name)

    def write_partial(self, partial_name: str, data: bytes) -> None:
        """Write a file that is still to be renamed, and sync it to the disk."""
        path = self.path(partial_name)
        with _as_os_errors(), self._removing_on_error(partial_name):
            self._fsspec.makedirs(os.path.dirname(path), exist_ok=True)
            with self._fsspec.open(path, "wb") as file:
                file.write(data)
                if self.is_local:
                    file.flush()
                    os.fsync(file.fileno())
            self.share(partial_name)

    def share(self, name: str) -> None:
        """Open a local file, and the folders above it, to the group and to others if those can write to the root.

        So several users can share a store, whatever their umasks are.
        """
        root_mode = os.stat(self.root).st_mode if self.is_local else 0
        bits = (stat.S_IRWXG if root_mode & stat.S_IWGRP else 0) | (stat.S_IRWXO if root_mode & stat.S_IWOTH else 0)
        while bits and name:
            with suppress(PermissionError):  # it is another user's, who has shared it
                mode = os.stat(self.path(name)).st_mode
                os.chmod(self.path(name), mode | (bits if stat.S_ISDIR(mode) else bits & 0o666))
            name = os.path.dirname(name)

    def require_creatable(self) -> None:
        """Raise unless a store could be made here. A bucket is never created, since its name may be mistyped."""
        if self.is_local:
            ancestor = self.root
            while not os.path.lexists(ancestor):
                ancestor = os.path.dirname(ancestor)
            if not os.access(ancestor, os.W_OK | os.X_OK):
                raise OSError(errno.EACCES, f"{ancestor} cannot be written to")
        elif self.is_object_store:
            bucket = self.root.partition("/")[0]
            try:
                with suppress(PermissionError), _as_os_errors():  # a key may be limited to part of a bucket
                    self._fsspec.info(bucket)
            except FileNotFoundError:
                raise OSError(errno.ENOENT, f"there is no bucket {bucket!r}; create it first") from None

    def rename(self, partial_name: str, final_name: str) -> None:
        move = os.replace if self.is_local else self._fsspec.mv
        with _as_os_errors(), self._removing_on_error(partial_name):
            move(self.path(partial_name), self.path(final_name))

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError), _as_os_errors():
            self._fsspec.rm_file(self.path(name))

    def list_files(self, folder: str) -> Iterator[FileInfo]:
        """Yield the files that match `folder/*/*`, in order of name."""
        for subfolder in self.list_subfolders(folder):
            yield from self.list_subfolder(f"{folder}/{subfolder}")

    def list_subfolders(self, folder: str) -> list[str]:
        """Return the last parts of the names of the folders that match `folder/*`, in order."""
        listing = self._list_folder(self.path(folder))
        return [_last_part(details) for details in listing if details["type"] == "directory"]

    def list_subfolder(self, subfolder: str) -> Iterator[FileInfo]:
        """Yield the files that match `subfolder/*`, in order of name."""
        for details in self._list_folder(self.path(subfolder)):
            if details["type"] == "file":
                yield FileInfo(f"{subfolder}/{_last_part(details)}", int(details["size"]), _modified_time(details))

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


def _last_part(details: dict[str, Any]) -> str:
    return details["name"].rstrip("/").rpartition("/")[2]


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
