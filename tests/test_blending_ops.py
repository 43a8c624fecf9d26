"""`ops.prefill` and `ops.blend` against the NumPy reference, the engine, finite differences and transformers."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jblend import JblendError, ops, selectors
from jblend.diagnostics.speed import cache_keyword
from jblend.model import dense
from pallas_kernels import dense as dense_attention
from tests import tiny
from tests.reference import Reference

pytestmark = pytest.mark.xdist_group("blending ops")
PROMPT = tiny.prompt(0)
IDS, SELECTED = np.array(PROMPT.ids), [5, 9, 28, 40, 70]
POSITIONS = np.array([*SELECTED, *range(77, 84)])
RANDOM = np.random.default_rng(0)
SHAPES = {"k_proj": (32, 48), "o_proj": (48, 96), "up_proj": (64, 48)}
LORA = {
    name: (RANDOM.normal(0, 0.1, (3, 2, inputs)).astype("f4"), RANDOM.normal(0, 0.1, (3, outputs, 2)).astype("f4"))
    for name, (outputs, inputs) in SHAPES.items()
}


@pytest.fixture(scope="module")
def model(folder):
    return ops.load(folder)


def cached(model):
    """The prefix's KV, and each chunk's behind the preamble."""
    _, preamble = ops.prefill(model, np.array(tiny.PREAMBLE))
    parts = [ops.prefill(model, np.array(PROMPT.prefix))[1]]
    parts += [ops.prefill(model, np.array(chunk), past=preamble)[1] for chunk in PROMPT.chunks]
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays, 1), *parts)


def logprobs(model, hidden):
    return jax.nn.log_softmax(ops.logits(model, hidden))


def test_a_blend_equals_the_reference_and_the_engine(model, reference, engine):
    hidden, kv = ops.blend(model, IDS, cached(model), POSITIONS)
    given = np.isin(np.arange(5, 77), SELECTED)
    want = reference.blend(PROMPT, [0], 5 / 72 + 1e-9, preamble=tiny.PREAMBLE, given=given)
    np.testing.assert_allclose(logprobs(model, hidden)[-1:], want.logprobs, atol=1e-3)
    np.testing.assert_allclose(np.stack([kv.keys, kv.values]), want.kv, atol=1e-3)
    by_engine = engine.score(PROMPT, [0], selectors.Positions(SELECTED))
    np.testing.assert_allclose(logprobs(model, hidden)[-1:], by_engine, atol=1e-3)
    assert np.abs(want.logprobs - reference.full(PROMPT.ids)[-1]).max() > 0.05


@pytest.mark.parametrize(("attention", "unroll"), [("auto", False), ("xla", False), ("xla", True)])
def test_a_prefill_with_windows_an_adapter_and_blocks_of_queries_equals_the_reference(
    folder, attention, unroll, monkeypatch
):
    monkeypatch.setattr(dense_attention, "QUERIES_AT_ONCE", 20)
    windows, sinks, weights = [16, None, 30], [2, 0, 0], tiny.weights()
    for name, (a, b) in LORA.items():
        for layer in range(3):
            weights[f"model.layers.{layer}.{'mlp' if 'up' in name else 'self_attn'}.{name}.weight"] += (
                b[layer] @ a[layer]
            )
    model = replace(ops.load(folder, window=windows, sinks=sinks, attention=attention), unroll=unroll)
    hidden, _ = ops.prefill(model, IDS, adapter=LORA)
    want = Reference(tiny.CONFIG, weights, windows, sinks).full(PROMPT.ids)
    np.testing.assert_allclose(logprobs(model, hidden), want, atol=1e-3)


@pytest.mark.parametrize("name", ["kv", "embeddings", "adapter", "model"])
def test_the_gradient_equals_finite_differences(model, name):
    given = {"kv": cached(model), "embeddings": model.embedding[IDS[5:28]], "adapter": LORA, "model": model}

    def loss(value):
        model, kv, embeddings, adapter = map((given | {name: value}).get, ("model", "kv", "embeddings", "adapter"))
        _, first = ops.prefill(model, None, embeddings=embeddings, adapter=adapter)
        kv = jax.tree.map(lambda whole, part: whole.at[:, 5:28].set(part), kv, first)
        return logprobs(model, ops.blend(model, IDS, kv, POSITIONS)[0])[-3:, 7].mean()

    gradient = jax.grad(loss)(given[name])
    norm = sum(float((leaf**2).sum()) for leaf in jax.tree.leaves(gradient)) ** 0.5
    # Along the gradient, and so far that the loss moves by about 0.01.
    moved = lambda sign: jax.tree.map(lambda x, slope: x + sign * 0.01 * slope / norm**2, given[name], gradient)
    assert float(loss(moved(1)) - loss(moved(-1))) == pytest.approx(0.02, rel=0.01)


def prefill_loss(adapter, model):
    # Without its own jit, so that no earlier trace hides a changed limit.
    hidden, kv = ops.prefill.__wrapped__(model, IDS, adapter=adapter)
    return logprobs(model, hidden)[-3:, 7].mean() + kv.keys[1].mean()


@pytest.mark.parametrize(
    ("attention", "unroll", "limit"), [("auto", False, 0), ("xla", False, 2**30), ("xla", True, 0)]
)
def test_every_form_gives_the_same_gradient(model, folder, attention, unroll, limit, monkeypatch):
    def gradient(model):
        return jax.tree.leaves(jax.jit(jax.grad(prefill_loss, (0, 1)))(LORA, model))

    want = gradient(model)
    monkeypatch.setattr(dense, "MAX_KEPT_BYTES", limit)
    got = gradient(replace(ops.load(folder, attention=attention), unroll=unroll))
    for each, wanted in zip(got, want, strict=True):
        np.testing.assert_allclose(each, wanted, atol=1e-3 * np.abs(wanted).max())


@pytest.mark.parametrize("adapter", [None, LORA])
def test_a_gradient_keeps_the_mlps_products_only_below_the_limit(model, adapter, monkeypatch):
    def keeps_them():
        run = lambda embeddings: ops.prefill.__wrapped__(model, None, embeddings=embeddings, adapter=adapter)[0]
        backward = jax.eval_shape(lambda embeddings: jax.vjp(run, embeddings)[1], ops.embed(model, IDS))
        return (3, len(IDS), 2 * 64) in [kept.shape for kept in jax.tree.leaves(backward)]

    model = replace(model, unroll=False)
    assert keeps_them()
    monkeypatch.setattr(dense, "MAX_KEPT_BYTES", 1000)
    assert not keeps_them()


def test_a_step_over_frozen_weights_makes_no_copy_of_them_all(model):
    def temporary_bytes(layers):
        config = replace(model.config, layers=layers, windows=model.config.windows[:1] * layers)
        deep = replace(model, config=config, layers=model.layers[:1] * layers, unroll=False)
        gradient = jax.grad(lambda embeddings, model: ops.prefill(model, None, embeddings=embeddings)[0].sum())
        return jax.jit(gradient).lower(ops.embed(model, IDS[:1]), deep).compile().memory_analysis().temp_size_in_bytes

    layer_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(model.layers[0]))
    assert temporary_bytes(6) - temporary_bytes(2) < layer_bytes


def test_positions_may_come_in_any_order(model):
    kv, order = cached(model), np.random.default_rng(0).permutation(len(POSITIONS))
    hidden, _ = ops.blend(model, IDS, kv, POSITIONS[order])
    np.testing.assert_allclose(hidden, ops.blend(model, IDS, kv, POSITIONS)[0][order], atol=1e-5)


def test_embed_gives_the_checkpoints_rows_and_nan_outside_the_vocabulary(model):
    table = tiny.weights()["model.embed_tokens.weight"]
    embeddings = ops.embed(model, np.array([3, 0, -1, len(table)]))
    np.testing.assert_array_equal(embeddings[:2], table[[3, 0]])
    assert np.isnan(embeddings[2:]).all()


def test_selections_can_be_mapped_over(model):
    kv, stack = cached(model), np.stack([POSITIONS, POSITIONS - (POSITIONS < 77)])
    mapped = jax.vmap(lambda positions: ops.blend(model, IDS, kv, positions)[0])(stack)
    np.testing.assert_allclose(mapped, [ops.blend(model, IDS, kv, each)[0] for each in stack], atol=1e-4)


def test_transformers_goes_on_from_a_blended_cache(model, folder):
    import torch
    from transformers import AutoModelForCausalLM

    hidden, kv = ops.blend(model, IDS, cached(model), POSITIONS)
    cache = ops.to_transformers(model, jax.tree.map(lambda array: array[:, :-1], kv))
    peer = AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        logits = peer(torch.tensor(IDS[None, -1:]), **{cache_keyword(peer): cache}).logits
    np.testing.assert_allclose(logits[0], ops.logits(model, hidden[-1:]), atol=1e-3)


def test_what_a_trace_cannot_refuse_gives_nan(model):
    kv = cached(model)
    for ids, positions in ((IDS, POSITIONS + 1), (IDS, POSITIONS - 6), (IDS + 264, POSITIONS)):
        assert np.isnan(ops.blend(model, ids, kv, positions)[0]).any()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"ids": None}, "ids must be one or more whole numbers"),
        ({"ids": np.zeros(321, int)}, "over the model's context of 320"),
        ({"ids": None, "embeddings": np.zeros((2, 5))}, "the shape of embeddings"),
        ({"ids": IDS, "past": ops.KV(*np.zeros((2, 3, 4, 1, 16)))}, "the shape of the keys"),
        ({"ids": IDS, "adapter": {"kproj": LORA["k_proj"]}}, "did you mean k_proj"),
        ({"ids": IDS, "adapter": {"q_proj": LORA["k_proj"]}}, "the shapes of the adapter's q_proj"),
    ],
)
def test_a_wrong_shape_or_name_is_refused(model, arguments, cause):
    with pytest.raises(JblendError, match=cause):
        ops.prefill(model, **arguments)
