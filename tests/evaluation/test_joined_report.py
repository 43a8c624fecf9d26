"""`report` from Python, on rows whose right answers are known: joining sweeps, the user's metrics, and the plots."""

import csv
import os
from itertools import combinations
from xml.etree import ElementTree

import numpy as np
import pytest

from jblend import JblendError
from jblend.evaluation import report
from tests.evaluation.test_report import HOSTILE, save


def sweep(scores_by_label, timed=2, metric=None, code="a", **settings):
    """Rows with a score for each label and question. None is a failure. `metric` is the user's, and is 1 - score."""
    rows = []
    for index in range(len(next(iter(scores_by_label.values())))):
        methods = [{"selector": "full prefill", "ratio": 1.0, "preamble": None}]
        methods += [{"selector": label, "ratio": 0.2, "preamble": "none"} for label in scores_by_label]
        scores = [index % 2, *(each[index] for each in scores_by_label.values())]
        results = []
        for method, score in zip(methods, scores, strict=True):
            if score is None:
                results.append(method | {"answer": None, "error": "failed"})
                continue
            figures = {"word_f1": score, "kl": 1.1 - score, "compute_share": method["ratio"] + 0.05}
            figures |= {"first_token_seconds": index + 1 if index < timed else None}
            results.append(method | {"answer": "so", "error": None} | figures | ({metric: 1 - score} if metric else {}))
        recorded = {"task": {"metric": "word_f1"}, "methods": methods, "timed": timed} | settings
        recorded |= {"metrics": {metric: code}} if metric else {}
        row = {"version": 1, "model": "m", "task": "t", "index": index, "device": "cpu"}
        rows.append(row | {"settings": recorded, "results": results})
    return rows


def cells(made, selector, metric, *columns, questions="all"):
    lines = csv.DictReader(made.csv.splitlines())
    wanted = (questions, selector, metric)
    (line,) = (each for each in lines if (each["questions"], each["selector"], each["metric"]) == wanted)
    return [line[column] for column in columns]


def test_sweeps_are_joined_on_the_questions_that_they_share(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    longer = save(tmp_path / "longer.jsonl", sweep({"old": [1, 0, 1, 1, 0, 0, 0]}, timed=4))
    made = report([longer, sweep({"new": [0, 0, 1, 0]})])
    assert made.left_out == {("m", "t"): 3} and os.listdir() == ["longer.jsonl"]
    assert all(
        "the 4 questions that all methods share, with 3 left out" in text for text in (made.markdown, made.latex)
    )
    assert "left out 3 questions" in caplog.text and "new at 0.2 was run on 4 of 7" in caplog.text
    assert cells(made, "old", "word_f1", "mean", "minus_full", "examples", "left_out") == ["0.75", "0.25", "4", "3"]
    assert cells(made, "new", "word_f1", "mean", "minus_full") == ["0.25", "-0.25"]
    assert cells(made, "old", "first_token_seconds", "mean", "measured") == ["1.5", "2"]


def test_sweeps_whose_full_prefills_differ_are_warned_of(caplog):
    other = sweep({"new": [0, 0]})
    other[1]["results"][0]["answer"] = "otherwise"
    report(sweep({"old": [1, 0]}) + other)
    assert "full prefill's answer differs between the sweeps on 1 questions" in caplog.text


def with_another_definition(rows):
    rows[0]["settings"]["methods"][1]["is"] = "Other()"
    return rows


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        (
            [sweep({"a": [1]}), sweep({"b": [1]}, profile="x")],
            {},
            r'rows\[1\]\[0\]: .*profile was "nothing" and is now',
        ),
        (sweep({"a": [1]}) + with_another_definition(sweep({"a": [1]})), {}, "a.is was .*another `label`"),
        (sweep({"a": [1]}) + sweep({"b": [1, 1]})[1:], {}, "the methods share no question"),
        ([], {}, "no rows"),
        ([3], {}, r"rows\[0\] must be a path, a row, or a list"),
        ([{"kl": 1}], {}, "not a row"),
        ("absent.jsonl", {}, "cannot read absent.jsonl"),
        (sweep({"a": [1]}), {"output": 3}, "output must be a path"),
        (sweep({"a": [1]}), {"metric": len}, "metric must be a string"),
        (sweep({"a": [1]}), {"metric": "kl"}, "unknown score to lead with 'kl'"),
        (sweep({"a": [1]}, metric="judge"), {"metric": "juge"}, "did you mean judge"),
        (sweep({"a": [-6]}, metric="judge"), {"metric": "judge"}, "judge must be from 0 to 1, not 7"),
        (sweep({"a": [1]}, metric="judge") + sweep({"b": [1]}), {"metric": "judge"}, "b lacks scores of judge"),
    ],
)
def test_what_cannot_be_reported_names_its_cause(rows, options, cause):
    with pytest.raises(JblendError, match=cause):
        report(rows, **options)


def test_a_users_metric_can_lead_and_a_failure_scores_zero_in_it():
    made = report(sweep({"a": [0.5, 0, None, 1]}, metric="judge"), metric="judge")
    assert cells(made, "a", "judge", "mean", "minus_full", "failed") == ["0.375", "-0.125", "1"]
    assert cells(made, "a", "judge", "mean", "examples", questions="full prefill right") == ["0.25", "2"]
    assert "| ratio | judge |" in made.markdown and [name for _, _, name in made.figures] == ["kl", "judge"]


@pytest.mark.parametrize("first", [{}, {"metric": "judge", "code": "earlier"}])
def test_a_users_metric_is_blank_where_it_was_not_run_or_was_other_code(first, caplog):
    made = report(sweep({"old": [1, 0]}, **first) + sweep({"new": [0, 0]}, metric="judge"))
    assert [cells(made, name, "judge", "mean")[0] for name in ("full prefill", "old", "new")] == ["0.5", "", "1"]
    assert "judge is blank for 1 methods" in caplog.text


def test_a_metrics_name_stays_text_in_every_format(tmp_path):
    made = report(sweep({HOSTILE: [1, 0]}, metric=HOSTILE), tmp_path / "new/folder", metric=HOSTILE)
    assert r"| ratio | =cmd\|\<b\>\$x_1\$ \& 100%\\ \[2J |" in made.markdown
    assert r"ratio & =cmd\textbar{}\textless{}b\textgreater{}\$x\_1\$ \& 100\%" in made.latex
    shown = HOSTILE.replace("\x1b", " ")
    assert cells(made, "'" + shown, "'" + shown, "mean") == ["0.5"]
    stem = tmp_path / "new/folder/1-m-t-cmd-b-x_1-100-2J"
    texts = list(ElementTree.parse(stem.with_suffix(".svg")).getroot().itertext())
    assert shown in texts and f"{shown}, preamble none" in texts
    pdf = stem.with_suffix(".pdf").read_bytes()
    assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf


def test_each_axis_has_its_own_count_of_questions():
    figures = report(sweep({"a": [1, 0, 1, None, 0]}, timed=3)).figures
    by_ratio, by_compute, by_time = figures["m", "t", "kl"].axes
    labels = by_ratio.get_ylabel(), by_compute.get_xlabel(), by_time.get_xlabel()
    assert [label.split("\n")[1] for label in labels] == ["4 to 5 questions", "4 to 5 questions", "3 questions"]
    assert figures["m", "t", "word_f1"].axes[0].get_ylabel() == "word_f1\n5 questions"


def test_a_sweep_that_timed_nothing_has_no_panel_for_time():
    figure = report(sweep({"a": [1, 0]}, timed=0)).figures["m", "t", "kl"]
    assert [axes.get_xlabel().split("\n")[0] for axes in figure.axes] == ["ratio", "share of full prefill's compute"]


def test_equal_methods_keep_their_true_costs_and_their_intervals_stand_apart():
    figure = report(sweep(dict.fromkeys("abcdef", (1, 0, 1, 1)))).figures["m", "t", "word_f1"]
    figure.draw_without_rendering()
    for axes, cost in zip(figure.axes, (None, 0.25, 1.5), strict=True):
        segments = [segment for lines in axes.collections for segment in lines.get_segments()]
        bars = [axes.transData.transform(segment[0])[0] for segment in segments if segment[0][1] < segment[1][1]]
        assert len(bars) == 6 and min(abs(left - right) for left, right in combinations(bars, 2)) > 3  # pixels
        points = [line.get_xydata()[0] for line in axes.lines if line.get_marker() != "None"]
        if cost:
            np.testing.assert_allclose(points, [[cost, 0.75]] * 6)
