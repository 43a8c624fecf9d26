"""Find a method, or a part of one, by the name that the user gave: built in, in their own file, or trained."""

import hashlib
import inspect
import runpy
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from jblend import errors
from jblend.errors import JblendError
from jblend.hooks import AnyMethod, Method
from jblend.hooks.method import NO_RECOMPUTE, as_method
from jblend.host import files
from jblend.selectors import Selector
from jblend.selectors.named import BUILT_IN_SELECTORS, selector_by_name

PathResolver = Callable[[str], Path]  # finds a file that the user has named
TRAINED_SUFFIX = ".safetensors"  # of what `jblend train` writes


class Found(NamedTuple):
    """A method or a part of one, with what tells it from others in a sweep's rows."""

    part: AnyMethod
    name: str
    source_hash: str = ""  # of the code of a user's own selector; encoders and transforms have their own hashes


def find(given: Any, options: Mapping[str, Any], resolve_path: PathResolver) -> Found:
    """Make what a name, "FILE.py:NAME" or "FILE.safetensors" stands for. An object stands for itself.

    `options` are the fields of a class. This may run the user's file, so a name that comes from anyone else must
    go to `selector_by_name` instead.
    """
    if isinstance(given, AnyMethod):
        errors.require_known("field", options, ("name", "label", "ratio", "ratios", "preamble", "encoder", "transform"))
        return Found(given, _name_of(given), _source_hash(as_method(given).selector))
    name = errors.require_text("the selector's name", given)
    if name.endswith(TRAINED_SUFFIX):
        from jblend.methods import load  # loads jax

        errors.require_known("field of a trained encoder", options, ())
        return Found(load(resolve_path(name)), Path(name).stem)
    if ":" in name:
        file_name, _, attribute = name.rpartition(":")
        path = resolve_path(file_name)
        part = _from_file(path, attribute, options)
        has_own_selector = as_method(part).selector is not NO_RECOMPUTE
        return Found(part, attribute, short_hash(files.read_text(path)) if has_own_selector else "")
    if name.lower() == "ape":
        from jblend.methods import APE  # loads jax

        return Found(_instance_of(APE, options), "ape")
    errors.require_known("selector", [name.lower()], [*BUILT_IN_SELECTORS, "ape"])
    return Found(selector_by_name({**options, "name": name}), name.lower())


def find_method(name: str, ratio: float) -> Method:
    """Make the method that a command's `--selector` names. One that has a selector gets the ratio."""
    return at_ratio(as_method(find(name, {}, Path).part), ratio)


def at_ratio(method: Method, ratio: float) -> Method:
    """Return the method with its selector at another ratio, if it has a selector that takes one."""
    selector = method.selector
    takes_ratio = any(field.name == "ratio" and field.init for field in fields(selector))
    if selector is NO_RECOMPUTE or not takes_ratio:
        return method
    errors.require_finite("ratio", ratio, 0, 1)  # 15 for 15% would quietly recompute everything
    with errors.running_users_code(type(selector).__name__):
        return replace(method, selector=replace(selector, ratio=ratio))


def run_users_file(path: Path) -> dict[str, Any]:
    """Run a Python file, and return the names that it defines."""
    files.read_text(path)  # for its errors, which are clearer than runpy's
    with errors.running_users_code(path):
        # Under its own name, a "select.py" would pass for the standard library, whose code is in no chunk's key.
        return runpy.run_path(str(path), run_name="users_file")


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _from_file(path: Path, name: str, options: Mapping[str, Any]) -> AnyMethod:
    found = run_users_file(path).get(name)
    if isinstance(found, type) and issubclass(found, AnyMethod):
        return _instance_of(found, options)
    if not isinstance(found, AnyMethod):
        raise JblendError(f"{path} defines no subclass of Selector named {name!r}, nor an Encoder, Transform or Method")
    errors.require_known(f"field of {name}, which is no class,", options, ())
    return found


def _instance_of(kind: type, options: Mapping[str, Any]) -> Any:
    field_names = [field.name for field in fields(kind) if field.init] if is_dataclass(kind) else []
    errors.require_known(f"field of {kind.__name__}", options, field_names)
    with errors.running_users_code(kind.__name__):
        return kind(**options)


def _name_of(given: AnyMethod) -> str:
    method = as_method(given)
    parts = [method.encoder, method.transform, None if method.selector is NO_RECOMPUTE else method.selector]
    return " + ".join(dict.fromkeys(type(part).__name__ for part in parts if part is not None)) or "Method"


def _source_hash(selector: Selector) -> str:
    if type(selector) not in map(type, BUILT_IN_SELECTORS.values()):
        with suppress(OSError, TypeError):  # a class typed into the interpreter has no source
            return short_hash(inspect.getsource(type(selector)))
    return ""
