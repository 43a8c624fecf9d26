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
BY_KV_HEAD = ("k_proj", "v_proj", "k_norm")  # the modules whose rows go by KV head


def split_on_axis(axis: int | None) -> P:
    """Return the partition spec of an array that the devices split on this axis. None replicates it."""
    return P() if axis is None else P(*[None] * axis, HEADS)


class WeightSpec(NamedTuple):
    """Describes one of the model's arrays: some tensors of a checkpoint, fused along their first axis."""

    tensors: dict[str, tuple[int, ...]]  # shapes, by name in the checkpoint
    split_axis: int | None = None  # the axis that the devices split
    parts: dict[str, tuple[int, ...]] | None = None  # what the array joins, if the checkpoint has already fused that
    stacked: tuple[str, tuple[int, ...]] | None = None  # a name and shape under which one tensor may hold all experts

    @property
    def partition_spec(self) -> P:
        return split_on_axis(self.split_axis)


@dataclass(frozen=True)
class TensorParallel:
    """A split of the model in which each device has a share of the attention heads and of the MLP."""

    mesh: Mesh | None = None  # None on one device
    kv_head_copies: int = 1  # with more devices than KV heads, arrays of KV hold each head this many times in a row

    @staticmethod
    def for_model(config: ModelConfig, device_count: int) -> "TensorParallel":
        """Return the split over this many devices, or raise if the model or the machine does not allow it."""
        kv_head_copies = config.kv_copies(device_count)
        everywhere = jax.devices()
        total = len(everywhere)
        if device_count > total:
            platform = everywhere[0].platform
            raise JblendError(f"tensor_parallel is {device_count}, and JAX has {total} {platform} device(s)")
        if len(jax.local_devices()) < device_count < total:
            raise JblendError(f"a model over several hosts takes all their devices: set tensor_parallel={total}")
        devices = everywhere if device_count == total else jax.local_devices()[:device_count]
        return TensorParallel(Mesh(np.array(devices), (HEADS,)), kv_head_copies) if device_count > 1 else WHOLE

    @property
    def devices(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    @property
    def spans_hosts(self) -> bool:
        return self.mesh is not None and self.mesh.is_multi_process

    def per_device_config(self, config: ModelConfig) -> ModelConfig:
        """Return the config of the smaller model that one device runs."""
        heads = config.heads // self.devices
        kv_heads = config.kv_heads * self.kv_head_copies // self.devices
        return replace(config, heads=heads, kv_heads=kv_heads, intermediate=config.intermediate // self.devices)

    def row_order(self, weight: WeightSpec) -> np.ndarray | None:
        """Return the order of a fused weight's rows in which an even split gives each device its share of every part.

        For qkv over two devices that is q0 k0 v0 q1 k1 v1. None means that the rows stay as they are.
        """
        if self.mesh is None or weight.split_axis != 0:
            return None
        rows_by_device = []
        start = 0
        for name, shape in (weight.parts or weight.tensors).items():
            copies = self.kv_head_copies if any(module in name for module in BY_KV_HEAD) else 1
            rows = np.arange(start, start + shape[0])
            rows_by_device.append(rows.reshape(self.devices // copies, -1).repeat(copies, 0))
            start += shape[0]
        return np.concatenate(rows_by_device, 1).ravel()

    def on(self, spec: P) -> NamedSharding | None:
        """Return the sharding for a partition spec, or None on one device."""
        return None if self.mesh is None else NamedSharding(self.mesh, spec)

    def device_put(self, array: np.ndarray, spec: P) -> Array:
        """Upload an array, each device getting only its part. Every host must give the same array."""
        sharding = self.on(spec)
        if sharding is None:
            return jax.device_put(array)
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    def device_put_kv(self, array: np.ndarray, head_axis: int) -> Array:
        """Upload an array that has each KV head once, split by head and with the copies that the devices need."""
        if self.kv_head_copies > 1:
            array = array.repeat(self.kv_head_copies, head_axis)
        return self.device_put(array, split_on_axis(head_axis))

    def all_reduce(self, x: Array) -> Array:
        """Sum over the devices. It works only inside a `sharded` op, as does `all_reduce_max`."""
        return x if self.mesh is None else lax.psum(x, HEADS)

    def all_reduce_max(self, x: Array) -> Array:
        return x if self.mesh is None else lax.pmax(x, HEADS)

    def least_of_hosts(self, number: int) -> int:
        """Return the least of the numbers that the hosts give, so that they all agree. Each is below 2**62."""
        if not self.spans_hosts:
            return number
        from jax.experimental.multihost_utils import process_allgather

        halves = process_allgather(np.array(divmod(number, 2**31), np.int32))  # JAX has no int64 by default
        return min(int(high) * 2**31 + int(low) for high, low in halves)


WHOLE = TensorParallel()  # the whole model on one device
