"""Make training examples: prompts as an encoder lays them out, with the answers that full prefill gives."""

from dataclasses import replace
from typing import NamedTuple
from uuid import uuid4

import numpy as np
from jaxtyping import Float

from jblend.engine import Engine, raise_first_error
from jblend.errors import JblendError
from jblend.hooks import Encoder, Method
from jblend.learn.contexts import Context
from jblend.messages.request import Chunk, Sampling
from jblend.selectors import FullPrefill
from jblend.text.prompt import TokenIds, TokenPrompt


class Target(NamedTuple):
    """One question, with full prefill's greedy answer to it."""

    prompt: TokenPrompt  # without the encoder's extra tokens
    answer: TokenIds
    logprobs: Float[np.ndarray, "answer vocabulary"]


class Example(NamedTuple):
    """Several questions over one prefix and the same chunks, which are then encoded once for all of them."""

    prefix: TokenIds
    chunks: tuple[Chunk, ...]  # as the engine would encode them: with extra tokens, and behind a preamble
    targets: list[Target]


def make_example(engine: Engine, encoder: Encoder, prompts: Context, answer_tokens: int) -> Example:
    """Have full prefill answer the prompts. Chunks and answers are cut short where the context has no room."""
    processor = engine.input_processor
    context = processor.limits.context
    extra_tokens = sum(processor.with_encoder(encoder, prompts[0].prefix).extra_tokens)
    longest = max(prompts, key=lambda prompt: len(prompt.question))
    while len(longest.chunks) > 1 and len(longest.ids) + extra_tokens * len(longest.chunks) >= context:
        longest = replace(longest, chunks=longest.chunks[:-1])
    request = processor.make_request(longest, Sampling(1), Method(encoder=encoder))  # this also checks the encoder
    room = context - len(request.prompt.ids)
    if not room:
        raise JblendError(f"a training prompt fills the whole context of {context:,} tokens; raise max_model_len")

    # Under a new salt, what the engine has cached before cannot change the rounding. So a resumed run is the same.
    salt = uuid4().hex
    prompts = [replace(prompt, chunks=longest.chunks, cache_salt=salt) for prompt in prompts]
    if processor.limits.prefix_cache:
        engine.generate(prompts[0], Sampling(1), FullPrefill())  # the questions then share the documents' pages
    return Example(longest.prefix, request.chunks, answer(engine, prompts, min(answer_tokens, room)))


def answer(engine: Engine, prompts: Context, max_tokens: int) -> list[Target]:
    """Return full prefill's greedy answers, with their log-probabilities."""
    sampling = Sampling(max_tokens)
    requests = [engine.input_processor.make_request(each, sampling, FullPrefill(), (None,)) for each in prompts]
    handles = engine.run_requests(requests)
    raise_first_error(handles)
    return [
        Target(prompt, tuple(handle.result().token_ids), handle.continuation_logprobs()[0])
        for prompt, handle in zip(prompts, handles, strict=True)
    ]
