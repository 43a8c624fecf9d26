"""Simulated engines for the tiny model, and checks on a scheduler's state that use none of its own bookkeeping."""

from collections import Counter
from dataclasses import replace
from operator import attrgetter

import numpy as np

from jblend import Sampling
from jblend.config.model import ModelConfig
from jblend.config.settings import Settings
from jblend.scheduler.phase import Phase
from jblend.simulation.backend import as_computes
from jblend.simulation.cost_model import Machine
from jblend.simulation.sweep import simulated_engine
from tests import tiny

CONFIG = ModelConfig.parse(tiny.CONFIG)
MACHINE = Machine(
    name="toy", dtype="float32", flops=1e9, bandwidth=1e9, attention_flops=1e9, attention_bandwidth=1e9,
    storage_bandwidth=1e9, call_seconds=1e-4,
)  # fmt: skip


def simulated(**settings):
    """Every plan that it runs is checked, and kept in `engine.plans`."""
    engine = simulated_engine(CONFIG, MACHINE, Settings.parse(tiny.SETTINGS | settings))
    engine.plans, run = [], engine._loop.backend.run

    def checked(plan):
        check_plan(engine._loop.state, plan)
        engine.plans.append(plan)
        return run(plan)

    engine._loop.backend.run = checked
    return engine


def answer(tokens, **options):
    return Sampling(tokens, ignore_eos=True, **options)


def solo(prompt, sampling, selector=None):
    return essence(simulated(prefix_cache=False, max_batched_tokens=512).generate(prompt, sampling, selector))


def essence(done):
    """Without what the caches change."""
    usage = replace(done.usage, prefix_hit=0, computed=done.usage.computed + done.usage.prefix_hit, encoded=0)
    return (
        done.token_ids,
        done.logprobs,
        done.finish_reason,
        done.blend.recomputed,
        usage,
        done.answers,
        done.prompt_logprobs,
    )


def check_plan(state, plan):
    computes = [*as_computes(plan.decodes), *plan.computes]
    limits, whole = state.limits, [*plan.builds, *plan.placements, *plan.probes]
    assert plan.cost == sum(each.cost for each in whole) + sum(len(each.positions) for each in computes)
    assert plan.cost <= limits.max_batched_tokens or (len(whole), computes) == (1, [])
    assert sum(each.outputs for each in computes) <= limits.max_outputs
    assert not plan.sequence_ids & {*plan.preempted, *dict(plan.deferred)}
    tables = {each.id: each.kv.pages for each in state.running} | dict(plan.grown)
    tables |= {each.sequence_id: each.pages for each in plan.admitted}
    assert sum(state.open[id].num_sequence_slots for id in tables) <= limits.max_sequences
    assert len({state.open[id].request.adapter for id in tables} - {None}) <= limits.max_adapters
    owners = Counter(page for pages in tables.values() for page in pages.tolist() if page < limits.pages)
    under = lambda work, positions: work.pages.reshape(-1, limits.num_layer_groups)[
        positions // limits.page_size
    ].ravel()
    written = [under(each, each.positions) for each in (*computes, *plan.probes)]
    written += [each.pages[each.pages < limits.pages] for each in plan.builds]
    written += [under(each, np.arange(each.chunk.start, each.chunk.stop)) for each in plan.placements]
    written += [under(each, each.drift_positions) for each in plan.placements]
    for page in {page for pages in written for page in pages.tolist()}:
        assert owners[page] == 1 and page not in state.pool.prefix_index.contents


def check_state(engine):
    state, stats = engine._loop.state, engine.stats
    pool, owners = state.pool, Counter(page for each in state.running for page in each.kv.pages.tolist())
    del owners[state.limits.pages]  # it stands in for those that a window has passed
    assert sorted([*pool.free, *pool.cached, *owners]) == list(range(state.limits.pages))
    assert pool.ref_counts == [owners[page] for page in range(state.limits.pages)]
    assert (stats.pages_in_use, stats.pages_shared) == (len(owners), sum(count > 1 for count in owners.values()))
    assert set(pool.cached) <= set(pool.prefix_index.contents) == set(pool.prefix_index.pages.values())
    assert not set(pool.free) & set(pool.prefix_index.contents)
    assert state.cache.pins == Counter(key for each in state.running for key in each.blend.pinned)
    pinned = sum(state.cache[key].nbytes for key in state.cache.pins)
    assert stats.chunk_cache_bytes <= state.limits.chunk_cache_bytes + pinned
    queued = state.running + state.waiting
    assert {each.group_id for each in queued} == {each.group_id for each in state.open.values()} >= state.parent_ids
    assert len({each.id for each in queued}) == len(queued) and all(state.open[each.id] is each for each in queued)
    assert not any(len(each.kv.pages) or each.blend.pinned for each in state.waiting)
    assert stats.iterations == stats.non_empty_iterations + stats.idle_iterations + stats.stalled_iterations
    for sequence in state.open.values():
        assert sequence.phase is expected_phase(state, sequence)


def expected_phase(state, sequence):
    """Work the phase out from the queues, the pages and the tokens, and never from any sequence's `phase`."""
    request, blend, kv = sequence.request, sequence.blend, sequence.kv
    if sequence.finish_reason:
        return Phase.FINISHED
    if sequence in state.waiting:
        return Phase.WAITING
    if sequence not in state.running:
        assert not len(kv.pages)
        if sequence.group_id != sequence.id:
            assert state.open[sequence.group_id] in state.waiting + state.running
            return Phase.WAITING_FOR_PARENT
        assert any(child in state.running for child in sequence.children)
        return Phase.FORKED
    if request.encode_only:
        return Phase.ENCODING
    if blend.selected is None:
        return Phase.SELECTING
    if blend.num_placed < len(blend.round.chunks):
        return Phase.PLACING
    if len(kv.pending):
        return Phase.PREFILLING
    if sequence.beam_row is not None:
        return Phase.WAITING_FOR_BEAMS
    assert sequence.tokens.last_position >= len(request.prompt.ids) and not sequence.children
    return Phase.DECODING


def snapshot(engine):
    """All that an error must leave alone. Which unused pages are cached is left out."""
    state = engine._loop.state
    fields = attrgetter(
        "id", "finish_reason", "phase", "tokens.last_position", "blend.num_placed", "blend.num_encoded_tokens",
        "kv.num_published_pages", "kv.num_prefix_hit_tokens", "timings.ttft",
    )  # fmt: skip
    lists = attrgetter("kv.pages", "kv.pending", "blend.pinned", "tokens.logprobs", "tokens.ids")
    describe = lambda each: [*fields(each), *map(list, lists(each))]
    counts = {name: count for name, count in state.counts.items() if name != "prefix_evictions"}
    queues = [list(map(describe, queue)) for queue in (state.running, state.waiting)]
    return queues, list(state.pool.ref_counts), dict(state.cache.pins), state.cache.nbytes, state.starved, counts
