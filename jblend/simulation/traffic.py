"""Requests as shapes and arrival times: generated, or read from a trace."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jblend import errors
from jblend.errors import JblendError
from jblend.host import files
from jblend.text.prompt import TokenIds, TokenPrompt

MOST = 10**6  # requests, documents in a corpus, and tokens in a request


class Part(NamedTuple):
    """A prefix or a document. Equal parts have equal tokens."""

    name: str
    tokens: int


@dataclass(frozen=True)
class Visit:
    """One request. `question` and `answer` are lengths; `request` is the number that an engine's trace gave it."""

    arrival: float
    question: int
    answer: int
    documents: Sequence[Part] = ()
    prefix: Part | int = 0
    request: int | None = None

    def __post_init__(self) -> None:
        errors.require_finite("arrival", self.arrival)
        documents = errors.require_list("documents", self.documents, "[name, tokens]")
        prefix = _part("prefix", self.prefix if isinstance(self.prefix, list | tuple) else ("", self.prefix))
        object.__setattr__(self, "documents", tuple(_part("a document", each) for each in documents))
        object.__setattr__(self, "prefix", prefix)
        tokens = errors.require_int("question", self.question) + errors.require_int("answer", self.answer, 1)
        errors.require_int(
            "its tokens in all", tokens + sum(each.tokens for each in (prefix, *self.documents)), most=MOST
        )

    def prompt(self, number: int) -> TokenPrompt:
        """No two questions are the same."""
        question = ids_of.__wrapped__(Part(f"question {number}", self.question))
        return TokenPrompt(ids_of(self.prefix), tuple(map(ids_of, self.documents)), question)


@lru_cache(maxsize=1024)
def ids_of(part: Part) -> TokenIds:
    seed = list(sha256(repr(part).encode()).digest()[:16])
    return tuple(np.random.default_rng(seed).integers(256, size=part.tokens).tolist())


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """Poisson arrivals over documents of Zipf popularity. A length is a number, or [least, most] to draw from."""

    requests: int = 300
    corpus: int = 100
    documents: int = 10
    zipf: float = 1.0
    document_tokens: int | Sequence[int] = 200
    prefix_tokens: int = 20
    question_tokens: int | Sequence[int] = 28
    answer_tokens: int | Sequence[int] = 32
    seed: int = 0

    def __post_init__(self) -> None:
        errors.require_int("requests", self.requests, 1, MOST)
        errors.require_int(
            "documents", self.documents, 0, min(errors.require_int("corpus", self.corpus, 1, MOST), 1000)
        )
        errors.require_finite("zipf", self.zipf, 0, 10)
        errors.require_int("prefix_tokens", self.prefix_tokens)
        errors.require_int("seed", self.seed)
        for name in ("document_tokens", "question_tokens", "answer_tokens"):
            self._bounds(name)

    def visits(self) -> list[Visit]:
        """At a mean of one a second. A request's documents all differ, and come in any order."""
        random, visits, arrival = np.random.default_rng(self.seed), [], 0.0
        draw: Callable[..., Any] = lambda name, size=None: random.integers(
            *self._bounds(name), size=size, endpoint=True
        ).tolist()
        corpus = [Part(str(rank), tokens) for rank, tokens in enumerate(draw("document_tokens", self.corpus))]
        shares = np.arange(1.0, self.corpus + 1) ** -self.zipf
        shares /= shares.sum()
        for _ in range(self.requests):
            ranks = random.permutation(random.choice(self.corpus, self.documents, replace=False, p=shares))
            documents = [corpus[rank] for rank in ranks]
            visits.append(Visit(arrival, draw("question_tokens"), draw("answer_tokens"), documents, self.prefix_tokens))
            arrival += random.exponential()
        return visits

    def _bounds(self, name: str) -> tuple[int, int]:
        given = getattr(self, name)
        least, most = given if isinstance(given, list | tuple) and len(given) == 2 else (given, given)
        return errors.require_int(name, least, 1, MOST), errors.require_int(name, most, least, MOST)


def read_trace(path: Path) -> list[Visit]:
    """JSON Lines: a request a line, or the iterations that `engine.trace.write_jsonl` wrote."""
    visits = []
    for number, line in files.read_lines(path):
        with errors.prefixed(f"{path}, line {number}"):
            record = files.parse_object(line)
            files.require_version(record.pop("version", 1))
            shapes = (
                errors.require_list("ended", record.get("ended"), "requests") if "iteration" in record else [record]
            )
            visits += [errors.build(Visit, "the request", each) for each in shapes]
        if len(visits) > MOST:
            raise JblendError(f"{path} is over the limit of {MOST:,} requests")
    if not visits:
        raise JblendError(f"{path} holds no requests")
    return sorted(visits, key=lambda each: (each.arrival, str(each.request).zfill(20)))


def rate_of(visits: Sequence[Visit]) -> float | None:
    """Requests a second; None if all arrive at once."""
    span = visits[-1].arrival - visits[0].arrival
    return (len(visits) - 1) / span if span else None


def at_rate(visits: Sequence[Visit], rate: float) -> list[Visit]:
    """The same pattern of arrivals, stretched. Arrivals that have no pattern are spaced evenly."""
    own, first = rate_of(visits), visits[0].arrival
    times = ((each.arrival - first) * own if own else number for number, each in enumerate(visits))
    return [replace(each, arrival=time / rate) for each, time in zip(visits, times, strict=True)]


def _part(what: str, given: Any) -> Part:
    if not isinstance(given, list | tuple) or len(given) != 2 or not isinstance(given[0], str | int):
        raise errors.invalid_value(what, "[name, tokens]", given)
    return Part(str(given[0]), errors.require_int(f"the tokens of {what}", given[1]))
