"""The built-in selectors by the names that files and the command line use."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from jblend import errors
from jblend.selectors import EPIC, CacheBlend, Calibrated, FullPrefill, FusionRAG, ProphetKV, QCFuse, Random, Selector

DEFAULT_SELECTOR = Calibrated(ratio=0.15)
BUILT_IN_SELECTORS: dict[str, Selector] = {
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


def selector_by_name(given: Any, ratio: float | None = None) -> Selector:
    """Make a selector from a name, or from a table of `name` and the selector's fields.

    `ratio` is used where the table has none, and full prefill ignores it.
    """
    options = dict(given) if isinstance(given, Mapping) else {"name": given}
    name = errors.require_text("the selector's name", options.pop("name", "default")).lower()
    errors.require_known("selector", [name], BUILT_IN_SELECTORS)
    allowed = [field.name for field in fields(BUILT_IN_SELECTORS[name]) if field.init]
    errors.require_known(f"field of the selector {name}", options, allowed)
    if ratio is not None and "ratio" in allowed:
        options.setdefault("ratio", ratio)
    if "ratio" in options:  # refuse 15 for 15%, which would quietly recompute everything
        errors.require_finite("ratio", options["ratio"], 0, 1)
    return replace(BUILT_IN_SELECTORS[name], **options)
