"""`Engine.inspect` and scoring in batches, against the dense reference."""

import numpy as np
import pytest

from jblend import JblendError, Sampling, ops
from jblend.selectors import FullPrefill, ProphetKV, QCFuse
from jblend.text.preamble import REPEAT
from jblend.text.tokenizer import Tokenizer
from tests import tiny
from tests.reference import Reference
from tests.scheduler.world import check_state


def assert_as_the_reference(inspection, reference, ratio, **options):
    prompt = inspection.prompt
    want = reference.blend(prompt, [0], ratio, preamble=tiny.PREAMBLE, **options)
    np.testing.assert_allclose(np.stack([inspection.kv.keys, inspection.kv.values]), want.kv, atol=1e-3)
    offset, length = prompt.question_span or (0, len(prompt.question))
    rows = np.arange(length) + len(prompt.ids) - len(prompt.question) + offset
    np.testing.assert_allclose(inspection.attention, reference.run(prompt.ids, rows, want.kv)[1].mean(2), atol=1e-4)
    return want


@pytest.mark.parametrize(("question", "span"), [(7, None), (45, None), (45, (3, 35))])
def test_it_returns_the_blended_kv_the_selection_and_the_attention(engine, reference, folder, question, span):
    inspection = engine.inspect(tiny.prompt(40, question=question, question_span=span), QCFuse(0.2, digest=0.3))
    instruction = Tokenizer(folder).plain(REPEAT)
    want = assert_as_the_reference(inspection, reference, 0.2, digest=0.3, instruction=instruction)
    assert isinstance(inspection.kv, ops.KV) and inspection.blend.recomputed == want.selected


def test_it_keeps_the_pages_that_windows_have_passed(new_engine):
    windows, sinks = [16, None, 16], [4, 0, 4]
    inspection = new_engine(window=windows, sinks=sinks).inspect(tiny.prompt(41), ProphetKV(0.2))
    assert_as_the_reference(inspection, Reference(tiny.CONFIG, tiny.weights(), windows, sinks), 0.2)


def test_it_writes_to_no_page_of_the_prefix_cache_or_of_a_running_request(engine, reference):
    prompt, sampling = tiny.prompt(42, question=30), Sampling(12, ignore_eos=True)
    alone = [engine.generate(prompt, sampling, FullPrefill()) for _ in range(2)][-1]
    running = engine.submit(prompt, sampling, FullPrefill())
    engine.step()
    request = engine.input_processor.make_request(prompt, Sampling(1), FullPrefill())
    with engine.inspecting(request) as inspector:
        pool, question_pages = engine._loop.state.pool, inspector._pages[77 // 8 :].tolist()
        assert all(pool.ref_counts[page] == 1 and page not in pool.prefix_index.contents for page in question_pages)
        assert inspector.handle.usage.prefix_hit == 72
        assert_as_the_reference(inspector.inspection(), reference, 1)
    check_state(engine)
    engine.run()
    assert running.completion.token_ids == alone.token_ids


def test_its_pages_are_not_given_to_others_while_it_is_open(new_engine):
    engine = new_engine(pages=24)
    with engine.inspecting(engine.input_processor.make_request(tiny.prompt(43), Sampling(1))) as inspector:
        before = inspector.kv(range(84))
        for seed in (44, 45):
            engine.generate(tiny.prompt(seed), Sampling(2))
        np.testing.assert_array_equal(inspector.kv(range(84)), before)
    assert engine.stats.pages_in_use == 0


def test_a_prompt_with_no_question_has_no_attention(engine):
    inspection = engine.inspect(tiny.prompt(46, question=0), ProphetKV(0))
    assert inspection.attention.shape == (3, 6, 77) and not inspection.attention.any()
    assert inspection.kv.keys.shape == (3, 77, 2, 16)


def test_a_failing_selector_raises_and_leaves_no_page_held(engine):
    class Broken(ProphetKV):
        def score(self, evidence):
            raise ValueError("no scores")

    with pytest.raises(JblendError, match="Broken failed: ValueError: no scores"):
        engine.inspect(tiny.prompt(47), Broken())


def test_a_batch_is_scored_as_the_reference_scores_each(engine, reference):
    prompts = [tiny.prompt(seed, chunks=(10 + seed, 20)) for seed in range(6)]
    continuations = [[5, 6, 7], [], [9], list(range(10, 50)), [8, 8], [200]]
    before = engine.stats
    scores = engine.score(iter(prompts), continuations, ProphetKV(0.3))
    assert [len(each) for each in scores] == list(map(len, continuations))
    assert engine.stats.completed - before.completed == 5 and engine.stats.largest_batch > 1
    for prompt, ids, got in zip(prompts, continuations, scores, strict=True):
        if ids:
            np.testing.assert_allclose(
                got, reference.blend(prompt, ids, 0.3, preamble=tiny.PREAMBLE).logprobs, atol=1e-3
            )
    assert engine.score([], []) == []


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        ([[5]], "2 prompts and 1 continuations"),
        ([5, 6], "prompt 0: the continuation must be a list of token ids, not 5"),
        ([[5], [999]], "prompt 1: the continuation holds the token id 999"),
        ("56", "ids must be a list of continuations"),
    ],
)
def test_a_bad_batch_is_refused_before_any_of_it_runs(engine, ids, cause):
    before = engine.stats.iterations
    with pytest.raises(JblendError, match=cause):
        engine.score([tiny.prompt(0), tiny.prompt(1)], ids)
    assert engine.stats.iterations == before
