"""Choosing a back end, on a pretended card whose kernels run in the interpreter."""

from dataclasses import replace
from functools import cache

import jax
import pytest

from pallas_kernels import choice, triton, tuning
from pallas_kernels.attention import Kernels
from pallas_kernels.choice import CannotRun, choose
from pallas_kernels.cpu import library
from pallas_kernels.layout import Tiling

SHAPE = ("bfloat16", 64, 2, 64)


@pytest.fixture
def h100(monkeypatch, tmp_path):
    of = Kernels.of
    monkeypatch.setattr(choice, "this_card", lambda: ("H100", 9.0))
    monkeypatch.setattr(Kernels, "of", lambda *arguments: replace(of(*arguments), interpret=True))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    choice._tested_kernels.cache_clear()
    yield
    choice._tested_kernels.cache_clear()


def test_on_a_cpu_auto_is_native_and_a_named_gpu_kernel_raises():
    assert choose("auto", *SHAPE) == choose("native", *SHAPE) and choose("auto", *SHAPE).native
    assert choose("xla", *SHAPE) == Kernels()
    for name in ("triton", "mosaic"):
        with pytest.raises(CannotRun, match="needs an NVIDIA GPU"):
            choose(name, *SHAPE)


def test_without_the_library_auto_is_xla_and_says_so_once(monkeypatch, caplog):
    monkeypatch.setattr(library, "find_spec", lambda name: None)
    monkeypatch.setattr(library, "load", library.load.__wrapped__)
    monkeypatch.setattr(choice, "_native_or_xla", cache(choice._native_or_xla.__wrapped__))
    assert choose("auto", *SHAPE) == choose("auto", "float32", 16, 1, 8) == Kernels()
    assert caplog.text.count("C++ compiler") == 1
    with pytest.raises(CannotRun, match="no native kernels"):
        choose("native", *SHAPE)


def test_a_card_before_ampere_has_neither_bfloat16_nor_triton(monkeypatch):
    monkeypatch.setattr(choice, "this_card", lambda: ("Tesla T4", 7.5))
    assert not choice.has_bfloat16()
    with pytest.warns(RuntimeWarning, match="Tesla T4 has 7.5"):
        assert choose("auto", "float16", 64, 2, 64) == Kernels()


def test_tuned_tiles_go_to_the_users_cache_and_a_damaged_table_is_passed_over(h100, tmp_path):
    shipped, untuned = tuning.SHIPPED_TABLE.read_bytes(), tuning.load_tuning("H100", "triton", "bfloat16", 128)
    for card, rows in (("H100", 32), ("H200", 64)):
        tuning.save(card, "triton", "bfloat16", 128, untuned._replace(wide=Tiling(rows, 16)))
    assert [tuning.load_tuning(card, "triton", "float16", 128).wide.rows for card in ("H100", "H200")] == [32, 64]
    assert tuning.SHIPPED_TABLE.read_bytes() == shipped
    older = tuning.user_table().read_text().replace(jax.__version__, "0.1")
    for damage in ("{", "[]", '{"version": 2, "cards": {}}', older):
        (tmp_path / "jblend" / "tilings.json").write_text(damage)
        with pytest.warns(RuntimeWarning, match="are not used"):
            assert tuning.load_tuning("H100", "triton", "bfloat16", 128) == untuned


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="Mosaic GPU needs jax 0.11.2")
def test_auto_picks_mosaic_only_once_it_has_passed_on_the_card_and_then_with_the_cards_tiles(h100):
    assert choose("auto", *SHAPE).name == "triton"
    winners = tuning.load_tuning("H100", "mosaic", "bfloat16", 64)._replace(wide=Tiling(64, 64))
    tuning.save("H100", "mosaic", "bfloat16", 64, winners)
    assert choose("auto", *SHAPE) == Kernels("mosaic", winners, interpret=True)
    assert not tuning.has_passed("H200", "mosaic")
    with pytest.raises(CannotRun, match="power of two"):
        choose("mosaic", "bfloat16", 64, 2, 24)


def test_a_shipped_card_has_passed_only_with_the_jax_that_it_ran_and_keeps_its_tiles_with_any(h100, monkeypatch):
    card = "NVIDIA H100 80GB HBM3"
    for version, has_passed in (("0.11.2", True), ("0.12.1", False)):
        monkeypatch.setattr(jax, "__version__", version)
        assert tuning.has_passed(card, "mosaic") == has_passed
        assert tuning.load_tuning(card, "triton", "bfloat16", 128).wide.keys == 128


def test_auto_passes_over_mosaic_without_a_warning_for_a_shape_that_only_triton_takes(h100, monkeypatch):
    monkeypatch.setattr(tuning, "has_passed", lambda card, backend: True)
    assert choose("auto", "float16", 16, 1, 64).name == "triton"


@pytest.mark.parametrize(
    ("group", "spoil", "cause"),
    [(5, lambda out: 1.2 * out, "differs from XLA's"), (6, lambda out: 1 / 0, "ZeroDivisionError")],
)
def test_a_kernel_that_is_wrong_or_fails_is_never_used(h100, monkeypatch, group, spoil, cause):
    attend = triton.attend
    monkeypatch.setattr(triton, "attend", lambda *arguments: spoil(attend(*arguments)))
    with pytest.warns(RuntimeWarning, match=cause):
        assert choose("auto", "float16", 16, group, 64) == Kernels()
    with pytest.raises(CannotRun, match=cause):
        choose("triton", "float16", 16, group, 64)


def test_a_shape_that_no_kernel_takes_falls_back_and_says_why(h100):
    with pytest.warns(RuntimeWarning, match="heads of size 80"):
        assert choose("auto", "bfloat16", 80, 1, 64) == Kernels()
