"""Put a checkpoint's model on this machine's device, in the form that suits it."""

import os
from dataclasses import replace

import jax

from jblend.config import ModelConfig, dtype_name
from jblend.errors import JblendError
from jblend.model.checkpoint import Checkpoint
from jblend.model.weights import Model, random_model
from pallas_kernels.attention import Kernels


def load(model: str | os.PathLike[str], *, dtype: str | None = None, random_weights: bool = False) -> Model:
    """The model of a hub name or folder: float32 on a CPU and bfloat16 on a GPU, unless `dtype` says otherwise."""
    return materialize(Checkpoint.open(model), dtype, random_weights)[0]


def materialize(checkpoint: Checkpoint, dtype: str | None, random_weights: bool) -> tuple[Model, bytes]:
    """The model, and a hash of its weights."""
    config, dtype = checkpoint.config, dtype_name(dtype or ("float32" if on_cpu() else "bfloat16"))
    shapes = jax.tree.leaves(abstract_model(config, dtype))
    require_memory(sum(each.size * each.dtype.itemsize for each in shapes), f"the model in {dtype}")
    model, weights = (random_model(config, dtype), b"random") if random_weights else checkpoint.read_weights(dtype)
    fits_triton = jax.default_backend() == "gpu" and config.head_dim in (16, 32, 64, 128)
    return replace(model, kernels=Kernels("triton" if fits_triton else "xla"), unroll=not on_cpu()), weights


def abstract_model(config: ModelConfig, dtype: str) -> Model:
    """Shapes in place of arrays."""
    return jax.eval_shape(lambda: random_model(config, dtype))


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def free_memory() -> int:
    """The bytes that the device can still give. A CPU reports none, so there it is the machine's whole memory."""
    stats = jax.local_devices()[0].memory_stats() or {}
    if "bytes_limit" in stats:
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def require_memory(nbytes: int, what: str) -> None:
    if nbytes > (free := free_memory()):
        raise JblendError(f"{what} needs {nbytes / 2**30:,.1f} GiB, and the device has {free / 2**30:,.1f} GiB")
