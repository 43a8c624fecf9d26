"""Apply a plan and its result to the state. No user's code and no device runs here, so it does not fail halfway."""

import numpy as np

from jblend.messages.plan import Compute, Plan, PlanResult
from jblend.scheduler import groups
from jblend.scheduler.selection import Selection, apply_selection
from jblend.scheduler.sequence import Sequence
from jblend.scheduler.state import State, UnfinishedBuild


def prepare(state: State, plan: Plan) -> None:
    """Evict cached pages before the back end can overwrite them. This is the only change before the commit."""
    state.pool.evict(plan.evicted)
    state.counts["prefix_evictions"] += len(plan.evicted)


def commit(
    state: State, plan: Plan, result: PlanResult, selections: dict[int, Selection], now: float
) -> list[Sequence]:
    """Advance every sequence of the plan, and return the requests that ended. `selections` go by sequence id."""
    _commit_pages(state, plan)
    _commit_chunks(state, plan, result)
    _commit_placements(state, plan, result)
    for id, detail in result.details.items():
        state.open[id].add_detail(detail)
    _commit_decodes(state, plan, result)
    for compute in plan.computes:
        _commit_compute(state, compute, result, now)
    for probe in plan.probes:
        sequence = state.open[probe.sequence_id]
        sequence.timings.add("probe", result.seconds["probe"])
        if not probe.is_last:
            sequence.blend.note_probed(len(probe.positions), result.attention[sequence.id])
        state.counts["probed_tokens"] += len(probe.positions)
    for id, selection in selections.items():
        apply_selection(state.open[id], selection)
    if state.limits.has_windows:
        for id in sorted(plan.sequence_ids):
            _publish_full_pages(state, state.open[id])  # while it has them: its last placement makes many final at once
            state.free_pages_behind_windows(state.open[id])
    finished_parents = groups.advance_groups(state, plan)
    _count_iteration(state, plan)

    finished = [sequence for sequence in state.running if sequence.finish_reason] + finished_parents
    preempted = [state.open[id] for id in plan.preempted]
    for sequence in finished + preempted:
        state.release(sequence)
    state.starved = plan.starved
    return [sequence for sequence in finished if not sequence.is_child]


def _commit_pages(state: State, plan: Plan) -> None:
    """Hand out the plan's pages, and move the admitted requests to the running queue."""
    limits = state.limits
    counts = state.counts
    state.pool.allocate(plan.allocated)
    state.pool.release([source for source, _ in plan.copies])
    for id, pages in plan.grown:
        state.open[id].kv.set_pages(pages, limits.slots_in(len(pages)))
    for id, pages, num_matched, num_verified, _ in plan.admitted:
        sequence = state.open[id]
        num_hit_tokens = limits.slots_in(num_matched)
        state.move(sequence, state.running)
        state.pool.share(pages[:num_matched].tolist())
        sequence.kv.set_pages(pages, limits.slots_in(len(pages)))
        sequence.kv.note_prefix_hit(num_matched, num_hit_tokens)
        sequence.admit(num_hit_tokens)
        if limits.prefix_cache and sequence.num_hittable_tokens >= limits.page_size:
            counts["prefix_lookups"] += 1
        if num_matched:
            counts["prefix_hits"] += 1
        counts["prefix_matched_tokens"] += num_hit_tokens
        counts["prefix_verifications"] += num_verified
    state.note_peaks(peak_pages_in_use=state.pool.num_in_use, peak_pages_shared=state.pool.num_shared)


def _commit_chunks(state: State, plan: Plan, result: PlanResult) -> None:
    """Pin the plan's entries, which puts the built and the loaded ones into the chunk cache."""
    counts = state.counts
    built_by = {(build.sequence_id, build.key) for build in plan.builds}
    for id, key in plan.pinned:
        sequence = state.open[id]
        request = sequence.request
        blend = sequence.blend
        if key in request.chunk_keys and (id, key) not in built_by and blend.loaded.get(key) is None:
            counts["chunk_hits"] += 1
        entry = result.built.get(key, blend.find(state.cache, key))
        assert entry is not None
        blend.pin(state.cache, key, entry)
        if request.encode_only and len(blend.pinned) == len(request.keys):
            sequence.finish("length")
    for build in plan.builds:
        if not build.is_last:
            outputs = tuple(result.unfinished_outputs)
            state.unfinished_build = UnfinishedBuild(build.sequence_id, build.key, build.pages, outputs)
        elif not build.is_digest:
            state.open[build.sequence_id].blend.note_encoded(build.chunk)
            counts["encoded_tokens"] += len(build.chunk.ids)
            counts["chunk_misses"] += 1
    if state.unfinished_build and state.unfinished_build.key in state.cache:  # it has ended, or a store had the entry
        state.unfinished_build = None
    for id, kind in {(build.sequence_id, "digest" if build.is_digest else "encode") for build in plan.builds}:
        state.open[id].timings.add(kind, result.seconds[kind])


def _commit_placements(state: State, plan: Plan, result: PlanResult) -> None:
    """Record the placed chunks, and unpin those of each sequence that has placed them all."""
    for placement in plan.placements:
        state.open[placement.sequence_id].blend.note_placed(placement.is_final)
        state.counts["placed_tokens"] += len(placement.chunk.rows)
    for id in dict.fromkeys(placement.sequence_id for placement in plan.placements):
        sequence = state.open[id]
        sequence.timings.add("place", result.seconds["place"])
        if id in result.drift:
            sequence.timings.add("drift", result.seconds["drift"])
            sequence.blend.note_drift(result.drift[id])
        if sequence.blend.all_placed:
            sequence.blend.unpin_all(state.cache)
            sequence.note_all_placed()
    state.cache.trim()


def _commit_decodes(state: State, plan: Plan, result: PlanResult) -> None:
    """Append each decode's token. This runs for every token, so it makes no call for a sequence in mid-page."""
    sequences = list(map(state.open.__getitem__, plan.decodes.sequence_ids))
    Sequence.append_sampled(sequences, result.decoded, result.seconds.get("step", 0))
    page_size = state.limits.page_size
    for sequence in sequences:
        if sequence.tokens.last_position % page_size == 0:
            _publish_full_pages(state, sequence)
    state.counts["decode_tokens"] += len(sequences)


def _commit_compute(state: State, compute: Compute, result: PlanResult, now: float) -> None:
    """Record one piece of a chunked prefill, and take the outputs of its last rows."""
    sequence = state.open[compute.sequence_id]
    _count_compute(state, sequence, compute, result.seconds["step"])
    sequence.note_computed(len(compute.positions))
    prompt_rows = result.prompt_logprobs.get(sequence.id, [])
    sequence.add_prompt_logprobs(prompt_rows)
    if compute.outputs > len(prompt_rows):
        sequence.timings.note_first_token(now - sequence.arrival)
        if compute.scoring:
            sequence.add_scored_rows(np.stack(result.distributions[sequence.id]))
        elif not sequence.error:
            sequence.start_decoding(result.tokens[sequence.id])
    _publish_full_pages(state, sequence)


def _count_compute(state: State, sequence: Sequence, compute: Compute, seconds: float) -> None:
    selected = sequence.blend.selected
    if sequence.timings.ttft is not None:  # it is catching up after a preemption, or scoring
        sequence.timings.add("decode", seconds)
    elif sequence.request.chunks and selected is not None:
        sequence.timings.add("recompute", seconds)
    else:
        sequence.timings.add("prefill", seconds)
    num_recomputed = 0
    if selected is not None:
        start, stop = selected.searchsorted((compute.positions[0], compute.positions[-1] + 1))
        num_recomputed = int(stop - start)
    state.counts["recomputed_tokens"] += num_recomputed
    state.counts["prefill_tokens"] += len(compute.positions) - num_recomputed


def _publish_full_pages(state: State, sequence: Sequence) -> None:
    """Offer the prefix cache the sequence's pages that are now full and final."""
    limits = state.limits
    if not limits.prefix_cache or sequence.error:
        return
    num_tokens = min(sequence.num_shareable_tokens, sequence.num_final_tokens)
    sequence.kv.publish(state.pool.prefix_index, num_tokens // limits.page_size * limits.num_layer_groups)


def _count_iteration(state: State, plan: Plan) -> None:
    counts = state.counts
    batch_size = len(plan.sequence_ids)
    counts["iterations"] += 1
    counts["stalled_iterations" if plan.stalled else "non_empty_iterations"] += 1
    if batch_size:
        counts["batches"] += 1
    counts["batched_sequences"] += batch_size
    counts["batched_tokens"] += plan.cost
    state.note_peaks(largest_batch=batch_size, largest_batch_tokens=plan.cost)
    for _, reason in plan.deferred:
        counts[f"deferred_{reason}"] += 1
    counts["allocation_failures"] += plan.allocation_failures
