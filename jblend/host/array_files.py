"""Named arrays and their metadata in one safetensors file, which has a kind, a version and a checksum."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

import ml_dtypes  # noqa: F401  (it teaches NumPy bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from jblend.errors import JblendError
from jblend.host import files
from jblend.host.hashing import tagged_hash

VERSION = "1"


class ArrayFile(NamedTuple):
    """What a file holds."""

    arrays: Mapping[str, np.ndarray]
    metadata: Mapping[str, str]


def write_array_file(path: Path, kind: str, contents: ArrayFile) -> None:
    """Write or replace a file. A reader, and a power cut, see either the old one or the whole new one."""
    arrays = {name: np.asarray(array, order="C") for name, array in contents.arrays.items()}
    metadata = {**contents.metadata, "kind": kind, "version": VERSION}
    data = save(arrays, metadata | {"checksum": _checksum(arrays, metadata)})
    draft = path.parent / f".{uuid4().hex}.partial"
    with files.reporting_errors("write", path):
        try:
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def read_array_file(path: Path, kind: str) -> ArrayFile:
    """Read a whole file. Refuses another kind, another version, and any change to an array or to the metadata."""
    with files.reporting_errors("read", path):
        path.open("rb").close()  # for its errors, which are clearer than those of safetensors
        try:
            with safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
                if metadata.get("kind") != kind:
                    raise JblendError(f"{path} is not a {kind}; `jblend train` writes one")
                version = metadata.get("version")
                if version != VERSION:
                    raise JblendError(f"{path} has version {version}, and this jblend reads {VERSION}; upgrade jblend")
                names = file.keys()
                arrays = {name: file.get_tensor(name) for name in names}
        except (SafetensorError, TypeError) as error:
            raise JblendError(f"{path} is damaged, or is not a safetensors file: {error}") from None
    checksum = metadata.pop("checksum", None)
    if checksum != _checksum(arrays, metadata):
        raise JblendError(f"{path} is damaged: its contents do not match its checksum")
    return ArrayFile(arrays, metadata)


def _checksum(arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> str:
    described = {
        name: [array.dtype.name, array.shape, tagged_hash(array=array.tobytes()).hex()]
        for name, array in arrays.items()
    }
    return tagged_hash(contents=json.dumps([described, metadata], sort_keys=True).encode()).hex()
