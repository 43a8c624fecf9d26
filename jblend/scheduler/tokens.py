"""A sequence's tokens, and the text of its answer."""

import numpy as np

from jblend.host.interrupts import uninterrupted
from jblend.messages.plan import read_only
from jblend.messages.request import Sampling
from jblend.text.prompt import TokenIds
from jblend.text.stream import TextStream
from jblend.text.tool_calls import ToolCall


class Tokens:
    """The prompt, followed by the answer or by a continuation that is being scored."""

    __slots__ = (
        "_num_detokenized", "_stream", "buffer", "eos", "has_stop_strings", "ids", "last_position", "logprobs",
        "max_position", "prompt_length",
    )  # fmt: skip

    def __init__(self, prompt: TokenIds, sampling: Sampling, stream: TextStream, eos: frozenset[int]) -> None:
        self.prompt_length = len(prompt)
        ids = np.zeros(len(prompt) + sampling.max_tokens, np.int32)
        ids[: len(prompt)] = prompt
        self.ids = read_only(ids)  # what plans carry
        self.buffer = ids.data  # sampled tokens are written through this, which is faster than through NumPy
        self.last_position = len(prompt) - 1  # of the newest token, sampled or scored; its row yields the next output
        self.max_position = len(ids) - 1
        self.logprobs: list[float] = []  # one for each sampled token
        self.eos = eos  # the model's, and the request's `stop_token_ids`
        self.has_stop_strings = bool(sampling.stop)
        self._stream = stream
        self._num_detokenized = len(prompt)

    @property
    def answer(self) -> list[int]:
        """The sampled tokens. A beam has none here, since the `BeamSearch` holds them."""
        return self.buffer[self.prompt_length : self.prompt_length + len(self.logprobs)].tolist()

    def text(self, is_finished: bool) -> str:
        """Return the answer's text. Until it is finished, what may yet become a stop string is held back."""
        with uninterrupted():
            self.detokenize()
            if is_finished:
                self._stream.close()
        return self._stream.text

    @property
    def tool_calls(self) -> list[ToolCall] | None:
        """The answer's calls, once its finished text has been read."""
        return self._stream.tool_calls

    def detokenize(self) -> bool:
        """Turn the new tokens into text, and say whether that has reached a stop string.

        They go one at a time, so that the text does not depend on when it is read.
        """
        end = self.prompt_length + len(self.logprobs)
        for token in self.buffer[self._num_detokenized : end]:
            if token not in self.eos:
                self._stream.push(token)
        self._num_detokenized = end
        return self._stream.stopped

    def replace_with_beam(self, source_ids: np.ndarray, token: int) -> None:
        """Take over another beam's tokens, with `token` after them."""
        self.last_position += 1
        ids = source_ids.copy()
        ids[self.last_position] = token
        self.ids = read_only(ids)

    def rewind(self, prompt: TokenIds, continuation: TokenIds) -> None:
        """Go back to the prompt's last token, with a continuation after it. The answer stays in `buffer`."""
        self.ids = read_only(np.array(prompt + continuation, np.int32))
        self.last_position = self.prompt_length - 1

    def note_scored(self, count: int) -> None:
        self.last_position += count
