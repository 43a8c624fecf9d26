"""Draw first-token time and throughput against load."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter

from jblend.host import files

PERCENTILE_STYLES: dict[str, dict[str, Any]] = {
    "first_token_p50": {"label": "median", "linestyle": "-", "marker": "o"},
    "first_token_p90": {"label": "90th percentile", "linestyle": "--", "marker": "^"},
    "first_token_p99": {"label": "99th percentile", "linestyle": ":", "marker": "x"},
}
# Full prefill is drawn wide, since prefix caching often lies right on it.
METHOD_STYLES: dict[str, dict[str, Any]] = {
    "full prefill": {"color": "#999999", "markersize": 7, "linewidth": 3},
    "prefix caching": {"color": "#d55e00", "markersize": 4, "linewidth": 1.5},
    "blending": {"color": "#0072b2", "markersize": 4, "linewidth": 1.5},
}


def plot_against_load(rows: list[dict[str, Any]], title: str, path: Path) -> None:
    """Write a figure of the rows of `Simulation.run`: first-token time on the left, and throughput on the right."""
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    latency, throughput = figure.subplots(1, 2)
    for method, style in METHOD_STYLES.items():
        method_rows = [row for row in rows if row["method"] == method]
        rates = [row["rate"] or "all at once" for row in method_rows]
        for column, percentile_style in PERCENTILE_STYLES.items():
            latency.plot(rates, [row[column] for row in method_rows], **percentile_style, **style)
        throughput.plot(rates, [row["requests_per_second"] for row in method_rows], marker="o", label=method, **style)

    fastest = min(row["first_token_p50"] for row in rows)
    slowest = max(row["first_token_p99"] for row in rows)
    latency.set(yscale="log", ylabel="first token, seconds", ylim=(fastest / 2, slowest * 2))  # so that two ticks show
    latency.yaxis.set(
        major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter=NullFormatter()
    )
    legend_lines = [Line2D([], [], color="black", **style) for style in PERCENTILE_STYLES.values()]
    latency.legend(handles=legend_lines, frameon=False)
    throughput.set(ylabel="requests answered a second", ylim=(0, 1.1 * max(row["requests_per_second"] for row in rows)))
    throughput.legend(frameon=False)
    for axes in (latency, throughput):
        axes.set_xlabel("requests arriving a second")
        axes.grid(alpha=0.25)
    figure.suptitle(title, parse_math=False)
    with files.reporting_errors("write", path):
        figure.savefig(path, dpi=130)
