"""A model's coefficients as a paper shows them: labelled, grouped by feature, and beside their reference levels."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from veilsum.config.fitted_model import (
    CoefficientEstimate,
    FittedClassifier,
    FittedCox,
    FittedModel,
    FittedOrdinal,
    FittedPoisson,
    ModelTerm,
)
from veilsum.inference.intervals import Estimate
from veilsum.results.charts import ForestChart, ForestRow, format_rounded_p_value
from veilsum.results.labels import Labels

_RATIO_NAMES: dict[type, str] = {
    FittedClassifier: "Odds ratio",
    FittedOrdinal: "Common odds ratio",
    FittedPoisson: "Rate ratio",
    FittedCox: "Hazard ratio",
}
_MAX_EXP_ARGUMENT = 700  # math.exp overflows slightly above this.


def build_coefficient_chart(model: FittedModel, labels: Labels) -> ForestChart:
    """Return the forest plot of a model, whose rows are also a paper's table.

    It leaves out intercepts, thresholds and the effects of `list_missingness_indicators`.
    """
    is_ratio = type(model) in _RATIO_NAMES
    rows: list[ForestRow] = []
    indicators = list_missingness_indicators(model)
    effects = [effect for effect in model.effects if indicators.isdisjoint(effect.factors)]
    for outcome, outcome_effects in itertools.groupby(effects, lambda effect: effect.outcome):
        if isinstance(model, FittedClassifier) and len(model.classes) > 2:
            compared, first = (
                labels.format_level(model.target, model.classes[index]) for index in (outcome + 1, 0)
            )
            rows.append(ForestRow(f"{compared} vs {first}", is_summary=True))
        rows += _build_rows(model, list(outcome_effects), labels, is_ratio)
    return ForestChart(
        rows,
        _RATIO_NAMES.get(type(model), "Coefficient"),
        is_ratio,
        label_heading="Variable",
        p_value_heading="P value" if any(row.p_value for row in rows) else "",
        confidence=model.confidence,
    )


def list_missingness_indicators(model: FittedModel) -> set[int]:
    """Return the indices of the reported terms that indicate an imputed category.

    Their effects are what remains after imputation, not a comparison with the reference. In version 1, a null category
    was not imputed, and was a level like any other.
    """
    if model.version == 1:
        return set()
    reported_indices = {index for effect in model.effects for index in effect.factors}
    # A feature's null category is its last term. A declared category can also be named "null".
    last_indices = {term.feature: index for index, term in enumerate(model.terms) if term.group is not None}
    return reported_indices & set(last_indices.values())


def _build_rows(
    model: FittedModel, effects: Sequence[CoefficientEstimate], labels: Labels, is_ratio: bool
) -> Iterator[ForestRow]:
    terms_by_name = {term.name: term for term in model.terms}
    if model.references is None:
        references = {term.feature: term for term in model.terms if term.group == 0}
    else:
        references = {model.terms[index].feature: model.terms[index] for index in model.references}

    def list_factors(effect: CoefficientEstimate) -> list[ModelTerm]:
        if effect.factors or model.version > 1:
            return [model.terms[index] for index in effect.factors]
        return [terms_by_name[effect.term]] if effect.term in terms_by_name else []

    def build_row(effect: CoefficientEstimate) -> ForestRow:
        factors = list_factors(effect)
        increment = math.prod(map(_choose_increment, factors))
        values = [
            value * increment for value in (effect.coefficient, *(effect.interval or (-math.inf, math.inf)))
        ]
        if is_ratio:
            values = [math.exp(value) if value < _MAX_EXP_ARGUMENT else math.inf for value in values]
        return ForestRow(
            " × ".join(_describe_term(term, labels) for term in factors),
            Estimate(values[0], values[1], values[2], mostly_noise=effect.interval is None),
            p_value="" if effect.p_value is None else format_rounded_p_value(effect.p_value),
        )

    for features, group in itertools.groupby(
        effects, lambda effect: [term.feature for term in list_factors(effect)]
    ):
        if len(features) != 1 or features[0] not in references:
            yield from map(build_row, group if features else ())
            continue
        reference = references[features[0]]
        yield ForestRow(labels.format_heading(reference.feature))
        yield ForestRow(_format_level(reference, labels), text="Reference", is_indented=True)
        for effect in group:
            yield replace(
                build_row(effect), label=_format_level(list_factors(effect)[0], labels), is_indented=True
            )


def _choose_increment(term: ModelTerm) -> float:
    """Return the change in a numeric term whose effect is shown: a power of ten of up to a quarter of its range."""
    width = term.bounds[1] - term.bounds[0] if term.bounds else 0
    if width <= 0:
        return 1
    increment = 10.0 ** math.floor(math.log10(width / 4))
    return max(increment, 1) if width >= 1 else increment


def _describe_term(term: ModelTerm, labels: Labels) -> str:
    label = labels.get_label(term.feature)
    if term.group is not None:
        return f"{label}: {_format_level(term, labels)}"
    increment = _choose_increment(term)
    units = labels.get_units(term.feature) or ("unit" if increment == 1 else "units")
    return f"{label}, per {increment:,.15g} {units}"


def _format_level(term: ModelTerm, labels: Labels) -> str:
    """Return the category of `term`, whose name is its feature, " = " and the category."""
    text = term.name.removeprefix(f"{term.feature} = ")
    if text == "null" or text == term.name:
        return "Missing"
    return labels.format_level(term.feature, {"true": True, "false": False}.get(text.lower(), text))
