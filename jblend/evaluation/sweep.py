"""Run a sweep, or the part of it that its output file lacks."""

import gc
import json
import logging
import os
from collections.abc import Iterator
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from time import perf_counter
from typing import Any

from jblend import errors
from jblend.engine import Engine
from jblend.errors import JblendError
from jblend.evaluation.configuration import PathOrDict, Sweep, read_sweep
from jblend.evaluation.measure import Evaluator
from jblend.evaluation.rows import VERSION, Row, RowKey, RowsFile, describe_change, open_rows, row_key
from jblend.evaluation.tasks.answers import warn_of_cut_answers

log = logging.getLogger(__name__)

# The engine's settings that rows leave out. No result depends on the first seven, and a row records the last three in
# other ways: each method's preamble, and the fingerprints of the profile and of the weights.
UNRECORDED_SETTINGS = (
    "chunk_cache_bytes", "host_cache_bytes", "store", "store_bytes", "store_deadline", "compilation_cache", "trace",
    "preamble", "profile", "revision",
)  # fmt: skip


def evaluate(
    config: PathOrDict, output: str | os.PathLike[str] | None = None, *, shard: str | None = None
) -> list[Row]:
    """Measure selectors against full prefill, over every model, task, ratio and preamble of a configuration.

    Every sweep also runs three baselines: full prefill, no recompute, and random selection at each ratio.
    A request that fails is recorded in its row, and the sweep goes on.

    Args:
        config: A TOML or JSON file, or a dict. It needs `models` and `tasks`, and may have `selectors`, `ratios`,
            `preambles`, `timed` and `engine`; docs/evaluation.md describes them.
            In a dict, `selectors` may hold `Selector` objects, whose `ratio` the sweep sets.
        output: A JSON Lines file that rows are appended to as they come. Examples that it already holds are not run
            again, so the same call resumes a sweep. A file that was written with other settings is refused.
        shard: "i/n" runs only every nth example, from the ith. Give each shard an `output` of its own.

    Returns:
        A dict for each model and example, with `version`, `model`, `task`, `index`, `id`, `question`, `answers`,
        `prompt_tokens`, `device`, `settings` and `results`. That is a list with a dict for each method, full prefill
        first: its `selector`, `ratio`, `preamble`, `answer`, each metric, and `error`.

    Example:
        config = {
            "models": ["HuggingFaceTB/SmolLM2-135M-Instruct"],
            "selectors": ["default", "epic"],
            "tasks": [{"generator": "needles", "examples": 2}],
        }
        rows = evaluate(config, "rows.jsonl")
        print({result["selector"]: result["kl"] for result in rows[0]["results"]})
    """
    shard_number, shard_count = errors.parse_shard(shard)
    sweep = read_sweep(config)
    if output is not None and not isinstance(output, str | os.PathLike):
        raise errors.invalid_value("output", "a path", output)

    all_examples = [(task.name, index) for task in sweep.tasks for index in range(len(task.chosen))]
    shard_examples = all_examples[shard_number - 1 :: shard_count]
    wanted = [RowKey(model, task, index) for model in sweep.models for task, index in shard_examples]

    with open_rows(None if output is None else Path(output)) as file:
        rows = {row_key(row): row for row in file.earlier_rows}
        # Check what can be checked before any model takes its time to load.
        sweep = sweep.resuming(rows.values())
        for key in rows:
            if key.model not in sweep.models or key.task not in [task.name for task in sweep.tasks]:
                raise _other_settings(output, f"it has {key.model} on {key.task}, which this configuration has not")
        for model in sweep.models:
            _require_same_settings(output, file, model, _settings_by_task(sweep))

        for model in sweep.models:
            missing = [key for key in wanted if key.model == model and key not in rows]
            for row in _run_model(sweep, model, missing, output, file):
                file.append(row)
                rows[row_key(row)] = row
            gc.collect()  # the next model needs this one's memory
    return [rows[key] for key in wanted]


def _run_model(sweep: Sweep, model: str, missing: list[RowKey], output: object, file: RowsFile) -> Iterator[Row]:
    """Yield the missing rows. The model loads even if there are none, since its weights or profile may have changed."""
    engine = _load_engine(sweep, model)
    processor = engine.input_processor
    fingerprints = {"model": processor.model_key.hex()[:16], "profile": processor.profile.fingerprint}
    settings = {task: task_settings | fingerprints for task, task_settings in _settings_by_task(sweep).items()}
    _require_same_settings(output, file, model, settings)

    evaluator = Evaluator(engine, sweep.methods)
    tasks = {task.name: task for task in sweep.tasks}
    started = perf_counter()
    failed = 0
    for done, (_, task, index) in enumerate(missing, 1):
        row: Row = {"version": VERSION, "model": model, "task": task, "index": index}
        row |= evaluator.measure(tasks[task], index, timed=index < sweep.timed)
        yield row | {"device": engine.info.description, "settings": settings[task]}

        failures = [result for result in row["results"] if result["error"]]
        if failures:
            failed += 1
            log.warning("%s, example %d, %s: %s", task, index, failures[0]["selector"], failures[0]["error"])
        seconds_per_example = (perf_counter() - started) / done
        left = timedelta(seconds=round(seconds_per_example * (len(missing) - done)))
        log.info(
            "%s, %s: %d of %d done, %d with failures, about %s left", model, task, done, len(missing), failed, left
        )


def _load_engine(sweep: Sweep, model: str) -> Engine:
    """Load a model with all the sweep's preambles, and refuse a selector that needs a layer that it lacks."""
    preambles = list(dict.fromkeys(method.preamble for method in sweep.methods[1:]))
    engine = Engine.from_settings(sweep.models[model], sweep.settings, preambles=preambles)
    if engine.input_processor.tokenizer is None:
        raise JblendError(f"{model} has no tokenizer.json, and tasks are text")
    for method in sweep.methods:
        with errors.prefixed(method.label):
            engine.input_processor.probed_layers(method.selector)
            engine.input_processor.needs_drift(method.selector)
    for task in sweep.tasks:
        warn_of_cut_answers(task, engine.input_processor.tokenizer)
    return engine


def _settings_by_task(sweep: Sweep) -> dict[str, Any]:
    """Return the `settings` of each task's rows, as they read back from JSON, but for those that need the model."""
    engine = {name: value for name, value in asdict(sweep.settings).items() if name not in UNRECORDED_SETTINGS}
    if engine["max_model_len"] is None:  # so that rows from before that setting still match
        del engine["max_model_len"]
    shared = {"methods": [method.settings() for method in sweep.methods], "engine": engine, "timed": sweep.timed}
    return json.loads(json.dumps({task.name: {"task": task.settings()} | shared for task in sweep.tasks}))


def _require_same_settings(output: object, file: RowsFile, model: str, settings_by_task: dict[str, Any]) -> None:
    """Refuse a file whose rows of this model differ in any of these settings."""
    recorded_by_task = {row["task"]: row["settings"] for row in file.earlier_rows if row["model"] == model}
    for task, recorded in recorded_by_task.items():
        current = settings_by_task[task]
        change = describe_change({name: recorded.get(name) for name in current}, current)
        if change:
            raise _other_settings(output, f"for {task}, {change}")


def _other_settings(output: object, change: str) -> JblendError:
    return JblendError(f"{output} holds rows of other settings: {change}; write to another file")
