"""The native products and gradients against references, and the threads. Paged attention is in test_conformance.py."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

from jblend.model import products
from pallas_kernels import conformance, dense
from pallas_kernels.attention import Kernels
from pallas_kernels.conformance import Case
from pallas_kernels.cpu import library
from pallas_kernels.visibility import AttentionWindow, visible, visible_ranges
from tests.kernels.test_conformance import NATIVE, interpret, native

# Rows, inputs and outputs: around a vector, a panel, a block of inputs and a task.
SHAPES = [
    (1, 576, 70),
    (2, 1, 2),
    (7, 33, 38),
    (9, 17, 6),
    (48, 64, 128),
    (49, 1100, 66),
    (100, 2100, 18),
    (450, 40, 300),
]


def multiply(backend, x, weight, gated=False):
    return np.asarray(native(backend).product(jnp.asarray(x), jnp.asarray(weight), gated))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("backend", NATIVE)
def test_a_product_equals_float64_to_the_precision_of_float32(backend, dtype):
    random = np.random.default_rng(0)
    for rows, inputs, outputs in SHAPES:
        x = random.standard_normal((rows, inputs), np.float32)
        weight = random.standard_normal((outputs, inputs)).astype(jnp.dtype(dtype))
        want = x.astype(float) @ weight.astype(float).T
        assert conformance.error(multiply(backend, x, weight), want) < 1e-5
        gate, up = np.split(want, 2, 1)
        assert conformance.error(multiply(backend, x, weight, gated=True), gate * expit(gate) * up) < 1e-4


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("backend", NATIVE)
def test_a_products_gradient_equals_float64(backend, dtype):
    random = np.random.default_rng(0)
    for rows, outputs, inputs in SHAPES:
        gradient = random.standard_normal((rows, outputs), np.float32)
        weight = random.standard_normal((outputs, inputs)).astype(jnp.dtype(dtype))
        _, backward = jax.vjp(partial(native(backend).product, weight=jnp.asarray(weight)), jnp.ones((rows, inputs)))
        assert (
            conformance.error(np.asarray(backward(gradient)[0]), gradient.astype(float) @ weight.astype(float)) < 1e-5
        )


def attention_inputs(tokens, context, heads, kv_heads, head_dim):
    """The queries, the keys, the values and a gradient of the output; and scattered positions."""
    random = np.random.default_rng(0)
    shapes = [(tokens, heads), (context, kv_heads), (context, kv_heads), (tokens, heads)]
    arrays = [jnp.asarray(random.standard_normal((*shape, head_dim), np.float32)) for shape in shapes]
    return arrays, jnp.asarray(np.sort(random.choice(context, tokens, replace=False)))


@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ((1, 1, 1, 1, 2), AttentionWindow()),
        ((70, 301, 9, 3, 64), AttentionWindow()),
        ((131, 131, 2, 2, 22), AttentionWindow(17, 0)),
        ((45, 400, 7, 1, 80), AttentionWindow(150, 3)),
    ],
)
@pytest.mark.parametrize("backend", NATIVE)
def test_dense_attention_and_its_gradients_equal_xlas(backend, shape, window):
    (*qkv, gradient), positions = attention_inputs(*shape)

    def results(attend):
        output, backward = jax.vjp(lambda *qkv: attend(*qkv, positions, window), *qkv)
        return output, *backward(gradient)

    got, want = (jax.jit(partial(results, attend))() for attend in (native(backend).attend_dense, dense.attend))
    for each, wanted in zip(got, want, strict=True):
        np.testing.assert_allclose(each, wanted, atol=3e-5)


def along_ones(function):
    return lambda *arrays: jax.jvp(function, arrays, jax.tree.map(jnp.ones_like, arrays))[1]


def by_both(function):
    return jax.grad(function, (0, 1))


TRANSFORMS = {
    "forward mode": jax.jacfwd,
    "gradient": by_both,
    "map of gradients": lambda f: lambda x, w: jax.vmap(by_both(f), (1, None))(jnp.stack([x, -x], 1), w),
    "gradient of a map": lambda f: by_both(lambda x, w: jax.vmap(f, (None, 1))(x, jnp.stack([w, -w], 1)).prod()),
    "forward over reverse": lambda f: along_ones(by_both(f)),
    "reverse over reverse": lambda f: by_both(lambda x, w: (jax.grad(f)(x, w) ** 2).sum()),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_the_native_derivatives_compose_as_xlas_do(name):
    random = np.random.default_rng(0)
    x, weight = (jnp.asarray(random.normal(0, 0.5, shape), jnp.float32) for shape in ((9, 6), (12, 6)))
    kernels = Kernels.of("native", "float32", 64).native

    def xla_product(x, weight, gated=False):
        gate, up = jnp.split(x @ weight.T, 2, 1)
        return jax.nn.silu(gate) * up if gated else x @ weight.T

    def loss(product, attend, x, weight):
        queries = product(x, weight).reshape(9, 2, 6)
        keys = product(x, weight, gated=True)[:, None]
        return jnp.sin(attend(queries, keys, x[:, None], jnp.arange(9), AttentionWindow(4, 1))).sum()

    got, want = (
        jax.tree.leaves(jax.jit(TRANSFORMS[name](partial(loss, *functions)))(x, weight))
        for functions in ((kernels.product, kernels.attend_dense), (xla_product, dense.attend))
    )
    for each, wanted in zip(got, want, strict=True):
        assert conformance.error(np.asarray(each), np.asarray(wanted)) < 1e-4


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("backend", NATIVE)
def test_every_16_bit_weight_widens_exactly(backend, rows, dtype):
    weights = np.arange(2**16, dtype=np.uint16).view(jnp.dtype(dtype))[:, None]
    want = weights[:, 0].astype(np.float32)
    kept = ~(np.abs(want) < np.finfo(np.float32).tiny)  # XLA flushes float32's own subnormals to zero
    got = multiply(backend, np.ones((rows, 1), np.float32), weights)
    np.testing.assert_array_equal(got[-1, kept], want[kept])


@pytest.mark.parametrize("backend", NATIVE)
def test_a_gate_far_from_zero_is_shut_or_open(backend):
    weight = np.float32([[-1e4], [-90], [90], [1e4], [1], [1], [1], [1]])
    got = multiply(backend, np.ones((1, 1), np.float32), weight, gated=True)
    np.testing.assert_allclose(got, [[0, 0, 90, 1e4]], atol=1e-30)


@pytest.mark.parametrize("backend", NATIVE)
def test_a_nan_key_reaches_the_rows_that_see_it_and_no_others(backend):
    inputs = conformance.random_inputs(
        Case(((30, 30), (1, 9), (1, 9)), kv_heads=1, dtype="float32", page_size=32, padding=0)
    )
    inputs.keys[:, :, inputs.tables[0, 0], 20], inputs.keys[:, :, inputs.tables[1, 0], 3] = np.nan, np.nan
    failed = np.isnan(interpret(backend, "attention", inputs)).all((1, 2))
    assert np.flatnonzero(failed).tolist() == list(range(20, 31))


@pytest.mark.parametrize("instructions", [False, True])
def test_only_many_bfloat16_rows_go_to_xla_and_only_where_the_cpu_has_instructions(monkeypatch, instructions):
    monkeypatch.setattr(products, "has_bfloat16_instructions", lambda: instructions)
    kernels = Kernels.of("native", "float32", 64)
    cases = [(1, "bfloat16"), (100, "float32"), (100, "float16"), (100, "bfloat16")]
    to_xla = [products.native_for(kernels, jnp.ones((rows, 4), dtype)) is None for rows, dtype in cases]
    assert to_xla == [False, False, False, instructions]


def test_a_library_that_lacks_a_kernel_says_how_to_get_it():
    with pytest.raises(library.NotBuilt, match="lacks jblend_newer; build or install jblend again"):
        library.call("portable", "jblend_newer", (1,))


def test_callers_on_several_threads_get_the_same_bits_as_one():
    inputs, kernels = (
        conformance.random_inputs(Case(((60, 900), (1, 700)), dtype="float32")),
        Kernels.of("native", "float32", 64),
    )
    x = np.random.default_rng(0).standard_normal((100, 300), np.float32)
    product = jax.jit(kernels.native.product)
    run = lambda _: np.append(conformance.compute(kernels, "attention", inputs), product(x, x)).tobytes()
    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(run, range(200))) == {run(0)}


@pytest.mark.parametrize(
    "window", [AttentionWindow(), AttentionWindow(1, 0), AttentionWindow(5, 3), AttentionWindow(2, 40)]
)
def test_the_ranges_that_the_native_kernels_take_are_what_is_visible(window):
    at = jnp.arange(20)[None]
    sinks, start, stop = visible_ranges(at[0], window).T[:, :, None]
    assert (((at < sinks) | ((start <= at) & (at < stop))) == visible(at.T, at, window)).all()
