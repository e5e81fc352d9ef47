"""Plot the distribution of each estimate's error at several privacy costs."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from veilsum.errors import InputError
from veilsum.results.plots import escape_label, ignore_missing_glyphs, use_cjk_fonts
from veilsum.results.render import escape_text
from veilsum.simulation.accuracy import ErrorCurve

MAX_PANELS = 24
PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def plot_error_curves(curves: Sequence[ErrorCurve], row_count: int) -> Figure:
    """Return a figure with one panel for each estimate in `curves`, which were simulated on `row_count` rows."""
    panels = [
        (curve, name) for curve in curves for name in dict.fromkeys(error.estimate for error in curve.errors)
    ]
    title = f"Error due to noise on {row_count:,} synthetic rows. The bar covers 50% of the errors, and the line 95%."
    if len(panels) > MAX_PANELS:
        title += f" Only the first {MAX_PANELS} of {len(panels)} estimates are shown."
        panels = panels[:MAX_PANELS]
    grid_columns = min(len(panels), 2)
    grid_rows = math.ceil(len(panels) / grid_columns)
    with use_cjk_fonts():
        figure = Figure(figsize=(7.2, 0.4 + 1.75 * grid_rows), layout="constrained")
        for panel_number, (curve, name) in enumerate(panels, 1):
            _draw_panel(figure.add_subplot(grid_rows, grid_columns, panel_number), curve, name)
        figure.suptitle(title, x=0.01, ha="left", fontsize="small", color="0.35", wrap=True)
    return figure


def save_figure(figure: Figure, path: str | os.PathLike[str]) -> None:
    """Write `figure` to `path`, in the format that its suffix names."""
    if Path(path).suffix.lower() not in PLOT_SUFFIXES:
        raise InputError(
            f"The plot's path is {os.fspath(path)!r}, but must end in {', '.join(PLOT_SUFFIXES)}."
        )
    try:
        with ignore_missing_glyphs():
            figure.savefig(path, dpi=150)
    except OSError as error:
        raise InputError(
            f"{os.fspath(path)} cannot be written: {error.strerror}. Choose another path."
        ) from None


def _draw_panel(axes: Axes, curve: ErrorCurve, estimate_name: str) -> None:
    errors = [error for error in curve.errors if error.estimate == estimate_name]
    positions = np.arange(len(errors))
    line_starts, bar_starts, bar_ends, line_ends = np.array([error.spread for error in errors]).T
    colors = []
    labels = []
    for error in errors:
        is_chosen = error.cost == curve.chosen
        label = f"{curve.symbol} = {error.cost:.3g}"
        colors.append("C0" if is_chosen else "0.65")
        labels.append(f"chosen: {label}" if is_chosen else label)
    axes.axvline(0, color="0.85", linewidth=0.8, zorder=0)
    axes.hlines(positions, line_starts, line_ends, colors, linewidth=1.2, capstyle="round")
    axes.hlines(positions, bar_starts, bar_ends, colors, linewidth=7)
    axes.set_yticks(positions, labels)
    axes.set_ylim(len(errors) - 0.4, -0.6)
    axes.locator_params(axis="x", nbins=5)  # More tick labels would overlap in a half-width panel.
    axes.tick_params(labelsize="small", left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)
    title = escape_text(f"{curve.release}: {estimate_name}")
    if errors[0].rough:
        title += " (approximate)"
    axes.set_title(escape_label(title, 44), loc="left", fontsize="medium")
