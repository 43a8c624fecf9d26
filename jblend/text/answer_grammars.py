"""Write the grammar of an answer, in llguidance's Lark syntax: JSON under a schema, tool calls, or either."""

import json
from collections.abc import Mapping
from typing import Any

from jblend.text.answer_options import Schema
from jblend.text.call_format import CallFormat, Marker

# Between the parts of JSON: one space, or one new line with its indent. With no bound, a small model writes spaces
# until its tokens run out.
WHITESPACE = r"\x20|\n[\x20\t]{0,20}"


def answer_grammar(
    schema: Schema | None, tools: Mapping[str, Schema], call_format: CallFormat, allows_several: bool
) -> str:
    """Return the grammar of an answer that is JSON under `schema`, or else calls to some of `tools`."""
    choices = []
    rules = []
    if schema is not None:
        choices.append("answer")
        rules.append(f"answer: {_json(schema)}")
    if tools:
        choices.append("calls")
        rules += _call_rules(tools, call_format, allows_several)
    # With SentencePiece, the token that a model would start with has a space before it.
    return "\n".join([f'start: " "? ({" | ".join(choices)})', *rules])


def _call_rules(tools: Mapping[str, Schema], call_format: CallFormat, allows_several: bool) -> list[str]:
    body: dict[str, Any] = {"anyOf": [_call_schema(name, schema, call_format) for name, schema in tools.items()]}
    if call_format.is_list:
        body = {"type": "array", "items": body, "minItems": 1} | ({} if allows_several else {"maxItems": 1})
    opening = f"{_literal(call_format.opening)} GAP? " if call_format.opening.text else ""
    closing = f" GAP? {_literal(call_format.closing)}" if call_format.closing.text else ""
    repeats = allows_several and opening and not call_format.is_list
    return [
        "calls: block (GAP? block)*" if repeats else "calls: block",
        f"block: {opening}body{closing}",
        f"body: {_json(body)}",
        r"GAP: /[ \n]/",
    ]


def _call_schema(name: str, arguments: Schema, call_format: CallFormat) -> Schema:
    # With an `$id`, the arguments stay the root that their own `$ref`s start from.
    nested = {key: value for key, value in arguments.items() if key != "$schema"}
    nested.setdefault("$id", f"json-schema:///tool-{name.encode().hex()}")
    properties = {"name": {"const": name}, call_format.arguments_key: nested}
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _json(schema: Schema) -> str:
    """Return the rule for a schema. Its own options for llguidance are replaced, since those can switch checks off."""
    return "%json " + json.dumps({**schema, "x-guidance": {"whitespace_pattern": WHITESPACE}})


def _literal(marker: Marker) -> str:
    return json.dumps(marker.text, ensure_ascii=False) if marker.id is None else f"<[{marker.id}]>"
