"""A prompt, as text or as token ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import Any

from jblend import errors
from jblend.errors import JblendError

TokenIds = tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Prompt:
    """A question over documents, laid out by the model's chat template.

    The documents and then the question make one user turn. Each document is one chunk, whose KV is cached.

    Attributes:
        question: What the user asks.
        system: The system prompt.
        history: Earlier turns, as `{"role": ..., "content": ...}`. A role is "system", "user" or "assistant".
        documents: Texts, or `{"id": ...}` for one that the engine's store has indexed, which may be several chunks.
        answer_start: Text that opens the assistant's turn. It is not part of the completion's text.
        question_span: An (offset, length) in characters of `question`. Only those words steer the selection.
        cache_salt: Requests share cached KV only if this is the same.

    Example:
        Prompt(documents=["The ferry leaves at noon.", "The bakery opens at six."], question="When is the ferry?")
    """

    question: str
    system: str | None = None
    history: Sequence[Mapping[str, str]] = ()
    documents: Sequence[str | Mapping[str, str]] = ()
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
    def from_ids(
        prefix: Sequence[int],
        chunks: Sequence[Sequence[int]],
        question: Sequence[int],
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
        return TokenPrompt(
            prefix=errors.require_token_ids("prefix", prefix),
            chunks=tuple(errors.require_token_ids(f"chunk {index}", chunk) for index, chunk in enumerate(chunks)),
            question=question,
            question_span=_checked_span(question_span, len(question), "tokens"),
            cache_salt=errors.require_text("cache_salt", cache_salt),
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
    """

    prefix: TokenIds
    chunks: tuple[TokenIds, ...]
    question: TokenIds
    question_span: tuple[int, int] | None = None
    cache_salt: str = ""

    @cached_property
    def ids(self) -> TokenIds:
        """All tokens, as the model sees them: the prefix, the chunks and the question."""
        return tuple(chain(self.prefix, *self.chunks, self.question))

    @cached_property
    def chunk_spans(self) -> tuple[tuple[int, int], ...]:
        """The (start, stop) positions of each chunk."""
        return tuple(pairwise(accumulate(map(len, self.chunks), initial=len(self.prefix))))


def titled(title: str, text: str) -> str:
    """Return the text under a line with its title, unless it starts with that line or one of the two is empty."""
    return f"{title}\n{text}" if title and text and not text.startswith(title + "\n") else text or title


def checked_document(name: str, document: Any) -> str | dict[str, str]:
    """Return a text, or `{"id": ...}` with the id as a string. `name` is for the message."""
    if not isinstance(document, Mapping):
        return errors.require_text(name, document)
    if set(document) != {"id"}:
        raise errors.invalid_value(name, 'a string, or {"id": ...} for one that is indexed', document)
    id = document["id"]
    return {"id": str(id) if type(id) is int else errors.require_text(f"the id of {name}", id)}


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
