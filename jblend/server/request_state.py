"""The state of one HTTP request, which carries its output from the engine's thread to its asyncio task."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from jblend.engine import Handle, PartialAnswer, TokenLogprobs
from jblend.messages.completion import Usage
from jblend.messages.request import Request
from jblend.server.api_error import APIError
from jblend.text.tool_calls import ToolCall


class Delta(NamedTuple):
    """What is new in one choice of a response. Without streaming, a choice is a single delta."""

    choice_index: int
    text: str
    tokens: list[TokenLogprobs]
    finish_reason: str | None
    prompt_tokens: list[TokenLogprobs]  # only in a choice's first delta, and only if the prompt is scored
    tool_calls: dict[int, ToolCall]  # by their place in the answer; only in a choice's last delta


@dataclass
class ChoiceCursor:
    """Tracks how much of one choice has been turned into deltas. Only the engine's thread uses it."""

    choice_index: int
    handle: Handle
    answer: PartialAnswer
    tokens_sent: int = 0
    characters_sent: int = 0
    finish_sent: bool = False

    def has_new_output(self) -> bool:
        if self.finish_sent:
            return False
        return bool(self.answer.finish_reason) or self.answer.token_count > self.tokens_sent

    def next_delta(self) -> Delta:
        """Return all that is new since the last call."""
        answer = self.answer
        includes_prompt = self.tokens_sent == 0 and self.handle.request.sampling.prompt_logprobs
        tool_calls = answer.tool_calls or []
        delta = Delta(
            choice_index=self.choice_index,
            text=answer.text[self.characters_sent :],
            tokens=answer.tokens_from(self.tokens_sent),
            finish_reason="tool_calls" if tool_calls and answer.finish_reason == "stop" else answer.finish_reason,
            prompt_tokens=self.handle.prompt_logprobs() if includes_prompt else [],
            tool_calls=dict(enumerate(tool_calls)),
        )
        self.tokens_sent = answer.token_count
        self.characters_sent = len(answer.text)
        self.finish_sent = bool(answer.finish_reason)
        return delta


class RequestState:
    """One HTTP request, which may be several engine requests: one for each prompt, or for each document's chunk.

    It is made on the event loop. The engine's thread calls `collect_deltas` and `finish`, and the route reads `deltas`.
    The engine never waits for a slow client, since what piles up unread is at most the whole response.
    """

    def __init__(self, num_choices: int, stream: bool, arrival: float) -> None:
        self.num_choices = num_choices  # prompts times `n`, which is what it counts toward `max_requests`
        self.stream = stream
        self.arrival = arrival
        self.engine_requests: list[Request] = []  # empty until it has been tokenized
        self.handles: list[Handle] = []  # one for each of those, while they are in the engine
        self.cursors: list[ChoiceCursor] = []
        self.outcome: list[Usage] | APIError | None = None  # set after the last delta
        self._unread: deque[Delta] = deque()
        self._output_ready = asyncio.Event()
        self._event_loop = asyncio.get_running_loop()

    @property
    def usages(self) -> list[Usage]:
        """The usage of each engine request, once `deltas` has ended."""
        assert isinstance(self.outcome, list)
        return self.outcome

    def collect_deltas(self) -> bool:
        """Queue a delta for each choice that has new output, and return whether there was any."""
        deltas = [cursor.next_delta() for cursor in self.cursors if cursor.has_new_output()]
        self._unread += deltas
        return bool(deltas)

    def finish(self, outcome: list[Usage] | APIError) -> None:
        """Set the outcome, and let go of the engine's results, which a slow client would otherwise keep in memory."""
        self.handles = []
        self.cursors = []
        self.outcome = outcome
        self.wake_route()

    def wake_route(self) -> None:
        """Make `deltas` look for new output. Any thread may call this."""
        with suppress(RuntimeError):  # the server has closed its event loop
            self._event_loop.call_soon_threadsafe(self._output_ready.set)

    async def deltas(self) -> AsyncIterator[Delta]:
        """Yield each delta as it comes, until the request ends. If it ends in an error, raise that."""
        while True:
            self._output_ready.clear()
            outcome = self.outcome  # read first: once it is set, every delta is already in the queue
            while self._unread:
                yield self._unread.popleft()
            if isinstance(outcome, APIError):
                raise replace(outcome)
            if outcome is not None:
                return
            await self._output_ready.wait()
