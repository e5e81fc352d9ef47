"""The geometry and text of charts, and a journal's rounding."""

import io
import math

import pytest
from matplotlib import pyplot

from veilsum.errors import InputError
from veilsum.inference.intervals import Estimate
from veilsum.results import charts
from veilsum.results.chart_plots import build_chart_figure, plot_charts

FOREST = charts.ForestChart(
    [
        charts.ForestRow(r"$\nonsense{$"),
        charts.ForestRow("Male", Estimate(0.8, 0.6, 1.1), is_indented=True),
        charts.ForestRow("Female", Estimate(2, 0, math.inf, mostly_noise=True), is_indented=True),
    ],
    "Odds ratio",
)


def draw_panel(chart):
    """Return the Axes of `chart`, after checking that all of its text lies within the figure."""
    figure = build_chart_figure([chart])
    figure.savefig(io.BytesIO(), format="png")
    for text in figure.axes[0].texts:
        assert all(figure.bbox.padded(1).contains(*corner) for corner in text.get_window_extent().corners())
    return figure.axes[0]


def test_forest_plot_shows_intervals_and_arrows_for_unbounded_ones():
    panel = draw_panel(FOREST)
    assert panel.get_xscale() == "log"
    assert [[0.6, 1], [1.1, 1]] in [line.get_xydata().tolist() for line in panel.lines]
    assert {line.get_marker() for line in panel.lines} >= {"<", ">"}
    assert {text.get_text() for text in panel.texts} >= {"0.80 (0.60 to 1.10)", "≈2.00 (0 to ∞)"}


def test_numbers_at_risk_stand_under_their_times():
    times = range(0, 181, 15)
    survival = [Estimate(1 - time / 1000, 0.7, 1) for time in times]
    series = charts.SurvivalSeries("All", survival, [Estimate(2000 - time, 0, 2000) for time in times])
    panel = draw_panel(charts.SurvivalChart(times, [series], "Days"))
    at_risk = {text.xy[0]: text.get_text() for text in panel.texts if text.get_text()[0].isdigit()}
    assert at_risk == {time: f"{2000 - time:,}" for time in range(0, 181, 30)}
    assert list(panel.get_xticks()) == list(at_risk)


def test_plot_needs_one_axes_for_each_chart():
    figure, panel = pyplot.subplots()
    pyplot.close(figure)
    assert plot_charts([FOREST], panel) is panel
    with pytest.raises(InputError, match="there are 2"):
        plot_charts([FOREST, FOREST], panel)


@pytest.mark.parametrize(
    ("p_value", "expected"),
    [
        (0.0004, "<0.001"),
        (0.004, "0.004"),
        (0.046, "0.046"),
        (0.0498, "<0.05"),
        (0.234, "0.23"),
        (1, ">0.99"),
    ],
)
def test_p_value_is_rounded_without_crossing_significance(p_value, expected):
    assert charts.format_rounded_p_value(p_value) == expected


@pytest.mark.parametrize(
    ("estimate", "is_ratio", "expected"),
    [
        ((0.934, 0.831, 1.049), True, "0.93 (0.83 to 1.05)"),
        ((0.9981, 0.9952, 1.0011), True, "0.9981 (0.9952 to 1.0011)"),
        ((12.34, 0.0456, 456.7), True, "12.3 (0.046 to 457)"),
        ((-0.001, -1.26, 1.24), False, "0.0 (−1.3 to 1.2)"),
    ],
)
def test_estimate_is_rounded_to_its_precision(estimate, is_ratio, expected):
    assert charts.format_estimate(Estimate(*estimate), is_ratio=is_ratio) == expected
