"""Tables and plots, from a sweep's rows alone."""

import logging
import re
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from jblend import errors
from jblend.errors import JblendError
from jblend.evaluation import plots, tables
from jblend.evaluation.comparison import Comparison, Name
from jblend.evaluation.rows import key, read_rows
from jblend.host import files

log = logging.getLogger(__name__)


def write_report(paths: Sequence[Path], folder: Path, against: str | None) -> dict[str, str]:
    """Fill the folder. Returns the tables in each format."""
    if not (rows := read_rows(paths)):
        raise JblendError(f"{paths[0]} holds no rows")
    comparisons = [Comparison(list(some)) for _, some in groupby(rows, lambda row: key(row)[:2])]
    rival = None if against is None else _method(against, comparisons)
    found = [table for each in comparisons for table in tables.tables(each, rival)]
    texts = {"markdown": tables.markdown(found), "csv": tables.as_csv(comparisons), "latex": tables.latex(found)}
    with files.reporting_errors("write", folder):
        folder.mkdir(exist_ok=True)
    for suffix, text in zip(("md", "csv", "tex"), texts.values(), strict=True):
        with files.writing(folder / f"report.{suffix}") as file:
            file.write(text)
    for number, each in enumerate(comparisons, 1):
        name = re.sub(r"[^A-Za-z0-9.]+", "-", f"{Path(each.model).name[:50]}-{each.task[:50]}")
        for metric in ("kl", each.metric):
            plots.draw(each, metric, folder / f"{number}-{name}-{metric}.png")
        if gaps := each.rows[-1]["index"] + 1 - len(each.rows):
            log.warning("%s on %s lacks %d examples before its last; is a shard missing?", each.model, each.task, gaps)
        if len(devices := {row["device"].split(", ")[0] for row in each.rows}) > 1:
            log.warning("%s on %s mixes the times of %d kinds of device", each.model, each.task, len(devices))
    return texts


def _method(spelled: str, comparisons: Sequence[Comparison]) -> Name:
    methods = {method for each in comparisons for method in each.methods[1:]}
    spellings = {f"{each.selector},{each.ratio:g},{each.preamble}": each for each in sorted(methods)}
    errors.require_known("method", [spelled], spellings)
    return spellings[spelled]
