"""Put a checkpoint's model on this machine's device, in the form that suits it."""

import os
from dataclasses import replace
from typing import Any

import jax

from jblend import errors
from jblend.config.model import ModelConfig
from jblend.config.settings import Settings
from jblend.errors import JblendError
from jblend.model.checkpoint import Checkpoint
from jblend.model.parallel import TensorParallel
from jblend.model.weights import Model, random_model
from pallas_kernels.attention import Kernels
from pallas_kernels.choice import CannotRun, choose, has_bfloat16

MODEL_SETTINGS = ("dtype", "attention", "random_weights", "window", "sinks", "tensor_parallel", "max_model_len")


def load(model: str | os.PathLike[str], **settings: Any) -> Model:
    """The model of a hub name or folder. The keywords are those of `Engine.from_pretrained` that shape a model."""
    errors.require_known("setting", settings, MODEL_SETTINGS)
    parsed = Settings.parse(settings)
    return materialize(Checkpoint.open(model, parsed.max_model_len), parsed)[0]


def materialize(checkpoint: Checkpoint, settings: Settings, emulate_gpu: bool = False) -> tuple[Model, bytes]:
    """The model, and a hash of its weights. With `emulate_gpu` a CPU runs a GPU's form, its kernels interpreted."""
    config = checkpoint.config.windowed(settings.window, settings.sinks)
    cpu = on_cpu() and not emulate_gpu
    dtype = settings.dtype or ("float32" if cpu else "bfloat16" if has_bfloat16() else "float16")
    parallel = TensorParallel.of(config, settings.tensor_parallel)
    local = parallel.local(config)
    if emulate_gpu:
        name = "triton" if settings.attention == "auto" else settings.attention
        kernels = Kernels.of(name, dtype, config.head_dim, interpret=True)
    else:
        group = local.heads // local.kv_heads
        try:
            kernels = choose(settings.attention, dtype, config.head_dim, group, settings.page_size_on(cpu))
        except CannotRun as error:
            raise JblendError(str(error)) from error
    keep_16_bits = kernels.native is not None and dtype == "float32" and not settings.random_weights
    shapes = abstract_model(local, "bfloat16" if keep_16_bits and checkpoint.in_16_bits else dtype)
    nbytes = sum(each.size * each.dtype.itemsize for each in jax.tree.leaves(shapes))
    require_memory(nbytes * parallel.devices, f"the model in {dtype}", parallel)
    if settings.random_weights:
        model, weights = random_model(config, dtype, parallel), b"random"
    else:
        model, weights = checkpoint.read_weights(dtype, parallel, keep_16_bits)
    return replace(model, config=config, kernels=kernels, unroll=not cpu), weights


def abstract_model(config: ModelConfig, dtype: str) -> Model:
    """Shapes in place of arrays."""
    return jax.eval_shape(lambda: random_model(config, dtype))


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def free_memory(parallel: TensorParallel) -> int:
    """The bytes that its devices can still give in equal shares. A CPU reports none, so there it is all its memory."""
    stats = [each.memory_stats() or {} for each in jax.local_devices()[: parallel.devices]]
    if "bytes_limit" in stats[0]:
        return parallel.devices * parallel.least_of_hosts(
            min(each["bytes_limit"] - each["bytes_in_use"] for each in stats)
        )
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * parallel.devices // len(stats)


def require_memory(nbytes: int, what: str, parallel: TensorParallel) -> None:
    if nbytes > (free := free_memory(parallel)):
        have = "the device has" if parallel.devices == 1 else f"its {parallel.devices} devices have"
        raise JblendError(f"{what} needs {nbytes / 2**30:,.1f} GiB, and {have} {free / 2**30:,.1f} GiB")
