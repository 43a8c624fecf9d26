"""Buckets, and the caches of compiled executables."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.stages import Lowered

from jblend.backends.executables import Executables
from jblend.backends.threads import submit_or_run
from jblend.config.buckets import Buckets

pytestmark = pytest.mark.own_executables


@given(st.integers(1, 20000), st.sampled_from([1, 16]), st.data())
def test_the_buckets_fit_every_size_with_bounded_padding(most, least, data):
    size = data.draw(st.integers(1, most))
    for buckets in (Buckets.graded(least, most, 8), Buckets.graded(least, most, 2), Buckets.doubling(most)):
        assert all(low < high for low, high in pairwise(buckets.sizes)) and buckets.sizes[-1] == most
        assert size <= buckets.fit(size) == buckets.up_to(size)[-1] <= max(2 * size, least)
    assert Buckets.graded(least, most, 8).fit(size) < size + max(32 if most <= 1024 else 128, size / 8)


def test_the_least_recently_used_executable_goes_first():
    def double(host):
        return 2 * host

    executables = Executables(persistent=False, capacity=2)
    for size in (1, 2, 1, 3, 1, 2):
        assert executables.get(double, size, (), np.full(size, 1.5, np.float32))().tolist() == [3] * size
    assert executables.counts == {"compiles": 4, "executable_hits": 2, "executable_evictions": 2}


def test_a_warm_up_compiles_side_by_side_and_makes_calls_that_depend_on_others(monkeypatch):
    def double(host):
        return 2 * host

    def add(doubled, host):
        return doubled + host

    def call(size):
        ones = np.ones(size, np.float32)
        sums[size] = executables.get(add, size, (executables.get(double, size, (), ones)(),), ones)().tolist()

    executables, sums, both, compile = Executables(persistent=False), {}, threading.Barrier(2), Lowered.compile
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    monkeypatch.setattr(Lowered, "compile", lambda *given: (both.wait(timeout=60), compile(*given))[1])
    executables.warm_up([partial(call, 1), partial(call, 2)])
    assert sums == {1: [3], 2: [3, 3]} and executables.counts["compiles"] == 4


def test_a_second_process_loads_its_executables_from_disk(folder, tmp_path):
    code = f"""
import jax, jblend
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
engine = jblend.Engine.from_pretrained({str(folder)!r})
engine.generate(jblend.Prompt.from_ids([5], [], []), jblend.Sampling(1))
print(engine.stats.compiles, events.count("/jax/compilation_cache/cache_hits"))
"""
    environment = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"} | {
        "XDG_CACHE_HOME": str(tmp_path)
    }
    run = lambda: subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True
    )
    first, second = run(), run()
    assert first.stdout == "2 0\n" and second.stdout.startswith("2 ") and int(second.stdout[2:]) >= 2
    assert any((tmp_path / "jblend" / "executables").iterdir())


def test_an_executor_that_refuses_work_is_done_without():
    with ThreadPoolExecutor(1) as threads:
        assert submit_or_run(threads, threading.get_ident).result() != threading.get_ident()
    assert submit_or_run(threads, threading.get_ident).result() == threading.get_ident()
