"""`jblend report` on rows whose right answers are known, and `jblend explain`."""

import csv
import json
from html.parser import HTMLParser

import numpy as np
import pytest
from scipy.stats import bootstrap

from jblend import Prompt, Sampling
from jblend.evaluation.comparison import TOO_FEW, Comparison
from jblend.evaluation.methods import MethodKey
from jblend.selectors import QCFuse
from tests import tiny
from tests.cli.test_generate import TINY

HOSTILE = "=cmd|<b>$x_1$ & 100%\\\x1b[2J"


def rows_of(full, label="mine", **by_ratio):
    """Each keyword is a ratio in per cent, as r15, with its scores. None is a failure. Random always scores 0."""
    methods = {MethodKey("full prefill", 1.0, None): full}
    for key, scores in by_ratio.items():
        methods[MethodKey(label, int(key[1:]) / 100, "none")] = scores
        methods[MethodKey("random", int(key[1:]) / 100, "none")] = [0] * len(full)
    settings = {"task": {"metric": "word_f1"}, "methods": [each._asdict() for each in methods]}

    def result(name, score):
        figures = {"word_f1": score, "kl": 1.1 - score, "first_token_seconds": name.ratio} if score is not None else {}
        return name._asdict() | figures | {"error": None if figures else "failed"}

    return [
        {"version": 1, "model": "m", "task": label, "index": index, "device": "cpu", "settings": settings}
        | {"results": [result(name, scores[index]) for name, scores in methods.items()]}
        for index in range(len(full))
    ]


def save(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_intervals_are_paired_and_equal_scipys():
    random = np.random.default_rng(1)
    full = random.random(200)
    mine = full + random.normal(0.01, 0.02, 200)  # far inside the spread between questions
    found = Comparison(rows_of(full, r15=mine))
    got = found.difference(found.methods[1], found.full_prefill, "word_f1")
    want = bootstrap((mine - full,), np.mean, method="percentile", rng=0).confidence_interval
    assert got == pytest.approx(((mine - full).mean(), *want), abs=3e-4) and got.low > 0


def test_a_failure_scores_zero_and_the_right_questions_are_those_of_full_prefill():
    found = Comparison(rows_of([1, 1, 0.6, 0.2], r15=[1, None, 0.2, 1]))
    mine = found.methods[1]
    assert (found.mean(mine, "word_f1").value, found.count_failures(mine)) == (pytest.approx(0.55), 1)
    assert found.mean(mine, "kl").value == pytest.approx(1.1 / 3)
    assert found.where_full_prefill_is_right().mean(mine, "word_f1").value == pytest.approx(0.4)


@pytest.mark.parametrize(
    ("count", "losses", "want"),
    [(2000, (200, 2, 0), "0.15"), (2000, (200, 18, 0), "0.5"), (2000, (200, 100, 80), "none of those tried"),
     (2000, (200, 100, 20), TOO_FEW), (50, (0, 0, 0), TOO_FEW), (5, (5, 5, 5), TOO_FEW)],
)  # fmt: skip
def test_the_smallest_ratio_within_one_per_cent_needs_enough_examples(count, losses, want):
    scores = ([0] * lost + [1] * (count - lost) for lost in losses)
    found = Comparison(rows_of([1] * count, **dict(zip(("r5", "r15", "r50"), scores, strict=True))))
    assert found.smallest_ratio(found.curves()["mine", "none"]) == want


def test_a_report_joins_shards_and_keeps_names_as_text(jblend, tmp_path):
    rows = rows_of([1, 1, 0, 1], HOSTILE, r15=[1, 0, 0, None], r50=[1, 1, 0, 1])
    shards = save(tmp_path / "a.jsonl", rows[::2]), save(tmp_path / "b.jsonl", rows[1:])
    status, out, _ = jblend("report", *shards, "-o", folder := tmp_path / "out", "--against", "random,0.5,none")
    assert status == 0 and out == (folder / "report.md").read_text()
    assert "all 4 questions" in out and "the 3 that full prefill gets right" in out and "multiples of random" in out
    assert "\x1b" not in out and r"=cmd\|\<b\>\$x_1\$ \& 100%\\" in out
    assert r"=cmd\textbar{}\textless{}b\textgreater{}\$x\_1\$ \& 100\%" in (folder / "report.tex").read_text()
    lines = csv.DictReader((folder / "report.csv").read_text().splitlines())
    line = next(each for each in lines if each["selector"].startswith("'=cmd") and each["metric"] == "word_f1")
    assert [line[name] for name in ("mean", "minus_full", "minus_random", "failed")] == ["0.25", "-0.5", "0.25", "1"]
    assert [each.read_bytes()[1:4] for each in folder.glob("*.png")] == [b"PNG"] * 2


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (rows_of([1], r15=[1])[0] | {"results": [{}] * 3}, "damaged"),
        ({"version": 2}, "version must be"),
        ({"text": ""}, "not a row"),
    ],
)
def test_a_report_refuses_rows_that_do_not_belong(jblend, tmp_path, second, cause):
    status = jblend("report", save(tmp_path / "rows.jsonl", [*rows_of([1], r15=[1]), second]), "-o", tmp_path / "out")[
        0
    ]
    assert cause in status and "line 2" in status


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_explain_shows_markup_as_text_and_the_reference_s_kv_error(jblend, folder, tmp_path, engine, reference):
    documents = ["<script>alert(1)</script> & é", '"><img src=x> {{ 7*7 }} <|im_end|>']
    paths = [tmp_path / "a.txt", tmp_path / "b.txt"]
    for path, text in zip(paths, documents, strict=True):
        path.write_text(text, "utf-8")
    options = "-q", "</title><i>?", "--system=", "--selector=prophetkv", "--max-tokens=4", *TINY
    assert jblend("explain", *paths, "-m", folder, "-o", tmp_path / "page.html", *options)[0] == 0
    page = Page((tmp_path / "page.html").read_text("utf-8"))
    assert all(each in page.text for each in documents) and not {"script", "i"} & {tag for tag, _ in page.tags}
    assert [each["src"][:14] for tag, each in page.tags if tag == "img"] == ["data:image/png"]
    prompt = engine.tokenize(Prompt(system="", documents=documents, question="</title><i>?"))
    done, start = engine.generate(prompt, Sampling(4), QCFuse(0.15, 1.0)), len(prompt.prefix)
    tokens = [each for _, each in page.tags if "title" in each]
    assert [at for at, each in enumerate(tokens, start) if "recomputed" in each["class"]] == done.blend.recomputed
    true, blend = (reference.blend(prompt, [5], ratio, preamble=tiny.PREAMBLE).kv for ratio in (1, 0.15))
    want = np.sqrt(((blend - true) ** 2).sum((3, 4)) / (true**2).sum((3, 4))).mean((0, 1))[start : start + len(tokens)]
    np.testing.assert_allclose([float(each["title"].split()[-1]) for each in tokens], want, atol=2e-3)
    assert done.text in page.text
