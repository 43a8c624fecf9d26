"""Posting, listing and deleting documents; finding them in plain text; and a server that clients cannot write to."""

import errno
import json
import os
import re
from contextlib import chdir
from pathlib import Path
from threading import Event
from urllib.parse import quote

import pytest

from jblend.server import launcher
from jblend.server.api_error import APIError
from jblend.server.documents import DocumentService
from jblend.server.options import ServerOptions
from jblend.server.preprocessor import Preprocessor
from jblend.server.protocol import ChatBody, CompletionBody, DocumentsBody
from scripts.benchmarks.server_process import launched
from tests.server.conftest import BAKERY, CHAT, ENGINE, KEY, MODEL, SEPARATOR, document, text, user

pytestmark = pytest.mark.xdist_group("server")
ARTICLE = (
    "The ferry to Orrow leaves the north pier at noon, and takes an hour when the sea is calm. Tickets are sold on "
    "board, for cash only. Bicycles go free, but dogs must stay on the lower deck."
)


def salted(client, salt):
    return client.with_options(default_headers={"X-Cache-Salt": quote(salt)})


def post(client, *documents, **body):
    return client.post("/documents", body={"documents": documents} | body, cast_to=object)


def listed(client, query=""):
    return client.get(f"/documents{query}", cast_to=object)


def ids(client):
    return {each["id"] for each in listed(client)["data"]}


def ask_for(server, id, salt):
    return server.call(CHAT, {"messages": user([document(id=id), text("?")]), "cache_salt": salt, "max_tokens": 1})


def test_a_posted_id_is_named_listed_and_deleted_within_its_salt_alone(server, client):
    from openai import NotFoundError

    salt = "équipe 100%"
    mine, theirs = salted(client, salt), salted(client, "theirs")
    names = ["faq/a#2", "../b?c=%41", "line", "line\n"]
    posted = post(client, *({"id": id, "text": f"Text of {id!r}."} for id in names), "No id.", cache_salt=salt)
    assert (posted["registered"], posted["chunks"]) == (names, 5)
    assert (ids(mine), ids(theirs), ids(client)) == (set(names), set(), {"7"})
    first = listed(mine, "?limit=3")
    rest = listed(mine, f"?after={quote(first['data'][-1]['id'], safe='')}")
    assert (first["has_more"], rest["has_more"], first["data"] + rest["data"]) == (True, False, listed(mine)["data"])

    status, reply = ask_for(server, names[0], salt)
    assert status == 200 and reply["usage"]["prompt_tokens_breakdown"]["encoded"] == 0
    assert [ask_for(server, names[0], other)[0] for other in ("theirs", "")] == [400, 400]
    for who, id in ((theirs, "line"), (client, "line"), (mine, "7")):
        with pytest.raises(NotFoundError):
            who.delete(f"/documents/{id}", cast_to=object)
    for id in reversed(names):
        assert mine.delete(f"/documents/{quote(id, safe='')}", cast_to=object)["id"] == id
    assert ids(mine) == set() and ask_for(server, names[0], salt)[0] == 400
    assert post(mine, f"Text of {names[0]!r}.")["encoded"] > 0  # its KV went with it


def test_posts_that_the_release_accepted_still_are_and_the_reply_says_what_was_registered(server, client):
    documents = [
        {"id": 1, "text": "Old."},
        {"id": 1, "text": "Newer."},
        {"id": 2, "text": " "},
        {"id": "", "text": "A."},
    ]
    mine = salted(client, "released")
    posted = post(mine, *documents, {"id": 7}, {"id": 3, "text": "Private.", "store": False})
    assert (posted["registered"], posted["chunks"]) == (["1"], 5)
    assert listed(mine)["data"] == [{"id": "1", "object": "document", "chunks": 1, "characters": len("Newer.")}]


def test_a_salt_in_the_wrong_place_is_refused_and_not_taken_for_the_operators(client):
    from openai import BadRequestError

    for mistake in (
        lambda: client.delete("/documents/7?cache_salt=mine", cast_to=object),
        lambda: client.delete("/documents/7?salt=mine", cast_to=object),
        lambda: client.delete("/documents/7", body={"cache_salt": "mine"}, cast_to=object),
        lambda: listed(client, "?cache_salt=mine"),
        lambda: post(salted(client, "mine"), {"id": 7, "text": "Other."}, cache_salt=""),
        lambda: listed(client.with_options(default_headers={"X-Cache-Salt": "%ff"})),
    ):
        with pytest.raises(BadRequestError, match=r"(?i)salt"):
            mistake()
    assert ids(client) == {"7"}


@pytest.fixture(scope="module")
def indexed(tmp_path_factory, new_engine):
    """A folder with a corpus and its store, and an engine that detects documents over that."""
    home = tmp_path_factory.mktemp("indexed")
    (home / "corpus").mkdir()
    (home / "corpus/ferry.txt").write_text(ARTICLE)
    engine = new_engine(**ENGINE, store=home / "kv", detect_documents=True)
    engine.index(home / "corpus")
    engine.flush()
    return home, engine


def test_the_examples_in_the_docs_blend(folder, indexed):
    code = "\n".join(
        re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/serving.md").read_text(), re.S)
    )
    (indexed[0] / "serve.json").write_text(json.dumps({"name": MODEL, "engine": ENGINE | {"store": "kv"}}))
    flags = ("--config", indexed[0] / "serve.json", "--no-warmup", "--detect-documents")
    with launched(folder, *flags, key=KEY) as server, chdir(indexed[0]):
        for real, ours in [("http://127.0.0.1:8000/v1", server.url), ("unused", KEY)]:
            code = code.replace(real, ours)
        exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", MODEL), names := {})
        names["client"].close()
    found = names["reply"].usage.prompt_tokens_breakdown
    assert found["reused"] + found["recomputed"] >= 0.85 * len(names["passage"]) and found["encoded"] == 0
    assert names["marked"].usage.prompt_tokens_breakdown["reused"] > 0
    assert [each["id"] for each in names["listed"]] == ["faq/ferry"]


def test_with_detection_separators_mark_nothing_and_each_prompt_is_searched_once(indexed, python, monkeypatch):
    options = ServerOptions(name="tiny", separator=SEPARATOR)
    detecting, plain = (Preprocessor(engine.input_processor, options) for engine in (indexed[1], python))
    corpus, searches = indexed[1].input_processor.corpus, []
    find = corpus.find
    monkeypatch.setattr(corpus, "find", lambda *arguments: searches.append(1) or find(*arguments))
    for passage, expected in ((ARTICLE[10:120], [ARTICLE[10:120]]), (BAKERY, [])):
        marked = SEPARATOR.join(["Is my debt too large?", passage, "Answer:"])
        bodies = {
            "chat_requests": ChatBody(messages=user(marked)),
            "completion_requests": CompletionBody(prompt=SEPARATOR + marked),
        }
        for method, body in bodies.items():
            searches.clear()
            (found,), (split,) = (getattr(each, method)(body, Event()) for each in (detecting, plain))
            assert found.prompt.ids == split.prompt.ids and len(searches) == 1
            assert list(map(python.detokenize, found.prompt.chunks)) == expected
    (scored,) = detecting.completion_requests(CompletionBody(prompt=ARTICLE, echo=True, logprobs=0), Event())
    assert not scored.chunks


def test_with_writes_off_clients_blend_and_leave_the_store_as_it_was(indexed, jblend, monkeypatch):
    def contents():
        engine.flush()
        paths = (home / "kv").rglob("*")
        return {path: path.read_bytes() for path in paths if path.suffix in (".json", ".safetensors")}

    home, engine = indexed
    started = []
    monkeypatch.setattr(launcher, "run_server", lambda model, options, *_, **__: started.append(options))
    jblend("serve", "tiny", "--no-document-writes")
    preprocessor = Preprocessor(engine.input_processor, *started)
    service = DocumentService(engine.registry, preprocessor, *started, None)
    before = contents()
    (id,) = (each.id for each in service.page("", None, 10).documents)
    for change in (lambda: service.post(DocumentsBody(documents=["New."]), Event()), lambda: service.remove(id, "")):
        with pytest.raises(APIError) as refusal:
            change()
        assert refusal.value.status == 403
    body = {"documents": [BAKERY, {"id": id}], "max_tokens": 1, "temperature": 0}
    requests = preprocessor.chat_requests(ChatBody(messages=user("?"), cache_salt="a", **body), Event())
    requests += preprocessor.completion_requests(CompletionBody(prompt="?", cache_salt="b", **body), Event())
    assert all(handle.usage.encoded > len(ARTICLE) for handle in engine.run_requests(requests))
    assert contents() == before and any(path.suffix == ".safetensors" for path in before)


@pytest.mark.parametrize("number", [errno.EROFS, errno.EIO])
def test_a_read_only_store_encodes_without_registering_and_a_failing_one_gives_503(indexed, monkeypatch, number):
    def fail(*arguments, **keywords):
        raise OSError(number, os.strerror(number))

    home, engine = indexed
    options = ServerOptions(name="tiny")
    service = DocumentService(engine.registry, Preprocessor(engine.input_processor, options), options, None)
    monkeypatch.setattr(type(engine._store_folder().file_system), "write_atomically", fail)
    body = DocumentsBody(documents=[{"id": "new", "text": BAKERY}])
    if number == errno.EROFS:
        requests, registered = service.post(body, Event())
        assert (len(requests), registered) == (1, [])
    else:
        with pytest.raises(APIError) as refusal:
            service.post(body, Event())
        assert refusal.value.status == 503 and str(home) not in refusal.value.message
