"""Strict JAX settings, and the tiny model that most tests share."""

import gc
import os
import signal
import sys
from importlib.metadata import version
from pathlib import Path

os.environ.setdefault("JAX_PLATFORMS", "cpu")
# The idle threads of NumPy and torch spin, on a core that another worker needs.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Tiny models spend their time compiling, and these flags more than halve it. XLA aborts on one that it does not know,
# so they are tied to a version. `make kernels` and scripts/gpu_check.py run the optimized code.
if version("jaxlib") == "0.10.2":
    os.environ.setdefault(
        "XLA_FLAGS",
        "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false "
        "--xla_cpu_parallel_codegen_split_count=1",
    )

import huggingface_hub.constants
import jax
import pytest
from hypothesis import settings

from jblend import Engine
from jblend.backends import executables
from jblend.backends.executables import jitted
from jblend.cli.main import main
from jblend.model import loading
from jblend.model.checkpoint import Checkpoint
from jblend.profiles import Profile, save_profile
from pallas_kernels.cpu import library
from tests import tiny
from tests.reference import Reference
from tests.shared_executables import sharing_jitted

jax.config.update("jax_numpy_rank_promotion", "raise")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
# A shell starts a background job with SIGINT ignored, and the tests of Ctrl-C need it to arrive.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--cpu-library", help="a build of the native kernels to test in place of the installed one")


def pytest_configure(config):
    if path := config.getoption("--cpu-library"):
        library.path = lambda: path


def pytest_collection_finish():
    """Spare the garbage collector the millions of objects that the libraries and the tests' modules have made."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session", autouse=True)
def float32_by_default():
    """On a card too, where docs/gpu_checks.md runs some of the tests. Their tolerances are float32's."""
    if os.environ["JAX_PLATFORMS"] != "cpu":
        choose_dtype = loading._choose_dtype
        loading._choose_dtype = lambda asked, config, cpu: choose_dtype(asked or "float32", config, cpu)


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory, pytestconfig):
    """Workers and later runs share compiles through pytest's cache, and leave the user's own cache alone."""
    root = tmp_path_factory.getbasetemp()
    os.environ["HF_HOME"] = huggingface_hub.constants.HF_HOME  # which would otherwise move with the next
    os.environ["XDG_CACHE_HOME"] = str(root / "cache")
    folder = str(pytestconfig.cache.mkdir(f"executables-{version('jaxlib')}"))
    # JAX locks the folder only if it has a size limit.
    options = {"jax_compilation_cache_dir": folder, "jax_compilation_cache_max_size": 2**30}
    for name, value in (options | {"jax_persistent_cache_min_compile_time_secs": 0.15}).items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)


@pytest.fixture(scope="session", autouse=True)
def subprocesses_without_torch():
    folders = [str(Path(__file__).with_name("without_torch")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """This runs before any of the test's fixtures, so the marker holds for those too."""
    executables.jitted = jitted if item.get_closest_marker("own_executables") else sharing_jitted


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def reference():
    return Reference(tiny.CONFIG, tiny.weights())


@pytest.fixture(scope="session")
def new_engine(folder):
    return lambda **settings: Engine.from_pretrained(folder, **tiny.SETTINGS | settings)


@pytest.fixture(scope="session")
def shared_engine(new_engine):
    return new_engine()


@pytest.fixture(scope="session")
def profile(folder, tmp_path_factory):
    path, checkpoint = tmp_path_factory.mktemp("profile") / "tiny.json", Checkpoint.open(folder)
    save_profile(path, Profile((0, 1, 2), tiny.learned()), checkpoint.config, checkpoint.read_weights("float32")[1], {})
    return path


@pytest.fixture(scope="session")
def calibrated(new_engine, profile):
    return new_engine(profile=profile)


@pytest.fixture
def engine(shared_engine):
    """Every test must leave it idle, with all its pages back."""
    yield shared_engine
    assert shared_engine.step() == "complete"
    stats = shared_engine.stats
    assert (stats.pages_in_use, stats.pages_free + stats.pages_cached) == (0, tiny.SETTINGS["pages"])


@pytest.fixture
def jblend(monkeypatch, capsys):
    """Returns the exit status (a message stands for 1), standard output and standard error."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["jblend", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return run
