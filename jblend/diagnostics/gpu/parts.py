"""The parts of the GPU check that try the kernels alone: conformance, the sweep of tile sizes, and timing.

Each yields rows, and a row whose `ok` is false fails the check.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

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
# For each workload, what it is compared with. No library has importance, so there "xla" is our own reference.
BASELINES = {
    "all positions": ["cudnn"],
    "15% of positions": ["cudnn", "xla"],
    "decode": ["cudnn"],
    "importance": ["xla"],
}
SWEPT_ON = {"wide": "15% of positions", "narrow": "decode", "received": "importance"}  # for each field of `Tuning`


@dataclass(frozen=True)
class Setup:
    """What every part is told. With `tiny`, sizes are small and kernels are interpreted, which only tests the check."""

    config_file: Path  # the config.json of the model whose shape is used
    tiny: bool
    deadline: float  # the `perf_counter()` at which this part's process is killed
    conforms: dict[str, bool]  # whether each back end that has been checked, alone or in the engine, has passed

    @property
    def config(self) -> ModelConfig:
        return ModelConfig.parse(read_json(self.config_file))

    def kernels(self, backend: str, dtype: str = "bfloat16", head_dim: int | None = None) -> Kernels:
        """Return the back end with this card's tile sizes, by default for the model's heads."""
        card, _ = choice.this_card()
        return Kernels.of(backend, dtype, head_dim or self.config.head_dim, card, interpret=self.tiny)

    def skip_reason(self, backend: str, timed: bool = True) -> str | None:
        """Return why a part must skip this back end, or None. A `timed` part also skips one that failed its checks."""
        if timed and self.conforms.get(backend) is False:
            return "it failed its checks"
        if self.tiny and timed and backend == "mosaic":
            return "its interpreter is too slow to time"
        card, capability = ("an interpreter", choice.HOPPER) if self.tiny else choice.this_card()
        return choice.why_card_unsupported(backend, card, capability)

    def workloads(self) -> dict[str, Workload]:
        """Return the workloads to time, in the model's shape, by the names that the targets use."""
        config = self.config
        workload = partial(Workload, heads=config.heads, kv_heads=config.kv_heads, head_dim=config.head_dim)
        keys = 64 if self.tiny else 8192
        batch = 2 if self.tiny else 32
        return {
            "all positions": workload("attention", sequences=1, queries=keys, keys=keys),
            "15% of positions": workload("attention", sequences=1, queries=2 * math.ceil(0.075 * keys), keys=keys),
            "decode": workload("attention", sequences=batch, queries=1, keys=keys, at_end=True),
            "importance": workload("importance", sequences=1, queries=batch, keys=4 * keys, at_end=True),
        }


class _Trial(NamedTuple):
    """A conformance case, and how to run it."""

    case: Case
    ops: tuple[str, ...]
    max_splits: int
    gap_bytes: int = 0  # of empty pages before the case's own, to take offsets past 32 bits


TRIALS = (
    _Trial(
        Case(((32, 32768), (1, 32768), (150, 2000), (1, 1)), kv_heads=1, head_dim=128, page_size=64),
        ops=("attention", "importance"),
        max_splits=32,
    ),
    _Trial(
        Case(((70, 700), (3, 17)), group=7, head_dim=128, dtype="float16", window=200, sinks=4),
        ops=("attention", "peak"),
        max_splits=2,
    ),
    _Trial(
        Case(((90, 3000), (1, 1500)), kv_heads=1, head_dim=128, page_size=64),
        ops=("attention",),
        max_splits=1,
        gap_bytes=9 * 2**29,
    ),
    _Trial(Case(((90, 3000), (1, 70)), group=3, page_size=64, has_probe_mask=True), ("attention",), max_splits=2),
    _Trial(Case(((150, 3000), (1, 1500)), group=1, head_dim=96, page_size=64), ("attention", "importance"), 2),
    _Trial(Case(((90, 3000), (1, 1500)), 2, head_dim=256, page_size=64, window=1024), ("attention", "importance"), 2),
)
TINY_TRIALS = (_Trial(Case(((20, 100), (1, 70)), kv_heads=1), conformance.OPS, max_splits=2, gap_bytes=2**14),)


def check_conformance(backend: str, setup: Setup) -> Iterator[Row]:
    """Compare a back end with float64, and repeat each result: on a card a race shows as a changed bit."""
    reason = setup.skip_reason(backend, timed=False)
    if reason:
        yield {"skipped": reason}
        return
    trials = TINY_TRIALS if setup.tiny else TRIALS
    for case, ops, max_splits, gap_bytes in trials:
        for op in ops:
            kernels = replace(setup.kernels(backend, case.dtype, case.head_dim), most_splits=max_splits)
            yield _check_op(kernels, op, case, repeats=1 if setup.tiny else 20, gap_bytes=gap_bytes)


def _check_op(kernels: Kernels, op: str, case: Case, repeats: int, gap_bytes: int = 0) -> Row:
    """Return a row with one op's error against float64, and whether `repeats` more runs gave the same bits."""
    inputs = conformance.random_inputs(case)
    gap_pages = gap_bytes // inputs.keys[:, :, 0].nbytes
    padding = ((0, 0), (0, 0), (gap_pages, 0), (0, 0), (0, 0))
    keys, values = (jnp.pad(pool, padding) for pool in (inputs.keys, inputs.values))
    on_device = jax.device_put(inputs._replace(keys=keys, values=values, tables=inputs.tables + gap_pages))
    first, *repeated = (np.asarray(conformance.compute(kernels, op, on_device)) for _ in range(1 + repeats))
    error = conformance.error(first, conformance.expected(op, inputs))
    repeats_agree = all((first == result).all() for result in repeated)
    row = {"op": op, "dtype": case.dtype, "head_dim": case.head_dim, "keys": max(length for _, length in case.runs)}
    return row | {"error": error, "repeats_agree": repeats_agree, "ok": repeats_agree and error < TOLERANCE[case.dtype]}


def sweep(backend: str, setup: Setup) -> Iterator[Row]:
    """Time tile sizes, one kernel at a time. The winners are checked again, and go into the table for this card."""
    reason = setup.skip_reason(backend)
    if reason:
        yield {"skipped": reason}
        return
    best = setup.kernels(backend)
    workloads = setup.workloads()
    config = setup.config
    reserve_seconds = (setup.deadline - perf_counter()) / 4  # for checking the winners
    for kernel, workload_name in SWEPT_ON.items():
        assert best.tuning is not None
        base_tuning = best.tuning
        workload = workloads[workload_name]
        arrays = workload.make_arrays()
        tilings = list(dict.fromkeys([getattr(base_tuning, kernel), *benchmark.candidate_tilings(backend, kernel)]))
        if setup.tiny:
            tilings = tilings[: 2 if kernel == "wide" else 1]
        best_seconds = math.inf
        for tiling in tilings:
            row = {"kernel": kernel} | asdict(tiling)
            if perf_counter() > setup.deadline - reserve_seconds:
                yield row | {"skipped": "out of time"}
                continue
            candidate = replace(best, tuning=base_tuning._replace(**{kernel: tiling}))
            seconds = _time_into_row(partial(benchmark.time_kernel, candidate, workload, arrays), row)
            if seconds < best_seconds:
                best = candidate
                best_seconds = seconds
            yield row

    assert best.tuning is not None
    runs = ((70, 300 if setup.tiny else 3000), (1, 200))
    case = Case(runs, group=config.heads // config.kv_heads, kv_heads=1, head_dim=config.head_dim, page_size=64)
    repeats = 0 if setup.tiny else 5
    checks = [_check_op(replace(best, most_splits=2), op, case, repeats) for op in ("attention", "importance")]
    should_save = all(row["ok"] for row in checks) and setup.conforms.get(backend, False) and not setup.tiny
    if should_save:
        card, _ = choice.this_card()
        tuning.save(card, backend, "bfloat16", config.head_dim, best.tuning)
    yield from checks
    yield {
        "winners": {kernel: asdict(tiling) for kernel, tiling in best.tuning._asdict().items()},
        "saved": str(tuning.user_table()) if should_save else False,
    }


def time_kernels(setup: Setup) -> Iterator[Row]:
    """Time each workload on each back end, beside its fastest baseline and the card's roofline."""
    peak_flops, bandwidth = benchmark.measure_roofline(128 if setup.tiny else 8192)
    yield {"ceiling_tflops": peak_flops / 1e12, "ceiling_tb_per_s": bandwidth / 1e12}
    workloads = setup.workloads()
    arrays = {name: workload.make_arrays() for name, workload in workloads.items()}

    baseline_seconds = dict.fromkeys(workloads, math.inf)
    for name, workload in workloads.items():
        baselines = ["xla"] if setup.tiny else BASELINES[name]
        for baseline in baselines:
            if name == "importance":
                measure = partial(benchmark.time_kernel, Kernels(), workload, arrays[name])
            else:
                measure = partial(benchmark.time_jax_attention, baseline, workload, arrays[name])
            row: Row = {"workload": name, "by": baseline}
            baseline_seconds[name] = min(baseline_seconds[name], _time_into_row(measure, row))
            yield row

    for backend, (name, workload) in itertools.product(BACKENDS, workloads.items()):
        if setup.skip_reason(backend):
            continue
        row = {"workload": name, "by": backend}
        seconds = _time_into_row(partial(benchmark.time_kernel, setup.kernels(backend), workload, arrays[name]), row)
        figures = {
            "times_the_baseline": baseline_seconds[name] / seconds,
            "of_bandwidth": workload.bytes_moved / seconds / bandwidth,
            "of_roofline": max(workload.flops / peak_flops, workload.bytes_moved / bandwidth) / seconds,
        }
        measured = {key: value for key, value in figures.items() if 0 < value < math.inf}
        yield row | measured | {"ok": seconds < math.inf}


def _time_into_row(measure: Callable[[], float], row: Row) -> float:
    """Return the seconds that `measure` gives, and note them in `row`; or infinity, and note why it failed.

    A failure is expected at times: a tiling may not fit this card, and cuDNN refuses some shapes.
    """
    try:
        seconds = measure()
    except Exception as error:
        row["skipped"] = reason_of(error)
        return math.inf
    row["ms"] = seconds * 1e3
    return seconds


def reason_of(error: Exception) -> str:
    """Return an exception's type and the start of its message, on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
