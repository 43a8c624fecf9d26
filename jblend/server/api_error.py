"""Errors in the form that OpenAI's clients read."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import ErrorDetails
from starlette.responses import JSONResponse

SHUTTING_DOWN = "the server is shutting down"
CLIENT_CLOSED_REQUEST = 499  # nginx's status for a client that left before it got one; it is never sent
ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
REWORDED_ERRORS = {"extra_forbidden": "it is not a known field", "model_type": "input should be an object"}
# The engine opens an error about one of these fields with its path, as in `messages[2].content[1]`.
FIELD_AT_START = re.compile(
    r"(messages|documents|chat_template_kwargs|answer_start|response_format|tool_choice|tools|parallel_tool_calls)\b"
    r"(\[\d+\]|\.\w+)*"
)


@dataclass(eq=False)
class APIError(Exception):
    """An error for the client: an HTTP status, and the fields of OpenAI's error object."""

    status: int
    message: str
    code: str | None = None
    param: str | None = None

    def to_json(self) -> dict[str, Any]:
        error_type = ERROR_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        error = {"message": self.message, "type": error_type, "param": self.param, "code": self.code}
        # These may quote what the client sent, which may hold lone surrogates.
        return {"error": {name: text and text.encode(errors="replace").decode() for name, text in error.items()}}

    def to_response(self) -> JSONResponse:
        return JSONResponse(self.to_json(), self.status, ERROR_HEADERS.get(self.status))


def field_named_by(message: str) -> str | None:
    """Return the field of the request that an error of the engine's is about, if it names one."""
    match = FIELD_AT_START.match(message)
    return match[0] if match else None


def from_validation_errors(errors: Sequence[ErrorDetails], body: Any) -> APIError:
    """Turn pydantic's errors about a request into a 400 that names one field.

    Pydantic gives an error for each member of a union. Those that got deepest into the body say the most,
    and among them a bad value says more than a wrong type.
    """
    if errors[0]["loc"][0] != "body":
        name = str(errors[0]["loc"][-1])[:100]
        return APIError(400, f"{name}: {_reason(errors[0])}", param=name)
    if errors[0]["type"] == "json_invalid":
        return APIError(400, f"the body is not valid JSON: {errors[0]['ctx']['error']}")
    if not isinstance(body, dict):
        return APIError(400, "the body must be a JSON object, sent with Content-Type: application/json")
    paths = [_path_in_body(error, body) for error in errors]
    deepest_path = max(paths, key=len)
    deepest_errors = [error for error, path in zip(errors, paths, strict=True) if path == deepest_path]
    value_errors = [error for error in deepest_errors if not error["type"].endswith("_type")]
    reasons = dict.fromkeys(_reason(error) for error in value_errors or deepest_errors)  # without repeats
    steps = [f"[{step}]" if isinstance(step, int) else f".{step[:100]}" for step in deepest_path]
    field = "".join(steps).removeprefix(".")
    return APIError(400, f"{field or 'the body'}: {', or '.join(reasons)}", param=field or None)


def _reason(error: ErrorDetails) -> str:
    if error["type"] in ("union_tag_invalid", "union_tag_not_found"):  # pydantic's own words quote the whole value
        return "input should be 'text' or 'document'"
    return REWORDED_ERRORS.get(error["type"], error["msg"][0].lower() + error["msg"][1:])


def _path_in_body(error: ErrorDetails, body: Any) -> list[str | int]:
    """Return the keys and indices that lead to an error. Pydantic's `loc` also holds the names of unions' members."""
    location = error["loc"][1:]  # the first is "body"
    path = []
    value = body
    for step in location:
        if (isinstance(value, dict) and step in value) or (isinstance(value, list) and isinstance(step, int)):
            path.append(step)
            value = value[step]  # type: ignore[index]
    if error["type"].startswith("union_tag"):
        return [*path, "type"]
    return [*path, location[-1]] if error["type"] == "missing" else path
