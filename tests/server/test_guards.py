"""Odd requests get a 4xx that names the cause, or a valid answer, and harm nobody."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

from scripts.benchmarks.server_process import events
from tests.server.conftest import CHAT, COMPLETIONS, FERRY, KEY, document, neighbour, user

pytestmark = pytest.mark.xdist_group("server")
ASK, RAW = {"messages": user("When?"), "max_tokens": 4}, {"prompt": "When?", "max_tokens": 4}
REFUSED = [
    (CHAT, ASK | {"top_k": 0.01}, "top_k: input should be a valid integer"),
    (CHAT, ASK | {"temperature": float("nan")}, "temperature: input should be a finite number"),
    (CHAT, ASK | {"temprature": 0}, "temprature: it is not a known field"),
    (CHAT, ASK | {"tools": [{"type": "function"}]}, "tools[0] must be"),
    (COMPLETIONS, RAW | {"tools": [{"type": "function"}]}, "tools is not supported"),
    (CHAT, ASK | {"tools": [{}] * 257}, "tools: list should have at most 256 items"),
    (CHAT, ASK | {"tool_choice": "required"}, "tool_choice"),
    (CHAT, ASK | {"tool_choice": "any"}, "tool_choice: input should be 'auto'"),
    (CHAT, ASK | {"response_format": {"type": "yaml"}}, "response_format.type must be"),
    (CHAT, ASK | {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs must not set 'messages'"),
    (CHAT, ASK | {"chat_template_kwargs": {"documents": [3]}}, "chat_template_kwargs.documents[0] must be"),
    (CHAT, ASK | {"chat_template_kwargs": {"documents": ["a"]}}, "does not show chat_template_kwargs.documents[0]"),
    (CHAT, {"messages": user([document("a")] * 5) * 2}, "messages[1].content[3]: that makes 9 documents"),
    (CHAT, {"messages": user("a#|#" * 5) * 2}, "messages[1].content: that makes 10 documents"),
    (CHAT, {"messages": user([document("a"), document(id="x")]), "documents": ["b"]}, "content[1]: this server has no"),
    (CHAT, {"messages": user([document(3)])}, "messages[0].content[0].text: input should be a valid string"),
    (CHAT, {"messages": user([{"type": "text"}])}, "messages[0].content[0].text: field required"),
    (CHAT, {"messages": user([{"text": "a"}])}, "messages[0].content[0].type"),
    (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls[0].function: field"),
    ("/v1/documents", {"documents": [{"id": "a" * 1001, "text": "a"}]}, "documents[0].id must be at most 1,000"),
    ("/v1/documents?limit=0", None, "limit: input should be greater than or equal to 1"),
    (CHAT, ASK | {"n": 5}, "max_sequences is 4"),
    (CHAT, ASK | {"max_tokens": 10**30}, "limit of 320"),
    (CHAT, ASK | {"stop": ["a", "b" * 257]}, "stop[1]: string should have at most 256"),
    (CHAT, ASK | {"top_logprobs": 2}, "needs logprobs"),
    (CHAT, ASK | {"selector": "mine.py:Mine"}, "selector: input should be 'default', 'calibrated', 'qcfuse'"),
    (CHAT, ASK | {"selector": {"name": "qcfuse", "layers": [1]}}, "selector: input should be"),
    (CHAT, ASK | {"ratio": 1.5}, "ratio: input should be less than or equal to 1"),
    (CHAT, ASK | {"documents": ["a"] * 9}, "9 documents, over this server's limit of 8"),
    (CHAT, ASK | {"documents": [{}] * 20_000}, "documents: list should have at most 4096 items"),
    (CHAT, ASK | {"documents": ["a" * 290]}, "over this server's limit of 300"),
    (CHAT, ASK | {"documents": ["a" * 90_000]}, "90,005 characters, far over"),
    (CHAT, ASK | {"documents": ["a", {"id": "../corpus.jsonl"}]}, "documents[1]: this server has no indexed document"),
    (CHAT, ASK | {"documents": [{"url": "corpus.jsonl"}]}, "it must have a text"),
    (CHAT, ASK | {"documents": [{"title": "a"}]}, "documents[0]: it must have a text"),
    (CHAT, ASK | {"documents": ["\ud800"]}, "lone surrogate"),
    (CHAT, ASK | {"\ud800": 1}, "unicode"),
    (CHAT, {"messages": user([{"type": "image_url", "image_url": {}}])}, "messages[0].content[0].type"),
    (CHAT, {"messages": [{"role": "assistant", "content": "a"}]}, "must not be the assistant's"),
    (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content: field required"),
    (CHAT, {"messages": [{"role": "user", "content": "a", "images": ["AA=="]}]}, "images is not supported"),
    (CHAT, ASK | {"min_tokens": 3}, "min_tokens is not supported"),
    (CHAT, {"messages": user([{"type": "document"}] * 2100) * 2}, "messages: they hold over 4,096 documents"),
    (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{}] * 2100}] * 2}, "over 4,096 tool calls"),
    (CHAT, {"messages": []}, "messages: "),
    (CHAT, b'{"messages": ', "not valid JSON"),
    (CHAT, b"[" * 50_000, "parsing the body"),
    (CHAT, b"\xff\xfe\xfd", "parsing the body"),
    (CHAT, b"[]", "must be a JSON object"),
    (COMPLETIONS, RAW | {"prompt": [5, 264]}, "264, outside the model's vocabulary"),
    (COMPLETIONS, RAW | {"prompt": [[5], [2**70]]}, "prompt 1: the prompt holds the token id"),
    (COMPLETIONS, RAW | {"prompt": [-1]}, "prompt[0]: input should be greater than or equal to 0"),
    (COMPLETIONS, RAW | {"prompt": ""}, "no tokens"),
    (COMPLETIONS, RAW | {"prompt": ["a"] * 17, "n": 4}, "68 answers, over this server's limit of 64"),
    (COMPLETIONS, RAW | {"documents": [FERRY], "echo": True, "logprobs": 0}, '"selector": "full"'),
    (COMPLETIONS, {"prompt": ["a"] * 14, "n": 4, "max_tokens": 150, "logprobs": 128}, "1,083,600 log-probabilities"),
    ("/v1/documents", {"documents": [FERRY], "selector": "full"}, "caches no documents"),
]
ANSWERED = [
    {"temperature": 1e-4}, {"temperature": 1e-46}, {"temperature": 100}, {"top_p": 0}, {"min_p": 1}, {"top_k": -1},
    {"top_k": 10**30}, {"stop": ""},
    {"seed": 2**64 - 1}, {"repetition_penalty": 0.01, "temperature": 1e-38},
    {"logprobs": True, "top_logprobs": 128}, {"stop": None, "tools": [], "user": "me", "logit_bias": {}},
    {"messages": user(""), "documents": [FERRY]}, {"documents": ["", " "]},
]  # fmt: skip


def test_odd_values_get_a_400_or_an_answer_and_the_neighbour_is_unchanged(server):
    with neighbour(server):
        for path, body, cause in REFUSED:
            status, reply = server.call(path, body)
            assert status == 400 and cause in reply["error"]["message"], (cause, reply)
        for odd in ANSWERED:
            status, reply = server.call(CHAT, ASK | odd)
            assert status == 200 and reply["choices"][0]["finish_reason"] in ("stop", "length"), (odd, reply)


def test_requests_made_from_the_schema_get_no_5xx_and_the_neighbour_is_unchanged(server, tmp_path):
    (tmp_path / "openapi.json").write_text(json.dumps(server.call("/openapi.json")[1]))
    options = "--checks not_a_server_error --phases fuzzing --max-examples 60 --seed 0 --suppress-health-check all"
    command = ["run", "openapi.json", "--url", server.url[:-3], "-H", f"Authorization: Bearer {KEY}", *options.split()]
    command += ["-H", "X-Cache-Salt: fuzzing"]  # so that it cannot replace or delete the other tests' documents
    count = lambda: sum(n for name, n in server.metrics().items() if name.startswith("http_responses_total"))
    with neighbour(server):
        before = count()
        main = "from schemathesis.cli import schemathesis; schemathesis()"
        done = subprocess.run([sys.executable, "-c", main, *command], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and count() > before + 150, done.stdout


def test_only_the_probes_are_open_without_the_key(server):
    for key in ("", "Bearer open", f"Basic {KEY}", "Bearer é"):
        statuses = [server.call(path, Authorization=key)[0] for path in ("/v1/models", "/metrics", "/health", "/ready")]
        assert statuses == [401, 401, 200, 200]
    assert server.call(CHAT, ASK, Authorization="")[1]["error"]["code"] == "invalid_api_key"


def test_a_large_body_is_refused_unread_and_other_mistakes_have_the_same_form(server):
    assert server.call(CHAT, b"{", **{"Content-Length": str(10**12)})[0] == 413
    status, reply = server.call(CHAT, iter([b" " * 60_000] * 2))  # chunked, so with no length
    assert status == 413 and "100,000 bytes" in reply["error"]["message"]
    assert "Content-Type" in server.call(CHAT, ASK, **{"Content-Type": "text/plain"})[1]["error"]["message"]
    assert [(status, *reply) for status, reply in map(server.call, (CHAT, "/v2"))] == [(405, "error"), (404, "error")]


def test_a_client_that_offers_http_2_is_answered(server):
    assert server.call(CHAT, ASK, Connection="Upgrade, HTTP2-Settings", Upgrade="h2c")[0] == 200


def test_clients_that_come_and_leave_compile_nothing_and_leak_nothing(server):
    def client(number):
        documents = [FERRY * (1 + number % 5), f"Number {number}." * (number % 7)]
        body = ASK | {"documents": documents, "max_tokens": 60, "n": 1 + number % 2, "stream": True, "logprobs": True}
        with server.open(CHAT, body | {"model": ("org/tiny", "pirate")[number % 3 == 0]}) as response:
            return response.status, "usage" in list(islice(events(response), 2 if number % 5 == 0 else None))[-1]

    before = server.metrics()
    with ThreadPoolExecutor(8) as clients:
        outcomes = list(clients.map(client, range(40)))
    assert all(status == 200 and (ended or number % 5 == 0) for number, (status, ended) in enumerate(outcomes))
    assert server.metrics()["compiles_total"] == before["compiles_total"]
    assert server.metrics()["first_token_seconds_count"] >= before["first_token_seconds_count"] + 32
