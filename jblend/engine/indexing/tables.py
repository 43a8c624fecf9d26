"""Read the rows of a table: a CSV, TSV or Parquet file, or a .json file as pandas writes one."""

import csv
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from jblend import errors
from jblend.engine.indexing.columns import Columns
from jblend.engine.indexing.quoting import RowReader
from jblend.errors import JblendError
from jblend.host import files, parquet

log = logging.getLogger(__name__)

EXCEL_SEPARATOR_LINE = re.compile(r"(?i)\ufeff?sep=.\s*")
# MS MARCO's files have no header. Its passages are an id and a text, and its documents have a URL and a title too.
HEADERLESS_FORMS = {
    re.compile(r"[^\s\d]*\d\S*\t[^\t]*"): ["id", "text"],
    re.compile(r"\S+\thttps?://[^\t]*\t[^\t]*\t[^\t]*"): ["id", "url", "title", "text"],
}
AROUND_A_NAME = ' \ufeff"'  # a BOM keeps the quotes after it from counting
MAX_HEADER_CELL = 100  # in characters
MAX_JSON_BYTES = 2**30


def read_rows(path: Path, columns: Columns, encoding: str | None) -> Iterator[tuple[int, dict[str, str] | JblendError]]:
    """Yield each row's line number, with its cells by column or with the error that spoils it."""
    lines = files.read_raw_lines(path, encoding)
    first_number, first_line = _first_line_with_content(lines)
    if not first_line:
        return
    header = _known_columns(first_line) if columns == Columns() else None
    has_header = header is None
    if header is None:
        with errors.prefixed(f"{path}, taking line {first_number} for the header"):
            delimiter, header = _read_header(first_line, files.format_suffix(path))
            columns.pick(header)
    else:
        delimiter = "\t"
        lines = chain([(first_number, first_line)], lines)

    reader = RowReader(lines, delimiter, len(header), has_header, str(path))
    for number, cells in reader:
        if isinstance(cells, JblendError):
            yield number, cells
        elif has_header and _is_header(cells, header, columns):  # as in files that were joined
            names = [cell.strip(AROUND_A_NAME) for cell in cells]
            if sorted(names) != sorted(header):
                log.warning("%s, line %d is taken for a new header", path, number)
            header = names
            reader.width = len(header)
        elif "".join(cells).strip(files.BLANKS):
            yield number, _name_cells(header, cells)


def read_json_rows(
    path: Path, columns: Columns, encoding: str | None
) -> Iterator[tuple[None, dict[str, Any] | JblendError]]:
    """Yield the objects of a .json file. They have no line numbers."""
    for _, value in files.read_values(path, MAX_JSON_BYTES, encoding):
        for row in _rows_of(value, columns):
            yield None, (row if isinstance(row, dict) else JblendError("it is not a JSON object"))


def read_parquet_rows(path: Path, columns: Columns) -> Iterator[tuple[int, dict[str, Any] | JblendError]]:
    """Yield each row's number, with the cells that hold its document. Other columns, as of embeddings, are not read."""

    def pick_columns(header: list[str]) -> list[str]:
        with errors.prefixed(path):
            return [name for name in dict.fromkeys(columns.pick(header)) if name is not None]

    for number, row in parquet.read_rows(path, pick_columns):
        cells = row.values() if isinstance(row, dict) else ()
        if any(isinstance(cell, str) and len(cell) > files.LARGEST_TEXT for cell in cells):
            yield number, JblendError(f"it is over the limit of {files.LARGEST_TEXT:,} characters")
        else:
            yield number, row


def _rows_of(value: Any, columns: Columns) -> list[Any]:
    """Return the rows of a list, of one object, or of a data frame in any `orient` that names its columns."""
    if isinstance(value, list):
        return value
    if not isinstance(value, dict) or not value:
        return [value]
    if isinstance(value.get("data"), list) and "schema" in value:
        return value["data"]
    if isinstance(value.get("data"), list) and isinstance(value.get("columns"), list):
        names = list(map(str, value["columns"]))
        return [dict(zip(names, row, strict=False)) if isinstance(row, list) else row for row in value["data"]]
    if all(isinstance(column, dict) for column in value.values()):
        if not columns.are_in(value):  # the rows are by their index, which is their id unless they have one
            return [
                row if columns.are_in(row) and columns.pick(row).id else {"id": id} | row for id, row in value.items()
            ]
        labels = dict.fromkeys(label for column in value.values() for label in column)
        return [{name: column.get(label) for name, column in value.items()} for label in labels]
    return [value]


def _first_line_with_content(lines: Iterator[tuple[int, str]]) -> tuple[int, str]:
    """Consume lines up to the header, and return its number and its text, which is empty if there is none."""
    for number, line in lines:
        if line.strip(files.BLANKS + ",;") and not EXCEL_SEPARATOR_LINE.fullmatch(line):
            return number, line.removeprefix("\ufeff")
    return 0, ""


def _known_columns(first_line: str) -> list[str] | None:
    """Return the columns of a TSV file that has no header, or None if this line may be one."""
    line = first_line[:10_000].rstrip("\n")
    if Columns().are_in(line.split("\t")):
        return None
    return next((names for form, names in HEADERLESS_FORMS.items() if form.fullmatch(line)), None)


def _read_header(line: str, suffix: str) -> tuple[str, list[str]]:
    """Return the delimiter that gives the most columns, and their names. The file's suffix breaks a tie."""
    if files.SIGN_OF_BINARY.search(line):
        raise JblendError(files.NOT_UNICODE)
    files.require_sound_line(line)
    candidates = "\t,;|" if suffix == ".tsv" else ",;\t|"
    delimiter = max(candidates, key=lambda candidate: len(_split_header(line, candidate)))
    return delimiter, _split_header(line, delimiter)


def _split_header(line: str, delimiter: str) -> list[str]:
    with suppress(csv.Error):  # it is too long to be a header
        return [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    return []


def _is_header(cells: list[str], header: list[str], columns: Columns) -> bool:
    """Say whether a row has the header's names in any order, or else has no digit, and names a text and an id."""
    if max(map(len, cells), default=0) > MAX_HEADER_CELL:
        return False
    names = [cell.strip(AROUND_A_NAME) for cell in cells]
    if sorted(names) == sorted(header):
        return True
    return not re.search(r"\d", "".join(names)) and columns.are_in(names) and columns.pick(names).id is not None


def _name_cells(header: list[str], cells: list[str]) -> dict[str, str] | JblendError:
    min_cells = len(header) if header[-1] else len(header) - 1  # a header may end with a delimiter
    if len(cells) < min_cells or "".join(cells[len(header) :]).strip():
        return JblendError(
            f"it has {len(cells)} fields, and the header has {len(header)}; quote a text with delimiters"
        )
    return dict(zip(header, cells, strict=False))
