"""Real server processes, over the tiny model."""

import json
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest
from safetensors.numpy import save_file

from scripts.benchmarks.server_process import events, launched
from tests import tiny

KEY, SEPARATOR = "open-sesame", "#|#"
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
FERRY, BAKERY = "The ferry leaves at noon.", "The bakery opens at six, or so."
MODEL = "org/tiny"
GREEDY = {"model": MODEL, "temperature": 0, "max_tokens": 12}
ENGINE = tiny.SETTINGS | {"max_adapters": 1, "max_adapter_rank": 2}


def user(text):
    return [{"role": "user", "content": text}]


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_idle(server):
    figures = server.metrics()
    return not any(figures[name] for name in ("open_requests", "running", "waiting", "pages_in_use"))


@pytest.fixture(scope="session")
def home(tmp_path_factory, new_engine):
    """A folder with an adapter and a store."""
    home, random = tmp_path_factory.mktemp("server"), np.random.default_rng(0)
    (home / "pirate").mkdir()
    (home / "pirate/adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2}))
    name = "base_model.model.model.layers.0.self_attn.v_proj.lora_{}.weight".format
    matrices = {name("A"): random.normal(0, 0.3, (2, 48)), name("B"): random.normal(0, 1, (32, 2))}
    save_file({at: each.astype("f4") for at, each in matrices.items()}, home / "pirate/adapter_model.safetensors")
    (home / "corpus.jsonl").write_text(json.dumps({"id": 7, "text": FERRY}))
    (engine := new_engine(**ENGINE, store=home / "store")).index(home / "corpus.jsonl")
    engine.flush()
    return home


@pytest.fixture(scope="session")
def shared_server(folder, home):
    config = {"name": MODEL, "separator": SEPARATOR, "max_body_bytes": "100kB", "max_documents": 8}
    config |= {"max_prompt_tokens": 300, "max_requests": 64, "adapters": {"pirate": "pirate"}}
    (home / "serve.json").write_text(json.dumps(config | {"engine": ENGINE | {"store": "store"}}))
    with (home / "log").open("w") as log, launched(folder, "--config", home / "serve.json", key=KEY, stderr=log) as it:
        it.wait_until_ready()
        yield it


@pytest.fixture
def server(shared_server, home):
    """Every test must leave it idle, with all its pages back, no 5xx since it was ready, and no traceback."""
    faults = lambda: {name: n for name, n in shared_server.metrics().items() if "/v1" in name and 'status="5' in name}
    before = faults()
    yield shared_server
    until(lambda: is_idle(shared_server))
    assert faults() == before
    assert "Traceback" not in (home / "log").read_text()


@pytest.fixture
def client(server):
    from openai import OpenAI

    with OpenAI(base_url=server.url, api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture(scope="session")
def python(new_engine):
    return new_engine(**ENGINE)


def assert_says(choice, answer):
    assert (choice.message.content, choice.finish_reason) == (answer.text, answer.finish_reason)
    np.testing.assert_allclose([each.logprob for each in choice.logprobs.content], answer.logprobs, atol=1e-4)


def chat(client, messages, **extra):
    return client.chat.completions.create(messages=messages, logprobs=True, extra_body=extra, **GREEDY)


def text(words):
    return {"type": "text", "text": words}


def document(words=None, **keys):
    return {"type": "document"} | ({} if words is None else {"text": words}) | keys


@contextmanager
def neighbour(server):
    """Keeps a healthy stream running, and checks that it always says what it says alone."""
    body = {"messages": user("When?"), "documents": [FERRY], "temperature": 0, "ignore_eos": True, "max_tokens": 40}
    want, said, stop = server.call(CHAT, body)[1]["choices"][0]["message"]["content"], [], threading.Event()

    def listen():
        while not stop.is_set() or not said:
            said.append(None)
            with server.open(CHAT, body | {"stream": True}) as response:
                said[-1] = "".join(each["choices"][0]["delta"]["content"] for each in events(response))

    (thread := threading.Thread(target=listen)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    assert want and set(said) == {want}
