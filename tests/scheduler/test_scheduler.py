"""The scheduler's invariants, over a back end that only notes what it is asked."""

from collections import defaultdict

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jblend import Sampling
from jblend.config import Limits, ModelConfig
from jblend.intake import Intake
from jblend.plan import Result
from jblend.scheduler.loop import Scheduler
from jblend.scheduler.sequence import Sequence
from jblend.selectors import FullPrefill, ProphetKV, QCFuse
from tests import tiny

REQUESTS = st.tuples(
    st.builds(
        tiny.prompt, st.integers(0, 3), st.lists(st.integers(0, 12), max_size=3), st.integers(1, 9), st.integers(0, 9)
    ),
    st.builds(Sampling, st.integers(1, 4)),
    st.sampled_from([FullPrefill(), ProphetKV(0), ProphetKV(0.4), QCFuse(1)]),
)


@given(
    st.lists(REQUESTS, min_size=1, max_size=8), st.integers(1, 20), st.integers(1, 4), st.sampled_from([0, 24, 10**6])
)
def test_every_request_ends_with_its_positions_computed_once_in_order_and_no_page_lost(requests, budget, places, cache):
    limits = Limits(320, 15, 2, 4, places, budget, cache)
    intake, scheduler = Intake(ModelConfig.parse(tiny.CONFIG), limits, None, b"", (), (), (0,)), Scheduler(limits)
    sequences = [Sequence(id, intake.request(*each), 0, None, frozenset()) for id, each in enumerate(requests)]
    for sequence in sequences:
        scheduler.submit(sequence)
    computed = defaultdict(list)
    while scheduler.running or scheduler.waiting:
        plan = scheduler.plan()
        assert repr(plan) == repr(scheduler.plan())
        assert plan.builds or plan.computes or plan.probes
        assert sum(len(each.positions) for each in plan.computes) <= budget
        for each in plan.computes:
            computed[each.request] += each.positions.tolist()
        result = Result(
            built={each.key: np.zeros(1) for each in plan.builds},
            tokens={each.request: (5, -1.0) for each in plan.computes if each.outputs},
            attention={each.request: np.cos(np.arange(320)) for each in plan.probes},
            seconds=defaultdict(float),
        )
        scheduler.commit(plan, result, 1)
        assert sorted(scheduler.free + [page for each in scheduler.running.values() for page in each.pages]) == list(
            range(15)
        )
        assert len(scheduler.running) <= places and scheduler.cache.nbytes <= cache
    for sequence, (prompt, sampling, _) in zip(sequences, requests, strict=True):
        positions, usage = computed[sequence.id], sequence.completion().usage
        assert positions == sorted(set(positions)) and len(prompt.ids) - 1 in positions
        assert len(positions) == usage.computed + usage.recomputed + sampling.max_tokens - 1
