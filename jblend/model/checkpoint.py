"""Find a checkpoint by hub name or path, and read its config, tokenizer and weights."""

import logging
import os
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
from jblend.model.parallel import WHOLE, TensorParallel, WeightSpec
from jblend.model.weights import Model, assemble
from jblend.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

INDEX_FILE = "model.safetensors.index.json"
UNSHARDED_FILE = "model.safetensors"
SMALL_FILES = [
    "config.json", "generation_config.json", INDEX_FILE,
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja",
]  # fmt: skip


@dataclass(frozen=True)
class Checkpoint:
    """A model's small files. Its weights are downloaded only by `read_weights`, once the config is known to work."""

    folder: Path
    config: ModelConfig
    tokenizer: Tokenizer | None
    eos: frozenset[int]  # every token id that ends an answer
    hub_name: str | None  # None for a local checkpoint
    is_16_bit: bool  # config.json says that the weights are bfloat16 or float16

    @staticmethod
    def open(model: str | os.PathLike[str], max_model_len: int | None = None) -> "Checkpoint":
        """Read the small files of a hub name, a folder, or (for random weights) a config file."""
        if not isinstance(model, str | os.PathLike) or not str(model):
            raise errors.invalid_value("the model", "a hub name or a folder", model)
        path = Path(os.path.expanduser(model))
        hub_name = None if os.path.exists(path) else str(model)
        if hub_name:
            path = hub.download("model", hub_name, SMALL_FILES, tqdm_class=hub.NoBar)
        config_file = path / "config.json" if path.is_dir() else path
        folder = config_file.parent
        raw_config = read_json(config_file)
        config = ModelConfig.parse(raw_config, max_model_len)
        tokenizer = Tokenizer(folder) if (folder / "tokenizer.json").exists() else None

        eos = {tokenizer.eos} if tokenizer and tokenizer.eos is not None else set()
        for settings in (raw_config, read_json(folder / "generation_config.json", optional=True)):
            ids = settings.get("eos_token_id")
            if ids is not None:
                eos.update(errors.require_token_ids("eos_token_id", ids if isinstance(ids, list) else [ids]))
        is_16_bit = (raw_config.get("dtype") or raw_config.get("torch_dtype")) in ("bfloat16", "float16")
        return Checkpoint(folder, config, tokenizer, frozenset(eos), hub_name, is_16_bit)

    def read_weights(
        self, dtype: str, parallel: TensorParallel = WHOLE, keep_16_bits: bool = False
    ) -> tuple[Model, bytes]:
        """Return the model, and a hash of its tensors' contents. Only one fused weight is in host memory at a time.

        With `keep_16_bits`, the matrices that are stored in 16 bits stay as they are, whatever `dtype` is.
        """
        shards = self._fetch_shards()
        log.info("reading weights")
        shard_hashes = {shard: TensorHashes(shard) for shard in shards}
        unread: dict[str, Path] = {}  # each tensor's shard
        for shard in shards:
            with hub.opened(shard) as file:
                unread |= dict.fromkeys(file.keys(), shard)
        tensor_hashes: dict[str, bytes] = {}

        def read_tensor(name: str, shape: tuple[int, ...]) -> np.ndarray:
            if name not in unread:
                raise JblendError(f"the checkpoint in {self.folder} lacks the tensor {name}")
            shard = unread.pop(name)
            with hub.opened(shard) as file:
                array, stored_dtype = hub.tensor(file, name)
            if array.shape != shape:
                raise JblendError(f"the tensor {name} has shape {array.shape}, but config.json implies {shape}")
            tensor_hashes[name] = stored_dtype.encode() + shard_hashes[shard].hash_tensor(name, array)
            return array

        def upload_weight(weight: WeightSpec) -> jax.Array:
            parts = [read_tensor(name, shape) for name, shape in weight.tensors.items()]
            if len({part.dtype for part in parts}) > 1:
                parts = [part.astype(np.float32) for part in parts]
            fused = np.concatenate(parts)
            row_order = parallel.row_order(weight)
            if row_order is not None:
                fused = fused[row_order]
            stays_16_bit = keep_16_bits and fused.ndim == 2 and fused.itemsize == 2
            on_device = parallel.device_put(fused, weight.partition_spec)
            return on_device.astype(fused.dtype if stays_16_bit else dtype).block_until_ready()

        model = replace(assemble(self.config, upload_weight), parallel=parallel)
        # A tied checkpoint may store its head too, and old ones store RoPE's frequencies.
        unused = [name for name in unread if name != "lm_head.weight" and not name.endswith("rotary_emb.inv_freq")]
        if unused:
            raise JblendError(f"the checkpoint holds the tensor {min(unused)}, which its config.json has no use for")
        for hashes in shard_hashes.values():
            hashes.save()
        return model, tagged_hash(**tensor_hashes)

    def _fetch_shards(self) -> list[Path]:
        """Return the weights' files, after downloading any that a hub model lacks."""
        weight_map = read_json(self.folder / INDEX_FILE, optional=True).get("weight_map", {})
        if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
            raise errors.invalid_value(f"weight_map in {INDEX_FILE}", "a map from tensors to files", weight_map)
        names = sorted(set(weight_map.values())) or [UNSHARDED_FILE]
        for name in names:
            if Path(name).name != name:
                raise JblendError(f"{INDEX_FILE} names {name!r}, which is outside the model's folder")
        missing = [name for name in names if not (self.folder / name).exists()]
        if missing and self.hub_name:
            hub.download("model", self.hub_name, missing, revision=self.folder.name)  # a snapshot is named by commit
        return [self.folder / name for name in names]
