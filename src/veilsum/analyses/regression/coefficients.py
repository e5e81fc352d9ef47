"""Convert a fit to the stored model: coefficients in the columns' original units, with intervals and p-values."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
lazy from scipy.special import stdtr, stdtrit

from veilsum.aggregates.features import NumericFeature
from veilsum.analyses.regression.covariance import CoefficientDistribution
from veilsum.analyses.regression.design_matrix import ModelDesign, build_terms
from veilsum.analyses.regression.imputation import is_imputed_by_regression
from veilsum.analyses.regression.objective import Objective
from veilsum.analyses.regression.requests import RegressionRequest
from veilsum.analyses.regression.whitening import Whitening, join_blocks
from veilsum.config.fitted_model import (
    MAX_MODEL_MAGNITUDE,
    CoefficientEstimate,
    FittedModel,
    InteractionTerm,
    ModelTerm,
)
from veilsum.plan import Float64Array

_NORMAL_DEGREES_OF_FREEDOM = 1e9


class Fit(NamedTuple):
    """The natural parameters to release, their distribution if there are intervals, and remarks on the fit."""

    natural: Float64Array
    distribution: CoefficientDistribution | None
    notes: tuple[str, ...] = ()


class _ReportedParameter(NamedTuple):
    """A row of the coefficient table. Its value is `offset` plus `weights` times a score's natural parameters."""

    name: str
    factors: tuple[int, ...]
    weights: Float64Array
    offset: float = 0.0


def build_unit_conversion(design: ModelDesign, whitening: Whitening) -> Float64Array:
    """Return the matrix that maps weights on (1, s) to the intercept and coefficients in original units.

    A reference category gets a coefficient of 0.
    """
    layout = design.layout
    lows, widths = _get_term_ranges(design)
    # Each row expresses one of (1, s) in the intercept and the original terms.
    expansion = np.eye(layout.term_count + 1)
    base = np.arange(1, layout.base_count + 1)
    expansion[base, base] = 1 / widths
    expansion[base, 0] = -lows / widths
    term_features = design.term_features
    for index, (factors, shifts) in enumerate(
        zip(layout.products, whitening.shifts, strict=True), len(base) + 1
    ):
        pair = list(factors)
        is_centered = [term_features[other] in design.main_features for other in reversed(pair)]
        first_origin, second_origin = (lows[pair] + shifts * widths[pair]) * is_centered
        row = expansion[index]
        row[[0, pair[0] + 1, pair[1] + 1]] = first_origin * second_origin, -second_origin, -first_origin
        row /= widths[pair].prod()
    expansion[1:, 0] -= whitening.centers
    expansion[1:] *= whitening.scales[:, None]
    # The reference category's indicator is 1 minus those of the other declared categories.
    for reference in design.references:
        block = layout.blocks[term_features[reference]]
        weights = expansion[:, reference + 1].copy()
        expansion[:, 0] += weights
        expansion[:, block.start + 1 : block.stop] -= weights[:, None]
    return expansion.T


def build_fitted_model(request: RegressionRequest, objective: Objective, fit: Fit) -> FittedModel:
    """Return the stored form of `fit`."""
    family = objective.family
    design = family.design
    width = objective.design_width
    conversion = build_unit_conversion(design, objective.whitening) * family.score_scale
    intercepts, *coefficients = _clip_magnitude(conversion @ fit.natural[:, :width].T)
    terms = [
        replace(term, coefficients=tuple(values.tolist()))
        for term, values in zip(_build_imputed_terms(objective), coefficients, strict=False)
    ]
    interactions = [
        InteractionTerm(" × ".join(terms[index].name for index in factors), factors, tuple(values.tolist()))
        for factors, values in zip(design.examples.products, coefficients[len(terms) :], strict=True)
    ]
    parameters = list(_list_reported_parameters(objective, conversion, terms, interactions))
    is_regression = is_imputed_by_regression(design)
    return family.build_model(
        fit.natural[0, width:],
        intercepts + family.score_offset,
        target=design.target_column.name,
        features=design.feature_names,
        terms=tuple(terms),
        interactions=tuple(interactions),
        effects=tuple(_generate_effects(objective, fit, parameters, request.confidence)),
        references=tuple(
            index for index in design.references if design.term_features[index] in design.main_features
        ),
        confidence=request.confidence,
        missing=request.missing if is_regression or request.missing == "drop" else "mean",
        row_count=objective.statistics.raw_row_count,
        event_count=family.event_count,
        notes=fit.notes,
        version=2,
    )


def _get_term_ranges(design: ModelDesign) -> tuple[Float64Array, Float64Array]:
    """Return the lower bound and the width of each base term's range."""
    features = [design.examples.features[index] for index in design.term_features]
    lows, highs = np.array(
        [(f.low, f.high) if isinstance(f, NumericFeature) else (0, 1) for f in features], float
    ).T
    return lows, highs - lows


def _clip_magnitude(values: Float64Array) -> Float64Array:
    return np.clip(np.nan_to_num(values), -MAX_MODEL_MAGNITUDE / 2, MAX_MODEL_MAGNITUDE / 2)


def _build_imputed_terms(objective: Objective) -> list[ModelTerm]:
    """Return the base terms with their imputation in original units."""
    design = objective.family.design
    lows, widths = _get_term_ranges(design)
    unit_means, unit_matrix = np.split(objective.imputation.parameters, [len(lows)])
    means = _clip_magnitude(lows + unit_means * widths).tolist()
    terms = [
        replace(term, imputed=mean)
        for term, mean in zip(build_terms(design.feature_columns), means, strict=True)
    ]
    if not unit_matrix.size:
        return terms
    matrix = _clip_magnitude(unit_matrix.reshape(len(lows), -1) * widths[:, None] / widths)
    return [
        replace(term, imputation=tuple(row.tolist())) if row.any() else term
        for term, row in zip(terms, matrix, strict=True)
    ]


def _list_reported_parameters(
    objective: Objective,
    conversion: Float64Array,
    terms: list[ModelTerm],
    interactions: list[InteractionTerm],
) -> Iterator[_ReportedParameter]:
    """Yield all parameters except reference categories, null categories without rows and baseline hazards."""
    family = objective.family
    design = family.design
    intercept, *rows = np.pad(conversion, ((0, 0), (0, len(family.initial_nuisance))))
    if not family.intercept_sign:
        yield _ReportedParameter("intercept", (), intercept, family.score_offset)
    for index, term in enumerate(terms):
        if objective.whitening.scales[index] and index not in design.references:
            yield _ReportedParameter(term.name, (index,), rows[index])
    for interaction, row in zip(interactions, rows[len(terms) :], strict=True):
        yield _ReportedParameter(interaction.name, interaction.factors, row)
    for index, name in enumerate(family.list_reported_nuisance(), len(conversion)):
        weights = family.intercept_sign * intercept
        weights[index] = 1
        yield _ReportedParameter(name, (), weights)


def _generate_effects(
    objective: Objective, fit: Fit, parameters: list[_ReportedParameter], confidence: float
) -> Iterator[CoefficientEstimate]:
    """Yield each parameter for each outcome, which is a single score or a class's log-odds against the first class.

    Intervals and p-values come from the unshrunk estimate. An interval is extended if the released value is outside.
    """
    score_count = len(fit.natural)
    outcome_contrasts = (
        np.ones((1, 1)) if score_count == 1 else np.eye(score_count)[1:] - np.eye(score_count)[0]
    )
    weights = np.array([parameter.weights for parameter in parameters]).reshape(-1, fit.natural.shape[1])
    offsets = np.array([parameter.offset for parameter in parameters])
    degrees_of_freedom = _NORMAL_DEGREES_OF_FREEDOM
    if objective.family.is_quadratic:
        degrees_of_freedom = max(objective.statistics.row_count - len(parameters), 1)
    critical_value = stdtrit(degrees_of_freedom, (1 + confidence) / 2)
    for outcome, contrast in enumerate(outcome_contrasts):
        values = _clip_magnitude(weights @ (contrast @ fit.natural) + offsets).tolist()
        centers, stderrs = np.zeros(len(values)), np.full(len(values), np.inf)
        if fit.distribution is not None:
            centers, variances = fit.distribution.estimate_contrasts(
                np.kron(contrast, weights), critical_value
            )
            centers = _clip_magnitude(centers + offsets)
            stderrs = np.sqrt(
                variances + _compute_imputation_variances(objective, contrast @ fit.natural, weights)
            )
        for parameter, value, center, stderr in zip(parameters, values, centers, stderrs, strict=True):
            effect = CoefficientEstimate(parameter.name, value, outcome=outcome, factors=parameter.factors)
            if 0 < critical_value * stderr < MAX_MODEL_MAGNITUDE / 2:
                low, high = float(center - critical_value * stderr), float(center + critical_value * stderr)
                p_value = float(2 * stdtr(degrees_of_freedom, -abs(center) / stderr))
                effect = replace(effect, interval=(min(low, value), max(high, value)), p_value=p_value)
            yield effect


def _compute_imputation_variances(
    objective: Objective, natural: Float64Array, weights: Float64Array
) -> Float64Array:
    """Return the variance that the imputation's error adds to each row of `weights` times one outcome's `natural`."""
    width = objective.design_width
    imputation_covariance = objective.imputation.compute_coefficient_covariance(natural[1:width])
    if objective.family.intercept_sign:
        # The error in the intercept's place moves every nuisance parameter.
        nuisance_count = weights.shape[1] - width
        imputation_covariance = join_blocks(
            imputation_covariance, np.full((nuisance_count, nuisance_count), imputation_covariance[0, 0])
        )
    variances: Float64Array = np.abs(np.sum(weights @ imputation_covariance * weights, axis=1))
    return variances
