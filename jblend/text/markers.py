"""Keep users' text from becoming a chat template's markers, such as `<|im_start|>` or `<think>`.

While the template renders, a user's text has stand-ins for the characters that markers start and end with. So every
marker in the result is the template's own. Each of those is then replaced by a secret alias, the stand-ins are put
back, and the whole is tokenized by a copy of the tokenizer that knows the markers only by their aliases.
"""

import re
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from jblend.errors import JblendError
from jblend.text.pretrained import Pretrained

PRIVATE_USE = range(0xF0000, 0x110000)  # code points, from which stand-ins are taken
SAMPLE_CONVERSATIONS = (
    ("system", "user", "assistant", "user"),
    ("user", "assistant", "user"),
    ("user", "assistant", "tool"),
)


class Markers:
    """The added tokens that are structure to a model: the special ones, and any other that its template writes.

    Attributes:
        texts: The text of each, by id.
        aliases: The secret text of each, by id.
        partial: Texts such as `|im_end|`, which lack only a marker's brackets and are no ordinary word.
        inline: Those that open or close no turn, and are not special, such as `<think>` and `<tool_call>`.
            The application and the model write these themselves, so they count in all but a user's or a tool's text.
    """

    def __init__(self, pretrained: Pretrained) -> None:
        turns = _render_samples(pretrained, add_generation_prompt=False)
        # A template may put a marker together from parts, so its output counts as well as its source.
        output = turns + _render_samples(pretrained, add_generation_prompt=True)
        written = output + pretrained.all_templates
        added = pretrained.backend.get_added_tokens_decoder()

        def is_structure(text: str) -> bool:
            if _looks_like_a_tag(text):  # where it writes `<think>`, the model writes `</think>`
                return text in written or text.replace("/", "", 1) in written
            return text in output and _stands_out(text)

        self.texts: dict[int, str] = {
            id: token.content for id, token in added.items() if token.special or is_structure(token.content)
        }
        self.inline = [text for id, text in self.texts.items() if not added[id].special and text not in turns]
        parts = (part for text in self.texts.values() for part in (text[1:], text[:-1], text[1:-1]))
        self.partial = {part for part in parts if len(part) > 3 and not part.strip("</>").isidentifier()}
        nonce = uuid.uuid4().hex
        self.aliases = {id: f"<{nonce}{id}>" for id in self.texts}
        self.edge_characters = {text.strip()[end] for text in self.texts.values() if text.strip() for end in (0, -1)}

    def rename(self, spec: dict[str, Any]) -> dict[str, Any]:
        """Return the contents of a tokenizer.json in which each marker is spelled as its alias, and keeps its id."""
        alias_by_text = {self.texts[id]: alias for id, alias in self.aliases.items()}

        def renamed(text: str) -> str:
            return alias_by_text.get(text, text)

        model = dict(spec["model"])
        if isinstance(model["vocab"], dict):
            model["vocab"] = {renamed(text): id for text, id in model["vocab"].items()}
        else:  # Unigram's
            model["vocab"] = [[renamed(text), score] for text, score in model["vocab"]]
        if model.get("unk_token"):
            model["unk_token"] = renamed(model["unk_token"])
        if "merges" in model:  # none may make a marker, or use one
            model["merges"] = [
                pair for pair in model["merges"] if alias_by_text.keys().isdisjoint([*pair, "".join(pair)])
            ]
        added_tokens = [token | {"content": renamed(token["content"])} for token in spec["added_tokens"]]
        return spec | {"model": model, "added_tokens": added_tokens}


class Escaper:
    """The stand-ins for one prompt. Each is one character that none of its `texts` has, so offsets do not move."""

    def __init__(self, markers: Markers, texts: Iterable[str]) -> None:
        used = set().union(*texts)
        unused = (character for character in map(chr, PRIVATE_USE) if character not in used)
        stand_ins = dict(zip(["", *markers.edge_characters], unused, strict=False))
        if len(stand_ins) <= len(markers.edge_characters):
            raise JblendError("the prompt holds nearly all of Unicode's private-use characters; leave some out")
        self.documents = stand_ins.pop("")  # marks the place of a document
        self._hide = str.maketrans(stand_ins)
        self._show = str.maketrans({stand_in: character for character, stand_in in stand_ins.items()})
        self._markers = list(markers.texts.values())
        self._partial_markers = markers.partial
        self._edge_characters = markers.edge_characters
        self._inline = re.compile("(" + ("|".join(map(re.escape, markers.inline)) or "(?!)") + ")")

    def escape(self, text: str, role: str) -> str:
        """Return a turn's text with no marker in it, but for the inline ones that the system or the assistant wrote."""
        parts = [text] if role in ("user", "tool") else self._inline.split(text)
        parts[::2] = [part.translate(self._hide) for part in parts[::2]]
        return "".join(parts)

    def escape_data(self, value: Any) -> Any:
        """Return a copy of lists and dicts with no marker in them. Other strings stay, for templates to compare."""
        if isinstance(value, str):
            if value in self._partial_markers:  # a template that writes `<KEY>` would complete it
                raise JblendError(f"{value!r} is most of a control token, so it cannot be a name or a value here")
            may_hold_marker = not self._edge_characters.isdisjoint(value)
            holds_marker = may_hold_marker and any(marker in value for marker in self._markers)
            return value.translate(self._hide) if holds_marker else value
        if isinstance(value, Mapping):
            return {self.escape_data(key): self.escape_data(item) for key, item in value.items()}
        return [self.escape_data(item) for item in value] if isinstance(value, list | tuple) else value

    def restore(self, text: str) -> str:
        return text.translate(self._show)


def _render_samples(pretrained: Pretrained, add_generation_prompt: bool) -> str:
    """Return what the template writes around the turns of plain conversations."""
    text = ""
    for roles in SAMPLE_CONVERSATIONS:
        messages = [{"role": role, "content": "text"} for role in roles]
        with suppress(JblendError):  # some templates refuse a system turn
            text += pretrained.render(messages, add_generation_prompt=add_generation_prompt)
    return text


def _looks_like_a_tag(text: str) -> bool:
    """Say whether a text has both letters and signs. Either alone may be in a template's source by chance."""
    return any(map(str.isalpha, text)) and not text.strip().isalnum()


def _stands_out(text: str) -> bool:
    """Say whether a text is several signs or capitals, as "###" is, and so no white space, number or ordinary word."""
    core = text.strip()
    return len(core) > 1 and (core.isupper() or not core.isalnum())
