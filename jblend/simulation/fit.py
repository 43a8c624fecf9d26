"""Fit the simulator's machine to the one that an engine runs on."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from jblend import errors
from jblend.backends.calls import Calls
from jblend.backends.device import DeviceBackend
from jblend.diagnostics.speed import Workload
from jblend.engine import Engine
from jblend.errors import JblendError
from jblend.messages.plan import Plan, PlanResult
from jblend.messages.request import Sampling
from jblend.selectors import FullPrefill
from jblend.selectors.named import selector_by_name
from jblend.simulation.cost_model import Load, Loads, Machine

log = logging.getLogger(__name__)

Sample = tuple[list[Load], float]  # the calls of one phase of one iteration, and the seconds that they took
RATES = ("flops", "bandwidth", "attention_flops", "attention_bandwidth", "storage_bandwidth")


def fit_engine(engine: Engine, workload: Workload, repeats: int) -> tuple[Machine, float]:
    """Time a spread of batches, and fit. Also returns the mean error of the fit, as a share of the time measured."""
    backend, processor = engine._loop.backend, engine.input_processor
    assert isinstance(backend, DeviceBackend)
    norm = backend.runner.model.norm
    device, *others = norm.devices()
    if others:
        raise JblendError("the simulator models one device, so fit it without tensor_parallel")
    memory = None if device.platform == "cpu" else device.memory_stats()["bytes_limit"]
    loads = Loads(
        processor.config, norm.dtype.itemsize, memory is None, Calls(processor.limits), len(processor.instruction)
    )
    with _recording(backend, loads) as samples:
        exercise = _exercise(engine, workload, processor.limits.max_sequences)
        for number in range(errors.require_int("repeats", repeats, 1) + 1):
            log.info(f"fitting, round {number} of {repeats}" if number else "warming up")
            if number == 1:
                samples.clear()
            exercise()
    unfitted = dict.fromkeys((*RATES, "call_seconds"), 1.0)
    return fit(Machine(name=device.device_kind, dtype=norm.dtype.name, memory=memory, **unfitted), samples)


def fit(machine: Machine, samples: list[Sample]) -> tuple[Machine, float]:
    """Least squares on relative errors, a long phase counting for more than a short one."""
    measured = np.array([seconds for _, seconds in samples])
    amounts = np.array([np.sum(calls, 0) for calls, _ in samples])
    # No rate can be below the best that was seen with the whole time charged to it.
    least = np.maximum((amounts / measured[:, None]).max(0), 1)
    start = np.log([*(1.5 * least), measured.min() / 100, 2])
    names = (*RATES, "call_seconds", "sharpness")
    predict = lambda machine: np.array([sum(map(machine.seconds, calls)) for calls, _ in samples])

    def trial(logs: np.ndarray) -> Machine:
        values: dict[str, Any] = dict(zip(names, np.exp(logs).tolist(), strict=True))
        return replace(machine, **values)

    def residuals(logs: np.ndarray) -> np.ndarray:
        # The weak pull to the start settles a rate that never was the limit.
        return np.append(
            np.log(predict(trial(logs)) / measured) * np.sqrt(measured / measured.sum()), (logs - start) / 300
        )

    bounds = np.append(start[:-1] - 9, 0), np.append(start[:-1] + 9, np.log(16))
    best = trial(least_squares(residuals, start, bounds=bounds).x)
    return best, float(np.abs(predict(best) - measured).sum() / measured.sum())


def _exercise(engine: Engine, workload: Workload, most: int) -> Callable[[], None]:
    """Short and long prefills, decodes from one to a full batch, shallow and deep, blends, and encoding."""
    cached, cold = workload.prompts(engine), replace(workload, chunks=1).prompts(engine, cached=False)
    short = Workload(1, 8, 1, 7, random_ids=True).prompts(engine, cached=False)
    answer = lambda tokens: Sampling(tokens, ignore_eos=True)

    def run() -> None:
        engine.generate(next(cached), answer(6), FullPrefill())
        engine.generate(next(cached), answer(1), selector_by_name("default", 0.4))
        engine.generate([next(cached) for _ in range(4)], answer(10))
        engine.generate(next(cold), answer(1))
        for number in range(most):
            engine.submit(next(short), answer(3 + number * 16 // most), FullPrefill())
        engine.run()

    return run


@contextmanager
def _recording(backend: DeviceBackend, loads: Loads) -> Iterator[list[Sample]]:
    """Note each phase that the back end runs, except in iterations that compiled."""
    samples: list[Sample] = []
    run = backend.run

    def noting(plan: Plan) -> PlanResult:
        compiles, result = backend.counts["compiles"], run(plan)
        if backend.counts["compiles"] == compiles:
            samples.extend((calls, result.seconds[phase]) for phase, calls in loads.of(plan).items())
        return result

    vars(backend)["run"] = noting
    try:
        yield samples
    finally:
        del vars(backend)["run"]
