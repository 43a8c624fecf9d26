"""Read the documents that a command was given as files."""

import logging
from collections.abc import Sequence
from pathlib import Path

from jblend.host import files

log = logging.getLogger(__name__)


def read_documents(paths: Sequence[Path], encoding: str | None) -> list[str]:
    """Return each file's text, and warn of any that has none, since the answer would silently go without it."""
    texts = [files.read_text(path, encoding=encoding) for path in paths]
    for path, text in zip(paths, texts, strict=True):
        if not text.strip():
            log.warning("%s is empty, so the model sees nothing of it", path)
    return texts
