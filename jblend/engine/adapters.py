"""Read PEFT's LoRA adapters (Hu et al., arXiv 2106.09685) by folder or hub name."""

import os
import re
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from jblend import errors
from jblend.config.model import ModelConfig
from jblend.errors import JblendError
from jblend.host import files, hub
from jblend.host.hashing import tagged_hash
from jblend.messages.request import Adapter

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
TENSOR_NAME = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_[AB]\.weight")
MODULE_NAME = re.compile(r"model\.layers\.(?P<layer>0|[1-9][0-9]{0,3})\.(?P<projection>.+)")
UNSUPPORTED_OPTIONS = (
    "use_dora", "modules_to_save", "lora_bias", "fan_in_fan_out", "layer_replication", "trainable_token_indices",
    "target_parameters", "alora_invocation_tokens", "use_qalora", "use_bdlora", "arrow_config", "kasa_config",
    "monteclora_config",
)  # fmt: skip
SUPPORTED_INITS = (None, True, False, "gaussian", "eva", "orthogonal")  # the others change the model's own weights
EXPERT_MODULES = (  # of Qwen3-MoE, Mixtral and GraniteMoE
    "mlp.gate", "mlp.experts.0.gate_proj", "mlp.experts.0.up_proj", "mlp.experts.0.down_proj", "block_sparse_moe.gate",
    "block_sparse_moe.experts.0.w1", "block_sparse_moe.experts.0.w2", "block_sparse_moe.experts.0.w3",
    "block_sparse_moe.input_linear", "block_sparse_moe.output_linear", "block_sparse_moe.router.layer",
)  # fmt: skip
NO_EXPERTS = (
    "adapters on experts and their router are not supported, only on attention; merge it into the model instead"
)
PEFT_DEFAULT = 8  # of both `r` and `lora_alpha`


class Adapters:
    """Reads adapters, checks them against the model, and keeps the last few in host memory.

    A folder is read again once its files change. A hub name is looked up only once.
    """

    def __init__(self, config: ModelConfig, slots: int, max_rank: int, dtype_max: float) -> None:
        self._config = config
        self._max_rank = max_rank
        self._dtype_max = dtype_max  # the largest finite number of the model's dtype
        self._read_cached = lru_cache(4 * slots)(lambda folder, file_versions: self._read(folder))
        self._download_cached = cache(self._download)

    def get(self, name: str | os.PathLike[str]) -> Adapter:
        """Return the adapter in the folder `name`, or, if there is no such folder, the hub's of that name."""
        if not isinstance(name, str | os.PathLike) or not str(name) or "\0" in str(name):
            raise errors.invalid_value("the adapter", "a hub name or a folder", name)
        folder = Path(os.path.abspath(os.path.expanduser(name)))
        if not os.path.exists(folder):
            folder = self._download_cached(str(name))
        with errors.prefixed(f"the adapter {name}"):
            for file in (CONFIG_FILE, WEIGHTS_FILE):
                if not os.path.exists(folder / file):
                    raise JblendError(f"it must be a folder with {CONFIG_FILE} and {WEIGHTS_FILE}, and has no {file}")
            with files.reporting_errors("read", folder):
                stats = [(folder / file).stat() for file in (CONFIG_FILE, WEIGHTS_FILE)]
            file_versions = tuple((stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats)
            return self._read_cached(folder, file_versions)

    def _download(self, name: str) -> Path:
        """Download an adapter's config, and only if that can work, its weights."""
        repository, _, revision = name.partition("@")
        download = partial(hub.download, "adapter", repository, revision=revision or None, tqdm_class=hub.NoBar)
        folder = download([CONFIG_FILE])
        if (folder / CONFIG_FILE).exists():
            with errors.prefixed(f"the adapter {name}"):
                self._read_config(folder)
        return download([CONFIG_FILE, WEIGHTS_FILE], commit=folder.name)  # a snapshot is named by its commit

    def _read_config(self, folder: Path) -> dict[str, Any]:
        with errors.prefixed(CONFIG_FILE):
            peft_config = files.parse_object(files.read_text(folder / CONFIG_FILE))
            if self._config.experts:
                _require_no_experts(peft_config)
            _require_plain_lora(peft_config)
        return peft_config

    def _read(self, folder: Path) -> Adapter:
        """Read A and B of each adapted projection, with LoRA's scale folded into B. The key is a hash of them."""
        peft_config = self._read_config(folder)
        adaptable = _adaptable_modules(self._config)
        matrices: dict[tuple[int, str], tuple[np.ndarray, np.ndarray]] = {}
        module_hashes = {}
        with hub.opened(folder / WEIGHTS_FILE) as file:
            names = sorted(file.keys())
            for name in names:
                if self._config.experts and re.search(r"\.(mlp|block_sparse_moe)\.", name):
                    raise JblendError(f"it holds {name}: {NO_EXPERTS}")
                tensor = TENSOR_NAME.fullmatch(name)
                module = tensor["module"] if tensor else ""
                standard_module = self._config.tensor_names.standard(module)
                if standard_module is None:  # such as a vision tower's, which no text goes through
                    continue
                match = MODULE_NAME.fullmatch(standard_module)
                if not match or match["projection"] not in adaptable:
                    raise JblendError(f"it holds {name}, and only the layers' projections can be adapted")
                parts = adaptable[match["projection"]]
                layer = int(match["layer"])
                if layer >= self._config.layers:
                    raise JblendError(f"it adapts layer {layer} of a model of {self._config.layers}; it is for another")
                if module in module_hashes:  # this is B, which was read along with A
                    continue
                if not _is_targeted(peft_config, module, layer):
                    raise JblendError(f"it holds {name}, which its {CONFIG_FILE} does not target; PEFT would drop that")
                part_ends = np.cumsum([outputs for outputs, _ in parts.values()]).tolist()
                outputs = part_ends[-1]
                _, inputs = next(iter(parts.values()))
                rank, scale = self._rank_and_scale(peft_config, module)
                lora_a = self._read_matrix(file, names, f"base_model.model.{module}.lora_A.weight", (rank, inputs))
                lora_b = self._read_matrix(
                    file, names, f"base_model.model.{module}.lora_B.weight", (outputs, rank), scale
                )
                for part, own_b in zip(parts, np.split(lora_b, part_ends[:-1]), strict=True):
                    matrices[layer, part] = (lora_a, own_b)  # the parts of a fused module share its A
                module_hashes[module] = tagged_hash(down=lora_a.tobytes(), up=lora_b.tobytes())
        if not matrices:
            raise JblendError(f"{WEIGHTS_FILE} holds no tensors of the text model")
        return Adapter(tagged_hash(**module_hashes), matrices)

    def _rank_and_scale(self, peft_config: dict[str, Any], module: str) -> tuple[int, float]:
        rank = errors.require_int("r", _module_setting(peft_config, "r", "rank_pattern", module), 1)
        if rank > self._max_rank:
            raise JblendError(f"it has rank {rank}, over the engine's {self._max_rank}; raise max_adapter_rank")
        alpha = errors.require_finite("lora_alpha", _module_setting(peft_config, "lora_alpha", "alpha_pattern", module))
        use_rslora = errors.require_bool("use_rslora", peft_config.get("use_rslora") or False)
        scale = alpha / rank**0.5 if use_rslora else alpha / rank
        return rank, scale

    def _read_matrix(
        self, file: safe_open, names_in_file: list[str], name: str, shape: tuple[int, int], scale: float = 1
    ) -> np.ndarray:
        """Return a tensor in float32, times `scale`, after checking its shape and its values."""
        if name not in names_in_file:
            raise JblendError(f"it lacks the tensor {name}")
        file_shape = tuple(file.get_slice(name).get_shape())
        if file_shape != shape:
            raise JblendError(f"the tensor {name} has shape {file_shape}, and this model and its rank imply {shape}")
        with np.errstate(all="ignore"):
            tensor, _ = hub.tensor(file, name)
            matrix = tensor.astype(np.float32) * np.float32(scale)
        # An infinity or a NaN would reach other requests' rows through a weight of zero. A NaN fails this comparison.
        if not np.abs(matrix).max() <= self._dtype_max:
            raise JblendError(f"the tensor {name} is not finite in the model's dtype")
        return matrix


def _adaptable_modules(config: ModelConfig) -> dict[str, dict[str, tuple[int, int]]]:
    """Return the projections of a layer as transformers has them, each with the shapes of the parts that it fuses."""
    return {
        name: {name: shape} if name in parts else parts
        for projection, parts in config.projections.items()
        for name, shape in config.stored_projections(projection).items()
    }


def _require_no_experts(peft_config: dict[str, Any]) -> None:
    """Refuse an adapter whose config targets a mixture of experts. Where it names no module, its tensors decide."""
    names_modules = peft_config.get("target_modules") not in (None, [], "all-linear")
    modules = (f"model.layers.0.{module}" for module in EXPERT_MODULES)
    in_any_layer = peft_config | {"layers_to_transform": None}
    if peft_config.get("target_parameters") or (
        names_modules and any(_is_targeted(in_any_layer, each, 0) for each in modules)
    ):
        raise JblendError(NO_EXPERTS)


def _require_plain_lora(peft_config: dict[str, Any]) -> None:
    if peft_config.get("peft_type") != "LORA":
        raise errors.invalid_value("peft_type", '"LORA"', peft_config.get("peft_type"))
    for option in UNSUPPORTED_OPTIONS:
        if peft_config.get(option):
            raise JblendError(f"{option} is not supported; merge the adapter into the model instead")
    if peft_config.get("bias") not in (None, "none"):
        raise errors.invalid_value("bias", '"none"', peft_config["bias"])
    init = peft_config.get("init_lora_weights")
    if init not in SUPPORTED_INITS:
        raise JblendError(f"init_lora_weights {init!r} changes the model's weights; have PEFT make it plain LoRA")


def _is_targeted(peft_config: dict[str, Any], module: str, layer: int) -> bool:
    """Say whether PEFT would adapt a module, by `target_modules`, `exclude_modules` and `layers_to_transform`."""

    def matches(field: str, names: Any) -> bool:
        if not isinstance(names, str):
            return any(f".{module}".endswith(f".{name}") for name in errors.require_list(field, names, "names"))
        try:
            return names.lower() == "all-linear" or re.fullmatch(names, module) is not None
        except re.error as error:
            raise JblendError(f"{field} is not a regular expression: {error}") from None

    targets = peft_config.get("target_modules") or "all-linear"  # a config that names none disagrees with no tensor
    if matches("exclude_modules", peft_config.get("exclude_modules") or ()) or not matches("target_modules", targets):
        return False
    layers = peft_config.get("layers_to_transform")
    if layers in (None, []) or isinstance(targets, str) or module in targets:
        return True
    return layer in (layers if isinstance(layers, list) else [layers])


def _module_setting(peft_config: dict[str, Any], field: str, overrides_field: str, module: str) -> Any:
    """Return a field's value for one module: the first override whose pattern matches the end of its name wins."""
    overrides = peft_config.get(overrides_field) or {}
    if not isinstance(overrides, dict):
        raise errors.invalid_value(overrides_field, "an object", overrides)
    try:
        for pattern, value in overrides.items():
            if re.match(rf"(.*\.)?({pattern})$", module):
                return value
    except re.error as error:
        raise JblendError(f"{overrides_field} holds a key that is not a regular expression: {error}") from None
    return peft_config.get(field, PEFT_DEFAULT)
