"""A fault at each point of an iteration, and a cancel at each step."""

import itertools
import os
import signal
import sys
from dataclasses import dataclass

import pytest

from jblend import JblendError
from jblend.engine import in_order
from jblend.errors import EngineDeadError
from jblend.scheduler import loop, planner
from jblend.selectors import FullPrefill, ProphetKV, QCFuse, Selector
from tests import tiny
from tests.scheduler.world import answer, check_state, essence, simulated, snapshot, solo

METHODS = (FullPrefill(), QCFuse(0.3), ProphetKV(0.2), FullPrefill())
WORK = [(tiny.prompt(n % 2, (9, 14), 17, 3 + n), answer(14), each) for n, each in enumerate(METHODS)]
WANT = [solo(*each) for each in WORK]


def busy():
    """It will evict, share, preempt and stall."""
    engine = simulated(pages=13)
    engine.generate(tiny.prompt(9, (), 0, 80), answer(1))
    return engine, [engine.submit(*each) for each in WORK]


def finish(engine, handles):
    check_state(engine)
    engine.run()
    assert [essence(each.completion) for each in handles] == WANT


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("point", ["plan", "run", "run_selector"])
def test_an_error_before_the_commit_leaves_all_as_it_was_but_for_evictions(point, error, monkeypatch):
    (engine, handles), faults = busy(), 0
    owner = {"plan": planner, "run": engine._loop.backend, "run_selector": loop}[point]
    real = getattr(owner, point)

    def failing(*arguments):
        real(*arguments)
        raise error

    while engine._loop.state.open:
        pool, plan = engine._loop.state.pool, planner.plan(engine._loop.state, engine.now)
        before, cached = snapshot(engine), list(pool.cached)
        if point != "run_selector" or plan.probes:
            with monkeypatch.context() as patch, pytest.raises(error):
                patch.setattr(owner, point, failing)
                engine.step()
            faults += 1
            assert snapshot(engine) == before
            assert list(pool.cached) == [page for page in cached if point == "plan" or page not in plan.evicted]
        check_state(engine)
        engine.step()
    finish(engine, handles)
    assert faults >= 2 and engine.stats.preemptions and engine.stats.prefix_evictions and engine.stats.prefix_hits


def test_ctrl_c_at_any_line_leaves_the_engine_usable():
    """A real signal, at every 7th line that the package runs, each time until the engine has got one step further."""
    (engine, handles), interrupts = busy(), 0

    def step_with_a_signal(line):
        lines = itertools.count()

        def tracer(frame, event, _):
            if not any(part in frame.f_code.co_filename for part in ("jblend/scheduler", "jblend/store", "interrupts")):
                return None
            if event == "line" and next(lines) == line:
                os.kill(os.getpid(), signal.SIGINT)
            return tracer

        sys.settrace(tracer)
        try:
            engine.step()
        finally:
            sys.settrace(None)

    while engine._loop.state.open:
        done = engine.stats.iterations
        for line in itertools.count(done % 7, 7):
            try:
                step_with_a_signal(line)
            except KeyboardInterrupt:
                interrupts += 1
            check_state(engine)
            if engine.stats.iterations > done:
                break
    finish(engine, handles)
    assert interrupts > 500 and signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_ctrl_c_anywhere_in_a_commit_waits_for_its_end(monkeypatch):
    (engine, handles), real = busy(), loop.commit
    monkeypatch.setattr(loop, "commit", lambda *given: (os.kill(os.getpid(), signal.SIGINT), real(*given))[1])
    while engine._loop.state.open:
        done = engine.stats.iterations
        with pytest.raises(KeyboardInterrupt):
            engine.step()
        assert engine.stats.iterations == done + 1
    finish(engine, handles)


@pytest.mark.parametrize("point", ["run", "commit"])
def test_a_lost_buffer_or_a_broken_commit_fails_the_engine_for_every_caller(point, monkeypatch):
    engine, handles = busy()
    stream = engine.stream(*WORK[0])
    engine.step()

    def failing(*_):
        raise (EngineDeadError if point == "run" else MemoryError)("the cause")

    monkeypatch.setattr(engine._loop.backend if point == "run" else loop, point, failing)
    calls = [engine.step, engine.run, engine.warmup, lambda: next(stream), lambda: engine.submit(*WORK[0])]
    calls += [
        lambda: engine.generate(*WORK[0]),
        lambda: engine.score(WORK[0][0], [1]),
        lambda: engine.add_documents([[1]]),
    ]
    for call in calls:
        with pytest.raises(JblendError, match="the engine has failed, so make a new one: the cause"):
            call()
        monkeypatch.undo()
    engine.cancel(handles[0])
    assert all(each.completion.finish_reason == "error" and "the cause" in each.completion.error for each in handles)
    assert (engine.stats.failed, engine.stats.pages_in_use) == (4, 0)


def test_a_selector_that_steps_the_engine_fails_alone():
    engine, handles = busy()

    @dataclass(frozen=True)
    class Meddler(ProphetKV):
        def score(self, evidence):
            engine.step()

    meddler = engine.submit(WORK[0][0], answer(1), Meddler(0.5))
    finish(engine, handles)
    assert "in the middle of a step" in meddler.completion.error


@pytest.mark.parametrize("victim", range(4))
def test_cancel_at_every_step_then_churn_and_ask_again_equals_a_fresh_engine(victim):
    for steps in itertools.count():
        engine, handles = busy()
        for _ in range(steps):
            engine.step()
        if handles[victim].completion:
            break
        engine.cancel(handles[victim])
        engine.cancel(handles[victim])
        handles[victim] = engine.submit(*WORK[victim])
        finish(engine, handles)
        engine.generate(tiny.prompt(7, (), 0, 40), answer(1))
        assert essence(engine.generate(*WORK[victim])) == WANT[victim] and engine.stats.cancelled == 1
    assert steps > 14


@pytest.mark.parametrize("base", [Selector, ProphetKV])
def test_a_selector_fails_alone_and_in_its_place_with_or_without_a_probe_whatever_it_raises(base):
    class Odd(Exception):
        __len__, __str__ = lambda self: 0, lambda self: self.missing

    class Broken(base):
        def score(self, evidence):
            raise Odd

    engine = simulated()
    for selector in (None, Broken(0.5), None):
        engine.submit(WORK[0][0], answer(2), selector)
    assert [done.finish_reason for done in engine.run()] == ["length", "error", "length"]
    with pytest.raises(JblendError, match=r"the selector Broken failed: .*Odd"):
        engine.generate(WORK[0][0], answer(2), Broken(0.5))
    assert (engine.run(), engine.stats.failed) == ([], 2)


def test_results_that_wait_behind_a_long_answer_survive_ctrl_c():
    engine, got = simulated(), []
    run = engine._loop.backend.run
    engine._loop.backend.run = lambda plan: run(plan) if len(engine.plans) < 20 else signal.raise_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        for tokens, _ in in_order(engine, ((n, engine.submit(WORK[0][0], answer(n))) for n in (1, 99, 2, 3))):
            got.append(tokens)
    assert got == [1, 2, 3]


def test_cancelling_what_ended_on_another_engine_touches_nobody_here():
    (engine, handles), (other, ended) = busy(), busy()
    other.run()
    engine.step()
    engine.cancel(ended[0])
    finish(engine, handles)
