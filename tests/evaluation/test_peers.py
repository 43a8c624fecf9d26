"""The comparison with other engines."""

import shutil

import numpy as np
import pytest

from jblend.diagnostics import speed
from jblend.model.checkpoint import Checkpoint
from scripts.benchmarks import ceilings, peers

LLAMA = shutil.which("llama-server")


def cells(table):
    return {row[0]: row[1:] for row in zip(*(column.cells for column in table.columns), strict=True)}


def as_timings(seconds):
    return {name: {"first_token": first, "decode": later} for name, (first, later) in seconds.items()}


# Prefill and decode each have one best peer in float32, and another in any type.
OTHERS = as_timings(
    {
        "jblend bfloat16": (0.25, 0.01),  # the fastest, but no peer
        "ceiling": (0.5, 0.04),  # nor is this
        "slow float32": (9, 0.9),
        "prefiller float32": (3, 0.4),
        "decoder float32": (4, 0.2),
        "prefiller bfloat16": (1.6, 0.3),
        "slower float32": (10, 1),
    }
)
OTHERS["decoding only bfloat16"] = {"decode": 0.12}


@pytest.fixture
def small_ceilings(monkeypatch):
    monkeypatch.setattr(ceilings, "SQUARE_SIDE", 64)
    monkeypatch.setattr(ceilings, "TALL_ROWS", 128)


def test_each_rate_is_a_multiple_of_the_best_peer_and_of_the_ceiling():
    table = peers.rate_table(as_timings({"jblend float32": (2, 0.1)}) | OTHERS, 100)
    assert [column.header for column in table.columns][1:5] == ["prefill", "x float32", "x any", "x ceiling"]
    rates = cells(table)
    assert rates["jblend float32"] == ("50.0", "1.50", "0.80", "0.25", "10.0", "2.00", "1.20", "0.40")
    assert rates["slower float32"] == ("10.0", "0.30", "0.16", "0.05", "1.0", "0.20", "0.12", "0.04")
    assert rates["decoding only bfloat16"] == ("", "", "", "", "8.3", "1.67", "1.00", "0.33")


def test_a_blend_is_so_many_times_sooner_than_the_best_peer():
    ours = {"full prefill": {"first_token": 2}, "ratio 0.15": {"first_token": 0.4}}
    assert list(peers.speedup_lines(ours, OTHERS)) == [
        "times sooner than the best peer in float32: full prefill: 1.50, ratio 0.15: 7.50",
        "times sooner than the best peer in any type: full prefill: 0.80, ratio 0.15: 4.00",
    ]


@pytest.mark.usefixtures("small_ceilings")
def test_the_ceiling_counts_the_operations_and_bytes_of_a_transformers_model(folder, monkeypatch):
    import torch
    from torch.utils.flop_counter import FlopCounterMode
    from transformers import AutoModelForCausalLM

    tokens = 50
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(torch.zeros((1, tokens), dtype=torch.long))
    layers = model.model.layers
    by_layer = [counter.get_flop_counts()[f"{type(model).__name__}.model.layers.{n}"] for n in range(len(layers))]
    products = sum(counts.get(op, 0) for counts in by_layer for op in (torch.ops.aten.mm, torch.ops.aten.addmm))
    unmasked_attention = sum(counts[torch.ops.aten.bmm] for counts in by_layer)
    matrices = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]  # with the head
    kv_numbers = sum(layer.self_attn.k_proj.out_features + layer.self_attn.v_proj.out_features for layer in layers)
    decode_bytes = 2 * sum(matrix.weight.numel() for matrix in matrices) + 4 * kv_numbers * tokens

    def product_seconds(left, right):  # torch multiplies fastest, and NumPy reads fastest
        if right.ndim == 2:
            return 2 if isinstance(left, torch.Tensor) else 5
        return 8 if isinstance(left, np.ndarray) else 9

    monkeypatch.setattr(ceilings, "_product_seconds", product_seconds)
    timing = ceilings.ceiling_case(Checkpoint.open(folder).config, tokens, weight_itemsize=2)()
    # 524,288 operations in 2 seconds, and 32,768 bytes in 8.
    assert (timing["flops"], timing["bandwidth"]) == (262_144, 4096)
    assert timing["first_token"] == pytest.approx((products + unmasked_attention / 2) / 262_144)
    assert timing["decode"] == pytest.approx(decode_bytes / 4096)


@pytest.mark.usefixtures("small_ceilings")
def test_every_engine_takes_its_turn_and_is_reported_under_its_own_name(folder, monkeypatch):
    known = as_timings({"full prefill": (2, 0.1), "transformers float32": (3, 0.25), "ceiling": (0.5, 0.04)})
    known["ceiling"] |= {"flops": 300e9, "bandwidth": 25e9}
    time_in_turns = speed.time_in_turns

    def with_known_times(cases, repeats):
        measured = time_in_turns(cases, repeats)
        assert all(measured[name][key] > 0 for name in known for key in known[name])
        return {name: timing | known.get(name, {"first_token": 0.4}) for name, timing in measured.items()}

    monkeypatch.setattr(speed, "time_in_turns", with_known_times)
    workload = speed.Workload(2, 10, 6, 10, 2, random_ids=True)  # 36 tokens
    _, weights, ceiling, rates, _, phases, speedups, _ = peers.compare(str(folder), workload, 1, [], None, False)
    assert float(weights.split("within ")[1].split()[0]) < 1e-3
    assert ceiling == "ceilings in float32: 300 GFLOP/s, 25.0 GB/s\n"
    assert list(cells(rates).items()) == [
        ("jblend float32", ("18.0", "1.50", "1.50", "0.25", "10.0", "2.50", "2.50", "0.40")),
        ("ceiling", ("72.0", "6.00", "6.00", "1.00", "25.0", "6.25", "6.25", "1.00")),
        ("transformers float32", ("12.0", "1.00", "1.00", "0.17", "4.0", "1.00", "1.00", "0.16")),
    ]
    assert cells(phases)["times sooner"][:2] == ("1.00", "5.00")
    assert speedups.startswith("times sooner than the best peer in float32: full prefill: 1.50, ratio 0.15: 7.50,")


@pytest.mark.skipif(not LLAMA, reason="needs llama.cpp's server")
def test_llama_cpp_answers_as_transformers_does_from_our_gguf():
    pytest.importorskip("gguf")
    import torch
    from transformers import AutoModelForCausalLM

    from jblend.cli.options import SMALL_MODEL
    from scripts.benchmarks import llama_cpp

    checkpoint = Checkpoint.open(SMALL_MODEL)
    ids = checkpoint.tokenizer.plain("The ferry leaves at noon. The bakery opens at six. The ferry")
    peer = AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype=torch.float32)
    want = peer.generate(torch.tensor([ids]), max_new_tokens=6, do_sample=False)[0, len(ids) :].tolist()
    with llama_cpp.running(LLAMA, checkpoint, "float32", 1, 256) as complete:
        assert complete(ids, 6)["tokens"] == want
