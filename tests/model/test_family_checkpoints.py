"""What the families' checkpoints have of their own: names, defaults, fused adapters, limits and refusals."""

import json
import re
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jblend import JblendError, ops
from jblend.config import families
from jblend.config.model import ModelConfig
from jblend.engine.adapters import Adapters
from jblend.host.files import read_json
from jblend.model.checkpoint import Checkpoint
from jblend.model.weights import assemble
from tests import tiny
from tests.model.test_families import peer_logprobs, saved_by_transformers
from tests.model.test_layer_options import FAMILIES, IDS, LONGROPE, save

ROOT = Path(__file__).parents[2]
SHAPE = {name: value for name, value in tiny.CONFIG.items() if name not in ("architectures", "rope_theta")}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}
PHI = SHAPE | {"model_type": "phi3", "max_position_embeddings": 9000, "partial_rotary_factor": 0.5}


def logprobs(model, adapter=None):
    return jax.nn.log_softmax(ops.logits(model, ops.prefill(model, IDS[:40], adapter=adapter)[0]))


@pytest.fixture(scope="module")
def multimodal(tmp_path_factory):
    import torch
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    torch.manual_seed(0)
    text = SHAPE | FAMILIES["gemma3_text"][0] | {"model_type": "gemma3_text"}
    peer = Gemma3ForConditionalGeneration(Gemma3Config(text_config=text, vision_config=VISION, mm_tokens_per_image=4))
    for parameter in peer.parameters():
        parameter.data.normal_(0, 0.25)
    peer.save_pretrained(folder := tmp_path_factory.mktemp("multimodal"))
    return folder, peer.eval()


def test_gemmas_text_model_is_read_under_both_prefixes_and_its_vision_shard_is_not_opened(multimodal, tmp_path):
    folder, peer = multimodal
    want = peer_logprobs(peer, IDS[:40])
    assert "language_model.model.norm.weight" in load_file(folder / "model.safetensors")
    np.testing.assert_allclose(logprobs(ops.load(folder)), want, atol=1e-3)

    tensors = {name: each.numpy() for name, each in peer.state_dict().items()}
    shards = {name: "text" if re.search("language_model|lm_head", name) else "absent" for name in tensors}
    assert "model.language_model.norm.weight" in tensors and "absent" in shards.values()
    save_file({name: tensors[name] for name in tensors if shards[name] == "text"}, tmp_path / "text")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (tmp_path / "config.json").write_text((folder / "config.json").read_text())
    np.testing.assert_allclose(logprobs(ops.load(tmp_path)), want, atol=1e-3)
    assert len({Checkpoint.open(each).read_weights("float32")[1] for each in (folder, tmp_path)}) == 1


@pytest.mark.parametrize("family", ["phi3", "gemma3"])
def test_an_adapter_on_fused_projections_or_a_multimodal_model_equals_peft(family, multimodal, tmp_path):
    import copy

    from peft import LoraConfig, get_peft_model

    folder, peer = (tmp_path, save(tmp_path, family)) if family == "phi3" else copy.deepcopy(multimodal)
    peer = get_peft_model(peer, LoraConfig(r=2, init_lora_weights=False, target_modules="all-linear"))
    peer.save_pretrained(tmp_path / "adapter")
    model = ops.load(folder)
    matrices = Adapters(model.config, 1, 2, 1e30).get(tmp_path / "adapter").matrices
    adapter = {
        name.partition(".")[2]: tuple(map(np.stack, zip(*(matrices[layer, name] for layer in range(3)), strict=True)))
        for _, name in matrices
    }
    np.testing.assert_allclose(logprobs(model, adapter), peer_logprobs(peer, IDS[:40]), atol=1e-3)


SPARSE = {
    "granite": SHAPE | {"model_type": "granite"},
    "olmo2": SHAPE | {"model_type": "olmo2", "rms_norm_eps": None},
    "phi3": PHI | {"hidden_size": 96, "rms_norm_eps": None, "rope_scaling": LONGROPE},
    "phi3, su": PHI | {"hidden_size": 96, "rope_scaling": LONGROPE | {"rope_type": "su"}},
    "smollm3": SHAPE | {"model_type": "smollm3", "num_hidden_layers": 9, "num_attention_heads": 8},
    "gemma3, all defaults": {"model_type": "gemma3", "text_config": {}},
    "gemma3, as on the hub": {
        "model_type": "gemma3",
        "text_config": {"sliding_window": 1024, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}},
    },
    "gemma-3-27b.json": read_json(ROOT / "configs/gemma-3-27b.json"),
}


@pytest.mark.parametrize("name", SPARSE)
def test_absent_fields_mean_what_transformers_fills_in(name):
    from transformers import AutoConfig

    sparse = {field: value for field, value in SPARSE[name].items() if value is not None}
    filled = json.loads(AutoConfig.for_model(**json.loads(json.dumps(sparse))).to_json_string(use_diff=False))
    assert ModelConfig.parse(sparse) == ModelConfig.parse(filled)


def test_the_config_of_gemma_3_27b_has_its_27_billion_parameters():
    shapes = {}
    assemble(ModelConfig.parse(SPARSE["gemma-3-27b.json"]), lambda weight: shapes.update(weight.tensors))
    assert sum(map(np.prod, shapes.values())) == pytest.approx(27.01e9, rel=1e-3)


def test_longrope_ends_the_context_where_its_frequencies_would_change():
    raw = PHI | {"original_max_position_embeddings": 500, "rope_scaling": LONGROPE}
    assert ModelConfig.parse(raw).context == ModelConfig.parse(raw, 500).context == 500
    with pytest.raises(JblendError, match="reaches only 500 before longrope changes its frequencies"):
        ModelConfig.parse(raw, 501)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"model_type": "deepseek_v3", "kv_lora_rank": 512}, "deepseek_v3, which has latent attention"),
        ({"model_type": "granitemoehybrid", "mamba_d_state": 128}, "which has state-space layers"),
        ({"model_type": "granitemoehybrid", "mamba_d_state": 128, "layer_types": ["attention"]}, "hybrid is not"),
        ({"model_type": "gemma3_text", "per_layer_config": {"1": {"sliding_window": 8}}}, "per_layer_config"),
        ({"model_type": "gemma2"}, "architecture gemma2 is not supported; jblend runs .*Gemma3ForCausalLM"),
        ({"model_type": "gemma3_text", "architectures": ["Gemma3TextModel"]}, "Gemma3TextModel"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50.0}, "attn_logit_softcapping 50.0"),
        ({"model_type": "gemma3", "text_config": {"final_logit_softcapping": 30.0}}, "final_logit_softcapping 30.0"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gemma3_text", "rope_parameters": {"full_attention": 3}}, "RoPE parameters .* an object"),
        ({"model_type": "gemma3", "text_config": [1]}, "text_config in config.json"),
        ({"model_type": "granite", "logits_scaling": 0}, "logits_scaling in config.json must be above 0"),
        ({"model_type": "phi3", "rope_scaling": LONGROPE}, "short_factor in config.json has 4 numbers, .* 8 pairs"),
        ({"model_type": "phi3", "partial_rotary_factor": 0.2}, "gives RoPE 3 dimensions"),
        ({"model_type": "smollm3", "no_rope_layers": [1, 0]}, "no_rope_layers in config.json has 2 values"),
        ({"model_type": "smollm3", "no_rope_layers": [1, 0, "no"]}, "a 0 or a 1 for each layer"),
    ],
)
def test_what_the_layer_body_lacks_is_refused_from_the_config_alone(given, cause):
    with pytest.raises(JblendError, match=cause):
        ModelConfig.parse(SHAPE | given)


def test_gemma_is_refused_in_float16():
    with pytest.raises(JblendError, match="overflow float16"):
        ops.load(ROOT / "configs/gemma-3-27b.json", dtype="float16")


def test_the_family_in_the_docs_takes_one_file_and_equals_transformers(tmp_path, monkeypatch):
    (source,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs/guides/new_model.md").read_text(), re.S)
    (tmp_path / "seed_oss.py").write_text(source)
    peer = saved_by_transformers(tmp_path / "model", "seed_oss", pad_token_id=0)
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path)])
    families.all_families.cache_clear()
    try:
        model = ops.load(tmp_path / "model")
    finally:
        families.all_families.cache_clear()
        sys.modules.pop(f"{families.__name__}.seed_oss", None)
    np.testing.assert_allclose(logprobs(model), peer_logprobs(peer, IDS[:40]), atol=1e-3)
