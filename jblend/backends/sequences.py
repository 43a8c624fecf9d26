"""What the back end keeps of each running sequence: its sampling settings, its page table and its token counts.

The last two stay on the device, and a step uploads only the entries that changed. The host keeps a copy of both and
compares, so it needs no word of pauses, cancellations or plans that ran twice.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from jblend.backends.outputs import Output, Wants, draw_settings
from jblend.backends.programs import Tables
from jblend.host.interrupts import uninterrupted
from jblend.messages.plan import PageTable, SamplingMetadata
from jblend.model.parallel import TensorParallel
from jblend.ops.sampling import DRAW_SETTINGS

CHANGES_AT_ONCE = 512  # of each table
# A token's count, as `ops.sampling.sample` takes it: one bit if it is in the prompt, and 15 for the answer.
IN_PROMPT, IN_ANSWER, MOST_COUNTED = 1, 2, 2**15 - 1


class Sequences:
    """Gives each sequence a slot, which is its row in every table. It keeps that until another needs one.

    Writes are in such an order that Ctrl-C between any two leaves work to repeat, and nothing wrong.
    """

    def __init__(self, slots: int, width: int, vocabulary: int, parallel: TensorParallel) -> None:
        self._pages = _Mirror(slots, width, np.int32)
        self._counts = _Mirror(slots, vocabulary, np.uint16)
        zeros = (np.zeros_like(each.values) for each in (self._pages, self._counts))
        self.on_device = Tables(*(parallel.put(each, jax.P()) for each in zeros))
        self.slots: dict[int, int] = {}  # by request
        self.settings = np.zeros(slots, DRAW_SETTINGS)
        self._wants = np.zeros((slots, len(Wants._fields)), bool)
        self._last_pages: list[PageTable | None] = [None] * slots  # a plan's arrays never change, so `is` compares them
        self._counted: dict[int, tuple[np.ndarray, int]] = {}  # by slot: a sequence's tokens, and how many are counted

    def __len__(self) -> int:
        return len(self.settings)

    def seat(self, requests: Sequence[int], metadata: Sequence[SamplingMetadata], pages: Sequence[PageTable]) -> None:
        """Give a step's sequences their slots, and note their page tables."""
        if not all(map(self.slots.__contains__, requests)):
            with uninterrupted():
                self._assign(requests, metadata)
        for slot, table in zip(map(self.slots.__getitem__, requests), pages, strict=True):
            if self._last_pages[slot] is not table:
                self._last_pages[slot] = None
                self._pages.write(slot, table[: self._pages.width])
                self._last_pages[slot] = table

    def wants(self, slots: np.ndarray) -> Wants:
        return Wants(*self._wants[slots].any(0).tolist())

    def count_tokens(self, outputs: Sequence[Output], slots: np.ndarray) -> None:
        """For each row with a penalty, count the tokens up to its own. Mostly that is one more than a step ago."""
        counts = self._counts
        penalized = self._wants[slots, Wants._fields.index("penalties")].tolist()
        for (_, sampling_metadata, tokens, position, scoring), slot, counted in zip(
            outputs, slots.tolist(), penalized, strict=True
        ):
            if not counted or scoring or position + 1 < sampling_metadata.prompt_length:
                continue
            before, stop = self._counted.pop(slot, (None, 0))
            if before is tokens and stop == position:
                counts.add(slot, tokens.item(position), IN_ANSWER, most=IN_ANSWER * MOST_COUNTED + IN_PROMPT)
            else:  # it is new here, or is a beam that went on from another's tokens
                in_answer = np.bincount(tokens[sampling_metadata.prompt_length : position + 1], minlength=counts.width)
                row = IN_ANSWER * in_answer.clip(max=MOST_COUNTED)
                row[tokens[: sampling_metadata.prompt_length]] |= IN_PROMPT
                counts.write(slot, row)
            self._counted[slot] = tokens, position + 1

    @property
    def overflows(self) -> bool:
        """Whether there are more changes than one call can take."""
        return max(len(self._pages.unsent), len(self._counts.unsent)) > CHANGES_AT_ONCE

    def changes(self) -> Tables:
        """The next entries to upload. Call `sent` when a program has taken them."""
        return Tables(self._pages.changes(), self._counts.changes())

    def sent(self, on_device: Tables) -> None:
        self.on_device = on_device
        for unsent in (self._pages.unsent, self._counts.unsent):
            del unsent[:CHANGES_AT_ONCE]

    def _assign(self, requests: Sequence[int], metadata: Sequence[SamplingMetadata]) -> None:
        """A new request takes an unused slot, or else that of the oldest which is not in this step."""
        present = set(requests)
        absent = iter([request for request in self.slots if request not in present])
        for request, sampling_metadata in zip(requests, metadata, strict=True):
            if request not in self.slots:
                slot = len(self.slots) if len(self.slots) < len(self) else self.slots.pop(next(absent))
                self.slots[request] = slot
                self.settings[slot] = draw_settings(sampling_metadata, self._counts.width)
                self._wants[slot] = Wants.of(sampling_metadata.sampling)
                self._counted.pop(slot, None)


class _Mirror:
    """The host's copy of a table. `unsent` has the flat index of each entry that the device has yet to get."""

    def __init__(self, rows: int, width: int, dtype: Any) -> None:
        self.width, self.values = width, np.zeros((rows, width), dtype)
        self.unsent: list[int] = []
        self._flat = self.values.reshape(-1).data  # quicker than NumPy for one entry
        self._no_changes = np.full((3, CHANGES_AT_ONCE), rows, np.int32)

    def write(self, row: int, values: np.ndarray) -> None:
        """Overwrite the start of a row."""
        old = self.values[row, : len(values)]
        self.unsent += ((old != values).nonzero()[0] + row * self.width).tolist()
        old[:] = values

    def add(self, row: int, column: int, amount: int, most: int) -> None:
        """Add to one entry, unless that would take it past `most`."""
        index = row * self.width + column
        if self._flat[index] + amount <= most:
            self.unsent.append(index)
            self._flat[index] += amount

    def changes(self) -> Int[np.ndarray, "3 changes"]:
        """The rows, columns and values of the first unsent entries, padded with a row past the end."""
        if not self.unsent:
            return self._no_changes
        changes, entries = self._no_changes.copy(), np.array(self.unsent[:CHANGES_AT_ONCE])
        changes[:, : len(entries)] = *np.divmod(entries, self.width), self.values.take(entries)
        return changes
