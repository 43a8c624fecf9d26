"""What stays on the device for each running sequence: its page table, and its token counts for the penalties.

A step uploads only the entries that changed. The host keeps a copy of both tables and compares, so it needs no word of
pauses, cancellations or plans that ran twice.
"""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from jblend.backends import programs
from jblend.backends.executables import Executables
from jblend.backends.outputs import NO_PENALTIES, Output
from jblend.interrupts import uninterrupted
from jblend.model.split import Split
from jblend.plan import Pages

CHANGES_AT_ONCE = 512  # of each table
MOST_COUNTED = 2**15 - 1  # twice that, and one, fill 16 bits


class SequenceTables:
    """Each sequence has a slot, which is its row in both tables. It keeps it until another needs one."""

    def __init__(self, slots: int, width: int, vocabulary: int, split: Split, executables: Executables) -> None:
        self._executables = executables
        self._pages = _Mirror(slots, width, np.int32)
        self._counts = _Mirror(slots, vocabulary, np.uint16)  # as `ops.sampling.sample` takes them
        zeros = (np.zeros_like(each.values) for each in (self._pages, self._counts))
        self.page_tables, self.token_counts = (split.put(each, jax.P()) for each in zeros)
        self._slots: dict[int, int] = {}  # by request
        self._last_pages: list[Pages | None] = [None] * slots  # a plan's arrays never change, so `is` compares them
        self._counted: dict[int, tuple[np.ndarray, int]] = {}  # by slot: a sequence's tokens, and how many are counted

    def __len__(self) -> int:
        return len(self._last_pages)

    def update(self, requests: Sequence[int], pages: Sequence[Pages], outputs: Sequence[Output]) -> dict[int, int]:
        """Bring the device's tables up to date for one step. Returns the slot of each request."""
        with uninterrupted():
            self._assign(requests)
            for request, table in zip(requests, pages, strict=True):
                slot = self._slots[request]
                if self._last_pages[slot] is not table:
                    self._last_pages[slot] = table
                    self._pages.write(slot, table[: self._pages.values.shape[1]])
            for output in outputs:
                if output.penalties != NO_PENALTIES and not (output.in_prompt or output.scoring):
                    self._count(self._slots[output.request], output)
        while self._pages.unsent or self._counts.unsent:
            self.send()
        return self._slots

    def send(self) -> None:
        """Upload up to `CHANGES_AT_ONCE` changed entries of each table."""
        mirrors = self._pages, self._counts
        entries = [list(islice(each.unsent, CHANGES_AT_ONCE)) for each in mirrors]
        changes = tuple(mirror.changes(some) for mirror, some in zip(mirrors, entries, strict=True))
        call = self._executables.get(programs.update, len(self), ((self.page_tables, self.token_counts),), changes)
        with uninterrupted():  # the call consumes the old tables
            self.page_tables, self.token_counts = call()
            for mirror, some in zip(mirrors, entries, strict=True):
                mirror.unsent.difference_update(some)

    def _assign(self, requests: Sequence[int]) -> None:
        """A new request takes an unused slot, or else that of the oldest which is not in this step."""
        new = [request for request in requests if request not in self._slots]
        if not new:
            return
        present = set(requests)
        absent = iter([request for request in self._slots if request not in present])
        for request in new:
            slot = len(self._slots) if len(self._slots) < len(self) else self._slots.pop(next(absent))
            self._slots[request] = slot
            self._counted.pop(slot, None)

    def _count(self, slot: int, output: Output) -> None:
        """Count the sequence's tokens up to this row's. Mostly that is one more than in the last step."""
        tokens, stop, counts = output.tokens, output.position + 1, self._counts
        prompt = output.asker.prompt
        before, counted = self._counted.get(slot, (None, 0))
        if before is tokens and counted == stop - 1:
            token = int(tokens[counted])
            count = int(counts.values[slot, token])
            counts.write_one(slot, token, count + 2 * (count // 2 < MOST_COUNTED))
        else:  # it is new here, or is a beam that went on from another's tokens
            row = 2 * np.bincount(tokens[prompt:stop], minlength=counts.values.shape[1]).clip(max=MOST_COUNTED)
            row[tokens[:prompt]] |= 1
            counts.write(slot, row)
        self._counted[slot] = tokens, stop


class _Mirror:
    """The host's copy of a table. `unsent` has the flat index of each entry that the device has yet to get."""

    def __init__(self, rows: int, columns: int, dtype: Any) -> None:
        self.values = np.zeros((rows, columns), dtype)
        self.unsent: set[int] = set()

    def write(self, row: int, values: np.ndarray) -> None:
        """Overwrite the start of a row."""
        old = self.values[row, : len(values)]
        self.unsent.update((np.flatnonzero(old != values) + row * self.values.shape[1]).tolist())
        old[:] = values

    def write_one(self, row: int, column: int, value: int) -> None:
        self.values[row, column] = value
        self.unsent.add(row * self.values.shape[1] + column)

    def changes(self, entries: list[int]) -> Int[np.ndarray, "3 changes"]:
        """Their rows, columns and values, padded with a row past the end."""
        changes = np.full((3, CHANGES_AT_ONCE), len(self.values), np.int32)
        if entries:
            rows, columns = np.divmod(entries, self.values.shape[1])
            changes[:, : len(entries)] = rows, columns, self.values[rows, columns]
        return changes
