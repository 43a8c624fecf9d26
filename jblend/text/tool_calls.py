"""Find the tool calls in a reply."""

import hashlib
import json
import re
import string
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jblend.text.call_format import CallFormat

ID_ALPHABET = string.ascii_letters + string.digits
ID_LENGTH = 9  # Mistral's template refuses any other
BARE_STARTS = ('{"name"', '{"type"')  # how a call without a marker starts, less white space
SPACE = re.compile(r"\s*")
BARE_SEPARATOR = re.compile(r"[\s;]*")


@dataclass(frozen=True)
class ToolCall:
    """A call that the model has made to one of the prompt's tools.

    Attributes:
        id: Nine letters and digits. The message that holds the tool's result names it as its `tool_call_id`.
        name: The tool's name.
        arguments: Its arguments, parsed from JSON.
    """

    id: str
    name: str
    arguments: dict[str, Any]


class _Block(NamedTuple):
    """The calls behind one opening marker, each as its name and arguments, and where they end in the reply."""

    calls: list[tuple[str, dict[str, Any]]]
    stop: int


@dataclass(frozen=True)
class CallParser:
    """Reads the calls to one request's tools out of a reply.

    A reply's text has no special tokens, so the methods also take `special_openings`: the offsets in it at which an
    opening marker that is one was left out.
    """

    format: CallFormat
    names: frozenset[str]
    allows_several: bool

    def settled_text(self, reply: str, special_openings: Sequence[int]) -> str:
        """Return the start of an unfinished reply that is text, whatever follows."""
        opening = self._next_opening(reply, special_openings, 0)
        if opening is not None:
            return reply[:opening].rstrip()
        marker = self.format.opening_in_reply
        marker_starts = (marker[:size] for size in range(len(marker), 0, -1))
        partial_marker = next(filter(reply.endswith, marker_starts), "")
        return reply.removesuffix(partial_marker).rstrip()

    def parse(self, reply: str, special_openings: Sequence[int], prompt: Sequence[int]) -> tuple[str, list[ToolCall]]:
        """Split a whole reply into its text and its calls. What is no well-formed call to a known tool stays text."""
        found = []
        text = ""
        cursor = 0
        search_from = 0
        while (opening := self._next_opening(reply, special_openings, search_from)) is not None:
            marker = self.format.opening_in_reply
            block = self._read_block(reply, opening + len(marker) if reply.startswith(marker, opening) else opening)
            if block is None:
                search_from = opening + 1
                continue
            text += reply[cursor:opening]
            found += block.calls
            cursor = search_from = block.stop
        if not found:
            return reply, []
        # Ids follow from the conversation, so that several hosts give the same ones.
        digest = hashlib.sha256(repr((prompt, reply)).encode()).digest()
        kept = found if self.allows_several else found[:1]
        calls = [ToolCall(_call_id(digest, index), name, arguments) for index, (name, arguments) in enumerate(kept)]
        return (text + reply[cursor:]).rstrip(), calls

    def _next_opening(self, reply: str, special_openings: Sequence[int], start: int) -> int | None:
        """Return the first offset from `start` on at which a call may begin."""
        if self.format.opening.text:
            offsets = list(special_openings) if self.format.opening.is_special else []
            if self.format.opening_in_reply:
                offsets.append(reply.find(self.format.opening_in_reply, start))
            return min((offset for offset in offsets if offset >= start), default=None)
        head = "".join(reply.lstrip()[:64].split())
        may_be_call = any(head.startswith(known) or known.startswith(head) for known in BARE_STARTS)
        return 0 if may_be_call and start == 0 else None

    def _read_block(self, reply: str, start: int) -> _Block | None:
        """Read the calls that follow an opening marker, and their closing one, which a reply may end without."""
        block = self._read_json(reply, _skip(SPACE, reply, start))
        if block is None:
            return None
        if not self.format.opening.text:  # Llama writes several as `{...}; {...}`
            while more := self._read_json(reply, _skip(BARE_SEPARATOR, reply, block.stop)):
                block = _Block(block.calls + more.calls, more.stop)
        closing = self.format.closing.text_in_reply
        stop = _skip(SPACE, reply, block.stop)
        if not closing.startswith(reply[stop : stop + len(closing)]):
            return None
        return _Block(block.calls, stop + len(closing))

    def _read_json(self, reply: str, start: int) -> _Block | None:
        """Read one call, or a list of them."""
        try:
            value, stop = json.JSONDecoder().raw_decode(reply, start)
            calls = [self._read_call(item) for item in (value if isinstance(value, list) else [value])]
        except (ValueError, RecursionError):
            return None
        return _Block(calls, stop) if calls else None

    def _read_call(self, value: Any) -> tuple[str, dict[str, Any]]:
        """Return a call's name and arguments. Raises `ValueError` if it is none."""
        if not isinstance(value, dict) or not isinstance(value.get("name"), str) or value["name"] not in self.names:
            raise ValueError("it names no tool")
        keys = [key for key in (self.format.arguments_key, "arguments", "parameters") if key in value]
        arguments = value[keys[0]] if keys else None
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        elif value.keys() == {"name"} and self.format.opening.text:
            arguments = {}
        if not isinstance(arguments, dict):
            raise ValueError("its arguments are no object")
        json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode()  # refuses NaN and lone surrogates
        return value["name"], arguments


def _skip(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start


def _call_id(digest: bytes, index: int) -> str:
    letters = hashlib.sha256(digest + str(index).encode()).digest()[:ID_LENGTH]
    return "".join(ID_ALPHABET[byte % len(ID_ALPHABET)] for byte in letters)
