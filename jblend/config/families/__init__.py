"""The families of models. Each file here describes one as its `FAMILY`, and is found without being listed."""

import importlib
import pkgutil
from functools import cache

from jblend.config.family import Family


@cache
def all_families() -> tuple[Family, ...]:
    """Return every family, in the order of their files' names."""
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    return tuple(importlib.import_module(f"{__name__}.{name}").FAMILY for name in names)
