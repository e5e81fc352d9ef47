"""Render a privacy report as one HTML page, from the template page.html and the style sheet page.css.

Figures are inline SVG. Their labels remain text, so the browser can draw them in any script.
"""

import importlib.resources
import io
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
import msgspec
from markupsafe import Markup, escape
from matplotlib import style
from matplotlib.figure import Figure

import veilsum
from veilsum.accounting import PrivacyCost
from veilsum.accounting.budget import format_decimal
from veilsum.analyses.table1 import Table1
from veilsum.config.requests import Request
from veilsum.config.schema import StudyConfig, TableConfig
from veilsum.config.validation import get_encoded_fields
from veilsum.report.content import COMBINATION_NOTE, SUBSET_NOTE, AccuracyTradeoff, ReportData, ReportEntry
from veilsum.report.descriptions import describe_request, get_analysis_title
from veilsum.results.base import SIMULATED_TITLE, ReleaseResult, Result
from veilsum.results.chart_plots import build_chart_figure
from veilsum.results.charts import MAX_FOREST_ROWS, ForestChart
from veilsum.results.labels import Labels
from veilsum.results.plots import build_figure, ignore_missing_glyphs
from veilsum.results.render import (
    HTML_NOISE_MARK,
    MAX_HTML_ROWS,
    TEXT_NOISE_MARK,
    escape_text,
    render_html,
)
from veilsum.results.table import Cell, Paragraph, ResultTable
from veilsum.simulation.forecast import PrecisionForecast
from veilsum.simulation.plots import plot_error_curves
from veilsum.simulation.precision import EstimatePrecision, TestPower
from veilsum.sql.expressions import TYPE_DESCRIPTIONS, Column
from veilsum.threats.model import PUBLIC_INFORMATION, THREAT_HEADINGS, format_percent

MAX_FIGURES = 30
MAX_PLOTTED_ROWS = 1_000
MAX_PLOTTED_ESTIMATES = 4
MAX_LISTED_VALUES = 12
MAX_PREDICTED_ESTIMATES = 40
FIGURE_WIDTH = 7.2  # In inches.

_AMOUNT_PATTERN = re.compile(r"[εδρ] = [\d.]*\d(e-\d+)?")
# Overrides the user's Matplotlib settings, which could pass labels to TeX or draw them as paths.
_FIGURE_STYLE: list[Any] = ["default", {"svg.fonttype": "none", "font.size": 9, "axes.edgecolor": "0.6"}]


@dataclass(frozen=True)
class _ResultSection:
    """The rendered parts of one result."""

    entry: ReportEntry
    tables: Markup
    notes: list[str]
    figure: Markup | None


def render_page(data: ReportData) -> str:
    """Return `data` as a self-contained HTML page."""
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_escape_value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "decimal": format_decimal,
        "percent": format_percent,
        "analysis_title": get_analysis_title,
        "description": lambda request: describe_request(request, data.labels),
        "request_text": _format_request,
    }
    sections: list[_ResultSection] = []
    for entry in data.entries:
        if entry.result is not None:
            sections.append(
                _build_result_section(entry, entry.result, include_figure=len(sections) < MAX_FIGURES)
            )
    variable_table, unused_column_count = _build_variable_table(data)
    resources = importlib.resources.files(__package__)
    template = environment.from_string(resources.joinpath("page.html").read_text("utf-8"))
    page = template.render(
        report=data,
        result_sections=sections,
        accuracy_figure=data.accuracy and _render_accuracy_figure(data.accuracy),
        spent_fraction=_compute_spent_fraction(data.budget["spent"], data.budget["total"]),
        variable_table=Markup(render_html([variable_table], max_rows=len(variable_table.rows))),
        unused_column_count=unused_column_count,
        not_covered=_select_risks(data.config, data.threat_model.not_covered),
        precision_table=Markup(render_html([_build_precision_table(data.forecasts)])),
        precision_details=Markup(
            render_html(_list_precision_details(data.forecasts), MAX_PREDICTED_ESTIMATES)
        ),
        combination_note=COMBINATION_NOTE,
        threat_headings=THREAT_HEADINGS,
        public_information=PUBLIC_INFORMATION,
        style_sheet=Markup(resources.joinpath("page.css").read_text("utf-8")),
        version=veilsum.__version__,
    )
    return page + "\n"


def _escape_value(value: object) -> object:
    """Escape markup and the characters that could reorder or hide adjacent text, and keep "ε = 1" on one line."""
    if isinstance(value, Markup) or not isinstance(value, str):
        return value
    printable = "\n".join(map(escape_text, value.replace("\t", "  ").splitlines()))
    return Markup(_AMOUNT_PATTERN.sub(r'<span class="amount">\g<0></span>', str(escape(printable))))


def _compute_spent_fraction(spent: PrivacyCost, total: PrivacyCost) -> float:
    fraction = spent.rho / total.rho if total.rho else spent.epsilon / total.epsilon
    return min(float(fraction), 1)


def _build_variable_table(data: ReportData) -> tuple[ResultTable, int]:
    """Return the table of the columns that the questions read, and the number of other declared columns.

    With no questions, the study may use any column.
    """
    config = data.config
    tables: dict[str | None, StudyConfig | TableConfig] = {None: config}
    tables.update((name, table) for name, table in config.tables.items() if not table.public)
    rows: list[list[Cell]] = []
    unused_count = 0
    for table_name, table in tables.items():
        labels = Labels(table.declarations)
        for name, declaration in table.declarations.items():
            recorded_name = f"[tables.{table_name}] {name}" if table_name else name
            users = [question.title for question in data.questions if recorded_name in question.column_names]
            if not users and name in config.built_in_columns:
                continue
            if data.questions and not users:
                unused_count += 1
                continue
            source = (f"{table_name}: " if table_name else "") + (
                declaration.sql or declaration.source or name
            )
            domain = _describe_domain(table.columns[name], labels) if name in table.columns else ""
            rows.append([labels.format_heading(name), domain, source, _join_values(users)])
    return ResultTable(["Variable", "Values", "Column or formula", "Used by"], rows), unused_count


def _describe_domain(column: Column, labels: Labels) -> str:
    if column.labels:
        return _join_values([labels.format_level(column.name, level) for level in column.labels])
    if column.dates:
        return "dates from {} to {}".format(*column.dates)
    if column.bounds:
        return "from {:,.15g} to {:,.15g}".format(*column.bounds)
    return TYPE_DESCRIPTIONS[column.value.kind]


def _join_values(values: Sequence[str]) -> str:
    remainder = f" and {len(values) - MAX_LISTED_VALUES:,} more" if values[MAX_LISTED_VALUES:] else ""
    return "; ".join(values[:MAX_LISTED_VALUES]) + remainder


def _build_precision_table(forecasts: Sequence[PrecisionForecast]) -> ResultTable:
    """Return a row for each release: its median width ratio, and the power of its first test."""
    rows: list[list[Cell]] = []
    for forecast in forecasts:
        is_unbounded = any(each.is_primary and each.half_width is None for each in forecast.estimates)
        ratio = _format_width_ratio(forecast.width_ratio) or (
            "unbounded" if is_unbounded else "not predicted"
        )
        test = next((test for test in forecast.tests if test.is_assumed), next(iter(forecast.tests), None))
        rows.append([forecast.name, ratio, *(_format_test(test) if test else ["", "", ""])])
    header = ["Release", "Interval width over that without privacy", "Test", "Power", "Power without privacy"]
    return ResultTable(header, rows, (1, 3, 4))


def _list_precision_details(forecasts: Sequence[PrecisionForecast]) -> Iterator[ResultTable | Paragraph]:
    for forecast in forecasts:
        if forecast.note:
            yield Paragraph([f"{forecast.name}: {forecast.note}"])
        # A count has no sampling error to compare with, so counts are listed only if there is nothing else.
        estimates = [each for each in forecast.estimates if each.width_ratio or each.half_width is None]
        if estimates := estimates or forecast.estimates:
            rows = [
                [each.label, _format_margin(each), _format_width_ratio(each.width_ratio)]
                for each in estimates
            ]
            yield ResultTable(
                ["Estimate", "Expected 95% interval", "Width ratio"], rows, (1, 2), forecast.name
            )
        if forecast.tests:
            yield ResultTable(
                ["Test", "Power", "Power without privacy"], list(map(_format_test, forecast.tests)), (1, 2)
            )


def _format_width_ratio(ratio: float | None) -> str:
    return f"{ratio:,.2f} ×" if ratio else ""


def _format_margin(estimate: EstimatePrecision) -> str:
    if estimate.half_width is None or (estimate.is_log_scale and estimate.half_width > 20):
        return "unbounded"
    if estimate.is_log_scale:
        return f"×/÷ {math.exp(estimate.half_width):,.{2 if estimate.half_width > 0.05 else 4}f}"
    return f"± {float(f'{estimate.half_width:.2g}'):,.12g}"


def _format_test(test: TestPower) -> list[Cell]:
    label = test.label.removeprefix("test: ")
    return ["main test" if label == "test" else label, f"{test.power:.0%}", f"{test.non_private_power:.0%}"]


def _select_risks(config: StudyConfig, risks: Mapping[str, str]) -> dict[str, str]:
    """Return `risks` without those of features that the study does not use."""
    # In a deployment, each site's own copy of the study file says where its data is.
    sources = [config.source, *(site.source for site in config.sites)]
    applies = dict.fromkeys(("Readiness", "Poisoning", "A lying coordinator"), bool(config.sites)) | {
        "The link to a database": config.deployment is not None or any(source.url for source in sources),
        "Enclave side channels": config.enclave is not None,
    }
    return {name: text for name, text in risks.items() if applies.get(name, True)}


def _format_request(request: Request) -> str:
    """Return the request's SQL, if any, followed by a line with its other arguments."""
    arguments = msgspec.to_builtins(get_encoded_fields(request, omit_defaults=True))
    del arguments["cost"]
    sql = arguments.pop("sql", "").strip()
    other_arguments = "; ".join(f"{name}: {_format_argument(value)}" for name, value in arguments.items())
    return f"{sql}\n{other_arguments}".strip()


def _format_argument(value: object) -> str:
    if isinstance(value, Mapping) and "terms" in value:
        return f"a fitted model of {value.get('target')}"
    return ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _build_result_section(
    entry: ReportEntry, result: ReleaseResult, *, include_figure: bool
) -> _ResultSection:
    blocks = [*result.build_blocks(), *result.build_detail_blocks()]
    # The last two lines of a caption give the cost, bounds and guarantee, which have their own section.
    notes = [
        note.replace(f"marked {TEXT_NOISE_MARK}", f"marked {HTML_NOISE_MARK}")
        for note in result.caption()[:-2]
    ]
    if entry.is_subset:
        notes.append(SUBSET_NOTE)
    row_counts = [len(block.rows) for block in blocks if isinstance(block, ResultTable)]
    if 0 in row_counts:
        notes.insert(0, "No group was released.")
    if any(row_count > MAX_HTML_ROWS for row_count in row_counts):
        notes.insert(0, "The JSON format of this report has all rows.")
    figure_svg = None
    if include_figure:
        with style.context(_FIGURE_STYLE):
            if figure := _plot_result(result):
                figure_svg = _render_svg(figure)
    return _ResultSection(entry, Markup(render_html(blocks)), notes, figure_svg)


def _render_accuracy_figure(accuracy: AccuracyTradeoff) -> Markup:
    with style.context(_FIGURE_STYLE):
        return _render_svg(plot_error_curves(accuracy.spreads, accuracy.rows))


def _plot_result(result: ReleaseResult) -> Figure | None:
    """Return a figure of `result`, or None if it has no estimates on a common scale or has too many rows."""
    if charts := result.build_charts():
        if any(isinstance(chart, ForestChart) and len(chart.rows) > MAX_FOREST_ROWS for chart in charts):
            return None
        return build_chart_figure(charts, SIMULATED_TITLE if result.simulated else "")
    if not isinstance(result, Result) or isinstance(result, Table1):
        return None
    if not result.estimates or not 0 < len(result.rows) <= MAX_PLOTTED_ROWS:
        return None
    return build_figure(result, result.estimates[:MAX_PLOTTED_ESTIMATES], FIGURE_WIDTH)


def _render_svg(figure: Figure) -> Markup:
    """Return `figure` as an inline SVG element. Matplotlib escapes every label, so all of the markup is its own."""
    buffer = io.StringIO()
    with ignore_missing_glyphs():
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    _, _, content = buffer.getvalue().partition("<svg ")
    content = re.sub(r' xmlns(:xlink)?="[^"]*"', "", " " + content, count=2)
    # The SVG's style sheet would apply to the whole page, and its group IDs would repeat between figures.
    content = re.sub(r'<style[^>]*>[^<]*</style>|(?<=<g) id="[^"]*"', "", content)
    return Markup(f"<svg{content}")
