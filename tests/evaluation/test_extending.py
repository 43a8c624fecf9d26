"""A finished sweep takes new methods and the user's own metrics, on the tiny model."""

import json
import math
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from jblend import Engine, JblendError
from jblend.evaluation import evaluate, report
from jblend.evaluation.user_metrics import load_metrics
from tests.evaluation.test_sweep import map_lines
from tests.released import workloads
from tests.released.test_formats import V1, assert_holds

pytestmark = pytest.mark.xdist_group("extending")
RELEASED = map_lines(V1 / "rows.jsonl")
RELEASED_TASK = workloads.SWEEP["tasks"][0] | {"question_span": False}
FEWER = workloads.SWEEP | {"selectors": ["default"], "tasks": [RELEASED_TASK]}
MORE = workloads.SWEEP | {"selectors": ["epic", *workloads.SWEEP["selectors"]]}


@pytest.fixture
def path(folder, tmp_path, monkeypatch):
    """A finished sweep, as release 03cfd6c wrote it."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(folder, "tiny")
    return Path(shutil.copyfile(V1 / "rows.jsonl", "rows.jsonl"))


@pytest.fixture
def selectors_run(monkeypatch):
    """The class names of the selectors of the requests that reach an engine."""
    names = []
    run_requests = Engine.run_requests

    def spy(engine, requests):
        names.extend(type(request.selector).__name__ for request in requests)
        return run_requests(engine, requests)

    monkeypatch.setattr(Engine, "run_requests", spy)
    return names


def test_released_rows_take_a_new_method_and_a_kill_loses_nothing(path, selectors_run):
    rows = evaluate(MORE, path)
    assert set(selectors_run) == {"FullPrefill", "EPIC"}
    for row, released in zip(rows, RELEASED, strict=True):
        assert [result["selector"] for result in row["results"][1:3]] == ["epic", "epic"]
        assert row["results"][:1] + row["results"][3:] == released["results"]
    finished = path.read_bytes()
    assert finished.startswith((V1 / "rows.jsonl").read_bytes())

    path.write_bytes(finished[:-500])  # as a kill in mid-write leaves it
    assert report(path).left_out == {("tiny", "needles"): 1}
    assert evaluate(MORE, path) == rows and path.read_bytes() == finished

    selectors_run.clear()
    assert [result["selector"] for result in evaluate(FEWER, path)[0]["results"]].count("epic") == 0
    assert evaluate(MORE, path) == rows and path.read_bytes() == finished and not selectors_run


def test_methods_that_are_added_to_shards_equal_those_of_one_run(path):
    shards = {"1/2": Path("1.jsonl"), "2/2": Path("2.jsonl")}
    for shard, file in shards.items():
        evaluate(FEWER | {"selectors": ["epic"]}, file, shard=shard)
    for (shard, file), released in zip(shards.items(), RELEASED, strict=True):
        (row,) = evaluate(FEWER, file, shard=shard)
        assert_holds(row["results"][1:3], released["results"][1:3])
    made = report(list(shards.values()))
    assert all(text in made.markdown for text in ("all 2 questions", "| epic |", "| default |"))


def test_a_method_that_is_added_on_another_device_is_warned_of(path, caplog):
    stored = map_lines(path)[0] | {"device": "a GPU"}
    stored["results"][0]["answer"] = "another"
    path.write_text(json.dumps(stored) + "\n")
    (row,) = evaluate(MORE, path, shard="1/2")
    assert "full prefill's answer differs" in caplog.text and row["results"][0]["answer"] == "another"
    report(path)
    assert "2 kinds of device" in caplog.text


def test_a_metric_scores_the_stored_answers_and_again_when_its_file_changes(path, selectors_run, jblend):
    Path("sweep").mkdir()
    Path("sweep/sweep.json").write_text(json.dumps(workloads.SWEEP | {"metrics": ["mine.py:sixes"]}))
    for answers_per_six in (6, 3):
        Path("sweep/mine.py").write_text(f"def sixes(answer, gold): return answer.count('6') / {answers_per_six}")
        first, _ = evaluate("sweep/sweep.json", path)
        assert [result["sixes"] * answers_per_six for result in first["results"]] == [3, 3, 3, 3, 0, 3, 3, 0, 3, 3, 3]
    evaluate("sweep/sweep.json", path)
    assert len(map_lines(path)) == 6 and not selectors_run
    status, out, _ = jblend("report", path, "--metric", "sixes")
    mean = sum(row["results"][0]["answer"].count("6") / 3 for row in RELEASED) / 2
    assert status == 0 and "| ratio | sixes |" in out and f"| full prefill |  | 1 | {mean:.3f} |" in out
    assert Path("rows-report/1-tiny-needles-sixes.pdf").exists()


def test_a_metric_that_fails_stops_the_sweep_and_the_answers_are_kept(path, selectors_run):
    path.unlink()
    with pytest.raises(JblendError, match="example 0: the metric mine, on the answer '666': it failed: IndexError"):
        evaluate(FEWER | {"metrics": {"mine": lambda answer, gold: gold[1]}}, path)
    selectors_run.clear()
    calls = []
    mended = {"mine": lambda answer, gold: calls.append((answer, gold)) or np.bool_(answer == "666")}
    (row,) = evaluate(FEWER | {"metrics": mended}, path, shard="1/2")
    assert [result["mine"] for result in row["results"]] == [1, 1, 1, 0, 1, 1, 1] and not selectors_run
    assert calls == [("666", ["24176"]), ("2\ufffd\x19", ["24176"])]


@pytest.mark.parametrize("value", [math.nan, np.float32("inf"), None, "1", [1.0], np.ones(2)], ids=repr)
def test_a_score_must_be_a_finite_number(value):
    (metric,) = load_metrics({"mine": lambda answer, gold: value}, Path())
    with pytest.raises(JblendError, match="the metric mine, on the answer 'noon': its value must be a finite number"):
        metric.score("noon", ["six"])


@pytest.mark.parametrize(("code", "cause"), [("score = 3", "defines no function"), ("def (", "failed: .*SyntaxError")])
def test_a_metrics_file_must_define_it(tmp_path, code, cause):
    (tmp_path / "mine.py").write_text(code)
    with pytest.raises(JblendError, match=f"(?s)mine.py {cause}"):
        load_metrics(["mine.py:score"], tmp_path)


class Longer:
    def __init__(self, least):
        self.least = least

    def __call__(self, answer, gold):
        return len(answer) > self.least


@pytest.mark.parametrize(
    "make",
    [
        Longer,
        lambda least: lambda answer, gold: len(answer) > least,
        lambda least: lambda answer, gold, least=least: len(answer) > least,
        lambda least: partial(lambda answer, gold, least: len(answer) > least, least=least),
        lambda least: eval(f"lambda answer, gold: len(answer) > {least}"),
    ],
    ids=["object", "closure", "default", "partial", "no source"],
)
def test_a_function_with_another_constant_counts_as_other_code(make):
    first, same, other = load_metrics({"first": make(3), "same": make(3), "other": make(4)}, Path())
    assert first.source_hash == same.source_hash != other.source_hash
