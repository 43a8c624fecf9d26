"""Tile sizes by card: the table that ships, and over it the user's own, which `scripts/gpu_check.py` writes."""

import hashlib
import json
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.folders import user_cache
from pallas_kernels.layout import Tiling

SHIPPED = Path(__file__).with_name("tilings.json")
VERSION = 1
ANY = "any"  # untuned sizes that fit every card


class Tuning(NamedTuple):
    narrow: Tiling  # attention for short runs, such as decodes
    wide: Tiling  # attention for long runs
    received: Tiling  # the second pass of importance


def tuned(card: str, backend: str, dtype: Any, head_dim: int) -> Tuning:
    table, shape = _read(SHIPPED) | _read(user_table()), _shape(dtype, head_dim)
    return table.get((card, backend, shape)) or table[ANY, backend, shape]


def has_passed(card: str, backend: str) -> bool:
    """A card is in a table only once this back end's conformance has passed on it."""
    return card != ANY and any(key[:2] == (card, backend) for key in _read(SHIPPED) | _read(user_table()))


def save(card: str, backend: str, dtype: Any, head_dim: int, tuning: Tuning) -> None:
    path = user_table()
    cards: dict[str, Any] = {}
    for (name, kind, shape), each in (_read(path) | {(card, backend, _shape(dtype, head_dim)): tuning}).items():
        entry = {kernel: asdict(tiling) for kernel, tiling in each._asdict().items()}
        cards.setdefault(name, {}).setdefault(kind, {})[shape] = entry
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"version": VERSION, "checked_with": _software(), "cards": cards}, indent=2) + "\n")


def user_table() -> Path:
    return user_cache() / SHIPPED.name


def _read(path: Path) -> dict[tuple[str, str, str], Tuning]:
    """By card, back end and shape. A table that cannot be read only costs speed, so it is passed over."""
    try:
        table = json.loads(path.read_bytes())
        if table["version"] != VERSION:
            raise ValueError(f"its version is {table['version']}, not {VERSION}")
        if path != SHIPPED and table["checked_with"] != _software():
            raise ValueError("jax or the kernels have changed since; run scripts/gpu_check.py again")
        return {
            (card, backend, shape): Tuning(**{kernel: Tiling(**sizes) for kernel, sizes in entry.items()})
            for card, backends in table["cards"].items()
            for backend, shapes in backends.items()
            for shape, entry in shapes.items()
        }
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        warnings.warn(f"the tile sizes in {path} are not used: {error!r}", RuntimeWarning, stacklevel=2)
        return {}


def _software() -> str:
    """A kernel that passed on a card has passed only as it then was. The user's table outlives upgrades."""
    sources = b"".join(SHIPPED.with_name(name).read_bytes() for name in ("grid.py", "mosaic.py", "triton.py"))
    return f"jax {jax.__version__}, kernels {hashlib.sha256(sources).hexdigest()[:16]}"


def _shape(dtype: Any, head_dim: int) -> str:
    return "32 bits" if jnp.dtype(dtype).itemsize == 4 else f"16 bits, heads of {max(head_dim, 64)}"
