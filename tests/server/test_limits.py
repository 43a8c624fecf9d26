"""Limits that come before the work: on what ids stand for, on selectors, and on headers that never end."""

import asyncio
from threading import Event

import pytest
import uvicorn
from uvicorn.server import ServerState

from jblend.server import connection
from jblend.server.api_error import APIError
from jblend.server.documents import DocumentService
from jblend.server.options import ServerOptions
from jblend.server.preprocessor import Preprocessor
from jblend.server.protocol import ChatBody, CompletionBody, DocumentsBody
from jblend.store.documents import Documents
from tests.server.conftest import document, user


@pytest.fixture
def preprocessor(new_engine, tmp_path):
    engine = new_engine(store=tmp_path)
    Documents(engine._store_folder()).put("book", "source", ["Forty characters of one of its passages."] * 100, [])
    return lambda **options: Preprocessor(engine.input_processor, ServerOptions.parse("", {"name": "tiny"} | options))


def post(preprocessor, body, abandoned):
    return DocumentService(None, preprocessor, ServerOptions(name="tiny"), None).post(body, abandoned).requests


def test_ids_count_as_their_text_before_more_are_looked_up(preprocessor, monkeypatch):
    names, resolve, limited = [], Documents.resolve, preprocessor(max_body_bytes=10_000)
    monkeypatch.setattr(Documents, "resolve", lambda self, name: names.append(name) or resolve(self, name))
    documents = {"documents": [{"id": "book"}] * 256}
    for make, body in (
        (limited.chat_requests, ChatBody(messages=user("?"), **documents)),
        (limited.completion_requests, CompletionBody(prompt="?", **documents)),
        (limited.chat_requests, ChatBody(messages=user([document(id="book")] * 256))),
        (limited.chat_requests, ChatBody(messages=user("?"), chat_template_kwargs=documents)),
        (lambda body, abandoned: post(limited, body, abandoned), DocumentsBody(**documents)),
    ):
        names.clear()
        with pytest.raises(APIError) as refusal:
            make(body, Event())
        assert (refusal.value.status, refusal.value.code, len(names)) == (400, "context_length_exceeded", 3)
    passages = DocumentsBody(documents=[{"id": f"book#{number}"} for number in range(1, 101)])
    assert len(post(limited, passages, Event())) == 100


def test_nothing_is_looked_up_for_a_client_that_has_left(preprocessor):
    (abandoned := Event()).set()
    with pytest.raises(APIError) as refusal:
        post(preprocessor(), DocumentsBody(documents=[{"id": "unknown"}]), abandoned)
    assert refusal.value.status == 499


def test_the_operator_can_limit_the_selectors_which_are_then_all_warmed_up(preprocessor):
    assert ServerOptions.parse("", {"name": "a", "selectors": ["epic"]}).warmup_selectors == ["default", "epic"]
    limited = preprocessor(selectors=["epic"])
    for name in (None, "default", "epic"):
        assert limited.chat_requests(ChatBody(messages=user("?"), selector=name), Event())
    with pytest.raises(APIError) as refusal:
        limited.chat_requests(ChatBody(messages=user("?"), selector="qcfuse"), Event())
    assert (refusal.value.param, refusal.value.message) == (
        "selector",
        "this server has no selector 'qcfuse', only default, epic",
    )


def test_stop_token_ids_reach_the_sampling(preprocessor):
    (request,) = preprocessor().chat_requests(ChatBody(messages=user("?"), stop_token_ids=[7]), Event())
    assert request.sampling.stop_token_ids == (7,)


@pytest.mark.parametrize("first", [b"", b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"])
def test_unfinished_headers_are_dropped_and_a_slow_answer_is_not(monkeypatch, first):
    monkeypatch.setattr(connection, "HEADERS_TIMEOUT_SECONDS", 0.2)

    async def slow_app(scope, receive, send):
        await asyncio.sleep(0.4)
        await send({"type": "http.response.start", "status": 204})
        await send({"type": "http.response.body"})

    async def talk():
        config = uvicorn.Config(slow_app, ws="none", lifespan="off", log_config=None, timeout_keep_alive=600)
        make = lambda: connection.Connection(config, ServerState(), {})
        async with await asyncio.get_running_loop().create_server(make, "127.0.0.1") as server:
            reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
            writer.write(first + b"GET / HTTP/1.1\r\nHost: ")
            received = await asyncio.wait_for(reader.read(), 60)
            writer.close()
        return received

    assert asyncio.run(talk())[:12] == (b"HTTP/1.1 204" if first else b"")
