"""Everything that a plan is made from, and the one way in and the one way out for a request."""

from bisect import bisect_left, bisect_right, insort
from collections import Counter
from operator import attrgetter
from typing import Any, NamedTuple

from jblend.config.limits import Limits
from jblend.messages.plan import PageTable
from jblend.scheduler.kv_state import EMPTY
from jblend.scheduler.pages import PagePool
from jblend.scheduler.sequence import Sequence
from jblend.store.memory import ChunkCache

BY_PRIORITY = attrgetter("priority")
STAT_BY_FINISH_REASON = {"stop": "completed", "length": "completed", "cancelled": "cancelled", "error": "failed"}


class UnfinishedBuild(NamedTuple):
    """A build that spans iterations, and how far it has come."""

    sequence_id: int
    key: bytes
    pages: PageTable
    outputs: tuple[Any, ...]  # the back end's, for each call that has run


class State:
    """The queues, the page pool and the chunk cache.

    Both queues are in order of arrival, so a preempted request waits ahead of all that came after it.
    A parent is in neither while its children run, and they are in neither at other times.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pool = PagePool(limits.pages)
        self.cache = ChunkCache(limits.chunk_cache_bytes)
        self.open: dict[int, Sequence] = {}  # by id, from submission until they have finished and been released
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.parent_ids: set[int] = set()  # of the open requests that have children
        self.retained: dict[int, PageTable] = {}  # the pages of ended requests that are being inspected
        self.unfinished_build: UnfinishedBuild | None = None  # it has the scratch pages to itself
        self.starved: int | None = None  # `Plan.starved` of the last plan
        self.counts: Counter[str] = Counter()  # for `Stats`

    def num_arrived(self, now: float) -> int:
        """Return how many of the waiting requests have reached their arrival time."""
        return bisect_right(self.waiting, now, key=attrgetter("arrival"))

    def submit(self, sequence: Sequence) -> None:
        self.open |= {member.id: member for member in (sequence, *sequence.children)}
        if sequence.children:
            self.parent_ids.add(sequence.id)
        self.move(sequence, self.waiting)

    def move(self, sequence: Sequence, target: list[Sequence] | None) -> None:
        """Take a sequence out of the queue that it is in, if any, and put it into `target`."""
        for queue in (self.running, self.waiting):
            index = bisect_left(queue, sequence.priority, key=BY_PRIORITY)
            if index < len(queue) and queue[index] is sequence:
                del queue[index]
                break
        if target is not None:
            insort(target, sequence, key=BY_PRIORITY)

    def release(self, sequence: Sequence) -> None:
        """Free all that a sequence and its children hold. It leaves if it has finished, and is otherwise preempted."""
        for child in [child for child in sequence.children if child.id in self.open]:
            if sequence.finish_reason:
                child.finish(sequence.finish_reason)
            self.release(child)
        if sequence.finish_reason and sequence.request.inspected:
            self.retained[sequence.id] = sequence.kv.pages
            self.pool.share(self.pool_pages(sequence.kv.pages))
        self.vacate(sequence)
        if sequence.finish_reason:
            del self.open[sequence.id]
            self.parent_ids.discard(sequence.id)
            self.count_finished(sequence, sequence.finish_reason)
        else:
            sequence.preempt()
            if not sequence.is_child:
                self.move(sequence, self.waiting)
                self.counts["preemptions"] += 1

    def vacate(self, sequence: Sequence) -> None:
        """Take a sequence out of its queue, and give back its pages and its pins."""
        self.move(sequence, None)
        self.pool.release(self.pool_pages(sequence.kv.pages))
        self.note_peaks(peak_pages_cached=len(self.pool.cached))
        if self.unfinished_build and self.unfinished_build.sequence_id == sequence.id:
            self.unfinished_build = None  # some of its work was in the sequence's pages
        sequence.kv.clear()
        sequence.blend.unpin_all(self.cache)
        sequence.blend.start_round(0)

    def release_retained(self, sequence: Sequence) -> None:
        """Free the pages that an ended request kept for its inspection."""
        self.pool.release(self.pool_pages(self.retained.pop(sequence.id, EMPTY)))

    def pool_pages(self, table: PageTable) -> list[int]:
        """Return a table's pages, without the scratch page that stands in for those behind a window."""
        return table[table < self.limits.pages].tolist()

    def free_pages_behind_windows(self, sequence: Sequence) -> None:
        """Give back the pages that the sliding windows have passed. A scratch page stands in, and is never seen."""
        limits = self.limits
        if not sequence.blend.is_complete or sequence.request.continuations or sequence.request.inspected:
            return
        scratch_page = limits.pages
        for layer_group, (window, sinks) in enumerate(limits.windows):
            first_visible = max(sequence.next_position - window + 1, 0) if window else 0
            # The table has an entry for each group of layers, side by side, for every `page_size` positions.
            stop = first_visible // limits.page_size * limits.num_layer_groups
            entries = slice(limits.pages_for(sinks) + layer_group, stop, limits.num_layer_groups)
            passed = sequence.kv.pages[entries]
            if len(passed) and passed[-1] < scratch_page:
                self.pool.release(self.pool_pages(passed))
                sequence.kv.replace_pages(entries, scratch_page)
        self.note_peaks(peak_pages_cached=len(self.pool.cached))

    def count_finished(self, sequence: Sequence, reason: str) -> None:
        """Count a request in `Stats`. Children, and requests that only encode, are left out."""
        if not sequence.is_child and not sequence.request.encode_only:
            self.counts[STAT_BY_FINISH_REASON[reason]] += 1

    def note_peaks(self, **values: int) -> None:
        for name, value in values.items():
            self.counts[name] = max(self.counts[name], value)
