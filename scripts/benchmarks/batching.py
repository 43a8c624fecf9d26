"""The measurements behind the batching figures in docs/performance.md. Each of `PARTS` yields lines to print."""

import json
import resource
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from statistics import mean, median, quantiles
from tempfile import TemporaryDirectory
from time import perf_counter, thread_time
from typing import Any, NamedTuple

import numpy as np

from jblend.config.model import ModelConfig
from jblend.config.settings import Settings
from jblend.diagnostics import speed
from jblend.engine import Engine, Handle, in_order
from jblend.messages.plan import Plan, PlanResult
from jblend.messages.request import Sampling
from jblend.model.checkpoint import Checkpoint
from jblend.selectors import FullPrefill, QCFuse, Selector
from jblend.selectors.named import DEFAULT_SELECTOR
from jblend.simulation.cost_model import Machine
from jblend.simulation.fit import fit_engine
from jblend.simulation.replay import index, replay
from jblend.simulation.sweep import simulated_engine
from jblend.simulation.traffic import Part, Traffic, Visit, at_rate
from jblend.text.prompt import Prompt

# A card with room for anything, for measurements that its speed does not enter.
ANY_MACHINE = Machine(
    name="card", dtype="bfloat16", memory=2**37, flops=1e14, bandwidth=1e12, attention_flops=1e14,
    attention_bandwidth=1e12, storage_bandwidth=1e12, call_seconds=1e-4,
)  # fmt: skip


class SchedulerCase(NamedTuple):
    """The load on a simulated engine that has 256 requests running."""

    pages: int = 40_000
    waiting: int = 4
    ledger: bool = False  # it sweeps megabytes in every step, so the scheduler then starts from cold CPU caches


class TimedStep(NamedTuple):
    """The scheduler's share of one step, and the size of its batch."""

    milliseconds: float
    requests: int


@cache
def _config(model: str) -> ModelConfig:
    return Checkpoint.open(model).config


def scheduler(model: str) -> Iterator[str]:
    """Time a whole `step`, selectors included, less the back end's `run`. About one 2,048-token blend starts a step."""
    cases = {
        "256 running": SchedulerCase(),
        "256 running and 10,000 waiting": SchedulerCase(waiting=10_000),
        "256 running in a pool ten times larger": SchedulerCase(pages=400_000),
        "256 running and the CPU's caches cold": SchedulerCase(ledger=True),
    }
    with ExitStack() as stack:  # a process each, so that no case's objects crowd another's heap
        processes = {name: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for name in cases}
        rounds = [
            {name: processes[name].submit(_next_100_steps, model, case).result() for name, case in cases.items()}
            for _ in range(24)
        ]
    for name in cases:
        steps = [step for one_round in rounds[4:] for step in one_round[name]]  # the first rounds fill the batch
        times = [step.milliseconds for step in steps]
        result = f"mean {mean(times):.2f} ms, 90th percentile {quantiles(times, n=10)[-1]:.2f}"
        batch = mean(step.requests for step in steps)
        yield f"the scheduler's part of a step, {name}: {result}; {batch:.0f} requests in a step"


def _next_100_steps(model: str, case: SchedulerCase) -> list[TimedStep]:
    return list(islice(_timed_steps(model, case), 100))


@cache
def _timed_steps(model: str, case: SchedulerCase) -> Iterator[TimedStep]:
    """Step a simulated engine without end. The generator is cached, so a process's next round goes on with it."""
    visits = Traffic(requests=13_000, answer_tokens=[128, 384]).visits()
    settings = Settings(pages=case.pages, page_size=16, max_sequences=256, chunk_cache_bytes=2**34)
    engine = simulated_engine(_config(model), ANY_MACHINE, settings)
    index(engine, visits, DEFAULT_SELECTOR)
    backend: Any = engine._loop.backend
    if not case.ledger:
        fixed_hashes = np.arange(4096, dtype=np.uint64)
        backend.ledger.compute = lambda work: fixed_hashes[: work.positions[-1] + 1]
    untimed_run = backend.run
    backend_seconds = 0.0
    batch_size = 0

    def timed_run(plan: Plan) -> PlanResult:
        nonlocal backend_seconds, batch_size
        started = perf_counter()
        result = untimed_run(plan)
        batch_size = len(plan.sequence_ids)
        backend_seconds = perf_counter() - started
        return result

    backend.run = timed_run
    unsent = enumerate(visits)
    while True:
        for number, visit in islice(unsent, 256 + case.waiting - len(engine._loop.state.open)):
            engine.submit(visit.prompt(number), Sampling(visit.answer))
        started = perf_counter()
        engine.step()
        yield TimedStep((perf_counter() - started - backend_seconds) * 1e3, batch_size)


def host(model: str) -> Iterator[str]:
    """Measure the CPU time of the engine's thread in a decode step of 64: the scheduler, uploads and launches.

    The engine has a GPU's form and sizes. `model` is unused: a stand-in has Llama-3.1-8B's layers and context,
    which the host's work depends on, and is otherwise so small that a CPU can play the device.
    """
    narrow = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    sizes = {"vocab_size": 1024, "num_hidden_layers": 32, "max_position_embeddings": 131072}
    settings = Settings(dtype="float32", attention="native", pages=1000, random_weights=True)
    with TemporaryDirectory() as folder:
        config = Path(folder, "config.json")
        config.write_text(json.dumps({"model_type": "llama"} | narrow | sizes))
        engine = Engine.from_settings(config, settings, emulate_gpu=True)
    cases: dict[str, dict[str, Any]] = {"greedy": {}, "with a penalty": {"repetition_penalty": 1.1}}
    for name, options in cases.items():
        for number in range(64):
            prompt = Visit(arrival=0, question=100 + number, answer=1).prompt(number)
            engine.submit(prompt, Sampling(230, ignore_eos=True, **options))
        times = []
        for _ in range(220):
            started = thread_time()
            engine.step()
            times.append((thread_time() - started) * 1e3)
        engine.run()
        decodes = times[20:]  # the first steps prefill and compile
        result = f"median {median(decodes):.2f} ms, 90th percentile {quantiles(decodes, n=10)[-1]:.2f}"
        yield f"the host's part of a GPU's decode step of 64, {name}: {result}"


def memory(model: str) -> Iterator[str]:
    """Watch for leaks over 100,000 requests. Each has a new document and prefix, so both caches evict all the time."""
    settings = Settings(pages=200, page_size=16, chunk_cache_bytes=2**28, trace=100)
    engine = simulated_engine(_config(model), ANY_MACHINE, settings)

    def submissions() -> Iterator[tuple[int, Handle]]:
        for number in range(1, 100_001):
            documents = [Part(f"old {number % 50}", 40), Part(f"new {number}", 30)]
            visit = Visit(arrival=0, question=8, answer=1, documents=documents, prefix=Part(str(number), 20))
            yield number, engine.submit(visit.prompt(number), Sampling(1 + number % 18))

    for number, _ in in_order(engine, submissions()):
        if number % 10_000 == 0:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            usage = f"peak resident memory {peak:.1f} MiB, {sys.getallocatedblocks():,} blocks of Python's heap"
            yield f"{number:,} requests, {engine.stats.prefix_evictions:,} pages evicted: {usage}"


def decode(model: str) -> Iterator[str]:
    """Time 48 tokens after the first, for sixteen questions of 24 tokens: one at a time, and as one batch."""
    engine = Engine.from_pretrained(model)
    prompts = [Visit(arrival=0, question=24, answer=1).prompt(number) for number in range(16)]

    def run(batch_size: int) -> speed.Timing:
        seconds = 0.0
        for first in range(0, len(prompts), batch_size):
            for prompt in prompts[first : first + batch_size]:
                engine.submit(prompt, Sampling(49, ignore_eos=True))
            engine.step()  # the prefill
            started = perf_counter()
            engine.run()
            seconds += perf_counter() - started
        return {"rate": 48 * len(prompts) / seconds}

    timings = speed.time_in_turns({"alone": lambda: run(1), "batched": lambda: run(16)}, repeats=3)
    alone = timings["alone"]["rate"]
    batched = timings["batched"]["rate"]
    result = f"{alone:.1f} tokens/s one at a time, {batched:.1f} all at once; {batched / alone:.1f} times"
    yield f"decoding 16 short prompts: {result}"


def throughput(model: str) -> Iterator[str]:
    """Time a batch of eight prompts of 2,048 tokens of the sample text, each answered with 8. Prefix caching is on."""
    engine = Engine.from_pretrained(model)
    engine.warmup([DEFAULT_SELECTOR])
    cases = speed.throughput_cases(engine, speed.Workload(decode_tokens=8), requests=8)
    full, blend = speed.time_in_turns(cases, repeats=2).values()
    yield (
        f"8 prompts at once, with answers of 8 tokens: {full['rate']:.2f} requests/s by full prefill "
        f"({full['prefix_hit']:.0f} tokens of each from the prefix cache), {blend['rate']:.2f} by blending; "
        f"{blend['rate'] / full['rate']:.1f} times"
    )


def stall(model: str) -> Iterator[str]:
    """Time the longest wait of a running answer for its next token, while a cold document of 2,048 tokens is served."""
    engine = Engine.from_pretrained(model, prefix_cache=False)
    random = np.random.default_rng(0)

    def run(selector: Selector) -> speed.Timing:
        running = engine.submit(Prompt.from_ids((), (), [1000]), Sampling(200, ignore_eos=True))
        engine.step()
        document = random.integers(1000, 9000, 2048).tolist()
        cold = engine.submit(Prompt.from_ids((), [document], range(1000, 1028)), Sampling(1), selector)
        (answer,) = running.partial_answers()
        token_times = {answer.token_count: perf_counter()}
        while not cold.finished:
            engine.step()
            token_times.setdefault(answer.token_count, perf_counter())
        engine.cancel(running)
        return {"wait": float(np.diff(list(token_times.values())).max())}

    selectors = {"full prefill": FullPrefill(), "default": DEFAULT_SELECTOR, "QCFuse": QCFuse()}
    timings = speed.time_in_turns({name: partial(run, selector) for name, selector in selectors.items()}, repeats=2)
    waits = ", ".join(f"{timing['wait']:.2f} s by {name}" for name, timing in timings.items())
    yield f"an answer's longest wait while another request brings a new document of 2,048 tokens: {waits}"


def simulator(model: str) -> Iterator[str]:
    """Fit as `jblend bench --fit` does, then predict traffic of other shapes, at 60% of capacity and all at once."""
    engine = Engine.from_pretrained(model, prefix_cache=False)
    engine.warmup([DEFAULT_SELECTOR])
    machine, error = fit_engine(engine, speed.Workload(), repeats=2)
    yield f"{machine}; error on its own samples {error:.0%}"
    lengths: dict[str, Any] = {"document_tokens": [80, 260], "question_tokens": [10, 50], "answer_tokens": [4, 28]}
    all_visits = Traffic(requests=24, corpus=20, documents=6, prefix_tokens=50, **lengths).visits()
    simulated = simulated_engine(_config(model), machine, Settings(prefix_cache=False))
    index(engine, all_visits, DEFAULT_SELECTOR)
    index(simulated, all_visits, DEFAULT_SELECTOR)
    methods = {"blending": (DEFAULT_SELECTOR, all_visits), "full prefill": (FullPrefill(), all_visits[:12])}
    for name, (selector, visits) in methods.items():
        burst = [replace(visit, arrival=0) for visit in visits]
        capacity = replay(simulated, burst, selector).requests_per_second
        for load, traffic in (("60% load", at_rate(visits, 0.6 * capacity)), ("all at once", burst)):
            real = vars(replay(engine, traffic, selector))
            predicted = vars(replay(simulated, traffic, selector))
            yield f"{name}, {load}: " + "; ".join(
                f"{key} {real[key]:.3f} real, {predicted[key]:.3f} simulated ({predicted[key] / real[key] - 1:+.0%})"
                for key in ("first_token_p50", "requests_per_second")
            )


PARTS = {part.__name__: part for part in (memory, scheduler, host, decode, throughput, stall, simulator)}
