"""Each family as transformers saves it, past its window and with scaled RoPE."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from jblend import Engine, JblendError, Prompt, Sampling
from jblend.config.model import ModelConfig
from jblend.selectors import CacheBlend, FullPrefill, QCFuse
from jblend.text.preamble import REPEAT
from jblend.text.tokenizer import Tokenizer
from tests import tiny
from tests.model.test_checkpoints import ROPES
from tests.reference import Reference

SMALL = tiny.SETTINGS | {"max_batched_tokens": 16, "pages": 120}
SLIDING = {"use_sliding_window": True, "sliding_window": 19}
FAMILIES = {  # its options, its RoPE, and the windows that they mean
    "llama": ({}, "llama3", [None] * 3),
    "mistral": ({"sliding_window": 21}, "linear", [21] * 3),
    "qwen2": (SLIDING | {"max_window_layers": 1}, "yarn", [None, 19, 19]),
    "qwen3": (
        SLIDING | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
        "yarn",
        [19, None, 19],
    ),
}


def saved_by_transformers(folder, family, **options):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.set_num_threads(1)  # test_smollm2.py says why
    torch.manual_seed(0)
    shape = {
        key: value for key, value in tiny.CONFIG.items() if key not in ("model_type", "architectures", "rope_theta")
    }
    peer = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shape | options)).eval()
    for parameter in peer.parameters():
        parameter.data.normal_(0, 0.25 if parameter.ndim == 2 else 0.7)
    peer.save_pretrained(folder)
    tiny.save_tokenizer(folder)
    return peer


def peer_logprobs(peer, ids):
    import torch

    return peer(torch.tensor([list(ids)])).logits[0].log_softmax(-1).detach().numpy()


def assert_blends_as(engine, reference, selector, instruction=(), adapter=None, **scoring):
    prompt = tiny.prompt(1)
    done = engine.generate(prompt, Sampling(30, ignore_eos=True), selector, adapter=adapter)
    want = reference.blend(
        prompt,
        done.token_ids,
        selector.ratio,
        None,
        getattr(selector, "digest", 1),
        tiny.PREAMBLE,
        instruction,
        **scoring,
    )
    np.testing.assert_allclose(done.blend.scores, want.scores, rtol=2e-3, atol=1e-7)
    assert (done.blend.recomputed, done.token_ids) == (want.selected, want.logprobs.argmax(1).tolist())
    np.testing.assert_allclose(done.logprobs, want.logprobs.max(1), atol=1e-3)
    return done


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_prefills_as_transformers_and_blends_as_the_reference(tmp_path, family):
    options, rope, windows = FAMILIES[family]
    peer = saved_by_transformers(tmp_path, family, **options, rope_parameters=ROPES[rope] | {"rope_theta": 700.0})
    engine, ids = Engine.from_pretrained(tmp_path, **SMALL), tiny.prompt(0, (117,)).ids
    scored = engine.score(Prompt.from_ids(ids[:-16], [], []), ids[-16:], FullPrefill())
    np.testing.assert_allclose(scored, peer_logprobs(peer, ids)[-17:-1], atol=1e-3)
    rotary, tensors = peer.model.rotary_emb, load_file(tmp_path / "model.safetensors")
    reference = Reference(tiny.CONFIG, tensors, windows, None, rotary.inv_freq.numpy(), rotary.attention_scaling)
    selector = QCFuse(0.2, digest=0.3 if family == "qwen3" else 1.0)
    assert_blends_as(engine, reference, selector, Tokenizer(tmp_path).plain(REPEAT))


def test_the_callers_windows_and_sinks_hold_through_pauses_and_free_their_pages(folder):
    windows, sinks = [9, 30, 9], [3, 0, 3]
    engine = Engine.from_pretrained(folder, **SMALL | {"pages": 36}, window=windows, sinks=sinks)
    reference = Reference(tiny.CONFIG, tiny.weights(), windows, sinks)
    assert_blends_as(engine, reference, CacheBlend(0.3), drift=1)
    # Each would need 48 pages if none were freed, and has 10 to 11 once its windows are full.
    prompts = [tiny.prompt(seed, (), question=3) for seed in range(4)]
    for prompt, done in zip(prompts, engine.generate(prompts, Sampling(120, ignore_eos=True)), strict=True):
        want = reference.full([*prompt.ids, *done.token_ids])[len(prompt.ids) - 1 : -1]
        assert done.token_ids == want.argmax(1).tolist()
        np.testing.assert_allclose(done.logprobs, want.max(1), atol=1e-3)
    assert engine.stats.preemptions and not engine.stats.pages_in_use


@pytest.mark.parametrize(
    ("given", "sizes"),
    [
        ({"model_type": "mistral"}, [4096] * 3),
        ({"model_type": "mistral", "sliding_window": None}, [None] * 3),
        ({"model_type": "qwen2", "sliding_window": 5, "max_window_layers": 0}, [None] * 3),
        ({"model_type": "qwen3", "use_sliding_window": True, "max_window_layers": 2}, [None, None, 4096]),
        ({"model_type": "llama", "sliding_window": 5}, [None] * 3),
    ],
)
def test_an_absent_window_means_what_it_does_to_transformers(given, sizes):
    config = ModelConfig.parse(tiny.CONFIG | {"architectures": None, "max_position_embeddings": 9000} | given)
    assert [each.size for each in config.windows] == sizes


def test_dynamic_rope_is_the_default_within_the_unscaled_context():
    scaled = tiny.CONFIG | {"rope_scaling": {"type": "dynamic", "factor": 4.0}}
    assert ModelConfig.parse(scaled) == ModelConfig.parse(tiny.CONFIG)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"window": 0}, "window must be a whole number of at least 1"),
        ({"window": [8, 8]}, "window has 2 values, and the model has 3 layers"),
        ({"window": "wide"}, "window must be a list"),
        ({"window": 8, "sinks": [1, None, 1]}, "sinks must be a whole number"),
        ({"tensor_parallel": 3}, "cannot be split over 3 devices; tensor_parallel can be 1, 2$"),
        ({"tensor_parallel": 2}, "JAX has 1 cpu device"),
    ],
)
def test_a_window_or_a_split_that_cannot_work_is_refused(new_engine, settings, cause):
    with pytest.raises(JblendError, match=cause):
        new_engine(**settings)
