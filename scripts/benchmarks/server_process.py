"""A server in a process of its own, for benchmarks and tests."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPResponse
from typing import Any
from urllib.parse import urlsplit

from jblend.errors import JblendError


@dataclass(frozen=True)
class Server:
    """A running `jblend serve`, and a plain HTTP client for it. Each call makes a connection of its own."""

    process: subprocess.Popen[str]
    url: str  # ends in /v1
    key: str | None  # sent as the bearer token

    @contextmanager
    def open(self, path: str, body: Any = None, **headers: str) -> Iterator[HTTPResponse]:
        """Send a request and yield its response. The connection closes with the block, read or not."""
        with self.send(path, body, **headers) as connection, connection.getresponse() as response:
            yield response

    @contextmanager
    def send(self, path: str, body: Any = None, **headers: str) -> Iterator[HTTPConnection]:
        """Send a POST, or a GET if there is no body, and yield the connection without waiting for a response."""
        default_headers = {"Content-Type": "application/json"}
        if self.key:
            default_headers["Authorization"] = f"Bearer {self.key}"
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        with closing(HTTPConnection(urlsplit(self.url).netloc, timeout=600)) as connection:
            connection.request("GET" if body is None else "POST", path, data, default_headers | headers)
            yield connection

    def call(self, path: str, body: Any = None, **headers: str) -> tuple[int, Any]:
        """Return the response's status and its JSON."""
        with self.open(path, body, **headers) as response:
            return response.status, json.load(response)

    def metrics(self) -> dict[str, float]:
        """Return the Prometheus samples by name, labels included, without the `jblend_` prefix."""
        with self.open("/metrics") as response:
            lines = (line.rsplit(" ", 1) for line in response.read().decode().splitlines() if line[0] != "#")
            return {name.removeprefix("jblend_"): float(value) for name, value in lines}

    def wait_until_ready(self) -> None:
        while self.call("/ready")[0] != 200:
            status, health = self.call("/health")
            if status != 200:
                raise JblendError(health["error"]["message"])
            time.sleep(0.1)


def events(response: HTTPResponse) -> Iterator[Any]:
    """Yield the JSON of each server-sent event, leaving out the closing [DONE]."""
    return (json.loads(line.removeprefix(b"data: ")) for line in response if line.startswith(b"data: {"))


@contextmanager
def launched(
    *arguments: object, key: str | None = None, main: Sequence[str] = ("-m", "jblend"), stderr: Any = None
) -> Iterator[Server]:
    """Run `jblend serve` on a free port of loopback, and yield it once it listens. It may still be warming up."""
    command = [sys.executable, *main, "serve", *map(str, arguments), "--port", "0"]
    if key:
        command += ["--api-key", key]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True) as process:
        try:
            assert process.stdout is not None
            words = process.stdout.readline().split()  # its first line ends with its URL
            if not words:
                raise JblendError("the server did not start")
            yield Server(process, words[-1], key)
        finally:
            process.kill()
