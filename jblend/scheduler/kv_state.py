"""A sequence's pages, and the positions in them that are still to be computed."""

import numpy as np

from jblend.messages.plan import PageTable, read_only
from jblend.scheduler.prefix import PageHashes, PrefixIndex

EMPTY = read_only(np.zeros(0, np.int32))


class KVState:
    """The sequence's side of paged attention. It only records: `PagePool` counts the owners of each page."""

    __slots__ = ("hashes", "num_prefix_hit_tokens", "num_published_pages", "num_slots", "pages", "pending")

    def __init__(self, hashes: PageHashes) -> None:
        self.hashes = hashes
        self.num_prefix_hit_tokens: int | None = None  # at its first admission
        self.clear()

    def clear(self) -> None:
        self.pages: PageTable = EMPTY
        self.num_slots = 0  # the planner must give it a page before it writes at this position
        self.num_published_pages = 0  # its first pages, that the prefix cache has been offered
        # The positions still to compute, ascending. Until the selection is made these are only the prefix's.
        # While the sequence decodes there are none.
        self.pending = EMPTY

    def set_pages(self, pages: PageTable, num_slots: int) -> None:
        self.pages = pages
        self.num_slots = num_slots

    def note_prefix_hit(self, num_pages: int, num_tokens: int) -> None:
        self.num_published_pages = num_pages
        if self.num_prefix_hit_tokens is None:
            self.num_prefix_hit_tokens = num_tokens

    def set_pending(self, positions: np.ndarray) -> None:
        self.pending = positions

    def note_computed(self, count: int) -> None:
        self.pending = self.pending[count:]

    def replace_pages(self, entries: slice, page: int) -> None:
        """Point these entries at another page. The table is copied, since plans hold the old one."""
        table = self.pages.copy()
        table[entries] = page
        self.pages = read_only(table)

    def publish(self, index: PrefixIndex, num_pages: int) -> None:
        """Offer the prefix cache those of the first `num_pages` pages that it has not been offered."""
        while self.num_published_pages < num_pages:
            index.publish(int(self.pages[self.num_published_pages]), self.hashes, self.num_published_pages)
            self.num_published_pages += 1
