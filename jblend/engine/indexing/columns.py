"""Find the columns that hold a document, in a table's header or in a JSON object's keys."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jblend.errors import JblendError

# In order of preference, and as `_normalize_name` spells them.
USUAL_TEXT_COLUMNS = (
    "text", "content", "contents", "pagecontent", "body", "document", "passage", "context", "segment",
)  # fmt: skip
USUAL_ID_COLUMNS = ("id", "docid", "documentid")
PASSAGE_ID_COLUMNS = ("id", "pid", "docid", "documentid")  # MS MARCO's passages also have their document's id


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
        id = _find_column(names, self.id, PASSAGE_ID_COLUMNS if text == "passage" else USUAL_ID_COLUMNS)
        if id is None and self.id is not None:
            raise _no_such_column(names, self.id)
        return ColumnNames(text, id, None if title == text else title)

    def are_in(self, header: Iterable[str]) -> bool:
        """Say whether `pick` would succeed."""
        try:
            self.pick(header)
        except JblendError:
            return False
        return True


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
    hint = "" if requested is not None else "; name the one with the text (--text-column)"
    listed = ", ".join(map(repr, names))
    return JblendError(f"it has no column {'text' if requested is None else requested!r}, only {listed[:200]}{hint}")


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()
