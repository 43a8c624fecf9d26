"""`jblend bench`: time an engine, or fit the simulator's cost model to it."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from jblend import Engine
from jblend.cli import options
from jblend.cli.terminal import show
from jblend.diagnostics import speed
from jblend.host import files


def bench(
    model: options.Model = options.SMALL_MODEL,
    random_weights: Annotated[
        bool, Option("--random-weights", help="Read only the config, which may be a file.")
    ] = False,
    random_ids: Annotated[
        bool, Option("--random-ids", help="Not the sample text: the worst case for a blend.")
    ] = False,
    chunks: Annotated[int, Option(help="Documents in a prompt.")] = 10,
    chunk_tokens: Annotated[int, Option(help="Tokens in a document.")] = 200,
    decode_tokens: Annotated[int, Option(help="Tokens to time after the first.")] = 32,
    ratio: Annotated[list[float] | None, Option(help="Repeat it for several. By default 0.15 and 0.5.")] = None,
    beside: Annotated[list[str] | None, Option(help="Another selector to time, at the first ratio.")] = None,
    cold: Annotated[bool, Option(help="Also time a blend with nothing cached.")] = True,
    repeats: Annotated[int, Option(help="Rounds to take the median of.")] = 3,
    dtype: options.Dtype = None,
    fit: Annotated[Path | None, Option(help="Fit the simulator to this machine instead, and write that JSON.")] = None,
    setting: options.Settings = None,
    as_json: options.Json = False,
) -> None:
    """Time the first token by phase, and decoding."""
    workload = speed.Workload(
        chunks, chunk_tokens, decode_tokens=decode_tokens, random_ids=random_ids or random_weights
    )
    settings: dict[str, Any] = {"dtype": dtype, "random_weights": random_weights}
    settings |= options.settings(setting) | {"prefix_cache": False}
    engine = Engine.from_pretrained(model, **settings)
    if fit:
        _fit_machine(engine, workload, repeats, fit, as_json)
        return
    cases = speed.engine_cases(engine, workload, ratios=ratio or (0.15, 0.5), cold=cold, other_selectors=beside or ())
    timings = speed.time_in_turns(cases, repeats)
    if as_json:
        head = {"version": 1, "model": model, "engine": repr(engine), "workload": asdict(workload), "repeats": repeats}
        show(json.dumps(head | {"seconds": timings}))
    else:
        show(f"{model}: {engine}", f"{workload.prompt_tokens:,} prompt tokens, {chunks} chunks of {chunk_tokens:,}\n")
        show(speed.phase_table(timings))


def _fit_machine(engine: Engine, workload: speed.Workload, repeats: int, path: Path, as_json: bool) -> None:
    """Fit the simulator's rates to this engine, print them, and write them as a file for `jblend simulate`."""
    from jblend.simulation.fit import fit_engine  # loads scipy

    machine, error = fit_engine(engine, workload, repeats)
    text = json.dumps({"version": 1} | asdict(machine), indent=2)
    show(text)
    with files.writing(path) as file:
        print(text, file=file)
    if not as_json:
        show(f"Wrote {path}. Over what it timed, the fit is off by {error:.0%} on average.")
