"""Read and append a sweep's results: JSON Lines, which are only ever added to. docs/formats.md has the format."""

import fcntl
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from jblend import errors
from jblend.errors import JblendError
from jblend.evaluation.methods import MethodKey
from jblend.evaluation.metrics import ALL_METRICS, LEAD_METRICS, OFFICIAL
from jblend.host import files

log = logging.getLogger(__name__)

VERSION = 1
ROW_OPENING = b'{"version": 1, "model": '  # how every row that we write starts
FIELD_TYPES = {"model": str, "task": str, "index": int, "device": str, "settings": dict, "results": list}
# The names in a result that are jblend's own, and so cannot be those of a user's metric.
RESULT_FIELDS = (*MethodKey._fields, "answer", *ALL_METRICS, OFFICIAL, "error", "device")
Row = dict[str, Any]


class RowKey(NamedTuple):
    """What tells a sweep's rows apart."""

    model: str
    task: str
    example_index: int


class LocatedRow(NamedTuple):
    """A checked row, and where it came from, for messages."""

    where: str
    row: Row


class RowsFile(NamedTuple):
    """An open file of rows."""

    earlier_rows: list[LocatedRow]  # the lines that it held when it was opened
    append: Callable[[Row], None]  # returns once the row is on disk


def row_key(row: Row) -> RowKey:
    """Return the model, the task and the example that a row is about."""
    return RowKey(row["model"], row["task"], row["index"])


def method_key(table: Mapping[str, Any]) -> MethodKey:
    """Return the method that a result, or an entry of a row's `settings.methods`, is about."""
    return MethodKey(table["selector"], table["ratio"], table["preamble"])


def recorded_metrics(row: Row) -> dict[str, str]:
    """Return the names of the user's metrics in a row, each with the hash of its code."""
    return row["settings"].get("metrics", {})


def read_rows(sources: Any, where: str = "rows") -> Iterator[LocatedRow]:
    """Yield the checked rows of a path, a row, or a list of those or of such lists. An example may have several."""
    if isinstance(sources, str | os.PathLike):
        yield from _parse_file(Path(sources))
    elif isinstance(sources, Mapping):
        row = dict(sources)
        with errors.prefixed(where):
            _check_row(row)
        yield LocatedRow(where, row)
    elif isinstance(sources, Iterable) and not isinstance(sources, bytes) and not hasattr(sources, "columns"):
        for index, source in enumerate(sources):
            yield from read_rows(source, f"{where}[{index}]")
    else:  # a data frame too, whose items are the names of its columns
        raise errors.invalid_value(where, "a path, a row, or a list of those", sources)


@contextmanager
def open_rows(path: Path | None) -> Iterator[RowsFile]:
    """Lock a file of rows, read it, and open it for appending. Without a path, rows go nowhere.

    A file that this call creates is removed again if no row is added.
    """
    if path is None:
        yield RowsFile(earlier_rows=[], append=lambda row: None)
        return
    existed = os.path.exists(path)
    if existed and not os.path.isfile(path):
        raise JblendError(f"{path} is not a regular file, which rows need in order to resume")
    with files.reporting_errors("write", path):
        file = path.open("a+b", buffering=0)

    def append(row: Row) -> None:
        unwritten = (json.dumps(row, allow_nan=False) + "\n").encode()
        with files.reporting_errors("write", path):
            while unwritten:
                written_bytes = file.write(unwritten)
                unwritten = unwritten[written_bytes:]
            os.fsync(file.fileno())

    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise JblendError(f"another sweep is writing to {path}; give each shard a file of its own") from None
        except OSError:  # some network file systems have no locks
            pass
        try:
            earlier_rows = list(_parse_file(path))
            with files.reporting_errors("write", path):
                _mend_last_line(path, file)
            yield RowsFile(earlier_rows, append)
        finally:
            if not existed and not os.fstat(file.fileno()).st_size:
                path.unlink(missing_ok=True)


def _mend_last_line(path: Path, file: BinaryIO) -> None:
    """Cut off half a row that a kill left behind, and the NULs of a power cut. Then the file ends in a newline."""
    file.seek(0)
    data = file.read().rstrip(b"\0")
    if json.detect_encoding(data) not in ("utf-8", "utf-8-sig"):
        raise JblendError(f"{path} is no longer UTF-8, so no row can be added; save it as that")
    file.truncate(len(data))
    stripped = data.rstrip()
    last_line_start = stripped.rfind(b"\n") + 1
    if _is_unfinished_row(stripped[last_line_start:].decode("utf-8-sig", "replace")):
        file.truncate(last_line_start)
    elif data and not data.endswith(b"\n"):
        file.write(b"\n")


def _parse_file(path: Path) -> Iterator[LocatedRow]:
    """Yield the row on each line."""
    lines = list(files.read_lines(path))
    if lines and "\0" in lines[-1][1]:  # after a power cut, a file can end in NULs where its last writes should be
        line_number, line = lines.pop()
        line = line.rstrip("\0" + files.BAD_BYTES)
        lines += [(line_number, line)] if line else []
    if lines and _is_unfinished_row(lines[-1][1]):
        line_number, _ = lines.pop()
        log.warning("%s: line %d is an unfinished row, and is left out", path, line_number)
    for line_number, line in lines:
        where = f"{path}, line {line_number}"
        with errors.prefixed(where):
            row = files.parse_object(line)
            _check_row(row)
        yield LocatedRow(where, row)


def _is_unfinished_row(line: str) -> bool:
    """Say whether a line starts as our rows do, and breaks off. So no file of another kind is ever cut."""
    padded = line.encode(errors="replace") + ROW_OPENING[len(line) :]  # it may break off inside the opening
    if not line or not padded.startswith(ROW_OPENING):
        return False
    try:
        json.JSONDecoder().raw_decode(line)
    except (ValueError, RecursionError):
        return True
    return False


def _check_row(row: Row) -> None:
    """Check the fields that resuming and reporting rely on."""
    if "version" in row:
        files.require_version(row["version"])
    if "version" not in row or not all(isinstance(row.get(name), kind) for name, kind in FIELD_TYPES.items()):
        raise JblendError("it is not a row that `jblend eval` wrote")
    methods = row["settings"].get("methods")
    task = row["settings"].get("task")
    has_metric = isinstance(task, dict) and task.get("metric") in LEAD_METRICS
    user_metrics = recorded_metrics(row)
    if not has_metric or not isinstance(methods, list) or not methods or not isinstance(user_metrics, dict):
        raise JblendError("its settings are damaged")
    errors.require_int("timed", row["settings"].get("timed", 0))
    if len(methods) != len(row["results"]):
        raise JblendError(f"it has {len(row['results'])} results for {len(methods)} methods")
    for method, result in zip(methods, row["results"], strict=True):
        if not all(isinstance(table, dict) and table.keys() >= set(MethodKey._fields) for table in (method, result)):
            raise JblendError("one of its results is damaged")
        errors.require_text("selector", result["selector"])
        errors.require_finite("ratio", result["ratio"], 0, 1)
        for name in ("preamble", "answer", "device"):
            if not isinstance(result.get(name), str | None):
                raise errors.invalid_value(name, "a string", result[name])
        if method_key(method) != method_key(result):
            raise JblendError("its results are not those of the methods in its settings")
        for name in (*ALL_METRICS, OFFICIAL, *user_metrics):
            if result.get(name) is not None:
                errors.require_finite(name, result[name])
