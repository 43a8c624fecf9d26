"""Compiled executables by bucket, in a bounded LRU cache backed by JAX's persistent one."""

import logging
import os
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.compilation_cache import compilation_cache

from pallas_kernels.attention import quietly

log = logging.getLogger(__name__)

GPU_OPTIONS = {
    # This pass counts the donated pool twice, finds memory short, and repeats work in every layer to no gain.
    "xla_disable_hlo_passes": "rematerialization",
    # cuBLAS serves plain matrix products, without a search over generated kernels for every bucket.
    "xla_gpu_enable_triton_gemm": False,
    # This would wrap each Mosaic kernel, with its sliced inputs, in a launch that no command buffer can hold.
    "xla_gpu_enable_dynamic_slice_fusion": False,
}
CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512}  # XLA would leave half of an AVX-512 unit idle
OPTIONS = {"gpu": GPU_OPTIONS, "cpu": CPU_OPTIONS}


class Executables:
    def __init__(self, persistent: bool, capacity: int = 512) -> None:
        self.counts: Counter[str] = Counter()
        self._capacity, self._persistent = capacity, persistent
        self._compiled: OrderedDict[Hashable, Callable[..., Any]] = OrderedDict()
        if persistent:
            _use_cache_folder()

    def get(
        self, program: Callable[..., Any], size: int, resident: tuple, host: Any, **static: Any
    ) -> Callable[[], Any]:
        """The call `program(*resident, host, **static)`, compiled and ready. It consumes any argument named `pool`.

        `resident` is on the device already, and `host` goes up as one array. Their shapes follow from `size`.
        """
        key = (program, size, *static.items())
        if key in self._compiled:
            self._compiled.move_to_end(key)
            self.counts["executable_hits"] += 1
        else:
            log.info("compiling %s for %d rows", program.__name__, size)
            with _compiling(self._persistent):
                lowered = jitted(program, host, static).lower(*resident, upload(host))
                self._compiled[key] = lowered.compile(OPTIONS.get(jax.default_backend()))
            self.counts["compiles"] += 1
            if len(self._compiled) > self._capacity:
                self._compiled.popitem(last=False)
                self.counts["executable_evictions"] += 1
        compiled, packed = self._compiled[key], upload(host)
        return lambda: compiled(*resident, packed)


def upload(host: Any) -> np.ndarray:
    """A pytree of NumPy arrays (bool, or 4 bytes an item) as one int32 vector."""
    words = (leaf.astype(np.int32) if leaf.dtype == bool else leaf.view(np.int32) for leaf in jax.tree.leaves(host))
    return np.concatenate([np.zeros(0, np.int32), *(each.ravel() for each in words)])


def jitted(program: Callable[..., Any], host: Any, static: dict[str, Any]) -> Any:
    """`program`, taking `upload(host)` for `host`. A new function each time, so that JAX keeps nothing we evict."""
    shapes, tree = jax.tree.flatten(jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), host))

    def unpacking(*arguments: Any) -> Any:
        def unpack(words: Array, like: jax.ShapeDtypeStruct) -> Array:
            return (words != 0 if like.dtype == bool else lax.bitcast_convert_type(words, like.dtype)).reshape(
                like.shape
            )

        parts = jnp.split(arguments[-1], np.cumsum([each.size for each in shapes], dtype=int))
        return program(*arguments[:-1], jax.tree.unflatten(tree, map(unpack, parts, shapes)), **static)

    unpacking.__name__ = program.__name__
    names = program.__code__.co_varnames[: program.__code__.co_argcount]
    return jax.jit(unpacking, donate_argnums=[index for index, name in enumerate(names) if name == "pool"])


def _use_cache_folder() -> None:
    """A folder that the user gave JAX wins. With nowhere to write, compiles are simply not kept."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        with suppress(OSError, RuntimeError):
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jblend" / "executables"
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                compilation_cache.set_cache_dir(str(folder))
                compilation_cache.reset_cache()  # JAX decides only once whether it has a cache


@contextmanager
def _compiling(persistent: bool) -> Iterator[None]:
    """JAX stores only compiles of over a second, and many of ours take less."""
    option = "jax_persistent_cache_min_compile_time_secs"
    before = jax.config.values[option]
    jax.config.update(option, 0 if persistent else float("inf"))
    try:
        with quietly():
            yield
    finally:
        jax.config.update(option, before)
