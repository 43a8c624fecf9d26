"""Plot quality against ratio and against first-token time."""

import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from jblend.evaluation.comparison import Comparison, Interval
from jblend.evaluation.methods import FULL_PREFILL, NO_RECOMPUTE, RANDOM, MethodKey
from jblend.evaluation.tables import one_line
from jblend.host import files

COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a4a00", "#6a3d9a"]
MARKERS = "osD^vPX<>"
LINE_STYLES = ["-", "--", ":", "-."]
MIN_PLOTTED_KL = 1e-6  # a smaller KL is the rounding of an exact run, which a logarithmic axis has no place for


def save_plot(comparison: Comparison, metric: str, path: Path) -> None:
    """Write an image with two panels: the metric by ratio, and the metric by first-token time."""
    with rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # a user's label in a script that the font lacks
        figure = _draw_figure(comparison, metric)
        with files.reporting_errors("write", path):
            figure.savefig(path, dpi=130)


def _draw_figure(comparison: Comparison, metric: str) -> Figure:
    figure = Figure(figsize=(11, 4.6), layout="constrained")
    by_ratio, by_time = figure.subplots(1, 2, sharey=True)
    legend = {}
    has_points = False
    for (label, preamble), curve in comparison.curves().items():
        points = _curve_points(comparison, curve, metric)
        has_points = has_points or bool(points)
        means, lows, highs = np.array(list(points.values())).reshape(-1, 3).T
        ratios = [method.ratio for method in points]
        seconds = [comparison.mean(method, "first_token_seconds").value for method in points]
        style = _curve_style(comparison, label, preamble)
        for axes, xs in ((by_ratio, ratios), (by_time, seconds)):
            (line,) = axes.plot(xs, means, **style)
            axes.vlines(xs, lows, highs, color=style["color"], alpha=0.3)
        legend[one_line(f"{label[:40]}, preamble {preamble}")] = line

    # Full prefill is a horizontal line at its score, and a vertical one at its time.
    if metric != "kl":
        full_score = comparison.mean(comparison.full_prefill, metric).value
        for axes in (by_ratio, by_time):
            legend[FULL_PREFILL] = axes.axhline(full_score, color="black", linewidth=1)
    full_seconds = comparison.mean(comparison.full_prefill, "first_token_seconds").value
    if math.isnan(full_seconds):
        by_time.text(0.5, 0.5, "no example was timed", ha="center", transform=by_time.transAxes)
        by_time.set_xticks([])
    else:
        legend[FULL_PREFILL] = by_time.axvline(full_seconds, color="black", linewidth=1)
        by_time.set_xlim(left=0)

    if metric == "kl" and has_points:
        by_ratio.set_yscale("log")
        by_ratio.yaxis.set(
            major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter=NullFormatter()
        )
    by_ratio.set(xlabel="ratio", ylabel="KL to full prefill (lower is better)" if metric == "kl" else metric)
    by_time.set_xlabel("first token, seconds")
    for axes in (by_ratio, by_time):
        axes.grid(alpha=0.25)
    figure.legend(legend.values(), legend, loc="outside right center", frameon=False, fontsize="small")
    title = one_line(f"{comparison.model[-60:]} on {comparison.task[:40]}")
    figure.suptitle(f"{title}: means of {len(comparison.rows):,} questions, with 95% intervals")
    return figure


def _curve_points(comparison: Comparison, curve: list[MethodKey], metric: str) -> dict[MethodKey, Interval]:
    """Return the means along a curve that can be plotted. It starts at ratio 0, from the no-recompute baseline."""
    no_recompute = MethodKey(NO_RECOMPUTE, 0, curve[0].preamble)
    if no_recompute in comparison.methods and curve[0].ratio:
        curve = [no_recompute, *curve]
    means = {method: comparison.mean(method, metric) for method in curve}
    floor = MIN_PLOTTED_KL if metric == "kl" else -math.inf
    return {method: mean for method, mean in means.items() if mean.value > floor}  # which also drops NaN


def _curve_style(comparison: Comparison, label: str, preamble: str | None) -> dict[str, Any]:
    """Give each selector a colour and a marker, and each preamble a line style."""
    labels, preambles = zip(*comparison.curves(), strict=True)
    selector_number = list(dict.fromkeys(labels)).index(label)
    preamble_number = list(dict.fromkeys(preambles)).index(preamble)
    return {
        "color": "#999999" if label == RANDOM else COLORS[selector_number % len(COLORS)],
        "marker": MARKERS[selector_number % len(MARKERS)],
        "linestyle": LINE_STYLES[preamble_number % len(LINE_STYLES)],
        "markersize": 4.5,
    }
