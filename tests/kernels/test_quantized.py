"""Products with quantized matrices, in every kernel, against float64 on weights that NumPy decodes from the codes."""

from functools import partial

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from scipy.special import expit

from jblend.model.products import matmul
from pallas_kernels.attention import Kernels
from pallas_kernels.conformance import error
from pallas_kernels.quantized import Quantized
from tests.kernels.test_conformance import NATIVE, native

KINDS = ["int8", "fp8", "int4", "asymmetric int4"]
# Rows, inputs, outputs and group: around a vector, a run, a panel and a block of inputs.
SHAPES = [(1, 576, 70, 64), (7, 96, 6, 96), (2, 288, 10, 12), (3, 64, 6, 16), (50, 1120, 66, 32), (9, 96, 18, 6)]
ODD_SHAPES = [(2, 33, 6, 11), (20, 17, 6, 17)]  # which 4 bits cannot have


def random_matrix(kind, outputs, inputs, group):
    """A matrix that holds every code, and the weights that it stands for."""
    random = np.random.default_rng(0)
    scales = random.uniform(0.5, 1.5, (outputs, inputs // group)).astype(np.float32)
    zeros = random.integers(0, 16, scales.shape, np.uint8) if kind == "asymmetric int4" else None
    codes = random.integers(0, 256, (outputs, inputs), np.uint8)
    if kind == "int8":
        codes = numbers = codes.view(np.int8)
    elif kind == "fp8":
        codes[codes & 127 == 127] = 0
        codes[0] &= 0x87  # a row of subnormal numbers, whose errors the others would hide
        scales[0] *= 2**14
        numbers = codes.view(ml_dtypes.float8_e4m3fn)
    else:
        numbers = (codes & 15).astype(float) - (8 if zeros is None else zeros.repeat(group, 1))
        is_low = np.arange(inputs) % 32 < 16
        codes = codes[:, is_low] & 15 | codes[:, ~is_low] << 4
    matrix = Quantized(codes, scales / 100, zeros, kind.split()[-1])
    return jax.tree.map(jnp.asarray, matrix), numbers.astype(float) * scales.repeat(group, 1) / 100


def normal(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("backend", NATIVE)
def test_a_native_product_and_its_gradient_equal_float64(backend, kind):
    kernels = native(backend)

    @jax.jit
    def run(x, matrix, gradient):
        y, backward = jax.vjp(partial(kernels.product, weight=matrix), x)
        return y, kernels.product(x, matrix, gated=True), backward(gradient)[0]

    for rows, inputs, outputs, group in SHAPES + ([] if "int4" in kind else ODD_SHAPES):
        matrix, weights = random_matrix(kind, outputs, inputs, group)
        x, gradient = normal(rows, inputs), normal(rows, outputs)
        y, gated, of_x = map(np.asarray, run(x, matrix, gradient))
        gate, up = np.split(x @ weights.T, 2, 1)
        assert error(y, x @ weights.T) < 1e-5
        assert error(gated, gate * expit(gate) * up) < 1e-4
        assert error(of_x, gradient @ weights) < 1e-5


def test_a_native_gated_product_has_the_derivatives_of_xlas():
    matrix, weights = random_matrix("int8", 8, 32, 32)

    def plain(x):
        gate, up = jnp.split(x @ weights.T.astype(np.float32), 2, 1)
        return (jax.nn.silu(gate) * up).sum()

    ours = lambda x: native(NATIVE[-1]).product(x, matrix, gated=True).sum()
    x = normal(2, 32)
    for derivative in (jax.grad, jax.hessian):
        np.testing.assert_allclose(jax.jit(derivative(ours))(x), jax.jit(derivative(plain))(x), atol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["xla", "triton"])
def test_xla_and_the_gpu_kernel_equal_float64(name, kind):
    kernels = Kernels(name, interpret=jax.default_backend() == "cpu")
    for rows, inputs, outputs, group, dtype in [(3, 256, 70, 128, "float32"), (130, 192, 20, 96, "bfloat16")]:
        matrix, weights = random_matrix(kind, outputs, inputs, group)
        x = normal(rows, inputs).astype(jnp.dtype(dtype))
        multiply = jax.jit(partial(matmul, kernels, dtype=jnp.float32))
        assert ("pallas_call" in str(jax.make_jaxpr(multiply)(x, matrix))) == (name == "triton")
        assert error(np.asarray(multiply(x, matrix)), x.astype(float) @ weights.T) < (1e-5 if rows == 3 else 1e-2)


@pytest.mark.parametrize("group", [32, 8], ids=["the kernel", "groups too small for it"])
def test_a_gpu_product_has_a_gradient(group):
    kernels = Kernels("triton", interpret=jax.default_backend() == "cpu")
    matrix, weights = random_matrix("fp8", 6, 64, group)
    gradient = jax.jit(jax.grad(lambda x, matrix: matmul(kernels, x, matrix, jnp.float32).sum()))(normal(2, 64), matrix)
    assert error(np.asarray(gradient), np.ones((2, 6)) @ weights) < 1e-5
