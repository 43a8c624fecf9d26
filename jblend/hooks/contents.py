"""What encoders and transforms share: their arrays are data to an executable, and their contents have a hash."""

import copy
import dis
import re
import sys
from collections.abc import Mapping
from dataclasses import FrozenInstanceError, dataclass, field, is_dataclass
from functools import cached_property
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, Self

import numpy as np

from jblend import errors
from jblend.errors import JblendError
from jblend.host.hashing import tagged_hash

CACHED = ("_fingerprint", "_skeleton")  # these lie among a hook's fields, and are none of them
ADDRESS = re.compile(" at 0x[0-9a-f]+")  # in a repr; it differs from process to process
# Their code goes by name, so that an upgrade changes no key.
LIBRARIES = sys.stdlib_module_names | {"jblend", "jax", "jaxlib", "flax", "optax", "numpy", "scipy", "ml_dtypes"}


class Hook:
    """The base of `Encoder` and `Transform`. A subclass with fields is a frozen dataclass.

    A field that holds an array, or dicts, tuples or lists of arrays, is an argument of the executable.
    Any other field is compiled in. Do not change an array in place: `dataclasses.replace` makes another hook.
    """

    def __init_subclass__(cls) -> None:
        if vars(cls).get("__slots__"):
            raise JblendError(f"{cls.__name__} has slots, which a hook cannot have; leave out slots=True")

    def __setattr__(self, name: str, value: Any) -> None:
        raise FrozenInstanceError(f"cannot set {name}: make {type(self).__name__} a @dataclass(frozen=True)")

    def _fields(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in CACHED}

    def _arrays(self) -> dict[str, Any]:
        """Return the fields that hold arrays, and nothing else."""
        return {name: value for name, value in self._fields().items() if _holds_only_arrays(value)}

    def _with_arrays(self, arrays: Mapping[str, Any]) -> Self:
        """Return a copy with other values in those fields. They may be traced, so no `__post_init__` runs."""
        other = copy.copy(self)
        vars(other).clear()
        vars(other).update(self._fields() | dict(arrays))
        return other

    @cached_property
    def _fingerprint(self) -> bytes:
        """A hash of its code and its fields, which is the same in every process."""
        return tagged_hash(hook=repr(self._contents()).encode())

    @cached_property
    def _skeleton(self) -> "Skeleton":
        """All of it but the values in its arrays. Hooks with equal skeletons share their executables."""
        arrays = self._arrays()
        without_arrays = self._with_arrays(dict.fromkeys(arrays))
        compiled_in = repr((without_arrays._contents(), _shapes(arrays)))
        return Skeleton(type(self), tagged_hash(hook=compiled_in.encode()), without_arrays)

    def _refresh(self) -> None:
        """Take both hashes again if a global that its code reads has changed, as happens in a notebook."""
        earlier = vars(self).pop("_skeleton", None)
        if earlier != self._skeleton:
            vars(self).pop("_fingerprint", None)
        self._fingerprint  # noqa: B018 (so that what cannot be hashed is refused now)

    def _contents(self) -> Any:
        with errors.running_users_code(f"hashing the fields and the globals of {type(self).__name__}"):
            return _describe(self, seen={})


def contents_hash(value: Any) -> bytes:
    """Hash any object's code and fields, as a hook's are. Raises a `JblendError` if they cannot be read."""
    with errors.running_users_code(f"hashing {type(value).__name__}"):
        return tagged_hash(contents=repr(_describe(value, seen={})).encode())


@dataclass(frozen=True)
class Skeleton:
    """The part of a hook that is compiled in, as a key."""

    kind: type
    contents_hash: bytes
    without_arrays: Hook = field(compare=False)


def _is_array(value: Any) -> bool:
    """Say whether this is an array of NumPy or of JAX, and not a scalar, a class or the module itself."""
    return hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, np.generic | type | ModuleType)


def _holds_only_arrays(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return bool(value) and all(map(_holds_only_arrays, value))
    return _is_array(value)


def _shapes(arrays: Any) -> Any:
    """Return the structure, the shapes and the dtypes of nested arrays."""
    if _is_array(arrays):
        return tuple(arrays.shape), str(arrays.dtype)
    if isinstance(arrays, dict):
        return {repr(key): _shapes(arrays[key]) for key in sorted(arrays, key=repr)}
    return type(arrays).__name__, [_shapes(item) for item in arrays]


def _describe(value: Any, seen: dict[int, Any]) -> Any:
    """Return plain data that differs wherever the value does. Stored chunks are found by it, so it must not change.

    The user's own classes and functions go by their code, with the variables that it reads.
    Those of `LIBRARIES` go by their names.
    """

    def describe(item: Any) -> Any:
        return _describe(item, seen)

    if value is None or isinstance(value, str | bytes | bool | int | float | complex | np.generic):
        return value.item() if isinstance(value, np.generic) else value
    if _is_array(value):
        return _shapes(value), tagged_hash(array=np.asarray(value).tobytes())
    if isinstance(value, tuple | list):
        return [describe(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(repr(describe(item)) for item in value)
    if isinstance(value, Mapping):
        return [(describe(key), describe(value[key])) for key in sorted(value, key=repr)]
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, describe(value.co_consts)
    if isinstance(value, ModuleType):
        return value.__name__
    if id(value) in seen:
        return "as above"
    seen[id(value)] = value  # held, so that nothing else gets its id
    return describe(_parts_of(value))


def _parts_of(value: Any) -> Any:
    """Return what makes up a class, a function or another object."""
    if isinstance(value, type | FunctionType) and _is_library_code(value):
        return value.__qualname__
    if isinstance(value, type):
        members = {name: member for name, member in vars(value).items() if not name.startswith(("__", "_abc_"))}
        return value.__name__, value.__bases__, members, vars(value).get("__call__")
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        read = {name: value.__globals__[name] for name in _names_in(value.__code__) if name in value.__globals__}
        return value.__code__, value.__defaults__, value.__kwdefaults__, cells, read
    if isinstance(value, Hook):
        return type(value), value._fields()
    if hasattr(value, "__wrapped__"):  # jitted, cached or static
        return value.__wrapped__
    # A partial's function and arguments, a method's object, a property's getter, or an instance's attributes.
    wrapped = [getattr(value, name, None) for name in ("func", "args", "keywords", "__func__", "__self__", "fget")]
    is_plain_data = is_dataclass(value) or isinstance(value, SimpleNamespace) or not _is_library_code(type(value))
    if is_plain_data and hasattr(value, "__dict__"):
        return type(value), wrapped, vars(value)
    return type(value), wrapped, ADDRESS.sub("", repr(value))  # such as a range, a path or a ufunc


def _is_library_code(value: type | FunctionType) -> bool:
    return (value.__module__ or "builtins").partition(".")[0] in LIBRARIES


def _names_in(code: CodeType) -> set[str]:
    """Return the global names that a function reads, in its inner functions too."""
    own = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return own.union(*map(_names_in, inner))
