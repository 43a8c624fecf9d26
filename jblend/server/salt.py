"""Read a caller's `cache_salt` from its header, for routes that have no body and for proxies that set it."""

from typing import Annotated, TypeVar
from urllib.parse import unquote_to_bytes

from fastapi import Depends, Header
from starlette.requests import Request as HTTPRequest

from jblend.server.api_error import APIError
from jblend.server.protocol import MAX_SALT_CHARACTERS, SALT_HEADER, DocumentsBody

Body = TypeVar("Body", bound=DocumentsBody)


async def salt_in_header(
    request: HTTPRequest,
    header: Annotated[str | None, Header(alias=SALT_HEADER, description="The cache_salt, percent-encoded.")] = None,
) -> str | None:
    """Return the salt that the header gives, or None if there is no header."""
    if header is None:
        return None
    if len(request.headers.getlist(SALT_HEADER)) > 1:
        raise APIError(400, f"{SALT_HEADER} is given more than once", param=SALT_HEADER)
    try:
        salt = unquote_to_bytes(header.encode("latin-1")).decode()
    except UnicodeDecodeError:
        raise APIError(400, f"{SALT_HEADER} must be percent-encoded UTF-8", param=SALT_HEADER) from None
    if len(salt) > MAX_SALT_CHARACTERS:
        raise APIError(400, f"{SALT_HEADER} must have at most {MAX_SALT_CHARACTERS} characters", param=SALT_HEADER)
    return salt


Salt = Annotated[str | None, Depends(salt_in_header)]


def with_salt(body: Body, salt: str | None) -> Body:
    """Return the body with the header's salt. It may not give another itself."""
    if salt is None:
        return body
    if "cache_salt" in body.model_fields_set and body.cache_salt != salt:
        raise APIError(400, f"cache_salt differs from the header {SALT_HEADER}; send only one", param="cache_salt")
    return body.model_copy(update={"cache_salt": salt})


async def refuse_body(request: HTTPRequest) -> None:
    """Refuse a body on a route that reads none, lest a salt in it be ignored and another's document be deleted."""
    if (await request.body()).strip() not in (b"", b"{}", b"null"):
        raise APIError(400, f"{request.method} takes no body; send a cache_salt as the header {SALT_HEADER}")
