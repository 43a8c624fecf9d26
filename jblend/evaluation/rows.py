"""A sweep's results: JSON Lines, a row for each example. docs/evaluation.md describes version 1."""

import fcntl
import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from jblend import errors
from jblend.errors import JblendError
from jblend.evaluation.tasks.task import SCORES
from jblend.host import files

log = logging.getLogger(__name__)

VERSION = 1
METRICS = (*SCORES, "kl", "same_answer", "gold_logprob", "first_token_seconds", "compute_share")
OPENING = b'{"version": 1, "model": '
Row = dict[str, Any]


def key(row: Row) -> tuple[str, str, int]:
    return row["model"], row["task"], row["index"]


def read_rows(paths: Sequence[Path]) -> list[Row]:
    """The rows of one sweep or of its shards, each example once, in the order of first models and tasks, then index."""
    rows: dict[tuple[str, str, int], Row] = {}
    firsts: dict[tuple[str, str], Row] = {}
    for path in paths:
        for number, row in _parsed(path):
            first = firsts.setdefault(key(row)[:2], row)
            if change := changed(first["settings"], row["settings"]):
                raise JblendError(f"{path}, line {number}: {row['task']} was run with other settings before: {change}")
            rows.setdefault(key(row), row)
    order = list(firsts)
    return sorted(rows.values(), key=lambda row: (order.index(key(row)[:2]), row["index"]))


def changed(old: Any, new: Any, name: str = "") -> str | None:
    """The first difference between two settings, in words."""
    if old == new:
        return None
    if isinstance(old, dict) and isinstance(new, dict):
        each = next(each for each in old | new if old.get(each) != new.get(each) or (each in old) != (each in new))
        return changed(old.get(each, "nothing"), new.get(each, "nothing"), f"{name}.{each}".lstrip("."))
    if isinstance(old, list) and isinstance(new, list) and name == "methods":
        lost, gained = [each for each in old if each not in new], [each for each in new if each not in old]
        old, new = lost[0] if lost else "nothing", gained[0] if gained else "nothing"
        name = "among the selectors, ratios and preambles, one"
    return f"{name} was {json.dumps(old)[:200]} and is now {json.dumps(new)[:200]}"


@contextmanager
def appending(path: Path | None) -> Iterator[tuple[list[Row], Callable[[Row], None]]]:
    """The rows so far, and a function that adds one. Without a path they go nowhere."""
    if path is None:
        yield [], lambda row: None
        return
    if (existed := os.path.exists(path)) and not os.path.isfile(path):
        raise JblendError(f"{path} is not a regular file, which rows need in order to resume")
    with files.reporting_errors("write", path):
        file = path.open("a+b", buffering=0)

    def append(row: Row) -> None:
        left = (json.dumps(row, allow_nan=False) + "\n").encode()
        with files.reporting_errors("write", path):
            while left:
                left = left[file.write(left) :]
            os.fsync(file.fileno())

    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise JblendError(f"another sweep is writing to {path}; give each shard a file of its own") from None
        except OSError:  # some network file systems have no locks
            pass
        try:
            rows = read_rows([path])
            with files.reporting_errors("write", path):
                _end_the_last_line(path, file)
            yield rows, append
        finally:
            if not existed and not os.fstat(file.fileno()).st_size:
                path.unlink(missing_ok=True)


def _end_the_last_line(path: Path, file: BinaryIO) -> None:
    """Half a row that a kill left behind is cut off."""
    file.seek(0)
    data = file.read()
    if json.detect_encoding(data) not in ("utf-8", "utf-8-sig"):
        raise JblendError(f"{path} is no longer UTF-8, so no row can be added; save it as that")
    whole = data.rstrip()
    start = whole.rfind(b"\n") + 1
    if _is_torn(whole[start:].decode("utf-8-sig", "replace")):
        file.truncate(start)
    elif data and not data.endswith(b"\n"):
        file.write(b"\n")


def _parsed(path: Path) -> Iterator[tuple[int, Row]]:
    lines = list(files.read_lines(path))
    if lines and _is_torn(lines[-1][1]):
        log.warning("%s: line %d is an unfinished row, and is left out", path, lines.pop()[0])
    for number, line in lines:
        with errors.prefixed(f"{path}, line {number}"):
            yield number, _checked(files.parse_object(line))


def _is_torn(line: str) -> bool:
    """Only the start of what we write counts, so that no file of another kind is ever cut."""
    if not line or not (line.encode(errors="replace") + OPENING[len(line) :]).startswith(OPENING):
        return False
    try:
        json.JSONDecoder().raw_decode(line)
    except (ValueError, RecursionError):
        return True
    return False


def _checked(row: Row) -> Row:
    kinds = {"model": str, "task": str, "index": int, "device": str, "settings": dict, "results": list}
    if "version" in row:
        files.require_version(row["version"])
    if "version" not in row or not all(isinstance(row.get(name), kind) for name, kind in kinds.items()):
        raise JblendError("it is not a row that `jblend eval` wrote")
    methods, task = row["settings"].get("methods"), row["settings"].get("task")
    if not isinstance(task, dict) or task.get("metric") not in SCORES or not isinstance(methods, list) or not methods:
        raise JblendError("its settings are damaged")
    if len(methods) != len(row["results"]):
        raise JblendError(f"it has {len(row['results'])} results for {len(methods)} methods")
    for method, result in zip(methods, row["results"], strict=True):
        names = ("selector", "ratio", "preamble")
        if not (
            isinstance(method, dict) and isinstance(result, dict) and all(n in method and n in result for n in names)
        ):
            raise JblendError("one of its results is damaged")
        errors.require_text("selector", result["selector"]), errors.require_text("preamble", result["preamble"] or "")
        errors.require_finite("ratio", result["ratio"], 0, 1)
        for name in METRICS:
            if result.get(name) is not None:
                errors.require_finite(name, result[name])
    return row
