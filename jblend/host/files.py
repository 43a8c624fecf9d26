"""Read and write users' files. They are UTF-8, -16 or -32, with any line ends; other encodings cannot be told apart."""

import codecs
import io
import json
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from jblend import errors
from jblend.errors import JblendError

LARGEST_TEXT = 16 * 2**20  # of a document, a configuration, or one line of JSON Lines
BINARY = re.compile("[\x00-\x06\x0e-\x19]|^%PDF-")
VALUE = re.compile("[^ \t\n\ufeff\x1a]")  # where the next one starts
UNREADABLE = "\udcff"  # no text decodes to this, so it can mark bad bytes without ending the read
codecs.register_error("jblend-mark", lambda error: (UNREADABLE, error.end))


def read_text(path: Path, limit: int = LARGEST_TEXT) -> str:
    with _reading(path) as file:
        too_large = os.fstat(file.fileno()).st_size > limit  # a pipe has no size, so the read is bounded too
        data = b"" if too_large else file.read(limit + 1)
    if too_large or len(data) > limit:
        raise JblendError(f"{path} is over the limit of {limit // 2**20:,} MiB")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise JblendError(
            f"{path} is not Unicode text (at byte {error.start:,}); if it is text, save it as UTF-8"
        ) from None
    if BINARY.search(text):
        raise JblendError(f"{path} is not a text file")
    return re.sub("\r*\n|\r", "\n", text)


def read_config(path: Path) -> dict[str, Any]:
    """TOML, or JSON if it opens with a brace. A `version` other than 1 is refused."""
    text = read_text(path)
    with errors.prefixed(path):
        try:
            table = parse_object(text) if text.lstrip().startswith("{") else tomllib.loads(text)
        except (ValueError, RecursionError) as error:
            raise JblendError(f"it is not valid TOML: {error}") from None
        require_version(table.pop("version", 1))
    return table


def beside(folder: Path, name: str | os.PathLike[str]) -> Path:
    """Paths in a configuration start from its folder."""
    return folder / os.path.expanduser(name)


def settings_beside(folder: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    """An engine's settings, whose `store` and `profile` start from `folder` unless they are URLs."""
    is_path = lambda value: isinstance(value, str | os.PathLike) and value and "://" not in str(value)
    paths = [name for name in ("store", "profile") if is_path(settings.get(name))]
    return {**settings} | {name: str(beside(folder, settings[name])) for name in paths}


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    """A model's file. As in transformers, it has no limit of size, and the last of a repeated name holds."""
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


def read_values(path: Path, limit: int) -> Iterator[tuple[int, Any]]:
    """Each JSON value of a file with the line that it starts on: one for JSON, and many for JSON Lines."""
    text, decoder, line, done = read_text(path, limit), json.JSONDecoder(object_pairs_hook=_without_repeats), 1, 0
    found = VALUE.search(text)
    while found:
        line, done = line + text.count("\n", done, found.start()), found.start()
        try:
            value, stop = decoder.raw_decode(text, done)
        except (ValueError, RecursionError) as error:
            raise JblendError(f"{path} is not valid JSON or JSON Lines: {error}") from None
        yield line, value
        found = VALUE.search(text, stop)


def require_version(version: Any) -> None:
    if version != 1:
        raise errors.invalid_value("version", "1, the only one that this jblend reads", version)


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers, for `parse_object`. One bad line spoils no other."""
    with streaming(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(LARGEST_TEXT + 1), ""), 1):
            rest = line
            while len(rest) > LARGEST_TEXT and not rest.endswith("\n"):
                rest = file.readline(LARGEST_TEXT + 1)
            if len(line) > LARGEST_TEXT:
                yield number, line
            elif text := line.strip(" \t\n\ufeff\x1a"):  # joined files have a BOM inside, and DOS ends one with ^Z
                yield number, text


def parse_object(text: str) -> dict[str, Any]:
    if len(text) > LARGEST_TEXT:
        raise JblendError(f"it is over the limit of {LARGEST_TEXT:,} characters")
    if UNREADABLE in text:
        raise JblendError("it is not Unicode text; save the file as UTF-8")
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
def streaming(path: Path) -> Iterator[TextIO]:
    """Bytes that are not text come as `UNREADABLE`."""
    with _reading(path) as raw, io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]), "jblend-mark") as file:
        yield file


@contextmanager
def writing(path: str | os.PathLike[str], mode: str = "w") -> Iterator[TextIO]:
    if not isinstance(path, str | os.PathLike):
        raise errors.invalid_value("the path", "a string or a Path", path)
    with reporting_errors("write", path), open(path, mode, encoding="utf-8", newline="\n") as file:
        yield file  # type: ignore[misc]


@contextmanager
def reporting_errors(verb: str, path: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise JblendError(f"cannot {verb} {path}: {error.strerror or error}") from None


@contextmanager
def _reading(path: Path) -> Iterator[io.BufferedReader]:
    with reporting_errors("read", path), path.open("rb") as file:
        yield file
