"""Say which cached KV serves each chunk of a prompt, and under which key."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from jblend import errors
from jblend.config.sizing import ROOM_FOR_A_PREAMBLE
from jblend.engine import hooked
from jblend.engine.corpus import IndexedChunks
from jblend.engine.tokenizing import PromptTokenizer
from jblend.host.hashing import tagged_hash
from jblend.messages.request import Request
from jblend.profiles import EncodingAdapter, Profile
from jblend.store.keys import chunk_key
from jblend.text.document import checked_document
from jblend.text.prompt import AnyPrompt, Source, TokenIds, TokenPrompt

log = logging.getLogger("jblend.engine.input_processor")  # the class that callers know

TOO_LONG_TO_SLICE = (
    f"an indexed chunk is over {ROOM_FOR_A_PREAMBLE:,} tokens with its preamble and its link, so what is found of it "
    "is encoded anew; index with fewer chunk_tokens"
)


@dataclass(frozen=True, kw_only=True)
class ChunkKeys(PromptTokenizer):
    """The part of `InputProcessor` that depends on how chunks are encoded, and not on how they are blended."""

    model_key: bytes  # stands for the weights, the config, the dtypes and any adapter or encoder in chunk keys
    preamble: TokenIds  # each chunk is encoded behind these tokens
    profile: Profile
    extra_tokens: hooked.ExtraTokens = (0, 0)
    follows_links: bool = True  # not under any encoder, which says itself what a chunk is encoded behind
    already_said: set[str] = field(default_factory=set)  # all variants share it

    def tokenize(self, prompt: AnyPrompt) -> TokenPrompt:
        """Lay the prompt out by the chat template, with indexed documents replaced by their chunks."""
        tokenized, indexed = self._lay_out(prompt)
        self.link_indexed(indexed, tokenized.cache_salt)
        return tokenized

    def link_indexed(self, documents: Sequence[IndexedChunks], salt: str) -> None:
        """In the background, add the keys that documents have here to their records, so that `rm` finds that KV."""
        for record, _, sources in documents:
            keys = set()
            for source in sources:
                context = source.context if self.follows_links else ()
                keys.add(self.chunk_key(hooked.with_extra_ids(source.ids, self.extra_tokens), salt, context))
            assert self.corpus is not None
            self.corpus.link_document(record, keys)

    def _link_text(self, requests: Sequence[Request], salt: str) -> None:
        """Do `link_indexed` for the chunks that were found, or were given as the text of an indexed one."""
        if self.corpus and self._looks_up_text:
            self.corpus.link_chunks((chunk for request in requests for chunk in request.chunks), salt)

    def chunk_key(self, ids: TokenIds, salt: str, context: TokenIds = ()) -> bytes:
        """Return the key of a chunk's KV. `context` is its document's earlier text, if it is linked to that."""
        preamble, context = self._encoded_behind(ids, context)
        adapter = self.encoding_adapter
        key = tagged_hash(model=self.model_key, encoding_adapter=adapter.key) if adapter else self.model_key
        return chunk_key(key, preamble + context, ids, salt)

    @cached_property
    def encoding_adapter(self) -> EncodingAdapter | None:
        """The profile's adapter, if it was trained behind this preamble."""
        return self.profile.for_preamble(self.preamble).adapter

    def _encoded_behind(self, ids: TokenIds, context: TokenIds) -> tuple[TokenIds, TokenIds]:
        """Return as much of the preamble's start, and then of the context's end, as fits before a chunk."""
        preamble = self.preamble[: self.config.context - len(ids)]
        room = min(self.config.context - len(ids), ROOM_FOR_A_PREAMBLE) - len(preamble)
        return preamble, context[max(len(context) - room, 0) :]

    def _with_usable_sources(self, prompt: TokenPrompt) -> TokenPrompt:
        """Make each chunk its own source where the indexed one cannot serve.

        That is so under an encoder, and for a slice of a chunk that could not be encoded again in the scratch pages.
        """
        if not prompt.sources:
            return prompt
        scratch_tokens = min(ROOM_FOR_A_PREAMBLE, self.config.context)
        sources = []
        for ids, source in zip(prompt.chunks, prompt.chunk_sources, strict=True):
            pass_length = sum(map(len, self._encoded_behind(source.ids, source.context))) + len(source.ids)
            fits = len(ids) == len(source.ids) or pass_length <= scratch_tokens
            if not fits:
                self._say_once(TOO_LONG_TO_SLICE)
            is_stored = source.is_stored and len(ids) == len(source.ids)
            sources.append(source if self.follows_links and fits else Source(ids, is_stored=is_stored))
        return replace(prompt, sources=tuple(sources))

    def _sources_of(self, document: Any, salt: str) -> Sequence[Source]:
        """Return a document's chunks. What is neither a text nor a dict is taken for token ids."""
        if not isinstance(document, str | Mapping):
            return [self.source_of(errors.require_token_ids("it", document), salt)]
        indexed: list[IndexedChunks] = []
        sources = self.document_sources(checked_document("it", document), salt, indexed)
        self.link_indexed(indexed, salt)
        return sources

    def _say_once(self, warning: str) -> None:
        if warning not in self.already_said:
            self.already_said.add(warning)
            log.warning(warning)
