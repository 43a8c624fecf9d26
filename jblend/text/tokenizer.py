"""Between text and token ids: lay out a prompt, and turn generated tokens into streaming text."""

import json
import re
import uuid
from collections.abc import Sequence
from copy import copy
from datetime import datetime
from pathlib import Path
from typing import Any, cast

import tokenizers
from tokenizers.decoders import DecodeStream

from jblend.errors import JblendError
from jblend.host.files import read_json
from jblend.text.prompt import Prompt, TokenIds, TokenPrompt
from jblend.text.template import ChatTemplate

# For models without a chat template: the turns as paragraphs, behind BOS if the tokenizer adds one.
PLAIN_TEMPLATE = "{{ opening }}{{ messages | map(attribute='content') | join('\n\n') }}"
STAGES = ("normalizer", "pre_tokenizer")  # where a space may be put before a text
UNFINISHED = "\ufffd"  # what half a character decodes to
# A byte-level vocabulary writes a printable byte as itself, and the others, in order, from U+0100 on.
UNPRINTABLE = [*range(33), *range(127, 161), 173]
BYTES = {chr(256 + UNPRINTABLE.index(each) if each in UNPRINTABLE else each): each for each in range(256)}


class Tokenizer:
    """A model's tokenizer and chat template. Only the template makes control tokens; in users' text they stay text."""

    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        source = read_json(path) | {"truncation": None, "padding": None}
        try:
            self._opening = tokenizers.Tokenizer.from_str(json.dumps(source))
        except Exception as error:  # the library raises nothing narrower
            raise JblendError(f"{path} is not a tokenizer: {error}") from None
        spaceless = source | {name: _no_leading_space(source.get(name)) for name in STAGES}
        same, written = spaceless == dict.fromkeys(STAGES) | source, json.dumps(spaceless)
        self._continuing = self._opening if same else tokenizers.Tokenizer.from_str(written)
        self._plain = tokenizers.Tokenizer.from_str(written)
        self._plain.encode_special_tokens = True
        self.controls = {id for id, token in self._opening.get_added_tokens_decoder().items() if token.special}
        self.longest_token = max(map(len, self._opening.get_vocab()))

        settings = read_json(folder / "tokenizer_config.json", optional=True)
        named = read_json(folder / "special_tokens_map.json", optional=True) | settings
        named = {name: each.get("content") if isinstance(each, dict) else each for name, each in named.items()}
        names = {name: token for name, token in named.items() if name.endswith("_token") and isinstance(token, str)}
        self.eos = self._opening.token_to_id(names["eos_token"]) if "eos_token" in names else None
        opening = "".join(token for token in self._opening.encode("").tokens if token == names.get("bos_token"))
        self.bos = tuple(_encode(self._opening, opening).ids)  # what every text starts with
        self._spellings: dict[int, bytes] = {}
        self._template = ChatTemplate(_template_source(folder, settings), names | {"opening": opening})

    def plain(self, text: str) -> TokenIds:
        """The ids of text that stands inside a prompt."""
        return tuple(_encode(self._plain, text).ids)

    def chunk(self, document: str) -> TokenIds:
        """A document's ids, the same wherever it stands. A blank document has none."""
        return self.plain(document.rstrip() + "\n\n") if document.strip() else ()

    def raw(self, text: str, opens: bool) -> TokenIds:
        """The ids of text that stands in for the chat template, and so may spell control tokens."""
        ids = tuple(_encode(self._opening if opens else self._continuing, text).ids)
        return self.bos + ids if opens and ids[: len(self.bos)] != self.bos else ids

    def decode(self, ids: Sequence[int], controls: bool = False) -> str:
        return self._opening.decode(list(ids), skip_special_tokens=not controls)

    def spelling(self, id: int) -> bytes:
        """A token's bytes inside a text. They may be part of a character."""
        if id not in self._spellings:
            before, name = self.plain("a"), self._opening.id_to_token(id) or ""
            text = self.decode([*before, id], controls=True)[len(self.decode(before, controls=True)) :]
            if UNFINISHED in text and re.fullmatch("<0x[0-9A-F]{2}>", name):
                self._spellings[id] = bytes.fromhex(name[3:5])
            elif UNFINISHED in text and all(each in BYTES for each in name):
                self._spellings[id] = bytes(map(BYTES.__getitem__, name))
            else:
                self._spellings[id] = text.encode()
        return self._spellings[id]

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Each token's text, control tokens too. A character that spans several tokens goes to the last of them."""
        stream = DecodeStream(skip_special_tokens=False)
        return [stream.step(self._opening, id) or "" for id in ids]

    def lay_out(self, prompt: Prompt, now: datetime | None = None) -> TokenPrompt:
        """Put the documents and then the question in one user turn, and tokenize the parts apart."""
        mark = uuid.uuid4().hex
        controls: list[str] = []

        def disarm(text: str) -> str:
            """Swap each control token for a numbered mark, which passes through the template untouched."""
            found, parts, done = _encode(self._continuing, text), [], 0
            for id, (start, stop) in zip(found.ids, found.offsets, strict=True):
                if id in self.controls and start >= done:
                    parts.append(f"{text[done:start]}<{mark}{len(controls)}>")
                    controls.append(text[start:stop])
                    done = stop
            return "".join(parts) + text[done:]

        def encode(text: str, opens: bool) -> tuple[TokenIds, list[range]]:
            """The ids, and the characters that each stands for."""
            ids, covered, done = [], [], 0
            for index, part in enumerate(re.split(f"<{mark}([0-9]+)>", text)):
                if index % 2:
                    part, tokenizer = controls[int(part)], self._plain
                else:
                    tokenizer = self._opening if opens and index == 0 else self._continuing
                found = _encode(tokenizer, part)
                ids += found.ids
                covered += [range(done + start, done + stop) for start, stop in found.offsets]
                done += len(part)
            return tuple(ids), covered

        chunks = tuple(map(self.chunk, cast(Sequence[str], prompt.documents)))  # the caller has looked up any ids
        gap = f"<{mark}>" if any(chunks) else ""
        turns = [] if prompt.system is None else [{"role": "system", "content": prompt.system}]
        messages = [{**turn, "content": disarm(turn["content"])} for turn in (*turns, *prompt.history)]
        messages.append({"role": "user", "content": gap + disarm(prompt.question)})
        rendered = self._template.render(messages, now or datetime.now()) + disarm(prompt.answer_start)
        if not gap:  # with nothing to splice in, the ids are those of the whole text, as the model was trained
            return TokenPrompt((), chunks, encode(rendered, opens=True)[0], None, prompt.cache_salt)
        if rendered.count(gap) != 1:
            raise JblendError("the model's chat template does not show the user's message exactly once")
        before, after = rendered.split(gap)
        question, covered = encode(after, opens=False)
        span = _in_tokens(prompt.question_span, covered)
        return TokenPrompt(encode(before, opens=True)[0], chunks, question, span, prompt.cache_salt)


class TextStream:
    """Generated text as it becomes final: `text` only grows, and never ends inside a character or a stop string."""

    def __init__(self, tokenizer: Tokenizer | None, stops: Sequence[str], after: int) -> None:
        """`after` is the prompt's last token, which decides whether SentencePiece keeps a leading space."""
        self._decode = tokenizer.decode if tokenizer else lambda ids: ""
        self._stops = stops
        self._context = [] if UNFINISHED in self._decode([after]) else [after]
        self._unread: list[int] = []
        self._held = ""
        self.text = ""
        self.stopped = False

    def copy(self) -> "TextStream":
        other = copy(self)
        other._unread = self._unread.copy()
        return other

    def push(self, token: int) -> None:
        self._unread.append(token)
        self._read(final=False)

    def close(self) -> None:
        if not self.stopped:
            self._read(final=True)

    def _read(self, final: bool) -> None:
        new = self._decode(self._context + self._unread)[len(self._decode(self._context)) :]
        if final or (new and not new.endswith(UNFINISHED)):
            self._context, self._unread = self._unread, []
            self._held, new = self._held + new, ""
        seen = self._held + new.rstrip(UNFINISHED)  # one token can finish a stop string and start a character
        hits = [at for stop in self._stops if (at := seen.find(stop)) >= 0]
        if hits:
            self.text, self.stopped = self.text + seen[: min(hits)], True
            return
        may_stop = (at for at in range(len(seen)) if any(stop.startswith(seen[at:]) for stop in self._stops))
        safe = len(seen) if final else next(may_stop, len(seen))
        self.text, self._held = self.text + self._held[:safe], self._held[safe:]


def _encode(tokenizer: tokenizers.Tokenizer, text: str) -> tokenizers.Encoding:
    """Only a batch lets other threads run meanwhile. It starts threads of its own, which a short text is not worth."""
    if len(text) > 20_000:
        return tokenizer.encode_batch([text], add_special_tokens=False)[0]
    return tokenizer.encode(text, add_special_tokens=False)


def _in_tokens(span: tuple[int, int] | None, covered: list[range]) -> tuple[int, int] | None:
    """The tokens that a span of characters touches."""
    if span is None:
        return None
    touched = [index for index, each in enumerate(covered) if each.stop > span[0] and each.start < sum(span)]
    if not touched:
        raise JblendError(f"question_span {span} covers none of the question's tokens")
    return touched[0], touched[-1] - touched[0] + 1


def _no_leading_space(stage: Any) -> Any:
    """A tokenizer stage that does not add the space which SentencePiece puts before a text's first word."""
    if isinstance(stage, list):
        return [kept for each in stage if (kept := _no_leading_space(each)) is not None]
    if not isinstance(stage, dict):
        return stage
    if stage.get("type") == "Prepend":
        return None
    if stage.get("type") == "Metaspace":
        return stage | {"prepend_scheme": "never", "add_prefix_space": False}
    return {name: False if name == "add_prefix_space" else _no_leading_space(each) for name, each in stage.items()}


def _template_source(folder: Path, settings: dict[str, Any]) -> str:
    if (path := folder / "chat_template.jinja").exists():
        try:
            return path.read_text(encoding="utf-8")
        except (OSError, UnicodeDecodeError) as error:
            raise JblendError(f"cannot read {path}: {error}") from None
    source = settings.get("chat_template")
    if isinstance(source, list):
        source = {each.get("name"): each.get("template") for each in source if isinstance(each, dict)}.get("default", 0)
    if source is not None and not isinstance(source, str):
        raise JblendError(f"tokenizer_config.json in {folder} has no default chat template")
    return source or PLAIN_TEMPLATE
