"""What test_layer_options.py runs in a process with four devices: python -m tests.model.split_families FOLDER..."""

import sys
from pathlib import Path

import jax
import numpy as np

from jblend import ops
from tests import tiny

if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    ids = tiny.prompt(0, (117,)).ids[:40]
    for folder in map(Path, sys.argv[1:]):
        model = ops.load(folder, tensor_parallel=4)
        pool = ops.new_pool(model, 5, 8)
        hidden, _ = ops.step(model, pool, ops.batch(model, pool, ops.Run(ids, range(40), np.arange(5), 40)))
        np.save(folder / "logprobs.npy", jax.nn.log_softmax(ops.logits(model, hidden)))
