"""HTTP/1.1 as uvicorn speaks it, with a deadline for each request's headers."""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

HEADERS_TIMEOUT_SECONDS = 20


class Connection(H11Protocol):
    """Closes a connection whose headers do not arrive in time. uvicorn alone would hold it for ever.

    It builds on h11, since httptools would drop the body of a request that offers HTTP/2, as Java's client does.
    """

    _headers_timer: asyncio.TimerHandle

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._headers_timer = self.loop.call_later(HEADERS_TIMEOUT_SECONDS, self._close_if_waiting)

    def on_response_complete(self) -> None:
        self._headers_timer.cancel()
        self._headers_timer = self.loop.call_later(HEADERS_TIMEOUT_SECONDS, self._close_if_waiting)
        super().on_response_complete()

    def connection_lost(self, error: Exception | None) -> None:
        self._headers_timer.cancel()
        super().connection_lost(error)

    def _close_if_waiting(self) -> None:
        if self.cycle is None or self.cycle.response_complete:  # a cycle starts once the headers are whole
            self.transport.close()
