"""Cut a request into rounds, and give each the key under which later turns can share its blended pages."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from jblend.errors import JblendError
from jblend.hooks.contents import contents_hash
from jblend.host.hashing import ids_to_bytes, tagged_hash
from jblend.messages.request import Request, Round


def with_rounds(request: Request) -> Request:
    """Return the request with its `rounds`. Only those of a conversation get keys: no other prompt has a next turn."""
    rounds = tuple(_rounds(request))
    if request.chunks and request.prompt.round_ends:
        method = _method_hash(request)
        begins = (0, *(each.end for each in rounds))
        rounds = tuple(
            replace(each, key=_key(request, each, begin, method) if method and each.question else None)
            for each, begin in zip(rounds, begins, strict=False)
        )
    return replace(request, rounds=rounds)


def _rounds(request: Request) -> Iterator[Round]:
    """Yield a round for each end that closes some chunks, and then one for the rest of the prompt."""
    prompt = request.prompt
    spans = prompt.chunk_spans
    size = len(prompt.ids)
    ends = sorted(end for end in prompt.round_ends if end < size) if request.chunks else []
    number = first_chunk = first_token = previous_end = 0
    for end in [*ends, size]:
        stop_chunk = first_chunk
        while stop_chunk < len(spans) and (spans[stop_chunk][0] < end or end == size):
            stop_chunk += 1
        own_spans = spans[first_chunk:stop_chunk]
        num_tokens = sum(stop - start for start, stop in own_spans)
        if end < size and (not num_tokens or own_spans[-1][1] >= end):  # it needs chunks, and text to select them by
            continue
        yield Round(
            number=number,
            chunks=tuple(chunk for chunk in request.chunks if first_chunk <= chunk.index < stop_chunk),
            spans=own_spans or ((previous_end, previous_end),),
            tokens=slice(first_token, first_token + num_tokens),
            question=prompt.question_positions if end == size else range(own_spans[-1][1], end),
            end=end,
        )
        number += 1
        first_chunk = stop_chunk
        first_token += num_tokens
        previous_end = end


def _method_hash(request: Request) -> bytes | None:
    """Hash what selects and edits the chunks' KV. Returns None for a selector that cannot be hashed."""
    try:
        selector = contents_hash(request.selector)
    except JblendError:
        return None
    return tagged_hash(
        selector=selector,
        transforms=b"".join(edit.transform._fingerprint for edit in request.edits),
        probe=repr((request.probed_layers, request.takes_max, request.attention_exponent)).encode(),
        head_weights=b"" if request.head_weights is None else request.head_weights.tobytes(),
    )


def _key(request: Request, round: Round, begin: int, method: bytes) -> bytes:
    """Hash all that a round's blended KV depends on, but for what stands before it, which the pages' chain has.

    A transform's features may depend on the whole prompt. They are hashed too, so such a round is a miss.
    """
    per_token = [request.staleness, request.is_extra, *(edit.features for edit in request.edits)]
    chunks = [(each.start, each.rows, each.index, each.key, each.digest_size, each.digest_key) for each in round.chunks]
    return tagged_hash(
        method=method,
        ids=ids_to_bytes(request.prompt.ids[begin : round.end]),
        layout=repr((begin, round.spans, round.question, chunks)).encode(),
        per_token=b"".join(np.asarray(array)[round.tokens].tobytes() for array in per_token if array is not None),
    )
