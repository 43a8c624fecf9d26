"""Warm-up, the queue, clients that leave or never read, failures, and the drain."""

import json
import signal
import socket
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from jblend.server.async_engine import AsyncEngine
from scripts.benchmarks.server_process import events, launched
from tests.server.conftest import CHAT, COMPLETIONS, ENGINE, FERRY, is_idle, neighbour, until, user

pytestmark = pytest.mark.xdist_group("server")
LONG = {"messages": user("When?"), "max_tokens": 250, "ignore_eos": True, "temperature": 0}
STREAM = LONG | {"stream": True}


@pytest.fixture
def faulty(folder, tmp_path):
    """Starts a server with some of the switches of faulty.py on."""

    def start(*switches, **config):
        for each in switches:
            (tmp_path / each).touch()
        (tmp_path / "serve.json").write_text(json.dumps(config | {"engine": ENGINE}))
        main, log = (Path(__file__).with_name("faulty.py"), tmp_path), stack.enter_context((tmp_path / "log").open("w"))
        return stack.enter_context(launched(folder, "--config", tmp_path / "serve.json", main=main, stderr=log))

    with ExitStack() as stack:
        yield start
    assert "Traceback" not in (tmp_path / "log").read_text()


def test_a_life_of_warm_up_a_full_queue_clients_that_leave_and_a_drain(faulty, tmp_path):
    server = faulty("cold", "slow", max_requests=2, drain_seconds=300)
    assert server.url.startswith("http://127.0.0.1:")
    assert (server.call("/health")[0], server.call("/ready")[0]) == (200, 503)
    with server.open(CHAT, STREAM) as streamed, server.send(CHAT, LONG):
        until(lambda: server.metrics()["open_requests"] == 2)
        with server.open(CHAT, LONG) as third:
            assert (third.status, third.headers["Retry-After"]) == (429, "1")
        (tmp_path / "cold").unlink()
        next(events(streamed))
        assert server.call("/ready")[0] == 200
        until(lambda: server.metrics()["running"] == 2)
    until(lambda: is_idle(server))
    assert (server.metrics()["cancelled_total"], server.metrics()["completed_total"]) == (2, 0)

    with server.open(CHAT, STREAM) as streamed:
        next(chunks := events(streamed))
        server.process.terminate()
        until(lambda: server.call("/ready")[0] == 503)
        assert (server.call("/health")[0], server.call(CHAT, LONG)[0]) == (200, 503)
        (tmp_path / "slow").unlink()
        assert list(chunks)[-1]["usage"]["completion_tokens"] == 250
    assert server.process.wait(60) == 0


def test_the_statistics_include_the_warm_up_once_it_is_ready():
    engine = SimpleNamespace(stats="before the warm-up")
    async_engine = AsyncEngine(engine, max_requests=1)
    engine.stats = "after it"
    async_engine.drain(0)
    async_engine.run_engine_loop()
    assert async_engine.warmed_up and async_engine.stats == "after it"


@pytest.mark.parametrize("state", ["slow", "cold"])
def test_clients_are_told_when_the_server_stops_before_their_answers_end(faulty, state):
    server = faulty(state, drain_seconds=0.2)
    with server.send(CHAT, b"{", **{"Content-Length": "9"}) as unfinished, server.open(CHAT, STREAM) as streamed:
        server.process.send_signal(signal.SIGTERM)
        with unfinished.getresponse() as response:
            assert response.status == 503
        assert list(events(streamed))[-1]["error"]["message"] == "the server is shutting down"
    assert server.process.wait(60) == 0


def test_a_refused_plan_fails_one_request_and_a_lost_buffer_fails_health(faulty, tmp_path):
    server = faulty("slow", "short")
    with server.open(CHAT, STREAM) as streamed:
        next(chunks := events(streamed))
        status, reply = server.call(CHAT, LONG | {"documents": [FERRY]})
        assert (status, reply["error"]["message"]) == (500, "the device is out of memory")
        assert server.call("/health")[0] == 200 and server.metrics()["running"] == 1
        (tmp_path / "lost").touch()
        assert "a buffer was lost" in list(chunks)[-1]["error"]["message"]
    assert [server.call(*each)[0] for each in (["/health"], ["/ready"], [CHAT, LONG])] == [503] * 3
    server.process.terminate()
    assert server.process.wait(60) == 1


def test_a_client_that_never_reads_holds_up_nobody(server):
    body = {"prompt": ["a"] * 4, "n": 2, "max_tokens": 250, "logprobs": 128, "ignore_eos": True, "stream": True}
    before = server.metrics()["completed_total"]
    with server.send(COMPLETIONS, body) as deaf:  # its answer is larger than the sockets' buffers
        until(lambda: server.metrics()["completed_total"] == before + 4 and is_idle(server))
        with neighbour(server):
            pass
        with deaf.getresponse() as response:
            assert list(events(response))[-1]["usage"]["completion_tokens"] == 2000


def test_a_damaged_store_is_the_servers_fault_and_a_refused_request_writes_nothing(shared_server, home):
    (record,) = (home / "store/documents").glob("*/*.json")
    asked, before = LONG | {"documents": [{"id": 7}], "cache_salt": "new"}, record.read_bytes()
    assert shared_server.call(CHAT, asked | {"n": 5})[0] == 400
    with neighbour(shared_server):  # time for a write to happen
        pass
    assert record.read_bytes() == before
    record.write_text("{")
    status, reply = shared_server.call(CHAT, asked)
    record.write_bytes(before)
    assert status == 503 and str(home) not in reply["error"]["message"]


@pytest.mark.parametrize(
    ("config", "arguments", "cause"),
    [
        ("max_request = 1", [], "did you mean max_requests"),
        ("max_requests = 0", [], "max_requests must be greater than or equal to 1, not 0"),
        ("warmup = true", [], "warmup must be a list"),
        ("selector = 'mine.py:Mine'", [], "unknown selector"),
        ("store = 'kv'", [], "goes under [engine]"),
        ("adapters = 3", [], "adapters must be a table"),
        ("[engine]\npage = 3", [], "did you mean pages"),
        ("", ["--separator", " "], "more than white space"),
        ("", ["--adapter", "pirate"], "NAME=PATH"),
        ("", ["--api-key", ""], "one or more ASCII characters"),
        ("", [], "Address already in use"),
    ],
)
def test_a_bad_start_is_one_line_before_the_model_loads(jblend, tmp_path, config, arguments, cause):
    (tmp_path / "serve.toml").write_text(config)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        status, *_ = jblend("serve", tmp_path, "--port", port, "--config", tmp_path / "serve.toml", *arguments)
    assert cause in status
