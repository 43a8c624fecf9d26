"""A server's options, from its config file and the command line."""

import os
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, SkipValidation, model_validator

from jblend import errors
from jblend.config.settings import MAX_INT, Settings, byte_count
from jblend.errors import JblendError
from jblend.host import files
from jblend.host.schema import Schema
from jblend.selectors.named import BUILT_IN_SELECTORS, selector_by_name
from jblend.server.generation_config import MODELS_OWN

MAX_DOCUMENTS = 4096  # in one request: validating more would hold up other clients
MAX_DEFAULT_ADAPTER_SLOTS = 8  # the engine's `max_adapters` may ask for more
BodyBytes = Annotated[int, Field(ge=1), BeforeValidator(lambda size: byte_count("max_body_bytes", size))]


class ServerOptions(Schema):
    """The fields of a server's config file. docs/http.md describes them."""

    name: str  # what requests give as `model`
    selector: str = "default"
    selectors: list[str] | None = None  # read it through `allowed_selectors`
    ratio: float = Field(0.15, ge=0, le=1)
    separator: str | None = None  # a text that marks off documents inside a prompt
    generation_config: SkipValidation[str | None] = None  # "auto", or a path, which need not be valid Unicode
    document_writes: bool = True  # whether clients may post and delete documents, and have their KV stored
    warmup: list[str] | None = None  # read it through `warmup_selectors`
    max_requests: int = Field(256, ge=1)  # running and waiting; each choice counts as one
    max_body_bytes: BodyBytes = 4 * 2**20
    max_documents: int = Field(256, ge=1, le=MAX_DOCUMENTS)
    max_prompt_tokens: int | None = Field(None, ge=1)
    max_answer_tokens: int | None = Field(None, ge=1, le=MAX_INT)
    drain_seconds: float = Field(30, ge=0)
    adapters: SkipValidation[dict[str, str]] = Field(default_factory=dict)  # paths, which need not be valid Unicode
    engine: dict[str, Any] = Field(default_factory=dict)  # `engine_settings` checks these

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        for field, text in (("name", self.name), ("separator", self.separator)):
            if text is not None and not text.strip():
                raise errors.invalid_value(field, "more than white space", text)
        if not all(name and path for name, path in self.adapters.items()):
            raise JblendError("an adapter needs a name and a path")
        for selector in (*self.allowed_selectors, *self.warmup_selectors):
            selector_by_name(selector, self.ratio)  # raises if there is none of that name
        if self.name in self.adapters:
            raise JblendError(f"the model and an adapter are both called {self.name!r}")
        return self

    @property
    def warmup_selectors(self) -> list[str]:
        """The names of the selectors to compile for, before the first request."""
        return [self.selector, *(self.selectors or ())] if self.warmup is None else self.warmup

    @property
    def allowed_selectors(self) -> list[str]:
        """The names of the selectors that a request may ask for."""
        others = BUILT_IN_SELECTORS if self.selectors is None else self.selectors
        return list(dict.fromkeys(name.lower() for name in (self.selector, *others)))

    def engine_settings(self) -> Settings:
        """Check the `[engine]` table. By default each adapter gets a slot, up to a limit."""
        return Settings.parse({"max_adapters": min(len(self.adapters), MAX_DEFAULT_ADAPTER_SLOTS), **self.engine})


def read_options(model: str, config_path: Path | None, overrides: Mapping[str, Any]) -> ServerOptions:
    """Read the config file, if any, and apply the command line's `overrides`: tables merge, and None is skipped."""
    table: dict[str, Any] = {"name": model, "adapters": {}, "engine": {}}
    table |= _read_config(config_path) if config_path else {}
    for name, value in overrides.items():
        if value is not None:
            table[name] = table[name] | value if isinstance(value, Mapping) else value
    return ServerOptions.parse(config_path or "the options", table)


def _read_config(path: Path) -> dict[str, Any]:
    """Return the file's table, with its paths made to start from the file's folder."""
    table = {name: value for name, value in files.read_config(path).items() if value is not None}
    for name in ("adapters", "engine"):
        if not isinstance(table.setdefault(name, {}), Mapping):
            raise errors.invalid_value(f"{path}: {name}", "a table", table[name])
    for setting in fields(Settings):
        if setting.name in table:
            raise JblendError(f"{path}: {setting.name} is a setting of the engine, so it goes under [engine]")
    for name, location in table["adapters"].items():
        folder = files.beside(path.parent, errors.require_text(f"{path}: the adapter {name}", location))
        if os.path.exists(folder):  # otherwise it may be a hub name
            table["adapters"][name] = str(folder)
    if table.get("generation_config", MODELS_OWN) != MODELS_OWN:
        location = errors.require_text(f"{path}: generation_config", table["generation_config"])
        table["generation_config"] = str(files.beside(path.parent, location))
    table["engine"] = files.settings_beside(path.parent, table["engine"])
    return table
