"""Draw first-token time and throughput against load."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter

from jblend.host import files

PERCENTILES: dict[str, Any] = {
    "p50": ("median", "-", "o"),
    "p90": ("90th percentile", "--", "^"),
    "p99": ("99th percentile", ":", "x"),
}


def draw(rows: list[dict[str, Any]], title: str, path: Path) -> None:
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    latency, throughput = figure.subplots(1, 2)
    for color, method in enumerate(dict.fromkeys(row["method"] for row in rows)):
        mine = [row for row in rows if row["method"] == method]
        loads = [row["rate"] or "all at once" for row in mine]
        # Full prefill is drawn wide, since prefix caching often lies right on it.
        style: dict[str, Any] = {"color": ("#999999", "#d55e00", "#0072b2")[color], "markersize": 4 if color else 7}
        style["linewidth"] = 1.5 if color else 3
        for key, (_, line, marker) in PERCENTILES.items():
            latency.plot(loads, [row[f"first_token_{key}"] for row in mine], linestyle=line, marker=marker, **style)
        throughput.plot(loads, [row["requests_per_second"] for row in mine], marker="o", label=method, **style)
    least, most = min(row["first_token_p50"] for row in rows), max(row["first_token_p99"] for row in rows)
    latency.set(yscale="log", ylabel="first token, seconds", ylim=(least / 2, most * 2))  # so that two ticks show
    latency.yaxis.set(
        major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter=NullFormatter()
    )
    keys = [
        Line2D([], [], color="black", linestyle=line, marker=m, label=name) for name, line, m in PERCENTILES.values()
    ]
    latency.legend(handles=keys, frameon=False)
    throughput.set(ylabel="requests answered a second", ylim=(0, 1.1 * max(row["requests_per_second"] for row in rows)))
    throughput.legend(frameon=False)
    for axes in (latency, throughput):
        axes.set_xlabel("requests arriving a second")
        axes.grid(alpha=0.25)
    figure.suptitle(title, parse_math=False)
    with files.reporting_errors("write", path):
        figure.savefig(path, dpi=130)
