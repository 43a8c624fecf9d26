"""Find and read the documents in files and folders. A bad file or row is reported, and costs no other."""

import csv
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from jblend import errors
from jblend.errors import JblendError
from jblend.host import files
from jblend.text.prompt import titled

log = logging.getLogger(__name__)
Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

MARKDOWN, LINES, TABLES = (".md", ".markdown"), (".jsonl", ".ndjson"), (".csv", ".tsv")
SUFFIXES = (".txt", ".text", ".rst", *MARKDOWN, *LINES, *TABLES)  # those taken from a folder
TEXT = ("text", "content", "contents", "pagecontent", "body", "document", "passage", "context")
ID = ("id", "docid", "documentid")
LONGEST_ID = 1000


class Source(NamedTuple):
    path: Path
    name: str  # the start of its documents' ids
    size: int


class Found(NamedTuple):
    id: str
    text: str
    where: str
    markdown: bool = False


@dataclass(frozen=True)
class Columns:
    """None means: the first of the usual names. Letter case, spaces and punctuation do not count."""

    text: str | None = None
    id: str | None = None

    def pick(self, names: Iterable[str]) -> tuple[str, str | None, str | None]:
        """The names of the text, the id and the title."""
        names = list(names)

        def first(given: str | None, usual: Sequence[str]) -> str | None:
            if given in names and names.count(given) == 1:
                return given
            for wanted in usual if given is None else [_plain(given)]:
                if len(found := [name for name in names if _plain(name) == wanted]) > 1:
                    raise JblendError(f"it has two columns named {found[0]!r}")
                if found:
                    return found[0]
            if given is not None or usual is TEXT:
                hint = "" if given else "; name the one with the text (--text-column)"
                raise JblendError(f"it has no column {given or 'text'!r}, only {str(names)[1:-1][:200]}{hint}")
            return None

        text, title = first(self.text, TEXT), first(None, ["title"])
        assert text is not None
        return text, first(self.id, ID), None if title == text else title


def find(paths: Paths, store: str | None) -> list[Source]:
    """In a fixed order. A folder's hidden files, and the store's own, are passed over."""
    found: dict[str, Source] = {}
    for given in (
        [paths] if isinstance(paths, str | os.PathLike) else errors.require_list("paths", paths, "files or folders")
    ):
        if not isinstance(given, str | os.PathLike) or not os.fspath(given):
            raise errors.invalid_value("a path", "a file or a folder", given)
        with files.reporting_errors("read", root := Path(given).expanduser()):
            for path in _under(root, store) if root.is_dir() else [root]:
                name = path.name if path == root else path.relative_to(root).as_posix()
                size = root.stat().st_size if path == root else os.path.getsize(path) if path.exists() else 0
                found.setdefault(os.path.abspath(path), Source(path, _spelled(name), size))
    if not found:
        raise JblendError(f"there is nothing to index; from a folder jblend takes {', '.join(SUFFIXES)}")
    return list(found.values())


def read(source: Source, columns: Columns) -> Iterator[Found | JblendError]:
    suffix = source.path.suffix.lower()
    try:
        if suffix in TABLES:
            yield from _records(source, _table(source.path, columns), columns)
        elif suffix in LINES:
            yield from _records(source, files.read_lines(source.path), columns)
        elif suffix == ".json":
            values = (each for _, each in files.read_values(source.path, 2**30))
            rows = chain.from_iterable(each if isinstance(each, list) else [each] for each in values)
            yield from _records(source, ((None, row if isinstance(row, dict) else [row]) for row in rows), columns)
        else:
            yield Found(source.name, _tidy(files.read_text(source.path)), str(source.path), suffix in MARKDOWN)
    except JblendError as error:
        yield error


def _under(root: Path, store: str | None) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise JblendError(f"cannot read {error.filename}: {error.strerror}")

    others = 0
    for folder, inner, names in os.walk(root, onerror=refuse):
        inner[:] = sorted(each for each in inner if each[0] != "." and os.path.abspath(f"{folder}/{each}") != store)
        for path in (Path(folder, name) for name in sorted(names) if name[0] != "."):
            if path.suffix.lower() in SUFFIXES and not path.is_fifo():
                yield path
            else:
                others += 1
    if others:
        log.warning("%s: files passed over, as not %s: %d", root, ", ".join(SUFFIXES), others)


def _records(source: Source, rows: Iterable[tuple[int | None, Any]], columns: Columns) -> Iterator[Found | JblendError]:
    """A row without an id is named by its number among the rows, which blank lines do not change."""
    for number, (line, row) in enumerate(rows, 1):
        where = f"{source.path}, " + (f"row {number}" if line is None else f"line {line}")
        try:
            with errors.prefixed(where):
                if isinstance(row, JblendError):
                    raise row
                id, text = _fields(files.parse_object(row) if isinstance(row, str) else row, columns)
            yield Found(id or f"{source.name}:{number}", text, where)
        except JblendError as error:
            yield error


def _fields(row: Any, columns: Columns) -> tuple[str, str]:
    if not isinstance(row, Mapping):
        raise JblendError("it is not a JSON object")
    names = columns.pick(row)
    text, id, title = ("" if name is None or row[name] is None else row[name] for name in names)
    id, title = (str(each) if type(each) is int else each for each in (id, title))
    text, id, title = (
        _tidy(errors.require_text(repr(name), each)) for name, each in zip(names, (text, id, title), strict=True)
    )
    if len(id) > LONGEST_ID:
        raise JblendError(f"its id is over the limit of {LONGEST_ID:,} characters")
    return id, titled(title, text)


def _table(path: Path, columns: Columns) -> Iterator[tuple[int, dict[str, str] | JblendError]]:
    csv.field_size_limit(max(csv.field_size_limit(), files.LARGEST_TEXT))
    with files.streaming(path) as file, errors.prefixed(path):
        lines, before, first = iter(lambda: file.readline(files.LARGEST_TEXT), ""), 0, ""
        for before, first in enumerate(lines):  # noqa: B007
            if first.strip(" \t\n\ufeff\x1a") and not re.fullmatch(r"(?i)sep=.\s*", first):  # which Excel writes
                break
        else:
            return
        if files.UNREADABLE in first or files.BINARY.search(first):
            raise JblendError("it is not Unicode text; save the file as UTF-8")
        delimiter, header = _header(first, columns, path.suffix.lower() == ".tsv")
        reader, line = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True), before + 2
        try:
            for row in reader:
                if "".join(row).strip(" \t\n\ufeff\x1a") and [cell.strip(" \ufeff") for cell in row] != header:
                    yield line, _row(header, row)
                line = before + 2 + reader.line_num
        except csv.Error as error:
            raise JblendError(f"line {line} and those after it are not valid CSV: {error}; see to its quotes") from None


def _header(line: str, columns: Columns, tabs: bool) -> tuple[str, list[str]]:
    """The delimiter is the one that gives the most names."""
    split = lambda delimiter: [
        name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    ]
    delimiter = max("\t,;|" if tabs else ",;\t|", key=lambda each: len(split(each)))
    with errors.prefixed("taking its first line for the header"):
        columns.pick(header := split(delimiter))
    return delimiter, header


def _row(header: list[str], row: list[str]) -> dict[str, str] | JblendError:
    if any(files.UNREADABLE in cell for cell in row):
        return JblendError("it is not Unicode text; save the file as UTF-8")
    if len(row) < len(header) - (not header[-1]) or "".join(row[len(header) :]).strip():
        return JblendError(f"it has {len(row)} fields, and the header has {len(header)}; quote a text with delimiters")
    return dict(zip(header, row, strict=False))


def _tidy(text: str) -> str:
    """Line ends and runs of blank lines depend on who saved the file, and should not change a chunk."""
    lines = re.split(r"\r*\n|\r", text.strip("\ufeff\x1a"))
    return re.sub(r"\n{3,}", "\n\n", "\n".join(line.rstrip(" \t") for line in lines)).strip()


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _spelled(name: str) -> str:
    """A file's name need not be Unicode."""
    return os.fsencode(name).decode("utf-8", "backslashreplace")
