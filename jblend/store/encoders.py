"""The files that say which encoding adapter filled a store: a record for each model, and a copy of its adapter.

docs/formats.md has the layout.
"""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from jblend import errors
from jblend.errors import JblendError
from jblend.host import files
from jblend.host.hashing import adapter_hash
from jblend.store.folder import Folder

ENCODERS = "encoders"
VERSION = 1
HASH = re.compile(r"[0-9a-f]{64}")
RECORD_NAME = re.compile(rf"{ENCODERS}/[0-9a-f]{{2}}/{HASH.pattern}\.json")


class RecordedAdapter(NamedTuple):
    """What a record says of an adapter."""

    key: bytes  # its `adapter_hash`
    preamble: str  # the hash of the preamble that it holds for


def record_name(model_key: bytes) -> str:
    return _name(model_key, "json")


def record_names(folder: Folder) -> Iterator[str]:
    """Yield the names of all models' records."""
    return (file.name for file in folder.file_system.list_files(ENCODERS) if RECORD_NAME.fullmatch(file.name))


def read_record(folder: Folder, name: str) -> RecordedAdapter | None:
    """Return the adapter that a record names, or None if its model's chunks were encoded with none."""
    record = files.parse_object(folder.file_system.read(name).decode("utf-8-sig", "replace"))
    if record.get("version") != VERSION:
        raise errors.invalid_value("its version", f"{VERSION}, which this jblend reads", record.get("version"))
    key = record.get("adapter")
    if key is None:
        return None
    if not isinstance(key, str) or not HASH.fullmatch(key):
        raise errors.invalid_value("its adapter", "a hash", key)
    return RecordedAdapter(bytes.fromhex(key), errors.require_text("its preamble", record.get("preamble")))


def read_arrays(folder: Folder, adapter: RecordedAdapter) -> dict[str, np.ndarray]:
    """Read the store's copy of an adapter, and check it against its hash."""
    try:
        arrays = load(folder.file_system.read(_name(adapter.key, "safetensors")))
    except (SafetensorError, FileNotFoundError):
        raise JblendError("its adapter is damaged or missing") from None
    if adapter_hash(adapter.preamble, arrays) != adapter.key:
        raise JblendError("its adapter is damaged")
    return arrays


def files_with_adapter(model_key: bytes, preamble: str, arrays: dict[str, np.ndarray]) -> dict[str, bytes]:
    """Return the files that record a model's adapter, in the order in which to write them."""
    key = adapter_hash(preamble, arrays)
    return {_name(key, "safetensors"): save(arrays), record_name(model_key): _record(key.hex(), preamble=preamble)}


def files_without_adapter(model_key: bytes) -> dict[str, bytes]:
    """Return the file that records that a model has no adapter."""
    return {record_name(model_key): _record(None)}


def _record(adapter: str | None, **fields: str) -> bytes:
    return (json.dumps({"version": VERSION, "adapter": adapter, **fields}) + "\n").encode()


def _name(key: bytes, suffix: str) -> str:
    return f"{ENCODERS}/{key.hex()[:2]}/{key.hex()}.{suffix}"
