"""Make a simulated engine, and sweep it over arrival rates for full prefill, prefix caching and blending."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from jblend import errors
from jblend.config.model import ModelConfig
from jblend.config.settings import Settings
from jblend.config.sizing import choose_limits
from jblend.engine import Engine, InputProcessor
from jblend.errors import JblendError
from jblend.host.clock import SimulatedClock
from jblend.profiles import shipped_profile
from jblend.selectors import FullPrefill, Selector
from jblend.simulation.backend import SimulatedBackend
from jblend.simulation.cost_model import Machine
from jblend.simulation.replay import index, replay
from jblend.simulation.traffic import Visit, arrival_rate, at_rate
from jblend.simulation.weight_bytes import WeightBytes
from jblend.text.prompt import TokenIds

log = logging.getLogger(__name__)

# There is no tokenizer, so zeros stand in for the fixed texts. These are their lengths in SmolLM2's tokens.
NEUTRAL_PREAMBLE_TOKENS = 432
DIGEST_INSTRUCTION_TOKENS = 7
MAX_POOL_SLOTS = 2**26  # each takes the ledger 18 bytes


def simulated_engine(config: ModelConfig, machine: Machine, settings: Settings) -> Engine:
    """Return the real scheduler, sized as on that machine. It takes token ids only, and its answers mean nothing."""
    config = replace(config.windowed(settings.window, settings.sinks), weight_dtype=settings.weight_dtype)
    preamble = _stand_in_preamble(settings.preamble)[: config.context - 1]
    instruction = (0,) * min(DIGEST_INSTRUCTION_TOKENS, config.context // 3)
    free_bytes = _free_bytes(config, machine)
    limits = choose_limits(config, machine.itemsize, free_bytes, settings, len(preamble), len(instruction))
    errors.require_int("the slots of a simulated pool", limits.pages * limits.page_size, most=MAX_POOL_SLOTS)
    profile = shipped_profile(config)
    processor = InputProcessor(
        config, limits, tokenizer=None, model_key=b"", preamble=preamble, instruction=instruction, profile=profile
    )
    clock = SimulatedClock()
    backend = SimulatedBackend(config, limits, machine, clock)
    return Engine.from_backend(backend, processor, clock, settings.trace)


@dataclass(frozen=True)
class Simulation:
    """Everything that `jblend simulate` runs."""

    model: ModelConfig
    machine: Machine
    settings: Settings
    selector: Selector  # for blending
    visits: list[Visit]
    rates: Sequence[float | None]  # requests a second; None leaves the arrivals as they are
    indexed: bool  # blending starts with the documents in its chunk cache

    def run(self) -> list[dict[str, Any]]:
        """Return a row for each rate and method. On a card, a method that caches no chunks has that memory as pages."""
        methods = {
            "full prefill": (FullPrefill(), replace(self.settings, chunk_cache_bytes=0, prefix_cache=False)),
            "prefix caching": (FullPrefill(), replace(self.settings, chunk_cache_bytes=0)),
            "blending": (self.selector, self.settings),
        }
        rows = []
        for rate in self.rates:
            visits = self.visits if rate is None else at_rate(self.visits, rate)
            for method, (selector, settings) in methods.items():
                log.info("simulating %s%s", method, f" at {rate:g} requests a second" if rate else "")
                engine = simulated_engine(self.model, self.machine, settings)
                if self.indexed and method == "blending":
                    index(engine, visits, selector)
                metrics = replay(engine, visits, selector)
                rows.append({"method": method, "rate": rate or arrival_rate(visits)} | asdict(metrics))
        return rows


def _stand_in_preamble(setting: str | Sequence[int] | None) -> TokenIds:
    if setting is None or setting == "neutral":
        return (0,) * NEUTRAL_PREAMBLE_TOKENS
    return () if isinstance(setting, str) else tuple(setting)


def _free_bytes(config: ModelConfig, machine: Machine) -> int | None:
    """Return the memory that the model's weights leave on a card, or None for a CPU."""
    if machine.memory is None:
        return None
    embedding_tables = 1 if config.tied else 2
    sizes = WeightBytes.of(config, machine.itemsize)
    layer_bytes = sizes.layer(config.experts.count if config.experts else 0)
    weight_bytes = config.layers * layer_bytes + embedding_tables * sizes.table
    if weight_bytes >= int(machine.memory):
        raise JblendError(f"the model needs {weight_bytes:,} bytes, over the machine's memory")
    return int(machine.memory) - weight_bytes
