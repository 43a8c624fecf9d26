"""Turn a caller's prompt into token ids, with its indexed documents looked up in the store."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from jblend import errors
from jblend.config.limits import Limits
from jblend.config.model import ModelConfig
from jblend.engine import request_checks
from jblend.engine.corpus import Corpus, IndexedChunks
from jblend.errors import JblendError
from jblend.text.chat import ChatPrompt
from jblend.text.document import CheckedDocument
from jblend.text.layout import Layout, lay_out, texts_in
from jblend.text.prompt import AnyPrompt, Found, Prompt, Source, TokenIds, TokenPrompt
from jblend.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jblend.store.tiers import Tiers


@dataclass(frozen=True)
class PromptTokenizer:
    """The half of `InputProcessor` that is the same for every method and adapter."""

    config: ModelConfig
    limits: Limits
    tokenizer: Tokenizer | None
    tiers: "Tiers | None" = field(default=None, kw_only=True)
    corpus: Corpus | None = field(default=None, kw_only=True)  # None without a tokenizer
    detects_documents: bool = field(default=False, kw_only=True)

    @property
    def _looks_up_text(self) -> bool:
        """Whether text that names no id can turn out to be an indexed chunk, or a slice of one."""
        return self.corpus is not None and (self.detects_documents or self.corpus.is_linked)

    def _lay_out(self, prompt: AnyPrompt, detect: bool = True) -> tuple[TokenPrompt, list[IndexedChunks]]:
        """Return a prompt's tokens, and the indexed documents that it names by id."""
        indexed: list[IndexedChunks] = []
        if isinstance(prompt, TokenPrompt):
            if not self._looks_up_text or prompt.is_searched or prompt.sources or prompt.round_ends:
                return prompt, indexed
            layout = Layout.of(prompt)
            salt = prompt.cache_salt
            chunks = (chunk._replace(source=self.source_of(chunk.source.ids, salt)) for chunk in layout.chunks)
            layout = replace(layout, chunks=tuple(chunks))
        elif isinstance(prompt, Prompt | ChatPrompt):
            layout = self._apply_template(prompt, indexed)
        else:
            raise errors.invalid_value("the prompt", "a Prompt, such as Prompt(question=...)", prompt)
        is_searched = detect and self.detects_documents
        if is_searched:
            layout = layout.with_found(list(self._find(layout)))
        if isinstance(prompt, TokenPrompt) and layout == Layout.of(prompt):
            return prompt, indexed
        return replace(layout.token_prompt(), is_searched=is_searched), indexed

    def tokenize_document(self, document: str) -> TokenIds:
        """Return the ids that a document has as a chunk of any prompt."""
        return self._tokenizer_for(len(document.rstrip())).chunk(document)

    def lay_out(self, prompt: AnyPrompt, detect: bool) -> TokenPrompt:
        """Tokenize a prompt that may yet be refused: unlike `tokenize`, this notes nothing in the store."""
        return self._lay_out(prompt, detect)[0]

    def detokenize(self, ids: Sequence[int]) -> str:
        checked = errors.require_token_ids("the list", ids)
        errors.require_in_vocabulary("the list", checked, self.config.vocabulary)
        return self._tokenizer_for().decode(checked)

    def find_indexed(self, name: str, salt: str = "") -> IndexedChunks:
        """Look up an indexed document in the store, or one of its chunks."""
        self._tokenizer_for()
        if self.corpus is None:
            raise errors.UnknownDocument(f"the document {name[:200]!r} is named by id, and the engine has no `store`")
        return self.corpus.resolve(name, salt)

    def source_of(self, ids: TokenIds, salt: str) -> Source:
        """Return the cached chunk that serves these ids: an indexed one with its link, or else one of their own."""
        return self.corpus.source_of(ids, salt) if self.corpus and ids else Source(ids)

    def document_sources(self, document: CheckedDocument, salt: str, indexed: list[IndexedChunks]) -> Sequence[Source]:
        """Return a document's chunks: a text is one. If it is named by id, its record is added to `indexed`."""
        if isinstance(document, str) or "text" in document:
            ids = self.tokenize_document(document if isinstance(document, str) else document["text"])
            return [self.source_of(ids, salt)._replace(is_stored=isinstance(document, str))]
        indexed.append(self.find_indexed(document["id"], salt))
        return indexed[-1].sources

    def _apply_template(self, prompt: Prompt | ChatPrompt, indexed: list[IndexedChunks]) -> Layout:
        """Lay a prompt out. One that is far too long is refused before the rest of its ids are looked up."""
        tokenizer = self._tokenizer_for(sum(len(text.rstrip()) for text in texts_in(list(vars(prompt).values()))))
        characters = 0

        def chunks_of(document: CheckedDocument) -> Sequence[Source]:
            nonlocal characters
            sources = self.document_sources(document, prompt.cache_salt, indexed)
            if not isinstance(document, str) and "id" in document:
                characters += sum(map(len, indexed[-1].texts))
                self._tokenizer_for(characters)
            return sources

        return lay_out(tokenizer, prompt, chunks_of)

    def _find(self, layout: Layout) -> Iterator[Found]:
        """Yield the runs of the prompt's plain text that are slices of indexed chunks."""
        assert self.corpus is not None
        if len(layout.ids) > self.limits.context or max(layout.ids, default=0) >= self.config.vocabulary:
            return  # it will be refused
        for run in layout.searchable():
            for start, stop, source in self.corpus.find(layout.ids[run.start : run.stop], layout.cache_salt):
                yield Found(run.start + start, run.start + stop, source)

    def _tokenizer_for(self, characters: int = 0) -> Tokenizer:
        """Return the tokenizer, unless so much text cannot fit: tokenizing takes a second for every few megabytes."""
        if self.tokenizer is None:
            raise JblendError("this model has no tokenizer.json, so it takes only Prompt.from_ids")
        if characters > self.limits.context * self.tokenizer.longest_token:
            limit = request_checks.describe_context(self.config, self.limits)
            raise JblendError(f"the prompt has {characters:,} characters, far over {limit} tokens")
        return self.tokenizer
