"""Gaps, rounds, slices and links, against the dense reference; and what later turns share."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from jblend import JblendError, Method, Prompt, Sampling, Transform
from jblend.evaluation.metrics import compute_share
from jblend.selectors import EPIC, CacheBlend, Calibrated, FullPrefill, Positions, ProphetKV, QCFuse, Selector
from jblend.text.preamble import REPEAT
from jblend.text.prompt import Source
from tests import tiny
from tests.test_hooks import SOFT, Wrapped

FOUR = Sampling(4, ignore_eos=True)


def ids(seed, count):
    return tuple(np.random.default_rng(seed).integers(3, 259, count).tolist())


def words(seed, count):
    return "".join(np.random.default_rng(seed).choice(list("abcdefghijklmnopqrstuvwxyz"), count))


def turn(seed, documents=(21, 14), role="user", question=None):
    parts = []
    for number, size in enumerate(documents, 1):
        parts += [{"type": "text", "text": f"[{number}] "}, {"type": "document", "text": words(seed + size, size)}]
    return {"role": role, "content": [*parts, {"type": "text", "text": question or words(seed, 5)}]}


def chat(*turns, **options):
    answered = [message for each in turns for message in (each, {"role": "assistant", "content": "Yes."})]
    return Prompt.from_messages(answered[:-1], **options)


def with_gaps(seed, gaps=(3, 0, 37), prefix=5):
    between = [ids(seed + 10 + index, size) for index, size in enumerate(gaps)]
    chunks = [ids(seed + size, size) for size in (23, 40, 9, 17)]
    return Prompt.from_ids(ids(seed, prefix), chunks, ids(seed + 1, 7), between)


def with_sources(seed):
    """Two slices of one chunk, out of order and off the blocks' edges; and a whole chunk behind its document's text."""
    sliced = Source(ids(seed, 70), context=ids(seed + 1, 45))
    sources = (
        sliced._replace(offset=37),
        Source(ids(seed + 2, 20), context=ids(seed + 3, 5)),
        sliced._replace(offset=3),
    )
    chunks = (sliced.ids[37:66], sources[1].ids, sliced.ids[3:21])
    return replace(Prompt.from_ids(ids(seed, 5), chunks, ids(seed, 6), [ids(seed, 2), ()]), sources=sources)


PROMPTS = {
    "gaps": with_gaps(1),
    "gaps behind a long prefix": with_gaps(2, (1, 2, 1), prefix=45),
    "slices and links": with_sources(3),
    "three rounds": chat(turn(4), turn(5, (30,)), turn(6, (9, 12))),
    "a follow-up": chat(turn(7), turn(8, ())),
}
SELECTORS = {
    "all layers": (ProphetKV(0.3), {"layers": range(3)}),
    "digests": (QCFuse(0.15, 0.3, [1, 2]), {"layers": [1, 2], "digest": 0.3}),
    "drift": (CacheBlend(0.3), {"layers": None, "drift": 1}),
}


@pytest.fixture(scope="module")
def uncached(new_engine):
    return new_engine(prefix_cache=False)


def assert_same_answer(one, other):
    assert one.token_ids == other.token_ids
    np.testing.assert_allclose(one.logprobs, other.logprobs, atol=1e-4)


@pytest.mark.parametrize("name", SELECTORS)
@pytest.mark.parametrize("shape", PROMPTS)
def test_a_partial_ratio_equals_the_reference(uncached, reference, shape, name):
    selector, scoring = SELECTORS[name]
    done = uncached.generate(PROMPTS[shape], FOUR, selector)
    instruction = uncached.input_processor.tokenizer.plain(REPEAT)
    tokens = uncached.tokenize(PROMPTS[shape])
    want = reference.blend_rounds(
        tokens, done.token_ids, selector.ratio, preamble=tiny.PREAMBLE, instruction=instruction, **scoring
    )
    assert done.blend.recomputed == want.selected
    np.testing.assert_allclose(uncached.score(tokens, done.token_ids, selector), want.logprobs, atol=1e-3)
    chunk_tokens = sum(map(len, tokens.chunks))
    assert (done.usage.reused, done.usage.computed) == (
        chunk_tokens - len(want.selected),
        len(tokens.ids) - chunk_tokens,
    )


@pytest.mark.parametrize("shape", PROMPTS)
def test_ratio_one_equals_full_prefill(engine, reference, shape):
    done = engine.generate(PROMPTS[shape], FOUR, ProphetKV(1.0))
    want = reference.full([*engine.tokenize(PROMPTS[shape]).ids, *done.token_ids[:-1]])[-4:]
    assert done.token_ids == want.argmax(1).tolist()
    np.testing.assert_allclose(done.logprobs, want.max(1), atol=1e-3)


@pytest.mark.parametrize("name", SELECTORS)
def test_in_a_crowd_with_preemption_each_equals_its_solo_run(new_engine, uncached, name):
    selector, _ = SELECTORS[name]
    sampling = Sampling(40, ignore_eos=True)
    prompts = [*PROMPTS.values(), chat(turn(4), turn(5, (30,))), chat(turn(4))]
    crowded = new_engine(pages=42)
    for done, prompt in zip(crowded.generate(prompts, sampling, selector), prompts, strict=True):
        assert_same_answer(done, uncached.generate(prompt, sampling, selector))
    assert crowded.stats.preemptions


@dataclass(frozen=True)
class ByLayer(Selector):
    def select(self, evidence):
        return [evidence.offset_in_chunk < 2 + 3 * layer for layer in range(evidence.layers)]


@pytest.mark.parametrize("method", [Calibrated(), *(selector for selector, _ in SELECTORS.values()), EPIC(), ByLayer()])
def test_a_turn_starts_from_the_pages_of_the_last_and_the_answer_does_not_depend_on_it(new_engine, profile, method):
    engine = new_engine(profile=profile)
    without_cache = new_engine(profile=profile, prefix_cache=False)
    turns = [turn(10), turn(11, (30,)), turn(12, ()), turn(13, (12,))]
    earlier_length = 0
    for count in range(1, len(turns) + 1):
        prompt = chat(*turns[:count])
        done = engine.generate(prompt, FOUR, method)
        assert_same_answer(done, without_cache.generate(prompt, FOUR, method))
        assert done.usage.prefix_hit == earlier_length // 8 * 8
        earlier_length = done.usage.prompt_tokens


def test_a_round_is_shared_only_with_the_same_question_method_and_salt(new_engine, uncached):
    engine = new_engine(pages=200)
    engine.generate(chat(turn(20, question="Who was it?")), FOUR, ProphetKV(0.3))
    same = chat(turn(20, question="Who was it?"), turn(21, ()))
    plain = Prompt.from_ids((), (), engine.tokenize(same).ids)
    first_chunk = engine.tokenize(same).chunk_spans[0][0]
    for prompt, method in [
        (chat(turn(20, question="Who was it!"), turn(21, ())), ProphetKV(0.3)),
        (same, ProphetKV(0.2)),
        (same, EPIC(0.3)),
        (same, Method(ProphetKV(0.3), transform=Halve())),
        (same, FullPrefill()),
        (replace(same, cache_salt="other"), ProphetKV(0.3)),
        (replace(same, one_round=True), ProphetKV(0.3)),
    ]:
        done = engine.generate(prompt, FOUR, method)
        assert done.usage.prefix_hit <= first_chunk
        assert_same_answer(done, uncached.generate(prompt, FOUR, method))
    assert_same_answer(engine.generate(plain, FOUR), uncached.generate(plain, FOUR))
    assert engine.generate(same, FOUR, ProphetKV(0.3)).usage.reused == 0


@dataclass(frozen=True)
class Halve(Transform):
    def apply(self, keys, values, place):
        return keys / 2, values


def test_the_same_request_again_reports_its_selection_again(engine):
    first, again = (engine.generate(chat(turn(22)), FOUR, ProphetKV()) for _ in range(2))
    assert first.blend.recomputed == again.blend.recomputed != []


def test_one_round_selects_among_all_documents_by_the_last_question(uncached):
    earlier_selection = lambda question, **options: [
        position
        for position in uncached.generate(
            chat(turn(23), turn(24, (), question=question), **options), FOUR, ProphetKV(0.3)
        ).blend.recomputed
    ]
    assert earlier_selection("Who?") == earlier_selection("And then, where?")
    assert earlier_selection("Who?", one_round=True) != earlier_selection("And then, where?", one_round=True)


def test_samples_of_a_conversation_equal_those_without_the_cache(engine, uncached):
    sampling = Sampling(4, temperature=1, seed=0, n=3, ignore_eos=True)
    for prompt in (chat(turn(25)), chat(turn(25), turn(26, ())), chat(turn(25), turn(26))):
        answers = [each.generate(prompt, sampling, ProphetKV()).answers for each in (engine, uncached)]
        assert [one.token_ids for one in answers[0]] == [other.token_ids for other in answers[1]]


def test_an_encoders_extra_tokens_move_the_rounds_along(engine, uncached):
    method = Method(ProphetKV(0.3), encoder=Wrapped(SOFT))
    first = engine.generate(chat(turn(27)), FOUR, method)
    second = engine.generate(chat(turn(27), turn(28)), FOUR, method)
    assert second.usage.prefix_hit == first.usage.prompt_tokens // 8 * 8
    assert_same_answer(second, uncached.generate(chat(turn(27), turn(28)), FOUR, method))


def test_a_transform_gets_the_features_of_each_token_of_a_slice(uncached):
    @dataclass(frozen=True)
    class ByFeature(Transform):
        def features(self, prompt, detokenize):
            return prompt.chunk_positions[:, None] / 50

        def apply(self, keys, values, place):
            return keys, values * place.features[:, :, None]

    prompt = PROMPTS["slices and links"]
    plain, edited = (uncached.inspect(prompt, method).kv.values for method in (EPIC(0), ByFeature()))
    at = prompt.chunk_positions
    np.testing.assert_allclose(edited[:, at], plain[:, at] * (at / 50)[None, :, None, None], rtol=1e-5)


def test_named_positions_are_recomputed_in_every_round_and_a_gap_is_refused(uncached):
    tokens = uncached.tokenize(PROMPTS["three rounds"])
    positions = tokens.chunk_positions[::9].tolist()
    assert uncached.generate(tokens, FOUR, Positions(positions)).blend.recomputed == positions
    with pytest.raises(JblendError, match="not that of a chunk token"):
        uncached.generate(tokens, FOUR, Positions([tokens.chunk_spans[0][1]]))


def test_a_gap_counts_as_computed(engine):
    processor = engine.input_processor
    request = processor.make_request(with_gaps(1), None, EPIC(1.0))
    assert compute_share(processor.config, request, request.prompt.chunk_positions) == 1


def test_there_is_one_gap_between_each_two_chunks():
    assert Prompt.from_ids([1], [[2], [3]], [4], [[9]]).ids == (1, 2, 9, 3, 4)
    assert Prompt.from_ids([1], [[2], [3]], [4], [[]]) == Prompt.from_ids([1], [[2], [3]], [4])
    with pytest.raises(JblendError, match="2 gaps for 2 chunks"):
        Prompt.from_ids([1], [[2], [3]], [4], [[9], [9]])


def test_linked_neighbours_have_the_features_of_one_chunk_and_others_do_not_count_as_cut_off(engine):
    whole = ids(30, 60)
    first, second = Source(whole[:25]), Source(whole[25:], context=whole[5:25])

    def features(*sources):
        prompt = Prompt.from_ids(ids(31, 5), [source.ids for source in sources], ids(32, 3))
        return engine.input_processor.features(replace(prompt, sources=sources))

    np.testing.assert_array_equal(features(first, second), features(Source(whole)))
    other = Source(ids(33, 25))
    linked, unlinked = features(other, second), features(other, Source(second.ids))
    assert unlinked[25:, 13].all() and not linked[:, 10:14].any()
    np.testing.assert_array_equal(linked[:, :10], unlinked[:, :10])
