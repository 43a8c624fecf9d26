"""Find a checkpoint by hub name or path, and read its settings and weights."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import tqdm
from safetensors import SafetensorError, safe_open

from jblend import errors
from jblend.config import ModelConfig, read_json
from jblend.errors import JblendError
from jblend.model.weights import Model, assemble
from jblend.store.keys import tagged_hash
from jblend.tokenizer import Tokenizer

log = logging.getLogger(__name__)

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
SMALL_FILES = [
    "config.json", "generation_config.json", INDEX,
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja",
]  # fmt: skip


@dataclass(frozen=True)
class Checkpoint:
    """A model's small files. Its weights are fetched only by `read_weights`, once the config is known to work."""

    folder: Path
    config: ModelConfig
    tokenizer: Tokenizer | None
    eos: frozenset[int]
    fetch: Callable[[list[str]], object]

    @staticmethod
    def open(model: str | os.PathLike[str]) -> "Checkpoint":
        """`model` is a hub name, a folder, or (for random weights) a config file."""
        if not isinstance(model, str | os.PathLike) or not str(model):
            raise errors.wrong("the model", "a hub name or a folder", model)
        path = Path(os.path.expanduser(model))
        local = os.path.exists(path)
        if not local:
            path = _download(str(model), SMALL_FILES, tqdm_class=_NoBar)
        folder, raw = (path, read_json(path / "config.json")) if path.is_dir() else (path.parent, read_json(path))
        config = ModelConfig.parse(raw)
        tokenizer = Tokenizer(folder) if (folder / "tokenizer.json").exists() else None
        eos = {tokenizer.eos} if tokenizer and tokenizer.eos is not None else set()
        for settings in (raw, read_json(folder / "generation_config.json", optional=True)):
            if (ids := settings.get("eos_token_id")) is not None:
                eos.update(errors.token_ids("eos_token_id", ids if isinstance(ids, list) else [ids]))
        fetch = lambda files: local or _download(str(model), files, revision=folder.name)
        return Checkpoint(folder, config, tokenizer, frozenset(eos), fetch)

    def read_weights(self, dtype: str) -> tuple[Model, bytes]:
        """The model, and a hash of its tensors' contents. Only one fused weight is in host memory at a time."""
        index = read_json(self.folder / INDEX, optional=True).get("weight_map", {})
        if not isinstance(index, dict) or not all(isinstance(shard, str) for shard in index.values()):
            raise errors.wrong(f"weight_map in {INDEX}", "a map from tensors to files", index)
        shards = sorted(set(index.values())) or [SINGLE]
        if outside := [shard for shard in shards if Path(shard).name != shard]:
            raise JblendError(f"{INDEX} names {outside[0]!r}, which is outside the model's folder")
        if missing := [shard for shard in shards if not (self.folder / shard).exists()]:
            self.fetch(missing)
        log.info("reading weights")
        unread: dict[str, Path] = {}
        for shard in shards:
            with _opened(self.folder / shard) as file:
                unread |= dict.fromkeys(file.keys(), self.folder / shard)
        hashes: dict[str, bytes] = {}

        def tensor(name: str, shape: tuple[int, ...]) -> np.ndarray:
            if name not in unread:
                raise JblendError(f"the checkpoint in {self.folder} lacks the tensor {name}")
            with _opened(unread.pop(name)) as file:
                if (kind := file.get_slice(name).get_dtype()) not in ("F64", "F32", "F16", "BF16"):
                    raise JblendError(f"the tensor {name} has type {kind}; quantized checkpoints are not supported")
                array = file.get_tensor(name)
            if array.shape != shape:
                raise JblendError(f"the tensor {name} has shape {array.shape}, but config.json implies {shape}")
            hashes[name] = kind.encode() + hashlib.sha256(array.view(np.uint8)).digest()
            return array

        def source(tensors: dict[str, tuple[int, ...]], transposed: bool) -> jax.Array:
            joined = np.concatenate([tensor(name, shape) for name, shape in tensors.items()])
            return _arrange(joined, transposed, dtype).block_until_ready()

        model = assemble(self.config, source)
        # A tied checkpoint may store its head too, and old ones store RoPE's frequencies.
        if unused := [name for name in unread if name != "lm_head.weight" and not name.endswith("rotary_emb.inv_freq")]:
            raise JblendError(f"the checkpoint holds the tensor {min(unused)}, which its config.json has no use for")
        return model, tagged_hash(**hashes)


_arrange = jax.jit(lambda x, transposed, dtype: jnp.astype(x.T if transposed else x, dtype), static_argnums=(1, 2))


@contextmanager
def _opened(path: Path) -> Iterator[safe_open]:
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


class _NoBar(tqdm):
    """For small files: the hub client would draw a bar even when all are cached."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


def _download(name: str, files: list[str], **options: Any) -> Path:
    log.info("fetching %s", name)
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=files, **options))
    except hub_errors.HFValidationError:
        raise JblendError(f"the model {name!r} is neither a folder here nor a hub name") from None
    except hub_errors.GatedRepoError:
        raise JblendError(f"the model {name!r} is gated; accept its licence on the hub and set HF_TOKEN") from None
    except Exception as error:  # the hub client lets its HTTP library's errors through
        reason = next((line for line in str(error).splitlines() if line), type(error).__name__)
        raise JblendError(f"the model {name!r} is not a folder here, and the hub did not supply it: {reason}") from None
