"""Make a report's tables and plots, from rows alone."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from jblend import errors
from jblend.errors import JblendError
from jblend.evaluation import joining
from jblend.evaluation.comparison import Comparison
from jblend.evaluation.methods import MethodKey
from jblend.evaluation.rows import LocatedRow, Row, RowKey, read_rows, row_key
from jblend.evaluation.tables import make_tables, to_csv, to_latex, to_markdown
from jblend.host import files

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

RowSources: TypeAlias = "str | os.PathLike[str] | Mapping[str, Any] | Iterable[RowSources]"


@dataclass(frozen=True)
class Report:
    """The tables and plots that `report` makes. A notebook shows it as its tables.

    Attributes:
        markdown: The tables, as in report.md.
        latex: The same, for a document that loads booktabs.
        csv: Every metric with every interval, as in report.csv.
        figures: The matplotlib figure of each (model, task, metric).
        left_out: How many questions of each (model, task) were left out, because some method was not run on them.
    """

    markdown: str = field(repr=False)
    latex: str = field(repr=False)
    csv: str = field(repr=False)
    figures: "dict[tuple[str, str, str], Figure]"
    left_out: dict[tuple[str, str], int]

    def _repr_markdown_(self) -> str:
        return self.markdown


def report(
    rows: RowSources,
    output: str | os.PathLike[str] | None = None,
    *,
    metric: str | None = None,
    against: str | None = None,
) -> Report:
    """Make tables with paired intervals, and plots, from the rows of one or more sweeps.

    Sweeps with different methods are joined on the questions that they share. Their other settings must be the same.

    Args:
        rows: What `evaluate` returned, or the path of a file that it wrote, or a list of either or both.
        output: A folder for report.md, report.tex, report.csv, and each plot as PNG, PDF and SVG.
            Without it nothing is written.
        metric: The name of the score to lead with: a built-in one, or one of the sweep's `metrics` that runs from 0
            to 1. By default it is each task's `metric`.
        against: "SELECTOR,RATIO,PREAMBLE" adds a table of KL, compute and time as multiples of that method's.

    Returns:
        A `Report`, with the tables as text and the plots as matplotlib figures.

    Example:
        rows = evaluate(config)
        print(report([rows, "baselines.jsonl"], "paper", against="qcfuse,0.15,none").markdown)
    """
    from jblend.evaluation import plots  # loads matplotlib

    if output is not None and not isinstance(output, str | os.PathLike):
        raise errors.invalid_value("output", "a path", output)
    for name, value in {"metric": metric, "against": against}.items():
        if value is not None:
            errors.require_text(name, value)
    located_rows = list(read_rows(rows))
    if not located_rows:
        raise JblendError(f"there are no rows in {_describe_sources(rows)}")
    groups = groupby(joining.join_rows(located_rows), itemgetter("model", "task"))
    comparisons = [_compare(list(group), metric) for _, group in groups]
    _warn_of_other_full_prefills(located_rows)

    against_method = None if against is None else _find_method(against, comparisons)
    tables = [table for comparison in comparisons for table in make_tables(comparison, against_method)]
    made = Report(
        markdown=to_markdown(tables),
        latex=to_latex(tables),
        csv=to_csv(comparisons),
        figures={
            (comparison.model, comparison.task, name): plots.draw_figure(comparison, name)
            for comparison in comparisons
            for name in dict.fromkeys(["kl", comparison.metric, *comparison.user_metrics])
        },
        left_out={(comparison.model, comparison.task): comparison.left_out for comparison in comparisons},
    )
    if output is not None:
        folder = Path(output)
        _write_tables(made, folder)
        for stem, figure in _figures_by_file_stem(made).items():
            plots.save_figure(figure, folder, stem)
    return made


def _compare(rows: Sequence[Row], metric: str | None) -> Comparison:
    """Compare the methods of one model on one task, and warn of whatever is missing or mixed."""
    comparison = Comparison(rows, metric)
    subject = f"{comparison.model} on {comparison.task}"
    if comparison.left_out:
        runs = Counter(method for row in rows for method in joining.results_by_key(row))
        rarest = min(runs, key=runs.__getitem__)
        cause = f"{rarest.selector} at {rarest.ratio:g} was run on {runs[rarest]:,} of {len(rows):,}"
        if not comparison.rows:
            raise JblendError(f"{subject}: the methods share no question ({cause}); report on their files one by one")
        log.warning("%s: left out %d questions that not all methods have; %s", subject, comparison.left_out, cause)
    with errors.prefixed(subject):
        comparison.require_lead_metric()

    for name in comparison.user_metrics:
        unscored = sum(comparison.lacks_scores(method, name) for method in comparison.methods)
        if unscored:
            log.warning(
                "%s: %s is blank for %d methods, which lack scores or have them from other code; "
                "run their sweep with that metric",
                subject,
                name,
                unscored,
            )
    missing = rows[-1]["index"] + 1 - len(rows)
    if missing:
        log.warning("%s lacks %d examples before its last; is a shard missing?", subject, missing)
    devices = {result.get("device") or row["device"] for row in comparison.rows for result in row["results"]}
    kinds = {device.split(", ")[0] for device in devices}
    if len(kinds) > 1:
        log.warning("%s mixes the times of %d kinds of device", subject, len(kinds))
    return comparison


def _warn_of_other_full_prefills(located_rows: Sequence[LocatedRow]) -> None:
    """Warn if sweeps measured their methods against different answers, as they may on different devices."""
    answers: dict[RowKey, set[str | None]] = {}
    for _, row in located_rows:
        answers.setdefault(row_key(row), set()).add(row["results"][0].get("answer"))
    differing = sum(len(distinct) > 1 for distinct in answers.values())
    if differing:
        log.warning("full prefill's answer differs between the sweeps on %d questions; the first is used", differing)


def _describe_sources(sources: RowSources) -> str:
    given = sources if isinstance(sources, list | tuple) else [sources]
    paths = [os.fspath(source) for source in given if isinstance(source, str | os.PathLike)]
    return ", ".join(paths) or "the list"


def _find_method(spelling: str, comparisons: Sequence[Comparison]) -> MethodKey:
    methods = {method for comparison in comparisons for method in comparison.methods[1:]}
    by_spelling = {f"{method.selector},{method.ratio:g},{method.preamble}": method for method in methods}
    errors.require_known("method", [spelling], sorted(by_spelling))
    return by_spelling[spelling]


def _write_tables(made: Report, folder: Path) -> None:
    with files.reporting_errors("write", folder):
        folder.mkdir(parents=True, exist_ok=True)
    for name, text in {"report.md": made.markdown, "report.csv": made.csv, "report.tex": made.latex}.items():
        with files.writing(folder / name) as file:
            file.write(text)


def _figures_by_file_stem(made: Report) -> "dict[str, Figure]":
    """Name each plot NUMBER-MODEL-TASK-METRIC, in characters that are safe in a file's name."""
    numbers = {subject: number for number, subject in enumerate(made.left_out, 1)}
    figures: dict[str, Figure] = {}
    for (model, task, metric), figure in made.figures.items():
        subject = re.sub(r"[^A-Za-z0-9.]+", "-", f"{Path(model).name[:50]}-{task[:50]}")
        stem = f"{numbers[model, task]}-{subject}-{re.sub(r'[^A-Za-z0-9_]+', '-', metric[:50]).strip('-')}"
        if stem.lower() in map(str.lower, figures):  # two metrics differ only in case, or in what was replaced
            stem += f".{len(figures)}"
        figures[stem] = figure
    return figures
