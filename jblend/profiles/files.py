"""Profiles on disk: NAME.json, and NAME.safetensors beside it if anything was learned. See docs/calibration.md."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from jblend import errors
from jblend.config.model import ModelConfig
from jblend.errors import JblendError
from jblend.host import files
from jblend.profiles.profile import Learned, Profile
from jblend.selectors import Needs
from jblend.selectors.features import FEATURE_COUNT

MATCHED = ("layers", "hidden", "intermediate", "heads", "kv_heads", "vocabulary", "rope_theta", "rope_type")


def shipped_profile(config: ModelConfig, weights: bytes = b"") -> Profile:
    """The one that matches the config, whatever the model is called; without one, all layers are critical.

    Another model of the same config, such as a fine-tune, gets the layers but not what was learned.
    """
    for path in sorted(Path(__file__).parent.glob("*.json")):
        if not _mismatch(table := files.read_config(path), config):
            same = table.get("learned", {}).get("weights") == weights.hex()
            return _profile(path, table | ({} if same else {"learned": None}), config)
    return Profile(tuple(range(config.layers)))


def load_profile(path: Path, config: ModelConfig, weights: bytes) -> Profile:
    table = files.read_config(path)
    with errors.prefixed(path):
        if not isinstance(table.get("matches"), dict) or not isinstance(table.get("learned") or {}, dict):
            raise JblendError("it is not a profile; `jblend calibrate` writes one")
        if mismatch := _mismatch(table, config):
            raise JblendError(f"it is for another model: {mismatch}")
        if table.get("learned") and table["learned"].get("weights") != weights.hex():
            raise JblendError("it was learned on other weights; calibrate this model")
        return _profile(path, table, config)


def save_profile(path: Path, profile: Profile, config: ModelConfig, weights: bytes, notes: dict[str, Any]) -> None:
    shape = _shape(config)
    table = {"version": 1} | notes | {"matches": {name: shape[name] for name in MATCHED}}
    table["critical_layers"] = profile.critical_layers
    if learned := profile.learned:
        data = save({"heads": learned.heads, "staleness": learned.staleness, "correction": learned.correction})
        with files.reporting_errors("write", arrays := path.with_suffix(".safetensors")):
            arrays.write_bytes(data)
        hashes = {"weights": weights.hex(), "preamble": learned.preamble, "arrays": hashlib.sha256(data).hexdigest()}
        table["learned"] = {"layers": learned.layers} | hashes
    with files.writing(path) as file:
        lines = (f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in table.items())
        file.write("{\n" + ",\n".join(lines) + "\n}\n")


def _shape(config: ModelConfig) -> dict[str, Any]:
    return vars(config) | {"rope_theta": config.rope.theta, "rope_type": config.rope.kind}


def _mismatch(table: dict[str, Any], config: ModelConfig) -> str | None:
    shape = _shape(config)
    errors.require_known("field of matches", table["matches"], MATCHED)
    differing = (name for name, value in table["matches"].items() if shape[name] != value)
    return next((f"its {name} is {table['matches'][name]!r}, not {shape[name]!r}" for name in differing), None)


def _profile(path: Path, table: dict[str, Any], config: ModelConfig) -> Profile:
    critical = _layers("critical_layers", table.get("critical_layers"), config)
    if not (learned := table.get("learned")):
        return Profile(critical)
    layers, beside = _layers("the learned layers", learned.get("layers"), config), path.with_suffix(".safetensors")
    with files.reporting_errors("read", beside):
        data = beside.read_bytes()
    if hashlib.sha256(data).hexdigest() != learned.get("arrays"):
        raise JblendError(f"{beside.name} is damaged, or belongs to another profile")
    shapes = {
        "heads": (2, len(layers), config.heads),
        "staleness": (FEATURE_COUNT,),
        "correction": (config.layers, FEATURE_COUNT, 2, config.kv_heads, config.head_dim),
    }
    try:
        arrays = load(data)
    except SafetensorError as error:
        raise JblendError(f"cannot read {beside.name}: {error}") from None
    for name, shape in shapes.items():
        if name not in arrays or arrays[name].shape != shape or not np.isfinite(arrays[name]).all():
            raise JblendError(f"{beside.name} must hold {name} as finite numbers of shape {shape}")
    if list(layers) != sorted(layers) or (arrays["heads"] < 0).any():
        raise JblendError("the learned layers must ascend, and no head's weight may be negative")
    preamble = errors.require_text("the learned preamble", learned.get("preamble"))
    return Profile(critical, Learned(preamble, layers, **{name: arrays[name] for name in shapes}))


def _layers(name: str, given: Any, config: ModelConfig) -> tuple[int, ...]:
    with errors.prefixed(name):
        Needs(attention=(layers := errors.require_list("it", given, "numbers")))._layers((), config.layers)
    return layers
