"""Find a checkpoint by hub name or path, and read its settings and weights."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import numpy as np

from jblend import errors
from jblend.config.model import ModelConfig
from jblend.errors import JblendError
from jblend.host import hub
from jblend.host.files import read_json
from jblend.host.hashing import tagged_hash
from jblend.model.hashes import TensorHashes
from jblend.model.parallel import WHOLE, TensorParallel, Weight
from jblend.model.weights import Model, assemble
from jblend.text.tokenizer import Tokenizer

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
    in_16_bits: bool  # its weights, by what its config says

    @staticmethod
    def open(model: str | os.PathLike[str], max_model_len: int | None = None) -> "Checkpoint":
        """`model` is a hub name, a folder, or (for random weights) a config file."""
        if not isinstance(model, str | os.PathLike) or not str(model):
            raise errors.invalid_value("the model", "a hub name or a folder", model)
        path = Path(os.path.expanduser(model))
        local = os.path.exists(path)
        if not local:
            path = hub.download("model", str(model), SMALL_FILES, tqdm_class=hub.NoBar)
        folder, raw = (path, read_json(path / "config.json")) if path.is_dir() else (path.parent, read_json(path))
        config = ModelConfig.parse(raw, max_model_len)
        tokenizer = Tokenizer(folder) if (folder / "tokenizer.json").exists() else None
        eos = {tokenizer.eos} if tokenizer and tokenizer.eos is not None else set()
        for settings in (raw, read_json(folder / "generation_config.json", optional=True)):
            if (ids := settings.get("eos_token_id")) is not None:
                eos.update(errors.require_token_ids("eos_token_id", ids if isinstance(ids, list) else [ids]))
        fetch = lambda files: local or hub.download("model", str(model), files, revision=folder.name)
        stated = raw.get("dtype") or raw.get("torch_dtype")
        return Checkpoint(folder, config, tokenizer, frozenset(eos), fetch, stated in ("bfloat16", "float16"))

    def read_weights(
        self, dtype: str, parallel: TensorParallel = WHOLE, keep_16_bits: bool = False
    ) -> tuple[Model, bytes]:
        """The model, and a hash of its tensors' contents. Only one fused weight is in host memory at a time.

        With `keep_16_bits`, the matrices that are stored in 16 bits stay as they are, whatever `dtype` is.
        """
        index = read_json(self.folder / INDEX, optional=True).get("weight_map", {})
        if not isinstance(index, dict) or not all(isinstance(shard, str) for shard in index.values()):
            raise errors.invalid_value(f"weight_map in {INDEX}", "a map from tensors to files", index)
        shards = sorted(set(index.values())) or [SINGLE]
        if outside := [shard for shard in shards if Path(shard).name != shard]:
            raise JblendError(f"{INDEX} names {outside[0]!r}, which is outside the model's folder")
        if missing := [shard for shard in shards if not (self.folder / shard).exists()]:
            self.fetch(missing)
        log.info("reading weights")
        unread: dict[str, Path] = {}
        known = {self.folder / shard: TensorHashes(self.folder / shard) for shard in shards}
        for shard in shards:
            with hub.opened(self.folder / shard) as file:
                unread |= dict.fromkeys(file.keys(), self.folder / shard)
        hashes: dict[str, bytes] = {}

        def tensor(name: str, shape: tuple[int, ...]) -> np.ndarray:
            if name not in unread:
                raise JblendError(f"the checkpoint in {self.folder} lacks the tensor {name}")
            with hub.opened(path := unread.pop(name)) as file:
                array, kind = hub.tensor(file, name)
            if array.shape != shape:
                raise JblendError(f"the tensor {name} has shape {array.shape}, but config.json implies {shape}")
            hashes[name] = kind.encode() + known[path].of(name, array)
            return array

        def source(weight: Weight) -> jax.Array:
            parts = [tensor(name, shape) for name, shape in weight.tensors.items()]
            mixed = len({each.dtype for each in parts}) > 1
            joined = np.concatenate([each.astype(np.float32) for each in parts] if mixed else parts)
            if (rows := parallel.rows(weight)) is not None:
                joined = joined[rows]
            kept = keep_16_bits and joined.ndim == 2 and joined.itemsize == 2
            return parallel.put(joined, weight.spec).astype(joined.dtype if kept else dtype).block_until_ready()

        model = replace(assemble(self.config, source), parallel=parallel)
        # A tied checkpoint may store its head too, and old ones store RoPE's frequencies.
        if unused := [name for name in unread if name != "lm_head.weight" and not name.endswith("rotary_emb.inv_freq")]:
            raise JblendError(f"the checkpoint holds the tensor {min(unused)}, which its config.json has no use for")
        for each in known.values():
            each.save()
        return model, tagged_hash(**hashes)
