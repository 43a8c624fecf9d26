"""Arrivals, budgets, policies and fairness, on the simulated back end."""

from dataclasses import FrozenInstanceError

import numpy as np
import pytest

from jblend import Prompt
from jblend.scheduler import planner
from jblend.selectors import FullPrefill, ProphetKV, QCFuse
from tests import tiny
from tests.scheduler.world import answer, essence, simulated, snapshot, solo

FULL = FullPrefill()


def plain(seed, tokens):
    return tiny.prompt(seed, (), 0, tokens)


def rows(plan):
    return dict.fromkeys(plan.decodes.sequence_ids, 1) | {
        each.sequence_id: len(each.positions) for each in plan.computes
    }


def test_with_nothing_runnable_a_step_moves_to_the_next_arrival():
    engine = simulated()
    late, early = (engine.submit(plain(0, 4), answer(1), arrival=time) for time in (9, 5))
    assert (engine.step(), engine.now, engine.stats.idle_iterations) == ("progressed", 5, 1)
    assert engine.step() == "progressed" and late.completion is None
    assert early.completion.ttft == pytest.approx(engine.now - 5)
    assert [engine.step() for _ in range(3)] == ["progressed", "progressed", "complete"]
    assert (engine.stats.iterations, engine.stats.non_empty_iterations) == (4, 2) and 9 < engine.now < 9.1


def test_one_step_mixes_decode_prefill_and_blends_and_requests_come_and_go():
    engine = simulated(max_batched_tokens=128, max_sequences=5)
    engine.add_documents(tiny.prompt(1).chunks)
    engine.submit(plain(0, 4), answer(9))
    engine.submit(tiny.prompt(1), answer(1), ProphetKV(0.5))
    engine.step()
    engine.submit(plain(2, 10), answer(3))
    engine.submit(tiny.prompt(1), answer(3), ProphetKV(0))
    engine.submit(tiny.prompt(1), answer(3))
    engine.step()
    assert list(rows(engine.plans[-1]).values()) == [1, 5 + 36 + 7, 10, 5 + 7]
    engine.step()
    assert list(rows(engine.plans[-1]).values()) == [1, 1, 1, 5 + 10 + 7]


@pytest.mark.parametrize(("policy", "want"), [("decode_first", {1: 1, 0: 15}), ("mixed", {0: 16})])
def test_the_policy_says_whether_a_later_decode_goes_before_an_earlier_prefill(policy, want):
    engine = simulated(policy=policy, max_batched_tokens=16)
    engine.submit(tiny.prompt(0, (10,), 40, 4), answer(2))  # it encodes first, which leaves room for the other
    engine.submit(plain(1, 3), answer(9))
    engine.step()
    engine.submit(plain(2, 3), answer(1))
    engine.step()
    plan = engine.plans[-1]
    assert rows(plan) == {id: count - (id == 0) for id, count in want.items()}  # one token pays for the placement
    assert dict(plan.deferred) == {2: "token_budget"} | ({1: "token_budget"} if policy == "mixed" else {})


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"max_sequences": 1}, "sequence_budget"),
        ({"max_batched_tokens": 20}, "token_budget"),
        ({"pages": 5}, "kv_capacity"),
    ],
)
def test_the_first_that_cannot_start_has_its_reason_and_those_behind_it_are_counted(settings, reason):
    engine = simulated(**settings)
    for seed in range(7):
        engine.submit(plain(seed, 20), answer(3), arrival=0 if seed < 6 else 99)
    engine.step()
    assert (engine.plans[0].deferred, engine.plans[0].queued) == (((1, reason),), 4)
    stats = vars(engine.stats)
    assert {name: count for name, count in stats.items() if "deferred" in name and count} == {f"deferred_{reason}": 1}
    assert stats["allocation_failures"] == (reason == "kv_capacity")


@pytest.mark.parametrize("policy", ["decode_first", "mixed"])
def test_work_over_the_budget_gets_a_step_of_its_own_and_decodes_get_the_next(policy):
    engine = simulated(policy=policy, max_batched_tokens=16)
    engine.submit(plain(0, 3), answer(100))
    engine.step()
    big = engine.submit(tiny.prompt(1, (40, 40, 16), 0, 30), answer(1), QCFuse(0.2))
    while big.completion is None:
        engine.step()
    decoded = "".join("d" if 0 in rows(plan) else "-" for plan in engine.plans)
    assert "-" in decoded and "--" not in decoded and max(plan.cost for plan in engine.plans) == 16


def test_a_large_request_is_not_starved_by_a_stream_of_small_ones():
    engine, large = simulated(pages=12), None
    for seed in range(60):
        engine.submit(plain(seed, 6), answer(4))
        if seed == 9:
            large = engine.submit(plain(99, 90), answer(6))
        engine.step()
        assert seed < 30 or large.completion


def test_a_lone_long_prefill_is_split_with_its_remainder_first():
    engine = simulated()
    engine.generate(plain(0, 70), answer(1))
    assert [rows(plan)[0] for plan in engine.plans] == [6, 32, 32]


@pytest.mark.parametrize("cache", [0, 10**9])
def test_sixty_requests_for_one_cold_chunk_encode_it_once(cache):
    engine = simulated(chunk_cache_bytes=cache, max_sequences=4 if cache else 60, pages=400, max_batched_tokens=64)
    done = engine.generate([Prompt.from_ids([], [range(20)], [number]) for number in range(60)], answer(2))
    assert [each.usage.encoded for each in done] == [20] + [0] * 59
    assert (engine.stats.chunk_misses, engine.stats.chunk_hits, engine.stats.encoded_tokens) == (1, 59, 20)


def test_a_thousand_orders_of_thirty_chunks_store_nothing_new():
    engine, chunks = simulated(max_batched_tokens=512), tiny.prompt(0, [3] * 30).chunks
    engine.add_documents(chunks)
    before, orders = engine.stats.chunk_cache_bytes, np.random.default_rng(0)
    engine.generate([Prompt.from_ids([], orders.permutation(chunks), [5]) for _ in range(1000)], answer(1))
    assert (engine.stats.chunk_cache_bytes, engine.stats.chunk_misses, engine.stats.pages_cached) == (before, 30, 0)


def test_a_preemption_frees_the_latest_arrival_and_a_step_that_only_preempts_is_stalled():
    engine, work = simulated(pages=4, prefix_cache=False), [(plain(seed, 16), answer(12), FULL) for seed in (0, 1)]
    for each in work:
        engine.submit(*each)
    assert [engine.step() for _ in range(3)] == ["progressed", "stalled", "progressed"]
    assert (engine.plans[1].preempted, engine.plans[1].deferred) == ((1,), ((0, "kv_capacity"),))
    assert [essence(done) for done in engine.run()] == [solo(*each) for each in work]
    assert (engine.stats.preemptions, engine.stats.stalled_iterations) == (1, 1)


def test_a_preempted_blend_replays_its_selection_without_a_second_probe():
    engine = simulated(pages=14)
    engine.add_documents(tiny.prompt(1).chunks, QCFuse(0.3))
    engine.submit(plain(0, 16), answer(80))
    engine.submit(tiny.prompt(1), answer(20), QCFuse(0.3))
    assert essence(engine.run()[1]) == solo(tiny.prompt(1), answer(20), QCFuse(0.3))
    stats = engine.stats
    assert (stats.preemptions, stats.placed_tokens, stats.recomputed_tokens, stats.probed_tokens) == (1, 144, 42, 7)


def test_planning_changes_nothing_and_a_plan_cannot_be_changed():
    engine = simulated(pages=16)
    for seed in range(5):
        engine.submit(tiny.prompt(seed, (9, 20), 10), answer(30))
    while engine._loop.state.open:
        before, plans = snapshot(engine), [planner.plan(engine._loop.state, engine.now) for _ in range(2)]
        assert repr(plans[0]) == repr(plans[1]) and snapshot(engine) == before
        engine.step()
    for plan in engine.plans:
        with pytest.raises(FrozenInstanceError):
            plan.cost = 0
        assert not any(array.flags.writeable for array in (*plan.decodes.tokens, *plan.decodes.pages))
        for each in (*plan.admitted, *plan.builds, *plan.placements, *plan.computes, *plan.probes):
            arrays = [getattr(each, name) for name in ("pages", "positions", "tokens") if hasattr(each, name)]
            assert not any(array.flags.writeable for array in arrays)


def test_the_statistics_of_a_small_run_are_those_counted_by_hand():
    engine = simulated(max_batched_tokens=64)
    engine.submit(tiny.prompt(0, (20,), 2, 3), answer(3), ProphetKV(0.25))
    engine.submit(plain(1, 9), answer(4))
    engine.step()  # encode 20; prefill 9
    now = engine.stats
    assert (now.running, now.pages_in_use, now.tokens_held, now.fragmented_tokens) == (2, 4 + 2, 25 + 10, 7 + 6)
    engine.run()  # decode, place, probe 5; decode, recompute 10; decode twice; decode
    stats = engine.stats
    assert (stats.iterations, stats.mean_batch, stats.largest_batch, stats.largest_batch_tokens) == (5, 9 / 5, 2, 29)
    assert (stats.prefill_tokens, stats.recomputed_tokens, stats.decode_tokens) == (9 + 5, 5, 3 + 2)
    assert (stats.encoded_tokens, stats.placed_tokens, stats.probed_tokens) == (20, 20, 5)
    assert (stats.completed, stats.peak_pages_in_use, stats.pages_cached, stats.pages_free) == (2, 6, 1, 79)
    assert (stats.padding_tokens, stats.padding_waste) == (12 + 7 + 11 + 5, 35 / (32 + 16 + 1 + 16 + 16 + 2 + 1))
