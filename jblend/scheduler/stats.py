"""The engine's statistics."""

from collections import Counter
from dataclasses import dataclass

from jblend.scheduler.state import State


@dataclass(frozen=True, kw_only=True)
class Stats:
    """What `engine.stats` returns: counters since the engine was made, and its state now.

    Attributes:
        iterations: The sum of `non_empty_iterations`, `idle_iterations` (which waited for an arrival or for the
            store) and `stalled_iterations` (which only preempted).
        mean_batch, largest_batch: Sequences in an iteration that ran work.
        mean_batch_tokens, largest_batch_tokens: The token budget that such an iteration spent.
        prefill_tokens, recomputed_tokens, decode_tokens: Rows of the step. A replay counts under the first two.
        encoded_tokens, placed_tokens, probed_tokens: The rest of the work of blending.
        running, waiting: Requests now. Each running sample or beam counts.
        completed, cancelled, failed, preemptions: Requests so far.
        deferred_sequence_budget, deferred_token_budget, deferred_kv_capacity, deferred_adapter_slots: One for each
            request that an iteration put off for that reason.
        adapter_loads: Times that a LoRA adapter went into a slot.
        pages_free, pages_in_use, pages_cached: These add up to the pool. Cached pages have no owner.
        pages_shared: Pages in use that have several owners.
        peak_pages_in_use, peak_pages_cached, peak_pages_shared: The most that there have been.
        tokens_held, fragmented_tokens: Slots of pages in use that belong to a token, and that do not.
        allocation_failures: Times that a request found too few pages.
        prefix_lookups: Starts and resumptions that could have reused a page.
        prefix_hits, prefix_hit_rate, prefix_matched_tokens: Those that did, their share, and the tokens reused.
        prefix_verifications, prefix_evictions: Cached pages whose tokens were compared, and that were given up.
        chunk_hits, chunk_misses, chunk_evictions, chunk_cache_bytes: The chunk cache on the device. Bytes are in use.
        host_hits, host_evictions, host_cache_bytes: The same for host memory.
        store_hits, store_misses, store_timeouts: Chunks asked of the store. A timeout is also a miss.
        store_errors: Reads that failed, or met a damaged or newer file.
        store_writes, store_written_bytes, store_write_errors, store_evictions: By this engine.
        padding_tokens, padding_waste: Rows added to fill buckets, and their share of all rows through the model.
        compiles, executable_hits, executable_evictions: The cache of compiled executables.
    """

    iterations: int = 0
    non_empty_iterations: int = 0
    idle_iterations: int = 0
    stalled_iterations: int = 0
    mean_batch: float
    largest_batch: int = 0
    mean_batch_tokens: float
    largest_batch_tokens: int = 0

    prefill_tokens: int = 0
    recomputed_tokens: int = 0
    decode_tokens: int = 0
    encoded_tokens: int = 0
    placed_tokens: int = 0
    probed_tokens: int = 0

    running: int
    waiting: int
    completed: int = 0
    cancelled: int = 0
    failed: int = 0
    preemptions: int = 0
    deferred_sequence_budget: int = 0
    deferred_token_budget: int = 0
    deferred_kv_capacity: int = 0
    deferred_adapter_slots: int = 0
    adapter_loads: int = 0

    pages_free: int
    pages_in_use: int
    pages_cached: int
    pages_shared: int
    peak_pages_in_use: int = 0
    peak_pages_cached: int = 0
    peak_pages_shared: int = 0
    tokens_held: int
    fragmented_tokens: int
    allocation_failures: int = 0

    prefix_lookups: int = 0
    prefix_hits: int = 0
    prefix_hit_rate: float
    prefix_matched_tokens: int = 0
    prefix_verifications: int = 0
    prefix_evictions: int = 0

    chunk_hits: int = 0
    chunk_misses: int = 0
    chunk_evictions: int
    chunk_cache_bytes: int
    host_hits: int = 0
    host_evictions: int = 0
    host_cache_bytes: int = 0
    store_hits: int = 0
    store_misses: int = 0
    store_timeouts: int = 0
    store_errors: int = 0
    store_writes: int = 0
    store_written_bytes: int = 0
    store_write_errors: int = 0
    store_evictions: int = 0

    padding_tokens: int = 0
    padding_waste: float
    compiles: int = 0
    executable_hits: int = 0
    executable_evictions: int = 0


def stats(state: State, backend: Counter[str]) -> Stats:
    """Join the scheduler's counts and state with `backend`, the counts of the back end and the tiers."""
    counts = state.counts + backend
    pool = state.pool
    # These serve only the ratios, and are no fields of `Stats`.
    batches = counts.pop("batches", 0)
    batched_sequences = counts.pop("batched_sequences", 0)
    batched_tokens = counts.pop("batched_tokens", 0)
    bucket_tokens = counts.pop("bucket_tokens", 0)
    empty_slots = sum(max(sequence.kv.num_slots - sequence.num_kv_tokens, 0) for sequence in state.running)
    fragmented_tokens = empty_slots * state.limits.num_layer_groups
    return Stats(
        **counts,
        mean_batch=_ratio(batched_sequences, batches),
        mean_batch_tokens=_ratio(batched_tokens, batches),
        prefix_hit_rate=_ratio(counts["prefix_hits"], counts["prefix_lookups"]),
        padding_waste=_ratio(counts["padding_tokens"], bucket_tokens),
        running=len(state.running),
        waiting=len(state.waiting),
        pages_free=len(pool.free),
        pages_in_use=pool.num_in_use,
        pages_cached=len(pool.cached),
        pages_shared=pool.num_shared,
        tokens_held=pool.num_in_use * state.limits.page_size - fragmented_tokens,
        fragmented_tokens=fragmented_tokens,
        chunk_evictions=state.cache.evictions,
        chunk_cache_bytes=state.cache.nbytes,
    )


def _ratio(part: int, whole: int) -> float:
    return part / whole if whole else 0.0
