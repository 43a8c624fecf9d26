"""A chunk gives the same answer from wherever it comes, and whatever goes wrong there."""

import errno
import json
import shutil
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

from jblend import JblendError, Method, Prompt, Sampling, Transform, selectors
from jblend.store.folder import chunk_name
from tests import tiny
from tests.scheduler.world import check_plan, check_state
from tests.store.world import FEW, Gate, assert_same, chunk_files

pytestmark = pytest.mark.xdist_group("tiers")
PROMPT, QCFUSE = tiny.prompt(0, (45, 40, 50)), selectors.QCFuse(0.3, layers=(1,))
ALL = [QCFUSE, selectors.Calibrated(0.3), selectors.FusionRAG(0.3), selectors.CacheBlend(0.3), selectors.EPIC(0.3)]
WHOLE = 40 * 3 * 2 * 2 * 16 * 4  # the bytes of the shortest chunk's KV
LONG = Sampling(60, ignore_eos=True)


def keys(engine, prompt=PROMPT):
    return [engine.input_processor.chunk_key(ids, "") for ids in prompt.chunks]


def step_until(engine, done):
    for _ in range(2000):
        if done():
            return
        engine.step()
        check_state(engine)
    raise AssertionError("it never happened")


def checked(engine):
    run = engine._loop.backend.run
    engine._loop.backend.run = lambda plan: check_plan(engine._loop.state, plan) or run(plan)
    return engine


@pytest.mark.parametrize("dtype", [None, "bfloat16", "int8"])
def test_every_tier_gives_the_answer_of_a_fresh_chunk(dtype, new_engine, reference, tmp_path):
    first = new_engine(store=tmp_path, store_dtype=dtype, chunk_cache_bytes=0, host_cache_bytes="1MB")
    fresh = first.generate(PROMPT, FEW, QCFUSE)
    first.flush()
    from_host, second = first.generate(PROMPT, FEW, QCFUSE), new_engine(store=tmp_path)
    from_disk, from_device = (second.generate(PROMPT, FEW, QCFUSE) for _ in range(2))
    assert (fresh.usage.encoded, first.stats.store_writes, first.stats.host_hits) == (135, 3, 3)
    assert (second.stats.store_hits, second.stats.chunk_hits, second.stats.store_writes) == (3, 3, 0)
    for done in (from_host, from_disk, from_device):
        assert_same(done, fresh)
        assert done.usage.encoded == 0 and "digest" not in done.blend.times
    exact = reference.blend(PROMPT, [0], 0, (1,), preamble=tiny.PREAMBLE).logprobs
    error = np.abs(second.score(PROMPT, [0], selectors.Random(0)) - exact).max()
    assert error < 1e-3 if dtype is None else 1e-3 < error < 0.3


def test_eight_bits_keep_a_small_channel_beside_a_huge_one():
    import jax.numpy as jnp

    from jblend.ops import quantizing
    from jblend.ops.chunks import KV

    random = np.random.default_rng(0)
    keys, values = random.normal(size=(2, 2, 16, 1, 8)).astype(np.float32)
    keys[..., 0] += 400
    values[:, 3] *= 1000
    keys[:, 12:] = 1e4  # padding
    kv, nothing = KV(jnp.array(keys), jnp.array(values)), np.array([np.inf, -np.inf]).reshape(2, 1, 1, 1, 1)
    back = quantizing.dequantize(
        quantizing.quantize(kv, quantizing.extend_key_range(jnp.array(nothing), kv, 12), "int8"), "float32"
    )
    assert np.abs(back.keys - keys)[:, :12].max() < 0.02
    assert (np.abs(back.values - values).max(-1) <= np.abs(values).max(-1) / 250).all()


def test_after_warm_up_a_store_compiles_nothing_and_engines_of_other_sizes_share_it(new_engine, tmp_path):
    want = new_engine(store=tmp_path, store_dtype="int8").generate(PROMPT, FEW, QCFUSE)
    engine = new_engine(store=tmp_path, max_batched_tokens=16, max_sequences=1)
    engine.warmup([QCFUSE])
    compiles = engine.stats.compiles
    assert_same(engine.generate(PROMPT, FEW, QCFUSE), want)
    assert engine.generate(tiny.prompt(1), FEW, QCFUSE).usage.encoded == engine.stats.encoded_tokens == 72
    assert engine.stats.compiles == compiles


def test_selection_starts_from_digests_and_recompute_follows_the_chunks_while_others_decode(new_engine, remote):
    url, hook = remote
    engine = checked(new_engine(store=url, chunk_cache_bytes=0, store_deadline=60))
    want = engine.generate(PROMPT, FEW, QCFUSE)
    engine.flush()
    hook(before_read=(gate := Gate(WHOLE)))
    handle, neighbour = engine.submit(PROMPT, FEW, QCFUSE), engine.submit(tiny.prompt(1, ()), FEW)
    step_until(engine, lambda: handle._sequence.blend.selected is not None and neighbour.completion)
    assert engine.stats.store_hits == 0 and handle._sequence.blend.selected.tolist() == want.blend.recomputed
    for key, (_, stop) in zip(keys(engine)[:2], PROMPT.chunk_spans, strict=False):
        gate.let(key)
        step_until(engine, lambda: handle._sequence.kv.pending[0] >= stop)  # noqa: B023
    gate.let()
    engine.run()
    assert_same(handle.completion, want)
    assert handle.completion.usage.encoded == 0


def test_whole_chunks_leave_the_link_to_what_the_selection_needs(new_engine, remote):
    (url, hook), order, first = remote, [], threading.Lock()
    engine = new_engine(store=url, chunk_cache_bytes=0, store_deadline=60)
    engine.add_documents(PROMPT.chunks, QCFUSE)

    def one_slow_digest(path, start, end):
        if end and end - start >= WHOLE:
            order.append("whole")
        elif keys(engine)[0].hex() in path and first.acquire(blocking=False):
            time.sleep(0.5)
            order.append("digest")

    hook(before_read=one_slow_digest)
    engine.generate(PROMPT, FEW, QCFUSE)
    assert order[:2] == ["digest", "whole"]


def test_any_order_of_arrival_and_of_failure_gives_the_same_answers(new_engine, profile, remote):
    """The pool is too small for all, so some are paused; and a miss can come after other chunks are placed."""
    url, hook = remote
    engine = checked(new_engine(store=url, chunk_cache_bytes=0, profile=profile, pages=42))
    prompts = [PROMPT, Prompt.from_ids(tiny.prompt(2, prefix=20).prefix, PROMPT.chunks[::-1], PROMPT.question)]
    cases = [(prompts[at % 2], LONG if at < 2 else FEW, selector) for at, selector in enumerate(ALL)]
    cases.append((Prompt.from_ids((), [*PROMPT.chunks, PROMPT.chunks[0]], ()), FEW, QCFUSE))
    roomy = new_engine(profile=profile)
    wanted, random = [roomy.generate(*case) for case in cases], np.random.default_rng(0)

    def flaky(path, start, end):
        time.sleep(random.uniform(0, 0.02) * bool(end and end - start >= WHOLE))
        if end and random.random() < (0.3 if end - start >= WHOLE else 0.03):
            raise ConnectionError("reset")

    engine.add_documents(PROMPT.chunks, QCFUSE)
    hook(before_read=flaky)
    for _ in range(4):
        handles = [engine.submit(*case) for case in cases]
        step_until(engine, lambda: all(each.completion for each in handles))  # noqa: B023
        for handle, want in zip(handles, wanted, strict=True):
            assert_same(handle.completion, want)
    assert engine.stats.preemptions and engine.stats.store_hits and engine.stats.store_errors
    assert engine.stats.chunk_cache_bytes == 0


def test_a_transform_gets_whole_chunks_however_late_they_arrive(new_engine, remote):
    """An outline has zeros for most values, and would arrive first."""

    class KeysByValues(Transform):
        def apply(self, keys, values, place):
            return keys * abs(values), values

    url, hook = remote
    method = Method(QCFUSE, transform=KeysByValues())
    first = new_engine(store=url)
    want = first.generate(PROMPT, FEW, method)
    first.flush()
    hook(before_read=lambda path, start, end: time.sleep(0.3 * bool(end and end - start >= WHOLE)))
    assert_same(new_engine(store=url).generate(PROMPT, FEW, method), want)


def test_a_stalled_tier_gives_way_to_encoding_even_after_the_selection(new_engine, remote):
    url, hook = remote
    want = new_engine(store=url).generate(PROMPT, FEW, QCFUSE)
    engine = new_engine(store=url, store_deadline=1)
    hook(before_read=(gate := Gate(WHOLE)))
    gate.let(keys(engine)[0])
    done = engine.generate(PROMPT, FEW, QCFUSE)
    gate.let()
    assert_same(done, want)
    assert done.usage.encoded >= 90 and engine.stats.store_timeouts == engine.stats.store_misses >= 2


def test_a_damaged_file_is_a_counted_miss_and_is_replaced_but_a_newer_one_stays(new_engine, tmp_path, caplog):
    engine = new_engine(store=tmp_path, chunk_cache_bytes=0)
    want = engine.generate(PROMPT, FEW)
    engine.flush()
    path, other, _ = chunk_files(tmp_path)
    good = path.read_bytes()
    flipped = lambda at: good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]
    newer = good.replace(b'"version":"1"', b'"version":"2"')
    for bad in [b"", good[:100], good[:-1], flipped(len(good) // 2), flipped(len(good) - 1), other.read_bytes(), newer]:
        path.write_bytes(bad)
        before = engine.stats
        assert_same(engine.generate(PROMPT, FEW), want)
        engine.flush()
        assert (engine.stats.store_misses, engine.stats.store_errors) == (
            before.store_misses + 1,
            before.store_errors + 1,
        )
        assert path.read_bytes()[-5000:] == good[-5000:] and (path.read_bytes() == newer) == (bad is newer)
    assert sum("encoding a chunk, since" in each for each in caplog.messages) == 1


def test_a_full_disk_costs_no_answer_and_nothing_stored(new_engine, tmp_path, monkeypatch):
    engine = new_engine(store=tmp_path, chunk_cache_bytes=0)
    engine.add_documents(PROMPT.chunks[:2])
    before = {path: path.read_bytes() for path in chunk_files(tmp_path)}

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    assert engine.generate(PROMPT, FEW, QCFUSE).usage.encoded == 50  # and it would add digests to the others
    with pytest.raises(JblendError, match=r"cannot write to the store .* No space left"):
        engine.flush()
    assert {path: path.read_bytes() for path in tmp_path.glob("chunks/*/*")} == before
    assert engine.stats.store_write_errors == 3


def test_each_tier_keeps_its_limit_and_new_orders_store_nothing(new_engine, tmp_path):
    documents = tiny.prompt(3, [16] * 6).chunks
    engine = new_engine(store=tmp_path, store_bytes=60_000, host_cache_bytes=30_000, chunk_cache_bytes=15_000)
    for at in (0, 1, 2, 3, 0, 4, 5):
        engine.add_documents([documents[at]])
    stored = [(tmp_path / chunk_name(engine.input_processor.chunk_key(ids, ""))).exists() for ids in documents]
    assert stored == [True, False, False, True, True, True]
    assert (engine.stats.host_cache_bytes, engine.stats.chunk_cache_bytes) == (2 * 12_288, 12_288)
    for seed in range(10):
        engine.generate(
            Prompt.from_ids([5], [documents[at] for at in np.random.default_rng(seed).permutation([0, 3, 4])], [6]), FEW
        )
    assert (engine.stats.store_writes, engine.stats.encoded_tokens) == (6, 96)


def test_a_store_of_format_version_1_opens(new_engine, tmp_path):
    """tests/store/v1 is never to be made again: it stands for what users have stored."""
    for dtype in (None, "int8"):
        store = shutil.copytree(Path(__file__).parent / "v1" / (dtype or "float32"), tmp_path / str(dtype))
        engine, prompt = new_engine(store=store), Prompt(documents=[{"id": "ferry"}], question="When?")
        done = engine.generate(prompt, FEW, QCFUSE)
        assert dict(engine.passages()) == {"ferry#1": "The ferry leaves.", "ferry#2": "It is at noon."}
        # Its digests were scored by a second copy of the chunk, so they are made once more. Its KV serves.
        assert (done.usage.encoded, "digest" in done.blend.times, engine.stats.store_errors) == (0, True, 0)
        engine.flush()
        assert not {"encode", "digest"} & new_engine(store=store).generate(prompt, FEW, QCFUSE).blend.times.keys()
        want = new_engine(store_dtype=dtype).generate(engine.tokenize(prompt), FEW, QCFUSE)
        assert done.token_ids == want.token_ids
        np.testing.assert_allclose(done.logprobs, want.logprobs, atol=0.02 if dtype else 1e-4)
        with safe_open(path := chunk_files(store)[0], "numpy") as file:
            assert file.metadata()["key"] == path.stem and len(json.loads(file.metadata()["checksums"])["keys"]) == 3
            assert engine.detokenize(file.get_tensor("ids")).strip() in dict(engine.passages()).values()


def test_bad_settings_are_refused_by_name(new_engine, engine, tmp_path):
    (tmp_path / "file").write_text("")
    (newer := tmp_path / "newer").mkdir()
    (newer / "jblend-store.json").write_text('{"version": 2}')
    for settings, message in [
        ({"store": tmp_path / "file"}, "cannot open the store"),
        ({"store": newer}, "version must be 1"),
        ({"store": Path(__file__).parent / "v1/int8", "store_dtype": "float16"}, "holds int8"),
        ({"store": "nothing://user:secret@host/x"}, "store nothing://host/x"),
        ({"store": tmp_path, "store_bytes": "lots"}, "store_bytes"),
        ({"store_bytes": 1}, "no store"),
        ({"store_dtype": "int4"}, "store_dtype"),
        ({"store": tmp_path, "store_deadline": 0}, "store_deadline"),
    ]:
        with pytest.raises(JblendError, match=message):
            new_engine(**settings)
    with pytest.raises(JblendError, match="no `store`"):
        engine.generate(Prompt(documents=[{"id": "a"}], question="?"))
