"""The CPU's float32 ceilings: the best of NumPy, torch and JAX at a large product, and at reading memory."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

import jax
import numpy as np

from jblend.config.model import ModelConfig
from jblend.diagnostics.speed import Case

SIDE, ROWS = 2048, 2**17  # a square product; and a matrix of 1 GiB, far past any cache, times a vector


def ceiling_case(config: ModelConfig, tokens: int, weight_bytes: int) -> Case:
    """The least time for a prefill of `tokens`, and for one more token: by arithmetic, and by bytes.

    A weight takes `weight_bytes`, and the KV is in float32.
    """
    import torch

    square, tall = np.ones((SIDE, SIDE), np.float32), np.ones((ROWS, SIDE), np.float32)
    libraries: list[Callable[[np.ndarray], Any]] = [np.asarray, torch.from_numpy, jax.device_put]
    arrays = [(each(square), each(tall), each(square[0])) for each in libraries]
    weights = config.layers * config.layer_weights
    flops = tokens * (2 * weights + 2 * config.layers * config.heads * config.head_dim * tokens)  # causal attention
    read = weight_bytes * (weights + config.vocabulary * config.hidden) + 4 * config.kv_numbers * tokens

    def run() -> dict[str, float]:
        rate = 2 * SIDE**3 / min(_seconds(square, square) for square, _, _ in arrays for _ in range(3))
        bandwidth = 4 * ROWS * SIDE / min(_seconds(tall, vector) for _, tall, vector in arrays for _ in range(3))
        return {"first_token": flops / rate, "decode": read / bandwidth, "flops": rate, "bandwidth": bandwidth}

    return run


def _seconds(left: Any, right: Any) -> float:
    started = perf_counter()
    jax.block_until_ready(left @ right)
    return perf_counter() - started
