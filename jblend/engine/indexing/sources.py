"""Find and read the documents in files and folders. A bad file or row is reported, and costs no other."""

import logging
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from jblend import errors
from jblend.engine.indexing.columns import Columns
from jblend.engine.indexing.tables import read_json_rows, read_parquet_rows, read_rows
from jblend.errors import JblendError
from jblend.host import files
from jblend.text.document import titled

log = logging.getLogger(__name__)
Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Row = str | Mapping[str, Any] | JblendError  # a string is JSON, still to be parsed

MARKDOWN_SUFFIXES = (".md", ".markdown")
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
CSV_SUFFIXES = (".csv", ".tsv")
HTML_SUFFIXES = (".html", ".htm", ".xhtml")
PLAIN_SUFFIXES = (".txt", ".text", ".rst", *MARKDOWN_SUFFIXES, *JSON_LINES_SUFFIXES, *CSV_SUFFIXES)
# The formats that need the `documents` extra, and the modules that they import.
EXTRA_MODULES = {
    **dict.fromkeys(HTML_SUFFIXES, ("bs4", "webencodings")),
    ".pdf": ("pypdf",),
    ".parquet": ("pyarrow",),
}
INSTALL_EXTRA = 'pip install "jblend[documents]"'
MAX_ID_CHARACTERS = 1000
MAX_NAMED = 20  # in a warning that lists files or rows


class SourceFile(NamedTuple):
    """A file to index."""

    path: Path
    name: str  # its path within the folder that was given; documents without an id of their own are named by it
    size: int


class SourceDocument(NamedTuple):
    """A document as it was read, before it is split into chunks."""

    id: str
    text: str
    location: str  # its file, with its line or row, for messages
    markdown: bool = False


def find_files(paths: Paths, store_root: str | None) -> list[SourceFile]:
    """List the files to index, each once and in a fixed order. A folder's hidden files and the store are skipped."""
    is_one_path = isinstance(paths, str | os.PathLike)
    arguments = [paths] if is_one_path else errors.require_list("paths", paths, "files or folders")
    by_absolute_path: dict[str, SourceFile] = {}
    for argument in arguments:
        if not isinstance(argument, str | os.PathLike) or not os.fspath(argument):
            raise errors.invalid_value("a path", "a file or a folder", argument)
        root = Path(argument).expanduser()
        with files.reporting_errors("read", root):
            if root.is_dir():
                sources = list(_walk(root, store_root))
            else:
                sources = [SourceFile(root, _as_unicode(root.name), root.stat().st_size)]
            for source in sources:
                by_absolute_path.setdefault(os.path.abspath(source.path), source)
    if not by_absolute_path:
        suffixes = _folder_suffixes()
        lacking = [suffix for suffix in EXTRA_MODULES if suffix not in suffixes]
        hint = f"; for {', '.join(lacking)}, {INSTALL_EXTRA}" if lacking else ""
        raise JblendError(f"there is nothing to index; from a folder jblend takes {', '.join(suffixes)}{hint}")
    return list(by_absolute_path.values())


def read_documents(
    source: SourceFile, columns: Columns, encoding: str | None = None
) -> Iterator[SourceDocument | JblendError]:
    """Yield a file's documents. An error is yielded in place of the row, or the rest of the file, that it spoils."""
    suffix = _format_suffix(source.path)
    try:
        if not _is_installed(suffix):
            raise JblendError(f"{source.path}: reading {suffix} files needs an extra: {INSTALL_EXTRA}")
        if suffix in CSV_SUFFIXES:
            yield from _row_documents(source, read_rows(source.path, columns, encoding), columns)
        elif suffix in JSON_LINES_SUFFIXES:
            yield from _row_documents(source, files.read_lines(source.path, encoding), columns)
        elif suffix == ".json":
            yield from _row_documents(source, read_json_rows(source.path, columns, encoding), columns)
        elif suffix == ".parquet":
            for number, row in read_parquet_rows(source.path, columns):
                yield _row_document(source, number, None, row, columns)
        elif suffix in HTML_SUFFIXES:
            from jblend.engine.indexing.html import read_html

            yield SourceDocument(source.name, read_html(source.path, encoding), str(source.path))
        elif suffix == ".pdf":
            from jblend.engine.indexing.pdf import read_pdf

            yield SourceDocument(source.name, read_pdf(source.path), str(source.path))
        else:
            text = _normalize_whitespace(files.read_text(source.path, encoding=encoding))
            yield SourceDocument(source.name, text, str(source.path), markdown=suffix in MARKDOWN_SUFFIXES)
    except JblendError as error:
        yield error


def name_some(names: list[str], total: int) -> str:
    """List the first few of `total` files or rows, for a warning."""
    return "; ".join(names[:MAX_NAMED]) + (f"; and {total - MAX_NAMED:,} more" if total > MAX_NAMED else "")


def _format_suffix(path: Path) -> str:
    """Return the suffix that says a file's format. pandas's guide names a Parquet file "df.parquet.gzip"."""
    return ".parquet" if path.name.lower().endswith(".parquet.gzip") else files.format_suffix(path)


def _folder_suffixes() -> list[str]:
    """List the formats that a folder gives: the plain ones, and those whose libraries are installed."""
    return [*PLAIN_SUFFIXES, *filter(_is_installed, EXTRA_MODULES)]


def _is_installed(suffix: str) -> bool:
    """Say whether the libraries that a format needs, if any, are installed."""
    return all(map(find_spec, EXTRA_MODULES.get(suffix, ())))


def _walk(root: Path, store_root: str | None) -> Iterator[SourceFile]:
    def refuse(error: OSError) -> None:
        raise JblendError(f"cannot read {error.filename}: {error.strerror}")

    suffixes = _folder_suffixes()
    skipped = []
    extra_would_help = False
    for folder, subfolders, names in os.walk(root, onerror=refuse):
        visible = sorted(name for name in subfolders if not name.startswith("."))
        subfolders[:] = [name for name in visible if os.path.abspath(f"{folder}/{name}") != store_root]
        for path in (Path(folder, name) for name in sorted(names) if not name.startswith(".")):
            suffix = _format_suffix(path)
            if suffix in suffixes and not path.is_fifo():
                size = os.path.getsize(path) if path.exists() else 0  # a broken link is reported when it is read
                yield SourceFile(path, _as_unicode(path.relative_to(root).as_posix()), size)
            else:
                skipped.append(_as_unicode(path.relative_to(root).as_posix()))
                extra_would_help |= suffix in EXTRA_MODULES and suffix not in suffixes
    if skipped:
        listed = name_some(skipped, len(skipped))
        hint = f". For HTML, PDF and Parquet, {INSTALL_EXTRA}" if extra_would_help else ""
        log.warning("%s: files passed over, as not %s: %s%s", root, ", ".join(suffixes), listed, hint)


def _row_documents(
    source: SourceFile, rows: Iterable[tuple[int | None, Row]], columns: Columns
) -> Iterator[SourceDocument | JblendError]:
    """Make a document of each (line number, row). Blank lines do not change a row's number among the rows."""
    for number, (line, row) in enumerate(rows, 1):
        yield _row_document(source, number, line, row, columns)


def _row_document(
    source: SourceFile, number: int, line: int | None, row: Row, columns: Columns
) -> SourceDocument | JblendError:
    """Make a document of a row, or an error that says where it is. Without an id, its `number` names it."""
    location = f"{source.path}, row {number}" if line is None else f"{source.path}, line {line}"
    try:
        with errors.prefixed(location):
            if isinstance(row, JblendError):
                raise row
            id, text = _id_and_text(files.parse_object(row) if isinstance(row, str) else row, columns)
    except JblendError as error:
        return error
    return SourceDocument(id or f"{source.name}:{number}", text, location)


def _id_and_text(row: Mapping[str, Any], columns: Columns) -> tuple[str, str]:
    names = columns.pick(row)
    text = _cell_text(row, names.text, allow_int=False)
    id = _cell_text(row, names.id, allow_int=True)
    title = _cell_text(row, names.title, allow_int=True)
    if len(id) > MAX_ID_CHARACTERS:
        raise JblendError(f"its id is over the limit of {MAX_ID_CHARACTERS:,} characters")
    has_quoted_title = text.startswith(f'"{title}"\n')  # as FlashRAG's contents do
    return id, text if has_quoted_title else titled(title, text)


def _cell_text(row: Mapping[str, Any], column: str | None, allow_int: bool) -> str:
    value = None if column is None else files.whole_float_as_int(row[column])
    if value is None or (isinstance(value, float) and math.isnan(value)):  # a data frame's gap
        return ""
    if allow_int and type(value) is int:
        return str(value)
    return _normalize_whitespace(errors.require_text(repr(column), value))


def _normalize_whitespace(text: str) -> str:
    """Even out line ends, trailing spaces and runs of blank lines, so that who saved a file does not change a chunk."""
    lines = files.unix_line_ends(text.strip("\ufeff\x1a")).split("\n")
    return re.sub(r"\n{3,}", "\n\n", "\n".join(line.rstrip(" \t") for line in lines)).strip()


def _as_unicode(file_name: str) -> str:
    """Escape the bytes of a file's name that are not UTF-8."""
    return os.fsencode(file_name).decode("utf-8", "backslashreplace")
