"""Get a task's records from JSON, from Parquet or from memory, and take checked fields out of them."""

import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jblend import errors
from jblend.errors import JblendError
from jblend.host import files, parquet

MAX_FILE_BYTES = 2**30

Record = dict[str, Any]  # one object of a file: an article of SQuAD, or one question of the other forms
LocatedRecords = Iterator[tuple[str, Any]]  # where each record is, for messages, and the record


def file_records(path: Path, encoding: str | None) -> LocatedRecords:
    """Yield the records of a Parquet file, or of a JSON or JSON Lines file that may be gzipped."""
    if ".parquet" not in map(str.lower, path.suffixes[-2:]):  # pandas's guide writes "df.parquet.gzip"
        return _json_records(path, encoding)
    if encoding:
        raise JblendError(f"encoding has no meaning for {path}, since Parquet's text is always UTF-8")
    return row_records(_parquet_rows(path))


def row_records(rows: Iterable[Any]) -> LocatedRecords:
    """Yield the rows of a table as JSON would have them."""
    for number, row in enumerate(rows, 1):
        try:
            record = _as_json(row)
        except RecursionError:
            raise JblendError(f"row {number} holds itself, or is nested too deeply") from None
        yield f"row {number}", record


def _json_records(path: Path, encoding: str | None) -> LocatedRecords:
    """Yield the file's lines, or the items of its list, which may stand under "data"."""
    for line_number, value in files.read_values(path, MAX_FILE_BYTES, encoding):
        if isinstance(value, dict) and isinstance(value.get("data"), list):
            value = value["data"]
        if isinstance(value, list):
            yield from ((f"item {number}", record) for number, record in enumerate(value, 1))
        else:
            yield f"line {line_number}", value


def _parquet_rows(path: Path) -> Iterator[Record]:
    for number, row in parquet.read_rows(path):
        if isinstance(row, JblendError):
            raise JblendError(f"{path} is not a readable Parquet file: row {number}: {row}")
        yield row


def _as_json(value: Any) -> Any:
    """Turn arrays and tuples into lists, and leave out the fields that a table has filled with null or NaN."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        fields = {str(name): _as_json(item) for name, item in value.items()}
        return {name: item for name, item in fields.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value


def require_object(name: str, value: Any) -> Record:
    if not isinstance(value, dict):
        raise errors.invalid_value(name, "a JSON object", value)
    return value


def get_field(record: Any, name: str) -> Any:
    if name not in require_object(f"what holds {name}", record):
        raise JblendError(f"{name} is missing")
    return record[name]


def get_id(record: Record, default: str) -> str:
    return errors.require_text("the id", str(record.get("_id", record.get("id", default))))


def get_text(record: Any, name: str) -> str:
    return errors.require_text(name, get_field(record, name))


def get_list(record: Any, name: str) -> list[Any]:
    value = get_field(record, name)
    if not isinstance(value, list):
        raise errors.invalid_value(name, "a list", value)
    return value


def as_strings(name: str, value: Any) -> list[str]:
    """Flatten a string or a number, a list of them, or a list of such lists, as some of CacheBlend's answers are."""
    groups = value if isinstance(value, list) else [value]
    items = []
    for group in groups:
        items += group if isinstance(group, list) else [group]
    return [errors.require_text(f"each of {name}", str(item) if type(item) in (int, float) else item) for item in items]
