"""The engine's settings, and the limits that follow from them."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from decimal import Decimal
from typing import Any

from jblend import errors
from jblend.errors import JblendError

DTYPES = ("float32", "bfloat16", "float16")
STORE_DTYPES = ("float16", "bfloat16", "int8")
CHOICES = {
    "attention": ("auto", "xla", "native", "triton", "mosaic"),
    "policy": ("decode_first", "mixed"),
    "store_dtype": STORE_DTYPES,
}
SIZES = ("chunk_cache_bytes", "host_cache_bytes", "store_bytes")


@dataclass(frozen=True)
class Settings:
    """The keywords of `Engine.from_pretrained`; docs/api.md describes them. None means: chosen for the device."""

    dtype: str | None = None
    attention: str = "auto"
    preamble: str | Sequence[int] | None = None
    profile: str | None = None
    window: int | Sequence[int | None] | None = None
    sinks: int | Sequence[int] | None = None
    tensor_parallel: int = 1
    max_adapters: int = 0
    max_adapter_rank: int = 16
    pages: int | None = None
    page_size: int | None = None
    max_sequences: int | None = None
    max_batched_tokens: int | None = None
    chunk_cache_bytes: int | None = None
    host_cache_bytes: int = 0
    store: str | None = None
    store_bytes: int | None = None
    store_dtype: str | None = None
    store_deadline: float | None = None
    policy: str = "decode_first"
    prefix_cache: bool = True
    trace: int = 0
    random_weights: bool = False
    compilation_cache: bool = True
    max_model_len: int | None = None

    @staticmethod
    def parse(given: dict[str, Any]) -> "Settings":
        errors.require_known("setting", given, (field.name for field in fields(Settings)))
        values = {name: value for name, value in given.items() if value is not None}
        for name, value in values.items():
            if name == "dtype":
                values[name] = dtype_name(value)
            elif name in CHOICES:
                if value not in CHOICES[name]:
                    raise errors.invalid_value(name, " or ".join(CHOICES[name]), value)
            elif name == "preamble" and isinstance(value, str):
                if value not in ("neutral", "none"):
                    raise errors.invalid_value(name, '"neutral", "none" or token ids', value)
            elif name == "preamble":
                values[name] = errors.require_token_ids(name, value)
            elif name in ("profile", "store"):
                values[name] = errors.require_text(name, os.fspath(value) if isinstance(value, os.PathLike) else value)
                if not values[name] or "\0" in values[name]:
                    raise errors.invalid_value(name, "a path", value)
            elif name in ("window", "sinks") and isinstance(value, Iterable):
                least, listed = int(name == "window"), errors.require_list(name, value, "numbers")
                values[name] = tuple(n if n is None and least else errors.require_int(name, n, least) for n in listed)
            elif name == "store_deadline":
                values[name] = errors.require_finite(name, errors.require_positive(name, value), 0, 86_400)
            elif name in SIZES:
                values[name] = byte_count(name, value)
            elif name in ("prefix_cache", "random_weights", "compilation_cache"):
                values[name] = errors.require_bool(name, value)
            else:
                values[name] = errors.require_int(
                    name, value, int(name not in ("trace", "sinks", "max_adapters")), 2**62
                )
        if "store_bytes" in values and "store" not in values:
            raise JblendError("store_bytes limits a store, and no store is given")
        return Settings(**values)

    def page_size_on(self, cpu: bool) -> int:
        """On a GPU a page holds a whole block of keys, which then loads without a gather."""
        return self.page_size or (16 if cpu else 64)


def byte_count(name: str, value: Any) -> int:
    """A whole number, or a string such as "20 GB" or "1.5GiB"."""
    if isinstance(value, str):
        if not (found := re.fullmatch(r"([0-9]{1,19}(?:\.[0-9]{1,9})?) ?(?:([kmgt])(i?)b|b?)", value.strip().lower())):
            raise errors.invalid_value(name, 'a number of bytes, or a size such as "20GB" or "1.5GiB"', value)
        value = int(Decimal(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))
    return errors.require_int(name, value, 0, 2**62)


def dtype_name(dtype: Any) -> str:
    """Takes a name, or a NumPy or JAX type."""
    name = getattr(dtype, "__name__", str(dtype))
    if name not in DTYPES:
        raise errors.invalid_value("dtype", " or ".join(DTYPES), dtype)
    return name
