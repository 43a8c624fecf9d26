"""Time the finding of indexed text in a prompt, and measure its memory. It needs no model, and encodes nothing.

The corpus is token ids drawn from a Zipf distribution, and each document ends in the same boilerplate. The index is
written as `jblend index` writes it, a batch at a time, and a fresh process then searches it.
"""

import re
import statistics
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from time import perf_counter

import numpy as np

from jblend.store import upkeep
from jblend.store.folder import Folder
from jblend.store.segment import IndexEntry
from jblend.store.watching import IndexWatcher

INDEXED_TOKENS = 10_000_000
PROMPT_TOKENS = 10_000
TOKENIZER_HASH = "0" * 32
VOCABULARY = 128_000
CHUNK_TOKENS = 512
DOCUMENT_TOKENS = 4 * CHUNK_TOKENS
BOILERPLATE_TOKENS = 64
PASSAGE_TOKENS = 250  # about 1,000 characters
BATCH_DOCUMENTS = 32
PROMPTS = 50


def document_ids(number: int) -> list[int]:
    """Return a document's ids. The first repeats one token, which is the worst case."""
    if number == 0:
        return [7] * DOCUMENT_TOKENS
    body = np.random.default_rng(number).zipf(1.2, DOCUMENT_TOKENS - BOILERPLATE_TOKENS) % VOCABULARY
    return [*body.tolist(), *range(BOILERPLATE_TOKENS)]


def write_index(store: str, documents: int) -> str:
    folder = Folder.open(store)
    index = IndexWatcher(folder, TOKENIZER_HASH, deadline=60).index("")
    for first in range(0, documents, BATCH_DOCUMENTS):
        entries = []
        for number in range(first, min(first + BATCH_DOCUMENTS, documents)):
            ids = document_ids(number)
            chunks = [tuple(ids[start : start + CHUNK_TOKENS]) for start in range(0, len(ids), CHUNK_TOKENS)]
            entries.append(IndexEntry.of_chunks(number.to_bytes(32), False, 0, 512, chunks))
        index.add(entries)
    megabytes = upkeep.stats(folder).index_bytes / 1e6
    return f"the text index of {documents * DOCUMENT_TOKENS:,} tokens: {megabytes:.0f} MB"


def make_prompt(random: np.random.Generator, documents: int, tokens: int) -> tuple[int, ...]:
    """Join passages that are cut anywhere, each behind a label."""
    ids: list[int] = []
    while len(ids) < tokens:
        start = random.integers(DOCUMENT_TOKENS - PASSAGE_TOKENS + 1)
        ids += random.integers(VOCABULARY, size=4).tolist()
        ids += document_ids(int(random.integers(1, documents)))[start : start + PASSAGE_TOKENS]
    return tuple(ids[:tokens])


def peak_resident_bytes() -> int:
    """Return this process's own peak. `getrusage` would start from that of the process that spawned it."""
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kibibytes)


def search(store: str, documents: int, prompt_tokens: int) -> list[str]:
    random = np.random.default_rng(0)
    cases = {
        "passages": [make_prompt(random, documents, prompt_tokens) for _ in range(PROMPTS)],
        "no indexed text": [tuple(random.integers(VOCABULARY, size=prompt_tokens).tolist()) for _ in range(PROMPTS)],
        "one token repeated": [(7,) * prompt_tokens] * PROMPTS,
    }
    peak_before = peak_resident_bytes()
    watcher = IndexWatcher(Folder.open(store), TOKENIZER_HASH, deadline=60)
    started = perf_counter()
    watcher.find(cases["passages"][0], "")
    lines = [f"the first search, which reads the index: {1000 * (perf_counter() - started):.0f} ms"]
    for name, prompts in cases.items():
        times = []
        tokens = 0
        for prompt in prompts:
            started = perf_counter()
            found = watcher.find(prompt, "")
            times.append(1000 * (perf_counter() - started))
            tokens += sum(each.stop - each.start for each in found)
        result = f"median {statistics.median(times):.1f} ms, {tokens / (PROMPTS * prompt_tokens):.0%} found"
        lines.append(f"searching a prompt of {prompt_tokens:,} tokens, {name}: {result}")
    added = peak_resident_bytes() - peak_before
    return [*lines, f"the memory that searching adds: {added / 1e6:.0f} MB"]


def measure(indexed_tokens: int = INDEXED_TOKENS, prompt_tokens: int = PROMPT_TOKENS) -> Iterator[str]:
    """Write an index and search it, and yield lines to print."""
    documents = max(-(-indexed_tokens // DOCUMENT_TOKENS), 2)
    # Each job has a process of its own, so that the search's peak of memory is not hidden under the writer's.
    with (
        tempfile.TemporaryDirectory() as store,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as processes,
    ):
        yield processes.submit(write_index, store, documents).result()
        yield from processes.submit(search, store, documents, prompt_tokens).result()
