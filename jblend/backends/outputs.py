"""A step's output rows: what the device is told of them, and what comes back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jblend.messages.completion import RowDetail
from jblend.messages.plan import Compute, Decodes, PlanResult, SamplingMetadata
from jblend.messages.request import Sampling
from jblend.ops.sampling import DRAW_SETTINGS, Listed


class Output(NamedTuple):
    """The row at `position` of the sequence `tokens`."""

    request: int
    sampling_metadata: SamplingMetadata
    tokens: Int[np.ndarray, " context"]
    position: int
    scoring: bool = False

    @property
    def in_prompt(self) -> bool:
        """Its next token is given."""
        return self.position + 1 < self.sampling_metadata.prompt_length


class Wants(NamedTuple):
    """What a sequence needs beyond a greedy token; or for a step, what any of its rows does."""

    random: bool
    truncates: bool  # by top-k or top-p
    penalties: bool
    top_logprobs: bool
    offers: bool  # to a beam search
    logits: bool
    hidden_states: bool

    @staticmethod
    def of(sampling: Sampling) -> "Wants":
        return Wants(
            random=sampling.temperature > 0,
            truncates=sampling.temperature > 0 and (bool(sampling.top_k) or sampling.top_p < 1),
            penalties=_penalties(sampling) != (1, 0, 0),
            top_logprobs=sampling.top_logprobs > 0,
            offers=sampling.beams > 1,
            logits=sampling.logits,
            hidden_states=bool(sampling.hidden_layers),
        )


def output_rows(decodes: Decodes, computes: Sequence[Compute]) -> list[Output]:
    """In the order of the step's rows."""
    rows = list(map(Output, decodes.requests, decodes.metadata, decodes.tokens, decodes.positions))
    for each in computes:
        positions = each.positions[len(each.positions) - each.outputs :].tolist()
        rows += [
            Output(each.request, each.sampling_metadata, each.tokens, position, each.scoring) for position in positions
        ]
    return rows


def draw_settings(sampling_metadata: SamplingMetadata, vocabulary: int) -> np.ndarray:
    """A sequence's record of `DRAW_SETTINGS`, at position 0 and with no given token."""
    sampling = sampling_metadata.sampling
    values = {
        "temperature": sampling.temperature,
        "top_k": min(sampling.top_k or 0, vocabulary),
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "penalties": _penalties(sampling),
        "seed": np.array([sampling.seed], "<u8").view("<u4"),
        "branch": sampling_metadata.branch,
        "position": 0,
        "given": vocabulary,
        "searches": sampling.beams > 1,
    }
    return np.array(tuple(values[name] for name in DRAW_SETTINGS.names or ()), DRAW_SETTINGS)


def _penalties(sampling: Sampling) -> tuple[float, float, float]:
    return sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty


class Sampled(NamedTuple):
    """What the host wants of a step, on the device or downloaded. What no row asked for is None."""

    drawn: Int[Any, "3 outputs"]  # the fields of `Drawn`, bit for bit
    top: Listed | None  # by the model alone
    offers: Listed | None  # to a beam search, after the penalties
    logits: Any
    states: Any  # the output rows after each layer


def collect(outputs: Sequence[Output], decodes: int, sampled: Sampled, result: PlanResult) -> None:
    """Put what was downloaded into `result`. The first rows are the `decodes`."""
    drawn, top, offers, logits, states = sampled
    tokens, (logprobs, totals) = drawn[0], drawn[1:].view(np.float32)
    pairs = list(zip(tokens.tolist(), logprobs.tolist(), strict=True))
    result.decoded.extend(pairs[:decodes])
    for row, each in enumerate(outputs[decodes:], decodes):
        if each.scoring:
            result.distributions.setdefault(each.request, []).append(logits[row] - totals[row])
        elif each.in_prompt:
            result.given.setdefault(each.request, []).append((pairs[row][1], _top(top, row, each.sampling_metadata)))
        else:
            result.tokens[each.request] = pairs[row]
    if all(part is None for part in (top, offers, logits, states)):
        return
    for row, each in enumerate(outputs):
        sampling = each.sampling_metadata.sampling
        asks = sampling.top_logprobs or sampling.logits or sampling.hidden_layers or sampling.beams > 1
        if asks and not each.in_prompt:
            result.details[each.request] = RowDetail(
                _top(top, row, each.sampling_metadata),
                logits[row].copy() if sampling.logits else None,
                _states(states, row, sampling.hidden_layers),
                _offers(offers, row) if sampling.beams > 1 else None,
            )


def _top(top: Any, row: int, sampling_metadata: SamplingMetadata) -> dict[int, float] | None:
    if not (count := sampling_metadata.sampling.top_logprobs):
        return None
    return dict(zip(top.tokens[row, :count].tolist(), top.logprobs[row, :count].tolist(), strict=True))


def _offers(offers: Any, row: int) -> list[tuple[int, float, float]]:
    return list(zip(*(part[row].tolist() for part in offers), strict=True))


def _states(states: Any, row: int, layers: Sequence[int]) -> Float[np.ndarray, "picked hidden"] | None:
    return states[list(layers), row].astype(np.float32) if layers else None
