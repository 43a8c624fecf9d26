"""Make the methods that a sweep compares. A method is a selector at a ratio, behind a preamble."""

import hashlib
import inspect
import runpy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from traceback import format_exception_only
from typing import Any, NamedTuple, cast

from jblend import errors
from jblend.config.settings import Settings
from jblend.errors import JblendError
from jblend.host import files
from jblend.selectors import FullPrefill, Positions, Random, Selector
from jblend.selectors.named import BUILT_IN_SELECTORS, selector_by_name
from jblend.text.prompt import TokenIds

# The labels of the baselines that every sweep has.
FULL_PREFILL = "full prefill"
NO_RECOMPUTE = "no recompute"
RANDOM = "random"
MAX_METHODS = 1000

Preamble = str | TokenIds
PathResolver = Callable[[str], Path]  # finds a file that the user has named


class MethodKey(NamedTuple):
    """The three fields that tell methods apart in rows and in reports."""

    selector: str  # the label
    ratio: float
    preamble: str | None


@dataclass(frozen=True)
class Method:
    """One way to answer: a selector with its ratio set, and the preamble that chunks are encoded behind."""

    label: str
    selector: Selector
    preamble: Preamble | None  # full prefill has none
    source_hash: str = ""  # of the code of a user's own selector

    @property
    def key(self) -> MethodKey:
        preamble = self.preamble
        if isinstance(preamble, tuple):
            preamble = f"{len(preamble)} ids {_hash(repr(preamble))[:6]}"
        return MethodKey(self.label, self.selector.ratio, preamble)

    def settings(self) -> dict[str, Any]:
        """Return what a row records of this method. A sweep resumes only if that is unchanged."""
        settings = self.key._asdict() | {"is": repr(self.selector)}
        if self.source_hash:
            settings["source"] = self.source_hash
        return settings


def make_methods(entries: Sequence[Any], ratios: Any, preambles: Any, resolve_path: PathResolver) -> list[Method]:
    """Return full prefill, each entry of `selectors` at each ratio behind each preamble, and baselines for those."""
    ratios = _checked_ratios(ratios)
    preambles = _checked_preambles(preambles)
    requested = []
    for number, entry in enumerate(entries, 1):
        with errors.prefixed(f"selector {number}"):
            requested += _expand_entry(entry, ratios, preambles, resolve_path)

    baselines = []
    for method in requested:
        baselines.append(Method(NO_RECOMPUTE, Random(0.0), method.preamble))
        if method.selector.ratio:
            baselines.append(Method(RANDOM, Random(method.selector.ratio), method.preamble))

    distinct: dict[MethodKey, Method] = {}
    for method in [Method(FULL_PREFILL, FullPrefill(), None), *requested, *baselines]:
        if distinct.setdefault(method.key, method) != method:
            raise JblendError(f"two different selectors have the label {method.label!r}; give one another `label`")
    errors.require_int("the number of selectors x ratios x preambles", len(distinct), most=MAX_METHODS)
    return list(distinct.values())


def find_selector(
    name: str, options: Mapping[str, Any], resolve_path: PathResolver, ratio: float | None = None
) -> Selector:
    """Make a built-in selector by its name, or a user's own from "FILE.py:CLASS". `options` are its fields.

    That runs the file, so a name that comes from anyone but the user must go to `selector_by_name` instead.
    """
    if ":" not in name:
        return selector_by_name({**options, "name": name}, ratio)
    file_name, _, class_name = name.rpartition(":")
    path = resolve_path(file_name)
    files.read_text(path)  # for its errors, which are clearer than runpy's
    with _running_users_code(path):
        selector_class = runpy.run_path(str(path), run_name=path.stem).get(class_name)
    if not (isinstance(selector_class, type) and issubclass(selector_class, Selector)):
        raise JblendError(f"{path} defines no subclass of Selector named {class_name!r}")
    field_names = [field.name for field in fields(selector_class) if field.init]
    errors.require_known(f"field of {class_name}", options, field_names)
    ratio_option = {} if ratio is None else {"ratio": ratio}
    with _running_users_code(class_name):
        return selector_class(**options, **ratio_option)


def _expand_entry(
    entry: Any, ratios: list[float], preambles: list[Preamble], resolve_path: PathResolver
) -> list[Method]:
    """Return the methods of one entry: a name, a `Selector`, or a table that may have its own ratios and preamble."""
    options = dict(entry) if isinstance(entry, Mapping) else {"name": entry}
    if "ratios" in options:
        ratios = _checked_ratios(options.pop("ratios"))
    elif "ratio" in options:
        ratios = _checked_ratios([options.pop("ratio")])
    if "preamble" in options:
        preambles = _checked_preambles([options.pop("preamble")])
    name_or_selector = options.pop("name", "default")
    label = options.pop("label", None)

    source_hash = ""
    if isinstance(name_or_selector, str) and ":" in name_or_selector:
        selector = find_selector(name_or_selector, options, resolve_path)
        file_name, _, name = name_or_selector.rpartition(":")
        source_hash = _hash(files.read_text(resolve_path(file_name)))
    elif isinstance(name_or_selector, Selector):
        errors.require_known("field", options, ("name", "label", "ratio", "ratios", "preamble"))
        selector = name_or_selector
        name = type(selector).__name__
        if type(selector) not in map(type, BUILT_IN_SELECTORS.values()):
            with suppress(OSError, TypeError):  # a class typed into the interpreter has no source
                source_hash = _hash(inspect.getsource(type(selector)))
    else:
        selector = selector_by_name(options | {"name": name_or_selector})
        name = name_or_selector.lower()

    if isinstance(selector, FullPrefill):  # every sweep has it already
        return []
    if isinstance(selector, Positions):
        raise JblendError("Positions suit one prompt, and a sweep has many")
    if label is None:
        arguments = ", ".join(f"{field}={value}" for field, value in sorted(options.items()))
        label = f"{name}({arguments})" if options else name
    errors.require_text("label", label)
    with _running_users_code(name):
        return [
            Method(label, replace(selector, ratio=ratio), preamble, source_hash)
            for preamble in preambles
            for ratio in ratios
        ]


@contextmanager
def _running_users_code(name: object) -> Iterator[None]:
    """Turn any exception in the block into a `JblendError` that says whose code failed."""
    try:
        yield
    except Exception as error:
        raise JblendError(f"{name} failed: {''.join(format_exception_only(error)).strip()}") from error


def _checked_ratios(value: Any) -> list[float]:
    ratios = errors.require_list("ratios", value, "numbers")
    if not ratios:
        raise errors.invalid_value("ratios", "a list of one or more numbers", value)
    return sorted({errors.require_finite("a ratio", ratio, 0, 1) for ratio in ratios})


def _checked_preambles(value: Any) -> list[Preamble]:
    preambles = errors.require_list("preambles", value, "names, or of lists of token ids")
    if not preambles or None in preambles:
        raise errors.invalid_value("preambles", "a list of one or more", value)
    return [cast(Preamble, Settings.parse({"preamble": preamble}).preamble) for preamble in preambles]


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
