"""Predictions from a released model. They are post-processing, and use the same scores as an evaluation does."""

import itertools
from typing import Any

import numpy as np

from veilsum.aggregates.features import Feature, NumericFeature
from veilsum.aggregates.grouping import Grouping
from veilsum.aggregates.terms import TermLayout, compute_linear_scores
from veilsum.config.fitted_model import (
    MAX_IMPUTATION_TERMS,
    FittedClassifier,
    FittedCox,
    FittedModel,
    FittedOrdinal,
    FittedRegressor,
    InteractionTerm,
    ModelTerm,
)
from veilsum.plan import Float64Array
from veilsum.sql.expressions import NULL

MAX_EXPONENT = 200.0  # so that a rate times an exposure or a baseline hazard stays finite
_CHUNK_ROWS = 2**13


def flatten_predictor(model: FittedModel) -> Float64Array:
    """Return the parameters with which `compute_linear_scores` gives the scores of `model`."""
    terms = model.terms
    all_terms: list[ModelTerm | InteractionTerm] = [*terms, *model.interactions]
    parts: list[Any] = [
        np.transpose([term.bounds or (0, 1) for term in terms]),
        [term.imputed for term in terms],
    ]
    if len(terms) <= MAX_IMPUTATION_TERMS:
        parts.append([term.imputation or (0,) * len(terms) for term in terms])
    parts.append(np.transpose([model.intercepts, *(term.coefficients for term in all_terms)]))
    return np.concatenate([np.ravel(part) for part in parts], dtype=np.float64)


def compute_scores(model: FittedModel, feature_matrix: Float64Array) -> Float64Array:
    """Return the linear predictors, shaped (rows, scores).

    `feature_matrix` starts with a column for each feature of `model`, with its values or category indices.
    """
    layout = _build_layout(model)
    predictor = flatten_predictor(model)
    scores = np.empty((len(feature_matrix), len(model.intercepts)))
    for start in range(0, len(scores), _CHUNK_ROWS):
        rows = slice(start, start + _CHUNK_ROWS)
        scores[rows] = compute_linear_scores(layout, feature_matrix[rows].T, predictor).T
    return scores


def compute_predictions(model: FittedModel, feature_matrix: Float64Array) -> Float64Array:
    """Return each row's class probabilities, predicted value, rate for each unit of exposure, or relative hazard."""
    scores = compute_scores(model, feature_matrix)
    if isinstance(model, FittedClassifier):
        return compute_class_probabilities(scores)
    if isinstance(model, FittedOrdinal):
        cumulative = (1 + np.tanh((np.array(model.thresholds) - scores) / 2)) / 2
        probabilities: Float64Array = np.diff(cumulative, axis=1, prepend=0, append=1)
        return probabilities
    if isinstance(model, FittedRegressor):
        return np.clip(scores[:, 0], *model.bounds)
    return np.exp(np.minimum(scores[:, 0], MAX_EXPONENT))


def compute_survival(
    model: FittedCox, relative_hazards: Float64Array, strata: Float64Array, times: Float64Array
) -> Float64Array:
    """Return the probability of surviving each of `times`, shaped (rows, times). It is NaN in the null stratum."""
    baselines = [np.interp(times, model.times, baseline) for baseline in model.baselines]
    baselines.append(np.full(len(times), np.nan))
    survival: Float64Array = np.exp(-relative_hazards[:, None] * np.array(baselines)[strata.astype(np.intp)])
    return survival


def compute_class_probabilities(scores: Float64Array) -> Float64Array:
    """Return the softmax of each row of `scores`. A single score is the log-odds of the second of two classes."""
    if scores.shape[1] == 1:
        scores = np.pad(scores, ((0, 0), (1, 0)))
    exponentials = np.exp(scores - scores.max(axis=1, keepdims=True))
    probabilities: Float64Array = exponentials / exponentials.sum(axis=1, keepdims=True)
    return probabilities


def _build_layout(model: FittedModel) -> TermLayout:
    """Return the layout of the model's terms. Its features have no expressions, because they are already evaluated."""
    features: list[Feature] = []
    for _, group in itertools.groupby(model.terms, key=lambda term: term.feature):
        first, *others = group
        if first.bounds is None:
            features.append(Grouping(NULL.value, tuple(range(len(others)))))
        else:
            features.append(NumericFeature(NULL.value, *first.bounds))
    return TermLayout(tuple(features), tuple(interaction.factors for interaction in model.interactions))
