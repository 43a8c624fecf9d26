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

    A document is a text, or {"id": ...} for one that the engine's store has indexed.
    `history` holds earlier turns as {"role": ..., "content": ...}. `answer_start` opens the assistant's turn.
    `question_span` is an (offset, length) in characters of `question`: only those words steer the selection.
    Requests share cached KV only if their `cache_salt` is the same.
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
        given = errors.require_list("documents", self.documents, "strings")
        documents = tuple(checked_document(f"document {index}", each) for index, each in enumerate(given))
        history = errors.require_list("history", self.history, "turns")
        object.__setattr__(self, "documents", documents)
        object.__setattr__(self, "history", tuple(_turn(index, turn) for index, turn in enumerate(history)))
        object.__setattr__(self, "question_span", _span(self.question_span, len(self.question), "characters"))

    @staticmethod
    def from_ids(
        prefix: Sequence[int],
        chunks: Sequence[Sequence[int]],
        question: Sequence[int],
        *,
        question_span: tuple[int, int] | None = None,
        cache_salt: str = "",
    ) -> "TokenPrompt":
        """A prompt of token ids, used as they are. Here `question_span` counts tokens."""
        question = errors.require_token_ids("question", question)
        chunks = errors.require_list("chunks", chunks, "lists of token ids")
        return TokenPrompt(
            errors.require_token_ids("prefix", prefix),
            tuple(errors.require_token_ids(f"chunk {index}", chunk) for index, chunk in enumerate(chunks)),
            question,
            _span(question_span, len(question), "tokens"),
            errors.require_text("cache_salt", cache_salt),
        )


@dataclass(frozen=True)
class TokenPrompt:
    """What `Prompt.from_ids` and `Engine.tokenize` return."""

    prefix: TokenIds
    chunks: tuple[TokenIds, ...]
    question: TokenIds
    question_span: tuple[int, int] | None = None
    cache_salt: str = ""

    @cached_property
    def ids(self) -> TokenIds:
        return tuple(chain(self.prefix, *self.chunks, self.question))

    @cached_property
    def chunk_spans(self) -> tuple[tuple[int, int], ...]:
        """The (start, stop) positions of each chunk."""
        return tuple(pairwise(accumulate(map(len, self.chunks), initial=len(self.prefix))))


def titled(title: str, text: str) -> str:
    """The title goes on a line of its own, unless the text starts with it."""
    return f"{title}\n{text}" if title and text and not text.startswith(title + "\n") else text or title


def checked_document(name: str, document: Any) -> str | dict[str, str]:
    if not isinstance(document, Mapping):
        return errors.require_text(name, document)
    if set(document) != {"id"}:
        raise errors.invalid_value(name, 'a string, or {"id": ...} for one that is indexed', document)
    id = document["id"]
    return {"id": str(id) if type(id) is int else errors.require_text(f"the id of {name}", id)}


def _turn(index: int, turn: Any) -> dict[str, str]:
    if not isinstance(turn, Mapping) or set(turn) != {"role", "content"}:
        raise errors.invalid_value(f"history turn {index}", 'a dict of "role" and "content"', turn)
    if turn["role"] not in ("system", "user", "assistant"):
        raise errors.invalid_value(f"the role of history turn {index}", "system, user or assistant", turn["role"])
    return {"role": turn["role"], "content": errors.require_text(f"history turn {index}", turn["content"])}


def _span(span: Any, size: int, unit: str) -> tuple[int, int] | None:
    if span is None:
        return None
    if not isinstance(span, tuple | list) or len(span) != 2:
        raise errors.invalid_value("question_span", "a pair (offset, length)", span)
    offset, length = (
        errors.require_int("question_span's offset", span[0]),
        errors.require_int("question_span's length", span[1], 1),
    )
    if offset + length > size:
        raise JblendError(f"question_span ({offset}, {length}) ends past the question's {size} {unit}")
    return offset, length
