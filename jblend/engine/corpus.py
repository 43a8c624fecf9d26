"""What prompts ask of the indexed documents: by id, by text, and by a search of their ids.

The store's modules are imported where they are used, since an engine without a store needs none of their libraries.
"""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

from jblend import errors
from jblend.host.hashing import ids_to_bytes, tagged_hash
from jblend.messages.request import Chunk
from jblend.text.prompt import Found, Source, TokenIds
from jblend.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jblend.store.documents import Document, Documents
    from jblend.store.segment import Segment
    from jblend.store.tiers import Tiers
    from jblend.store.watching import IndexWatcher

log = logging.getLogger(__name__)

MEMORY_DEADLINE_SECONDS = 60
# Tokenizers that have one vocabulary are told apart by how they cut this. Indexes are found by it, so it never changes.
TOKENIZER_PROBE = "It's 12345.6 km — CamelCase don't,  caf\u00e9 cafe\u0301 \ufb01 日本語 🙂\n\n\tif (x):\r\n    y_z \n"
NO_INDEX = (
    "detect_documents is on, and the store %s has no index for this model's tokenizer and %s, so nothing is found; "
    "`jblend index` writes one, and for files that are already in the store it encodes nothing"
)


class LinkedSources(Sequence[Source]):
    """Some consecutive chunks of a document, each with its context.

    They are tokenized when first read, so that a prompt which names a whole book can be refused before that.
    """

    def __init__(self, document: "Document", numbers: range, tokenize: Callable[[str], TokenIds]) -> None:
        self._document = document
        self._numbers = numbers
        self._tokenize = tokenize

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        return self._sources[index]

    @cached_property
    def _sources(self) -> list[Source]:
        texts = self._document.chunks
        link_tokens = self._document.link_tokens
        earlier: TokenIds = ()
        for number in reversed(range(self._numbers.start)):
            if len(earlier) >= link_tokens:
                break
            earlier = self._tokenize(texts[number]) + earlier
        return linked_sources((self._tokenize(texts[number]) for number in self._numbers), link_tokens, earlier)


class IndexedChunks(NamedTuple):
    """The chunks that an id names: all of a document's, or one."""

    document: "Document"
    texts: tuple[str, ...]
    sources: Sequence[Source]


def linked_sources(chunks: Iterable[TokenIds], link_tokens: int, earlier: TokenIds = ()) -> list[Source]:
    """Give each of a document's chunks the last `link_tokens` of the ids before it, which start with `earlier`."""
    sources = []
    for ids in chunks:
        context = earlier[max(len(earlier) - link_tokens, 0) :]
        sources.append(Source(ids, context=context))
        earlier = context + ids
    return sources


class Corpus:
    """A store's documents, as one tokenizer sees them. Without a store, it has those registered in memory.

    Making one reads nothing. Any thread may call it.
    """

    def __init__(self, tiers: "Tiers | None", tokenizer: Tokenizer, vocabulary: int) -> None:
        self._tiers = tiers if tiers and tiers.documents else None
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._records = self._tiers.documents if self._tiers else None
        self._indexes: IndexWatcher | None = None
        self._linked_keys: WeakKeyDictionary[Segment, set[bytes]] = WeakKeyDictionary()  # which `link_chunks` has seen
        self._said_no_index: set[str] = set()
        self._lock = threading.RLock()

    @property
    def has_store(self) -> bool:
        return self._tiers is not None

    @property
    def is_linked(self) -> bool:
        """Whether any chunk may have a context. This does no I/O."""
        return self._records is not None and self._records.folder.is_linked

    @property
    def records(self) -> "Documents":
        """The operator's records, through which a salt's are reached."""
        with self._lock:
            if self._records is None:
                from jblend.store.documents import Documents
                from jblend.store.folder import Folder, StoreSettings
                from jblend.store.in_memory import MemoryFiles

                self._records = Documents(Folder(MemoryFiles(), StoreSettings()))
            return self._records

    @property
    def indexes(self) -> "IndexWatcher":
        with self._lock:
            if self._indexes is None:
                from jblend.store.watching import IndexWatcher

                deadline = self._tiers.deadline if self._tiers else MEMORY_DEADLINE_SECONDS
                self._indexes = IndexWatcher(self.records.folder, self._tokenizer_hash(), deadline)
            return self._indexes

    def resolve(self, name: str, salt: str) -> IndexedChunks:
        """Look up a document by its id, or a chunk by ID#N: among the salt's own, and then among the operator's."""
        if self._tiers:
            document, named = self._tiers.by_deadline(lambda: self.records.of_salt(salt).resolve(name))
        else:
            document, named = self._resolve_in_memory(name, salt)
        sources = LinkedSources(document, range(len(document.chunks))[named], self._tokenizer.chunk)
        return IndexedChunks(document, document.chunks[named], sources)

    def source_of(self, ids: TokenIds, salt: str) -> Source:
        """Return the cached chunk that serves a document which is given as text: with its link, if it is indexed."""
        if not self.is_linked or max(ids, default=0) >= self._vocabulary:
            return Source(ids)
        chunk = self.indexes.chunk_equal_to(ids, salt)
        return Source(ids, context=tuple(chunk.context.tolist())) if chunk else Source(ids)

    def find(self, ids: Sequence[int], salt: str) -> list[Found]:
        """Return the runs of `ids` that are slices of the salt's indexed chunks, ascending and disjoint."""
        found = self.indexes.find(ids, salt)
        if not found and self.indexes.is_absent(salt):
            which_salt = "a request's cache_salt" if salt else "no cache_salt"
            if which_salt not in self._said_no_index:
                self._said_no_index.add(which_salt)
                log.warning(NO_INDEX, self.records.folder, which_salt)
        return found

    def link_document(self, document: "Document", keys: set[bytes]) -> None:
        """In the background, add keys to a document's record, so that `rm` finds that KV."""
        if self._tiers and not keys <= document.keys:
            self._tiers.later(partial(self.records.of_owner(document.owner).link, document.id, keys))

    def link_chunks(self, chunks: Iterable[Chunk], salt: str) -> None:
        """Do `link_document` for those of a request's chunks that are indexed, though the request names no id."""
        if self._tiers is None:
            return
        new_keys = defaultdict(set)
        for chunk in chunks:
            indexed = self.indexes.chunk_equal_to(chunk.ids, salt) if chunk.is_stored else None
            if indexed is None:
                continue
            with self._lock:
                seen = self._linked_keys.setdefault(indexed.segment, set())
                if chunk.key not in seen:
                    seen.add(chunk.key)
                    new_keys[indexed.document_key, indexed.is_registered].add(chunk.key)
        for (document_key, is_registered), keys in new_keys.items():
            records = self.records.of_salt(salt if is_registered else "")
            self._tiers.later(partial(records.link_by_key, document_key, keys))

    def wait_for_links(self) -> None:
        """Wait until the records have the keys that were linked so far."""
        if self._tiers:
            self._tiers.wait_for_chores()

    def expire(self) -> None:
        """Make the next search see what this process has just added or removed."""
        if self._indexes:
            self._indexes.expire()

    def _resolve_in_memory(self, name: str, salt: str) -> tuple["Document", slice]:
        if self._records is not None:
            with suppress(errors.UnknownDocument):
                return self._records.of_salt(salt).resolve(name)
        raise errors.UnknownDocument(f"the document {name[:200]!r} is named by id, and the engine has no `store`")

    def _tokenizer_hash(self) -> str:
        """Hash what the tokenizer does, and not its files, which differ between models that share one."""
        vocabulary = self._tokenizer.decode(range(self._vocabulary), keep_special=True)
        probe = ids_to_bytes(self._tokenizer.chunk(TOKENIZER_PROBE))
        return tagged_hash(vocabulary=vocabulary.encode(), probe=probe).hex()[:32]
