"""Read the file that `jblend simulate` takes."""

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from jblend import errors
from jblend.config.settings import Settings
from jblend.errors import JblendError
from jblend.host import files
from jblend.host.schema import Schema
from jblend.selectors.named import selector_by_name
from jblend.simulation.cost_model import Machine
from jblend.simulation.sweep import Simulation
from jblend.simulation.traffic import Traffic, read_trace

SIMULATED_SETTINGS = (
    "preamble", "pages", "page_size", "max_sequences", "max_batched_tokens", "chunk_cache_bytes", "policy",
    "max_model_len", "weight_dtype",
)  # fmt: skip


class SimulationFile(Schema):
    """The file's top-level table, which docs/simulation.md describes."""

    model: str  # a config file, a folder or a hub name
    machine: Any  # a table for `Machine`, or the path of a file with one
    traffic: Any  # a table for `Traffic`, or the path of a trace
    rates: list[Annotated[float, Field(ge=1e-6, le=1e9)]] = Field(default_factory=list)
    selector: Any = "default"
    indexed: bool = True
    engine: dict[str, Any] = Field(default_factory=dict)


def read_simulation(path: Path) -> Simulation:
    """Read and check a simulation's file, and the files that it names. Their paths start from its folder."""
    from jblend.model.checkpoint import Checkpoint  # loads jax

    file = SimulationFile.parse(path, files.read_config(path))
    with errors.prefixed(path):
        machine_table = file.machine
        if isinstance(file.machine, str):
            machine_table = files.read_config(files.beside(path.parent, file.machine))

        if isinstance(file.traffic, str):
            visits = read_trace(files.beside(path.parent, file.traffic))
        elif file.rates:
            visits = Traffic.parse("traffic", file.traffic).visits()
        else:
            raise JblendError("generated traffic needs `rates`, in requests a second, such as rates = [1, 2, 4]")

        errors.require_known("setting", file.engine, SIMULATED_SETTINGS)
        settings = Settings.parse(file.engine)
        model_path = files.beside(path.parent, file.model)
        is_local = os.path.exists(model_path) or model_path.suffix == ".json"
        return Simulation(
            machine=errors.build(Machine, "machine", machine_table),
            settings=settings,
            selector=selector_by_name(file.selector),
            visits=visits,
            rates=sorted(set(file.rates)) if file.rates else [None],
            indexed=file.indexed,
            model=Checkpoint.open(model_path if is_local else file.model, settings.max_model_len).config,
        )
