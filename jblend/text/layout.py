"""Lay a prompt out by the model's chat template, and note where its documents and its turns lie among the ids.

Each document is rendered as a stand-in. The text between the stand-ins is then tokenized piece by piece, and the
documents' own ids go between the pieces.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jblend.errors import JblendError
from jblend.text.chat import ChatPrompt
from jblend.text.document import CheckedDocument, checked_document
from jblend.text.markers import Escaper
from jblend.text.prompt import Found, Prompt, Source, TokenIds, TokenPrompt

if TYPE_CHECKING:
    from jblend.text.tokenizer import Encoded, Tokenizer

ChunksOf = Callable[[CheckedDocument], Sequence[Source]]  # tokenizes a document, or looks it up by its id


class Turn(NamedTuple):
    """The positions of a message's content. They may be a token off, and are empty if the template rewrote it."""

    role: str
    start: int
    stop: int


@dataclass(frozen=True)
class Layout:
    """A prompt's ids, and the runs of them that are chunks. More can be found before it becomes a `TokenPrompt`."""

    ids: TokenIds
    chunks: tuple[Found, ...]
    cache_salt: str
    question: range | None = None  # the positions that steer the selection, if the caller has named them
    turns: tuple[Turn, ...] = ()
    assistant_opening: TokenIds = ()  # the ids that end a round; none if the whole prompt is one

    @staticmethod
    def of(prompt: TokenPrompt) -> "Layout":
        spans = zip(prompt.chunk_spans, prompt.chunk_sources, strict=True)
        chunks = tuple(Found(start, stop, source) for (start, stop), source in spans)
        question = prompt.question_positions if prompt.question_span else None
        return Layout(prompt.ids, chunks, prompt.cache_salt, question)

    def searchable(self) -> Iterator[range]:
        """Yield the runs of positions in which indexed text may be looked for.

        They leave out the assistant's own words, which the prefix cache has, and the last token, which must be run.
        """
        end = self.question.start if self.question else len(self.ids) - 1
        taken = [(chunk.start, chunk.stop) for chunk in self.chunks]
        taken += [(turn.start, turn.stop) for turn in self.turns if turn.role == "assistant"]
        cursor = 0
        for start, stop in sorted([*taken, (end, len(self.ids))]):
            if cursor < start:
                yield range(cursor, start)
            cursor = max(cursor, stop)

    def with_found(self, found: Sequence[Found]) -> "Layout":
        chunks = sorted([*self.chunks, *found], key=lambda chunk: (chunk.start, chunk.stop))
        return replace(self, chunks=tuple(chunks))

    def token_prompt(self) -> TokenPrompt:
        """Cut the ids into a prefix, chunks, gaps and a question, and say where the rounds end."""
        ids = self.ids
        start, stop = (self.chunks[0].start, self.chunks[-1].stop) if self.chunks else (0, 0)
        chunks = tuple(ids[chunk.start : chunk.stop] for chunk in self.chunks)
        gaps = tuple(ids[before.stop : after.start] for before, after in pairwise(self.chunks))
        sources = tuple(chunk.source for chunk in self.chunks)
        round_ends = self._round_ends()
        question = self.question or (None if round_ends else self._latest_question(stop))
        question = question if any(chunks) else None
        return TokenPrompt(
            prefix=ids[:start],
            chunks=chunks,
            question=ids[stop:],
            question_span=(question.start - stop, len(question)) if question else None,
            cache_salt=self.cache_salt,
            gaps=gaps if any(gaps) else (),
            round_ends=round_ends,
            sources=() if sources == tuple(map(Source, chunks)) else sources,
        )

    def _round_ends(self) -> tuple[int, ...]:
        """Return where each assistant's turn begins, with the prompt's end for the one that is to be written."""
        if not self.assistant_opening or not self.chunks or self._has_system_documents():
            return ()
        size = len(self.assistant_opening)
        starts = np.flatnonzero(np.array(self.ids[:-size]) == self.assistant_opening[0]).tolist()
        ends = [start + size for start in starts if self.ids[start : start + size] == self.assistant_opening]
        num_answers = sum(turn.role == "assistant" for turn in self.turns)
        return (*ends[:num_answers], len(self.ids))

    def _has_system_documents(self) -> bool:
        """Say whether a document is in a system message, or before all messages in a place of the template's own."""
        first_turn = min((turn.start for turn in self.turns if turn.role != "system"), default=len(self.ids))
        system = [range(turn.start, turn.stop) for turn in self.turns if turn.role == "system"]
        in_system = any(chunk.start in positions for positions in system for chunk in self.chunks)
        return in_system or self.chunks[0].stop <= first_turn

    def _latest_question(self, documents_end: int) -> range | None:
        """Where earlier answers follow the documents, return the rest of the prompt from the user's last message."""
        later_turns = [turn for turn in self.turns if turn.start >= documents_end]
        roles = [turn.role for turn in later_turns]
        if not self.chunks or "assistant" not in roles or "user" not in roles[roles.index("assistant") :]:
            return None
        start = max(turn.start for turn in later_turns if turn.role == "user")
        return range(start, len(self.ids))


class _Slot(NamedTuple):
    """A document that the template shows as a stand-in."""

    chunks: Sequence[Source]
    holder: str  # what it stands in, for an error's message
    is_templates_own: bool = False


def lay_out(
    tokenizer: "Tokenizer", prompt: Prompt | ChatPrompt, chunks_of: ChunksOf, now: datetime | None = None
) -> Layout:
    """Apply the chat template. `now` is for templates that print the date."""
    if isinstance(prompt, ChatPrompt):
        layout = _Renderer(tokenizer, prompt, chunks_of, now).layout()
        return layout if prompt.one_round else replace(layout, assistant_opening=tokenizer.assistant_opening)

    # A `Prompt` is a chat whose documents open its last message. A blank one keeps its place among its chunks.
    chunks = [chunk for document in prompt.documents for chunk in chunks_of(document)]  # type: ignore[arg-type]
    system = [] if prompt.system is None else [{"role": "system", "content": prompt.system}]
    content = [{"type": "document", "text": ""}, {"type": "text", "text": prompt.question}]
    messages = [*system, *prompt.history, {"role": "user", "content": content}]
    chat = ChatPrompt(messages, answer_start=prompt.answer_start, cache_salt=prompt.cache_salt)
    renderer = _Renderer(tokenizer, chat, lambda _: chunks, now)
    layout = renderer.layout()
    if not layout.chunks:
        layout = replace(layout, chunks=tuple(Found(0, 0, chunk) for chunk in chunks))
    return replace(layout, question=renderer.question_positions(prompt.question_span))


class _Renderer:
    """Renders one chat, and tokenizes the result."""

    def __init__(self, tokenizer: "Tokenizer", chat: ChatPrompt, chunks_of: ChunksOf, now: datetime | None) -> None:
        self._tokenizer = tokenizer
        self._chat = chat
        self._chunks_of = chunks_of
        self._escaper = Escaper(tokenizer.markers, texts_in(vars(chat)))
        self._mark = self._escaper.documents  # a stand-in is a slot's number between two of these
        self._slots: list[_Slot] = []
        self._messages = [self._message(message) for message in chat.messages]
        self._rendered = tokenizer.render(self._messages, now, self._escaper.escape_data(chat.tools), self._kwargs())

        # What `layout` builds, a piece at a time.
        self._ids: list[int] = []
        self._chunks: list[Found] = []
        self._character_stops: list[np.ndarray] = []  # for each token, where in the rendered text it ends
        self._last_piece: Encoded | None = None

    def layout(self) -> Layout:
        text = self._rendered + self._escaper.escape(self._chat.answer_start, "assistant")
        stand_ins = list(re.finditer(f"{self._mark}([0-9]+){self._mark}", text))
        shown = [int(stand_in[1]) for stand_in in stand_ins]
        for number, slot in enumerate(self._slots):
            if shown.count(number) != 1:
                raise JblendError(f"the model's chat template does not show {slot.holder} exactly once")
        cursor = 0
        for stand_in, number in zip(stand_ins, shown, strict=True):
            slot = self._slots[number]
            self._add_text(text, cursor, stand_in.start())
            self._add_chunks(slot.chunks, stand_in.end())
            cursor = stand_in.end()
            if slot.is_templates_own and text.startswith("\n\n", cursor):  # the chunk ends in that blank line
                cursor += 2
        self._add_text(text, cursor, len(text))
        return Layout(tuple(self._ids), tuple(self._chunks), self._chat.cache_salt, turns=tuple(self._turns()))

    def question_positions(self, span: tuple[int, int] | None) -> range | None:
        """Turn an (offset, length) in the characters of a `Prompt`'s question into the positions that it touches."""
        if span is None:
            return None
        piece = self._last_piece
        assert piece is not None
        offset, length = span
        if not self._chunks:  # the piece is then the whole prompt, and does not start with the question
            question = self._messages[-1]["content"]
            offset += self._find_last(question.strip(), 0) - (len(question) - len(question.lstrip()))
        touched = np.flatnonzero((piece.stops > offset) & (piece.starts < offset + length))
        if not len(touched) and not self._chunks:
            return None
        if not len(touched):
            raise JblendError(f"question_span {span} covers none of the question's tokens")
        first_position = len(self._ids) - len(piece.ids)
        return range(first_position + int(touched[0]), first_position + int(touched[-1]) + 1)

    def _message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        """Return a message as the template gets it. Texts that stand side by side are joined by a newline."""
        role = message["role"]
        content = ""
        previous_type = None
        for part in message["content"]:
            if part["type"] == "text":
                content += ("\n" if previous_type == "text" else "") + self._escaper.escape(part["text"], role)
            else:
                content += self._stand_in(part, f"the {role}'s message")
            previous_type = part["type"]
        return self._escaper.escape_data({**message, "content": None}) | {"content": content}

    def _kwargs(self) -> dict[str, Any]:
        given = self._chat.chat_template_kwargs or {}
        kwargs = self._escaper.escape_data(given)
        for index, document in enumerate(given.get("documents", ())):
            holder = f"chat_template_kwargs.documents[{index}]"
            kwargs["documents"][index].pop("store", None)  # it is for jblend, and a template may write every key
            kwargs["documents"][index]["text"] = self._stand_in(document | {"title": None}, holder, True)
        return kwargs

    def _stand_in(self, document: Mapping[str, Any], holder: str, is_templates_own: bool = False) -> str:
        """Give a document a slot, and return the text that marks its place. A blank one has neither."""
        chunks = self._chunks_of(checked_document(holder, document))
        if not any(chunk.ids for chunk in chunks):
            return ""
        self._slots.append(_Slot(chunks, holder, is_templates_own))
        return f"{self._mark}{len(self._slots) - 1}{self._mark}"

    def _add_text(self, text: str, start: int, stop: int) -> None:
        piece = self._tokenizer.encode_rendered(text[start:stop], self._escaper, follows_document=bool(self._chunks))
        self._ids += piece.ids
        self._character_stops.append(piece.stops + start)
        self._last_piece = piece

    def _add_chunks(self, chunks: Sequence[Source], character_stop: int) -> None:
        for source in chunks:
            self._chunks.append(Found(len(self._ids), len(self._ids) + len(source.ids), source))
            self._ids += source.ids
            self._character_stops.append(np.full(len(source.ids), character_stop))

    def _turns(self) -> Iterator[Turn]:
        """Find each message's content in the rendered text. Marking it instead would change what templates do."""
        character_stops = np.concatenate(self._character_stops)
        cursor = 0
        for message in self._messages:
            content = message["content"].strip()
            is_last = message is self._messages[-1] and content
            start = self._find_last(content, cursor) if is_last else self._rendered.find(content, cursor)
            if start < 0 and message["role"] == "system":  # some templates gather those at the top
                start = self._rendered.find(content)
            start, stop = (cursor, cursor) if start < 0 else (start, start + len(content))
            if message["role"] != "system":  # and some move it into a later turn
                cursor = stop
            first, last = character_stops.searchsorted((start, stop), side="right").tolist()
            yield Turn(message["role"], first, last)

    def _find_last(self, content: str, cursor: int) -> int:
        """Return where the last message's content starts, or -1. It stands before the opening of the answer."""
        opening = self._tokenizer.decode(self._tokenizer.assistant_opening, keep_special=True)
        opening_start = self._rendered.rfind(opening, cursor)
        return self._rendered.rfind(content, cursor, opening_start if opening_start >= 0 else None)


def texts_in(value: Any) -> Iterator[str]:
    """Yield every string in nested lists and dicts, their keys too."""
    unvisited = [value]
    while unvisited:
        item = unvisited.pop()
        if isinstance(item, str):
            yield item
        elif isinstance(item, list | tuple):
            unvisited += item
        elif isinstance(item, Mapping):
            unvisited += [*item, *item.values()]
