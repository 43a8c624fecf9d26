"""The examples for LangChain and LlamaIndex, as programs, against a real server that detects documents."""

import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from jblend import Engine
from scripts.benchmarks.server_process import launched
from tests import tiny
from tests.server.conftest import is_idle, until
from tests.store.world import sentences

pytestmark = pytest.mark.xdist_group("frameworks")
EXAMPLES = Path(__file__).parents[2] / "examples"
# LangChain's splitter cuts this at its paragraphs, and LlamaIndex's leaves it whole. Neither cuts where jblend does.
PARAGRAPHS = [" ".join(sentences(seed, 40))[:550].strip() for seed in range(2)]
ARTICLE = f"{PARAGRAPHS[0]}\n\nZeppelins. {PARAGRAPHS[1]}"
# Runs a script, and ends it before it can look up or reach anything but the server's port.
ONLY_THE_SERVER = """
import os, runpy, sys
_, port, *sys.argv = sys.argv
def check(event, arguments):
    address = arguments[1] if event == "socket.connect" else arguments[:2]
    if event in ("socket.connect", "socket.getaddrinfo") and address != ("127.0.0.1", int(port)):
        print("it tried to reach", address, file=sys.stderr, flush=True)
        os._exit(1)
sys.addaudithook(check)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture(scope="module")
def articles(tmp_path_factory):
    folder = tmp_path_factory.mktemp("articles")
    (folder / "airships.txt").write_text(ARTICLE)
    (folder / "other.md").write_text("Nothing of note.")
    return folder


@pytest.fixture(scope="module")
def detecting_server(articles, tmp_path_factory):
    """The frameworks' own templates are longer than the usual tiny model's context."""
    model = tiny.save(tmp_path_factory.mktemp("long"), max_position_embeddings=2048)
    store = tmp_path_factory.mktemp("store")
    Engine.from_pretrained(model, store=store).index(articles, digests=False)
    with launched(model, "--store", store, "--detect-documents", "--no-warmup") as server:
        server.wait_until_ready()
        yield server


@pytest.mark.parametrize(
    ("script", "retrieved"),
    [("langchain_rag.py", ARTICLE.split("\n\n")[1]), ("llamaindex_rag.py", ARTICLE)],
    ids=["LangChain", "LlamaIndex"],
)
def test_an_example_reuses_what_it_retrieves_and_encodes_nothing(script, retrieved, articles, detecting_server):
    server = detecting_server
    model = server.call("/v1/models")[1]["data"][0]["id"]
    options = ["--base-url", server.url, "--model", model, "--top=1", "--max-tokens=1"]
    command = [sys.executable, "-c", ONLY_THE_SERVER, str(urlsplit(server.url).port), EXAMPLES / script]
    before = server.metrics()
    done = subprocess.run([*command, articles, "Zeppelins?", *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith("from airships.txt\n")

    until(lambda: is_idle(server))
    added = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    assert (added["completed_total"], added["encoded_tokens_total"]) == (1, 0)
    assert 0.85 <= added["placed_tokens_total"] / len(retrieved) <= 1.01  # the tiny model has one token a byte
    assert added["prompt_tokens_cached_total"] > 0.7 * len(retrieved)
