"""The page allocator. A page is free, in use by one sequence or more, or cached: unused, but kept for its prefix."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from jblend.scheduler.prefix import PrefixIndex


class PagePool:
    """The free list, the reference counts and the prefix cache."""

    def __init__(self, num_pages: int) -> None:
        self.free = list(range(num_pages))[::-1]  # taken from the end
        self.cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self.ref_counts = [0] * num_pages
        self.num_shared = 0  # pages with several owners
        self.prefix_index = PrefixIndex()

    @property
    def num_in_use(self) -> int:
        return len(self.ref_counts) - len(self.free) - len(self.cached)

    def evict(self, pages: Iterable[int]) -> None:
        """Move cached pages to the free list."""
        for page in pages:
            del self.cached[page]
            self.prefix_index.forget(page)
            self.free.append(page)

    def allocate(self, pages: Sequence[int]) -> None:
        """Take the pages of a `PageReservation`. After its evictions they are the end of the free list."""
        del self.free[len(self.free) - len(pages) :]
        for page in pages:
            self.ref_counts[page] = 1

    def share(self, pages: Iterable[int]) -> None:
        """Add an owner to pages that are cached or in use."""
        for page in pages:
            self.cached.pop(page, None)
            self.ref_counts[page] += 1
            if self.ref_counts[page] == 2:
                self.num_shared += 1

    def release(self, pages: Sequence[int]) -> None:
        """Drop an owner of each page. One that has none left is cached if the prefix index has it, and else free.

        The last page goes first, so that eviction takes a prefix from its end, and what is left can still be matched.
        """
        ref_counts = self.ref_counts
        published = self.prefix_index.contents
        for page in reversed(pages):
            ref_counts[page] -= 1
            if ref_counts[page]:
                if ref_counts[page] == 1:
                    self.num_shared -= 1
            elif page in published:
                self.cached[page] = None
            else:
                self.free.append(page)


class PageReservation:
    """The pages that one plan would take. The pool does not change, and the cost does not grow with its size."""

    def __init__(self, pool: PagePool) -> None:
        self.allocated: list[int] = []
        self.evicted: set[int] = set()
        self._pool = pool
        self._eviction_order = iter(pool.cached)
        self._revived: set[int] = set()  # cached pages that were matched, and so cannot be evicted

    @property
    def num_available(self) -> int:
        return len(self._pool.free) + len(self._pool.cached) - len(self.allocated) - len(self._revived)

    def take(self, count: int, matched: Sequence[int] = ()) -> list[int] | None:
        """Reserve the prefix hits `matched`, and return `count` new pages: free ones, and then the oldest cached.

        If there are too few, nothing is reserved and the result is None.
        """
        pool = self._pool
        revived = [page for page in matched if not pool.ref_counts[page] and page not in self._revived]
        if count + len(revived) > self.num_available:
            return None
        self._revived.update(revived)
        num_free = max(len(pool.free) - len(self.allocated), 0)
        pages = pool.free[max(num_free - count, 0) : num_free][::-1]
        while len(pages) < count:
            page = next(self._eviction_order)
            if page not in self._revived:
                pages.append(page)
                self.evicted.add(page)
        self.allocated += pages
        return pages
