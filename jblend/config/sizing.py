"""Choose the sizes that the user left open, for this model on this device."""

import logging

from jblend.config.limits import Limits, pages_per_group
from jblend.config.model import ModelConfig
from jblend.config.settings import Settings

log = logging.getLogger(__name__)
GIB = 2**30
USUAL_CONTEXT = 8192  # in tokens; a card with no room for a prompt of this length gets a warning
ROOM_FOR_A_PREAMBLE = 2048  # in tokens; an encoder may ask for another preamble than the engine's, of up to so many


def choose_limits(
    config: ModelConfig, itemsize: int, free: int | None, settings: Settings, preamble: int, instruction: int
) -> Limits:
    """Choose the batch sizes, and share memory between the KV pool and the chunk cache.

    `itemsize` is the bytes of one weight. `free` is the bytes that the weights leave on a card, and None on a CPU.
    `preamble` and `instruction` are lengths in tokens: encoding and the digest pass need scratch pages for them.
    """
    cpu = free is None
    context = settings.max_model_len or config.context
    page_size = settings.page_size_on(cpu)
    max_sequences = settings.max_sequences or (16 if cpu else 64)
    batched_tokens = settings.max_batched_tokens or min(512 if cpu else 4096, config.context)
    scratch_tokens = min(max(preamble, ROOM_FOR_A_PREAMBLE + instruction), config.context)
    token_kv_bytes = config.kv_numbers * (4 if cpu else itemsize)  # a CPU's pool is float32

    if free is None:
        pool_bytes = min(max(context * token_kv_bytes, GIB // 2), 4 * GIB)  # one whole context, if 4 GiB allow it
        cache_bytes = 2 * GIB
    else:
        # Set aside a step's activations, a probe's queries, the logits and the scratch pages, and a tenth of the rest.
        row_bytes = _mlp_row_bytes(config) + 3 * config.layers * config.heads * config.head_dim * itemsize
        while not settings.max_batched_tokens and batched_tokens > 256 and batched_tokens * row_bytes > free // 4:
            batched_tokens //= 2
        logits_bytes = 32 * max_sequences * config.vocabulary
        working_bytes = GIB // 2 + batched_tokens * row_bytes + logits_bytes + scratch_tokens * token_kv_bytes
        spare_bytes = max(free - working_bytes, 0) * 9 // 10

        # The pool and the cache get half each. If the user has sized one, the other gets the rest.
        if settings.pages:
            pool_bytes = settings.pages * page_size * token_kv_bytes // len(config.groups)
        elif settings.chunk_cache_bytes is not None:
            pool_bytes = max(spare_bytes - settings.chunk_cache_bytes, spare_bytes // 8)
        else:
            pool_bytes = spare_bytes // 2
        cache_bytes = max(spare_bytes - pool_bytes, 0)
        if spare_bytes // 2 < token_kv_bytes * min(context, USUAL_CONTEXT):
            log.warning(
                "the weights leave room for the KV of only %d tokens, between the pool and the chunk cache; JAX takes "
                "75%% of the card unless XLA_PYTHON_CLIENT_MEM_FRACTION is set, as to 0.95",
                spare_bytes // token_kv_bytes,
            )

    def pages_for(tokens: int) -> int:
        return pages_per_group(tokens, page_size) * len(config.groups)

    affordable_pages = pages_for(pool_bytes // token_kv_bytes)
    usable_pages = max_sequences * pages_for(context)
    return Limits(
        context=context,
        model_context=config.context,
        cpu=cpu,
        pages=settings.pages or max(pages_for(1), min(affordable_pages, usable_pages)),
        scratch_pages=pages_for(scratch_tokens + page_size),  # a chunk's first page may hold what comes before it
        page_size=page_size,
        max_sequences=max_sequences,
        max_batched_tokens=batched_tokens,
        chunk_cache_bytes=cache_bytes if settings.chunk_cache_bytes is None else settings.chunk_cache_bytes,
        policy=settings.policy,
        prefix_cache=settings.prefix_cache,
        tiered=bool(settings.store or settings.host_cache_bytes),
        max_adapters=settings.max_adapters,
        windows=tuple(config.windows[layers[0]] for layers in config.groups),
        instruction_tokens=instruction,
    )


def _mlp_row_bytes(config: ModelConfig) -> int:
    """Return the bytes that one row needs in the MLP. Each of its experts has activations and an output of its own."""
    if config.experts:
        return 16 * config.experts.active * (config.intermediate + config.hidden)
    return 16 * config.intermediate
