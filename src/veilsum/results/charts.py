"""The structured form of a result's figures. `veilsum.results.chart_plots` draws them.

A result describes each of its figures as a chart, which holds plain numbers and unescaped text. `plot()`, the report
and the manuscript all draw these same charts.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from veilsum.inference.intervals import Estimate

MAX_FOREST_ROWS = 45  # A longer forest plot does not fit on a page.
MINUS_SIGN = "−"


@dataclass(frozen=True)
class ForestRow:
    """One line of a forest plot.

    Attributes:
        label: The text in the first column.
        estimate: The estimate. A limit may be infinite. It is None for a heading or a reference level.
        cells: The text under each of the chart's `headings`.
        text: The text in place of the formatted estimate, such as "1 (reference)".
        p_value: The text under the chart's `p_value_heading`.
        is_indented: Whether the row belongs to a heading in an earlier row.
        is_summary: Whether the row is the overall estimate, which is drawn as a diamond.
    """

    label: str
    estimate: Estimate | None = None
    cells: Sequence[str] = ()
    text: str = ""
    p_value: str = ""
    is_indented: bool = False
    is_summary: bool = False


@dataclass(frozen=True)
class ForestChart:
    """Estimates and their intervals on one axis, beside a table.

    Attributes:
        rows: The lines, from the top.
        measure: The name of the estimates, such as "Odds ratio".
        is_ratio: Whether the axis is logarithmic with no effect at 1, as opposed to linear with no effect at 0.
        label_heading: The heading of the first column.
        headings: The headings of further columns to the left of the plot.
        p_value_heading: The heading of a last column, if there is one.
        axis_label: The label of the axis, if it differs from `measure`.
        confidence: The confidence level of the intervals.
    """

    name: ClassVar[str] = "forest"

    rows: Sequence[ForestRow]
    measure: str
    is_ratio: bool = True
    label_heading: str = ""
    headings: Sequence[str] = ()
    p_value_heading: str = ""
    axis_label: str = ""
    confidence: float = 0.95


@dataclass(frozen=True)
class SurvivalSeries:
    """One group's survival probability at each time, and the number still at risk then."""

    label: str
    survival: Sequence[Estimate]
    at_risk: Sequence[Estimate]


@dataclass(frozen=True)
class SurvivalChart:
    """Kaplan–Meier curves above their numbers at risk. `annotations` are lines of text, such as a log-rank test."""

    name: ClassVar[str] = "survival"

    times: Sequence[float]
    series: Sequence[SurvivalSeries]
    time_label: str
    annotations: Sequence[str] = ()


@dataclass(frozen=True)
class RocSeries:
    """The points of one ROC curve, in order."""

    label: str
    false_positive_rates: Sequence[float]
    true_positive_rates: Sequence[float]


@dataclass(frozen=True)
class RocChart:
    """Receiver operating characteristic curves. `annotations` are lines of text, such as the area under the curve."""

    name: ClassVar[str] = "roc"

    series: Sequence[RocSeries]
    annotations: Sequence[str] = ()


@dataclass(frozen=True)
class CalibrationSeries:
    """The predicted probability and observed proportion of one outcome in each bin."""

    label: str
    predicted: Sequence[float]
    observed: Sequence[Estimate]


@dataclass(frozen=True)
class CalibrationChart:
    """Observed against predicted values, which are probabilities or else rates.

    `annotations` are lines of text, such as the calibration slope.
    """

    name: ClassVar[str] = "calibration"

    series: Sequence[CalibrationSeries]
    annotations: Sequence[str] = ()
    is_probability: bool = True


type Chart = ForestChart | SurvivalChart | RocChart | CalibrationChart


# Numbers as a journal prints them


def format_decimal_places(value: float, decimal_places: int) -> str:
    """Return `value` with thousands separators and a true minus sign. A value that rounds to zero has no sign."""
    if math.isinf(value):
        return "∞" if value > 0 else f"{MINUS_SIGN}∞"
    return f"{value:z,.{decimal_places}f}".replace("-", MINUS_SIGN)


def format_ratio(value: float) -> str:
    """Return a ratio with two decimal places, or with two or three significant digits if it is far from 1."""
    if math.isinf(value) or value == 0:
        return format_decimal_places(value, 0)
    if not 0.001 <= value < 10_000:
        return "<0.001" if value < 1 else ">9,999"
    magnitude = math.floor(math.log10(value))
    return format_decimal_places(value, max(0, 2 - magnitude) if value >= 1 else 1 - magnitude)


def format_estimate(estimate: Estimate, decimal_places: int | None = None, *, is_ratio: bool = False) -> str:
    """Return text such as "0.93 (0.83 to 1.05)". By default, the margin gets two significant digits."""
    value, low, high, _ = estimate
    if is_ratio and (high - low >= 0.03 or low < 0.3):
        texts = [format_ratio(number) for number in (value, low, high)]
    else:
        if decimal_places is None:
            scale = (high - low) / 2 if 0 < high - low < math.inf else abs(value) or 1
            decimal_places = min(max(0, 1 - math.floor(math.log10(scale))), 12)
        texts = [format_decimal_places(number, decimal_places) for number in (value, low, high)]
    return "{} ({} to {})".format(*texts)


def format_rounded_p_value(p_value: float) -> str:
    """Return `p_value` with two decimal places, or three below 0.01 and where rounding would reach 0.05."""
    if p_value < 0.001:
        return "<0.001"
    if p_value > 0.99:
        return ">0.99"
    if 0.0495 <= p_value < 0.05:
        return "<0.05"
    return f"{p_value:.3f}" if p_value < 0.01 or 0.045 <= p_value < 0.055 else f"{p_value:.2f}"


def format_p_statement(p_value: float) -> str:
    """Return text such as "P = 0.23" or "P < 0.001"."""
    text = format_rounded_p_value(p_value)
    return f"P {text[0]} {text[1:]}" if text[0] in "<>" else f"P = {text}"
