"""Pick a back end for this device, and prove a GPU's on a small input before trusting it."""

import logging
import warnings
from dataclasses import replace
from functools import cache

import jax

from pallas_kernels import conformance, tuning
from pallas_kernels.attention import Kernels, ignoring_triton_deprecation
from pallas_kernels.conformance import TOLERANCE, Case
from pallas_kernels.cpu.library import NotBuilt

log = logging.getLogger("jblend.kernels")
AMPERE = 8.0  # the first compute capability with bfloat16, and the oldest that Triton compiles for


class CannotRun(Exception):
    """Says why a back end cannot be used."""


def choose(name: str, dtype: str, head_dim: int, group: int, page_size: int) -> Kernels:
    """A named back end runs or raises `CannotRun`. `auto` falls back, down to XLA, and warns why."""
    card, capability = this_card()
    case = Case(((70, 1100), (1, 1100)), group, 1, head_dim, page_size, dtype)
    if name == "native":
        return _native()
    if name == "auto" and jax.default_backend() == "cpu" and capability is None:
        return _native_or_xla()
    if name != "auto":
        return _proven(name, case, card, capability)
    # A fault in a Mosaic kernel can hang the card, which no check here would survive. So it must have passed before.
    for candidate in ("mosaic", "triton") if capability is not None else ():
        if candidate == "triton" or tuning.has_passed(card, candidate):
            try:
                return _proven(candidate, case, card, capability)
            except CannotRun as error:
                warnings.warn(f"{error}; falling back to slower attention", RuntimeWarning, stacklevel=2)
    return Kernels()


def misfit(name: str, dtype: str, head_dim: int, page_size: int) -> str | None:
    """Why the back end cannot serve this shape, if it cannot."""
    if name == "triton" and head_dim not in (16, 32, 64, 128):
        return f"heads of size {head_dim} are not 16, 32, 64 or 128"
    if name == "mosaic" and (head_dim not in (64, 128) or dtype == "float32"):
        return f"it takes 16-bit heads of size 64 or 128, not {dtype} of size {head_dim}"
    if name == "mosaic" and (page_size < 8 or page_size & (page_size - 1)):
        return f"its page size must be a power of two from 8, not {page_size}"
    return None


def unsupported(name: str, card: str, capability: float | None) -> str | None:
    """Why the back end cannot run on this card, if it cannot."""
    if name != "xla" and capability is None:
        return f"it needs an NVIDIA GPU, and JAX runs on {card}"
    if name == "triton" and capability is not None and capability < AMPERE:
        return f"it needs compute capability {AMPERE} or later, and {card} has {capability}"
    if name == "mosaic" and capability != 9.0:
        return f"it needs a Hopper card, not {card}"
    if name == "mosaic" and jax.__version_info__ < (0, 11, 2):
        return f"it needs jax 0.11.2 or later, not {jax.__version__}"
    return None


def has_bfloat16() -> bool:
    """Cards before the A100, such as a T4 or a V100, would emulate it slowly."""
    capability = this_card()[1]
    return capability is None or capability >= AMPERE


def this_card() -> tuple[str, float | None]:
    """The device's name, and its compute capability if it is an NVIDIA GPU."""
    device = jax.local_devices()[0]
    capability = str(getattr(device, "compute_capability", "")) if device.platform == "gpu" else ""
    return device.device_kind, float(capability) if capability[:1].isdigit() else None


def _native() -> Kernels:
    """These get no trial at start-up, which would cost seconds: unlike the GPU kernels, they run in every test."""
    if jax.default_backend() != "cpu":
        raise CannotRun(f"native attention cannot run: it is for a CPU, and JAX runs on {this_card()[0]}")
    try:
        return Kernels.of("native", "float32", 0)
    except NotBuilt as error:
        raise CannotRun(f"native attention cannot run: {error}") from None


@cache  # so that it is said once
def _native_or_xla() -> Kernels:
    try:
        return _native()
    except CannotRun as error:
        log.warning("%s. Using XLA, which is slower", error)
        return Kernels()


@cache
def _proven(name: str, case: Case, card: str, capability: float | None) -> Kernels:
    if name == "xla":
        return Kernels()
    if reason := unsupported(name, card, capability) or misfit(name, case.dtype, case.head_dim, case.page_size):
        raise CannotRun(f"{name} attention cannot run: {reason}")
    kernels = Kernels.of(name, case.dtype, case.head_dim, card)
    trial = replace(kernels, most_splits=2)  # so that each program goes round its ring of buffers
    for op, hides in (("attention", False), ("attention", True), ("importance", False)):
        given = conformance.inputs(replace(case, hides=hides))
        try:
            with ignoring_triton_deprecation():
                error = conformance.error(*(conformance.compute(each, op, given) for each in (trial, Kernels())))
        except Exception as failure:  # from lowering, from the compiler or from the driver
            reason = next(iter(str(failure).splitlines()), "")
            raise CannotRun(f"{name} attention cannot run: {type(failure).__name__}: {reason}") from failure
        if error > 2 * TOLERANCE[case.dtype]:
            raise CannotRun(f"{name} attention cannot run: its {op} differs from XLA's by {error:.2g} on {card}")
    return kernels
