"""The encoding adapter: against the reference with merged weights, and in stores."""

import json
from dataclasses import replace

import jax
import numpy as np
import pytest

from jblend import Engine, JblendError, Method
from jblend.config.settings import Settings
from jblend.hooks import Preamble
from jblend.learn.adapter_loss import AdapterLoss
from jblend.profiles import EncodingAdapter, Profile, load_profile, save_profile
from jblend.selectors import Calibrated, FullPrefill, ProphetKV
from jblend.store import upkeep
from jblend.store.folder import Folder
from jblend.text.prompt import Source
from tests import tiny
from tests.reference import Reference
from tests.test_blending import FOUR, assert_same
from tests.test_gpu_form import SMALL

pytestmark = pytest.mark.xdist_group("encoding_adapter")


class AdaptedReference(Reference):
    """It computes the preamble with the model's weights, and then any link and the chunk with merged ones."""

    def __init__(self, matrices):
        super().__init__(tiny.CONFIG, tiny.weights())
        merged = dict(self.tensors)
        for name in tiny.weights():
            if (projection := name.split(".")[-2]) in matrices:
                a, b = (np.asarray(each[int(name.split(".")[2])], float) for each in matrices[projection])
                merged[name] = merged[name] + b @ a
        self.merged = Reference(tiny.CONFIG, merged)

    def encode(self, chunk, preamble):
        ids = [*preamble, *chunk]
        self.run(ids, range(len(tiny.PREAMBLE)), kv := self.empty(len(ids)))
        self.merged.run(ids, range(len(tiny.PREAMBLE), len(ids)), kv)
        return kv[:, :, -len(chunk) :]


@pytest.fixture(scope="module")
def profile_with(shared_engine, tmp_path_factory):
    def write(adapter):
        path = tmp_path_factory.mktemp("adapted") / "tiny.json"
        config, weights = shared_engine.input_processor.config, shared_engine.info.weights_hash
        save_profile(path, Profile((0, 1, 2), tiny.learned(), adapter), config, weights, {})
        return path

    return write


@pytest.fixture(scope="module")
def adapted(new_engine, profile_with):
    return new_engine(profile=profile_with(tiny.encoding_adapter()))


def linked(prompt):
    first, second, *rest = prompt.chunks
    return replace(prompt, sources=(Source(first), Source(second, context=first[-11:]), *map(Source, rest)))


def test_the_default_equals_the_reference(adapted, calibrated):
    prompt = tiny.prompt(0, chunks=(23, 70, 3))
    done = adapted.generate(prompt, FOUR)
    want = AdaptedReference(tiny.encoding_adapter().matrices).blend(
        prompt, done.token_ids, 0.15, preamble=tiny.PREAMBLE, learned=tiny.learned(),
        features=adapted.input_processor.features(prompt),
    )  # fmt: skip
    assert done.blend.recomputed == want.selected
    np.testing.assert_allclose(adapted.score(prompt, done.token_ids), want.logprobs, atol=1e-3)
    assert np.abs(calibrated.score(prompt, done.token_ids) - want.logprobs).max() > 0.1


def test_a_link_is_encoded_with_it_too_and_all_selectors_share_the_chunks(adapted):
    prompt = linked(tiny.prompt(1))
    adapted.generate(prompt, FOUR)
    done = adapted.generate(prompt, FOUR, ProphetKV(0.2))
    reference = AdaptedReference(tiny.encoding_adapter().matrices)
    want = reference.blend_rounds(prompt, done.token_ids, 0.2, range(3), tiny.PREAMBLE)
    assert (done.blend.recomputed, done.usage.encoded) == (want.selected, 0)
    np.testing.assert_allclose(done.logprobs, want.logprobs.max(1), atol=1e-3)


def test_ratio_1_an_encoder_and_the_setting_leave_it_out(adapted, calibrated, new_engine, profile_with):
    prompt = tiny.prompt(2)
    exact = calibrated.score(prompt, [5, 6], FullPrefill())
    np.testing.assert_allclose(adapted.score(prompt, [5, 6], Calibrated(1)), exact, atol=1e-3)
    plain = calibrated.generate(prompt, FOUR)
    assert_same(adapted.generate(prompt, FOUR, Method(Calibrated(), encoder=Preamble(tiny.PREAMBLE))), plain)
    without = new_engine(profile=profile_with(tiny.encoding_adapter()), encoding_adapter=False)
    assert_same(without.generate(prompt, FOUR), plain)
    assert adapted.input_processor.with_preamble("none").encoding_adapter is None


def test_nothing_compiles_after_warmup_in_an_engine_that_has_slots_for_lora(adapted, new_engine, profile_with):
    engine = new_engine(profile=profile_with(tiny.encoding_adapter()), max_adapters=1, max_adapter_rank=2)
    engine.warmup([Calibrated()])
    compiles, prompt = engine.stats.compiles, tiny.prompt(3)
    assert_same(engine.generate(prompt, FOUR), adapted.generate(prompt, FOUR))
    assert engine.stats.compiles == compiles


def test_a_gpus_form_encodes_as_the_cpu_does(adapted, folder, profile_with):
    settings = Settings.parse(SMALL | {"profile": profile_with(tiny.encoding_adapter()), "dtype": "float32"})
    interpreted, prompt = Engine.from_settings(folder, settings, emulate_gpu=True), tiny.prompt(6, chunks=(20,))
    got, want = (each.score(prompt, [5], Calibrated(0)) for each in (interpreted, adapted))
    np.testing.assert_allclose(got, want, atol=1e-3)


def test_training_has_the_engines_kl_and_its_slope(adapted, engine):
    prompt, matrices = linked(tiny.prompt(4)), jax.tree.map(np.float32, tiny.encoding_adapter().matrices)
    loss = AdapterLoss(engine, tiny.learned())
    _, gradient, kl = loss(matrices, [prompt])
    answer = engine.generate(prompt, replace(FOUR, max_tokens=16, ignore_eos=False), FullPrefill()).token_ids
    exact, blended = engine.score(prompt, answer, FullPrefill()), adapted.score(prompt, answer, Calibrated(0))
    assert kl == pytest.approx((np.exp(exact) * (exact - blended)).sum(1).mean(), rel=1e-3)

    squared_length = sum(float((each**2).sum()) for each in jax.tree.leaves(gradient))
    step = 0.01 / squared_length
    moved = lambda sign: jax.tree.map(lambda matrix, slope: matrix + sign * step * slope, matrices, gradient)
    up, down = (loss(moved(sign), [prompt]).value for sign in (1, -1))
    assert up - down == pytest.approx(0.02, rel=0.03)


def test_its_key_never_changes():
    adapter = EncodingAdapter("preamble", {"q_proj": (np.ones((1, 1, 2), np.float16), np.zeros((1, 2, 1)))})
    assert adapter.key.hex()[:16] == "63c9207447196e97"


def test_a_profile_keeps_it_whole_and_refuses_one_of_another_shape(engine, profile_with):
    adapter, fit = tiny.encoding_adapter(), (engine.input_processor.config, engine.info.weights_hash)
    loaded = load_profile(profile_with(adapter), *fit)
    assert loaded.adapter.key == adapter.key and loaded.fingerprint != replace(loaded, adapter=None).fingerprint
    swapped = adapter.matrices | {"o_proj": adapter.matrices["q_proj"]}
    with pytest.raises(JblendError, match=r"tiny.safetensors: it must hold lora_a.o_proj .* shape \(3, 2, 96\)"):
        load_profile(profile_with(replace(adapter, matrices=swapped)), *fit)


@pytest.fixture
def ask(new_engine, profile_with, tmp_path):
    """Answer from a new engine on one store. Its profile has the adapter of this seed, or none."""

    def ask(seed, **settings):
        profile = profile_with(None if seed is None else tiny.encoding_adapter(seed))
        engine = new_engine(profile=profile, store=tmp_path / "store", **settings)
        done = engine.generate(tiny.prompt(5), FOUR)
        engine.flush()
        return done

    return ask


@pytest.mark.parametrize(("first", "later"), [(None, 0), (0, None), (0, 1)])
def test_a_store_keeps_the_adapter_that_filled_it(ask, first, later, tmp_path, caplog):
    filled = ask(first)
    assert filled.usage.encoded and "adapter" not in caplog.text
    again = ask(later)
    assert (again.usage.encoded, again.logprobs) == (0, filled.logprobs) and "a new store" in caplog.text
    assert (tmp_path / "store/encoders").exists() == (first is not None)


def test_the_setting_overrides_the_store_and_leaves_its_record(ask, caplog):
    ask(0)
    assert ask(0, encoding_adapter=False).usage.encoded and "all miss" in caplog.text
    assert ask(1).usage.encoded == 0


def test_each_model_of_a_store_has_its_own_record(ask):
    ask(0)
    plain = ask(None, window=100)
    assert ask(0).usage.encoded == 0
    assert ask(1, window=100).logprobs == plain.logprobs
    assert ask(1, window=200).logprobs != plain.logprobs  # no window is as short as the prompt


@pytest.mark.parametrize("damage", ["record", "version", "name", "copy", "no copy"])
def test_a_damaged_record_costs_hits_and_is_named(ask, calibrated, damage, tmp_path, caplog):
    ask(0)
    store = Folder.open_existing(str(tmp_path / "store"))
    assert not any(upkeep.verify(store))
    (record,), (copy,) = (list(tmp_path.glob(f"store/encoders/*/*.{suffix}")) for suffix in ("json", "safetensors"))
    changes = {"version": {"version": 2}, "name": {"adapter": "../x"}}.get(damage, {})
    record.write_text("{" if damage == "record" else json.dumps(json.loads(record.read_text()) | changes))
    if damage == "copy":
        copy.write_bytes(copy.read_bytes()[:-2] + b"\1\1")
    if damage == "no copy":
        copy.unlink()
    (fault,) = filter(None, upkeep.verify(store))
    assert fault.name.endswith(record.name) and not fault.damaged  # so --fix leaves it
    assert_same(ask(1), calibrated.generate(tiny.prompt(5), FOUR))
    assert "encoding with no adapter" in caplog.text
