"""A report's tables, as Markdown, LaTeX and CSV. Names come from users, and stay text in each."""

import csv
import io
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jblend.evaluation.comparison import Comparison, Interval, Name
from jblend.evaluation.rows import METRICS

NAMES = ["selector", "preamble", "ratio"]
LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}",
         ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}  # fmt: skip
LATEX |= {each: "\\" + each for each in "&%$#_{}"}


class Table(NamedTuple):
    """The first two columns and the title may hold users' text."""

    title: str
    header: list[str]
    body: list[list[str]]


def tables(all_: Comparison, against: Name | None) -> Iterator[Table]:
    where, metric, right = f"{all_.model} on {all_.task}", all_.metric, all_.where_right()
    header = [*NAMES, metric, "minus full prefill", "minus random", "kl", "kl minus random", "failed"]
    yield Table(f"{where}: all {len(all_.rows):,} questions", header, _paired(all_))
    title = f"{where}: the {len(right.rows):,} that full prefill gets right"
    yield Table(title, header, _paired(right) if right.rows else [])
    others = [each for each in METRICS if each not in (metric, "kl")]
    body = [[*_names(each), *(_number(all_.mean(each, name).value) for name in others)] for each in all_.methods]
    yield Table(f"{where}: means of the other metrics", [*NAMES, *others], body)
    body = [[label, str(preamble), all_.smallest_ratio(curve)] for (label, preamble), curve in all_.curves().items()]
    yield Table(f"{where}: the smallest ratio within 1% of full prefill's {metric}", NAMES, body)
    if against in all_.methods:
        shown = "kl", "compute_share", "first_token_seconds"
        body = [
            [*_names(each), *(_interval(all_.factor(each, against, name)) for name in shown)] for each in all_.methods
        ]
        title = (
            f"{where}: as multiples of {against.selector} at {against.ratio:g}, preamble {against.preamble or 'none'}"
        )
        yield Table(title, [*NAMES, *shown], body)


def markdown(found: Sequence[Table]) -> str:
    plain = lambda text: re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line(text))
    line = lambda cells: f"| {' | '.join(cells)} |\n"
    parts = []
    for title, header, body in found:
        lines = [header, ["---"] * len(header), *([*map(plain, row[:2]), *row[2:]] for row in body)]
        parts.append(f"## {plain(title)}\n\n" + ("".join(map(line, lines)) if body else "None.\n"))
    return "\n".join(parts)


def latex(found: Sequence[Table]) -> str:
    """For a document that loads booktabs."""
    plain = lambda text: "".join(LATEX.get(each, each) for each in one_line(text))
    line = lambda cells: " & ".join(map(plain, cells)) + " \\\\\n"
    return "\n".join(
        f"\\begin{{table}}\n\\centering\\scriptsize\n\\caption{{{plain(title)}}}\n"
        f"\\begin{{tabular}}{{ll{'r' * (len(header) - 2)}}}\n\\toprule\n{line(header)}\\midrule\n"
        f"{''.join(map(line, body))}\\bottomrule\n\\end{{tabular}}\n\\end{{table}}\n"
        for title, header, body in found
        if body
    )


def as_csv(comparisons: Sequence[Comparison]) -> str:
    """Every figure, a line for each method and metric."""
    plain = lambda text: re.sub(r"^(?=\s*[=+\-@])", "'", one_line(text))  # a spreadsheet would run it as a formula
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    figures = [name + end for name in ("mean", "minus_full", "minus_random") for end in ("", "_low", "_high")]
    writer.writerow(["version", "model", "task", "questions", *NAMES, "metric", "examples", "failed", *figures])
    for whole in comparisons:
        for questions, part in (("all", whole), ("full prefill right", whole.where_right())):
            for method, metric, *intervals in part.figures():
                names = map(plain, (part.model, part.task, questions, *_names(method)))
                numbers = [number for each in intervals for number in each or [math.nan] * 3]
                cells = ("" if math.isnan(each) else f"{each:.6g}" for each in numbers)
                writer.writerow([1, *names, metric, len(part.rows), part.failed(method), *cells])
    return out.getvalue()


def _paired(part: Comparison) -> list[list[str]]:
    body = []
    for method in part.methods:
        minus = lambda other, metric: _interval(part.difference(method, other, metric), "+") if other else ""  # noqa: B023
        control, full = part.control(method), None if method == part.full else part.full
        score = _number(part.mean(method, part.metric).value), minus(full, part.metric), minus(control, part.metric)
        distance = _interval(part.mean(method, "kl")) if full else "", minus(control, "kl")
        body.append([*_names(method), *score, *distance, str(part.failed(method))])
    return body


def _names(method: Name) -> list[str]:
    return [method.selector, method.preamble or "", f"{method.ratio:g}"]


def _number(value: float, sign: str = "") -> str:
    return "" if math.isnan(value) else f"{value:{sign}.{4 if 0 < abs(value) < 0.1 else 3}f}"


def _interval(of: Interval, sign: str = "") -> str:
    return _number(of.value, sign) + (
        "" if math.isnan(of.low) else f" ({_number(of.low, sign)}, {_number(of.high, sign)})"
    )


def one_line(text: str) -> str:
    return re.sub("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]", " ", text)
