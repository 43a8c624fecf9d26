"""Count the prompt tokens that came from a cache, log their share, and warn when long prompts reuse no documents."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from time import monotonic

from jblend.messages.completion import Usage

log = logging.getLogger(__name__)
LOG_INTERVAL_SECONDS = 10
WARNING_INTERVAL_SECONDS = 600
LONG_PROMPT_TOKENS = 512  # not counting those that the prefix cache served
MISSES_BEFORE_WARNING = 8  # long prompts in a row

NEW_DOCUMENTS_ADVICE = (
    "Their documents were all new. If they carry a label that changes, such as [1], put it in a text part of its own"
)
NOT_FOUND_ADVICE = (
    "They hold no indexed text. Run `jblend index` on their corpus, with this server's model and store, and the "
    "requests' cache_salt"
)
NOT_MARKED_ADVICE = (
    "Nothing marks their documents. Run `jblend index` on their corpus and serve with --store and --detect-documents, "
    'or send the documents as {"type": "document"} parts'
)


def cached_tokens(usage: Usage) -> int:
    """Return how many prompt tokens cost no compute. A reused token that had to be encoded first is not one."""
    return usage.prefix_hit + max(usage.reused - usage.encoded, 0)


@dataclass
class TokenCounts:
    """Sums over answered prompts."""

    prompts: int = 0
    tokens: int = 0
    cached: int = 0
    prefix_hit: int = 0  # the part of `cached` that the prefix cache served

    def add(self, usage: Usage) -> None:
        self.prompts += 1
        self.tokens += usage.prompt_tokens
        self.cached += cached_tokens(usage)
        self.prefix_hit += usage.prefix_hit

    @property
    def cached_share(self) -> float:
        return self.cached / max(self.tokens, 1)


class ReuseMonitor:
    """Watches the usage of answered prompts. The engine's thread calls it, and any other may read `total`."""

    def __init__(self, detects_documents: bool, clock: Callable[[], float] = monotonic) -> None:
        self.total = TokenCounts()
        self._unlogged = TokenCounts()
        self._detects_documents = detects_documents
        self._clock = clock
        self._misses_in_a_row = 0
        self._logged_at = -inf
        self._warned_at = -inf

    def record(self, usage: Usage, wants_reuse: bool) -> None:
        """Count a prompt. One that asked for full prefill does not want reuse, and so is no cause for a warning."""
        self.total.add(usage)
        self._unlogged.add(usage)
        if not wants_reuse:
            return
        if usage.reused + usage.recomputed > usage.encoded:  # some document's KV was there
            self._misses_in_a_row = 0
        elif usage.prompt_tokens - usage.prefix_hit >= LONG_PROMPT_TOKENS:
            self._misses_in_a_row += 1
            self._warn_if_due(usage)

    def log_if_due(self) -> None:
        """Log the share of the prompts since the last line, if there were any and that line is old enough."""
        recent = self._unlogged
        if not recent.prompts or self._clock() - self._logged_at < LOG_INTERVAL_SECONDS:
            return
        log.info(
            f"reused {recent.cached_share:.0%} of {recent.tokens:,} prompt tokens "
            f"({recent.cached - recent.prefix_hit:,} of documents, {recent.prefix_hit:,} of prefixes); "
            f"{self.total.cached_share:.0%} since the start"
        )
        self._unlogged = TokenCounts()
        self._logged_at = self._clock()

    def _warn_if_due(self, latest: Usage) -> None:
        if self._misses_in_a_row < MISSES_BEFORE_WARNING or self._clock() - self._warned_at < WARNING_INTERVAL_SECONDS:
            return
        if latest.encoded:
            advice = NEW_DOCUMENTS_ADVICE
        else:
            advice = NOT_FOUND_ADVICE if self._detects_documents else NOT_MARKED_ADVICE
        log.warning("the last %d long prompts reused no document's KV. %s.", self._misses_in_a_row, advice)
        self._warned_at = self._clock()
