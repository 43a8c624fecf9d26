"""Write and read one chunk's file, in version 1 of the format that docs/formats.md describes.

safetensors writes it. It is read here, since that library cannot read byte ranges from a URL.
"""

import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import safetensors.numpy
from jaxtyping import Shaped
from xxhash import xxh3_64

VERSION = 1
DTYPES: dict[str, Any] = {"F32": "<f4", "F16": "<f2", "BF16": ml_dtypes.bfloat16, "I8": "i1", "I32": "<i4"}
KV = ("keys", "values")
DIGEST_TENSORS = ("digest_keys", "digest_values")
SCALE_TENSORS = ("key_centers", "key_steps", "value_steps")  # only int8 files have them

LENGTH_BYTES = 8  # a safetensors file is the header's length, then the header in JSON, then the tensors
FIRST_READ_BYTES = 2**12  # enough for the usual header
MAX_HEADER_BYTES = 2**20

Arrays = dict[str, np.ndarray]  # by the names of the file's tensors


class DamagedFile(Exception):
    """A chunk's file is cut short, corrupt or another chunk's. The message says which."""


class NewerFormat(Exception):
    """A later release wrote the file, so it is neither read nor replaced."""


@dataclass(frozen=True)
class TensorInfo:
    """What the header says of a tensor. `start` and `stop` are offsets from the file's first byte."""

    dtype: np.dtype
    shape: tuple[int, ...]
    start: int
    stop: int


def serialize(key: bytes, arrays: Arrays, metadata: dict[str, str]) -> bytes:
    """Return the bytes of a chunk's file. The format, the key and the checksums are added to `metadata`."""
    metadata = metadata | {"format": "jblend chunk", "version": str(VERSION), "key": key.hex()}
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    checksums = {
        name: [_checksum(metadata, name, array.dtype, array.shape, piece) for piece in _checksummed_pieces(name, array)]
        for name, array in arrays.items()
    }
    return safetensors.numpy.save(arrays, metadata | {"checksums": json.dumps(checksums, separators=(",", ":"))})


class Reader:
    """Reads a chunk file's header at once, and its tensors on demand. Whatever it returns has passed its checksum."""

    def __init__(self, key: bytes, read_range: Callable[[int, int], bytes]) -> None:
        self._read_range = read_range
        head = read_range(0, FIRST_READ_BYTES)
        header_end = LENGTH_BYTES + int.from_bytes(head[:LENGTH_BYTES], "little")
        if len(head) < LENGTH_BYTES or header_end > MAX_HEADER_BYTES:
            raise DamagedFile("it is not a safetensors file")
        if header_end > len(head):
            head += self._read_exactly(len(head), header_end)
        try:
            header = json.loads(head[LENGTH_BYTES:header_end])
            self.metadata: dict[str, str] = header.pop("__metadata__")
            version = int(self.metadata["version"])
            if version > VERSION:
                raise NewerFormat(f"it has format version {version}, and this jblend reads {VERSION}")
            self._checksums = {name: list(sums) for name, sums in json.loads(self.metadata.pop("checksums")).items()}
            self.tensors = {name: _parse_tensor_info(fields, header_end) for name, fields in header.items()}
            if not {"ids", *KV} <= set(self.tensors) or set(self.tensors) != set(self._checksums):
                raise ValueError("a tensor is missing")
            if any(len(self._checksums[name]) != self.tensors[name].shape[0] for name in KV):
                raise ValueError("a layer has no checksum")
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise DamagedFile("its header is damaged") from None
        if self.metadata.get("key") != key.hex():
            raise DamagedFile("it holds another chunk")
        self.expected_size = max(tensor.stop for tensor in self.tensors.values())

    def read(self, names: Iterable[str]) -> Arrays:
        """Return those of the named tensors that the file has. Tensors that lie side by side share one read."""
        arrays = {}
        for group in self._adjacent_groups(name for name in names if name in self.tensors):
            group_start = self.tensors[group[0]].start
            data = self._read_exactly(group_start, self.tensors[group[-1]].stop)
            for name in group:
                tensor = self.tensors[name]
                flat = np.frombuffer(data, tensor.dtype, math.prod(tensor.shape), offset=tensor.start - group_start)
                arrays[name] = flat.reshape(tensor.shape)
                for index, piece in enumerate(_checksummed_pieces(name, arrays[name])):
                    self._verify(name, index, piece)
        return arrays

    def read_layer_keys(self, layer: int) -> Shaped[np.ndarray, "tokens kv_heads head_dim"]:
        tensor = self.tensors["keys"]
        layer_bytes = (tensor.stop - tensor.start) // tensor.shape[0]
        start = tensor.start + layer * layer_bytes
        keys = np.frombuffer(self._read_exactly(start, start + layer_bytes), tensor.dtype).reshape(tensor.shape[1:])
        self._verify("keys", layer, keys)
        return keys

    def _adjacent_groups(self, names: Iterable[str]) -> list[list[str]]:
        """Sort tensors by offset, and start a new group wherever there is a gap between two."""
        groups: list[list[str]] = []
        previous_stop = None
        for name in sorted(names, key=lambda name: self.tensors[name].start):
            if self.tensors[name].start != previous_stop:
                groups.append([])
            groups[-1].append(name)
            previous_stop = self.tensors[name].stop
        return groups

    def _read_exactly(self, start: int, stop: int) -> bytes:
        data = self._read_range(start, stop)
        if len(data) != stop - start:
            raise DamagedFile("it is cut short")
        return data

    def _verify(self, name: str, index: int, piece: np.ndarray) -> None:
        tensor = self.tensors[name]
        checksum = _checksum(self.metadata, name, tensor.dtype, tensor.shape, piece)
        if index >= len(self._checksums[name]) or self._checksums[name][index] != checksum:
            raise DamagedFile(f"the checksum of its {name} is wrong")


def _parse_tensor_info(fields: dict[str, Any], header_end: int) -> TensorInfo:
    dtype = np.dtype(DTYPES[fields["dtype"]])
    shape = tuple(fields["shape"])
    start, stop = fields["data_offsets"]
    if not all(type(size) is int and 0 <= size < 2**40 for size in (*shape, start, stop)):
        raise ValueError("a size is not a size")
    if not shape or stop <= start or stop - start != math.prod(shape) * dtype.itemsize:
        raise ValueError("the sizes disagree")
    return TensorInfo(dtype, shape, header_end + start, header_end + stop)


def _checksummed_pieces(name: str, array: np.ndarray) -> Iterable[np.ndarray]:
    """Return the pieces that have a checksum each: KV's layers, so that one can be read alone, or else the whole."""
    return array if name in KV else [array]


def _checksum(metadata: dict[str, str], name: str, dtype: np.dtype, shape: tuple[int, ...], piece: np.ndarray) -> str:
    """Hash a piece of a tensor along with what the header says of it, so that a flipped bit there cannot pass."""
    hasher = xxh3_64(json.dumps([metadata, name, dtype.name, shape], sort_keys=True, separators=(",", ":")).encode())
    hasher.update(piece.reshape(-1).view(np.uint8).data)
    return hasher.hexdigest()
