"""Random inputs for the kernels that multiply by quantized weights and by experts, and their part of the GPU check."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jblend.diagnostics.gpu.parts import Row, Setup
from jblend.model.products import matmul
from pallas_kernels.attention import Kernels
from pallas_kernels.conformance import TOLERANCE, error
from pallas_kernels.experts import Routing
from pallas_kernels.quantized import Matrix, Quantized, dequantize

GROUP = 128  # inputs that share a scale
LARGEST_CODE = {"int8": 128, "fp8": 448, "int4": 16}


class Product(NamedTuple):
    """A product of bfloat16 rows: with one matrix, or with an MLP of `experts` if there are any."""

    weights: str  # "bfloat16", or a kind of `Quantized`
    rows: int
    experts: int = 0
    hidden: int = 2048
    intermediate: int = 768

    def random_inputs(self) -> tuple[Any, ...]:
        """Return the arguments of `compute`."""
        random = np.random.default_rng(0)
        x = random.standard_normal((self.rows, self.hidden)).astype(jnp.bfloat16)
        if not self.experts:
            return x, _random_matrix(random, self.weights, self.intermediate, self.hidden)
        chosen = random.random((self.rows, self.experts)).argsort(1)[:, :2].astype(np.int32)
        routing = Routing(jnp.asarray(chosen), jnp.asarray(random.random(chosen.shape, np.float32)))
        gate_up = _random_matrix(random, self.weights, self.experts * 2 * self.intermediate, self.hidden)
        down = _random_matrix(random, self.weights, self.experts * self.hidden, self.intermediate)
        return x, routing, gate_up, down

    def compute(self, kernels: Kernels, *inputs: Any) -> jax.Array:
        """Multiply as a layer does."""
        return kernels.mix_experts(*inputs) if self.experts else matmul(kernels, *inputs, dtype=jnp.bfloat16)

    def expected(self, x: Any, *others: Any) -> np.ndarray:
        """Return what `compute` should, in float64 and with none of the kernels' code."""
        x = x.astype(float)
        if not self.experts:
            return x @ _in_float64(others[0]).T
        chosen, shares = map(np.asarray, others[0])
        gate_ups, downs = (np.split(_in_float64(matrix), self.experts) for matrix in others[1:])
        output = np.zeros_like(x)
        for expert, (gate_up, down) in enumerate(zip(gate_ups, downs, strict=True)):
            gate, up = np.split(x @ gate_up.T, 2, 1)
            share = np.where(chosen == expert, shares, 0).sum(1, keepdims=True)
            output += share * ((gate / (1 + np.exp(-gate)) * up) @ down.T)
        return output


# Few rows and many get different blocks.
PRODUCTS = (
    *(Product(weights, rows) for weights in ("fp8", "int8", "int4") for rows in (3, 300)),
    *(Product(weights, rows, experts=8) for weights in ("bfloat16", "fp8", "int4") for rows in (3, 300)),
)
TINY_PRODUCTS = (Product("int4", 3, 0, GROUP, GROUP), Product("fp8", 3, 4, GROUP, GROUP))


def check_products(setup: Setup) -> Iterator[Row]:
    """Compare each product with float64, and repeat it to catch races. Both GPU back ends use these Triton kernels."""
    reason = setup.skip_reason("triton", timed=False)
    if reason:
        yield {"skipped": reason}
        return
    repeats = 1 if setup.tiny else 20
    for product in TINY_PRODUCTS if setup.tiny else PRODUCTS:
        inputs = product.random_inputs()
        compute = partial(jax.jit(partial(product.compute, setup.kernels("triton"))), *jax.device_put(inputs))
        first, *repeated = (np.asarray(compute()) for _ in range(1 + repeats))
        difference = error(first, product.expected(*inputs))
        repeats_agree = all((first == result).all() for result in repeated)
        is_ok = repeats_agree and difference < TOLERANCE["bfloat16"]
        yield product._asdict() | {"error": difference, "repeats_agree": repeats_agree, "ok": is_ok}


def _random_matrix(random: np.random.Generator, kind: str, outputs: int, inputs: int) -> Any:
    """Return a matrix whose products are of the order of 1. One of 4 bits is asymmetric."""
    if kind == "bfloat16":
        return (random.standard_normal((outputs, inputs), np.float32) * inputs**-0.5).astype(jnp.bfloat16)
    codes = random.integers(0, 256, (outputs, inputs // 2 if kind == "int4" else inputs), np.uint8)
    if kind == "fp8":
        codes[codes & 127 == 127] = 0  # these stand for NaN
    scales = random.uniform(1, 3, (outputs, inputs // GROUP)) * inputs**-0.5 / LARGEST_CODE[kind]
    zeros = random.integers(0, 16, scales.shape, np.uint8) if kind == "int4" else None
    return Quantized(codes.view(np.int8) if kind == "int8" else codes, scales.astype(np.float32), zeros, kind)


def _in_float64(matrix: Matrix) -> np.ndarray:
    return np.asarray(dequantize(matrix, jnp.float32), float)
