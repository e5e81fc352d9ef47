"""Estimate the row count, and a center and scale for each term, from noisy marginals.

Declared bounds are often many times wider than the data. Each numeric feature therefore has a posterior over a grid of
candidate distributions, which range from filling the bounds to covering a tiny part of them. Each step measures the
feature in a window chosen from the posterior, and Bayes' rule updates the posterior. With little noise this converges
quickly however loose the bounds are; with much noise it falls back on the prior.

The candidates only determine a center and a scale. A poor fit costs accuracy, never privacy or consistency.

Numeric features are in unit coordinates throughout: 0 is the lower bound and 1 is the upper bound.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np

from veilsum.aggregates.features import Feature, NumericFeature
from veilsum.aggregates.regression import RegressionStep, Statistic, StepParameters
from veilsum.analyses.regression.schedule import Measurement, StepSchedule, average_measurements
from veilsum.config.fitted_model import NoisyCount
from veilsum.plan import Float64Array

# A candidate is a discrete distribution with these masses. They are finer at the top, to resolve a rare upper tail.
POINT_MASSES = np.array([0.05, 0.1, 0.15, 0.2, 0.2, 0.15, 0.08, 0.04, 0.02, 0.01])
QUARTILE_INDICES = (2, 5)  # The points nearest to the lower and upper quartiles.
_QUANTILE_LEVELS = np.cumsum(POINT_MASSES) - POINT_MASSES / 2
_NORMAL_QUANTILES = np.array([NormalDist().inv_cdf(level) for level in _QUANTILE_LEVELS])

CANDIDATE_ERROR = 0.03  # No candidate is exact, so this standard deviation is added to that of the noise.
CONCENTRATION_THRESHOLD = 0.9  # For the second statistic, which is 1 if every row is at the window's center.
PRIOR_STRENGTH = 6  # A feature's prior has the weight of this many other features' posteriors.
MAX_PROPORTION_STDERR = 0.025  # Marginals that are this precise are not measured again.


class FeatureStatistics(NamedTuple):
    """The estimates from the standardization stage.

    Attributes:
        row_count: The noisy row count, at least 1.
        raw_row_count: That count as measured.
        class_counts: The noisy count of each class.
        class_count_variance: The variance of the noise in each.
        class_proportions: Each class's proportion of the rows.
        proportion_stderr: The standard error of a category's proportion of the rows.
        means: For each of the marginal features, its mean, or its declared categories' proportions of the non-nulls.
        stddevs: For each, its standard deviation, which only a number has.
        extents: For each, its `FeaturePosterior.extent`, likewise.
        null_fractions: For each, the fraction of rows in which it is null, or 0 if noise could explain that.
    """

    row_count: float
    raw_row_count: NoisyCount
    class_counts: Float64Array
    class_count_variance: float
    class_proportions: Float64Array
    proportion_stderr: float
    means: list[Float64Array]
    stddevs: Float64Array
    extents: Float64Array
    null_fractions: Float64Array


class CandidateDistributions(NamedTuple):
    """The candidate distributions of one numeric feature. Each array has a row for each candidate."""

    points: Float64Array  # One column for each of POINT_MASSES.
    prior: Float64Array
    means: Float64Array
    stddevs: Float64Array


class FeatureObservation(NamedTuple):
    """The two statistics that one step of `Statistic.MARGINALS` measures for one numeric feature."""

    noisy_sums: Float64Array
    expected_means: Float64Array  # Per row, shaped (2, candidates).


class FeaturePosterior(NamedTuple):
    """The posterior probability of each candidate distribution of one numeric feature."""

    candidates: CandidateDistributions
    probabilities: Float64Array
    observations: tuple[FeatureObservation, ...] = ()

    @property
    def mean(self) -> float:
        """The posterior mean of the feature."""
        return float(self.probabilities @ self.candidates.means)

    @property
    def stddev(self) -> float:
        """The feature's standard deviation about `mean`, which includes the uncertainty of `mean`."""
        deviations = np.hypot(self.candidates.stddevs, self.candidates.means - self.mean)
        return float(self.probabilities @ deviations) + 1e-9

    @property
    def extent(self) -> float:
        """The distance from the mean at which one row in two hundred lies, in standard deviations."""
        candidates = self.candidates
        distances = np.abs(candidates.points[:, [0, -1]] - candidates.means[:, None]).max(axis=1)
        return float(self.probabilities @ (distances / (candidates.stddevs + 1e-12)))

    def choose_window(self) -> tuple[float, float]:
        """Return the center and half-width at which the next step is most informative."""
        if len(self.observations) == 2:
            concentration = self.probabilities @ self.observations[-1].expected_means[1]
            if concentration > CONCENTRATION_THRESHOLD:
                # Measure the interquartile range once, to distinguish tiny values from zeros with a rare tail.
                lower, upper = (self._compute_median_point(index) for index in QUARTILE_INDICES)
                return (lower + upper) / 2, 0.6 * abs(upper - lower) + 1e-9
        return self.mean, 0.8 * self.stddev

    def add_observation(self, noisy_sums: Float64Array) -> Self:
        """Record `noisy_sums`, which were measured in the window from `choose_window`."""
        center, half_width = self.choose_window()
        offsets = (self.candidates.points - center) / half_width
        # `Statistic.MARGINALS` maps an offset u to the point (2u, 1 − u²) / (1 + u²) on the unit circle.
        kernel = 2 / (1 + offsets * offsets)
        expected_means = np.stack([(offsets * kernel) @ POINT_MASSES, kernel @ POINT_MASSES - 1])
        return self._replace(
            observations=(*self.observations, FeatureObservation(noisy_sums, expected_means))
        )

    def compute_likelihood(self, row_count: float, noise_variance: float) -> Float64Array:
        """Return each candidate's relative likelihood, given `row_count` non-null rows and each sum's variance."""
        errors = [
            observation.expected_means - observation.noisy_sums[:, None] / row_count
            for observation in self.observations
        ]
        squared_errors = np.sum(np.square(errors), axis=(0, 1))
        variance = noise_variance / row_count**2 + CANDIDATE_ERROR**2
        likelihood: Float64Array = np.exp((squared_errors.min() - squared_errors) / (2 * variance))
        return likelihood

    def _compute_median_point(self, point_index: int) -> float:
        points = self.candidates.points[:, point_index]
        return float(np.quantile(points, 0.5, weights=self.probabilities, method="inverted_cdf"))


class MarginalCounts(NamedTuple):
    """The mean of some steps' noisy marginals, in units of rows."""

    feature_blocks: list[Float64Array]  # The last element of each block is the feature's null count.
    class_counts: Float64Array
    stderr: float  # Of an element of `feature_blocks`.
    class_stderr: float
    raw_row_count: float
    row_count_stderr: float

    @property
    def row_count(self) -> float:
        return max(self.raw_row_count, self.row_count_stderr, 1)

    def estimate_null_count(self, feature_index: int) -> float:
        """Return the null count, or 0 if noise could explain it, because most columns have no nulls."""
        null_count = float(self.feature_blocks[feature_index][-1])
        return null_count if null_count > 2.5 * self.stderr + 0.5 else 0.0

    def estimate_non_null_count(self, feature_index: int) -> float:
        return max(self.row_count - self.estimate_null_count(feature_index), self.row_count_stderr, 1)


# The posterior of each numeric feature, by its index among all features.
type _Posteriors = dict[int, FeaturePosterior]


def estimate_feature_statistics(schedule: StepSchedule, max_step_count: int) -> FeatureStatistics:
    """Measure the marginals, adapting each numeric feature's window after every step, until they are precise enough."""
    aggregate = schedule.aggregate
    features = aggregate.marginal_features
    posteriors = _build_priors(features)
    totals: list[Measurement] = []
    while True:
        windows = [
            posteriors[index].choose_window() if index in posteriors else (0, 1)
            for index in range(len(features))
        ]
        totals.append(schedule.measure(StepParameters(Statistic.MARGINALS, windows=np.transpose(windows))))
        counts = _average_counts(aggregate, totals)
        posteriors = _update_posteriors(posteriors, _average_counts(aggregate, totals[-1:]), counts)
        is_precise = counts.stderr < MAX_PROPORTION_STDERR * counts.row_count and all(
            _is_window_adequate(windows[index], posterior) for index, posterior in posteriors.items()
        )
        if is_precise or len(totals) >= max_step_count:
            moments = {
                index: (posterior.mean, posterior.stddev, posterior.extent)
                for index, posterior in posteriors.items()
            }
            return build_statistics(counts, moments)


def _is_window_adequate(window: tuple[float, float], posterior: FeaturePosterior) -> bool:
    """Return whether the feature was measured near enough to its center and scale to determine both."""
    center, half_width = window
    return abs(posterior.mean - center) < 1.2 * posterior.stddev and 0.5 < half_width / posterior.stddev < 2


def _build_priors(features: Sequence[Feature]) -> _Posteriors:
    get_candidates = cache(_build_candidates)
    priors = {}
    for index, feature in enumerate(features):
        if isinstance(feature, NumericFeature):
            zero_position = -feature.low / (feature.high - feature.low)
            candidates = get_candidates(min(max(zero_position, 0), 1))
            priors[index] = FeaturePosterior(candidates, candidates.prior)
    return priors


def _build_candidates(zero_position: float) -> CandidateDistributions:
    """Return the candidates for a feature whose value 0, or the bound nearest to it, is at `zero_position`."""
    normal_points, normal_prior = _build_normal_candidates()
    offsets, anchored_prior = _build_zero_anchored_candidates()
    if 0 < zero_position < 1:
        anchored_points = zero_position + offsets
    else:
        anchored_points = np.abs(zero_position - np.abs(offsets).clip(max=1))
    points = np.clip(np.vstack([normal_points, anchored_points]), 0, 1)
    prior = np.concatenate([normal_prior / normal_prior.sum(), anchored_prior / anchored_prior.sum()]) / 2
    means = points @ POINT_MASSES
    stddevs = np.sqrt((points - means[:, None]) ** 2 @ POINT_MASSES)
    return CandidateDistributions(points, prior, means, stddevs)


@cache
def _build_normal_candidates() -> tuple[Float64Array, Float64Array]:
    """Return the points and prior weights of normal distributions on a grid of means and standard deviations."""
    points = []
    priors = []
    for stddev in 0.4 * 2 ** -np.arange(0, 7.5, 0.5):
        means = np.linspace(0, 1, round(2 / stddev) + 3)[1:-1]
        mean_prior = 0.3 + np.sin(np.pi * means) ** 2
        points.append(means[:, None] + stddev * _NORMAL_QUANTILES)
        priors.append(mean_prior / mean_prior.sum() * _compute_stddev_prior(np.array(stddev)))
    return np.vstack(points), np.concatenate(priors)


@cache
def _build_zero_anchored_candidates() -> tuple[Float64Array, Float64Array]:
    """Return the offsets from zero and prior weights of quantities such as income, on a grid of scales."""
    log_normal = [np.exp(sigma * _NORMAL_QUANTILES) for sigma in (0.12, 0.2, 0.3, 0.45, 0.65, 0.9, 1.3)]
    zero_inflated = [
        np.maximum(_QUANTILE_LEVELS - zero_fraction, 0) ** 0.5
        for zero_fraction in (0.5, 0.7, 0.85, 0.93, 0.97, 0.99)
    ]
    negative_or_signed = [_NORMAL_QUANTILES + mean for mean in (-8, -4, -2, -1, 0, 1)]
    magnitudes = 2 ** -np.arange(-1, 20, 0.25)
    magnitude_prior = _compute_stddev_prior(magnitudes / 4)
    offsets = []
    priors = []
    for family, weight in ((log_normal, 1.0), (zero_inflated, 0.25), (negative_or_signed, 0.2)):
        for quantiles in family:
            offsets.append(np.outer(magnitudes, quantiles / np.abs(quantiles).max()))
            priors.append(weight * magnitude_prior)
    return np.vstack(offsets), np.concatenate(priors)


def _compute_stddev_prior(stddevs: Float64Array) -> Float64Array:
    """Return heavy-tailed prior weights that peak at a standard deviation of one eighth of the range."""
    return 1 / (1 + (np.log2(stddevs * 8) / 1.5) ** 2) ** 1.5


def _average_counts(aggregate: RegressionStep, totals: Sequence[Measurement]) -> MarginalCounts:
    """Average `totals`, and estimate the row count by inverse-variance weighting of the class and category counts."""
    feature_scale, class_scale = aggregate.marginal_scales
    mean = average_measurements(totals)
    counts = mean.values / feature_scale
    stderr = mean.stddev / feature_scale
    *feature_blocks, class_block, _ = np.split(counts, np.cumsum(aggregate.marginal_sizes))
    class_weight = class_scale / feature_scale
    weighted_histograms = [
        (block, 1.0)
        for block, feature in zip(feature_blocks, aggregate.marginal_features, strict=True)
        if not isinstance(feature, NumericFeature)
    ]
    weighted_histograms.append((class_block, class_weight))
    precision = sum(weight**2 / len(block) for block, weight in weighted_histograms)
    row_count = sum(block.mean() * weight for block, weight in weighted_histograms) / precision
    row_count_stderr = stderr / precision**0.5
    return MarginalCounts(
        feature_blocks=feature_blocks,
        class_counts=class_block / class_weight,
        stderr=stderr,
        class_stderr=stderr / class_weight,
        raw_row_count=float(row_count),
        row_count_stderr=row_count_stderr,
    )


def _update_posteriors(
    posteriors: _Posteriors, latest_counts: MarginalCounts, mean_counts: MarginalCounts
) -> _Posteriors:
    """Condition `posteriors` on one more step.

    One study's bounds tend to be loose in the same way, so each feature's prior includes the other features'
    posteriors.
    """
    if not posteriors:
        return {}
    observed = {
        index: posterior.add_observation(latest_counts.feature_blocks[index][:2])
        for index, posterior in posteriors.items()
    }
    noise_variance = latest_counts.stderr**2 + mean_counts.row_count_stderr**2 / 2
    likelihoods = np.array(
        [
            posterior.compute_likelihood(mean_counts.estimate_non_null_count(index), noise_variance)
            for index, posterior in observed.items()
        ]
    )
    priors = PRIOR_STRENGTH * np.array([posterior.candidates.prior for posterior in observed.values()])
    probabilities = np.zeros_like(priors)
    for _ in range(4):
        other_features = np.maximum(probabilities.sum(axis=0) - probabilities, 0)
        probabilities = (priors + other_features) * likelihoods
        probabilities /= probabilities.sum(axis=1, keepdims=True)
    return {
        index: posterior._replace(probabilities=row)
        for (index, posterior), row in zip(observed.items(), probabilities, strict=True)
    }


def build_statistics(
    counts: MarginalCounts, moments: Mapping[int, tuple[float, float, float]]
) -> FeatureStatistics:
    """Return the statistics, given the mean, standard deviation and extent of each numeric feature by its index."""
    row_count = counts.row_count
    indices = range(len(counts.feature_blocks))
    means = [
        np.array([moments[index][0]])
        if index in moments
        else _smooth_proportions(block[:-1] / row_count, counts.stderr / row_count)
        for index, block in enumerate(counts.feature_blocks)
    ]
    return FeatureStatistics(
        row_count=row_count,
        raw_row_count=NoisyCount(counts.raw_row_count, counts.row_count_stderr**2),
        class_counts=counts.class_counts,
        class_count_variance=counts.class_stderr**2,
        class_proportions=_smooth_proportions(
            counts.class_counts / row_count, counts.row_count_stderr / row_count
        ),
        proportion_stderr=counts.stderr / row_count,
        means=means,
        stddevs=np.array([moments[index][1] if index in moments else np.nan for index in indices]),
        extents=np.array([moments[index][2] if index in moments else np.nan for index in indices]),
        null_fractions=np.array(
            [min(counts.estimate_null_count(index) / row_count, 0.99) for index in indices]
        ),
    )


def _smooth_proportions(noisy_proportions: Float64Array, stderr: float) -> Float64Array:
    """Return positive proportions that sum to 1, shrunk towards the uniform distribution as `stderr` grows."""
    smoothed = np.maximum(noisy_proportions, 0) + 4 * stderr**2 + stderr / 4 + 1e-6
    proportions: Float64Array = smoothed / smoothed.sum()
    return proportions
