"""The parts of the GPU check that run the whole engine, on random weights. Each yields rows, as in parts.py."""

import json
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from jblend.config.settings import Settings
from jblend.diagnostics import checking, speed
from jblend.diagnostics.gpu.parts import Row, Setup, reason_of
from jblend.engine import Engine
from jblend.engine.startup import Started, start
from jblend.host.files import read_json

CHECKED_LAYERS = 4  # more would run the same code, and take longer to compile


def correctness(backend: str, setup: Setup) -> Iterator[Row]:
    """`jblend check`, and a crowd against its solo runs, on the model's first layers."""
    if reason := setup.why_not(backend):
        yield {"skipped": reason}
        return
    config = read_json(setup.config_file)
    config["num_hidden_layers"] = min(config["num_hidden_layers"], CHECKED_LAYERS)
    with TemporaryDirectory() as folder:
        path = Path(folder, "config.json")
        path.write_text(json.dumps(config))
        started = _start(path, setup, attention=backend, prefix_cache=False, pages=32 if setup.tiny else 1024)
    as_row = lambda finding: finding._asdict() | {"ok": not finding.failed}
    yield from map(as_row, checking.check(started))
    yield as_row(checking.check_crowd(started, *((3, 20) if setup.tiny else (24, 250))))


def throughput(setup: Setup) -> Iterator[Row]:
    """Requests a second, when many come at once: by blending and by full prefill, both with the prefix cache."""
    workload, requests = _workload(setup), 2 if setup.tiny else 16
    started = _start(setup.config_file, setup, pages=(requests + 1) * (workload.tokens // 64 + 2))
    engine = Engine(started.processors[0], started.loop)
    yield {"engine": repr(engine), "requests": requests, "prompt_tokens": workload.tokens}
    if setup.conforms.get(started.runner.model.kernels.name) is False:
        yield {"skipped": "its kernels failed their checks"}
        return
    rates = speed.alternate(speed.throughput_cases(engine, workload, requests), 1 if setup.tiny else 2)
    for name, each in rates.items():
        yield {"case": name, "requests_per_s": each["rate"], "times_as_many": each["rate"] / rates[speed.FULL]["rate"]}


def end_to_end(setup: Setup) -> Iterator[Row]:
    """The first token over ten cached chunks, beside the faster of our full prefill and transformers'."""
    workload = _workload(setup)
    pages = 8 * (workload.tokens // 64 + 2)  # few, to leave transformers room
    started = _start(setup.config_file, setup, prefix_cache=False, pages=pages)
    engine = Engine(started.processors[0], started.loop)
    yield {"engine": repr(engine), "prompt_tokens": workload.tokens}
    if setup.conforms.get(started.runner.model.kernels.name) is False:
        yield {"skipped": "its kernels failed their checks"}
        return
    cases = speed.engine_cases(engine, workload, (0.05, 0.15, 0.5), cold=False)
    for name, case in cases.items():  # a first look, in case the time runs out
        yield {"warmed_up": name, "first_token_ms": [case() for _ in range(2)][-1]["first_token"] * 1e3}
    try:
        peer = speed.transformers_case(_random_peer(setup), engine, workload)
        peer()
        cases["transformers"] = peer
    except Exception as error:
        yield {"case": "transformers", "skipped": reason_of(error)}
    timings = speed.alternate(cases, 1 if setup.tiny else 5)
    full = min(timings[name]["first_token"] for name in (speed.FULL, "transformers") if name in timings)
    for name, timing in timings.items():
        yield {"case": name, "times_sooner": full / timing["first_token"]} | {
            f"{k}_ms": v * 1e3 for k, v in timing.items()
        }


def _random_peer(setup: Setup) -> Any:
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    with torch.device("cpu" if setup.tiny else "cuda"):
        config = LlamaConfig.from_dict(read_json(setup.config_file))
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa").eval()


def _workload(setup: Setup) -> speed.Workload:
    return speed.Workload(10, 8 if setup.tiny else 1000, decode_tokens=2 if setup.tiny else 32, random_ids=True)


def _start(config_file: Path, setup: Setup, **settings: Any) -> Started:
    """Random ids stand in for the neutral preamble's text."""
    settings |= {"random_weights": True, "preamble": range(100, 124 if setup.tiny else 524)}
    if setup.tiny:  # an interpreter takes time for every slot of a batch, even an empty one
        settings |= {"max_sequences": 4, "max_batched_tokens": 128}
    return start(config_file, Settings.parse(settings), emulate_gpu=setup.tiny)
