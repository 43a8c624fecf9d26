"""Turn an answer's tokens into text as they come, and find its stop strings and tool calls."""

import os
from collections.abc import Sequence
from copy import copy

from jblend.text.tokenizer import REPLACEMENT_CHARACTER, Tokenizer
from jblend.text.tool_calls import CallParser, ToolCall

MIN_CONTEXT_TOKENS = 4  # a character has up to four bytes


class TextStream:
    """An incremental detokenizer, whose text is what decoding the prompt and the answer together adds to the prompt.

    `text` only grows, and never ends inside a character or a stop string. It leaves special tokens out, though
    a stop string may spell them.
    """

    def __init__(self, tokenizer: Tokenizer | None, stops: Sequence[str], prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._stops = stops
        # New tokens are decoded behind the last ones that were, since a token's text depends on those before it.
        self._context_ids = _context_of(prompt, tokenizer) if tokenizer else ()
        self._pending_ids: tuple[int, ...] = ()  # later tokens may still change the text of these
        self._pending_text = ""  # what they are so far, without any unfinished character
        self._unfinished_text = ""  # what that character decodes to meanwhile
        self._held_text = ""  # it is final, but may be the start of a stop string
        self._specials: tuple[tuple[int, str], ...] = ()  # those that may be part of a stop, by offset in the answer
        self._text = ""
        self.stopped = False  # a stop string has appeared, and `text` ends just before it
        self.tool_calls: list[ToolCall] | None = None  # only a `ToolCallStream` finds any

    @property
    def text(self) -> str:
        return self._text

    def copy(self) -> "TextStream":
        return copy(self)

    def push(self, token: int) -> None:
        tokenizer = self._tokenizer
        if tokenizer is None:
            return
        if token not in tokenizer.special_ids:
            self._pending_ids += (token,)
            self._decode_pending(tokenizer, final=False)
        elif self._stops:
            special = tokenizer.token_bytes(token).decode(errors="replace")
            self._specials += ((self._length, self._unfinished_text + special),)
        self._release(final=False)

    def close(self) -> None:
        """Add all that was held back to `text`, since no more tokens will come."""
        if self._tokenizer and not self.stopped:
            self._decode_pending(self._tokenizer, final=True)
            self._release(final=True)

    @property
    def _length(self) -> int:
        """How many whole characters have been decoded, with those that are held back."""
        return len(self._text) + len(self._held_text) + len(self._pending_text)

    def _decode_pending(self, tokenizer: Tokenizer, final: bool) -> None:
        """Decode the pending tokens, and move their text to `_held_text` if no later token can change it."""
        if not self._pending_ids:
            return
        whole = tokenizer.decode(self._context_ids + self._pending_ids)
        new_text = whole[where_answer_starts(tokenizer.decode(self._context_ids), whole) :]
        # SentencePiece decodes a run of byte tokens as one, and a single bad byte spoils all of it.
        may_change = new_text.endswith(REPLACEMENT_CHARACTER) or self._pending_ids[-1] in tokenizer.fallback_ids
        if final or (new_text and not may_change):
            self._held_text += new_text
            self._pending_text = self._unfinished_text = ""
            self._context_ids = self._pending_ids
            self._pending_ids = ()
        else:  # one token can finish a stop string and start a character
            self._pending_text = new_text.rstrip(REPLACEMENT_CHARACTER)
            self._unfinished_text = new_text[len(self._pending_text) :]

    def _release(self, final: bool) -> None:
        """End at a stop string, or else move the held text that cannot be part of one to `text`."""
        tail = self._held_text + self._pending_text
        stop_offsets = []
        safe_length = len(tail)
        for view, offsets in self._views(tail):
            stop_offsets += [offsets[view.index(stop)] for stop in self._stops if stop in view]
            starts = (i for i in range(len(view)) if any(stop.startswith(view[i:]) for stop in self._stops))
            first_start = None if final else next(starts, None)
            if first_start is not None:
                safe_length = min(safe_length, offsets[first_start])
        if stop_offsets:
            self._text += tail[: min(stop_offsets)]
            self.stopped = True
            return
        self._text += self._held_text[:safe_length]
        self._held_text = self._held_text[safe_length:]
        if self._specials:
            recent = self._specials[-max(map(len, self._stops)) :]
            self._specials = tuple(special for special in recent if special[0] >= len(self._text))

    def _views(self, tail: str) -> list[tuple[str, Sequence[int]]]:
        """Return the texts to look for stops in: the tail without its special tokens, and with them.

        Each comes with the offset in `tail` of each of its characters.
        """
        if not self._specials:
            return [(tail, range(len(tail)))] if self._stops else []
        with_specials = tail
        offsets = list(range(len(tail)))
        for offset_in_answer, special in reversed(self._specials):
            offset = min(offset_in_answer - len(self._text), len(tail))
            with_specials = with_specials[:offset] + special + with_specials[offset:]
            offsets[offset:offset] = [offset] * len(special)
        return [(tail, range(len(tail))), (with_specials, offsets)]


class ToolCallStream(TextStream):
    """A `TextStream` whose text leaves tool calls out. It holds back all from where one may start, until it closes."""

    def __init__(
        self, tokenizer: Tokenizer | None, stops: Sequence[str], prompt: Sequence[int], parser: CallParser
    ) -> None:
        super().__init__(tokenizer, stops, prompt)
        self._prompt = prompt
        self._parser = parser
        self._special_openings: tuple[int, ...] = ()
        self._final_text: str | None = None

    @property
    def text(self) -> str:
        if self._final_text is None:
            return self._parser.settled_text(self._text, self._special_openings)
        return self._final_text

    def push(self, token: int) -> None:
        opening = self._parser.format.opening
        if token == opening.id and opening.is_special:
            self._special_openings += (self._length,)
        super().push(token)

    def close(self) -> None:
        if self._final_text is None:
            super().close()
            self._final_text, calls = self._parser.parse(self._text, self._special_openings, self._prompt)
            self.tool_calls = calls or None


def answer_stream(
    tokenizer: Tokenizer | None, stops: Sequence[str], prompt: Sequence[int], parser: CallParser | None
) -> TextStream:
    """Return the stream for an answer, which looks for tool calls if there is a `parser`."""
    return ToolCallStream(tokenizer, stops, prompt, parser) if parser else TextStream(tokenizer, stops, prompt)


def where_answer_starts(prompt_text: str, whole_text: str) -> int:
    """Return how many characters of a decoded prompt and answer are the prompt's.

    A prompt of token ids can end inside a character. If the answer finishes that, it is the answer's.
    """
    if prompt_text.endswith(REPLACEMENT_CHARACTER):
        return len(os.path.commonprefix([prompt_text, whole_text]))  # noqa: RUF071  # these are texts, not paths
    return len(prompt_text)


def _context_of(prompt: Sequence[int], tokenizer: Tokenizer) -> tuple[int, ...]:
    """Return enough of a prompt's last tokens that what follows them decodes as it would behind the whole prompt."""
    context = []
    for token in reversed(prompt):
        if token not in tokenizer.special_ids:
            context.append(token)
            if len(context) >= MIN_CONTEXT_TOKENS and token not in tokenizer.fallback_ids:
                break
    return tuple(reversed(context))
