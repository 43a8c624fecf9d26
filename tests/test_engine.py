"""The engine's face: batches, streams, cancelling, bad input, failures and compiles."""

import math
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
import pytest

from jblend import Engine, JblendError, Prompt, Sampling, selectors
from jblend.backends import executables
from jblend.config.model import ModelConfig
from jblend.config.settings import Settings
from jblend.config.sizing import choose_limits
from jblend.host.files import read_json
from jblend.selectors import FullPrefill, ProphetKV, QCFuse
from jblend.selectors.named import BUILT_IN_SELECTORS
from tests import tiny

SIX = Sampling(6, ignore_eos=True)


def test_importing_jblend_and_asking_for_help_do_not_load_jax():
    code = "import sys, jblend.cli.main as m; sys.argv[1:] = ['--help']"
    code += "\ntry: m.main()\nfinally: print('jax' in sys.modules)"
    lines = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.splitlines()
    assert lines[0].startswith("Usage") and lines[-1] == "False"


def test_a_list_of_prompts_is_answered_in_order(engine):
    prompts = [tiny.prompt(seed, chunks=(50 - 7 * seed,)) for seed in range(6)]
    assert [done.token_ids for done in engine.generate(prompts, SIX)] == [
        engine.generate(p, SIX).token_ids for p in prompts
    ]
    assert engine.generate([]) == []


@pytest.mark.parametrize("documents", [[], [""], [" \n", "a"], ["same", "same"]])
def test_empty_blank_and_repeated_documents_and_none_just_work(engine, documents):
    prompt = Prompt(documents=documents, question="Why?")
    done = engine.generate(prompt, SIX, QCFuse(1))
    assert done.token_ids == engine.generate(prompt, SIX, FullPrefill()).token_ids
    assert len(done.blend.chunks) == len(documents)


def test_a_stream_equals_the_whole_text_and_closing_it_frees_its_pages(engine):
    prompt, sampling = Prompt(documents=["one", "two"], question="Which?"), Sampling(40, ignore_eos=True)
    pieces, done = list(engine.stream(prompt, sampling)), engine.generate(prompt, sampling)
    assert len(pieces) > 5 and "".join(pieces) == done.text == engine.detokenize(done.token_ids)
    stream = engine.stream(prompt, sampling)
    assert next(stream) == pieces[0] and engine.stats.pages_in_use
    stream.close()


def test_a_stop_string_ends_the_answer_before_itself(engine):
    prompt = tiny.prompt(20)
    whole = engine.generate(prompt, Sampling(60, ignore_eos=True)).text
    stop = next(whole[at : at + 2] for at in range(5, 50) if whole[at : at + 2].isascii())
    done = engine.generate(prompt, Sampling(60, ignore_eos=True, stop=["never seen", stop]))
    assert (done.text, done.finish_reason) == (whole[: whole.index(stop)], "stop")


def test_any_id_of_the_eos_list_ends_the_answer(engine, tmp_path):
    prompt = tiny.prompt(21)
    ids = engine.generate(prompt, SIX, FullPrefill()).token_ids
    (tiny.save(tmp_path) / "generation_config.json").write_text(f'{{"eos_token_id": [1, {ids[3]}]}}')
    other = Engine.from_pretrained(tmp_path, **tiny.SETTINGS)
    done = other.generate(prompt, Sampling(6), FullPrefill())
    assert (done.token_ids, done.finish_reason) == (ids[: ids.index(ids[3]) + 1], "stop")
    assert other.generate(prompt, SIX, FullPrefill()).finish_reason == "length"


def test_a_seed_repeats_whatever_shares_the_batch(engine):
    prompt, warm = tiny.prompt(22), lambda seed: Sampling(12, temperature=1.5, top_p=0.95, seed=seed, ignore_eos=True)
    for seed in (None, 2**32 + 5, 5, None):
        engine.submit(prompt, warm(seed))
    answers = [tuple(done.token_ids) for done in engine.run()]
    assert len(set(answers)) == 4 and answers[2] == tuple(engine.generate(prompt, warm(5)).token_ids)


def test_an_answer_ends_at_the_context(engine):
    done = engine.generate(tiny.prompt(23, chunks=(306,)), SIX, FullPrefill())
    assert (len(done.token_ids), done.finish_reason) == (3, "length")


def test_cancelling_at_any_step_harms_nobody(engine):
    neighbour = tiny.prompt(24)
    want = engine.generate(neighbour, SIX).token_ids
    for steps in range(8):
        doomed, other = (
            engine.submit(tiny.prompt(300 + steps), Sampling(20, ignore_eos=True)),
            engine.submit(neighbour, SIX),
        )
        for _ in range(steps):
            engine.step()
        assert doomed.completion is None
        engine.cancel(doomed)
        engine.cancel(doomed)
        engine.run()
        assert (doomed.completion.finish_reason, other.completion.token_ids) == ("cancelled", want)


def test_a_stream_collected_in_mid_step_harms_nobody(engine, monkeypatch):
    want, run = engine.generate(tiny.prompt(24), SIX).token_ids, engine._loop.backend.run
    streams = [engine.stream(Prompt(question="Which?"), Sampling(40, ignore_eos=True))]
    next(streams[0])
    monkeypatch.setattr(engine._loop.backend, "run", lambda plan: (streams.clear(), run(plan))[1])
    cancelled = engine.stats.cancelled
    assert engine.generate(tiny.prompt(24), SIX).token_ids == want and engine.stats.cancelled == cancelled + 1


def test_cancelling_on_another_engine_is_refused(engine, new_engine):
    handle = engine.submit(tiny.prompt(24), SIX)
    with pytest.raises(JblendError, match="another engine"):
        new_engine().cancel(handle)
    assert engine.run()[0].finish_reason == "length"


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda e: e.generate(tiny.prompt(0, chunks=(309,))), "321 tokens, over the model's context of 320"),
        (lambda e: e.generate(Prompt(question="x" * 10**7)), "10,000,000 characters"),
        (lambda e: e.generate(Prompt.from_ids([1], [[264]], [1])), "264, outside the model's vocabulary"),
        (lambda e: e.generate(Prompt.from_ids([1], [[2**70]], [1])), "outside the model's vocabulary"),
        (lambda e: e.generate(Prompt.from_ids([-1], [], [1])), "a token id in prefix"),
        (lambda e: e.generate(Prompt.from_ids([1.5], [], [1])), "a token id in prefix"),
        (lambda e: e.generate(Prompt.from_ids([1], [1, 2], [1])), "chunk 0 must be a list"),
        (lambda e: e.generate(Prompt.from_ids([], [[]], [])), "no tokens"),
        (lambda e: e.generate([tiny.prompt(0), "Why?"]), "prompt 1: the prompt must be a Prompt"),
        (lambda e: e.generate("Why?"), "must be a Prompt"),
        (lambda e: e.generate(Prompt(question="\ud800")), "not valid Unicode"),
        (lambda e: e.generate(Prompt(question="?", documents="one text")), "documents must be a list"),
        (lambda e: e.generate(Prompt(question="?", documents=[None])), "document 0 must be a string"),
        (lambda e: e.generate(Prompt(question="?", history=["hi"])), "history turn 0"),
        (lambda e: e.generate(Prompt(question="?", question_span=(0, 2))), "ends past the question"),
        (lambda e: e.generate(tiny.prompt(0), selector=QCFuse(math.nan)), "ratio must be a finite number"),
        (lambda e: e.generate(tiny.prompt(0), selector=QCFuse(10**400)), "ratio must be a finite number"),
        (lambda e: e.generate(tiny.prompt(0), selector=QCFuse(0.1, digest=2)), "digest must be from 0 to 1"),
        (lambda e: e.generate(tiny.prompt(0), selector=QCFuse(0.1, layers=[3])), "layer 3 does not exist"),
        (lambda e: e.generate(tiny.prompt(0), selector=QCFuse(0.1, layers=[])), "one or more"),
        (lambda e: e.generate(tiny.prompt(0), selector=FullPrefill), "must be a Selector"),
        (lambda e: e.generate(tiny.prompt(0), QCFuse(0.1)), "sampling must be a Sampling"),
        (lambda e: e.generate(tiny.prompt(0), Sampling(0)), "max_tokens"),
        (lambda e: e.generate(tiny.prompt(0), Sampling(top_k=0.01)), "top_k"),
        (lambda e: e.generate(tiny.prompt(0), Sampling(temperature=-1)), "temperature"),
        (lambda e: e.generate(tiny.prompt(0), Sampling(stop=[""])), "stop string"),
        (lambda e: e.stream(Prompt.from_ids([999], [], [])), "999"),
        (lambda e: e.score(tiny.prompt(0), [999]), "the continuation holds the token id 999"),
        (lambda e: e.score(tiny.prompt(0), [1] * 300), "300 to score"),
        (lambda e: e.add_documents(["fine", "x" * 400]), "document 1: "),
        (lambda e: e.add_documents("one text"), "documents must be a list"),
        (lambda e: e.submit(tiny.prompt(0), arrival=math.inf), "arrival must be a finite number"),
        (lambda e: e.submit(tiny.prompt(0, cache_salt=7)), "cache_salt must be a string"),
        (lambda e: e.warmup(QCFuse(0.1)), "selectors must be a list"),
    ],
)
def test_bad_input_names_its_cause_and_leaves_the_engine_usable(engine, call, cause):
    before = engine.generate(tiny.prompt(0), SIX).logprobs
    with pytest.raises(JblendError, match=cause):
        call(engine)
    assert engine.generate(tiny.prompt(0), SIX).logprobs == before


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"page_sise": 8}, "did you mean page_size"),
        ({"pages": 0}, "pages must be"),
        ({"pages": 10**12}, "GiB"),
        ({"attention": "flash"}, "attention must be"),
        ({"attention": "triton"}, "needs an NVIDIA GPU"),
        ({"dtype": "int8"}, "dtype must be"),
        ({"preamble": "long"}, "preamble must be"),
        ({"preamble": [999]}, "the preamble holds the token id 999"),
    ],
)
def test_a_bad_setting_is_named(new_engine, settings, cause):
    with pytest.raises(JblendError, match=cause):
        new_engine(**settings)


def test_the_chunk_cache_stays_within_its_bound_and_answers_do_not_change(engine, new_engine, caplog):
    one_chunk = 2 * 3 * 16 * 2 * 16 * 4
    small, prompt = new_engine(chunk_cache_bytes=2 * one_chunk), tiny.prompt(26, chunks=(16, 16, 16, 100))
    assert small.generate(prompt, SIX).logprobs == engine.generate(prompt, SIX).logprobs
    assert (small.stats.chunk_cache_bytes, small.stats.chunk_evictions) == (2 * one_chunk, 1)
    assert small.generate(prompt, SIX).usage.encoded == 116
    small.add_documents(prompt.chunks)
    assert "2 of 4 documents did not fit" in caplog.text


@pytest.mark.parametrize(
    ("score", "cause"),
    [
        (lambda evidence: 1 / 0, "division by zero"),
        (lambda evidence: [1.0], "shape"),
        (lambda evidence: evidence.attention * math.nan, "NaN"),
    ],
)
def test_a_selector_that_fails_ends_its_own_request_alone(engine, score, cause):
    @dataclass(frozen=True)
    class Broken(ProphetKV):
        def score(self, evidence):
            return score(evidence)

    engine.submit(tiny.prompt(28), SIX, Broken(0.2))
    engine.submit(tiny.prompt(28), SIX)
    failed, fine = engine.run()
    assert (failed.finish_reason, fine.finish_reason) == ("error", "length") and cause in failed.error
    with pytest.raises(JblendError, match=f"the selector Broken failed: .*{cause}"):
        engine.generate(tiny.prompt(28), SIX, Broken(0.2))


def test_a_selector_that_reads_attention_without_asking_is_told_how(engine):
    class Forgetful(selectors.Selector):
        def score(self, evidence):
            return evidence.attention

    with pytest.raises(JblendError, match="define needs"):
        engine.generate(tiny.prompt(28), SIX, Forgetful(0.2))


def test_one_requests_nan_and_the_pages_it_frees_change_nobody_else(engine, tmp_path):
    tensors = tiny.weights()
    tensors["model.embed_tokens.weight"][263] = np.nan
    poisoned = Engine.from_pretrained(tiny.save(tmp_path, tensors), **tiny.SETTINGS)
    healthy = tiny.prompt(29, chunks=(21,))
    poisoned.submit(Prompt.from_ids([263] * 3, [[263] * 50], [263]), SIX, ProphetKV(0))
    poisoned.submit(healthy, SIX)
    failed, beside = poisoned.run()
    assert failed.finish_reason == "error" and "NaN" in failed.error
    with pytest.raises(JblendError, match="NaN"):
        poisoned.score(Prompt.from_ids([263] * 200, [], []), [5])
    for done in (beside, poisoned.generate(healthy, SIX)):
        np.testing.assert_allclose(done.logprobs, engine.generate(healthy, SIX).logprobs, atol=1e-4)


def test_ctrl_c_right_after_any_device_call_leaves_the_engine_usable(engine, monkeypatch):
    cache, get = engine._loop.backend.runner.executables, engine._loop.backend.runner.executables.get
    for when in range(16):
        calls, prompt = iter(range(10**6)), tiny.prompt(400 + when)

        def interrupting(*arguments, calls=calls, when=when, **static):
            call = get(*arguments, **static)
            return lambda: (call(), next(calls) == when and os.kill(os.getpid(), signal.SIGINT))[0]

        monkeypatch.setattr(cache, "get", interrupting)
        handle = engine.submit(prompt, SIX)
        with pytest.raises(KeyboardInterrupt):
            engine.run()
        engine.run()
        assert handle.completion.logprobs == engine.generate(prompt, SIX).logprobs


def test_a_step_has_at_most_two_uploads_and_one_download_and_selection_has_one_for_a_whole_batch(engine, monkeypatch):
    prompts = [tiny.prompt(seed, prefix=0, question=4) for seed in (31, 32, 33)]
    engine.generate(prompts, SIX)
    moves, upload, download = [], executables.upload, jax.device_get
    monkeypatch.setattr(
        executables, "upload", lambda host: (jax.tree.leaves(host) and moves.append("up"), upload(host))[1]
    )
    monkeypatch.setattr(jax, "device_get", lambda arrays: (moves.append("down"), download(arrays))[1])
    handles = [engine.submit(prompt, SIX) for prompt in prompts]
    engine.step()
    assert moves == ["up"] * (3 * 3 + 1) + ["down"]  # blocks are placed two at a time; all are probed at once
    while handles[0].completion is None:
        moves.clear()
        engine.step()
        assert moves in (["up", "down"], ["up", "up", "down"])  # the rows, and the settings to sample them by
    engine.run()


def test_on_a_gpu_the_pool_and_the_cache_share_the_free_memory(caplog):
    config = ModelConfig.parse(read_json(Path(__file__).parents[1] / "configs/llama-3.1-8b.json"))
    for free in (45 * 2**30, 8 * 2**30, 11 * 2**28):
        limits = choose_limits(config, 2, free, Settings(), 420, 12)
        pool = (limits.pages + limits.scratch_pages) * limits.page_size * 2**17
        assert 0.4 * free < pool + limits.chunk_cache_bytes < free - 2**30
        assert 0.9 < limits.pages * limits.page_size * 2**17 / limits.chunk_cache_bytes < 1.1
        assert ("MEM_FRACTION" in caplog.text) == (free < 2**32)  # an RTX 4090, after the weights
        assert choose_limits(config, 2, free, Settings(chunk_cache_bytes=0), 420, 12).pages >= 2 * limits.pages - 2


@pytest.fixture
def compiles():
    """Every lowering that JAX makes, eager operations included."""
    seen = []
    listener = lambda event, *_, **__: event.endswith("jaxpr_to_mlir_module_duration") and seen.append(event)
    jax.monitoring.register_event_duration_secs_listener(listener)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listener)


@pytest.mark.own_executables
def test_after_warmup_200_random_prompts_compile_nothing(new_engine, profile, compiles):
    engine, random = new_engine(max_batched_tokens=64, profile=profile), np.random.default_rng(0)
    engine.warmup()
    assert len(compiles) >= engine.stats.compiles > 0
    before = len(compiles), engine.stats.compiles
    for seed in range(200):
        prompt = tiny.prompt(
            seed, random.integers(0, 70, random.integers(5)), random.integers(1, 20), random.integers(20)
        )
        ratio = random.uniform(-0.1, 1.1)
        selector = random.choice(
            [*BUILT_IN_SELECTORS.values(), ProphetKV(ratio), QCFuse(ratio, digest=random.random())]
        )
        sampling = Sampling(
            random.integers(1, 4), temperature=random.choice([0, 0.7]), top_k=random.integers(9), seed=seed
        )
        engine.submit(prompt, sampling, selector)
        if seed % 20 == 0:
            engine.score(prompt, [5] * random.integers(1, 6), selector)
        if random.random() < 0.3:
            engine.run()
    engine.run()
    assert (len(compiles), engine.stats.compiles) == before and engine.stats.completed == 210


def test_a_narrow_warmup_covers_what_it_names_and_no_more(new_engine):
    engine = new_engine()
    engine.warmup([FullPrefill()], max_tokens=4)
    assert engine.stats.compiles == 20  # for 1, 2 and 4 rows: two steps and four samplers; the copy and the update
    engine.generate(tiny.prompt(0, (1,), 1, 1), SIX, FullPrefill())
    assert engine.stats.compiles == 20
