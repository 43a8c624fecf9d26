"""Beam search over tokens alone, with the scores and the early end of transformers' defaults."""

from collections.abc import Sequence
from heapq import merge
from math import inf
from typing import NamedTuple

from jblend.messages.completion import Answer, RowDetail, requested_outputs
from jblend.messages.request import Sampling
from jblend.text.stream import TextStream


class Beam(NamedTuple):
    """One hypothesis: an answer so far."""

    total_score: float  # the sum of its tokens' log-probabilities, after penalties
    tokens: tuple[int, ...]
    logprobs: tuple[float, ...]
    details: tuple[RowDetail, ...]
    stream: TextStream
    source: int = 0  # the index of the beam that it extends, among the live ones of the step before
    finish_reason: str | None = None


class BeamSearch:
    """The live and the finished beams of a request.

    Until it ends there are always `sampling.beams` live ones. Those that score minus infinity only hold a place.
    """

    def __init__(self, sampling: Sampling, eos: frozenset[int], stream: TextStream) -> None:
        self._sampling = sampling
        self._eos = eos
        self.live = [Beam(-inf if index else 0, (), (), (), stream) for index in range(sampling.beams)]
        self._finished: list[Beam] = []

    def advance(self, rows: Sequence[RowDetail]) -> bool:
        """Extend the beams by the best candidates in `rows`, one row for each. Return whether the search goes on."""
        width = self._sampling.beams
        is_last_step = len(self.live[0].tokens) + 1 == self._sampling.max_tokens
        # Each row's candidates are sorted already, so merging by the negated total gives the best first.
        candidates_by_beam = (
            [(-beam.total_score - score, source, token, logprob) for token, score, logprob in row.candidates or ()]
            for source, (beam, row) in enumerate(zip(self.live, rows, strict=True))
        )
        live: list[Beam] = []
        for rank, (negated_total, source, token, logprob) in enumerate(merge(*candidates_by_beam)):
            if len(live) == width or negated_total == inf or (is_last_step and rank == width):
                break
            beam = self._extend(source, token, logprob, -negated_total, rows[source])
            if not beam.finish_reason:
                live.append(beam)
            elif rank < width:
                self._finished.append(beam)
        self._finished = sorted(self._finished, key=self._score, reverse=True)[:width]
        if not live or (len(self._finished) == width and self._score(live[0]) <= self._score(self._finished[-1])):
            self.live = []
        else:
            self.live = live + [live[0]._replace(total_score=-inf)] * (width - len(live))
        return bool(self.live)

    def answers(self, reason_if_live: str) -> list[Answer]:
        """Return the answers, best first. Beams that are still live get the given finish reason."""
        live = [beam for beam in self.live if beam.total_score > -inf]
        beams = sorted(self._finished + live, key=self._score, reverse=True)
        return [self._answer(beam, reason_if_live) for beam in beams[: self._sampling.n or self._sampling.beams]]

    def _extend(self, source: int, token: int, logprob: float, total_score: float, row: RowDetail) -> Beam:
        """Return the live beam `source` with one more token."""
        beam = self.live[source]
        stream = beam.stream.copy()
        if token not in self._eos:
            stream.push(token)
        finish_reason = None
        if token in self._eos or stream.stopped:
            finish_reason = "stop"
        elif len(beam.tokens) + 1 == self._sampling.max_tokens:
            finish_reason = "length"
        return Beam(
            total_score=total_score,
            tokens=(*beam.tokens, token),
            logprobs=(*beam.logprobs, logprob),
            details=(*beam.details, row._replace(candidates=None)),
            stream=stream,
            source=source,
            finish_reason=finish_reason,
        )

    def _score(self, beam: Beam) -> float:
        """Return the score that beams are ranked by. The prompt's length does not count."""
        return beam.total_score / max(len(beam.tokens), 1) ** self._sampling.length_penalty

    def _answer(self, beam: Beam, reason_if_live: str) -> Answer:
        stream = beam.stream.copy()
        stream.close()
        return Answer(
            text=stream.text,
            token_ids=list(beam.tokens),
            logprobs=list(beam.logprobs),
            finish_reason=beam.finish_reason or reason_if_live,
            score=self._score(beam),
            tool_calls=stream.tool_calls,
            **requested_outputs(beam.details, self._sampling),
        )
