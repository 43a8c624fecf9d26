"""What a request can ask of a stored chunk, and how each part is read from its file."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Int

from jblend.store.entry import DIGEST_TENSORS, KV, SCALE_TENSORS, Arrays, DamagedFile, Reader
from jblend.store.keys import digest_size
from jblend.text.prompt import TokenIds

STORED_DIGEST_SHARE = 0.1  # of a chunk's tokens; a selector that wants a larger share waits for the whole chunk

Ranks = Int[np.ndarray, "layers tokens"]  # a digest of n tokens holds those whose rank is below n


class Part(NamedTuple):
    """What to load of one chunk: its whole "kv", the "ranks" of its digest, or its "outline".

    An outline lets a probe start before the whole chunk has arrived. It is the KV with zeros wherever the probe does
    not look: it has the digest's tokens in every layer, and all keys of the probed `layers`.
    """

    kind: Literal["kv", "ranks", "outline"]
    key: bytes  # the chunk's
    ids: TokenIds
    digest_key: bytes | None = None
    layers: tuple[int, ...] = ()


def has_outline(tokens: int, digest_tokens: int) -> bool:
    """Say whether a stored outline has enough for a probe through such a digest, and is less than the whole chunk."""
    return digest_tokens <= digest_size(tokens, STORED_DIGEST_SHARE) and digest_tokens < tokens


def tensors_to_store(ids: TokenIds, kv: Arrays, ranks: Ranks | None) -> Arrays:
    """Return a chunk file's tensors. The digest's KV is kept a second time, side by side, so one read fetches it."""
    tensors = kv | {"ids": np.array(ids, np.int32)}
    if ranks is not None:
        tensors["ranks"] = ranks
        for digest_name, kv_name in zip(DIGEST_TENSORS, KV, strict=True):
            tensors[digest_name] = kv[kv_name][_digest_index(ranks)]
    return tensors


def read_part(reader: Reader, part: Part) -> Arrays | None:
    """Read a part from its chunk's file. Returns None if it needs a digest that the file does not have."""
    if part.digest_key and reader.metadata.get("digest") != part.digest_key.hex():
        return None
    if part.kind == "ranks":
        return _read_checking_ids(reader, part, ["ranks"])
    if part.kind == "kv":
        return _read_checking_ids(reader, part, [*KV, *SCALE_TENSORS])

    digest_names = ["ranks", *DIGEST_TENSORS] if part.digest_key else []
    outline = _read_checking_ids(reader, part, [*SCALE_TENSORS, *digest_names])
    outline |= {name: np.zeros(reader.tensors[name].shape, reader.tensors[name].dtype) for name in KV}
    if part.digest_key:
        digest_index = _digest_index(outline.pop("ranks"))
        for digest_name, kv_name in zip(DIGEST_TENSORS, KV, strict=True):
            outline[kv_name][digest_index] = outline.pop(digest_name)
    for layer in part.layers:
        outline["keys"][layer] = reader.read_layer_keys(layer)
    return outline


def _digest_index(ranks: Ranks) -> tuple[Int[np.ndarray, "layers 1"], Int[np.ndarray, "layers digest_tokens"]]:
    """Return the index that picks each layer's best-ranked tokens out of keys or values."""
    layers, tokens = ranks.shape
    return np.arange(layers)[:, None], ranks.argsort()[:, : digest_size(tokens, STORED_DIGEST_SHARE)]


def _read_checking_ids(reader: Reader, part: Part, names: Iterable[str]) -> Arrays:
    arrays = reader.read(["ids", *names])
    if tuple(arrays.pop("ids").tolist()) != part.ids:
        raise DamagedFile("it holds other tokens")
    return arrays
