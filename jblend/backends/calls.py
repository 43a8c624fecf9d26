"""How work is cut into calls and padded to buckets. The simulator counts the same calls that the device makes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from jblend.config.buckets import Buckets
from jblend.config.limits import LONGEST_DIGEST_PIECE, Limits
from jblend.messages.plan import Compute, Probe
from jblend.text.prompt import TokenIds

PROBES_AT_ONCE = 8  # each returns a score for every position of the context
BLOCKS_AT_ONCE = 16  # of cached KV, in one placement
# A GPU's executables are slow to compile, so it has few buckets. Between the large ones, see `split_step`.
GPU_STEPS = (64, 128, 192, 256, 320, 384, 448, 512, 640, 768, 896)  # and every multiple of 1,024
GPU_ENCODES = (64, 128, 192, 256, 384, 512)
GPU_PROBES = (32, 64, 128, 256)
FREE_ROWS = 256  # a GPU computes about so many in the time that it takes to read the weights


class Calls:
    """The ladders of an engine. Cached KV is kept in blocks of `block` tokens, so a chunk wastes less than one."""

    def __init__(self, limits: Limits) -> None:
        self._limits, most = limits, limits.max_batched_tokens
        self.block = 16 if limits.cpu else 64
        whole_blocks = max(most // self.block, 1) * self.block
        self.decodes = Buckets.doubling(min(limits.max_sequences, most))
        self.passes = Buckets.graded(16, most, rungs=2)  # for digests and drift
        if limits.cpu:  # every row costs, and compiling is quick
            self.steps = Buckets.graded(1, most, rungs=8)
            self.encodes = Buckets.graded(self.block, whole_blocks, rungs=8)
            self.probes = self.passes
            self.outputs = Buckets.doubling(limits.max_outputs)
        else:
            self.steps = Buckets.listed((*GPU_STEPS, *range(1024, most, 1024)), most)
            self.encodes = Buckets.listed(GPU_ENCODES, min(whole_blocks, GPU_ENCODES[-1]))
            self.probes = Buckets.listed(GPU_PROBES, min(most, GPU_PROBES[-1]))
            self.outputs = Buckets((limits.max_outputs,))
        self.probes_at_once = min(PROBES_AT_ONCE, limits.max_sequences)
        self.blocks_at_once = min(BLOCKS_AT_ONCE, whole_blocks // self.block)
        self.counts: Counter[str] = Counter()

    def pad(self, buckets: Buckets, rows: int, least: int = 0) -> int:
        """The bucket for a pass through the model. Its waste is counted, unless it has no rows, as in warm-up."""
        size = buckets.fit(max(rows, least))
        if rows:
            self.counts["bucket_tokens"] += size
            self.counts["padding_tokens"] += size - rows
        return size

    def blocks(self, tokens: int) -> int:
        return -(-tokens // self.block)

    def digest_pieces(self, ids: TokenIds, instruction: int) -> Iterator[TokenIds]:
        most = min(LONGEST_DIGEST_PIECE, (self._limits.model_context - instruction) // 2)
        return (ids[start : start + most] for start in range(0, len(ids), most))

    def split_step(self, decodes: int, computes: Sequence[Compute]) -> tuple[list[Compute], list[Compute]]:
        """The rows to compute in a call of their own first, which yield no output, and the rest.

        The first call fills its bucket. There is none unless it saves more padding than it costs.
        """
        rows = decodes + sum(len(each.positions) for each in computes)
        if not computes or self.steps.fit(rows) - rows < FREE_ROWS // 2:
            return [], list(computes)
        silent = min(sum(len(each.positions) - each.outputs for each in computes), rows - 1)
        costs = {0: self.steps.fit(rows)}
        for size in self.steps.sizes:
            if FREE_ROWS <= size <= silent:
                costs[size] = size + max(self.steps.fit(rows - size), FREE_ROWS)
        left = min(costs, key=costs.__getitem__)
        first, rest = [], []
        for each in computes:
            count = min(left, len(each.positions) - each.outputs)
            left -= count
            if count:
                first.append(replace(each, positions=each.positions[:count], outputs=0))
            if count < len(each.positions):
                rest.append(replace(each, positions=each.positions[count:]))
        return first, rest

    def share_probes(self, probes: Sequence[Probe]) -> list[list[tuple[Probe, np.ndarray]]]:
        """Calls, each with some rows of some probes. Requests that want the same layers go together."""
        calls: list[list[tuple[Probe, np.ndarray]]] = []
        room = 0
        for probe in sorted(probes, key=lambda each: each.kind):
            rows = np.arange(len(probe.positions))
            while len(rows):
                if not room or len(calls[-1]) == self.probes_at_once or calls[-1][0][0].kind != probe.kind:
                    calls.append([])
                    room = self.probes.sizes[-1]
                calls[-1].append((probe, rows[:room]))
                rows, room = rows[room:], max(room - len(rows), 0)
        return calls
