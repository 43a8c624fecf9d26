"""A prompt, as text or as token ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, zip_longest
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jblend import errors
from jblend.errors import JblendError
from jblend.text.chat import ChatPrompt
from jblend.text.document import checked_document

TokenIds = tuple[int, ...]
MAX_LINK_TOKENS = 1024  # the longest `Source.context`


class Source(NamedTuple):
    """The cached chunk whose KV serves one of a prompt's chunks."""

    ids: TokenIds  # all of it
    offset: int = 0  # where in it the prompt's chunk starts, which may be a slice
    context: TokenIds = ()  # linked encoding: its document's earlier tokens, which it is encoded behind
    is_stored: bool = True  # if not, its KV is only kept on the device


class Found(NamedTuple):
    """A run of a prompt's ids whose KV a cached chunk has."""

    start: int
    stop: int
    source: Source


@dataclass(frozen=True, kw_only=True)
class Prompt:
    """A question over documents, laid out by the model's chat template.

    The documents and then the question make one user turn. Each document is one chunk, whose KV is cached.

    Attributes:
        question: What the user asks.
        system: The system prompt.
        history: Earlier turns, as `{"role": ..., "content": ...}`. A role is "system", "user" or "assistant".
        documents: Each is a text; `{"title": ..., "text": ...}`; or `{"id": ...}` for one that the engine's store
            has indexed, which may be several chunks.
        answer_start: Text that opens the assistant's turn. It is not part of the completion's text.
        question_span: An (offset, length) in characters of `question`. Only those words steer the selection.
        cache_salt: Requests share cached KV only if this is the same.

    Example:
        Prompt(documents=["The ferry leaves at noon.", "The bakery opens at six."], question="When is the ferry?")
    """

    question: str
    system: str | None = None
    history: Sequence[Mapping[str, str]] = ()
    documents: Sequence[str | Mapping[str, Any]] = ()
    answer_start: str = ""
    question_span: tuple[int, int] | None = None
    cache_salt: str = ""

    def __post_init__(self) -> None:
        errors.require_text("cache_salt", self.cache_salt)
        errors.require_text("question", self.question)
        errors.require_text("answer_start", self.answer_start)
        if self.system is not None:
            errors.require_text("system", self.system)
        documents = errors.require_list("documents", self.documents, "strings")
        documents = tuple(checked_document(f"document {index}", document) for index, document in enumerate(documents))
        history = errors.require_list("history", self.history, "turns")
        object.__setattr__(self, "documents", documents)
        object.__setattr__(self, "history", tuple(_checked_turn(index, turn) for index, turn in enumerate(history)))
        object.__setattr__(self, "question_span", _checked_span(self.question_span, len(self.question), "characters"))

    @staticmethod
    def from_messages(
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        answer_start: str = "",
        cache_salt: str = "",
        one_round: bool = False,
    ) -> ChatPrompt:
        """Make a prompt of a conversation, with documents anywhere in it.

        Args:
            messages: As OpenAI's. A content is a text, or a list of parts. A part is `{"type": "text", "text": ...}`,
                or `{"type": "document"}` with a `text` and any `title`, or with the `id` of an indexed document.
            tools: The functions that the model may call, as OpenAI's.
            chat_template_kwargs: Variables for the chat template. Its `documents` are blended too.
            answer_start: Text that opens the assistant's turn. It is not part of the completion's text.
            cache_salt: Requests share cached KV only if this is the same.
            one_round: Select among the documents of all turns by the last question. By default each turn's
                documents are selected by that turn's own, so that the next turn can start from its pages.

        Example:
            ferry = {"type": "document", "text": "The ferry leaves at noon."}
            question = {"type": "text", "text": "When is the ferry?"}
            Prompt.from_messages([{"role": "user", "content": [{"type": "text", "text": "[1] "}, ferry, question]}])
        """
        return ChatPrompt(messages, tools, chat_template_kwargs, answer_start, cache_salt, one_round)

    @staticmethod
    def from_ids(
        prefix: Sequence[int],
        chunks: Sequence[Sequence[int]],
        question: Sequence[int],
        gaps: Sequence[Sequence[int]] | None = None,
        *,
        question_span: tuple[int, int] | None = None,
        cache_salt: str = "",
    ) -> "TokenPrompt":
        """Make a prompt of token ids, which are used as they are: no chat template, no BOS, no separators.

        The arguments may be lists or arrays. They are checked, and become the attributes of the `TokenPrompt`.

        Example:
            Prompt.from_ids(prefix=[1], chunks=[[5, 6, 7], [8, 9]], question=[3, 4])
        """
        question = errors.require_token_ids("question", question)
        chunks = errors.require_list("chunks", chunks, "lists of token ids")
        between = () if gaps is None else errors.require_list("gaps", gaps, "lists of token ids")
        if gaps is not None and len(between) != max(len(chunks) - 1, 0):
            raise JblendError(f"there are {len(between)} gaps for {len(chunks)} chunks; one stands between each two")
        between = tuple(errors.require_token_ids(f"gap {index}", gap) for index, gap in enumerate(between))
        return TokenPrompt(
            prefix=errors.require_token_ids("prefix", prefix),
            chunks=tuple(errors.require_token_ids(f"chunk {index}", chunk) for index, chunk in enumerate(chunks)),
            question=question,
            question_span=_checked_span(question_span, len(question), "tokens"),
            cache_salt=errors.require_text("cache_salt", cache_salt),
            gaps=between if any(between) else (),
        )


@dataclass(frozen=True)
class TokenPrompt:
    """A prompt as token ids. `Prompt.from_ids` and `Engine.tokenize` return one; the constructor checks nothing.

    Attributes:
        prefix: The tokens before the documents: chat header, system prompt and earlier turns. Their KV is exact.
        chunks: The tokens of each document. Their KV is cached, and reused at any position.
        question: The tokens after the documents, up to where the answer starts. They are always computed.
            For a text prompt without documents, this is the whole prompt.
        question_span: An (offset, length) in tokens of `question`. Only those steer the selection.
        cache_salt: Requests share cached KV only if this is the same.
        gaps: The tokens between each chunk and the next, which are always computed. Empty if there are none at all.
        round_ends: For a conversation, the positions at which the assistant's turns begin. Empty for one round.
        sources: For each chunk, the indexed chunk that has its KV. Empty if each is cached as it stands.
        is_searched: An engine has looked for indexed text in it, and none will look again.
    """

    prefix: TokenIds
    chunks: tuple[TokenIds, ...]
    question: TokenIds
    question_span: tuple[int, int] | None = None
    cache_salt: str = ""
    gaps: tuple[TokenIds, ...] = ()
    round_ends: tuple[int, ...] = ()
    sources: tuple[Source, ...] = ()
    is_searched: bool = field(default=False, compare=False, repr=False)

    @cached_property
    def ids(self) -> TokenIds:
        """All tokens, as the model sees them: the prefix, the chunks with their gaps, and the question."""
        chunks_and_gaps = chain.from_iterable(zip_longest(self.chunks, self.gaps, fillvalue=()))
        return tuple(chain(self.prefix, *chunks_and_gaps, self.question))

    @cached_property
    def chunk_spans(self) -> tuple[tuple[int, int], ...]:
        """The (start, stop) positions of each chunk."""
        spans = []
        start = len(self.prefix)
        for chunk, gap in zip_longest(self.chunks, self.gaps, fillvalue=()):
            spans.append((start, start + len(chunk)))
            start += len(chunk) + len(gap)
        return tuple(spans)

    @cached_property
    def chunk_positions(self) -> Int[np.ndarray, " chunk_tokens"]:
        """The position of each chunk token. Scores and features have a row for each of these."""
        return positions_in(self.chunk_spans)

    @cached_property
    def chunk_sources(self) -> tuple[Source, ...]:
        """A source for each chunk. `sources` are passed over if the chunks have been replaced since they were found."""
        pairs = zip(self.sources, self.chunks, strict=False)
        are_current = len(self.sources) == len(self.chunks) and all(
            source.ids[source.offset : source.offset + len(ids)] == ids for source, ids in pairs
        )
        return self.sources if are_current else tuple(map(Source, self.chunks))

    @property
    def question_positions(self) -> range:
        """The positions of the tokens that steer the selection."""
        offset, length = self.question_span or (0, len(self.question))
        start = len(self.ids) - len(self.question) + offset
        return range(start, start + length)


AnyPrompt = Prompt | ChatPrompt | TokenPrompt


def positions_in(spans: Sequence[tuple[int, int]]) -> Int[np.ndarray, " positions"]:
    """Return all the positions of these (start, stop) pairs."""
    return np.concatenate([np.arange(0), *(np.arange(start, stop) for start, stop in spans)])


def _checked_turn(index: int, turn: Any) -> dict[str, str]:
    if not isinstance(turn, Mapping) or set(turn) != {"role", "content"}:
        raise errors.invalid_value(f"history turn {index}", 'a dict of "role" and "content"', turn)
    if turn["role"] not in ("system", "user", "assistant"):
        raise errors.invalid_value(f"the role of history turn {index}", "system, user or assistant", turn["role"])
    return {"role": turn["role"], "content": errors.require_text(f"history turn {index}", turn["content"])}


def _checked_span(span: Any, size: int, unit: str) -> tuple[int, int] | None:
    if span is None:
        return None
    if not isinstance(span, tuple | list) or len(span) != 2:
        raise errors.invalid_value("question_span", "a pair (offset, length)", span)
    offset = errors.require_int("question_span's offset", span[0])
    length = errors.require_int("question_span's length", span[1], 1)
    if offset + length > size:
        raise JblendError(f"question_span ({offset}, {length}) ends past the question's {size} {unit}")
    return offset, length
