"""The hash behind every content key. Stored chunks are found by it, so it must never change."""

import hashlib
from collections.abc import Sequence

import numpy as np


def tagged_hash(**fields: bytes) -> bytes:
    """Return the SHA-256 of names and values, each behind its length, so that ("ab", "c") differs from ("a", "bc")."""
    hasher = hashlib.sha256()
    for name, value in sorted(fields.items()):
        for part in (name.encode(), value):
            hasher.update(len(part).to_bytes(8, "little") + part)
    return hasher.digest()


def ids_to_bytes(ids: Sequence[int]) -> bytes:
    """Return token ids as little-endian 32-bit integers, for hashing."""
    return np.array(ids, "<u4").tobytes()
