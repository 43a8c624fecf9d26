"""What a caller sees of a request that it has submitted."""

from collections.abc import Sequence as SequenceOf
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jblend.errors import JblendError
from jblend.messages.completion import Completion, Usage
from jblend.messages.request import Request
from jblend.scheduler import results
from jblend.scheduler.sequence import Sequence
from jblend.text.tool_calls import ToolCall


class TokenLogprobs(NamedTuple):
    """One token, its log-probability, and the most likely tokens in its place if `top_logprobs` asked for them."""

    id: int
    logprob: float | None  # a prompt's first token has none
    top: dict[int, float]


class PartialAnswer:
    """A live view of one sample of a request, for streaming. It only grows."""

    def __init__(self, sequence: Sequence) -> None:
        self._sequence = sequence

    @property
    def text(self) -> str:
        return self._sequence.text

    @property
    def token_count(self) -> int:
        return len(self._sequence.tokens.logprobs)

    @property
    def finish_reason(self) -> str | None:
        return self._sequence.finish_reason

    @property
    def tool_calls(self) -> list[ToolCall] | None:
        """Its calls, which come whole once it has finished."""
        return results.answer(self._sequence).tool_calls if self.finish_reason else None

    def tokens_from(self, start: int) -> list[TokenLogprobs]:
        """Return the generated tokens from index `start` on."""
        tokens = self._sequence.tokens
        logprobs = tokens.logprobs[start:]
        first_position = tokens.prompt_length + start
        ids = tokens.ids[first_position : first_position + len(logprobs)].tolist()
        tops = [detail.top or {} for detail in self._sequence.outputs.details[start:]]
        return _with_logprobs(ids, logprobs, tops)


class Handle:
    """A submitted request, as `Engine.submit` returns it.

    The handle alone holds the result: the engine keeps nothing of a request that has ended.

    Example:
        handle = engine.submit(prompt)
        while handle.completion is None:
            engine.step()
            print(handle.text)
    """

    def __init__(self, sequence: Sequence) -> None:
        self._sequence = sequence

    @property
    def text(self) -> str:
        """The answer so far. It only grows."""
        return self._sequence.text

    @property
    def completion(self) -> Completion | None:
        """The result, or None until the request has ended."""
        return self.result() if self.finished else None

    # What follows is for jblend's own server, sweeps and checks. It may change in any release.

    @property
    def id(self) -> int:
        """The request's number, as in the trace. Later submissions have higher ones."""
        return self._sequence.id

    @property
    def request(self) -> Request:
        return self._sequence.request

    @property
    def finished(self) -> bool:
        return self._sequence.finish_reason is not None

    @property
    def error(self) -> str | None:
        return self._sequence.error

    @property
    def ttft(self) -> float | None:
        """Seconds from arrival to the first token, once there is one."""
        return self._sequence.timings.ttft

    @property
    def usage(self) -> Usage:
        """The token counts. They cost less than a whole `completion`, and leave out the tokens of beams."""
        return results.usage(self._sequence)

    def result(self) -> Completion:
        """Return the completion of a request that has ended."""
        return results.completion(self._sequence)

    def partial_answers(self) -> list[PartialAnswer]:
        """Return a live view of each sample."""
        return [PartialAnswer(sequence) for sequence in self._sequence.children or [self._sequence]]

    def prompt_logprobs(self) -> list[TokenLogprobs]:
        """Return the prompt's tokens with their log-probabilities, for a request that asked for them."""
        outputs = self._sequence.outputs
        logprobs = [None, *outputs.prompt_logprobs]
        return _with_logprobs(self.request.prompt.ids, logprobs, [{}, *outputs.prompt_top_logprobs])

    def continuation_logprobs(self) -> list[Float[np.ndarray, "ids vocabulary"]]:
        """Return, for each of the request's `continuations`, the distribution that each of its tokens came from."""
        return [np.concatenate(parts) for parts in self._sequence.scoring.distributions]


def raise_first_error(handles: SequenceOf[Handle]) -> None:
    """Raise the error of the first request that has one. Among several, the message says which it was."""
    for index, handle in enumerate(handles):
        if handle.error:
            message = f"prompt {index}: {handle.error}" if len(handles) > 1 else handle.error
            raise JblendError(message) from handle._sequence.cause


def _with_logprobs(
    ids: SequenceOf[int], logprobs: SequenceOf[float | None], tops: SequenceOf[dict[int, float]]
) -> list[TokenLogprobs]:
    """Join the three lists. `tops` is short where nobody asked for the most likely tokens."""
    return [TokenLogprobs(id, logprobs[i], tops[i] if i < len(tops) else {}) for i, id in enumerate(ids)]
