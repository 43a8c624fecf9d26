"""Profiles on disk: NAME.json, and NAME.safetensors beside it if anything was learned. See docs/formats.md."""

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
from jblend.profiles.adapter import EncodingAdapter, require_shapes
from jblend.profiles.correction import MAX_MAP_RANK
from jblend.profiles.profile import KVMap, Learned, Profile
from jblend.selectors import Needs
from jblend.selectors.features import FEATURE_COUNT, PLACE_COUNT

VERSION = 2  # has a `KVMap` or an adapter. A profile with neither is written as version 1, which every release reads.
# A profile's `matches` table holds these, to say which model it is for.
MATCHED_FIELDS = ("layers", "hidden", "intermediate", "heads", "kv_heads", "vocabulary", "rope_theta", "rope_type")


def shipped_profile(config: ModelConfig, weights: bytes = b"") -> Profile:
    """Return the shipped profile that matches the config, whatever the model is called, or else one of all layers.

    `weights` is their hash. Another model of the same config, such as a fine-tune, gets nothing that was learned.
    """
    for path in sorted(Path(__file__).parent.glob("*.json")):
        table = files.read_config(path, VERSION)
        if not _describe_mismatch(table, config):
            same_weights = table.get("learned", {}).get("weights") == weights.hex()
            return _parse_profile(path, table if same_weights else table | {"learned": None}, config)
    return Profile(critical_layers=tuple(range(config.layers)))


def earlier_shipped_profile(fingerprint: object) -> Path | None:
    """Return the file of a profile that an earlier release shipped, and this one has replaced, or None."""
    return next((path for path in Path(__file__).with_name("earlier").glob("*.json") if path.stem == fingerprint), None)


def load_profile(path: Path, config: ModelConfig, weights: bytes) -> Profile:
    """Read a user's profile. Refuses one for another config, or one learned on weights with another hash."""
    table = files.read_config(path, VERSION)
    with errors.prefixed(path):
        if not isinstance(table.get("matches"), dict) or not isinstance(table.get("learned") or {}, dict):
            raise JblendError("it is not a profile; `jblend calibrate` writes one")
        mismatch = _describe_mismatch(table, config)
        if mismatch:
            raise JblendError(f"it is for another model: {mismatch}")
        if table.get("learned") and table["learned"].get("weights") != weights.hex():
            raise JblendError("it was learned on other weights; calibrate this model")
        return _parse_profile(path, table, config)


def save_profile(path: Path, profile: Profile, config: ModelConfig, weights: bytes, notes: dict[str, Any]) -> None:
    """Write a profile for this config and hash of `weights`. `notes` are further fields, for people to read."""
    learned = profile.learned
    version = VERSION if learned and (learned.kv_map or profile.adapter) else 1
    table = {"version": version, **notes}
    table |= {"matches": _matched_values(config), "critical_layers": profile.critical_layers}
    if learned:
        arrays = {"heads": learned.heads, "staleness": learned.staleness, "correction": learned.correction}
        arrays |= learned.kv_map._asdict() if learned.kv_map else {}
        data = save(arrays | (profile.adapter.arrays if profile.adapter else {}))
        arrays_path = path.with_suffix(".safetensors")
        with files.reporting_errors("write", arrays_path):
            arrays_path.write_bytes(data)
        hashes = {"weights": weights.hex(), "preamble": learned.preamble, "arrays": hashlib.sha256(data).hexdigest()}
        table["learned"] = {"layers": learned.layers} | hashes
    with files.writing(path) as file:
        lines = (f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in table.items())
        file.write("{\n" + ",\n".join(lines) + "\n}\n")


def read_notes(path: Path) -> dict[str, Any]:
    """Return the `notes` that a profile was saved with."""
    table = files.read_config(path, VERSION)
    return {name: table[name] for name in table if name not in ("version", "matches", "critical_layers", "learned")}


def _matched_values(config: ModelConfig) -> dict[str, Any]:
    values = vars(config) | {"rope_theta": config.rope.theta, "rope_type": config.rope.kind}
    return {name: values[name] for name in MATCHED_FIELDS}


def _describe_mismatch(table: dict[str, Any], config: ModelConfig) -> str | None:
    """Name the first field in which a profile's model differs from this one, or return None."""
    errors.require_known("field of matches", table["matches"], MATCHED_FIELDS)
    actual = _matched_values(config)
    for name, value in table["matches"].items():
        if actual[name] != value:
            return f"its {name} is {value!r}, not {actual[name]!r}"
    return None


def _parse_profile(path: Path, table: dict[str, Any], config: ModelConfig) -> Profile:
    critical_layers = _checked_layers("critical_layers", table.get("critical_layers"), config)
    if not table.get("learned"):
        return Profile(critical_layers)
    arrays_path = path.with_suffix(".safetensors")
    arrays = _read_arrays(arrays_path, table["learned"].get("arrays"))
    learned = _parse_learned(arrays_path, arrays, table["learned"], config)
    if not any(name.startswith("lora_") for name in arrays):
        return Profile(critical_layers, learned)
    with errors.prefixed(arrays_path.name):
        return Profile(critical_layers, learned, EncodingAdapter.from_arrays(learned.preamble, arrays, config))


def _read_arrays(path: Path, expected_hash: object) -> dict[str, np.ndarray]:
    with files.reporting_errors("read", path):
        data = path.read_bytes()
    if hashlib.sha256(data).hexdigest() != expected_hash:
        raise JblendError(f"{path.name} is damaged, or belongs to another profile")
    try:
        return load(data)
    except SafetensorError as error:
        raise JblendError(f"cannot read {path.name}: {error}") from None


def _parse_learned(path: Path, arrays: dict[str, np.ndarray], table: dict[str, Any], config: ModelConfig) -> Learned:
    """Check the arrays of the file at `path` against the profile's `learned` table and the model."""
    layers = _checked_layers("the learned layers", table.get("layers"), config)
    shapes = {
        "heads": (2, len(layers), config.heads),
        "staleness": (FEATURE_COUNT,),
        "correction": (config.layers, FEATURE_COUNT, 2, config.kv_heads, config.head_dim),
    }
    has_map = not arrays.keys().isdisjoint(KVMap._fields)
    if has_map:
        rank = arrays["down"].shape[2] if "down" in arrays and arrays["down"].ndim > 2 else MAX_MAP_RANK
        shapes |= dict.fromkeys(KVMap._fields, (config.layers, PLACE_COUNT, rank, 2, config.kv_heads, config.head_dim))
    require_shapes(path.name, arrays, shapes)
    if list(layers) != sorted(layers) or (arrays["heads"] < 0).any():
        raise JblendError("the learned layers must ascend, and no head's weight may be negative")
    preamble = errors.require_text("the learned preamble", table.get("preamble"))
    kv_map = KVMap(arrays["down"], arrays["up"]) if has_map else None
    return Learned(preamble, layers, arrays["heads"], arrays["staleness"], arrays["correction"], kv_map)


def _checked_layers(name: str, value: Any, config: ModelConfig) -> tuple[int, ...]:
    """Return one or more different layers of this model, in the order given."""
    with errors.prefixed(name):
        layers = errors.require_list("it", value, "numbers")
        Needs(attention=layers)._layers((), config.layers)  # only for its checks
    return layers
