"""The error that users see, and the checks on plain values that raise it."""

import difflib
import math
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import MISSING, fields
from numbers import Integral, Real
from typing import Any, TypeVar, cast

import numpy as np

Built = TypeVar("Built")


class JblendError(Exception):
    """The base of every error that a user can cause."""


class EngineDeadError(JblendError):
    """A back end has lost a buffer, so that no plan can be trusted again."""


class UnknownDocument(JblendError):
    """There is no document of that id, which is no fault of the store's."""


def invalid_value(name: str, expected: str, value: object) -> JblendError:
    return JblendError(f"{name} must be {expected}, not {reprlib.repr(value)}")


def require_known(what: str, names: Iterable[str], allowed: Iterable[str]) -> None:
    choices = list(allowed)
    for name in names:
        if name not in choices:
            close = difflib.get_close_matches(str(name)[:100], choices, 1)
            hint = f"did you mean {close[0]}?" if close else f"the choices are {', '.join(choices)}"
            raise JblendError(f"unknown {what} {reprlib.repr(name)}; {hint}")


def build(kind: type[Built], name: str, given: Any) -> Built:
    """The dataclass `kind` from a table in a user's file. It checks its own values."""
    with prefixed(name):
        if not isinstance(given, Mapping):
            raise invalid_value("it", "a table of names and values", given)
        wanted = [each for each in fields(cast(Any, kind)) if each.init]
        require_known("field", given, (each.name for each in wanted))
        for each in wanted:
            if each.name not in given and each.default is MISSING and each.default_factory is MISSING:
                raise JblendError(f"{each.name} is missing")
        return kind(**given)


@contextmanager
def prefixed(where: object) -> Iterator[None]:
    """An error inside the block says where it arose."""
    try:
        yield
    except JblendError as error:
        raise JblendError(f"{where}: {error}") from error.__cause__


def require_int(name: str, value: Any, least: int = 0, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise invalid_value(name, f"a whole number of at least {least}", value)
    if int(value) > most:
        raise invalid_value(name, f"at most {most:,}", value)
    return int(value)


def require_finite(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not _is_finite(value):
        raise invalid_value(name, "a finite number", value)
    if not least <= float(value) <= most:
        raise invalid_value(name, f"at least {least}" if most == math.inf else f"from {least} to {most}", value)
    return float(value)


def require_positive(name: str, value: Any) -> float:
    if require_finite(name, value) <= 0:
        raise invalid_value(name, "above 0", value)
    return float(value)


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except OverflowError:
        return False


def require_bool(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise invalid_value(name, "True or False", value)
    return bool(value)


def require_text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise invalid_value(name, "a string", value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise JblendError(f"{name} is not valid Unicode: a lone surrogate at character {error.start}") from None
    return value


def parse_shard(given: str | None) -> tuple[int, int]:
    """Shard 0 is shard n, so that counting from 0 or from 1 covers everything."""
    found = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", "1/1" if given is None else require_text("shard", given))
    if not found or not int(found[1]) <= int(found[2]) > 0:
        raise invalid_value("shard", "i/n with i from 1 to n, such as 2/4", given)
    return int(found[1]) or int(found[2]), int(found[2])


def require_list(name: str, value: Any, of: str) -> tuple[Any, ...]:
    """A string, a mapping or a set is iterable too, but is never what the caller meant."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str | bytes | Mapping | Set) or not isinstance(value, Iterable):
        raise invalid_value(name, f"a list of {of}", value)
    return tuple(value)


def require_token_ids(name: str, value: Any) -> tuple[int, ...]:
    ids = require_list(name, value, "token ids")
    return tuple(
        each if type(each) is int and each >= 0 else require_int(f"a token id in {name}", each) for each in ids
    )


def require_in_vocabulary(name: str, ids: tuple[int, ...], size: int) -> tuple[int, ...]:
    """The device would clamp a bad id silently."""
    if ids and max(ids) >= size:
        raise JblendError(f"{name} holds the token id {max(ids):,}, outside the model's vocabulary of {size:,}")
    return ids
