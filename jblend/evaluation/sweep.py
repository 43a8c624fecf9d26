"""Run a sweep, or the part of it that its output file lacks."""

import gc
import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from datetime import timedelta
from pathlib import Path
from time import perf_counter
from typing import Any

from jblend import errors
from jblend.engine import Engine
from jblend.errors import JblendError
from jblend.evaluation import joining
from jblend.evaluation.configuration import PathOrDict, Sweep, read_sweep
from jblend.evaluation.measure import Evaluator
from jblend.evaluation.methods import Method
from jblend.evaluation.rows import VERSION, Row, RowKey, open_rows, row_key
from jblend.evaluation.tasks.answers import warn_of_cut_answers
from jblend.evaluation.user_metrics import add_scores
from jblend.profiles import earlier_shipped_profile

log = logging.getLogger(__name__)

# The engine's settings that rows leave out. No result depends on the first eight, and a row records the last three in
# other ways: each method's preamble, and the fingerprints of the profile and of the weights.
UNRECORDED_SETTINGS = (
    "chunk_cache_bytes", "host_cache_bytes", "store", "store_bytes", "store_deadline", "compilation_cache", "trace",
    "detect_documents", "preamble", "profile", "encoding_adapter", "revision",
)  # fmt: skip


def evaluate(
    config: PathOrDict, output: str | os.PathLike[str] | None = None, *, shard: str | None = None
) -> list[Row]:
    """Measure selectors against full prefill, over every model, task, ratio and preamble of a configuration.

    Every sweep also runs three baselines: full prefill, no recompute, and random selection at each ratio.
    A request that fails is recorded in its row, and the sweep goes on.

    Args:
        config: A TOML or JSON file, or a dict. It needs `models` and `tasks`, and may have `selectors`, `ratios`,
            `preambles`, `metrics`, `timed` and `engine`; docs/evaluation.md describes them.
            In a dict, `selectors` may hold a `Method` or any of its parts. The sweep sets a selector's `ratio`.
            `metrics` are functions of the answer and the list of gold answers, which return a number.
        output: A JSON Lines file that rows are appended to as they come. Only what it lacks is run, so the same call
            resumes a sweep, and a call with one more selector runs that one and full prefill.
            A file that was written with other settings is refused.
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
        rows = {row_key(row): row for row in joining.join_rows(file.earlier_rows)}
        # Check what can be checked before any model takes its time to load.
        sweep = sweep.resuming(rows.values())
        for key in rows:
            if key.model not in sweep.models or key.task not in [task.name for task in sweep.tasks]:
                raise _other_settings(output, f"it has {key.model} on {key.task}, which this configuration has not")
        for model in sweep.models:
            _require_same_settings(output, rows, model, _settings_by_task(sweep))

        for model in sweep.models:
            for row in _run_model(sweep, model, [key for key in wanted if key.model == model], rows, output):
                file.append(row)
                rows[row_key(row)] = row
            gc.collect()  # the next model needs this one's memory
    method_keys = [method.key for method in sweep.methods]
    return [joining.with_methods(rows[key], method_keys) for key in wanted]


def _run_model(
    sweep: Sweep, model: str, wanted: Sequence[RowKey], stored: Mapping[RowKey, Row], output: object
) -> Iterator[Row]:
    """Yield the whole row of each example that is not stored, or that lacks a method or a score.

    The model loads even if there is none, since its weights or profile may have changed.
    """
    engine = _load_engine(sweep, model, [row for key, row in stored.items() if key.model == model])
    processor = engine.input_processor
    fingerprints = {"model": processor.model_key.hex()[:16], "profile": processor.profile.fingerprint}
    settings = {task: task_settings | fingerprints for task, task_settings in _settings_by_task(sweep).items()}
    _require_same_settings(output, stored, model, settings)

    tasks = {task.name: task for task in sweep.tasks}
    to_run = {}
    for key in wanted:
        methods = _methods_to_run(sweep, stored.get(key))
        if methods:
            to_run[key] = methods
            continue
        scored = _score(sweep, stored[key])
        if scored != stored[key]:
            yield scored

    _warn_of_earlier_digests([row for key, row in stored.items() if key.model == model], to_run.values())
    evaluator = Evaluator(engine, sweep.methods)
    started = perf_counter()
    failed = 0
    for done, (key, methods) in enumerate(to_run.items(), 1):
        _, task, index = key
        measured: Row = {"version": VERSION, "model": model, "task": task, "index": index}
        measured |= evaluator.measure(tasks[task], index, methods, timed=index < sweep.timed)
        measured |= {"device": engine.info.description}
        measured |= {"settings": settings[task] | {"methods": _as_read_back([each.settings() for each in methods])}}
        row = _add_to_stored(stored[key], measured) if key in stored else measured
        try:
            row = _score(sweep, row)
        except JblendError:
            yield row  # keep the answers, so that the mended metric has only to score them
            raise
        yield row

        failures = [result for result in measured["results"] if result["error"]]
        if failures:
            failed += 1
            log.warning("%s, example %d, %s: %s", task, index, failures[0]["selector"], failures[0]["error"])
        seconds_per_example = (perf_counter() - started) / done
        left = timedelta(seconds=round(seconds_per_example * (len(to_run) - done)))
        log.info("%s, %s: %d of %d done, %d with failures, about %s left", model, task, done, len(to_run), failed, left)


def _warn_of_earlier_digests(stored: Iterable[Row], to_run: Iterable[list[Method]]) -> None:
    """Warn if a method with digests goes on from rows that may have had other ones. Those have no question span."""
    earlier = [row for row in stored if "question_span" not in row["settings"]["task"]]
    earlier_methods = {key for row in earlier for key in joining.results_by_key(row)}
    continued = {method for methods in to_run for method in methods if method.key in earlier_methods}
    for label in sorted({method.label for method in continued if 0 < method.selector.needs().digest < 1}):
        log.warning(
            "%s: if release 03cfd6c wrote the earlier rows, their digests were not those of QCFuse's authors, which "
            "the new rows have; give it another `label` to measure it again on every example",
            label,
        )


def _methods_to_run(sweep: Sweep, stored: Row | None) -> list[Method]:
    """Return the methods that a row lacks, if any, behind full prefill. Rows do not keep the logits that KL needs."""
    if stored is None:
        return sweep.methods
    finished = joining.results_by_key(stored)
    if all(method.key in finished for method in sweep.methods):
        return []
    full_prefill, *blends = sweep.methods
    return [full_prefill, *(method for method in blends if method.key not in finished)]


def _add_to_stored(stored: Row, measured: Row) -> Row:
    """Add the new methods' results to an example's stored row."""
    if stored["results"][0].get("answer") != measured["results"][0]["answer"]:
        log.warning(
            "%s, example %d: full prefill's answer differs from the stored one; the new methods' KL is to the new one",
            stored["task"],
            stored["index"],
        )
    return joining.merge(stored, measured)


def _score(sweep: Sweep, row: Row) -> Row:
    """Return the row with the scores of the user's metrics."""
    task = next(task for task in sweep.tasks if task.name == row["task"])
    with errors.prefixed(f"{task.name}, example {row['index']}"):
        return add_scores(row, sweep.metrics, task.chosen[row["index"]].answers)


def _load_engine(sweep: Sweep, model: str, stored: Sequence[Row]) -> Engine:
    """Load a model with all the sweep's preambles, and refuse a method that cannot run on it.

    If its `stored` rows were measured with a profile that an earlier release shipped, the sweep goes on with that.
    """
    settings = sweep.settings
    earlier = earlier_shipped_profile(stored[0]["settings"].get("profile")) if stored else None
    if earlier and settings.profile is None:
        log.warning("%s goes on with the profile of its rows; for today's, name a new output", model)
        settings = replace(settings, profile=str(earlier))
    preambles = list(dict.fromkeys(method.preamble for method in sweep.methods if method.preamble is not None))
    engine = Engine.from_settings(sweep.models[model], settings, preambles=preambles)
    if engine.input_processor.tokenizer is None:
        raise JblendError(f"{model} has no tokenizer.json, and tasks are text")
    for method in sweep.methods:
        with errors.prefixed(method.label):
            engine.input_processor.warmup_for([method.parts], max_tokens=None)  # only for its checks
            engine.input_processor.needs_drift(method.selector)
    for task in sweep.tasks:
        warn_of_cut_answers(task, engine.input_processor.tokenizer)
    return engine


def _settings_by_task(sweep: Sweep) -> dict[str, Any]:
    """Return the `settings` of each task's rows, as they read back from JSON, but for those that need the model."""
    engine = {name: value for name, value in asdict(sweep.settings).items() if name not in UNRECORDED_SETTINGS}
    for name in ("max_model_len", "weight_dtype"):  # so that rows from before these settings still match
        if engine[name] is None:
            del engine[name]
    shared = {"methods": [method.settings() for method in sweep.methods], "engine": engine, "timed": sweep.timed}
    return _as_read_back({task.name: {"task": task.settings()} | shared for task in sweep.tasks})


def _as_read_back(value: Any) -> Any:
    return json.loads(json.dumps(value))


def _require_same_settings(
    output: object, stored: Mapping[RowKey, Row], model: str, settings_by_task: dict[str, Any]
) -> None:
    """Refuse a file whose rows of this model differ in any of these settings. Methods may come and go."""
    for key, row in stored.items():
        if key.model != model:
            continue
        current = dict(settings_by_task[key.task])
        methods = current.pop("methods")
        change = joining.describe_change({name: row["settings"].get(name) for name in current}, current)
        change = change or joining.describe_changed_method(joining.methods_by_key(row), methods)
        if change:
            raise _other_settings(output, f"for {key.task}, {change}")


def _other_settings(output: object, change: str) -> JblendError:
    return JblendError(f"{output} holds rows of other settings: {change}; write to another file")
