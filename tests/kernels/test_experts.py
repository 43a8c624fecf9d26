"""Every back end's mixture of experts against float64, which takes one row and one expert at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

from pallas_kernels import conformance, experts
from pallas_kernels.attention import Kernels
from pallas_kernels.experts import Routing
from pallas_kernels.quantized import Quantized, dequantize
from tests.kernels.test_conformance import NATIVE, native

# Rows, hidden, intermediate, experts and active ones: a decode, groups around a vector and a panel, and two slices.
ODD_SHAPES = [(1, 70, 33, 32, 8), (13, 17, 70, 5, 2), (150, 1100, 20, 4, 2), (1100, 24, 9, 3, 2)]
BLOCK_SHAPES = [(1, 64, 48, 8, 3), (70, 96, 32, 4, 2)]


def kernels_of(backend):
    if backend in NATIVE:
        return Kernels("native", native=native(backend))
    return Kernels(backend, interpret=True)


def make_case(rows, hidden, intermediate, count, active, dtype="float32"):
    """Return arguments in which the first experts are far busier than the last, and the last rows are padding."""
    random = np.random.default_rng(rows)
    x = random.standard_normal((rows, hidden), np.float32)
    gate_up = (random.standard_normal((count * 2 * intermediate, hidden)) / hidden**0.5).astype(jnp.dtype(dtype))
    down = random.standard_normal((count * hidden, intermediate)).astype(jnp.dtype(dtype))
    chosen = np.argsort(random.standard_normal((rows, count)) + np.linspace(0, 3, count))[:, :active].astype(np.int32)
    chosen[rows - rows // 5 :] = -1
    shares = random.random((rows, active), np.float32)
    return jax.tree.map(jnp.asarray, (x, Routing(chosen, shares), gate_up, down))


def in_float64(x, routing, gate_up, down):
    gate_up, down = (dequantize(each, "float32") if isinstance(each, Quantized) else each for each in (gate_up, down))
    x, gate_up, down = (np.asarray(array).astype(float) for array in (x, gate_up, down))
    down = down.reshape(-1, x.shape[1], down.shape[1])
    gate_up = gate_up.reshape(len(down), 2, -1, x.shape[1])
    shares = np.asarray(routing.shares)
    out = np.zeros_like(x)
    for (row, rank), expert in np.ndenumerate(routing.chosen):
        if expert >= 0:
            gate, up = gate_up[expert] @ x[row]
            out[row] += shares[row, rank] * down[expert] @ (gate * expit(gate) * up)
    return out


def check(backend, case, limit=1e-4):
    got = np.asarray(jax.jit(kernels_of(backend).mix_experts)(*case))
    is_padding = np.asarray(case[1].chosen[:, 0] < 0)
    assert not got[is_padding].any()
    assert conformance.error(got[~is_padding], in_float64(*case)[~is_padding]) < limit


@pytest.mark.parametrize("backend", [*NATIVE, "xla"])
def test_experts_of_any_size_equal_float64(backend):
    for shape, dtype in zip(ODD_SHAPES, ["bfloat16", "float16", "bfloat16", "float32"], strict=True):
        check(backend, make_case(*shape, dtype))


@pytest.mark.parametrize("shape", BLOCK_SHAPES)
def test_the_gpu_kernel_equals_float64(shape):
    case = make_case(*shape)
    assert str(jax.make_jaxpr(kernels_of("triton").mix_experts)(*case)).count("pallas_call") == 2
    check("triton", case)


def random_codes(kind, outputs, inputs):
    random = np.random.default_rng(outputs)
    codes = random.integers(0, 256, (outputs, inputs // 2 if kind == "int4" else inputs), np.uint8)
    scales = random.uniform(0.001, 0.01, (outputs, inputs // 32)).astype(np.float32)
    zeros = random.integers(0, 16, scales.shape, np.uint8) if kind == "int4" else None
    codes = {"int4": codes, "int8": codes.view(np.int8), "fp8": codes & 0xEF}[kind]  # which leaves out e4m3's NaN
    return Quantized(*jax.tree.map(jnp.asarray, (codes, scales, zeros)), kind)


@pytest.mark.parametrize("backend", [*NATIVE, "xla", "triton"])
def test_quantized_experts_equal_their_weights_dequantized(backend):
    x, routing, _, _ = make_case(24, 96, 64, 4, 2)
    for first, second in [("fp8", "int4"), ("int4", "int8"), ("int8", "fp8")]:
        check(backend, (x, routing, random_codes(first, 4 * 2 * 64, 96), random_codes(second, 4 * 96, 64)))


@pytest.mark.parametrize("backend", [*NATIVE[-1:], "xla", "triton"])
def test_a_nan_stays_in_its_row_and_an_idle_expert_is_never_read(backend):
    x, routing, gate_up, down = make_case(40, 32, 16, 4, 2)
    poisoned = [jnp.concatenate([weight, jnp.full_like(weight, jnp.nan)]) for weight in (gate_up, down)]
    got = kernels_of(backend).mix_experts(x.at[0].set(jnp.nan).at[-1].set(jnp.nan), routing, *poisoned)
    assert np.isnan(got[0]).all()
    np.testing.assert_allclose(got[1:], in_float64(x, routing, gate_up, down)[1:], atol=1e-4)


def test_the_tiles_grow_with_the_active_experts_and_not_with_all():
    _, routing, _, _ = make_case(512, 1, 1, 128, 8)
    tiles = experts.tile_by_expert(routing.chosen, 128, 32)
    rows_by_expert = np.bincount(routing.chosen[routing.chosen >= 0], minlength=128)
    assert np.array_equal(np.bincount(tiles.experts[tiles.experts >= 0], minlength=128), -(-rows_by_expert // 32))
    assert tiles.rows.size <= 2 * routing.chosen.size


@pytest.mark.parametrize("backend", [*NATIVE[-1:], "triton"])
def test_experts_have_a_gradient_and_can_be_mapped(backend):
    x, routing, gate_up, down = make_case(10, 16, 16, 4, 2)
    mix = kernels_of(backend).mix_experts
    mapped = jax.vmap(lambda x: mix(x, routing, gate_up, down))(jnp.stack([x, -x]))
    np.testing.assert_allclose(mapped[1], in_float64(-x, routing, gate_up, down), atol=1e-4)

    def total(mix, x, shares, gate_up, down):
        return mix(x, Routing(routing.chosen, shares), gate_up, down).sum()

    arrays = [x, routing.shares, gate_up, down]
    gradients = jax.jit(jax.grad(lambda arrays: total(mix, *arrays)))(arrays)
    for index, gradient in enumerate(gradients):
        direction = np.random.default_rng(index).standard_normal(gradient.shape)
        moved = [*arrays[:index], np.asarray(arrays[index], float) + 1e-7 * direction, *arrays[index + 1 :]]
        slope = (total(in_float64, *moved) - total(in_float64, *arrays)) / 1e-7
        assert (gradient * direction).sum() == pytest.approx(slope, rel=1e-3)
