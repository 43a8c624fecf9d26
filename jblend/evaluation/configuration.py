"""A sweep's configuration, from a file or a dict."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from jblend import errors
from jblend.config.settings import Settings
from jblend.errors import JblendError
from jblend.evaluation.methods import Method, methods
from jblend.evaluation.tasks.task import Task
from jblend.host import files

Source = str | os.PathLike[str] | Mapping[str, Any]


@dataclass(frozen=True)
class Sweep:
    models: dict[str, str]  # each as the rows name it, and where it is
    tasks: list[Task]
    methods: list[Method]
    settings: Settings
    timed: int


@dataclass(frozen=True)
class _File:
    models: Sequence[str]
    tasks: Sequence[Any]
    selectors: Sequence[Any] = ("default",)
    ratios: Sequence[float] = (0.15,)
    preambles: Sequence[Any] = ("neutral",)
    timed: int = 8
    engine: Mapping[str, Any] = field(default_factory=dict)


def read_sweep(source: Source) -> Sweep:
    """docs/evaluation.md describes it. Paths in a file start from its folder. Every task is read and checked here."""
    if isinstance(source, Mapping):
        table, folder = dict(source), Path()
        files.require_version(table.pop("version", 1))
    elif isinstance(source, str | os.PathLike):
        table, folder = files.read_config(Path(source)), Path(source).parent
    else:
        raise errors.invalid_value("the configuration", "a path or a dict", source)
    beside = partial(files.beside, folder)
    given = errors.build(_File, "the configuration" if isinstance(source, Mapping) else str(source), table)
    with nullcontext() if isinstance(source, Mapping) else errors.prefixed(source):
        if not isinstance(given.engine, Mapping):
            raise errors.invalid_value("engine", "a table of settings", given.engine)
        if "preamble" in given.engine:
            raise JblendError("a sweep takes `preambles`, a list beside `ratios`, in place of the engine's preamble")
        models = [
            errors.require_text("a model", _text(each)) for each in _some("models", given.models, "names or folders")
        ]
        tasks = [_task(number, each, beside) for number, each in enumerate(_some("tasks", given.tasks, "tables"), 1)]
        if twice := [name for name, count in Counter(each.name for each in tasks).items() if count > 1]:
            raise JblendError(f"two tasks are called {twice[0]!r}; give one another `name`")
        return Sweep(
            {name: str(beside(name)) if name and os.path.exists(beside(name)) else name for name in models},
            tasks,
            methods(_some("selectors", given.selectors, "names or tables"), given.ratios, given.preambles, beside),
            # With a prefix cache, an example's time and rounding would depend on those before it.
            Settings.parse({"prefix_cache": False} | files.settings_beside(folder, given.engine)),
            errors.require_int("timed", given.timed),
        )


def _task(number: int, table: Any, beside: Any) -> Task:
    if isinstance(table, Mapping) and isinstance(table.get("file"), str | os.PathLike):
        table = {**table, "file": str(beside(table["file"]))}
    task = errors.build(Task, f"task {number}", table)
    with errors.prefixed(f"task {number}"):
        if unanswered := [each for each in task.chosen if not any(map(str.strip, each.answers))]:
            raise JblendError(f"the question {unanswered[0].id} of {task.file} has no answer to compare with")
    return task


def _some(name: str, given: Any, of: str) -> tuple[Any, ...]:
    if not (found := errors.require_list(name, given, of)):
        raise JblendError(f"{name} is empty")
    return found


def _text(name: Any) -> Any:
    return os.fspath(name) if isinstance(name, os.PathLike) else name
