"""Load the compiled kernels, call them, and ask them what this CPU can run."""

import ctypes
from functools import cache
from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

INSTRUCTION_SETS = ("avx512", "avx2", "portable")  # the fastest first
HANDLERS = (
    "jblend_product",
    "jblend_quantized_product",
    "jblend_quantized_product_gradient",
    "jblend_attention",
    "jblend_received",
    "jblend_product_gradient",
    "jblend_attention_gradient",
    "jblend_experts",
)
Shape = tuple[int, ...]


class NotBuilt(Exception):
    """The native library is missing or does not load. The message says why."""


def instruction_sets() -> list[str]:
    """Return the instruction sets that this CPU can run, the fastest first. Raises `NotBuilt`."""
    return [name for name in INSTRUCTION_SETS if tile_rows(name)]


def tile_rows(instruction_set: str) -> int:
    """Return the query rows in a full attention tile for this instruction set, or 0 if it cannot run here."""
    return load().jblend_tile_rows(instruction_set.encode())


def has_bfloat16_instructions() -> bool:
    """Return whether this CPU has AVX-512's bfloat16 instructions, which XLA uses and these kernels do not."""
    return bool(load().jblend_has_bfloat16_instructions())


def call(instruction_set: str, handler: str, shapes: Shape | list[Shape], *arrays: Array, **attributes: Any) -> Any:
    """Call a handler of handlers.cc. It returns a float32 array of the given shape, or a list for a list of shapes."""
    if not hasattr(load(), handler):
        raise NotBuilt(f"{path()} was built from older source, and lacks {handler}; build or install jblend again")
    if isinstance(shapes, list):
        results: Any = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    else:
        results = jax.ShapeDtypeStruct(shapes, jnp.float32)
    function = jax.ffi.ffi_call(handler, results, vmap_method="sequential")
    return function(*arrays, instruction_set=instruction_set, **attributes)


def path() -> str:
    """Return the path of the compiled library. Raises `NotBuilt`."""
    spec = find_spec("pallas_kernels.cpu.libkernels")
    if spec is None or spec.origin is None:
        raise NotBuilt("this install has no native kernels; install jblend again where there is a C++ compiler")
    return spec.origin


@cache
def load() -> ctypes.CDLL:
    """Load the library, and register its handlers with XLA."""
    try:
        library = ctypes.CDLL(path())
    except OSError as error:
        raise NotBuilt(f"its library does not load: {error}") from None
    for name in HANDLERS:
        if hasattr(library, name):  # a checkout's library may be older than its Python; `call` says so
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), platform="cpu")
    return library
