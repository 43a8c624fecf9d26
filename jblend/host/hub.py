"""Fetch a model's or an adapter's files from the Hugging Face hub, and open its tensors."""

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

GIT_LFS_POINTER = b"version https://git-lfs"  # how such a file starts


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
    if dtype not in ("F64", "F32", "F16", "BF16"):
        raise JblendError(f"the tensor {name} has type {dtype}; quantized checkpoints are not supported")
    return file.get_tensor(name), dtype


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
