"""The slots for LoRA adapters inside the model. Their shapes never change, so loading an adapter compiles nothing."""

import logging
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import jax
import numpy as np

from jblend.backends import programs
from jblend.backends.executables import Executables
from jblend.host.interrupts import uninterrupted
from jblend.messages.request import Adapter
from jblend.model.batch import NO_ADAPTER
from jblend.model.loading import require_memory
from jblend.model.parallel import WeightSpec
from jblend.model.sharded import lora_specs
from jblend.model.weights import COLUMN_PARALLEL, LowRank, Model
from jblend.profiles.adapter import ADAPTED_PROJECTIONS, EncodingAdapter

log = logging.getLogger(__name__)


class AdapterBank:
    """Holds the model, and loads adapters into its slots, in place of the least recently used.

    The scheduler runs no more adapters at once than there are slots.
    """

    def __init__(self, model: Model, slots: int, rank: int, executables: Executables) -> None:
        self.model = model
        self.slot_by_key: OrderedDict[bytes, int] = OrderedDict()  # the least recently used comes first
        self._slot_count = slots
        self._rank = rank
        self._executables = executables
        if slots:
            config = model.config
            weights_per_rank = sum(sum(shape) for parts in config.projections.values() for shape in parts.values())
            nbytes = config.layers * slots * rank * weights_per_rank * model.dtype.itemsize
            what = f"a bank of {slots:,} adapters of rank {rank:,}"
            require_memory(nbytes, what, "a lower max_adapters or max_adapter_rank", model.parallel)
            layers = tuple(
                replace(layer, bank=_upload_bank(model, config.projections, slots, rank, {})) for layer in model.layers
            )
            self.model = replace(model, layers=layers)

    def ensure_loaded(self, adapters: Sequence[Adapter | None]) -> list[int]:
        """Load one call's adapters, and return the slot of each, or an empty list if none. This may replace `model`."""
        if not any(adapters):
            return []
        by_key = {adapter.key: adapter for adapter in adapters if adapter}
        for key in by_key:  # first, so that no load evicts one of these
            if key in self.slot_by_key:
                self.slot_by_key.move_to_end(key)
        for key in [key for key in by_key if key not in self.slot_by_key]:
            self._load(by_key[key])
        return [self.slot_by_key[adapter.key] if adapter else NO_ADAPTER for adapter in adapters]

    def warmup(self) -> None:
        if self._slot_count:
            self._layer_bank_with(None, layer=0, slot=0)

    def _load(self, adapter: Adapter) -> None:
        log.info("loading an adapter")
        is_full = len(self.slot_by_key) == self._slot_count
        slot = next(iter(self.slot_by_key.values())) if is_full else len(self.slot_by_key)
        layers = tuple(
            replace(layer, bank=self._layer_bank_with(adapter, index, slot))
            for index, layer in enumerate(self.model.layers)
        )
        with uninterrupted():
            if is_full:
                self.slot_by_key.popitem(last=False)
            self.model = replace(self.model, layers=layers)
            self.slot_by_key[adapter.key] = slot
        self._executables.counts["adapter_loads"] += 1

    def _layer_bank_with(self, adapter: Adapter | None, layer: int, slot: int) -> dict[str, LowRank]:
        """Return a copy of one layer's bank that has the adapter in this slot."""
        model = self.model
        matrices = {name: pair for (at, name), pair in adapter.matrices.items() if at == layer} if adapter else {}
        on_device = (model.layers[layer].bank, _upload_bank(model, model.config.projections, 1, self._rank, matrices))
        call = self._executables.get(programs.write_adapter, self._slot_count, on_device, np.array(slot, np.int32))
        return jax.block_until_ready(call())


def with_encoding_adapter(model: Model, adapter: EncodingAdapter) -> Model:
    """Return the model with a bank of one slot, which holds this adapter. The weights are shared."""
    projections = {fused: model.config.projections.get(fused, {}) for fused in ADAPTED_PROJECTIONS}
    projections = {fused: parts for fused, parts in projections.items() if parts}
    names = {name.partition(".")[2]: name for parts in projections.values() for name in parts}
    layers = []
    for index, layer in enumerate(model.layers):
        matrices = {names[name]: (a[index], b[index]) for name, (a, b) in adapter.matrices.items()}
        layers.append(replace(layer, bank=_upload_bank(model, projections, 1, adapter.rank, matrices)))
    return replace(model, layers=tuple(layers))


def _upload_bank(
    model: Model,
    projections: Mapping[str, Mapping[str, tuple[int, int]]],
    slots: int,
    rank: int,
    matrices: Mapping[str, tuple[np.ndarray, np.ndarray]],
) -> dict[str, LowRank]:
    """Make one layer's bank on the device. It is zeros, but for LoRA's A and B of `matrices` in the first slot."""
    parallel = model.parallel
    bank = {}
    for projection, parts in projections.items():
        _, inputs = next(iter(parts.values()))
        down = np.zeros((len(parts), slots, rank, inputs), model.dtype)
        ups = []
        for part, (name, shape) in enumerate(parts.items()):
            up = np.zeros((shape[0], slots, rank), model.dtype)
            if name in matrices:
                lora_a, lora_b = matrices[name]
                down[part, 0, : len(lora_a)] = lora_a
                up[:, 0, : len(lora_a)] = lora_b
            row_order = parallel.row_order(WeightSpec({name: shape}, 0 if projection in COLUMN_PARALLEL else None))
            ups.append(up if row_order is None else up[row_order])
        on_host = LowRank(down, tuple(ups))  # type: ignore[arg-type]
        bank[projection] = jax.tree.map(parallel.device_put, on_host, lora_specs(projection, len(parts)))
    return bank
