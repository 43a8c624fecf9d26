"""The error that users see, and the checks on plain values that raise it."""

import math
import reprlib
from collections.abc import Iterable, Mapping, Set
from numbers import Integral, Real
from typing import Any

import numpy as np


class JblendError(Exception):
    """The base of every error that a user can cause."""


def wrong(name: str, expected: str, value: object) -> JblendError:
    return JblendError(f"{name} must be {expected}, not {reprlib.repr(value)}")


def whole(name: str, value: Any, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise wrong(name, f"a whole number of at least {least}", value)
    return int(value)


def finite(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not _is_finite(value):
        raise wrong(name, "a finite number", value)
    if not least <= float(value) <= most:
        raise wrong(name, f"at least {least}" if most == math.inf else f"from {least} to {most}", value)
    return float(value)


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except OverflowError:
        return False


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise wrong(name, "True or False", value)
    return bool(value)


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise wrong(name, "a string", value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise JblendError(f"{name} is not valid Unicode: a lone surrogate at character {error.start}") from None
    return value


def items(name: str, value: Any, of: str) -> tuple[Any, ...]:
    """A string, a mapping or a set is iterable too, but is never what the caller meant."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str | bytes | Mapping | Set) or not isinstance(value, Iterable):
        raise wrong(name, f"a list of {of}", value)
    return tuple(value)


def token_ids(name: str, value: Any) -> tuple[int, ...]:
    ids = items(name, value, "token ids")
    return tuple(each if type(each) is int and each >= 0 else whole(f"a token id in {name}", each) for each in ids)


def in_vocabulary(name: str, ids: tuple[int, ...], size: int) -> tuple[int, ...]:
    """The device would clamp a bad id silently."""
    if ids and max(ids) >= size:
        raise JblendError(f"{name} holds the token id {max(ids):,}, outside the model's vocabulary of {size:,}")
    return ids
