"""Beam search over tokens alone, with the scores and the early end of transformers' defaults."""

from collections.abc import Sequence
from heapq import merge
from math import inf
from typing import NamedTuple

from jblend.messages.completion import Answer, RowDetail, requested_outputs
from jblend.messages.request import Sampling
from jblend.text.tokenizer import TextStream


class Beam(NamedTuple):
    total: float
    tokens: tuple[int, ...]
    logprobs: tuple[float, ...]
    details: tuple[RowDetail, ...]
    stream: TextStream
    parent: int = 0  # among the live ones of the step before
    finish_reason: str | None = None


class Search:
    """There are always `beams` live ones. Those with a total of minus infinity only hold a place."""

    def __init__(self, sampling: Sampling, eos: frozenset[int], stream: TextStream) -> None:
        self._sampling, self._eos = sampling, eos
        self.live = [Beam(-inf if index else 0, (), (), (), stream) for index in range(sampling.beams)]
        self._finished: list[Beam] = []

    def advance(self, rows: Sequence[RowDetail]) -> bool:
        """Takes each live beam's row. Returns whether the search goes on."""
        width, live = self._sampling.beams, list[Beam]()
        offers = (
            [(-beam.total - score, parent, token, logprob) for token, score, logprob in row.offers or ()]
            for parent, (beam, row) in enumerate(zip(self.live, rows, strict=True))
        )
        for rank, (loss, parent, token, logprob) in enumerate(merge(*offers)):
            last_step = len(self.live[0].tokens) + 1 == self._sampling.max_tokens
            if len(live) == width or loss == inf or (last_step and rank == width):
                break
            beam = self._extended(parent, token, logprob, -loss, rows[parent], last_step)
            if not beam.finish_reason:
                live.append(beam)
            elif rank < width:
                self._finished.append(beam)
        self._finished = sorted(self._finished, key=self._score, reverse=True)[:width]
        if not live or (len(self._finished) == width and self._score(live[0]) <= self._score(self._finished[-1])):
            self.live = []
        else:
            self.live = live + [live[0]._replace(total=-inf)] * (width - len(live))
        return bool(self.live)

    def answers(self, cut_short: str) -> list[Answer]:
        """Best first. Any that are still live end for the given reason."""
        beams = sorted(
            [*self._finished, *(each for each in self.live if each.total > -inf)], key=self._score, reverse=True
        )
        return [self._answer(each, cut_short) for each in beams[: self._sampling.n or self._sampling.beams]]

    def _extended(self, parent: int, token: int, logprob: float, total: float, row: RowDetail, last: bool) -> Beam:
        old = self.live[parent]
        stream = old.stream.copy()
        if token not in self._eos:
            stream.push(token)
        reason = "stop" if token in self._eos or stream.stopped else "length" if last else None
        details = (*old.details, row._replace(offers=None))
        return Beam(total, (*old.tokens, token), (*old.logprobs, logprob), details, stream, parent, reason)

    def _score(self, beam: Beam) -> float:
        """The prompt's length does not count."""
        return beam.total / max(len(beam.tokens), 1) ** self._sampling.length_penalty

    def _answer(self, beam: Beam, cut_short: str) -> Answer:
        (stream := beam.stream.copy()).close()
        reason, asked = beam.finish_reason or cut_short, requested_outputs(beam.details, self._sampling)
        return Answer(stream.text, list(beam.tokens), list(beam.logprobs), reason, score=self._score(beam), **asked)
