"""Turn a finished sequence into what its caller gets."""

from collections import Counter
from dataclasses import replace

import numpy as np
from jaxtyping import Int

from jblend.messages.completion import Answer, Blend, Completion, Usage, requested_outputs
from jblend.scheduler.kv_state import EMPTY
from jblend.scheduler.sequence import Sequence


def completion(sequence: Sequence) -> Completion:
    """Return the result of a request that has ended."""
    assert sequence.finish_reason is not None
    sampling = sequence.request.sampling
    outputs = sequence.outputs
    if sequence.beam_search:
        answers = sequence.beam_search.answers(sequence.finish_reason)
    else:
        answers = [answer(sample) for sample in sequence.children or [sequence]]
    wants_prompt_top = sampling.prompt_logprobs and sampling.top_logprobs
    return Completion(
        **vars(replace(answers[0], finish_reason=sequence.finish_reason)),
        ttft=sequence.timings.ttft,
        usage=replace(usage(sequence), completion_tokens=sum(len(each.token_ids) for each in answers)),
        blend=_blend(sequence),
        error=sequence.error,
        answers=answers,
        prompt_logprobs=list(outputs.prompt_logprobs) if sampling.prompt_logprobs else None,
        prompt_top_logprobs=list(outputs.prompt_top_logprobs) if wants_prompt_top else None,
    )


def usage(sequence: Sequence) -> Usage:
    """Return a request's token counts so far. They leave out the tokens of beams, which the search holds."""
    prompt = sequence.request.prompt
    blend = sequence.blend
    prefix_hit = sequence.kv.num_prefix_hit_tokens or 0
    recomputed = len(_recomputed(sequence))
    # The prompt's last token is computed for the first output, even if it is a chunk's.
    positions = prompt.chunk_positions if sequence.request.chunks else EMPTY
    reusable = int(positions.searchsorted(len(prompt.ids) - 1) - positions.searchsorted(prefix_hit))
    return Usage(
        prompt_tokens=len(prompt.ids),
        prefix_hit=prefix_hit,
        reused=reusable - recomputed,
        recomputed=recomputed,
        computed=len(prompt.ids) - reusable - prefix_hit,
        encoded=blend.num_encoded_tokens,
        completion_tokens=sum(len(sample.tokens.logprobs) for sample in sequence.children or [sequence]),
    )


def _blend(sequence: Sequence) -> Blend:
    """Return the selection and the timings. A group's children run side by side, so only the first is timed."""
    times: Counter[str] = Counter()
    for member in (sequence, *sequence.children[:1]):
        times.update(member.timings.by_kind())
    return Blend(
        recomputed=_recomputed(sequence).tolist(),
        scores=sequence.blend.scores,
        chunks=list(sequence.request.prompt.chunk_spans),
        times=dict(times),
    )


def _recomputed(sequence: Sequence) -> Int[np.ndarray, " recomputed"]:
    """Return the selected positions, but for those of the rounds that the prefix cache gave."""
    positions = np.concatenate([EMPTY, *(each for each in sequence.blend.selections if each is not None)])
    return positions[positions >= (sequence.kv.num_prefix_hit_tokens or 0)]


def answer(sequence: Sequence) -> Answer:
    """Return the result of one sample that has ended."""
    tokens = sequence.tokens
    details = sequence.outputs.details[: len(tokens.logprobs)]  # a row that was NaN has a detail, and no token
    optional_outputs = requested_outputs(details, sequence.request.sampling)
    text = sequence.text  # reading it finds the calls
    reason = sequence.finish_reason or ""
    return Answer(text, tokens.answer, list(tokens.logprobs), reason, tool_calls=tokens.tool_calls, **optional_outputs)
