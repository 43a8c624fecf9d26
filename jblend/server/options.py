"""What the operator of a server chooses."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from jblend import errors
from jblend.config.settings import Settings, byte_count
from jblend.errors import JblendError
from jblend.host import files
from jblend.selectors.named import selector_by_name

MOST_DOCUMENTS = 4096  # checking more would hold up other clients
MOST_SLOTS = 8  # for adapters, unless the engine's settings say otherwise


@dataclass(frozen=True)
class Options:
    """docs/serving.md describes them."""

    name: str
    selector: str = "default"
    ratio: float = 0.15
    separator: str | None = None
    warmup: Sequence[str] | None = None
    max_requests: int = 256
    max_body_bytes: int = 4 * 2**20
    max_documents: int = 256
    max_prompt_tokens: int | None = None
    max_answer_tokens: int | None = None
    drain_seconds: float = 30
    adapters: Mapping[str, str] = field(default_factory=dict)
    engine: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("name", "separator"):
            if (value := getattr(self, name)) is not None and not errors.require_text(name, value).strip():
                raise errors.invalid_value(name, "more than white space", value)
        for name in ("max_requests", "max_prompt_tokens", "max_answer_tokens"):
            if (value := getattr(self, name)) is not None:
                errors.require_int(name, value, 1)
        errors.require_int("max_documents", self.max_documents, 1, MOST_DOCUMENTS)
        if not all(name and where for name, where in self.adapters.items()):
            raise JblendError("an adapter needs a name and a path")
        warmup = (
            [self.selector] if self.warmup is None else errors.require_list("warmup", self.warmup, "selectors' names")
        )
        for each in (self.selector, *warmup):
            selector_by_name(
                errors.require_text("a selector's name", each), errors.require_finite("ratio", self.ratio, 0, 1)
            )
        object.__setattr__(self, "warmup", tuple(warmup))
        object.__setattr__(self, "max_body_bytes", byte_count("max_body_bytes", self.max_body_bytes))
        errors.require_int("max_body_bytes", self.max_body_bytes, 1)
        errors.require_finite("drain_seconds", self.drain_seconds, 0)
        if self.name in self.adapters:
            raise JblendError(f"the model and an adapter are both called {self.name!r}")

    @property
    def settings(self) -> Settings:
        return Settings.parse({"max_adapters": min(len(self.adapters), MOST_SLOTS), **self.engine})


def read_options(model: str, path: Path | None, given: Mapping[str, Any]) -> Options:
    """`given` is from the command line, and wins. Paths in the file start from its folder."""
    table = {name: value for name, value in (files.read_config(path) if path else {}).items() if value is not None}
    for name in ("adapters", "engine"):
        if not isinstance(written := table.setdefault(name, {}), Mapping):
            raise errors.invalid_value(f"{path}: {name}", "a table", written)
    if misplaced := [each.name for each in fields(Settings) if each.name in table]:
        raise JblendError(f"{path}: {misplaced[0]} is a setting of the engine, so it goes under [engine]")
    if path:
        for name, where in table["adapters"].items():
            if os.path.exists(
                found := files.beside(path.parent, errors.require_text(f"{path}: the adapter {name}", where))
            ):
                table["adapters"][name] = str(found)
        table["engine"] = files.settings_beside(path.parent, table["engine"])
    for name, value in given.items():
        if value is not None:
            table[name] = table[name] | value if isinstance(value, Mapping) else value
    return errors.build(Options, str(path or "the options"), {"name": model} | table)
