"""Read and check a sweep's configuration, from a file or a dict."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationInfo, field_validator

from jblend import errors
from jblend.config.settings import Settings
from jblend.errors import JblendError
from jblend.evaluation.methods import Method, make_methods
from jblend.evaluation.tasks.answers import check_answers
from jblend.evaluation.tasks.task import Task
from jblend.evaluation.user_metrics import UserMetric, load_metrics
from jblend.host import files
from jblend.host.schema import Schema

PathOrDict = str | os.PathLike[str] | Mapping[str, Any]
LIST_ITEMS = {"models": "names or folders", "tasks": "tables", "selectors": "names or tables"}  # for messages


@dataclass(frozen=True)
class Sweep:
    """A checked configuration: every method is to run on every example of every task, with every model."""

    models: dict[str, str]  # from the name in the rows to the hub name or folder that is loaded
    tasks: list[Task]
    methods: list[Method]  # full prefill comes first
    metrics: list[UserMetric]  # beside the built-in ones
    settings: Settings
    timed: int  # how many examples at the start of each task have their first token timed

    def resuming(self, rows: Iterable[Mapping[str, Any]]) -> "Sweep":
        """Return the sweep that goes on from these rows; see `Task.resuming`."""
        recorded = {row["task"]: row["settings"]["task"] for row in rows}
        tasks = [task.resuming(recorded[task.name]) if task.name in recorded else task for task in self.tasks]
        return replace(self, tasks=tasks)


class SweepTable(Schema):
    """The configuration as the user wrote it. docs/evaluation.md describes the fields."""

    models: list[str] = Field(min_length=1)
    tasks: list[Any] = Field(min_length=1)
    selectors: list[Any] = Field(default=["default"], min_length=1)
    ratios: Any = (0.15,)  # a selector may have its own ratios and preamble, so `make_methods` checks these
    preambles: Any = ("neutral",)
    metrics: Any = ()
    timed: int = Field(default=8, ge=0)
    engine: Any = Field(default={})

    @field_validator(*LIST_ITEMS, mode="before")
    @classmethod
    def _as_list(cls, value: Any, info: ValidationInfo) -> list[Any]:
        """Accept any iterable from Python, and a `Path` for a model."""
        name = str(info.field_name)
        items = errors.require_list(name, value, LIST_ITEMS[name])
        return [os.fspath(item) if name == "models" and isinstance(item, os.PathLike) else item for item in items]

    @field_validator("engine")
    @classmethod
    def _check_engine(cls, engine: Any) -> Any:
        if not isinstance(engine, Mapping):
            raise errors.invalid_value("engine", "a table of settings", engine)
        if "preamble" in engine:
            raise JblendError("a sweep takes `preambles`, a list beside `ratios`, in place of the engine's preamble")
        if engine.get("detect_documents"):
            raise JblendError("a task says which of its text is documents, so a sweep takes no detect_documents")
        return engine


def read_sweep(source: PathOrDict) -> Sweep:
    """Read a configuration, and read and check all its tasks. Paths in a file start from the file's folder."""
    if isinstance(source, Mapping):
        fields = dict(source)
        files.require_version(fields.pop("version", 1))
        table = SweepTable.parse("the configuration", fields)
        folder = Path()
    elif isinstance(source, str | os.PathLike):
        table = SweepTable.parse(source, files.read_config(Path(source)))
        folder = Path(source).parent
    else:
        raise errors.invalid_value("the configuration", "a path or a dict", source)

    with nullcontext() if isinstance(source, Mapping) else errors.prefixed(source):
        tasks = [_read_task(f"task {number}", task, folder) for number, task in enumerate(table.tasks, 1)]
        for name, count in Counter(task.name for task in tasks).items():
            if count > 1:
                raise JblendError(f"two tasks are called {name!r}; give one another `name`")
        return Sweep(
            models={name: _locate_model(name, folder) for name in table.models},
            tasks=tasks,
            methods=make_methods(table.selectors, table.ratios, table.preambles, partial(files.beside, folder)),
            metrics=load_metrics(table.metrics, folder),
            # With a prefix cache, an example's time and rounding would depend on those before it.
            settings=Settings.parse({"prefix_cache": False} | files.settings_beside(folder, table.engine)),
            timed=table.timed,
        )


def _read_task(where: str, table: Any, folder: Path) -> Task:
    if isinstance(table, Mapping) and isinstance(table.get("file"), str | os.PathLike):
        table = {**table, "file": str(files.beside(folder, table["file"]))}
    task = Task.parse(where, table)
    with errors.prefixed(where):
        check_answers(task)
    return task


def _locate_model(name: str, folder: Path) -> str:
    """Return the model's path from `folder` if there is such a thing, and otherwise its name, for the hub."""
    path = files.beside(folder, name)
    return str(path) if name and os.path.exists(path) else name
