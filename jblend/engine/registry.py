"""Register, list and remove documents within one salt, for the server's /v1/documents.

The store's modules are imported where they are used, since an engine without a store needs none of their libraries.
"""

import logging
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from jblend import errors
from jblend.engine.corpus import Corpus
from jblend.engine.input_processor import InputProcessor
from jblend.errors import JblendError
from jblend.hooks import AnyMethod
from jblend.host import files
from jblend.messages.request import Request
from jblend.store.workers import ThreadPool

if TYPE_CHECKING:
    from jblend.engine.indexing.sources import SourceDocument

log = logging.getLogger(__name__)
Result = TypeVar("Result")

DEADLINE_SECONDS = 120  # for the store's share of one call
MAX_PAGE_DOCUMENTS = 1000
# An engine without a store keeps this much in memory. Past either, it forgets the oldest until a tenth is free.
MAX_MEMORY_DOCUMENTS = 10_000
MAX_MEMORY_CHARACTERS = 2**25


class DocumentInfo(NamedTuple):
    """A document in a listing."""

    id: str
    chunks: int
    characters: int


class DocumentPage(NamedTuple):
    """Part of a listing."""

    documents: list[DocumentInfo]
    has_more: bool


class DocumentRegistry:
    """The documents of each salt. Those of the empty salt are the operator's, which `Engine.index` writes too.

    Methods wait for the store and never touch the scheduler, so other threads may call them while the engine steps.
    They raise `StoreUnavailable` if the store fails or is late.
    """

    def __init__(self, corpus: Corpus) -> None:
        self._corpus = corpus
        self._readers = ThreadPool(max_threads=8, stall_seconds=DEADLINE_SECONDS)
        self._writer = ThreadPool(max_threads=1, stall_seconds=DEADLINE_SECONDS)  # so changes happen in order
        self._characters_in_memory: OrderedDict[tuple[str, str], int] = OrderedDict()  # by salt and id, oldest first

    def register(
        self,
        processor: InputProcessor,
        documents: Sequence[tuple[str, str]],
        selector: AnyMethod | None,
        salt: str,
        *,
        max_chunk_tokens: int | None = None,
    ) -> list[Request]:
        """Record documents, each an id and a text, in place of any that the salt has by those ids.

        All are checked before any is recorded. Returns a request for each chunk, which encodes it.
        """
        from jblend.engine.indexing.recording import Recorder, choose_chunk_tokens

        checked = _checked_documents(documents)
        records = self._corpus.records.of_salt(errors.require_text("cache_salt", salt))
        processor.tokenize_document("")  # refuses a model without a tokenizer
        chunk_tokens = choose_chunk_tokens(processor)
        chunk_tokens = min(chunk_tokens, max_chunk_tokens or chunk_tokens)

        recorder = self._run(self._readers, lambda: Recorder(processor, records, salt, selector, chunk_tokens))
        earlier = self._run(self._readers, lambda: {each.id: records.get_unless_damaged(each.id) for each in checked})
        split = [recorder.split(document, earlier[document.id], keep_whole=True) for document in checked]

        def write() -> None:
            for document in split:
                recorder.record(document)
            recorder.publish()
            if not self._corpus.has_store:
                self._note_in_memory(salt, checked)

        self._run(self._writer, write)
        return [request for document in split for request in document.requests]

    def page(self, salt: str, after: str | None = None, limit: int = 100) -> DocumentPage:
        """List up to `limit` of a salt's documents, in a fixed order. `after` is the last id of the page before."""
        from jblend.store import upkeep

        errors.require_text("cache_salt", salt)
        errors.require_int("limit", limit, 1, MAX_PAGE_DOCUMENTS)
        if after is not None:
            errors.require_text("after", after)

        def read() -> DocumentPage:
            documents = islice(upkeep.readable_documents(self._corpus.records.folder, salt, after), limit + 1)
            listed = [DocumentInfo(each.id, len(each.chunks), sum(map(len, each.chunks))) for each in documents]
            return DocumentPage(listed[:limit], has_more=len(listed) > limit)

        return self._run(self._readers, read)

    def remove(self, id: str, salt: str) -> set[bytes]:
        """Delete one of a salt's documents, and return the keys of the KV that went with it."""
        from jblend.store import upkeep

        errors.require_text("the id", id)
        records = self._corpus.records.of_salt(errors.require_text("cache_salt", salt))

        def delete() -> set[bytes]:
            self._corpus.wait_for_links()
            document = records.get(id)
            if document is None:
                raise errors.UnknownDocument(f"there is no document {id[:200]!r} under that cache_salt")
            if not self._corpus.has_store:
                self._forget([(salt, id)])
                return set(document.keys)
            keys = upkeep.remove(records.folder, [id], salt)
            self._corpus.expire()
            return keys

        return self._run(self._writer, delete)

    def _run(self, threads: ThreadPool, work: Callable[[], Result]) -> Result:
        """Run the store's share of a call on other threads, so that the caller is let go if the store hangs."""
        folder = self._corpus.records.folder
        future = None if threads.stalled else threads.submit(work)
        if future is None or not wait([future], DEADLINE_SECONDS).done:
            if future:
                future.cancel()
            raise errors.StoreUnavailable(f"the store {folder} did not answer in {DEADLINE_SECONDS} s")
        try:
            with files.reporting_errors("use the store", folder):
                return future.result()
        except errors.UnknownDocument:
            raise
        except JblendError as error:
            raise errors.StoreUnavailable(str(error)) from None

    def _note_in_memory(self, salt: str, documents: list["SourceDocument"]) -> None:
        """Count documents that an engine without a store has registered, and keep the limits."""
        sizes = self._characters_in_memory
        for document in documents:
            sizes[salt, document.id] = len(document.text)
            sizes.move_to_end((salt, document.id))
        characters = sum(sizes.values())
        if len(sizes) <= MAX_MEMORY_DOCUMENTS and characters <= MAX_MEMORY_CHARACTERS:
            return
        oldest: list[tuple[str, str]] = []
        for salt_and_id, size in sizes.items():
            if len(sizes) - len(oldest) <= 0.9 * MAX_MEMORY_DOCUMENTS and characters <= 0.9 * MAX_MEMORY_CHARACTERS:
                break
            oldest.append(salt_and_id)
            characters -= size
        log.warning("forgetting the %d oldest registered documents; an engine with a `store` keeps all", len(oldest))
        self._forget(oldest)

    def _forget(self, salts_and_ids: list[tuple[str, str]]) -> None:
        """Remove documents from memory. Unlike `upkeep.remove`, this leaves no tombstones to pile up."""
        from jblend.store.documents import CHUNK_ID, record_key

        keys_by_salt = defaultdict(set)
        for salt, id in salts_and_ids:
            records = self._corpus.records.of_salt(salt)
            chunk_id = CHUNK_ID.fullmatch(id)
            records.remove(id, retire=bool(chunk_id and records.get(chunk_id["document_id"])))
            keys_by_salt[salt].add(record_key(id, records.owner))
            self._characters_in_memory.pop((salt, id), None)
        for salt, keys in keys_by_salt.items():
            self._corpus.indexes.index(salt).remove(keys)
        self._corpus.expire()


def _checked_documents(documents: Sequence[tuple[str, str]]) -> list["SourceDocument"]:
    """Return the documents, each id once."""
    from jblend.engine.indexing.sources import MARKDOWN_SUFFIXES, MAX_ID_CHARACTERS, SourceDocument

    by_id: dict[str, SourceDocument] = {}
    for number, (id, text) in enumerate(documents):
        location = f"document {number}"
        with errors.prefixed(location):
            if not 0 < len(errors.require_text("its id", id)) <= MAX_ID_CHARACTERS:
                raise errors.invalid_value("its id", f"from 1 to {MAX_ID_CHARACTERS:,} characters long", id)
            if not errors.require_text("its text", text).strip():
                raise JblendError("its text is blank")
            if len(text) > files.LARGEST_TEXT:
                raise JblendError(f"its text is over the limit of {files.LARGEST_TEXT:,} characters")
            document = SourceDocument(id, text, location, markdown=id.lower().endswith(MARKDOWN_SUFFIXES))
            if by_id.setdefault(id, document).text != text:
                raise JblendError(f"an earlier document with another text has its id, {id[:200]!r}")
    return list(by_id.values())
