"""The engine in a GPU's form, on a CPU: its answers, and the host's work that can be counted without a card."""

import json
import threading
from pathlib import Path

import jax
import numpy as np
import pytest

from jblend import Engine, Prompt, Sampling, ops
from jblend.backends import executables, programs
from jblend.backends.calls import Bucketing
from jblend.config.model import ModelConfig
from jblend.config.settings import Settings
from jblend.config.sizing import choose_limits
from jblend.diagnostics import checking
from jblend.host.files import read_json
from jblend.messages.plan import Compute
from jblend.model import loading
from jblend.selectors import CacheBlend, FullPrefill, QCFuse
from jblend.selectors.named import BUILT_IN_SELECTORS, DEFAULT_SELECTOR, selector_by_name
from jblend.simulation.replay import index, replay
from jblend.simulation.sweep import simulated_engine
from jblend.simulation.traffic import Traffic, at_rate
from pallas_kernels import choice, triton
from pallas_kernels.conformance import error
from scripts.benchmarks.batching import ANY_MACHINE
from tests import tiny

LLAMA = read_json(Path(__file__).parents[1] / "configs/llama-3.1-8b.json")
NARROW = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
NARROW |= {"num_hidden_layers": 2}
SMALL = {"preamble": tiny.PREAMBLE, "pages": 16, "max_sequences": 4, "max_batched_tokens": 64, "prefix_cache": False}
pytestmark = pytest.mark.xdist_group("gpu form")


@pytest.fixture(scope="module")
def interpreted(folder, profile):
    return Engine.from_settings(folder, Settings.parse(SMALL | {"profile": profile}), emulate_gpu=True)


def like_llama(folder, **changes):
    """Llama-3.1-8B's vocabulary and context, a GPU's default sizes, and a model that a CPU runs at once."""
    (folder / "config.json").write_text(json.dumps(LLAMA | NARROW | changes))
    return Engine.from_settings(folder, Settings("float32", "native", pages=300, random_weights=True), emulate_gpu=True)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return like_llama(tmp_path_factory.mktemp("llama"))


def test_it_is_unrolled_bfloat16_triton_over_pages_of_64(interpreted):
    model, pool = interpreted._runner.model, interpreted._runner.pool
    assert (model.unroll, model.kernels.name, pool.keys.dtype.name, pool.page_size) == (True, "triton", "bfloat16", 64)


@pytest.mark.parametrize("name", BUILT_IN_SELECTORS)
def test_every_selector_answers_as_on_a_cpu_in_float32(interpreted, calibrated, name):
    prompt, selector, sampling = tiny.prompt(7, chunks=(23, 70, 9)), selector_by_name(name, 0.3), Sampling(1)
    engine = interpreted
    got, want = (each.generate(prompt, sampling, selector).blend for each in (engine, calibrated))
    assert error(got.scores, want.scores) < 0.1
    assert len(got.recomputed) == len(want.recomputed) and len({*got.recomputed} - {*want.recomputed}) <= 3

    class Same(type(selector)):  # so that a close choice, which rounding may tip, does not decide what follows
        def score(self, evidence):
            return np.isin(evidence.positions, want.recomputed).astype(float)

    same = selector if got.recomputed == want.recomputed else Same(0.3)
    done = engine.generate(prompt, Sampling(3, ignore_eos=True, logits=True), same)
    assert done.blend.recomputed == want.recomputed
    assert error(jax.nn.log_softmax(done.logits), calibrated.score(prompt, done.token_ids, selector)) < 0.08


def test_a_crowd_equals_its_solo_runs_and_the_check_sees_mixed_up_page_tables(interpreted, monkeypatch):
    assert not checking.check_crowd(interpreted, 3, 30).failed
    sequences = interpreted._loop.backend.steps.sequences
    assign = sequences.assign
    monkeypatch.setattr(sequences, "assign", lambda requests, metadata, pages: assign(requests, metadata, pages[::-1]))
    assert checking.check_crowd(interpreted, 3, 30).failed


def test_a_step_of_decodes_has_no_prefill_kernel_no_hidden_states_and_no_branch(interpreted, monkeypatch):
    engine, calls, tilings = interpreted, [], set()
    get, attend = interpreted._runner.executables.get, triton.attend
    handles = [engine.submit(tiny.prompt(seed, ()), Sampling(3, temperature=seed, top_p=0.9)) for seed in range(4)]
    engine.step()
    monkeypatch.setattr(interpreted._runner.executables, "get", lambda *a, **k: calls.append((a, k)) or get(*a, **k))
    engine.step()
    monkeypatch.setattr(triton, "attend", lambda *given: tilings.add(given[5].tiling.rows) or attend(*given))
    ops.step.clear_cache()
    traced = {}
    for (program, _, resident, host), static in calls:
        shapes = jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype), resident)
        traced[program] = executables.jitted(program, host, static).trace(*shapes, executables.upload(host))
    engine.run()
    assert all(each.completion.finish_reason for each in handles) and list(traced) == [programs.decode, programs.sample]
    assert tilings == {interpreted._runner.model.kernels.tuning.narrow.rows}
    (hidden, states), _, _ = traced[programs.decode].out_info[0]
    assert hidden.ndim == 2 and states is None
    assert " conditional(" not in traced[programs.sample].lower().compile().as_text()


@pytest.mark.parametrize("penalty", [1.0, 1.2])
def test_a_decode_step_of_64_uploads_under_32_kb(llama, monkeypatch, penalty):
    engine, sizes, upload, put = llama, [], executables.upload, jax.device_put
    for number in range(64):  # in each step, one of them starts a page
        prompt = Prompt.from_ids(range(number + 1), [], [])
        engine.submit(prompt, Sampling(3, ignore_eos=True, repetition_penalty=penalty))
    engine.step()
    monkeypatch.setattr(executables, "upload", lambda host: sizes.append(upload(host).nbytes) or upload(host))
    monkeypatch.setattr(jax, "device_put", lambda array, *rest: sizes.append(array.nbytes) or put(array, *rest))
    before = engine.stats.decode_tokens
    engine.step()
    assert engine.stats.decode_tokens - before == 64 and 0 < sum(sizes) < 32_000
    engine.run()


def test_the_host_waits_once_an_iteration_and_every_phase_has_its_time(interpreted, monkeypatch):
    engine, waits = interpreted, []
    for name in ("device_get", "block_until_ready"):
        wait, here = getattr(jax, name), threading.current_thread()
        counted = lambda arrays, wait=wait, here=here: (waits.append(threading.current_thread() is here), wait(arrays))[
            1
        ]
        monkeypatch.setattr(jax, name, counted)
    selectors = QCFuse(0.3), CacheBlend(0.3), FullPrefill()
    handles = [
        engine.submit(tiny.prompt(50 + seed, (9, 12, 7)), Sampling(2), each) for seed, each in enumerate(selectors)
    ]
    while not all(each.completion for each in handles):
        waits.clear()
        engine.step()
        assert sum(waits) == 1
    phases = {name for each in handles for name, seconds in each.completion.blend.times.items() if seconds > 0}
    assert phases >= {"encode", "digest", "place", "drift", "probe", "recompute", "prefill"}
    for done in (each.completion for each in handles):
        assert sum(done.blend.times.values()) - done.blend.times.get("decode", 0) <= done.ttft


def test_the_server_warms_up_at_most_40_executables_and_then_compiles_none(tmp_path):
    engine = like_llama(tmp_path, vocab_size=300)
    engine.warmup([selector_by_name("default", 0.5)])
    compiles, random = engine.stats.compiles, np.random.default_rng(0)
    assert compiles + 1 <= 40  # a profile with a correction adds one
    for seed in range(30):
        sampling = Sampling(seed % 7 + 1, temperature=seed % 2, top_k=seed % 3, top_logprobs=seed % 5 // 4)
        engine.submit(tiny.prompt(seed, random.integers(1, 900, 3), *random.integers(1, 300, 2)), sampling)
        engine.step()
    engine.run()
    assert engine.stats.compiles == compiles


@pytest.mark.parametrize("rate", [0.5, 5, 500])
@pytest.mark.parametrize("indexed", [True, False])
def test_padding_stays_under_a_tenth_on_mixed_traffic(rate, indexed):
    lengths = {"document_tokens": [100, 1000], "question_tokens": [10, 80], "answer_tokens": [8, 64]}
    visits = at_rate(Traffic(requests=30, corpus=100, documents=8, **lengths).visits(), rate)
    engine = simulated_engine(ModelConfig.parse(LLAMA), ANY_MACHINE, Settings())
    if indexed:
        index(engine, visits, DEFAULT_SELECTOR)
    engine._loop.backend.counts.clear()
    replay(engine, visits, DEFAULT_SELECTOR)
    assert 0 < engine.stats.padding_waste < 0.1


def test_a_long_step_goes_as_two_calls_that_equal_one(llama, tmp_path):
    calls = Bucketing(choose_limits(ModelConfig.parse(LLAMA), 2, 2**35, Settings(), 0, 0))
    for rows in range(1, 4096 - 60, 37):
        computes = [Compute(id, None, np.arange(count), None, 1, None, False) for id, count in enumerate((rows, 50))]
        first, rest = calls.split_step(10, computes)
        sizes = [sum(len(each.positions) for each in part) for part in (first, rest)]
        assert sum(sizes) == rows + 50 and sizes[0] in (0, *calls.steps.sizes)
        assert calls.steps.fit(sizes[1] + 10) - sizes[1] - 10 < 256
    engine, prompt, sampling = llama, tiny.prompt(60, (700, 600)), Sampling(2, logits=True)
    before = engine.stats.padding_tokens
    split = engine.generate(prompt, sampling, FullPrefill())
    assert engine.stats.padding_tokens - before < 64
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | NARROW))
    plain = Engine.from_pretrained(tmp_path, random_weights=True, pages=100)
    assert error(split.logits, plain.generate(prompt, sampling, FullPrefill()).logits) < 1e-4


@pytest.mark.parametrize("tokens", [1, 64, 260, 1000])
def test_a_cached_chunk_takes_less_than_a_page_more_than_its_tokens(llama, tokens):
    engine, per_token = llama, 4 * llama._runner.model.config.kv_numbers
    before, held = engine.stats.chunk_cache_bytes, set(llama._loop.state.cache.held())
    engine.add_documents([range(tokens)])
    (key,) = set(llama._loop.state.cache.held()) - held
    nbytes = sum(each.nbytes for each in jax.tree.leaves(llama._loop.state.cache[key].blocks))
    assert nbytes == engine.stats.chunk_cache_bytes - before and tokens <= nbytes / per_token < tokens + 64


def test_a_card_without_bfloat16_gets_float16(folder, monkeypatch):
    monkeypatch.setattr(choice, "this_card", lambda: ("Tesla T4", 7.5))
    model, _ = loading.materialize(loading.Checkpoint.open(folder), Settings(), emulate_gpu=True)
    assert model.norm.dtype.name == "float16"
