"""Compiled executables by bucket, in a bounded LRU cache backed by JAX's persistent one."""

import logging
import os
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.compilation_cache import compilation_cache

from jblend.backends.threads import submit_or_run
from pallas_kernels.attention import ignoring_triton_deprecation
from pallas_kernels.folders import user_cache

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
MOST_COMPILERS = 8  # each takes memory


class _Compiling(Exception):
    """During `warm_up`: the executable is on its way, so make this call again later."""


class Executables:
    """Compiles and calls the programs.

    `latest` is a tiny output of the last call, which is ready once the device has done that call.
    """

    def __init__(self, persistent: bool, capacity: int = 512) -> None:
        self.counts: Counter[str] = Counter()
        self.latest: Array | None = None
        self._capacity, self._persistent = capacity, persistent
        self._compiled: OrderedDict[Hashable, Callable[..., Any]] = OrderedDict()
        self._compilers: ThreadPoolExecutor | None = None  # during `warm_up`
        self._coming: dict[Hashable, Future[Callable[..., Any]]] = {}
        if persistent:
            _use_cache_folder()

    def get(
        self, program: Callable[..., Any], size: int, resident: tuple, host: Any, **static: Any
    ) -> Callable[[], Any]:
        """The call `program(*resident, host, **static)`, compiled and ready. It consumes the `DONATED` arguments.

        `resident` is on the device already, and `host` goes up as one array. Their shapes follow from `size`.
        """
        key, packed = (program, size, *static.items()), upload(host)
        if key in self._compiled:
            self._compiled.move_to_end(key)
            self.counts["executable_hits"] += 1
        elif key in self._coming:
            raise _Compiling
        else:
            log.info("compiling %s for %d rows", program.__name__, size)
            with ignoring_triton_deprecation():
                lowered = jitted(program, host, static).lower(*resident, packed)
            options = OPTIONS.get(jax.default_backend())
            if self._compilers:
                self._coming[key] = submit_or_run(self._compilers, lowered.compile, options)
                raise _Compiling
            with _storing(self._persistent):
                self._keep(key, lowered.compile(options))
        compiled = self._compiled[key]

        def call() -> Any:
            result, self.latest = compiled(*resident, packed)
            return result

        return call

    def warm_up(self, calls: Iterable[Callable[[], object]]) -> None:
        """Make each call, while the executables that they lack compile side by side.

        A call that has to wait for one is made again from its start. Only compiling leaves this thread, so that
        several hosts still run their executables in the same order.
        """
        waiting = list(calls)
        self._compilers = compilers = ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_COMPILERS), "jblend-compile")
        with _storing(self._persistent):
            try:
                while waiting := [call for call in waiting if not _finishes(call)]:
                    for key in list(self._coming):
                        self._keep(key, self._coming.pop(key).result())
            finally:
                self._compilers = None
                self._coming.clear()
                compilers.shutdown(cancel_futures=True)

    def _keep(self, key: Hashable, compiled: Callable[..., Any]) -> None:
        self._compiled[key] = compiled
        self.counts["compiles"] += 1
        if len(self._compiled) > self._capacity and not self._compilers:
            self._compiled.popitem(last=False)
            self.counts["executable_evictions"] += 1


def _finishes(call: Callable[[], object]) -> bool:
    try:
        call()
    except _Compiling:
        return False
    return True


def upload(host: Any) -> np.ndarray:
    """A pytree of NumPy arrays (bool, or 4 bytes an item) as one int32 vector."""
    words = [leaf.astype(np.int32) if leaf.dtype == bool else leaf for leaf in jax.tree.leaves(host)]
    return np.frombuffer(b"".join([each.tobytes() for each in words]), np.int32)


def jitted(program: Callable[..., Any], host: Any, static: dict[str, Any]) -> Any:
    """`program`, taking `upload(host)` for `host`, and returning a flag beside its result.

    It is a new function each time, so that JAX keeps nothing we evict.
    """
    shapes, tree = jax.tree.flatten(jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), host))

    def unpacking(*arguments: Any) -> Any:
        def unpack(words: Array, like: jax.ShapeDtypeStruct) -> Array:
            return (words != 0 if like.dtype == bool else lax.bitcast_convert_type(words, like.dtype)).reshape(
                like.shape
            )

        parts = jnp.split(arguments[-1], np.cumsum([each.size for each in shapes], dtype=int))
        result = program(*arguments[:-1], jax.tree.unflatten(tree, map(unpack, parts, shapes)), **static)
        return result, jnp.array(True)

    unpacking.__name__ = program.__name__
    names = program.__code__.co_varnames[: program.__code__.co_argcount]
    return jax.jit(unpacking, donate_argnums=[index for index, name in enumerate(names) if name in DONATED])


def _use_cache_folder() -> None:
    """A folder that the user gave JAX wins. With nowhere to write, compiles are simply not kept."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        with suppress(OSError, RuntimeError):
            folder = user_cache() / "executables"
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                compilation_cache.set_cache_dir(str(folder))
                compilation_cache.reset_cache()  # JAX decides only once whether it has a cache


@contextmanager
def _storing(persistent: bool) -> Iterator[None]:
    """JAX stores only compiles of over a second, and many of ours take less."""
    option = "jax_persistent_cache_min_compile_time_secs"
    before = jax.config.values[option]
    jax.config.update(option, 0 if persistent else float("inf"))
    try:
        yield
    finally:
        jax.config.update(option, before)
