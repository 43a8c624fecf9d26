"""Work out how a model writes tool calls, from how its chat template writes one."""

import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from jblend.errors import JblendError
from jblend.text.pretrained import Pretrained

SAMPLE_NAME = "sample_function"
SAMPLE_ARGUMENTS = {"sample_argument": "sample_value"}
SAMPLE_PARAMETERS = {"type": "object", "properties": {"sample_argument": {"type": "string", "description": "Any."}}}
SAMPLE_TOOL = {
    "type": "function",
    "function": {"name": SAMPLE_NAME, "description": "A sample.", "parameters": SAMPLE_PARAMETERS},
}
SAMPLE_CALL = {"id": "sample123", "type": "function", "function": {"name": SAMPLE_NAME, "arguments": SAMPLE_ARGUMENTS}}
SAMPLE_QUESTION = {"role": "user", "content": "Hello."}
SAMPLE_ANSWER = "~text~"
# Some templates ask for calls and never write one. By the marker that they ask for: its closing one, and whether
# it opens a list.
DESCRIBED_FORMATS = {"<|tool_call|>": ("", True), "<tool_call>": ("</tool_call>", False)}
# What a model may write, as ordinary text, where its template asks for a special token. Granite 3.1 does.
TEXT_OPENINGS = {"<|tool_call|>": "<tool_call>"}


class Marker(NamedTuple):
    """What stands before or after a call's JSON. By default there is nothing."""

    text: str = ""
    id: int | None = None  # if it is one added token
    is_special: bool = False

    @property
    def text_in_reply(self) -> str:
        return "" if self.is_special else self.text


class CallFormat(NamedTuple):
    """Calls as JSON objects with a name and arguments, between markers. By default, one object alone.

    | model | format |
    |---|---|
    | Qwen | `<tool_call>{"name": ..., "arguments": ...}</tool_call>`, once for each call |
    | Llama | `{"name": ..., "parameters": ...}` as the whole reply |
    | Mistral, Granite | `[TOOL_CALLS]` or `<|tool_call|>`, and then a list of calls |
    """

    opening: Marker = Marker()
    closing: Marker = Marker()
    is_list: bool = False
    arguments_key: str = "arguments"

    @property
    def opening_in_reply(self) -> str:
        """The text that opens a call in a reply, if any does. A special opening itself leaves none."""
        return self.opening.text_in_reply or TEXT_OPENINGS.get(self.opening.text, "")


def find_call_format(pretrained: Pretrained) -> CallFormat | None:
    """Return the format of a model's calls, or None if its template shows it no tools or has no such format."""
    prompt = _render(pretrained, SAMPLE_QUESTION)
    if SAMPLE_NAME not in prompt:
        return None
    with_text = _render(pretrained, SAMPLE_QUESTION, {"role": "assistant", "content": SAMPLE_ANSWER})
    with_call = _render(pretrained, SAMPLE_QUESTION, {"role": "assistant", "content": "", "tool_calls": [SAMPLE_CALL]})
    if SAMPLE_ARGUMENTS["sample_argument"] in with_call:
        before, _, after = with_text.partition(SAMPLE_ANSWER)
        turn_start = len(os.path.commonprefix([before, with_call]))  # noqa: RUF071  # these are texts, not paths
        return _read_format(with_call[turn_start:].removesuffix(after), pretrained)
    for opening, (closing, is_list) in DESCRIBED_FORMATS.items():
        if opening in prompt:
            return CallFormat(_marker(opening, pretrained), _marker(closing, pretrained), is_list)
    return None


def _render(pretrained: Pretrained, *messages: Mapping[str, Any]) -> str:
    """Return a conversation with the sample tool, or nothing if the template refuses it."""
    try:
        return pretrained.render(messages, add_generation_prompt=False, tools=[SAMPLE_TOOL])
    except JblendError:
        return ""


def _read_format(turn: str, pretrained: Pretrained) -> CallFormat | None:
    """Take apart the assistant's turn that makes the sample call."""
    start = turn.find("{")
    try:
        call, stop = json.JSONDecoder().raw_decode(turn, max(start, 0))
    except ValueError:
        return None
    if not isinstance(call, dict) or call.get("name") != SAMPLE_NAME:
        return None
    keys = [key for key, value in call.items() if value in (SAMPLE_ARGUMENTS, json.dumps(SAMPLE_ARGUMENTS))]
    opening = turn[:start].strip()
    closing = turn[stop:].strip()
    is_list = opening.endswith("[") and closing.startswith("]")
    if is_list:
        opening = opening[:-1].rstrip()
        closing = closing[1:].lstrip()
    markers = [_marker(text, pretrained) for text in (opening, closing)]
    specials = [token.content for token in pretrained.backend.get_added_tokens_decoder().values() if token.special]
    # A reply's text leaves special tokens out, so it would never match a marker that has one among other text.
    is_readable = not any(special in marker.text_in_reply for marker in markers for special in specials)
    if not keys or not is_readable or (is_list and not opening):
        return None
    return CallFormat(markers[0], markers[1], is_list, keys[0])


def _marker(text: str, pretrained: Pretrained) -> Marker:
    for id, token in pretrained.backend.get_added_tokens_decoder().items():
        if token.content == text:
            return Marker(text, id, token.special)
    return Marker(text)
