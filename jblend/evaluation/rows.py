"""Read and append a sweep's results: JSON Lines, with a row for each example. docs/evaluation.md has the format."""

import fcntl
import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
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
Row = dict[str, Any]


class RowKey(NamedTuple):
    """What tells a sweep's rows apart."""

    model: str
    task: str
    example_index: int


class RowsFile(NamedTuple):
    """An open file of rows."""

    earlier_rows: list[Row]  # those that it held when it was opened
    append: Callable[[Row], None]  # returns once the row is on disk


def row_key(row: Row) -> RowKey:
    """Return the model, the task and the example that a row is about."""
    return RowKey(row["model"], row["task"], row["index"])


def read_rows(paths: Sequence[Path]) -> list[Row]:
    """Read the rows of one sweep or of its shards, each example once.

    They are grouped by model and task, in order of first appearance, and each group is sorted by index.
    """
    groups: dict[tuple[str, str], dict[int, Row]] = {}
    for path in paths:
        for line_number, row in _parse_file(path):
            group = groups.setdefault((row["model"], row["task"]), {})
            group.setdefault(row["index"], row)
            first_row = next(iter(group.values()))
            change = describe_change(first_row["settings"], row["settings"])
            if change:
                where = f"{path}, line {line_number}"
                raise JblendError(f"{where}: {row['task']} was run with other settings before: {change}")
    return [group[index] for group in groups.values() for index in sorted(group)]


def describe_change(old: Any, new: Any, name: str = "") -> str | None:
    """Describe the first difference between two rows' settings, if any. `name` is the dotted path to these values."""
    if old == new:
        return None
    if isinstance(old, dict) and isinstance(new, dict):
        field = next(field for field in old | new if field not in old or field not in new or old[field] != new[field])
        return describe_change(old.get(field, "nothing"), new.get(field, "nothing"), f"{name}.{field}".lstrip("."))
    if isinstance(old, list) and isinstance(new, list) and name == "methods":
        lost = [method for method in old if method not in new]
        gained = [method for method in new if method not in old]
        old = lost[0] if lost else "nothing"
        new = gained[0] if gained else "nothing"
        name = "among the selectors, ratios and preambles, one"
    return f"{name} was {json.dumps(old)[:200]} and is now {json.dumps(new)[:200]}"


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
            earlier_rows = read_rows([path])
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


def _parse_file(path: Path) -> Iterator[tuple[int, Row]]:
    """Yield each row with its line number."""
    lines = list(files.read_lines(path))
    if lines and "\0" in lines[-1][1]:  # after a power cut, a file can end in NULs where its last writes should be
        line_number, line = lines.pop()
        line = line.rstrip("\0" + files.BAD_BYTES)
        lines += [(line_number, line)] if line else []
    if lines and _is_unfinished_row(lines[-1][1]):
        line_number, _ = lines.pop()
        log.warning("%s: line %d is an unfinished row, and is left out", path, line_number)
    for line_number, line in lines:
        with errors.prefixed(f"{path}, line {line_number}"):
            row = files.parse_object(line)
            _check_row(row)
        yield line_number, row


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
    if not has_metric or not isinstance(methods, list) or not methods:
        raise JblendError("its settings are damaged")
    if len(methods) != len(row["results"]):
        raise JblendError(f"it has {len(row['results'])} results for {len(methods)} methods")
    for method, result in zip(methods, row["results"], strict=True):
        if not all(isinstance(table, dict) and table.keys() >= set(MethodKey._fields) for table in (method, result)):
            raise JblendError("one of its results is damaged")
        errors.require_text("selector", result["selector"])
        errors.require_text("preamble", result["preamble"] or "")
        errors.require_finite("ratio", result["ratio"], 0, 1)
        for name in (*ALL_METRICS, OFFICIAL):
            if result.get(name) is not None:
                errors.require_finite(name, result[name])
