"""Calibration, and the profiles that it writes."""

import json
import shutil

import numpy as np
import pytest

from jblend import Engine, JblendError
from jblend.learn import corpus, inspecting, scoring
from jblend.selectors import QCFuse
from tests import tiny
from tests.cli.test_generate import TINY
from tests.test_blending import FOUR, assert_same

pytestmark = pytest.mark.xdist_group("calibration")


def passages(count):
    random = np.random.default_rng(0)
    return ["".join(random.choice(list("abcdef  "), 210)).strip() for _ in range(count)]


def test_calibration_reads_the_references_kv_and_attention(engine, reference):
    prompt = tiny.prompt(0, chunks=(50, 60, 40))  # 162 tokens, of which the question has 7
    with engine.inspecting(inspecting.full_prefill_request(engine, prompt)) as inspector:
        ids = [*prompt.ids, *inspector.handle.result().token_ids[:-1]]
        attention = reference.run(ids, range(len(ids)), kv := reference.empty(len(ids)))[1][..., 5:155]
        np.testing.assert_allclose(inspecting.chunk_kv(inspector), kv.swapaxes(0, 1)[:, :, 5:155], atol=2e-3)
        want = [attention[:, :, 162 - count : 162].mean(2) for count in (7, 2)]
        np.testing.assert_allclose(inspecting.question_attention(inspector), want, atol=1e-4)
        np.testing.assert_allclose(inspecting.answer_attention(inspector), attention[:, :, 161:].mean(2), atol=1e-4)
    assert len(ids) > 162


def test_training_finds_the_head_and_the_feature_that_the_harm_follows():
    random, examples = np.random.default_rng(0), []
    for _ in range(12):
        attention, features = random.dirichlet(np.full(80, 0.3), (2, 8, 3)), random.random((80, 2))
        harm = attention[1, 6, 2] * np.exp(2 * features[:, 0]) + attention[0, 4].mean(0) / 4
        arrays = attention, features, harm / harm.sum()
        examples.append(scoring.TrainingExample(*(each.astype(np.float32) for each in arrays)))
    layers, heads, staleness = scoring.learn_score_weights(examples, 7)
    assert len(layers) == 6 and heads[1, layers.index(6), 2] > heads.sum() / 2
    assert staleness == pytest.approx([1.8, 0], abs=0.3)
    assert scoring.find_critical_layers(examples, 0.15)[0] == 4


def test_calibrate_writes_a_profile_that_the_engine_loads_and_keeps_only_a_winner(jblend, folder, tmp_path, new_engine):
    rows = [{"input": f"Is {text[:5]} here?", "context": [text]} for text in passages(12)]  # with no answers
    (task := tmp_path / "task.jsonl").write_text("\n".join(map(json.dumps, rows)))
    arguments = "calibrate", folder, task, "--prompts=6", "-o", tmp_path / "mine.json", *TINY
    status, out, _ = jblend(*arguments)
    trial = json.loads((tmp_path / "mine.json").read_text())["held_out"]
    kls = trial["geometric_mean_kl"]
    assert status == 0 and "(kept)" in out and kls[trial["kept"]] == min(kls.values()) < kls["nothing learned"]
    engine, prompt = new_engine(profile=tmp_path / "mine.json"), tiny.prompt(1)
    assert engine.generate(prompt, FOUR).logprobs != engine.generate(prompt, FOUR, QCFuse(digest=1.0)).logprobs
    assert "exists" in jblend(*arguments)[0]


def test_plain_text_gets_the_models_own_questions_and_a_part_is_held_out(tmp_path, engine):
    (path := tmp_path / "text.md").write_bytes("\r\n\r\n".join(["# Title", *passages(12)]).encode("utf-16"))
    learning, held_out = corpus.split_held_out(corpus.read_passages([path], (0, 1)))
    assert [each.text for each in learning + held_out] == passages(12) and len(held_out) == 3
    prompts = next(corpus.make_contexts(learning, engine))
    assert len({each.chunks for each in prompts}) == 1 and all(
        "?" in engine.detokenize(each.question) for each in prompts
    )
    with pytest.raises(JblendError, match=r"needs 8 different passages.* found 5"):
        corpus.read_passages([path], (0, 0.5))


def test_what_was_learned_behind_one_preamble_is_not_used_behind_another(new_engine, profile, caplog):
    engine, prompt = new_engine(profile=profile, preamble="none"), tiny.prompt(2)
    assert "another preamble" in caplog.text
    assert_same(engine.generate(prompt, FOUR), engine.generate(prompt, FOUR, QCFuse(digest=1.0)))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 2', "version must be"),
        ('"hidden": 48', '"hidden": 64', "for another model: its hidden is 64"),
        ('"weights": "', '"weights": "0', "other weights"),
        ('"arrays": "', '"arrays": "0', "is damaged"),
        ("[0, 1, 2]", "[0, 7]", "layer 7 does not exist"),
        ("[1, 2]", "[1]", "must hold heads"),
        ('"matches"', '"other"', "not a profile"),
    ],
)
def test_a_profile_that_does_not_fit_is_refused(folder, profile, tmp_path, old, new, cause):
    shutil.copy(profile.with_suffix(".safetensors"), tmp_path)
    (tmp_path / profile.name).write_text(profile.read_text().replace(old, new))
    with pytest.raises(JblendError, match=cause):
        Engine.from_pretrained(folder, profile=tmp_path / profile.name, **tiny.SETTINGS)
