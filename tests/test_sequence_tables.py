"""The tables that stay on the device equal tables made afresh, whatever order sequences come and go in."""

import numpy as np
import pytest

from jblend import Sampling
from jblend.backends import programs
from jblend.backends.outputs import OutputRow
from jblend.backends.sequences import SequenceSlots
from jblend.messages.plan import SamplingMetadata
from jblend.model.parallel import WHOLE

SLOTS, WIDTH, VOCABULARY = 3, 700, 900


@pytest.mark.parametrize("seed", range(3))
def test_after_any_steps_each_slot_has_its_sequences_pages_and_counts(seed):
    random, sequences = np.random.default_rng(seed), SequenceSlots(SLOTS, WIDTH, VOCABULARY, WHOLE)
    new_pages = lambda: random.integers(9999, size=random.integers(1, WIDTH))
    metadata = [
        SamplingMetadata(id, 0, int(random.integers(1, 1500)), Sampling(seed=id, presence_penalty=id % 3), None)
        for id in range(5)
    ]
    tokens = [random.integers(VOCABULARY, size=1600) for _ in metadata]
    pages, positions = [new_pages() for _ in metadata], [each.prompt_length - 1 for each in metadata]
    for _ in range(60):
        running = random.permutation(5)[: random.integers(1, SLOTS + 1)].tolist()
        for id in running:
            positions[id] += int(random.integers(2))  # or the plan runs again
            if random.random() < 0.2:
                pages[id] = new_pages()
            if random.random() < 0.1:  # as a beam does
                tokens[id] = np.append(tokens[id][: metadata[id].prompt_length], random.integers(9, size=100))
        sequences.assign(running, [metadata[id] for id in running], [pages[id] for id in running])
        slots = np.array([sequences.slot_by_sequence[id] for id in running])
        sequences.count_tokens([OutputRow(id, metadata[id], tokens[id], positions[id]) for id in running], slots)
        for _ in range(99):
            more = sequences.has_too_many_changes
            sequences.mark_uploaded(programs.update(sequences.device_tables, sequences.changes()))
            if not more:
                break
        on_device = [np.asarray(each) for each in sequences.device_tables]
        for id, slot in zip(running, slots, strict=True):
            assert on_device[0][slot, : len(pages[id])].tolist() == pages[id].tolist()
            assert sequences.sampling_records["seed"][slot, 0] == id
            prompt, answer = np.split(tokens[id][: positions[id] + 1], [metadata[id].prompt_length])
            counts = 2 * np.bincount(answer, minlength=VOCABULARY) + np.isin(range(VOCABULARY), prompt)
            assert id % 3 == 0 or on_device[1][slot].tolist() == counts.tolist()
