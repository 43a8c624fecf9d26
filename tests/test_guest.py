"""The engine is a guest in the user's program: it works under that one's settings, and leaves them as they were."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from jblend import Engine, JblendError, Sampling, selectors
from jblend.backends.jax_settings import trim
from tests import tiny
from tests.test_docs import run_examples

DAMAGE_AND_HEAL = """
import jax, numpy as np
from jblend.backends.executables import Executables
from pallas_kernels.folders import user_cache

def double(host):
    return 2 * host

def hits(warm_up):
    events.clear()
    executables = Executables(persistent=True)
    call = lambda: executables.get(double, 1, (), np.ones(1, np.float32))()
    if warm_up:
        executables.warm_up([call])
    assert call().tolist() == [2]
    return events.count("/jax/compilation_cache/cache_hits")

events, settings = [], dict(jax.config.values)
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
found = [hits(False), hits(False)]
for warm_up in (False, True):
    (entry,) = (user_cache() / "executables").iterdir()
    entry.write_bytes(entry.read_bytes()[:50])
    found += [hits(warm_up), hits(warm_up)]
assert jax.config.values == settings
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.jit(lambda x: x + 1)(1)
print(found, len(list((user_cache() / "executables").iterdir())))
"""


@pytest.mark.own_executables
def test_the_programs_own_numerics_change_no_answer(new_engine):
    def answer():
        engine = new_engine(store_dtype="int8")
        return engine.generate(tiny.prompt(0, (9,)), Sampling(3, temperature=1, seed=1), selectors.EPIC(0.3))

    want = answer()
    with jax.enable_x64(True), jax.numpy_dtype_promotion("strict"), jax.default_prng_impl("rbg"):
        assert answer() == want
        assert jax.config.jax_enable_x64


def test_the_ops_work_with_x64(folder):
    want = run_examples("docs/ops.md", folder)["hidden"]
    with jax.enable_x64(True):
        np.testing.assert_allclose(run_examples("docs/ops.md", folder)["hidden"], want, atol=1e-4)


def test_a_forked_child_gets_an_error_and_does_not_hang(engine, folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda parent=os.getpid(): parent + 1)  # noqa: B008
        for use in (lambda: engine.generate(tiny.prompt(0)), engine.step, lambda: Engine.from_pretrained(folder)):
            with pytest.raises(JblendError, match=r'forked.*"spawn"'):
                use()


def test_the_cache_of_executables_heals_itself_and_takes_none_of_the_programs_compiles(tmp_path):
    environment = {name: value for name, value in os.environ.items() if "JAX_COMPILATION_CACHE" not in name}
    command = [sys.executable, "-W", "error::UserWarning", "-c", DAMAGE_AND_HEAL]
    run = subprocess.run(command, env=environment | {"XDG_CACHE_HOME": str(tmp_path)}, capture_output=True, text=True)
    assert run.stdout == "[0, 1, 0, 1, 0, 1] 1\n", run.stderr


def test_the_cache_keeps_its_limit_by_dropping_what_was_used_longest_ago(tmp_path):
    for name, (read, written) in {"old": (1, 2), "read": (9, 1), "new": (5, 5)}.items():
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, (read, written))
    trim(tmp_path, 25)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["new", "read"]


def test_an_engine_says_once_that_it_has_no_learned_profile(new_engine, calibrated, caplog):
    for engine, times in ((calibrated, 0), (new_engine(), 1)):
        engine.generate([tiny.prompt(0), tiny.prompt(1)], Sampling(1))
        assert caplog.text.count("no learned profile") == times


def test_a_model_that_does_not_fit_suggests_a_smaller_dtype(folder, monkeypatch):
    monkeypatch.setattr("jblend.model.loading.free_memory", lambda parallel: 1)
    with pytest.raises(JblendError, match='try a smaller dtype, such as dtype="bfloat16"'):
        Engine.from_pretrained(folder)
