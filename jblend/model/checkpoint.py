"""Find a checkpoint by hub name or path, and read its config, tokenizer and weights."""

import logging
import os
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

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
from jblend.model.quantized_tensors import ACTIVATION_TENSORS, is_quantized, read_quantized
from jblend.model.quantizing import HostMatrix, fuse
from jblend.model.weights import Model, assemble
from jblend.text.pretrained import TOKENIZER_FILES
from jblend.text.tokenizer import Tokenizer
from pallas_kernels.quantized import Matrix, Quantized

log = logging.getLogger(__name__)

INDEX_FILE = "model.safetensors.index.json"
UNSHARDED_FILE = "model.safetensors"
ADAPTER_FILE = "adapter_config.json"
SMALL_FILES = ["config.json", "generation_config.json", INDEX_FILE, ADAPTER_FILE, *TOKENIZER_FILES]
EMBEDDING = "model.embed_tokens.weight"
LM_HEAD = "lm_head.weight"
QUANTIZED_SUFFIXES = (".weight_scale", ".weight_scale_inv", ".qweight", ".scales")


@dataclass(frozen=True)
class Checkpoint:
    """A model's small files. Its weights are downloaded only by `read_weights`, once the config is known to work."""

    folder: Path
    config: ModelConfig
    raw_config: dict[str, Any]  # as in config.json
    hub_name: str | None  # None for a local checkpoint

    @staticmethod
    def open(
        model: str | os.PathLike[str], max_model_len: int | None = None, revision: str | None = None
    ) -> "Checkpoint":
        """Read the config of a hub name, a folder, or (for random weights) a config file."""
        if not isinstance(model, str | os.PathLike) or not str(model):
            raise errors.invalid_value("the model", "a hub name or a folder", model)
        path = Path(os.path.expanduser(model))
        hub_name = None if os.path.exists(path) else str(model)
        if hub_name:
            path = hub.download("model", hub_name, SMALL_FILES, revision=revision, tqdm_class=hub.NoBar)
        elif revision is not None:
            raise JblendError(f"revision picks a commit on the hub, and the model {model} is on this machine")
        config_file = path / "config.json" if path.is_dir() else path
        raw_config = read_json(config_file)
        return Checkpoint(config_file.parent, ModelConfig.parse(raw_config, max_model_len), raw_config, hub_name)

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return Tokenizer(self.folder, self.hub_name) if (self.folder / "tokenizer.json").exists() else None

    @cached_property
    def eos(self) -> frozenset[int]:
        """Every token id that ends an answer."""
        eos = {self.tokenizer.eos} if self.tokenizer and self.tokenizer.eos is not None else set()
        for settings in (self.raw_config, read_json(self.folder / "generation_config.json", optional=True)):
            ids = settings.get("eos_token_id")
            if ids is not None:
                eos.update(errors.require_token_ids("eos_token_id", ids if isinstance(ids, list) else [ids]))
        return frozenset(eos)

    @property
    def is_16_bit(self) -> bool:
        """Whether config.json says that the weights are bfloat16 or float16."""
        return (self.raw_config.get("dtype") or self.raw_config.get("torch_dtype")) in ("bfloat16", "float16")

    def read_weights(
        self, dtype: str, parallel: TensorParallel = WHOLE, keep_16_bits: bool = False
    ) -> tuple[Model, bytes]:
        """Return the model, and a hash of its tensors' contents. Only one fused weight is in host memory at a time.

        With `keep_16_bits`, the matrices that are stored in 16 bits stay as they are, whatever `dtype` is.
        """
        shards = self._fetch_shards()
        log.info("reading weights")
        shard_hashes = {shard: TensorHashes(shard) for shard in shards}
        unread = self._locate_tensors(shards)
        tensor_hashes: dict[str, bytes] = {}

        def read_stored(name: str, is_plain: bool = False) -> np.ndarray:
            if name not in unread:
                raise JblendError(f"the checkpoint in {self.folder} lacks the tensor {name}")
            shard, stored_name = unread.pop(name)
            with hub.opened(shard) as file:
                read = hub.tensor if is_plain else partial(hub.quantized_tensor, shard)
                array, stored_dtype = read(file, stored_name)
            digest = shard_hashes[shard].hash_tensor(stored_name, np.atleast_1d(array))
            tensor_hashes[name] = stored_dtype.encode() + digest
            return array

        def read_tensor(name: str, shape: tuple[int, ...]) -> HostMatrix:
            if name == EMBEDDING and name not in unread and self.config.tied and LM_HEAD in unread:
                name = LM_HEAD  # either of two tied tensors may be the one that was saved
            if self.config.quantization and len(shape) > 1 and is_quantized(name, unread):
                return read_quantized(name, shape, self.config.quantization, unread, read_stored)
            array = read_stored(name, is_plain=True)
            if array.shape != shape:
                raise JblendError(f"the tensor {name} has shape {array.shape}, but config.json implies {shape}")
            return array

        def upload_weight(weight: WeightSpec) -> Matrix:
            if weight.stacked and (weight.stacked[0] in unread or is_quantized(weight.stacked[0], unread)):
                stack = read_tensor(*weight.stacked)
                parts = [stack[expert] for expert in range(len(stack))]
            else:
                parts = [read_tensor(name, shape) for name, shape in weight.tensors.items()]
            fused = fuse(parts, weight, self.config, parallel)
            row_order = parallel.row_order(weight)
            if row_order is not None:
                fused = fused[row_order]
            if isinstance(fused, Quantized):
                uploaded = jax.tree.map(lambda array: parallel.device_put(array, weight.partition_spec), fused)
                return jax.block_until_ready(uploaded)
            stays_16_bit = keep_16_bits and fused.ndim == 2 and fused.itemsize == 2
            on_device = parallel.device_put(fused, weight.partition_spec)
            return on_device.astype(fused.dtype if stays_16_bit else dtype).block_until_ready()

        model = replace(assemble(self.config, upload_weight), parallel=parallel)
        # The config says tied. As in transformers, a stored head that differs wins.
        if LM_HEAD in unread or is_quantized(LM_HEAD, unread):
            lm_head = upload_weight(WeightSpec({LM_HEAD: model.embedding.shape}))
            for name in [name for name in tensor_hashes if name.startswith(LM_HEAD)]:
                del tensor_hashes[name]  # no KV depends on it, so it changes no chunk's key
            if not _are_equal(lm_head, model.embedding):
                model = replace(model, lm_head=lm_head)
        needless = ("rotary_emb.inv_freq", *(ACTIVATION_TENSORS if self.config.quantization else ()))
        unused = [name for name in unread if not name.endswith(needless)]  # old checkpoints store the first
        if unused:
            raise JblendError(f"the checkpoint holds the tensor {min(unused)}, which its config.json has no use for")
        for hashes in shard_hashes.values():
            hashes.save()
        return model, tagged_hash(**tensor_hashes)

    def _locate_tensors(self, shards: list[Path]) -> dict[str, tuple[Path, str]]:
        """Return the shard and the stored name of each of the text model's tensors, by its standard name."""
        located: dict[str, tuple[Path, str]] = {}
        for shard in shards:
            with hub.opened(shard) as file:
                stored_names = file.keys()
            for stored in stored_names:
                name = self.config.tensor_names.standard(stored)
                if name is None:
                    continue
                if name in located and located[name][1] != stored:
                    raise JblendError(f"the checkpoint holds one tensor twice, as {located[name][1]} and as {stored}")
                located[name] = (shard, stored)
        return located

    def _fetch_shards(self) -> list[Path]:
        """Return the weights' files, chosen as transformers does, after downloading any that a hub model lacks."""
        entry = self.raw_config.get("transformers_weights")
        if entry is None:
            (unsharded,) = self._fetch([UNSHARDED_FILE], named_by="")
            if unsharded.exists() or not (self.folder / INDEX_FILE).exists():  # an index beside it is a stale one
                return [unsharded]
            entry = INDEX_FILE
        (path,) = self._fetch([errors.require_text("transformers_weights in config.json", entry)], "config.json")
        if not entry.endswith(".index.json"):
            return [path]
        weight_map = read_json(path).get("weight_map")
        if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
            raise errors.invalid_value(f"weight_map in {entry}", "a map from tensors to files", weight_map)
        needed = [name for name in weight_map if self.config.tensor_names.standard(name) is not None]
        telltales = [name for name in needed if name.endswith(QUANTIZED_SUFFIXES)]
        if telltales and not self.config.quantization:  # some quantizers keep their settings in a file of their own
            raise JblendError(
                f"{entry} lists the quantized tensor {min(telltales)}, and config.json has no quantization_config; "
                "only 'fp8' and 'compressed-tensors' checkpoints are supported, and not ModelOpt, GPTQ, AWQ or MLX"
            )
        return self._fetch(sorted({weight_map[name] for name in needed}), named_by=entry)

    def _fetch(self, names: list[str], named_by: str) -> list[Path]:
        """Return the paths of these files of the model, and download those that the hub has and we lack."""
        for name in names:
            if Path(name).name != name:
                raise JblendError(f"{named_by} names {name!r}, which is outside the model's folder")
        missing = [name for name in names if not (self.folder / name).exists()]
        if missing and self.hub_name:
            hub.download("model", self.hub_name, missing, commit=self.folder.name)  # a snapshot is named by commit
        return [self.folder / name for name in names]


def _are_equal(first: Matrix, second: Matrix) -> bool:
    """Return whether two matrices that every device has whole are the same."""
    if len({jax.tree.structure(first), jax.tree.structure(second)}) > 1:
        return False
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return all(np.array_equal(one.addressable_data(0), other.addressable_data(0)) for one, other in pairs)
