"""The parts of the GPU check that run the whole engine, on random weights. Each yields rows of the check's report."""

import json
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from jblend.config.settings import Settings
from jblend.diagnostics import checking, speed
from jblend.diagnostics.gpu.parts import Row, Setup, reason_of
from jblend.engine import Engine
from jblend.host.files import read_json
from jblend.selectors import FullPrefill
from jblend.selectors.named import DEFAULT_SELECTOR

CHECKED_LAYERS = 4  # more would run the same code, and take longer to compile
GPU_PAGE_SIZE = 64


def correctness(backend: str, setup: Setup) -> Iterator[Row]:
    """Run `jblend check` with the kernels named `backend`, and compare a batch with its requests run alone."""
    reason = setup.skip_reason(backend)
    if reason:
        yield {"skipped": reason}
        return
    config = read_json(setup.config_file)
    config["num_hidden_layers"] = min(config["num_hidden_layers"], CHECKED_LAYERS)
    with TemporaryDirectory() as folder:
        path = Path(folder, "config.json")
        path.write_text(json.dumps(config))
        engine = _random_engine(path, setup, attention=backend, prefix_cache=False, pages=32 if setup.tiny else 1024)
    yield from map(_as_row, checking.check_model(engine))
    yield _as_row(checking.check_crowd(engine, count=3 if setup.tiny else 24, longest_chunk=20 if setup.tiny else 250))


def throughput(setup: Setup) -> Iterator[Row]:
    """Measure requests a second when many come at once: by blending and by full prefill, both with the prefix cache."""
    workload = _workload(setup)
    requests = 2 if setup.tiny else 16
    engine = _random_engine(setup.config_file, setup, pages=(requests + 1) * _pages_per_request(workload))
    yield {"engine": repr(engine), "requests": requests, "prompt_tokens": workload.prompt_tokens}
    if _kernels_failed(engine, setup):
        yield {"skipped": "its kernels failed their checks"}
        return
    if not setup.tiny:  # each round meets other buckets, so a first one does not compile them all
        started = perf_counter()
        engine.warmup([DEFAULT_SELECTOR, FullPrefill()])
        yield {"warm_up_s": perf_counter() - started, "executables": engine.stats.compiles}
    timings = speed.time_in_turns(speed.throughput_cases(engine, workload, requests), repeats=1 if setup.tiny else 3)
    baseline = timings[speed.FULL_PREFILL]["rate"]
    for name, timing in timings.items():
        yield {"case": name, "requests_per_s": timing["rate"], "times_as_many": timing["rate"] / baseline}


def end_to_end(setup: Setup) -> Iterator[Row]:
    """Time the first token over ten cached chunks, beside the faster of our full prefill and transformers'."""
    workload = _workload(setup)
    pages = 8 * _pages_per_request(workload)  # few, to leave transformers room
    engine = _random_engine(setup.config_file, setup, prefix_cache=False, pages=pages)
    yield {"engine": repr(engine), "prompt_tokens": workload.prompt_tokens}
    if _kernels_failed(engine, setup):
        yield {"skipped": "its kernels failed their checks"}
        return
    cases = speed.engine_cases(engine, workload, ratios=(0.05, 0.15, 0.5), cold=False)
    for name, case in cases.items():  # a first look, in case the time runs out
        case()  # this run compiles
        yield {"warmed_up": name, "first_token_ms": case()["first_token"] * 1e3}
    try:
        peer_case = speed.transformers_case(_random_transformers_model(setup), engine, workload)
        peer_case()
        cases["transformers"] = peer_case
    except Exception as error:
        yield {"case": "transformers", "skipped": reason_of(error)}
    timings = speed.time_in_turns(cases, repeats=1 if setup.tiny else 5)
    baseline = min(timings[name]["first_token"] for name in (speed.FULL_PREFILL, "transformers") if name in timings)
    for name, timing in timings.items():
        milliseconds = {f"{phase}_ms": seconds * 1e3 for phase, seconds in timing.items()}
        yield {"case": name, "times_sooner": baseline / timing["first_token"]} | milliseconds


def _as_row(finding: checking.Finding) -> Row:
    return finding._asdict() | {"ok": not finding.failed}


def _kernels_failed(engine: Engine, setup: Setup) -> bool:
    """Say whether the engine's kernels failed an earlier part. Kernels that no part has checked have not."""
    return setup.conforms.get(engine.info.model.kernels.name) is False


def _workload(setup: Setup) -> speed.Workload:
    if setup.tiny:
        return speed.Workload(chunks=10, chunk_tokens=8, decode_tokens=2, random_ids=True)
    return speed.Workload(chunks=10, chunk_tokens=1000, decode_tokens=32, random_ids=True)


def _pages_per_request(workload: speed.Workload) -> int:
    return workload.prompt_tokens // GPU_PAGE_SIZE + 2  # with the prompt's last, partial page and one for the answer


def _random_engine(config_file: Path, setup: Setup, **settings: Any) -> Engine:
    """Make an engine with random weights. It has no tokenizer, so plain ids stand in for the neutral preamble."""
    settings |= {"random_weights": True, "preamble": range(100, 124 if setup.tiny else 524)}
    if setup.tiny:  # an interpreter takes time for every slot of a batch, even an empty one
        settings |= {"max_sequences": 4, "max_batched_tokens": 128}
    return Engine.from_settings(config_file, Settings.parse(settings), emulate_gpu=setup.tiny)


def _random_transformers_model(setup: Setup) -> Any:
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    with torch.device("cpu" if setup.tiny else "cuda"):
        config = LlamaConfig.from_dict(read_json(setup.config_file))
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa").eval()
