"""Sums over rows of smooth functions of their score, from a noisy histogram of the scores.

Each bin has two cells, which give its count and its mean score. A function is replaced in each bin by a line, whose
slope and height match it one standard deviation to either side of that mean. Its sum is then a linear function of the
cells, so its noise is known. The error of the line vanishes as the bins become narrow.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
lazy from scipy import optimize

from veilsum.analyses.base import Label
from veilsum.analyses.metrics.steps import CalibrationBin, RocPoint
from veilsum.inference.equations import CellNoise, EstimatingEquation
from veilsum.inference.intervals import Estimate, compute_normal_critical_value
from veilsum.inference.ranks import build_concordance_equation, fit_histogram
from veilsum.plan import Float64Array

MAX_CALIBRATION_BINS = 10
SLOPE_RANGE = (-10.0, 10.0)

_MIN_MARKED_WIDTH = 0.1
_MIN_ROC_POINTS = 24
_MAX_ROC_POINTS = 200

# Maps scores, shaped (bins,), to values shaped (outcomes, bins).
type ScoreFunction = Callable[[Float64Array], Float64Array]


class ScoreSum(NamedTuple):
    """A noisy sum over rows, with its variance due to sampling and to noise."""

    total: float
    sampling_variance: float
    noise_variance: float


class Dichotomy(NamedTuple):
    """A binary outcome whose risk a model predicts.

    Attributes:
        label: The class that it refers to, if any.
        weights: For negative and for positive rows, the weight of a row of each outcome of the histogram.
        predict_risks: Maps scores to predicted risks. It is increasing.
    """

    label: Label | None
    weights: Float64Array
    predict_risks: Callable[[Float64Array], Float64Array]

    def compute_squared_errors(self, scores: Float64Array) -> Float64Array:
        risks = self.predict_risks(scores)
        errors: Float64Array = self.weights.T @ np.stack([risks**2, (1 - risks) ** 2])
        return errors


@dataclass(frozen=True)
class ScoreBins:
    """A noisy histogram of scores by outcome.

    Attributes:
        edges: The edges of the bins.
        cells: The rows, shaped (outcomes, bins, 2). The last axis has the weights of the lower and the upper edge.
        noise: The noise in each cell.
        cluster_size: The most rows that one person has.
        confidence: The level of the confidence intervals.
    """

    edges: Float64Array
    cells: Float64Array
    noise: CellNoise
    cluster_size: int
    confidence: float

    @cached_property
    def counts(self) -> Float64Array:
        """The nearest non-negative counts, shaped (outcomes, bins), for variances and nuisance parameters."""
        return np.array([fit_histogram(row) for row in self.cells.sum(axis=2)])

    @cached_property
    def nodes(self) -> Float64Array:
        """Each bin's mean score, minus and plus the standard deviation of an exponential density with that mean."""
        positions = _estimate_positions(self.cells.sum(axis=0), self.noise.variance * len(self.cells))
        widths = np.diff(self.edges)
        stddevs = widths * positions * (1 - positions) * 2 / math.sqrt(3) + 1e-6
        nodes: Float64Array = self.edges[:-1] + widths * positions + np.array([[-1], [1]]) * stddevs
        return nodes

    def linearize(self, function: ScoreFunction) -> Float64Array:
        """Return the weight of each cell in the sum of `function` over the rows."""
        lower, upper = self.nodes
        lower_values = function(lower)
        slopes = (function(upper) - lower_values) / (upper - lower)
        return np.stack(
            [lower_values + slopes * (edges - lower) for edges in (self.edges[:-1], self.edges[1:])], 2
        )

    def sum_function(self, function: ScoreFunction) -> ScoreSum:
        """Return the sum over the rows of `function`, whose mean must be about 0."""
        weights = self.linearize(function)
        noise_variance = self.noise.variance * float(np.sum(weights**2))
        return ScoreSum(float(np.sum(weights * self.cells)), self._sum_squares(function), noise_variance)

    def estimate_mean(self, function: ScoreFunction, row_weights: Float64Array, low: float = 0) -> Estimate:
        """Estimate the sum of `function`, divided by that of `row_weights`. The quotient is from `low` to 1.

        If `low` is 0, the sampling variance is taken to be proportional to the mean, as it is for a rare outcome.
        """
        weights = self.linearize(function)
        denominator_weights = np.broadcast_to(row_weights[:, None, None], weights.shape)
        equation = self._build_ratio_equation(weights, denominator_weights)._replace(low=low)
        mean = equation.compute_point_estimate()
        # One more row at the extreme keeps the variance positive if the outcome is too rare to have occurred.
        variance = self._sum_squares(lambda scores: function(scores) - mean * row_weights[:, None]) + 1
        coefficients = (
            (variance, 0, 0) if low else (0, variance / (mean + 1 / max(equation.denominator, 1)), 0)
        )
        return self._solve_equation(equation._replace(sampling_variance=coefficients))

    def estimate_proportion(self, successes: Float64Array, row_weights: Float64Array) -> Estimate:
        """Estimate a weighted proportion. Both arguments have the weight of a row of each outcome and bin."""
        numerator_weights, denominator_weights = (
            np.broadcast_to(weights[..., None], self.cells.shape) for weights in (successes, row_weights)
        )
        variance = self.cluster_size * float(np.sum(self.counts * row_weights**2))
        equation = self._build_ratio_equation(numerator_weights, denominator_weights)
        return self._solve_equation(equation._replace(sampling_variance=(0, variance, -variance)))

    def estimate_concordance(self, pair_weights: Float64Array) -> Estimate:
        """Estimate the probability that, in a pair weighted by its two outcomes, the first has the higher score."""
        equation = build_concordance_equation(self.cells, pair_weights, self.noise, self.cluster_size)
        return self._solve_equation(equation)

    def list_calibration_bins(self, dichotomy: Dichotomy) -> Iterator[CalibrationBin]:
        """Merge adjacent bins until their counts are well above the noise, and yield the observed risk of each."""
        negatives, positives = dichotomy.weights
        bin_sizes = self.counts.sum(axis=0)
        mean_risks = dichotomy.predict_risks(self.nodes).mean(axis=0)
        risk_edges = np.concatenate([[0], dichotomy.predict_risks(self.edges[1:-1]), [1]]).tolist()
        noise_stddev = math.sqrt(self.noise.variance * self.cells.size) + 1e-9
        for indices in merge_bins(bin_sizes, bin_sizes.sum() / (6 * noise_stddev)):
            is_merged = np.isin(np.arange(len(bin_sizes)), indices)
            observed = self.estimate_proportion(
                np.outer(positives, is_merged), np.outer(negatives + positives, is_merged)
            )
            predicted = float(np.average(mean_risks[indices], weights=bin_sizes[indices] + 1e-9))
            limits = risk_edges[indices[0]], risk_edges[indices[-1] + 1]
            yield CalibrationBin(dichotomy.label, *limits, *observed[:3], predicted)

    def list_roc_points(self, dichotomy: Dichotomy) -> Iterator[RocPoint]:
        """Yield the ROC curve from (0, 0) to (1, 1). Few bins are subdivided, with a linear density in each."""
        bin_count = len(self.edges) - 1
        fractions = np.linspace(0, 1, math.ceil(_MIN_ROC_POINTS / bin_count), endpoint=False)
        rates = []
        for outcome_weights in dichotomy.weights:
            cells = np.tensordot(outcome_weights, self.cells, 1)
            positions = _estimate_positions(
                cells, self.noise.variance * float(outcome_weights @ outcome_weights)
            )
            skews = 6 * np.clip(positions - 0.5, -1 / 6, 1 / 6)[:, None]
            counts = fit_histogram(cells.sum(axis=1))[:, None] + 1e-12
            lower_rows = np.cumsum(counts)[:, None] + counts * (
                fractions - 1 + skews * (fractions**2 - fractions)
            )
            rates.append(np.append(np.clip(1 - lower_rows.ravel() / counts.sum(), 0, 1), 0))
        scores = self.edges[:-1, None] + np.diff(self.edges)[:, None] * fractions
        points = np.column_stack([np.append(dichotomy.predict_risks(scores.ravel()), 1), *rates])
        points[0] = 0, 1, 1
        indices = np.unique(np.linspace(0, len(points) - 1, _MAX_ROC_POINTS).round().astype(int))
        return (RocPoint(dichotomy.label, *point) for point in points[indices[::-1]].tolist())

    def _solve_equation(self, equation: EstimatingEquation) -> Estimate:
        """Return the estimate of a metric from 0 to 1. A narrow interval is not marked as mostly noise."""
        value, low, high, mostly_noise = equation.estimate(self.confidence)
        return Estimate(value, low, high, mostly_noise and high - low > _MIN_MARKED_WIDTH)

    def _sum_squares(self, function: ScoreFunction) -> float:
        squares = sum(float(np.sum(self.counts * function(scores) ** 2)) for scores in self.nodes)
        return self.cluster_size * squares / 2

    def _build_ratio_equation(
        self, numerator_weights: Float64Array, denominator_weights: Float64Array
    ) -> EstimatingEquation:
        return EstimatingEquation(
            float(np.sum(numerator_weights * self.cells)),
            float(np.sum(denominator_weights * self.cells)),
            (0, 0, 0),
            numerator_weights,
            denominator_weights,
            self.noise,
            high=1.0,
        )


def merge_bins(sizes: Float64Array, noise_limited_count: float) -> list[list[int]]:
    """Return runs of adjacent bins with about equal totals of `sizes`, at most `noise_limited_count` of them."""
    group_count = int(min(max(noise_limited_count, 3), MAX_CALIBRATION_BINS))
    midpoints = (np.cumsum(sizes + 1e-9) - sizes / 2) / (sizes.sum() + 1e-6)
    groups = np.minimum((midpoints * group_count).astype(int), group_count - 1)
    runs = [np.flatnonzero(groups == group).tolist() for group in np.unique(groups)]
    return [run for run in runs if sizes[run].sum() >= 0.5] or [list(range(len(sizes)))]


def estimate_slope(compute_score: Callable[[float], ScoreSum], confidence: float) -> Estimate:
    """Return the root of a score that decreases with the calibration slope, and the slopes that its test accepts."""
    critical_value = compute_normal_critical_value(confidence)

    def compute_z(slope: float) -> float:
        score = compute_score(slope)
        return score.total / math.sqrt(score.sampling_variance + score.noise_variance + 1e-9)

    def solve_outwards(start: float, target: float) -> float:
        """Return the nearest slope to `start` at which z reaches `target`, or else the end of the range."""
        direction = 1 if compute_z(start) > target else -1
        for distance in 0.25 * 2.0 ** np.arange(8):
            end = float(np.clip(start + direction * distance, *SLOPE_RANGE))
            if direction * (compute_z(end) - target) <= 0:
                return float(optimize.brentq(lambda slope: compute_z(slope) - target, start, end, xtol=1e-5))
        return end

    value = solve_outwards(1, 0)
    if value in SLOPE_RANGE:  # The rows are separable, or the noise hides them.
        low, high = SLOPE_RANGE
        if abs(compute_z(1)) > critical_value:
            limit = solve_outwards(1, math.copysign(critical_value, value))
            low, high = sorted((limit, value))
        return Estimate(min(max(1.0, low), high), low, high, mostly_noise=True)
    low, high = (solve_outwards(value, target) for target in (critical_value, -critical_value))
    score = compute_score(value)
    mostly_noise = score.noise_variance > score.sampling_variance and high - low > 1
    return Estimate(value, min(low, value), max(high, value), mostly_noise)


def _estimate_positions(cells: Float64Array, noise_variance: float) -> Float64Array:
    """Return the mean position from 0 to 1 in each bin of `cells`, shrunk to the middle where noise hides it."""
    lower_weights, upper_weights = np.maximum(cells, 0).T
    counts = lower_weights + upper_weights
    prior_weight = 4 * noise_variance / (counts + math.sqrt(noise_variance) + 1e-9) + 1e-9
    positions: Float64Array = (upper_weights + prior_weight / 2) / (counts + prior_weight)
    return positions
