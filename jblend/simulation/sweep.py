"""A simulated engine, and a sweep over load for full prefill, prefix caching and blending."""

import logging
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from jblend import errors
from jblend.config.model import ModelConfig
from jblend.config.settings import Settings
from jblend.config.sizing import choose_limits
from jblend.engine import Engine, InputProcessor
from jblend.errors import JblendError
from jblend.host import files
from jblend.host.clock import SimulatedClock
from jblend.profiles import shipped_profile
from jblend.selectors import FullPrefill, Selector
from jblend.selectors.named import selector_by_name
from jblend.simulation.backend import SimulatedBackend
from jblend.simulation.cost_model import Machine
from jblend.simulation.replay import index, replay
from jblend.simulation.traffic import Traffic, Visit, at_rate, rate_of, read_trace

log = logging.getLogger(__name__)

NEUTRAL, INSTRUCTION = 432, 12  # the lengths of the fixed texts, in SmolLM2's tokens
LARGEST_POOL = 2**26  # slots, each of which takes the ledger 17 bytes
SETTINGS = (
    "preamble",
    "pages",
    "page_size",
    "max_sequences",
    "max_batched_tokens",
    "chunk_cache_bytes",
    "policy",
    "max_model_len",
)


def simulated_engine(config: ModelConfig, machine: Machine, settings: Settings) -> Engine:
    """The real scheduler, sized as on that machine. It takes token ids only, and its answers mean nothing."""
    config = config.windowed(settings.window, settings.sinks)
    given = "neutral" if settings.preamble is None else settings.preamble
    preamble = ((0,) * NEUTRAL * (given == "neutral") if isinstance(given, str) else tuple(given))[: config.context - 1]
    instruction, free = (0,) * min(INSTRUCTION, config.context // 3), None
    if machine.memory is not None:
        weights = config.layers * config.layer_weights + (2 - config.tied) * config.vocabulary * config.hidden
        if (free := int(machine.memory) - weights * machine.itemsize) <= 0:
            raise JblendError(f"the model needs {weights * machine.itemsize:,} bytes, over the machine's memory")
    limits = choose_limits(config, machine.itemsize, free, settings, len(preamble), len(instruction))
    errors.require_int("the slots of a simulated pool", limits.pages * limits.page_size, most=LARGEST_POOL)
    processor, clock = (
        InputProcessor(config, limits, None, b"", preamble, instruction, shipped_profile(config)),
        SimulatedClock(),
    )
    backend = SimulatedBackend(config, limits, machine, clock, len(instruction))
    return Engine.from_backend(backend, processor, clock, settings.trace)


@dataclass(frozen=True)
class Simulation:
    model: ModelConfig
    machine: Machine
    settings: Settings
    selector: Selector
    visits: list[Visit]
    rates: Sequence[float | None]  # None leaves the arrivals as they are
    indexed: bool

    def run(self) -> list[dict[str, Any]]:
        """A row for each method and rate. On a card, a method that caches no chunks has their memory as pages."""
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
                rows.append(
                    {"method": method, "rate": rate or rate_of(visits)} | asdict(replay(engine, visits, selector))
                )
        return rows


@dataclass(frozen=True)
class _File:
    model: str
    machine: Any
    traffic: Any
    rates: Sequence[float] = ()
    selector: Any = "default"
    indexed: bool = True
    engine: dict[str, Any] = field(default_factory=dict)


def read_simulation(path: Path) -> Simulation:
    """docs/simulation.md describes the file. Paths in it start from its folder."""
    from jblend.model.checkpoint import Checkpoint  # loads jax

    given = errors.build(_File, str(path), files.read_config(path))
    beside = partial(files.beside, path.parent)
    with errors.prefixed(path):
        machine = files.read_config(beside(given.machine)) if isinstance(given.machine, str) else given.machine
        rates = sorted(
            {
                errors.require_finite("a rate", each, 1e-6, 1e9)
                for each in errors.require_list("rates", given.rates, "numbers")
            }
        )
        if isinstance(given.traffic, str):
            visits = read_trace(beside(given.traffic))
        elif rates:
            visits = errors.build(Traffic, "traffic", given.traffic).visits()
        else:
            raise JblendError("generated traffic needs `rates`, in requests a second, such as rates = [1, 2, 4]")
        if not isinstance(given.engine, dict):
            raise errors.invalid_value("engine", "a table of settings", given.engine)
        errors.require_known("setting", given.engine, SETTINGS)
        model = beside(errors.require_text("model", given.model))
        source = model if os.path.exists(model) or model.suffix == ".json" else given.model
        settings = Settings.parse(given.engine)
        return Simulation(
            machine=errors.build(Machine, "machine", machine),
            settings=settings,
            selector=selector_by_name(given.selector),
            visits=visits,
            rates=[*rates] or [None],
            indexed=errors.require_bool("indexed", given.indexed),
            model=Checkpoint.open(source, settings.max_model_len).config,
        )
