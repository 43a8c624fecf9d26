"""One run in which every engine takes its turn at the same prompts, on the same CPU cores."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import repeat
from math import inf
from typing import Any

import jax
from rich.console import RenderableType
from rich.table import Table

from jblend.config.settings import Settings
from jblend.diagnostics import speed
from jblend.diagnostics.speed import FULL, Case, Timing, Workload
from jblend.engine import Engine
from jblend.engine.startup import start
from jblend.errors import JblendError
from jblend.messages.request import Sampling
from jblend.model.checkpoint import Checkpoint
from jblend.selectors import FullPrefill
from scripts.benchmarks import llama_cpp
from scripts.benchmarks.ceilings import ceiling_case

CEILING = "ceiling"


def compare(
    model: str, workload: Workload, repeats: int, halves: Sequence[str], llama: str | None, compiles: bool
) -> Iterator[RenderableType]:
    """Every engine runs in float32 and in the 16-bit `halves`. `llama` is llama.cpp's server."""
    import torch
    from transformers import AutoModelForCausalLM

    if jax.default_backend() != "cpu":
        raise JblendError("this compares engines on a CPU; set JAX_PLATFORMS=cpu, or run scripts/gpu_check.py")
    threads = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    torch.set_num_threads(threads)
    load = lambda dtype: Engine.from_pretrained(model, dtype=dtype, prefix_cache=False)
    started, checkpoint = start(model, Settings("float32", prefix_cache=False)), Checkpoint.open(model)
    engine, weights = Engine(started.processors[0], started.loop), started.runner.model
    ours = speed.engine_cases(engine, workload, (0.15, 0.05, 0.5), cold=True, beside=["qcfuse"])
    others: dict[str, Case] = {CEILING: ceiling_case(checkpoint.config, workload.tokens, weights.embedding.itemsize)}
    with ExitStack() as stack:
        for dtype in ("float32", *halves):
            if dtype != "float32":
                others[f"jblend {dtype}"] = speed.engine_cases(load(dtype), workload, (), cold=False)[FULL]
            peer = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype), attn_implementation="sdpa")
            others[f"transformers {dtype}"] = speed.transformers_case(peer, engine, workload)
            if dtype == "float32":
                gap = _logprob_gap(peer, engine, workload)
            if compiles:
                others[f"torch.compile {dtype}"] = speed.transformers_case(peer, engine, workload, compiled=True)
            for flash in (True, False) if llama else ():
                context = workload.tokens + workload.decode_tokens + 2
                server = llama_cpp.running(str(llama), checkpoint, dtype, threads, context, flash)
                complete = stack.enter_context(server)
                if dtype == "float32":
                    _require_the_same_model(complete, engine, workload)
                others[f"llama.cpp -fa {flash:d} {dtype}"] = _llama_case(complete, engine, workload, prefills=flash)
        timings = speed.alternate(others | ours, repeats)
    ceiling = timings[CEILING]
    yield f"{model}: {engine}; {workload.tokens:,} prompt tokens, {threads} threads"
    held = sum(each.nbytes for each in jax.tree.leaves(weights))
    yield f"weights: {held / 1e6:,.0f} MB; log-probabilities within {gap:.1e} of transformers' in float32"
    yield f"ceilings in float32: {ceiling['flops'] / 1e9:.0f} GFLOP/s, {ceiling['bandwidth'] / 1e9:.1f} GB/s\n"
    yield table({"jblend float32": timings[FULL]} | {name: timings[name] for name in others}, workload.tokens)
    yield ""
    yield speed.table({name: timings[name] for name in ours})
    for names, kind in zip(_peers(others), ("in float32", "in any type"), strict=True):
        best = min(timings[name].get("first_token", inf) for name in names)
        sooner = ", ".join(f"{name}: {best / timings[name]['first_token']:.2f}" for name in ours)
        yield f"times sooner than the best peer {kind}: {sooner}"


def table(timings: Mapping[str, Timing], tokens: int) -> Table:
    """Each rate, and its multiple of the best peer's in float32, of the best peer's in any type, and of the ceiling."""
    rivals = *_peers(timings), [CEILING]
    shown = Table("tokens/s", box=None, pad_edge=False)
    for column in (each for kind in ("prefill", "decode") for each in (kind, "x float32", "x any", "x ceiling")):
        shown.add_column(column, justify="right")
    for name, timing in timings.items():
        cells = []
        for key, count in (("first_token", tokens), ("decode", 1)):
            best = (min(timings[each].get(key, inf) for each in names) for names in rivals)
            if seconds := timing.get(key):
                cells += [f"{count / seconds:,.1f}", *(f"{each / seconds:.2f}" for each in best)]
            else:
                cells += [""] * 4
        shown.add_row(name, *cells)
    return shown


def _peers(names: Iterable[str]) -> tuple[list[str], list[str]]:
    """The other engines: those in float32, and all."""
    peers = [name for name in names if name != CEILING and not name.startswith("jblend")]
    return [name for name in peers if name.endswith(" float32")], peers


def _logprob_gap(peer: Any, engine: Engine, workload: Workload) -> float:
    """The largest difference in any token's log-probability, after a whole prompt."""
    import torch

    prompt = next(workload.prompts(engine))
    with torch.inference_mode():
        theirs = peer(torch.tensor([prompt.ids]), logits_to_keep=1).logits[0].log_softmax(-1).numpy()
    return float(abs(engine.score(prompt, [0], FullPrefill()) - theirs).max())


def _llama_case(complete: llama_cpp.Complete, engine: Engine, workload: Workload, prefills: bool) -> Case:
    """Unless it `prefills`, it decodes from one prompt each time, which the server keeps."""
    prompts = workload.prompts(engine) if prefills else repeat(next(workload.prompts(engine)))

    def run() -> Timing:
        timed = complete(next(prompts).ids, 1 + workload.decode_tokens, reuse=not prefills)["timings"]
        assert timed["predicted_n"] == 1 + workload.decode_tokens
        assert timed["prompt_n"] == workload.tokens or not prefills
        decode = {"decode": timed["predicted_ms"] / 1e3 / workload.decode_tokens}
        return decode | ({"first_token": timed["prompt_ms"] / 1e3} if prefills else {})

    return run


def _require_the_same_model(complete: llama_cpp.Complete, engine: Engine, workload: Workload) -> None:
    """A mistake in the GGUF would go unseen in a time."""
    prompt = next(replace(workload, chunks=1, random_ids=False).prompts(engine))
    want = engine.generate(prompt, Sampling(6), FullPrefill()).token_ids[:-1]  # the last may be an EOS, which it bans
    if complete(prompt.ids, 5)["tokens"][: len(want)] != want:
        raise JblendError("llama.cpp answers otherwise than jblend, so its GGUF is not the same model")
