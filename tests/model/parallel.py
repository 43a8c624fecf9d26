"""What test_parallel.py runs in processes with several devices: python -m tests.model.parallel FOLDER DEVICES..."""

import json
import sys
from pathlib import Path

import jax
import numpy as np

from jblend import Engine, Method, Sampling, ops
from jblend.selectors import CacheBlend, Calibrated, QCFuse
from tests import tiny
from tests.test_hooks import SHIFT, ByPlace

SETTINGS = tiny.SETTINGS | {"max_batched_tokens": 16, "max_adapters": 1, "max_adapter_rank": 2}


def answers(folder, store, everything=True, **settings):
    """The second takes an adapter, the fifth a grammar, and the last has no seed."""
    given = {"store": folder / store, "store_dtype": "int8"} if store else {}
    engine = Engine.from_pretrained(folder, **SETTINGS, profile=folder / "profile.json", **given, **settings)
    work = [(Calibrated(0.2), None), (QCFuse(0.3, 0.3, (1, 2)), folder / "adapter"), (CacheBlend(0.3), None)]
    work.append((Method(QCFuse(0.3, 1.0, (1, 2), reduce="max"), transform=ByPlace(SHIFT)), None))
    for selector, adapter in work if everything else work[:1]:
        engine.submit(tiny.prompt(0), Sampling(4, ignore_eos=True), selector, adapter=adapter)
    if everything:
        engine.submit(tiny.prompt(0), Sampling(4, response_format={"type": "json_object"}), Calibrated(0.2))
    done = [*engine.run(), engine.generate(tiny.prompt(0, ()), Sampling(4, temperature=9))]
    engine.flush()
    return [
        [each.token_ids, each.blend.recomputed, each.logprobs, each.blend.scores.tolist(), each.usage.encoded]
        for each in done
    ]


if __name__ == "__main__":
    folder, devices, store, *host = Path(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:]
    jax.config.update("jax_num_cpu_devices", 1 if host else devices)
    if host:
        jax.distributed.initialize(host[0], devices, int(host[1]), coordinator_bind_address=host[0])
    if devices == 4:  # random weights share a key, so they must be the same at any split
        one, four = (
            ops.load(folder, random_weights=True, tensor_parallel=each).layers[1].qkv.weight for each in (1, 4)
        )
        assert {*np.asarray(one)[:, 0].tolist()} == {*np.asarray(four)[:, 0].tolist()} and len(four) == 192
    print(json.dumps(answers(folder, store, devices == 4, tensor_parallel=devices)))
