"""Make a report's tables, as Markdown, LaTeX and CSV. Names come from users, so each format escapes them."""

import csv
import io
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jblend.evaluation.comparison import Comparison, Interval
from jblend.evaluation.methods import MethodKey

CSV_VERSION = 1
METHOD_COLUMNS = ["selector", "preamble", "ratio"]
LATEX_ESCAPES = {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}",
    ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}",
} | {character: "\\" + character for character in "&%$#_{}"}  # fmt: skip
MARKDOWN_SPECIALS = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")  # an underscore inside a word is safe


class Table(NamedTuple):
    """A table of strings that are not escaped yet. The title, the header and two columns may hold users' text."""

    title: str
    header: list[str]
    body: list[list[str]]


def make_tables(comparison: Comparison, against: MethodKey | None) -> Iterator[Table]:
    """Yield the tables of one model on one task. With `against`, the last shows each method as multiples of that."""
    subject = f"{comparison.model} on {comparison.task}"
    right = comparison.where_full_prefill_is_right()
    questions = f"all {len(comparison.rows):,} questions"
    if comparison.left_out:
        questions = (
            f"the {len(comparison.rows):,} questions that all methods share, with {comparison.left_out:,} left out"
        )
    yield _main_table(f"{subject}: {questions}", comparison)
    yield _main_table(f"{subject}: the {len(right.rows):,} that full prefill gets right", right)

    metrics = [metric for metric in comparison.all_metrics if metric not in (comparison.metric, "kl")]
    body = [
        _method_cells(method) + [_format_number(comparison.mean(method, metric).value) for metric in metrics]
        for method in comparison.methods
    ]
    yield Table(f"{subject}: means of the other metrics", METHOD_COLUMNS + metrics, body)

    curves = comparison.curves()
    body = [[label, str(preamble), comparison.smallest_ratio(curve)] for (label, preamble), curve in curves.items()]
    yield Table(f"{subject}: the smallest ratio within 1% of full prefill's {comparison.metric}", METHOD_COLUMNS, body)

    if against in comparison.methods:
        metrics = ["kl", "compute_share", "first_token_seconds"]
        body = [
            _method_cells(method) + [_format_interval(comparison.multiple(method, against, name)) for name in metrics]
            for method in comparison.methods
        ]
        unit = f"{against.selector} at {against.ratio:g}, preamble {against.preamble or 'none'}"
        yield Table(f"{subject}: as multiples of {unit}", METHOD_COLUMNS + metrics, body)


def to_markdown(tables: Sequence[Table]) -> str:
    """Format the tables as Markdown, each under a heading."""

    def escape(text: str) -> str:
        return MARKDOWN_SPECIALS.sub(r"\\\g<0>", one_line(text))

    sections = []
    for title, header, body in tables:
        lines = [list(map(escape, header)), ["---"] * len(header)]
        lines += [[*map(escape, cells[:2]), *cells[2:]] for cells in body]
        text = "".join(f"| {' | '.join(cells)} |\n" for cells in lines) if body else "None.\n"
        sections.append(f"## {escape(title)}\n\n{text}")
    return "\n".join(sections)


def to_latex(tables: Sequence[Table]) -> str:
    """Format the tables that are not empty, for a document that loads booktabs."""

    def escape(text: str) -> str:
        return "".join(LATEX_ESCAPES.get(character, character) for character in one_line(text))

    def line(cells: list[str]) -> str:
        return " & ".join(map(escape, cells)) + " \\\\\n"

    return "\n".join(
        f"\\begin{{table}}\n\\centering\\scriptsize\n\\caption{{{escape(title)}}}\n"
        f"\\begin{{tabular}}{{ll{'r' * (len(header) - 2)}}}\n\\toprule\n{line(header)}\\midrule\n"
        f"{''.join(map(line, body))}\\bottomrule\n\\end{{tabular}}\n\\end{{table}}\n"
        for title, header, body in tables
        if body
    )


def to_csv(comparisons: Sequence[Comparison]) -> str:
    """Format every figure with its interval: a line for each set of questions, method and metric."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    figures = [name + suffix for name in ("mean", "minus_full", "minus_random") for suffix in ("", "_low", "_high")]
    subject = ["version", "model", "task", "questions", *METHOD_COLUMNS, "metric"]
    writer.writerow([*subject, "examples", "failed", *figures, "measured", "left_out"])
    for comparison in comparisons:
        writer.writerows(_csv_lines(comparison, "all", comparison.left_out))
        writer.writerows(
            _csv_lines(comparison.where_full_prefill_is_right(), "full prefill right", comparison.left_out)
        )
    return text.getvalue()


def one_line(text: str) -> str:
    """Replace control characters, line separators and what XML cannot hold by spaces."""
    return re.sub("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]", " ", text)


def _main_table(title: str, comparison: Comparison) -> Table:
    """Show each method's score and KL, and their paired differences from full prefill and from random selection."""
    metric = comparison.metric
    header = [*METHOD_COLUMNS, metric, "minus full prefill", "minus random", "kl", "kl minus random", "failed"]
    if not comparison.rows:
        return Table(title, header, [])
    body = []
    for method in comparison.methods:
        full_prefill = None if method == comparison.full_prefill else comparison.full_prefill
        random = comparison.random_baseline(method)
        cells = [
            _format_number(comparison.mean(method, metric).value),
            _format_interval(comparison.difference(method, full_prefill, metric), sign="+"),
            _format_interval(comparison.difference(method, random, metric), sign="+"),
            _format_interval(comparison.mean(method, "kl")) if method != comparison.full_prefill else "",
            _format_interval(comparison.difference(method, random, "kl"), sign="+"),
            str(comparison.count_failures(method)),
        ]
        body.append(_method_cells(method) + cells)
    return Table(title, header, body)


def _csv_lines(comparison: Comparison, questions: str, left_out: int) -> Iterator[list[object]]:
    for method in comparison.methods:
        names = [comparison.model, comparison.task, questions, *_method_cells(method)]
        for metric in comparison.all_metrics:
            mean = comparison.mean(method, metric)
            minus_full = comparison.difference(method, comparison.full_prefill, metric)
            minus_random = comparison.difference(method, comparison.random_baseline(method), metric)
            figures = ["" if math.isnan(number) else f"{number:.6g}" for number in (*mean, *minus_full, *minus_random)]
            cells = [CSV_VERSION, *map(_csv_text, [*names, metric]), len(comparison.rows)]
            yield [*cells, comparison.count_failures(method), *figures, comparison.count(method, metric), left_out]


def _csv_text(text: str) -> str:
    """Put a quote before text that a spreadsheet would take for a formula."""
    return re.sub(r"^(?=\s*[=+\-@])", "'", one_line(text))


def _method_cells(method: MethodKey) -> list[str]:
    return [method.selector, method.preamble or "", f"{method.ratio:g}"]


def _format_number(value: float, sign: str = "") -> str:
    decimals = 4 if 0 < abs(value) < 0.1 else 3
    return "" if math.isnan(value) else f"{value:{sign}.{decimals}f}"


def _format_interval(interval: Interval, sign: str = "") -> str:
    value, low, high = (_format_number(number, sign) for number in interval)
    return f"{value} ({low}, {high})" if low else value
