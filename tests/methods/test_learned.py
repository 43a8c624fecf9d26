"""KVPacket and SemPIC against dense references, and their files."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from jblend import Encoder, Engine, JblendError, Method, Sampling, methods, ops
from jblend.host import array_files
from jblend.methods import KVPacket, SemPIC
from jblend.selectors import ProphetKV
from tests import tiny
from tests.reference import Reference

FOUR = Sampling(4, ignore_eos=True)
VERSION_1 = Path(__file__).with_name("v1")
SHAPES = {"q_proj": (96, 48), "k_proj": (32, 48), "v_proj": (32, 48), "o_proj": (48, 96)}


def packet(before=8, after=8, **fields):
    tokens = np.random.default_rng(1).normal(0, 1, (before + after, 48))
    return KVPacket(tokens[:before], tokens[before:], **fields)


def sempic(**fields):
    random = np.random.default_rng(2)
    a = {name: random.normal(0, 0.1, (3, 8, inputs)) for name, (_, inputs) in SHAPES.items()}
    b = {name: random.normal(0, 0.1, (3, outputs, 8)) for name, (outputs, _) in SHAPES.items()}
    return SemPIC(a, b, **fields)


def ramp(*shape):
    return np.arange(np.prod(shape)).reshape(shape) / 8


RELEASED = {  # v1/ has a file of each. Stored chunks are found by the fingerprints.
    "kvpacket": (
        KVPacket(ramp(2, 4), -ramp(1, 4), weights_hash=b"\x01\x02"),
        "c72e3c8e38a670df17d0404527b68d9cd9b8c43a944f6eb2319a173334411a7e",
    ),
    "sempic": (
        SemPIC({"v_proj": ramp(1, 2, 4)}, {"v_proj": -ramp(1, 3, 2)}, 4, weights_hash=b"\x01\x02"),
        "cbdc38f35a1167a5a8d0e06804bc98a82cecfd44b20d4e57dc3f4a5a7ec94ed6",
    ),
}


@dataclass(frozen=True)
class Mine(Encoder):
    parts: dict
    gain: float = 2.0

    def encode(self, model, chunk):
        kv = ops.prefill(model, chunk.ids)[1]
        return ops.KV(kv.keys * self.gain * self.parts["keys"][0], kv.values)


def assert_answers_over(engine, reference, prompt, method, kv, recomputed=()):
    done = engine.generate(prompt, FOUR, method)
    want = reference.answer_over(prompt, kv, done.token_ids, recomputed)
    np.testing.assert_allclose(engine.score(prompt, done.token_ids, method), want, atol=1e-3)
    plain = np.concatenate([reference.encode(chunk, ()) for chunk in prompt.chunks], 2)
    assert abs(reference.answer_over(prompt, plain, done.token_ids) - want).max() > 0.1, "the method changes nothing"
    return done


@pytest.mark.parametrize(("before", "after"), [(8, 8), (3, 0)])
def test_kvpacket_encodes_each_chunk_alone_between_tokens_that_stay(engine, reference, before, after):
    prompt, encoder = tiny.prompt(40), packet(before, after)
    wrapped = ([*encoder.header, *reference.embed(chunk), *encoder.trailer] for chunk in prompt.chunks)
    kv = np.concatenate(list(map(reference.encode_embeddings, wrapped)), 2)
    done = assert_answers_over(engine, reference, prompt, encoder, kv)
    assert (done.usage.prompt_tokens, done.usage.recomputed) == (84 + 3 * (before + after), 0)


def test_sempics_adapter_is_on_only_while_a_chunk_is_encoded(engine, reference):
    prompt, encoder, merged = tiny.prompt(41), sempic(), tiny.weights()
    for layer in range(3):
        for name in SHAPES:
            change = 16 / 8 * encoder.lora_b[name][layer] @ encoder.lora_a[name][layer]
            merged[f"model.layers.{layer}.self_attn.{name}.weight"] += change
    kv = np.concatenate([Reference(tiny.CONFIG, merged).encode(chunk, ()) for chunk in prompt.chunks], 2)
    assert_answers_over(engine, reference, prompt, encoder, kv)
    with_recompute = Method(ProphetKV(0.2), encoder=encoder)
    chosen = set(engine.generate(prompt, FOUR, with_recompute).blend.recomputed)
    assert len(chosen) == 14
    assert_answers_over(engine, reference, prompt, with_recompute, kv, [chosen] * 3)


def test_both_start_as_their_authors_code_does(engine):
    embedding = tiny.weights()["model.embed_tokens.weight"] * 0.1 + 3
    start = KVPacket.untrained(replace(engine.info.model, embedding=embedding))
    assert start.extra_tokens() == (8, 8)
    tokens = np.concatenate([start.header, start.trailer])
    assert (tokens.mean(), tokens.std()) == pytest.approx((3, embedding.std()), abs=0.01)

    start = SemPIC.untrained(engine.info.model)
    assert start.alpha == 16 and start.lora_a.keys() == SHAPES.keys()
    for name, (outputs, inputs) in SHAPES.items():
        assert start.lora_a[name].shape == (3, 8, inputs)
        assert 0.98 < abs(start.lora_a[name]).max() * inputs**0.5 <= 1
        np.testing.assert_array_equal(start.lora_b[name], np.zeros((3, outputs, 8)))


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_file_loads_and_keeps_its_chunk_keys(name, tmp_path):
    encoder, fingerprint = RELEASED[name]
    methods.save(encoder, tmp_path / "new.safetensors")
    for each in (encoder, methods.load(VERSION_1 / f"{name}.safetensors"), methods.load(tmp_path / "new.safetensors")):
        assert (type(each), each.trained_for(), each._fingerprint.hex()) == (type(encoder), b"\x01\x02", fingerprint)
    assert [path.name for path in tmp_path.iterdir()] == ["new.safetensors"]


def test_a_file_serves_only_the_weights_that_it_was_trained_for(engine, tmp_path):
    other = Engine.from_pretrained(tiny.save(tmp_path / "other", tiny.weights(1)), **tiny.SETTINGS)
    prompt, path = tiny.prompt(41), tmp_path / "file.safetensors"
    for make in (packet, sempic):
        encoder = make(weights_hash=engine.info.weights_hash)
        methods.save(encoder, path)
        first = engine.generate(prompt, FOUR, encoder)
        again = engine.generate(prompt, FOUR, methods.load(path))
        assert (again.logprobs, again.usage.encoded) == (first.logprobs, 0)
        with pytest.raises(JblendError, match="trained for another model's weights"):
            other.generate(prompt, FOUR, methods.load(path))


def test_any_flipped_byte_or_cut_is_noticed(tmp_path):
    data, path = (VERSION_1 / "sempic.safetensors").read_bytes(), tmp_path / "bad.safetensors"
    for at in range(len(data)):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(JblendError, match=r"bad\.safetensors"):
                methods.load(path)


def test_a_file_of_another_kind_version_or_method_is_refused_by_name(folder, tmp_path):
    source, path = VERSION_1 / "kvpacket.safetensors", tmp_path / "file.safetensors"
    with safe_open(source, "numpy") as file:
        metadata = file.metadata()
    save_file(load_file(source), path, metadata | {"version": "2"})
    with pytest.raises(JblendError, match="has version 2, and this jblend reads 1"):
        methods.load(path)
    arrays, metadata = array_files.read_array_file(source, "jblend encoder")
    array_files.write_array_file(path, "jblend encoder", array_files.ArrayFile(arrays, metadata | {"method": "next"}))
    for bad, message in [
        (path, "the method 'next', which this jblend does not have"),
        (folder / "model.safetensors", "is not a jblend encoder"),
        (tmp_path / "absent", "No such file"),
        (tmp_path, "Is a directory"),
    ]:
        with pytest.raises(JblendError, match=message):
            methods.load(bad)


def test_a_users_encoder_is_read_into_an_instance_like_it(tmp_path):
    path, blank = tmp_path / "mine.safetensors", Mine({"keys": [np.zeros(()), np.zeros((3, 2), int)]})
    mine = Mine({"keys": [np.array(0.5), np.arange(6).reshape(2, 3).T]})
    methods.save(mine, path)
    assert methods.load(path, like=blank)._fingerprint == mine._fingerprint != blank._fingerprint
    for like, message in [
        (None, "the class Mine, without its code"),
        (packet(), "its method is 'class Mine'"),
        (replace(blank, gain=3.0), r"its gain is 2\.0, and that of `like` is 3\.0"),
        (Mine({"keys": [np.zeros(1)]}), r"its shape of parts\.keys\.0 is \(\)"),
    ]:
        with pytest.raises(JblendError, match=message):
            methods.load(path, like=like)


def test_a_write_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    methods.save(packet(), path := tmp_path / "file.safetensors")
    monkeypatch.setattr(array_files.os, "fsync", full_disk)
    with pytest.raises(JblendError, match=r"cannot write .* No space left"):
        methods.save(sempic(), path)
    assert list(tmp_path.iterdir()) == [path] and isinstance(methods.load(path), KVPacket)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: KVPacket(ramp(48), ramp(1, 48)), r"header must be an array of shape \[tokens, hidden\], not \[48\]"),
        (lambda: KVPacket(ramp(1, 48), ramp(1, 48) * np.nan), "trailer holds numbers that are not finite"),
        (lambda: KVPacket(ramp(1, 48), ramp(1, 1)), "are 1 wide, and the model is 48"),
        (lambda: packet(weights_hash="abc"), "weights_hash must be bytes"),
        (lambda: replace(sempic(), lora_b={"q_proj": ramp(3, 96, 8)}), r"lora_b for \['q_proj'\]"),
        (lambda: SemPIC({"q_proj": ramp(3, 4, 48)}, {"q_proj": ramp(3, 96, 8)}), "the same in all matrices"),
        (lambda: SemPIC({"q_proj": ramp(2, 8, 48)}, {"q_proj": ramp(2, 96, 8)}), "the shapes of the adapter's q_proj"),
        (lambda: sempic(alpha=0), "alpha must be above 0"),
    ],
)
def test_fields_that_cannot_work_are_refused_by_name(engine, make, message):
    with pytest.raises(JblendError, match=message):
        engine.generate(tiny.prompt(40), FOUR, make())
