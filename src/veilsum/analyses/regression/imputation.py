"""Estimate the regression of each feature on the others, with which a row's null features are imputed.

A feature's mean would leave its correlation with the others in the residual, and so bias their coefficients. Its
conditional mean does not (Gourieroux and Monfort 1981), provided that whether it is missing depends at most on the
other features. The error of the estimated regression is added to the coefficients' covariance.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from veilsum.aggregates.features import NumericFeature
from veilsum.aggregates.regression import Statistic
from veilsum.analyses.regression.design_matrix import ModelDesign
from veilsum.analyses.regression.schedule import StepSchedule
from veilsum.analyses.regression.standardization import FeatureStatistics
from veilsum.analyses.regression.whitening import Whitening, estimate_row_norm, measure_gram
from veilsum.config.fitted_model import MAX_IMPUTATION_TERMS
from veilsum.plan import Float64Array

PRIOR_MOMENT_ERROR = 0.15  # of a correlation that is estimated from rows with imputed means
_MIN_RIDGE = 1e-4


class TermMoments(NamedTuple):
    """The means and covariance of the standardized terms, and the variance of the error in a correlation."""

    means: Float64Array
    covariance: Float64Array
    error_variance: float


class _FeatureRegression(NamedTuple):
    """The regression of the standardized terms at `indices` on those at `predictors`."""

    feature_index: int
    indices: NDArray[np.intp]
    predictors: NDArray[np.intp]
    predictor_precision: Float64Array
    residual_covariance: Float64Array
    null_fraction: float


class Imputation(NamedTuple):
    """An imputation, as in `Transform`, and the regressions from which it was built."""

    parameters: Float64Array
    regressions: list[_FeatureRegression]
    feature_count: int
    error_variance: float

    def compute_residual_variances(self, coefficients: Float64Array) -> Float64Array:
        """Return the variance that imputing each feature leaves in a score, given the standardized `coefficients`."""
        variances = np.zeros(self.feature_count)
        for regression in self.regressions:
            own = coefficients[regression.indices]
            variances[regression.feature_index] = max(own @ regression.residual_covariance @ own, 0)
        return variances

    def compute_coefficient_covariance(self, coefficients: Float64Array) -> Float64Array:
        """Return the covariance that the imputation's error adds to the intercept and the standardized `coefficients`.

        If a fraction m of a feature with the coefficient β is imputed, an error δ in its regression moves the other
        coefficients by −m·β·δ. The fraction is raised for the extrapolation from complete to incomplete rows.
        """
        covariance = np.zeros((len(coefficients) + 1,) * 2)
        residual_variances = self.compute_residual_variances(coefficients)
        for regression in self.regressions:
            fraction = regression.null_fraction
            variance = fraction**2 / (1 - fraction) * residual_variances[regression.feature_index]
            covariance[0, 0] += variance
            covariance[np.ix_(*[regression.predictors + 1] * 2)] += variance * regression.predictor_precision
        return covariance * self.error_variance


def is_imputed_by_regression(design: ModelDesign) -> bool:
    """Return whether the model's null features are imputed from its other features, and not with their means."""
    return design.layout.base_count <= MAX_IMPUTATION_TERMS


def estimate_moments(design: ModelDesign, statistics: FeatureStatistics, whitening: Whitening) -> TermMoments:
    """Return the moments that `whitening` implies, once the shrinkage by imputed means is undone."""
    observed_fractions = np.ones(len(whitening.centers))
    features = np.array(design.term_features)
    observed_fractions[: len(features)] = np.maximum(1 - statistics.null_fractions[features], 0.3)
    divisors = np.outer(observed_fractions, observed_fractions)
    same_feature = np.nonzero(features[:, None] == features)
    divisors[same_feature] = np.sqrt(divisors[same_feature])
    return TermMoments(np.zeros(len(divisors)), whitening.covariance / divisors, PRIOR_MOMENT_ERROR**2)


def measure_complete_moments(
    schedule: StepSchedule, statistics: FeatureStatistics, whitening: Whitening, prior: TermMoments
) -> TermMoments:
    """Measure the moments of the rows that have no null feature, and shrink them towards `prior`."""
    row_count = statistics.row_count
    typical_bound = estimate_row_norm(whitening.second_moments, schedule.aggregate.norm) ** 2
    max_fraction = 0.04 + 0.3 * min(statistics.null_fractions.max(), 0.4)
    fraction = schedule.choose_matrix_fraction(0.2 * math.sqrt(row_count) / typical_bound, max_fraction)
    noise_ratio = schedule.predict_matrix_noise(fraction) * typical_bound / math.sqrt(row_count)
    limit = typical_bound * min(max(0.5 / noise_ratio, 2), 30)
    gram = measure_gram(schedule, whitening, limit, row_count, fraction, Statistic.COMPLETE_GRAM)

    unwhitener = np.linalg.inv(whitening.matrix)
    projection = whitening.basis @ whitening.basis.T
    sums = unwhitener @ gram.values @ unwhitener
    complete_fraction = min(max(sums[0, 0], gram.stderr, 1 / row_count), 1)
    means = projection @ sums[0, 1:] / complete_fraction
    covariance = projection @ sums[1:, 1:] @ projection / complete_fraction - np.outer(means, means)
    error_variance = 1.3 * (gram.stderr / complete_fraction) ** 2 + 1 / (complete_fraction * row_count)
    weight = prior.error_variance / (prior.error_variance + error_variance)
    return TermMoments(
        means=weight * means,
        covariance=prior.covariance + weight * (covariance - prior.covariance),
        error_variance=weight * error_variance,
    )


def build_imputation(
    design: ModelDesign, statistics: FeatureStatistics, whitening: Whitening, moments: TermMoments
) -> Imputation:
    """Regress each main effect's terms on those of the others. Null categories and products are not predictors."""
    layout = design.layout
    blocks = {
        index: np.arange(block.start, block.stop - (not isinstance(layout.features[index], NumericFeature)))
        for index, block in enumerate(layout.blocks)
        if index in design.main_features
    }
    if not blocks:
        return Imputation(whitening.imputation, [], len(layout.features), 0)
    all_indices = np.concatenate(list(blocks.values()))
    scales = whitening.scales
    means = whitening.centers.copy()
    means[all_indices] += moments.means[all_indices] / scales[all_indices]
    covariance = np.zeros_like(moments.covariance)
    eigenvalues, eigenvectors = np.linalg.eigh(moments.covariance[np.ix_(all_indices, all_indices)])
    covariance[np.ix_(all_indices, all_indices)] = (eigenvectors * np.abs(eigenvalues)) @ eigenvectors.T
    ridge = _MIN_RIDGE * max(np.abs(eigenvalues).max() / 10, 1) + moments.error_variance

    matrix = np.zeros((layout.base_count,) * 2)
    regressions = []
    error_variance = moments.error_variance
    has_matrix = is_imputed_by_regression(design)
    for index, indices in blocks.items():
        if not has_matrix and not statistics.null_fractions[index]:
            continue
        # Without a matrix, the omitted regression is itself the error.
        predictors = np.setdiff1d(all_indices, indices)
        precision = np.eye(len(predictors))
        residual_covariance = covariance[np.ix_(indices, indices)]
        if has_matrix:
            precision = np.linalg.inv(covariance[np.ix_(predictors, predictors)] + ridge * precision)
            slopes = covariance[np.ix_(indices, predictors)] @ precision
            residual_covariance -= slopes @ covariance[np.ix_(predictors, indices)]
            matrix[np.ix_(indices, predictors)] = slopes * scales[predictors] / scales[indices, None]
            projection = whitening.basis[predictors] @ whitening.basis[predictors].T
            precision = projection @ precision @ projection
        null_fraction = float(statistics.null_fractions[index])
        regressions.append(
            _FeatureRegression(index, indices, predictors, precision, residual_covariance, null_fraction)
        )
    parameters = np.append(means[: layout.base_count], matrix if has_matrix else [])
    return Imputation(parameters, regressions, len(layout.features), error_variance)
