"""Each metric on worked examples of its public definition."""

import numpy as np
import pytest
from scipy.special import log_softmax
from scipy.stats import entropy

from jblend.evaluation import metrics
from jblend.selectors import EPIC, CacheBlend, FullPrefill, ProphetKV, QCFuse
from tests import tiny
from tests.scheduler.world import CONFIG, simulated


@pytest.mark.parametrize(
    ("answer", "gold", "f1", "exact"),
    [
        ("The Eiffel Tower!", ["eiffel  tower"], 1, 1),
        ("Denver Broncos team", ["Carolina Panthers", "the Broncos"], 0.5, 0),  # precision 1/3, recall 1
        ("no no no", ["no no yes yes"], 4 / 7, 0),  # words count as often as both have them
        ("U.S.-led", ["usled"], 1, 1),  # punctuation goes without leaving a space
        ("a-ha", ["aha"], 1, 1),  # and before the articles do
        ("“theatre”", ["theatre"], 0, 0),  # only ASCII punctuation
        ("the", ["a"], 0, 1),  # LongBench's F1 of nothing is 0
        ("", ["Paris"], 0, 0),
    ],
)
def test_word_f1_and_exact_match_are_longbenchs(answer, gold, f1, exact):
    assert (metrics.word_f1(answer, gold), metrics.exact_match(answer, gold)) == (pytest.approx(f1), exact)


@pytest.mark.parametrize(
    ("answer", "want"),
    [("police kill the gunman", 1), ("the gunman kill police", 0.5), ("the gunman", 2 / 3), ("", 0)],
)
def test_rouge_l_is_the_f_measure_of_the_longest_common_subsequence_of_stems(answer, want):
    assert metrics.rouge_l(answer, ["elsewhere", "Police killed the gunman."]) == pytest.approx(want)


def test_string_match_is_the_share_of_references_found_in_any_case():
    assert metrics.string_match("They are abcde and 12345.", ["ABCDE", "234", "FGHIJ", "54321"]) == 0.5


def test_kl_goes_from_full_prefill_to_the_blend_and_averages_over_tokens():
    full, blend = log_softmax(np.random.default_rng(0).normal(0, 3, (2, 5, 40)), -1)
    assert metrics.kl(full, blend) == pytest.approx(entropy(np.exp(full), np.exp(blend), axis=1).mean())
    assert metrics.kl(np.array([[0, -np.inf]]), np.array([[np.log(0.5), -np.inf]])) == pytest.approx(np.log(2))


def test_the_share_of_compute_counts_the_probe_and_the_drift_pass():
    prompt, processor = tiny.prompt(0, chunks=(40, 48)), simulated().input_processor  # 100 tokens
    share = lambda selector, at: metrics.compute_share(CONFIG, processor.make_request(prompt, None, selector), at)
    layer, projection, head = 48 * (160 + 96 + 3 * 64), 48 * 160, 96
    cost = lambda positions: sum(layer + 2 * head * (at + 1) for at in positions)
    full, question = 3 * cost(range(100)), range(93, 100)
    plain = 3 * cost([*range(5), 10, 50, *question])
    probe = cost(question) + 7 * projection + head * sum(at + 1 for at in question)
    assert share(EPIC(0.1), [10, 50]) == pytest.approx(plain / full)
    assert share(QCFuse(0.1, 1.0, [1]), [10, 50]) == pytest.approx((plain + probe) / full)
    assert share(CacheBlend(0.1), [10, 50]) == pytest.approx((plain + cost(range(93)) + 93 * projection) / full)
    assert share(FullPrefill(), []) == 1 < share(ProphetKV(1), range(5, 93))
