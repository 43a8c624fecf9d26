"""Preemption, the prefix cache and device faults on the real back end, where a wrong page changes the numbers."""

import time
from itertools import cycle

import jax
import numpy as np
import pytest

from jblend import JblendError, Prompt, Sampling
from jblend.selectors import CacheBlend, FullPrefill, ProphetKV, QCFuse
from tests import tiny
from tests.test_blending import FOUR, assert_same

PAGES = 15  # the largest request below has 120 slots


@pytest.fixture(scope="module")
def mixed(shared_engine):
    """Fifty requests, some alike in their prefixes and chunks, each with its run alone and without a prefix hit."""
    random, parts, work = np.random.default_rng(0), tiny.prompt(0, (17, 3, 24, 9, 30, 12)).chunks, []
    methods = cycle([FullPrefill(), QCFuse(0.3), ProphetKV(0.1), None, ProphetKV(0), FullPrefill(), CacheBlend(0.4)])
    for number in range(50):
        prefix, *chunks = (parts[index] for index in random.permutation(6)[: random.integers(1, 4)])
        ids = prefix, chunks, random.integers(3, 259, random.integers(1, 8))
        tokens = 121 - len(Prompt.from_ids(*ids).ids) if number == 20 else random.integers(1, 30)
        options = Sampling(tokens, temperature=number % 3 / 2, seed=number, ignore_eos=True), next(methods)
        alone = shared_engine.generate(Prompt.from_ids(*ids, cache_salt=str(number)), *options)
        work.append(((Prompt.from_ids(*ids), *options), alone))
    return work


@pytest.mark.xdist_group("tight")
@pytest.mark.parametrize("policy", ["decode_first", "mixed"])
def test_fifty_mixed_requests_in_a_pool_that_barely_holds_the_largest_equal_their_solo_runs(new_engine, mixed, policy):
    engine = new_engine(pages=PAGES, policy=policy, trace=10_000)
    for request, _ in mixed:
        engine.submit(*request)
    for done, (_, alone) in zip(engine.run(), mixed, strict=True):
        assert_same(done, alone)
    preempted = [mixed[id] for record in engine.trace for id in record["plan"]["paused"]]
    assert {(bool(alone.blend.recomputed), request[1].temperature > 0) for request, alone in preempted} >= {
        (True, True), (True, False), (False, True), (False, False)
    }  # fmt: skip
    stats = engine.stats
    assert stats.preemptions == len(preempted) and stats.prefix_hits and stats.prefix_evictions
    assert (stats.peak_pages_in_use, stats.pages_in_use) == (PAGES, 0) and 0 < stats.padding_waste < 0.5


@pytest.mark.xdist_group("tight")
def test_at_the_pools_capacity_a_request_finishes_or_is_refused_and_blocks_nobody(engine, new_engine):
    small, prompt = new_engine(pages=PAGES), lambda size: tiny.prompt(25, chunks=(size - 12,))
    with pytest.raises(JblendError, match="need 16 pages, and the pool has 15"):
        small.submit(prompt(121), Sampling(1))
    for size in (119, 120, 13):
        small.submit(prompt(size), Sampling(1), QCFuse(0.3))
    for done, size in zip(small.run(), (119, 120, 13), strict=True):
        assert_same(done, engine.generate(prompt(size), Sampling(1), QCFuse(0.3)))


def test_a_prefix_hit_gives_the_references_numbers_and_full_prefill_after_a_blend_is_exact(engine, reference):
    prompt, answer = tiny.prompt(40, prefix=21), [7, 8, 9]
    want = reference.blend(prompt, answer, 0.3, preamble=tiny.PREAMBLE).logprobs
    for hit in (0, 16):
        before = engine.stats.prefix_matched_tokens
        np.testing.assert_allclose(engine.score(prompt, answer, ProphetKV(0.3)), want, atol=1e-3)
        assert engine.stats.prefix_matched_tokens == before + hit
    for _ in range(2):
        exact = engine.score(prompt, answer, FullPrefill())
        np.testing.assert_allclose(exact, reference.full([*prompt.ids, *answer])[-4:-1], atol=1e-3)
    usage = engine.generate(prompt, FOUR, FullPrefill()).usage
    assert (usage.prefix_hit, usage.computed) == (96, 4)


def test_a_request_waits_for_its_arrival(engine):
    engine.generate(tiny.prompt(41), FOUR)
    started = time.perf_counter()
    engine.submit(tiny.prompt(41), FOUR, arrival=engine.now + 0.2)
    (done,) = engine.run()
    assert time.perf_counter() - started > 0.2 + done.ttft


def test_a_device_error_in_any_call_is_named_and_the_step_can_be_repeated(engine, monkeypatch):
    executables = engine._loop.backend.runner.executables
    get, calls, phases = executables.get, iter(range(10**6)), set()

    def failing(*arguments, **static):
        if next(calls) == when:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: out of memory\nand much more")
        return get(*arguments, **static)

    monkeypatch.setattr(executables, "get", failing)
    for when in range(15):
        calls, prompt = iter(range(10**6)), tiny.prompt(500 + when, (12, 9))
        handle = engine.submit(prompt, FOUR, QCFuse(0.3))
        with pytest.raises(JblendError, match=r"phase: RESOURCE_EXHAUSTED: out of memory; try fewer pages") as raised:
            engine.run()
        phases.add(str(raised.value).split()[5])
        engine.run()
        assert_same(handle.completion, engine.generate(prompt, FOUR, QCFuse(0.3)))
    assert phases == {"encode", "digest", "place", "probe", "step"}


@pytest.mark.parametrize("lost", ["pool", "chunk"])
def test_a_lost_buffer_fails_the_engine(new_engine, lost):
    engine, prompt = new_engine(), tiny.prompt(42, (9,))
    handle = engine.submit(prompt, FOUR)
    engine.step()
    (key,) = engine._loop.state.cache.pins
    buffers = {
        "pool": engine._loop.backend.runner.pool.values,
        "chunk": engine._loop.state.cache[key].blocks[0]["values"],
    }
    buffers[lost].delete()
    for call in (engine.run, lambda: engine.generate(prompt)):
        with pytest.raises(JblendError, match=r"the engine has failed.*a buffer was lost"):
            call()
    assert handle.completion.finish_reason == "error"
