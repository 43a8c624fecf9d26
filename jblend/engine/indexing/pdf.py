"""Read the text of a PDF, with pypdf from the `documents` extra."""

import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pypdf

from jblend import errors
from jblend.errors import JblendError
from jblend.host import files

log = logging.getLogger(__name__)

MAX_PDF_BYTES = 256 * 2**20
MAX_PAGES = 10_000
MAX_NAMED_PAGES = 20


def read_pdf(path: Path) -> str:
    """Return the text of a PDF's pages, with a newline between two.

    A page's text is what `extract_text()` gives, with the spaces that end its lines, because that is what
    applications' loaders put in their prompts.
    """
    data = files.read_bytes(path, MAX_PDF_BYTES)
    with errors.prefixed(path), _collecting_complaints() as complaints:
        pages = _read_pages(data)
        if not any(pages) and complaints:
            raise JblendError(f"it has no text that can be read, so it is scanned or damaged: {complaints[0]}")
        if not any(pages):
            raise JblendError("it has no text; if it is scanned, run it through OCR first")
    if complaints:
        log.warning("%s may be damaged, and its text incomplete: %s", path, complaints[0])
    empty = [str(number) for number, text in enumerate(pages, 1) if not text]
    if empty:
        listed = ", ".join(empty[:MAX_NAMED_PAGES]) + (" and more" if len(empty) > MAX_NAMED_PAGES else "")
        log.warning("%s: pages without text, as scanned ones are: %s", path, listed)
    text = "\n".join(filter(None, pages))
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # a font can map to half a character


def _read_pages(data: bytes) -> list[str]:
    """Return each page's text. A PDF that is only locked against changes has an empty password, and is read."""
    pages = []
    characters = 0
    try:
        reader = pypdf.PdfReader(io.BytesIO(data))
        if len(reader.pages) > MAX_PAGES:
            raise JblendError(f"it is over the limit of {MAX_PAGES:,} pages")
        for page in reader.pages:
            pages.append(page.extract_text().strip())
            characters += len(pages[-1])
            if characters > files.LARGEST_TEXT:
                raise JblendError(f"its text is over the limit of {files.LARGEST_TEXT:,} characters")
    except JblendError:
        raise
    except pypdf.errors.FileNotDecryptedError:
        raise JblendError("it is encrypted; save a copy without the password") from None
    except pypdf.errors.DependencyError as error:
        raise JblendError(f'{error}: pip install "jblend[documents]"') from None
    except Exception as error:  # damage also comes out of pypdf as KeyError, TypeError, RecursionError and others
        raise JblendError(f"it is damaged, or is not a PDF ({type(error).__name__}: {str(error)[:200]})") from None
    return pages


class _Complaints(logging.Handler):
    """Keeps the warnings that it is given."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage()[:200])


@contextmanager
def _collecting_complaints() -> Iterator[list[str]]:
    """Collect what pypdf logs in the block. It reads past much damage, and its warnings do not name the file."""
    logger = logging.getLogger("pypdf")
    handler = _Complaints()
    logger.addHandler(handler)
    try:
        yield handler.messages
    finally:
        logger.removeHandler(handler)
