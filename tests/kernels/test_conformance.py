"""One suite that every back end passes against float64. GPU kernels run in their interpreters."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from pallas_kernels import conformance
from pallas_kernels.attention import Kernels
from pallas_kernels.conformance import TOLERANCE, Case
from pallas_kernels.cpu import library
from pallas_kernels.cpu.native import Native

CASES = {
    "ragged": Case(((37, 150), (1, 70), (1, 1), (3, 17), (16, 16)), kv_heads=1),
    "float32, groups of 3": Case(((50, 129), (2, 63)), group=3, dtype="float32", page_size=64),
    "float16, groups of 7, heads of 128": Case(((20, 65), (1, 64)), 7, 1, 128, 32, "float16", padding=0),
    "groups of 1, a digest": Case(((70, 130), (1, 9)), group=1, has_probe_mask=True),
    "window and sinks": Case(((12, 400), (1, 333)), kv_heads=1, window=50, sinks=4, page_size=128),
    "long": Case(((9, 1400), (1, 1100)), kv_heads=1, page_size=64),
    "heads of 96": Case(((40, 150), (1, 70)), group=1, kv_heads=1, head_dim=96),
    "heads of 256": Case(((20, 150), (1, 70)), group=2, kv_heads=1, head_dim=256, page_size=64, window=100),
}


NEW_JAX = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="Mosaic GPU needs jax 0.11.2")
GPU_BACKENDS = ["triton", pytest.param("mosaic", marks=[NEW_JAX, pytest.mark.timeout(300, method="thread")])]
NATIVE = [f"native-{name}" for name in library.INSTRUCTION_SETS]
BACKENDS = ["xla", *NATIVE, *GPU_BACKENDS]


def native(backend):
    name = backend.removeprefix("native-")
    if name not in library.instruction_sets():
        pytest.skip(f"this CPU has no {name}")
    return Native(name)


def interpret(backend, op, inputs):
    if backend in NATIVE:
        kernels = Kernels("native", native=native(backend))
    else:
        kernels = Kernels.of(backend, inputs.keys.dtype, inputs.keys.shape[-1], interpret=True)
    return np.asarray(conformance.compute(kernels, op, inputs))


@pytest.fixture(autouse=True)
def no_races(capfd):
    yield
    assert "race" not in "".join(capfd.readouterr()).lower()  # jax 0.11 only prints a race


@pytest.mark.parametrize("op", ["attention", "importance", "peak"])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_kernel_equals_float64(backend, name, op):
    case = (
        replace(CASES[name], dtype="bfloat16") if (backend, CASES[name].dtype) == ("mosaic", "float32") else CASES[name]
    )
    inputs = conformance.random_inputs(case)
    error = conformance.error(interpret(backend, op, inputs), conformance.expected(op, inputs))
    assert error < TOLERANCE[case.dtype if op == "attention" else "float32"]


def test_the_suite_would_catch_queries_taken_for_the_last_rows():
    inputs = conformance.random_inputs(Case(((9, 100),), padding=0))
    stock = inputs._replace(positions=np.arange(91, 100, dtype=np.int32))
    for op in ("attention", "importance", "peak"):
        assert conformance.error(conformance.expected(op, stock), conformance.expected(op, inputs)) > 0.3


@pytest.mark.parametrize("backend", BACKENDS)
def test_huge_values_after_a_query_change_nothing(backend):
    inputs = conformance.random_inputs(Case(((2, 12),), kv_heads=1, padding=0))._replace(positions=np.int32([1, 4]))
    huge = lambda pool: np.where(np.arange(16)[:, None] > 4, 1e30, pool).astype(pool.dtype)
    spoiled = inputs._replace(keys=huge(inputs.keys), values=huge(inputs.values))
    assert (interpret(backend, "attention", spoiled) == interpret(backend, "attention", inputs)).all()


@pytest.mark.parametrize("seed", range(6))
def test_random_batches_tile_without_loss(seed):
    random = np.random.default_rng(seed)
    keys = random.integers(1, 300, random.integers(1, 7))
    runs = tuple((int(random.integers(1, min(count, random.choice([3, 12, 300])) + 1)), int(count)) for count in keys)
    case = Case(runs, int(random.integers(1, 9)), 1, 16, int(random.integers(1, 40)), "float32", padding=seed % 2)
    inputs = conformance.random_inputs(replace(case, window=int(random.integers(1, 400)), sinks=seed), seed)
    for name in ("xla", "triton"):
        got = interpret(name, "attention", inputs)
        assert conformance.error(got, conformance.expected("attention", inputs)) < TOLERANCE["float32"]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("backend", NATIVE)
def test_the_native_kernels_take_any_group_head_and_page_size(backend, seed):
    random = np.random.default_rng(seed)
    keys = random.integers(1, 700, random.integers(1, 5))
    runs = tuple((int(random.integers(1, min(count, random.choice([2, 9, 90])) + 1)), int(count)) for count in keys)
    group, head_dim = (1, 2, 3, 5, 7, 8, 13, 50)[seed], (256, 128, 64, 96, 80, 34, 18, 2)[seed]
    case = Case(
        runs, group, 1 + seed % 3, head_dim, int(random.integers(1, 200)), "float32", has_probe_mask=seed % 2 == 1
    )
    inputs = conformance.random_inputs(
        replace(case, window=int(random.integers(1, 600)), sinks=seed, padding=seed % 3), seed
    )
    for op in conformance.OPS:
        assert conformance.error(interpret(backend, op, inputs), conformance.expected(op, inputs)) < 3e-4


@pytest.mark.parametrize("backend", ["xla", "triton", *NATIVE])
def test_decodes_alone_need_only_the_kernel_for_short_runs(backend):
    inputs = conformance.random_inputs(Case(((1, 300), (1, 1), (1, 70), (1, 64), (1, 9)), kv_heads=1, dtype="float32"))
    kernels = (
        Kernels("native", native=native(backend))
        if backend in NATIVE
        else Kernels.of(backend, "float32", 64, interpret=True)
    )

    @jax.jit
    def attend(inputs):
        layout = kernels.lay_out(inputs.positions, inputs.sequences, inputs.tables, inputs.keys, 4, decodes_only=True)
        assert len(layout.tiles) == 1
        return kernels.attend(inputs.queries[0], inputs.keys, inputs.values, int(conformance.LAYERS[0]), layout)

    assert conformance.error(attend(inputs), conformance.expected("attention", inputs)) < TOLERANCE["float32"]


@pytest.mark.parametrize("op", ["attention", "importance"])
def test_no_array_of_queries_by_keys_exists(op):
    def temporaries(keys):
        inputs = conformance.random_inputs(Case(((512, keys),), 2, 1, 16, dtype="float32"))
        return conformance.compute.lower(Kernels(), op, inputs).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(16384) - temporaries(2048) < 16 * 16384 * 4


@pytest.mark.parametrize("op", ["attention", "importance", "peak"])
def test_the_triton_kernels_lower_for_cuda(op):
    card = jax.sharding.AbstractDevice(device_kind="NVIDIA H100", num_cores=None, platform="gpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((1,), ("x",), abstract_device=card)):
        traced = conformance.compute.trace(
            Kernels.of("triton", "bfloat16", 64),
            op,
            conformance.random_inputs(replace(CASES["ragged"], has_probe_mask=True)),
        )
        assert "triton" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("offset", [-1000, -70, 50, 70, 1000])
@pytest.mark.parametrize("backend", ["xla", "triton", *NATIVE])
def test_scores_past_the_range_of_exp_are_still_a_softmax(backend, offset):
    inputs = conformance.random_inputs(Case(((37, 150), (1, 70)), kv_heads=1, dtype="float32"))
    inputs.keys[..., 0], inputs.queries[..., 0] = 8, 0
    inputs.queries[:, ::3, :, 0] = offset  # added to every score of these rows, which share their tiles with others
    for op in conformance.OPS:
        assert conformance.error(interpret(backend, op, inputs), conformance.expected(op, inputs)) < 2e-3
