"""Draw the charts of `veilsum.results.charts` at a journal's column widths. Importing this imports Matplotlib.

Each chart takes one Axes. Its tables are annotations outside that Axes, for which a constrained layout makes room.
Series differ in line style or marker as well as in colour, so they survive printing in grey.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager, textpath, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text
lazy from matplotlib import pyplot

from veilsum.errors import InputError
from veilsum.inference.intervals import Estimate
from veilsum.results.charts import (
    CalibrationChart,
    Chart,
    ForestChart,
    ForestRow,
    RocChart,
    SurvivalChart,
    SurvivalSeries,
    format_estimate,
)
from veilsum.results.plots import FAINT_ALPHA, escape_label, find_cjk_fonts, ignore_missing_glyphs
from veilsum.results.render import HTML_NOISE_MARK, escape_text

FONT_SIZE = 8  # This and other lengths are in points, unless they are figure sizes, which are in inches.
LINE_HEIGHT = 13
COLUMN_GAP = 12
FULL_WIDTH = 6.7
COLUMN_WIDTH = 3.35
MIN_FOREST_AXIS_WIDTH = 1.7
MAX_RISK_TABLE_GROUPS = 10
MAX_TIME_TICKS = 9

_PREFERRED_FONTS = ("Arial", "Helvetica", "Liberation Sans")
# Okabe and Ito's palette, which readers with a colour vision deficiency can tell apart.
_COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_LINE_STYLES = ("-", (0, (4, 1.5)), (0, (1, 1)), (0, (5, 1, 1, 1)))
_MARKERS = "osD^v"
_GUIDE_STYLE: dict[str, Any] = {"color": "0.55", "linewidth": 0.6, "zorder": 0}
_FOREST_COLOR = "#1F3B5C"
_MAX_RATIO = 100.0  # A forest plot's axis ends here, and at the reciprocal.


def plot_charts(charts: Sequence[Chart], ax: Any = None, title: str = "") -> Any:
    """Draw `charts` side by side on `ax` or on a new figure. Return the Axes, or an array with one for each chart."""
    with _use_chart_style():
        panels = _add_panels(pyplot.figure(), charts) if ax is None else np.atleast_1d(ax).ravel()
        if len(panels) != len(charts) or not all(isinstance(panel, Axes) for panel in panels):
            raise InputError(
                f"ax must hold one Matplotlib Axes for each figure, of which there are {len(charts)}."
            )
        _draw_charts(panels, charts, title)
    return panels[0] if len(panels) == 1 else panels


def build_chart_figure(charts: Sequence[Chart], title: str = "") -> Figure:
    """Return the figure of `plot_charts`. It bypasses pyplot, so it opens no window and needs no closing."""
    with _use_chart_style():
        figure = Figure()
        _draw_charts(_add_panels(figure, charts), charts, title)
    return figure


def find_missing_glyphs(figure: Figure) -> str:
    """Return the characters in `figure` that none of the charts' fonts can draw."""
    fonts = [
        font_manager.get_font(font_manager.findfont(font_manager.FontProperties(family=[name])))
        for name in _choose_fonts()
    ]
    characters = {
        character for text in figure.findobj(Text) for character in text.get_text() if not character.isspace()
    }
    return "".join(
        sorted(each for each in characters if not any(font.get_char_index(ord(each)) for font in fonts))
    )


def _use_chart_style() -> contextlib.AbstractContextManager[None]:
    sizes = ("font.size", "axes.labelsize", "xtick.labelsize", "ytick.labelsize", "legend.fontsize")
    widths = ("axes.linewidth", "xtick.major.width", "ytick.major.width")
    style: dict[Any, Any] = dict.fromkeys(sizes, FONT_SIZE) | dict.fromkeys(widths, 0.6)
    return matplotlib.rc_context(style | {"font.family": _choose_fonts(), "text.usetex": False})


@functools.cache
def _choose_fonts() -> list[str]:
    """Return an installed font that journals accept, then the fallbacks for other scripts."""
    installed_names = {font.name for font in font_manager.fontManager.ttflist}
    preferred_names = [name for name in _PREFERRED_FONTS if name in installed_names]
    return [*preferred_names[:1], "DejaVu Sans", *find_cjk_fonts()]


def _add_panels(figure: Figure, charts: Sequence[Chart]) -> Any:
    widths, heights = zip(*map(_compute_size, charts), strict=True)
    figure.set_size_inches(sum(widths), max(heights))
    figure.set_layout_engine("constrained")
    return figure.subplots(1, len(charts), squeeze=False).ravel()


def _compute_size(chart: Chart) -> tuple[float, float]:
    match chart:
        case ForestChart():
            text_width = sum(_measure_column(column) for side in _list_columns(chart) for column in side)
            height = 0.85 + len(chart.rows) * (LINE_HEIGHT + 1) / 72
            return max(FULL_WIDTH, text_width / 72 + MIN_FOREST_AXIS_WIDTH), height
        case SurvivalChart():
            return FULL_WIDTH, 3.5 + min(len(chart.series), MAX_RISK_TABLE_GROUPS) * LINE_HEIGHT / 72
        case _:
            return COLUMN_WIDTH, COLUMN_WIDTH


def _draw_charts(panels: Sequence[Axes], charts: Sequence[Chart], title: str) -> None:
    for panel, chart, letter in zip(panels, charts, itertools.count(ord("A")), strict=False):
        panel.spines[["top", "right"]].set_visible(False)
        panel.tick_params(labelsize=FONT_SIZE, labelfontfamily=_choose_fonts()[0])
        match chart:
            case ForestChart():
                _draw_forest(panel, chart)
            case SurvivalChart():
                _draw_survival(panel, chart)
            case RocChart():
                _draw_roc(panel, chart)
            case CalibrationChart():
                _draw_calibration(panel, chart)
        if len(charts) > 1:
            panel.set_title(chr(letter), loc="left", fontsize=FONT_SIZE + 2, fontweight="bold")
    if title:
        panels[-1].set_title(title, loc="right", fontsize=FONT_SIZE, color="0.35")


def _escape(text: str, max_length: int = 60) -> str:
    return escape_label(escape_text(text), max_length)


@functools.lru_cache(maxsize=1024)
def _measure_text(escaped_text: str) -> float:
    """Return the width of the longest line of `escaped_text` in bold, which is the wider weight."""
    font = font_manager.FontProperties(family=_choose_fonts(), weight="bold", size=FONT_SIZE)
    with ignore_missing_glyphs():
        return max(
            textpath.text_to_path.get_text_width_height_descent(line, font, ismath=False)[0] if line else 0.0
            for line in escaped_text.split("\n")
        )


def _get_series_style(index: int) -> dict[str, Any]:
    return {"color": _COLORS[index % len(_COLORS)], "linestyle": _LINE_STYLES[index % len(_LINE_STYLES)]}


def _add_legend(
    panel: Axes, handles: Sequence[Any], labels: Sequence[str], annotations: Sequence[str], location: Any
) -> None:
    """List the series, if there are several, above the lines of `annotations`."""
    entries = [(handle, _escape(label, 40)) for handle, label in zip(handles, labels, strict=True)]
    if len(entries) == 1:
        entries = []
    handle_style: dict[str, Any] = {} if entries else {"handlelength": 0, "handletextpad": 0}
    entries += [(Line2D([], [], linestyle=""), _escape(line, 90)) for line in annotations]
    if entries:
        column_count = math.ceil(len(entries) / 14)
        panel.legend(
            *zip(*entries, strict=True), frameon=False, loc=location, ncols=column_count, **handle_style
        )


# Forest plots


def _list_columns(chart: ForestChart) -> tuple[list[list[str]], list[list[str]]]:
    """Return the escaped text columns to the left and to the right of the axis. Each starts with its heading."""
    left = [[chart.label_heading, *(("\u2003" if row.is_indented else "") + row.label for row in chart.rows)]]
    for index, heading in enumerate(chart.headings):
        left.append([heading, *(row.cells[index] if row.cells else "" for row in chart.rows)])
    right = [[chart.measure, *(_format_forest_estimate(chart, row) for row in chart.rows)]]
    if chart.p_value_heading:
        right.append([chart.p_value_heading, *(row.p_value for row in chart.rows)])
    left, right = (
        [[_format_heading(heading), *(_escape(text, 48) for text in texts)] for heading, *texts in side]
        for side in (left, right)
    )
    right[0][0] += f"\n({chart.confidence * 100:g}% CI)"
    return left, right


def _format_heading(heading: str) -> str:
    """Escape `heading`, which may have two lines."""
    return "\n".join(_escape(line, 28) for line in heading.rsplit("\n", 1))


def _format_forest_estimate(chart: ForestChart, row: ForestRow) -> str:
    if row.text or row.estimate is None:
        return row.text
    mark = HTML_NOISE_MARK if row.estimate.mostly_noise else ""
    return mark + format_estimate(row.estimate, is_ratio=chart.is_ratio)


def _measure_column(column: Sequence[str]) -> float:
    return max(map(_measure_text, column)) + COLUMN_GAP


def _draw_forest(panel: Axes, chart: ForestChart) -> None:
    low, high = _compute_forest_limits(chart)
    if chart.is_ratio:
        panel.set_xscale("log")
        panel.xaxis.set_major_locator(ticker.FixedLocator(_choose_ratio_ticks(low, high)))
        panel.xaxis.set_minor_locator(ticker.NullLocator())
        panel.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    else:
        panel.xaxis.set_major_locator(ticker.MaxNLocator(4))
    panel.set(xlim=(low, high), ylim=(len(chart.rows) - 0.3, -0.7), yticks=[])
    panel.spines["left"].set_visible(False)
    panel.set_xlabel(_escape(chart.axis_label or chart.measure, 80), family=_choose_fonts(), size=FONT_SIZE)
    panel.axvline(1 if chart.is_ratio else 0, **_GUIDE_STYLE)
    for position, row in enumerate(chart.rows):
        if row.estimate:
            _draw_forest_interval(panel, position, row.estimate, (low, high), is_summary=row.is_summary)

    left, right = _list_columns(chart)
    offset = -sum(map(_measure_column, left))
    for index, column in enumerate(left):
        _draw_text_column(panel, chart, column, edge=0, offset=offset, is_label=index == 0)
        offset += _measure_column(column)
    offset = COLUMN_GAP
    for column in right:
        _draw_text_column(panel, chart, column, edge=1, offset=offset, is_label=False)
        offset += _measure_column(column)


def _compute_forest_limits(chart: ForestChart) -> tuple[float, float]:
    """Return limits that hold the value of no effect, and every finite limit of an estimate that is not noise."""
    estimates = [row.estimate for row in chart.rows if row.estimate]
    estimates = [estimate for estimate in estimates if not estimate.mostly_noise] or estimates
    values = np.array([estimate[:3] for estimate in estimates], float).ravel()
    values = values[np.isfinite(values)]
    if chart.is_ratio:
        values = np.log(np.clip(values[values > 0], 1 / _MAX_RATIO, _MAX_RATIO))
    low, high = values.min(initial=0), values.max(initial=0)
    margin = (high - low) * 0.08 or 1
    low, high = min(low - margin, -2 * margin), max(high + margin, 2 * margin)
    return (math.exp(low), math.exp(high)) if chart.is_ratio else (float(low), float(high))


def _choose_ratio_ticks(low: float, high: float) -> list[float]:
    """Return round ratios from `low` to `high`, spreading out from 1, that are far enough apart to be read."""
    min_distance = math.log(high / low) / 7
    near_one = [
        1 + sign * step for step in (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2) for sign in (-1, 1)
    ]
    candidates = [
        *near_one,
        0.6,
        1.5,
        *(digit * 10.0**power for power in range(-2, 3) for digit in (1, 2, 5)),
    ]
    ticks = [1.0]
    for tick in sorted(candidates, key=lambda tick: abs(math.log(tick))):
        if low <= tick <= high and all(abs(math.log(tick / other)) >= min_distance for other in ticks):
            ticks.append(tick)
    return sorted(ticks)


def _draw_forest_interval(
    panel: Axes, position: int, estimate: Estimate, limits: tuple[float, float], *, is_summary: bool
) -> None:
    """Draw `estimate`, with an arrowhead where its interval extends beyond `limits`."""
    value, low, high = np.clip(estimate[:3], *limits)
    style: dict[str, Any] = {"color": _FOREST_COLOR, "alpha": 0.4 if estimate.mostly_noise else 1}
    if is_summary:
        heights = position + np.array([0, 0.33, 0, -0.33])
        panel.fill([low, value, high, value], heights, linewidth=0, **style)
    else:
        panel.plot([low, high], [position, position], linewidth=0.9, solid_capstyle="butt", **style)
        if value == estimate.value:
            panel.plot(value, position, "s", markersize=4, markeredgewidth=0, **style)
    for limit, true_limit, marker in ((low, estimate.low, "<"), (high, estimate.high, ">")):
        if limit != true_limit:
            panel.plot(limit, position, marker, markersize=4, markeredgewidth=0, clip_on=False, **style)


def _draw_text_column(
    panel: Axes, chart: ForestChart, column: Sequence[str], *, edge: int, offset: float, is_label: bool
) -> None:
    """Write `column` at `offset` from the left (0) or right (1) `edge` of `panel`. Only labels are not centred."""
    style: dict[str, Any] = {"textcoords": "offset points", "annotation_clip": False, "ha": "left"}
    if not is_label:
        offset += (_measure_column(column) - COLUMN_GAP) / 2
        style["ha"] = "center"
    heading, *texts = column
    panel.annotate(heading, (edge, 1), (offset, 2), "axes fraction", va="bottom", weight="bold", **style)
    coordinates = panel.get_yaxis_transform()
    for position, (text, row) in enumerate(zip(texts, chart.rows, strict=True)):
        if text:
            weight = "bold" if row.is_summary else "normal"
            panel.annotate(
                text, (edge, position), (offset, 0), coordinates, va="center", weight=weight, **style
            )


# Kaplan–Meier curves


def _draw_survival(panel: Axes, chart: SurvivalChart) -> None:
    # The last step is drawn a little beyond the last time, so that it is visible.
    times = np.array([*chart.times, chart.times[-1] * 1.015], float)
    handles = [_draw_survival_curve(panel, index, times, series) for index, series in enumerate(chart.series)]
    tick_indices = _choose_time_indices(len(chart.times))
    lowest = min(estimate.low for series in chart.series for estimate in series.survival)
    # Curves that stay high would be indistinguishable on the whole axis. The room below them holds the legend.
    bottom = 0 if lowest < 0.5 else math.floor((1 - 1.4 * max(1 - lowest, 0.01)) * 20) / 20
    panel.set(xlim=(0, times[-1]), ylim=(bottom, 1 + (1 - bottom) / 50), xticks=times[tick_indices])
    panel.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.10g}"))
    panel.set_xlabel(_escape(chart.time_label), family=_choose_fonts(), size=FONT_SIZE)
    panel.set_ylabel("Survival probability", family=_choose_fonts(), size=FONT_SIZE)
    annotations = list(chart.annotations)
    if any(estimate.mostly_noise for series in chart.series for estimate in series.survival):
        annotations.append("Faint segments are mostly noise")
    falls_early = min(series.survival[len(chart.times) // 2].value for series in chart.series) < 0.45
    labels = [series.label for series in chart.series]
    _add_legend(panel, handles, labels, annotations, "upper right" if falls_early else "lower left")
    if len(chart.series) <= MAX_RISK_TABLE_GROUPS:
        _draw_risk_table(panel, chart, tick_indices)


def _draw_survival_curve(panel: Axes, index: int, times: Any, series: SurvivalSeries) -> Line2D:
    """Draw the whole curve and its band faintly, then draw the points that are not mostly noise over them."""
    survival, low, high, mostly_noise = np.array([*series.survival, series.survival[-1]], float).T
    style = _get_series_style(index)
    band_style: dict[str, Any] = {"step": "post", "color": style["color"], "linewidth": 0}
    if mostly_noise.any():
        panel.fill_between(times, low, high, alpha=0.05, **band_style)
        panel.step(times, survival, where="post", linewidth=1.2, alpha=FAINT_ALPHA, **style)
        survival, low, high = np.where(mostly_noise, np.nan, [survival, low, high])
    panel.fill_between(times, low, high, alpha=0.15, **band_style)
    return panel.step(times, survival, where="post", linewidth=1.2, **style)[0]


def _choose_time_indices(time_count: int) -> list[int]:
    """Return evenly spaced indices of the grid, which include its end if a short enough stride divides it."""
    step_count = time_count - 1
    min_stride = math.ceil(step_count / (MAX_TIME_TICKS - 1))
    strides = range(min_stride, 2 * min_stride + 1)
    stride = next((stride for stride in strides if step_count % stride == 0), min_stride)
    return list(range(0, time_count, stride))


def _draw_risk_table(panel: Axes, chart: SurvivalChart, tick_indices: Sequence[int]) -> None:
    style: dict[str, Any] = {"textcoords": "offset points", "annotation_clip": False, "va": "top"}
    labels = [_escape(series.label, 32) for series in chart.series]
    texts = [[_format_at_risk(series.at_risk[index]) for index in tick_indices] for series in chart.series]
    heading = "Number at risk"
    left = -_measure_column([heading, *labels]) - max(_measure_text(row[0]) for row in texts) / 2
    top = -2.6 * LINE_HEIGHT
    panel.annotate(heading, (0, 0), (left, top), "axes fraction", weight="bold", **style)
    coordinates = panel.get_xaxis_transform()
    for row_index, (label, row) in enumerate(zip(labels, texts, strict=True)):
        height = top - (row_index + 1) * LINE_HEIGHT
        color = _get_series_style(row_index)["color"]
        panel.annotate(label, (0, 0), (left, height), "axes fraction", color=color, **style)
        for index, text in zip(tick_indices, row, strict=True):
            panel.annotate(text, (chart.times[index], 0), (0, height), coordinates, ha="center", **style)


def _format_at_risk(estimate: Estimate) -> str:
    return f"{HTML_NOISE_MARK if estimate.mostly_noise else ''}{estimate.value:,.0f}"


# Validation of a prediction model


def _draw_square_axes(panel: Axes, limit: float, x_label: str, y_label: str) -> None:
    panel.plot([0, limit], [0, limit], linestyle=(0, (4, 3)), **_GUIDE_STYLE)
    panel.set(xlim=(0, limit), ylim=(0, limit), aspect="equal")
    for axis, label in ((panel.xaxis, x_label), (panel.yaxis, y_label)):
        axis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
        axis.set_label_text(label, family=_choose_fonts(), size=FONT_SIZE)


def _draw_roc(panel: Axes, chart: RocChart) -> None:
    _draw_square_axes(panel, 1, "1 − specificity", "Sensitivity")
    handles = [
        panel.plot(
            series.false_positive_rates,
            series.true_positive_rates,
            linewidth=1.3,
            clip_on=False,
            **_get_series_style(index),
        )[0]
        for index, series in enumerate(chart.series)
    ]
    _add_legend(panel, handles, [series.label for series in chart.series], chart.annotations, "lower right")


def _draw_calibration(panel: Axes, chart: CalibrationChart) -> None:
    largest = max(
        (
            max(predicted, observed.high)
            for series in chart.series
            for predicted, observed in zip(series.predicted, series.observed, strict=True)
        ),
        default=1,
    )
    if chart.is_probability and largest <= 1:
        _draw_square_axes(panel, min(largest * 1.05 or 1, 1), "Predicted probability", "Observed proportion")
    else:
        _draw_square_axes(panel, min(largest * 1.05 or 1, 1e300), "Predicted rate", "Observed rate")
    handles = []
    for index, series in enumerate(chart.series):
        value, low, high, _ = np.array(series.observed, float).reshape(-1, 4).T
        handles.append(
            panel.errorbar(
                series.predicted,
                value,
                np.maximum([value - low, high - value], 0),
                fmt=_MARKERS[index % len(_MARKERS)],
                color=_get_series_style(index)["color"],
                markersize=3.5,
                elinewidth=0.8,
                clip_on=False,
            )
        )
    _add_legend(panel, handles, [series.label for series in chart.series], chart.annotations, "lower right")
