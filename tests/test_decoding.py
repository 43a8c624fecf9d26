"""Several samples, beams, penalties and the outputs for research, against the reference and brute force."""

import json
from itertools import product

import numpy as np
import pytest

from jblend import Engine, JblendError, Prompt, Sampling
from jblend.messages.completion import as_record
from jblend.selectors import FullPrefill, QCFuse
from tests import tiny
from tests.reference import Reference, softmax

BLEND = QCFuse(0.3, digest=1.0)


def blended(reference, prompt, answer):
    return reference.blend(prompt, answer.token_ids, 0.3, preamble=tiny.PREAMBLE).logprobs


def picked(logprobs, ids):
    return logprobs[np.arange(len(ids)), list(ids)]


@pytest.mark.parametrize("length_penalty", [0, 1, 2.5])
def test_a_wide_beam_over_a_vocabulary_of_five_equals_brute_force(tmp_path, length_penalty):
    tensors = {name: each[:5] if len(each) == 264 else each for name, each in tiny.weights().items()}
    folder = tiny.save(tmp_path, tensors, tokenizer=False, vocab_size=5)
    engine = Engine.from_pretrained(folder, page_size=4, pages=80, max_sequences=32, max_batched_tokens=8)
    prompt, reference = [1, 3, 4, 0, 0, 3], Reference(tiny.CONFIG, tensors)
    ends = {ids[: ids.index(2) + 1] if 2 in ids else ids for ids in product(range(5), repeat=3)}  # 2 is EOS
    score = lambda ids: picked(reference.full([*prompt, *ids])[5:], ids).sum() / len(ids) ** length_penalty
    best = sorted(ends, key=score, reverse=True)[:32]
    done = engine.generate(Prompt.from_ids(prompt, [], []), Sampling(3, beams=32, length_penalty=length_penalty))
    assert [tuple(each.token_ids) for each in done.answers] == best
    np.testing.assert_allclose([each.score for each in done.answers], list(map(score, best)), atol=1e-4)
    assert [each.finish_reason for each in done.answers] == ["stop" if ids[-1] == 2 else "length" for ids in best]


@pytest.mark.parametrize("options", [{"beams": 3}, {"n": 3, "temperature": 1, "seed": 1}])
@pytest.mark.parametrize("question", [7, 8, 0])  # the last page is part full, all but full, and a chunk's
def test_every_branch_of_a_blend_has_its_own_logits_and_the_prompt_is_computed_once(
    engine, reference, options, question
):
    prompt, before = tiny.prompt(40, question=question, cache_salt=str(options)), engine.stats
    done = engine.generate(prompt, Sampling(11, logits=True, top_logprobs=3, ignore_eos=True, **options), BLEND)
    assert len({tuple(each.token_ids) for each in done.answers}) == 3 and done.token_ids == done.answers[0].token_ids
    assert engine.stats.recomputed_tokens - before.recomputed_tokens == done.usage.recomputed
    assert done.usage.completion_tokens == 33 and done.ttft > 0
    for each in done.answers:
        want = blended(reference, prompt, each)
        np.testing.assert_allclose(np.log(softmax(each.logits, True)), want, atol=1e-3)
        np.testing.assert_allclose(each.logprobs, picked(want, each.token_ids), atol=1e-3)
        assert [list(top) for top in each.top_logprobs] == (-want).argsort()[:, :3].tolist()
    assert len(json.loads(json.dumps(as_record(done, False)))["answers"][2]["logits"]) == 11


def test_the_first_sample_is_the_answer_that_the_seed_gives_alone(engine):
    ask = lambda n: engine.generate(tiny.prompt(41), Sampling(9, n=n, temperature=1, seed=5))
    assert ask(1).token_ids == ask(2).token_ids != ask(2).answers[1].token_ids


def test_a_beam_ends_at_a_stop_string_and_has_nothing_after_it(engine):
    prompt, ask = tiny.prompt(43), lambda **more: engine.generate(prompt, Sampling(8, beams=4, logits=True, **more))
    stop = next(each for each in ask().text[1:] if each.isascii())
    done = ask(stop=stop, length_penalty=0)
    assert done.finish_reason == "stop" and len(done.logits) == len(done.token_ids) < 8
    assert not any(stop in each.text for each in done.answers) and stop in engine.detokenize(done.token_ids)
    assert "".join(engine.stream(prompt, Sampling(8, beams=4, stop=stop, length_penalty=0))) == done.text


def test_preempted_beams_and_samples_equal_those_of_a_roomy_run(engine, new_engine):
    tight = new_engine(pages=15, trace=10_000)
    work = [(tiny.prompt(44, (9,)), Sampling(70, ignore_eos=True), None)]
    for options in ({"beams": 2}, {"n": 2, "temperature": 1, "seed": 3}):
        work.append((tiny.prompt(45, (20, 9)), Sampling(30, ignore_eos=True, **options), BLEND))
    for later in work[1:]:
        for request in (work[0], later):
            tight.submit(*request)
        preempted, (_, done) = tight.stats.preemptions, tight.run()
        assert tight.stats.preemptions > preempted and not tight.stats.pages_in_use
        assert [each.token_ids for each in done.answers] == [each.token_ids for each in engine.generate(*later).answers]


def test_the_penalties_follow_their_definitions(engine, reference):
    prompt, options = tiny.prompt(46, ()), {"repetition_penalty": 1.4, "presence_penalty": 1, "frequency_penalty": -2}
    done = engine.generate(prompt, Sampling(40, logits=True, ignore_eos=True, **options))
    for at, (logits, token) in enumerate(zip(done.logits, done.token_ids, strict=True)):
        counts, seen = np.bincount(done.token_ids[:at], minlength=264), [*{*prompt.ids, *done.token_ids[:at]}]
        scores = logits.copy()
        scores[seen] = np.where(logits[seen] > 0, logits[seen] / 1.4, logits[seen] * 1.4)
        assert token == (scores - (counts > 0) + 2 * counts).argmax()
    want = reference.full([*prompt.ids, *done.token_ids])[len(prompt.ids) - 1 :]
    np.testing.assert_allclose(done.logprobs, picked(want, done.token_ids), atol=1e-3)
    assert done.token_ids != done.logits.argmax(1).tolist() and counts.max() > 2


@pytest.mark.parametrize("options", [{}, {"beams": 2}])
def test_the_prompts_log_probabilities_are_whole_on_a_prefix_hit_and_refused_for_a_blend(engine, reference, options):
    prompt, sampling = tiny.prompt(47), Sampling(2, prompt_logprobs=True, top_logprobs=2, **options)
    want = reference.full(prompt.ids)[:-1]
    for _ in ("cold", "warm"):
        done = engine.generate(prompt, sampling, FullPrefill())
        np.testing.assert_allclose(done.prompt_logprobs, picked(want, prompt.ids[1:]), atol=1e-3)
        assert [list(top) for top in done.prompt_top_logprobs] == (-want).argsort()[:, :2].tolist()
    assert max(done.top_logprobs[0].values()) >= done.logprobs[0] == done.top_logprobs[0][done.token_ids[0]]
    with pytest.raises(JblendError, match="positions that it reuses"):
        engine.generate(prompt, sampling)


def test_hidden_states_and_penalized_beams_equal_those_of_transformers(engine, folder):
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(1)  # test_smollm2.py says why
    peer, prompt = AutoModelForCausalLM.from_pretrained(folder), tiny.prompt(48)
    options = {"repetition_penalty": 1.5, "length_penalty": 0.5}
    done = engine.generate(prompt, Sampling(20, beams=4, hidden_layers=[1, 0], **options), FullPrefill())
    ids = torch.tensor([prompt.ids])
    beams = peer.generate(ids, max_new_tokens=20, num_beams=4, num_return_sequences=4, pad_token_id=2, **options)
    for each, beam in zip(done.answers, beams[:, ids.shape[1] :].tolist(), strict=True):
        assert (each.token_ids + [2] * 20)[: len(beam)] == beam
        states = peer(torch.tensor([[*prompt.ids, *each.token_ids[:-1]]]), output_hidden_states=True).hidden_states
        for layer in (0, 1):
            want = states[layer + 1][0, -len(each.token_ids) :].detach()
            np.testing.assert_allclose(each.hidden_states[layer], want, atol=1e-3)
    assert (done.logits, done.top_logprobs, done.prompt_logprobs) == (None, None, None)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"beams": 2, "n": 3}, "2 beams give only so many"),
        ({"beams": 2, "temperature": 1}, "no temperature"),
        ({"n": 5}, "max_sequences is 4"),
        ({"n": 0}, "n must be"),
        ({"beams": 4, "max_tokens": 200}, "4 answers of up to 200 need"),
        ({"hidden_layers": [3]}, "a hidden layer must be at most 2"),
        ({"hidden_layers": 1}, "hidden_layers must be a list"),
        ({"top_logprobs": 129}, "at most 128"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"min_p": 2}, "min_p"),
        ({"n": 2}, "a stream holds one answer"),
    ],
)
def test_decoding_that_cannot_work_is_refused(engine, options, cause):
    with pytest.raises(JblendError, match=cause):
        engine.stream(tiny.prompt(0), Sampling(**options))


@pytest.mark.parametrize("beams", [1, 2])
def test_a_stop_token_ends_an_answer_as_an_eos_does(engine, beams):
    prompt = tiny.prompt(3)
    free = engine.generate(prompt, Sampling(6, ignore_eos=True))
    token = free.token_ids[0 if beams > 1 else 3]
    done = engine.generate(prompt, Sampling(6, ignore_eos=True, stop_token_ids=[token], beams=beams, length_penalty=0))
    want = free.token_ids[: free.token_ids.index(token) + 1]
    assert (done.token_ids, done.finish_reason, done.text) == (want, "stop", engine.detokenize(want[:-1]))
    with pytest.raises(JblendError, match="stop_token_ids holds the token id 999"):
        engine.generate(prompt, Sampling(stop_token_ids=[999]))
