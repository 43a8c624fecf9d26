"""The results that a caller gets back."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jblend.messages.request import Sampling
from jblend.text.tool_calls import ToolCall


@dataclass(frozen=True)
class Usage:
    """A request's token counts. `prompt_tokens` = `prefix_hit` + `reused` + `recomputed` + `computed`.

    Attributes:
        prompt_tokens: The length of the prompt.
        prefix_hit: Tokens whose KV came from the prefix cache.
        reused: Document tokens whose cached KV was used without recomputing it.
        recomputed: Document tokens that the selector chose to compute again.
        computed: All other prompt tokens, such as the question's.
        encoded: Document tokens that no cache had, and that were encoded for this request.
        completion_tokens: Generated tokens, summed over all samples or beams that were returned.
    """

    prompt_tokens: int
    prefix_hit: int
    reused: int
    recomputed: int
    computed: int
    encoded: int
    completion_tokens: int


@dataclass(frozen=True)
class Blend:
    """Which document tokens a request recomputed, and where its time went.

    Attributes:
        recomputed: Their positions in the prompt, ascending. A round that the prefix cache gave has none.
        scores: The selector's score for each chunk token, or zeros if nothing was scored.
        chunks: The (start, stop) of each chunk in the prompt.
        times: The seconds of each of these that ran: encode, digest, load, place, drift, prefill, probe, select,
            recompute and decode. A step that requests share counts whole for each, and load overlaps the others.
    """

    recomputed: list[int]
    scores: Float[np.ndarray, " chunk_tokens"] = field(compare=False, repr=False)
    chunks: list[tuple[int, int]]
    times: dict[str, float] = field(compare=False)


class RowDetail(NamedTuple):
    """What `Sampling` asked to know of one output row, besides its token."""

    top: dict[int, float] | None = None  # the likeliest tokens, with their log-probabilities
    logits: Float[np.ndarray, " vocabulary"] | None = None
    hidden: Float[np.ndarray, "picked hidden"] | None = None  # a row for each of `Sampling.hidden_layers`
    candidates: list[tuple[int, float, float]] | None = None  # a beam's, best first: (token, score, logprob)


@dataclass(frozen=True)
class Answer:
    """One sample or beam. An output that `Sampling` did not ask for is None.

    Attributes:
        text: The generated text, without the prompt's `answer_start` or the stop string.
        token_ids: The generated tokens, with the EOS if there was one.
        logprobs: Each token's log-probability by the model alone, before penalties and temperature.
        finish_reason: "stop" (an EOS, a stop token or a stop string), "length", "cancelled" or "error".
        score: For a beam, its summed log-probability over (its length ** `length_penalty`).
        top_logprobs: For each token, the likeliest ids in its place and their log-probabilities, best first.
        logits: Row i is the one that token i was chosen from.
        hidden_states: For each of `hidden_layers`, that layer's output at those same rows.
        tool_calls: The calls that it makes, which `text` leaves out. None if it makes none.
    """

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
    tool_calls: list[ToolCall] | None = field(default=None, kw_only=True, repr=False)


@dataclass(frozen=True)
class Completion(Answer):
    """The result of a request: the fields of its first `Answer`, and these, which hold for all of it.

    Attributes:
        ttft: Seconds from arrival to the first token, or None if it ended before one.
        usage: Its token counts.
        blend: Its selection and its timings.
        error: What went wrong, if `finish_reason` is "error".
        answers: All its samples, or its beams with the best first.
        prompt_logprobs: If asked for, the log-probability of each prompt token but the first.
        prompt_top_logprobs: If `top_logprobs` was asked for too, the likeliest ids at each of those places.
    """

    ttft: float | None = field(compare=False)
    usage: Usage
    blend: Blend = field(repr=False)
    error: str | None = None
    answers: list[Answer] = field(kw_only=True, repr=False)
    prompt_logprobs: list[float] | None = field(default=None, kw_only=True, repr=False)
    prompt_top_logprobs: list[dict[int, float]] | None = field(default=None, kw_only=True, repr=False)


def requested_outputs(details: Sequence[RowDetail], sampling: Sampling) -> dict[str, Any]:
    """Gather an answer's rows into the optional fields of `Answer`, as keywords."""
    hidden_states = {
        layer: _stack([detail.hidden[index] for detail in details if detail.hidden is not None])
        for index, layer in enumerate(sampling.hidden_layers)
    }
    return {
        "top_logprobs": [detail.top for detail in details] if sampling.top_logprobs else None,
        "logits": _stack([detail.logits for detail in details]) if sampling.logits else None,
        "hidden_states": hidden_states or None,
    }


def as_record(done: Completion, scores: bool) -> dict[str, Any]:
    """Return a completion as a dict for JSON. The selector's `scores` are optional, being most of its size."""
    record = _json_fields(done) | {"usage": asdict(done.usage), "blend": _json_fields(done.blend)}
    if not scores:
        del record["blend"]["scores"]
    del record["answers"]
    if len(done.answers) > 1:
        record["answers"] = [_json_fields(answer) for answer in done.answers]
    return record


def _stack(rows: list[Any]) -> np.ndarray:
    return np.stack(rows) if rows else np.zeros((0, 0), np.float32)


def _json_fields(result: Answer | Blend) -> dict[str, Any]:
    """Return the fields by name, without the optional (keyword-only) outputs that were not asked for."""
    return {
        spec.name: _as_json(getattr(result, spec.name))
        for spec in fields(result)
        if getattr(result, spec.name) is not None or not spec.kw_only
    }


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list) and value and isinstance(value[0], ToolCall):
        return list(map(asdict, value))
    return value.tolist() if isinstance(value, np.ndarray) else value
