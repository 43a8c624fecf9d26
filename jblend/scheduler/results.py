"""What a caller gets of a sequence that has ended."""

from collections import Counter
from dataclasses import replace

from jblend.errors import JblendError
from jblend.messages.completion import Answer, Blend, Completion, Usage, requested_outputs
from jblend.scheduler.sequence import Sequence


def completion(sequence: Sequence) -> Completion:
    assert sequence.finish_reason is not None
    prompt, sampling = sequence.request.prompt, sequence.request.sampling
    recomputed = [] if sequence.selected is None else sequence.selected.tolist()
    if sequence.search:
        answers = sequence.search.answers(sequence.finish_reason)
    else:
        answers = list(map(_answer, sequence.branches or [sequence]))
    times: Counter[str] = Counter()
    for each in (sequence, *sequence.branches[:1]):
        times.update(each.times | ({"decode": each.decode_seconds} if each.decode_seconds else {}))
    return Completion(
        **vars(replace(answers[0], finish_reason=sequence.finish_reason)),
        ttft=sequence.ttft,
        usage=replace(usage(sequence), completion_tokens=sum(len(each.token_ids) for each in answers)),
        blend=Blend(recomputed, sequence.scores, list(prompt.chunk_spans), dict(times)),
        error=sequence.error,
        answers=answers,
        prompt_logprobs=list(sequence.prompt_logprobs) if sampling.prompt_logprobs else None,
        prompt_top_logprobs=list(sequence.prompt_details) if sampling.prompt_logprobs * sampling.top_logprobs else None,
    )


def usage(sequence: Sequence) -> Usage:
    """A search's branches hold none of its tokens, so those are not counted here."""
    prompt, hit = sequence.request.prompt, sequence.prefix_hit or 0
    size, recomputed = len(prompt.ids), 0 if sequence.selected is None else len(sequence.selected)
    candidates = len(sequence.scores) - (not prompt.question) if sequence.request.chunks else 0
    generated = sum(len(each.logprobs) for each in sequence.branches or [sequence])
    return Usage(size, hit, candidates - recomputed, recomputed, size - candidates - hit, sequence.encoded, generated)


def _answer(sequence: Sequence) -> Answer:
    asked = requested_outputs(sequence.details[: len(sequence.logprobs)], sequence.request.sampling)
    return Answer(sequence.text, sequence.answer, list(sequence.logprobs), sequence.finish_reason or "", **asked)


def unless_failed(sequences: list[Sequence]) -> list[Sequence]:
    """Raises the error of the first that has one."""
    for index, each in enumerate(sequences):
        if each.error:
            raise JblendError(f"prompt {index}: {each.error}" if len(sequences) > 1 else each.error) from each.cause
    return sequences
