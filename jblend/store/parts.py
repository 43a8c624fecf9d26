"""What a request can ask of a stored chunk, and how each part is cut from its file."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np

from jblend.store.entry import DIGEST, KV, SCALES, Arrays, Damaged, Reader
from jblend.store.keys import digest_size
from jblend.text.prompt import TokenIds

STORED_DIGEST = 0.1  # a selector that wants a larger share waits for the whole chunk


class Part(NamedTuple):
    """An outline is the KV with zeros wherever a probe does not look: it has a digest, and all keys of `layers`."""

    kind: Literal["kv", "ranks", "outline"]
    key: bytes  # the chunk's
    ids: TokenIds
    digest_key: bytes | None = None
    layers: tuple[int, ...] = ()


def has_outline(tokens: int, digest: int) -> bool:
    return digest <= digest_size(tokens, STORED_DIGEST) and digest < tokens


def contents(ids: TokenIds, kv: Arrays, ranks: np.ndarray | None) -> Arrays:
    """The digest's rows are kept a second time, side by side, so that one read fetches them."""
    found = kv | {"ids": np.array(ids, np.int32)}
    if ranks is not None:
        found |= {"ranks": ranks} | {name: kv[whole][_digest(ranks)] for name, whole in zip(DIGEST, KV, strict=True)}
    return found


def read(reader: Reader, part: Part) -> Arrays | None:
    """None if the file has no such digest."""
    if part.digest_key and reader.notes.get("digest") != part.digest_key.hex():
        return None
    if part.kind == "ranks":
        return _checked(reader, part, ["ranks"])
    if part.kind == "kv":
        return _checked(reader, part, [*KV, *SCALES])
    found = _checked(reader, part, [*SCALES, *(["ranks", *DIGEST] if part.digest_key else [])])
    found |= {name: np.zeros(reader.tensors[name].shape, reader.tensors[name].dtype) for name in KV}
    if part.digest_key:
        rows = _digest(found.pop("ranks"))
        for name, whole in zip(DIGEST, KV, strict=True):
            found[whole][rows] = found.pop(name)
    for layer in part.layers:
        found["keys"][layer] = reader.layer_keys(layer)
    return found


def _digest(ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    layers, tokens = ranks.shape
    return np.arange(layers)[:, None], ranks.argsort()[:, : digest_size(tokens, STORED_DIGEST)]


def _checked(reader: Reader, part: Part, names: Iterable[str]) -> Arrays:
    found = reader.read(["ids", *names])
    if tuple(found.pop("ids").tolist()) != part.ids:
        raise Damaged("it holds other tokens")
    return found
