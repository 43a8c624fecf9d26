"""Split documents, write their records and add them to the text index, for indexing and for registering."""

import hashlib
import threading
from time import monotonic
from typing import NamedTuple

from jblend import errors
from jblend.engine.corpus import linked_sources
from jblend.engine.indexing.sources import SourceDocument
from jblend.engine.input_processor import InputProcessor
from jblend.hooks import AnyMethod
from jblend.messages.request import Request
from jblend.store.documents import Document, Documents
from jblend.store.folder import Folder
from jblend.store.segment import IndexEntry
from jblend.text.splitting import split

DEFAULT_CHUNK_TOKENS = 512
DEFAULT_LINK_TOKENS = 512  # for a new store
MAX_CHARACTERS_PER_TOKEN = 16  # a longer text is taken not to fit in a chunk
PUBLISH_SECONDS = 0.5  # for so long, recorded documents gather for one write of the text index


class SplitDocument(NamedTuple):
    """A document that is ready to be recorded."""

    record: Document
    earlier: Document | None
    requests: list[Request]  # one for each chunk, which encodes it
    entry: IndexEntry

    @property
    def replaces_a_text(self) -> bool:
        return self.earlier is not None and self.earlier.source.split("/")[0] != self.record.source.split("/")[0]


class Recorder:
    """Records documents for one owner, and makes them findable under one salt.

    Several threads may split and record at once. Methods raise `OSError` if the store fails.
    """

    def __init__(
        self,
        processor: InputProcessor,
        records: Documents,
        salt: str,
        selector: AnyMethod | None,
        chunk_tokens: int,
        link_tokens: int | None = None,
    ) -> None:
        """Without `link_tokens`, an unchanged document keeps its link, and any other gets the store's."""
        assert processor.corpus is not None
        self._processor = processor
        self._corpus = processor.corpus
        self._folder = records.folder
        self._records = records
        self._salt = salt
        self._selector = selector
        self._chunk_tokens = chunk_tokens
        self._keeps_links = link_tokens is None
        self._link_tokens = _link_tokens_of(self._folder) if link_tokens is None else link_tokens
        self._has_saved_link_tokens = False
        self._unpublished: list[IndexEntry] = []
        self._publish_at = monotonic() + PUBLISH_SECONDS
        self._removal = self._folder.read_settings().removal  # as it was before any of `_unpublished` was recorded
        self._lock = threading.Lock()

    def split(self, document: SourceDocument, earlier: Document | None, keep_whole: bool = False) -> SplitDocument:
        """Split a document, and make its chunks' requests. This does no I/O.

        `earlier` is its id's record in the store. With `keep_whole`, a text that fits a chunk is not trimmed.
        """
        source = f"{text_hash(document.text).hex()}/{self._chunk_tokens}"
        link_tokens = self._link_tokens
        if earlier and earlier.source == source:  # an unchanged document keeps its cuts, whichever model made them
            texts = earlier.chunks
            link_tokens = earlier.link_tokens if self._keeps_links else link_tokens
        elif keep_whole and self._count_tokens(document.text) <= self._chunk_tokens:
            texts = (document.text,)
        else:
            texts = tuple(split(document.text, self._chunk_tokens, self._count_tokens, document.markdown))
        if len(texts) == 1:
            link_tokens = 0

        with errors.prefixed(document.location):
            sources = linked_sources(map(self._processor.tokenize_document, texts), link_tokens)
            requests = self._processor.source_requests(sources, self._selector, self._salt)
        keys = frozenset(request.chunks[0].key for request in requests)
        record = Document(document.id, source, texts, keys, link_tokens, self._records.owner)
        chunks = [source.ids for source in sources]
        entry = IndexEntry.of_chunks(record.key, bool(record.owner), record.stamp, link_tokens, chunks)
        return SplitDocument(record, earlier, requests, entry)

    def record(self, document: SplitDocument) -> None:
        """Write a document's record, unless the store has it. It is found in prompts once `publish` is called.

        A record is written before its KV and its entry in the index, so that `rm` finds all that a killed run has left.
        """
        self._save_link_tokens()
        record = document.record
        earlier = document.earlier
        is_same = earlier and (earlier.source, earlier.link_tokens) == (record.source, record.link_tokens)
        if not (earlier and is_same and record.keys <= earlier.keys):
            self._records.put(record.id, record.source, record.chunks, record.keys, record.link_tokens)
        self._unpublished.append(document.entry)

    def publish_if_due(self) -> None:
        if monotonic() >= self._publish_at:
            self.publish()

    def publish(self) -> None:
        """Add the recorded documents to the text index. No other thread may be recording."""
        if not self._unpublished:
            return
        started = monotonic()
        entries = self._unpublished
        self._unpublished = []
        index = self._corpus.indexes.index(self._salt)
        index.add(entries)
        removal = self._folder.read_settings().removal
        if removal != self._removal:  # an `rm` has come in between, which cannot have seen these entries
            self._removal = removal
            index.remove({entry.key for entry in entries if self._records.get_by_key(entry.key) is None})
        self._corpus.expire()
        # Replacing a document rewrites a segment, so a corpus that has changed throughout is published less often.
        self._publish_at = monotonic() + max(PUBLISH_SECONDS, 2 * (monotonic() - started))

    def _save_link_tokens(self) -> None:
        """Before the first record, note in the store's settings how its documents are linked from now on."""
        with self._lock:
            if not self._has_saved_link_tokens:
                if (self._folder.read_settings().link_tokens or 0) != self._link_tokens:
                    self._folder.update_settings(link_tokens=self._link_tokens)
                self._has_saved_link_tokens = True

    def _count_tokens(self, text: str) -> int:
        """Count tokens for the splitter. It tries ever larger pieces, so one that cannot fit is not tokenized."""
        assert self._processor.tokenizer is not None
        if len(text) > MAX_CHARACTERS_PER_TOKEN * self._chunk_tokens:
            return len(text)
        return len(self._processor.tokenizer.chunk(text))


def choose_chunk_tokens(processor: InputProcessor, given: int | None = None) -> int:
    """Return the length of the longest chunk: `given` if this engine has room for that, or else the default."""
    max_tokens = min(processor.limits.context, processor.limits.slots_in(processor.limits.pages))
    return errors.require_int("chunk_tokens", given or min(DEFAULT_CHUNK_TOKENS, max_tokens // 2), most=max_tokens)


def text_hash(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()[:16]


def _link_tokens_of(folder: Folder) -> int:
    """Return the link that a store gives new documents. One that has only unlinked documents stays unlinked."""
    # A writer changes the settings before its first record, so they must be read after the records are listed.
    has_documents = any(any(records.record_names()) for records in Documents(folder).of_all_owners())
    link_tokens = folder.read_settings().link_tokens
    if link_tokens is not None:
        return link_tokens
    return 0 if has_documents else DEFAULT_LINK_TOKENS
