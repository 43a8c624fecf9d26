"""How work is cut into calls and padded to buckets. The simulator counts the same calls that the device makes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from math import ceil
from typing import NamedTuple

import numpy as np

from jblend.config.buckets import Buckets
from jblend.config.limits import Limits
from jblend.messages.plan import Compute, Probe

MAX_PROBES_PER_CALL = 8  # each returns a score for every position of the context
BLOCKS_AT_ONCE = 16  # of cached KV, in one call of `place`
GPU_BLOCKS_AT_ONCE = 32  # a GPU places 16 in less time than the host takes to launch the call
# A GPU's executables are slow to compile, so it has few buckets. Between the large ones, see `split_step`.
GPU_STEP_BUCKETS = (64, 128, 192, 256, 320, 384, 448, 512, 640, 768, 896)  # and every multiple of 1,024
GPU_ENCODE_BUCKETS = (64, 128, 192, 256, 384)  # and `Limits.max_encode_tokens`
GPU_PROBE_BUCKETS = (32, 64, 128, 256)
MIN_CALL_COST_ROWS = 256  # every call reads the weights, and a GPU computes about this many rows in that time


class ProbeRows(NamedTuple):
    """The part of a probe that goes into one call."""

    probe: Probe
    rows: np.ndarray  # indices into its `positions`


class Bucketing:
    """The buckets that each program is compiled for, and the rules that fit work into them.

    Cached KV is kept in blocks of `block` tokens, so a chunk wastes less than one block.
    """

    def __init__(self, limits: Limits) -> None:
        max_tokens = limits.max_batched_tokens
        self.block = limits.block_size
        max_blocks = max(max_tokens // self.block, 1)
        self.decodes = Buckets.doubling(min(limits.max_sequences, max_tokens))
        self.passes = Buckets.graded(16, max_tokens, rungs=2)  # for digests and drift
        if limits.cpu:  # every row costs, and compiling is quick
            self.steps = Buckets.graded(1, max_tokens, rungs=8)
            self.encodes = Buckets.graded(self.block, limits.max_encode_tokens, rungs=8)
            self.probes = self.passes
            self.outputs = Buckets.doubling(limits.max_outputs)
        else:
            self.steps = Buckets.listed((*GPU_STEP_BUCKETS, *range(1024, max_tokens, 1024)), max_tokens)
            self.encodes = Buckets.listed(GPU_ENCODE_BUCKETS, limits.max_encode_tokens)
            self.probes = Buckets.listed(GPU_PROBE_BUCKETS, min(max_tokens, GPU_PROBE_BUCKETS[-1]))
            self.outputs = Buckets((limits.max_outputs,))
        self._model_context = limits.model_context
        self._whole_chunks = Buckets.graded(64, limits.model_context, rungs=2)
        self.probes_per_call = min(MAX_PROBES_PER_CALL, limits.max_sequences)
        self.blocks_at_once = min(BLOCKS_AT_ONCE if limits.cpu else GPU_BLOCKS_AT_ONCE, max_blocks)
        self.counts: Counter[str] = Counter()

    def pad(self, buckets: Buckets, rows: int, min_bucket: int = 0) -> int:
        """Return the bucket for a pass through the model, and count its padding, unless it has no rows (a warm-up)."""
        bucket = buckets.fit(max(rows, min_bucket))
        if rows:
            self.counts["bucket_tokens"] += bucket
            self.counts["padding_tokens"] += bucket - rows
        return bucket

    def whole_chunk(self, tokens: int, preamble_tokens: int) -> int:
        """Return the bucket in which an encoder gets a chunk. With the preamble it stays inside the model's context."""
        return min(self._whole_chunks.fit(tokens), self._model_context - preamble_tokens)

    def whole_chunks_up_to(self, tokens: int, preamble_tokens: int) -> set[int]:
        return {self.whole_chunk(size, preamble_tokens) for size in self._whole_chunks.up_to(tokens)}

    def blocks(self, tokens: int) -> int:
        """Return how many blocks hold this many tokens."""
        return ceil(tokens / self.block)

    def split_step(self, decodes: int, computes: Sequence[Compute]) -> tuple[list[Compute], list[Compute]]:
        """Split a step in two if that saves more padding than a call costs. Return the computes of each call.

        The early call fills its bucket with rows that yield no output, or is empty. The decodes go in the main one.
        """
        rows = decodes + sum(len(compute.positions) for compute in computes)
        if not computes or self.steps.fit(rows) - rows < MIN_CALL_COST_ROWS // 2:
            return [], list(computes)
        max_early_rows = min(sum(len(compute.positions) - compute.outputs for compute in computes), rows - 1)
        cost_by_early_rows = {0: self.steps.fit(rows)}
        for bucket in self.steps.sizes:
            if MIN_CALL_COST_ROWS <= bucket <= max_early_rows:
                cost_by_early_rows[bucket] = bucket + max(self.steps.fit(rows - bucket), MIN_CALL_COST_ROWS)
        room = min(cost_by_early_rows, key=cost_by_early_rows.__getitem__)

        early = []
        main = []
        for compute in computes:
            early_rows = min(room, len(compute.positions) - compute.outputs)
            room -= early_rows
            if early_rows:
                early.append(replace(compute, positions=compute.positions[:early_rows], outputs=0))
            if early_rows < len(compute.positions):
                main.append(replace(compute, positions=compute.positions[early_rows:]))
        return early, main

    def share_probes(self, probes: Sequence[Probe]) -> list[list[ProbeRows]]:
        """Batch probes into calls. Those of one kind go together, and a long one spans several calls."""
        calls: list[list[ProbeRows]] = []
        room = 0  # rows left in the last call
        for probe in sorted(probes, key=lambda probe: probe.kind):
            rows = np.arange(len(probe.positions))
            while len(rows):
                if not room or len(calls[-1]) == self.probes_per_call or calls[-1][0].probe.kind != probe.kind:
                    calls.append([])
                    room = self.probes.sizes[-1]
                count = min(room, len(rows))
                calls[-1].append(ProbeRows(probe, rows[:count]))
                rows = rows[count:]
                room -= count
        return calls
