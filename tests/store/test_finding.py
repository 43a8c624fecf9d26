"""Linked encoding, finding and registering, through an engine. The tiny tokenizer has one token a byte."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from jblend import JblendError, Prompt, Sampling, errors, selectors
from jblend.engine import registry
from jblend.engine.indexing import recording
from jblend.store import upkeep
from jblend.store.documents import Documents, record_name
from jblend.store.filesystem import FileSystem
from jblend.store.folder import Folder
from jblend.store.text_index import TextIndex
from tests.store.world import chunk_files, sentences

pytestmark = pytest.mark.xdist_group("finding")
BOOK, OTHER = " ".join(sentences(1, 9)), " ".join(sentences(2, 5))
NOTE, MEMO = "The code of the north gate is 4711.", "Our ferry leaves the island at noon."


@pytest.fixture
def store(tmp_path):
    return tmp_path / "s"


@pytest.fixture
def index(new_engine, store, tmp_path):
    """Indexes documents by id, as another process would."""
    indexer = new_engine(store=store)

    def run(texts, **options):
        (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"id": id, "text": texts[id]}) for id in texts))
        return indexer.index(tmp_path / "rows.jsonl", **{"digests": False, "chunk_tokens": 80} | options)

    return run


def found_in(engine, text, salt=""):
    ids = engine.input_processor.tokenizer.plain(text)
    return [engine.detokenize(ids[start:stop]) for start, stop, _ in engine.input_processor.corpus.find(ids, salt)]


def encoded_for(engine, *documents, question="?", salt=""):
    return engine.generate(Prompt(documents=documents, question=question, cache_salt=salt), Sampling(1)).usage.encoded


def holders(store, engine, text):
    """Return the files that have a text, as characters or as token ids."""
    ids = engine.input_processor.tokenizer.plain(text)
    forms = [text.encode(), *(np.array(ids, dtype).tobytes() for dtype in ("<u2", "<u4"))]
    return [path for path in store.rglob("*") if path.is_file() and any(form in path.read_bytes() for form in forms)]


def register(engine, salt, **texts):
    requests = engine.registry.register(engine.input_processor, list(texts.items()), None, salt)
    engine.run_requests(requests)
    engine.flush()
    return requests


def text_of(engine, id, salt):
    return engine.input_processor.find_indexed(id, salt).texts


def test_a_span_across_chunks_is_found_as_slices_whose_kv_is_stored(index, new_engine, store):
    index({"book": BOOK, "note": NOTE}, link_tokens=100)
    engine = new_engine(store=store, detect_documents=True)
    passages = dict(engine.passages())
    span = BOOK[11 : len(passages["book#1"]) + 41]
    assert found_in(engine, f"[1] {span}\n[2] {NOTE[:20]}") == [passages["book#1"][11:], passages["book#2"][:40]]
    usage = engine.generate(Prompt(question=f"[1] {span}\nWhy?"), Sampling(1)).usage
    assert (usage.encoded, usage.reused + usage.recomputed) == (0, len(span) - 1)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda _: found_in(engine, NOTE), range(20))) == [[NOTE]] * 20


@pytest.mark.parametrize("link_tokens", [30, 100, None])
def test_a_chunk_has_the_same_link_by_id_by_number_by_text_and_when_found(index, new_engine, store, link_tokens):
    dry = index({"book": BOOK}, link_tokens=link_tokens, dry_run=True)
    assert not store.exists()
    done = index({"book": BOOK}, link_tokens=link_tokens)
    assert dry.tokens == done.tokens and index({"book": BOOK}, dry_run=True).encoded == 0
    engine = new_engine(store=store)
    corpus, plain = engine.input_processor.corpus, engine.input_processor.tokenizer.plain
    passages, earlier, window = dict(engine.passages()), "", link_tokens or recording.DEFAULT_LINK_TOKENS
    assert len(passages) > 2
    for (id, text), of_whole in zip(passages.items(), corpus.resolve("book", "").sources, strict=True):
        ids = plain(text + "\n\n")
        sources = [of_whole, corpus.resolve(id, "").sources[0], corpus.source_of(ids, "")]
        sources += [found.source for found in corpus.find(ids, "")]
        assert {(source.ids, source.context) for source in sources} == {(ids, plain(earlier[-window:]))}
        earlier += text + "\n\n"
    engine.add_documents([{"id": "book"}, {"id": "book#2"}, *passages.values()])
    assert engine.stats.encoded_tokens == 0 and len(chunk_files(store)) == len(passages)
    engine.remove_documents(["book"])
    assert not chunk_files(store)


def test_linked_chunks_in_order_have_the_kv_of_the_whole_document(index, new_engine, store):
    index({"other": OTHER})
    engine, nothing = new_engine(store=store), selectors.Random(0)
    linked = engine.inspect(Prompt(documents=[{"id": "other"}], question="?"), nothing)
    prompt = engine.tokenize(Prompt(documents=[{"id": "other"}], question="?"))
    whole = engine.inspect(Prompt.from_ids(prompt.prefix, [sum(prompt.chunks, ())], prompt.question), nothing)
    assert len(prompt.chunks) > 1
    np.testing.assert_allclose(linked.kv.values, whole.kv.values, atol=1e-3)


def test_a_document_keeps_its_link_and_a_store_its_default(index, store):
    link_of = lambda id: Documents(Folder.open(str(store))).get(id).link_tokens
    chunks = index({"book": BOOK}, link_tokens=0).chunks
    index({"other": OTHER})
    versions = [json.loads(path.read_text())["version"] for path in store.rglob("*.json")]
    assert link_of("other") == 0 and versions == [1, 1, 1]
    assert index({"book": BOOK}, link_tokens=40).encoded == chunks - 1  # the first has no context
    assert index({"book": BOOK, "other": OTHER}).encoded == 0
    index({"new": OTHER + " More."})
    assert [link_of(id) for id in ("book", "other", "new")] == [40, 0, 40]
    with pytest.raises(JblendError, match="link_tokens must be at most 1,024"):
        index({"book": BOOK}, link_tokens=1025)


def test_an_unlinked_store_costs_text_no_io_and_starting_reads_no_index(index, new_engine, store, monkeypatch):
    index({"book": BOOK}, link_tokens=0)
    names, path = [], FileSystem.path
    monkeypatch.setattr(FileSystem, "path", lambda self, name: names.append(name) or path(self, name))
    new_engine(store=store, detect_documents=True)
    engine = new_engine(store=store)
    key = engine.input_processor.model_key.hex()
    assert set(names) == {"jblend-store.json", "lock", "encoders", f"encoders/{key[:2]}/{key}.json"}
    names.clear()
    engine.input_processor.make_request(Prompt(documents=[BOOK[:50]], question="?"))
    assert names == []


def test_a_store_without_an_index_says_so_and_gets_one_with_nothing_encoded(index, new_engine, store, caplog):
    index({"book": BOOK, "note": NOTE}, link_tokens=0)
    shutil.rmtree(store / "index")  # the rest is all in version 1
    engine = new_engine(store=store, detect_documents=True)
    assert found_in(engine, NOTE) == found_in(engine, NOTE) == [] and caplog.text.count("has no index") == 1
    assert index({"book": BOOK, "note": NOTE}).encoded == 0
    assert found_in(new_engine(store=store), NOTE) == [NOTE]


def test_the_released_stores_stay_unlinked(new_engine, tmp_path):
    store = shutil.copytree(Path(__file__).parent / "v1/float32", tmp_path / "v1")
    (tmp_path / "book.txt").write_text(BOOK)
    assert new_engine(store=store).index(tmp_path / "book.txt", digests=False, chunk_tokens=80).chunks > 1
    assert {json.loads(path.read_text())["version"] for path in store.rglob("*.json")} == {1}


def test_a_running_engine_follows_what_another_adds_replaces_and_removes(index, new_engine, store, monkeypatch):
    engine, ahead = new_engine(store=store), [0]
    monkeypatch.setattr("jblend.store.watching.monotonic", lambda: time.monotonic() + ahead[0])

    def found_two_seconds_later():
        ahead[0] += 2
        return found_in(engine, f"{NOTE} | {MEMO}")

    assert found_two_seconds_later() == []
    index({"a": NOTE})
    assert found_two_seconds_later() == [NOTE]
    index({"a": MEMO})
    assert found_two_seconds_later() == [MEMO]
    upkeep.remove(Folder.open(str(store)), ["a"])
    assert found_two_seconds_later() == []


def test_rm_leaves_nothing_under_any_salt_or_model(index, new_engine, store):
    index({"note": NOTE, "memo": MEMO})
    index({"note": NOTE}, cache_salt="x")
    other = new_engine(store=store, detect_documents=True, preamble=(40, 41))
    assert found_in(other, NOTE + MEMO, "x") == [NOTE] and found_in(other, NOTE, "y") == []
    assert encoded_for(other, question=f"Is '{NOTE[3:]}' true?") > 0
    other.flush()
    (segment,) = [path for path in holders(store, other, MEMO) if "index" in path.parts]
    for path in (segment, store / record_name("note")):
        shutil.copy(path, f"{path}.{'0' * 16}.partial")  # as a killed writer leaves it
    assert len(holders(store, other, NOTE)) == 8  # the record, three of KV, two segments and those copies
    upkeep.remove(Folder.open(str(store)), ["note"])
    assert holders(store, other, NOTE) == [] and found_in(new_engine(store=store), MEMO) == [MEMO]


def test_a_removal_between_a_record_and_its_entry_wins(index, new_engine, store, monkeypatch):
    add = TextIndex.add
    remove = lambda: upkeep.remove(Folder.open(str(store)), ["note"])
    monkeypatch.setattr(TextIndex, "add", lambda self, entries: (remove(), add(self, entries)))
    index({"note": NOTE, "memo": MEMO})
    assert found_in(new_engine(store=store), NOTE + MEMO) == [MEMO]


def test_the_commands_know_the_index_and_the_salts(jblend, index, new_engine, store):
    index({"note": NOTE, "memo": MEMO})
    engine = new_engine(store=store)
    register(engine, "x", own=OTHER)
    stats = json.loads(jblend("store", "stats", store, "--json")[1])
    assert (stats["documents"], stats["registered"], stats["link_tokens"]) == (2, 1, recording.DEFAULT_LINK_TOKENS)
    assert stats["index_bytes"] == sum(path.stat().st_size for path in store.glob("index/*/*"))
    (store / record_name("note")).unlink()
    assert not jblend("store", "gc", store, "--unlisted")[0] and not holders(store, engine, NOTE)
    fresh = new_engine(store=store, detect_documents=True)
    assert found_in(fresh, MEMO) and found_in(fresh, OTHER, "x") and encoded_for(fresh, {"id": "own"}, salt="x") == 0
    assert jblend("store", "ls", store, "--cache-salt", "x")[1].endswith("\town\n")
    assert not jblend("store", "rm", store, "own", "--cache-salt", "x")[0] and not holders(store, engine, OTHER[:40])

    (segment,) = store.glob("index/*/*")
    segment.write_bytes(segment.read_bytes()[:-1])
    assert encoded_for(new_engine(store=store, detect_documents=True), question=MEMO) == 0
    assert segment.name in jblend("store", "verify", store)[1]
    assert not jblend("store", "verify", store, "--fix")[0] and not segment.exists()


@pytest.mark.parametrize("where", ["folder", "url", "memory"])
def test_each_salt_has_its_own_documents_over_the_operators(where, new_engine, store, remote):
    engine = new_engine(store={"folder": store, "url": remote[0], "memory": None}[where])
    register(engine, "", a=NOTE, b="Shared.")
    requests = register(engine, "x", a=BOOK)
    register(engine, "y", a=MEMO)
    assert len(requests) == 2 and requests[1].chunks[0].context
    assert [text_of(engine, "a", salt) for salt in ("", "y", "z")] == [(NOTE,), (MEMO,), (NOTE,)]
    assert text_of(engine, "b", "x") == ("Shared.",) and BOOK.endswith(text_of(engine, "a#2", "x")[0])
    assert encoded_for(engine, {"id": "a#2"}, salt="x") == encoded_for(engine, MEMO, salt="y") == 0
    assert [found_in(engine, NOTE + MEMO, salt) for salt in ("", "x", "y")] == [[NOTE], [], [MEMO]]
    assert engine.registry.page("y") == ([("a", 1, len(MEMO))], False) and engine.registry.page("z") == ([], False)

    for id, salt in [("b", "x"), ("a", "z"), ("a#1", "x"), (requests[0].chunks[0].key.hex(), "")]:
        with pytest.raises(errors.UnknownDocument):
            engine.registry.remove(id, salt)
    engine.forget_chunks(engine.registry.remove("a", "y"))
    assert text_of(engine, "a", "y") == (NOTE,) and found_in(engine, MEMO, "y") == []
    assert not holders(store, engine, MEMO) and encoded_for(engine, MEMO, salt="y") > 0
    register(engine, "x", a=MEMO)
    assert found_in(engine, BOOK + MEMO, "x") == [MEMO] and text_of(engine, "a", "") == (NOTE,)


@pytest.mark.parametrize("salt", ["", "x"])
def test_pages_list_each_document_once_though_some_are_removed_meanwhile(new_engine, store, salt):
    engine, ids = new_engine(store=store), [f"doc {number}" for number in range(7)]
    post = lambda id: engine.registry.register(engine.input_processor, [(id, f"{id}: {NOTE}")], None, salt)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(post, ids))
    assert len(found_in(engine, "|".join(f"{id}: {NOTE}" for id in ids), salt)) == 7
    listed, has_more = [], True
    while has_more:
        documents, has_more = engine.registry.page(salt, listed[-1] if listed else None, 3)
        listed += [document.id for document in documents]
        engine.registry.remove(listed[-1], salt)
    assert sorted(listed) == ids


def test_memory_forgets_the_oldest_documents(new_engine, monkeypatch):
    monkeypatch.setattr(registry, "MAX_MEMORY_CHARACTERS", 85)
    engine = new_engine()
    register(engine, "x", a=NOTE, b=MEMO)
    register(engine, "y", c=OTHER[:30])
    assert [document.id for document in engine.registry.page("x").documents] == ["b"]
    assert found_in(engine, NOTE + MEMO, "x") == [MEMO]


def test_bad_documents_record_nothing_and_a_failing_store_is_told_apart(new_engine, remote):
    def fail(path):
        raise PermissionError("it is read-only")

    engine = new_engine(store=remote[0])
    for document, message in [
        (("", NOTE), "its id must be"),
        (("i" * 1001, NOTE), "its id must be"),
        (("b", " \n"), "its text is blank"),
        (("b", "\ud800"), "its text is not valid Unicode"),
        (("a", MEMO), "an earlier document"),
    ]:
        with pytest.raises(JblendError, match=f"document 1: {message}"):
            engine.registry.register(engine.input_processor, [("a", NOTE), document], None, "x")
    with pytest.raises(JblendError, match="limit must be at most"):
        engine.registry.page("x", limit=1001)
    assert engine.registry.page("x") == ([], False)
    remote[1](before_write=fail)
    with pytest.raises(errors.StoreUnavailable, match="read-only"):
        register(engine, "x", a=NOTE)


def test_a_prompt_is_searched_once_and_its_question_span_steers_what_is_found(index, new_engine, store):
    index({"book": BOOK})
    engine = new_engine(store=store, detect_documents=True)
    quoted = [
        {"role": role, "content": BOOK[:60] if role == "assistant" else "?"} for role in ("user", "assistant", "user")
    ]
    assert engine.tokenize(engine.tokenize(Prompt.from_messages(quoted))).chunks == ()
    tokens = engine.tokenize(Prompt(question=f" {BOOK[:60]} Who? Where?", question_span=(62, 4)))
    assert tokens.chunks and engine.detokenize([tokens.ids[at] for at in tokens.question_positions]) == "Who?"


def test_a_document_that_is_found_just_after_its_removal_does_not_come_back(index, new_engine, store):
    index({"book": BOOK})
    engine = new_engine(store=store, detect_documents=True, chunk_cache_bytes=0)
    found = engine.tokenize(Prompt(question=BOOK[:60]))
    assert engine.generate(found, Sampling(1)).usage.reused
    engine.flush()
    upkeep.remove(Folder.open_existing(str(store)), ["book"])
    assert engine.generate(found, Sampling(1)).usage.encoded  # as if the index in memory were a moment old
    engine.flush()
    assert not chunk_files(store)
