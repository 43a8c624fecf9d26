"""A step's output rows: what the device is told of them, and what comes back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jblend.completion import Detail
from jblend.ops.sampling import Drawn, Draws, Listed
from jblend.plan import Asker, Compute, Decodes, Result

NO_PENALTIES = 1, 0, 0


class Output(NamedTuple):
    """The row at `position` of the sequence `tokens`."""

    request: int
    asker: Asker
    tokens: Int[np.ndarray, " context"]
    position: int
    scoring: bool = False

    @property
    def in_prompt(self) -> bool:
        """Its next token is given."""
        return self.position + 1 < self.asker.prompt

    @property
    def penalties(self) -> tuple[float, float, float]:
        sampling = self.asker.sampling
        return sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty


def output_rows(decodes: Decodes, computes: Sequence[Compute]) -> list[Output]:
    """In the order of the step's rows."""
    rows = list(map(Output, decodes.requests, decodes.askers, decodes.tokens, decodes.positions))
    for each in computes:
        positions = each.positions[len(each.positions) - each.outputs :].tolist()
        rows += [Output(each.request, each.asker, each.tokens, position, each.scoring) for position in positions]
    return rows


def draws(outputs: Sequence[Output], rows: int, vocabulary: int) -> Draws:
    def column(values: list[Any], dtype: Any, filler: Any = 0) -> np.ndarray:
        return np.array(values + [filler] * (rows - len(values)), dtype)

    samplings = [each.asker.sampling for each in outputs]
    given = [each.tokens[each.position + 1] if each.in_prompt else vocabulary for each in outputs]
    return Draws(
        temperature=column([each.temperature for each in samplings], np.float32),
        top_k=column([min(each.top_k or 0, vocabulary) for each in samplings], np.int32),
        top_p=column([each.top_p for each in samplings], np.float32),
        min_p=column([each.min_p for each in samplings], np.float32),
        penalties=column([each.penalties for each in outputs], np.float32, NO_PENALTIES),
        seed=column([each.seed for each in samplings], "<u8").view("<u4").reshape(rows, 2),
        branch=column([each.asker.branch for each in outputs], np.int32),
        position=column([each.position for each in outputs], np.int32),
        given=column(given, np.int32),
        searches=column([each.beams > 1 for each in samplings], bool),
    )


class Sampled(NamedTuple):
    """What the host wants of a step, on the device or downloaded. What no row asked for is None."""

    drawn: Drawn
    top: Listed | None  # by the model alone
    offers: Listed | None  # to a beam search, after the penalties
    logits: Any
    states: Any  # the output rows after each layer


def collect(outputs: Sequence[Output], decodes: int, sampled: Sampled, result: Result) -> None:
    """Put what was downloaded into `result`. The first rows are the `decodes`."""
    (tokens, logprobs, totals), top, offers, logits, states = sampled
    pairs = list(zip(tokens.tolist(), logprobs.tolist(), strict=True))
    result.decoded.extend(pairs[:decodes])
    for row, each in enumerate(outputs[decodes:], decodes):
        if each.scoring:
            result.distributions.setdefault(each.request, []).append(logits[row] - totals[row])
        elif each.in_prompt:
            result.given.setdefault(each.request, []).append((pairs[row][1], _top(top, row, each.asker)))
        else:
            result.tokens[each.request] = pairs[row]
    if all(part is None for part in (top, offers, logits, states)):
        return
    for row, each in enumerate(outputs):
        sampling = each.asker.sampling
        asks = sampling.top_logprobs or sampling.logits or sampling.hidden_layers or sampling.beams > 1
        if asks and not each.in_prompt:
            result.details[each.request] = Detail(
                _top(top, row, each.asker),
                logits[row].copy() if sampling.logits else None,
                _states(states, row, sampling.hidden_layers),
                list(zip(*(part[row].tolist() for part in offers), strict=True))
                if offers and sampling.beams > 1
                else None,
            )


def _top(top: Any, row: int, asker: Asker) -> dict[int, float] | None:
    if not (count := asker.sampling.top_logprobs):
        return None
    return dict(zip(top.tokens[row, :count].tolist(), top.logprobs[row, :count].tolist(), strict=True))


def _states(states: Any, row: int, layers: Sequence[int]) -> Float[np.ndarray, "picked hidden"] | None:
    return states[list(layers), row].astype(np.float32) if layers else None
