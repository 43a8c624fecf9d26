"""Fit the simulator's machine to the one that an engine runs on."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares

from jblend import errors
from jblend.backends.calls import Bucketing
from jblend.diagnostics.speed import Workload
from jblend.engine import Engine
from jblend.errors import JblendError
from jblend.messages.plan import Plan, PlanResult
from jblend.messages.request import Sampling
from jblend.selectors import FullPrefill
from jblend.selectors.named import selector_by_name
from jblend.simulation.cost_model import RATES, CallCost, CostCounter, Machine

log = logging.getLogger(__name__)

FITTED_FIELDS = (*RATES, "call_seconds", "sharpness")
MAX_LOG_DISTANCE = 9  # between a fitted rate or `call_seconds` and its first guess, in natural logarithms
MAX_FITTED_SHARPNESS = 16


class TimedPhase(NamedTuple):
    """The calls of one phase of one iteration, and the time that they took together."""

    costs: list[CallCost]
    seconds: float


class Fit(NamedTuple):
    """A fitted machine, and how well it explains what was timed."""

    machine: Machine
    error: float  # the sum of its absolute errors, as a share of the time measured


def fit_engine(engine: Engine, workload: Workload, repeats: int) -> Fit:
    """Time a spread of batches `repeats` times, after one round that warms up, and fit a machine to them."""
    weights = engine.info.model.norm  # any array of the model tells its device and dtype
    device, *other_devices = weights.devices()
    if other_devices:
        raise JblendError("the simulator models one device, so fit it without tensor_parallel")
    memory = None if device.platform == "cpu" else device.memory_stats()["bytes_limit"]
    placeholders = dict.fromkeys(FITTED_FIELDS, 1.0)
    machine = Machine(name=device.device_kind, dtype=weights.dtype.name, memory=memory, **placeholders)

    run_round = _make_round(engine, workload)
    errors.require_int("repeats", repeats, 1)
    log.info("warming up")
    run_round()
    with _recording_phases(engine, machine) as phases:
        for round_number in range(1, repeats + 1):
            log.info(f"fitting, round {round_number} of {repeats}")
            run_round()
    return fit_machine(machine, phases)


def fit_machine(machine: Machine, phases: list[TimedPhase]) -> Fit:
    """Replace the machine's `FITTED_FIELDS` by least squares on relative errors. A long phase counts for more."""
    measured = np.array([phase.seconds for phase in phases])
    totals = np.array([np.sum(phase.costs, 0) for phase in phases])  # [phases, rates]: operations or bytes
    # No rate can be below the best that was seen with the whole time charged to it.
    lowest_rates = np.maximum((totals / measured[:, None]).max(0), 1)
    # The search is over the fields' logarithms, since their sizes lie many powers of ten apart.
    first_guess = np.log([*(1.5 * lowest_rates), measured.min() / 100, 2])
    lower_bounds = np.append(first_guess[:-1] - MAX_LOG_DISTANCE, np.log(1))
    upper_bounds = np.append(first_guess[:-1] + MAX_LOG_DISTANCE, np.log(MAX_FITTED_SHARPNESS))

    def machine_from(logs: np.ndarray) -> Machine:
        values: dict[str, Any] = dict(zip(FITTED_FIELDS, np.exp(logs).tolist(), strict=True))
        return replace(machine, **values)

    def predict(candidate: Machine) -> np.ndarray:
        return np.array([sum(map(candidate.seconds, phase.costs)) for phase in phases])

    def residuals(logs: np.ndarray) -> np.ndarray:
        weighted_errors = np.log(predict(machine_from(logs)) / measured) * np.sqrt(measured / measured.sum())
        weak_pull = (logs - first_guess) / 300  # it settles a rate that never was the bottleneck
        return np.append(weighted_errors, weak_pull)

    best = machine_from(least_squares(residuals, first_guess, bounds=(lower_bounds, upper_bounds)).x)
    return Fit(best, error=float(np.abs(predict(best) - measured).sum() / measured.sum()))


def _make_round(engine: Engine, workload: Workload) -> Callable[[], None]:
    """Return a function that runs short and long prefills, blends, an encoding, and decodes in batches of all sizes."""
    long_prompts = workload.prompts(engine)
    uncached_prompts = replace(workload, chunks=1).prompts(engine, same_chunks=False)
    short_workload = Workload(chunks=1, chunk_tokens=8, prefix_tokens=1, question_tokens=7, random_ids=True)
    short_prompts = short_workload.prompts(engine, same_chunks=False)
    max_sequences = engine.input_processor.limits.max_sequences

    def run_round() -> None:
        engine.generate(next(long_prompts), Sampling(6, ignore_eos=True), FullPrefill())
        engine.generate(next(long_prompts), Sampling(1, ignore_eos=True), selector_by_name("default", 0.4))
        engine.generate([next(long_prompts) for _ in range(4)], Sampling(10, ignore_eos=True))
        engine.generate(next(uncached_prompts), Sampling(1, ignore_eos=True))
        for number in range(max_sequences):  # answers of many lengths, so that a full batch shrinks step by step
            answer_tokens = 3 + number * 16 // max_sequences
            engine.submit(next(short_prompts), Sampling(answer_tokens, ignore_eos=True), FullPrefill())
        engine.run()

    return run_round


@contextmanager
def _recording_phases(engine: Engine, machine: Machine) -> Iterator[list[TimedPhase]]:
    """Yield a list that gains each phase that the engine runs inside the block, except in iterations that compile."""
    processor = engine.input_processor
    cost_counter = CostCounter(processor.config, machine, Bucketing(processor.limits))
    phases: list[TimedPhase] = []
    earlier_compiles = engine.stats.compiles

    def record(plan: Plan, result: PlanResult) -> None:
        nonlocal earlier_compiles
        compiles = engine.stats.compiles
        # On a busy host, the thread that notes a phase's end may wake so late that the next phase gets no time.
        if compiles == earlier_compiles and all(result.seconds.values()):
            for phase, costs in cost_counter.costs_by_phase(plan).items():
                phases.append(TimedPhase(costs, result.seconds[phase]))
        earlier_compiles = compiles

    with engine.observing(record):
        yield phases
