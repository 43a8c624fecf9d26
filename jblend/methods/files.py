"""Trained encoders on disk. docs/formats.md has the format."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jblend import errors
from jblend.errors import JblendError
from jblend.hooks import Encoder
from jblend.host.array_files import ArrayFile, read_array_file, write_array_file
from jblend.methods.kvpacket import KVPacket
from jblend.methods.parameters import tied_to_weights
from jblend.methods.sempic import SemPIC

KIND = "jblend encoder"
LEARNED_METHODS: dict[str, type[KVPacket | SemPIC]] = {"kvpacket": KVPacket, "sempic": SemPIC}
USERS_CLASS = "class "  # in a file, this stands before the name of a class that is not jblend's


def save(encoder: Encoder, path: str | os.PathLike[str], *, notes: Mapping[str, Any] | None = None) -> None:
    """Write an encoder to one safetensors file, or replace that file at once. It holds no code.

    Args:
        encoder: A `KVPacket`, a `SemPIC`, or your own with fields that hold arrays.
        path: The file.
        notes: Anything that JSON can hold, for people to read.

    Example:
        methods.save(trained, "packet.safetensors")
    """
    _require_encoder("the encoder to save", encoder)
    arrays = named_arrays(encoder._arrays())
    if not arrays:
        raise JblendError(f"the encoder {type(encoder).__name__} has no field that holds arrays, so nothing to save")
    try:
        notes_text = json.dumps(notes or {})
    except (TypeError, ValueError) as error:
        raise JblendError(f"the notes cannot be written as JSON: {error}") from None
    metadata = {
        "method": _method_name(encoder),
        "weights": (encoder.trained_for() or b"").hex(),
        "settings": json.dumps(_plain_fields(encoder)),
        "notes": notes_text,
    }
    write_array_file(checked_path("the path", path), KIND, ArrayFile(arrays, metadata))


def load(path: str | os.PathLike[str], *, like: Encoder | None = None) -> Encoder:
    """Read an encoder that `jblend train` or `save` wrote. This runs no code from the file.

    Args:
        path: The file.
        like: For a class of your own: an instance with arrays of the same shapes, such as the untrained one.

    Returns:
        The encoder. If it was trained, an engine with other weights refuses it.

    Example:
        engine.generate(prompt, selector=methods.load("packet.safetensors"))
    """
    path = checked_path("the path", path)
    if like is not None:
        _require_encoder("like", like)
    arrays, metadata = read_array_file(path, KIND)
    settings = json.loads(metadata["settings"])
    with errors.prefixed(path):
        if like is None:
            encoder = _built_in(metadata["method"], settings, arrays)
        else:
            encoder = _filled(like, metadata["method"], settings, arrays)
    return tied_to_weights(encoder, bytes.fromhex(metadata["weights"])) if metadata["weights"] else encoder


def named_arrays(tree: Any) -> dict[str, np.ndarray]:
    """Return a pytree's leaves in their order, on the host, under names such as "lora_a.q_proj"."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): np.asarray(leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def checked_path(name: str, path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise errors.invalid_value(name, "a string or a Path", path)
    return Path(os.path.expanduser(path))


def _require_encoder(name: str, value: Any) -> None:
    if not isinstance(value, Encoder):
        raise errors.invalid_value(name, "an instance of an Encoder", value)


def _method_name(encoder: Encoder) -> str:
    names: dict[type, str] = {kind: name for name, kind in LEARNED_METHODS.items()}
    return names.get(type(encoder), USERS_CLASS + type(encoder).__name__)


def _plain_fields(encoder: Encoder) -> dict[str, Any]:
    return {name: value for name, value in encoder._fields().items() if isinstance(value, str | int | float)}


def _built_in(method: str, settings: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> Encoder:
    if method.startswith(USERS_CLASS):
        raise JblendError(f"it holds arrays for the {method}, without its code; use methods.load(path, like=instance)")
    if method not in LEARNED_METHODS:
        raise JblendError(f"it holds the method {method!r}, which this jblend does not have; upgrade jblend")
    fields = dict(settings)
    for name, array in arrays.items():
        field, _, key = name.partition(".")
        if key:
            fields.setdefault(field, {})[key] = array
        else:
            fields[field] = array
    return errors.build(LEARNED_METHODS[method], method, fields)


def _filled(like: Encoder, method: str, settings: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> Encoder:
    """Return `like` with the file's arrays, if all else agrees."""
    own_arrays = named_arrays(like._arrays())
    in_file = {"method": method, **settings} | _shapes(arrays)
    given = {"method": _method_name(like), **_plain_fields(like)} | _shapes(own_arrays)
    for name in in_file | given:
        if in_file.get(name) != given.get(name):
            raise JblendError(f"its {name} is {in_file.get(name)!r}, and that of `like` is {given.get(name)!r}")
    structure = jax.tree.structure(like._arrays())
    return like._with_arrays(jax.tree.unflatten(structure, [arrays[name] for name in own_arrays]))


def _shapes(arrays: Mapping[str, np.ndarray]) -> dict[str, tuple[int, ...]]:
    return {f"shape of {name}": array.shape for name, array in arrays.items()}
