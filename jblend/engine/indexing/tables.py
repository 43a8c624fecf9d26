"""Read the rows of a CSV or TSV file, and find the columns that hold a document."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from jblend import errors
from jblend.errors import JblendError
from jblend.host import files

# In order of preference, and as `_normalize_name` spells them.
USUAL_TEXT_COLUMNS = ("text", "content", "contents", "pagecontent", "body", "document", "passage", "context")
USUAL_ID_COLUMNS = ("id", "docid", "documentid")
EXCEL_SEPARATOR_LINE = re.compile(r"(?i)sep=.\s*")


class ColumnNames(NamedTuple):
    """The columns that hold a document, as its file spells them."""

    text: str
    id: str | None
    title: str | None


@dataclass(frozen=True)
class Columns:
    """The columns that the user asked for. None means the first of the usual names."""

    text: str | None = None
    id: str | None = None

    def pick(self, header: Iterable[str]) -> ColumnNames:
        """Find the columns in a header, or in a JSON object's keys. Case, spaces and punctuation do not count."""
        names = list(header)
        text = _find_column(names, self.text, USUAL_TEXT_COLUMNS)
        if text is None:
            raise _no_such_column(names, self.text)
        title = _find_column(names, None, ["title"])
        id = _find_column(names, self.id, USUAL_ID_COLUMNS)
        if id is None and self.id is not None:
            raise _no_such_column(names, self.id)
        return ColumnNames(text, id, None if title == text else title)


def read_rows(path: Path, columns: Columns) -> Iterator[tuple[int, dict[str, str] | JblendError]]:
    """Yield each row's line number, with its cells by column or with the error that spoils it."""
    csv.field_size_limit(max(csv.field_size_limit(), files.LARGEST_TEXT))
    with files.open_text(path) as file, errors.prefixed(path):
        lines = iter(lambda: file.readline(files.LARGEST_TEXT), "")
        header_number, header_line = _first_line_with_content(lines)
        if not header_line:
            return
        if files.BAD_BYTES in header_line or files.SIGN_OF_BINARY.search(header_line):
            raise JblendError("it is not Unicode text; save the file as UTF-8")

        # The delimiter is the one that gives the most columns. The suffix breaks a tie.
        candidates = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
        delimiter = max(candidates, key=lambda candidate: len(_split_header(header_line, candidate)))
        header = _split_header(header_line, delimiter)
        with errors.prefixed("taking its first line for the header"):
            columns.pick(header)

        reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
        line = header_number + 1
        try:
            for cells in reader:
                repeats_header = [cell.strip(" \ufeff") for cell in cells] == header  # as in files that were joined
                if "".join(cells).strip(files.BLANKS) and not repeats_header:
                    yield line, _name_cells(header, cells)
                line = header_number + reader.line_num + 1  # a quoted cell can span lines
        except csv.Error as error:
            raise JblendError(f"line {line} and those after it are not valid CSV: {error}; see to its quotes") from None


def _find_column(names: list[str], requested: str | None, usual: Sequence[str]) -> str | None:
    """Return the column that was requested, or, if none was, the first of the `usual` ones that is there."""
    if requested is not None and names.count(requested) == 1:
        return requested
    candidates = usual if requested is None else [_normalize_name(requested)]
    for candidate in candidates:
        matches = [name for name in names if _normalize_name(name) == candidate]
        if len(matches) > 1:
            raise JblendError(f"it has two columns named {matches[0]!r}")
        if matches:
            return matches[0]
    return None


def _no_such_column(names: list[str], requested: str | None) -> JblendError:
    hint = "" if requested else "; name the one with the text (--text-column)"
    listed = ", ".join(map(repr, names))
    return JblendError(f"it has no column {requested or 'text'!r}, only {listed[:200]}{hint}")


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _first_line_with_content(lines: Iterator[str]) -> tuple[int, str]:
    """Consume lines up to the header, and return its number and its text, which is empty if there is none."""
    for number, line in enumerate(lines, 1):
        if line.strip(files.BLANKS) and not EXCEL_SEPARATOR_LINE.fullmatch(line):
            return number, line
    return 0, ""


def _split_header(line: str, delimiter: str) -> list[str]:
    return [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _name_cells(header: list[str], cells: list[str]) -> dict[str, str] | JblendError:
    if any(files.BAD_BYTES in cell for cell in cells):
        return JblendError("it is not Unicode text; save the file as UTF-8")
    min_cells = len(header) if header[-1] else len(header) - 1  # a header may end with a delimiter
    if len(cells) < min_cells or "".join(cells[len(header) :]).strip():
        return JblendError(
            f"it has {len(cells)} fields, and the header has {len(header)}; quote a text with delimiters"
        )
    return dict(zip(header, cells, strict=False))
