"""Turn the body of a chat into a `ChatPrompt`."""

from typing import Any

from pydantic import ValidationError

from jblend import errors
from jblend.errors import JblendError
from jblend.server.protocol import ChatBody, Document, DocumentPart, Message, RefusalPart, TextPart
from jblend.server.request_documents import RequestDocuments
from jblend.server.separator import Separator
from jblend.text.answer_options import tool_schemas
from jblend.text.chat import ChatPrompt
from jblend.text.prompt import Prompt

Part = dict[str, Any]
SEPARATED_ROLES = ("user", "tool")  # separators mark off documents only in these messages


class ChatReader:
    """Reads one chat. A message comes out the same wherever it stands, so it has the same ids in later turns."""

    def __init__(self, documents: RequestDocuments, separator: Separator, detects_documents: bool) -> None:
        self._documents = documents
        self._separator = separator
        self._detects_documents = detects_documents

    def prompt(self, body: ChatBody) -> ChatPrompt:
        if body.messages[-1].role == "assistant":
            raise JblendError("messages: the last must not be the assistant's; to open the answer, use answer_start")
        tool_schemas(body.tools)  # refuses a list that is too large, before any work is spent on it
        listed = [{"type": "document"} | document for document in self._documents.add_listed(body.documents)]
        messages = [self._message(f"messages[{index}]", message) for index, message in enumerate(body.messages)]
        users_messages = [message for message in messages if message["role"] == "user"]
        (users_messages or messages)[-1]["content"][:0] = listed
        return Prompt.from_messages(
            messages,
            tools=body.tools,
            chat_template_kwargs=self._template_kwargs(body),
            answer_start=self._separator.as_blank_lines(body.answer_start),
            cache_salt=body.cache_salt,
            one_round=body.one_round,
        )

    def _message(self, field: str, message: Message) -> dict[str, Any]:
        if message.content is None and message.role != "assistant":
            raise JblendError(f"{field}.content: field required")
        result: dict[str, Any] = {"role": message.role, "content": self._content(f"{field}.content", message)}
        if message.tool_calls:
            result["tool_calls"] = [
                {name: value for name, value in call if value is not None} | {"function": dict(call.function)}
                for call in message.tool_calls
            ]
        if message.role == "tool":
            result |= {"tool_call_id": message.tool_call_id, "name": message.name}
        return result

    def _content(self, field: str, message: Message) -> list[Part]:
        """Return a message's parts. Neighbouring texts are joined before they are split at separators."""
        content = (message.refusal or "") if message.content is None else message.content
        if isinstance(content, str):
            return self._text_parts(field, content, message.role)
        parts = []
        texts: list[str] = []
        for index, part in enumerate(content):
            if not isinstance(part, DocumentPart):
                texts.append(errors.require_text(f"{field}[{index}]", _text_of(part)))
                continue
            parts += self._text_parts(field, "\n".join(texts), message.role)
            parts.append({"type": "document"} | self._documents.add(f"{field}[{index}]", part))
            texts = []
        return parts + self._text_parts(field, "\n".join(texts), message.role)

    def _text_parts(self, field: str, text: str, role: str) -> list[Part]:
        """Split a text at separators. What they mark off may be a user's own words, so it is never stored."""
        errors.require_text(field, text)
        if self._detects_documents or role not in SEPARATED_ROLES:
            return [{"type": "text", "text": self._separator.as_blank_lines(text)}] if text else []
        *marked, rest = self._separator.split(text)
        self._documents.count(field, len(marked))
        parts: list[Part] = [{"type": "document", "text": each, "store": False} for each in marked]
        return [*parts, {"type": "text", "text": rest}] if rest else parts

    def _template_kwargs(self, body: ChatBody) -> dict[str, Any]:
        kwargs: dict[str, Any] = {}
        if body.reasoning_effort is not None:
            kwargs["reasoning_effort"] = body.reasoning_effort
        if body.reasoning_effort == "none":
            kwargs["enable_thinking"] = False
        kwargs |= body.chat_template_kwargs
        if kwargs.get("documents") is not None:
            field = "chat_template_kwargs.documents"
            listed = errors.require_list(field, kwargs["documents"], "documents")
            kwargs["documents"] = [self._template_document(f"{field}[{at}]", each) for at, each in enumerate(listed)]
        return kwargs

    def _template_document(self, field: str, given: Any) -> dict[str, Any]:
        """Check and count a document for the template's own place. Its title and other keys are the template's."""
        keys = given if isinstance(given, dict) else {"text": given}
        try:
            document = Document.model_validate(keys | {"title": None})
        except ValidationError:
            raise errors.invalid_value(field, 'a string, {"text": ...} or {"id": ...}', given) from None
        return keys | self._documents.add(field, document)


def _text_of(part: TextPart | RefusalPart) -> str:
    return part.text if isinstance(part, TextPart) else part.refusal
