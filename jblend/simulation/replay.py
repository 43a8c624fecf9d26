"""Send traffic to an engine, real or simulated, and sum up how it fared."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from jblend import errors
from jblend.engine import Engine, Handle, in_order
from jblend.errors import JblendError
from jblend.messages.completion import Completion
from jblend.messages.request import Sampling
from jblend.selectors import Selector
from jblend.simulation.traffic import Visit, ids_of


@dataclass(frozen=True)
class Outcome:
    """First-token times are seconds from arrival. Rates run from the first arrival to the last token."""

    first_token_p50: float
    first_token_p90: float
    first_token_p99: float
    requests_per_second: float
    tokens_per_second: float
    prefix_hit_share: float  # of prompt tokens, as is the next
    encoded_share: float
    preemptions: int


def index(engine: Engine, visits: Sequence[Visit], selector: Selector) -> None:
    """Encode the documents ahead, the most asked for last, so that they stay if not all fit."""
    popular = Counter(part for visit in visits for part in visit.documents).most_common()
    engine.add_documents([ids_of(part) for part, _ in reversed(popular)], selector)


def replay(engine: Engine, visits: Sequence[Visit], selector: Selector) -> Outcome:
    started, preempted = engine.now, engine.stats.preemptions

    def submissions() -> Iterator[tuple[int, Handle]]:
        for number, visit in enumerate(visits, 1):
            sampling, arrival = Sampling(visit.answer, ignore_eos=True), started + visit.arrival - visits[0].arrival
            with errors.prefixed(f"request {number}"):
                handle = engine.submit(visit.prompt(number), sampling, selector, arrival=arrival)
            yield number, handle

    times: list[float] = []
    tokens: Counter[str] = Counter()
    for number, done in in_order(engine, submissions()):
        assert isinstance(done, Completion)
        if done.ttft is None or done.error:
            raise JblendError(f"request {number}: {done.error}")
        times.append(done.ttft)
        tokens.update(vars(done.usage))
    seconds, (p50, p90, p99) = engine.now - started, np.percentile(times, (50, 90, 99)).tolist()
    rates = len(visits) / seconds, tokens["completion_tokens"] / seconds
    shares = tokens["prefix_hit"] / tokens["prompt_tokens"], tokens["encoded"] / tokens["prompt_tokens"]
    return Outcome(p50, p90, p99, *rates, *shares, engine.stats.preemptions - preempted)
