"""Show progress and untrusted text on a terminal."""

import logging
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

from rich.console import Console, RenderableType

# All but tab and newline, and lone surrogates too.
CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
ERASE_LINE = "\x1b[2K"
PIPED_WIDTH = 110  # of tables, when standard output is no terminal


def printable(text: str) -> str:
    """Escape control characters, so that a document or an answer cannot drive the terminal."""
    return CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def show(*results: RenderableType, end: str = "\n") -> None:
    """Print strings and rich's tables on standard output. A string is escaped, and is neither markup nor wrapped."""
    _erase_progress_line()
    for result in results:
        if isinstance(result, str):
            encoding = sys.stdout.encoding or "utf-8"
            print(printable(result).encode(encoding, "backslashreplace").decode(encoding), end=end, flush=True)
        else:
            width = None if sys.stdout.isatty() else PIPED_WIDTH
            Console(markup=False, highlight=False, emoji=False, width=width).print(result)


class _ProgressHandler(logging.Handler):
    """Prints log messages on standard error. On a terminal, one that is below a warning is replaced by the next."""

    line_on_screen = False  # whether such a message is there to erase; kept on the class, since there is one terminal

    def __init__(self) -> None:
        super().__init__()
        self._started_at = perf_counter()

    def emit(self, record: logging.LogRecord) -> None:
        _erase_progress_line()
        line = f"[{perf_counter() - self._started_at:5.1f} s] {printable(record.getMessage())}"
        _ProgressHandler.line_on_screen = sys.stderr.isatty() and record.levelno < logging.WARNING
        if _ProgressHandler.line_on_screen:
            print(line[: shutil.get_terminal_size().columns - 1], end="\r", file=sys.stderr, flush=True)
        else:
            print(line, file=sys.stderr, flush=True)


def _erase_progress_line() -> None:
    if _ProgressHandler.line_on_screen:
        print(ERASE_LINE, end="", file=sys.stderr, flush=True)
        _ProgressHandler.line_on_screen = False


@contextmanager
def progress() -> Iterator[None]:
    """Inside the block, show on standard error what the package logs: downloads, compiles and encoding."""
    logger = logging.getLogger("jblend")
    handler = _ProgressHandler()
    old_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        _erase_progress_line()
        logger.removeHandler(handler)
        logger.setLevel(old_level)


@contextmanager
def quiet(module: str, everything: bool = False) -> Iterator[None]:
    """Hide one module's progress, where it would bury the command's own. `everything` hides its warnings too."""
    logger = logging.getLogger(module)
    old_level = logger.level
    logger.setLevel(logging.ERROR if everything else logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(old_level)
