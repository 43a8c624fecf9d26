"""The bodies of requests. They are also the OpenAPI schema."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from jblend.messages.request import MAX_TOP_TOKENS
from jblend.selectors.named import BUILT_IN_SELECTORS
from jblend.server.options import MOST_DOCUMENTS
from jblend.server.refusal import Refusal

Item = TypeVar("Item")
Many = Annotated[list[Item], Field(fail_fast=True)]  # one complaint, however many items are wrong
Some = Annotated[list[Item], Field(fail_fast=True, min_length=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Listed = Annotated[int, Field(ge=0, le=MAX_TOP_TOKENS)]
Stop = Annotated[str, Field(max_length=256)]
TokenIds = Some[Annotated[int, Field(ge=0)]]

IGNORED = {
    "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention",
    "parallel_tool_calls",
}  # fmt: skip
# OpenAI's fields for what we cannot do, and the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "logit_bias": ({},),
    "best_of": (1,),
    "suffix": ("",),
    "tool_calls": ([],),
    "annotations": ([],),
}


class Strict(BaseModel):
    """A null counts as left out. An unknown field is refused, since dropping it could change the answer unseen."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = {name: value for name, value in given.items() if value is not None and name not in IGNORED}
        for name, idle in UNSUPPORTED.items():
            if given.pop(name, idle[0]) not in idle:
                raise Refusal(400, f"{name} is not supported", "unsupported_parameter", name)
        known = cls.model_fields
        unknown = next((name for name in given if name not in known), None)  # one is enough to complain of
        return {name: value for name, value in given.items() if name in known or name == unknown}


class Document(Strict):
    """A text, with any title; or only the id of a document that the server's store has indexed."""

    text: str | None = None
    title: str | None = None
    id: str | int | None = None


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Many[TextPart]
    name: str | None = Field(None, description="Not shown to the model.")


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class DocumentsBody(Strict):
    model: str | None = None
    documents: Many[str | Document] = Field(default_factory=list, max_length=MOST_DOCUMENTS)
    selector: Literal[tuple(BUILT_IN_SELECTORS)] | None = None  # type: ignore[valid-type]
    ratio: Share | None = None
    cache_salt: str = Field("", max_length=1024)


class Generation(DocumentsBody):
    temperature: float = Field(1, ge=0, le=100)
    top_p: Share = 1
    top_k: int = Field(0, ge=-1, description="0 and -1 keep all.")
    min_p: Share = 0
    repetition_penalty: float = Field(1, ge=0.01, le=100)
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=32)] | None = None
    ignore_eos: bool = False
    n: int = Field(1, ge=1, le=1024, description="At most the engine's max_sequences.")
    stream: bool = False
    stream_options: StreamOptions | None = None


class ChatBody(Generation):
    messages: Annotated[Some[Message], Field(max_length=2048)]
    answer_start: str = ""
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Listed = 0


class CompletionBody(Generation):
    prompt: str | TokenIds | Some[str] | Some[TokenIds]
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    logprobs: Listed | None = None
    echo: bool = False

    @property
    def prompts(self) -> Sequence[Any]:
        return [self.prompt] if isinstance(self.prompt, str) or isinstance(self.prompt[0], int) else self.prompt


def invalid(complaints: Sequence[Any], body: Any) -> Refusal:
    """Pydantic complains once for each member of a union. Those that got furthest into the body say the most."""
    if complaints[0]["type"] == "json_invalid":
        return Refusal(400, f"the body is not valid JSON: {complaints[0]['ctx']['error']}")
    if not isinstance(body, dict):
        return Refusal(400, "the body must be a JSON object, sent with Content-Type: application/json")
    paths = [_path(each, body) for each in complaints]
    path = max(paths, key=len)
    found = [each for each, where in zip(complaints, paths, strict=True) if where == path]
    found = [each for each in found if not each["type"].endswith("_type")] or found
    kinds = {"extra_forbidden": "it is not a known field", "model_type": "input should be an object"}
    reasons = dict.fromkeys(kinds.get(each["type"], each["msg"][0].lower() + each["msg"][1:]) for each in found)
    name = "".join(f"[{each}]" if isinstance(each, int) else f".{each[:100]}" for each in path).removeprefix(".")
    return Refusal(400, f"{name or 'the body'}: {', or '.join(reasons)}", param=name or None)


def _path(complaint: Any, value: Any) -> list[str | int]:
    """Where it is in the body, without the names of a union's members."""
    path, steps = [], complaint["loc"][1:]
    for step in steps:
        if step in value if isinstance(value, dict) else isinstance(value, list) and isinstance(step, int):
            path.append(step)
            value = value[step]
    return [*path, steps[-1]] if complaint["type"] == "missing" else path
