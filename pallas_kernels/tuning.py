"""The table of tile sizes, by card. `scripts/gpu_check.py` adds a card to it."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp

from pallas_kernels.layout import Tiling

TABLE = Path(__file__).with_name("tilings.json")
ANY = "any"  # untuned sizes that fit every card


class Tuning(NamedTuple):
    narrow: Tiling  # attention for short runs, such as decodes
    wide: Tiling  # attention for long runs
    received: Tiling  # the second pass of importance


def tuned(card: str, backend: str, dtype: Any, head_dim: int) -> Tuning:
    cards, shape = _read()["cards"], _shape(dtype, head_dim)
    entry = cards.get(card, {}).get(backend, {}).get(shape) or cards[ANY][backend][shape]
    return Tuning(**{kernel: Tiling(**sizes) for kernel, sizes in entry.items()})


def has_passed(card: str, backend: str) -> bool:
    """A card is in the table only once this back end's conformance has passed on it."""
    return card != ANY and backend in _read()["cards"].get(card, {})


def save(card: str, backend: str, dtype: Any, head_dim: int, tuning: Tuning) -> None:
    table = _read()
    entry = {kernel: asdict(tiling) for kernel, tiling in tuning._asdict().items()}
    table["cards"].setdefault(card, {}).setdefault(backend, {})[_shape(dtype, head_dim)] = entry
    TABLE.write_text(json.dumps(table, indent=2) + "\n")


def _read() -> dict[str, Any]:
    return json.loads(TABLE.read_text())


def _shape(dtype: Any, head_dim: int) -> str:
    return "32 bits" if jnp.dtype(dtype).itemsize == 4 else f"16 bits, heads of {max(head_dim, 64)}"
