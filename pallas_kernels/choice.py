"""Choose the attention back end for this device, and test a GPU's on a small input before trusting it."""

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
HOPPER = 9.0
TRIAL_RUNS = ((70, 1100), (1, 1100))  # (queries, keys) of a recompute and of a decode


class CannotRun(Exception):
    """A back end cannot be used here. The message says why."""


def choose(name: str, dtype: str, head_dim: int, group: int, page_size: int) -> Kernels:
    """Return the named back end for a model of this shape, or for "auto" the fastest that works.

    A named back end runs or raises `CannotRun`. "auto" falls back, down to XLA, and warns why.
    """
    card, capability = this_card()
    case = Case(TRIAL_RUNS, group=group, kv_heads=1, head_dim=head_dim, page_size=page_size, dtype=dtype)
    if name == "native":
        return _native()
    if name != "auto":
        return _tested_kernels(name, case, card, capability)
    if capability is None:
        return _native_or_xla() if jax.default_backend() == "cpu" else Kernels()
    # A fault in a Mosaic kernel can hang the card, which no check here would survive. So it must have passed before.
    tries_mosaic = tuning.has_passed(card, "mosaic") and not misfit("mosaic", dtype, head_dim, page_size)
    candidates = ("mosaic", "triton") if tries_mosaic else ("triton",)
    for candidate in candidates:
        try:
            return _tested_kernels(candidate, case, card, capability)
        except CannotRun as error:
            warnings.warn(f"{error}; falling back to slower attention", RuntimeWarning, stacklevel=2)
    return Kernels()


def misfit(name: str, dtype: str, head_dim: int, page_size: int) -> str | None:
    """Return why the back end cannot serve this shape, or None if it can."""
    if name == "triton" and head_dim not in (16, 32, 64, 96, 128, 256):
        return f"heads of size {head_dim} are not 16, 32, 64, 96, 128 or 256"
    if name == "mosaic" and (head_dim not in (64, 96, 128, 256) or dtype == "float32"):
        return f"it takes 16-bit heads of size 64, 96, 128 or 256, not {dtype} of size {head_dim}"
    if name == "mosaic" and (page_size < 8 or page_size & (page_size - 1)):
        return f"its page size must be a power of two from 8, not {page_size}"
    return None


def why_card_unsupported(name: str, card: str, capability: float | None) -> str | None:
    """Return why the back end cannot run on this card with this jax, or None if it can."""
    if name != "xla" and capability is None:
        return f"it needs an NVIDIA GPU, and JAX runs on {card}"
    if name == "triton" and capability is not None and capability < AMPERE:
        return f"it needs compute capability {AMPERE} or later, and {card} has {capability}"
    if name == "mosaic" and capability != HOPPER:
        return f"it needs a Hopper card, not {card}"
    if name == "mosaic" and jax.__version_info__ < (0, 11, 2):
        return f"it needs jax 0.11.2 or later, not {jax.__version__}"
    return None


def has_bfloat16() -> bool:
    """Return False on cards before the A100, such as a T4 or a V100, which would emulate bfloat16 slowly."""
    _, capability = this_card()
    return capability is None or capability >= AMPERE


def this_card() -> tuple[str, float | None]:
    """Return the first local device's name, and its compute capability if it is an NVIDIA GPU."""
    device = jax.local_devices()[0]
    capability = str(getattr(device, "compute_capability", "")) if device.platform == "gpu" else ""
    return device.device_kind, float(capability) if capability[:1].isdigit() else None


def _native() -> Kernels:
    """Return the C++ kernels. They get no trial, which would cost seconds: unlike a GPU's, they run in every test."""
    if jax.default_backend() != "cpu":
        raise CannotRun(f"native attention cannot run: it is for a CPU, and JAX runs on {this_card()[0]}")
    try:
        return Kernels.of("native", "float32", head_dim=0)  # they serve any shape
    except NotBuilt as error:
        raise CannotRun(f"native attention cannot run: {error}") from None


@cache  # so that the warning is logged once
def _native_or_xla() -> Kernels:
    try:
        return _native()
    except CannotRun as error:
        log.warning("%s. Using XLA, which is slower", error)
        return Kernels()


@cache
def _tested_kernels(name: str, case: Case, card: str, capability: float | None) -> Kernels:
    """Return the back end once it has agreed with XLA on `case`. Raises `CannotRun` if it fails or differs."""
    if name == "xla":
        return Kernels()
    reason = why_card_unsupported(name, card, capability) or misfit(name, case.dtype, case.head_dim, case.page_size)
    if reason:
        raise CannotRun(f"{name} attention cannot run: {reason}")
    kernels = Kernels.of(name, case.dtype, case.head_dim, card)
    trial = replace(kernels, most_splits=2)  # so that each program goes round its ring of buffers
    for op, has_probe_mask in (("attention", False), ("attention", True), ("importance", False)):
        inputs = conformance.random_inputs(replace(case, has_probe_mask=has_probe_mask))
        try:
            with ignoring_triton_deprecation():
                actual = conformance.compute(trial, op, inputs)
                error = conformance.error(actual, conformance.compute(Kernels(), op, inputs))
        except Exception as failure:  # from lowering, from the compiler or from the driver
            first_line = next(iter(str(failure).splitlines()), "")
            raise CannotRun(f"{name} attention cannot run: {type(failure).__name__}: {first_line}") from failure
        if error > 2 * TOLERANCE[case.dtype]:
            raise CannotRun(f"{name} attention cannot run: its {op} differs from XLA's by {error:.2g} on {card}")
    return kernels
