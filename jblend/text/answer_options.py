"""Check what a request says of its answer's form: `response_format`, `tool_choice` and `tools`, as OpenAI has them.

Every message starts with the name of the field that is at fault.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jblend import errors
from jblend.errors import JblendError

MAX_SCHEMA_CHARACTERS = 200_000  # of a response format as JSON, and of a whole list of tools
MAX_SCHEMA_DEPTH = 64  # objects and lists inside each other
MAX_SCHEMA_KEYS = 1_000  # in one object; the time to compile grows with the square of its properties
MAX_TOOLS = 256
TOOL_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)  # no character of these needs an escape in JSON
ANY_OBJECT = {"type": "object"}
NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}

Schema = Mapping[str, Any]


def checked_response_format(given: Any) -> dict[str, Any] | None:
    """Return a copy of a response format, or None if it allows any text."""
    if given is None:
        return None
    if not isinstance(given, Mapping):
        raise errors.invalid_value("response_format", 'an object such as {"type": "json_object"}', given)
    response_format = bounded_copy("response_format", given)
    kind = response_format.get("type")
    if kind not in ("text", "json_object", "json_schema"):
        raise errors.invalid_value("response_format.type", '"text", "json_object" or "json_schema"', kind)
    if kind == "json_schema":
        wrapper = response_format.get("json_schema")
        if not isinstance(wrapper, dict):
            raise errors.invalid_value("response_format.json_schema", 'an object such as {"schema": {...}}', wrapper)
        if not isinstance(wrapper.get("schema"), dict):
            raise errors.invalid_value("response_format.json_schema.schema", "a JSON schema", wrapper.get("schema"))
    return None if kind == "text" else response_format


def response_schema(response_format: Mapping[str, Any]) -> Schema:
    """Return the JSON schema of a checked response format."""
    return ANY_OBJECT if response_format["type"] == "json_object" else response_format["json_schema"]["schema"]


def require_exact_numbers(name: str, schema: Any, is_literal: bool = False) -> None:
    """Refuse a whole number under `const` or `enum` that llguidance would round, as it holds numbers in float64."""
    if is_literal and isinstance(schema, int) and abs(schema) > 2**53:
        raise JblendError(f"{name} lists the number {schema}, which is over 2**53 and would be rounded; use a string")
    if isinstance(schema, Mapping):
        for key, value in schema.items():
            require_exact_numbers(name, value, is_literal or key in ("const", "enum"))
    elif isinstance(schema, list):
        for item in schema:
            require_exact_numbers(name, item, is_literal)


def checked_tool_choice(given: Any) -> str | dict[str, Any]:
    """Return "auto", "none", "required", or a copy of the form that names a tool. None stands for "auto"."""
    if given is None:
        return "auto"
    if isinstance(given, str) and given in ("auto", "none", "required"):
        return given
    if isinstance(given, Mapping) and given.get("type") == "function" and isinstance(given.get("function"), Mapping):
        name = errors.require_text("tool_choice.function.name", given["function"].get("name"))
        return {"type": "function", "function": {"name": name}}
    expected = '"auto", "none", "required" or {"type": "function", "function": {"name": ...}}'
    raise errors.invalid_value("tool_choice", expected, given)


def tool_schemas(tools: Sequence[Any]) -> dict[str, Schema]:
    """Check a list of tools, and return the schema of each one's arguments, by its name."""
    if len(tools) > MAX_TOOLS:
        raise JblendError(f"tools has {len(tools):,} entries, over the limit of {MAX_TOOLS}")
    schemas: dict[str, Schema] = {}
    for index, tool in enumerate(bounded_copy("tools", tools) if tools else ()):
        where = f"tools[{index}].function"
        function = tool.get("function") if isinstance(tool, dict) else None
        if not isinstance(function, dict) or tool.get("type", "function") != "function":
            raise errors.invalid_value(f"tools[{index}]", '{"type": "function", "function": {"name": ...}}', tool)
        name = function.get("name")
        if not isinstance(name, str) or not TOOL_NAME.fullmatch(name):
            raise errors.invalid_value(f"{where}.name", "1 to 128 letters, digits or signs of _.:/-", name)
        if name in schemas:
            raise JblendError(f"{where}.name is {name!r}, which an earlier tool has too")
        parameters = function.get("parameters")
        if parameters is None or parameters == {}:
            parameters = NO_ARGUMENTS
        if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
            raise errors.invalid_value(f"{where}.parameters", 'a JSON schema of type "object"', parameters)
        schemas[name] = parameters | ANY_OBJECT
    return schemas


def bounded_copy(name: str, value: Any) -> Any:
    """Return a copy of JSON data. What is too large or too deep is refused before it has all been read."""
    too_large = JblendError(f"{name} has over {MAX_SCHEMA_CHARACTERS:,} characters as JSON, which is the limit")
    least_characters = 0
    unvisited = [(value, 1)]
    while unvisited:
        item, depth = unvisited.pop()
        if isinstance(item, str | Mapping | list | tuple):
            least_characters += len(item)
        if least_characters > MAX_SCHEMA_CHARACTERS:
            raise too_large
        if isinstance(item, Mapping | list | tuple):
            if depth > MAX_SCHEMA_DEPTH:
                raise JblendError(f"{name} is nested over {MAX_SCHEMA_DEPTH} levels deep, which is the limit")
            if isinstance(item, Mapping) and len(item) > MAX_SCHEMA_KEYS:
                raise JblendError(f"{name} has an object of over {MAX_SCHEMA_KEYS:,} keys, which is the limit")
            children = [*item, *item.values()] if isinstance(item, Mapping) else item
            unvisited += [(child, depth + 1) for child in children]
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_as_dict)
    except (TypeError, ValueError) as error:
        raise JblendError(f"{name} must hold only JSON data: {error}") from None
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise too_large
    return json.loads(errors.require_text(name, text))


def _as_dict(value: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it has a {type(value).__name__}")
    return dict(value)
