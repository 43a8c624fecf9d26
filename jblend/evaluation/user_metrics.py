"""Load the metrics that are the user's own functions, and score a row's answers with them."""

import inspect
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jblend import errors
from jblend.errors import JblendError
from jblend.evaluation.rows import RESULT_FIELDS, Row, recorded_metrics
from jblend.host import files
from jblend.lookup import run_users_file, short_hash

MetricFunction = Callable[[str, list[str]], Any]


@dataclass(frozen=True)
class UserMetric:
    """A function from an answer and the gold answers to a number."""

    name: str
    function: MetricFunction
    source_hash: str  # rows record it, so that scores by an earlier version of the code can be told apart

    def score(self, answer: str, gold: Sequence[str]) -> float:
        """Call the function, and refuse anything but a finite number. True and False count as 1 and 0."""
        with errors.prefixed(f"the metric {self.name}, on the answer {reprlib.repr(answer)}"):
            with errors.running_users_code("it"):
                value = self.function(answer, list(gold))
            if getattr(value, "shape", None) == ():  # a scalar of NumPy, JAX or torch
                value = value.item()
            return errors.require_finite("its value", int(value) if isinstance(value, bool) else value)


def load_metrics(entries: Any, folder: Path) -> list[UserMetric]:
    """Load a sweep's `metrics`: a list of functions or of "FILE.py:FUNCTION", or a table of those by name."""
    if isinstance(entries, Mapping):
        named_entries = list(entries.items())
    else:
        named_entries = [(None, entry) for entry in errors.require_list("metrics", entries, "functions")]
    metrics: dict[str, UserMetric] = {}
    for number, (name, entry) in enumerate(named_entries, 1):
        with errors.prefixed(f"metric {number}"):
            metric = _load_metric(name, entry, folder)
            if metric.name in metrics or metric.name in RESULT_FIELDS:
                raise JblendError(f"the name {metric.name!r} is taken; give it another, as in metrics = {{NAME = ...}}")
        metrics[metric.name] = metric
    return list(metrics.values())


def add_scores(row: Row, metrics: Sequence[UserMetric], gold: Sequence[str]) -> Row:
    """Return the row with each metric in each result. A score that the same code has already given is kept.

    Methods often agree, and a metric may be slow, so it is called once for each distinct answer.
    """
    if not metrics:
        return row
    recorded = recorded_metrics(row)
    results = [dict(result) for result in row["results"]]
    for metric in metrics:
        scores: dict[str | None, float | None] = {None: None}  # a request that failed has no answer
        if recorded.get(metric.name) == metric.source_hash:
            scores |= {result.get("answer"): result[metric.name] for result in results if metric.name in result}
        for result in results:
            answer = result.get("answer")
            if answer not in scores:
                scores[answer] = metric.score(str(answer), gold)
            result[metric.name] = scores[answer]
    hashes = recorded | {metric.name: metric.source_hash for metric in metrics}
    return row | {"results": results, "settings": row["settings"] | {"metrics": hashes}}


def _load_metric(name: Any, entry: Any, folder: Path) -> UserMetric:
    if isinstance(entry, str) and ":" in entry:
        file_name, _, own_name = entry.rpartition(":")
        path = files.beside(folder, file_name)
        source = f"{own_name}\n{files.read_text(path)}"
        function = _load_function(path, own_name)
    elif callable(entry):
        function = entry
        own_name = getattr(entry, "__name__", "")
        source = _describe_code(entry)
    else:
        raise errors.invalid_value("it", 'a function or "FILE.py:FUNCTION"', entry)

    if name is None:
        if not own_name.isidentifier():
            raise JblendError('it has no name; give it one, as in "metrics": {"NAME": function}')
        name = own_name
    if not errors.require_text("its name", name).strip():
        raise errors.invalid_value("its name", "some text", name)
    _require_two_arguments(name, function)
    return UserMetric(name, function, short_hash(ascii(source)))


def _load_function(path: Path, name: str) -> MetricFunction:
    function = run_users_file(path).get(name)
    if not callable(function):
        raise JblendError(f"{path} defines no function named {name!r}")
    return function


def _require_two_arguments(name: str, function: MetricFunction) -> None:
    """Refuse a function that cannot be called as a metric, before a model takes its time to load."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # a compiled function may have none
        return
    try:
        signature.bind("answer", ["gold"])
    except TypeError:
        raise JblendError(f"{name} must take the answer and the list of gold answers, not {signature}") from None


def _describe_code(function: Any) -> str:
    """Describe a callable by its source, and by the numbers and strings that are bound to it or that it reads."""
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        return _describe_code(function.func) + _describe_constants(dict(enumerate(function.args)) | function.keywords)
    if inspect.ismethod(function):
        return _describe_code(function.__func__) + _describe_constants(getattr(function.__self__, "__dict__", {}))
    if not inspect.isfunction(function):
        return _describe_code(function.__call__) if inspect.ismethod(function.__call__) else type(function).__name__

    code = function.__code__
    try:
        source = inspect.getsource(function)
    except OSError:  # it was typed into the interpreter
        source = f"{code.co_code!r} {code.co_names} {_describe_constants(dict(enumerate(code.co_consts)))}"
    variables = inspect.getclosurevars(function)
    defaults = {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}
    return source + _describe_constants({**variables.globals, **variables.nonlocals, **defaults})


def _describe_constants(values: Mapping[Any, Any]) -> str:
    """Describe the numbers and strings among these values. The text of another object may differ from run to run."""
    constants = {name: value for name, value in values.items() if isinstance(value, str | int | float | np.number)}
    return ", ".join(sorted(f"{name}={value!r}" for name, value in constants.items()))
