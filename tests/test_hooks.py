"""Encoders, transforms and selectors that choose for themselves, written as a user would, against the reference."""

import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jblend import Encoder, JblendError, Method, Preamble, Prompt, Sampling, Transform, ops
from jblend.selectors import CacheBlend, Calibrated, FullPrefill, Needs, ProphetKV, QCFuse, Selector
from tests import tiny

FOUR = Sampling(4, ignore_eos=True)
RANDOM = np.random.default_rng(0)
SOFT = RANDOM.normal(0, 1, (5, 48)).astype(np.float32)
SHIFT = RANDOM.normal(0, 0.5, (3, 2, 16)).astype(np.float32)


@dataclass(frozen=True)
class ScaleKeys(Transform):
    factor: float = 0.5

    def apply(self, keys, values, place):
        return keys * self.factor, values


@dataclass(frozen=True)
class ByPlace(Transform):
    """Uses all that a transform can know."""

    shift: np.ndarray

    def features(self, prompt, detokenize):
        return [[len(chunk) / 40] for chunk in prompt.chunks for _ in chunk]

    def apply(self, keys, values, place):
        amount = place.positions / 50 + place.chunk - place.offset_in_chunk / 20 + place.token_ids % 2
        return keys * place.features[:, :, None], values + amount[:, None, None] * self.shift[place.layer][None]


@dataclass(frozen=True)
class BehindSoftTokens(Encoder):
    tokens: np.ndarray

    def encode(self, model, chunk):
        _, past = ops.prefill(model, None, embeddings=self.tokens)
        return ops.prefill(model, chunk.ids, past=past)[1]


@dataclass(frozen=True)
class Wrapped(Encoder):
    """Keeps two soft tokens before each chunk and three after it."""

    tokens: np.ndarray

    def extra_tokens(self):
        return 2, 3

    def encode(self, model, chunk):
        rows = jnp.concatenate([jnp.arange(2), chunk.length - 3 + jnp.arange(3)])
        return ops.prefill(model, None, embeddings=ops.embed(model, chunk.ids).at[rows].set(self.tokens))[1]


class Dense(Encoder):
    def encode(self, model, chunk):
        return ops.prefill(model, chunk.ids, past=chunk.past)[1]


@dataclass(frozen=True)
class Chosen(Selector):
    chosen: object = ()

    def select(self, evidence):
        return self.chosen


@dataclass(frozen=True)
class HalfOfAttention(Selector):
    def needs(self):
        return Needs(attention="all")

    def select(self, evidence):
        order = np.argsort(-evidence.attention)
        return order[evidence.attention[order].cumsum() <= evidence.attention.sum() / 2]


BY_LAYER = [[3, 30, 31, 60], [3, 10, 30, 31, 60, 71], [10, 31]]


def encoded(reference, prompt, preamble=tiny.PREAMBLE):
    return np.concatenate([reference.encode(chunk, preamble) for chunk in prompt.chunks if chunk], 2)


def assert_answers_over(engine, reference, prompt, method, kv, recomputed=()):
    done = engine.generate(prompt, FOUR, method)
    want = reference.answer_over(prompt, kv, done.token_ids, recomputed)
    np.testing.assert_allclose(engine.score(prompt, done.token_ids, method), want, atol=1e-3)
    assert done.token_ids == want.argmax(1).tolist()
    plain = reference.answer_over(prompt, encoded(reference, prompt), done.token_ids)
    assert abs(plain - want).max() > 0.1, "the method changes nothing"
    return done


def test_a_transform_gets_each_tokens_place_and_leaves_the_cache_alone(engine, reference):
    prompt = tiny.prompt(1, chunks=(23, 0, 70, 3))
    before = engine.generate(prompt, FOUR, Method())
    kv = encoded(reference, prompt)
    row = 0
    for index, chunk in enumerate(prompt.chunks):
        for offset, id in enumerate(chunk):
            kv[0, :, row] *= len(chunk) / 40
            kv[1, :, row] += ((5 + row) / 50 + index - offset / 20 + id % 2) * SHIFT
            row += 1
    done = assert_answers_over(engine, reference, prompt, ByPlace(SHIFT), kv)
    assert (done.usage.encoded, done.usage.recomputed) == (0, 0)
    assert engine.generate(prompt, FOUR, Method()).logprobs == before.logprobs


def test_a_transform_follows_the_defaults_correction(calibrated):
    prompt = tiny.prompt(2)
    corrected = calibrated.inspect(prompt, Calibrated(0)).kv.keys[:, 5:77]
    scaled = calibrated.inspect(prompt, Method(Calibrated(0), transform=ScaleKeys())).kv.keys[:, 5:77]
    np.testing.assert_allclose(scaled, corrected / 2, atol=1e-5)


def test_other_values_in_a_hooks_arrays_compile_nothing(engine):
    prompt = tiny.prompt(3)
    first = engine.generate(prompt, FOUR, Method(encoder=BehindSoftTokens(SOFT), transform=ByPlace(SHIFT)))
    compiles = engine.stats.compiles
    second = engine.generate(prompt, FOUR, Method(encoder=BehindSoftTokens(-SOFT), transform=ByPlace(-SHIFT)))
    assert engine.stats.compiles == compiles and first.logprobs != second.logprobs


def test_an_encoder_makes_the_kv_once(engine, reference):
    prompt = tiny.prompt(4, chunks=(23, 70, 3))
    by_chunk = [reference.encode_embeddings([*SOFT, *reference.embed(chunk)])[:, :, 5:] for chunk in prompt.chunks]
    done = assert_answers_over(engine, reference, prompt, BehindSoftTokens(SOFT), np.concatenate(by_chunk, 2))
    again = engine.generate(prompt, FOUR, BehindSoftTokens(SOFT.copy()))
    assert (done.usage.encoded, again.usage.encoded, again.logprobs) == (96, 0, done.logprobs)


def test_an_encoder_gets_the_engines_preamble_even_where_only_part_of_it_fits(engine):
    for prompt in (tiny.prompt(5), tiny.prompt(5, chunks=(305,))):
        own = engine.score(prompt, [5, 6], Dense())
        np.testing.assert_allclose(own, engine.score(prompt, [5, 6], Method()), atol=1e-3)


def test_extra_tokens_stand_in_the_prompt_and_are_never_recomputed(engine, reference):
    prompt = tiny.prompt(6, chunks=(23, 0, 9))
    inputs = ([*SOFT[:2], *reference.embed(chunk), *SOFT[2:]] for chunk in prompt.chunks if chunk)
    kv = np.concatenate(list(map(reference.encode_embeddings, inputs)), 2)
    done = assert_answers_over(engine, reference, prompt, Wrapped(SOFT), kv)
    assert (done.usage.prompt_tokens, done.usage.reused, done.blend.chunks) == (54, 42, [(5, 33), (33, 33), (33, 47)])
    for selector in (ProphetKV(1), Chosen(chosen=range(42))):
        everything = engine.generate(prompt, FOUR, Method(selector, encoder=Wrapped(SOFT)))
        assert everything.blend.recomputed == [*range(7, 30), *range(35, 44)]


@pytest.mark.parametrize(("name", "ids"), [("none", ()), ([9, 8, 7], (9, 8, 7)), ("prefix", tiny.prompt(7).prefix)])
def test_a_request_may_have_a_preamble_of_its_own(engine, reference, name, ids):
    prompt = tiny.prompt(7)
    assert_answers_over(engine, reference, prompt, Preamble(name), encoded(reference, prompt, ids))


def test_a_preamble_as_an_encoder_has_the_keys_that_it_has_as_a_setting(engine):
    prompt = tiny.prompt(8)
    engine.generate(prompt, FOUR)
    assert engine.generate(prompt, FOUR, Preamble(tiny.PREAMBLE)).usage.encoded == 0


@pytest.mark.parametrize("chosen", [[40, 3], {3, 40}, np.isin(np.arange(72), [3, 40]), np.array([3, 40, 3])])
def test_a_selector_that_wants_two_tokens_gets_two(engine, reference, chosen):
    prompt = tiny.prompt(9)
    done = engine.generate(prompt, FOUR, Chosen(chosen=chosen))
    assert (done.blend.recomputed, done.usage.recomputed, done.usage.reused) == ([8, 45], 2, 70)
    want = reference.answer_over(prompt, encoded(reference, prompt), done.token_ids, [{8, 45}] * 3)
    np.testing.assert_allclose(done.logprobs, want.max(1), atol=1e-3)


def test_a_budget_may_follow_from_the_attention(engine, reference):
    prompt = tiny.prompt(10)
    attention = reference.blend(prompt, [0], 0.1, preamble=tiny.PREAMBLE).scores
    chosen = np.array(engine.generate(prompt, FOUR, HalfOfAttention()).blend.recomputed) - 5
    rest = np.delete(attention, chosen)
    assert attention[chosen].sum() <= attention.sum() / 2 < attention[chosen].sum() + rest.max()


def test_a_set_for_each_layer_replaces_kv_only_there(engine, reference):
    prompt = tiny.prompt(11)
    by_position = [{5 + index for index in chosen} for chosen in BY_LAYER]
    kv = encoded(reference, prompt)
    done = assert_answers_over(engine, reference, prompt, Chosen(chosen=BY_LAYER), kv, by_position)
    assert done.usage.recomputed == 6
    values = engine.inspect(prompt, Chosen(chosen=BY_LAYER)).kv.values[:, 5:77]
    changed = abs(values - kv[1]).max((2, 3)) > 1e-3
    assert [np.flatnonzero(row).tolist() for row in changed] == [[], *BY_LAYER[1:]]  # layer 0 has no context to miss


MIXED = [
    ByPlace(SHIFT),
    Method(QCFuse(0.2), encoder=BehindSoftTokens(SOFT), transform=ScaleKeys()),
    Chosen(chosen=BY_LAYER),
    Method(ProphetKV(0.2), encoder=Wrapped(SOFT)),
    Method(CacheBlend(0.2), encoder=Preamble("prefix")),
    None,
]


def test_methods_in_one_batch_that_preempts_answer_as_they_do_alone(engine, new_engine):
    long = Sampling(40, ignore_eos=True)
    prompts = [tiny.prompt(20 + index) for index in range(len(MIXED))]
    small = new_engine(pages=27)
    for prompt, method in zip(prompts, MIXED, strict=True):
        small.submit(prompt, long, method)
    together = small.run()
    assert small.stats.preemptions >= 2
    for prompt, method, done in zip(prompts, MIXED, together, strict=True):
        alone = engine.generate(prompt, long, method)
        assert (done.token_ids, done.blend.recomputed) == (alone.token_ids, alone.blend.recomputed)
        np.testing.assert_allclose(done.logprobs, alone.logprobs, atol=1e-3)


def test_nothing_compiles_after_a_warm_up_with_the_methods(new_engine):
    engine = new_engine()
    methods = [*MIXED, QCFuse(0.2, reduce="max")]
    engine.warmup(methods)
    compiles = engine.stats.compiles
    for method in methods:
        engine.generate(tiny.prompt(12), FOUR, method)
    assert engine.stats.compiles == compiles


def test_a_store_keeps_each_encoders_kv_apart_and_forgets_it_with_the_document(new_engine, tmp_path):
    (tmp_path / "a.txt").write_text("The ferry leaves at noon.")
    settings = {"store": tmp_path / "store", "store_dtype": "int8"}
    first = new_engine(**settings)
    first.index(tmp_path / "a.txt", digests=False)
    (id,) = {id for id, _ in first.passages()}
    prompt = Prompt(documents=[{"id": id}], question="When?")
    done = first.generate(prompt, FOUR, Wrapped(SOFT))
    first.flush()
    second = new_engine(**settings)
    again = second.generate(prompt, FOUR, Wrapped(SOFT))
    assert (done.usage.encoded, again.usage.encoded, again.logprobs) == (32, 0, done.logprobs)
    assert second.generate(prompt, FOUR, Wrapped(-SOFT)).usage.encoded == 32
    second.remove_documents([id.rpartition("#")[0] or id])
    assert not list((tmp_path / "store").rglob("*.safetensors"))


def test_documents_may_be_encoded_ahead(engine):
    prompt = tiny.prompt(13)
    engine.add_documents(prompt.chunks, Method(encoder=Wrapped(SOFT), transform=ScaleKeys()))
    assert engine.generate(prompt, FOUR, Wrapped(SOFT)).usage.encoded == 0
    with pytest.raises(JblendError, match="goes by each prompt's prefix"):
        engine.add_documents(prompt.chunks, Preamble("prefix"))


USERS_FILE = """
from dataclasses import dataclass
from functools import partial
import numpy as np
from jblend import Encoder, ops
GAIN = 1.0
def helper(kv, by):
    return ops.KV(kv.keys * GAIN * by, kv.values)
scale = partial(helper, by=4.0)
@dataclass(frozen=True)
class Mine(Encoder):
    weights: dict
    power: int = 2
    OFFSET = 0.5
    def encode(self, model, chunk):
        return scale(ops.prefill(model, chunk.ids)[1]) if self.OFFSET in {0.5, "a", "b"} else None
mine = Mine({"a": (np.ones(3), np.zeros(2))})
"""


def fingerprint(source):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return namespace["mine"]._fingerprint.hex()


def test_an_encoders_key_follows_its_code_and_all_that_it_reads():
    edits = [
        ("GAIN = 1.0", "GAIN = 1.5"), ("keys * GAIN", "keys / GAIN"), ("by=4.0", "by=5.0"), ("int = 2", "int = 3"),
        ("OFFSET = 0.5", "OFFSET = 1"), ("chunk.ids)", "chunk.ids, chunk.past)"), ("zeros(2)", "ones(2)"),
        ("zeros(2)", "zeros((2, 1))"),
    ]  # fmt: skip
    sources = [USERS_FILE, *(USERS_FILE.replace(*edit) for edit in edits)]
    assert len(set(map(fingerprint, sources))) == len(sources)


def test_an_encoders_key_is_the_same_in_another_process_and_beside_code_that_it_does_not_read():
    program = (
        "ids = keys = [1]  # named as the attributes that it reads\n" + USERS_FILE + "print(mine._fingerprint.hex())"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], text=True, cwd=Path(__file__).parents[1])
    assert printed.strip() == fingerprint(USERS_FILE)


def test_fields_of_a_librarys_types_are_in_the_key():
    values = [
        range(4),
        range(8),
        slice(4),
        Path("a"),
        Path("b"),
        np.sin,
        np.cos,
        SimpleNamespace(a=SOFT),
        SimpleNamespace(a=-SOFT),
    ]
    assert len({ScaleKeys(value)._fingerprint for value in values}) == len(values)
    assert ScaleKeys((SOFT, SOFT))._skeleton != ScaleKeys([SOFT, SOFT])._skeleton


FACTOR = 0.5


def test_a_hook_follows_a_global_that_changes_after_its_first_use(engine, monkeypatch):
    by_global, prompt = (
        hook(Transform, apply=lambda self, keys, values, place: (keys * FACTOR, values)),
        tiny.prompt(16),
    )
    halved = engine.score(prompt, [5], by_global)
    monkeypatch.setitem(globals(), "FACTOR", 1.0)
    np.testing.assert_allclose(halved, engine.score(prompt, [5], ScaleKeys(0.5)), atol=1e-5)
    np.testing.assert_allclose(engine.score(prompt, [5], by_global), engine.score(prompt, [5], Method()), atol=1e-5)


def with_slots():
    @dataclass(frozen=True, slots=True)
    class Mine(ScaleKeys):
        other: int = 1


def on_the_host(self, keys, values, place):
    return jax.pure_callback(np.negative, keys, keys), values


def hook(base, **methods):
    return type("Mine", (base,), methods)()


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (lambda: hook(Transform), "Mine must define apply"),
        (lambda: hook(Transform, apply=lambda self, keys, values, place: 1 / 0), "Mine failed: ZeroDivisionError"),
        (lambda: hook(Transform, apply=lambda self, keys, values, place: keys), "must return the keys and the values"),
        (lambda: hook(ScaleKeys, features=lambda *_: np.ones(72)), r"features must be \(72, 1 to"),
        (lambda: hook(ScaleKeys, features=lambda *_: np.full((72, 1), np.nan)), "not all finite"),
        (with_slots, "Mine has slots"),
        (lambda: hook(Transform, apply=on_the_host), "Mine failed: .*vmap"),
        (lambda: BehindSoftTokens(jax.random.key(0)), "hashing the fields and the globals of BehindSoftTokens"),
        (lambda: hook(Dense, trained_for=lambda self: b"other"), "trained for another model"),
        (lambda: hook(Encoder), "must define encode"),
        (lambda: hook(Encoder, encode=lambda self, model, chunk: ops.prefill(model, chunk.ids)), "not a tuple"),
        (lambda: hook(Encoder, encode=lambda self, model, chunk: chunk.past), "a row for each of chunk.ids"),
        (lambda: hook(Encoder, preamble=lambda self: "neutrl"), '"bos", "prefix" or token ids'),
        (lambda: hook(Dense, extra_tokens=lambda self: (-1, 0)), "extra_tokens"),
        (lambda: Preamble([9999]), "preamble"),
        (lambda: Method(CacheBlend(), encoder=Wrapped(SOFT)), "no drift pass and no digest"),
        (lambda: Method(FullPrefill(), transform=ScaleKeys()), "full prefill reuses no KV"),
        (lambda: Method(transform=ScaleKeys), "an instance of a Transform"),
        (lambda: hook(Selector), "must define score"),
        (lambda: Chosen(chosen=[72]), "the index 72, and the chunk tokens are 0 to 71"),
        (lambda: Chosen(chosen=np.ones(72)), "whole numbers, or a mask of 72 booleans, not float64"),
        (lambda: Chosen(chosen=[[1], [2]]), "2 sets of tokens, and the model has 3 layers"),
        (lambda: Chosen(chosen=None), "not NoneType"),
    ],
)
def test_a_bad_hook_is_refused_by_name(engine, method, message):
    with pytest.raises(JblendError, match=message):
        engine.generate(tiny.prompt(14), FOUR, method())


def test_a_prompt_cannot_end_in_an_extra_token(engine):
    with pytest.raises(JblendError, match="add a question"):
        engine.generate(replace(tiny.prompt(14), question=()), FOUR, Wrapped(SOFT))


def test_kv_that_is_not_finite_fails_only_its_own_request(engine):
    bad = engine.submit(tiny.prompt(15), FOUR, BehindSoftTokens(SOFT * np.nan))
    good = engine.submit(tiny.prompt(15), FOUR, BehindSoftTokens(SOFT))
    engine.run()
    assert "NaN" in bad.error and good.error is None
