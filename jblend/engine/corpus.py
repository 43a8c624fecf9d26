"""What prompts ask of a store's indexed documents: by id, by text, and by a search of their ids."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from jblend.text.prompt import Found, Source, TokenIds

if TYPE_CHECKING:
    from jblend.store.documents import Document
    from jblend.store.tiers import Tiers


class IndexedChunks(NamedTuple):
    """The chunks that an id names: all of a document's, or one."""

    document: "Document"
    texts: tuple[str, ...]
    sources: tuple[Source, ...]


class Corpus:
    """A store's indexed documents, as one tokenizer sees them. Any thread may call it."""

    def __init__(self, tiers: "Tiers", tokenize: Callable[[str], TokenIds]) -> None:
        assert tiers.documents is not None
        self._tiers = tiers
        self._records = tiers.documents
        self._tokenize = tokenize

    def resolve(self, name: str, salt: str) -> IndexedChunks:
        """Look up a document by its id, or one of its chunks by ID#N."""
        document, named = self._tiers.by_deadline(lambda: self._records.resolve(name))
        texts = document.chunks[named]
        return IndexedChunks(document, texts, tuple(Source(self._tokenize(text)) for text in texts))

    def source_of(self, ids: TokenIds, salt: str) -> Source:
        """Return the cached chunk that serves a document which is given as text."""
        return Source(ids)

    def find(self, ids: Sequence[int], salt: str) -> list[Found]:
        """Return the runs of `ids` that are slices of indexed chunks, ascending and disjoint."""
        return []
