"""Run the engine under JAX's defaults, whatever the program around it has set, and leave that program's alone."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from pallas_kernels.folders import user_cache

MAX_CACHE_BYTES = 2 * 2**30
RAISE_ERRORS = "jax_raise_persistent_cache_errors"
_cache_lock = threading.RLock()  # JAX's cache and its settings belong to the whole process


@contextmanager
def default_numerics() -> Iterator[None]:
    """Inside the block and on this thread, undo the settings that would change the engine's types or its draws."""
    with (
        jax.enable_x64(False),
        jax.numpy_dtype_promotion("standard"),
        jax.default_matmul_precision(None),
        jax.default_prng_impl("threefry2x32"),
        jax.threefry_partitionable(True),
        jax.disable_jit(False),
        jax.transfer_guard("allow"),
    ):
        yield


class DiskCache:
    """Lends JAX's persistent cache a folder of ours, for our compiles alone, unless the user has given it one."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._folder = _writable_folder() if enabled else None
        self._in_own_folder = False
        if self._folder:
            trim(self._folder, MAX_CACHE_BYTES)

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Keep all of the block's compiles on disk, or none. By default JAX skips those that take under a second."""
        settings: dict[str, Any] = {"jax_persistent_cache_min_compile_time_secs": 0 if self._enabled else float("inf")}
        with _cache_lock:
            self._in_own_folder = bool(self._folder) and jax.config.values["jax_compilation_cache_dir"] is None
            if self._in_own_folder:
                settings |= {"jax_compilation_cache_dir": str(self._folder), RAISE_ERRORS: True}
            before = {name: jax.config.values[name] for name in settings}
            try:
                self._apply(settings)
                yield
            finally:
                self._apply(before)

    def healing(self, program: str, compile: Callable[[], Any], compile_again: Callable[[], Any]) -> Any:
        """Inside `compiling`, return `compile()`. If that fails, drop the program's entries, and try once more.

        JAX never replaces a damaged entry, and does not say which it is.
        """
        try:
            return compile()
        except Exception:
            if not (self._in_own_folder and self._folder):
                raise
        for path in self._folder.glob(f"jit_{program}-*"):
            with suppress(OSError):
                path.unlink()
        jax.config.update(RAISE_ERRORS, False)  # the disk may be full, which must not stop a compile
        try:
            return compile_again()
        finally:
            jax.config.update(RAISE_ERRORS, True)

    def _apply(self, settings: dict[str, Any]) -> None:
        for name, value in settings.items():
            jax.config.update(name, value)
        if self._in_own_folder:
            compilation_cache.reset_cache()  # JAX looks only once for a folder


def trim(folder: Path, max_bytes: int) -> None:
    """Delete the files that were read or written longest ago, until the rest fit."""
    with suppress(OSError):  # another process may be doing the same
        stats = {path: path.stat() for path in folder.iterdir()}
        total = sum(stat.st_size for stat in stats.values())
        for path in sorted(stats, key=lambda path: max(stats[path].st_atime, stats[path].st_mtime)):
            if total <= max_bytes:
                break
            path.unlink(missing_ok=True)
            total -= stats[path].st_size


def _writable_folder() -> Path | None:
    with suppress(OSError, RuntimeError):
        folder = user_cache() / "executables"
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    return None
