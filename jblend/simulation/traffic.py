"""Requests as lengths and arrival times, with no text: generated, or read from a trace."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from pydantic import Field, SkipValidation, model_validator

from jblend import errors
from jblend.errors import JblendError
from jblend.host import files
from jblend.host.schema import Schema
from jblend.text.prompt import TokenIds, TokenPrompt

MAX_REQUESTS = 10**6
MAX_CORPUS_DOCUMENTS = 10**6
MAX_REQUEST_TOKENS = 10**6


class Part(NamedTuple):
    """A prefix or a document. Its `repr` seeds its token ids, so equal parts have equal ids."""

    name: str
    tokens: int


@dataclass(frozen=True)
class Visit:
    """One request's arrival time and lengths. Its fields are those of a line in a trace file."""

    arrival: float  # seconds
    question: int  # tokens, as is the next
    answer: int
    documents: Sequence[Part] = ()
    prefix: Part | int = 0  # a bare length becomes a `Part` with no name
    request: int | None = None  # its id in the engine that wrote the trace

    def __post_init__(self) -> None:
        errors.require_finite("arrival", self.arrival)
        pairs = errors.require_list("documents", self.documents, "[name, tokens]")
        prefix = _parse_part("prefix", self.prefix if isinstance(self.prefix, list | tuple) else ("", self.prefix))
        object.__setattr__(self, "documents", tuple(_parse_part("a document", pair) for pair in pairs))
        object.__setattr__(self, "prefix", prefix)
        tokens = errors.require_int("question", self.question) + errors.require_int("answer", self.answer, 1)
        tokens += prefix.tokens + sum(document.tokens for document in self.documents)
        errors.require_int("its tokens in all", tokens, most=MAX_REQUEST_TOKENS)

    def prompt(self, number: int) -> TokenPrompt:
        """Return made-up token ids of these lengths. Each `number` gives another question."""
        question = token_ids(Part(f"question {number}", self.question))
        return TokenPrompt(cached_token_ids(self.prefix), tuple(map(cached_token_ids, self.documents)), question)


def token_ids(part: Part) -> TokenIds:
    """Return random ids under 256, which are the same for the same part in every run."""
    seed = list(sha256(repr(part).encode()).digest()[:16])
    return tuple(np.random.default_rng(seed).integers(256, size=part.tokens).tolist())


cached_token_ids = lru_cache(maxsize=1024)(token_ids)  # for prefixes and documents, which come back


class Traffic(Schema):
    """Poisson arrivals over documents of Zipf popularity: the `traffic` table of a simulation's file."""

    requests: int = Field(default=300, ge=1, le=MAX_REQUESTS)
    corpus: int = Field(default=100, ge=1, le=MAX_CORPUS_DOCUMENTS)  # documents to draw from
    documents: int = Field(default=10, ge=0, le=1000)  # in each request
    zipf: float = Field(default=1.0, ge=0, le=10)  # popularity falls as rank ** -zipf
    prefix_tokens: int = Field(default=20, ge=0)
    seed: int = Field(default=0, ge=0)
    # Each of these is a number, or [least, most] to draw from. `_length_range` checks them.
    document_tokens: SkipValidation[int | Sequence[int]] = 200
    question_tokens: SkipValidation[int | Sequence[int]] = 28
    answer_tokens: SkipValidation[int | Sequence[int]] = 32

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        errors.require_int("documents", self.documents, most=self.corpus)
        for field in ("document_tokens", "question_tokens", "answer_tokens"):
            self._length_range(field)
        return self

    def visits(self) -> list[Visit]:
        """Generate the requests, at a mean of one a second. Each has distinct documents, in random order."""
        rng = np.random.default_rng(self.seed)

        def draw_length(field: str, count: int | None = None) -> Any:
            return rng.integers(*self._length_range(field), size=count, endpoint=True).tolist()

        corpus = [Part(str(rank), tokens) for rank, tokens in enumerate(draw_length("document_tokens", self.corpus))]
        popularity = np.arange(1.0, self.corpus + 1) ** -self.zipf
        popularity /= popularity.sum()
        visits = []
        arrival = 0.0
        for _ in range(self.requests):
            ranks = rng.permutation(rng.choice(self.corpus, self.documents, replace=False, p=popularity))
            question = draw_length("question_tokens")
            answer = draw_length("answer_tokens")
            visits.append(Visit(arrival, question, answer, [corpus[rank] for rank in ranks], self.prefix_tokens))
            arrival += rng.exponential()
        return visits

    def _length_range(self, field: str) -> tuple[int, int]:
        """Check the field of that name, and return the least and the most tokens that it allows."""
        value = getattr(self, field)
        is_pair = isinstance(value, list | tuple) and len(value) == 2
        least = errors.require_int(field, value[0] if is_pair else value, 1, MAX_REQUEST_TOKENS)
        return least, errors.require_int(field, value[1] if is_pair else value, least, MAX_REQUEST_TOKENS)


def read_trace(path: Path) -> list[Visit]:
    """Read requests, in order of arrival, from JSON Lines: one a line, or what `engine.trace.write_jsonl` wrote."""
    visits = []
    for number, line in files.read_lines(path):
        with errors.prefixed(f"{path}, line {number}"):
            record = files.parse_object(line)
            files.require_version(record.pop("version", 1))
            requests: Sequence[Any] = [record]
            if "iteration" in record:  # an engine's trace has a line for each iteration
                requests = errors.require_list("ended", record.get("ended"), "requests")
            visits += [errors.build(Visit, "the request", request) for request in requests]
        if len(visits) > MAX_REQUESTS:
            raise JblendError(f"{path} is over the limit of {MAX_REQUESTS:,} requests")
    if not visits:
        raise JblendError(f"{path} holds no requests")
    # Ties go by id. It is compared as padded text, since a file may give any value for it, or none.
    return sorted(visits, key=lambda visit: (visit.arrival, str(visit.request).zfill(20)))


def arrival_rate(visits: Sequence[Visit]) -> float | None:
    """Return the mean rate in requests a second, or None if all arrive at once."""
    seconds = visits[-1].arrival - visits[0].arrival
    return (len(visits) - 1) / seconds if seconds else None


def at_rate(visits: Sequence[Visit], rate: float) -> list[Visit]:
    """Return the requests with their arrivals stretched to that mean rate. If all came at once, space them evenly."""
    old_rate = arrival_rate(visits)
    if not old_rate:
        return [replace(visit, arrival=number / rate) for number, visit in enumerate(visits)]
    return [replace(visit, arrival=(visit.arrival - visits[0].arrival) * old_rate / rate) for visit in visits]


def _parse_part(what: str, pair: Any) -> Part:
    if not isinstance(pair, list | tuple) or len(pair) != 2 or not isinstance(pair[0], str | int):
        raise errors.invalid_value(what, "[name, tokens]", pair)
    return Part(str(pair[0]), errors.require_int(f"the tokens of {what}", pair[1]))
