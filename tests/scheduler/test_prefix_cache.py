"""What the prefix cache shares, what it must not, and what it evicts; and that the ledger would notice a mistake."""

from dataclasses import replace

import numpy as np
import pytest

from jblend import Prompt
from jblend.scheduler.prefix import PageHashes
from jblend.scheduler.sequence import Sequence
from jblend.selectors import FullPrefill, ProphetKV
from jblend.simulation.backend import SimulatedBackend
from jblend.simulation.ledger import WrongRead
from tests import tiny
from tests.scheduler.world import answer, check_state, essence, simulated, solo

FULL, ONE = FullPrefill(), answer(1)


def hit(engine, ids, **options):
    return engine.generate(Prompt.from_ids([], [], ids, **options), ONE).usage.prefix_hit


def test_whole_pages_are_hits_but_the_last_token_is_always_computed():
    engine = simulated()
    assert [hit(engine, range(size)) for size in (24, 24, 25, 23, 8)] == [0, 16, 24, 16, 0]
    stats = engine.stats
    assert (stats.prefix_lookups, stats.prefix_hits, stats.prefix_hit_rate) == (4, 3, 0.75)
    assert (stats.prefix_matched_tokens, stats.prefix_verifications, stats.prefill_tokens) == (56, 7, 104 - 56)
    off = simulated(prefix_cache=False)
    assert [hit(off, range(24)), hit(off, range(24)), off.stats.pages_cached, off.stats.prefix_lookups] == [0] * 4


def test_a_page_is_a_hit_only_behind_the_same_pages():
    engine, (a, b, c, d) = simulated(), ([token] * 8 for token in range(4))
    assert [hit(engine, [*one, *two, 9]) for one, two in ((a, b), (c, d), (a, d), (b, a))] == [0, 0, 8, 0]


def test_an_answer_is_cached_for_the_next_turn():
    engine = simulated()
    done = engine.generate(Prompt.from_ids([], [], range(5)), answer(20))
    assert hit(engine, [*range(5), *done.token_ids, 1]) == 24


def test_a_salt_separates_pages_and_chunks():
    engine = simulated()
    engine.add_documents(tiny.prompt(0, prefix=17).chunks, cache_salt="b")
    found = [engine.generate(tiny.prompt(0, prefix=17, cache_salt=salt), ONE).usage for salt in ("a", "", "b", "a")]
    assert [(usage.prefix_hit, usage.encoded) for usage in found] == [(0, 72), (0, 72), (0, 0), (16, 0)]


def test_tokens_are_verified_so_a_colliding_hash_is_a_miss(monkeypatch):
    monkeypatch.setattr(PageHashes, "key", lambda self, index: bytes([index]))
    engine = simulated()
    assert [hit(engine, ids) for ids in ([1] * 17, [2] * 17, [1] * 8 + [2] * 9)] == [0, 0, 8]
    assert engine.stats.prefix_verifications == 1 + 2


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    engine, a, b = simulated(pages=6), [1] * 17, [2] * 17
    assert [hit(engine, ids) for ids in (a, b, a, [3] * 17)] == [0, 0, 16, 0]
    plan, (first, second) = engine.plans[-1], engine.plans[1].admitted[0].pages[:2]
    assert plan.evicted == (second,) and second in plan.allocated and engine.stats.prefix_evictions == 1
    assert hit(engine, b) == 8 and engine.plans[-1].admitted[0].pages[0] == first


def test_running_requests_share_pages_and_each_outlives_the_other():
    engine, prompt = simulated(), tiny.prompt(0, (), 0, 25)
    first = engine.submit(prompt, answer(9))
    engine.step()
    second = engine.submit(prompt, answer(9))
    engine.step()
    assert (engine.stats.pages_shared, engine.stats.pages_in_use) == (3, 5)
    engine.cancel(first)
    check_state(engine)
    engine.run()
    assert essence(second.completion) == solo(prompt, answer(9)) and engine.stats.peak_pages_shared == 3


@pytest.mark.parametrize("order", [(FULL, ProphetKV(0.3), FULL), (ProphetKV(0.3), ProphetKV(0.3), FULL)])
def test_a_blend_neither_offers_nor_takes_pages_past_its_prefix(order):
    engine, prompt = simulated(), tiny.prompt(0, prefix=20)
    done = [engine.generate(prompt, answer(9), selector) for selector in order]
    assert [each.usage.prefix_hit for each in done] == [0, 16, 96 if order[0] is FULL else 16]
    assert list(map(essence, done)) == [solo(prompt, answer(9), selector) for selector in order]


def test_the_ledger_catches_a_blended_page_in_the_prefix_cache(monkeypatch):
    engine, prompt = simulated(), tiny.prompt(0)
    del engine._loop.backend.run  # the tests' own check of each plan would object first
    monkeypatch.setattr(Sequence, "num_shareable_tokens", property(lambda self: self.tokens.last_position))
    engine.generate(prompt, ONE)
    with pytest.raises(WrongRead, match=r"request 1 read position 5 .* a token of request 0"):
        engine.generate(prompt, ONE, FULL)


@pytest.mark.parametrize("mistake", ["another's page", "swapped pages", "no placement"])
def test_the_ledger_catches_a_wrong_page_table_and_missing_work(mistake):
    engine = simulated(max_batched_tokens=128)
    backend = engine._loop.backend

    def run(plan):
        if mistake == "no placement":
            plan = replace(plan, placements=())
        elif len(plan.decodes.sequence_ids) == 2:
            other, mine = map(np.array, plan.decodes.pages)
            mine[:2] = other[:2] if mistake == "another's page" else mine[1::-1]
            plan = replace(plan, decodes=plan.decodes._replace(pages=(other, mine)))
        return SimulatedBackend.run(backend, plan)

    backend.run = run
    with pytest.raises(WrongRead):
        engine.generate([tiny.prompt(seed, (20,)) for seed in (0, 1)], answer(9))
