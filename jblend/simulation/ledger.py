"""A pool that holds no KV, only a record of whose token is in each slot, and that refuses a wrong read."""

import numpy as np

from jblend.config.limits import Limits
from jblend.config.model import Window
from jblend.messages.plan import Compute, PageTable, Placement, Probe

EXACT, BLANK = -1, -2  # owners: anybody with the same tokens may read an exact slot, and nobody a blank one


class WrongRead(AssertionError):
    """The scheduler has a fault: on a device this plan would give a wrong answer."""


class Ledger:
    """A placed slot is marked by its token and position, and a computed one by every token up to it."""

    def __init__(self, limits: Limits) -> None:
        shape, self._limits = (limits.pages + limits.scratch_pages, limits.page_size), limits
        self._marks, self._owners = np.zeros(shape, np.uint64), np.full(shape, BLANK)
        self._placed, self._renewed = np.zeros((2, *shape), bool)
        self._by_position = np.random.default_rng(0).integers(2**63, size=limits.context, dtype=np.uint64) * 2 + 1

    def erase(self, pages: PageTable) -> None:
        self._owners[pages] = BLANK

    def copy(self, source: int, target: int) -> None:
        for each in (self._marks, self._owners, self._placed, self._renewed):
            each[target] = each[source]

    def place(self, placement: Placement) -> None:
        chunk = placement.chunk
        positions = np.arange(len(chunk.ids)) + chunk.start
        marks = (np.array(chunk.ids, np.uint64) + np.uint64(1)) * self._by_position[positions]
        for pages in self._tables(placement.pages):
            self._write(pages, positions, marks, placement.request, placed=True)

    def renew(self, placement: Placement) -> int:
        """The drift pass. It reads the prefix or brings it along, and every chunk before. Returns a hash of them."""
        stop = int(placement.drift_positions[-1]) + 1
        for pages in self._tables(placement.pages):
            self._renewed[self._slots(pages, placement.drift_positions)] = True
            owners, renewed = (each[pages].ravel()[:stop] for each in (self._owners, self._renewed))
            if not (renewed | (owners == EXACT)).all():
                raise WrongRead(f"the drift pass of request {placement.request} read a slot that nothing had written")
        return hash(tuple(placement.tokens[:stop].tolist())) % 2**63

    def compute(self, work: Compute | Probe) -> np.ndarray:
        """Write the rows, and check all that they read. Returns for each row a hash of what it sees."""
        count = int(work.positions[-1]) + 1
        alone = (work.tokens[:count].astype(np.uint64) + np.uint64(1)) * self._by_position[:count]
        tables = self._tables(work.pages[: self._limits.pages_for(count)])
        seen = [self._attend(work, *each, alone) for each in zip(tables, self._limits.windows, strict=True)]
        return seen[0] if len(seen) == 1 else np.sum(seen, 0)

    def _attend(self, work: Compute | Probe, pages: PageTable, window: Window, alone: np.ndarray) -> np.ndarray:
        positions, count, in_context = work.positions, len(alone), alone.cumsum()
        owner = work.request if isinstance(work, Probe) else work.sampling_metadata.group_id
        self._write(pages, positions, in_context[positions], owner, placed=False)
        marks, owners, placed = (each[pages].ravel()[:count] for each in (self._marks, self._owners, self._placed))
        right = (marks == np.where(placed, alone, in_context)) & ((owners == owner) | (owners == EXACT))
        first = np.maximum(positions - (window.size or count) + 1, window.sinks)  # that each row sees, past the sinks
        right[window.sinks : first[0]], placed[window.sinks : first[0]] = True, False
        if not right.all():
            at = int(right.argmin())
            holder = {EXACT: "another prefix", BLANK: "nothing"}.get(owners[at], f"a token of request {owners[at]}")
            page = pages[at // self._limits.page_size]
            raise WrongRead(f"request {work.request} read position {at} from page {page}, which holds {holder}")
        if isinstance(work, Probe):  # its rows stop short of the last layer
            self._write(pages, positions, 0, BLANK, placed=False)
        else:
            exact = positions[positions < placed.argmax()] if placed.any() else positions
            self._write(pages, exact, in_context[exact], EXACT, placed=False)
        sums = np.append(np.uint64(0), marks + self._renewed[pages].ravel()[:count]).cumsum()
        return sums[positions + 1] - sums[np.minimum(first, count)] + sums[min(window.sinks, count)]

    def _tables(self, pages: PageTable) -> np.ndarray:
        return pages.reshape(-1, self._limits.groups).T

    def _slots(self, pages: PageTable, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return pages[positions // self._limits.page_size], positions % self._limits.page_size

    def _write(
        self, pages: PageTable, positions: np.ndarray, marks: np.ndarray | int, owner: int, placed: bool
    ) -> None:
        slots = self._slots(pages, positions)
        self._marks[slots], self._owners[slots], self._placed[slots] = marks, owner, placed
        self._renewed[slots] = False
