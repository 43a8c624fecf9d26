"""The hash behind every content key. Stored chunks are found by it, so it must never change."""

import hashlib
from collections.abc import Sequence

import numpy as np


def tagged_hash(**fields: bytes) -> bytes:
    """SHA-256 over names and values, each behind its length, so that ("ab", "c") differs from ("a", "bc")."""
    digest = hashlib.sha256()
    for name, value in sorted(fields.items()):
        for part in (name.encode(), value):
            digest.update(len(part).to_bytes(8, "little") + part)
    return digest.digest()


def ids_to_bytes(ids: Sequence[int]) -> bytes:
    return np.array(ids, "<u4").tobytes()
