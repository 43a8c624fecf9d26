"""What passes between a client's task and the engine's thread."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from jblend.messages.completion import Usage
from jblend.messages.request import Request
from jblend.scheduler.sequence import Sequence
from jblend.server.refusal import Refusal


class Token(NamedTuple):
    id: int
    logprob: float | None  # a prompt's first has none
    top: dict[int, float]


class Delta(NamedTuple):
    """What is new in one answer. The first of an answer carries any scored tokens of its prompt."""

    choice: int
    text: str
    tokens: list[Token]
    finish_reason: str | None
    prompt: list[Token]


@dataclass
class Cursor:
    """How much of an answer has been passed on. It belongs to the engine's thread."""

    choice: int
    trunk: Sequence
    sequence: Sequence
    tokens: int = 0
    characters: int = 0
    ended: bool = False

    def advance(self) -> Delta:
        each, first, text = self.sequence, self.tokens, self.sequence.text
        at, logprobs = len(each.request.prompt.ids) + first, each.logprobs[first:]
        tops = [detail.top or {} for detail in each.details[first:]]
        tokens = _tokens(each.tokens[at : at + len(logprobs)].tolist(), [*logprobs], tops)
        prompt = []
        if not first and each.request.sampling.prompt_logprobs:
            ids, trunk = list(each.request.prompt.ids), self.trunk
            prompt = _tokens(ids, [None, *trunk.prompt_logprobs], [{}, *trunk.prompt_details])
        delta = Delta(self.choice, text[self.characters :], tokens, each.finish_reason, prompt)
        self.tokens, self.characters, self.ended = len(each.logprobs), len(text), bool(each.finish_reason)
        return delta


@dataclass(eq=False)
class Job:
    """One HTTP request. The engine never waits for its reader: what is unread is at most its whole answer."""

    size: int  # the places that it takes in the queue
    streams: bool
    arrival: float
    requests: list[Request] = field(default_factory=list)
    sequences: list[Sequence] = field(default_factory=list)
    cursors: list[Cursor] = field(default_factory=list)
    outcome: list[Usage] | Refusal | None = None  # set after the last delta
    _unread: deque[Delta] = field(default_factory=deque)
    _news: asyncio.Event = field(default_factory=asyncio.Event)
    _call: Callable[..., object] = field(default_factory=lambda: asyncio.get_running_loop().call_soon_threadsafe)

    @property
    def usages(self) -> list[Usage]:
        """One for each request, once `deltas` has ended."""
        assert isinstance(self.outcome, list)
        return self.outcome

    def gather(self, ended: bool) -> bool:
        """In the engine's thread. Returns whether anything is new."""
        deltas = [each.advance() for each in self._moved()] if self.streams or ended else []
        self._unread += deltas
        return bool(deltas)

    def wake(self) -> None:
        with suppress(RuntimeError):  # the server has closed its loop
            self._call(self._news.set)

    async def deltas(self) -> AsyncIterator[Delta]:
        """Raises the refusal, if the job ends in one."""
        while True:
            self._news.clear()
            outcome = self.outcome
            while self._unread:
                yield self._unread.popleft()
            if isinstance(outcome, Refusal):
                raise Refusal(outcome.status, outcome.message)
            if outcome is not None:
                return
            await self._news.wait()

    def _moved(self) -> Iterator[Cursor]:
        for each in self.cursors:
            if not each.ended and (each.sequence.finish_reason or len(each.sequence.logprobs) > each.tokens):
                yield each


def _tokens(ids: list[int], logprobs: list[float | None], tops: list[dict[int, float]]) -> list[Token]:
    return [Token(id, logprobs[at], tops[at] if at < len(tops) else {}) for at, id in enumerate(ids)]
