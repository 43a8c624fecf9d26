"""The measurements behind the batching figures in docs/performance.md. Each yields lines to print."""

import json
import resource
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from statistics import mean, median, quantiles
from tempfile import TemporaryDirectory
from time import perf_counter, thread_time
from typing import Any

import numpy as np

from jblend.config.model import ModelConfig
from jblend.config.settings import Settings
from jblend.diagnostics import speed
from jblend.engine import Engine, Handle, in_order
from jblend.engine.startup import start
from jblend.messages.plan import Plan, PlanResult
from jblend.messages.request import Sampling
from jblend.model.checkpoint import Checkpoint
from jblend.selectors import FullPrefill
from jblend.selectors.named import DEFAULT_SELECTOR
from jblend.simulation.cost_model import Machine
from jblend.simulation.fit import fit_engine
from jblend.simulation.replay import index, replay
from jblend.simulation.sweep import simulated_engine
from jblend.simulation.traffic import Part, Traffic, Visit, at_rate

ANY_MACHINE = Machine(
    name="card", dtype="bfloat16", memory=2**37, flops=1e14, bandwidth=1e12, attention_flops=1e14,
    attention_bandwidth=1e12, storage_bandwidth=1e12, call_seconds=1e-4,
)  # fmt: skip


@cache
def _config(model: str) -> ModelConfig:
    return Checkpoint.open(model).config


def scheduler(model: str) -> Iterator[str]:
    """A whole `step`, selectors included, less the back end's `run`. About one 2,048-token blend starts in each.

    With the ledger on, the back end sweeps megabytes in every step, so the scheduler starts from cold CPU caches.
    """
    cases = {
        "256 running": (40_000, 4, False),
        "and 10,000 waiting": (40_000, 10_000, False),
        "a pool ten times larger": (400_000, 4, False),
        "256 running, with the ledger on": (40_000, 4, True),
    }
    with ExitStack() as stack:  # a process each, so that no case's objects crowd another's heap
        own = {name: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for name in cases}
        turns = [{name: own[name].submit(_turn, model, *cases[name]).result() for name in cases} for _ in range(24)]
    for name in cases:
        timed = [each for turn in turns[4:] for each in turn[name]]
        times, running = [each[0] * 1e3 for each in timed], mean(each[1] for each in timed)
        yield (
            f"{name}: mean {mean(times):.2f} ms, median {median(times):.2f}, 90th percentile "
            f"{quantiles(times, n=10)[-1]:.2f}; {running:.0f} requests in a step"
        )


def _turn(*case: Any) -> list[tuple[float, int]]:
    return list(islice(_steps(*case), 100))


@cache
def _steps(model: str, pages: int, waiting: int, ledger: bool) -> Iterator[tuple[float, int]]:
    visits = Traffic(requests=13_000, answer_tokens=[128, 384]).visits()
    settings = Settings(pages=pages, page_size=16, max_sequences=256, chunk_cache_bytes=2**34)
    engine = simulated_engine(_config(model), ANY_MACHINE, settings)
    index(engine, visits, DEFAULT_SELECTOR)
    if not ledger:
        seen = np.arange(4096, dtype=np.uint64)
        vars(engine._loop.backend)["ledger"].compute = lambda work: seen[: work.positions[-1] + 1]
    backend, queue, inside, batch = engine._loop.backend, enumerate(visits), 0.0, 0
    run = backend.run

    def timed(plan: Plan) -> PlanResult:
        nonlocal inside, batch
        started, result = perf_counter(), run(plan)
        batch = len(plan.requests)
        inside = perf_counter() - started
        return result

    vars(backend)["run"] = timed
    while True:
        for number, visit in islice(queue, 256 + waiting - len(engine._loop.state.open)):
            engine.submit(visit.prompt(number), Sampling(visit.answer))
        started = perf_counter()
        engine.step()
        yield perf_counter() - started - inside, batch


def host(model: str) -> Iterator[str]:
    """The CPU time of the engine's thread in a decode step of 64: the scheduler, the uploads and the launches.

    The engine has a GPU's form and sizes. Its model stands in for Llama-3.1-8B: it has the layers and the context,
    which the host's work depends on, and is otherwise so small that a CPU can play the device.
    """
    narrow = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    sizes = {"vocab_size": 1024, "num_hidden_layers": 32, "max_position_embeddings": 131072}
    with TemporaryDirectory() as folder:
        config = Path(folder, "config.json")
        config.write_text(json.dumps({"model_type": "llama"} | narrow | sizes))
        started = start(config, Settings("float32", "native", pages=1000, random_weights=True), emulate_gpu=True)
    engine = Engine(started.processors[0], started.loop)
    cases: dict[str, dict[str, Any]] = {"greedy": {}, "with a penalty": {"repetition_penalty": 1.1}}
    for name, options in cases.items():
        for number in range(64):
            engine.submit(Visit(0, 100 + number, 1).prompt(number), Sampling(230, ignore_eos=True, **options))
        times = []
        for _ in range(220):
            before = thread_time()
            engine.step()
            times.append((thread_time() - before) * 1e3)
        engine.run()
        yield f"{name}: median {median(times[20:]):.2f} ms, 90th percentile {quantiles(times[20:], n=10)[-1]:.2f}"


def memory(model: str) -> Iterator[str]:
    """Every request brings a document and a prefix that no other has, so both caches evict all the time."""
    settings = Settings(pages=200, page_size=16, chunk_cache_bytes=2**28, trace=100)
    engine = simulated_engine(_config(model), ANY_MACHINE, settings)

    def submissions() -> Iterator[tuple[int, Handle]]:
        for number in range(1, 100_001):
            documents = [Part(f"old {number % 50}", 40), Part(f"new {number}", 30)]
            prompt = Visit(0, 8, 1, documents, Part(str(number), 20)).prompt(number)
            yield number, engine.submit(prompt, Sampling(1 + number % 18))

    for number, _ in in_order(engine, submissions()):
        if number % 10_000 == 0:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            held = f"peak resident memory {peak:.1f} MiB, {sys.getallocatedblocks():,} blocks of Python's heap"
            yield f"{number:,} requests, {engine.stats.prefix_evictions:,} pages evicted: {held}"


def decode(model: str) -> Iterator[str]:
    """Sixteen questions of 24 tokens, each answered with 48, timed after their first tokens."""
    engine, prompts = Engine.from_pretrained(model), [Visit(0, 24, 1).prompt(number) for number in range(16)]

    def case(at_once: int) -> speed.Timing:
        seconds = 0.0
        for first in range(0, len(prompts), at_once):
            for prompt in prompts[first : first + at_once]:
                engine.submit(prompt, Sampling(49, ignore_eos=True))
            engine.step()
            started = perf_counter()
            engine.run()
            seconds += perf_counter() - started
        return {"rate": 48 * len(prompts) / seconds}

    alone, together = (
        each["rate"] for each in speed.alternate({"1": lambda: case(1), "16": lambda: case(16)}, 3).values()
    )
    yield f"tokens a second: {alone:.1f} one at a time, {together:.1f} with 16 at once; {together / alone:.2f} times"


def throughput(model: str) -> Iterator[str]:
    """Eight prompts of 2,048 tokens of the sample text at once, each answered with 8. Both have the prefix cache."""
    engine = Engine.from_pretrained(model)
    engine.warmup([DEFAULT_SELECTOR])
    full, blend = speed.alternate(speed.throughput_cases(engine, speed.Workload(decode_tokens=8), 8), 2).values()
    yield (
        f"requests a second: {full['rate']:.3f} by full prefill ({full['prefix_hit']:.0f} tokens of each from the "
        f"prefix cache), {blend['rate']:.3f} by blending; {blend['rate'] / full['rate']:.2f} times"
    )


def simulator(model: str) -> Iterator[str]:
    """Fit as `jblend bench --fit` does, then predict traffic of other shapes, at 60% of capacity and all at once."""
    engine = Engine.from_pretrained(model, prefix_cache=False)
    engine.warmup([DEFAULT_SELECTOR])
    machine, error = fit_engine(engine, speed.Workload(), 2)
    yield f"{machine}; error on its own samples {error:.0%}"
    lengths = {"document_tokens": [80, 260], "question_tokens": [10, 50], "answer_tokens": [4, 28]}
    visits = Traffic(requests=24, corpus=20, documents=6, prefix_tokens=50, **lengths).visits()  # type: ignore[arg-type]
    twin = simulated_engine(_config(model), machine, Settings(prefix_cache=False))
    for each in (engine, twin):
        index(each, visits, DEFAULT_SELECTOR)
    for name, selector, some in (("blending", DEFAULT_SELECTOR, visits), ("full prefill", FullPrefill(), visits[:12])):
        burst = [replace(each, arrival=0) for each in some]
        steady = at_rate(some, 0.6 * replay(twin, burst, selector).requests_per_second)
        for load, traffic in (("60% load", steady), ("all at once", burst)):
            real, predicted = (vars(replay(each, traffic, selector)) for each in (engine, twin))
            yield f"{name}, {load}: " + "; ".join(
                f"{key} {real[key]:.3f} real, {predicted[key]:.3f} simulated ({predicted[key] / real[key] - 1:+.0%})"
                for key in ("first_token_p50", "requests_per_second")
            )


PARTS = {each.__name__: each for each in (memory, scheduler, host, decode, throughput, simulator)}
