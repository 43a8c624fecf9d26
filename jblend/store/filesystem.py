"""The files under a path or an fsspec URL. Every failure here is an `OSError`."""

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

PARTIAL = re.compile(r"(.*)\.[0-9a-f]{16}\.partial")


class Listed(NamedTuple):
    name: str
    size: int
    written: float


def partial(name: str) -> str:
    """Where a file is written before it gets its name."""
    return f"{name}.{secrets.token_hex(8)}.partial"


class FileSystem:
    """Names start from its root, and use slashes."""

    def __init__(self, url: str) -> None:
        self._shown = re.sub(r"(?<=://)[^/]*@|\?.*", "", url) if "://" in url else url  # without any password
        try:
            self._files, root = fsspec.core.url_to_fs(url) if "://" in url else (LocalFileSystem(), url)
        except Exception as error:  # each protocol has errors of its own
            raise JblendError(f"cannot open the store {self}: {error}") from None
        self.local = isinstance(self._files, LocalFileSystem)
        self.root: str = os.path.abspath(os.path.expanduser(root)) if self.local else root.rstrip("/")

    def __str__(self) -> str:
        return self._shown

    def read(self, name: str, start: int | None = None, stop: int | None = None) -> bytes:
        with _as_os_errors():
            if self.local and stop is not None:  # a read takes its memory first, and a damaged header can ask for any
                stop = max(min(stop, self.size(name)), start or 0)
            return self._files.cat_file(self.path(name), start=start, end=stop)

    def size(self, name: str) -> int:
        with _as_os_errors():
            self._files.invalidate_cache()
            return self._files.size(self.path(name))

    def write(self, name: str, data: bytes) -> None:
        """Readers see the old file or the new one."""
        self.fill(draft := partial(name), data)
        self.rename(draft, name)

    def fill(self, draft: str, data: bytes) -> None:
        with _as_os_errors(), self._or_removing(draft):
            self._files.makedirs(os.path.dirname(self.path(draft)), exist_ok=True)
            with self._files.open(self.path(draft), "wb") as file:
                file.write(data)
                if self.local:
                    file.flush()
                    os.fsync(file.fileno())

    def rename(self, draft: str, name: str) -> None:
        with _as_os_errors(), self._or_removing(draft):
            (os.replace if self.local else self._files.mv)(self.path(draft), self.path(name))

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError), _as_os_errors():
            self._files.rm_file(self.path(name))

    def under(self, folder: str) -> Iterator[Listed]:
        """Every file one level of folders down, in order."""
        for inner in self._list(self.path(folder)):
            for each in self._list(inner["name"]) if inner["type"] == "directory" else ():
                if each["type"] == "file":
                    name = "/".join([folder, *each["name"].split("/")[-2:]])
                    yield Listed(name, int(each["size"]), _written(each))

    def path(self, name: str) -> str:
        return f"{self.root}/{name}"

    def _list(self, path: str) -> list[dict[str, Any]]:
        with suppress(FileNotFoundError), _as_os_errors():
            self._files.invalidate_cache()
            return sorted(self._files.ls(path, detail=True), key=lambda each: each["name"])
        return []

    @contextmanager
    def _or_removing(self, draft: str) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with suppress(OSError):
                self.remove(draft)
            raise


def _written(info: dict[str, Any]) -> float:
    """Each protocol has its own word for it."""
    for name in ("mtime", "LastModified", "last_modified", "created"):
        if isinstance(when := info.get(name), datetime | int | float):
            return when.timestamp() if isinstance(when, datetime) else float(when)
    return 0.0


@contextmanager
def _as_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        raise OSError(f"{type(error).__name__}: {error}") from error
