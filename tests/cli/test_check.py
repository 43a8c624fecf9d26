"""`jblend check` passes a sound model, and fails each fault that it looks for."""

import json
from dataclasses import replace

from jblend import Engine, ops
from jblend.backends.runner import Runner
from jblend.diagnostics import checking
from jblend.scheduler import selection
from pallas_kernels import triton
from pallas_kernels.attention import Kernels
from tests import tiny

SET = [f"--set={name}={value}" for name, value in tiny.SETTINGS.items() if name != "preamble"]


def test_a_sound_model_passes(jblend, folder):
    status, out, _ = jblend("check", folder, *SET, "--set=preamble=none")
    assert (status, [line.split()[0] for line in out.splitlines()[1:]]) == (0, ["ok", "ok", "ok"])


def test_misplaced_keys_and_a_token_left_out_fail(jblend, folder, monkeypatch):
    place, select = Runner.place, selection.select
    backwards = lambda rows: rows._replace(positions=rows.positions[::-1])
    monkeypatch.setattr(Runner, "place", lambda self, kv, rows, *rest: place(self, kv, backwards(rows), *rest))
    monkeypatch.setattr(selection, "select", lambda *given: (select(*given)[0][:-9], *select(*given)[1:]))
    status, out, _ = jblend("check", folder, *SET, "--set=preamble=none")
    assert "2 of 3 checks failed" in status and out.count("FAILED") == 2


def test_a_kernel_is_compared_on_the_models_own_numbers(folder, monkeypatch):
    engine, received = Engine.from_pretrained(folder, **tiny.SETTINGS), triton.received
    model = replace(engine.info.model, kernels=Kernels.of("triton", "float32", 16, interpret=True))
    limits = engine.input_processor.limits
    assert checking._kernel_error(model, limits, tiny.prompt(0, (9,))) < 1e-4
    monkeypatch.setattr(triton, "received", lambda *given: received(*given) * 1.01)
    assert checking._kernel_error(model, limits, tiny.prompt(0, (8,))) > 5e-3


def test_experts_that_all_but_tie_do_not_fail_a_sound_kernel(tmp_path, engine):
    experts = {"model_type": "mixtral", "architectures": None, "num_local_experts": 4, "num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps(tiny.CONFIG | experts))
    model = ops.load(tmp_path, random_weights=True)
    first, second = model.layers
    router = first.router[:1] + 1e-7 * first.router  # so rounding picks the experts
    model = replace(model, layers=(replace(first, router=router), second))
    assert checking._kernel_error(model, engine.input_processor.limits, tiny.prompt(0, (20,))) < 1e-4
