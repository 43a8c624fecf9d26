"""A document as a caller gives it: a text, a text with a title, or the id of an indexed one."""

from collections.abc import Mapping
from typing import Any

from jblend import errors

# A text; {"id": ...}; or {"text": ..., "store": False}, for a text whose KV must not be written to the store.
CheckedDocument = str | dict[str, Any]


def titled(title: str, text: str) -> str:
    """Return the text under a line with its title, unless it starts with that line or one of the two is empty."""
    return f"{title}\n{text}" if title and text and not text.startswith(title + "\n") else text or title


def may_store(store: Any) -> bool:
    """Read a document's key `store`. Any way to write false forbids it, and another value is the retriever's own."""
    return not (isinstance(store, bool | int | str) and str(store).lower() in ("false", "0"))


def checked_document(name: str, document: Any) -> CheckedDocument:
    """Check a document, and put any title above its text. `name` is for the message.

    A text goes before an id, and other keys are ignored: retrievers attach scores and sources.
    """
    if not isinstance(document, Mapping):
        return errors.require_text(name, document)
    given = {key: value for key, value in document.items() if value is not None}
    if "text" in given:
        title = errors.require_text(f"the title of {name}", given.get("title", ""))
        text = titled(title, errors.require_text(f"the text of {name}", given["text"]))
        return text if may_store(given.get("store")) else {"text": text, "store": False}
    if "id" not in given or "title" in given:
        raise errors.invalid_value(name, 'a string, {"text": ...}, or {"id": ...} for one that is indexed', document)
    id = given["id"]
    return {"id": str(id) if type(id) is int else errors.require_text(f"the id of {name}", id)}
