"""Between text and token ids. Outside a document's own edges, a prompt gets the ids that transformers gives it."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import tokenizers
from jaxtyping import Int
from tokenizers.decoders import DecodeStream

from jblend.errors import JblendError
from jblend.text.layout import lay_out
from jblend.text.markers import Escaper, Markers
from jblend.text.pretrained import Messages, Pretrained
from jblend.text.prompt import Prompt, Source, TokenIds, TokenPrompt

REPLACEMENT_CHARACTER = "\ufffd"  # what part of a character decodes to
DOCUMENT_END = ".\n\n"  # what follows the documents is tokenized behind this, as it would be in the whole prompt
MAX_CHARACTERS_UNDER_GIL = 20_000
# A byte-level vocabulary writes a printable byte as itself, and the others, in order, from U+0100 on.
UNPRINTABLE = [*range(33), *range(127, 161), 173]
BYTE_OF_CHARACTER = {chr(256 + UNPRINTABLE.index(byte) if byte in UNPRINTABLE else byte): byte for byte in range(256)}


class Encoded(NamedTuple):
    """A text's ids, and the characters that each token stands for."""

    ids: TokenIds
    starts: Int[np.ndarray, " tokens"]
    stops: Int[np.ndarray, " tokens"]


class Tokenizer:
    """A model's tokenizer and chat template. Only the template makes markers; in users' text they stay text.

    Attributes:
        pretrained: What transformers has loaded.
        markers: The tokens that are structure to the template.
        special_ids: The ids of the special tokens, which an answer's text leaves out.
        fallback_ids: The ids of SentencePiece's tokens for single bytes, if it has those.
        longest_token: The most characters that one token has.
        bos: The ids that every text starts with: BOS if the tokenizer adds it, and otherwise none.
        eos: The id of EOS, if the tokenizer's config names one.
    """

    def __init__(self, folder: Path, hub_name: str | None = None) -> None:
        self.pretrained = Pretrained(folder, hub_name)
        self.markers = Markers(self.pretrained)
        # The model's own tokenizer; one in which no user can spell a marker; and that, for text inside a prompt.
        self._original = self.pretrained.backend
        aliased = self.markers.rename(json.loads(self._original.to_str()))
        self._aliased = tokenizers.Tokenizer.from_str(json.dumps(aliased))
        mid_text = _without_leading_space(aliased)
        self._mid_text = self._aliased if mid_text == aliased else tokenizers.Tokenizer.from_str(json.dumps(mid_text))

        vocabulary = self._original.get_vocab()
        fallback_names = (f"<0x{byte:02X}>" for byte in range(256))
        self.special_ids = {id for id, token in self._original.get_added_tokens_decoder().items() if token.special}
        self.fallback_ids = {vocabulary[name] for name in fallback_names if name in vocabulary}
        self.longest_token = max(map(len, vocabulary))
        self.bos = self.pretrained.bos
        self.eos = self.pretrained.eos
        self._token_bytes: dict[int, bytes] = {}

    def plain(self, text: str) -> TokenIds:
        """Return the ids of text that stands inside a prompt: no BOS, no added space, and no markers."""
        return tuple(_encode(self._mid_text, text).ids)

    def chunk(self, document: str) -> TokenIds:
        """Return the ids of a document and a blank line, the same wherever it stands. A blank document has none."""
        return self.plain(document.rstrip() + "\n\n") if document.strip() else ()

    def raw(self, text: str, opens: bool) -> TokenIds:
        """Return the ids of text that stands in for the chat template, and so may spell markers.

        Text that `opens` the prompt gets BOS, unless it already starts with that. Any other follows documents.
        """
        if not opens:
            return self._encode_after_documents(self._original, DOCUMENT_END + text).ids
        ids = tuple(_encode(self._original, text).ids)
        return ids if ids[: len(self.bos)] == self.bos else self.bos + ids

    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        """Return the text of token ids. Special tokens are left out, unless `keep_special` is set."""
        return self._original.decode(list(ids), skip_special_tokens=not keep_special)

    def token_bytes(self, id: int) -> bytes:
        """Return the bytes that a token adds to a text. They may be part of a character."""
        if id not in self._token_bytes:
            anchor = self.plain("a")  # decoded alone, the token could lose its leading space
            text = self.decode([*anchor, id], keep_special=True)[len(self.decode(anchor, keep_special=True)) :]
            name = self._original.id_to_token(id) or ""
            if id in self.fallback_ids:
                self._token_bytes[id] = bytes.fromhex(name[3:5])
            elif REPLACEMENT_CHARACTER in text and all(character in BYTE_OF_CHARACTER for character in name):
                self._token_bytes[id] = bytes(BYTE_OF_CHARACTER[character] for character in name)
            else:
                self._token_bytes[id] = text.encode()
        return self._token_bytes[id]

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Return each token's text, special ones too. A character that spans several tokens goes to the last."""
        stream = DecodeStream(skip_special_tokens=False)
        return [stream.step(self._original, id) or "" for id in ids]

    def lay_out(self, prompt: Prompt, now: datetime | None = None) -> TokenPrompt:
        """Apply the chat template to a prompt whose documents are all texts. `now` is for templates with a date."""
        return lay_out(self, prompt, lambda text: [Source(self.chunk(cast(str, text)))], now).token_prompt()

    def render(
        self,
        messages: Messages,
        now: datetime | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Return what the chat template writes, up to the start of the answer. The caller has escaped users' text."""
        return self.pretrained.render(messages, now, tools=tools, variables=variables)

    def encode_rendered(self, text: str, escaper: Escaper, follows_document: bool) -> Encoded:
        """Tokenize a piece of what `render` returned. It opens the prompt, unless it follows a document."""
        if not text:
            return _with_offsets((), [])
        if follows_document:
            encoded = self._encode_after_documents(self._aliased, self._with_aliases(DOCUMENT_END + text, escaper))
        else:
            encoding = _encode(self._aliased, self._with_aliases(text, escaper))
            encoded = _with_offsets(encoding.ids, encoding.offsets)
        # The offsets count the aliases' characters, and the caller's text has the markers'.
        extra = np.zeros(len(encoded.ids), int)
        for index, id in enumerate(encoded.ids):
            if id in self.markers.texts:
                extra[index] = len(self.markers.aliases[id]) - len(self.markers.texts[id])
        return Encoded(encoded.ids, encoded.starts - (extra.cumsum() - extra), encoded.stops - extra.cumsum())

    @cached_property
    def assistant_opening(self) -> TokenIds:
        """The ids between a user's message and the assistant's, as far as they are the same in history and at the end.

        They start at a marker. A template that has none there gets no ids, and so no rounds.
        """
        user, assistant = ({"role": role, "content": f"{role} speaks"} for role in ("user", "assistant"))
        try:
            texts = [self.render([user]), self.render([user, assistant, user])]
        except JblendError:
            return ()
        at_end, in_history = (self.raw(text.partition(user["content"])[2], opens=False) for text in texts)
        common = [id for id, _ in takewhile(lambda pair: pair[0] == pair[1], zip(at_end, in_history, strict=False))]
        first_marker = next((index for index, id in enumerate(common) if id in self.markers.texts), len(common))
        return tuple(common[first_marker:])

    def _with_aliases(self, rendered: str, escaper: Escaper) -> str:
        """Spell the template's markers as their aliases, and then put the users' own characters back."""
        encoding = _encode(self._original, rendered)
        parts = []
        cursor = 0
        for id, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
            marker = self.markers.texts.get(id)
            # A normalizer can make a marker of other characters, which only a user would write.
            if marker and marker in rendered[start:stop]:
                marker_start = rendered.index(marker, start)
                parts += [escaper.restore(rendered[cursor:marker_start]), self.markers.aliases[id]]
                cursor = marker_start + len(marker)
        return "".join(parts) + escaper.restore(rendered[cursor:])

    def _encode_after_documents(self, tokenizer: tokenizers.Tokenizer, text: str) -> Encoded:
        """Tokenize a text that starts with `DOCUMENT_END`, and return the tokens after that."""
        encoding = _encode(tokenizer, text)
        edge = len(DOCUMENT_END)
        ids: list[int] = []
        offsets = []
        for id, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
            if stop <= edge:
                continue
            if start < edge and id not in self.markers.texts:  # it joins the question's first spaces to the document
                remainder = self.plain(text[edge:stop])
                ids += remainder
                offsets += [(0, stop - edge)] * len(remainder)
            else:
                ids.append(id)
                offsets.append((start - edge, stop - edge))
        return _with_offsets(ids, offsets)


def _with_offsets(ids: Sequence[int], offsets: Sequence[tuple[int, int]]) -> Encoded:
    starts, stops = np.array(offsets, int).reshape(-1, 2).T
    return Encoded(tuple(ids), starts, stops)


def _encode(tokenizer: tokenizers.Tokenizer, text: str) -> tokenizers.Encoding:
    """Tokenize a text. Only `encode_batch` releases the GIL, but it starts threads, which a short text is not worth."""
    if len(text) > MAX_CHARACTERS_UNDER_GIL:
        return tokenizer.encode_batch([text], add_special_tokens=False)[0]
    return tokenizer.encode(text, add_special_tokens=False)


def _without_leading_space(spec: dict[str, Any]) -> dict[str, Any]:
    """Return the contents of a tokenizer.json that does not add SentencePiece's space before a text's first word."""

    def rewrite(stage: Any) -> Any:
        if isinstance(stage, list):
            return [step for step in map(rewrite, stage) if step is not None]
        if not isinstance(stage, dict):
            return stage
        if stage.get("type") == "Prepend":
            return None
        if stage.get("type") == "Metaspace":
            return stage | {"prepend_scheme": "never"}
        return {key: False if key == "add_prefix_space" else rewrite(value) for key, value in stage.items()}

    return spec | {name: rewrite(spec.get(name)) for name in ("normalizer", "pre_tokenizer")}
