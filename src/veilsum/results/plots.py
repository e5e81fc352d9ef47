"""Plot a table of estimates: one panel for each estimate, with error bars for its intervals.

Plotting is post-processing and costs no budget. Importing this module imports Matplotlib.
"""

import contextlib
import datetime
import functools
import logging
import math
import re
import textwrap
import warnings
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import matplotlib
import numpy as np
from matplotlib import dates, font_manager, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
lazy from matplotlib import pyplot

from veilsum.errors import InputError, suggest_name
from veilsum.inference.intervals import CONFIDENCE
from veilsum.results.render import escape_text, format_value, get_display_width
from veilsum.results.table import INTERVAL_SUFFIXES

MAX_TICKS = 40
MAX_SERIES = 10  # The number of colours in Matplotlib's default cycle.
MAX_PANELS = 30
FAINT_ALPHA = 0.25  # The opacity of estimates that noise dominates.

_CJK_FONT_NAME = re.compile(
    "CJK|Source Han|WenQuanYi|YaHei|SimHei|PingFang|Hiragino|Heiti|Arial Unicode|Sans Fallback"
)
_CJK_FONT_FILE = re.compile("CJK|SourceHan|wqy|msyh|simhei|SansFallback", re.IGNORECASE)
_CHARACTERS_PER_INCH = 9


class PlottableResult(Protocol):
    """The attributes of a `Result` that a plot shows."""

    rows: list[dict[str, Any]]
    keys: list[str]
    estimates: list[str]
    mostly_noise: dict[str, list[int]]
    interval: str
    epsilon: float
    simulated: bool


@dataclass(frozen=True)
class _PlotLayout:
    """The position and series of each row.

    Attributes:
        axis_label: The label of the group axis. It is empty if the result has no groups.
        tick_labels: The label of each position on that axis.
        positions: For each row, its index or date on that axis, or None for a null date.
        series: The row indices of each series, by label.
        legend_title: The title of the legend. It is empty if there is one series.
        has_date_axis: Whether `positions` are dates.
    """

    axis_label: str
    tick_labels: list[str]
    positions: list[Any]
    series: dict[str, list[int]]
    legend_title: str
    has_date_axis: bool


def plot_estimates(
    result: PlottableResult, estimates: str | Iterable[str] | None = None, ax: Any = None
) -> Any:
    """Draw `estimates` on `ax` or on a new figure. Return the Axes, or an array with one for each estimate."""
    names = _select_estimates(result, estimates)
    layout = _compute_layout(result.rows, result.keys)
    with use_cjk_fonts():
        panels = _create_panels(layout, len(names)) if ax is None else np.atleast_1d(ax).ravel()
        if len(panels) != len(names):
            raise InputError(f"ax holds {len(panels)} Axes for {len(names)} estimates. Give one for each.")
        for panel, name in zip(panels, names, strict=True):
            _draw_estimate(panel, result, name, layout)
            show_ticks = ax is not None or panel is panels[-1] or not result.keys
            _label_axes(panel, layout, name, show_ticks=show_ticks)
        _annotate_panel(panels[0], result, names, layout)
    return panels[0] if len(panels) == 1 else panels


def build_figure(result: PlottableResult, estimates: Sequence[str], width: float) -> Figure:
    """Return a compact figure of `width` inches. It bypasses pyplot, so it opens no window and needs no closing."""
    layout = _compute_layout(result.rows, result.keys)
    fits_side_by_side = len(estimates) > 1 and len(layout.tick_labels) <= 6 and not layout.legend_title
    column_count = 2 if fits_side_by_side else 1
    row_count = math.ceil(len(estimates) / column_count)
    row_height = 2.0 if layout.axis_label else 0.6
    with use_cjk_fonts():
        figure = Figure((width, 0.4 + row_height * row_count), layout="constrained")
        figure.subplotpars.update(left=0, right=1, wspace=0)  # Tick labels are fitted before the layout runs.
        for index, name in enumerate(estimates):
            panel = figure.add_subplot(row_count, column_count, index + 1)
            _draw_estimate(panel, result, name, layout)
            _label_axes(panel, layout, name, show_ticks=True)
        first_panel = figure.axes[0]
        _annotate_panel(first_panel, result, estimates, layout)
        # Move the title to the figure, because it may be wider than its panel.
        title = first_panel.get_title("left").replace("\n", " ")
        first_panel.set_title("", loc="left")
        figure.suptitle(title, x=0.01, ha="left", fontsize="small", color="0.35")
    return figure


def set_title(panel: Axes, result: PlottableResult, notes: Sequence[str]) -> None:
    """Title `panel` with the result's ε, the meaning of its intervals and `notes`."""
    sentences = [f"ε = {result.epsilon:.3g}.", f"Intervals are {CONFIDENCE:.0%}, {result.interval}.", *notes]
    if result.simulated:
        sentences.append("SIMULATED ENCLAVE.")
    panel.set_title(textwrap.fill(" ".join(sentences), 85), loc="left", fontsize="small", color="0.35")


def add_legend(panel: Axes, handles: Sequence[Line2D], labels: Iterable[str], title: str) -> None:
    """Add a legend to the right of `panel`."""
    panel.legend(
        handles,
        [escape_label(label, 28) for label in labels],
        title=escape_label(title, 28),
        frameon=False,
        loc="upper left",
        bbox_to_anchor=(1, 1),
    )


def escape_label(label: str, max_length: int = 60) -> str:
    """Truncate `label` to `max_length` characters, and prevent Matplotlib from parsing it as mathtext."""
    if len(label) > max_length:
        label = label[: max_length - 1] + "…"
    return label.replace("$", r"\$")


def use_cjk_fonts() -> contextlib.AbstractContextManager[None]:
    """Add an installed CJK font as a fallback for text created in this context.

    Tick labels that are created later copy the font of the first one.
    """
    return matplotlib.rc_context({"font.family": [*matplotlib.rcParams["font.family"], *find_cjk_fonts()]})


@contextlib.contextmanager
def ignore_missing_glyphs() -> Generator[None]:
    """Suppress warnings about missing glyphs. The reader's own fonts draw the text of an SVG file."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


@functools.cache
def find_cjk_fonts() -> list[str]:
    """Return at most one installed CJK font, preferring a proportional sans-serif one."""
    manager = font_manager.fontManager
    if not any(_CJK_FONT_NAME.search(font.name) for font in manager.ttflist):
        # Matplotlib's cache lacks any font that was installed after its first run.
        for path in filter(_CJK_FONT_FILE.search, font_manager.findSystemFonts()):
            with contextlib.suppress(OSError, RuntimeError):
                manager.addfont(path)
    names = {font.name for font in manager.ttflist if _CJK_FONT_NAME.search(font.name)}
    # Many CJK fonts have one weight, which Matplotlib would report for each bold heading in any script.
    logging.getLogger(font_manager.__name__).addFilter(
        lambda record: (
            not ("font weight" in record.getMessage() and _CJK_FONT_NAME.search(record.getMessage()))
        )
    )
    return sorted(names, key=lambda name: ("Serif" in name or "Mono" in name, name))[:1]


def _select_estimates(result: PlottableResult, estimates: str | Iterable[str] | None) -> list[str]:
    if estimates is None:
        estimates = result.estimates
    names = [estimates] if isinstance(estimates, str) else list(estimates)
    for name in names:
        if name not in result.estimates:
            raise InputError(
                f"The result has no estimate {name!r:.60}. {suggest_name(str(name), result.estimates)}"
            )
    if not 0 < len(names) <= MAX_PANELS:
        raise InputError(f"A plot shows from 1 to {MAX_PANELS} estimates. Choose them with estimates=[…].")
    return names


def _compute_layout(rows: Sequence[dict[str, Any]], keys: Sequence[str]) -> _PlotLayout:
    """Put a date key, or else the first key, on the axis. The other keys define series, if there are few enough."""
    date_keys = [key for key in keys if _are_dates([row[key] for row in rows])]
    axis_keys = (date_keys or list(keys))[:1]
    series_keys = [key for key in keys if key not in axis_keys]
    has_date_axis = bool(date_keys)
    if len({tuple(row[key] for key in series_keys) for row in rows}) > MAX_SERIES:
        axis_keys = list(keys)
        series_keys = []
        has_date_axis = False
    groups = [tuple(row[key] for key in axis_keys) for row in rows]
    group_indices = {group: index for index, group in enumerate(dict.fromkeys(groups))}
    positions = [_parse_date(group[0]) if has_date_axis else group_indices[group] for group in groups]
    series: dict[str, list[int]] = {}
    for row_index, row in enumerate(rows):
        if positions[row_index] is not None:
            series.setdefault(_join_labels(row[key] for key in series_keys), []).append(row_index)
    return _PlotLayout(
        axis_label=_join_labels(axis_keys),
        tick_labels=[_join_labels(group) for group in group_indices],
        positions=positions,
        series=series,
        legend_title=_join_labels(series_keys),
        has_date_axis=has_date_axis,
    )


def _are_dates(values: Sequence[object]) -> bool:
    non_null_values = [value for value in values if value is not None]
    return bool(non_null_values) and all(map(_parse_date, non_null_values))


def _parse_date(value: object) -> datetime.date | None:
    try:
        return datetime.date.strptime(str(value), "%Y-%m-%d")
    except ValueError:
        return None


def _join_labels(values: Iterable[object]) -> str:
    return ", ".join(map(format_value, values))


def _create_panels(layout: _PlotLayout, panel_count: int) -> Any:
    if layout.axis_label:
        marker_count = min(len(layout.tick_labels), MAX_TICKS) * (1 + len(layout.series)) / 2
        legend_width = 1 if layout.legend_title else 0
        size = (min(max(6.4, 2 + 0.25 * marker_count), 12) + legend_width, 1.6 + 2.2 * panel_count)
    else:
        size = (6.4, 0.5 + 0.9 * panel_count)
    _, panels = pyplot.subplots(
        panel_count, figsize=size, sharex=bool(layout.axis_label), squeeze=False, layout="constrained"
    )
    return panels.ravel()


def _draw_estimate(panel: Axes, result: PlottableResult, name: str, layout: _PlotLayout) -> None:
    values, lows, highs = (
        np.array([row[name + suffix] for row in result.rows], float) for suffix in INTERVAL_SUFFIXES
    )
    errors = np.maximum([values - lows, highs - values], 0)
    noise_dominated = np.isin(np.arange(len(values)), result.mostly_noise.get(name, []))
    if len(values) > 3 * MAX_TICKS:
        marker_style = {"markersize": 2, "elinewidth": 0.5}
    else:
        marker_style = {"markersize": 4.5, "capsize": 2.5}
    series_count = len(layout.series)
    for series_index, row_indices in enumerate(layout.series.values()):
        color = f"C{series_index}"
        rows = np.array(sorted(row_indices, key=layout.positions.__getitem__))
        positions = np.array([layout.positions[row] for row in rows])
        if layout.has_date_axis:
            panel.plot(positions, values[rows], color=color, linewidth=1, alpha=0.6)
        else:
            positions = positions + (series_index - (series_count - 1) / 2) * 0.6 / series_count
        for is_faint in np.unique(noise_dominated[rows]):
            mask = noise_dominated[rows] == is_faint
            style: dict[str, Any] = {
                "fmt": "o",
                "color": color,
                "alpha": FAINT_ALPHA if is_faint else 1,
                **marker_style,
            }
            if layout.axis_label:
                panel.errorbar(positions[mask], values[rows[mask]], yerr=errors[:, rows[mask]], **style)
            else:
                panel.errorbar(values[rows[mask]], positions[mask], xerr=errors[:, rows[mask]], **style)


def _label_axes(panel: Axes, layout: _PlotLayout, name: str, *, show_ticks: bool) -> None:
    panel.spines[["top", "right"]].set_visible(False)
    value_axis = panel.yaxis if layout.axis_label else panel.xaxis
    value_axis.set_major_formatter(ticker.StrMethodFormatter("{x:,.10g}"))
    value_axis.grid(alpha=0.25)
    font_family = matplotlib.rcParams["font.family"]
    label = escape_label(escape_text(name), 30)
    if not layout.axis_label:
        panel.set_yticks([0], [label], family=font_family)
        panel.margins(x=0.5)
        return
    panel.set_ylabel(label, family=font_family)
    if not show_ticks:
        return
    panel.set_xlabel(escape_label(layout.axis_label), family=font_family)
    if layout.has_date_axis:
        _set_date_ticks(panel)
    else:
        _set_group_ticks(panel, layout.tick_labels)


def _set_date_ticks(panel: Axes) -> None:
    locator = dates.AutoDateLocator(minticks=3)  # type: ignore[no-untyped-call]
    panel.xaxis.set_major_locator(locator)
    panel.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]


def _set_group_ticks(panel: Axes, labels: Sequence[str]) -> None:
    indices = range(0, len(labels), max(1, math.ceil(len(labels) / MAX_TICKS)))
    tick_labels = [escape_label(labels[index], 28) for index in indices]
    if indices.step > 1:
        panel.set_xlabel(f"{panel.get_xlabel()} ({len(labels):,} groups, one in {indices.step:,} labelled)")
    available_characters = _CHARACTERS_PER_INCH * panel.get_window_extent().width / panel.figure.dpi
    required_characters = len(tick_labels) * (1 + max(map(get_display_width, tick_labels), default=0))
    style: dict[str, Any] = {}
    if required_characters > available_characters:
        style = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    panel.set_xticks(indices, tick_labels, family=matplotlib.rcParams["font.family"], **style)
    margin = max(0.5, len(labels) / 100)
    panel.set_xlim(-margin, max(len(labels), 1) - 1 + margin)


def _annotate_panel(panel: Axes, result: PlottableResult, names: Sequence[str], layout: _PlotLayout) -> None:
    """Add the title and the legend."""
    notes = []
    if any(result.mostly_noise.get(name) for name in names):
        notes.append("Faint marks are mostly noise.")
    if None in layout.positions:
        notes.append("The null date is not drawn.")
    if any(row[name] is None for row in result.rows for name in names):
        notes.append("Null estimates are not drawn.")
    if not result.rows:
        notes.append("No group was released.")
    set_title(panel, result, notes)
    if layout.legend_title:
        handles = [
            Line2D([], [], color=f"C{index}", marker="o", linestyle="") for index in range(len(layout.series))
        ]
        add_legend(panel, handles, layout.series, layout.legend_title)
