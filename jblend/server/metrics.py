"""The server's and the engine's metrics, for Prometheus."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from jblend.server.async_engine import AsyncEngine

LATENCY_BUCKETS_SECONDS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200)
# The fields of `engine.stats` that start so are gauges. All the others are counters.
GAUGE_PREFIXES = (
    "mean_", "largest_", "running", "waiting", "pages_", "peak_", "tokens_held", "fragmented_tokens", "prefix_hit_rate",
    "chunk_cache_bytes", "host_cache_bytes", "padding_waste",
)  # fmt: skip


class Metrics(Collector):
    """The registry behind `/metrics`. The engine's figures come from a snapshot, so a scrape never waits for a step."""

    def __init__(self, async_engine: AsyncEngine) -> None:
        self._async_engine = async_engine
        self.registry = CollectorRegistry()
        self._responses = Counter(
            "http_responses", "By route and status.", ["route", "status"], namespace="jblend", registry=self.registry
        )
        histogram = partial(Histogram, namespace="jblend", registry=self.registry, buckets=LATENCY_BUCKETS_SECONDS)
        self._ttft = histogram("first_token_seconds", "From arrival, for requests that were answered.")
        self._latency = histogram("request_seconds", "From arrival to the last token.")
        ProcessCollector(registry=self.registry)  # it registers itself
        self.registry.register(self)
        async_engine.record_latencies = self._record_latencies

    def count_response(self, route: str, status: int) -> None:
        self._responses.labels(route, status).inc()

    def collect(self) -> Iterator[Metric]:
        """Yield the queue's length, the tokens reused, and each field of `engine.stats`. Each scrape calls this."""
        open_choices = self._async_engine.open_choices
        yield GaugeMetricFamily("jblend_open_requests", "The places taken in the queue.", open_choices)
        total = self._async_engine.reuse.total
        yield CounterMetricFamily("jblend_prompt_tokens", "Of the prompts that were answered.", total.tokens)
        yield CounterMetricFamily("jblend_prompt_tokens_cached", "Those of them whose KV was reused.", total.cached)
        yield GaugeMetricFamily("jblend_prompt_reuse_share", "The second over the first.", total.cached_share)
        for name, value in asdict(self._async_engine.stats).items():
            family = GaugeMetricFamily if name.startswith(GAUGE_PREFIXES) else CounterMetricFamily
            yield family(f"jblend_{name}", f"engine.stats.{name}", value)

    def _record_latencies(self, ttft: float | None, latency: float) -> None:
        if ttft is not None:
            self._ttft.observe(ttft)
        self._latency.observe(latency)
