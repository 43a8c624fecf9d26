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
    process: subprocess.Popen[str]
    url: str  # ends in /v1
    key: str | None

    @contextmanager
    def open(self, path: str, body: Any = None, **headers: str) -> Iterator[HTTPResponse]:
        """A POST if there is a body. The connection closes with the block, read or not."""
        with self.send(path, body, **headers) as connection, connection.getresponse() as response:
            yield response

    @contextmanager
    def send(self, path: str, body: Any = None, **headers: str) -> Iterator[HTTPConnection]:
        sent = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self.key}"} if self.key else {})
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        with closing(HTTPConnection(urlsplit(self.url).netloc, timeout=600)) as connection:
            connection.request("GET" if body is None else "POST", path, data, sent | headers)
            yield connection

    def call(self, path: str, body: Any = None, **headers: str) -> tuple[int, Any]:
        with self.open(path, body, **headers) as response:
            return response.status, json.load(response)

    def metrics(self) -> dict[str, float]:
        with self.open("/metrics") as response:
            lines = (line.rsplit(" ", 1) for line in response.read().decode().splitlines() if line[0] != "#")
            return {name.removeprefix("jblend_"): float(value) for name, value in lines}

    def wait_until_ready(self) -> None:
        while self.call("/ready")[0] != 200:
            if (health := self.call("/health"))[0] != 200:
                raise JblendError(health[1]["error"]["message"])
            time.sleep(0.1)


def events(response: HTTPResponse) -> Iterator[Any]:
    """The chunks of a stream."""
    return (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))


@contextmanager
def launched(
    *arguments: object, key: str | None = None, main: Sequence[str] = ("-m", "jblend"), stderr: Any = None
) -> Iterator[Server]:
    """`jblend serve` on a free port of loopback. It listens, and may still be warming up."""
    command = [
        sys.executable,
        *main,
        "serve",
        *map(str, arguments),
        "--port",
        "0",
        *(["--api-key", key] if key else []),
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True) as process:
        try:
            if not (words := process.stdout.readline().split() if process.stdout else []):
                raise JblendError("the server did not start")
            yield Server(process, words[-1], key)
        finally:
            process.kill()
