"""Choose the sizes that the user left open, for this model on this device."""

from jblend.config import Limits, Settings
from jblend.model import loading
from jblend.model.pool import bytes_per_token
from jblend.model.weights import Model
from jblend.plan import LONGEST_DIGEST_PIECE

GIB = 2**30


def choose_limits(model: Model, settings: Settings, preamble: int, instruction: int) -> Limits:
    """`preamble` and `instruction` are lengths: encoding and the digest pass need scratch pages for them."""
    config, per_token, cpu = model.config, bytes_per_token(model), loading.on_cpu()
    page_size = loading.page_size(settings)
    max_sequences = settings.max_sequences or (16 if cpu else 64)
    max_batched_tokens = settings.max_batched_tokens or min(512 if cpu else 4096, config.context)
    scratch = min(max(preamble, LONGEST_DIGEST_PIECE + instruction), config.context)
    if cpu:  # room for one whole context if 4 GiB allow it
        pool_bytes, cache_bytes = min(max(config.context * per_token, GIB // 2), 4 * GIB), 2 * GIB
    else:  # what a step's activations, a probe's queries and the logits leave, in equal halves
        per_row = (
            16 * config.intermediate + 3 * config.layers * config.heads * config.head_dim * model.norm.dtype.itemsize
        )
        working = GIB + max_batched_tokens * per_row + 32 * max_sequences * config.vocabulary + scratch * per_token
        spare = max(loading.free_memory() - working, 0) * 9 // 10
        pool_bytes = settings.pages * page_size * per_token if settings.pages else spare // 2
        cache_bytes = max(spare - pool_bytes, 0)
    pages_for = lambda tokens: -(-tokens // page_size)
    return Limits(
        context=config.context,
        pages=settings.pages
        or max(1, min(pages_for(pool_bytes // per_token), max_sequences * pages_for(config.context))),
        scratch_pages=pages_for(scratch),
        page_size=page_size,
        max_sequences=max_sequences,
        max_batched_tokens=max_batched_tokens,
        chunk_cache_bytes=cache_bytes if settings.chunk_cache_bytes is None else settings.chunk_cache_bytes,
    )
