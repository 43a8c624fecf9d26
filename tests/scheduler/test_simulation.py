"""The cost model, its fit, and generated traffic."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from jblend import Sampling
from jblend.config.model import ModelConfig
from jblend.config.settings import Settings
from jblend.host.files import read_json
from jblend.selectors import FullPrefill
from jblend.simulation.configuration import read_simulation
from jblend.simulation.cost_model import RATES, CallCost, CostCounter
from jblend.simulation.fit import TimedPhase, fit_machine
from jblend.simulation.replay import replay
from jblend.simulation.sweep import _free_bytes, simulated_engine
from jblend.simulation.traffic import Traffic, Visit, at_rate
from tests import tiny
from tests.scheduler.world import MACHINE, answer, simulated

SHIPPED = Path(__file__).parents[2] / "configs/simulate-8b-h100.toml"


def on_an_ideal_card():
    """The shipped simulation, where a call takes just the longer of its arithmetic and its bytes."""
    given = read_simulation(SHIPPED)
    return SimpleNamespace(model=given.model, machine=replace(given.machine, call_seconds=1e-9, sharpness=64))


def test_an_8b_model_decodes_at_the_speed_of_its_bytes_and_prefills_at_that_of_its_arithmetic():
    given = on_an_ideal_card()
    engine = simulated_engine(given.model, given.machine, Settings())
    done = engine.generate(tiny.prompt(0, (), 0, 1000), answer(11))
    assert done.blend.times["decode"] / 10 == pytest.approx(2 * 7.5e9 / given.machine.bandwidth, rel=0.1)
    assert done.ttft == pytest.approx(2 * 7e9 * 1024 / given.machine.flops, rel=0.1)


def test_padding_costs_as_much_as_tokens_and_slow_storage_slows_placement():
    prefill = lambda tokens: simulated().generate(tiny.prompt(0, (), 0, tokens), answer(1)).ttft
    assert prefill(17) - prefill(16) > 5 * (prefill(18) - prefill(17)) > 0
    given, times = read_simulation(SHIPPED), []
    for bandwidth in (1e9, 2e9):
        engine = simulated_engine(given.model, replace(given.machine, storage_bandwidth=bandwidth), Settings())
        times.append(engine.generate(tiny.prompt(0, (2048,)), answer(1)).blend.times["place"])
    assert times[0] - times[1] == pytest.approx(2048 * 2**17 / 2e9)


def test_the_fit_finds_a_known_machine_through_noise():
    random, truth = np.random.default_rng(0), replace(MACHINE, flops=1e11, attention_flops=5e10, bandwidth=2e10)
    scale = np.array([getattr(truth, name) for name in RATES]) * 0.01
    costs = [CallCost(*(scale * 10 ** random.uniform(-2, 1, 5))) for _ in range(200)]
    phases = [TimedPhase([cost], truth.seconds(cost) * random.normal(1, 0.03)) for cost in costs]
    found, error = fit_machine(MACHINE, phases)
    assert 0.01 < error < 0.04
    assert [getattr(found, name) for name in RATES] == pytest.approx([getattr(truth, name) for name in RATES], rel=0.05)


def test_generated_arrivals_are_poisson_and_documents_zipf():
    visits = at_rate(Traffic(requests=4000, corpus=50, documents=1, answer_tokens=[3, 5]).visits(), 20)
    gaps, asked = np.diff([each.arrival for each in visits]), Counter(each.documents[0].name for each in visits)
    assert (gaps.mean(), gaps.std()) == pytest.approx((0.05, 0.05), rel=0.06)
    assert (asked["0"] / asked["1"], asked["0"] / asked["3"]) == pytest.approx((2, 4), rel=0.15)
    assert {each.answer for each in visits} == {3, 4, 5}


def test_a_single_server_queues_as_theory_says():
    """For Poisson arrivals and a fixed service time, a share `load` of requests find the server busy."""
    service = replay(simulated(), [Visit(0, 8, 1)], FullPrefill()).first_token_p50
    visits = Traffic(requests=1500, documents=0, prefix_tokens=0, question_tokens=8, answer_tokens=1).visits()
    light, heavy, over = (
        replay(simulated(max_sequences=1), at_rate(visits, load / service), FullPrefill()) for load in (0.4, 0.6, 2)
    )
    assert light.first_token_p50 == pytest.approx(service) and heavy.first_token_p50 > 1.1 * service
    assert (heavy.requests_per_second, over.requests_per_second) == pytest.approx(
        (0.6 / service, 1 / service), rel=0.01
    )


def test_an_empty_preamble_costs_what_none_does():
    times = [simulated(preamble=each).generate(tiny.prompt(0), Sampling(1)).ttft for each in ([], "none", "neutral")]
    assert times[0] == times[1] < times[2]


def test_gemmas_local_layers_read_only_their_windows():
    given = read_simulation(SHIPPED)
    config = ModelConfig.parse(read_json(SHIPPED.with_name("gemma-3-27b.json")))
    counter = CostCounter(config, given.machine, SimpleNamespace(pad=lambda buckets, rows: rows))
    decode = counter._forward_cost([np.array([19_999])], None, layers=62)
    keys_seen = 10 * 20_000 + 52 * 1024  # by the global and the local layers
    assert decode.kv_bytes == pytest.approx(keys_seen * 2 * 16 * 128 * 2)
    assert decode.attention_flops == pytest.approx(keys_seen * 4 * 32 * 128)
    prefill = counter._forward_cost([np.arange(8192)], None, layers=62)
    pairs = sum(10 * seen + 52 * min(seen, 1024) for seen in range(1, 8193))
    assert pairs <= prefill.attention_flops / (4 * 32 * 128) <= 1.05 * pairs  # whole tiles cost a little more


@pytest.mark.parametrize(
    ("table", "weight_dtype"),
    [
        ({"quant_method": "fp8", "modules_to_not_convert": ["self_attn.o_proj"]}, None),
        (
            {
                "quant_method": "compressed-tensors",
                "format": "pack-quantized",
                "config_groups": {"0": {"weights": {"num_bits": 4, "group_size": 32, "symmetric": False}}},
            },
            "int8",
        ),
    ],
)
def test_quantized_weights_take_the_memory_that_the_engine_gives_them(table, weight_dtype):
    from jax.tree import leaves

    from jblend.model.loading import abstract_model

    machine = read_simulation(SHIPPED).machine
    raw = read_json(SHIPPED.with_name("qwen3-30b-a3b.json")) | {"num_hidden_layers": 1, "quantization_config": table}
    config = replace(ModelConfig.parse(raw), weight_dtype=weight_dtype)
    matrices = [leaf for leaf in leaves(abstract_model(config, "bfloat16")) if leaf.ndim == 2]
    assert machine.memory - _free_bytes(config, machine) == sum(leaf.size * leaf.dtype.itemsize for leaf in matrices)


def test_int8_decodes_at_the_speed_of_its_fewer_bytes():
    given = on_an_ideal_card()
    engine = simulated_engine(given.model, given.machine, Settings(weight_dtype="int8"))
    step_seconds = engine.generate(tiny.prompt(0, (), 0, 8), answer(11)).blend.times["decode"] / 10
    assert step_seconds == pytest.approx(7.5e9 * (1 + 4 / 64) / given.machine.bandwidth, rel=0.15)
