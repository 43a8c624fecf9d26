"""Remember the hashes of a checkpoint's tensors in the user's cache, since hashing an 8B model takes many seconds."""

import hashlib
import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np

from pallas_kernels.folders import user_cache

VERSION = 1
# A file that changed this recently could change again and keep its times, since some file systems count in 2 seconds.
SETTLED_SECONDS = 3


class TensorHashes:
    """The SHA-256 of each tensor in one file. What is remembered holds until the file's size, times or inode change."""

    def __init__(self, path: Path) -> None:
        self._path = path
        name = hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()
        self._record_path = user_cache() / "weights" / f"{name}.json"
        self._opened_at = time.time()
        self._stamp = _file_stamp(path)
        self._hashes: dict[str, bytes] = {}
        self._has_unsaved = False
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):  # a damaged record is no record
            record = json.loads(self._record_path.read_bytes())
            if record == _record(self._stamp, record["tensors"]):
                self._hashes = {name: bytes.fromhex(digits) for name, digits in record["tensors"].items()}

    def hash_tensor(self, name: str, tensor: np.ndarray) -> bytes:
        """Return the hash of a tensor that has just been read from the file, computing it only if it is not known."""
        if name not in self._hashes or _file_stamp(self._path) != self._stamp:
            self._hashes[name] = hashlib.sha256(tensor.view(np.uint8).data).digest()
            self._has_unsaved = True
        return self._hashes[name]

    def save(self) -> None:
        """Write new hashes to the cache, unless the file is changing. With nowhere to write, do nothing."""
        stamp = _file_stamp(self._path)
        if not (self._has_unsaved and stamp and stamp == self._stamp):
            return
        if self._opened_at - max(stamp["changed"], stamp["modified"]) / 1e9 < SETTLED_SECONDS:
            return
        tensors = {name: digest.hex() for name, digest in self._hashes.items()}
        draft = self._record_path.with_suffix(f".{uuid4().hex}")
        with suppress(OSError):
            draft.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps(_record(stamp, tensors)))
            draft.replace(self._record_path)


def _record(stamp: dict[str, int] | None, tensors: dict[str, str]) -> dict[str, Any]:
    """Return what is saved of a file. Without the checksum, one flipped bit would change every chunk's key."""
    checksum = hashlib.sha256(json.dumps(tensors, sort_keys=True).encode()).hexdigest()
    return {"version": VERSION, "file": stamp, "tensors": tensors, "checksum": checksum}


def _file_stamp(path: Path) -> dict[str, int] | None:
    """Return what changes when the file does, or None if it cannot be read."""
    try:
        stat = path.stat()
    except OSError:  # whoever reads the file says why
        return None
    return {"size": stat.st_size, "modified": stat.st_mtime_ns, "changed": stat.st_ctime_ns, "inode": stat.st_ino}
