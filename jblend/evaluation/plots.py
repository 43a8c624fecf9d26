"""Draw quality against ratio and against first-token time."""

import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from jblend.evaluation.comparison import Comparison, Name
from jblend.evaluation.methods import NOTHING, RANDOM
from jblend.evaluation.tables import one_line
from jblend.host import files

COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a4a00", "#6a3d9a"]
MARKERS, LINES = "osD^vPX<>", ["-", "--", ":", "-."]
ROUNDING = 1e-6  # a smaller KL is that of an exact run, which a logarithmic axis has no place for


def draw(comparison: Comparison, metric: str, path: Path) -> None:
    with rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # a user's label in a script that the font lacks
        figure = _figure(comparison, metric)
        with files.reporting_errors("write", path):
            figure.savefig(path, dpi=130)


def _figure(comparison: Comparison, metric: str) -> Figure:
    figure = Figure(figsize=(11, 4.6), layout="constrained")
    by_ratio, by_time = figure.subplots(1, 2, sharey=True)
    seconds = lambda method: comparison.mean(method, "first_token_seconds").value
    curves, keys, shown = comparison.curves(), {}, []
    labels, preambles = (list(dict.fromkeys(name[part] for name in curves)) for part in (0, 1))
    for (label, preamble), curve in curves.items():
        start = [each for each in [Name(NOTHING, 0, preamble)] if each in comparison.methods and curve[0].ratio]
        means = {each: comparison.mean(each, metric) for each in start + curve}
        means = {each: mean for each, mean in means.items() if mean.value > (ROUNDING if metric == "kl" else -math.inf)}
        value, low, high = np.array(list(means.values())).reshape(-1, 3).T
        shown += value.tolist()
        style: dict[str, Any] = {
            "color": "#999999" if label == RANDOM else COLORS[labels.index(label) % len(COLORS)],
            "marker": MARKERS[labels.index(label) % len(MARKERS)],
            "linestyle": LINES[preambles.index(preamble) % len(LINES)],
            "markersize": 4.5,
        }
        for axes, xs in ((by_ratio, [each.ratio for each in means]), (by_time, list(map(seconds, means)))):
            (keys[one_line(f"{label[:40]}, preamble {preamble}")],) = axes.plot(xs, value, **style)
            axes.vlines(xs, low, high, color=style["color"], alpha=0.3)
    for axes in (by_ratio, by_time) if metric != "kl" else ():
        keys["full prefill"] = axes.axhline(comparison.mean(comparison.full, metric).value, color="black", linewidth=1)
    if math.isnan(full := seconds(comparison.full)):
        by_time.text(0.5, 0.5, "no example was timed", ha="center", transform=by_time.transAxes)
        by_time.set_xticks([])
    else:
        keys["full prefill"] = by_time.axvline(full, color="black", linewidth=1)
        by_time.set_xlim(left=0)
    if metric == "kl" and shown:
        by_ratio.set_yscale("log")
        by_ratio.yaxis.set(
            major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter=NullFormatter()
        )
    by_ratio.set(xlabel="ratio", ylabel="KL to full prefill (lower is better)" if metric == "kl" else metric)
    by_time.set_xlabel("first token, seconds")
    for axes in (by_ratio, by_time):
        axes.grid(alpha=0.25)
    figure.legend(keys.values(), keys, loc="outside right center", frameon=False, fontsize="small")
    title = one_line(f"{comparison.model[-60:]} on {comparison.task[:40]}")
    figure.suptitle(f"{title}: means of {len(comparison.rows):,} questions, with 95% intervals")
    return figure
