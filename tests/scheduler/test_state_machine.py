"""Random submits, cancels and faults over tiny pools. JBLEND_REQUESTS=100000 makes it a long run."""

import os
import random
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pytest

from jblend import JblendError, Prompt
from jblend.messages.plan import Decodes
from jblend.scheduler.phase import Phase
from jblend.scheduler.results import completion
from jblend.selectors import EPIC, CacheBlend, FullPrefill, Needs, ProphetKV, QCFuse
from jblend.simulation.backend import SimulatedBackend
from jblend.text.layout import Layout
from jblend.text.prompt import Found, Source
from tests.scheduler.world import answer, check_state, essence, simulated, snapshot

REQUESTS, IN_A_WORLD = int(os.environ.get("JBLEND_REQUESTS", 1200)), 40


@dataclass(frozen=True)
class Broken(ProphetKV):
    def score(self, evidence):
        raise ValueError("on purpose")


@dataclass(frozen=True)
class Both(ProphetKV):
    def needs(self):
        return Needs(attention="last", drift=True)

    def score(self, evidence):
        return evidence.attention + evidence.key_drift


class Fault(Exception):
    pass


def assert_same(done, alone):
    """Return whether the prefix cache gave it a blended round, whose selection it then does not report."""
    hit = done.usage.prefix_hit
    shared = [position for position in alone.blend.recomputed if position < hit]
    reused = (
        sum(stop - start for start, stop in alone.blend.chunks if stop <= hit) if alone.usage.reused or shared else 0
    )
    usage = alone.usage
    usage = replace(
        usage,
        reused=usage.reused - reused + len(shared),
        recomputed=usage.recomputed - len(shared),
        computed=usage.computed + reused,
    )
    blend = replace(alone.blend, recomputed=alone.blend.recomputed[len(shared) :])
    assert essence(done) == essence(replace(alone, usage=usage, blend=blend))
    return reused > 0


class World:
    def __init__(self, seed, seen):
        self.dice, self.seen = (dice := random.Random(seed)), seen
        page_size = dice.choice([1, 2, 4, 8])
        groups, window = dice.choice([(1, None), (1, None), (1, 1), (1, 6), (3, [5, None, 5]), (3, [2, 9, 20])])
        model = {"window": window, "sinks": dice.choice([0, 3]), "max_adapters": 2}
        self.engine = simulated(
            **model,
            page_size=page_size,
            pages=dice.randint(24, 90) * groups // page_size,
            max_sequences=dice.randint(1, 8),
            max_batched_tokens=dice.choice([1, 3, 7, 16, 64]),
            chunk_cache_bytes=dice.choice([0, 30_000, 10**9]),
            policy=dice.choice(["decode_first", "mixed"]),
            prefix_cache=dice.random() < 0.8,
        )
        step = self.engine._loop.step

        def checked_step():
            """Also for the steps inside `add_documents` and `score`."""
            status = step()
            check_state(self.engine)
            seen.update({sequence.phase for sequence in self.engine._loop.state.open.values()})
            return status

        self.engine._loop.step = checked_step
        self.roomy = simulated(prefix_cache=False, max_batched_tokens=512, **model)
        self.parts = [self.ids(0, 14) for _ in range(6)]
        self.open = []
        self.rounds = [(dice.choices(self.parts, k=dice.randint(0, 2)), self.ids(0, 3)) for _ in range(2)]
        self.usual_selectors = [dice.choice([ProphetKV, QCFuse, EPIC, CacheBlend, Both])(0.4) for _ in range(2)]

    def conversation(self):
        """Its turns are drawn from so few that one is often the start of another."""
        ids, chunks, ends = [], [], []
        for documents, gap in self.dice.choices(self.rounds, k=self.dice.randint(1, 3)):
            for document in documents:
                ids += gap
                chunks.append(Found(len(ids), len(ids) + len(document[:8]), Source(tuple(document[:8]))))
                ids += document[:8]
            ids += [3, 4]
            ends.append(len(ids))
        return replace(Layout(tuple(ids), tuple(chunks), "").token_prompt(), round_ends=tuple(ends))

    def ids(self, least, most):
        """So few different tokens that prompts share pages by chance too."""
        return [self.dice.randint(3, 4) for _ in range(self.dice.randint(least, most))]

    def submit(self):
        dice, limits = self.dice, self.engine._loop.state.limits
        chunks = dice.choices(self.parts, k=dice.randint(0, 3))
        prompt = Prompt.from_ids(
            dice.choice(self.parts[:3]), chunks, self.ids(0, 6), cache_salt=dice.choice(["", "", "a"])
        )
        ratio = dice.choice([0, 0.2, 0.6, 1])
        selector = dice.choice(
            [
                FullPrefill(),
                FullPrefill(),
                Broken(0.5),
                *(kind(ratio) for kind in (ProphetKV, QCFuse, CacheBlend, Both)),
            ]
        )
        if dice.random() < 0.35:
            prompt = self.conversation()
            selector = dice.choice([selector, *self.usual_selectors, *self.usual_selectors])
        options = {"temperature": dice.randint(0, 1), "seed": dice.randrange(99)}
        branches = min(dice.choice([1, 1, 1, 2, 4]), limits.max_sequences)
        options = dice.choice([options | {"n": branches}, {"beams": branches}]) if branches > 1 else options
        told = isinstance(selector, FullPrefill) and dice.random() < 0.3
        work = prompt, answer(dice.randint(1, 24), prompt_logprobs=told, **options), selector
        try:
            self.open.append((self.engine.submit(*work, arrival=self.engine.now + dice.uniform(-0.01, 0.01)), work))
        except JblendError:
            slots = len(prompt.ids) - 1 + (work[1].max_tokens + 2 * limits.page_size * (branches > 1)) * branches
            assert not prompt.ids or slots > limits.pages // limits.num_layer_groups * limits.page_size
            self.seen["refused"] += 1
            return False
        fits = len(prompt.ids) + work[1].max_tokens - 1 <= limits.slots_in(limits.pages)  # scoring frees no pages
        if (
            dice.random() < 0.12 and fits and branches == 1 and not told and not isinstance(selector, Broken)
        ):  # these step the others too
            self.engine.add_documents(chunks, selector)
            forced = self.ids(1, work[1].max_tokens)
            assert (self.engine.score(prompt, forced, selector) == self.roomy.score(prompt, forced, selector)).all()
            self.answer_and_score(work, tuple(forced))
        return True

    def answer_and_score(self, work, forced):
        """One request that goes back over its prompt's KV equals three of their own."""
        engine, (prompt, _, selector) = self.engine, work
        (ended,) = engine._loop.run_to_completion(
            [engine.input_processor.make_request(*work, (forced, None))], engine.now
        )
        assert_same(completion(ended), self.roomy.generate(*work))
        for ids, parts in zip((forced, ended.tokens.answer), ended.scoring.distributions, strict=True):
            assert (np.concatenate(parts) == self.roomy.score(prompt, ids, selector)).all()

    def fault(self):
        """The back end does some of the plan, leaves rubbish in every page that it was given, and fails."""
        self.engine._loop.cancel([])  # those that have ended leave before the iteration starts
        backend, dice, before = self.engine._loop.backend, self.dice, snapshot(self.engine)
        run = backend.run

        def failing(plan):
            try:
                SimulatedBackend.run(
                    backend, dice.choice([plan, replace(plan, decodes=Decodes(), computes=(), probes=())])
                )
            finally:
                backend.ledger.erase(list(plan.allocated))
            raise dice.choice([Fault, KeyboardInterrupt])

        backend.run = failing
        try:
            self.engine.step()
        except (Fault, KeyboardInterrupt):
            assert snapshot(self.engine) == before
            self.seen["faults"] += 1
        backend.run = run

    def settle(self):
        check_state(self.engine)
        self.engine.plans.clear()
        for handle, work in [each for each in self.open if each[0].completion]:
            self.open.remove((handle, work))
            done = handle.completion
            self.seen[done.finish_reason] += 1
            if done.finish_reason == "length":
                self.seen["shared rounds"] += assert_same(done, self.roomy.generate(*work))
            else:
                assert done.finish_reason == "cancelled" or isinstance(work[2], Broken)

    def live(self):
        dice, submitted, stalls = self.dice, 0, 0
        for _ in range(400 * IN_A_WORLD):
            if (roll := dice.random()) < 0.1 and submitted < IN_A_WORLD:
                submitted += self.submit()
            elif 0.1 < roll < 0.105 and self.open:
                self.engine.cancel(dice.choice(self.open)[0])
            elif roll > 0.95:
                self.fault()
            else:
                status = self.engine.step()
                stalls = stalls + 1 if status == "stalled" else 0
                assert stalls < 2
                if status == "complete" and submitted == IN_A_WORLD:
                    break
            self.settle()
        self.settle()
        assert not self.open, "a hang"
        stats = self.engine.stats
        assert stats.pages_in_use == 0 and not self.engine._loop.state.cache.pins
        self.seen.update({name: getattr(stats, name) for name in WATCHED})


WATCHED = (
    "preemptions", "prefix_hits", "prefix_evictions", "peak_pages_shared", "chunk_evictions", "stalled_iterations",
    "idle_iterations", "deferred_sequence_budget", "deferred_token_budget", "deferred_kv_capacity",
)  # fmt: skip


@pytest.mark.parametrize("half", [0, 1])
def test_no_page_leaks_nobody_hangs_and_every_answer_is_that_of_a_solo_run(half):
    seen = Counter()
    for seed in range(half, REQUESTS // IN_A_WORLD, 2):
        World(seed, seen).live()
    print(dict(seen))
    assert all(seen[name] for name in (*WATCHED, "faults", "refused", "length", "cancelled", "error", "shared rounds"))
    assert all(seen[phase] for phase in Phase if phase is not Phase.FINISHED)  # those leave within the step
