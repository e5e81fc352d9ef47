"""Terminal tables of the predicted interval widths and power of releases."""

import math
from collections.abc import Sequence

from veilsum.results.table import ResultTable
from veilsum.simulation.forecast import PrecisionForecast
from veilsum.simulation.precision import REFERENCE_POWER, EstimatePrecision
from veilsum.threats.text import format_magnitude, format_table, wrap_text

MAX_LISTED_ROWS = 16
RATIO_HEADING = "× non-private width"
SUMMARY_NOTE = (
    "A release's width is the median over its main estimates, each over the 95% confidence interval that the pooled "
    "rows would give without privacy. Power is at the 5% level. A test marked * has no assumed effect, so its power is "
    f"for the effect that the non-private test detects with {REFERENCE_POWER:.0%}; state one with --assume "
    "OUTCOME~PREDICTOR=RATIO."
)


def format_precision(forecast: PrecisionForecast) -> str:
    """Return the tables of one release's estimates and tests."""
    blocks = []
    if forecast.estimates:
        estimates = sorted(
            forecast.estimates,
            key=lambda item: (not item.is_primary, not item.is_log_scale, not item.width_ratio),
        )
        rows = [[item.label, _format_interval(item), _format_ratio(item.width_ratio)] for item in estimates]
        blocks.append(_format_rows(["estimate", "95% interval", RATIO_HEADING], rows))
    if forecast.tests:
        rows = [
            [
                test.label + ("" if test.is_assumed else " *"),
                f"{test.power:.0%}",
                f"{test.non_private_power:.0%}",
            ]
            for test in forecast.tests
        ]
        blocks.append(_format_rows(["test", "power", "non-private"], rows))
    return "\n\n".join(blocks)


def format_precision_summary(forecasts: Sequence[PrecisionForecast]) -> str:
    """Return a table with a row for each release."""
    rows = [
        [
            forecast.name,
            f"{forecast.weight:g}" if forecast.weight else "",
            f"{100 * forecast.share:.3g}%" if forecast.share else "",
            "unbounded"
            if forecast.remedy and not forecast.width_ratio
            else _format_ratio(forecast.width_ratio),
            "starved" if forecast.remedy else "",
        ]
        for forecast in forecasts
    ]
    table = ResultTable(["release", "weight", "share", RATIO_HEADING, ""], rows, numeric_columns=(1, 2, 3))
    return f"{format_table(table)}\n\n{wrap_text(SUMMARY_NOTE)}"


def _format_rows(header: list[str], rows: list[list[str]]) -> str:
    text = format_table(ResultTable(header, rows[:MAX_LISTED_ROWS], numeric_columns=(1, 2)))
    if len(rows) > MAX_LISTED_ROWS:
        text += "\n" + wrap_text(f"{len(rows) - MAX_LISTED_ROWS:,} more are listed by --format json.")
    return text


def _format_interval(estimate: EstimatePrecision) -> str:
    if estimate.half_width is None:
        return "unbounded"
    if estimate.is_log_scale:
        factor = math.exp(min(estimate.half_width, 700))
        decimal_places = min(1 - math.floor(math.log10(estimate.half_width)), 12)
        return f"×/÷ {factor:.{decimal_places}f}" if factor < 2 else f"×/÷ {format_magnitude(factor)}"
    return f"±{format_magnitude(estimate.half_width)}"


def _format_ratio(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}"
