"""Put a checkpoint's model on this machine's devices, with the dtype and kernels that suit them."""

import os
from dataclasses import replace
from typing import Any

import jax

from jblend import errors
from jblend.config.model import ModelConfig
from jblend.config.settings import Settings
from jblend.errors import JblendError
from jblend.host.forks import claim_device
from jblend.model.checkpoint import ADAPTER_FILE, Checkpoint
from jblend.model.parallel import TensorParallel
from jblend.model.weights import Model, random_model
from pallas_kernels.attention import Kernels
from pallas_kernels.choice import CannotRun, choose, has_bfloat16

MODEL_SETTINGS = (
    "dtype", "attention", "random_weights", "window", "sinks", "tensor_parallel", "max_model_len", "revision",
    "weight_dtype",
)  # fmt: skip


def load(model: str | os.PathLike[str], **settings: Any) -> Model:
    """Load a model for use with `jblend.ops`.

    Args:
        model: A name on the Hugging Face hub, or a folder.
        settings: Those of `Engine.from_pretrained` that shape a model: `dtype`, `weight_dtype`, `attention`,
            `random_weights`, `window`, `sinks`, `tensor_parallel`, `max_model_len` and `revision`.

    Returns:
        The weights as a pytree, with the config as `config`. With the native CPU kernels, matrices stay in the
        checkpoint's 16 bits.
    """
    errors.require_known("setting", settings, MODEL_SETTINGS)
    parsed = Settings.parse(settings)
    loaded, _ = materialize(Checkpoint.open(model, parsed.max_model_len, parsed.revision), parsed)
    return loaded


def materialize(checkpoint: Checkpoint, settings: Settings, emulate_gpu: bool = False) -> tuple[Model, bytes]:
    """Put the weights on the devices, and return the model and a hash of them.

    With `emulate_gpu` a CPU runs the model as a GPU would, with its kernels interpreted.
    """
    if (checkpoint.folder / ADAPTER_FILE).exists() and not settings.max_adapters and not settings.random_weights:
        raise JblendError(
            f"the model's folder has an {ADAPTER_FILE}, whose adapter transformers would apply unasked; set "
            "max_adapters=1, and give the model's name as `adapter` to the requests that want it"
        )
    claim_device()
    config = replace(checkpoint.config.windowed(settings.window, settings.sinks), weight_dtype=settings.weight_dtype)
    cpu = on_cpu() and not emulate_gpu
    dtype = _choose_dtype(settings.dtype, config, cpu)
    parallel = TensorParallel.for_model(config, settings.tensor_parallel)
    device_config = parallel.per_device_config(config)
    kernels = _choose_kernels(settings, device_config, dtype, emulate_gpu)

    # The native kernels convert 16-bit weights to float32 as they read them, which is exact.
    keep_16_bits = kernels.native is not None and dtype == "float32" and not settings.random_weights
    shapes = abstract_model(device_config, "bfloat16" if keep_16_bits and checkpoint.is_16_bit else dtype)
    bytes_per_device = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))
    ways_out = ['a smaller dtype, such as dtype="bfloat16"'] if dtype == "float32" else []
    ways_out += [] if config.quantization or config.weight_dtype else ['weight_dtype="int8"']
    ways_out += ["a smaller model"] if cpu else ["more devices (tensor_parallel)", "a smaller model"]
    require_memory(bytes_per_device * parallel.devices, f"the model in {dtype}", ", or ".join(ways_out), parallel)

    if settings.random_weights:
        model = random_model(config, dtype, parallel)
        weights_hash = b"random"
    else:
        model, weights_hash = replace(checkpoint, config=config).read_weights(dtype, parallel, keep_16_bits)
    return replace(model, config=config, kernels=kernels, unroll=not cpu), weights_hash


def abstract_model(config: ModelConfig, dtype: str) -> Model:
    """Return a model that has shapes in place of arrays."""
    return jax.eval_shape(lambda: random_model(config, dtype))


def on_cpu() -> bool:
    """Return whether JAX's default device is a CPU."""
    return jax.default_backend() == "cpu"


def free_memory(parallel: TensorParallel) -> int:
    """Return the bytes that the devices can still give in equal shares. A CPU reports none, so all its RAM counts."""
    stats = [device.memory_stats() or {} for device in jax.local_devices()[: parallel.devices]]
    if "bytes_limit" in stats[0]:
        least_free = min(device["bytes_limit"] - device["bytes_in_use"] for device in stats)
        return parallel.devices * parallel.least_of_hosts(least_free)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * parallel.devices // len(stats)


def require_memory(nbytes: int, what: str, way_out: str, parallel: TensorParallel) -> None:
    """Raise an error that names `what` and the `way_out`, unless the devices together have this many bytes free."""
    free = free_memory(parallel)
    if nbytes > free:
        have = "the device has" if parallel.devices == 1 else f"its {parallel.devices} devices have"
        raise JblendError(f"{what} needs {nbytes / 2**30:,.1f} GiB, and {have} {free / 2**30:,.1f} GiB; try {way_out}")


def _choose_dtype(asked: str | None, config: ModelConfig, cpu: bool) -> str:
    """Return the dtype that was asked for, or else the one that suits the device and the model."""
    if asked == "float16" and config.overflows_float16:
        raise JblendError('this model\'s activations overflow float16; use dtype="bfloat16" or "float32"')
    if asked or cpu:
        return asked or "float32"
    if has_bfloat16():
        return "bfloat16"
    return "float32" if config.overflows_float16 else "float16"


def _choose_kernels(settings: Settings, device_config: ModelConfig, dtype: str, emulate_gpu: bool) -> Kernels:
    head_dim = device_config.head_dim
    if emulate_gpu:
        name = "triton" if settings.attention == "auto" else settings.attention
        return Kernels.of(name, dtype, head_dim, interpret=True)
    heads_per_kv_head = device_config.heads // device_config.kv_heads
    try:
        return choose(settings.attention, dtype, head_dim, heads_per_kv_head, settings.page_size_on(on_cpu()))
    except CannotRun as error:
        raise JblendError(str(error)) from error
