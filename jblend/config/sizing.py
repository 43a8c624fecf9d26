"""Choose the sizes that the user left open, for this model on this device."""

import logging

from jblend.config.limits import LONGEST_DIGEST_PIECE, Limits
from jblend.config.model import ModelConfig
from jblend.config.settings import Settings

log = logging.getLogger(__name__)
GIB = 2**30


def choose_limits(
    config: ModelConfig, itemsize: int, free: int | None, settings: Settings, preamble: int, instruction: int
) -> Limits:
    """`free` is the bytes that the weights leave on a card, and None on a CPU.

    `preamble` and `instruction` are lengths: encoding and the digest pass need scratch pages for them.
    """
    cpu, context = free is None, settings.max_model_len or config.context
    per_token = config.kv_numbers * (4 if cpu else itemsize)  # a CPU's pool is float32
    page_size, max_sequences = settings.page_size_on(cpu), settings.max_sequences or (16 if cpu else 64)
    batched = settings.max_batched_tokens or min(512 if cpu else 4096, config.context)
    scratch = min(max(preamble, LONGEST_DIGEST_PIECE + instruction), config.context)
    if free is None:  # room for one whole context if 4 GiB allow it
        pool_bytes, cache_bytes = min(max(context * per_token, GIB // 2), 4 * GIB), 2 * GIB
    else:  # what a step's activations, a probe's queries and the logits leave, in equal halves
        per_row = 16 * config.intermediate + 3 * config.layers * config.heads * config.head_dim * itemsize
        while not settings.max_batched_tokens and batched > 256 and batched * per_row > free // 4:
            batched //= 2
        working = GIB // 2 + batched * per_row + 32 * max_sequences * config.vocabulary + scratch * per_token
        spare = max(free - working, 0) * 9 // 10
        rest = spare // 2 if settings.chunk_cache_bytes is None else max(spare - settings.chunk_cache_bytes, spare // 8)
        pool_bytes = settings.pages * page_size * per_token // len(config.groups) if settings.pages else rest
        cache_bytes = max(spare - pool_bytes, 0)
        if spare // 2 < per_token * min(context, 8192):
            log.warning(
                "the weights leave room for the KV of only %d tokens, between the pool and the chunk cache; JAX takes "
                "75%% of the card unless XLA_PYTHON_CLIENT_MEM_FRACTION is set, as to 0.95",
                spare // per_token,
            )
    windows = tuple(config.windows[layers[0]] for layers in config.groups)
    pages_for = lambda tokens: -(-tokens // page_size) * len(windows)
    useful = max_sequences * pages_for(context)
    return Limits(
        context=context,
        model_context=config.context,
        cpu=cpu,
        pages=settings.pages or max(pages_for(1), min(pages_for(pool_bytes // per_token), useful)),
        scratch_pages=pages_for(scratch + page_size),  # a chunk's first page may hold what comes before it
        page_size=page_size,
        max_sequences=max_sequences,
        max_batched_tokens=batched,
        chunk_cache_bytes=cache_bytes if settings.chunk_cache_bytes is None else settings.chunk_cache_bytes,
        policy=settings.policy,
        prefix_cache=settings.prefix_cache,
        tiered=bool(settings.store or settings.host_cache_bytes),
        max_adapters=settings.max_adapters,
        windows=windows,
    )
