"""Write a report's tables and plots, from a sweep's rows alone."""

import logging
import re
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from jblend import errors
from jblend.errors import JblendError
from jblend.evaluation.comparison import Comparison
from jblend.evaluation.methods import MethodKey
from jblend.evaluation.plots import save_plot
from jblend.evaluation.rows import read_rows
from jblend.evaluation.tables import make_tables, to_csv, to_latex, to_markdown
from jblend.host import files

log = logging.getLogger(__name__)

FILE_NAMES = {"markdown": "report.md", "csv": "report.csv", "latex": "report.tex"}


def write_report(paths: Sequence[Path], folder: Path, against: str | None) -> dict[str, str]:
    """Write the report on these files of rows into `folder`, and return the tables' text in each format.

    `against` is "SELECTOR,RATIO,PREAMBLE": a method that the others are also shown as multiples of.
    """
    rows = read_rows(paths)
    if not rows:
        raise JblendError(f"{paths[0]} holds no rows")
    comparisons = [Comparison(list(group)) for _, group in groupby(rows, itemgetter("model", "task"))]
    against_method = None if against is None else _find_method(against, comparisons)
    tables = [table for comparison in comparisons for table in make_tables(comparison, against_method)]
    texts = {"markdown": to_markdown(tables), "csv": to_csv(comparisons), "latex": to_latex(tables)}

    with files.reporting_errors("write", folder):
        folder.mkdir(exist_ok=True)
    for format_name, text in texts.items():
        with files.writing(folder / FILE_NAMES[format_name]) as file:
            file.write(text)
    for number, comparison in enumerate(comparisons, 1):
        name = re.sub(r"[^A-Za-z0-9.]+", "-", f"{Path(comparison.model).name[:50]}-{comparison.task[:50]}")
        for metric in ("kl", comparison.metric):
            save_plot(comparison, metric, folder / f"{number}-{name}-{metric}.png")
        _warn_of_gaps_and_mixed_devices(comparison)
    return texts


def _find_method(spelling: str, comparisons: Sequence[Comparison]) -> MethodKey:
    methods = {method for comparison in comparisons for method in comparison.methods[1:]}
    by_spelling = {f"{method.selector},{method.ratio:g},{method.preamble}": method for method in sorted(methods)}
    errors.require_known("method", [spelling], by_spelling)
    return by_spelling[spelling]


def _warn_of_gaps_and_mixed_devices(comparison: Comparison) -> None:
    subject = f"{comparison.model} on {comparison.task}"
    missing = comparison.rows[-1]["index"] + 1 - len(comparison.rows)
    if missing:
        log.warning("%s lacks %d examples before its last; is a shard missing?", subject, missing)
    devices = {row["device"].split(", ")[0] for row in comparison.rows}
    if len(devices) > 1:
        log.warning("%s mixes the times of %d kinds of device", subject, len(devices))
