"""The coefficient table of a released model, and the sentences that explain it."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
lazy from scipy.special import ndtri

from veilsum.analyses.clinical import format_p_value
from veilsum.config.fitted_model import (
    MAX_IMPUTATION_TERMS,
    CoefficientEstimate,
    FittedClassifier,
    FittedCox,
    FittedModel,
    FittedOrdinal,
    FittedPoisson,
    NoisyCount,
)
from veilsum.results.render import format_value
from veilsum.results.table import INTERVAL_SUFFIXES, Cell, Number, ResultTable, format_estimate_cells

_MAX_EXP_ARGUMENT = 709  # math.exp overflows above this.
_RATIO_KEYS: dict[type, str] = {
    FittedClassifier: "odds_ratio",
    FittedOrdinal: "odds_ratio",
    FittedPoisson: "rate_ratio",
    FittedCox: "hazard_ratio",
}
_MISSING_DESCRIPTIONS = {
    "impute": "A missing feature was imputed by regression on the row's other features, and no row was dropped for it.",
    "drop": "Rows with a missing feature were dropped.",
    "mean": "A missing feature was imputed with its mean, which can bias the coefficients of correlated features.",
}

type CoefficientRow = dict[str, Any]


def get_ratio_key(fitted: FittedModel) -> str | None:
    """Return the key under which a row holds the exponential of its coefficient, if that has a meaning."""
    return _RATIO_KEYS.get(type(fitted))


def list_reference_terms(fitted: FittedModel) -> list[int]:
    """Return the indices of the terms that are reference categories."""
    if fitted.references is not None:
        return list(fitted.references)
    return [index for index, term in enumerate(fitted.terms) if term.group == 0]


def build_coefficient_rows(fitted: FittedModel) -> list[CoefficientRow]:
    """Return a row for each reported coefficient."""
    return [_build_coefficient_row(fitted, effect) for effect in fitted.effects or _derive_effects(fitted)]


def compute_count_interval(count: NoisyCount, confidence: float) -> tuple[int, int, int]:
    """Return `count` and the ends of its noise interval, as non-negative integers."""
    margin = float(ndtri((1 + confidence) / 2)) * math.sqrt(count.variance)
    return (
        max(round(count.value), 0),
        max(round(count.value - margin), 0),
        max(round(count.value + margin), 0),
    )


def build_coefficient_table(fitted: FittedModel, rows: list[CoefficientRow]) -> ResultTable:
    """Return the table of `rows`. Columns for intervals and p-values appear only if a row has one."""
    label_keys = [key for key in ("class", "term") if rows and key in rows[0]]
    estimate_keys = list(filter(None, ("coefficient", get_ratio_key(fitted))))
    has_intervals = not is_prediction_only(fitted)
    has_p_values = has_intervals and fitted.version > 1
    header: list[str] = list(label_keys)
    numeric_columns = []
    for key in estimate_keys:
        numeric_columns.append(len(header))
        header.append(key.replace("_", " "))
        if has_intervals:
            header.append(f"{_format_confidence(fitted)} confidence interval")
    if has_p_values:
        numeric_columns.append(len(header))
        header.append("p")
    table_rows = []
    for row in rows:
        cells: list[Cell] = [row[key] for key in label_keys]
        for key in estimate_keys:
            cells += _format_estimate(row, key) if has_intervals else [Number(f"{row[key]:.3g}")]
        if has_p_values:
            p_value = row["p_value"]
            cells.append(Number("" if p_value is None else format_p_value(p_value).lstrip("p =")))
        table_rows.append(cells)
    return ResultTable(header, table_rows, numeric_columns)


def is_prediction_only(fitted: FittedModel) -> bool:
    """Return whether no feature's coefficient has a finite confidence interval."""
    return not any(
        effect.interval
        for effect in fitted.effects
        if (effect.factors if fitted.version > 1 else effect.term != "intercept")
    )


def describe_coefficients(fitted: FittedModel) -> Iterator[str]:
    """Yield the sentences that explain the coefficient table."""
    if is_prediction_only(fitted):
        yield (
            "This model is for prediction only: no coefficient has a finite confidence interval, so do not interpret "
            "them. For intervals, use more rows, a larger ε or fewer terms."
        )
    counts = [
        _describe_count(name, count, fitted.confidence)
        for name, count in (("n", fitted.row_count), ("events", fitted.event_count))
        if count
    ]
    if counts:
        yield f"{'; '.join(counts)}, with {_format_confidence(fitted)} noise intervals."
    yield _MISSING_DESCRIPTIONS[fitted.missing]
    if fitted.version > 1 and any(effect.term.endswith(" = null") for effect in fitted.effects):
        yield (
            "A null term compares the rows whose category is missing or undeclared with their imputed categories, "
            "not with the reference category."
        )
    if fitted.missing == "mean" and fitted.version > 1:
        yield f'A model with over {MAX_IMPUTATION_TERMS} terms imputes no other way; missing = "drop" avoids the bias.'
    yield from _describe_ratios(fitted)
    if reference_indices := list_reference_terms(fitted):
        yield f"Reference categories: {', '.join(fitted.terms[index].name for index in reference_indices)}."
    if is_prediction_only(fitted):
        return
    variance = "use a sandwich variance" if fitted.version > 1 else "assume a correctly specified model"
    yield (
        f"The {_format_confidence(fitted)} confidence intervals include noise and sampling error, and {variance}. "
        "Coefficients are shrunk where noise is large; intervals are not."
    )
    if not all(effect.interval for effect in fitted.effects):
        yield "A coefficient marked ~ has an unbounded interval. Use more rows, a larger ε or fewer terms."


def _format_confidence(fitted: FittedModel) -> str:
    return f"{100 * fitted.confidence:g}%"


def _describe_count(name: str, count: NoisyCount, confidence: float) -> str:
    value, low, high = compute_count_interval(count, confidence)
    return f"{name} = {value:,} ({low:,} to {high:,})"


def _describe_ratios(fitted: FittedModel) -> Iterator[str]:
    match fitted:
        case FittedClassifier(classes=classes):
            compared_class = format_value(classes[1]) if len(classes) == 2 else "each class"
            yield f"Odds ratios are for {fitted.target} = {compared_class} versus {format_value(classes[0])}."
        case FittedOrdinal(classes=classes):
            yield (
                f"Odds ratios are for a later category of {fitted.target}, in the order from "
                f"{format_value(classes[0])} to {format_value(classes[-1])}."
            )
        case FittedPoisson(exposure=exposure):
            yield f"Rate ratios are for {fitted.target}{f' per unit of {exposure}' if exposure else ''}."
        case FittedCox(strata=strata):
            stratification = f", stratified by {strata}" if strata else ""
            yield f"Hazard ratios are for {fitted.target} over {fitted.time}{stratification}."


def _derive_effects(fitted: FittedModel) -> Iterator[CoefficientEstimate]:
    """Yield the coefficients against the reference categories and class, for a model stored without `effects`."""
    references = {term.feature: term.coefficients for term in fitted.terms if term.group == 0}
    intercepts = [sum(values) for values in zip(fitted.intercepts, *references.values(), strict=True)]
    named_coefficients = [("intercept", intercepts)]
    for term in fitted.terms:
        if term.group != 0:
            differences = np.subtract(term.coefficients, references.get(term.feature, 0.0))
            named_coefficients.append((term.name, differences.tolist()))
    score_count = len(fitted.intercepts)
    for outcome in range(max(score_count - 1, 1)):
        for name, coefficients in named_coefficients:
            coefficient = coefficients[0] if score_count == 1 else coefficients[outcome + 1] - coefficients[0]
            yield CoefficientEstimate(name, coefficient, None, outcome)


def _build_coefficient_row(fitted: FittedModel, effect: CoefficientEstimate) -> CoefficientRow:
    low, high = effect.interval or (-math.inf, math.inf)
    values_by_suffix = dict(zip(INTERVAL_SUFFIXES, (effect.coefficient, low, high), strict=True))
    row: CoefficientRow = {}
    if isinstance(fitted, FittedClassifier) and len(fitted.classes) > 2:
        row["class"] = fitted.classes[effect.outcome + 1]
    row["term"] = effect.term
    for suffix, value in values_by_suffix.items():
        row[f"coefficient{suffix}"] = value
    if ratio_key := get_ratio_key(fitted):
        for suffix, value in values_by_suffix.items():
            row[ratio_key + suffix] = math.exp(value) if value < _MAX_EXP_ARGUMENT else math.inf
    if fitted.version > 1:
        row["p_value"] = effect.p_value
    return row


def _format_estimate(row: CoefficientRow, key: str) -> tuple[Number, str]:
    """Return the cells of the coefficient or ratio `key` and of its interval."""
    value, low, high = (row[key + suffix] for suffix in INTERVAL_SUFFIXES)
    if math.isinf(row["coefficient_high"]):
        return Number(f"{value:.3g}", noise_dominated=True), "unbounded"
    if 1e-6 < high - low < 1e9 and (key == "coefficient" or high < 10 * low):
        return format_estimate_cells(value, low, high)
    return Number(f"{value:.3g}"), f"{low:.3g} to {high:.3g}"
