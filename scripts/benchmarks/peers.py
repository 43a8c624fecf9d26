"""Compare jblend with other engines in one run, in which each takes its turn at the same prompts on the same cores."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import repeat
from math import inf
from typing import Any, NamedTuple

import jax
from rich.console import RenderableType
from rich.table import Table

from jblend.diagnostics import speed
from jblend.diagnostics.speed import FULL_PREFILL, Case, Timing, Workload
from jblend.engine import Engine
from jblend.errors import JblendError
from jblend.messages.request import Sampling
from jblend.model.checkpoint import Checkpoint
from jblend.selectors import FullPrefill
from scripts.benchmarks import llama_cpp
from scripts.benchmarks.ceilings import ceiling_case

CEILING = "ceiling"


class Comparison(NamedTuple):
    """What one run measured. Both kinds of timing are by the case's name."""

    engine: str  # as it prints
    ours: dict[str, Timing]  # full prefill and the blends, in float32
    others: dict[str, Timing]  # the peers, the ceiling, and jblend in other types
    weight_bytes: int
    logprob_gap: float  # the largest difference from transformers in float32


def usable_cores() -> int:
    """Return how many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def compare(
    model: str, workload: Workload, repeats: int, half_dtypes: Sequence[str], llama_server: str | None, compiled: bool
) -> Iterator[RenderableType]:
    """Run `measure`, and yield the report's lines and tables."""
    run = measure(model, workload, repeats, half_dtypes, llama_server, compiled)
    ceiling = run.others[CEILING]
    gap = f"log-probabilities within {run.logprob_gap:.1e} of transformers' in float32"
    yield f"{model}: {run.engine}; {workload.prompt_tokens:,} prompt tokens, {usable_cores()} threads"
    yield f"weights: {run.weight_bytes / 1e6:,.0f} MB; {gap}"
    yield f"ceilings in float32: {ceiling['flops'] / 1e9:.0f} GFLOP/s, {ceiling['bandwidth'] / 1e9:.1f} GB/s\n"
    yield rate_table({"jblend float32": run.ours[FULL_PREFILL]} | run.others, workload.prompt_tokens)
    yield ""
    yield speed.phase_table(run.ours)
    yield from speedup_lines(run.ours, run.others)


def measure(
    model: str, workload: Workload, repeats: int, half_dtypes: Sequence[str], llama_server: str | None, compiled: bool
) -> Comparison:
    """Time every engine in float32 and in `half_dtypes`.

    `llama_server` is the path of llama.cpp's program, or None to leave it out. `compiled` adds `torch.compile`.
    """
    import torch
    from transformers import AutoModelForCausalLM

    if jax.default_backend() != "cpu":
        raise JblendError("this compares engines on a CPU; set JAX_PLATFORMS=cpu, or run scripts/gpu_check.py")
    threads = usable_cores()
    torch.set_num_threads(threads)
    engine = Engine.from_pretrained(model, dtype="float32", prefix_cache=False)
    checkpoint = Checkpoint.open(model)
    weights = engine.info.model
    tokens = workload.prompt_tokens
    context = tokens + workload.decode_tokens + 2

    ours = speed.engine_cases(engine, workload, ratios=(0.15, 0.05, 0.5), cold=True, other_selectors=["qcfuse"])
    itemsize = jax.tree.leaves(weights.embedding)[0].itemsize
    others: dict[str, Case] = {CEILING: ceiling_case(checkpoint.config, tokens, itemsize)}
    with ExitStack() as stack:
        for dtype in ("float32", *half_dtypes):
            if dtype != "float32":
                half_engine = Engine.from_pretrained(model, dtype=dtype, prefix_cache=False)
                others[f"jblend {dtype}"] = speed.engine_cases(half_engine, workload, (), cold=False)[FULL_PREFILL]
            peer = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype), attn_implementation="sdpa")
            others[f"transformers {dtype}"] = speed.transformers_case(peer, engine, workload)
            if dtype == "float32":
                gap = _logprob_gap(peer, engine, workload)
            if compiled:
                others[f"torch.compile {dtype}"] = speed.transformers_case(peer, engine, workload, compiled=True)
            if not llama_server:
                continue
            for flash in (True, False):
                server = llama_cpp.running(llama_server, checkpoint, dtype, threads, context, flash)
                complete = stack.enter_context(server)
                if dtype == "float32":
                    _require_the_same_model(complete, engine, workload)
                others[f"llama.cpp -fa {flash:d} {dtype}"] = llama_case(complete, engine, workload, time_prefill=flash)
        timings = speed.time_in_turns(others | ours, repeats)

    return Comparison(
        engine=repr(engine),
        ours={name: timings[name] for name in ours},
        others={name: timings[name] for name in others},
        weight_bytes=sum(array.nbytes for array in jax.tree.leaves(weights)),
        logprob_gap=gap,
    )


def rate_table(timings: Mapping[str, Timing], prompt_tokens: int) -> Table:
    """Tabulate each engine's tokens a second, and its multiples of the best peer's and of the ceiling's."""
    baselines = [*_peer_groups(timings).values(), [CEILING]]
    table = Table("tokens/s", box=None, pad_edge=False)
    for stage in ("prefill", "decode"):
        for column in (stage, "x float32", "x any", "x ceiling"):
            table.add_column(column, justify="right")
    for name, timing in timings.items():
        cells = []
        for key, tokens in (("first_token", prompt_tokens), ("decode", 1)):
            seconds = timing.get(key)
            if seconds:
                cells.append(f"{tokens / seconds:,.1f}")
                cells += [f"{_shortest(timings, names, key) / seconds:.2f}" for names in baselines]
            else:
                cells += [""] * 4
        table.add_row(name, *cells)
    return table


def speedup_lines(ours: Mapping[str, Timing], others: Mapping[str, Timing]) -> Iterator[str]:
    """Say how many times sooner each of our cases has its first token than the best peer among `others`."""
    for group, names in _peer_groups(others).items():
        best = _shortest(others, names, "first_token")
        speedups = ", ".join(f"{name}: {best / timing['first_token']:.2f}" for name, timing in ours.items())
        yield f"times sooner than the best peer {group}: {speedups}"


def _peer_groups(names: Iterable[str]) -> dict[str, list[str]]:
    """Return the names of the other engines' cases: those in float32, and all."""
    peers = [name for name in names if name != CEILING and not name.startswith("jblend")]
    return {"in float32": [name for name in peers if name.endswith(" float32")], "in any type": peers}


def _shortest(timings: Mapping[str, Timing], names: Iterable[str], key: str) -> float:
    return min(timings[name].get(key, inf) for name in names)


def _logprob_gap(peer: Any, engine: Engine, workload: Workload) -> float:
    """Return the largest difference from transformers in any next token's log-probability, after a whole prompt."""
    import torch

    prompt = next(workload.prompts(engine))
    with torch.inference_mode():
        peer_logprobs = peer(torch.tensor([prompt.ids]), logits_to_keep=1).logits[0].log_softmax(-1).numpy()
    return float(abs(engine.score(prompt, [0], FullPrefill()) - peer_logprobs).max())


def llama_case(complete: llama_cpp.Complete, engine: Engine, workload: Workload, time_prefill: bool) -> Case:
    """Return a case for llama.cpp. Without `time_prefill` it always decodes from one prompt, which the server keeps."""
    prompts = workload.prompts(engine) if time_prefill else repeat(next(workload.prompts(engine)))

    def run() -> Timing:
        reported = complete(next(prompts).ids, 1 + workload.decode_tokens, reuse=not time_prefill)["timings"]
        assert reported["predicted_n"] == 1 + workload.decode_tokens
        timing = {"decode": reported["predicted_ms"] / 1e3 / workload.decode_tokens}
        if time_prefill:
            assert reported["prompt_n"] == workload.prompt_tokens
            timing["first_token"] = reported["prompt_ms"] / 1e3
        return timing

    return run


def _require_the_same_model(complete: llama_cpp.Complete, engine: Engine, workload: Workload) -> None:
    """Raise unless llama.cpp's greedy answer is ours, since a mistake in the GGUF would go unseen in a time."""
    prompt = next(replace(workload, chunks=1, random_ids=False).prompts(engine))
    expected = engine.generate(prompt, Sampling(6), FullPrefill()).token_ids[:-1]  # less any EOS, which it bans
    if complete(prompt.ids, 5)["tokens"][: len(expected)] != expected:
        raise JblendError("llama.cpp answers otherwise than jblend, so its GGUF is not the same model")
