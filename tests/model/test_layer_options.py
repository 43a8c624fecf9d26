"""The families that use the layer body's other options: norms, multipliers, and RoPE in part or by layer."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from jblend import Engine, Prompt, ops
from jblend.ops.probing import peak_attention
from jblend.selectors import FullPrefill, QCFuse
from tests import tiny
from tests.model.test_families import SMALL, assert_blends_as, peer_logprobs, saved_by_transformers
from tests.reference import Reference

LOCAL, GLOBAL = "sliding_attention", "full_attention"
LONGROPE = {"rope_type": "longrope", "short_factor": [1, 1.3, 2, 3.5], "long_factor": [2, 9, 20, 40]}
FAMILIES = {  # its options, and the windows that they mean
    "granite": (
        {"embedding_multiplier": 3, "attention_multiplier": 0.4, "residual_multiplier": 0.6, "logits_scaling": 1.7},
        None,
    ),
    "gemma3_text": (
        {
            "query_pre_attn_scalar": 24,
            "sliding_window": 19,
            "layer_types": [LOCAL, GLOBAL, LOCAL],
            "rope_parameters": {
                LOCAL: {"rope_type": "default", "rope_theta": 90.0},
                GLOBAL: {"rope_type": "linear", "factor": 3.0, "rope_theta": 7000.0},
            },
        },
        [19, None, 19],
    ),
    "phi3": (
        {
            "hidden_size": 96,  # transformers checks longrope's factors against hidden_size / heads
            "sliding_window": 21,
            "max_position_embeddings": 9000,
            "original_max_position_embeddings": 320,
            "rope_parameters": LONGROPE | {"rope_theta": 700.0, "partial_rotary_factor": 0.5},
        },
        [21] * 3,
    ),
    "smollm3": ({"no_rope_layers": [1, 0, 1], "use_sliding_window": True, "sliding_window": 19}, [None, 19, None]),
    "olmo2": ({"attention_bias": True}, None),
}
IDS = np.array(tiny.prompt(0, (117,)).ids)


def save(folder, family, **options):
    return saved_by_transformers(folder, family, pad_token_id=0, bos_token_id=0, **FAMILIES[family][0] | options)


@pytest.fixture(scope="module", params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in FAMILIES])
def saved(request, tmp_path_factory):
    family, folder = request.param, tmp_path_factory.mktemp(request.param)
    (options, windows), peer = FAMILIES[family], save(folder, family)
    (folder / "tokenizer.json").unlink()  # transformers would rebuild the tiny one as the family's own
    rotary = peer.model.rotary_emb
    if family == "gemma3_text":
        speeds, gain = [getattr(rotary, f"{kind}_inv_freq").numpy() for kind in options["layer_types"]], 1
    else:
        speeds = [rotary.inv_freq.numpy() if each else None for each in options.get("no_rope_layers", [1] * 3)]
        gain = rotary.attention_scaling
    config = tiny.CONFIG | options | {"model_type": family}
    reference = Reference(config, load_file(folder / "model.safetensors"), windows, None, speeds, gain)
    return SimpleNamespace(folder=folder, peer=peer, reference=reference)


def test_a_family_scores_as_transformers_and_blends_as_the_reference_also_from_a_store(saved):
    engine = Engine.from_pretrained(saved.folder, **SMALL, store=saved.folder / "store")
    request = engine.input_processor.scoring_request(Prompt.from_ids(IDS[:-16], [], []), IDS[-16:], FullPrefill())
    with engine.inspecting(request) as inspector:
        scored, keys = inspector.handle.continuation_logprobs()[0], inspector.kv(range(100, 110))[:, 0]
    np.testing.assert_allclose(scored, peer_logprobs(saved.peer, IDS)[-17:-1], atol=1e-3)
    np.testing.assert_allclose(keys, saved.reference.encode(IDS, ())[0, :, 100:110], atol=1e-3)

    cold = assert_blends_as(engine, saved.reference, QCFuse(0.2, digest=1.0))
    engine.flush()
    engine = Engine.from_pretrained(saved.folder, **SMALL, store=saved.folder / "store")
    warm = assert_blends_as(engine, saved.reference, QCFuse(0.2, digest=1.0))
    assert (cold.usage.encoded, warm.usage.encoded, warm.logprobs) == (72, 0, cold.logprobs)


def test_a_familys_plain_ops_have_the_gradient_of_transformers_and_hand_over_to_it(saved):
    import torch

    model, ids = ops.load(saved.folder), IDS[:40]
    model = replace(model, unroll=model.config.norm_offset == 1)  # Gemma in a GPU's form, and the others in a CPU's

    def loss(embeddings):
        hidden, kv = ops.prefill(model, None, embeddings=embeddings)
        return jax.nn.log_softmax(ops.logits(model, hidden[-1:]))[0, 7], kv

    embeddings = ops.embed(model, ids)
    gradient, kv = jax.grad(loss, has_aux=True)(embeddings)
    before_multiplier = getattr(saved.peer.config, "embedding_multiplier", 1)  # Granite's comes after `inputs_embeds`
    theirs = torch.tensor(np.asarray(embeddings), requires_grad=True)
    saved.peer(inputs_embeds=theirs[None] / before_multiplier).logits[0, -1].log_softmax(-1)[7].backward()
    np.testing.assert_allclose(gradient, theirs.grad, atol=1e-3 * theirs.grad.abs().max().item())

    logits = saved.peer(torch.tensor(IDS[None, 40:45]), cache=ops.to_transformers(model, kv)).logits
    np.testing.assert_allclose(logits[0].log_softmax(-1).detach(), peer_logprobs(saved.peer, IDS[:45])[40:], atol=1e-3)


def test_probing_many_groups_of_layers_in_a_loop_equals_the_reference(tmp_path):
    layer_types = [LOCAL, LOCAL, GLOBAL, LOCAL, LOCAL, LOCAL, LOCAL, GLOBAL, LOCAL, LOCAL]  # five groups of two
    peer = save(tmp_path, "gemma3_text", num_hidden_layers=10, layer_types=layer_types)
    config = tiny.CONFIG | {"model_type": "gemma3_text", "num_hidden_layers": 10, "query_pre_attn_scalar": 24}
    windows = [19 if kind == LOCAL else None for kind in layer_types]
    speeds = [getattr(peer.model.rotary_emb, f"{kind}_inv_freq").numpy() for kind in layer_types]
    reference = Reference(config, load_file(tmp_path / "model.safetensors"), windows, None, speeds)
    layers = (7, 0, 1, 3, 2, 6, 9)  # two of some groups, and one of others
    want = reference.run(IDS, range(32), reference.empty(32))[1][list(layers)]

    model = ops.load(tmp_path)
    pool = ops.new_pool(model, 20, 8)
    batch = ops.batch(model, pool, ops.Run(IDS[:32], range(32), np.arange(20), 0))
    queries, pool = ops.probe(model, pool, batch, layers)
    importance = ops.importance(model, pool, batch, queries, layers)
    peaks = peak_attention(model, pool, batch, queries, layers, np.ones(32, bool))
    np.testing.assert_allclose(importance[0, :32], want.mean((0, 1, 2)), atol=1e-5)
    np.testing.assert_allclose(peaks[:, 0, :32], np.tril(want, -1).max((1, 2)), atol=1e-3)


def test_norms_over_all_heads_and_fused_tensors_split_over_more_devices_than_kv_heads(tmp_path):
    shape = {"num_attention_heads": 4, "hidden_size": 64}
    peers = {tmp_path / family: save(tmp_path / family, family, **shape) for family in ("olmo2", "phi3")}
    command = [sys.executable, "-m", "tests.model.split_families", *peers]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=600)
    for folder, peer in peers.items():
        np.testing.assert_allclose(np.load(folder / "logprobs.npy"), peer_logprobs(peer, IDS[:40]), atol=1e-3)
