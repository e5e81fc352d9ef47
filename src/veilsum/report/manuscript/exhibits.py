"""Turn each result into a journal's table, figure and summary sentence, with the study's labels and units."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from veilsum.analyses.base import get_max_contributions
from veilsum.analyses.query.table_selection import select_table
from veilsum.analyses.regression.evaluation import EvaluationResult
from veilsum.analyses.regression.model import Model
from veilsum.analyses.survival.result import SurvivalCurves
from veilsum.analyses.table1.result import Table1, Table1Line
from veilsum.analyses.treatment_effect.result import TreatmentEffect
from veilsum.config.fitted_model import FittedClassifier, FittedCox, FittedOrdinal
from veilsum.inference.intervals import Estimate
from veilsum.report.content import SUBSET_NOTE, ReportData, ReportEntry
from veilsum.report.descriptions import describe_filter, describe_request, format_inline_label, join_phrases
from veilsum.results.base import Finding, ReleaseResult
from veilsum.results.charts import (
    MAX_FOREST_ROWS,
    Chart,
    ForestChart,
    ForestRow,
    format_decimal_places,
    format_estimate,
    format_p_statement,
    format_rounded_p_value,
)
from veilsum.results.coefficients import list_missingness_indicators
from veilsum.results.render import HTML_NOISE_MARK, TEXT_NOISE_MARK, format_value
from veilsum.results.table import INTERVAL_SUFFIXES, Cell, Paragraph, ResultTable

MAX_TABLE_ROWS = 300
MAX_TABLE_COLUMNS = 14

NOISE_MARK = "†"
_NOISE_NOTE = f"{NOISE_MARK} Privacy noise is the main source of error in this value."
_INTERVAL_NOTE = "Confidence intervals (CI) allow for sampling error and privacy noise."
_METRIC_NAMES = {
    "auc": "Area under the ROC curve",
    "brier_score": "Brier score",
    "concordance": "Concordance index",
    "observed_over_expected": "Observed/expected ratio",
    "r2": "R²",
    "rmse": "Root mean square error",
}


class ManuscriptTable(NamedTuple):
    """A numbered table: its title, one or more grids, and the sentences of its footnote."""

    title: str
    grids: Sequence[ResultTable]
    notes: Sequence[str]


class ManuscriptFigure(NamedTuple):
    """A numbered figure. `repeats_table` says that its table has the same estimates."""

    title: str
    legend: str
    charts: Sequence[Chart]
    simulated: bool
    repeats_table: bool = False


class Exhibit(NamedTuple):
    """The presentation of one release. `summary` is a sentence for the Results section, with no final period."""

    entry: ReportEntry
    table: ManuscriptTable
    figure: ManuscriptFigure | None
    summary: str


type _Presentation = tuple[ManuscriptTable, ManuscriptFigure | None, str]


def build_exhibit(data: ReportData, entry: ReportEntry) -> Exhibit | None:
    """Return the presentation of a released entry, or None if it only prepares other releases."""
    if entry.result is None or isinstance(entry.result, Finding):
        return None
    table, figure, summary = _present_result(entry.result, data, entry)
    notes = list(table.notes)
    if condition := describe_filter(entry.charge.request_record.request):
        notes.insert(0, f"Estimated{condition.removeprefix(',')}.")
        summary = summary and summary + condition
    if entry.is_subset:
        notes.append(SUBSET_NOTE)
    if any(NOISE_MARK in format_value(cell) for grid in table.grids for row in grid.rows for cell in row):
        notes.append(_NOISE_NOTE)
    if any(len(grid.rows) > MAX_TABLE_ROWS or len(grid.header) > MAX_TABLE_COLUMNS for grid in table.grids):
        notes.append(
            f"Only the first {MAX_TABLE_ROWS} rows and {MAX_TABLE_COLUMNS} columns are shown. "
            "The command veilsum run --format csv prints all of them."
        )
    return Exhibit(
        entry, ManuscriptTable(table.title, list(map(_truncate, table.grids)), notes), figure, summary
    )


def _present_result(result: ReleaseResult, data: ReportData, entry: ReportEntry) -> _Presentation:
    match result:
        case Table1():
            return _present_table1(result, _get_count_noun(data, entry))
        case TreatmentEffect():
            return _present_treatment_effect(result)
        case SurvivalCurves():
            return _present_survival(result, entry, _get_count_noun(data, entry))
        case Model() if not result.prediction_only:
            return _present_model(result, entry)
        case EvaluationResult():
            return _present_evaluation(result, data, entry)
    return _present_blocks(result, entry)


def _get_count_noun(data: ReportData, entry: ReportEntry) -> str:
    """Return what the counts of `entry` count: records, if one person can contribute several."""
    charge = entry.charge
    if charge.request_record.request.table or any(found.max_rows for found in charge.found_bounds):
        return "records"
    main_config, _ = select_table(data.config, None)
    return "participants" if get_max_contributions(main_config) == 1 else "records"


def _truncate(grid: ResultTable) -> ResultTable:
    rows = [row[:MAX_TABLE_COLUMNS] for row in grid.rows[:MAX_TABLE_ROWS]]
    return replace(grid, header=grid.header[:MAX_TABLE_COLUMNS], rows=rows)


def _build_grid(
    header: Sequence[Cell], rows: Iterable[Sequence[Cell]], indented_rows: Iterable[int] = ()
) -> ResultTable:
    """Return a table whose first column has labels. Short rows are filled with blank cells."""
    filled_rows = [[*row, *[""] * (len(header) - len(row))] for row in rows]
    return ResultTable(header, filled_rows, range(1, len(header)), indented_rows=set(indented_rows))


def _mark_noisy_text(text: str, *estimates: Estimate | None) -> str:
    return text + NOISE_MARK if text and any(each and each.mostly_noise for each in estimates) else text


def _format_marked(estimate: Estimate, decimal_places: int | None = None, *, is_ratio: bool = False) -> str:
    return _mark_noisy_text(format_estimate(estimate, decimal_places, is_ratio=is_ratio), estimate)


def _format_count(estimate: Estimate | None) -> str:
    return _mark_noisy_text(f"{estimate.value:,.0f}", estimate) if estimate else ""


def _format_interval_name(confidence: float) -> str:
    return f"{confidence * 100:g}% CI"


def _format_in_sentence(estimate: Estimate, confidence: float, *, is_ratio: bool = False) -> str:
    """Return text such as "0.93 (95% CI 0.83 to 1.05)"."""
    return format_estimate(estimate, is_ratio=is_ratio).replace("(", f"({_format_interval_name(confidence)} ")


def _read_estimate(row: dict[str, Any], name: str, mostly_noise: bool = False, scale: float = 1) -> Estimate:
    value, low, high = (row[name + suffix] * scale for suffix in INTERVAL_SUFFIXES)
    return Estimate(value, low, high, mostly_noise)


def _list_notes(result: ReleaseResult) -> list[str]:
    """Return the notes of `result`, other than those that explain a terminal's marks."""
    return [note for note in result.notes if f"marked {TEXT_NOISE_MARK}" not in note]


def _build_figure(
    result: ReleaseResult, title: str, legend: str, *, repeats_table: bool = False
) -> ManuscriptFigure | None:
    charts = result.build_charts()
    forest_rows = [row for chart in charts if isinstance(chart, ForestChart) for row in chart.rows]
    if not charts or len(forest_rows) > MAX_FOREST_ROWS:
        return None
    if any(row.estimate and row.estimate.mostly_noise for row in forest_rows):
        legend += f" Privacy noise is the main source of error in an estimate marked {HTML_NOISE_MARK}."
    return ManuscriptFigure(title, legend, charts, result.simulated, repeats_table)


# Baseline characteristics


def _present_table1(result: Table1, count_noun: str) -> _Presentation:
    labels = result.labels
    group_names = [labels.format_group(result.by or "", group) for group in result.groups]
    sizes = result.list_sizes()
    header: list[Cell] = ["Characteristic"]
    for name, size in zip(["Overall", *group_names], sizes, strict=True):
        header.append(f"{name}\n(n = {_format_count(size)})" if size else name)
    difference_names = [f"SMD, {name}" for name in group_names[1:3]] if len(group_names) <= 3 else []
    if len(difference_names) == 1:
        difference_names = ["Standardised difference"]
    header += [f"{name}\n(95% CI)" for name in difference_names]

    rows: list[list[Cell]] = []
    indented_rows = []
    for variable, group in itertools.groupby(result.list_lines(), lambda line: line.variable):
        lines = list(group)
        heading = labels.format_heading(variable)
        if len(lines) == 1 and lines[0].kind == "mean":
            rows.append([f"{heading}, mean (SD)", *_format_line(lines[0], len(difference_names))])
            continue
        rows.append([f"{heading}, n (%)" if lines[0].kind == "level" else heading])
        for line in lines:
            names = {"mean": "Mean (SD)", "median": "Median [Q1, Q3]", "missing": "Missing"}
            name = names.get(line.kind) or labels.format_level(variable, line.level)
            indented_rows.append(len(rows))
            rows.append([name, *_format_line(line, len(difference_names))])

    notes = [
        "Percentages exclude missing values, which are shown only where their number exceeds the privacy noise."
    ]
    if difference_names:
        notes.append(f"Standardised mean differences (SMD) are relative to the group “{group_names[0]}”.")
        notes.append(
            _INTERVAL_NOTE if result.interval != "noise only" else "Intervals allow for privacy noise only."
        )
    if any(None in cell for line in result.list_lines() for cell in line.cells):
        notes.append("A value that would be only noise is left blank.")
    summary = ""
    if all(sizes):
        counts = [f"{size.value:,.0f}" for size in sizes if size]
        parts = join_phrases(
            f"{count} in the group “{name}”" for count, name in zip(counts[1:], group_names, strict=True)
        )
        summary = f"The study included {counts[0]} {count_noun}" + (
            f": {parts}" if 0 < len(group_names) <= 6 else ""
        )
    grid = _build_grid(header, rows, indented_rows)
    return ManuscriptTable("Baseline characteristics", [grid], [*notes, *_list_notes(result)]), None, summary


def _format_line(line: Table1Line, difference_count: int) -> list[str]:
    texts = [
        format_value(text, noise_mark="").replace("-", "−") for text in line.format_cells(percent_sign="")
    ]
    differences = [_format_marked(each, 2) if each else "" for each in line.differences[:difference_count]]
    return [
        *(_mark_noisy_text(text, *cell) for text, cell in zip(texts, line.cells, strict=True)),
        *differences,
    ]


# Treatment effects


def _present_treatment_effect(result: TreatmentEffect) -> _Presentation:
    labels = result.labels
    marked_rows = set(result.mostly_noise.get("estimate", ()))
    estimates = {
        row["measure"]: _read_estimate(row, "estimate", index in marked_rows)
        for index, row in enumerate(result.rows)
        if row["subgroup"] is None
    }
    treated, reference = (
        labels.format_group(result.treatment, arm) for arm in (result.treated, result.reference)
    )
    risks = []
    for role in ("treated", "reference"):
        events, size, risk = (estimates[f"{measure}_{role}"] for measure in ("events", "n", "risk"))
        risks.append(
            _mark_noisy_text(f"{events.value:,.0f}/{size.value:,.0f} ({risk.value:.1%})", events, size)
        )
    difference = estimates["risk_difference"]
    percentage_points = Estimate(
        100 * difference.value, 100 * difference.low, 100 * difference.high, difference.mostly_noise
    )
    rows = [
        [f"{treated}, events/n (%)", risks[0]],
        [f"{reference}, events/n (%)", risks[1]],
        ["Risk difference, percentage points", _format_marked(percentage_points)],
        ["Risk ratio", _format_marked(estimates["risk_ratio"], is_ratio=True)],
        [
            "Odds ratio",
            _format_marked(estimates["odds_ratio"], is_ratio=True),
            format_rounded_p_value(result.p_value),
        ],
        ["Number needed to treat", _format_number_needed(difference)],
    ]
    notes = [f"Contrasts compare “{treated}” with “{reference}”.", _INTERVAL_NOTE]
    if result.strata and result.heterogeneity_p_value is not None:
        notes.append(
            f"They are Mantel–Haenszel estimates, stratified by {format_inline_label(result.strata, labels)} "
            f"({format_p_statement(result.heterogeneity_p_value)} for heterogeneity)."
        )
    notes.append("The number needed to treat is for one event fewer or one event more, as stated.")
    outcome = labels.get_label(result.outcome)
    title = f"{outcome} by {format_inline_label(result.treatment, labels)}"
    grid = _build_grid(["Measure", f"Estimate ({_format_interval_name(result.confidence)})", "P value"], rows)
    figure = _build_figure(
        result,
        f"{title}, in subgroups" if result.interaction_p_values else title,
        f"Lines are {result.confidence * 100:g}% confidence intervals, which allow for sampling error and privacy "
        "noise. The diamond is the overall estimate.",
    )
    summary = (
        f"{outcome} occurred in {risks[0]} of the group “{treated}” and {risks[1]} of the group “{reference}”: "
        f"odds ratio {_format_in_sentence(estimates['odds_ratio'], result.confidence, is_ratio=True)}, "
        f"{format_p_statement(result.p_value)}"
    )
    has_breakdown = result.strata or result.interaction_p_values
    table = ManuscriptTable(title, [grid], [*notes, *_list_notes(result)])
    return table, figure if has_breakdown else None, summary.replace(NOISE_MARK, "")


def _format_number_needed(difference: Estimate) -> str:
    """Return the reciprocal of a risk difference. An interval that includes no effect passes through infinity."""

    def format_reciprocal(value: float) -> str:
        if abs(value) < 1e-9:
            return "∞"
        number = format_decimal_places(1 / abs(value), 0 if abs(value) <= 0.1 else 1)
        return f"{number} ({'fewer' if value < 0 else 'more'})"

    value, low, high = map(format_reciprocal, difference[:3])
    limits = (
        [low, "∞", high]
        if difference.low < 0 < difference.high
        else [low, high]
        if difference.high <= 0
        else [high, low]
    )
    return _mark_noisy_text(f"{value}; {' to '.join(limits)}", difference)


# Survival


def _present_survival(result: SurvivalCurves, entry: ReportEntry, count_noun: str) -> _Presentation:
    labels = result.labels
    request: Any = entry.charge.request_record.request
    units = labels.get_units(result.time)
    per_units = f", {units}" if units else ""
    interval_name = _format_interval_name(result.confidence)
    last_time = f"{result.rows[-1]['time']:,.10g} {units or ''}".strip()
    time_count = len(result.rows) // len(result.groups)
    last_indices = range(time_count - 1, len(result.rows), time_count)
    marks = result.build_export_columns()

    def list_estimates(name: str, scale: float = 1) -> list[Estimate]:
        flags = marks.get(f"{name}_mostly_noise")
        return [
            _read_estimate(result.rows[index], name, bool(flags and flags[index]), scale)
            for index in last_indices
        ]

    survival = list_estimates("survival", 100)
    rows: list[list[Cell]] = [
        [f"{count_noun.capitalize()}, n", *map(_format_count, list_estimates("n"))],
        ["Events, n", *map(_format_count, list_estimates("events"))],
        [f"Survival at {last_time}, % ({interval_name})", *(_format_marked(each, 1) for each in survival)],
        [f"Median survival{per_units} ({interval_name})", *map(_format_median, result.groups)],
    ]
    if result.groups[0].get("restricted_mean") is not None:
        means = map(_format_marked, list_estimates("restricted_mean"))
        rows.append(
            [f"Restricted mean survival to {result.horizon:,.10g} {units or ''} ({interval_name})", *means]
        )
    names = [f"All {count_noun}"]
    notes = [f"Follow-up ends at {last_time}.", _INTERVAL_NOTE]
    title = f"Time to {format_inline_label(request.event, labels)}"
    summary = (
        f"Survival at {last_time} was {format_estimate(survival[0], 1).replace(' (', f'% ({interval_name} ')}"
    )
    if result.by and result.p_value is not None:
        names = [labels.format_group(request.by, group[result.by]) for group in result.groups]
        ratios = (
            "Reference" if group[result.by] == result.reference else _format_marked(ratio, is_ratio=True)
            for group, ratio in zip(result.groups, list_estimates("hazard_ratio"), strict=True)
        )
        rows.append([f"Hazard ratio ({interval_name})", *ratios])
        test = f"log-rank {format_p_statement(result.p_value)}"
        notes.insert(0, f"L{test[1:]}.")
        if result.proportional_hazards_p_value is not None:
            notes.insert(
                1, f"Test of proportional hazards, {format_p_statement(result.proportional_hazards_p_value)}."
            )
        title += f" by {format_inline_label(request.by, labels)}"
        parts = join_phrases(
            f"{each.value:.1f}% in the group “{name}”" for each, name in zip(survival, names, strict=True)
        )
        summary = f"Survival at {last_time} was {parts}; {test}" if len(names) <= 6 else ""
    figure = _build_figure(
        result,
        f"Kaplan–Meier estimates of the t{title[1:]}",
        f"Bands are pointwise {result.confidence * 100:g}% confidence intervals, which allow for sampling error and "
        "privacy noise. Numbers at risk include privacy noise.",
    )
    return (
        ManuscriptTable(title, [_build_grid(["", *names], rows)], [*notes, *_list_notes(result)]),
        figure,
        summary,
    )


def _format_median(group: dict[str, Any]) -> str:
    if group["median"] is None:
        return "Not reached"
    decimal_places = max(0, 2 - math.floor(math.log10(max(group["median"], 1e-9))))
    high = "not reached" if group["median_high"] is None else f"{group['median_high']:,.10g}"
    return f"{group['median']:,.{decimal_places}f} ({group['median_low']:,.10g} to {high})"


# Models


def _present_model(result: Model, entry: ReportEntry) -> _Presentation:
    labels = result.labels
    fitted = result.fitted
    request = entry.charge.request_record.request
    (chart,) = result.build_charts()
    assert isinstance(chart, ForestChart)
    header = [
        "Variable",
        f"{chart.measure} ({_format_interval_name(chart.confidence)})",
        chart.p_value_heading,
    ]
    rows = [[row.label, _format_coefficient(chart, row), row.p_value] for row in chart.rows]
    column_count = 3 if chart.p_value_heading else 2
    indented_rows = (index for index, row in enumerate(chart.rows) if row.is_indented)
    grid = _build_grid(header[:column_count], (row[:column_count] for row in rows), indented_rows)

    notes = []
    if fitted.row_count:
        events = f", with {max(fitted.event_count.value, 0):,.0f} events" if fitted.event_count else ""
        notes.append(f"n = {max(fitted.row_count.value, 0):,.0f}{events}.")
    if isinstance(fitted, FittedOrdinal):
        order = ", ".join(labels.format_level(fitted.target, level) for level in fitted.classes)
        notes.append(f"A ratio above 1 favours later categories in the order: {order}.")
    elif (
        isinstance(fitted, FittedClassifier) and len(fitted.classes) == 2 and tuple(fitted.classes) != (0, 1)
    ):
        first, second = (labels.format_level(fitted.target, level) for level in fitted.classes)
        notes.append(f"The odds are of “{second}” against “{first}”.")
    elif isinstance(fitted, FittedCox) and fitted.strata:
        notes.append(f"The baseline hazard is stratified by {format_inline_label(fitted.strata, labels)}.")
    if len(fitted.features) > 1:
        notes.append("Each estimate is adjusted for the other variables.")
    if any(
        declaration.nullable
        for name, declaration in entry.charge.request_record.columns.items()
        if name in fitted.features
    ):
        notes.append(_describe_missing_predictors(result))

    title = describe_request(request, labels).partition(" on ")[0]
    if isinstance(fitted, FittedClassifier | FittedOrdinal | FittedCox):
        title = f"{title.partition(' of ')[0]} of {format_inline_label(fitted.target, labels)}"
    figure = _build_figure(
        result, title, f"Lines are {chart.confidence * 100:g}% confidence intervals.", repeats_table=True
    )
    summary = _summarize_treatment(chart, getattr(request, "treatment", None), result)
    return ManuscriptTable(title, [grid], [*notes, _INTERVAL_NOTE, *_list_notes(result)]), figure, summary


def _describe_missing_predictors(result: Model) -> str:
    fitted = result.fitted
    if fitted.missing == "drop":
        return "Incomplete records are excluded."
    if fitted.version == 1:
        return "A missing number is replaced by the mean, and a missing category is a level of its own."
    text = "Missing predictors are imputed " + (
        "with their means." if fitted.missing == "mean" else "by regression on the other predictors."
    )
    features = [fitted.terms[index].feature for index in sorted(list_missingness_indicators(fitted))]
    if names := join_phrases(format_inline_label(feature, result.labels) for feature in features):
        text += f" The model also adjusts for an indicator of missing {names}, which is not shown."
    return text


def _format_coefficient(chart: ForestChart, row: ForestRow) -> str:
    return row.text if row.estimate is None else _format_marked(row.estimate, is_ratio=chart.is_ratio)


def _summarize_treatment(chart: ForestChart, treatment: str | None, result: Model) -> str:
    """State the effect of a two-level `treatment`, or of the model's only feature."""
    fitted = result.fitted
    feature = treatment or fitted.features[0]
    heading = result.labels.format_heading(feature)
    if fitted.interactions or len(fitted.intercepts) > 1 or not (treatment or len(fitted.features) == 1):
        return ""
    following_rows = list(itertools.dropwhile(lambda row: row.label != heading, chart.rows))[1:]
    levels = list(itertools.takewhile(lambda row: row.is_indented, following_rows))
    if len(levels) != 2 or levels[1].estimate is None:
        return ""
    adjusted = "adjusted " if len(fitted.features) > 1 else ""
    return (
        f"For {format_inline_label(fitted.target, result.labels)}, the {adjusted}{chart.measure.lower()} for "
        f"{format_inline_label(feature, result.labels)} (“{levels[1].label}” against “{levels[0].label}”) was "
        f"{_format_in_sentence(levels[1].estimate, chart.confidence, is_ratio=chart.is_ratio)}"
    )


def _present_evaluation(result: EvaluationResult, data: ReportData, entry: ReportEntry) -> _Presentation:
    marked_rows = set(result.mostly_noise.get("value", ()))
    estimates = {
        row["metric"]: _read_estimate(row, "value", index in marked_rows)
        for index, row in enumerate(result.rows)
    }
    rows = [
        [_METRIC_NAMES.get(name, name.replace("_", " ").capitalize()), _format_marked(estimate)]
        for name, estimate in estimates.items()
    ]
    request: Any = entry.charge.request_record.request
    declared = data.config.releases.get(request.model) if isinstance(request.model, str) else None
    target = getattr(declared.request if declared else request.model, "target", None)
    model_name = f"the model of {format_inline_label(target, result.labels)}" if target else "the model"
    title = f"Performance of {model_name}"
    charts = result.build_charts()
    descriptions = {
        "roc": "Receiver operating characteristic (ROC) curve.",
        "calibration": "Observed against predicted values in bins of the prediction, with "
        f"{result.confidence * 100:g}% confidence intervals. The dashed line is perfect calibration.",
    }
    legend = " ".join(
        (f"({letter}) " if len(charts) > 1 else "") + descriptions[chart.name]
        for letter, chart in zip("AB", charts, strict=False)
    )
    summary = ""
    for name in estimates.keys() & {"auc", "concordance"}:
        metric = _METRIC_NAMES[name][0].lower() + _METRIC_NAMES[name][1:]
        summary = (
            f"The {metric} of {model_name} was {_format_in_sentence(estimates[name], result.confidence)}"
        )
    grid = _build_grid(["Metric", f"Estimate ({_format_interval_name(result.confidence)})"], rows)
    table = ManuscriptTable(title, [grid], [_INTERVAL_NOTE, *_list_notes(result)])
    return table, _build_figure(result, title, legend), summary


# Other analyses


def _present_blocks(result: ReleaseResult, entry: ReportEntry) -> _Presentation:
    """Show the tables that a terminal shows, with labels in place of the names of columns and categories."""
    grids = []
    findings = []
    for block in result.build_blocks():
        if isinstance(block, Paragraph):
            findings += [format_value(line, HTML_NOISE_MARK).removesuffix(".") + "." for line in block.lines]
        else:
            grids.append(_apply_labels(block, result, entry))
    # The last two lines of a caption give the cost, bounds and guarantee, which the Methods section states.
    notes = findings + [
        note.replace(f"marked {TEXT_NOISE_MARK}", f"marked {HTML_NOISE_MARK}")
        for note in result.caption()[:-2]
    ]
    request = entry.charge.request_record.request
    title = describe_request(request, result.labels).removesuffix(describe_filter(request)).removeprefix("A ")
    if request.get_tag() == "sql":
        title = entry.charge.why or entry.title
    return (
        ManuscriptTable(title[:1].upper() + title[1:], grids, notes),
        None,
        " ".join(findings).removesuffix("."),
    )


def _apply_labels(table: ResultTable, result: ReleaseResult, entry: ReportEntry) -> ResultTable:
    labels = result.labels
    request = entry.charge.request_record.request
    header = list(table.header)
    rows = [list(row) for row in table.rows[: MAX_TABLE_ROWS + 1]]
    for index, heading in enumerate(table.header):
        name = str(heading)
        if request.get_tag() == "chi_square":
            first, second = (getattr(request, key) for key in ("first", "second"))
            header[index] = labels.format_group(second, heading) if index else labels.format_heading(first)
            name = "" if index else first
        else:
            header[index] = labels.format_heading(name) if isinstance(heading, str) else heading
        if name in entry.charge.request_record.columns and index not in table.numeric_columns:
            for row in rows:
                row[index] = "Missing" if row[index] is None else labels.format_level(name, row[index])
    return replace(table, header=header, rows=rows)
