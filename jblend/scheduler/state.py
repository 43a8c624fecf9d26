"""Everything that a plan is made from, and the one way in and the one way out for a request."""

from bisect import bisect_left, bisect_right, insort
from collections import Counter
from operator import attrgetter

from jblend.config.limits import Limits
from jblend.messages.plan import PageTable, read_only
from jblend.scheduler.pages import PagePool
from jblend.scheduler.sequence import NOTHING, Sequence
from jblend.store.memory import ChunkCache

RANK = attrgetter("rank")
COUNTED_AS = {"stop": "completed", "length": "completed", "cancelled": "cancelled", "error": "failed"}


class State:
    """`waiting` and `running` are in order of arrival, so a paused request waits ahead of all that came after it."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pool, self.cache = PagePool(limits.pages), ChunkCache(limits.chunk_cache_bytes)
        self.open: dict[int, Sequence] = {}
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.trunks: set[int] = set()  # the open requests that have branches
        self.retained: dict[int, PageTable] = {}  # the pages of ended requests that are being inspected
        self.starved: int | None = None
        self.counts: Counter[str] = Counter()

    def due(self, now: float) -> int:
        """How many of the waiting have arrived."""
        return bisect_right(self.waiting, now, key=attrgetter("arrival"))

    def submit(self, sequence: Sequence) -> None:
        self.open |= {each.id: each for each in (sequence, *sequence.branches)}
        self.trunks |= {sequence.id} if sequence.branches else set()
        self.move(sequence, self.waiting)

    def move(self, sequence: Sequence, queue: list[Sequence] | None) -> None:
        """A trunk is in no queue while its branches run, and nor are they at other times."""
        if sequence.queue is not None:
            del sequence.queue[bisect_left(sequence.queue, sequence.rank, key=RANK)]
        if queue is not None:
            insort(queue, sequence, key=RANK)
        sequence.queue = queue

    def release(self, sequence: Sequence) -> None:
        """End it, with its branches. If it has no `finish_reason` it is paused, and waits again."""
        for branch in [each for each in sequence.branches if each.id in self.open]:
            branch.finish_reason = branch.finish_reason or sequence.finish_reason
            self.release(branch)
        if sequence.finish_reason and sequence.request.inspected:
            self.retained[sequence.id] = sequence.pages
            self.pool.share(self.held(sequence.pages))
        self.vacate(sequence)
        if sequence.finish_reason:
            del self.open[sequence.id]
            self.trunks.discard(sequence.id)
            if sequence.group_id == sequence.id and not sequence.request.encode_only:
                self.counts[COUNTED_AS[sequence.finish_reason]] += 1
        elif sequence.group_id == sequence.id:
            self.move(sequence, self.waiting)
            self.counts["preemptions"] += 1

    def vacate(self, sequence: Sequence) -> None:
        """Give back its pages, its place and its pins."""
        self.move(sequence, None)
        self.pool.release(self.held(sequence.pages))
        self.note_peaks(peak_pages_cached=len(self.pool.cached))
        self.unpin(sequence)
        sequence.pages, sequence.pending = NOTHING, NOTHING
        sequence.room, sequence.placed, sequence.published, sequence.decoding = 0, 0, 0, False
        sequence.drift, sequence.shown, sequence.offer = [], 0, None

    def release_retained(self, sequence: Sequence) -> None:
        """Free the pages that an ended request kept for its inspection."""
        self.pool.release(self.held(self.retained.pop(sequence.id, NOTHING)))

    def held(self, pages: PageTable) -> list[int]:
        return pages[pages < self.limits.pages].tolist()

    def slide(self, sequence: Sequence) -> None:
        """Give back the pages that its windows have passed. A scratch page stands in for them, and is never seen."""
        limits, request = self.limits, sequence.request
        if (
            sequence.selected is None
            or sequence.placed < len(request.chunks)
            or request.continuations
            or request.inspected
        ):
            return
        for group, (size, sinks) in enumerate(limits.windows):
            stop = max(sequence.upcoming - size + 1, 0) // limits.page_size * limits.groups if size else 0
            passed = slice(limits.pages_for(sinks) + group, stop, limits.groups)
            if len(pages := sequence.pages[passed]) and pages[-1] < limits.pages:
                self.pool.release(self.held(pages))
                table = sequence.pages.copy()
                table[passed] = limits.pages
                sequence.pages = read_only(table)
        self.note_peaks(peak_pages_cached=len(self.pool.cached))

    def unpin(self, sequence: Sequence) -> None:
        for key in sequence.pins:
            self.cache.unpin(key)
        sequence.pins.clear()
        sequence.fetched.clear()
        self.cache.trim()

    def note_peaks(self, **now: int) -> None:
        for name, value in now.items():
            self.counts[name] = max(self.counts[name], value)
