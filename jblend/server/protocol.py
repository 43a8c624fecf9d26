"""The bodies of requests. Their names, fields and docstrings are published in the OpenAPI document."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from jblend.messages.request import MAX_TOP_TOKENS
from jblend.selectors.named import BUILT_IN_SELECTORS
from jblend.server.api_error import APIError
from jblend.server.no_op_fields import IGNORED_FIELDS, UNSUPPORTED_FIELDS, UNSUPPORTED_MESSAGE_FIELDS, NoOpValues
from jblend.server.options import MAX_DOCUMENTS
from jblend.text.answer_options import MAX_TOOLS

SALT_HEADER = "X-Cache-Salt"
MAX_SALT_CHARACTERS = 1024
MAX_TOOL_CALLS = 4096  # in all of a chat's messages

Item = TypeVar("Item")
FailFastList = Annotated[list[Item], Field(fail_fast=True)]  # one error, however many items are wrong
NonEmptyList = Annotated[list[Item], Field(fail_fast=True, min_length=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopLogprobsCount = Annotated[int, Field(ge=0, le=MAX_TOP_TOKENS)]
StopString = Annotated[str, Field(max_length=256)]
TokenIds = NonEmptyList[Annotated[int, Field(ge=0)]]
JsonObject = dict[str, Any]  # the engine checks what is inside, off the event loop


class OpenAIBaseModel(BaseModel):
    """A strict JSON object. A null counts as left out. An unknown field is refused: it might change the answer."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    unsupported_fields: ClassVar[NoOpValues] = UNSUPPORTED_FIELDS

    @model_validator(mode="before")
    @classmethod
    def _drop_no_op_fields(cls, raw: Any) -> Any:
        """Drop the fields that ask for nothing, and all unknown ones but the first, which is enough for an error."""
        if not isinstance(raw, dict):
            return raw
        known = cls.model_fields
        fields = {name: value for name, value in raw.items() if value is not None}
        for name, no_op_values in cls.unsupported_fields.items():
            if name in fields and name not in known and fields.pop(name) not in no_op_values:
                raise APIError(400, f"{name} is not supported", code="unsupported_parameter", param=name)
        first_unknown = next((name for name in fields if name not in known and name not in IGNORED_FIELDS), None)
        return {name: value for name, value in fields.items() if name in known or name == first_unknown}


class LenientModel(OpenAIBaseModel):
    """A JSON object in which clients keep things of their own. An unknown field is ignored."""

    model_config = ConfigDict(extra="ignore")
    unsupported_fields: ClassVar[NoOpValues] = {}


class Document(LenientModel):
    """A text, with any title; or only the id of a document that was indexed or posted."""

    text: str | None = None
    title: str | None = None
    id: str | int | None = None
    store: Any = Field(None, description="If false, its KV is not written to the store.")


class DocumentPart(Document):
    """A document inside a message. Its KV is cached, and reused wherever it stands."""

    type: Literal["document"]


class TextPart(BaseModel):
    """Text inside a message, which is always exact. Neighbouring ones are joined by a newline."""

    type: Literal["text"]
    text: str


class RefusalPart(BaseModel):
    """What an assistant said in place of an answer. It counts as text."""

    type: Literal["refusal"]
    refusal: str


class FunctionCall(LenientModel):
    """A tool's name, and its arguments as a JSON object or as the text of one."""

    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(LenientModel):
    """A call that the assistant made in an earlier turn."""

    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


ContentPart = Annotated[TextPart | DocumentPart | RefusalPart, Field(discriminator="type")]


class Message(LenientModel):
    """One turn of a conversation. The role `developer` counts as `system`. Only the assistant's may lack content."""

    unsupported_fields: ClassVar[NoOpValues] = UNSUPPORTED_MESSAGE_FIELDS

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | FailFastList[ContentPart] | None = None
    refusal: str | None = Field(None, description="Stands in for the assistant's content, where that is null.")
    tool_calls: FailFastList[ToolCall] = Field(default_factory=list, max_length=MAX_TOOL_CALLS)
    tool_call_id: str | None = None
    name: str | None = Field(None, description="Only a tool's is shown to the model.")


class StreamOptions(BaseModel):
    """A stream always ends with the usage. With `include_usage`, that comes in a chunk of its own."""

    include_usage: bool | None = None


class DocumentsBody(OpenAIBaseModel):
    """Documents whose KV is cached and reused, and the selector that picks which of their tokens to recompute."""

    model: str | None = None
    documents: FailFastList[str | Document] = Field(default_factory=list, max_length=MAX_DOCUMENTS)
    selector: Literal[tuple(BUILT_IN_SELECTORS)] | None = None  # type: ignore[valid-type]
    ratio: Fraction | None = None
    cache_salt: str = Field("", max_length=MAX_SALT_CHARACTERS)


class GenerationBody(DocumentsBody):
    """The sampling and streaming fields that chat and completions share."""

    temperature: float = Field(1, ge=0, le=100)
    top_p: Fraction = 1
    top_k: int = Field(0, ge=-1, description="0 and -1 keep all.")
    min_p: Fraction = 0
    repetition_penalty: float = Field(1, ge=0.01, le=100)
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: StopString | Annotated[list[StopString], Field(max_length=32)] | None = None
    stop_token_ids: FailFastList[Annotated[int, Field(ge=0)]] = Field(default_factory=list, max_length=256)
    ignore_eos: bool = False
    n: int = Field(1, ge=1, le=1024, description="At most the engine's max_sequences.")
    response_format: JsonObject | None = Field(None, examples=[{"type": "json_object"}])
    stream: bool = False
    stream_options: StreamOptions | None = None


class ChatBody(GenerationBody):
    """A conversation to answer. The last message is any but the assistant's. `documents` go before the user's last."""

    messages: Annotated[NonEmptyList[Message], Field(max_length=2048)]
    tools: FailFastList[JsonObject] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | JsonObject = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: JsonObject = Field(default_factory=dict)
    reasoning_effort: str | None = Field(None, max_length=32, description="Passed to the chat template.")
    one_round: bool = Field(False, description="Repair every turn's documents for the last question.")
    answer_start: str = ""
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobsCount = 0

    @field_validator("messages", mode="before")
    @classmethod
    def _refuse_too_many_objects(cls, raw: Any) -> Any:
        """Count documents and tool calls before they are validated, which would hold up other clients."""
        messages = _objects_in(raw)
        parts = [part for message in messages for part in _objects_in(message.get("content"))]
        if sum(part.get("type") == "document" for part in parts) > MAX_DOCUMENTS:
            raise APIError(400, f"messages: they hold over {MAX_DOCUMENTS:,} documents", param="messages")
        if sum(len(_objects_in(message.get("tool_calls"))) for message in messages) > MAX_TOOL_CALLS:
            raise APIError(400, f"messages: they hold over {MAX_TOOL_CALLS:,} tool calls", param="messages")
        return raw


class CompletionBody(GenerationBody):
    """A prompt to continue, or a list of them, as text or token ids. No chat template is applied."""

    prompt: str | TokenIds | NonEmptyList[str] | NonEmptyList[TokenIds]
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    logprobs: TopLogprobsCount | None = None
    echo: bool = False

    @property
    def prompts(self) -> Sequence[Any]:
        """`prompt` as a list of prompts, even if it is a single one."""
        return [self.prompt] if isinstance(self.prompt, str) or isinstance(self.prompt[0], int) else self.prompt


class NoQuery(BaseModel):
    """A query with no fields. It refuses a `cache_salt`, which if ignored would leave the caller in the wrong one."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _refuse_salt(cls, raw: Any) -> Any:
        if "cache_salt" in raw:
            message = f"cache_salt does not go in a URL, since those are logged; send it as the header {SALT_HEADER}"
            raise APIError(400, message, param="cache_salt")
        return raw


class PageQuery(NoQuery):
    """Which page of a list is wanted."""

    after: str | None = Field(None, description="The last id of the page before.")
    limit: int = Field(100, ge=1, le=1000)


def _objects_in(value: Any) -> list[JsonObject]:
    """Return the objects of a list that has not been validated, or none if it is no list."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
