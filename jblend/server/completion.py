"""Turn a completion's prompt, which is text or token ids, into a `TokenPrompt` with its documents."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from jblend.server.request_documents import RequestDocuments
from jblend.server.separator import Separator
from jblend.text.prompt import Prompt, Source, TokenPrompt
from jblend.text.tokenizer import Tokenizer


class _Pieces(NamedTuple):
    """A prompt's ids before its documents, the chunks of those, and its ids after them."""

    prefix: Sequence[int]
    sources: list[Source]
    question: Sequence[int]


class CompletionReader:
    """Reads the prompts of one completion.

    A prompt stands in for the chat template, so it may spell control tokens. In its documents they stay text.
    """

    def __init__(
        self, tokenizer: Tokenizer, documents: RequestDocuments, separator: Separator, detects_documents: bool
    ) -> None:
        self._tokenizer = tokenizer
        self._documents = documents
        self._separator = separator
        self._detects_documents = detects_documents

    def count_marked(self, prompts: Sequence[str | Sequence[int]]) -> None:
        """Count the documents between the separators of the prompt that has the most."""
        if not self._detects_documents:
            counts = [len(self._separator.split(prompt)[1:-1]) for prompt in prompts if isinstance(prompt, str)]
            self._documents.count("prompt", max(counts, default=0))

    def prompt(self, given: str | Sequence[int], listed: list[Source], salt: str, detect: bool) -> TokenPrompt:
        """Put the `listed` chunks behind the prompt's BOS, or at its first separator, and then detect any others."""
        pieces = self._cut_text(given, listed) if isinstance(given, str) else self._cut_ids(given, listed)
        chunks = [source.ids for source in pieces.sources]
        marked = Prompt.from_ids(pieces.prefix, chunks, pieces.question, cache_salt=salt)
        prompt = self._documents.lay_out(marked, detect)
        marked_sources = dict(zip(marked.chunk_spans, pieces.sources, strict=True))
        return replace(prompt, sources=tuple(map(marked_sources.get, prompt.chunk_spans, prompt.chunk_sources)))

    def _cut_ids(self, ids: Sequence[int], listed: list[Source]) -> _Pieces:
        bos = self._tokenizer.bos
        bos_length = len(bos) if tuple(ids[: len(bos)]) == bos else 0
        return _Pieces(ids[:bos_length], listed, ids[bos_length:])

    def _cut_text(self, text: str, listed: list[Source]) -> _Pieces:
        """Cut a text at its separators. What they mark off may be a user's own words, so it is never stored."""
        tokenizer = self._tokenizer
        *earlier_parts, question = self._separator.split(text)
        prefix, *marked_texts = earlier_parts or [""]
        marked = self._documents.sources([{"text": each, "store": False} for each in marked_texts if each.strip()])
        if not listed and not marked:
            return _Pieces((), [], tokenizer.raw(prefix + question, opens=True))
        prefix_ids = tokenizer.raw(prefix, opens=True)
        question_ids = tokenizer.raw(question, opens=False)
        if self._detects_documents:  # the ids are the same, and only what is then found in them is blended
            return _Pieces(prefix_ids, listed, [*chain.from_iterable(source.ids for source in marked), *question_ids])
        return _Pieces(prefix_ids, listed + marked, question_ids)
