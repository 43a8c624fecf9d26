"""The bodies of requests. Their names, fields and docstrings are published in the OpenAPI document."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from jblend.messages.request import MAX_TOP_TOKENS
from jblend.selectors.named import BUILT_IN_SELECTORS
from jblend.server.api_error import APIError
from jblend.server.no_op_fields import IGNORED_FIELDS, UNSUPPORTED_FIELDS, UNSUPPORTED_MESSAGE_FIELDS, NoOpValues
from jblend.server.options import MAX_DOCUMENTS

Item = TypeVar("Item")
FailFastList = Annotated[list[Item], Field(fail_fast=True)]  # one error, however many items are wrong
NonEmptyList = Annotated[list[Item], Field(fail_fast=True, min_length=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopLogprobsCount = Annotated[int, Field(ge=0, le=MAX_TOP_TOKENS)]
StopString = Annotated[str, Field(max_length=256)]
TokenIds = NonEmptyList[Annotated[int, Field(ge=0)]]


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
    """A text, with any title; or only the id of a document that the server's store has indexed."""

    text: str | None = None
    title: str | None = None
    id: str | int | None = None


class TextPart(BaseModel):
    """One part of a message's content. Parts are joined by newlines."""

    type: Literal["text"]
    text: str


class Message(LenientModel):
    """One turn of a conversation. The role `developer` counts as `system`."""

    unsupported_fields: ClassVar[NoOpValues] = UNSUPPORTED_MESSAGE_FIELDS

    role: Literal["system", "developer", "user", "assistant"]
    content: str | FailFastList[TextPart]
    name: str | None = Field(None, description="Not shown to the model.")


class StreamOptions(BaseModel):
    """A stream always ends with the usage. With `include_usage`, that comes in a chunk of its own."""

    include_usage: bool | None = None


class DocumentsBody(OpenAIBaseModel):
    """Documents whose KV is cached and reused, and the selector that picks which of their tokens to recompute."""

    model: str | None = None
    documents: FailFastList[str | Document] = Field(default_factory=list, max_length=MAX_DOCUMENTS)
    selector: Literal[tuple(BUILT_IN_SELECTORS)] | None = None  # type: ignore[valid-type]
    ratio: Fraction | None = None
    cache_salt: str = Field("", max_length=1024)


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
    stream: bool = False
    stream_options: StreamOptions | None = None


class ChatBody(GenerationBody):
    """A conversation to answer. Its last message must be the user's, and the documents go before that one's text."""

    messages: Annotated[NonEmptyList[Message], Field(max_length=2048)]
    answer_start: str = ""
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobsCount = 0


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
