"""Fetch a model's or an adapter's files from the hub, and open its tensors."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
import ml_dtypes  # noqa: F401  # safetensors finds bfloat16 through it
import numpy as np
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import tqdm
from safetensors import SafetensorError, safe_open

from jblend.errors import JblendError

log = logging.getLogger(__name__)


@contextmanager
def opened(path: Path) -> Iterator[safe_open]:
    try:
        with path.open("rb") as file:
            if file.read(23) == b"version https://git-lfs":
                raise JblendError(f"{path} is a Git LFS pointer, not weights; run `git lfs pull`")
        with safe_open(path, "numpy") as tensors:
            yield tensors
    except FileNotFoundError:
        raise JblendError(f"{path} is missing; jblend reads weights from safetensors files only") from None
    except (OSError, SafetensorError) as error:
        raise JblendError(f"cannot read the weights in {path}: {error}") from None


def tensor(file: safe_open, name: str) -> tuple[np.ndarray, str]:
    """With its type, as the file names it."""
    if (kind := file.get_slice(name).get_dtype()) not in ("F64", "F32", "F16", "BF16"):
        raise JblendError(f"the tensor {name} has type {kind}; quantized checkpoints are not supported")
    return file.get_tensor(name), kind


class NoBar(tqdm):
    """For small files: the hub client would draw a bar even when all are cached."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


def download(what: str, name: str, files: list[str], **options: Any) -> Path:
    """Those of `files` that the repository has. Without a `revision`, the first must be there, and fixes the commit."""
    log.info("fetching %s", name)
    try:
        if "revision" not in options:  # a mirror's index may name a newer commit than it can list
            options["revision"] = Path(huggingface_hub.hf_hub_download(name, files[0], **options)).parent.name
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=files, **options))
    except hub_errors.HFValidationError:
        raise JblendError(f"the {what} {name!r} is neither a folder here nor a hub name") from None
    except hub_errors.GatedRepoError:
        raise JblendError(f"the {what} {name!r} is gated; accept its licence on the hub and set HF_TOKEN") from None
    except Exception as error:  # the hub client lets its HTTP library's errors through
        reason = next((line for line in str(error.__cause__ or error).splitlines() if line), type(error).__name__)
        message = f"the {what} {name!r} is not a folder here, and the hub did not supply it: {reason}"
        raise JblendError(message) from None
