"""Pages that no layer can see are given back, and branches share theirs."""

from dataclasses import replace

import pytest

from jblend import JblendError
from jblend.config.settings import Settings
from jblend.simulation.sweep import simulated_engine
from tests import tiny
from tests.scheduler.world import CONFIG, MACHINE, answer, check_state, simulated


@pytest.mark.parametrize(("window", "most"), [(24, 1 + 4), ([24, None, 24], 2 * (1 + 4) + 32)])
def test_after_ten_windows_a_layer_holds_only_its_window_and_sinks(window, most):
    engine = simulated(window=window, sinks=4, pages=most)
    engine.submit(tiny.prompt(0, ()), answer(240))
    while engine.step() != "complete":
        check_state(engine)
    assert (engine.stats.completed, engine.stats.peak_pages_in_use, engine.stats.preemptions) == (1, most, 0)
    with pytest.raises(JblendError, match=f"need {most} pages"):
        simulated(window=window, sinks=4, pages=most - 1).submit(tiny.prompt(0, ()), answer(240))


def test_four_beams_on_a_long_prompt_hold_few_more_pages_than_one_sequence():
    def peak(beams):
        engine = simulated_engine(replace(CONFIG, context=4096), MACHINE, Settings())
        engine.generate(tiny.prompt(0, (199,) * 10, question=5), answer(48, beams=beams))
        return engine.stats.peak_pages_in_use

    assert peak(1) == 128 < peak(4) <= 1.1 * 128
