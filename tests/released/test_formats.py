"""What users stored with release 03cfd6c still opens, and still means the same.

That release wrote the files in v1, so they are never made again. Its stores are in tests/store/v1.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from jblend.config.model import ModelConfig
from jblend.evaluation import evaluate
from jblend.evaluation.metrics import ALL_METRICS
from jblend.selectors.features import features
from jblend.store import keys
from tests import tiny
from tests.released import workloads

V1 = Path(__file__).parent / "v1"
KEYS = json.loads((V1 / "keys.json").read_text())
TIMES = {"start", "end", "arrival", "seconds", "times", "ttft", "first_token_seconds", "device"}


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def assert_holds(now, released, where="it"):
    """All that was written then is written now, but for rounding and times. More may be."""
    if isinstance(released, dict):
        assert released.keys() <= now.keys(), where
        for name in released.keys() - TIMES:
            assert_holds(now[name], released[name], f"{where}.{name}")
    elif isinstance(released, list):
        assert len(now) == len(released), where
        for index, pair in enumerate(zip(now, released, strict=True)):
            assert_holds(*pair, f"{where}[{index}]")
    else:
        assert now == (pytest.approx(released, rel=1e-3, abs=1e-4) if isinstance(released, float) else released), where


@pytest.mark.parametrize("name", KEYS["models"])
def test_a_model_keeps_its_key(name):
    changes, windows, dtypes = workloads.MODELS[name]
    config = ModelConfig.parse(tiny.CONFIG | changes).windowed(*windows)
    assert keys.model_key(b"weights", config, *dtypes).hex() == KEYS["models"][name]


def test_a_chunk_and_its_digest_keep_their_keys():
    assert keys.chunk_key(b"model", (1, 2), (3, 70000), "sel").hex() == KEYS["chunk"]
    assert keys.digest_key(b"model", (1, 2), (3, 70000), "sel").hex() == KEYS["digest"]


def test_a_document_is_stored_under_the_same_names(folder, tmp_path):
    """These cover the hash of the weights, the neutral preamble, the salt and an adapter's contents."""
    assert workloads.stored_keys(folder, tmp_path) == KEYS["stored"]


def test_the_18_features_keep_their_values_and_order():
    released = np.array(list(json.loads((V1 / "features.json").read_text()).values()))
    assert released.shape[1] == 18 and (released.max(0) > 0.1).all()
    now = features(workloads.FEATURES_PROMPT, workloads.CONTINUES, 5000)
    np.testing.assert_allclose(now[workloads.FEATURES_ROWS], released, atol=1e-6)


def test_a_sweep_resumes_from_its_rows_and_they_make_a_report(jblend, folder, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(folder, "tiny")
    first = (V1 / "rows.jsonl").read_text().splitlines(keepends=True)[0]
    Path("rows.jsonl").write_text(first)
    rows = evaluate(workloads.SWEEP, "rows.jsonl")
    assert Path("rows.jsonl").read_text().startswith(first) and rows[0] == json.loads(first)
    assert caplog.text.count("another `label`") == 1 and "qcfuse: if release" in caplog.text
    released = lines(V1 / "rows.jsonl")
    for result in released[1]["results"]:
        if result["selector"] == "qcfuse":  # its digest has been corrected since
            for name in ("answer", *ALL_METRICS):
                del result[name]
    assert_holds(rows, released)
    status, out, _ = jblend("report", V1 / "rows.jsonl", "--output", "report")
    assert status == 0 and "cacheblend" in out


def test_a_profile_gives_the_same_answers_in_the_same_lines(jblend, folder, tmp_path):
    (tmp_path / "requests.jsonl").write_text(workloads.REQUESTS)
    options = workloads.generate_options(V1 / "profile.json")
    status, out, _ = jblend("generate", tmp_path / "requests.jsonl", "--model", folder, *options)
    assert status == 0
    assert_holds(list(map(json.loads, out.splitlines())), lines(V1 / "answers.jsonl"))


def test_a_trace_is_written_as_it_was(folder):
    """The digest pass has been corrected, and is shorter. So this is the trace of requests that make no digest."""
    released = lines(V1 / "trace-without-digest.jsonl")
    assert any(record["plan"]["paused"] for record in released)
    assert_holds(list(workloads.traced(folder, digest=1.0)), released)


def test_a_trace_replays_in_the_simulator(jblend, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rates = dict.fromkeys(("flops", "bandwidth", "attention_flops", "attention_bandwidth", "storage_bandwidth"), 1e9)
    machine = {"name": "toy", "dtype": "float32", "call_seconds": 1e-4} | rates
    simulation = {"model": str(folder), "machine": machine, "traffic": str(V1 / "trace.jsonl")}
    Path("replay.json").write_text(json.dumps(simulation))
    status, out, _ = jblend("simulate", "replay.json", "--json")
    assert status == 0
    # Each of its three requests has an answer of five tokens.
    lengths = [row["tokens_per_second"] / row["requests_per_second"] for row in json.loads(out)["rows"]]
    assert lengths == pytest.approx([5, 5, 5])
