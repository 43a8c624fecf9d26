"""Read and write tile sizes by card. The user's table, which the GPU check writes, overrides the one that ships."""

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

SHIPPED_TABLE = Path(__file__).with_name("tilings.json")
SHIPPED_JAX = "0.11.2"  # with which the cards in that table passed the GPU check
VERSION = 1
ANY_CARD = "any"  # the entry with untuned sizes that fit every card


class Tuning(NamedTuple):
    """The tile sizes of a GPU back end's three kernels. The tables spell these fields by name."""

    narrow: Tiling  # attention for short runs, such as decodes
    wide: Tiling  # attention for long runs
    received: Tiling  # the second pass of importance


def load_tuning(card: str, backend: str, dtype: Any, head_dim: int) -> Tuning:
    """Return the tile sizes that were tuned for this card, or else the untuned ones."""
    table = _read_table(SHIPPED_TABLE) | _read_table(user_table())
    shape = _shape_key(dtype, head_dim)
    return table.get((card, backend, shape)) or table[ANY_CARD, backend, shape]


def has_passed(card: str, backend: str) -> bool:
    """Return whether the back end has passed the GPU check on this card and this jax, and so is in a table."""
    if card == ANY_CARD:
        return False
    shipped = _read_table(SHIPPED_TABLE) if jax.__version__ == SHIPPED_JAX else {}
    return any(key[:2] == (card, backend) for key in shipped | _read_table(user_table()))


def save(card: str, backend: str, dtype: Any, head_dim: int, tuning: Tuning) -> None:
    """Add or replace one entry of the user's table."""
    path = user_table()
    entries = _read_table(path) | {(card, backend, _shape_key(dtype, head_dim)): tuning}
    cards: dict[str, Any] = {}
    for (card_name, backend_name, shape), entry in entries.items():
        tilings = {kernel: asdict(tiling) for kernel, tiling in entry._asdict().items()}
        cards.setdefault(card_name, {}).setdefault(backend_name, {})[shape] = tilings
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"version": VERSION, "checked_with": _fingerprint(), "cards": cards}, indent=2) + "\n")


def user_table() -> Path:
    """Return the path of the user's table, which may not exist."""
    return user_cache() / SHIPPED_TABLE.name


def _read_table(path: Path) -> dict[tuple[str, str, str], Tuning]:
    """Return a table's entries by (card, back end, shape). A damaged or stale one only costs speed, and is empty."""
    try:
        table = json.loads(path.read_bytes())
        if table["version"] != VERSION:
            raise ValueError(f"its version is {table['version']}, not {VERSION}")
        if path != SHIPPED_TABLE and table["checked_with"] != _fingerprint():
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


def _fingerprint() -> str:
    """Identify this jax and these kernels. The user's table outlives upgrades, and what passed before may not now."""
    sources = b"".join(SHIPPED_TABLE.with_name(name).read_bytes() for name in ("grid.py", "mosaic.py", "triton.py"))
    return f"jax {jax.__version__}, kernels {hashlib.sha256(sources).hexdigest()[:16]}"


def _shape_key(dtype: Any, head_dim: int) -> str:
    """Return the name under which a table lists this dtype and head size."""
    if jnp.dtype(dtype).itemsize == 4:
        return "32 bits" if head_dim <= 128 else f"32 bits, heads of {head_dim}"
    return f"16 bits, heads of {max(head_dim, 64)}"
