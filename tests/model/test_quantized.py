"""Quantized checkpoints against their own libraries' dequantized weights, and `weight_dtype` against float32."""

import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from jblend import Engine, JblendError, Sampling, ops
from jblend.config.model import ModelConfig
from jblend.diagnostics.checking import check_crowd, check_model
from jblend.model.loading import abstract_model
from jblend.selectors import CacheBlend
from pallas_kernels.quantized import Quantized, dequantize
from tests import tiny
from tests.model.test_families import peer_logprobs
from tests.test_docs import ROOT, run_examples

pytestmark = pytest.mark.xdist_group("quantized")
IDS = tiny.prompt(0).chunks[1]
INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
FP8 = {"type": "float"}
STATIC_INPUTS = {"input_activations": {"strategy": "tensor"}}
COMPRESSED = {  # compressed-tensors' schemes, and the kind that the first layer's qkv then has
    "int8 channels, static activations": ([{"weights": {"strategy": "channel"}} | STATIC_INPUTS], "int8"),
    "int8 groups, packed": ([{"weights": {"strategy": "group", "group_size": 64}}], "int8"),
    "fp8 tensors": ([{"weights": FP8 | {"strategy": "tensor"}}], "fp8"),
    "fp8 ragged blocks": ([{"weights": FP8 | {"strategy": "block", "block_structure": [48, 96]}}], "fp8"),
    "int4 groups": ([{"weights": INT4 | {"actorder": "weight"}}], "int4"),
    "int4 asymmetric": ([{"weights": INT4 | {"symmetric": False}}], "int4"),
    "mixed, with the head": (
        [
            {"weights": INT4, "targets": ["re:.*mlp.*"]},
            {"weights": FP8 | {"strategy": "channel"}, "targets": ["re:.*self_attn.*", "lm_head"]},
        ],
        "fp8",
    ),
}


def logprobs(model):
    return np.asarray(jax.nn.log_softmax(ops.logits(model, ops.prefill(model, IDS)[0])))


def size(model):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(model))


@pytest.fixture(scope="module")
def fp8(tmp_path_factory):
    """A checkpoint whose layers differ: one has a plain matrix, and one a plain part of a fused one. And its peer."""
    from tests.model.quantizers import random_peer, save_fp8

    folder = tmp_path_factory.mktemp("fp8")
    unconverted = ["lm_head", "model.layers.0.mlp.down_proj", "model.layers.1.self_attn.k_proj"]
    return folder, save_fp8(folder, random_peer(), weight_block_size=(32, 64), modules_to_not_convert=unconverted)


@pytest.mark.parametrize("attention", ["auto", "xla"])
def test_transformers_fp8_equals_its_dequantized_weights(fp8, attention):
    folder, peer = fp8
    model = ops.load(folder, attention=attention)
    assert model.layers[0].qkv.weight.kind == "fp8" and not isinstance(model.layers[0].down.weight, Quantized)
    np.testing.assert_allclose(logprobs(model), peer_logprobs(peer, IDS), atol=1e-3)


@pytest.mark.parametrize("case", COMPRESSED)
def test_compressed_tensors_equals_its_dequantized_weights(tmp_path, case):
    from tests.model.quantizers import random_peer, save_compressed

    groups, kind = COMPRESSED[case]
    peer = save_compressed(tmp_path, random_peer(), *groups, ignore=[] if len(groups) > 1 else ["lm_head"])
    model = ops.load(tmp_path)
    assert model.layers[0].qkv.weight.kind == kind and isinstance(model.lm_head, Quantized) == (len(groups) > 1)
    np.testing.assert_allclose(logprobs(model), peer_logprobs(peer, IDS), atol=1e-3)
    if len(groups) == 1:
        random = abstract_model(model.config, "float32")
        assert jax.tree.map(jnp.shape, random.layers) == jax.tree.map(jnp.shape, model.layers)


@pytest.mark.parametrize(
    ("family", "options"),
    [("granitemoe", {"num_local_experts": 3}), ("phi3", {}), ("gemma3_text", {"tie_word_embeddings": True})],
    ids=["stacked experts", "fused matrices", "a tied head"],
)
def test_fp8_is_read_however_a_family_stores_its_matrices(tmp_path, family, options):
    from tests.model.quantizers import random_peer, save_fp8

    peer = save_fp8(tmp_path, random_peer(family, **options), weight_block_size=(32, 64))
    model = ops.load(tmp_path)
    assert model.layers[1].gate_up.weight.kind == "fp8"
    np.testing.assert_allclose(logprobs(model), peer_logprobs(peer, IDS), atol=1e-3)

    rounded = ops.load(tmp_path / "wide", weight_dtype="int8").layers[1]
    assert rounded.gate_up.weight.kind == "int8" and not isinstance(rounded.router, Quantized)
    wanted, got = (dequantize(layer.gate_up.weight, "float32") for layer in (model.layers[1], rounded))
    np.testing.assert_allclose(got, wanted, atol=float(abs(wanted).max()) / 253)


def test_blending_with_an_adapter_equals_that_of_the_dequantized_weights(fp8, tmp_path):
    folder, _ = fp8
    draw = lambda *shape: np.random.default_rng(0).normal(0, 0.2, shape).astype(np.float32)
    module = "base_model.model.model.layers.0.mlp.up_proj"
    lora = {f"{module}.lora_A.weight": draw(2, 128), f"{module}.lora_B.weight": draw(256, 2)}
    save_file(lora, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 2}')
    settings = tiny.SETTINGS | {"max_adapters": 1, "max_adapter_rank": 2}
    ours, wide = (
        Engine.from_pretrained(each, **settings).generate(
            tiny.prompt(0), Sampling(4, ignore_eos=True), CacheBlend(0.3), adapter=tmp_path
        )
        for each in (folder, folder / "wide")
    )
    assert (ours.token_ids, ours.blend.recomputed) == (wide.token_ids, wide.blend.recomputed)
    np.testing.assert_allclose(ours.logprobs, wide.logprobs, atol=1e-3)


def test_int8_passes_the_checks_and_has_chunks_of_its_own_in_a_store(new_engine, tmp_path):
    def encoded(engine):
        done = engine.generate(tiny.prompt(0), Sampling(1), CacheBlend(0.3))
        engine.flush()
        return done.usage.encoded

    engine = new_engine(store=tmp_path, weight_dtype="int8", prefix_cache=False)
    assert encoded(engine) > 0
    assert encoded(new_engine(store=tmp_path, weight_dtype="int8", prefix_cache=False)) == 0
    assert encoded(new_engine(store=tmp_path)) > 0
    assert not any(finding.failed for finding in (*check_model(engine), check_crowd(engine, 2, 10)))


def test_int8_is_within_half_a_step_of_each_weight_and_gives_the_same_gradient_as_those_weights(fp8):
    exact, model = (ops.load(fp8[0] / "wide", weight_dtype=each) for each in (None, "int8"))
    is_quantized = lambda leaf: isinstance(leaf, Quantized)
    wide = jax.tree.map(
        lambda leaf: dequantize(leaf, "float32") if is_quantized(leaf) else leaf, model, is_leaf=is_quantized
    )
    for rounded, weight in zip(jax.tree.leaves(wide), jax.tree.leaves(exact), strict=True):
        rounded, weight = (np.asarray(each).reshape(-1, 64) for each in (rounded, weight))
        assert (abs(rounded - weight) <= abs(weight).max(1, keepdims=True) / 253.9).all()
    assert size(model) < 0.55 * size(exact) / 2

    @jax.jit
    @jax.grad
    def gradient(embeddings, model):
        _, kv = ops.prefill(model, None, embeddings=embeddings)
        return ops.logits(model, ops.blend(model, IDS, kv, jnp.array([3, 39]))[0])[:, 5].sum()

    embeddings = ops.embed(model, IDS)
    np.testing.assert_allclose(gradient(embeddings, model), gradient(embeddings, wide), atol=1e-4)


def test_a_split_over_devices_cuts_through_groups_and_changes_nothing(tmp_path):
    from tests.model.quantizers import random_peer, save_compressed

    weights = INT4 | {"group_size": 128, "symmetric": False}
    save_compressed(
        tmp_path, random_peer(), {"weights": weights}, ignore=["lm_head", "model.layers.0.self_attn.o_proj"]
    )
    code = f"""
import jax, numpy as np
from jblend import ops
jax.config.update("jax_num_cpu_devices", 4)
def logits(devices):
    model = ops.load({str(tmp_path)!r}, tensor_parallel=devices, weight_dtype="int8")
    assert model.layers[0].down.weight.codes.addressable_data(0).shape == (128, 128 // devices)
    pool = ops.new_pool(model, 2, 8)
    return ops.step(model, pool, ops.batch(model, pool, ops.Run(range(9), range(9), [0, 1], 1)))[0]
np.testing.assert_allclose(logits(4), logits(1), atol=1e-4)
ops.load({str(tmp_path)!r}, tensor_parallel=4, random_weights=True)
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


def compressed(format="pack-quantized", **weights):
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("table", "share"),
    [
        ({"quant_method": "fp8"}, 0.55),
        (compressed("int-quantized", strategy="channel"), 0.55),
        (compressed(num_bits=4, group_size=128, symmetric=False), 0.32),
    ],
)
def test_the_weights_of_qwen3_32b_take_their_share_of_bfloat16s_memory(table, share):
    raw = json.loads((ROOT / "configs/qwen3-32b.json").read_text())
    plain, config = (ModelConfig.parse(raw | {"quantization_config": each}) for each in (None, table))
    assert size(abstract_model(config, "bfloat16")) <= share * size(abstract_model(plain, "bfloat16"))


@pytest.mark.parametrize("table", [{"quant_method": "fp8"}, compressed(group_size=32), compressed(**INT4)])
def test_random_quantized_weights_have_the_spread_of_plain_ones(table, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(tiny.CONFIG | {"hidden_size": 64, "quantization_config": table}))
    weight = ops.load(tmp_path, random_weights=True).layers[0].qkv.weight
    assert isinstance(weight, Quantized) and float(dequantize(weight, "float32").std()) == pytest.approx(1 / 8, rel=0.1)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        *(({"quant_method": name}, f"'{name}' is not supported") for name in ("gptq", "awq", "mxfp4")),
        ({"load_in_4bit": True}, "'bitsandbytes' is not supported"),
        ("fp8", "an object"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "fp4"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "weight_block_size"),
        ({"quant_method": "fp8", "modules_to_not_convert": [1]}, "modules_to_not_convert"),
        (compressed("nvfp4-pack-quantized"), "nvfp4"),
        (compressed(num_bits=3), "3-bit int"),
        (compressed("int-quantized", num_bits=4), "only in 'pack-quantized'"),
        (compressed(symmetric=False), "asymmetric 8-bit"),
        (compressed(**INT4, actorder="group"), "actorder 'group'"),
        (compressed(strategy="tensor_group"), "tensor_group"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (compressed() | {"moe_sparsity_config": {"method": "prune", "num_experts": [3, 2]}}, "moe_sparsity_config"),
        (compressed() | {"config_groups": {}}, "no weights"),
    ],
)
def test_another_quantization_is_refused_by_name_from_its_config(table, message):
    with pytest.raises(JblendError, match=message):
        ModelConfig.parse(tiny.CONFIG | {"quantization_config": table})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight_scale_inv": None}, "F8_E4M3.* no scales"),
        ({"weight_scale_inv": np.ones((2, 1), np.float32)}, "does not describe"),
        ({"weight_scale_inv": np.full((1, 1), np.inf, np.float32)}, "finite"),
        ({"weight": np.full((48, 64), np.nan, ml_dtypes.float8_e4m3fn)}, "NaN"),
        ({"weight": np.ones((48, 32), ml_dtypes.float8_e4m3fn)}, "implies"),
        ({"weight": np.ones((48, 64), np.float32)}, "must be int8 or"),
        ({"weight_g_idx": np.ones(64, np.int32)}, "no use for"),
    ],
)
def test_tensors_that_do_not_fit_the_quantization_are_refused(changes, message, tmp_path):
    good = {"weight": np.ones((48, 64), ml_dtypes.float8_e4m3fn), "weight_scale_inv": np.ones((1, 1), np.float32)}
    down = {f"model.layers.0.mlp.down_proj.{name}": each for name, each in (good | changes).items() if each is not None}
    tiny.save(tmp_path, tiny.weights() | down, tokenizer=False, quantization_config={"quant_method": "fp8"})
    with pytest.raises(JblendError, match=message):
        ops.load(tmp_path)


def test_an_early_compressed_tensors_config_is_read_under_its_own_name():
    early, current = ({name: compressed(**INT4)} for name in ("compression_config", "quantization_config"))
    assert ModelConfig.parse(tiny.CONFIG | early) == ModelConfig.parse(tiny.CONFIG | current)
    only_sparse = {"compression_config": {"sparsity_config": {"format": "dense"}}}
    assert ModelConfig.parse(tiny.CONFIG | only_sparse) == ModelConfig.parse(tiny.CONFIG)


def test_a_quantizer_that_the_config_does_not_name_is_refused_before_a_shard_is_fetched(tmp_path):
    mlx = {name: {"group_size": 64, "bits": 4} for name in ("quantization", "quantization_config")}
    with pytest.raises(JblendError, match="'mlx' is not supported"):
        ModelConfig.parse(tiny.CONFIG | mlx)

    shards = dict.fromkeys([*tiny.weights(), "model.layers.0.mlp.down_proj.weight_scale"], "absent.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (tmp_path / "config.json").write_text(json.dumps(tiny.CONFIG))
    with pytest.raises(JblendError, match=r"down_proj\.weight_scale, and config\.json has no quantization_config"):
        ops.load(tmp_path)


def test_a_weight_dtype_other_than_int8_is_refused(folder):
    with pytest.raises(JblendError, match="weight_dtype"):
        ops.load(folder, weight_dtype="int4")


def test_the_example_in_the_docs_runs(folder):
    assert run_examples("docs/quantization.md", folder)["model"].embedding.kind == "int8"
