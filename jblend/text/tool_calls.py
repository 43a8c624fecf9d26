"""Find the tool calls in a reply."""

from dataclasses import dataclass
from typing import Any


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
