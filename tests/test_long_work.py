"""A long document or question is split across iterations, so that running answers go on, and changes no result."""

import numpy as np
import pytest

from jblend import JblendError, Prompt, Sampling, selectors
from tests import tiny

BUDGET = tiny.SETTINGS["max_batched_tokens"]
LONG, QCFUSE = tiny.prompt(1, chunks=(150, 40), question=70), selectors.QCFuse(0.2)
FEW = Sampling(3, ignore_eos=True)


@pytest.fixture(scope="module")
def alone(new_engine):
    return new_engine().generate(LONG, FEW, QCFUSE)


def assert_same(done, want):
    assert (done.token_ids, done.blend.recomputed) == (want.token_ids, want.blend.recomputed)
    np.testing.assert_allclose(done.logprobs, want.logprobs, atol=1e-4)


def test_a_running_answer_waits_for_one_budget_at_most_and_the_kv_is_the_same_to_the_bit(new_engine, alone):
    engine, quiet = new_engine(trace=1000), new_engine()
    stream = engine.submit(Prompt.from_ids((), (), [5]), Sampling(150, ignore_eos=True))
    engine.step()
    cold = engine.submit(LONG, FEW, QCFUSE)
    other = engine.submit(tiny.prompt(2, chunks=(70, 9)), FEW, QCFUSE)
    while not (cold.finished and other.finished):
        engine.step()
    assert not stream.finished
    waited = 0
    for record in engine.trace:
        decoded = any(work["request"] == stream.id for work in record["plan"]["work"])
        waited = 0 if decoded else waited + record["plan"]["cost"]
        assert max(waited, record["plan"]["cost"]) <= BUDGET
    assert_same(cold.completion, alone)
    assert cold.completion.usage.encoded == 190
    engine.cancel(stream)
    no_recompute = selectors.Random(0)
    np.testing.assert_array_equal(*(each.inspect(LONG, no_recompute).kv.values for each in (engine, quiet)))


def test_every_iteration_may_fail_after_it_ran_and_be_repeated(new_engine, alone, monkeypatch):
    engine = new_engine()
    run, plans = engine._loop.backend.run, []

    def failing_every_other_time(plan):
        result = run(plan)
        plans.append(plan)
        if len(plans) % 2:
            raise JblendError("the device failed")
        return result

    monkeypatch.setattr(engine._loop.backend, "run", failing_every_other_time)
    handles = [engine.submit(prompt, FEW, QCFUSE) for prompt in (LONG, tiny.prompt(2, chunks=(9, 9)))]
    while not all(handle.finished for handle in handles):
        with pytest.raises(JblendError, match="the device failed"):
            engine.step()
        engine.step()
    assert_same(handles[0].completion, alone)


@pytest.mark.parametrize("steps", [1, 4, 8])
def test_a_request_that_shares_a_half_built_chunk_outlives_its_builder(new_engine, alone, steps):
    engine = new_engine()
    builder, waiter = (engine.submit(LONG, FEW, QCFUSE) for _ in range(2))
    for _ in range(steps):
        engine.step()
    assert engine._loop.state.unfinished_build.sequence_id == builder.id
    engine.cancel(builder)
    engine.run()
    assert_same(waiter.completion, alone)
