"""The parts of the GPU check that try the kernels alone.

Each yields rows, and a row whose `ok` is false fails the check.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jblend.config.model import ModelConfig
from jblend.host.files import read_json
from pallas_kernels import benchmark, choice, conformance, tuning
from pallas_kernels.attention import Kernels
from pallas_kernels.benchmark import Workload
from pallas_kernels.conformance import TOLERANCE, Case

Row = dict[str, Any]
BACKENDS = ("triton", "mosaic")


@dataclass(frozen=True)
class Setup:
    """With `tiny`, sizes are small and kernels are interpreted: that tests the check, and measures nothing."""

    config_file: Path
    tiny: bool
    deadline: float
    conforms: dict[str, bool]  # for the back ends that have been checked, alone or in the engine

    @property
    def config(self) -> ModelConfig:
        return ModelConfig.parse(read_json(self.config_file))

    def kernels(self, backend: str, dtype: str = "bfloat16", head_dim: int | None = None) -> Kernels:
        return Kernels.of(backend, dtype, head_dim or self.config.head_dim, choice.this_card()[0], self.tiny)

    def why_not(self, backend: str, timed: bool = True) -> str | None:
        if timed and self.conforms.get(backend) is False:
            return "it failed its checks"
        if self.tiny and timed and backend == "mosaic":
            return "its interpreter is too slow to time"
        return choice.unsupported(backend, *(("an interpreter", 9.0) if self.tiny else choice.this_card()))

    def workloads(self) -> dict[str, Workload]:
        config = self.config
        shaped = partial(Workload, heads=config.heads, kv_heads=config.kv_heads, head_dim=config.head_dim)
        keys, many = (64, 2) if self.tiny else (8192, 32)
        return {
            "all positions": shaped("attention", 1, keys, keys),
            "15% of positions": shaped("attention", 1, 2 * math.ceil(0.075 * keys), keys),
            "decode": shaped("attention", many, 1, keys, at_end=True),
            "importance": shaped("importance", 1, many, 4 * keys, at_end=True),
        }


def conform(backend: str, setup: Setup) -> Iterator[Row]:
    """Against float64, and each result repeated: on a card a race shows as a changed bit."""
    if reason := setup.why_not(backend, timed=False):
        yield {"skipped": reason}
        return
    # With each case: its ops, the most splits, and the bytes of empty pages before it, for offsets past 32 bits.
    cases = [
        (Case(((32, 32768), (1, 32768), (150, 2000), (1, 1)), 4, 1, 128, 64), ("attention", "importance"), 32, 0),
        (Case(((70, 700), (3, 17)), 7, 2, 128, 16, "float16", window=200, sinks=4), ("attention", "peak"), 2, 0),
        (Case(((90, 3000), (1, 1500)), 4, 1, 128, 64), ("attention",), 1, 9 * 2**29),
        (Case(((90, 3000), (1, 70)), 3, 2, 64, 64, hides=True), ("attention",), 2, 0),
    ]
    for case, ops, splits, gap in (
        [(Case(((20, 100), (1, 70)), kv_heads=1), conformance.OPS, 2, 2**14)] if setup.tiny else cases
    ):
        for op in ops:
            kernels = replace(setup.kernels(backend, case.dtype, case.head_dim), most_splits=splits)
            yield _conforms(kernels, op, case, 1 if setup.tiny else 20, gap)


def _conforms(kernels: Kernels, op: str, case: Case, repeats: int, gap: int = 0) -> Row:
    given = conformance.inputs(case)
    pages = gap // given.keys[:, :, 0].nbytes
    shifted = lambda pool: jnp.pad(pool, ((0, 0), (0, 0), (pages, 0), (0, 0), (0, 0)))
    on_device = jax.device_put(
        given._replace(keys=shifted(given.keys), values=shifted(given.values), tables=given.tables + pages)
    )
    first, *again = (np.asarray(conformance.compute(kernels, op, on_device)) for _ in range(1 + repeats))
    error, stable = (
        conformance.error(first, conformance.expected(op, given)),
        all((first == each).all() for each in again),
    )
    about = {"op": op, "dtype": case.dtype, "head_dim": case.head_dim, "keys": max(keys for _, keys in case.runs)}
    return about | {"error": error, "repeats_agree": stable, "ok": stable and error < TOLERANCE[case.dtype]}


def sweep(backend: str, setup: Setup) -> Iterator[Row]:
    """Try tile sizes until time is short. The winners are checked again, and go into the table for this card."""
    if reason := setup.why_not(backend):
        yield {"skipped": reason}
        return
    best, loads, config = setup.kernels(backend), setup.workloads(), setup.config
    reserve = (setup.deadline - perf_counter()) / 4
    for kernel, name in (("wide", "15% of positions"), ("narrow", "decode"), ("received", "importance")):
        assert best.tuning is not None
        arrays, least, base = loads[name].arrays(), math.inf, best.tuning
        tilings = dict.fromkeys([getattr(base, kernel), *benchmark.candidates(backend, kernel)])
        for tiling in list(tilings)[: 1 + (kernel == "wide")] if setup.tiny else tilings:
            trial, row = replace(best, tuning=base._replace(**{kernel: tiling})), {"kernel": kernel} | asdict(tiling)
            if perf_counter() > setup.deadline - reserve:
                yield row | {"skipped": "out of time"}
                continue
            seconds = _attempt(partial(benchmark.time_kernel, trial, loads[name], arrays), row)
            if seconds < least:
                best, least = trial, seconds
            yield row
    assert best.tuning is not None
    case = Case(((70, 300 if setup.tiny else 3000), (1, 200)), config.heads // config.kv_heads, 1, config.head_dim, 64)
    checks = [
        _conforms(replace(best, most_splits=2), op, case, 0 if setup.tiny else 5) for op in ("attention", "importance")
    ]
    saves = all(row["ok"] for row in checks) and setup.conforms.get(backend, False) and not setup.tiny
    if saves:
        tuning.save(choice.this_card()[0], backend, "bfloat16", config.head_dim, best.tuning)
    yield from checks
    yield {
        "winners": {kernel: asdict(tiling) for kernel, tiling in best.tuning._asdict().items()},
        "saved": saves and str(tuning.user_table()),
    }


def kernels(setup: Setup) -> Iterator[Row]:
    """Each kernel beside its baseline and its roofline."""
    flops, bandwidth = benchmark.ceilings(128 if setup.tiny else 8192)
    yield {"ceiling_tflops": flops / 1e12, "ceiling_tb_per_s": bandwidth / 1e12}
    loads = setup.workloads()
    baselines: dict[str, float] = {}
    arrays = {name: load.arrays() for name, load in loads.items()}
    stock = {
        "all positions": ["cudnn"],
        "15% of positions": ["cudnn", "xla"],
        "decode": ["cudnn"],
        "importance": ["xla"],
    }
    for name, load in loads.items():
        for by in ["xla"] if setup.tiny else stock[name]:
            # No library has importance, so there the baseline is our own XLA reference.
            timer = (
                partial(benchmark.time_kernel, Kernels()) if name == "importance" else partial(benchmark.time_stock, by)
            )
            row: Row = {"workload": name, "by": by}
            baselines[name] = min(baselines.get(name, math.inf), _attempt(partial(timer, load, arrays[name]), row))
            yield row
    for backend, (name, load) in itertools.product(BACKENDS, loads.items()):
        if not setup.why_not(backend):
            row = {"workload": name, "by": backend}
            seconds = _attempt(partial(benchmark.time_kernel, setup.kernels(backend), load, arrays[name]), row)
            figures = {
                "times_the_baseline": baselines[name] / seconds,
                "of_bandwidth": load.bytes / seconds / bandwidth,
                "of_roofline": max(load.operations / flops, load.bytes / bandwidth) / seconds,
            }
            yield (
                row
                | {key: value for key, value in figures.items() if 0 < value < math.inf}
                | {"ok": seconds < math.inf}
            )


def _attempt(measure: Callable[[], float], row: Row) -> float:
    """Note the time in `row`, or why there is none: a tiling may not fit this card, and cuDNN refuses some shapes."""
    try:
        row["ms"] = (seconds := measure()) * 1e3
    except Exception as error:
        row["skipped"], seconds = reason_of(error), math.inf
    return seconds


def reason_of(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
