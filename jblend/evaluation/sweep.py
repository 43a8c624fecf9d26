"""Run a sweep, or the part of it that its file lacks."""

import gc
import json
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from time import perf_counter
from typing import Any

from jblend import errors
from jblend.engine.startup import start
from jblend.errors import JblendError
from jblend.evaluation import rows
from jblend.evaluation.configuration import Source, Sweep, read_sweep
from jblend.evaluation.measure import Bench
from jblend.evaluation.rows import Row

log = logging.getLogger(__name__)
# No row depends on the values of these settings.
CAPACITIES = (
    "chunk_cache_bytes", "host_cache_bytes", "store", "store_bytes", "store_deadline", "compilation_cache", "trace",
    "preamble", "profile",
)  # fmt: skip


def evaluate(config: Source, output: str | os.PathLike[str] | None = None, *, shard: str | None = None) -> list[Row]:
    """Run the sweep that a TOML file or a dict describes, and return a row for each example.

    Rows are appended to `output` as they come, and those that it holds are not run again. `shard` is as in "2/4".
    """
    (mine, shards), sweep = errors.parse_shard(shard), read_sweep(config)
    if output is not None and not isinstance(output, str | os.PathLike):
        raise errors.invalid_value("output", "a path", output)
    with rows.appending(None if output is None else Path(output)) as (old, append):
        found = {rows.key(row): row for row in old}
        for model, task, _ in found:
            if model not in sweep.models or task not in [each.name for each in sweep.tasks]:
                raise _mixed(output, f"it has {model} on {task}, which this configuration has not")
        everything = [(task.name, index) for task in sweep.tasks for index in range(len(task.chosen))]
        wanted = [(model, *each) for model in sweep.models for each in everything[(mine - 1) % shards :: shards]]
        for model in sweep.models:
            _check(output, old, model, _settings(sweep))  # before any model takes its time to load
        for model in sweep.models:
            missing = [each[1:] for each in wanted if each[0] == model and each not in found]
            for row in _run(sweep, model, missing, lambda now: _check(output, old, model, now)):  # noqa: B023
                append(row)
                found[rows.key(row)] = row
            gc.collect()  # the next model needs this one's memory
    return [found[each] for each in wanted]


def _run(
    sweep: Sweep, model: str, missing: list[tuple[str, int]], check: Callable[[dict[str, Any]], None]
) -> Iterator[Row]:
    """The model loads even if nothing is missing, since its weights or profile may have changed."""
    preambles = dict.fromkeys(each.preamble for each in sweep.methods[1:])
    started = start(sweep.models[model], sweep.settings, list(preambles))
    processors, loop = started.processors, started.loop
    if processors[0].tokenizer is None:
        raise JblendError(f"{model} has no tokenizer.json, and tasks are text")
    bench = Bench({None: processors[0]} | dict(zip(preambles, processors, strict=True)), loop)
    for method in sweep.methods:
        with errors.prefixed(method.label):
            processors[0].probed_layers(method.selector), processors[0].needs_drift(method.selector)
    loaded = {"model": processors[0].model_key.hex()[:16], "profile": started.profile.fingerprint}
    check(settings := {name: each | loaded for name, each in _settings(sweep).items()})
    tasks, began, failed = {each.name: each for each in sweep.tasks}, perf_counter(), 0
    for done, (name, index) in enumerate(missing, 1):
        measured = bench.measure(tasks[name], index, sweep.methods, timed=index < sweep.timed)
        row = {"version": rows.VERSION, "model": model, "task": name, "index": index} | measured
        yield row | {"device": str(loop.backend), "settings": settings[name]}
        if errs := [each for each in measured["results"] if each["error"]]:
            failed += 1
            log.warning("%s, example %d, %s: %s", name, index, errs[0]["selector"], errs[0]["error"])
        left = timedelta(seconds=round((perf_counter() - began) / done * (len(missing) - done)))
        log.info(
            "%s, %s: %d of %d done, %d with failures, about %s left", model, name, done, len(missing), failed, left
        )


def _settings(sweep: Sweep) -> dict[str, Any]:
    """For each task, as they read back from JSON."""
    engine = {name: value for name, value in asdict(sweep.settings).items() if name not in CAPACITIES}
    if engine["max_model_len"] is None:  # so that rows from before that setting still match
        del engine["max_model_len"]
    shared = {"methods": [each.settings() for each in sweep.methods], "engine": engine, "timed": sweep.timed}
    return json.loads(json.dumps({task.name: {"task": task.settings()} | shared for task in sweep.tasks}))


def _check(output: object, old: list[Row], model: str, settings: dict[str, Any]) -> None:
    for task, before in {row["task"]: row["settings"] for row in old if row["model"] == model}.items():
        if change := rows.changed({name: before.get(name) for name in settings[task]}, settings[task]):
            raise _mixed(output, f"for {task}, {change}")


def _mixed(output: object, change: str) -> JblendError:
    return JblendError(f"{output} holds rows of other settings: {change}; write to another file")
