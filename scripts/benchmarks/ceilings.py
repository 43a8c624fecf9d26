"""The CPU's float32 ceilings: the best of NumPy, torch and JAX at a large matrix product, and at reading memory."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

import jax
import numpy as np

from jblend.config.model import ModelConfig
from jblend.diagnostics.speed import Case, Timing

SQUARE_SIDE = 2048  # arithmetic is timed on the product of two square matrices
TALL_ROWS = 2**17  # bandwidth is timed on a matrix of 1 GiB, far past any cache, times a vector


def ceiling_case(config: ModelConfig, tokens: int, weight_itemsize: int) -> Case:
    """Return a case that measures the CPU's `flops` and `bandwidth`, and the least times that those allow.

    Arithmetic bounds `first_token`, a prefill of `tokens`. Bytes bound `decode`, one more token after that.
    """
    import torch

    square = np.ones((SQUARE_SIDE, SQUARE_SIDE), np.float32)
    tall = np.ones((TALL_ROWS, SQUARE_SIDE), np.float32)
    converters: list[Callable[[np.ndarray], Any]] = [np.asarray, torch.from_numpy, jax.device_put]
    squares = [(convert(square),) * 2 for convert in converters]
    talls_and_vectors = [(convert(tall), convert(square[0])) for convert in converters]

    layer_weights = config.layers * config.layer_weights
    # Attention has two products over each pair of tokens, and the causal mask leaves half of the pairs.
    attention_flops = 2 * config.layers * config.heads * config.head_dim * tokens**2
    prefill_flops = 2 * layer_weights * tokens + attention_flops
    kv_bytes = 4 * config.kv_numbers * tokens  # always in float32
    decode_bytes = weight_itemsize * (layer_weights + config.vocabulary * config.hidden) + kv_bytes

    def run() -> Timing:
        flops = 2 * SQUARE_SIDE**3 / _fastest_product(squares)
        bandwidth = 4 * TALL_ROWS * SQUARE_SIDE / _fastest_product(talls_and_vectors)
        least_times = {"first_token": prefill_flops / flops, "decode": decode_bytes / bandwidth}
        return least_times | {"flops": flops, "bandwidth": bandwidth}

    return run


def _fastest_product(operands: list[Any]) -> float:
    """Multiply each pair three times, and return the shortest time of all."""
    return min(_product_seconds(left, right) for left, right in operands for _ in range(3))


def _product_seconds(left: Any, right: Any) -> float:
    started = perf_counter()
    jax.block_until_ready(left @ right)
    return perf_counter() - started
