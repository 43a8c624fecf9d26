"""Render a model's chat template, in the sandbox and with the helpers that templates expect."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jblend.errors import JblendError


class ChatTemplate:
    def __init__(self, source: str, tokens: Mapping[str, str]) -> None:
        """`tokens` are the variables that name control tokens, such as `bos_token`."""
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        sandbox.filters["tojson"] = _to_json
        try:
            self._template = sandbox.from_string(source, {**tokens, "raise_exception": _refuse})
        except TemplateError as error:
            raise JblendError(f"the model's chat template is not valid: {error}") from None

    def render(self, messages: Sequence[Mapping[str, str]], now: datetime) -> str:
        """The conversation, up to where the assistant's answer starts."""
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=True, tools=None, documents=None, strftime_now=now.strftime
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise JblendError(f"the model's chat template refused this prompt: {error}") from None


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training. Here it just renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
