"""What the back end keeps of each running sequence: its sampling parameters, its page table and its token counts.

The last two stay on the device, and a step uploads only the entries that changed. The host keeps a copy of both and
compares, so it needs no word of preemptions, cancellations or plans that ran twice.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from jblend.backends.outputs import OutputRow, SamplingNeeds, sampling_record
from jblend.backends.programs import Tables
from jblend.host.interrupts import uninterrupted
from jblend.messages.plan import PageTable, SamplingMetadata
from jblend.model.parallel import TensorParallel
from jblend.ops.sampling import SAMPLING_RECORD

CHANGES_AT_ONCE = 512  # the entries of each table that one call can upload
# An entry of `ops.sampling.TokenCounts` has 16 bits: the lowest for the prompt, and 15 that count in the answer.
IN_PROMPT = 1
ONCE_IN_ANSWER = 2
MAX_TIMES_IN_ANSWER = 2**15 - 1
MAX_COUNT_ENTRY = ONCE_IN_ANSWER * MAX_TIMES_IN_ANSWER + IN_PROMPT


class SequenceSlots:
    """Gives each sequence a slot, which is its row in every table. It keeps that until another needs one.

    Writes are in such an order that Ctrl-C between any two leaves work to repeat, and nothing wrong.
    """

    def __init__(self, slots: int, table_width: int, vocabulary: int, parallel: TensorParallel) -> None:
        self._page_tables = _HostCopy(slots, table_width, np.int32)
        self._token_counts = _HostCopy(slots, vocabulary, np.uint16)
        zeros = (np.zeros_like(table.values) for table in (self._page_tables, self._token_counts))
        self.device_tables = Tables(*(parallel.device_put(table, jax.P()) for table in zeros))
        self.slot_by_sequence: dict[int, int] = {}
        self.sampling_records = np.zeros(slots, SAMPLING_RECORD)
        self._needs = np.zeros((slots, len(SamplingNeeds._fields)), bool)
        self._last_pages: list[PageTable | None] = [None] * slots  # a plan's arrays never change, so `is` compares them
        self._counted: dict[int, tuple[np.ndarray, int]] = {}  # by slot: a sequence's tokens, and how many are counted

    def __len__(self) -> int:
        return len(self.sampling_records)

    def assign(
        self, sequence_ids: Sequence[int], metadata: Sequence[SamplingMetadata], pages: Sequence[PageTable]
    ) -> None:
        """Give a slot to each of a step's sequences that has none, and note the changes to their page tables."""
        if not all(map(self.slot_by_sequence.__contains__, sequence_ids)):
            with uninterrupted():
                self._assign_new(sequence_ids, metadata)
        for slot, page_table in zip(map(self.slot_by_sequence.__getitem__, sequence_ids), pages, strict=True):
            if self._last_pages[slot] is not page_table:
                self._last_pages[slot] = None  # in case the write is interrupted
                self._page_tables.write(slot, page_table[: self._page_tables.width])
                self._last_pages[slot] = page_table

    def sampling_needs(self, slots: np.ndarray) -> SamplingNeeds:
        """Return what any of the sequences in these slots needs."""
        return SamplingNeeds(*self._needs[slots].any(0).tolist())

    def count_tokens(self, rows: Sequence[OutputRow], slots: np.ndarray) -> None:
        """For each row with a penalty, count the tokens up to its own. Mostly that is one more than a step ago."""
        counts = self._token_counts
        penalized = self._needs[slots, SamplingNeeds._fields.index("penalties")].tolist()
        for row, slot, has_penalty in zip(rows, slots.tolist(), penalized, strict=True):
            _, metadata, tokens, position, scoring = row
            if not has_penalty or scoring or position + 1 < metadata.prompt_length:
                continue
            counted_tokens, counted_length = self._counted.pop(slot, (None, 0))
            if counted_tokens is tokens and counted_length == position:
                counts.add(slot, tokens.item(position), ONCE_IN_ANSWER, limit=MAX_COUNT_ENTRY)
            else:  # it is new here, or is a beam that went on from another's tokens
                times_in_answer = np.bincount(tokens[metadata.prompt_length : position + 1], minlength=counts.width)
                entries = ONCE_IN_ANSWER * times_in_answer.clip(max=MAX_TIMES_IN_ANSWER)
                entries[tokens[: metadata.prompt_length]] |= IN_PROMPT
                counts.write(slot, entries)
            self._counted[slot] = (tokens, position + 1)

    @property
    def has_too_many_changes(self) -> bool:
        """Whether more changes wait than one call can upload."""
        return max(len(self._page_tables.dirty), len(self._token_counts.dirty)) > CHANGES_AT_ONCE

    def changes(self) -> Tables:
        """Return the next entries to upload. Call `mark_uploaded` when a program has taken them."""
        return Tables(self._page_tables.changes(), self._token_counts.changes())

    def mark_uploaded(self, device_tables: Tables) -> None:
        """Keep the tables that a program returned, and forget the changes that it was given."""
        self.device_tables = device_tables
        del self._page_tables.dirty[:CHANGES_AT_ONCE]
        del self._token_counts.dirty[:CHANGES_AT_ONCE]

    def _assign_new(self, sequence_ids: Sequence[int], metadata: Sequence[SamplingMetadata]) -> None:
        """Give each new sequence an unused slot, or else that of the oldest sequence that is not in this step."""
        slots = self.slot_by_sequence
        in_step = set(sequence_ids)
        evictable = iter([id for id in slots if id not in in_step])
        for id, sampling_metadata in zip(sequence_ids, metadata, strict=True):
            if id not in slots:
                slot = len(slots) if len(slots) < len(self) else slots.pop(next(evictable))
                slots[id] = slot
                self.sampling_records[slot] = sampling_record(sampling_metadata, vocabulary=self._token_counts.width)
                self._needs[slot] = SamplingNeeds.of(sampling_metadata)
                self._counted.pop(slot, None)


class _HostCopy:
    """The host's copy of a table on the device. `dirty` has the flat index of each entry that is yet to be uploaded."""

    def __init__(self, rows: int, width: int, dtype: Any) -> None:
        self.width = width
        self.values = np.zeros((rows, width), dtype)
        self.dirty: list[int] = []
        self._flat = self.values.reshape(-1).data  # a memoryview is quicker than NumPy for one entry
        self._no_changes = np.full((3, CHANGES_AT_ONCE), rows, np.int32)

    def write(self, row: int, values: np.ndarray) -> None:
        """Overwrite the start of a row."""
        current = self.values[row, : len(values)]
        self.dirty += ((current != values).nonzero()[0] + row * self.width).tolist()
        current[:] = values

    def add(self, row: int, column: int, amount: int, limit: int) -> None:
        """Add to one entry, unless that would take it past `limit`."""
        index = row * self.width + column
        if self._flat[index] + amount <= limit:
            self.dirty.append(index)
            self._flat[index] += amount

    def changes(self) -> Int[np.ndarray, "3 changes"]:
        """Return the rows, columns and values of the first dirty entries, padded with a row past the end."""
        if not self.dirty:
            return self._no_changes
        changes = self._no_changes.copy()
        indices = np.array(self.dirty[:CHANGES_AT_ONCE])
        rows, columns = np.divmod(indices, self.width)
        changes[:, : len(indices)] = (rows, columns, self.values.take(indices))
        return changes
