"""Read a user's text file."""

import json
import re
from pathlib import Path

from jblend.errors import JblendError

LARGEST_FILE = 16 * 2**20
BINARY = re.compile("[\x00-\x06\x0e-\x19]|^%PDF-")


def read_text(path: Path) -> str:
    """UTF-8, -16 or -32, with any line ends. Other encodings cannot be told apart, so they are refused."""
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise JblendError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > LARGEST_FILE:
        raise JblendError(f"{path} is over the limit of {LARGEST_FILE // 2**20} MiB for a document")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise JblendError(
            f"{path} is not Unicode text (at byte {error.start:,}); if it is text, save it as UTF-8"
        ) from None
    if BINARY.search(text):
        raise JblendError(f"{path} is not a text file")
    return re.sub("\r*\n|\r", "\n", text)
