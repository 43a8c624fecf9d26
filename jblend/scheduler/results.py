"""Turn a finished sequence into what its caller gets."""

from collections import Counter
from dataclasses import replace

from jblend.messages.completion import Answer, Blend, Completion, Usage, requested_outputs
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
    recomputed = 0 if blend.selected is None else len(blend.selected)
    reusable = 0
    if sequence.request.chunks:  # with no question, the last chunk token is computed for the first output
        reusable = len(blend.scores) if prompt.question else len(blend.scores) - 1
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
    selected = sequence.blend.selected
    return Blend(
        recomputed=[] if selected is None else selected.tolist(),
        scores=sequence.blend.scores,
        chunks=list(sequence.request.prompt.chunk_spans),
        times=dict(times),
    )


def answer(sequence: Sequence) -> Answer:
    """Return the result of one sample that has ended."""
    tokens = sequence.tokens
    details = sequence.outputs.details[: len(tokens.logprobs)]  # a row that was NaN has a detail, and no token
    optional_outputs = requested_outputs(details, sequence.request.sampling)
    return Answer(sequence.text, tokens.answer, list(tokens.logprobs), sequence.finish_reason or "", **optional_outputs)
