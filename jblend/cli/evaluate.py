"""`jblend eval` runs a sweep, and `jblend report` makes tables and plots of its rows."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from jblend import errors
from jblend.cli.terminal import quiet, show

log = logging.getLogger(__name__)


def evaluate(
    config: Annotated[Path, Argument(help="A TOML file, such as configs/eval-quick.toml.")],
    output: Annotated[
        Path | None, Option("--output", "-o", help="The rows, to start or to resume. By default CONFIG's name, here.")
    ] = None,
    shard: Annotated[str | None, Option(metavar="I/N", help="Run only every Nth example, from the Ith.")] = None,
) -> None:
    """Sweep models, tasks, selectors, ratios and preambles, a row for each example."""
    from jblend import evaluation  # loads pydantic

    shard_suffix = "" if shard is None else "-{}-of-{}".format(*errors.parse_shard(shard))
    output = output or Path(f"{config.stem}{shard_suffix}.jsonl")
    with quiet("jblend.backends.chunks"):
        rows = evaluation.evaluate(config, output, shard=shard)
    failed = sum(1 for row in rows if any(result["error"] for result in row["results"]))
    show(f"{len(rows):,} examples, {failed:,} with failures. For tables and plots: jblend report {output}")


def report(
    rows: Annotated[
        list[Path], Argument(metavar="ROWS.jsonl...", help="What `jblend eval` wrote: shards, or several sweeps.")
    ],
    output: Annotated[
        Path | None, Option("--output", "-o", help="A folder for tables and plots. By default named for ROWS, here.")
    ] = None,
    format_name: Annotated[str, Option("--format", help="What to print: markdown, csv or latex.")] = "markdown",
    against: Annotated[
        str | None, Option(metavar="SELECTOR,RATIO,PREAMBLE", help="Also show each method as a multiple of this one.")
    ] = None,
    metric: Annotated[
        str | None, Option(metavar="NAME", help="The score to lead with, such as your own. By default each task's.")
    ] = None,
) -> None:
    """Make tables with paired intervals, and plots, from a sweep's rows."""
    from jblend import evaluation  # loads pydantic

    errors.require_known("format", [format_name], ("markdown", "csv", "latex"))
    output = output or Path(f"{rows[0].stem}-report")
    written = evaluation.report(rows, output, metric=metric, against=against)
    show(getattr(written, format_name), end="")
    log.warning("the tables and plots are in %s", output)
