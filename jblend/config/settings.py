"""The engine's settings, each with its default and its check."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any

from jblend import errors
from jblend.errors import JblendError

DTYPES = ("float32", "bfloat16", "float16")
STORE_DTYPES = ("float16", "bfloat16", "int8")
MAX_INT = 2**62
MAX_DEADLINE_SECONDS = 86_400
BYTE_SIZE = re.compile(r"(?P<number>[0-9]{1,19}(?:\.[0-9]{1,9})?) ?(?:(?P<prefix>[kmgt])(?P<binary>i?)b|b?)")
PREFIX_EXPONENTS = {None: 0, "k": 1, "m": 2, "g": 3, "t": 4}

# A check takes a setting's name and the user's value. It returns the value to keep, or raises `JblendError`.
Check = Callable[[str, Any], Any]


def byte_count(name: str, value: Any) -> int:
    """Return the bytes that a whole number, or a string such as "20 GB" or "1.5GiB", stands for."""
    if isinstance(value, str):
        size = BYTE_SIZE.fullmatch(value.strip().lower())
        if not size:
            raise errors.invalid_value(name, 'a number of bytes, or a size such as "20GB" or "1.5GiB"', value)
        base = 1024 if size["binary"] else 1000
        value = int(Decimal(size["number"]) * base ** PREFIX_EXPONENTS[size["prefix"]])
    return _non_negative_int(name, value)


def dtype_name(dtype: Any) -> str:
    """Return the name of a supported dtype, given as a name or as a NumPy or JAX type."""
    name = getattr(dtype, "__name__", str(dtype))
    if name not in DTYPES:
        raise errors.invalid_value("dtype", " or ".join(DTYPES), dtype)
    return name


def _one_of(*choices: str) -> Check:
    def check(name: str, value: Any) -> Any:
        if value not in choices:
            raise errors.invalid_value(name, " or ".join(choices), value)
        return value

    return check


def _positive_int(name: str, value: Any) -> int:
    return errors.require_int(name, value, 1, MAX_INT)


def _non_negative_int(name: str, value: Any) -> int:
    return errors.require_int(name, value, 0, MAX_INT)


def _seconds(name: str, value: Any) -> float:
    return errors.require_finite(name, errors.require_positive(name, value), 0, MAX_DEADLINE_SECONDS)


def _path(name: str, value: Any) -> str:
    path = errors.require_text(name, os.fspath(value) if isinstance(value, os.PathLike) else value)
    if not path or "\0" in path:
        raise errors.invalid_value(name, "a path", value)
    return path


def _revision(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise errors.invalid_value(name, "the name of a branch, a tag or a commit, as a string", value)
    return errors.require_text(name, value)


def checked_preamble(name: str, value: Any, more_names: Sequence[str] = ()) -> str | tuple[int, ...]:
    """Return a preamble's name, or its token ids."""
    if not isinstance(value, str):
        return errors.require_token_ids(name, value)
    names = ("neutral", "none", "bos", *more_names)
    if value not in names:
        raise errors.invalid_value(name, ", ".join(f'"{each}"' for each in names) + " or token ids", value)
    return value


def _window(name: str, value: Any) -> int | tuple[int | None, ...]:
    if not isinstance(value, Iterable):
        return _positive_int(name, value)
    sizes = errors.require_list(name, value, "numbers")
    return tuple(None if size is None else errors.require_int(name, size, 1) for size in sizes)


def _sinks(name: str, value: Any) -> int | tuple[int, ...]:
    if not isinstance(value, Iterable):
        return _non_negative_int(name, value)
    return tuple(errors.require_int(name, count) for count in errors.require_list(name, value, "numbers"))


@dataclass(frozen=True)
class Settings:
    """The keywords of `Engine.from_pretrained`, which describes them. None means: chosen for the model and the device.

    Each field is annotated with its `Check`, which only `parse` runs. Some callers pass fields by position.
    """

    dtype: Annotated[str | None, lambda name, value: dtype_name(value)] = None
    attention: Annotated[str, _one_of("auto", "xla", "native", "triton", "mosaic")] = "auto"
    preamble: Annotated[str | Sequence[int] | None, checked_preamble] = None
    profile: Annotated[str | None, _path] = None
    window: Annotated[int | Sequence[int | None] | None, _window] = None
    sinks: Annotated[int | Sequence[int] | None, _sinks] = None
    tensor_parallel: Annotated[int, _positive_int] = 1
    max_adapters: Annotated[int, _non_negative_int] = 0
    max_adapter_rank: Annotated[int, _positive_int] = 16
    pages: Annotated[int | None, _positive_int] = None
    page_size: Annotated[int | None, _positive_int] = None
    max_sequences: Annotated[int | None, _positive_int] = None
    max_batched_tokens: Annotated[int | None, _positive_int] = None
    chunk_cache_bytes: Annotated[int | None, byte_count] = None
    host_cache_bytes: Annotated[int, byte_count] = 0
    store: Annotated[str | None, _path] = None
    store_bytes: Annotated[int | None, byte_count] = None
    store_dtype: Annotated[str | None, _one_of(*STORE_DTYPES)] = None
    store_deadline: Annotated[float | None, _seconds] = None
    policy: Annotated[str, _one_of("decode_first", "mixed")] = "decode_first"
    prefix_cache: Annotated[bool, errors.require_bool] = True
    trace: Annotated[int, _non_negative_int] = 0
    random_weights: Annotated[bool, errors.require_bool] = False
    compilation_cache: Annotated[bool, errors.require_bool] = True
    max_model_len: Annotated[int | None, _positive_int] = None
    revision: Annotated[str | None, _revision] = None
    detect_documents: Annotated[bool, errors.require_bool] = False
    weight_dtype: Annotated[str | None, _one_of("int8")] = None
    encoding_adapter: Annotated[bool, errors.require_bool] = True

    @staticmethod
    def parse(given: dict[str, Any]) -> "Settings":
        """Check a user's settings. One that is None gets its default."""
        checks: dict[str, Check] = {name: hint.__metadata__[0] for name, hint in Settings.__annotations__.items()}
        errors.require_known("setting", given, checks)
        values = {name: checks[name](name, value) for name, value in given.items() if value is not None}
        if "store_bytes" in values and "store" not in values:
            raise JblendError("store_bytes limits a store, and no store is given")
        if values.get("detect_documents") and "store" not in values:
            raise JblendError("detect_documents finds the documents of a store, and no store is given")
        return Settings(**values)

    def page_size_on(self, cpu: bool) -> int:
        """Return the page size. A GPU's default holds a whole block of keys, which then loads without a gather."""
        return self.page_size or (16 if cpu else 64)
