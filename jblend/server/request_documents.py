"""Check and count the documents of one request, wherever they stand, and look up those that it names by id."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from threading import Event
from typing import Any

from jblend import errors
from jblend.engine import IndexedChunks, InputProcessor
from jblend.errors import JblendError
from jblend.server.api_error import CLIENT_CLOSED_REQUEST, APIError
from jblend.server.options import ServerOptions
from jblend.server.protocol import Document
from jblend.server.separator import Separator
from jblend.text.document import checked_document, may_store, titled
from jblend.text.prompt import AnyPrompt, Source, TokenPrompt

log = logging.getLogger(__name__)


class RequestDocuments:
    """The documents of one request. Each goes through `add`, and then `lay_out` or `sources` tokenizes them."""

    def __init__(self, processor: InputProcessor, options: ServerOptions, salt: str, abandoned: Event) -> None:
        self._processor = processor
        self._options = options
        self._separator = Separator(options.separator)
        self._salt = salt
        self._abandoned = abandoned
        self._count = 0
        self._indexed: list[IndexedChunks] = []
        self._indexed_characters = 0

    def add(self, field: str, document: str | Document) -> dict[str, Any]:
        """Check and count a document. Returns `{"text", "store"}` with any title in the text, or `{"id"}`."""
        self.count(field)
        if isinstance(document, str):
            document = Document.model_construct(text=document)
        if document.text is not None:
            text = errors.require_text(field, titled(document.title or "", document.text))
            return {"text": self._separator.as_blank_lines(text), "store": may_store(document.store)}
        if document.id is None or document.title is not None:
            raise JblendError(f"{field}: it must have a text, or only the id of an indexed document")
        id = errors.require_text(f"{field}.id", str(document.id))
        self._look_up(field, id)
        return {"id": id}

    def add_listed(self, documents: Sequence[str | Document]) -> list[dict[str, Any]]:
        """Add those of the body's own field `documents`."""
        return [self.add(f"documents[{index}]", document) for index, document in enumerate(documents)]

    def count(self, field: str, number: int = 1) -> None:
        """Count documents toward `max_documents`."""
        self._count += number
        limit = self._options.max_documents
        if self._count > limit:
            message = f"{field}: that makes {self._count:,} documents, over this server's limit of {limit:,}"
            raise APIError(400, message, param=field.partition("[")[0])

    def lay_out(self, prompt: AnyPrompt, detect: bool) -> TokenPrompt:
        """Tokenize a prompt. With `detect`, and if the engine does so, also find indexed text in it."""
        with hiding_late_failures():
            return self._processor.lay_out(prompt, detect)

    def sources(self, documents: Sequence[dict[str, Any]]) -> list[Source]:
        """Return the chunks of documents that `add` returned, without the blank ones."""
        sources: list[Source] = []
        with hiding_late_failures():
            for document in documents:
                sources += self._processor.document_sources(checked_document("it", document), self._salt, [])
        return [source for source in sources if source.ids]

    def record_keys(self) -> None:
        """Note in the store which KV the named documents now have. This comes last: a refusal must write nothing."""
        if self._options.document_writes:
            self._processor.link_indexed(self._indexed, self._salt)

    def _look_up(self, field: str, name: str) -> None:
        """Look up an id. Its text counts toward `max_body_bytes`, so it buys no more work than sending that would."""
        if self._abandoned.is_set():
            raise APIError(CLIENT_CLOSED_REQUEST, "the client has left")
        with hiding_the_store(f"look up the document {name[:200]!r}"):
            try:
                found = self._processor.find_indexed(name, self._salt)
            except errors.UnknownDocument:
                message = f"{field}: this server has no indexed document {name[:200]!r}"
                raise APIError(400, message, param=field) from None
        self._indexed_characters += sum(map(len, found.texts))
        if self._indexed_characters > self._options.max_body_bytes:
            limit = f"this server's limit of {self._options.max_body_bytes:,} characters"
            message = f"{field}: the documents that are named by id are over {limit}; name passages, as ID#N"
            raise APIError(400, message, code="context_length_exceeded", param=field.partition("[")[0])
        self._indexed.append(found)


@contextmanager
def hiding_the_store(action: str) -> Iterator[None]:
    """Turn a failure of the store into a 503. Its own message names its path, so that goes only to the log."""
    try:
        yield
    except errors.StoreUnavailable as error:
        log.warning("%s", error)
        raise APIError(503, f"the store could not {action}") from None


@contextmanager
def hiding_late_failures() -> Iterator[None]:
    """Hide the store's path if it fails, or loses a document, after `add` has looked all ids up."""
    with hiding_the_store("look up a document"):
        try:
            yield
        except errors.UnknownDocument:
            raise APIError(400, "a document that the request names has just been deleted") from None
