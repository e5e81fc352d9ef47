"""The plots of the quality report. They show stored noisy marginals and the model, so they cost no budget."""

import base64
import io
import math
from collections.abc import Callable, Sequence

import numpy as np
from matplotlib import colormaps, pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from veilsum.analyses.synthesis.columns import get_numeric_range, to_date
from veilsum.analyses.synthesis.stored import StoredColumn, StoredSynthesis
from veilsum.config.columns import resolve_columns
from veilsum.results.plots import escape_label, ignore_missing_glyphs, use_cjk_fonts
from veilsum.results.render import format_value
from veilsum.sql.expressions import Column, find_column

MAX_BARS = 20  # a column with more groups shows its most frequent ones
MAX_MATRIX_LABELS = 100
PANELS_PER_ROW = 3

type FigureFactory = Callable[..., Figure]


def plot_columns(
    answer: StoredSynthesis, names: Sequence[str] | None, create_figure: FigureFactory = pyplot.figure
) -> Figure:
    """Return a figure with a panel for each modeled column in `names`, or for all of them."""
    declared, _ = resolve_columns(answer.declarations)
    stored_by_name = {stored.name: stored for stored in answer.columns}
    modeled = {name: declared[name] for name in stored_by_name}
    columns = [find_column(modeled, name, " A derived column has no histogram.") for name in names or modeled]
    column_count = min(len(columns), PANELS_PER_ROW)
    row_count = math.ceil(len(columns) / column_count)
    with use_cjk_fonts():
        # Fixed margins, because a constrained layout of 100 panels takes many seconds.
        height = 2.7 * row_count + 0.7
        figure = create_figure(figsize=(max(3.6 * column_count, 6), height))
        figure.subplots_adjust(0.07, 0.95 / height, 0.98, 1 - 0.8 / height, wspace=0.25, hspace=0.85)
        for index, column in enumerate(columns):
            _draw_histogram(
                figure.add_subplot(row_count, column_count, index + 1), stored_by_name[column.name], column
            )
        figure.legend(
            *figure.axes[0].get_legend_handles_labels(),
            loc="upper center",
            ncols=2,
            frameon=False,
            fontsize="small",
        )
    return figure


def plot_associations(answer: StoredSynthesis, create_figure: FigureFactory = pyplot.figure) -> Figure:
    """Return a figure with the matrices of measured and of synthetic associations."""
    size = len(answer.columns)
    matrices = np.full((2, size, size), np.nan)
    for pair in answer.pairs:
        for row, column in ((pair.first, pair.second), (pair.second, pair.first)):
            matrices[:, row, column] = pair.measured, pair.synthetic
    labels = [escape_label(format_value(column.name), 20) for column in answer.columns]
    ticks = range(0, size, math.ceil(size / MAX_MATRIX_LABELS))
    font_size = min(8, 280 / len(ticks))
    colormap = colormaps["Blues"].with_extremes(bad="0.75")
    with use_cjk_fonts():
        figure = create_figure(figsize=(11, 5.4), layout="constrained")
        panels = figure.subplots(1, 2)
        for panel, matrix, title in zip(panels, matrices, ("Measured with noise", "Synthetic"), strict=True):
            image = panel.imshow(matrix, cmap=colormap, vmin=0, vmax=1)
            panel.set_title(title, loc="left", fontsize="medium")
            panel.set_xticks(ticks, [labels[index] for index in ticks], rotation=90, fontsize=font_size)
            panel.set_yticks(ticks, [labels[index] for index in ticks], fontsize=font_size)
        figure.colorbar(image, ax=panels, shrink=0.7, label="Cramér's V (grey: not measured)")
    return figure


def render_figures(answer: StoredSynthesis) -> list[str]:
    """Return both figures as HTML images."""
    figures = {
        "The noisy and the synthetic histogram of each column": plot_columns(answer, None, Figure),
        "The measured and the synthetic association of each pair of columns": plot_associations(
            answer, Figure
        ),
    }
    elements = []
    for description, figure in figures.items():
        buffer = io.BytesIO()
        with ignore_missing_glyphs():
            figure.savefig(buffer, format="png", dpi=100)
        encoded = base64.b64encode(buffer.getvalue()).decode()
        elements.append(f'<img alt="{description}" src="data:image/png;base64,{encoded}">')
    return elements


def _draw_histogram(panel: Axes, stored: StoredColumn, column: Column) -> None:
    modeled = np.bincount(stored.measured_groups, stored.probabilities)
    measured = np.array(stored.measured_shares)
    # Null is the last group, and is shown only if the model has it.
    group_count = len(modeled) if modeled[-1] else len(modeled) - 1
    shown = np.sort(np.argsort(-modeled[:group_count], kind="stable")[:MAX_BARS])
    labels = [*_list_group_labels(stored, column), "null"]
    positions = np.arange(len(shown))
    panel.bar(positions, 100 * modeled[shown], color="#9ecae1", label="synthetic (% of rows)")
    panel.errorbar(
        positions,
        100 * measured[shown],
        196 * stored.noise_stddev,
        fmt=".",
        color="0.15",
        linewidth=1,
        label="measured, with its 95% noise interval",
    )
    panel.set_xticks(positions, [escape_label(labels[group], 14) for group in shown], rotation=90)
    panel.tick_params(labelsize=7)
    panel.spines[["top", "right"]].set_visible(False)
    title = escape_label(format_value(column.label or column.name), 32)
    if len(shown) < group_count:
        title += f" (top {len(shown)} of {group_count})"
    elif not column.values:
        title += " (unequal bins)"
    panel.set_title(title, loc="left", fontsize="small")


def _list_group_labels(stored: StoredColumn, column: Column) -> list[str]:
    """Return each category, or the least value of each group of intervals."""
    if column.values:
        return list(map(format_value, column.values))
    _, first_cells = np.unique(stored.measured_groups[:-1], return_index=True)
    starts = np.clip(np.array(stored.edges)[first_cells], *get_numeric_range(column))
    if column.value.kind == "date":
        return [f"{to_date(start)}–" for start in starts.tolist()]
    return [">0" if 0 < start < 1e-99 else f"{start:.6g}–" for start in starts.tolist()]
