"""Removed stays removed, an id means one passage, what returned is stored, and what can be derived heals itself."""

import errno
import json
import os
import stat

import numpy as np
import pytest

from jblend import JblendError, Prompt, Sampling
from jblend.store import upkeep
from jblend.store.documents import Documents, record_name
from jblend.store.folder import Folder
from tests.store.test_folder import held, sample
from tests.store.world import chunk_files

SECRET = "The code is 4711."


@pytest.fixture
def indexed(new_engine, tmp_path):
    """Returns an engine over a store of these documents, by id."""

    def index(texts, **options):
        (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"id": id, "text": texts[id]}) for id in texts))
        new_engine(store=tmp_path / "s").index(tmp_path / "rows.jsonl", digests=False, **options)
        return new_engine(store=tmp_path / "s", host_cache_bytes="1MB")

    return index


@pytest.mark.parametrize(("document", "salt"), [({"id": "secret"}, ""), ({"id": "secret"}, "new"), (SECRET, "")])
def test_a_request_that_was_waiting_does_not_write_a_removed_document_back(indexed, tmp_path, document, salt):
    engine = indexed({"secret": SECRET})
    handle = engine.submit(Prompt(documents=[document], question="?", cache_salt=salt), Sampling(2))
    engine.flush()
    upkeep.remove(Folder.open_existing(str(tmp_path / "s")), ["secret"])
    engine.run()
    engine.flush()
    engine.step()
    assert handle.completion.usage.encoded and not chunk_files(tmp_path / "s")
    assert (engine.stats.chunk_cache_bytes, engine.stats.host_cache_bytes, list(engine.passages())) == (0, 0, [])
    engine.add_documents([SECRET])  # which is asked for after the removal
    assert len(chunk_files(tmp_path / "s")) == 1


def test_a_removal_in_the_middle_of_a_write_wins(indexed, tmp_path, monkeypatch):
    engine, put = indexed({"secret": SECRET}), Folder.put
    chunk_files(tmp_path / "s")[0].unlink()
    monkeypatch.setattr(
        Folder, "put", lambda self, *given, **more: (upkeep.remove(self, ["secret"]), put(self, *given, **more))[1]
    )
    engine.add_documents([{"id": "secret"}])
    assert not chunk_files(tmp_path / "s")


def test_each_passage_has_an_id_of_its_own_that_gives_its_text(indexed, caplog):
    texts = {"faq": "The ferry leaves.\n\nThe bakery opens.", "faq#2": "Dogs ride free.", "faq#02": "Cats pay."}
    engine = indexed(texts, chunk_tokens=20)
    passages = dict(engine.passages())
    assert sorted(passages) == ["faq#002", "faq#02", "faq#1", "faq#2"] and "'faq#2' is a document" in caplog.text
    for id, text in passages.items():
        assert engine.detokenize(engine.tokenize(Prompt(documents=[{"id": id}], question="")).chunks[0]).strip() == text
    engine.remove_documents(["faq#2"])
    assert dict(engine.passages()) == {id: text for id, text in passages.items() if id != "faq#2"}
    with pytest.raises(JblendError, match="has no document 'faq#2'"):
        engine.tokenize(Prompt(documents=[{"id": "faq#2"}], question=""))


def test_kv_whose_key_reaches_the_record_after_a_removal_goes_too_and_a_full_disk_stops_no_removal(
    tmp_path, monkeypatch
):
    folder, note_removed = Folder.open(str(tmp_path)), Folder.note_removed
    (records := Documents(folder)).put("a", "source", ["text"], [sample(0)[0]])
    folder.put(*sample(0)), folder.put(*sample(1))

    def unless_full(self, keys):
        if len(held(folder)) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        note_removed(self, keys)

    monkeypatch.setattr(Folder, "note_removed", unless_full)
    upkeep.remove(folder, ["a"])
    records.link("a", [sample(1)[0]])
    assert held(folder) == [] == list(records)


def test_a_record_is_parsed_once_for_many_passages_and_again_when_it_changes(indexed, tmp_path, monkeypatch):
    engine, reads, read = indexed({"book": "One sentence here.\n\n" * 3}, chunk_tokens=21), [], Documents.read_record
    monkeypatch.setattr(Documents, "read_record", lambda self, name: reads.append(name) or read(self, name))
    engine.tokenize(Prompt(documents=[{"id": "book#2"}] * 5, question=""))
    assert len(reads) == 1
    indexed({"book": "Changed."})
    assert engine.input_processor.find_indexed("book").texts == ("Changed.",)


def test_a_prompt_is_refused_before_all_its_ids_are_looked_up(indexed, monkeypatch):
    engine, names, resolve = indexed({"book": "One sentence here.\n\n" * 100}, chunk_tokens=21), [], Documents.resolve
    monkeypatch.setattr(Documents, "resolve", lambda self, name: names.append(name) or resolve(self, name))
    with pytest.raises(JblendError, match="characters, far over"):
        engine.generate(Prompt(documents=[{"id": "book"}] * 256, question="?"))
    assert len(names) <= 3


def test_a_retry_after_a_full_disk_stores_and_so_does_one_after_an_eviction(new_engine, tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    engine = new_engine(store=tmp_path)
    with monkeypatch.context() as patch, pytest.raises(JblendError, match="No space left"):
        patch.setattr(Folder, "put", full)
        engine.add_documents([SECRET])
    for _ in range(2):
        engine.add_documents([SECRET])
        (file,) = chunk_files(tmp_path)
        file.unlink()
    assert engine.stats.chunk_misses == 1


def test_a_damaged_record_costs_only_its_own_passages(indexed, tmp_path, caplog):
    engine = indexed({"a": "One.", "b": "Two."})
    (tmp_path / "s" / record_name("a")).write_text("{")
    assert list(engine.passages()) == [("b", "Two.")] and "is damaged" in caplog.text


@pytest.mark.parametrize("by_gc", [False, True])
def test_no_flipped_bit_of_the_catalog_fails_a_write_or_gc_or_breaks_the_quota(tmp_path, by_gc):
    size, catalog = len(sample(0)[1]), tmp_path / "catalog-1.sqlite"
    folder = Folder.open(str(tmp_path), limit=3 * size)
    for number in range(3):
        folder.put(*sample(number))
    good = catalog.read_bytes()
    random = np.random.default_rng(int(by_gc))
    for at in [*range(16, 32), *random.choice(np.flatnonzero(np.frombuffer(good, np.uint8)), 150)]:
        catalog.write_bytes(good[:at] + bytes([good[at] ^ 1 << random.integers(8)]) + good[at + 1 :])
        folder = Folder.open(str(tmp_path))
        if by_gc:
            upkeep.collect_garbage(folder, unlisted=False)
            assert held(folder) == [0, 1, 2]
        else:
            folder.put(*sample(3))
            assert len(held(folder)) == 3 and 3 in held(folder)
            folder.put(*sample(0)), folder.put(*sample(1)), folder.put(*sample(2))


@pytest.mark.parametrize(("root_mode", "want"), [(0o770, 0o060), (0o777, 0o066), (0o755, 0)])
def test_whoever_can_write_to_the_root_can_write_to_all_in_it(tmp_path, root_mode, want):
    tmp_path.chmod(root_mode)
    umask = os.umask(0o077)
    try:
        folder = Folder.open(str(tmp_path))
        folder.put(*sample(0))
        Documents(folder).put("a", "source", ["text"], [])
    finally:
        os.umask(umask)
    assert {stat.S_IMODE(path.stat().st_mode) & 0o066 for path in tmp_path.rglob("*") if path.name != "lock"} == {want}
