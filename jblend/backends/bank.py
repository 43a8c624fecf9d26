"""A fixed bank of adapters inside the model. Its shapes never change, so a new adapter compiles nothing."""

import logging
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np

from jblend.backends import programs
from jblend.backends.executables import Executables
from jblend.host.interrupts import uninterrupted
from jblend.messages.request import Adapter
from jblend.model.batch import NO_ADAPTER
from jblend.model.loading import require_memory
from jblend.model.parallel import Weight
from jblend.model.sharded import bank_specs
from jblend.model.weights import BY_OUTPUTS, LowRank, Model

log = logging.getLogger(__name__)


class Bank:
    """The scheduler runs no more adapters at once than there are slots. The least recently used gives way."""

    def __init__(self, model: Model, slots: int, rank: int, executables: Executables) -> None:
        self.model, self._slots, self._rank, self._executables = model, slots, rank, executables
        self.held: OrderedDict[bytes, int] = OrderedDict()
        if slots:
            config = model.config
            numbers = sum(sum(shape) for parts in config.projections.values() for shape in parts.values())
            nbytes = config.layers * slots * rank * numbers * model.norm.dtype.itemsize
            require_memory(nbytes, f"a bank of {slots:,} adapters of rank {rank:,}", model.parallel)
            layers = tuple(replace(each, bank=self._upload(None, 0, slots)) for each in model.layers)
            self.model = replace(model, layers=layers)

    def slots(self, adapters: Sequence[Adapter | None]) -> list[int]:
        """For one call. Loading replaces `model`."""
        if not any(adapters):
            return []
        wanted = {each.key: each for each in adapters if each}
        for key in [key for key in wanted if key in self.held]:
            self.held.move_to_end(key)
        for key in [key for key in wanted if key not in self.held]:
            self._load(wanted[key])
        return [self.held[each.key] if each else NO_ADAPTER for each in adapters]

    def warmup(self) -> None:
        if self._slots:
            self._filled(0, None, 0)

    def _load(self, adapter: Adapter) -> None:
        log.info("loading an adapter")
        full = len(self.held) == self._slots
        slot, layers = next(iter(self.held.values())) if full else len(self.held), self.model.layers
        layers = tuple(replace(each, bank=self._filled(at, adapter, slot)) for at, each in enumerate(layers))
        with uninterrupted():
            if full:
                self.held.popitem(last=False)
            self.model, self.held[adapter.key] = replace(self.model, layers=layers), slot
        self._executables.counts["adapter_loads"] += 1

    def _filled(self, layer: int, adapter: Adapter | None, slot: int) -> dict[str, LowRank]:
        resident = self.model.layers[layer].bank, self._upload(adapter, layer, 1)
        fill = self._executables.get(programs.fill, self._slots, resident, np.array(slot, np.int32))
        return jax.block_until_ready(fill())

    def _upload(self, adapter: Adapter | None, layer: int, slots: int) -> dict[str, LowRank]:
        """Zeros, but for the adapter in the first slot."""
        parallel, dtype, found = self.model.parallel, self.model.norm.dtype, {}
        for kind, parts in self.model.config.projections.items():
            down, ups = np.zeros((len(parts), slots, self._rank, next(iter(parts.values()))[1]), dtype), []
            for at, (name, shape) in enumerate(parts.items()):
                up = np.zeros((shape[0], slots, self._rank), dtype)
                if adapter and (layer, name) in adapter.matrices:
                    first, second = adapter.matrices[layer, name]
                    down[at, 0, : len(first)], up[:, 0, : len(first)] = first, second
                rows = parallel.rows(Weight({name: shape}, shared_out=0 if kind in BY_OUTPUTS else None))
                ups.append(up if rows is None else up[rows])
            found[kind] = jax.tree.map(parallel.put, LowRank(down, tuple(ups)), bank_specs(kind, len(parts)))  # type: ignore[arg-type]
        return found
