"""From files to answers by id, in Python and on the command line."""

import json
import os
import runpy
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jblend import JblendError, Prompt, selectors
from jblend.engine.indexing import sources
from jblend.engine.indexing.columns import Columns
from jblend.store import upkeep
from jblend.store.folder import Folder
from jblend.text.splitting import split
from tests import tiny
from tests.store.world import FEW, assert_same, chunk_files, sentences

pytestmark = pytest.mark.xdist_group("indexing")
ROOT, QCFUSE = Path(__file__).parents[2], selectors.QCFuse(0.3)
SET = [part for name, value in tiny.SETTINGS.items() for part in ("--set", f"{name}={json.dumps(value)}")]
ROWS = [("a", 'Café; "open",\nat six.'), ("7", "Shut.")]
CSV = 'id,text\na,"Café; ""open"",\nat six."\n7,Shut.\n'
LINES = "".join(json.dumps({"id": id, "text": text}, ensure_ascii=False) + "\n" for id, text in ROWS)


@pytest.fixture
def corpus(tmp_path):
    (root := tmp_path / "corpus").mkdir()
    (root / "deep").mkdir()
    (root / "long.txt").write_text(" ".join(sentences(0, 12)))
    (root / "deep/notes.md").write_text("# Ferries\n\nThe ferry leaves at noon.")
    (root / "copy.txt").write_text("Shut.")
    (root / "rows.csv").write_text(CSV, "utf-8")
    (root / "picture.png").write_bytes(b"\x89PNG")
    return root


def read(path, data, **columns):
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    found = sources.read_documents(sources.find_files(path, None)[0], Columns(**columns))
    return [str(each) if isinstance(each, JblendError) else each[:2] for each in found]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them_give_the_same_documents(encoding, end, tmp_path):
    semicolons = 'sep=;\n Doc ID ;CONTENT;\n\na;"Café; ""open"",\nat six.";\n;;\n7;Shut.;'
    tabs, spaced = CSV.replace("id,", "ID\t").replace("a,", "a\t").replace("7,", "7\t"), LINES.replace("}\n", "}\n\n")
    for name, text in [
        ("a.csv", CSV),
        ("a.CSV", semicolons),
        ("a.tsv", tabs),
        ("a.jsonl", spaced.replace("text", "Body")),
    ]:
        assert read(tmp_path / name, text.replace("\n", end).encode(encoding)) == ROWS
    assert read(tmp_path / "a.txt", "\nOne. \n\n\n\nTwo.\n".replace("\n", end).encode(encoding)) == [
        ("a.txt", "One.\n\nTwo.")
    ]


@pytest.mark.parametrize(
    ("name", "data", "message", "kept"),
    [
        ("a.csv", "key,words\n1,x", "no column 'text', only 'key', 'words'", 0),
        ("a.csv", "text,Text\nx,y", "two columns", 0),
        ("a.csv", "id,text\n1,x, y\n2,z", "line 2: it has 3 fields", 1),
        ("a.csv", 'id,text\n1,x\n2,"y\n3,z', "line 3: its quotes are not valid", 2),
        ("a.csv", CSV.encode("cp1252"), "line 2: it is not Unicode", 1),
        ("a.jsonl", '{"text": 5}\n{"text": "x"}', "line 1: 'text' must be a string", 1),
        ("a.jsonl", '{"text": "x"}\n{"text', "line 2: it is not valid JSON", 1),
        ("a.json", '[{"text": "x"}, "y"]', "row 2: it is not a JSON object", 1),
        ("a.txt", "%PDF-1.4", "not a text file", 0),
    ],
)
def test_a_bad_file_or_row_is_named_and_costs_no_other(name, data, message, kept, tmp_path):
    found = read(tmp_path / name, data)
    assert [message in each and name in each for each in found if isinstance(each, str)] == [True]
    assert len(found) == kept + 1


def test_columns_can_be_named_and_a_title_leads_its_text(tmp_path):
    assert read(tmp_path / "a.csv", "Key,Words,Title\n1,x,T\n,y,", text="words", id="KEY") == [
        ("1", "T\nx"),
        ("a.csv:2", "y"),
    ]


@given(st.integers(0, 1000), st.integers(50, 200), st.sampled_from([40, 72, 10**6]), st.booleans())
def test_cuts_fall_at_sentence_ends_even_in_wrapped_text(seed, most, width, markdown):
    import textwrap

    text = "\n\n".join(textwrap.fill("É " + " ".join(sentences(seed + at, 1 + 4 * at)), width) for at in range(3))
    chunks = split(text, most, len, markdown)
    assert " ".join(chunks).split() == text.split() and all(each in text for each in chunks)
    assert all(len(each) <= most and each.endswith(".") for each in chunks)


def test_index_then_ask_by_id_then_remove(new_engine, engine, corpus, tmp_path, monkeypatch):
    indexer, store = new_engine(store=tmp_path / "s"), tmp_path / "s"
    guess = indexer.index(corpus, chunk_tokens=64, link_tokens=0, dry_run=True)
    assert not store.exists()
    done = indexer.index(corpus, chunk_tokens=64, link_tokens=0)
    assert (done.documents, done.duplicates, done.encoded, done.tokens) == (5, 1, len(chunk_files(store)), guess.tokens)
    assert done.bytes == sum(path.stat().st_size for path in chunk_files(store)) == pytest.approx(guess.bytes, rel=0.2)
    assert (indexer.index(corpus, chunk_tokens=64).done, indexer.stats.store_writes) == (done.encoded, done.encoded)

    other, passages = new_engine(store=store, host_cache_bytes="1MB"), dict(indexer.passages())
    texts = [passages["long.txt#2"], "Inline.", ROWS[0][1], "Shut."]
    got = other.generate(
        Prompt(documents=[{"id": "long.txt#2"}, "Inline.", {"id": "a"}, {"id": 7}], question="?"), FEW, QCFUSE
    )
    assert_same(got, engine.generate(Prompt(documents=texts, question="?"), FEW, QCFUSE))
    assert got.usage.encoded == len("Inline.\n\n")
    whole = other.tokenize(Prompt(documents=[{"id": "long.txt"}], question="?")).chunks
    assert len(whole) > 3 and max(map(len, whole)) <= 64

    encoded = lambda *documents: other.generate(Prompt(documents=documents, question="?"), FEW).usage.encoded
    assert encoded({"id": "deep/notes.md"}) == 0
    with pytest.raises(JblendError, match="no document 'b'"):
        other.remove_documents(["a", "b"])
    other.remove_documents(["a", "7"])
    assert (encoded(ROWS[0][1]) > 0, encoded({"id": "copy.txt"})) == (True, 0)
    for id in ("a", "long.txt#99"):
        with pytest.raises(JblendError, match=r"no document|has only"):
            encoded({"id": id})
    monkeypatch.setattr("jblend.store.tiers.REMOVAL_POLL_SECONDS", 0)
    indexer.remove_documents(["deep/notes.md"])  # as another process would
    for _ in range(3):
        other.step(), other.flush()
    assert encoded(passages["deep/notes.md"]) > 0


def test_shards_make_one_store_and_digests_can_come_later(new_engine, corpus, remote):
    engine = new_engine(store=remote[0])
    parts = [engine.index(corpus, digests=False, shard=f"{at}/3", chunk_tokens=64) for at in (1, 2, 3)]
    assert sum(each.documents for each in parts) == 5 > max(each.documents for each in parts)
    assert engine.index(corpus, digests=False, chunk_tokens=64).encoded == 0
    before = engine.stats.encoded_tokens
    assert engine.index(corpus, chunk_tokens=64).encoded > 5 and engine.stats.encoded_tokens == before
    (corpus / "copy.txt").write_text("Open.")
    done = engine.index(corpus, chunk_tokens=64)
    assert (done.replaced, done.encoded, dict(engine.passages())["copy.txt"]) == (1, 1, "Open.")


def test_the_commands(jblend, folder, corpus, tmp_path):
    store, model = tmp_path / "s", ("-m", folder, *SET)
    (corpus / "twice.jsonl").write_text('{"id": "a", "text": "Another."}\n{"id": "\\u001b[2J", "text": "Odd."}')
    status, out, err = jblend("index", corpus, "--store", store, "--store-dtype", "int8", "--limit", "1MB", *model)
    assert "left out" in status and "documents: 6" in out and "line 1: an earlier document" in err
    asked = jblend("ask", "-q", "?", "--id", "a", "--store", store, "--json", "--max-tokens", 2, *model)[1]
    assert json.loads(asked)["usage"]["encoded"] == 0
    stats = lambda: json.loads(jblend("store", "stats", store, "--json")[1])
    assert (stats()["documents"], stats()["limit"], stats()["dtype"]) == (6, 10**6, "int8")
    listed, count = jblend("store", "ls", store)[1], stats()["chunks"]
    assert "1\t1\tdeep/notes.md\n" in listed and "\x1b" not in listed
    assert not jblend("store", "rm", store, "deep/notes.md")[0] and stats()["chunks"] == count - 1
    assert not jblend("store", "verify", store)[0]
    for path in (chunk_files(store)[0], next(store.glob("documents/*/*.json"))):
        path.write_bytes(path.read_bytes()[:-3] + b'!"}')
    assert "2 of" in jblend("store", "verify", store)[0]
    assert not jblend("store", "verify", store, "--fix")[0] and not jblend("store", "verify", store)[0]
    assert not jblend("store", "gc", store, "--unlisted")[0]
    limit = stats()["bytes"] - 1
    assert not jblend("store", "gc", store, "--limit", limit)[0] and 0 < stats()["bytes"] <= stats()["limit"] == limit
    assert "is not a store" in jblend("store", "ls", corpus)[0]
    assert "cannot read" in jblend("index", tmp_path / "absent", "--store", store)[0]


def test_a_killed_indexer_resumes_and_a_request_is_written_through_at_exit(new_engine, engine, folder, tmp_path):
    kills, random = int(os.environ.get("JBLEND_KILLS", 1)), np.random.default_rng(0)
    store, texts = tmp_path / "s", [" ".join(sentences(seed, 2)) for seed in range(60 * kills)]
    (corpus := tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"text": each}) for each in texts))
    run = {"cwd": ROOT, "env": os.environ | {"PYTHONHASHSEED": "7"}, "stderr": subprocess.DEVNULL}
    command = [sys.executable, "-m", "jblend", "index", corpus, "--store", store, "-m", folder, *SET]
    for _ in range(kills):
        before, more = set(chunk_files(store)), random.integers(5, 20)
        with subprocess.Popen(command, **run) as process:
            while len(chunk_files(store)) < len(before) + more and process.poll() is None:
                time.sleep(0.002)
            time.sleep(random.uniform(0, 0.02))
            process.kill()
        assert before < set(chunk_files(store)) and not any(upkeep.verify(Folder.open_existing(str(store))))
    script = f"""
import os, time, jblend
sync, os.fsync = os.fsync, lambda file: time.sleep(0.5) or sync(file)
engine = jblend.Engine.from_pretrained({str(folder)!r}, store={str(store)!r}, **{tiny.SETTINGS})
engine.generate(jblend.Prompt(documents=["Late."], question="?"), jblend.Sampling(1))
"""
    finished = len(chunk_files(store))
    subprocess.run([sys.executable, "-c", script], check=True, **run)
    resumed = new_engine(store=store)
    done = resumed.index(corpus)
    assert finished >= 5 and (done.done, done.encoded) == (finished, len(texts) - finished)
    prompt = Prompt(documents=[*texts[:3], "Late."], question="?")
    got = resumed.generate(prompt, FEW)
    assert got.usage.encoded == 0
    assert_same(got, engine.generate(prompt, FEW))


def test_the_example_retrieves_and_answers(folder, tmp_path, monkeypatch, capsys):
    (tmp_path / "a.txt").write_text("The bakery opens at six.")
    (tmp_path / "b.txt").write_text("The ferry leaves at noon.")
    given = [tmp_path, "When is the ferry?", "--model", folder, "--store", tmp_path / "store", "--top", 1]
    monkeypatch.setattr(sys, "argv", ["search.py", *map(str, given)])
    runpy.run_path(str(ROOT / "examples/search.py"), run_name="__main__")
    assert "from b.txt; 0 tokens encoded" in capsys.readouterr().out
