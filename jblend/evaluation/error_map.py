"""Draw the KV's error by layer and position, before and after recompute, with a column for each method."""

import base64
import io
import math
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator

from jblend.messages.completion import Blend

MAX_COLUMNS = 700  # of one panel, which has more pixels than that. Where tokens outnumber them, each shows the largest
BLUE = "#0b57a4"
KINDS = ("keys", "values")


class ErrorMap(NamedTuple):
    """One method's relative errors: of keys, then of values."""

    label: str
    before: Float[np.ndarray, "2 layers tokens"]
    after: Float[np.ndarray, "2 layers tokens"]
    blend: Blend


def draw_error_maps(maps: Sequence[ErrorMap]) -> str:
    """Return a PNG in base64. All the panels of keys share one scale, and so do those of values."""
    figure = Figure(figsize=(7 + 3 * len(maps), 7.6), layout="constrained")
    grid = figure.subplots(5, len(maps), sharex=True, sharey="row", squeeze=False, height_ratios=(1, 7, 7, 7, 7))
    for strip, error_map in zip(grid[0], maps, strict=True):
        strip.vlines(error_map.blend.recomputed, 0, 1, color=BLUE, linewidth=0.6)
        strip.set(yticks=[0.5], yticklabels=["recomputed"], ylim=(0, 1))
        strip.set_title(textwrap.fill(error_map.label, 60), parse_math=False)

    for kind, kind_name in enumerate(KINDS):
        rows = grid[1 + 2 * kind : 3 + 2 * kind]
        cells = np.array([[_by_column(each.before[kind]), _by_column(each.after[kind])] for each in maps])
        scale = Normalize(0, max(float(np.percentile(cells, 99.5)), 1e-3))
        for stage, stage_name in enumerate(("before", "after")):
            rows[stage, 0].set_ylabel(f"{kind_name} {stage_name},\nby layer")
            for column, error_map in enumerate(maps):
                image = _draw_panel(rows[stage, column], cells[column, stage], scale, error_map)
        figure.colorbar(image, ax=rows, label="relative error", pad=0.01, extend="max")
    for axes in grid[-1]:
        axes.set_xlabel("position in the prompt; blue lines are chunk borders")
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=150)
    return base64.b64encode(png.getvalue()).decode()


def _by_column(error: Float[np.ndarray, "layers tokens"]) -> Float[np.ndarray, "layers columns"]:
    tokens = error.shape[1]
    return np.maximum.reduceat(error, np.arange(0, tokens, math.ceil(tokens / MAX_COLUMNS)), axis=1)


def _draw_panel(
    axes: Axes, cells: Float[np.ndarray, "layers columns"], scale: Normalize, error_map: ErrorMap
) -> AxesImage:
    _, layers, tokens = error_map.after.shape
    extent = (-0.5, tokens - 0.5, -0.5, layers - 0.5)
    image = axes.imshow(cells, "magma_r", scale, aspect="auto", interpolation="nearest", origin="lower", extent=extent)
    axes.vlines(np.unique(error_map.blend.chunks) - 0.5, -0.5, layers - 0.5, color=BLUE, linewidth=0.8)
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    return image
