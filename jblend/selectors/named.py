"""The built-in selectors by the names that files and the command line use."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from jblend import errors
from jblend.selectors import EPIC, CacheBlend, Calibrated, FullPrefill, FusionRAG, ProphetKV, QCFuse, Random, Selector

DEFAULT_SELECTOR = Calibrated(ratio=0.15)
NAMED: dict[str, Selector] = {
    "default": DEFAULT_SELECTOR,
    "calibrated": Calibrated(),
    "qcfuse": QCFuse(),
    "prophetkv": ProphetKV(),
    "fusionrag": FusionRAG(),
    "cacheblend": CacheBlend(),
    "epic": EPIC(),
    "random": Random(),
    "full": FullPrefill(),
}


def named(given: Any, ratio: float | None = None) -> Selector:
    """From a name, or a table of `name` and the selector's fields. Full prefill has no use for `ratio`."""
    options = dict(given) if isinstance(given, Mapping) else {"name": given}
    name = errors.text("the selector's name", options.pop("name", "default")).lower()
    errors.known("selector", [name], NAMED)
    allowed = [each.name for each in fields(NAMED[name]) if each.init]
    errors.known(f"field of the selector {name}", options, allowed)
    if ratio is not None and "ratio" in allowed:
        options.setdefault("ratio", ratio)
    if "ratio" in options:  # as 15 for 15%, which would quietly recompute everything
        errors.finite("ratio", options["ratio"], 0, 1)
    return replace(NAMED[name], **options)
