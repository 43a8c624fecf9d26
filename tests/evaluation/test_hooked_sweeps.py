"""Encoders and transforms in a sweep's file, and the commands that take them."""

import json

import pytest

from jblend import JblendError, Method, Prompt, Sampling
from jblend.evaluation import evaluate
from jblend.methods import APE
from jblend.selectors import EPIC
from tests import tiny
from tests.cli.test_generate import TINY
from tests.test_hooks import ScaleKeys

MINE = """
from jblend import Method, selectors
from tests.test_hooks import SOFT, ScaleKeys, Wrapped
wrapped = Wrapped(SOFT)
both = Method(selectors.EPIC(), transform=ScaleKeys())
"""
ROW = {"question": "When?", "documents": ["The ferry leaves at noon.", "The bakery opens at six."], "answers": ["noon"]}


@pytest.fixture
def sweep(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(MINE)
    engine = {name: value for name, value in tiny.SETTINGS.items() if name != "preamble"}
    config = {"models": [folder], "tasks": [{"rows": [ROW], "max_tokens": 3}], "engine": engine, "timed": 0}

    def run(selectors, **more):
        (row,) = evaluate(config | {"selectors": selectors, "preambles": ["none"]} | more)
        assert [result["error"] for result in row["results"] if result["error"]] == []
        return {(each["selector"], each["ratio"], each["preamble"]): each for each in row["results"]}

    return run


def test_each_way_to_name_a_hook_gives_its_method(sweep):
    results = sweep(
        [
            "ape",
            "mine.py:wrapped",
            "mine.py:both",
            {"name": "mine.py:ScaleKeys", "factor": 1.0},
            {"name": "epic", "transform": {"name": "mine.py:ScaleKeys", "factor": 0.5}},
            Method(EPIC(), transform=ScaleKeys()),
        ],
        ratios=[0.2, 0.4],
    )
    at_both_ratios = ("both", "ScaleKeys(factor=0.5) + epic", "ScaleKeys + EPIC", "random")
    assert results.keys() == {
        ("full prefill", 1, None),
        ("ape", 0, "prefix"),
        *((label, 0, "none") for label in ("wrapped", "ScaleKeys(factor=1.0)", "no recompute")),
        *((label, ratio, "none") for label in at_both_ratios for ratio in (0.2, 0.4)),
    }
    plain = results["no recompute", 0, "none"]
    assert results["ScaleKeys(factor=1.0)", 0, "none"]["kl"] == pytest.approx(plain["kl"], rel=1e-3)
    first, *others = (results[label, 0.4, "none"]["kl"] for label in at_both_ratios[:3])
    assert others == pytest.approx([first, first], rel=1e-3)
    for dearer in (("ape", 0, "prefix"), ("wrapped", 0, "none")):  # more passes of attention; more keys
        assert results[dearer]["compute_share"] > plain["compute_share"]


def test_the_default_reads_all_after_the_documents_and_a_published_method_only_the_question(sweep):
    """With no profile the two are one selector, but for that."""
    results = sweep(["default", {"name": "qcfuse", "digest": 1.0, "label": "qcfuse"}])
    assert results["default", 0.15, "none"]["compute_share"] > results["qcfuse", 0.15, "none"]["compute_share"]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"name": "epic", "encoder": "mine.py:ScaleKeys"}, "an instance of an Encoder"),
        ({"name": "mine.py:wrapped", "factor": 2}, "factor"),
        ({"transform": "mine.py:ScaleKeys", "factor": 2}, "factor"),
        ({"name": "ape", "temperature": 0}, "temperature"),
        ({"name": "qcfuse", "transform": "ape"}, "needs no probe"),
        ("mine.py:SOFT", "nor an Encoder, Transform or Method"),
    ],
)
def test_a_bad_entry_is_refused_before_anything_runs(sweep, entry, message):
    with pytest.raises(JblendError, match=message):
        sweep([entry])


def test_generate_takes_a_method_as_its_option_and_never_from_a_line(jblend, engine, folder, tmp_path):
    asked = {"question": "When?", "documents": ROW["documents"], "max_tokens": 3}
    (path := tmp_path / "requests.jsonl").write_text(
        f"{json.dumps(asked)}\n{json.dumps(asked | {'selector': 'a.py:B'})}"
    )
    _, out, _ = jblend("generate", path, "--model", folder, *TINY, "--selector=ape")
    by_option, by_line = map(json.loads, out.splitlines())
    want = engine.generate(Prompt(question="When?", documents=ROW["documents"]), Sampling(3), APE())
    assert by_option["logprobs"] == pytest.approx(want.logprobs, abs=1e-4)
    assert "unknown selector" in by_line["error"]
