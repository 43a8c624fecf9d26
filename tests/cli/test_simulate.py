"""`jblend simulate`, and `jblend bench --fit`."""

import json
import shutil
from pathlib import Path

import pytest

from tests.cli.test_generate import TINY

CONFIGS = Path(__file__).parents[2] / "configs"


@pytest.fixture
def shipped(tmp_path, monkeypatch):
    """The shipped configuration with less traffic, here as sim.toml, after replacing some text."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(CONFIGS / "llama-3.1-8b.json", tmp_path)
    text = (CONFIGS / "simulate-8b-h100.toml").read_text().replace("requests = 300", "requests = 30")
    text = text.replace("[1, 2, 4, 6, 8, 12, 16, 24, 32, 40]", "[1, 40]")
    return lambda old="", new="", encoding="utf-8": Path("sim.toml").write_text(text.replace(old, new), encoding)


def test_blending_answers_sooner_and_carries_more_load(jblend, shipped):
    shipped("\n", "\r\n", "utf-16")
    status, out, _ = jblend("simulate", "sim.toml", "--json")
    rows = {(row["method"], row["rate"]): row for row in json.loads(out)["rows"]}
    full, prefix, blend = (
        rows[method, 1]["first_token_p50"] for method in ("full prefill", "prefix caching", "blending")
    )
    assert status == 0 and full > prefix > 3 * blend and Path("sim.png").read_bytes().startswith(b"\x89PNG")
    assert rows["blending", 40]["requests_per_second"] > 2 * rows["prefix caching", 40]["requests_per_second"]
    assert (rows["full prefill", 1]["prefix_hit_share"], rows["blending", 1]["encoded_share"]) == (0, 0)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("version = 1", "version = 2", "version must be 1"),
        ("version = 1", "version = ", "not valid TOML"),
        ("zipf", "zipff", "traffic: unknown field 'zipff'; did you mean zipf?"),
        ("flops = 676e12", "", "machine: flops is missing"),
        ("flops = 676e12", "flops = 0", "flops must be above 0"),
        ("76e9", "1e9", "over the machine's memory"),
        ("corpus = 400", "corpus = 4", "documents must be at most 4"),
        ("requests = 30", "requests = 10_000_000", "requests must be less than or equal to 1000000, not 10000000"),
        ("[300, 500]", "[500, 300]", "document_tokens must be"),
        ("rates = [1, 40]", "", "needs `rates`"),
        ("rates = [1, 40]", "rates = [1, true]", "sim.toml: rates[1] must be a finite number, not True"),
        ("indexed = true", "indexed = 1", "sim.toml: indexed must be True or False, not 1"),
        ("[traffic]", "[engine]\npages = 5\n[traffic]", "request 1: a prompt of"),
        ("llama-3.1-8b", "other", "other.json"),
    ],
)
def test_a_bad_configuration_is_named(jblend, shipped, old, new, cause):
    shipped(old, new)
    message, out, _ = jblend("simulate", "sim.toml")
    assert cause in message and not out


def test_a_fit_passes_over_phases_whose_end_was_noted_too_late(jblend, folder, tmp_path, monkeypatch):
    monkeypatch.setattr("jblend.backends.phases._time_when_ready", lambda flag: float("inf"))
    shape = "--random-ids", "--chunks", 2, "--chunk-tokens", 8, "--repeats", 1
    assert jblend("bench", "--model", folder, *TINY, *shape, "--fit", tmp_path / "here.json")[0] == 0
    assert 0 < json.loads((tmp_path / "here.json").read_text())["flops"] < float("inf")


def test_a_fitted_machine_replays_a_trace_file(jblend, folder, tmp_path):
    shape = "--random-ids", "--chunks", 2, "--chunk-tokens", 8, "--repeats", 1
    assert jblend("bench", "--model", folder, *TINY, *shape, "--fit", tmp_path / "here.json")[0] == 0
    (tmp_path / "sim.toml").write_text(f'model = "{folder}"\nmachine = "here.json"\ntraffic = "requests.jsonl"')
    lines = [{"arrival": 70 - 10 * n, "documents": [["a", 50], [n, 9]], "question": 5, "answer": 3} for n in range(5)]
    (tmp_path / "requests.jsonl").write_text("\n".join(map(json.dumps, lines)))
    command = "simulate", tmp_path / "sim.toml", "--plot", tmp_path / "sim.svg"
    rows = json.loads(jblend(*command, "--json")[1])["rows"]
    assert [(row["rate"], row["prefix_hit_share"]) for row in rows] == [(0.1, 0), (0.1, 4 * 48 / 320), (0.1, 0)]
    (tmp_path / "requests.jsonl").write_text(json.dumps(lines[0]) + '\n{"arrival": 1, "question": 5, "answer": 0}')
    assert "requests.jsonl, line 2: the request: answer must be" in jblend(*command)[0]
