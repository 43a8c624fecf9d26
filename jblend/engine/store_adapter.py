"""Keep a store with the encoding adapter that filled it, so that a new profile never makes its chunks miss.

A store that no adapter has ever filled has no records at all.
The adapter is in each chunk's key, so a record that is lost costs hits, and never gives a wrong answer.
"""

import logging

from jblend.config.model import ModelConfig
from jblend.errors import JblendError
from jblend.profiles import EncodingAdapter
from jblend.store import encoders
from jblend.store.folder import Folder

log = logging.getLogger(__name__)


def adapter_for_store(
    folder: Folder, model_key: bytes, config: ModelConfig, wanted: EncodingAdapter | None
) -> EncodingAdapter | None:
    """Return the adapter that the store's chunks of this model were encoded with, or `wanted` if it has none yet."""
    try:
        return _choose(folder, model_key, config, wanted)
    except (OSError, JblendError) as error:
        log.warning("encoding with no adapter, since %s/%s cannot be read: %s", folder, encoders.ENCODERS, error)
        return None


def _choose(
    folder: Folder, model_key: bytes, config: ModelConfig, wanted: EncodingAdapter | None
) -> EncodingAdapter | None:
    # A writer puts its record before its first chunk. So to agree with one that starts now, look for chunks first.
    has_chunks = wanted is not None and any(folder.chunks())
    try:
        return _recorded(folder, model_key, config, wanted)
    except FileNotFoundError:
        has_records = any(folder.file_system.list_files(encoders.ENCODERS))
    if has_records or (wanted and not has_chunks):
        folder.write_before_first_chunk(_files_of(model_key, wanted))
        return wanted
    return None


def _recorded(
    folder: Folder, model_key: bytes, config: ModelConfig, wanted: EncodingAdapter | None
) -> EncodingAdapter | None:
    """Return the adapter of the model's record. Its copy is read only if it is not `wanted`."""
    recorded = encoders.read_record(folder, encoders.record_name(model_key))
    if recorded is None:
        return None
    if wanted and wanted.key == recorded.key:
        return wanted
    return EncodingAdapter.from_arrays(recorded.preamble, encoders.read_arrays(folder, recorded), config)


def _files_of(model_key: bytes, adapter: EncodingAdapter | None) -> dict[str, bytes]:
    if adapter is None:
        return encoders.files_without_adapter(model_key)
    return encoders.files_with_adapter(model_key, adapter.preamble, adapter.arrays)
