"""The method, against the dense reference; and the blending faults that other systems had."""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest

from jblend import Engine, JblendError, Prompt, Sampling, selectors
from jblend.selectors import CacheBlend, Calibrated, FullPrefill, Positions, ProphetKV, QCFuse, Random
from jblend.selectors.named import BUILT_IN_SELECTORS, selector_by_name
from jblend.text.preamble import REPEAT
from jblend.text.tokenizer import Tokenizer
from tests import tiny

FOUR = Sampling(4, ignore_eos=True)


@pytest.fixture
def agrees(folder, reference):
    """Assert that an engine makes the reference's selection and log-probabilities. Returns its completion."""

    def check(engine, prompt, selector, preamble=tiny.PREAMBLE, **scoring):
        done = engine.generate(prompt, FOUR, selector)
        scoring = {"layers": getattr(selector, "layers", None), "digest": getattr(selector, "digest", 1.0)} | scoring
        instruction = Tokenizer(folder).plain(REPEAT)
        want = reference.blend(
            prompt, done.token_ids, selector.ratio, preamble=preamble, instruction=instruction, **scoring
        )
        np.testing.assert_allclose(done.blend.scores, want.scores, rtol=2e-3, atol=1e-7)
        assert done.blend.recomputed == want.selected
        assert done.token_ids == want.logprobs.argmax(1).tolist()
        np.testing.assert_allclose(done.logprobs, want.logprobs.max(1), atol=1e-3)
        np.testing.assert_allclose(engine.score(prompt, done.token_ids, selector), want.logprobs, atol=1e-3)
        return done

    return check


def assert_same(one, other):
    assert (one.token_ids, one.blend.recomputed) == (other.token_ids, other.blend.recomputed)
    np.testing.assert_allclose(one.logprobs, other.logprobs, atol=1e-4)


@pytest.mark.parametrize("ratio", [0.05, 0.15, 0.5])
@pytest.mark.parametrize(
    "selector",
    [
        lambda ratio: QCFuse(ratio, digest=1.0),
        lambda ratio: QCFuse(ratio, digest=0.1, layers=[2, 1]),
        lambda ratio: QCFuse(ratio, digest=0.3, layers=range(1, 3)),
        lambda ratio: QCFuse(ratio, digest=0.0, layers=[1, 2]),
        ProphetKV,
    ],
)
def test_a_partial_ratio_equals_the_reference(engine, agrees, selector, ratio):
    agrees(engine, tiny.prompt(1, chunks=(23, 70, 3, 41)), selector(ratio))


@pytest.mark.parametrize(("question", "span"), [(7, None), (45, None), (45, (35, 6))])
def test_the_maximum_over_heads_and_queries_equals_the_reference(engine, agrees, question, span):
    prompt = tiny.prompt(2, prefix=2, question=question, question_span=span)
    by_max = agrees(engine, prompt, QCFuse(0.3, 0.3, [1, 2], reduce="max"), reduce=np.max)
    assert by_max.blend.recomputed != engine.generate(prompt, FOUR, QCFuse(0.3, 0.3, [1, 2])).blend.recomputed


def test_probes_by_the_maximum_share_a_batch_with_each_other_and_with_the_mean(engine):
    prompts = [tiny.prompt(seed, prefix=2, question_span=(seed, 3)) for seed in range(4)]
    methods = [QCFuse(0.3, 1.0, reduce=reduce) for reduce in ("max", "mean", "max", "max")]
    alone = [engine.generate(prompt, FOUR, method) for prompt, method in zip(prompts, methods, strict=True)]
    for prompt, method in zip(prompts, methods, strict=True):
        engine.submit(prompt, FOUR, method)
    for one, other in zip(alone, engine.run(), strict=True):
        assert_same(one, other)


BY_THE_BOOK = {
    "default": {},  # this model has no profile
    "qcfuse": {},
    "prophetkv": {},
    "fusionrag": {"layers": [2], "digest": 0},
    "cacheblend": {"drift": 1},
    "epic": {"given": [-offset for size in (23, 70, 3, 41) for offset in range(size)]},
    "random": {},
}


@pytest.mark.parametrize("prefix", [0, 2, 45])
@pytest.mark.parametrize("name", [*sorted(BUILT_IN_SELECTORS.keys() - {"full", "calibrated"}), "cacheblend by keys"])
def test_every_selector_equals_the_reference(engine, agrees, name, prefix):
    prompt = tiny.prompt(15, chunks=(23, 70, 3, 41), prefix=prefix)
    selector, scoring = (
        (selector_by_name(name), BY_THE_BOOK[name])
        if name in BUILT_IN_SELECTORS
        else (CacheBlend(by="keys"), {"drift": 0})
    )
    if name == "random":
        scoring = {"given": engine.generate(prompt, FOUR, selector).blend.scores}
    assert agrees(engine, prompt, selector, **scoring).usage.recomputed == 20


def test_cacheblend_keeps_the_fresh_kv_of_layer_one(engine, reference):
    prompt = tiny.prompt(15)
    reference.run(prompt.ids, range(len(prompt.ids)), fresh := reference.empty(len(prompt.ids)))
    blend = engine.inspect(prompt, CacheBlend(0.15))
    same_tokens = engine.inspect(prompt, Positions(blend.blend.recomputed))
    off = lambda inspection, layer: np.abs(np.stack([inspection.kv.keys, inspection.kv.values]) - fresh)[:, layer].max()
    assert off(blend, 1) < 1e-3
    assert off(blend, 2) > 0.1 and off(same_tokens, 1) > 0.1


def test_random_follows_its_seed_and_the_chunks(engine):
    pick = lambda prompt, seed: tuple(engine.generate(tiny.prompt(prompt), FOUR, Random(0.3, seed)).blend.recomputed)
    assert pick(1, 0) == pick(1, 0)
    assert len({pick(1, 0), pick(1, 1), pick(2, 0)}) == 3


def test_a_caller_may_name_the_positions(engine):
    prompt = tiny.prompt(16)
    chosen = engine.generate(prompt, FOUR, ProphetKV(0.3))
    assert_same(engine.generate(prompt, FOUR, Positions(chosen.blend.recomputed[::-1] * 2)), chosen)
    assert_same(engine.generate(prompt, FOUR, Positions([])), engine.generate(prompt, FOUR, ProphetKV(0)))
    for outside in (4, 77):
        with pytest.raises(JblendError, match=f"position {outside} is not that of a chunk token; those are 5 to 76"):
            engine.generate(prompt, FOUR, Positions([30, outside]))


@pytest.mark.parametrize("question", [7, 45])
@pytest.mark.parametrize("ratio", [0, 0.15, 1])
def test_the_default_uses_all_that_a_profile_has_learned(calibrated, agrees, reference, folder, ratio, question):
    parts, newline = tiny.prompt(17, chunks=(23, 69, 0, 3), question=question), Tokenizer(folder).plain("\n")
    chunks = parts.chunks[0], parts.chunks[1][:60] + parts.chunks[0][:9] + newline, *parts.chunks[2:]
    prompt = Prompt.from_ids(parts.prefix, chunks, parts.question)
    features = reference.features(prompt, line_ends=newline)
    assert (features.max(0)[[0, 1, *range(4, 18)]] > 0.01).all()  # no chunk here starts past 100 tokens
    scoring = {"given": np.zeros(96)} if ratio == 0 else {}
    agrees(calibrated, prompt, Calibrated(ratio), learned=tiny.learned(), features=features, **scoring)


def test_a_profile_changes_no_published_method_even_in_one_batch(calibrated, engine):
    prompt, methods = tiny.prompt(18), [Calibrated(0.2), QCFuse(0.2, 1.0, [1, 2]), ProphetKV(0.2), CacheBlend(0.2)]
    for each in methods:
        calibrated.submit(prompt, FOUR, each)
    ours, *published = calibrated.run()
    assert_same(ours, calibrated.generate(prompt, FOUR, methods[0]))
    assert ours.blend.recomputed != published[0].blend.recomputed
    for done, method in zip(published, methods[1:], strict=True):
        assert_same(done, engine.generate(prompt, FOUR, method))


def test_the_tiny_model_would_reveal_a_wrong_blend(reference):
    prompt, answer = tiny.prompt(1), [5]
    blend = lambda *arguments, **options: reference.blend(prompt, answer, *arguments, **options)
    assert np.abs(blend(0.5).logprobs - blend(1).logprobs).max() > 0.1
    assert np.abs(blend(0.5).logprobs - blend(0.5, preamble=tiny.PREAMBLE).logprobs).max() > 0.1
    assert len({tuple(blend(0.15, digest=share).selected) for share in (0, 0.3, 1)}) == 3


def test_qcfuse_as_published_needs_no_preamble(new_engine, agrees):
    agrees(new_engine(preamble="none"), tiny.prompt(2), QCFuse(0.2, layers=[0]), preamble=())


@pytest.mark.parametrize("span", [(0, 3), (10, 1), (25, 20), (40, 5)])
def test_only_the_named_span_of_a_long_question_steers_the_selection(engine, agrees, span):
    agrees(engine, tiny.prompt(3, question=45, question_span=span), ProphetKV(0.2))


@pytest.mark.parametrize("prefix", [0, 2, 3, 70])
def test_a_prefix_is_exact_whether_it_rides_with_the_probe_or_is_prefilled_first(engine, agrees, prefix):
    done = agrees(engine, tiny.prompt(3, prefix=prefix), QCFuse(0.2, layers=[1]))
    assert ("prefill" in done.blend.times) == (prefix > 2)


def test_a_chunk_near_the_context_cuts_the_preamble_and_is_digested_in_pieces(engine, agrees):
    agrees(engine, tiny.prompt(4, chunks=(305,), prefix=2, question=5), QCFuse(0.15, digest=0.2))


@pytest.mark.parametrize("selector", [QCFuse(1), ProphetKV(1), QCFuse(7.5, digest=1.0)])
def test_ratio_one_equals_full_prefill(engine, reference, selector):
    prompt, answer = tiny.prompt(5, prefix=37), list(range(10, 50))
    exact = engine.score(prompt, answer, FullPrefill())
    np.testing.assert_allclose(exact, reference.full([*prompt.ids, *answer])[-41:-1], atol=1e-3)
    np.testing.assert_allclose(engine.score(prompt, answer, selector), exact, atol=1e-4)


@pytest.mark.parametrize(("page_size", "budget"), [(1, 7), (3, 64), (512, 10**6)])
def test_any_page_size_and_token_budget_give_one_answer_with_or_without_a_prefix_hit(
    engine, new_engine, page_size, budget
):
    prompt, selector = tiny.prompt(6, chunks=(23, 30, 20)), QCFuse(0.3, digest=0.2)
    for cache, hits in ((True, (0, 5 // page_size * page_size)), (False, (0,))):
        other = new_engine(
            page_size=page_size, pages=-(-90 // page_size), max_batched_tokens=budget, prefix_cache=cache
        )
        for hit in hits:
            assert_same(done := other.generate(prompt, FOUR, selector), engine.generate(prompt, FOUR, selector))
            assert done.usage.prefix_hit == hit


@pytest.mark.parametrize("length", [7, 8, 9, 15, 16, 17])
@pytest.mark.parametrize("ratio", [0, 0.3, 1])
def test_a_prompt_of_cached_chunks_alone_agrees_cold_warm_and_warm_again(engine, agrees, length, ratio):
    first = tiny.prompt(100 * length + int(10 * ratio), chunks=(4, length - 4), prefix=0, question=0)
    for number, prompt in enumerate([first, Prompt.from_ids([], first.chunks[::-1], [])]):
        cold = agrees(engine, prompt, ProphetKV(ratio))
        assert cold.usage.encoded == (0 if number else length)
        assert (cold.usage.computed, cold.blend.scores.any()) == (1, False)
        for _ in range(2):
            warm = engine.generate(prompt, FOUR, ProphetKV(ratio))
            assert (warm.token_ids, warm.logprobs, warm.usage.encoded) == (cold.token_ids, cold.logprobs, 0)


@pytest.mark.parametrize("cached", list(itertools.product([False, True], repeat=4)))
def test_every_pattern_of_hits_and_misses_encodes_just_the_misses_and_keeps_them(engine, agrees, cached):
    prompt = tiny.prompt([7, *cached], chunks=(3, 6, 12, 24))
    engine.add_documents(list(itertools.compress(prompt.chunks, cached)))
    missing = sum(len(chunk) for chunk, hit in zip(prompt.chunks, cached, strict=True) if not hit)
    assert agrees(engine, prompt, ProphetKV(0.3)).usage.encoded == missing
    assert engine.generate(prompt, FOUR).usage.encoded == 0


def test_the_same_chunk_twice_in_one_prompt_is_encoded_once(engine, agrees):
    parts = tiny.prompt(8, chunks=(11, 5))
    prompt = Prompt.from_ids(parts.prefix, [*parts.chunks, parts.chunks[0]], parts.question)
    assert agrees(engine, prompt, QCFuse(0.3)).usage.encoded == 16


@pytest.mark.parametrize("ratio", [0, 1e-9, 0.999, 1])
@pytest.mark.parametrize("chunks", [(), (0,), (1,), (2,), (0, 1, 2, 0), (31,), (127,), (255,)])
def test_tiny_ratios_and_chunks_work(engine, agrees, ratio, chunks):
    agrees(engine, tiny.prompt(9, chunks=chunks), QCFuse(ratio, digest=1.0))


def test_usage_adds_up_and_moves_with_the_ratio(engine):
    prompt = tiny.prompt(10, chunks=(60, 0, 40))
    for selector, reused, recomputed in [
        (ProphetKV(0), 100, 0),
        (None, 85, 15),
        (ProphetKV(0.5), 50, 50),
        (FullPrefill(), 0, 0),
    ]:
        done = engine.generate(prompt, FOUR, selector)
        usage = done.usage
        assert (usage.reused, usage.recomputed, len(done.blend.recomputed)) == (reused, recomputed, recomputed)
        assert usage.prompt_tokens == 112 == usage.prefix_hit + usage.reused + usage.recomputed + usage.computed
        assert done.blend.chunks == [(5, 65), (65, 65), (65, 105)]
        assert ("probe" in done.blend.times) == (recomputed > 0)


def test_an_answer_does_not_depend_on_what_was_asked_earlier(engine, new_engine):
    prompt = tiny.prompt(11)
    for question in ([9, 8, 7], [100] * 40):
        engine.generate(Prompt.from_ids([3], prompt.chunks[::-1], question), FOUR, QCFuse(0.5, digest=0.01))
    fresh = new_engine()
    for selector in (None, FullPrefill()):
        assert engine.generate(prompt, FOUR, selector).logprobs == fresh.generate(prompt, FOUR, selector).logprobs


def test_requests_in_one_batch_each_get_their_own_selection(engine):
    methods = itertools.cycle([QCFuse(0.1), ProphetKV(0.6), FullPrefill(), QCFuse(0.3, 1.0, [1, 2]), ProphetKV(0)])
    work = [
        (tiny.prompt(200 + n, (n, 30 - n), n % 3, 1 + 3 * n), Sampling(1 + n % 5), next(methods)) for n in range(14)
    ]
    for each in work:
        engine.submit(*each)
    for together, each in zip(engine.run(), work, strict=True):
        assert_same(together, engine.generate(*each))


def test_a_selector_of_ones_own_sees_each_tokens_chunk_and_offset(engine):
    @dataclass(frozen=True)
    class Openings(selectors.Selector):
        def score(self, evidence):
            return -evidence.offset_in_chunk + 0.1 * evidence.chunk

    done = engine.generate(tiny.prompt(12, chunks=(10, 0, 10, 5)), FOUR, Openings(0.2))
    assert done.blend.recomputed == [5, 15, 16, 25, 26]
    assert "probe" not in done.blend.times


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bit_types_stay_close(engine, new_engine, dtype):
    prompt, selector = tiny.prompt(13, chunks=(9, 14)), ProphetKV(1)
    error = np.abs(new_engine(dtype=dtype).score(prompt, [5, 6], selector) - engine.score(prompt, [5, 6], selector))
    assert 1e-4 < error.mean() < 0.2


def test_a_model_without_a_tokenizer_blends_ids_with_no_preamble(tmp_path, agrees):
    engine = Engine.from_pretrained(tiny.save(tmp_path, tokenizer=False), **tiny.SETTINGS | {"preamble": None})
    assert agrees(engine, tiny.prompt(14), ProphetKV(0.2), preamble=()).text == ""
