"""The hash behind every content key. Stored chunks are found by it, so it must never change."""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np


def tagged_hash(**fields: bytes) -> bytes:
    """Return the SHA-256 of names and values, each behind its length, so that ("ab", "c") differs from ("a", "bc")."""
    hasher = hashlib.sha256()
    for name, value in sorted(fields.items()):
        for part in (name.encode(), value):
            hasher.update(len(part).to_bytes(8, "little") + part)
    return hasher.digest()


def adapter_hash(preamble: str, arrays: Mapping[str, np.ndarray]) -> bytes:
    """Return the hash of an encoding adapter: its preamble's hash, and its arrays by name, whatever their dtype."""
    fields = {name: array.astype("<f4").tobytes() for name, array in arrays.items()}
    return tagged_hash(**(fields | {"preamble": preamble.encode()}))


def ids_to_bytes(ids: Sequence[int]) -> bytes:
    """Return token ids as little-endian 32-bit integers, for hashing."""
    return np.array(ids, "<u4").tobytes()
