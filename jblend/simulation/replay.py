"""Send traffic to an engine, real or simulated, and measure its latency and throughput."""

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
from jblend.simulation.traffic import Visit, cached_token_ids


@dataclass(frozen=True)
class ReplayMetrics:
    """How an engine fared. Times are seconds from arrival, and rates run from the first arrival to the last token."""

    first_token_p50: float
    first_token_p90: float
    first_token_p99: float
    requests_per_second: float
    tokens_per_second: float  # generated ones
    prefix_hit_share: float  # of prompt tokens, as is the next
    encoded_share: float
    preemptions: int


def index(engine: Engine, visits: Sequence[Visit], selector: Selector) -> None:
    """Fill the chunk cache with the requests' documents. The most popular go last, so they stay if not all fit."""
    by_popularity = Counter(document for visit in visits for document in visit.documents).most_common()
    engine.add_documents([cached_token_ids(document) for document, _ in reversed(by_popularity)], selector)


def replay(engine: Engine, visits: Sequence[Visit], selector: Selector) -> ReplayMetrics:
    """Run the requests at their arrival times, shifted so that the first arrives now. Raises if any fails."""
    started = engine.now
    earlier_preemptions = engine.stats.preemptions

    def submissions() -> Iterator[tuple[int, Handle]]:
        for number, visit in enumerate(visits, 1):
            sampling = Sampling(visit.answer, ignore_eos=True)
            arrival = started + visit.arrival - visits[0].arrival
            with errors.prefixed(f"request {number}"):
                handle = engine.submit(visit.prompt(number), sampling, selector, arrival=arrival)
            yield number, handle

    ttfts: list[float] = []
    usage: Counter[str] = Counter()
    for number, completion in in_order(engine, submissions()):
        assert isinstance(completion, Completion)
        if completion.ttft is None or completion.error:
            raise JblendError(f"request {number}: {completion.error}")
        ttfts.append(completion.ttft)
        usage.update(vars(completion.usage))
    seconds = engine.now - started
    p50, p90, p99 = np.percentile(ttfts, (50, 90, 99)).tolist()
    return ReplayMetrics(
        first_token_p50=p50,
        first_token_p90=p90,
        first_token_p99=p99,
        requests_per_second=len(visits) / seconds,
        tokens_per_second=usage["completion_tokens"] / seconds,
        prefix_hit_share=usage["prefix_hit"] / usage["prompt_tokens"],
        encoded_share=usage["encoded"] / usage["prompt_tokens"],
        preemptions=engine.stats.preemptions - earlier_preemptions,
    )
