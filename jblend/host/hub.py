"""Fetch a model's or an adapter's files from the Hugging Face hub, and open its tensors."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import huggingface_hub
import ml_dtypes  # safetensors finds bfloat16 through it
import numpy as np
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import tqdm
from safetensors import SafetensorError, safe_open

from jblend.errors import JblendError

log = logging.getLogger(__name__)

GIT_LFS_POINTER = b"version https://git-lfs"  # how such a file starts
FLOATS = ("F64", "F32", "F16", "BF16")
BYTE_FLOATS = {"F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E8M0": ml_dtypes.float8_e8m0fnu}


@contextmanager
def opened(path: Path) -> Iterator[safe_open]:
    """Open a safetensors file. A failure to read it, inside the block too, becomes a `JblendError`."""
    try:
        with path.open("rb") as file:
            if file.read(len(GIT_LFS_POINTER)) == GIT_LFS_POINTER:
                raise JblendError(f"{path} is a Git LFS pointer, not weights; run `git lfs pull`")
        with safe_open(path, "numpy") as tensors:
            yield tensors
    except FileNotFoundError:
        raise JblendError(f"{path} is missing; jblend reads weights from safetensors files only") from None
    except (OSError, SafetensorError) as error:
        raise JblendError(f"cannot read the weights in {path}: {error}") from None


def tensor(file: safe_open, name: str) -> tuple[np.ndarray, str]:
    """Return a floating-point tensor, and its dtype as safetensors names it."""
    dtype = file.get_slice(name).get_dtype()
    if dtype not in FLOATS:
        raise JblendError(f"the tensor {name} has type {dtype}, and no scales that a quantization_config describes")
    return file.get_tensor(name), dtype


def quantized_tensor(path: Path, file: safe_open, name: str) -> tuple[np.ndarray, str]:
    """Return a tensor of codes, scales or zero points from the open file at `path`, and its dtype's name."""
    stored = file.get_slice(name)
    dtype = stored.get_dtype()
    if dtype in BYTE_FLOATS:  # safetensors has checked the file's header, but gives NumPy no 8-bit floats
        start, stop = _byte_ranges(path)[name]
        return np.fromfile(path, BYTE_FLOATS[dtype], stop - start, offset=start).reshape(stored.get_shape()), dtype
    if dtype not in (*FLOATS, "I8", "I32", "I64"):
        raise JblendError(f"the tensor {name} has type {dtype}, which no supported quantization uses")
    return file.get_tensor(name), dtype


def _byte_ranges(path: Path) -> dict[str, tuple[int, int]]:
    """Return where each tensor lies in a safetensors file."""
    with path.open("rb") as file:
        return _parse_byte_ranges(file.read(int.from_bytes(file.read(8), "little")))


@lru_cache(maxsize=2)  # a shard may hold thousands of experts' tensors
def _parse_byte_ranges(header: bytes) -> dict[str, tuple[int, int]]:
    base = 8 + len(header)
    offsets = {name: entry["data_offsets"] for name, entry in json.loads(header).items() if name != "__metadata__"}
    return {name: (base + start, base + stop) for name, (start, stop) in offsets.items()}


class NoBar(tqdm):
    """A progress bar that draws nothing, for small files: the hub client would draw one even when all are cached."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


def download(what: str, name: str, files: list[str], commit: str | None = None, **options: Any) -> Path:
    """Download those of `files` that the repository `name` has, and return their folder in the hub's cache.

    Without a `commit`, the first file must be there, and it fixes one. `options` go to the hub's client, and may name
    a `revision`. `what` is "model" or "adapter", for messages.
    """
    log.info("fetching %s", name)
    try:
        if commit is None:  # a mirror's index may name a newer commit than it can list
            first_file = Path(huggingface_hub.hf_hub_download(name, files[0], **options))
            commit = first_file.parent.name  # a snapshot's folder is named by its commit
        options["revision"] = commit
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=files, **options))
    except hub_errors.RevisionNotFoundError:
        raise JblendError(f"the {what} {name!r} has no revision {options.get('revision')!r}") from None
    except hub_errors.HFValidationError:
        raise JblendError(f"the {what} {name!r} is neither a folder here nor a hub name") from None
    except hub_errors.GatedRepoError:
        raise JblendError(f"the {what} {name!r} is gated; accept its licence on the hub and set HF_TOKEN") from None
    except Exception as error:  # the hub client lets its HTTP library's errors through
        reason = next((line for line in str(error.__cause__ or error).splitlines() if line), type(error).__name__)
        message = f"the {what} {name!r} is not a folder here, and the hub did not supply it: {reason}"
        raise JblendError(message) from None
