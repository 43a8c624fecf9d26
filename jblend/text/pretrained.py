"""Load a model's tokenizer and chat template with transformers' `AutoTokenizer`, which needs no torch."""

import logging
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from jblend.errors import JblendError
from jblend.host.files import read_json

# For models without a chat template: the turns as paragraphs, behind BOS if the tokenizer adds one.
PLAIN_TEMPLATE = "{{ opening }}{{ messages | map(attribute='content') | join('\n\n') }}"
JSON_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
TOKENIZER_FILES = (*JSON_FILES, "chat_template.jinja")
DATE_CODES = (*"aAbBcdDeFfHIjmMpSTuUwWxXyYzZ", "-d", "-m", "-H", "-I", "-j")

Messages = Sequence[Mapping[str, Any]]


class Pretrained:
    """What `AutoTokenizer` makes of a model's files. It never runs code from them.

    Attributes:
        backend: Its `tokenizers.Tokenizer`, set to add no token and to cut no text.
        bos: The ids that every text starts with: BOS if the tokenizer adds it, and otherwise none.
        eos: The id of EOS, if the tokenizer's config names one.
        all_templates: The source of its chat templates, such as a second one for tools.
    """

    def __init__(self, folder: Path, hub_name: str | None = None) -> None:
        try:
            self._tokenizer = _auto_tokenizer(folder, hub_name)
            self.backend = self._tokenizer.backend_tokenizer
            self._template: str = (
                self._tokenizer.get_chat_template() if self._tokenizer.chat_template else PLAIN_TEMPLATE
            )
        except Exception as error:  # the libraries raise nothing narrower
            for name in JSON_FILES:  # their messages do not say which file is at fault
                read_json(folder / name, optional=True)
            names = ", ".join(name for name in TOKENIZER_FILES if (folder / name).exists())
            cause = f"{type(error).__name__}: {error}"
            raise JblendError(f"what {folder} has in {names} is not a tokenizer to transformers: {cause}") from None
        templates = self._tokenizer.chat_template
        self.all_templates: str = "".join(templates.values()) if isinstance(templates, dict) else self._template
        self.bos = tuple(id for id in self._tokenizer("").input_ids[:1] if id == self._tokenizer.bos_token_id)
        self.eos: int | None = self._tokenizer.eos_token_id
        self._opening = self._tokenizer.bos_token if self.bos else ""
        self.backend.no_truncation()
        self.backend.no_padding()
        self.backend.post_processor = None  # which would also trim the tokens' offsets

    def render(
        self,
        messages: Messages,
        now: datetime | None = None,
        add_generation_prompt: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Apply the chat template. `now` stands in for the present, in templates that print the date."""
        try:
            has_one_for_tools = tools and isinstance(self._tokenizer.chat_template, dict)
            template = self._tokenizer.get_chat_template(tools=tools) if has_one_for_tools else self._template
            return self._tokenizer.apply_chat_template(
                list(messages),
                tools=tools,
                chat_template=template if now is None else _stopped_clock(now) + template,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                opening=self._opening,
                **variables or {},
            )
        except TemplateSyntaxError as error:
            raise JblendError(f"the model's chat template is not valid: {error}") from None
        except Exception as error:  # a template is a program, and can fail in any way
            raise JblendError(f"the model's chat template refused this prompt: {error}") from None


def _stopped_clock(now: datetime) -> str:
    """Return a line of Jinja that redefines `strftime_now`. transformers lets no function of ours into a template."""
    replacements = "".join(f" | replace('%{code}', '{now.strftime('%' + code)}')" for code in DATE_CODES)
    return "{% macro strftime_now(format) %}{{ format" + replacements + " }}{% endmacro %}\n"


def _auto_tokenizer(folder: Path, hub_name: str | None) -> Any:
    logger = logging.getLogger("transformers")
    logger.addFilter(_is_not_about_torch)
    try:
        from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig  # slow to import
    finally:
        logger.removeFilter(_is_not_about_torch)

    # These pick the tokenizer's class. So does the name, for a few repositories whose files state a wrong one.
    raw_config = read_json(folder / "config.json", optional=True)
    hints = {name: raw_config[name] for name in ("tokenizer_class", "model_name") if name in raw_config}
    config = (
        AutoConfig.for_model(raw_config["model_type"], **hints) if "model_type" in raw_config else PreTrainedConfig()
    )
    config.name_or_path = hub_name or str(folder)
    return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False, mistral_format=False)


def _is_not_about_torch(record: logging.LogRecord) -> bool:
    """Drop the notice that models are not available without torch, since ours are."""
    return "PyTorch was not found" not in record.getMessage()
