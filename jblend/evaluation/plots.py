"""Plot a metric against ratio, against compute and against first-token time."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter

from jblend.evaluation.comparison import Comparison, Interval
from jblend.evaluation.methods import FULL_PREFILL, NO_RECOMPUTE, RANDOM, MethodKey
from jblend.evaluation.tables import one_line
from jblend.host import files

COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a4a00", "#6a3d9a", "#b2182b", "#8c9a00"]
BASELINE_STYLES = {RANDOM: {"color": "#888888", "marker": "h"}, NO_RECOMPUTE: {"color": "black", "marker": "p"}}
MARKERS = "osD^vPX<>"
LINE_STYLES = ["-", "--", ":", "-."]
FILL_STYLES = ["full", "none", "left", "bottom"]
MIN_PLOTTED_KL = 1e-6  # a smaller KL is the rounding of an exact run, which a logarithmic axis has no place for
BAR_GAP = 0.01  # the least distance between two intervals' bars, as a share of the panel's width at the usual size
CURVES_AT_USUAL_SIZE = 8  # a figure with more grows, up to twice as wide and high
COSTS = {"compute_share": "share of full prefill's compute", "first_token_seconds": "first token, seconds"}
# With these, users' text is never read as TeX, and stays text in a PDF and an SVG. Journals refuse Type 3 fonts.
MATPLOTLIB_SETTINGS: dict[Any, Any] = {
    "text.parse_math": False,
    "text.usetex": False,
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": "jblend",
}
# Without dates, the same rows give the same files.
METADATA_BY_FORMAT: dict[str, dict[str, None]] = {"png": {}, "pdf": {"CreationDate": None}, "svg": {"Date": None}}


class Curve(NamedTuple):
    """One selector behind one preamble."""

    label: str
    points: dict[MethodKey, Interval]  # the means that can be plotted, by ascending ratio
    style: dict[str, Any]


def draw_figure(comparison: Comparison, metric: str) -> Figure:
    """Draw the metric by ratio, and by each cost that was measured: compute and first-token time."""
    curves = _curves(comparison, metric)
    costs = [cost for cost in COSTS if any(comparison.count(method, cost) for method in comparison.methods)]
    legend = [Line2D([], [], **curve.style) for curve in curves] + [Line2D([], [], color="black", linewidth=1)]
    labels = [curve.label for curve in curves] + [FULL_PREFILL]
    growth = min(max(math.sqrt(len(curves) / CURVES_AT_USUAL_SIZE), 1), 2)
    legend_columns = min(len(labels), int(175 * growth) // (max(map(len, labels)) + 8))
    legend_rows = math.ceil(len(labels) / legend_columns)

    with _plain_text():
        figure = Figure(figsize=(13 * growth, 4.6 * growth + 0.2 * legend_rows), layout="constrained")
        by_ratio, *by_costs = figure.subplots(1, 1 + len(costs), sharey=True, squeeze=False)[0]
        _draw_by_ratio(by_ratio, curves)
        for axes, cost in zip(by_costs, costs, strict=True):
            _draw_by_cost(axes, curves, comparison, cost, BAR_GAP / growth)

        full_score = comparison.mean(comparison.full_prefill, metric).value
        for axes in figure.axes:
            axes.grid(axis="y" if axes is by_ratio else "both", alpha=0.25)
            if metric != "kl" and not math.isnan(full_score):
                axes.axhline(full_score, color="black", linewidth=1, zorder=1)
        if metric == "kl" and curves:
            _make_logarithmic(by_ratio)
        name = "KL to full prefill (lower is better)" if metric == "kl" else one_line(metric[:40])
        by_ratio.set_ylabel(name + _describe_count(comparison, curves, metric))
        figure.legend(legend, labels, loc="outside lower center", ncols=legend_columns, frameon=False, fontsize="small")
        subject = one_line(f"{comparison.model[-60:]} on {comparison.task[:40]}")
        figure.suptitle(f"{subject}: means with 95% intervals")
    return figure


def save_figure(figure: Figure, folder: Path, stem: str) -> None:
    """Write a figure as PNG, PDF and SVG."""
    layout = figure.get_layout_engine()
    with _plain_text():
        for format_name, metadata in METADATA_BY_FORMAT.items():
            path = folder / f"{stem}.{format_name}"
            with files.reporting_errors("write", path):
                figure.savefig(path, dpi=130, metadata=metadata)
            figure.set_layout_engine(None)  # laying it out again would double the time of the others
    figure.set_layout_engine(layout)


@contextmanager
def _plain_text() -> Iterator[None]:
    with rc_context(MATPLOTLIB_SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # a user's label in a script that the font lacks
        yield


def _draw_by_ratio(axes: Axes, curves: Sequence[Curve]) -> None:
    """Give each ratio a band of the same width, in which the methods stand side by side."""
    methods = [method for curve in curves for method in curve.points]
    ratios = sorted({method.ratio for method in methods})
    places = {}
    for band, ratio in enumerate(ratios):
        neighbours = [method for method in methods if method.ratio == ratio]
        step = min(0.85 / len(neighbours), 0.04 * len(ratios))
        for number, method in enumerate(neighbours):
            places[method] = band + step * (number - (len(neighbours) - 1) / 2)
        if band % 2:
            axes.axvspan(band - 0.5, band + 0.5, color="#f3f3f3", linewidth=0, zorder=0)

    for curve in curves:
        xs = [places[method] for method in curve.points]
        means, lows, highs = zip(*curve.points.values(), strict=True)
        axes.plot(xs, means, **curve.style)
        axes.vlines(xs, lows, highs, color=curve.style["color"], linewidth=0.9)
    axes.set_xticks(range(len(ratios)), [f"{ratio:g}" for ratio in ratios], rotation=90 if len(ratios) > 8 else 0)
    axes.set(xlim=(-0.5, max(len(ratios), 1) - 0.5), xlabel="ratio")


def _draw_by_cost(axes: Axes, curves: Sequence[Curve], comparison: Comparison, cost: str, bar_gap: float) -> None:
    """Draw each point at its mean cost. An interval that would hide another stands aside, tied to its point."""
    costs = {method: comparison.mean(method, cost).value for method in comparison.methods}
    costs = {method: value for method, value in costs.items() if not math.isnan(value)}
    axes.set_xlabel(COSTS[cost] + _describe_count(comparison, curves, cost))
    width = 1.08 * max(costs.values()) or 1.0
    if comparison.full_prefill in costs:
        axes.axvline(costs[comparison.full_prefill], color="black", linewidth=1, zorder=1)

    points = {method: mean for curve in curves for method, mean in curve.points.items() if method in costs}
    gap = bar_gap * width
    bar_places = _separate_bars(points, costs, gap)
    for curve in curves:
        methods = [method for method in curve.points if method in costs]
        if not methods:
            continue
        xs = [costs[method] for method in methods]
        bar_xs = [bar_places[method] for method in methods]
        means, lows, highs = zip(*(points[method] for method in methods), strict=True)
        axes.plot(xs, means, **curve.style)
        axes.vlines(bar_xs, lows, highs, color=curve.style["color"], linewidth=0.9, alpha=0.7)
        axes.hlines(means, xs, bar_xs, color=curve.style["color"], linewidth=0.7, linestyle=":")
    left = min(bar_places.values(), default=gap) - gap
    right = max(bar_places.values(), default=0) + gap
    axes.set_xlim(min(left, 0), max(right, width))


def _separate_bars(
    points: dict[MethodKey, Interval], costs: dict[MethodKey, float], gap: float
) -> dict[MethodKey, float]:
    """Place each interval's bar near its cost, and at least `gap` from any bar that it overlaps in height."""
    places: dict[MethodKey, float] = {}
    for method, interval in points.items():
        taken = [
            place
            for other, place in places.items()
            if points[other].low <= interval.high and interval.low <= points[other].high
        ]
        candidates = (costs[method] + side * steps * gap / 2 for steps in count() for side in (1, -1))
        places[method] = next(x for x in candidates if all(abs(x - place) > 0.99 * gap for place in taken))
    return places


def _make_logarithmic(axes: Axes) -> None:
    """Make the vertical axis logarithmic, with plain numbers on it."""
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    if high / low > 1000:
        multiples: Sequence[float] = (1,)
    else:
        multiples = (1, 2, 5) if high / low > 8 else (1, 1.5, 2, 3, 4, 5, 7)
    axes.yaxis.set(major_locator=LogLocator(subs=multiples), major_formatter="{x:g}", minor_formatter=NullFormatter())


def _describe_count(comparison: Comparison, curves: Sequence[Curve], metric: str) -> str:
    """Say, on a line of its own, how many questions the means on an axis are over. Failures make them differ."""
    methods = [comparison.full_prefill, *(method for curve in curves for method in curve.points)]
    counts = {comparison.count(method, metric) for method in methods} - {0}
    if not counts:
        return ""
    if len(counts) > 1:
        return f"\n{min(counts):,} to {max(counts):,} questions"
    return "\n1 question" if counts == {1} else f"\n{max(counts):,} questions"


def _curves(comparison: Comparison, metric: str) -> list[Curve]:
    """Return the curves that have a point to plot. No recompute comes first, as a point for each preamble.

    Each selector has a colour and a marker, and each preamble a style of line and of filling.
    """
    groups = {
        (NO_RECOMPUTE, method.preamble): [method] for method in comparison.methods if method.selector == NO_RECOMPUTE
    }
    groups |= comparison.curves()
    labels = list(dict.fromkeys(label for label, _ in groups if label not in BASELINE_STYLES))
    preambles = list(dict.fromkeys(preamble for _, preamble in groups))
    floor = MIN_PLOTTED_KL if metric == "kl" else -math.inf

    curves = []
    for (label, preamble), methods in groups.items():
        means = {method: comparison.mean(method, metric) for method in methods}
        points = {
            method: mean._replace(low=max(mean.low, floor))
            for method, mean in means.items()
            if mean.value > floor  # which also drops NaN
        }
        style: dict[str, Any] = {
            "linestyle": "none" if label == NO_RECOMPUTE else LINE_STYLES[preambles.index(preamble) % len(LINE_STYLES)],
            "fillstyle": FILL_STYLES[preambles.index(preamble) % len(FILL_STYLES)],
            "linewidth": 1.1,
            "markersize": 5,
            "zorder": 3,
        }
        if label in BASELINE_STYLES:
            style |= BASELINE_STYLES[label]
        else:
            number = labels.index(label)
            style |= {"color": COLORS[number % len(COLORS)], "marker": MARKERS[number % len(MARKERS)]}
        if points:
            curves.append(Curve(one_line(f"{label[:40]}, preamble {str(preamble)[:30]}"), points, style))
    return curves
