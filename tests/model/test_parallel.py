"""A model split over devices, and over processes, against the whole one."""

import json
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from jblend.model.checkpoint import Checkpoint
from jblend.profiles import EncodingAdapter, Profile, save_profile
from jblend.profiles.adapter import matrix_shapes
from tests import tiny
from tests.model.parallel import answers

pytestmark = pytest.mark.xdist_group("parallel")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Four heads over two KV heads, which four devices must copy. It has biases, a profile and both adapters."""
    random, tensors, adapter = np.random.default_rng(0), tiny.weights(), {}
    draw = lambda *shape: random.normal(0, 0.2, shape).astype(np.float32)
    for name in [name for name in tensors if "_proj" in name]:
        cut = tensors[name][:64] if "q_proj" in name else tensors[name][:, :64]
        tensors[name], tensors[name.replace("weight", "bias")] = cut.copy(), draw(len(cut))
        module = f"base_model.model.{name.removesuffix('.weight')}"
        adapter |= {f"{module}.lora_A.weight": draw(2, cut.shape[1]), f"{module}.lora_B.weight": draw(len(cut), 2)}
    folder = tiny.save(
        tmp_path_factory.mktemp("split"), tensors, num_attention_heads=4, attention_bias=True, mlp_bias=True
    )
    (folder / "adapter").mkdir()
    save_file(adapter, folder / "adapter/adapter_model.safetensors")
    (folder / "adapter/adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 2}')
    checkpoint, learned = Checkpoint.open(folder), tiny.learned()
    shapes = matrix_shapes(checkpoint.config, rank=2)
    encoding_adapter = EncodingAdapter(
        learned.preamble, {name: (draw(*a), draw(*b)) for name, (a, b) in shapes.items()}
    )
    profile = Profile((0, 1, 2), replace(learned, heads=learned.heads[..., :4].copy()), encoding_adapter)
    save_profile(folder / "profile.json", profile, checkpoint.config, checkpoint.read_weights("float32")[1], {})
    return folder


def apart(*commands):
    start = lambda arguments: subprocess.Popen(
        [sys.executable, "-m", "tests.model.parallel", *map(str, arguments)],
        cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True,
    )  # fmt: skip
    processes = list(map(start, commands))
    try:
        return [json.loads(each.communicate(timeout=600)[0].splitlines()[-1]) for each in processes]
    finally:
        for each in processes:
            each.kill()


def assert_alike(split, whole, atol):
    for ours, theirs in zip(split[:-1], whole[:-1], strict=True):
        assert ours[:2] == theirs[:2]
        np.testing.assert_allclose(ours[2], theirs[2], atol=atol)
        np.testing.assert_allclose(ours[3], theirs[3], rtol=atol * 10, atol=1e-7)


def test_four_devices_answer_as_one_and_their_store_serves_one_and_two(model):
    (four,) = apart((model, 4, "store"))
    assert_alike(four, answers(model, "another"), 1e-2)  # a value can round to the next of its 8 bits
    one, (two,) = answers(model, "store"), apart((model, 2, "store"))
    assert_alike(four, one, 1e-4)
    assert_alike(two, [one[0], one[-1]], 1e-4)
    assert four[0][-1] == 72 and not any(each[-1] for each in one + two)


def test_two_processes_answer_as_one_device_and_draw_alike(model):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    first, second = apart(*((model, 2, "", address, rank) for rank in range(2)))
    assert first == second
    assert_alike(first, answers(model, "", everything=False), 1e-4)
