"""APE against its formula, in dense NumPy."""

import numpy as np
import pytest
from scipy.special import logsumexp

from jblend import Engine, JblendError, Method, Sampling
from jblend.config.settings import Settings
from jblend.methods import APE
from jblend.selectors import Positions, ProphetKV, QCFuse
from tests import tiny
from tests.reference import softmax

EIGHT = Sampling(8, ignore_eos=True)


def by_the_formula(reference, prompt, answer, temperature, scale, recomputed=()):
    """Attend to the reused keys and to the others apart, and weigh the two by their log-sum-exps."""
    kv = np.concatenate([reference.encode(chunk, prompt.prefix) for chunk in prompt.chunks], 2)
    reused_positions = set(range(len(prompt.prefix), len(prompt.prefix) + kv.shape[2])) - set(recomputed)

    def attend(scores, allowed):
        is_reused = np.isin(np.arange(scores.shape[-1]), list(reused_positions))
        shares = softmax(scores, allowed)
        for row in np.flatnonzero((allowed & is_reused).any(1)):
            reused, others = allowed[row] & is_reused, allowed[row] & ~is_reused
            sharpened, plain = scores[:, row] / temperature, scores[:, row]
            sums = [logsumexp(sharpened[:, reused], 1) * scale * temperature, logsumexp(plain[:, others], 1)]
            weights = softmax(np.stack(sums, 1), True)
            shares[:, row] = weights[:, :1] * softmax(sharpened, reused) + weights[:, 1:] * softmax(plain, others)
        return shares

    return reference.answer_over(prompt, kv, answer, [set(recomputed)] * reference.layers, attend)


@pytest.mark.parametrize("attention", ["auto", "xla"])
@pytest.mark.parametrize(("temperature", "scale", "prefix"), [(0.9, 0.9, 5), (0.5, 1.0, 0), (1.0, 0.6, 40)])
def test_ape_equals_its_formula(new_engine, reference, attention, temperature, scale, prefix):
    engine, prompt = new_engine(attention=attention), tiny.prompt(1, prefix=prefix)
    done = engine.generate(prompt, EIGHT, APE(temperature, scale))
    want = by_the_formula(reference, prompt, done.token_ids, temperature, scale)
    np.testing.assert_allclose(done.logprobs, want.max(1), atol=1e-3)
    np.testing.assert_allclose(engine.score(prompt, done.token_ids, APE(temperature, scale)), want, atol=1e-3)
    assert abs(want - by_the_formula(reference, prompt, done.token_ids, 1, 1)).max() > 0.1
    assert done.usage.recomputed == 0


def test_ape_equals_its_formula_in_a_gpus_form(folder, reference):
    settings = Settings.parse(tiny.SETTINGS | {"attention": "triton", "dtype": "float32", "page_size": 16})
    engine, prompt = Engine.from_settings(folder, settings, emulate_gpu=True), tiny.prompt(1, chunks=(23, 9))
    want = by_the_formula(reference, prompt, [5], 0.9, 0.9)
    np.testing.assert_allclose(engine.score(prompt, [5], APE()), want, atol=1e-3)


def test_a_recomputed_token_is_no_longer_rescaled(engine, reference):
    prompt, positions = tiny.prompt(2), [5, 28, 29, 70]
    got = engine.score(prompt, [5, 6], Method(Positions(positions), encoder=APE(), transform=APE()))
    np.testing.assert_allclose(got, by_the_formula(reference, prompt, [5, 6], 0.9, 0.9, positions), atol=1e-3)


def test_samples_that_copy_a_page_of_reused_keys_still_rescale_them(engine, reference):
    prompt = tiny.prompt(3, question=2)
    for answer in engine.generate(prompt, Sampling(3, n=3, temperature=1, seed=0, ignore_eos=True), APE()).answers:
        want = by_the_formula(reference, prompt, answer.token_ids, 0.9, 0.9)
        np.testing.assert_allclose(answer.logprobs, want[range(3), answer.token_ids], atol=1e-3)


def test_ape_changes_no_other_request_of_its_batch_and_survives_preemption(engine, new_engine):
    methods, long = [QCFuse(0.2), APE(), None, APE(0.7, 0.8)], Sampling(40, ignore_eos=True)
    small = new_engine(pages=25)
    small.warmup(methods)
    compiles = small.stats.compiles
    for seed, method in enumerate(methods):
        small.submit(tiny.prompt(seed), long, method)
    for seed, done in enumerate(small.run()):
        np.testing.assert_allclose(
            done.logprobs, engine.generate(tiny.prompt(seed), long, methods[seed]).logprobs, atol=1e-3
        )
    assert small.stats.preemptions >= 2 and small.stats.compiles == compiles


def test_an_exponent_is_refused_beside_a_probe(engine):
    with pytest.raises(JblendError, match="needs no probe and no drift"):
        engine.generate(tiny.prompt(4), EIGHT, Method(ProphetKV(), transform=APE()))
