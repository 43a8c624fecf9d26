"""The text index without a model: matches against brute force, and its files under damage, kills and races."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jblend.store import matching, text_index, upkeep, watching
from jblend.store.filesystem import FileSystem
from jblend.store.folder import Folder
from jblend.store.matching import MIN_MATCH_TOKENS, find_matches
from jblend.store.segment import IndexEntry, Segment
from jblend.store.watching import IndexWatcher

TOKENIZER = "0" * 32


def random_ids(seed, count=60):
    return tuple(np.random.default_rng(seed).integers(0, 70_000, count).tolist())


def entry(number, chunks=None, stamp=0, link_tokens=0):
    return IndexEntry.of_chunks(number.to_bytes(32), False, stamp, link_tokens, chunks or [random_ids(number)])


def watcher_of(url, deadline=10):
    return IndexWatcher(Folder.open(str(url)), TOKENIZER, deadline)


def indexed_numbers(url):
    segments = watcher_of(url).index("").read().segments.values()
    return sorted(int.from_bytes(key) for segment in segments for key in segment.stamp_by_key)


def brute_force(prompt, documents, link_tokens):
    """Take the longest run that the prompt's free tokens share with any chunk, again and again."""
    free, taken = np.array(prompt, np.int64), []
    while True:
        runs = []
        for number, chunks in enumerate(documents):
            for at, chunk in enumerate(chunks):
                lengths = np.zeros((len(free) + 1, len(chunk) + 1), int)  # of the run from each pair of offsets
                for start in reversed(range(len(free))):
                    lengths[start, :-1] = np.where(np.array(chunk) == free[start], lengths[start + 1, 1:] + 1, 0)
                start, offset = np.unravel_index(lengths.argmax(), lengths.shape)
                runs.append((-lengths.max(), start, number, at, offset))
        length, start, number, at, offset = min(runs)
        if -length < MIN_MATCH_TOKENS:
            return sorted(taken)
        earlier = sum(documents[number][:at], ())
        context = earlier[max(len(earlier) - link_tokens, 0) :]
        taken.append((start, start - length, documents[number][at], offset, context))
        free[start : start - length] = -1


def described(matches):
    return [
        (match.start, match.stop, tuple(match.chunk.ids.tolist()), match.offset, tuple(match.chunk.context.tolist()))
        for match in matches
    ]


@settings(max_examples=25, deadline=None)
@given(st.integers(0, 2**32), st.sampled_from([2, 5, 70_000]), st.sampled_from([0, 20, 500]), st.integers(1, 3))
def test_matches_are_those_of_brute_force_however_the_documents_are_divided(seed, vocabulary, link_tokens, files):
    random = np.random.default_rng(seed)
    noise = lambda most: tuple(random.integers(0, vocabulary, random.integers(most)).tolist())
    text = tuple(random.integers(0, vocabulary, 300).tolist())

    def excerpt(most):
        start = random.integers(280)
        return text[start : start + random.integers(1, most)]

    documents = []
    for _ in range(4):  # they overlap, so most text is in several
        ids = excerpt(200) + noise(30)
        cuts = sorted({0, len(ids), *random.integers(0, len(ids), 2).tolist()})
        documents.append([ids[start:stop] for start, stop in pairwise(cuts)])
    prompt = sum((noise(5) + excerpt(120) for _ in range(4)), ())
    entries = [entry(number, chunks, link_tokens=link_tokens) for number, chunks in enumerate(documents)]
    segments = [Segment.parse(Segment.build(entries[at::files]).serialize("a"), "a") for at in reversed(range(files))]
    assert described(find_matches(prompt, segments)) == brute_force(prompt, documents, link_tokens)


def test_the_shortest_match_is_found_at_every_offset_and_a_shorter_one_never():
    chunk = random_ids(0, 70)
    segments = [Segment.build([entry(0, [chunk]), entry(1, [(1, 2)])]), Segment.build([entry(2, [(3,)])])]
    for offset in range(len(chunk) - MIN_MATCH_TOKENS + 1):
        span = chunk[offset : offset + MIN_MATCH_TOKENS]
        assert described(find_matches((7, *span), segments)) == [(1, 1 + len(span), chunk, offset, ())]
        assert find_matches((7, *span[1:], 7), segments) == []


def test_equal_hashes_make_no_match_of_unequal_ids(monkeypatch):
    for module in ("segment", "matching"):
        monkeypatch.setattr(f"jblend.store.{module}.hash_windows", lambda _, starts: np.zeros(len(starts), np.uint64))
    assert find_matches(random_ids(1), [Segment.build([entry(0)])]) == []


@pytest.mark.parametrize("period", [1, 2, 7, 40])
def test_text_that_only_repeats_is_covered_in_bounded_work(period, monkeypatch):
    text, extended, extend = random_ids(0, period) * (10_000 // period), [], matching._extend
    segments = [Segment.build(entry(100 * at + n, [text[:512]] * 3) for n in range(50)) for at in range(3)]
    monkeypatch.setattr(matching, "_extend", lambda *given: extended.append(1) or extend(*given))
    matches = find_matches(text, segments)
    assert all(
        chunk[offset:][: stop - start] == text[start:stop] for start, stop, chunk, offset, _ in described(matches)
    )
    assert all(one.stop <= other.start for one, other in pairwise(matches))
    assert sum(match.stop - match.start for match in matches) > 0.95 * len(text)
    assert len(extended) < 1000 and len(matches) < 50


def test_adding_merges_replaces_and_skips_what_is_there(tmp_path, monkeypatch):
    monkeypatch.setattr(text_index, "SEGMENT_TOKENS", 1000)
    index = watcher_of(tmp_path).index("")
    for number in range(40):
        index.add([entry(number)])
    names = set(index.read().segments)
    assert len(names) < 7 and max(len(segment.ids) for segment in index.read().segments.values()) <= 1000
    index.add([entry(3), entry(39)])
    assert set(index.read().segments) == names
    index.add([entry(3, [random_ids(99)], stamp=1)])
    segments = watcher_of(tmp_path).segments("")
    assert [len(find_matches(random_ids(seed), segments)) for seed in (2, 3, 99)] == [1, 0, 1]
    assert indexed_numbers(tmp_path) == list(range(40))


@pytest.mark.parametrize("is_url", [False, True])
def test_writers_at_once_lose_nothing(is_url, tmp_path, remote):
    url = remote[0] if is_url else tmp_path
    barrier = threading.Barrier(3)

    def write(first):
        index = watcher_of(url).index("")
        for number in range(first, 30, 3):
            barrier.wait(10)
            index.add([entry(number)])

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(write, range(3)))
    assert set(indexed_numbers(url)) == set(range(30))


def test_a_merge_at_a_url_does_not_bring_back_what_was_removed_meanwhile(remote):
    url, hook = remote
    index = watcher_of(url).index("")
    index.add([entry(0), entry(1)])

    def remove_first(path):
        hook(before_write=lambda path: None)
        watcher_of(url).index("").remove({entry(0).key})

    hook(before_write=remove_first)
    index.add([entry(2), entry(3)])
    assert indexed_numbers(url) == [1, 2, 3]


def test_a_kill_before_the_old_segment_goes_is_mended_by_the_next_run(tmp_path, monkeypatch):
    def killed(*_):
        raise KeyboardInterrupt

    index, changed = watcher_of(tmp_path).index(""), entry(0, [random_ids(9)], stamp=1)
    index.add([entry(0), entry(1)])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(FileSystem, "remove", killed)
        index.add([changed])
    assert indexed_numbers(tmp_path) == [0, 0, 1, 1]
    index.add([changed])
    assert indexed_numbers(tmp_path) == [0, 1] and not find_matches(random_ids(0), watcher_of(tmp_path).segments(""))


def test_no_damage_to_a_segment_gives_a_wrong_slice(tmp_path, caplog):
    chunks = [random_ids(0, 30), random_ids(1, 30)]
    watcher_of(tmp_path).index("").add([entry(0, chunks, link_tokens=9)])
    (path,) = tmp_path.glob("index/*/*")
    good, want = path.read_bytes(), brute_force(chunks[1], [chunks], 9)
    flipped = [good[:at] + bytes([good[at] ^ 1 << at % 8]) + good[at + 1 :] for at in range(0, len(good), 3)]
    misses = 0
    for data in [*flipped, b"", good[:5], good[:-1], good + b"\0"]:
        path.write_bytes(data)
        found = described(find_matches(chunks[1], watcher_of(tmp_path).segments("")))
        assert found in ([], want)
        misses += not found
    assert misses > 0.9 * len(flipped) and caplog.text.count("some documents are not found") == misses
    assert [fault.damaged for fault in upkeep.verify(Folder.open(str(tmp_path)))] == [True]
    watcher_of(tmp_path).index("").add([entry(0, chunks, link_tokens=9)])
    assert list(upkeep.verify(Folder.open(str(tmp_path)))) == [None]


def test_a_segment_serves_only_its_own_salt_and_a_newer_one_is_left_alone(tmp_path):
    watcher = watcher_of(tmp_path)
    watcher.index("a").add([entry(0)])
    (path,) = tmp_path.glob("index/*/*")
    (other := tmp_path / "index" / watcher.index("b").name).mkdir()
    (other / path.name).write_bytes(path.read_bytes())
    assert [len(watcher.segments(salt)) for salt in ("a", "b", "")] == [1, 0, 0]
    path.write_bytes(path.read_bytes().replace(b'"version":"1"', b'"version":"2"'))
    watcher_of(tmp_path).index("a").add([entry(1)])
    assert path.exists() and len(watcher_of(tmp_path).segments("a")) == 1


def test_a_store_that_hangs_or_fails_is_a_miss_until_it_answers(remote, monkeypatch, caplog):
    def fail(*_):
        raise ConnectionError("it is down")

    monkeypatch.setattr(watching, "POLL_SECONDS", 0)
    monkeypatch.setattr(watching, "MAX_AGE_SECONDS", 0)
    (url, hook), answers = remote, threading.Event()
    watcher_of(url).index("").add([entry(0)])
    late, failing = watcher_of(url, deadline=0.2), watcher_of(url)
    hook(before_read=fail)
    assert failing.segments("") is None and "it is down" in caplog.text
    hook(before_read=lambda *_: answers.wait(30))
    started = time.monotonic()
    assert [late.segments("") for _ in range(50)] == [None] * 50 and time.monotonic() - started < 5
    assert caplog.text.count("did not answer") == 1
    answers.set()
    late._readers._stall_seconds = 30
    late._readers.wait()
    late._deadline = 10
    assert len(late.segments("")) == len(failing.segments("")) == 1
