"""Read the rows of a table: a CSV or TSV file, or a .json file as pandas writes one."""

import csv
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
from jblend.host import files

EXCEL_SEPARATOR_LINE = re.compile(r"(?i)\ufeff?sep=.\s*")
# MS MARCO's files have no header. Its passages are an id and a text, and its documents have a URL and a title too.
HEADERLESS_FORMS = {
    re.compile(r"[^\s\d]*\d\S*\t[^\t]*"): ["id", "text"],
    re.compile(r"\S+\thttps?://[^\t]*\t[^\t]*\t[^\t]*"): ["id", "url", "title", "text"],
}
MAX_HEADER_CELL = 100  # in characters
MAX_JSON_BYTES = 2**30


def read_rows(path: Path, columns: Columns, encoding: str | None) -> Iterator[tuple[int, dict[str, str] | JblendError]]:
    """Yield each row's line number, with its cells by column or with the error that spoils it."""
    lines = files.read_raw_lines(path, encoding)
    first_number, first_line = _first_line_with_content(lines)
    if not first_line:
        return
    with errors.prefixed(f"{path}, line {first_number}"):
        if files.SIGN_OF_BINARY.search(first_line):
            raise JblendError(files.NOT_UNICODE)
        files.require_sound_line(first_line)
        # The delimiter is the one that gives the most columns. The suffix breaks a tie.
        candidates = "\t,;|" if files.format_suffix(path) == ".tsv" else ",;\t|"
        delimiter = max(candidates, key=lambda candidate: len(_split_header(first_line, candidate)))
        header = _split_header(first_line, delimiter)
        has_header = True
        try:
            columns.pick(header)
        except JblendError as error:
            known = [names for form, names in HEADERLESS_FORMS.items() if form.fullmatch(first_line[:10_000])]
            if not known or columns != Columns():
                raise JblendError(f"taking its first line for the header: {error}") from None
            header = known[0]
            delimiter = "\t"
            has_header = False
            lines = chain([(first_number, first_line)], lines)

    reader = RowReader(lines, delimiter, len(header), has_header, str(path))
    for number, cells in reader:
        if isinstance(cells, JblendError):
            yield number, cells
        elif has_header and _is_header(cells, header, columns):  # as in files that were joined
            header = [cell.strip(' \ufeff"') for cell in cells]
            reader.width = len(header)
        elif "".join(cells).strip(files.BLANKS):
            yield number, _name_cells(header, cells)


def read_json_rows(path: Path, encoding: str | None) -> Iterator[tuple[None, dict[str, Any] | JblendError]]:
    """Yield the objects of a .json file. They have no line numbers."""
    for _, value in files.read_values(path, MAX_JSON_BYTES, encoding):
        for row in _rows_of(value):
            yield None, (row if isinstance(row, dict) else JblendError("it is not a JSON object"))


def _rows_of(value: Any) -> list[Any]:
    """Return the rows of a list, of one object, or of a data frame with pandas' `orient` of table, split or columns."""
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
        labels = dict.fromkeys(label for column in value.values() for label in column)
        return [{name: column.get(label) for name, column in value.items()} for label in labels]
    return [value]


def _first_line_with_content(lines: Iterator[tuple[int, str]]) -> tuple[int, str]:
    """Consume lines up to the header, and return its number and its text, which is empty if there is none."""
    for number, line in lines:
        if line.strip(files.BLANKS + ",;") and not EXCEL_SEPARATOR_LINE.fullmatch(line):
            return number, line.removeprefix("\ufeff")
    return 0, ""


def _split_header(line: str, delimiter: str) -> list[str]:
    with suppress(csv.Error):  # it is too long to be a header
        return [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    return []


def _is_header(cells: list[str], header: list[str], columns: Columns) -> bool:
    """Say whether a row has the header's names in any order, or else names a text column and an id or a title."""
    if max(map(len, cells), default=0) > MAX_HEADER_CELL:
        return False
    names = [cell.strip(' \ufeff"') for cell in cells]
    with suppress(JblendError):
        picked = columns.pick(names)
        return sorted(names) == sorted(header) or picked.id is not None or picked.title is not None
    return False


def _name_cells(header: list[str], cells: list[str]) -> dict[str, str] | JblendError:
    min_cells = len(header) if header[-1] else len(header) - 1  # a header may end with a delimiter
    if len(cells) < min_cells or "".join(cells[len(header) :]).strip():
        return JblendError(
            f"it has {len(cells)} fields, and the header has {len(header)}; quote a text with delimiters"
        )
    return dict(zip(header, cells, strict=False))
