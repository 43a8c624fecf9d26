"""What comes back to a caller."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jblend.messages.request import Sampling


@dataclass(frozen=True)
class Usage:
    """prompt_tokens = prefix_hit + reused + recomputed + computed. `encoded` tokens missed the chunk cache."""

    prompt_tokens: int
    prefix_hit: int
    reused: int
    recomputed: int
    computed: int
    encoded: int
    completion_tokens: int


@dataclass(frozen=True)
class Blend:
    """The recomputed positions, each chunk token's score, each chunk's (start, stop), and seconds by phase."""

    recomputed: list[int]
    scores: Float[np.ndarray, " chunk_tokens"] = field(compare=False, repr=False)
    chunks: list[tuple[int, int]]
    times: dict[str, float] = field(compare=False)


class RowDetail(NamedTuple):
    """What was asked of one output row, besides its token."""

    top: dict[int, float] | None = None
    logits: Float[np.ndarray, " vocabulary"] | None = None
    hidden: Float[np.ndarray, "picked hidden"] | None = None
    offers: list[tuple[int, float, float]] | None = None  # for a beam: tokens, their scores and log-probabilities


@dataclass(frozen=True)
class Answer:
    """One sample or beam. `finish_reason` is stop, length, cancelled or error; what was not asked for is None."""

    text: str
    token_ids: list[int]
    logprobs: list[float]
    finish_reason: str
    score: float | None = field(default=None, kw_only=True, repr=False)
    top_logprobs: list[dict[int, float]] | None = field(default=None, kw_only=True, repr=False)
    logits: Float[np.ndarray, "tokens vocabulary"] | None = field(default=None, kw_only=True, repr=False, compare=False)
    hidden_states: dict[int, Float[np.ndarray, "tokens hidden"]] | None = field(
        default=None, kw_only=True, repr=False, compare=False
    )


@dataclass(frozen=True)
class Completion(Answer):
    """The first of its `answers`, and what holds for the whole request. `ttft` is seconds to the first token."""

    ttft: float | None = field(compare=False)
    usage: Usage
    blend: Blend = field(repr=False)
    error: str | None = None
    answers: list[Answer] = field(kw_only=True, repr=False)
    prompt_logprobs: list[float] | None = field(default=None, kw_only=True, repr=False)
    prompt_top_logprobs: list[dict[int, float]] | None = field(default=None, kw_only=True, repr=False)


def requested_outputs(details: Sequence[RowDetail], sampling: Sampling) -> dict[str, Any]:
    """The fields of an `Answer` that were asked for."""
    stack = lambda rows: np.stack(rows) if rows else np.zeros((0, 0), np.float32)
    states = lambda at: stack([each.hidden[at] for each in details if each.hidden is not None])
    return {
        "top_logprobs": [each.top for each in details] if sampling.top_logprobs else None,
        "logits": stack([each.logits for each in details]) if sampling.logits else None,
        "hidden_states": {layer: states(at) for at, layer in enumerate(sampling.hidden_layers)} or None,
    }


def as_record(done: Completion, scores: bool) -> dict[str, Any]:
    """Ready for JSON, without what was not asked for. The scores are most of its size."""
    record = _plain(done) | {"usage": asdict(done.usage), "blend": _plain(done.blend)}
    if not scores:
        del record["blend"]["scores"]
    del record["answers"]
    return record | ({"answers": list(map(_plain, done.answers))} if len(done.answers) > 1 else {})


def _plain(result: Any) -> dict[str, Any]:
    def listed(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: listed(each) for name, each in value.items()}
        return value.tolist() if isinstance(value, np.ndarray) else value

    values = ((each, getattr(result, each.name)) for each in fields(result))
    return {each.name: listed(value) for each, value in values if value is not None or not each.kw_only}
