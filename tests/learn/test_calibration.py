"""Calibration, and the profiles that it writes."""

import json
import shutil
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

from jblend import Engine, JblendError
from jblend.learn import corpus, inspecting, scoring
from jblend.learn.contexts import ContextMaker
from jblend.learn.correction import ErrorStatistics
from jblend.profiles import Profile, load_profile, save_profile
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


def test_the_fit_recovers_an_error_that_is_linear_in_the_features_and_in_the_kv_of_each_place(engine):
    random = np.random.default_rng(0)
    down, up = random.normal(0, 0.1, (2, 3, 2, 2, 2, 2, 16))  # of rank 2, which the fit has room for
    by_feature = random.normal(0, 0.2, (3, 18, 2, 2, 16))

    def error(features, kv, by_feature, down, up):
        places = np.stack([features[:, 0], 1 - features[:, 0]])
        mapped = np.einsum("lcthd,lprchd,pt,lprCHD->lCtHD", kv, down, places, up, optimize=True)
        return mapped + np.einsum("tf,lfchd->lcthd", features, by_feature)

    def draw(tokens):
        features = random.random((tokens, 18), np.float32)
        features[:, :4] = np.eye(4)[random.choice(4, tokens, p=[0.5, 0.2, 0.2, 0.1])]
        kv = random.normal(3, 2, (3, 2, tokens, 2, 16)).astype(np.float32)  # far from centred, as keys are
        return features, kv, error(features, kv, by_feature, down, up).astype(np.float32)

    statistics = ErrorStatistics(engine.input_processor.config)
    for features, kv, true_error in (draw(10_000) for _ in range(4)):
        statistics.add(features, kv, kv + true_error)
    fit, (features, kv, true_error) = statistics.solve(), draw(500)
    left = true_error - error(features, kv, fit.beside_the_map, *(each.astype(float) for each in fit.kv_map))
    left_by_features = true_error - error(features, kv, fit.features_alone, 0 * down, up)
    assert left.std() < 0.05 * left_by_features.std() < 0.05 * true_error.std()


def test_varied_contexts_have_gaps_links_and_questions_before_the_documents(engine):
    asked = [corpus.Passage(text[:20], 0, ("Why so?",)) for text in passages(12)]
    contexts = list(islice(ContextMaker(engine, asked).varied(), 28))
    firsts = [prompts[0] for prompts in contexts]
    assert any(each.gaps for each in firsts) and any(source.context for each in firsts for source in each.sources)
    assert {len(prompts) for prompts in contexts if "Why so?" in engine.detokenize(prompts[0].prefix)} == {1}
    for prompts in contexts:
        assert len({(each.prefix, each.chunks, each.gaps, each.sources) for each in prompts}) == 1


def test_each_file_gives_held_out_passages_and_small_files_count_as_one(tmp_path):
    texts, paths = passages(40), [tmp_path / f"{number}.txt" for number in range(4)]
    for path, part in zip(paths, (texts[:16], texts[16:20], texts[20:25], texts[25:]), strict=True):
        path.write_text("\n\n".join(part))
    held_out = corpus.split_held_out(corpus.read_passages(paths, (0, 1)))[1]
    assert [each.text for each in held_out] == texts[12:16] + texts[20:25] + texts[37:]


def test_a_profile_without_a_map_is_still_written_as_version_1(engine, tmp_path):
    config = engine.input_processor.config
    for version, learned in enumerate([replace(tiny.learned(), kv_map=None), tiny.learned()], 1):
        save_profile(path := tmp_path / "mine.json", profile := Profile((1,), learned), config, b"", {})
        assert json.loads(path.read_text())["version"] == version
        assert load_profile(path, config, b"").fingerprint == profile.fingerprint
    assert profile.fingerprint != Profile((1,), replace(learned, kv_map=None)).fingerprint


def test_a_time_budget_ends_each_stage_after_its_first_context(jblend, folder, tmp_path):
    rows = [{"input": "Why?", "context": [text]} for text in passages(12)]
    (task := tmp_path / "task.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert jblend("calibrate", folder, task, "--minutes=1e-9", "-o", tmp_path / "mine.json", *TINY)[0] == 0
    written = json.loads((tmp_path / "mine.json").read_text())
    assert (written["source"]["prompts"], written["held_out"]["questions"]) == (1, 4)
    assert "--minutes must be" in jblend("calibrate", folder, "--minutes=nan")[0]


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
    arguments = "calibrate", folder, task, "--prompts=6", "--quick", "-o", tmp_path / "mine.json", *TINY
    status, out, _ = jblend(*arguments)
    trial = json.loads((tmp_path / "mine.json").read_text())["held_out"]
    kls = trial["geometric_mean_kl"]
    assert status == 0 and "(kept)" in out and kls[trial["kept"]] == min(kls.values()) < kls["nothing learned"]
    engine, prompt = new_engine(profile=tmp_path / "mine.json"), tiny.prompt(1)
    assert engine.generate(prompt, FOUR).logprobs != engine.generate(prompt, FOUR, QCFuse(digest=1.0)).logprobs
    assert "exists" in jblend(*arguments)[0]


def test_from_adds_an_adapter_that_wins_and_leaves_the_first_layer_exact(jblend, folder, tmp_path, engine):
    rows = [{"input": f"Is {text[:5]} here?", "context": [text]} for text in passages(12)]
    (task := tmp_path / "task.jsonl").write_text("\n".join(map(json.dumps, rows)))
    calibrate = lambda *options: jblend("calibrate", folder, task, *options, *TINY)
    quick, whole = tmp_path / "quick.json", tmp_path / "whole.json"
    assert calibrate("--quick", "--prompts=4", "-o", quick)[0] == 0
    assert calibrate("--from", quick, "--steps=12", "-o", whole)[0] == 0
    before, after = (json.loads(path.read_text()) for path in (quick, whole))
    assert "adapter" not in before and (after["held_out"], after["adapter"]["steps"]) == (before["held_out"], 12)
    kls = after["adapter"]["geometric_mean_kl"]
    assert after["adapter"]["kept"] == "adapter" and kls["adapter"] < kls["no adapter"]
    plain, adapted = (load_profile(path, engine.info.model.config, engine.info.weights_hash) for path in (quick, whole))
    assert replace(adapted, adapter=None).fingerprint == plain.fingerprint
    for name in ("k_proj", "v_proj"):
        assert adapted.adapter.matrices[name][1].any((1, 2)).tolist() == [False, True, True]

    other = "-o", tmp_path / "other.json"
    assert "neither --steps nor --from" in calibrate("--quick", "--from", quick, *other)[0]
    assert "neither --prompts nor --layer" in calibrate("--from", quick, "--prompts=2", *other)[0]
    assert "--steps must be" in calibrate("--steps=0", *other)[0]
    assert (
        "no correction for this preamble"
        in jblend("calibrate", folder, "--from", quick, *other, *TINY, "--set=preamble=bos")[0]
    )


def test_plain_text_gets_the_models_own_questions_and_a_part_is_held_out(tmp_path, engine):
    (path := tmp_path / "text.md").write_bytes("\r\n\r\n".join(["# Title", *passages(12)]).encode("utf-16"))
    learning, held_out = corpus.split_held_out(corpus.read_passages([path], (0, 1)))
    assert [each.text for each in learning + held_out] == passages(12) and len(held_out) == 3
    prompts = next(ContextMaker(engine, learning).plain())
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
        ('"version": 2', '"version": 3', "version must be from 1 to 2"),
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
