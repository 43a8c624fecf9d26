"""The jitted functions, with no engine."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest

from jblend import JblendError, Sampling, ops
from jblend.backends import outputs
from jblend.messages.plan import SamplingMetadata
from jblend.ops import probing
from jblend.ops.sampling import SamplingParams, _cutoff_gap, sample
from pallas_kernels import conformance
from pallas_kernels.attention import Kernels
from tests import tiny
from tests.kernels.test_conformance import GPU_BACKENDS


@pytest.fixture(scope="module")
def model(folder):
    return ops.load(folder)


@pytest.mark.parametrize(
    "form",
    [{}, {"kernels": Kernels()}, {"unroll": True, "kernels": Kernels.of("triton", "float32", 16, interpret=True)}],
    ids=["native", "xla", "gpu"],
)
def test_blending_by_hand_equals_the_reference(model, reference, form):
    model, prompt, layers = replace(model, **form), tiny.prompt(0, chunks=(12, 12, 12)), (1, 2)
    pool, ids = ops.new_pool(model, 20, 4), np.array(prompt.ids)
    rows = lambda ids, positions: ops.batch(model, pool, ops.Run(ids, positions, range(19, 5, -1)), size=16)
    cached = []
    for chunk in prompt.chunks:
        kv, pool = ops.encode(model, pool, rows(chunk, range(12)))
        cached.append(kv)
    _, pool = ops.step(model, pool, rows(prompt.prefix, range(5)))
    for chunk, kv, span in zip(prompt.chunks, cached, prompt.chunk_spans, strict=True):
        pool = ops.place(
            model, pool, rows(chunk, range(*span)), kv, np.pad(reference.digest(chunk, (), 0.5), ((0, 0), (0, 4)))
        )
    question, before = rows(prompt.question, range(41, 48)), np.array(pool.keys[:, :, 10:])
    queries, pool = ops.probe(model, pool, question, layers)
    assert (before == np.array(pool.keys[:, :, 10:])).all()  # the prefix and the chunks are only read
    want = reference.blend(prompt, [0], 0.25, layers, digest=0.5)
    np.testing.assert_allclose(ops.importance(model, pool, question, queries, layers)[0, 5:41], want.scores, rtol=1e-3)
    again = [*want.selected, *range(41, 48)]
    hidden, pool = ops.step(model, pool, rows(ids[again], again))
    np.testing.assert_allclose(jax.nn.log_softmax(ops.logits(model, hidden)), want.logprobs, atol=1e-3)


@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_a_model_blends_alike_on_every_back_end(backend):
    plain = ops.load(
        Path(__file__).parents[2] / "configs/tiny.json", dtype="float16", attention="xla", random_weights=True
    )

    def blend(model):
        pool, ids = ops.new_pool(model, 4), np.arange(50, 100)
        rows = lambda at: ops.batch(model, pool, ops.Run(ids[at], at, [3, 0, 2, 1]))
        kv, pool = ops.encode(model, pool, rows(np.arange(45)))
        pool = ops.place(model, pool, rows(np.arange(45)), kv, np.arange(90).reshape(2, 45) % 4 == 0)
        queries, pool = ops.probe(model, pool, rows(np.arange(45, 50)), (1,))
        scores = ops.importance(model, pool, rows(np.arange(45, 50)), queries, (1,))
        return scores, ops.step(model, pool, rows(np.array([3, 20, 21, *range(45, 50)])))[0]

    on_gpu = replace(
        plain, kernels=replace(Kernels.of(backend, "float16", 64, interpret=True), most_splits=1), unroll=True
    )
    for got, want in zip(blend(on_gpu), blend(plain), strict=True):
        assert conformance.error(got, want) < 1e-2


def test_the_native_ops_map_over_a_stack_and_have_the_derivatives_of_xlas(model):
    def logits(model, scale, ids):
        pool = ops.new_pool(model, 2)
        batch = replace(ops.batch(model, pool, ops.Run([0] * 20, range(20), [1, 0])), ids=ids)
        return ops.logits(model, ops.step(replace(model, embedding=model.embedding * scale), pool, batch)[0])

    ids, xla = np.random.default_rng(0).integers(259, size=(3, 20)), replace(model, kernels=Kernels())
    assert model.kernels.native
    stacked = jax.jit(jax.vmap(partial(logits, model, 1.0)))(ids)
    np.testing.assert_allclose(stacked, [logits(model, 1.0, each) for each in ids], atol=1e-5)
    got, want = (jax.jvp(lambda scale, m=each: logits(m, scale, ids[0]), [1.0], [1.0])[1] for each in (model, xla))
    assert conformance.error(got, want) < 1e-4 < np.abs(want).max()
    gradient = jax.grad(lambda hidden: ops.logits(model, hidden)[0, 7])(np.ones((1, 48), np.float32))
    np.testing.assert_allclose(gradient[0], model.lm_head[7], atol=1e-6)


@pytest.mark.parametrize("outputs", [0, 1, 5, 12])
def test_the_last_layer_skips_unread_rows_and_still_writes_their_kv(model, reference, outputs):
    ids, pool = np.arange(20, 32), ops.new_pool(model, 1)
    hidden, pool = ops.step(model, pool, ops.batch(model, pool, ops.Run(ids, range(12), [0], outputs)))
    later, _ = ops.step(model, pool, ops.batch(model, pool, ops.Run([9], [12], [0])))
    got = jax.nn.log_softmax(ops.logits(model, np.concatenate([hidden, later])))
    np.testing.assert_allclose(got, reference.full([*ids, 9])[12 - outputs :], atol=1e-3)


def test_recomputed_tokens_never_see_later_ones(model):
    def recomputed(later):
        pool, ids = ops.new_pool(model, 1, 12), np.arange(20, 32)
        _, pool = ops.step(model, pool, ops.batch(model, pool, ops.Run(ids, range(12), [0])))
        pool = replace(pool, keys=pool.keys.at[..., 5:, :].add(later), values=pool.values.at[..., 5:, :].add(later))
        _, pool = ops.step(model, pool, ops.batch(model, pool, ops.Run(ids[[1, 4]], [1, 4], [0])))
        return np.array([pool.keys[..., :5, :], pool.values[..., :5, :]])

    np.testing.assert_array_equal(recomputed(1e20), recomputed(0))


def test_padding_writes_nothing(model):
    pool = ops.new_pool(model, 3, 4)
    _, pool = ops.step(model, pool, ops.batch(model, pool, ops.Run([5, 6], [0, 1], [1]), size=16))
    assert np.flatnonzero(np.array(pool.keys).any((0, 1, 4))).tolist() == [4, 5]


@pytest.mark.parametrize("name", ["step", "decode", "encode", "probe", "place", "drift"])
def test_the_pool_is_updated_in_place_and_temporaries_do_not_grow_with_it(model, name):
    name, tokens = ("step", 1) if name == "decode" else (name, 32)

    def memory(pages):
        pool = ops.new_pool(model, pages)
        batch = ops.batch(model, pool, ops.Run([5] * tokens, range(tokens), range(20)))
        extra = {"probe": [(2,)], "place": [jax.eval_shape(ops.encode, model, pool, batch)[0]]}.get(name, [])
        op, extra = (probing.drift, [1]) if name == "drift" else (getattr(ops, name), extra)
        found = op.lower(model, pool, batch, *extra).compile().memory_analysis()
        assert found.alias_size_in_bytes >= pool.keys.nbytes + pool.values.nbytes
        return found.temp_size_in_bytes

    assert memory(2000) == memory(20)


@pytest.mark.parametrize(
    ("run", "cause"),
    [
        (ops.Run([999], [0], [0]), "vocabulary"),
        (ops.Run([5, 6], [1, 1], [0]), "must ascend"),
        (ops.Run([5, 6], [0], [0]), "position for each"),
        (ops.Run([5], [16], [0]), "reaches position 16"),
        (ops.Run([5], [0], 2), "a list of page numbers"),
        (ops.Run([5], [0], [2]), "lie from 0 to 1"),
        (ops.Run([5], [0], [0], outputs=2), "2 outputs"),
    ],
)
def test_a_run_that_the_device_would_clamp_is_refused(model, run, cause):
    with pytest.raises(JblendError, match=cause):
        ops.batch(model, ops.new_pool(model, 2), run)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p", "want"),
    [
        (1, 0, 1, 0, [0.1, 0.4, 0.2, 0.3]),
        (0.5, 0, 1, 0, np.array([1, 16, 4, 9]) / 30),
        (1, 2, 1, 0, [0, 4 / 7, 0, 3 / 7]),
        (1, 0, 0.75, 0, [0, 4 / 9, 2 / 9, 3 / 9]),
        (1, 3, 0.75, 0, [0, 4 / 7, 0, 3 / 7]),
        (1, 0, 0, 0, [0, 1, 0, 0]),
        (1, 0, 1, 0.6, [0, 4 / 7, 0, 3 / 7]),
        (0.5, 0, 1, 0.2, np.array([0, 16, 4, 9]) / 29),
        (0, 0, 1, 0, [0, 1, 0, 0]),
        (1e-30, 0, 1, 0, [0, 1, 0, 0]),
    ],
)
def test_draws_at_successive_positions_follow_the_filtered_distribution(temperature, top_k, top_p, min_p, want):
    count, sampling = 8000, Sampling(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, seed=7)
    settings = np.tile(outputs.sampling_record(SamplingMetadata(0, 0, 1, sampling, None), 4), count)
    settings["position"] = range(count)
    draws = SamplingParams.from_records(settings.view(np.int32).reshape(count, -1))
    logits = np.tile(np.log(np.float32([1, 4, 2, 3])), (count, 1))
    shares = np.bincount(sample(logits, draws, np.zeros((count, 4), np.uint16)).tokens, minlength=4) / count
    np.testing.assert_allclose(shares, want, atol=0.02)
    assert ((shares == 0) == (np.array(want) == 0)).all()


def test_the_search_for_a_cut_finds_what_sorting_does():
    random = np.random.default_rng(0)
    gaps = (random.exponential(1, (40, 300)).round(1) * 10.0 ** random.integers(-20, 20, (40, 1))).astype(np.float32)
    weights = random.integers(1, 4, gaps.shape).astype(np.float32)
    wanted, order = random.integers(1, 300, 40), gaps.argsort(1)
    reached = (np.take_along_axis(weights, order, 1).cumsum(1) >= wanted[:, None]).argmax(1)
    want = np.sort(gaps)[range(40), reached]
    wanted[0], want[:2] = 10**6, np.inf  # out of reach; and the next row does not ask
    np.testing.assert_array_equal(_cutoff_gap(gaps, weights, wanted, np.arange(40) != 1), want)
