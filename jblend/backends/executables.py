"""Compiled executables by bucket, in a bounded LRU cache backed by JAX's persistent one."""

import logging
import os
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jblend.backends.jax_settings import DiskCache
from jblend.backends.threads import submit_or_run
from pallas_kernels.attention import ignoring_triton_deprecation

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
DONATED = ("pool", "tables")  # a call consumes the program's arguments of these names
MAX_COMPILE_THREADS = 8  # each takes memory


class _Compiling(Exception):
    """Raised during `warm_up`: the executable is still compiling, so make this call again later."""


class _Compile(NamedTuple):
    """A compile that `warm_up` has handed to another thread."""

    program: str
    future: Future[Callable[..., Any]]
    again: Callable[[], Callable[..., Any]]


class Executables:
    """Compiles each program once for each bucket, and calls it. It plays the part of vLLM's captured CUDA graphs.

    `latest` is a tiny output of the last call, so waiting for it waits for all that was launched.
    """

    def __init__(self, persistent: bool, capacity: int = 512) -> None:
        self.counts: Counter[str] = Counter()
        self.latest: Array | None = None
        self._capacity = capacity
        self._disk_cache = DiskCache(persistent)
        self._compiled: OrderedDict[Hashable, Callable[..., Any]] = OrderedDict()
        self._compilers: ThreadPoolExecutor | None = None  # during `warm_up`
        self._compiling: dict[Hashable, _Compile] = {}

    def get(
        self, program: Callable[..., Any], size: int, resident: tuple, host: Any, **static: Any
    ) -> Callable[[], Any]:
        """Return a function that launches `program(*resident, host, **static)`, compiling it first if it is new.

        The launch consumes the `DONATED` arguments. It is a step apart, so that Ctrl-C can stop a compile.

        Args:
            program: A function of programs.py.
            size: The bucket. With `program` and `static` it names the executable, so all shapes must follow from it.
            resident: The arguments that are on the device already.
            host: A pytree of NumPy arrays, which is uploaded as one array.
            static: Keywords that are compiled in.
        """
        key = (program, size, *static.items())
        host_words = upload(host)
        if key in self._compiled:
            self._compiled.move_to_end(key)
            self.counts["executable_hits"] += 1
        elif key in self._compiling:
            raise _Compiling
        else:
            log.info("compiling %s for %d rows", program.__name__, size)
            with ignoring_triton_deprecation():
                lowered = jitted(program, host, static).lower(*resident, host_words)
            options = OPTIONS.get(jax.default_backend())
            compile = partial(lowered.compile, options)
            if self._compilers:
                self._compiling[key] = _Compile(program.__name__, submit_or_run(self._compilers, compile), compile)
                raise _Compiling
            with self._disk_cache.compiling():
                self._keep(key, self._disk_cache.healing(program.__name__, compile, compile))
        compiled = self._compiled[key]

        def call() -> Any:
            result, self.latest = compiled(*resident, host_words)
            return result

        return call

    def warm_up(self, calls: Iterable[Callable[[], object]]) -> None:
        """Make each call, while the executables that they lack compile side by side.

        A call that has to wait for one is made again from its start. Only compiling leaves this thread, so that
        several hosts still run their executables in the same order.
        """
        waiting = list(calls)
        compilers = ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_COMPILE_THREADS), "jblend-compile")
        self._compilers = compilers
        with self._disk_cache.compiling():
            try:
                while waiting:
                    waiting = [call for call in waiting if not _finishes(call)]
                    for key in list(self._compiling):
                        program, future, compile = self._compiling.pop(key)
                        self._keep(key, self._disk_cache.healing(program, future.result, compile))
            finally:
                self._compilers = None
                self._compiling.clear()
                compilers.shutdown(cancel_futures=True)

    def _keep(self, key: Hashable, compiled: Callable[..., Any]) -> None:
        self._compiled[key] = compiled
        self.counts["compiles"] += 1
        if len(self._compiled) > self._capacity and not self._compilers:
            self._compiled.popitem(last=False)
            self.counts["executable_evictions"] += 1


def _finishes(call: Callable[[], object]) -> bool:
    """Make the call, and say whether it had all its executables."""
    try:
        call()
    except _Compiling:
        return False
    return True


def upload(host: Any) -> np.ndarray:
    """Flatten a pytree of NumPy arrays (bool, or 4 bytes an item) into one int32 vector, which takes one transfer."""
    words = [leaf.astype(np.int32) if leaf.dtype == bool else leaf for leaf in jax.tree.leaves(host)]
    return np.frombuffer(b"".join([array.tobytes() for array in words]), np.int32)


def jitted(program: Callable[..., Any], host: Any, static: dict[str, Any]) -> Any:
    """Jit `program` so that it takes `upload(host)` in place of `host`, and returns a flag beside its result.

    It is a new function each time, so that JAX keeps nothing we evict.
    """
    shapes, tree = jax.tree.flatten(jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), host))

    def restore(words: Array, original: jax.ShapeDtypeStruct) -> Array:
        flat = words != 0 if original.dtype == bool else lax.bitcast_convert_type(words, original.dtype)
        return flat.reshape(original.shape)

    def wrapped(*arguments: Any) -> Any:
        *resident, host_words = arguments
        parts = jnp.split(host_words, np.cumsum([shape.size for shape in shapes], dtype=int))
        result = program(*resident, jax.tree.unflatten(tree, map(restore, parts, shapes)), **static)
        return result, jnp.array(True)

    wrapped.__name__ = program.__name__
    names = program.__code__.co_varnames[: program.__code__.co_argcount]
    return jax.jit(wrapped, donate_argnums=[index for index, name in enumerate(names) if name in DONATED])
