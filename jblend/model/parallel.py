"""Tensor parallelism: which part of each array lies on which device."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np
from jax import Array, P, lax
from jax.sharding import Mesh, NamedSharding

from jblend.config.model import ModelConfig
from jblend.errors import JblendError

HEADS = "heads"  # the mesh's one axis


def along(axis: int | None) -> P:
    return P() if axis is None else P(*[None] * axis, HEADS)


class Weight(NamedTuple):
    """One array, made of a checkpoint's tensors (name: shape), joined along their first axis."""

    tensors: dict[str, tuple[int, ...]]
    shared_out: int | None = None  # the axis of the tensors that devices divide

    @property
    def spec(self) -> P:
        return along(self.shared_out)


@dataclass(frozen=True)
class TensorParallel:
    """Each device has a run of the heads and of the MLP. Arrays of KV hold each KV head `kv_head_copies` times in a row."""

    mesh: Mesh | None = None
    kv_head_copies: int = 1

    @staticmethod
    def of(config: ModelConfig, count: int) -> "TensorParallel":
        kv_head_copies, found = config.kv_copies(count), jax.devices()
        if count > len(found):
            raise JblendError(f"tensor_parallel is {count}, and JAX has {len(found)} {found[0].platform} device(s)")
        if len(jax.local_devices()) < count < len(found):
            raise JblendError(f"a model over several hosts takes all their devices: set tensor_parallel={len(found)}")
        devices = found if count == len(found) else jax.local_devices()[:count]
        return TensorParallel(Mesh(np.array(devices), (HEADS,)), kv_head_copies) if count > 1 else WHOLE

    @property
    def devices(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    @property
    def spans_hosts(self) -> bool:
        return self.mesh is not None and self.mesh.is_multi_process

    def local(self, config: ModelConfig) -> ModelConfig:
        """The model that one device runs."""
        heads, kv_heads = config.heads // self.devices, config.kv_heads * self.kv_head_copies // self.devices
        return replace(config, heads=heads, kv_heads=kv_heads, intermediate=config.intermediate // self.devices)

    def rows(self, weight: Weight) -> np.ndarray | None:
        """The joined tensors' rows in an order that gives each device its part of every one. None leaves them."""
        if self.mesh is None or weight.shared_out != 0:
            return None
        start, parts = 0, []
        for name, shape in weight.tensors.items():
            kv_head_copies = self.kv_head_copies if "k_proj" in name or "v_proj" in name else 1
            mine = np.arange(start, start := start + shape[0])
            parts.append(mine.reshape(self.devices // kv_head_copies, -1).repeat(kv_head_copies, 0))
        return np.concatenate(parts, 1).ravel()

    def on(self, spec: P) -> NamedSharding | None:
        return None if self.mesh is None else NamedSharding(self.mesh, spec)

    def put(self, array: np.ndarray, spec: P) -> Array:
        """Each device gets only its part. Every host must give the same array."""
        if (sharding := self.on(spec)) is None:
            return jax.device_put(array)
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    def put_kv(self, array: np.ndarray, axis: int) -> Array:
        """`axis` has each KV head once."""
        return self.put(array.repeat(self.kv_head_copies, axis) if self.kv_head_copies > 1 else array, along(axis))

    def all_reduce(self, x: Array) -> Array:
        """Inside a sharded op, the sum over devices."""
        return x if self.mesh is None else lax.psum(x, HEADS)

    def all_reduce_max(self, x: Array) -> Array:
        return x if self.mesh is None else lax.pmax(x, HEADS)

    def least_of_hosts(self, number: int) -> int:
        """One number below 2**62 that all hosts then have."""
        if not self.spans_hosts:
            return number
        from jax.experimental.multihost_utils import process_allgather

        halves = process_allgather(np.array(divmod(number, 2**31), np.int32))
        return min(int(high) * 2**31 + int(low) for high, low in halves)


WHOLE = TensorParallel()
