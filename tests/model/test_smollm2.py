"""The real thing: SmolLM2-135M-Instruct from the hub, against transformers."""

import json
import os
from dataclasses import replace

import numpy as np
import pytest
from jax.stages import Lowered

from jblend import Engine, Method, Prompt, Sampling
from jblend.config.model import ModelConfig
from jblend.evaluation.metrics import kl
from jblend.hooks import Preamble
from jblend.profiles import earlier_shipped_profile, load_profile
from jblend.selectors import FullPrefill, QCFuse
from jblend.text import sample
from tests import tiny

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = Prompt(system=sample.SYSTEM, documents=sample.documents()[:6], question=sample.QUESTIONS[0])
pytestmark = [pytest.mark.xdist_group("smollm2"), pytest.mark.own_executables]


@pytest.fixture(scope="module")
def smol():
    """Compiled as for a user: with the engine's own options, and with what conftest.py has turned off."""
    compile, usual = Lowered.compile, {"xla_backend_optimization_level": 3, "xla_cpu_use_fusion_emitters": True}
    with pytest.MonkeyPatch.context() as patch:
        if "fusion_emitters" in os.environ.get("XLA_FLAGS", ""):
            patch.setattr(Lowered, "compile", lambda self, options=None: compile(self, usual | (options or {})))
        yield Engine.from_pretrained(MODEL, max_batched_tokens=128, pages=100)


@pytest.fixture(scope="module")
def peer():
    import torch
    from transformers import AutoModelForCausalLM

    # With more threads, the first cosine of a process can be off by 1e-4: github.com/pytorch/pytorch/issues/188792.
    torch.set_num_threads(1)
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def test_beam_search_gives_the_beams_of_transformers(smol, peer):
    import torch

    prompt = Prompt(documents=["The ferry leaves at noon."], question="When does the ferry leave?")
    ids, done = torch.tensor([smol.tokenize(prompt).ids]), smol.generate(prompt, Sampling(14, beams=4), FullPrefill())
    out = peer.generate(
        ids, max_new_tokens=14, num_beams=4, num_return_sequences=4, output_scores=True, return_dict_in_generate=True
    )
    for each, beam in zip(done.answers, out.sequences[:, ids.shape[1] :].tolist(), strict=True):
        assert (each.token_ids + [peer.generation_config.pad_token_id] * 14)[: len(beam)] == beam
    np.testing.assert_allclose([each.score for each in done.answers], out.sequences_scores, atol=1e-3)
    assert done.finish_reason == "stop"


def test_full_prefill_gives_the_log_probabilities_and_greedy_text_of_transformers(smol, peer):
    import torch
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    ids = list(smol.tokenize(PROMPT).ids)
    turns = [("system", PROMPT.system), ("user", "\n\n".join([*PROMPT.documents, PROMPT.question]))]
    messages = [{"role": role, "content": content} for role, content in turns]
    assert tokenizer.decode(ids) == tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    out = peer.generate(
        torch.tensor([ids]), max_new_tokens=24, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    answer, done = out.sequences[0, len(ids) :].tolist(), smol.generate(PROMPT, Sampling(24), FullPrefill())
    assert (done.token_ids, done.text) == (answer, tokenizer.decode(answer, skip_special_tokens=True))
    want = torch.cat(out.logits).log_softmax(-1).numpy()
    np.testing.assert_allclose(smol.score(PROMPT, answer, FullPrefill()), want, atol=1e-3, rtol=0)


def test_the_default_blend_follows_the_question_to_its_document_and_answers_from_it(smol):
    done, other = smol.generate([PROMPT, replace(PROMPT, question=sample.QUESTIONS[1])], Sampling(24))
    assert "silver vole" in done.text
    within = lambda done, document: len(set(done.blend.recomputed) & set(range(*done.blend.chunks[document])))
    wildlife, ferry = 4, 1
    assert within(done, wildlife) > within(other, wildlife) and within(done, ferry) < within(other, ferry)


def test_the_profile_that_03cfd6c_shipped_is_found_by_its_fingerprint(smol):
    earlier = load_profile(
        earlier_shipped_profile("1d9f19c0024248bc"), smol.input_processor.config, smol.info.weights_hash
    )
    assert earlier.fingerprint == "1d9f19c0024248bc" != smol.input_processor.profile.fingerprint


def test_the_360m_profile_that_03cfd6c_shipped_is_found_too():
    path = earlier_shipped_profile("bc666ec9b1140b1d")
    sizes = {"hidden_size": 960, "intermediate_size": 2560, "num_attention_heads": 15, "num_key_value_heads": 5}
    sizes |= {"num_hidden_layers": 32, "head_dim": 64, "vocab_size": 49152, "rope_theta": 100000.0}
    weights = bytes.fromhex(json.loads(path.read_text())["learned"]["weights"])
    assert load_profile(path, ModelConfig.parse(tiny.CONFIG | sizes), weights).fingerprint == path.stem


def test_the_shipped_profile_brings_the_default_closer_to_full_prefill(smol):
    """Calibration read none of these documents."""
    assert smol.input_processor.profile.learned and smol.input_processor.profile.critical_layers == (21, 22, 23)
    prompt = replace(PROMPT, documents=PROMPT.documents[2:5])
    answer = smol.generate(prompt, Sampling(12), FullPrefill()).token_ids
    nothing_learned = Method(QCFuse(0.15, 1.0), encoder=Preamble("neutral"))  # without the encoding adapter too
    full, ours, plain = (smol.score(prompt, answer, each) for each in (FullPrefill(), None, nothing_learned))
    assert kl(full, ours) < kl(full, plain)
