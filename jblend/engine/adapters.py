"""Read PEFT's LoRA adapters (Hu et al., arXiv 2106.09685) by folder or hub name."""

import os
import re
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from jblend import errors
from jblend.config.model import ModelConfig
from jblend.errors import JblendError
from jblend.host import files, hub
from jblend.host.hashing import tagged_hash
from jblend.messages.request import Adapter

CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"
TENSOR = re.compile(r"base_model\.model\.(model\.layers\.(0|[1-9][0-9]{0,3})\.(.+))\.lora_[AB]\.weight")
UNSUPPORTED = (
    "use_dora", "modules_to_save", "lora_bias", "fan_in_fan_out", "layer_replication", "trainable_token_indices",
    "target_parameters", "alora_invocation_tokens", "use_qalora", "use_bdlora", "arrow_config", "kasa_config",
    "monteclora_config",
)  # fmt: skip
PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")  # the others change the model's own weights


class Adapters:
    """Keeps the last few in host memory. A folder is read again once its files change; a hub name is looked up once."""

    def __init__(self, config: ModelConfig, slots: int, rank: int, largest: float) -> None:
        """`largest` is the greatest number of the model's dtype."""
        self._config, self._rank, self._largest = config, rank, largest
        self._cached = lru_cache(4 * slots)(lambda folder, _: self._read(folder))
        self._fetched = cache(lambda name: hub.download("adapter", name, [CONFIG, TENSORS], tqdm_class=hub.NoBar))

    def get(self, name: str | os.PathLike[str]) -> Adapter:
        if not isinstance(name, str | os.PathLike) or not str(name) or "\0" in str(name):
            raise errors.invalid_value("the adapter", "a hub name or a folder", name)
        folder = Path(os.path.abspath(os.path.expanduser(name)))
        folder = folder if os.path.exists(folder) else self._fetched(str(name))
        with errors.prefixed(f"the adapter {name}"):
            for each in (CONFIG, TENSORS):
                if not os.path.exists(folder / each):
                    raise JblendError(f"it must be a folder with {CONFIG} and {TENSORS}, and has no {each}")
            with files.reporting_errors("read", folder):
                stats = [(folder / each).stat() for each in (CONFIG, TENSORS)]
            return self._cached(folder, tuple((s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats))

    def _read(self, folder: Path) -> Adapter:
        with errors.prefixed(CONFIG):
            _require_plain_lora(settings := files.parse_object(files.read_text(folder / CONFIG)))
        shapes = {name: shape for parts in self._config.projections.values() for name, shape in parts.items()}
        matrices, contents = {}, {}
        with hub.opened(folder / TENSORS) as file:
            for name in (names := sorted(file.keys())):
                if not (found := TENSOR.fullmatch(name)) or found[3] not in shapes:
                    raise JblendError(f"it holds {name}, and only the layers' projections can be adapted")
                path, layer, (outputs, inputs) = found[1], int(found[2]), shapes[found[3]]
                if layer >= self._config.layers:
                    raise JblendError(f"it adapts layer {layer} of a model of {self._config.layers}; it is for another")
                if (layer, found[3]) in matrices:
                    continue
                rank, scale = self._rank_and_scale(settings, path)
                down = self._matrix(file, names, f"base_model.model.{path}.lora_A.weight", (rank, inputs), 1)
                up = self._matrix(file, names, f"base_model.model.{path}.lora_B.weight", (outputs, rank), scale)
                matrices[layer, found[3]] = down, up
                contents[path] = tagged_hash(down=down.tobytes(), up=up.tobytes())
        if not matrices:
            raise JblendError(f"{TENSORS} holds no tensors")
        return Adapter(tagged_hash(**contents), matrices)

    def _rank_and_scale(self, settings: dict[str, Any], path: str) -> tuple[int, float]:
        rank = errors.require_int("r", _for_module(settings, "rank_pattern", "r", path), 1)
        if rank > self._rank:
            raise JblendError(f"it has rank {rank}, over the engine's {self._rank}; raise max_adapter_rank")
        alpha = errors.require_finite("lora_alpha", _for_module(settings, "alpha_pattern", "lora_alpha", path))
        return rank, alpha / (
            rank**0.5 if errors.require_bool("use_rslora", settings.get("use_rslora") or False) else rank
        )

    def _matrix(self, file: Any, names: list[str], name: str, shape: tuple[int, int], scale: float) -> np.ndarray:
        if name not in names:
            raise JblendError(f"it lacks the tensor {name}")
        if (given := tuple(file.get_slice(name).get_shape())) != shape:
            raise JblendError(f"the tensor {name} has shape {given}, and this model and its rank imply {shape}")
        with np.errstate(all="ignore"):
            matrix = hub.tensor(file, name)[0].astype(np.float32) * np.float32(scale)
        if not np.abs(matrix).max() <= self._largest:  # it would reach other requests' rows through a weight of zero
            raise JblendError(f"the tensor {name} is not finite in the model's dtype")
        return matrix


def _require_plain_lora(settings: dict[str, Any]) -> None:
    if settings.get("peft_type") != "LORA":
        raise errors.invalid_value("peft_type", '"LORA"', settings.get("peft_type"))
    if refused := [name for name in UNSUPPORTED if settings.get(name)]:
        raise JblendError(f"{refused[0]} is not supported; merge the adapter into the model instead")
    if settings.get("bias") not in (None, "none"):
        raise errors.invalid_value("bias", '"none"', settings["bias"])
    if (start := settings.get("init_lora_weights")) not in PLAIN_STARTS:
        raise JblendError(f"init_lora_weights {start!r} changes the model's weights; have PEFT make it plain LoRA")


def _for_module(settings: dict[str, Any], patterns: str, usual: str, path: str) -> Any:
    """The first pattern that matches the end of the module's path wins."""
    if not isinstance(given := settings.get(patterns) or {}, dict):
        raise errors.invalid_value(patterns, "an object", given)
    try:
        return next((v for key, v in given.items() if re.match(rf"(.*\.)?({key})$", path)), settings.get(usual, 8))
    except re.error as error:
        raise JblendError(f"{patterns} holds a key that is not a regular expression: {error}") from None
