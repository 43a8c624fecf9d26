"""The GPU check's own machinery. CI also runs the whole of it with --tiny."""

import os
import subprocess
import sys
import time

import pytest

from jblend.diagnostics.gpu import check
from jblend.diagnostics.gpu.hlo import find_copies, find_weight_copies
from pallas_kernels.benchmark import Workload


def part_that(ends):
    yield {"kept": True}
    {"raises": lambda: 1 / 0, "dies": lambda: os._exit(7), "hangs": lambda: time.sleep(600)}[ends]()


@pytest.mark.parametrize(
    ("ends", "cause"), [("raises", "ZeroDivisionError"), ("dies", "status 7"), ("hangs", "stopped after")]
)
def test_a_failing_part_keeps_its_earlier_rows(ends, cause):
    *kept, failure = check.run_in_subprocess(part_that, (ends,), 1 if ends == "hangs" else 120)
    assert kept == [{"kept": True}] or ends == "hangs"  # which may be stopped before it has started
    assert failure["ok"] is False and cause in failure["error"]


def test_a_target_is_met_missed_or_not_measured():
    rows = [{"case": "ratio 0.15", "times_sooner": 4.4}, *({"workload": "importance", "ms": ms} for ms in (0.3, 0.2))]
    found = [line.split(": ")[1] for line in check.compare_with_targets(rows)]
    assert found == ["not measured", "4.4, MISSED", *["not measured"] * 4, "0.2, met"]


def test_nothing_is_timed_before_the_checks_have_run():
    checks = {f"{kind}-{backend}" for kind in ("conformance", "engine") for backend in ("triton", "mosaic")}
    assert set(list(check.PART_SECONDS)[:4]) == checks
    assert check.with_prerequisites(["throughput"], set()) == checks | {"throughput"}
    assert check.with_prerequisites(["throughput"], checks) == {"throughput"}
    assert check.with_prerequisites(["sweep-mosaic"], checks) == {"sweep-mosaic", "conformance-mosaic", "engine-mosaic"}
    assert check.with_prerequisites(["engine-triton"], set()) == {"engine-triton"}
    assert check._passed_checks(
        [{"part": "conformance-triton", "ok": True}, {"part": "engine-triton", "ok": False}]
    ) == {"triton": False}


def test_a_workload_counts_only_the_visible_pairs():
    load = Workload("attention", 2, 4, 4, heads=6, kv_heads=2, head_dim=8)
    assert load.flops == 2 * 10 * 6 * (2 * 8 + 2 * 8)
    assert load.bytes_moved == 2 * (2 * 4 * 2 + 2 * 4 * 6) * 8 * 2


def test_a_copy_of_a_large_array_is_found_and_a_scatter_is_not_one():
    hlo = """
ENTRY %main {
  %w = bf16[4,8]{1,0} parameter(0)
  %input_scatter_fusion = bf16[32]{0} fusion(%w), kind=kInput
  %small = bf16[4]{0} copy(%x)
  %wrapped_transpose = bf16[8,4]{1,0} fusion(%w), kind=kLoop
}"""
    assert find_copies(hlo, {32}) == ["%wrapped_transpose [8,4]"]


def test_a_widened_weight_is_found_and_an_activation_of_its_size_is_not():
    hlo = """
ENTRY %main {
  %w.1 = f8e4m3fn[4,8]{1,0} parameter(0)
  %x = bf16[2,8]{1,0} parameter(1)
  %view = f8e4m3fn[32]{0} bitcast(%w.1)
  %activation = bf16[4,8]{1,0} fusion(%x), kind=kLoop
  %product = (bf16[8,8]{1,0}, s8[64]{0}) custom-call(%activation, %w.1), custom_call_target="__cublas$gemm"
  %one_row = bf16[8]{0} fusion(%w.1), kind=kLoop
  %widened = (f32[], bf16[32]{0}) fusion(%x, /*index=1*/%view), kind=kLoop
}"""
    assert find_weight_copies(hlo, {(4, 8)}) == ["%widened (f32[], bf16[32]{0})"]


def test_the_check_imports_none_of_the_packages_that_a_bare_gpu_machine_lacks():
    code = "import sys; from jblend.diagnostics.gpu import check, engine_parts, parts, products; print(*sys.modules)"
    code = "import jblend.backends.device, jblend.engine.adapters, jblend.model.loading; " + code
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "jax" in imported and not {"pydantic", "semantic_text_splitter", "rouge_score"} & set(imported)
