"""`evaluate` and `jblend eval`, on the tiny model."""

import json
import signal
import subprocess
import sys
import time
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import entropy

from jblend import Engine, JblendError
from jblend.evaluation import evaluate
from jblend.evaluation.configuration import read_sweep
from jblend.evaluation.joining import join_rows
from jblend.evaluation.rows import open_rows, read_rows
from jblend.methods import APE
from jblend.selectors import EPIC, ProphetKV
from tests import tiny
from tests.evaluation.test_tasks import squad

pytestmark = pytest.mark.xdist_group("sweep")
CONFIGS = Path(__file__).parents[2] / "configs"
MINE = """
from dataclasses import dataclass
from jblend import selectors

@dataclass(frozen=True)
class Mine(selectors.Selector):
    sign: int = 1

    def score(self, evidence):
        return self.sign * evidence.offset_in_chunk
"""


@pytest.fixture(scope="module")
def config(folder, tmp_path_factory):
    here = tmp_path_factory.mktemp("sweep")
    (here / "mine.py").write_text(MINE)
    task = {"file": squad(here / "squad.json"), "examples": 6, "chunks": 3, "system": "", "max_tokens": 5}
    return {
        "models": [str(folder)],
        "tasks": [task | {"question": "{question}", "answer_start": ""}],
        "selectors": ["prophetkv", "epic", {"name": f"{here}/mine.py:Mine", "sign": -1, "preamble": "none"}],
        "ratios": [0.3],
        "preambles": [list(tiny.PREAMBLE), "none"],
        "timed": 2,
        "engine": {name: value for name, value in tiny.SETTINGS.items() if name != "preamble"},
    }


@pytest.fixture(scope="module")
def whole(config, tmp_path_factory):
    """The rows of one run, its file, and its engine's stats."""
    path, kept = tmp_path_factory.mktemp("rows") / "rows.jsonl", []
    with pytest.MonkeyPatch.context() as patch:
        load = Engine.from_settings
        patch.setattr(Engine, "from_settings", lambda *given, **named: kept.append(load(*given, **named)) or kept[0])
        return evaluate(config, path), path, kept[0].stats


def timeless(rows):
    rows = deepcopy(rows)
    for result in (result for row in rows for result in row["results"]):
        result["first_token_seconds"] = result["first_token_seconds"] is not None
    return rows


def results(row):
    return {(each["selector"], each["preamble"] == "none"): each for each in row["results"]}


def test_a_row_holds_the_controls_and_the_figures_of_the_reference(config, whole, engine, reference):
    task = read_sweep(config).tasks[0]
    for index, row in enumerate(whole[0]):
        prompt, found = task.prompt(index, engine.input_processor), results(row)
        assert len(found) == 10 and {name for name, _ in found} >= {"full prefill", "no recompute", "random"}
        full, gold = (
            engine.generate(prompt, task.sampling, ProphetKV(1)),
            engine.input_processor.tokenize_document(row["answers"][0])[:-2],
        )
        exact = reference.blend(prompt, full.token_ids, 1).logprobs
        for name, ratio in (("prophetkv", 0.3), ("no recompute", 0)):
            for bare, preamble in ((True, ()), (False, tiny.PREAMBLE)):
                scored, golden = (
                    reference.blend(prompt, ids, ratio, preamble=preamble) for ids in (full.token_ids, gold)
                )
                result = found[name, bare]
                assert result["kl"] == pytest.approx(
                    entropy(np.exp(exact), np.exp(scored.logprobs), axis=1).mean(), 1e-2
                )
                assert result["gold_logprob"] == pytest.approx(golden.logprobs[range(len(gold)), gold].sum(), abs=1e-2)
                assert result["same_answer"] == (result["answer"] == full.text)
                assert (result["first_token_seconds"] is not None) == (index < 2)
        assert found["prophetkv", False]["answer"] == engine.generate(prompt, task.sampling, ProphetKV(0.3)).text
        assert found["Mine(sign=-1)", True]["kl"] == pytest.approx(found["epic", True]["kl"], 1e-3)


def test_each_chunk_is_encoded_once_behind_each_preamble(config, whole, engine):
    task = read_sweep(config).tasks[0]
    chunks = {ids for index in range(6) for ids in task.prompt(index, engine.input_processor).chunks}
    assert whole[2].chunk_misses == 2 * len(chunks) < 2 * 6 * 3


def test_a_sweep_that_is_killed_resumes_to_the_same_rows(config, whole, tmp_path, jblend):
    (file := tmp_path / "sweep.json").write_bytes(json.dumps(config, indent=1).replace("\n", "\r\n").encode("utf-16"))
    path = tmp_path / "rows.jsonl"
    with subprocess.Popen([sys.executable, "-m", "jblend", "eval", file, "-o", path], stderr=subprocess.DEVNULL) as run:
        while run.poll() is None and not (path.exists() and path.stat().st_size):
            time.sleep(0.002)
        run.kill()
    assert run.returncode == -signal.SIGKILL and len(list(read_rows(path))) < 6
    path.write_bytes(path.read_bytes() + whole[1].read_bytes()[:300])  # as a kill in mid-write leaves it
    status, out, err = jblend("eval", file, "-o", path)
    assert (status, out.split(".")[0]) == (0, "6 examples, 0 with failures") and "left" in err
    assert timeless(map_lines(path)) == timeless(whole[0])


def map_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_shards_make_up_the_same_rows(config, whole, tmp_path):
    paths = [tmp_path / "0.jsonl", tmp_path / "1.jsonl"]
    assert [len(evaluate(config, path, shard=f"{path.stem}/2")) for path in paths] == [3, 3]
    assert timeless(join_rows(read_rows(paths))) == timeless(whole[0])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda c: c.update(selectors=[{"name": "prophetkv", "label": "epic"}]), 'epic.is was "EPIC.*another `label`'),
        (lambda c: c.update(timed=3), "timed was 2 and is now 3"),
        (lambda c: c["tasks"][0].update(chunks=2), "task.chunks was 3 and is now 2"),
        (lambda c: c["tasks"][0].update(part=[0, 0.5]), "task.part was"),
        (lambda c: c["tasks"][0].update(name="other"), "which this configuration has not"),
        (lambda c: c["engine"].update(dtype="float16"), "engine.dtype was null"),
    ],
)
def test_changed_settings_are_refused_and_nothing_is_lost(config, whole, change, cause):
    before, changed = whole[1].read_bytes(), deepcopy(config)
    change(changed)
    with pytest.raises(JblendError, match=cause):
        evaluate(changed, whole[1])
    assert whole[1].read_bytes() == before


def test_a_changed_profile_is_refused_and_so_are_a_second_writer_and_a_file_of_another_kind(config, whole, profile):
    with pytest.raises(JblendError, match="profile was"):
        evaluate(config | {"engine": config["engine"] | {"profile": profile}}, whole[1])
    with open_rows(whole[1]), pytest.raises(JblendError, match="another sweep is writing"):
        evaluate(config, whole[1])
    file = Path(config["tasks"][0]["file"])
    before = file.read_bytes()
    with pytest.raises(JblendError, match="line 1"):
        evaluate(config, file)
    assert file.read_bytes() == before


def test_rows_of_a_profile_that_an_earlier_release_shipped_go_on_with_it(config, profile, tmp_path, monkeypatch):
    config = config | {"selectors": ["default"]}
    path = tmp_path / "rows.jsonl"
    (first,) = evaluate(config | {"engine": config["engine"] | {"profile": profile}}, path, shard="1/6")
    monkeypatch.setattr("jblend.evaluation.sweep.earlier_shipped_profile", {first["settings"]["profile"]: profile}.get)
    assert evaluate(config, path, shard="2/6")[0]["settings"]["profile"] == first["settings"]["profile"]


def test_failures_are_counted_in_their_rows(config):
    class Broken(EPIC):
        def score(self, evidence):
            raise ValueError("on purpose")

    tasks = [config["tasks"][0] | {"examples": 1}, {"generator": "needles", "examples": 1}]
    fits, too_long = evaluate(config | {"selectors": [Broken()], "preambles": ["none"], "tasks": tasks})
    assert [bool(each["error"]) for each in fits["results"]] == [False, True, False, False]
    assert "on purpose" in fits["results"][1]["error"]
    assert all("over the model's context" in each["error"] for each in too_long["results"])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"ratio": 0.1}, "did you mean ratios"),
        ({"ratios": [15]}, "from 0 to 1"),
        ({"models": "one"}, "models must be a list"),
        ({"selectors": ["qcfuze"]}, "did you mean qcfuse"),
        ({"selectors": ["absent.py:Mine"]}, "cannot read absent.py"),
        ({"selectors": ["epic", {"name": "prophetkv", "label": "epic"}]}, "two different selectors have the label"),
        ({"preambles": ["long"]}, "preamble must be"),
        ({"tasks": [{"generator": "needles"}] * 2}, "two tasks are called"),
        ({"tasks": [{"generator": "needles", "part": [0, 0.5]}]}, "no meaning for a generator"),
        ({"tasks": [{"generator": "needles", "question": "Well?"}]}, "holds {question}"),
        (
            {"tasks": [{"generator": "needles", "examples": 10**9}]},
            "examples must be less than or equal to 100000, not 1000000000",
        ),
        ({"metrics": "mine.py:score"}, "metrics must be a list"),
        ({"metrics": ["word_f1"]}, 'metric 1: it must be a function or "FILE.py:FUNCTION"'),
        ({"metrics": ["absent.py:score"]}, "cannot read absent.py"),
        ({"metrics": [lambda answer, gold: 1]}, "it has no name"),
        ({"metrics": {"kl": lambda answer, gold: 1}}, "the name 'kl' is taken"),
        ({"metrics": {"mine": lambda answer: 1}}, "mine must take the answer and the list of gold answers"),
        ({"version": 2}, "version must be"),
    ],
)
def test_a_bad_configuration_names_its_cause(config, change, cause):
    with pytest.raises(JblendError, match=cause):
        evaluate(config | change)


@pytest.mark.parametrize(("store", "want"), [("kv", "{}/kv"), ("memory://kv", "memory://kv")])
def test_a_store_is_found_from_the_configurations_folder(tmp_path, store, want):
    table = {"models": ["any"], "tasks": [{"generator": "needles", "examples": 1}], "engine": {"store": store}}
    (path := tmp_path / "sweep.json").write_text(json.dumps(table))
    assert str(read_sweep(path).settings.store) == want.format(tmp_path)


@pytest.mark.parametrize("path", [*CONFIGS.glob("eval-*.toml"), *CONFIGS.glob("quality/*.toml")], ids=lambda p: p.name)
def test_the_shipped_configurations_are_valid(path, monkeypatch, config):
    examples = read_sweep(config).tasks[0].chosen * 200
    monkeypatch.setattr("jblend.evaluation.tasks.task.Task.file_examples", examples)
    monkeypatch.setattr("jblend.methods.load", lambda _: APE())  # stands for a file that the user trains
    assert len(read_sweep(path).methods) >= 4
