"""A roofline model of a plan's cost: each call takes as long as its arithmetic or its bytes, whichever is slower."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from math import ceil
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from jblend import errors
from jblend.backends.calls import Bucketing
from jblend.config.buckets import Buckets
from jblend.config.model import ModelConfig, Window
from jblend.config.settings import dtype_name
from jblend.messages.plan import Build, Plan
from jblend.messages.request import DRIFT_LAYER
from jblend.simulation.weight_bytes import WeightBytes

MAX_UNTILED_ROWS = 8  # a sequence with more rows in a call has them padded to whole tiles of attention
# The rows of an attention tile, each of which is one query head of one token.
CPU_TILE_ROWS = 48
GPU_TILE_ROWS = 128
# The `Machine`'s rate for each field of a `CallCost`, in the same order.
RATES = ("flops", "bandwidth", "attention_flops", "attention_bandwidth", "storage_bandwidth")


class CallCost(NamedTuple):
    """The operations and bytes of one call to the device, padding included."""

    flops: float = 0  # of the matrix products with the weights
    weight_bytes: float = 0
    attention_flops: float = 0
    kv_bytes: float = 0  # that attention reads from the pool
    placed_bytes: float = 0  # of cached KV that is copied into the pool


@dataclass(frozen=True, kw_only=True)
class Machine:
    """A device's speed, in operations or bytes a second. These are rates that are reached, not those of a data sheet.

    Its fields are those of a machine file, which docs/simulation.md describes.
    """

    name: str
    dtype: str
    memory: int | None = None  # of a card, in bytes; None is a CPU
    flops: float
    bandwidth: float
    attention_flops: float
    attention_bandwidth: float
    storage_bandwidth: float
    call_seconds: float  # the fixed time of every call
    sharpness: float = 4.0  # 1 adds the times of arithmetic and of bytes; a large one takes just the longer

    def __post_init__(self) -> None:
        errors.require_text("name", self.name)
        dtype_name(self.dtype)
        if self.memory is not None:
            errors.require_positive("memory", self.memory)
        for name in (*RATES, "call_seconds", "sharpness"):
            errors.require_positive(name, getattr(self, name))
        errors.require_finite("sharpness", self.sharpness, 1, 64)

    @property
    def itemsize(self) -> int:
        return 4 if self.dtype == "float32" else 2

    def seconds(self, cost: CallCost) -> float:
        """Return the time that one call takes on this machine."""
        return (
            self.call_seconds
            + self._smooth_max(cost.flops / self.flops, cost.weight_bytes / self.bandwidth)
            + self._smooth_max(cost.attention_flops / self.attention_flops, cost.kv_bytes / self.attention_bandwidth)
            + cost.placed_bytes / self.storage_bandwidth
        )

    def _smooth_max(self, compute_seconds: float, memory_seconds: float) -> float:
        """Return the p-norm of the two times, with p = `sharpness`."""
        shorter, longer = sorted((compute_seconds, memory_seconds))
        return longer * (1 + (shorter / longer) ** self.sharpness) ** (1 / self.sharpness) if longer else 0


class CostCounter:
    """Lists the calls that the real back end would make for a plan, with their costs. It uses none of the rates."""

    def __init__(self, config: ModelConfig, machine: Machine, calls: Bucketing) -> None:
        self._config = config
        self._itemsize = machine.itemsize
        self._weight_bytes = WeightBytes.of(config, machine.itemsize)
        windowed_layers = Counter(window for window in config.windows if window.size)
        self._windows = [(window, count / config.layers) for window, count in windowed_layers.items()]
        self._calls = calls
        tile_rows = CPU_TILE_ROWS if machine.memory is None else GPU_TILE_ROWS
        self._max_tile_tokens = max(tile_rows * config.kv_heads // config.heads, 1)

    def costs_by_phase(self, plan: Plan) -> dict[str, list[CallCost]]:
        """Return the plan's calls by phase, in the order that they run. Their padding is added to `calls.counts`."""
        config = self._config
        calls = self._calls
        costs: dict[str, list[CallCost]] = defaultdict(list)
        for build in plan.builds:
            costs["digest" if build.is_digest else "encode"] += self._build_costs(build)
        for _, placements in groupby(plan.placements, attrgetter("sequence_id")):
            costs["place"] += self._placement_costs(len(placement.chunk.rows) for placement in placements)
        for placement in plan.placements:
            for rows in calls.passes.pieces(len(placement.drift_positions)):
                costs["drift"].append(self._forward_cost([placement.drift_positions[rows]], calls.passes, DRIFT_LAYER))

        decodes = len(plan.decodes.sequence_ids)
        first_call, main_call = calls.split_step(decodes, plan.computes)
        if first_call:
            runs = [compute.positions for compute in first_call]
            costs["step"].append(self._forward_cost(runs, calls.steps, config.layers))
        runs = [*np.array(plan.decodes.positions)[:, None], *(compute.positions for compute in main_call)]
        if runs:
            buckets = calls.steps if plan.computes else calls.decodes
            costs["step"].append(self._forward_cost(runs, buckets, config.layers))
        outputs = decodes + sum(compute.outputs for compute in main_call)
        if outputs:
            head_weights = config.hidden * config.vocabulary
            flops = 2 * calls.outputs.fit(outputs) * head_weights
            costs["step"].append(CallCost(flops=flops, weight_bytes=self._weight_bytes.table))

        for pieces in calls.share_probes(plan.probes):
            runs = [probe.positions[rows] for probe, rows in pieces]
            first_probe, _ = pieces[0]
            layers = first_probe.layers  # the same for every probe in the call
            costs["probe"].append(self._forward_cost(runs, calls.probes, max(layers), probed_layers=len(layers)))
        return costs

    def _build_costs(self, build: Build) -> list[CallCost]:
        """Return the calls that encode a chunk behind its preamble, or that rank its tokens for a digest."""
        chunk = build.chunk
        calls = self._calls
        layers = self._config.layers  # both passes stop once they have the last layer's KV
        if build.is_digest:
            runs = [np.array(call.rows) for call in build.calls]
            return [self._forward_cost([run], calls.passes, layers - 1, probed_layers=layers) for run in runs]
        runs = [np.array(call.rows) + chunk.preamble_length + len(chunk.context) for call in build.calls]
        placing_preamble = [] if build.earlier_outputs else self._placement_costs([chunk.preamble_length])
        return placing_preamble + [self._forward_cost([run], calls.encodes, layers - 1) for run in runs]

    def _placement_costs(self, chunk_lengths: Iterable[int]) -> list[CallCost]:
        """Return the calls that copy one request's cached chunks into the pool. Each is padded to the same size."""
        calls = self._calls
        call_count = ceil(sum(map(calls.blocks, chunk_lengths)) / calls.blocks_at_once)
        call_bytes = calls.blocks_at_once * calls.block * self._config.kv_numbers * self._itemsize
        return [CallCost(placed_bytes=call_bytes)] * call_count

    def _forward_cost(self, runs: list[np.ndarray], buckets: Buckets, layers: int, probed_layers: int = 0) -> CallCost:
        """Return the cost of one call through `layers` layers. Each of `runs` holds one sequence's positions.

        Measuring importance in a probed layer costs as much as attending there.
        """
        config = self._config
        rows = sum(map(len, runs))
        padded_rows = self._calls.pad(buckets, rows)
        tile_count = ceil(padded_rows / self._max_tile_tokens)
        tile_tokens = ceil(padded_rows / tile_count)
        query_key_pairs = 0.0  # this and the next are means over the layers
        keys_read = 0.0
        for positions in runs:
            # Every row of a tile meets the keys up to the tile's last position, less those behind its first's window.
            tile = 1 if len(positions) <= MAX_UNTILED_ROWS else tile_tokens
            query_key_pairs += tile * int(positions[::-tile].sum() + 1)
            keys_read += int(positions[-1]) + 1
            for window, layer_share in self._windows:
                first_rows = np.maximum(np.arange(len(positions))[::-tile] - tile + 1, 0)
                query_key_pairs -= layer_share * tile * _keys_behind(window, positions[first_rows])
                keys_read -= layer_share * _keys_behind(window, positions[:1])
        shared_weights = config.layer_weights_with(experts=0)
        expert_weights = config.layer_weights - shared_weights  # padding goes to no expert
        attention_layers = layers + probed_layers
        return CallCost(
            flops=2 * layers * (padded_rows * shared_weights + rows * expert_weights),
            weight_bytes=layers * self._weight_bytes.layer(_busy_experts(config, rows)),
            attention_flops=4 * query_key_pairs * attention_layers * config.heads * config.head_dim,
            kv_bytes=keys_read * attention_layers * config.kv_numbers / config.layers * self._itemsize,
        )


def _keys_behind(window: Window, positions: np.ndarray) -> int:
    """Return how many keys lie between the sinks and the window, summed over these positions."""
    assert window.size
    return int(np.maximum(positions - window.size + 1 - window.sinks, 0).sum())


def _busy_experts(config: ModelConfig, rows: int) -> int:
    """Return how many of a layer's experts this many rows are expected to reach, if each picks its own at random."""
    if not config.experts:
        return 0
    idle_share = (1 - config.experts.active / config.experts.count) ** rows
    return round(config.experts.count * (1 - idle_share))
