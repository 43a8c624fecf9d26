"""What a sweep compares: a selector at a ratio, behind a preamble."""

import hashlib
import inspect
import runpy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from traceback import format_exception_only
from typing import Any, cast

from jblend import errors
from jblend.config.settings import Settings
from jblend.errors import JblendError
from jblend.host import files
from jblend.selectors import FullPrefill, Positions, Random, Selector
from jblend.selectors.named import BUILT_IN_SELECTORS, selector_by_name
from jblend.text.prompt import TokenIds

FULL, NOTHING, RANDOM = "full prefill", "no recompute", "random"
MOST_METHODS = 1000
Preamble = str | TokenIds


@dataclass(frozen=True)
class Method:
    label: str
    selector: Selector
    preamble: Preamble | None  # full prefill has none
    source: str = ""  # a hash of the code of a user's own selector

    @property
    def names(self) -> dict[str, Any]:
        """What tells it from the others in a row."""
        preamble = self.preamble
        if isinstance(preamble, tuple):
            preamble = f"{len(preamble)} ids {_hash(repr(preamble))[:6]}"
        return {"selector": self.label, "ratio": self.selector.ratio, "preamble": preamble}

    def settings(self) -> dict[str, Any]:
        return self.names | {"is": repr(self.selector)} | ({"source": self.source} if self.source else {})


def methods(given: Sequence[Any], ratios: Any, preambles: Any, beside: Callable[[str], Path]) -> list[Method]:
    """Full prefill, each selector at each ratio behind each preamble, and the controls that those call for."""
    found = [Method(FULL, FullPrefill(), None)]
    ratios, preambles = _ratios(ratios), _preambles(preambles)
    for number, entry in enumerate(given, 1):
        with errors.prefixed(f"selector {number}"):
            found += _expand(entry, ratios, preambles, beside)
    for each in found[1:]:
        found.append(Method(NOTHING, Random(0.0), each.preamble))
        if each.selector.ratio:
            found.append(Method(RANDOM, Random(each.selector.ratio), each.preamble))
    apart: dict[tuple[Any, ...], Method] = {}
    for each in found:
        if apart.setdefault(tuple(each.names.values()), each) != each:
            raise JblendError(f"two different selectors have the label {each.label!r}; give one another `label`")
    errors.require_int("the number of selectors x ratios x preambles", len(apart), most=MOST_METHODS)
    return list(apart.values())


def _expand(entry: Any, ratios: list[float], preambles: list[Preamble], beside: Callable[[str], Path]) -> list[Method]:
    options = dict(entry) if isinstance(entry, Mapping) else {"name": entry}
    if "ratio" in options or "ratios" in options:
        ratios = _ratios(options.pop("ratios") if "ratios" in options else [options.pop("ratio")])
    if "preamble" in options:
        preambles = _preambles([options.pop("preamble")])
    name, label, source = options.pop("name", "default"), options.pop("label", None), ""
    if isinstance(name, str) and ":" in name:
        selector, (path, _, name) = find_selector(name, options, beside), name.rpartition(":")
        source = _hash(files.read_text(beside(path)))
    elif isinstance(name, Selector):
        errors.require_known("field", options, ("name", "label", "ratio", "ratios", "preamble"))
        selector, name = name, type(name).__name__
        if type(selector) not in map(type, BUILT_IN_SELECTORS.values()):
            with suppress(OSError, TypeError):  # a class typed at a prompt has no source
                source = _hash(inspect.getsource(type(selector)))
    else:
        selector, name = selector_by_name(options | {"name": name}), name.lower()
    if isinstance(selector, FullPrefill):
        return []
    if isinstance(selector, Positions):
        raise JblendError("Positions suit one prompt, and a sweep has many")
    if label is None:
        label = name + (f"({', '.join(f'{key}={value}' for key, value in sorted(options.items()))})" if options else "")
    errors.require_text("label", label)
    with _users_code(name):
        return [Method(label, replace(selector, ratio=ratio), each, source) for each in preambles for ratio in ratios]


def find_selector(
    name: str, options: Mapping[str, Any], beside: Callable[[str], Path], ratio: float | None = None
) -> Selector:
    """A built-in one, or FILE.py:CLASS. That runs the file, so requests from elsewhere go through `named` alone."""
    if ":" not in name:
        return selector_by_name({**options, "name": name}, ratio)
    file, _, name = name.rpartition(":")
    files.read_text(path := beside(file))  # for its errors
    with _users_code(path):
        found = runpy.run_path(str(path), run_name=path.stem)
    kinds = {key: each for key, each in found.items() if isinstance(each, type) and issubclass(each, Selector)}
    if name not in kinds:
        raise JblendError(f"{path} defines no subclass of Selector named {name!r}")
    errors.require_known(f"field of {name}", options, [each.name for each in fields(kinds[name]) if each.init])
    with _users_code(name):
        return kinds[name](**options, **{} if ratio is None else {"ratio": ratio})


@contextmanager
def _users_code(name: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise JblendError(f"{name} failed: {''.join(format_exception_only(error)).strip()}") from error


def _ratios(given: Any) -> list[float]:
    if not (ratios := errors.require_list("ratios", given, "numbers")):
        raise errors.invalid_value("ratios", "a list of one or more numbers", given)
    return sorted({errors.require_finite("a ratio", each, 0, 1) for each in ratios})


def _preambles(given: Any) -> list[Preamble]:
    preambles = errors.require_list("preambles", given, "names, or of lists of token ids")
    if not preambles or None in preambles:
        raise errors.invalid_value("preambles", "a list of one or more", given)
    return [cast(Preamble, Settings.parse({"preamble": each}).preamble) for each in preambles]


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
