"""What loading keeps: 16-bit weights, their hashes, and the length that `max_model_len` asks for."""

import hashlib
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jblend import Engine, JblendError, Prompt, Sampling, ops
from jblend.config.model import ModelConfig
from jblend.model import hashes
from jblend.model.checkpoint import Checkpoint
from jblend.selectors import QCFuse
from tests import tiny
from tests.reference import Reference


@pytest.mark.parametrize("stored", ["bfloat16", "float16"])
def test_16_bit_weights_take_half_the_memory_and_lose_nothing(tmp_path, stored):
    tensors = {name: each.astype(jnp.dtype(stored)) for name, each in tiny.weights().items()}
    folder, ids = tiny.save(tmp_path, tensors), list(range(40, 100))
    native, xla = (ops.load(folder, attention=name) for name in ("native", "xla"))
    matrices = lambda model: sum(each.nbytes for each in jax.tree.leaves(model) if each.ndim == 2)
    assert 2 * matrices(native) == matrices(xla)
    pool = ops.new_pool(native, 4)
    hidden, _ = ops.step(native, pool, ops.batch(native, pool, ops.Run(ids, range(60), range(4), outputs=20)))
    want = Reference(tiny.CONFIG, {name: each.astype(np.float32) for name, each in tensors.items()}).full(ids)[-20:]
    np.testing.assert_allclose(jax.nn.log_softmax(ops.logits(native, hidden)), want, atol=1e-4)


def test_chunks_stored_through_xla_hit_through_the_native_kernels(tmp_path):
    folder = tiny.save(tmp_path / "model", {name: each.astype(jnp.bfloat16) for name, each in tiny.weights().items()})
    encoded = []
    for attention in ("xla", "native"):
        engine = Engine.from_pretrained(folder, attention=attention, store=tmp_path / "store", **tiny.SETTINGS)
        engine.add_documents([range(5, 35)])
        encoded.append(engine.stats.encoded_tokens)
    assert encoded == [30, 0]


@pytest.fixture
def hashed(monkeypatch, tmp_path):
    """Reads a checkpoint, and returns its hash and whether any tensor was hashed for it."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    sha256, seen = hashlib.sha256, []
    monkeypatch.setattr(hashlib, "sha256", lambda data=b"": seen.append(isinstance(data, memoryview)) or sha256(data))

    def read(folder):
        seen.clear()
        return Checkpoint.open(folder).read_weights("float32")[1], any(seen)

    return read


def test_weights_are_hashed_once_and_again_when_their_file_changes(hashed, tmp_path, monkeypatch):
    folder = tiny.save(tmp_path / "model")
    monkeypatch.setattr(hashes, "SETTLED_SECONDS", 10**6)
    first, _ = hashed(folder)
    assert hashed(folder) == (first, True)  # a file this new could change without a new time
    monkeypatch.setattr(hashes, "SETTLED_SECONDS", -1)
    assert [hashed(folder), hashed(folder)] == [(first, True), (first, False)]
    (record,) = (tmp_path / "cache/jblend/weights").iterdir()
    for damage in ("", "[]", record.read_text().replace('"version": 1', '"version": 2')):
        record.write_text(damage)
        assert hashed(folder) == (first, True)
    file = folder / "model.safetensors"
    times = file.stat()
    with file.open("r+b") as stream:  # in place, with its size and its time of modification kept
        stream.seek(-4, os.SEEK_END)
        stream.write(b"\0\0\0\0")
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert hashed(folder)[0] != first


def test_with_nowhere_to_write_weights_are_hashed_each_time(hashed, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(hashes, "SETTLED_SECONDS", -1)
    (tmp_path / "cache").write_text("a file in the folder's place")
    assert hashed(folder)[1] and hashed(folder)[1]


def test_max_model_len_bounds_sequences_and_tables_and_changes_no_chunk(engine, new_engine):
    short, prompt, selector = new_engine(max_model_len=48), tiny.prompt(70, (41,), 1, 2), QCFuse(0.2)
    got, want = (each.generate(prompt, Sampling(9, ignore_eos=True), selector) for each in (short, engine))
    assert (got.token_ids, got.finish_reason) == (want.token_ids[:5], "length")
    np.testing.assert_allclose(got.blend.scores, want.blend.scores, rtol=1e-4)
    assert set(short._loop.state.cache.held()) <= set(engine._loop.state.cache.held())
    assert short._loop.backend.steps.sequences.device_tables.pages.shape[1] == 48 // 8
    with pytest.raises(JblendError, match="49 tokens, over the max_model_len of 48"):
        short.generate(Prompt.from_ids([5] * 49, [], []))
    with pytest.raises(JblendError, match="max_model_len is 321, and the model reaches only 320"):
        new_engine(max_model_len=321)


def test_max_model_len_raises_a_context_that_is_stated_before_scaling(tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    scaled = {"max_position_embeddings": 32, "rope_scaling": {"rope_type": "linear", "factor": 4.0}}
    mistral = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": 40}
    folder, ids = tiny.save(tmp_path, **scaled | mistral), list(range(3, 103))
    with torch.inference_mode():
        want = transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([ids])).logits[0].log_softmax(-1)
    engine = Engine.from_pretrained(folder, max_model_len=100, **tiny.SETTINGS)
    np.testing.assert_allclose(engine.score(Prompt.from_ids(ids[:90], [], []), ids[90:]), want[89:-1], atol=1e-3)
    with pytest.raises(JblendError, match="reaches only 128"):
        Engine.from_pretrained(folder, max_model_len=129)


def test_a_context_that_is_stated_after_scaling_is_not_raised():
    rope = {"factor": 32, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 20}
    raw = tiny.CONFIG | {"rope_scaling": {"rope_type": "llama3"} | rope}
    assert ModelConfig.parse(raw | {"max_position_embeddings": 20}, 321).context == 640
    with pytest.raises(JblendError, match="reaches only 320"):
        ModelConfig.parse(raw, 321)
