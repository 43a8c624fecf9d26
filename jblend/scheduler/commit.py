"""Apply a plan and its result to the state. No user's code and no device runs here, so it does not fail halfway."""

import numpy as np

from jblend.messages.plan import Compute, Plan, PlanResult
from jblend.scheduler import branching
from jblend.scheduler.selection import Choice, choose
from jblend.scheduler.sequence import Sequence
from jblend.scheduler.state import State


def prepare(state: State, plan: Plan) -> None:
    """The only change before the commit: cached pages are forgotten before the back end can overwrite them."""
    state.pool.evict(plan.evicted)
    state.counts["prefix_evictions"] += len(plan.evicted)


def commit(state: State, plan: Plan, result: PlanResult, choices: dict[int, Choice], now: float) -> list[Sequence]:
    """`choices` has what the selectors made of the plan's evidence. Returns the requests that ended."""
    _take_pages(state, plan)
    _keep_chunks(state, plan, result)
    for id, detail in result.details.items():
        state.open[id].note(detail)
    _decode(state, plan, result)
    for compute in plan.computes:
        _prefill(state, state.open[compute.request], compute, result, now)
    for probe in plan.probes:
        state.open[probe.request].times["probe"] += result.seconds["probe"]
        state.counts["probed_tokens"] += len(probe.positions)
    for id, choice in choices.items():
        sequence = state.open[id]
        choose(sequence, choice)
        sequence.pending = sequence.pending_from(sequence.span[0] - len(sequence.pending))
    for id in sorted(plan.requests) if state.limits.slides else ():
        state.slide(state.open[id])
    trunks = branching.trunks_of(state, plan)
    for trunk in trunks:
        branching.settle(state, trunk)
    _count(state, plan)
    ended = [each for each in state.running if each.finish_reason and not each.rewind()]
    ended += [each for each in trunks if each.finish_reason and each.queue is None]
    for sequence in (*ended, *(state.open[id] for id in plan.preempted)):
        state.release(sequence)
    state.starved = plan.starved
    return [each for each in ended if each.group_id == each.id]


def _take_pages(state: State, plan: Plan) -> None:
    limits, counts = state.limits, state.counts
    state.pool.allocate(plan.allocated)
    state.pool.release([source for source, _ in plan.copies])
    for id, pages in plan.grown:
        state.open[id].pages, state.open[id].room = pages, limits.slots_in(len(pages))
    for id, pages, matched, verified in plan.admitted:
        sequence, hit = state.open[id], limits.slots_in(matched)
        state.move(sequence, state.running)
        state.pool.share(pages[:matched].tolist())
        sequence.pages, sequence.room, sequence.published = pages, limits.slots_in(len(pages)), matched
        sequence.pending = sequence.pending_from(hit)
        if sequence.prefix_hit is None:
            sequence.prefix_hit = hit
        counts["prefix_lookups"] += limits.prefix_cache and sequence.exact >= limits.page_size
        counts["prefix_hits"] += matched > 0
        counts["prefix_matched_tokens"] += hit
        counts["prefix_verifications"] += verified
    state.note_peaks(peak_pages_in_use=state.pool.in_use, peak_pages_shared=state.pool.shared)


def _keep_chunks(state: State, plan: Plan, result: PlanResult) -> None:
    cache, counts = state.cache, state.counts
    builders = {(build.request, build.key) for build in plan.builds}
    for id, key in plan.pinned:
        sequence = state.open[id]
        entry, loaded = result.built.get(key, sequence.entry(cache, key)), sequence.fetched.pop(key, None) is not None
        assert entry is not None
        cache.pin(key, entry)
        sequence.pins[key] = None
        counts["chunk_hits"] += (id, key) not in builders and key in sequence.request.chunk_keys and not loaded
    for build in plan.builds:
        if not build.is_digest:
            state.open[build.request].encoded += len(build.chunk.ids)
            counts["encoded_tokens"] += len(build.chunk.ids)
            counts["chunk_misses"] += 1
    for id, phase in {(build.request, "digest" if build.is_digest else "encode") for build in plan.builds}:
        state.open[id].times[phase] += result.seconds[phase]
    for placement in plan.placements:
        sequence = state.open[placement.request]
        sequence.placed += placement.final
        sequence.shown += sequence.selected is None
        counts["placed_tokens"] += len(placement.chunk.ids)
    for id in dict.fromkeys(placement.request for placement in plan.placements):
        sequence = state.open[id]
        sequence.times["place"] += result.seconds["place"]
        if id in result.drift:
            sequence.times["drift"] += result.seconds["drift"]
            sequence.drift += result.drift[id] if sequence.selected is None else []
        if sequence.placed == len(sequence.request.chunks):
            state.unpin(sequence)
    for id, _ in plan.pinned:
        request = state.open[id].request
        if request.encode_only and len(state.open[id].pins) == len(request.keys):
            state.open[id].finish_reason = "length"
    cache.trim()


def _decode(state: State, plan: Plan, result: PlanResult) -> None:
    sequences, page_size = list(map(state.open.__getitem__, plan.decodes.requests)), state.limits.page_size
    Sequence.append(sequences, result.decoded, result.seconds.get("step", 0))
    for sequence in [each for each in sequences if each.frontier % page_size == 0 and not each.request.chunks]:
        _publish(state, sequence)
    state.counts["decode_tokens"] += len(sequences)


def _prefill(state: State, sequence: Sequence, compute: Compute, result: PlanResult, now: float) -> None:
    count, recomputed = len(compute.positions), 0
    if sequence.ttft is not None:  # it is catching up after a pause
        sequence.decode_seconds += result.seconds["step"]
    else:
        blends = sequence.request.chunks and sequence.selected is not None
        sequence.times["recompute" if blends else "prefill"] += result.seconds["step"]
    if sequence.selected is not None:
        first, last = sequence.selected.searchsorted((compute.positions[0], compute.positions[-1] + 1))
        recomputed = int(last - first)
    state.counts["recomputed_tokens"] += recomputed
    state.counts["prefill_tokens"] += count - recomputed
    sequence.pending = sequence.pending[count:]
    given = result.given.get(sequence.id, [])
    sequence.append_given(given)
    if compute.outputs > len(given):
        if sequence.ttft is None:
            sequence.ttft = now - sequence.arrival
        if compute.scoring:
            sequence.append_scores(np.stack(result.distributions[sequence.id]))
        elif not sequence.error:
            sequence.decoding = True
            Sequence.append([sequence], [result.tokens[sequence.id]], 0)
    _publish(state, sequence)


def _publish(state: State, sequence: Sequence) -> None:
    """Offer the prefix cache the pages that are now full, final and exact."""
    if state.limits.prefix_cache and not sequence.error:
        done = min(sequence.exact, int(sequence.pending[0])) if len(sequence.pending) else sequence.exact
        while sequence.published < done // state.limits.page_size * state.limits.groups:
            state.pool.index.publish(int(sequence.pages[sequence.published]), sequence.chain, sequence.published)
            sequence.published += 1


def _count(state: State, plan: Plan) -> None:
    counts, batch = state.counts, len(plan.requests)
    counts["iterations"] += 1
    counts["stalled_iterations" if plan.stalled else "non_empty_iterations"] += 1
    counts["batches"] += batch > 0
    counts["batched_sequences"] += batch
    counts["batched_tokens"] += plan.cost
    state.note_peaks(largest_batch=batch, largest_batch_tokens=plan.cost)
    for _, reason in plan.deferred:
        counts[f"deferred_{reason}"] += 1
    counts["allocation_failures"] += plan.allocation_failures
