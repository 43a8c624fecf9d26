"""`jblend simulate`: run the simulation that a file describes, and print and plot its results."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

from rich.table import Table
from typer import Argument, Option

from jblend import errors
from jblend.cli import options
from jblend.cli.terminal import printable, show


def simulate(
    config: Annotated[Path, Argument(help="A TOML file, such as configs/simulate-8b-h100.toml.")],
    plot: Annotated[Path | None, Option(help="A .png, .svg or .pdf to draw. By default CONFIG's name, here.")] = None,
    as_json: options.Json = False,
) -> None:
    """Predict latency and throughput against load, with no model and no GPU."""
    # These load pydantic and matplotlib.
    from jblend.simulation.configuration import read_simulation
    from jblend.simulation.plot import plot_against_load
    from jblend.simulation.sweep import simulated_engine

    simulation = read_simulation(config)
    plot = plot or Path(f"{config.stem}.png")
    if plot.suffix.lower() not in (".png", ".svg", ".pdf") or not os.path.isdir(plot.parent):
        raise errors.invalid_value("--plot", "a .png, .svg or .pdf in a folder that exists", str(plot))
    description = repr(simulated_engine(simulation.model, simulation.machine, simulation.settings))
    rows = simulation.run()
    if as_json:
        show(json.dumps({"version": 1, "engine": description, "rows": rows}))
    else:
        show(description, "Percentiles are of the time to the first token.\n", _table(rows), f"\nThe plot is {plot}")
    plot_against_load(rows, printable(f"{config.stem}: simulated on {simulation.machine.name}"), plot)


def _table(rows: list[dict[str, Any]]) -> Table:
    table = Table("method", box=None, pad_edge=False)
    for name in ("arriving/s", "answered/s", "tokens/s", "p50, ms", "p90, ms", "p99, ms", "prefix hit", "paused"):
        table.add_column(name, justify="right")
    for row in rows:
        table.add_row(
            row["method"],
            f"{row['rate']:,.2f}" if row["rate"] else "at once",
            f"{row['requests_per_second']:,.2f}",
            f"{row['tokens_per_second']:,.0f}",
            *(f"{row[f'first_token_{percentile}'] * 1e3:,.1f}" for percentile in ("p50", "p90", "p99")),
            f"{row['prefix_hit_share']:.0%}",
            str(row["preemptions"]),
        )
    return table
