"""Make the methods that a sweep compares: each is a way to reuse KV, at a ratio and behind a preamble."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

from jblend import errors, hooks
from jblend.config.settings import Settings
from jblend.errors import JblendError
from jblend.hooks.encoder import preamble_of
from jblend.hooks.method import as_method
from jblend.lookup import Found, PathResolver, at_ratio, find, short_hash
from jblend.selectors import FullPrefill, Positions, Random, Selector
from jblend.text.prompt import TokenIds

# The labels of the baselines that every sweep has.
FULL_PREFILL = "full prefill"
NO_RECOMPUTE = "no recompute"
RANDOM = "random"
MAX_METHODS = 1000

Preamble = str | TokenIds


class MethodKey(NamedTuple):
    """The three fields that tell methods apart in rows and in reports."""

    selector: str  # the label
    ratio: float
    preamble: str | None


@dataclass(frozen=True, eq=False)
class Method:
    """One way to answer: its parts with the ratio set, and the preamble that chunks are encoded behind."""

    label: str
    parts: hooks.Method
    preamble: Preamble | None  # None for full prefill, and for an encoder that names its own
    source_hash: str = ""  # of the code of a user's own selector

    @property
    def selector(self) -> Selector:
        return self.parts.selector

    @property
    def key(self) -> MethodKey:
        preamble = self.preamble
        if preamble is None and self.parts.encoder:
            preamble = preamble_of(self.parts.encoder)
        if isinstance(preamble, tuple):
            preamble = f"{len(preamble)} ids {short_hash(repr(preamble))[:6]}"
        return MethodKey(self.label, self.selector.ratio, preamble)

    def settings(self) -> dict[str, Any]:
        """Return what a row records of this method. A sweep resumes only if that is unchanged."""
        settings = self.key._asdict() | {"is": repr(self.selector)}
        if self.source_hash:
            settings["source"] = self.source_hash
        for name, hook in (("encoder", self.parts.encoder), ("transform", self.parts.transform)):
            if hook is not None:
                settings[name] = f"{type(hook).__name__} {hook._fingerprint.hex()[:16]}"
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
        preamble = preambles[0] if method.preamble is None else method.preamble
        baselines.append(Method(NO_RECOMPUTE, hooks.Method(Random(0.0)), preamble))
        if method.selector.ratio:
            baselines.append(Method(RANDOM, hooks.Method(Random(method.selector.ratio)), preamble))

    distinct: dict[MethodKey, Method] = {}
    for method in [Method(FULL_PREFILL, hooks.Method(FullPrefill()), None), *requested, *baselines]:
        first = distinct.setdefault(method.key, method)
        if first.settings() != method.settings() or first.selector != method.selector:
            raise JblendError(f"two different selectors have the label {method.label!r}; give one another `label`")
    errors.require_int("the number of selectors x ratios x preambles", len(distinct), most=MAX_METHODS)
    return list(distinct.values())


def _expand_entry(
    entry: Any, ratios: list[float], preambles: list[Preamble], resolve_path: PathResolver
) -> list[Method]:
    """Return the methods of one entry: a name, an object, or a table that may have its own ratios and preamble."""
    options = dict(entry) if isinstance(entry, Mapping) else {"name": entry}
    if "ratios" in options:
        ratios = _checked_ratios(options.pop("ratios"))
    elif "ratio" in options:
        ratios = _checked_ratios([options.pop("ratio")])
    if "preamble" in options:
        preambles = _checked_preambles([options.pop("preamble")])
    label = options.pop("label", None)
    added = {part: _find_part(options.pop(part), resolve_path) for part in ("encoder", "transform") if part in options}
    names = [found.name for found in added.values()]

    parts = hooks.Method()  # beside an encoder or a transform, no name stands for no selector
    source_hash = ""
    if "name" in options or not added:
        found = _find_part(options, resolve_path)
        parts = as_method(found.part)
        source_hash = found.source_hash
        names.append(found.name)
    else:
        errors.require_known("field", options, ("name", "label", "preamble", "encoder", "transform"))
    parts = replace(parts, **{part: cast(Any, found.part) for part, found in added.items()})

    if isinstance(parts.selector, FullPrefill):  # every sweep has it already
        return []
    if isinstance(parts.selector, Positions):
        raise JblendError("Positions suit one prompt, and a sweep has many")
    label = errors.require_text("label", " + ".join(dict.fromkeys(names)) if label is None else label)
    has_own_preamble = parts.encoder is not None and preamble_of(parts.encoder) is not None
    return [
        Method(label, at_ratio(parts, ratio), preamble, source_hash)
        for preamble in ([None] if has_own_preamble else preambles)
        for ratio in ratios
    ]


def _find_part(given: Any, resolve_path: PathResolver) -> Found:
    """Find what a name, an object, or a table of `name` and fields stands for. Its name then shows those fields."""
    options = dict(given) if isinstance(given, Mapping) else {"name": given}
    found = find(options.pop("name", "default"), options, resolve_path)
    arguments = ", ".join(f"{field}={value}" for field, value in sorted(options.items()))
    return found._replace(name=f"{found.name}({arguments})") if options else found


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
