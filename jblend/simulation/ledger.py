"""A pool that holds no KV, only a record of whose token is in each slot, and that refuses a wrong read."""

import numpy as np
from jaxtyping import Int, UInt64

from jblend.config.limits import Limits
from jblend.config.model import Window
from jblend.messages.plan import Build, Compute, PageTable, Placement, Probe

# A slot's owner is the id of the one request that may read it, or one of these.
ANYBODY = -1  # it holds what full prefill would, so any request with the same tokens may read it
NOBODY = -2  # it holds nothing of use
LATER_TURNS = -3  # it is of a blended round that the prefix cache has given to a later turn

Positions = Int[np.ndarray, " tokens"]
Hashes = UInt64[np.ndarray, " tokens"]


class WrongRead(AssertionError):
    """The scheduler has a fault: on a device this plan would give a wrong answer."""


class Ledger:
    """Keeps a hash in place of each slot's KV, and checks it whenever a row attends to the slot.

    A slot that was placed from the chunk cache has the token hash: that of its own token and position.
    A slot that was computed has the context hash: the sum of the token hashes up to its position.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        shape = (limits.pages + limits.scratch_pages, limits.page_size)
        self._hashes = np.zeros(shape, np.uint64)
        self._owners = np.full(shape, NOBODY)
        self._placed = np.zeros(shape, bool)
        self._probed = np.zeros(shape, bool)  # a probe wrote it, which stops short of the last layer
        self._drift_passed = np.zeros(shape, bool)  # the drift pass has rewritten the slot's first layers
        # They are odd, so that two tokens at one position never hash alike.
        self._position_factors = np.random.default_rng(0).integers(2**63, size=limits.context, dtype=np.uint64) * 2 + 1

    def erase(self, pages: PageTable) -> None:
        self._owners[pages] = NOBODY

    def share_rounds(self, pages: PageTable) -> None:
        """Let others read the blended slots of a conversation's prefix hit. A wrong one changes the rows' hashes."""
        owners = self._owners[pages]
        self._owners[pages] = np.where(owners >= 0, LATER_TURNS, owners)

    def build(self, build: Build) -> None:
        """Spoil the pages that a build works in. One that goes on from an earlier plan must find them untouched."""
        pages = build.pages
        signature = hash((build.sequence_id, build.key)) % 2**63
        if build.earlier_outputs and (self._hashes[pages] != signature).any():
            raise WrongRead(f"the build of request {build.sequence_id} went on in pages that were overwritten")
        self.erase(pages)
        self._hashes[pages] = signature

    def copy(self, source: int, target: int) -> None:
        for record in (self._hashes, self._owners, self._placed, self._probed, self._drift_passed):
            record[target] = record[source]

    def place(self, placement: Placement) -> None:
        """Write a cached chunk into its request's pages."""
        chunk = placement.chunk
        positions = np.arange(chunk.start, chunk.stop)
        ids = chunk.ids[chunk.rows.start : chunk.rows.stop]
        token_hashes = (np.array(ids, np.uint64) + np.uint64(1)) * self._position_factors[positions]
        for pages in self._tables_by_group(placement.pages):
            self._write(pages, positions, token_hashes, placement.sequence_id, placed=True)

    def run_drift_pass(self, placement: Placement) -> int:
        """Mark the rows of CacheBlend's pass, check what they read, and return a hash of the tokens up to their end.

        Every earlier slot must be computed, as a prefix is, or have gone through the pass itself.
        """
        length = int(placement.drift_positions[-1]) + 1
        for pages in self._tables_by_group(placement.pages):
            self._drift_passed[self._slots(pages, placement.drift_positions)] = True
            readable = np.isin(_by_position(self._owners, pages, length), (ANYBODY, LATER_TURNS, placement.sequence_id))
            computed = readable & ~_by_position(self._placed | self._probed, pages, length)
            if not (computed | _by_position(self._drift_passed, pages, length)).all():
                raise WrongRead(f"the drift pass of request {placement.sequence_id} read a slot that holds nothing")
        return hash(tuple(placement.tokens[:length].tolist())) % 2**63

    def compute(self, work: Compute | Probe) -> Hashes:
        """Write the rows' slots, check every slot that they attend to, and return a hash of those for each row."""
        length = int(work.positions[-1]) + 1
        token_hashes = (work.tokens[:length].astype(np.uint64) + np.uint64(1)) * self._position_factors[:length]
        tables = self._tables_by_group(work.pages[: self._limits.pages_for(length)])
        groups = zip(tables, self._limits.windows, strict=True)
        by_group = [self._attend(work, pages, window, token_hashes) for pages, window in groups]
        return by_group[0] if len(by_group) == 1 else np.sum(by_group, 0)

    def _attend(self, work: Compute | Probe, pages: PageTable, window: Window, token_hashes: Hashes) -> Hashes:
        """Do `compute` for one group of layers, which has its own pages and sliding window."""
        positions = work.positions
        length = len(token_hashes)
        context_hashes = token_hashes.cumsum()
        reader = work.sequence_id if isinstance(work, Probe) else work.sampling_metadata.group_id
        self._write(pages, positions, context_hashes[positions], reader, placed=False)

        hashes = _by_position(self._hashes, pages, length)
        owners = _by_position(self._owners, pages, length)
        placed = _by_position(self._placed, pages, length)
        valid = (hashes == np.where(placed, token_hashes, context_hashes)) & np.isin(
            owners, (reader, ANYBODY, LATER_TURNS)
        )
        if not isinstance(work, Probe):
            valid &= ~_by_position(self._probed, pages, length)
        window_starts = np.maximum(positions - (window.size or length) + 1, window.sinks)
        unseen = slice(window.sinks, window_starts[0])  # by every row, so those pages may have been freed
        valid[unseen] = True
        placed[unseen] = False
        if not valid.all():
            position = int(valid.argmin())
            owner = owners[position]
            contents = {ANYBODY: "another prefix", NOBODY: "nothing"}.get(owner, f"a token of request {owner}")
            page = pages[position // self._limits.page_size]
            raise WrongRead(f"request {work.sequence_id} read position {position} in page {page}: {contents}")

        if isinstance(work, Probe):
            self._probed[self._slots(pages, positions)] = True
        else:  # rows before the first placed slot have seen no cached KV
            exact = positions[positions < placed.argmax()] if placed.any() else positions
            self._write(pages, exact, context_hashes[exact], ANYBODY, placed=False)

        # A row's hash is the sum over its window and the sinks. A slot that had the drift pass counts one more.
        slot_hashes = hashes + _by_position(self._drift_passed, pages, length).astype(np.uint64)
        sums = np.append(np.uint64(0), slot_hashes).cumsum()
        return sums[positions + 1] - sums[np.minimum(window_starts, length)] + sums[min(window.sinks, length)]

    def _tables_by_group(self, pages: PageTable) -> Int[np.ndarray, "groups columns"]:
        return pages.reshape(-1, self._limits.num_layer_groups).T

    def _slots(self, pages: PageTable, positions: Positions) -> tuple[np.ndarray, np.ndarray]:
        """Return each position's page, and its offset in that page."""
        return pages[positions // self._limits.page_size], positions % self._limits.page_size

    def _write(self, pages: PageTable, positions: Positions, hashes: Hashes | int, owner: int, placed: bool) -> None:
        slots = self._slots(pages, positions)
        self._hashes[slots] = hashes
        self._owners[slots] = owner
        self._placed[slots] = placed
        self._probed[slots] = False
        self._drift_passed[slots] = False


def _by_position(record: np.ndarray, pages: PageTable, length: int) -> np.ndarray:
    """Return a copy of what a [pages, page_size] record has for a sequence's first `length` positions."""
    return record[pages].ravel()[:length]
