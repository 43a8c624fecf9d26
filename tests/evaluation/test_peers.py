"""The comparison with other engines."""

import shutil

import pytest

from jblend.diagnostics.speed import Workload
from scripts.benchmarks import ceilings, peers

LLAMA = shutil.which("llama-server")


def cells(table):
    return {row[0]: row[1:] for row in zip(*(column.cells for column in table.columns), strict=True)}


def test_each_rate_is_a_multiple_of_the_best_peer_and_of_the_ceiling():
    seconds = {
        "jblend float32": (2, 0.1),
        "jblend bfloat16": (0.5, 0.01),  # not a peer
        "ceiling": (1, 0.05),
        "a float32": (3, 0.4),
        "b float32": (4, 0.2),
        "b bfloat16": (1, 0.3),
    }
    timings = {name: {"first_token": a, "decode": b} for name, (a, b) in seconds.items()}
    rates = cells(peers.table(timings | {"only decodes": {"decode": 0.15}}, 100))
    assert rates["jblend float32"] == ("50.0", "1.50", "0.50", "0.50", "10.0", "2.00", "1.50", "0.50")
    assert rates["only decodes"] == ("", "", "", "", "6.7", "1.33", "1.00", "0.33")


def test_every_engine_takes_its_turn(folder, monkeypatch):
    monkeypatch.setattr(ceilings, "ROWS", 64)
    monkeypatch.setattr(ceilings, "SIDE", 64)
    workload = Workload(2, 10, 6, 10, 2, random_ids=True)
    shown = list(peers.compare(str(folder), workload, 1, [], None, False))
    assert float(shown[1].split("within ")[1].split()[0]) < 1e-3
    rates = cells(shown[3])
    assert list(rates) == ["jblend float32", "ceiling", "transformers float32"]
    assert rates["transformers float32"][1:3] == ("1.00", "1.00") and rates["ceiling"][3] == "1.00"


@pytest.mark.skipif(not LLAMA, reason="needs llama.cpp's server")
def test_llama_cpp_answers_as_transformers_does_from_our_gguf():
    pytest.importorskip("gguf")
    import torch
    from transformers import AutoModelForCausalLM

    from jblend.cli.options import SMALL_MODEL
    from jblend.model.checkpoint import Checkpoint
    from scripts.benchmarks import llama_cpp

    checkpoint = Checkpoint.open(SMALL_MODEL)
    ids = checkpoint.tokenizer.plain("The ferry leaves at noon. The bakery opens at six. The ferry")
    peer = AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype=torch.float32)
    want = peer.generate(torch.tensor([ids]), max_new_tokens=6, do_sample=False)[0, len(ids) :].tolist()
    with llama_cpp.running(LLAMA, checkpoint, "float32", 1, 256) as complete:
        assert complete(ids, 6)["tokens"] == want
