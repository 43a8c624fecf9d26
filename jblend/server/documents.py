"""Post, list and delete documents for `/v1/documents`, within the caller's salt."""

import errno
import logging
import os
from collections.abc import Callable
from threading import Event
from typing import NamedTuple

from jblend import errors
from jblend.engine import DocumentPage, DocumentRegistry
from jblend.errors import JblendError
from jblend.messages.request import Request
from jblend.selectors import FullPrefill
from jblend.server.api_error import APIError
from jblend.server.options import ServerOptions
from jblend.server.preprocessor import Preprocessor
from jblend.server.protocol import Document, DocumentsBody
from jblend.server.request_documents import hiding_late_failures, hiding_the_store

log = logging.getLogger(__name__)
MAX_ID_CHARACTERS = 1000
READ_ONLY_REASONS = [os.strerror(number).lower() for number in (errno.EROFS, errno.EACCES)]


class Posted(NamedTuple):
    """What posting made: a request that encodes each chunk, and the ids that now name a document."""

    requests: list[Request]
    registered: list[str]


class DocumentService:
    """Changes and lists documents for clients. Its methods wait for the store, so they run in threads."""

    def __init__(
        self,
        registry: DocumentRegistry,
        preprocessor: Preprocessor,
        options: ServerOptions,
        forget_chunks: Callable[[set[bytes]], None],
    ) -> None:
        self._registry = registry
        self._preprocessor = preprocessor
        self._writes = options.document_writes
        self._forget_chunks = forget_chunks

    def post(self, body: DocumentsBody, abandoned: Event) -> Posted:
        """Register the documents that have both an id and a text. Of several with one id, the last gets it."""
        self._require_writes()
        processor = self._preprocessor.processor_for(body.model)
        selector = self._preprocessor.selector_for(body)
        if isinstance(selector, FullPrefill):
            raise JblendError("full prefill caches no documents; name the selector that will blend them")
        checked = self._preprocessor.documents_of(body, abandoned).add_listed(body.documents)
        places_by_id = {}
        for index, document in enumerate(checked):
            id = _given_id(f"documents[{index}].id", body.documents[index])
            if id and document.get("store") and document["text"].strip():
                places_by_id[id] = index

        def encoding_requests(places: set[int]) -> list[Request]:
            chosen = [each if index in places else "" for index, each in enumerate(checked)]  # errors keep their index
            with hiding_late_failures():
                requests = processor.document_requests(chosen, selector, body.cache_salt)
            for request in requests:
                self._preprocessor.check_tokens("a document", len(request.prompt.ids))
            return requests

        # The others go first, so that nothing is registered if one of them is refused.
        named_places = set(places_by_id.values())
        requests = encoding_requests(set(range(len(checked))) - named_places)
        texts_by_id = {id: checked[index]["text"] for id, index in places_by_id.items()}
        named_requests = self._register(body, texts_by_id) if texts_by_id else []
        if named_requests is None:
            return Posted(requests + encoding_requests(named_places), registered=[])
        return Posted(requests + named_requests, registered=list(texts_by_id))

    def page(self, salt: str, after: str | None, limit: int) -> DocumentPage:
        with hiding_the_store("list its documents"):
            return self._registry.page(salt, after, limit)

    def remove(self, id: str, salt: str) -> None:
        self._require_writes()
        try:
            with hiding_the_store(f"delete the document {id[:200]!r}"):
                self._forget_chunks(self._registry.remove(id, salt))
        except errors.UnknownDocument as error:
            raise APIError(404, str(error), code="document_not_found", param="id") from None

    def _register(self, body: DocumentsBody, texts_by_id: dict[str, str]) -> list[Request] | None:
        """Register documents. Returns None if the store is read-only, where they can still be encoded into memory."""
        with hiding_the_store("register the documents"):
            try:
                return self._registry.register(
                    self._preprocessor.processor_for(body.model),
                    list(texts_by_id.items()),
                    self._preprocessor.selector_for(body),
                    body.cache_salt,
                    max_chunk_tokens=self._preprocessor.max_prompt_tokens,
                )
            except errors.StoreUnavailable as error:
                if not any(reason in str(error).lower() for reason in READ_ONLY_REASONS):
                    raise
                log.warning("posted documents were not registered: %s", error)
                return None

    def _require_writes(self) -> None:
        if not self._writes:
            raise APIError(403, "this server's documents cannot be changed by clients", code="document_writes_off")


def _given_id(field: str, document: str | Document) -> str:
    """Return the id that a document gives beside its text, or an empty string."""
    if isinstance(document, str) or document.id is None or document.text is None:
        return ""
    id = errors.require_text(field, str(document.id))
    if len(id) > MAX_ID_CHARACTERS:
        raise errors.invalid_value(field, f"at most {MAX_ID_CHARACTERS:,} characters long", id)
    return id
