"""Keep a store with the encoding adapter that filled it, so that a new profile never makes its chunks miss.

A store has a small record for each model, which names an adapter or none, and a copy of that adapter.
A store that no adapter has ever filled has no records at all. docs/formats.md has the layout.
The adapter is in each chunk's key, so a record that is lost costs hits, and never gives a wrong answer.
"""

import json
import logging
import re
from collections.abc import Mapping

from safetensors import SafetensorError
from safetensors.numpy import load, save

from jblend import errors
from jblend.config.model import ModelConfig
from jblend.errors import JblendError
from jblend.host import files
from jblend.profiles import EncodingAdapter
from jblend.store.folder import Folder

log = logging.getLogger(__name__)

ENCODERS = "encoders"
VERSION = 1
HASH = re.compile(r"[0-9a-f]{64}")


def adapter_for_store(
    folder: Folder, model_key: bytes, config: ModelConfig, wanted: EncodingAdapter | None
) -> EncodingAdapter | None:
    """Return the adapter that the store's chunks of this model were encoded with, or `wanted` if it has none yet."""
    try:
        return _choose(folder, model_key, config, wanted)
    except (OSError, JblendError) as error:
        log.warning("encoding with no adapter, since %s/%s cannot be read: %s", folder, ENCODERS, error)
        return None


def _choose(
    folder: Folder, model_key: bytes, config: ModelConfig, wanted: EncodingAdapter | None
) -> EncodingAdapter | None:
    # A writer puts its record before its first chunk. So to agree with one that starts now, look for chunks first.
    has_chunks = wanted is not None and any(folder.chunks())
    try:
        return _read(folder, model_key, config, wanted)
    except FileNotFoundError:
        has_records = any(folder.file_system.list_files(ENCODERS))
    if has_records or (wanted and not has_chunks):
        folder.write_before_first_chunk(_files_of(model_key, wanted))
        return wanted
    return None


def _read(
    folder: Folder, model_key: bytes, config: ModelConfig, wanted: EncodingAdapter | None
) -> EncodingAdapter | None:
    """Return the adapter of the model's record. Its copy is read only if it is not `wanted`."""
    record = files.parse_object(folder.file_system.read(_name(model_key.hex(), "json")).decode("utf-8-sig", "replace"))
    if record.get("version") != VERSION:
        raise errors.invalid_value("its version", f"{VERSION}, which this jblend reads", record.get("version"))
    if record.get("adapter") is None:
        return None
    key = record["adapter"]
    if not isinstance(key, str) or not HASH.fullmatch(key):
        raise errors.invalid_value("its adapter", "a hash", key)
    if wanted and wanted.key.hex() == key:
        return wanted
    try:
        arrays = load(folder.file_system.read(_name(key, "safetensors")))
    except (SafetensorError, FileNotFoundError):
        raise JblendError("its adapter is damaged or missing") from None
    adapter = EncodingAdapter.from_arrays(errors.require_text("its preamble", record.get("preamble")), arrays, config)
    if adapter.key.hex() != key:
        raise JblendError("its adapter is damaged")
    return adapter


def _files_of(model_key: bytes, adapter: EncodingAdapter | None) -> Mapping[str, bytes]:
    """Return the files that record an adapter, in the order in which to write them."""
    record: dict[str, object] = {"version": VERSION, "adapter": None}
    copy = {}
    if adapter:
        record |= {"adapter": adapter.key.hex(), "preamble": adapter.preamble}
        copy = {_name(adapter.key.hex(), "safetensors"): save(adapter.arrays)}
    return copy | {_name(model_key.hex(), "json"): (json.dumps(record) + "\n").encode()}


def _name(key: str, suffix: str) -> str:
    return f"{ENCODERS}/{key[:2]}/{key}.{suffix}"
