"""Checkpoints as transformers saves them, and as they go wrong."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from jblend import Engine, JblendError, Prompt, ops
from jblend.config.model import ModelConfig
from jblend.host.files import read_json
from jblend.model.checkpoint import Checkpoint
from jblend.model.weights import assemble
from jblend.profiles import shipped_profile
from jblend.selectors import FullPrefill
from tests import tiny

ROOT = Path(__file__).parents[2]
PUBLISHED = {
    "Llama-3.1-8B-Instruct": (14, 13, 16),
    "Mistral-7B-Instruct-v0.3": (15, 19, 18),
    "Qwen3-8B": (20, 21, 19),
    "Qwen3-32B": (48, 45, 50),
}
OLD = {"original_max_position_embeddings": 64}
ROPES = {
    "default": {"rope_type": "default"},
    "linear": {"rope_type": "linear", "factor": 3.0},
    "llama3": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | OLD,
    "yarn": {"rope_type": "yarn", "factor": 5.0} | OLD,
    "yarn, tuned": {
        "rope_type": "yarn",
        "factor": 5.0,
        "beta_fast": 4,
        "truncate": False,
        "mscale": 2,
        "mscale_all_dim": 1,
    }
    | OLD,
}


@pytest.mark.parametrize("name", ["default", "linear", "yarn, tuned"])  # test_families.py has the others
def test_a_model_saved_by_transformers_gives_its_log_probabilities(tmp_path, name):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    odd = name != "default"  # these also get biases, a tied head, shards and bfloat16
    shape = {key: value for key, value in tiny.CONFIG.items() if key not in ("model_type", "rope_theta")}
    extras = {"attention_bias": odd, "mlp_bias": odd, "tie_word_embeddings": odd}
    torch.set_num_threads(1)  # test_smollm2.py says why
    torch.manual_seed(0)
    peer = LlamaForCausalLM(LlamaConfig(**shape, **extras, rope_parameters=ROPES[name] | {"rope_theta": 700.0}))
    for parameter in peer.parameters():
        parameter.data.normal_(0, 0.25 if parameter.ndim == 2 else 0.7)
    peer.to(torch.bfloat16 if odd else torch.float32).save_pretrained(tmp_path, max_shard_size="40KB" if odd else "1GB")
    assert (tmp_path / "model.safetensors.index.json").exists() == odd
    peer, ids = LlamaForCausalLM.from_pretrained(tmp_path, dtype=torch.float32), list(tiny.prompt(0, (116,)).ids)
    want = peer(torch.tensor([ids])).logits[0, -33:-1].log_softmax(-1).detach().numpy()
    engine = Engine.from_pretrained(tmp_path, max_batched_tokens=32)
    np.testing.assert_allclose(
        engine.score(Prompt.from_ids(ids[:-32], [], []), ids[-32:], FullPrefill()), want, atol=1e-3
    )


@pytest.mark.parametrize("name", ROPES)
def test_both_forms_of_config_mean_the_same(name):
    rope = dict(ROPES[name])
    new = {key: value for key, value in tiny.CONFIG.items() if key != "rope_theta"}
    new["rope_parameters"] = rope | {"rope_theta": 5000.0}
    old = tiny.CONFIG | {"rope_scaling": {"type": rope.pop("rope_type")} | rope}
    assert ModelConfig.parse(old) == ModelConfig.parse(new) and ModelConfig.parse(new).rope.theta == 5000


@pytest.mark.parametrize("name", ROPES)
def test_placed_keys_equal_fresh_keys_at_any_position(tmp_path, name):
    model = ops.load(
        tiny.save(tmp_path, rope_scaling=ROPES[name], max_position_embeddings=2**17, num_hidden_layers=1),
        random_weights=True,
    )
    pool, ids, pages = ops.new_pool(model, 101, 1000), [7, 8, 9], range(101)
    rows = lambda start: ops.batch(model, pool, ops.Run(ids, range(start, start + 3), pages))
    keys = lambda start: np.array(pool.keys[0, :, start // 1000, start % 1000 : start % 1000 + 3])
    kv, pool = ops.encode(model, pool, rows(40))
    for start in (0, 1, 100_000):
        pool = ops.place(model, pool, rows(start), kv)
        placed = keys(start)
        _, pool = ops.step(model, pool, rows(start))
        np.testing.assert_allclose(placed, keys(start), atol=1e-5)
        assert np.abs(placed - keys(40)).max() > 0.1


def test_the_hash_of_the_weights_follows_their_contents_alone(tmp_path):
    hash_of = lambda folder: Checkpoint.open(folder).read_weights("float32")[1]
    original, tensors = hash_of(tiny.save(tmp_path / "a")), tiny.weights()
    sharded = tiny.save(tmp_path / "b")
    (sharded / "model.safetensors").rename(sharded / "stale.safetensors")
    for name, tensor in tensors.items():
        save_file({name: tensor}, sharded / name)
    (sharded / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {name: name for name in tensors}}))
    tensors["model.layers.1.mlp.up_proj.weight"][3, 3] += 1e-3
    assert hash_of(sharded) == original != hash_of(tiny.save(tmp_path / "a", tensors))


def edited(**changes):
    return lambda folder: tiny.save(folder, **changes)


def indexed(data):
    return lambda folder: (
        (folder / "model.safetensors").rename(folder / "model.safetensors.index.json").write_bytes(data)
    )


def written(name, data):
    return lambda folder: (folder / name).write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (edited(model_type="gpt2", architectures=["GPT2LMHeadModel"]), "GPT2LMHeadModel"),
        (edited(quantization_config={"quant_method": "gptq"}), "gptq"),
        (edited(hidden_act="gelu"), "hidden_act 'gelu'"),
        (edited(rope_scaling={"rope_type": "proportional"}), "RoPE type 'proportional'"),
        (edited(rope_scaling={"rope_type": "linear"}), "RoPE's factor"),
        (edited(partial_rotary_factor=0.5), "partial_rotary_factor"),
        (edited(model_type="qwen2", architectures=None, layer_types=["linear_attention"] * 3), "linear_attention"),
        (edited(model_type="mistral", architectures=None, sliding_window=0), "sliding_window"),
        (edited(model_type="qwen3", architectures=None), "lacks the tensor model.layers.0.self_attn.q_norm"),
        (edited(hidden_size=None), "hidden_size"),
        (edited(num_key_value_heads=4), "must divide"),
        (edited(num_hidden_layers=4), "lacks the tensor model.layers.3"),
        (edited(num_hidden_layers=2), "model.layers.2.* has no use for"),
        (edited(intermediate_size=65), r"has shape \(64, 48\)"),
        (edited(intermediate_size=2**31 // 4, num_hidden_layers=30), "GiB"),
        (edited(tensors=tiny.weights() | {"model.norm.weight": np.ones(48, np.int8)}), "type I8"),
        (written("config.json", b"{"), "config.json is not valid JSON"),
        (written("tokenizer.json", b"{}"), "is not a tokenizer"),
        (written("chat_template.jinja", b"\xff\xff"), "chat_template.jinja"),
        (written("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer"),
        (written("model.safetensors", b"\x40" + bytes(20)), "cannot read the weights"),
        (indexed(b'{"weight_map": {"a": "../b"}}'), "outside the model's folder"),
        (indexed(b'{"weight_map": [1]}'), "weight_map"),
        (lambda folder: (folder / "model.safetensors").unlink(), "model.safetensors is missing"),
        (lambda folder: (folder / "config.json").unlink(), "cannot read .*config.json"),
    ],
)
def test_a_checkpoint_that_cannot_work_is_refused_by_name(tmp_path, damage, cause):
    damage(tiny.save(tmp_path))
    with pytest.raises(JblendError, match=cause):
        Engine.from_pretrained(tmp_path)


def test_a_missing_model_is_named(tmp_path, monkeypatch):
    with pytest.raises(JblendError, match="neither a folder here nor a hub name"):
        Engine.from_pretrained(tmp_path / "nothing")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(JblendError, match="'nobody/nothing' is not a folder here, and the hub did not supply it"):
        Engine.from_pretrained("nobody/nothing")


OUR_CONFIGS = {"Llama-3.1-8B-Instruct": "llama-3.1-8b", "Qwen3-32B": "qwen3-32b", "Qwen3-30B-A3B": "qwen3-30b-a3b"}


@pytest.mark.skipif(not (ROOT.parent / "shared/checkpoints").exists(), reason="needs copies of real configs")
def test_real_configs_ask_for_the_tensors_of_transformers():
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    for folder in (ROOT.parent / "shared/checkpoints").iterdir():
        raw = read_json(folder / "config.json")
        config, published = ModelConfig.parse(raw), PUBLISHED.get(folder.name)
        assert shipped_profile(config).critical_layers == (published or tuple(range(config.layers)))
        if ours := OUR_CONFIGS.get(folder.name):
            assert config == ModelConfig.parse(read_json(ROOT / f"configs/{ours}.json"))
        with torch.device("meta"):
            peer = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
        shapes = {}
        assemble(config, lambda weight: shapes.update(weight.tensors))  # noqa: B023
        want = {name: tuple(each.shape) for name, each in peer.named_parameters()}
        # transformers fuses a layer's experts as it loads them, so only their total size can be compared.
        without_experts = lambda shapes: {name: shape for name, shape in shapes.items() if ".experts." not in name}
        assert without_experts(shapes) == without_experts(want)
        assert sum(map(np.prod, shapes.values())) == sum(map(np.prod, want.values()))
        assert not any(each.size for each in config.windows)
