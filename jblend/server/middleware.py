"""What runs before every route: the API key, the limits on a body, and a watch for clients that disconnect."""

import asyncio
import hmac
from collections.abc import Callable
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jblend.server.api_error import CLIENT_CLOSED_REQUEST, SHUTTING_DOWN, APIError

UNAUTHENTICATED_PATHS = ("/health", "/ready")  # health checks carry no key
CLIENT_TIMEOUT_SECONDS = 60  # for a body to arrive, and for a client to read what was sent


@dataclass(eq=False)
class GuardMiddleware:
    """ASGI middleware that checks the API key, reads the body, and cancels the route if its client disconnects."""

    app: ASGIApp
    api_key: str | None = field(repr=False)
    max_body_bytes: int
    count_response: Callable[[str, int], None]  # called once for each request, with its route and status

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = CLIENT_CLOSED_REQUEST  # until a status is sent

        async def send_and_note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            self._check_api_key(scope)
            body = await self._read_body(scope, receive)
            if body is not None:
                await self._run_until_disconnect(scope, body, receive, send_and_note_status)
        except APIError as error:
            await error.to_response()(scope, receive, send_and_note_status)
        except asyncio.CancelledError:  # by uvicorn, once the drain is over
            if status == CLIENT_CLOSED_REQUEST:
                await APIError(503, SHUTTING_DOWN).to_response()(scope, receive, send_and_note_status)
        finally:
            self.count_response(getattr(scope.get("route"), "path", "other"), status)

    def _check_api_key(self, scope: Scope) -> None:
        if self.api_key is None or scope["path"] in UNAUTHENTICATED_PATHS:
            return
        scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(token.encode("latin-1"), self.api_key.encode()):
            raise APIError(401, "the API key is missing or wrong; send Authorization: Bearer KEY", "invalid_api_key")

    async def _read_body(self, scope: Scope, receive: Receive) -> bytes | None:
        """Return the body, or None if the client disconnects. One that is declared too large is not read at all."""
        content_length = int(Headers(scope=scope).get("content-length", 0))
        body = bytearray()
        more_body = True
        try:
            async with asyncio.timeout(CLIENT_TIMEOUT_SECONDS):
                while more_body and max(content_length, len(body)) <= self.max_body_bytes:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        return None
                    body += message.get("body", b"")
                    more_body = message.get("more_body", False)
        except TimeoutError:
            raise APIError(408, f"the body did not arrive in {CLIENT_TIMEOUT_SECONDS} s") from None
        if max(content_length, len(body)) > self.max_body_bytes:
            raise APIError(413, f"the body is over this server's limit of {self.max_body_bytes:,} bytes")
        return bytes(body)

    async def _run_until_disconnect(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """Run the app in a task of its own. The body has been read, so `receive` can only report a disconnect."""
        replayed_body: asyncio.Queue[Message] = asyncio.Queue()
        replayed_body.put_nowait({"type": "http.request", "body": body})
        app_task = asyncio.ensure_future(self.app(scope, replayed_body.get, send))
        disconnect_task = asyncio.ensure_future(receive())
        try:
            await asyncio.wait((app_task, disconnect_task), return_when=asyncio.FIRST_COMPLETED)
            if app_task.done():
                app_task.result()  # raises what the app raised
        finally:
            app_task.cancel()
            disconnect_task.cancel()
