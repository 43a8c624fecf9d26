"""The error that users see, and the checks on plain values that raise it.

A `require_` function takes the name to use in its message, then the value, which it returns as a plain Python type.
"""

import difflib
import math
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import MISSING, fields
from numbers import Integral, Real
from traceback import format_exception_only
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

Dataclass = TypeVar("Dataclass")


class JblendError(Exception):
    """The base of every error that a user can cause. Its message names the thing, its value and the way out."""


class EngineDeadError(JblendError):
    """The back end has lost a device buffer, so the engine cannot run any more requests."""


class UnknownDocument(JblendError):
    """No indexed document has that id. This is the caller's mistake, and not a failure of the store."""


class StoreUnavailable(JblendError):
    """The store failed, or did not answer in time. This is no mistake of the caller's."""


def invalid_value(name: str, expected: str, value: object) -> JblendError:
    """Return the error "NAME must be EXPECTED, not VALUE", for the caller to raise. A long value is shortened."""
    return JblendError(f"{name} must be {expected}, not {reprlib.repr(value)}")


@contextmanager
def prefixed(where: object) -> Iterator[None]:
    """Put "WHERE: " before the message of a `JblendError` that the block raises. A subclass becomes the base class."""
    try:
        yield
    except JblendError as error:
        raise JblendError(f"{where}: {error}") from error.__cause__


@contextmanager
def running_users_code(name: object) -> Iterator[None]:
    """Turn any exception in the block into a `JblendError` that says whose code failed."""
    try:
        yield
    except Exception as error:
        description = "".join(format_exception_only(error)).strip()  # which survives a broken __str__
        raise JblendError(f"{name} failed: {description}") from error


def build(kind: type[Dataclass], name: str, given: Any) -> Dataclass:
    """Make the dataclass `kind` from a user's table. Refuses unknown and missing fields; `kind` checks the values."""
    with prefixed(name):
        if not isinstance(given, Mapping):
            raise invalid_value("it", "a table of names and values", given)
        init_fields = [field for field in fields(cast(Any, kind)) if field.init]
        require_known("field", given, (field.name for field in init_fields))
        for field in init_fields:
            if field.name not in given and field.default is MISSING and field.default_factory is MISSING:
                raise JblendError(f"{field.name} is missing")
        return kind(**given)


def require_known(what: str, names: Iterable[str], allowed: Iterable[str]) -> None:
    """Refuse the first of `names` that is not allowed, and suggest the nearest one that is."""
    choices = list(allowed)
    for name in names:
        if name not in choices:
            nearest = difflib.get_close_matches(str(name)[:100], choices, n=1)
            hint = f"did you mean {nearest[0]}?" if nearest else f"the choices are {', '.join(choices)}"
            raise JblendError(f"unknown {what} {reprlib.repr(name)}; {hint}")


def require_int(name: str, value: Any, least: int = 0, most: float = math.inf) -> int:
    """Return a whole number from `least` to `most`, both included. True and 1.0 are refused."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise invalid_value(name, f"a whole number of at least {least}", value)
    if int(value) > most:
        raise invalid_value(name, f"at most {most:,}", value)
    return int(value)


def require_finite(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
    """Return a number from `least` to `most`, both included. True, NaN and infinity are refused."""
    if isinstance(value, bool) or not isinstance(value, Real) or not _is_finite(value):
        raise invalid_value(name, "a finite number", value)
    if not least <= float(value) <= most:
        raise invalid_value(name, f"at least {least}" if most == math.inf else f"from {least} to {most}", value)
    return float(value)


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except OverflowError:  # an int that is too large for a float
        return False


def require_positive(name: str, value: Any) -> float:
    """Return a finite number above 0."""
    if require_finite(name, value) <= 0:
        raise invalid_value(name, "above 0", value)
    return float(value)


def require_bool(name: str, value: Any) -> bool:
    """Return True or False. 0 and 1 are refused."""
    if not isinstance(value, bool | np.bool_):
        raise invalid_value(name, "True or False", value)
    return bool(value)


def require_text(name: str, value: Any) -> str:
    """Return a string that can be encoded as UTF-8."""
    if not isinstance(value, str):
        raise invalid_value(name, "a string", value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise JblendError(f"{name} is not valid Unicode: a lone surrogate at character {error.start}") from None
    return value


def require_list(name: str, value: Any, of: str) -> tuple[Any, ...]:
    """Return the items of an iterable or an array, unchecked. `of` says in the message what they should be.

    A string, a mapping or a set is refused: it is iterable too, but is never what the caller meant.
    """
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str | bytes | Mapping | Set) or not isinstance(value, Iterable):
        raise invalid_value(name, f"a list of {of}", value)
    return tuple(value)


def require_token_ids(name: str, value: Any) -> tuple[int, ...]:
    """Return a list of whole numbers of at least 0. Prompts are long, so plain ints skip the slow `require_int`."""
    ids = require_list(name, value, "token ids")
    return tuple(id if type(id) is int and id >= 0 else require_int(f"a token id in {name}", id) for id in ids)


def require_in_vocabulary(name: str, ids: tuple[int, ...], size: int) -> tuple[int, ...]:
    """Return token ids that are all below the vocabulary's `size`. The device would silently clamp a larger one."""
    if ids and max(ids) >= size:
        raise JblendError(f"{name} holds the token id {max(ids):,}, outside the model's vocabulary of {size:,}")
    return ids


class Shard(NamedTuple):
    """One part of a job that several processes share."""

    number: int  # from 1 to `total`
    total: int


def parse_shard(given: str | None) -> Shard:
    """Read "i/n", or None for the whole job. Shard 0 is shard n, so counting from 0 or from 1 covers everything."""
    text = "1/1" if given is None else require_text("shard", given)
    match = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", text)
    if match:
        number, total = map(int, match.groups())
        if total > 0 and number <= total:
            return Shard(number or total, total)
    raise invalid_value("shard", "i/n with i from 1 to n, such as 2/4", given)
