"""Read and write users' files. They have any line ends, and are UTF-8, -16 or -32 unless an `encoding` is named."""

import codecs
import gzip
import io
import json
import os
import re
import tomllib
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from jblend import errors
from jblend.errors import JblendError

LARGEST_TEXT = 16 * 2**20  # of a document, a configuration, or one line of JSON Lines
SIGN_OF_BINARY = re.compile("[\x00-\x06\x0e-\x19]|^%PDF-")
BLANKS = " \t\n\ufeff\x1a"  # joined files have a BOM inside, and DOS ends a file with ^Z
NOT_BLANK = re.compile(f"[^{BLANKS}]")

# A codec error handler that puts `BAD_BYTES` for what it cannot decode, so that one bad line does not end the read.
MARK_BAD_BYTES = "jblend-mark"
BAD_BYTES = "\udcff"  # no valid text decodes to this
codecs.register_error(MARK_BAD_BYTES, lambda error: (BAD_BYTES, error.end))
NOT_UNICODE = "it is not Unicode text; save the file as UTF-8, or name its encoding (--encoding)"


def read_text(path: Path, limit: int = LARGEST_TEXT, encoding: str | None = None) -> str:
    """Return a whole file's text, with Unix line ends. A binary file, or one over `limit` bytes, is refused."""
    return decode_text(read_bytes(path, limit), path, encoding)


def read_bytes(path: Path, limit: int) -> bytes:
    """Return a whole file's bytes, unzipped if its name ends in .gz. More than `limit` of them are refused."""
    with _reading(path) as file:
        too_large = os.fstat(file.fileno()).st_size > limit  # a pipe has no size, so the read is bounded too
        data = b"" if too_large else file.read(limit + 1)
    if too_large or len(data) > limit:
        raise JblendError(f"{path} is over the limit of {limit // 2**20:,} MiB")
    return data


def decode_text(data: bytes, path: Path, encoding: str | None = None) -> str:
    """Return the text in the bytes of the file `path`, with Unix line ends. Binary data is refused."""
    try:
        text = data.decode(require_encoding(encoding) or json.detect_encoding(data))
    except UnicodeError as error:
        raise JblendError(
            f"{path} is not {encoding or 'Unicode'} text (at byte {getattr(error, 'start', 0):,}); if it is text, "
            "save it as UTF-8, or name its encoding (--encoding)"
        ) from None
    if SIGN_OF_BINARY.search(text):
        raise JblendError(f"{path} is not a text file")
    return unix_line_ends(text.removeprefix("\ufeff"))


def unix_line_ends(text: str) -> str:
    """Make each line end a newline. Carriage returns before a newline are part of it, and any other ends a line."""
    return re.sub("\r+\n?", lambda run: "\n" if run[0].endswith("\n") else "\n" * len(run[0]), text)


def require_encoding(encoding: Any) -> str | None:
    """Return the name of a text encoding that Python knows, or None."""
    try:
        return encoding if encoding is None else io.TextIOWrapper(io.BytesIO(), encoding).encoding
    except (LookupError, TypeError, ValueError):
        raise errors.invalid_value("encoding", "a name such as cp1252, latin-1 or gb18030", encoding) from None


def format_suffix(path: Path) -> str:
    """Return the suffix that says a file's format, in lower case. That of "a.jsonl.gz" is ".jsonl"."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_config(path: Path, newest_version: int = 1) -> dict[str, Any]:
    """Read a table from TOML, or from JSON if the file opens with a brace. Its `version` is checked and removed."""
    text = read_text(path)
    with errors.prefixed(path):
        try:
            table = parse_object(text) if text.lstrip().startswith("{") else tomllib.loads(text)
        except (ValueError, RecursionError) as error:
            raise JblendError(f"it is not valid TOML: {error}") from None
        require_version(table.pop("version", 1), newest_version)
    return table


def beside(folder: Path, name: str | os.PathLike[str]) -> Path:
    """Resolve a path that a config file in `folder` names. An absolute one stays as it is."""
    return folder / os.path.expanduser(name)


def settings_beside(folder: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return an engine's settings with `store` and `profile` resolved from `folder`, unless they are URLs."""
    resolved = dict(settings)
    for name in ("store", "profile"):
        value = settings.get(name)
        if isinstance(value, str | os.PathLike) and value and "://" not in str(value):
            resolved[name] = str(beside(folder, value))
    return resolved


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    """Read one of a model's JSON files. As in transformers, any size will do, and the last of a repeated name wins."""
    if optional and not path.exists():
        return {}
    try:
        with _reading(path) as file:
            value = json.load(file)
    except (ValueError, RecursionError) as error:
        raise JblendError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise errors.invalid_value(str(path), "a JSON object", value)
    return value


def read_values(path: Path, limit: int, encoding: str | None = None) -> Iterator[tuple[int, Any]]:
    """Yield (first line's number, value) for each top-level value of a file: one for JSON, and many for JSON Lines."""
    text = read_text(path, limit, encoding)
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    line_number = 1
    start = 0
    next_value = NOT_BLANK.search(text)
    while next_value:
        line_number += text.count("\n", start, next_value.start())
        start = next_value.start()
        try:
            value, stop = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise JblendError(f"{path} is not valid JSON or JSON Lines: {error}") from None
        yield line_number, value
        next_value = NOT_BLANK.search(text, stop)


def require_version(version: Any, newest: int = 1) -> None:
    """Refuse a file's `version` unless it is from 1 to `newest`."""
    if version not in range(1, newest + 1):
        known = "1, the only one" if newest == 1 else f"from 1 to {newest}, the only ones"
        raise errors.invalid_value("version", f"{known} that this jblend reads", version)


def read_lines(path: Path, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Yield (number, text) for each line that is not blank.

    A line that is too long or not Unicode is yielded too, for `require_sound_line` to refuse, so it spoils no other.
    """
    for number, line in read_raw_lines(path, encoding):
        if len(line) > LARGEST_TEXT:
            yield number, line
        elif NOT_BLANK.search(line):
            yield number, line.strip(BLANKS)


def read_raw_lines(path: Path, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Yield (number, text) for every line, with its newline. What is not text comes as `BAD_BYTES`.

    Of a line that is too long comes just enough to show that.
    """
    with _reading(path) as raw:
        encoding = require_encoding(encoding) or json.detect_encoding(raw.peek(4)[:4])
        with io.TextIOWrapper(raw, encoding, errors=MARK_BAD_BYTES) as file:
            for number, line in enumerate(iter(lambda: file.readline(LARGEST_TEXT + 1), ""), 1):
                rest = line
                while len(rest) > LARGEST_TEXT and not rest.endswith("\n"):
                    rest = file.readline(LARGEST_TEXT + 1)
                yield number, line


def require_sound_line(text: str) -> None:
    """Refuse a line that is too long, or that held bytes which are not text."""
    if len(text) > LARGEST_TEXT:
        raise JblendError(f"it is over the limit of {LARGEST_TEXT:,} characters")
    if BAD_BYTES in text:
        raise JblendError(NOT_UNICODE)


def whole_float_as_int(value: Any) -> Any:
    """Return 2.0 as 2, and anything else as it is. pandas writes whole numbers so if their column has gaps."""
    is_exact_int = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_exact_int else value


def parse_object(text: str) -> dict[str, Any]:
    """Parse one JSON object. Errors call the text "it", so the caller prefixes them with where it came from."""
    require_sound_line(text)
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise JblendError(f"it is not valid JSON: {str(error).replace('line 1 ', '')}") from None
    if not isinstance(value, dict):
        raise errors.invalid_value("it", "one JSON object", value)
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for name, value in pairs:
        if table.setdefault(name, value) is not value:
            raise ValueError(f"the name {name[:50]!r} is given twice")
    return table


@contextmanager
def writing(path: str | os.PathLike[str], mode: str = "w") -> Iterator[TextIO]:
    """Open a file to write as UTF-8 with Unix line ends. An `OSError` in the block becomes a `JblendError`."""
    if not isinstance(path, str | os.PathLike):
        raise errors.invalid_value("the path", "a string or a Path", path)
    with reporting_errors("write", path), open(path, mode, encoding="utf-8", newline="\n") as file:
        yield file  # type: ignore[misc]


@contextmanager
def reporting_errors(verb: str, path: object) -> Iterator[None]:
    """Turn an `OSError` in the block into a `JblendError` that reads "cannot VERB PATH: reason"."""
    try:
        yield
    except OSError as error:
        raise JblendError(f"cannot {verb} {path}: {error.strerror or error}") from None


@contextmanager
def _reading(path: Path) -> Iterator[Any]:
    """Open a file's bytes, through gzip if its name ends in .gz."""
    try:
        with (
            reporting_errors("read", path),
            gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file,
        ):
            yield file
    except (EOFError, zlib.error, UnicodeError) as error:
        raise JblendError(f"cannot read {path}: {error}") from None
