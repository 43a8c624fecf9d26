"""A conversation in OpenAI's form, with documents anywhere in it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jblend import errors
from jblend.errors import JblendError
from jblend.text.answer_options import bounded_copy
from jblend.text.document import checked_document

ROLES = ("system", "developer", "user", "assistant", "tool")
MAX_DEPTH = 64  # of the lists and objects in tools and in messages
# The arguments of transformers' `apply_chat_template`, and what jblend passes itself. No template sees them.
RESERVED_KWARGS = (
    "self", "conversation", "conversations", "messages", "tools", "chat_template", "add_generation_prompt",
    "continue_final_message", "tokenize", "padding", "truncation", "max_length", "return_tensors", "return_dict",
    "return_assistant_tokens_mask", "tokenizer_kwargs", "opening",
)  # fmt: skip


@dataclass(frozen=True)
class ChatPrompt:
    """A conversation to answer. `Prompt.from_messages` makes one, and describes the attributes.

    Each message's `content` is a tuple of parts here, and a tool call's `arguments` are parsed.
    """

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    answer_start: str = ""
    cache_salt: str = ""
    one_round: bool = False

    def __post_init__(self) -> None:
        errors.require_text("answer_start", self.answer_start)
        errors.require_text("cache_salt", self.cache_salt)
        errors.require_bool("one_round", self.one_round)
        given = errors.require_list("messages", self.messages, "messages")
        messages = tuple(_checked_message(f"messages[{index}]", message) for index, message in enumerate(given))
        if not messages:
            raise JblendError("messages is empty; give at least one")
        if messages[-1]["role"] == "assistant":
            raise JblendError("the last message must not be the assistant's; to open the answer, use answer_start")
        object.__setattr__(self, "messages", messages)
        object.__setattr__(self, "tools", _checked_tools(self.tools))
        object.__setattr__(self, "chat_template_kwargs", _checked_kwargs(self.chat_template_kwargs))


def _checked_message(name: str, message: Any) -> dict[str, Any]:
    """Check a message. Its other keys, such as `name` and `tool_call_id`, go to the template as they are."""
    if not isinstance(message, Mapping):
        raise errors.invalid_value(name, 'a dict with a "role" and a "content"', message)
    given = {key: value for key, value in message.items() if value is not None}
    role = given.pop("role", None)
    if role not in ROLES:
        raise errors.invalid_value(f"{name}.role", " or ".join(ROLES), role)
    if "content" not in given and role != "assistant":
        raise JblendError(f"{name}.content is missing")
    content = _checked_content(f"{name}.content", given.pop("content", ""))
    calls = errors.require_list(f"{name}.tool_calls", given.pop("tool_calls", ()), "tool calls")
    checked = {"role": "system" if role == "developer" else role, "content": content} | _plain_data(name, given)
    if calls and role != "assistant":
        raise JblendError(f"{name}.tool_calls: only the assistant calls tools")
    if calls:
        checked["tool_calls"] = [_checked_call(f"{name}.tool_calls[{at}]", call) for at, call in enumerate(calls)]
    return checked


def _checked_content(name: str, content: Any) -> tuple[dict[str, Any], ...]:
    if isinstance(content, str):
        return ({"type": "text", "text": errors.require_text(name, content)},)
    parts = errors.require_list(name, content, "parts, or a string")
    return tuple(_checked_part(f"{name}[{index}]", part) for index, part in enumerate(parts))


def _checked_part(name: str, part: Any) -> dict[str, Any]:
    if not isinstance(part, Mapping):
        raise errors.invalid_value(name, 'a dict with a "type"', part)
    if part.get("type") == "text":
        return {"type": "text", "text": errors.require_text(f"{name}.text", part.get("text"))}
    if part.get("type") != "document":
        raise errors.invalid_value(f"{name}.type", '"text" or "document"', part.get("type"))
    document = checked_document(name, part)
    return {"type": "document"} | ({"text": document} if isinstance(document, str) else document)


def _checked_call(name: str, given: Any) -> dict[str, Any]:
    """Check a tool call. OpenAI sends its arguments as JSON text, and templates expect them parsed."""
    call = _plain_data(name, given)
    function = _checked_function(name, call)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = _plain_data(f"{name}.function.arguments", json.loads(arguments))
        except (ValueError, RecursionError):
            raise errors.invalid_value(f"{name}.function.arguments", "JSON", arguments) from None
    return call | {"type": "function", "function": function | {"arguments": arguments}}


def _checked_tools(given: Any) -> tuple[dict[str, Any], ...] | None:
    listed = () if given is None else errors.require_list("tools", given, "tools")
    tools = tuple(_plain_data(f"tools[{index}]", tool) for index, tool in enumerate(listed))
    for index, tool in enumerate(tools):
        _checked_function(f"tools[{index}]", tool)
    return tools or None


def _checked_function(name: str, holder: Any) -> dict[str, Any]:
    """Return the `function` of a tool or of a tool call, which must have a name."""
    function = holder.get("function") if isinstance(holder, dict) else None
    if not isinstance(function, dict) or holder.get("type", "function") != "function":
        raise errors.invalid_value(name, '{"type": "function", "function": {"name": ...}}', holder)
    if not errors.require_text(f"{name}.function.name", function.get("name")):
        raise JblendError(f"{name}.function.name is empty")
    return function


def _checked_kwargs(given: Any) -> dict[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise errors.invalid_value("chat_template_kwargs", "a dict", given)
    variables = dict(given or {})
    documents = variables.pop("documents", None)
    kwargs = bounded_copy("chat_template_kwargs", variables)
    for name in kwargs:
        if name in RESERVED_KWARGS or name.endswith("_token"):  # a template writes `bos_token` and the like as markers
            raise JblendError(f"chat_template_kwargs must not set {name[:200]!r}")
    if documents is not None:
        name = "chat_template_kwargs.documents"
        listed = errors.require_list(name, documents, "documents")
        kwargs["documents"] = [_checked_template_document(f"{name}[{at}]", each) for at, each in enumerate(listed)]
    return kwargs


def _checked_template_document(name: str, given: Any) -> dict[str, Any]:
    """Check a document for the template's own place. The template lays out its title and its other keys."""
    document = dict(given) if isinstance(given, Mapping) else {"text": given}
    checked_document(name, document | {"title": None})
    text = {"text": document["text"]} if "text" in document else {}
    return bounded_copy(name, document | dict.fromkeys(text)) | text


def _plain_data(name: str, value: Any, depth: int = 0) -> Any:
    """Return a copy of a value that is made only of what JSON has. `name` is for the message."""
    if depth > MAX_DEPTH:
        raise JblendError(f"{name} is nested more than {MAX_DEPTH} deep")
    if isinstance(value, str):
        return errors.require_text(name, value)
    if isinstance(value, Mapping):
        keys = [errors.require_text(f"a key in {name}", key) for key in value]
        return {key: _plain_data(name, value[key], depth + 1) for key in keys}
    if isinstance(value, list | tuple):
        return [_plain_data(name, item, depth + 1) for item in value]
    if value is None or isinstance(value, bool | int | float):
        return value
    raise errors.invalid_value(f"a value in {name}", "a string, a number, a list or a dict", value)
