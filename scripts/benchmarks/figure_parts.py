"""The measurements of `make figures`, in parts. Each runs in a process of its own, and returns what JSON can hold.

A part that yields lines has them in the form `what: result`.
"""

import os
import resource
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from jblend import Engine, sample_documents
from jblend.cli.options import EVERYDAY_MODEL, SMALL_MODEL
from jblend.cli.terminal import progress
from jblend.diagnostics import speed
from jblend.diagnostics.speed import Workload
from scripts.benchmarks import batching, finding, frameworks, peers, quantized, server, store, training

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
MODELS = {"SmolLM2-135M": SMALL_MODEL, "SmolLM2-360M": EVERYDAY_MODEL, "Granite 3.1 1B-A400M": GRANITE}
LONG_PROMPT = Workload(chunks=40, chunk_tokens=199, decode_tokens=1)


@dataclass(frozen=True)
class Options:
    """What all parts share."""

    repeats: int
    llama_server: str | None  # the path of llama.cpp's program


def beside_peers(model: str, options: Options) -> dict[str, Any]:
    """Time the first token and decoding, beside the other engines in float32."""
    llama_server = None if model == GRANITE else options.llama_server  # we write GGUF only for a plain Llama
    return peers.measure(model, Workload(), options.repeats, (), llama_server, compiled=False)._asdict()


def long_prompt(options: Options) -> Iterator[str]:
    """Time the first token of 8,008 tokens."""
    engine = Engine.from_pretrained(SMALL_MODEL, prefix_cache=False)
    cases = speed.engine_cases(engine, LONG_PROMPT, ratios=(0.15,), cold=False)
    full, blend = (timing["first_token"] for timing in speed.time_in_turns(cases, options.repeats).values())
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6  # Linux counts in KiB
    yield f"first token by full prefill: {full:.1f} s"
    yield f"first token at ratio 0.15: {blend:.2f} s, {full / blend:.1f} times as fast"
    yield f"peak resident memory, with every chunk cached: {peak_gb:.1f} GB"


def under_load(options: Options) -> Iterator[str]:
    for measure in (batching.decode, batching.throughput, batching.stall, batching.scheduler, batching.host):
        yield from measure(SMALL_MODEL)


def store_and_server(options: Options) -> Iterator[str]:
    for measure in (store.disk, store.indexing):
        with TemporaryDirectory(prefix="bench-store-", dir=".") as scratch:  # /tmp may be in memory
            yield from measure(store.Setup(SMALL_MODEL, Path(scratch), options.repeats, squad=None, questions=0))
    yield from server.latency(SMALL_MODEL)
    yield from finding.measure()


def through_frameworks(options: Options) -> Iterator[str]:
    """Time LangChain and LlamaIndex over the sample documents, each in a file of its own."""
    with TemporaryDirectory() as folder:
        for number, text in enumerate(sample_documents()):
            Path(folder, f"{number}.txt").write_text(text, "utf-8")
        yield from frameworks.compare(Path(folder), SMALL_MODEL, None, options.repeats, passage_tokens=2000)


def starting(options: Options) -> Iterator[str]:
    """Time a whole `jblend ask`, with an empty cache of executables and then with a full one."""
    from huggingface_hub.constants import HF_HOME

    with TemporaryDirectory() as folder:
        Path(folder, "ferry.txt").write_text("The ferry leaves at noon.")
        command = [sys.executable, "-m", "jblend", "ask", "--model", SMALL_MODEL, "--max-tokens=8", "-qWhen?"]
        environment = os.environ | {"XDG_CACHE_HOME": folder, "HF_HOME": HF_HOME}

        def run() -> speed.Timing:
            started = perf_counter()
            subprocess.run([*command, "ferry.txt"], cwd=folder, env=environment, capture_output=True, check=True)
            return {"seconds": perf_counter() - started}

        first = run()
        later = speed.time_in_turns({"later": run}, options.repeats)["later"]
    yield f"`jblend ask` over one short document, the first time: {first['seconds']:.0f} s"
    yield f"later times: {later['seconds']:.0f} s"


PARTS: dict[str, Callable[[Options], Any]] = {
    **{name: partial(beside_peers, model) for name, model in MODELS.items()},
    "long": long_prompt,
    "int8": lambda options: quantized.side_by_side(EVERYDAY_MODEL, Workload(), options.repeats, options.llama_server),
    "batching": under_load,
    "store": store_and_server,
    "frameworks": through_frameworks,
    "training": lambda options: training.measure(SMALL_MODEL, options.repeats),
    "starting": starting,
}


def run_part(name: str, options: Options) -> dict[str, Any] | list[str]:
    """Run one part to its end."""
    with progress():
        result = PARTS[name](options)
        return result if isinstance(result, dict) else list(result)
