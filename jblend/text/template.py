"""Find and render a model's chat template, in the sandbox and with the helpers that templates expect."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jblend.errors import JblendError

# For models without a chat template: the turns as paragraphs, behind BOS if the tokenizer adds one.
PLAIN_TEMPLATE = "{{ opening }}{{ messages | map(attribute='content') | join('\n\n') }}"


class ChatTemplate:
    """A compiled Jinja chat template. `special_tokens` are its variables that name tokens, such as `bos_token`."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        sandbox.filters["tojson"] = _to_json
        try:
            self._template = sandbox.from_string(source, {**special_tokens, "raise_exception": _raise_exception})
        except TemplateError as error:
            raise JblendError(f"the model's chat template is not valid: {error}") from None

    def render(self, messages: Sequence[Mapping[str, str]], now: datetime) -> str:
        """Return the conversation as text, up to where the assistant's answer starts."""
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=True, tools=None, documents=None, strftime_now=now.strftime
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise JblendError(f"the model's chat template refused this prompt: {error}") from None


def read_template_source(folder: Path, tokenizer_config: dict[str, Any]) -> str:
    """Return chat_template.jinja, or else the template in tokenizer_config.json, or else `PLAIN_TEMPLATE`."""
    path = folder / "chat_template.jinja"
    if path.exists():
        try:
            return path.read_text(encoding="utf-8")
        except (OSError, UnicodeDecodeError) as error:
            raise JblendError(f"cannot read {path}: {error}") from None
    source = tokenizer_config.get("chat_template")
    if isinstance(source, list):
        by_name = {entry.get("name"): entry.get("template") for entry in source if isinstance(entry, dict)}
        source = by_name.get("default", source)  # without a default it stays a list, and is refused
    if source is not None and not isinstance(source, str):
        raise JblendError(f"tokenizer_config.json in {folder} has no default chat template")
    return source or PLAIN_TEMPLATE


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training. Here it just renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)
