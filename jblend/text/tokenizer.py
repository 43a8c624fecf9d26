"""Between text and token ids: lay out a prompt, and turn generated tokens into streaming text."""

import json
import re
import uuid
from collections.abc import Sequence
from copy import copy
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, cast

import tokenizers
from tokenizers.decoders import DecodeStream

from jblend.errors import JblendError
from jblend.host.files import read_json
from jblend.text.prompt import Prompt, TokenIds, TokenPrompt
from jblend.text.template import ChatTemplate, read_template_source

SPACE_ADDING_STAGES = ("normalizer", "pre_tokenizer")  # in tokenizer.json, these may put a space before a text
REPLACEMENT_CHARACTER = "\ufffd"  # what part of a character decodes to
MAX_CHARACTERS_UNDER_GIL = 20_000
# A byte-level vocabulary writes a printable byte as itself, and the others, in order, from U+0100 on.
UNPRINTABLE = [*range(33), *range(127, 161), 173]
BYTE_OF_CHARACTER = {chr(256 + UNPRINTABLE.index(byte) if byte in UNPRINTABLE else byte): byte for byte in range(256)}


class _Encoded(NamedTuple):
    ids: TokenIds
    characters: list[range]  # those of the text that each token stands for


class _Placeholders:
    """Strings that no user can guess, and that pass through a chat template untouched."""

    def __init__(self) -> None:
        self._nonce = uuid.uuid4().hex
        self.documents = f"<{self._nonce}>"  # marks where the chunks go
        self.originals: list[str] = []

    def add(self, original: str) -> str:
        """Return a numbered placeholder that stands for `original`."""
        self.originals.append(original)
        return f"<{self._nonce}{len(self.originals) - 1}>"

    def split(self, text: str) -> list[str]:
        """Cut a text at its numbered placeholders. The parts at odd indices are what those stood for."""
        parts = re.split(f"<{self._nonce}([0-9]+)>", text)
        parts[1::2] = [self.originals[int(number)] for number in parts[1::2]]
        return parts


class Tokenizer:
    """A model's tokenizer and chat template. Only the template makes special tokens; in users' text they stay text.

    Attributes:
        special_ids: The ids of the special tokens.
        longest_token: The most characters that one token has.
        bos: The ids that every text starts with: BOS if the tokenizer adds it, and otherwise none.
        eos: The id of EOS, if the tokenizer's config names one.
    """

    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        spec = read_json(path) | {"truncation": None, "padding": None}
        try:
            self._at_start = tokenizers.Tokenizer.from_str(json.dumps(spec))
        except Exception as error:  # the library raises nothing narrower
            raise JblendError(f"{path} is not a tokenizer: {error}") from None
        # A prompt is tokenized in parts, and only the first may get SentencePiece's leading space.
        # The others go to `_mid_text`, or to `_literal`, which also takes special tokens for ordinary text.
        stages = {name: _without_leading_space(spec.get(name)) for name in SPACE_ADDING_STAGES}
        adds_space = any(stage != spec.get(name) for name, stage in stages.items())
        mid_text_json = json.dumps(spec | stages)
        self._mid_text = tokenizers.Tokenizer.from_str(mid_text_json) if adds_space else self._at_start
        self._literal = tokenizers.Tokenizer.from_str(mid_text_json)
        self._literal.encode_special_tokens = True

        config = read_json(folder / "tokenizer_config.json", optional=True)
        special = _special_tokens(read_json(folder / "special_tokens_map.json", optional=True) | config)
        bos_text = "".join(token for token in self._at_start.encode("").tokens if token == special.get("bos_token"))
        self.special_ids = {id for id, token in self._at_start.get_added_tokens_decoder().items() if token.special}
        self.longest_token = max(map(len, self._at_start.get_vocab()))
        self.bos = tuple(_encode(self._at_start, bos_text).ids)
        self.eos = self._at_start.token_to_id(special["eos_token"]) if "eos_token" in special else None
        self._token_bytes: dict[int, bytes] = {}
        self._template = ChatTemplate(read_template_source(folder, config), special | {"opening": bos_text})

    def plain(self, text: str) -> TokenIds:
        """Return the ids of text that stands inside a prompt: no BOS, no added space, and no special tokens."""
        return tuple(_encode(self._literal, text).ids)

    def chunk(self, document: str) -> TokenIds:
        """Return the ids of a document and a blank line, the same wherever it stands. A blank document has none."""
        return self.plain(document.rstrip() + "\n\n") if document.strip() else ()

    def raw(self, text: str, opens: bool) -> TokenIds:
        """Return the ids of text that stands in for the chat template, and so may spell special tokens.

        Text that `opens` the prompt gets BOS, unless it already starts with that.
        """
        ids = tuple(_encode(self._at_start if opens else self._mid_text, text).ids)
        return self.bos + ids if opens and ids[: len(self.bos)] != self.bos else ids

    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        """Return the text of token ids. Special tokens are left out, unless `keep_special` is set."""
        return self._at_start.decode(list(ids), skip_special_tokens=not keep_special)

    def token_bytes(self, id: int) -> bytes:
        """Return the bytes that a token adds to a text. They may be part of a character."""
        if id not in self._token_bytes:
            anchor = self.plain("a")  # decoded alone, the token could lose its leading space
            text = self.decode([*anchor, id], keep_special=True)[len(self.decode(anchor, keep_special=True)) :]
            name = self._at_start.id_to_token(id) or ""
            if REPLACEMENT_CHARACTER in text and re.fullmatch("<0x[0-9A-F]{2}>", name):  # SentencePiece's byte fallback
                self._token_bytes[id] = bytes.fromhex(name[3:5])
            elif REPLACEMENT_CHARACTER in text and all(character in BYTE_OF_CHARACTER for character in name):
                self._token_bytes[id] = bytes(BYTE_OF_CHARACTER[character] for character in name)
            else:
                self._token_bytes[id] = text.encode()
        return self._token_bytes[id]

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Return each token's text, special ones too. A character that spans several tokens goes to the last."""
        stream = DecodeStream(skip_special_tokens=False)
        return [stream.step(self._at_start, id) or "" for id in ids]

    def lay_out(self, prompt: Prompt, now: datetime | None = None) -> TokenPrompt:
        """Apply the chat template, with the documents and then the question in one user turn.

        The prefix, each document and the question are tokenized apart. `now` is for templates that print the date.
        """
        chunks = tuple(map(self.chunk, cast(Sequence[str], prompt.documents)))  # the caller has looked up any ids
        placeholders = _Placeholders()
        documents_mark = placeholders.documents if any(chunks) else ""
        system = [] if prompt.system is None else [{"role": "system", "content": prompt.system}]
        turns = [*system, *prompt.history]
        messages = [{**turn, "content": self._escape(turn["content"], placeholders)} for turn in turns]
        messages.append({"role": "user", "content": documents_mark + self._escape(prompt.question, placeholders)})
        text = self._template.render(messages, now or datetime.now()) + self._escape(prompt.answer_start, placeholders)

        if not documents_mark:  # with nothing to splice in, the ids are those of the whole text, as in training
            whole = self._encode_escaped(text, placeholders, opens=True)
            return TokenPrompt(prefix=(), chunks=chunks, question=whole.ids, cache_salt=prompt.cache_salt)
        if text.count(documents_mark) != 1:
            raise JblendError("the model's chat template does not show the user's message exactly once")
        prefix_text, question_text = text.split(documents_mark)
        prefix = self._encode_escaped(prefix_text, placeholders, opens=True)
        question = self._encode_escaped(question_text, placeholders, opens=False)
        span = _span_in_tokens(prompt.question_span, question.characters)
        return TokenPrompt(prefix.ids, chunks, question.ids, span, prompt.cache_salt)

    def _escape(self, text: str, placeholders: _Placeholders) -> str:
        """Replace each special token that a user's text spells by a placeholder."""
        encoding = _encode(self._mid_text, text)
        parts = []
        cursor = 0
        for id, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
            if id in self.special_ids and start >= cursor:
                parts += [text[cursor:start], placeholders.add(text[start:stop])]
                cursor = stop
        return "".join(parts) + text[cursor:]

    def _encode_escaped(self, text: str, placeholders: _Placeholders, opens: bool) -> _Encoded:
        """Tokenize the template's output. Its own special tokens count, and the escaped ones become ordinary text."""
        ids = []
        characters = []
        cursor = 0
        for index, part in enumerate(placeholders.split(text)):
            if index % 2:
                encoding = _encode(self._literal, part)
            else:
                encoding = _encode(self._at_start if opens and index == 0 else self._mid_text, part)
            ids += encoding.ids
            characters += [range(cursor + start, cursor + stop) for start, stop in encoding.offsets]
            cursor += len(part)
        return _Encoded(tuple(ids), characters)


class TextStream:
    """An incremental detokenizer. Its `text` only grows, and never ends inside a character or a stop string."""

    def __init__(self, tokenizer: Tokenizer | None, stops: Sequence[str], after: int) -> None:
        """`after` is the prompt's last token, which decides whether SentencePiece keeps a leading space."""
        self._decode = tokenizer.decode if tokenizer else lambda ids: ""
        self._stops = stops
        # New tokens are decoded behind the last ones that were, since a token's text depends on those before it.
        self._previous_ids = [] if REPLACEMENT_CHARACTER in self._decode([after]) else [after]
        self._pending_ids: list[int] = []  # these have no text yet, or end inside a character
        self._held_text = ""  # decoded, but it may be the start of a stop string
        self.text = ""
        self.stopped = False  # a stop string has appeared, and `text` ends just before it

    def copy(self) -> "TextStream":
        other = copy(self)
        other._pending_ids = self._pending_ids.copy()
        return other

    def push(self, token: int) -> None:
        self._pending_ids.append(token)
        self._advance(final=False)

    def close(self) -> None:
        """Add all that was held back to `text`, since no more tokens will come."""
        if not self.stopped:
            self._advance(final=True)

    def _advance(self, final: bool) -> None:
        """Decode the pending tokens, look for a stop string, and move what can no longer change to `text`."""
        new_text = self._decode(self._previous_ids + self._pending_ids)[len(self._decode(self._previous_ids)) :]
        if final or (new_text and not new_text.endswith(REPLACEMENT_CHARACTER)):
            self._previous_ids = self._pending_ids
            self._pending_ids = []
            self._held_text += new_text
            tail = self._held_text
        else:  # one token can finish a stop string and start a character
            tail = self._held_text + new_text.rstrip(REPLACEMENT_CHARACTER)

        stop_offsets = [tail.index(stop) for stop in self._stops if stop in tail]
        if stop_offsets:
            self.text += tail[: min(stop_offsets)]
            self.stopped = True
            return
        may_start_a_stop = (i for i in range(len(tail)) if any(stop.startswith(tail[i:]) for stop in self._stops))
        safe_length = len(tail) if final else next(may_start_a_stop, len(tail))
        self.text += self._held_text[:safe_length]
        self._held_text = self._held_text[safe_length:]


def _encode(tokenizer: tokenizers.Tokenizer, text: str) -> tokenizers.Encoding:
    """Tokenize a text. Only `encode_batch` releases the GIL, but it starts threads, which a short text is not worth."""
    if len(text) > MAX_CHARACTERS_UNDER_GIL:
        return tokenizer.encode_batch([text], add_special_tokens=False)[0]
    return tokenizer.encode(text, add_special_tokens=False)


def _span_in_tokens(span: tuple[int, int] | None, characters: list[range]) -> tuple[int, int] | None:
    """Turn an (offset, length) in characters into that of the tokens which it touches."""
    if span is None:
        return None
    offset, length = span
    touched = [index for index, token in enumerate(characters) if token.stop > offset and token.start < offset + length]
    if not touched:
        raise JblendError(f"question_span {span} covers none of the question's tokens")
    return touched[0], touched[-1] - touched[0] + 1


def _special_tokens(config: dict[str, Any]) -> dict[str, str]:
    """Return the texts of `bos_token`, `eos_token` and the like. A config has each as a string, or in a table."""
    texts = {name: value.get("content") if isinstance(value, dict) else value for name, value in config.items()}
    return {name: text for name, text in texts.items() if name.endswith("_token") and isinstance(text, str)}


def _without_leading_space(stage: Any) -> Any:
    """Rewrite a stage of tokenizer.json so that it does not add SentencePiece's space before a text's first word."""
    if isinstance(stage, list):
        return [step for step in map(_without_leading_space, stage) if step is not None]
    if not isinstance(stage, dict):
        return stage
    if stage.get("type") == "Prepend":
        return None
    if stage.get("type") == "Metaspace":
        return stage | {"prepend_scheme": "never", "add_prefix_space": False}
    return {key: False if key == "add_prefix_space" else _without_leading_space(value) for key, value in stage.items()}
