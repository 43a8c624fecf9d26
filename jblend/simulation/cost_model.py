"""What a plan would cost: each call takes as long as its arithmetic or its bytes, whichever is slower."""

from collections import defaultdict
from dataclasses import dataclass, fields
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from jblend import errors
from jblend.backends.calls import Calls
from jblend.config.buckets import Buckets
from jblend.config.model import ModelConfig
from jblend.config.settings import dtype_name
from jblend.messages.plan import Build, Plan
from jblend.messages.request import DRIFT_LAYER

SHORT_RUN = 8  # tokens; longer runs are padded to whole tiles of attention


class Load(NamedTuple):
    """One call's operations and bytes, padding included."""

    flops: float = 0
    weight_bytes: float = 0
    attention_flops: float = 0
    kv_bytes: float = 0
    placed_bytes: float = 0


@dataclass(frozen=True, kw_only=True)
class Machine:
    """Rates that are reached, not those of a data sheet: operations or bytes a second. docs/simulation.md has more."""

    name: str
    dtype: str
    memory: int | None = None  # of a card, in bytes; None is a CPU
    flops: float
    bandwidth: float
    attention_flops: float
    attention_bandwidth: float
    storage_bandwidth: float
    call_seconds: float
    sharpness: float = 4.0  # 1 adds the times of arithmetic and of bytes; a large one takes just the longer

    def __post_init__(self) -> None:
        errors.require_text("name", self.name)
        dtype_name(self.dtype)
        if self.memory is not None:
            errors.require_positive("memory", self.memory)
        for each in fields(self):
            if each.type is float:
                errors.require_positive(each.name, getattr(self, each.name))
        errors.require_finite("sharpness", self.sharpness, 1, 64)

    @property
    def itemsize(self) -> int:
        return 4 if self.dtype == "float32" else 2

    def seconds(self, load: Load) -> float:
        return (
            self.call_seconds
            + self._slower(load.flops / self.flops, load.weight_bytes / self.bandwidth)
            + self._slower(load.attention_flops / self.attention_flops, load.kv_bytes / self.attention_bandwidth)
            + load.placed_bytes / self.storage_bandwidth
        )

    def _slower(self, one: float, other: float) -> float:
        short, long = sorted((one, other))
        return long * (1 + (short / long) ** self.sharpness) ** (1 / self.sharpness) if long else 0


class Loads:
    """Counts a plan's calls for one model."""

    def __init__(self, config: ModelConfig, itemsize: int, cpu: bool, calls: Calls, instruction: int) -> None:
        self._config, self._itemsize, self.calls, self._instruction = config, itemsize, calls, instruction
        self._tile = max((48 if cpu else 128) * config.kv_heads // config.heads, 1)  # in tokens

    def of(self, plan: Plan) -> dict[str, list[Load]]:
        """By phase, in the order that they run."""
        config, calls = self._config, self.calls
        loads: dict[str, list[Load]] = defaultdict(list)
        for build in plan.builds:
            loads["digest" if build.is_digest else "encode"] += self._build(build)
        for _, placements in groupby(plan.placements, attrgetter("request")):
            loads["place"] += self._place(*(len(each.chunk.ids) for each in placements))
        for at in (
            each.drift_positions[rows]
            for each in plan.placements
            for rows in calls.passes.pieces(len(each.drift_positions))
        ):
            loads["drift"].append(self._forward([at], calls.passes, DRIFT_LAYER))
        first, rest = calls.split_step(len(plan.decodes.requests), plan.computes)
        if first:
            loads["step"].append(self._forward([each.positions for each in first], calls.steps, config.layers))
        if runs := [*np.array(plan.decodes.positions)[:, None], *(each.positions for each in rest)]:
            loads["step"].append(self._forward(runs, calls.steps if plan.computes else calls.decodes, config.layers))
            if outputs := len(plan.decodes.requests) + sum(each.outputs for each in rest):
                head = config.hidden * config.vocabulary
                loads["step"].append(Load(2 * calls.outputs.fit(outputs) * head, head * self._itemsize))
        for parts in calls.share_probes(plan.probes):
            runs, layers = [probe.positions[rows] for probe, rows in parts], parts[0][0].layers
            loads["probe"].append(self._forward(runs, calls.probes, max(layers), measured=len(layers)))
        return loads

    def _build(self, build: Build) -> list[Load]:
        chunk, calls, layers = build.chunk, self.calls, self._config.layers
        if build.is_digest:
            passes = [2 * len(piece) + self._instruction for piece in calls.digest_pieces(chunk.ids, self._instruction)]
            runs = [np.array(rows) for tokens in passes for rows in calls.passes.pieces(tokens)]
            return [self._forward([run], calls.passes, layers - 1, measured=layers) for run in runs]
        runs = [np.array(rows) + chunk.preamble_length for rows in calls.encodes.pieces(len(chunk.ids))]
        return self._place(chunk.preamble_length) + [self._forward([run], calls.encodes, layers - 1) for run in runs]

    def _place(self, *chunks: int) -> list[Load]:
        """For chunks of these lengths, in one request."""
        calls = self.calls
        nbytes = calls.blocks_at_once * calls.block * self._config.kv_numbers * self._itemsize
        return [Load(placed_bytes=nbytes)] * -(-sum(map(calls.blocks, chunks)) // calls.blocks_at_once)

    def _forward(self, runs: list[np.ndarray], buckets: Buckets, layers: int, measured: int = 0) -> Load:
        """Through `layers`. Measuring importance in a layer costs as much as attending there."""
        config, rows = self._config, self.calls.pad(buckets, sum(map(len, runs)))
        tile, pairs, keys = -(-rows // -(-rows // self._tile)), 0, 0
        for positions in runs:
            # Every row of a tile meets the keys up to the tile's last position.
            size = 1 if len(positions) <= SHORT_RUN else tile
            pairs += size * int(positions[::-size].sum() + 1)
            keys += int(positions[-1]) + 1
        weights, attended = layers * config.layer_weights, layers + measured
        return Load(
            2 * rows * weights,
            weights * self._itemsize,
            4 * pairs * attended * config.heads * config.head_dim,
            keys * attended * config.kv_numbers / config.layers * self._itemsize,
        )
