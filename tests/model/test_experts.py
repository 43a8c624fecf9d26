"""Mixtures of experts as transformers saves them, in both of its layouts, and what they cost."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jblend import Engine, JblendError, Prompt, Sampling, ops
from jblend.config.model import ModelConfig
from jblend.host import hub
from jblend.model.checkpoint import Checkpoint
from jblend.selectors import FullPrefill, QCFuse
from jblend.simulation.cost_model import CostCounter
from jblend.store.keys import model_key
from tests import tiny
from tests.model.test_families import SMALL, assert_blends_as, peer_logprobs, saved_by_transformers
from tests.reference import Reference, softmax
from tests.scheduler.world import MACHINE

ROOT = Path(__file__).parents[2]
COMMON = {"num_experts_per_tok": 2, "rope_parameters": {"rope_type": "default", "rope_theta": 5000.0}}
FAMILIES = {
    "qwen3_moe": {"num_experts": 5, "moe_intermediate_size": 32, "use_sliding_window": True, "sliding_window": 19},
    "mixtral": {"num_local_experts": 4, "sliding_window": 21},
    "granitemoe": {
        "num_local_experts": 6, "attention_multiplier": 0.2, "embedding_multiplier": 3.0, "residual_multiplier": 0.4,
        "logits_scaling": 2.0, "hidden_size": 96, "tie_word_embeddings": True,
    },
}  # fmt: skip
QWEN = json.loads((ROOT / "configs/qwen3-30b-a3b.json").read_text())
SPLIT = """
import jax, json, sys
jax.config.update("jax_num_cpu_devices", 2)
from jblend import Engine, Prompt
from jblend.selectors import FullPrefill
from tests import tiny
engine = Engine.from_pretrained(sys.argv[1], **tiny.SETTINGS, tensor_parallel=2)
print(json.dumps(engine.score(Prompt.from_ids(range(3, 20), [], []), [5], FullPrefill()).tolist()))
"""


class ExpertsReference(Reference):
    """Runs every expert on every row, and gives a weight of zero to those that the row did not pick."""

    def mlp(self, x, layer_name):
        block, router = ("block_sparse_moe", "router") if self.config["model_type"] == "granitemoe" else ("mlp", "gate")
        name = f"{layer_name}.{block}"
        logits = self.times(x, f"{name}.{router}")
        picked = logits >= np.sort(logits)[:, [-self.config["num_experts_per_tok"]]]
        shares = softmax(logits, picked) if self.config.get("norm_topk_prob", True) else softmax(logits, True) * picked
        gate, up = np.split(np.einsum("th,eih->tei", x, self.tensors[f"{name}.experts.gate_up_proj"]), 2, -1)
        weighted = gate / (1 + np.exp(-gate)) * up * shares[..., None]
        return np.tensordot(weighted, self.tensors[f"{name}.experts.down_proj"], ((1, 2), (0, 2)))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Each family's folder in the hub's layout, and transformers' model."""
    import torch

    found = {}
    for family, options in FAMILIES.items():
        folder = tmp_path_factory.mktemp(family)
        peer = saved_by_transformers(folder, family, **COMMON | options)
        with torch.no_grad():
            for parameter in peer.parameters():
                parameter *= 0.2 if parameter.ndim == 3 else 1
        peer.save_pretrained(folder)
        found[family] = folder, peer
    return found


def reference_for(folder, peer, changes=None):
    config = json.loads((folder / "config.json").read_text()) | {"rope_theta": 5000.0, "head_dim": 16}
    tensors = {name: tensor.numpy() + (changes or {}).get(name, 0) for name, tensor in peer.state_dict().items()}
    return ExpertsReference(config, tensors, [config.get("sliding_window")] * 3)


@pytest.mark.parametrize("family", FAMILIES)
def test_experts_prefill_as_transformers_and_blend_as_the_reference(saved, family):
    folder, peer = saved[family]
    engine, ids = Engine.from_pretrained(folder, **SMALL), tiny.prompt(0, (117,)).ids
    scored = engine.score(Prompt.from_ids(ids[:-16], [], []), ids[-16:], FullPrefill())
    np.testing.assert_allclose(scored, peer_logprobs(peer, ids)[-17:-1], atol=1e-3)
    assert_blends_as(engine, reference_for(folder, peer), QCFuse(0.2, digest=1.0))


@pytest.mark.parametrize("family", FAMILIES)
def test_both_layouts_of_transformers_load_as_the_same_weights(saved, tmp_path, family):
    folder, peer = saved[family]
    peer.save_pretrained(tmp_path, save_original_format=False)
    assert load_file(folder / "model.safetensors").keys() != load_file(tmp_path / "model.safetensors").keys()
    first, second = (jax.tree.leaves(ops.load(each)) for each in (folder, tmp_path))
    assert all(np.array_equal(one, other) for one, other in zip(first, second, strict=True))


def test_fp8_experts_score_as_their_weights_dequantized(tmp_path):
    from tests.model import quantizers

    options = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True}
    peer = quantizers.save_fp8(tmp_path, quantizers.random_peer("qwen3_moe", **options), weight_block_size=(32, 32))
    engine = Engine.from_pretrained(tmp_path, **tiny.SETTINGS)
    assert engine.info.model.layers[0].down.weight.kind == "fp8"
    scored = engine.score(Prompt.from_ids(range(3, 20), [], []), [5], FullPrefill())
    np.testing.assert_allclose(scored, peer_logprobs(peer, range(3, 20))[-1:], atol=1e-3)


def test_the_pure_ops_route_as_transformers(saved):
    folder, peer = saved["qwen3_moe"]
    model, ids = ops.load(folder), np.arange(3, 40)
    hidden, _ = ops.prefill(model, ids)
    np.testing.assert_allclose(jax.nn.log_softmax(ops.logits(model, hidden)), peer_logprobs(peer, ids), atol=1e-3)


def test_two_devices_share_every_expert(saved):
    folder, peer = saved["granitemoe"]
    printed = subprocess.check_output([sys.executable, "-c", SPLIT, folder], cwd=ROOT, text=True, timeout=600)
    np.testing.assert_allclose(json.loads(printed), peer_logprobs(peer, range(3, 20))[-1:], atol=1e-3)


def write_adapter(folder, module, targets, shape=(96, 48)):
    random = np.random.default_rng(0)
    a, b = (random.normal(0, 0.3, each).astype(np.float32) for each in ((2, shape[1]), (shape[0], 2)))
    name = f"base_model.model.model.layers.1.{module}"
    save_file({f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2} | targets))
    return {f"model.layers.1.{module}.weight": b @ a}


def test_an_adapter_works_on_attention_and_is_refused_on_experts(saved, tmp_path, monkeypatch):
    folder, peer = saved["mixtral"]
    engine = Engine.from_pretrained(folder, **SMALL, max_adapters=1, max_adapter_rank=2)
    changes = write_adapter(tmp_path, "self_attn.q_proj", {"target_modules": ["q_proj"]})
    prompt = Prompt.from_ids(range(3, 15), [], [])
    want = reference_for(folder, peer, changes).full(prompt.ids)[-1:]
    np.testing.assert_allclose(engine.score(prompt, [5], FullPrefill(), adapter=tmp_path), want, atol=1e-3)

    downloads = []
    monkeypatch.setattr(hub, "download", lambda what, name, files, **_: downloads.extend(files) or tmp_path)
    for targets in ({"target_modules": ["q_proj", "w1"]}, {"target_parameters": ["mlp.experts.down_proj"]}):
        write_adapter(tmp_path, "self_attn.q_proj", targets)
        with pytest.raises(JblendError, match="adapters on experts"):
            engine.generate(prompt, Sampling(1), adapter="someone/experts")
    assert set(downloads) == {"adapter_config.json"}
    write_adapter(tmp_path, "block_sparse_moe.experts.3.w2", {})
    with pytest.raises(JblendError, match="adapters on experts"):
        engine.generate(prompt, Sampling(1), adapter=tmp_path)


def test_qwen3_30b_a3b_has_the_sizes_in_its_name():
    config = Checkpoint.open(ROOT / "configs/qwen3-30b-a3b.json").config
    embeddings = 2 * config.vocabulary * config.hidden
    assert round((config.layers * config.stored_layer_weights + embeddings) / 1e9, 1) == 30.5
    assert round((config.layers * config.layer_weights + embeddings) / 1e9) == 3


def test_the_routing_is_in_the_key():
    changes = ({}, {"num_experts_per_tok": 4}, {"norm_topk_prob": False})
    assert len({model_key(b"", ModelConfig.parse(QWEN | change), "float32") for change in changes}) == 3


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"mlp_only_layers": [0]}, "dense layers among layers of experts .*mlp_only_layers"),
        ({"decoder_sparse_step": 2}, "dense layers among layers of experts .*decoder_sparse_step"),
        ({"num_experts_per_tok": 129}, "num_experts_per_tok in config.json"),
        ({"num_experts": 0}, "num_experts in config.json"),
    ],
)
def test_a_mixture_that_cannot_run_is_refused_by_name(change, cause):
    with pytest.raises(JblendError, match=cause):
        ModelConfig.parse(QWEN | change)


def test_the_simulator_charges_for_the_experts_that_a_step_reaches():
    config = ModelConfig.parse(QWEN)
    one_expert = 3 * 2048 * 768
    shared = 2048 * (2 * 32 + 2 * 4) * 128 + 128 * 2048  # attention's four matrices, and the router
    calls = SimpleNamespace(pad=lambda buckets, rows: 2 * rows)
    counter = CostCounter(config, MACHINE, calls)
    for rows, reached in ((1, 8), (512, 128)):
        cost = counter._forward_cost([np.arange(rows)], None, layers=1)
        assert cost.flops == 2 * rows * (2 * shared + 8 * one_expert)
        assert cost.weight_bytes == (shared + reached * one_expert) * MACHINE.itemsize
