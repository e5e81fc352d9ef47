"""The metrics of linear and Poisson models.

The first step is a coarse histogram from which the errors get a clipping bound, so that loose declared bounds cost
little. In `JointMoments`, the first variable is the error and the second is the target's deviation from a center.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Polynomial

from veilsum.aggregates.evaluation import RATE_WEIGHTS, RateHistogram
from veilsum.analyses.metrics.score_bins import ScoreBins, ScoreSum, estimate_slope, merge_bins
from veilsum.analyses.metrics.steps import (
    CalibrationBin,
    StepSequence,
    StoredEvaluation,
    choose_bin_count,
    choose_edges,
    get_used_bins,
    pad_edges,
)
from veilsum.config.fitted_model import FittedPoisson, FittedRegressor
from veilsum.inference.equations import CellNoise, EstimatingEquation
from veilsum.inference.intervals import (
    RATIO_VARIABLE,
    Estimate,
    NoisyCounts,
    estimate_variance_bound,
    transform_estimate,
)
from veilsum.inference.ranks import fit_histogram
from veilsum.plan import Float64Array

ERROR_BIN_COUNT = 24  # Each bin of the errors is half as wide as the next.
MIN_R2 = -10.0
MAX_RATE_RATIO = 1000.0

_MAX_LOG_RATE = 100.0

# `JointMoments` is a 3 × 3 table of the Bernstein bases of two variables. These weights on its columns give the sum
# of the second variable and of its square. The same weights on its rows give those of the first variable.
SECOND_VALUE_WEIGHTS = np.array([0, 0.5, 1])
SECOND_SQUARE_WEIGHTS = np.array([0, 0, 1.0])
FIRST_VALUE_WEIGHTS = SECOND_VALUE_WEIGHTS[:, None]
FIRST_SQUARE_WEIGHTS = SECOND_SQUARE_WEIGHTS[:, None]


class _ClipBounds(NamedTuple):
    """The clipping bounds of the errors and the deviations, and the rows beyond them that noise could hide."""

    error: float
    deviation: float
    undetected_row_count: float

    def describe(self) -> str:
        return f"Errors are clipped to ±{self.error:.3g}."


class _RateBins(NamedTuple):
    """The sums of a `RateHistogram`, in counts of the target.

    Attributes:
        errors: The observed minus the expected count in each bin.
        error_noise: The noise in each of those.
        squared_errors: The sum of squared errors in each bin, which is not negative.
        expected: The expected counts, as a histogram of the scores with one outcome.
    """

    errors: Float64Array
    error_noise: CellNoise
    squared_errors: Float64Array
    expected: ScoreBins

    def estimate_ratio(self, indices: list[int]) -> Estimate:
        """Estimate observed over expected counts in the bins at `indices`, with a variance proportional to it."""
        expected = self.expected
        total = float(expected.cells[0, indices].sum())
        observed = total + float(self.errors[indices].sum())
        scale = math.sqrt(expected.noise.variance / (self.error_noise.variance + 1e-300) * 2)
        # The dispersion is at least that of a Poisson distribution with the expected mean.
        variance = max(float(self.squared_errors[indices].sum()), total, 0) * expected.cluster_size
        equation = EstimatingEquation(
            observed,
            total,
            (0, variance * min(max(total, 0) / max(observed, 1), 1), 0),
            np.array([1, scale]),
            np.array([0, scale]),
            self.error_noise.sum_cells(len(indices)),
            high=MAX_RATE_RATIO,
        )
        estimate = equation.estimate(expected.confidence)
        return estimate if total > 0 else estimate._replace(value=1.0, low=0.0, high=MAX_RATE_RATIO)

    def list_calibration_bins(self) -> Iterator[CalibrationBin]:
        """Merge adjacent bins until their counts are well above the noise, and yield the observed rate of each."""
        (sizes,) = self.expected.counts
        edges, nodes = (
            np.exp(np.clip(scores, -_MAX_LOG_RATE, _MAX_LOG_RATE))
            for scores in (self.expected.edges, self.expected.nodes)
        )
        exposures = sizes * (1 / nodes).mean(axis=0)
        noise_stddev = math.sqrt(self.error_noise.variance * len(sizes)) + 1e-9
        for indices in merge_bins(sizes, sizes.sum() / (6 * noise_stddev)):
            rate = float(
                np.average(1 / (1 / nodes).mean(axis=0)[indices], weights=exposures[indices] + 1e-300)
            )
            observed = transform_estimate(self.estimate_ratio(indices), rate)
            yield CalibrationBin(
                None, float(edges[indices[0]]), float(edges[indices[-1] + 1]), *observed[:3], rate
            )

    def compute_slope_score(self, slope: float) -> ScoreSum:
        """Return the score of a Poisson regression on the log of the predicted rate, with a free intercept."""
        expected = self.expected
        (sizes,) = expected.counts + 1e-9
        means = expected.nodes.mean(axis=0)
        origin = np.average(means, weights=sizes)

        def compute_factors(scores: Float64Array) -> Float64Array:
            return np.exp(np.clip((slope - 1) * (scores - origin), -30, 30))

        weights = sizes * compute_factors(expected.nodes)
        ratio = max(sizes.sum() + self.errors.sum(), 1e-9) / weights.mean(axis=0).sum()
        # Errors are only known by bin, so the bin's mean score is the instrument for both terms.
        deviations = means - np.average(means, weights=weights.mean(axis=0))
        cell_weights = deviations[:, None] * expected.linearize(
            lambda scores: 1 - ratio * compute_factors(scores)[None]
        )
        return ScoreSum(
            float(deviations @ self.errors + np.sum(cell_weights * expected.cells)),
            expected.cluster_size
            * float(deviations**2 @ np.maximum(self.squared_errors, sizes * min(ratio, 1) / 2)),
            self.error_noise.variance * float(deviations @ deviations)
            + expected.noise.variance * float(np.sum(cell_weights**2)),
        )


def evaluate_regressor(model: FittedRegressor, steps: StepSequence) -> StoredEvaluation:
    """Run the steps of a linear model."""
    bounds = _estimate_clip_bounds(model, steps)
    return steps.build_answer(model.target, _measure_errors(model, steps, bounds), notes=[bounds.describe()])


def evaluate_poisson(model: FittedPoisson, centers: Float64Array, steps: StepSequence) -> StoredEvaluation:
    """Run the steps of a Poisson model, whose log rates are expected to be near `centers`."""
    bounds = _estimate_clip_bounds(model, steps)
    moments = steps.measure_joint_moments(model.centre, (bounds.error, bounds.deviation), "absolute")
    rates = _measure_rates(model, centers, steps, bounds)
    indices = list(range(len(rates.errors)))
    ratio = rates.estimate_ratio(indices)
    undetected_fraction = bounds.undetected_row_count * bounds.error / 2 / max(rates.expected.counts.sum(), 1)
    metrics = {
        "observed_over_expected": ratio._replace(high=min(ratio.high + undetected_fraction, MAX_RATE_RATIO)),
        "calibration_slope": estimate_slope(rates.compute_slope_score, steps.confidence),
        "mean_absolute_error": _widen_for_clipping(
            partial(_estimate_absolute_error, error_bound=bounds.error), moments, bounds.undetected_row_count
        ),
    }
    calibration = list(rates.list_calibration_bins())
    return steps.build_answer(model.target, metrics, calibration=calibration, notes=[bounds.describe()])


def _measure_rates(
    model: FittedPoisson, centers: Float64Array, steps: StepSequence, bounds: _ClipBounds
) -> _RateBins:
    (grid,), (masses,) = steps.locate_scores(centers)
    max_bin_count = steps.peek_aggregate(RateHistogram).bin_count
    signal = masses.sum() * max(model.centre, 0) / bounds.error
    bin_count = choose_bin_count(signal, steps.peek_stddev(), max_bin_count)
    rates = np.exp((grid[1:] + grid[:-1]) / 2 - centers[0])
    edges = choose_edges(grid, np.stack([masses[0], masses[0] * np.minimum(rates, 5)]), bin_count)
    prediction_bound = max(model.centre, 0) + bounds.deviation
    total = steps.run_next([bounds.error, prediction_bound], pad_edges(edges, max_bin_count))
    steps_per_count = np.divide(RATE_WEIGHTS, [bounds.error, bounds.error**2, prediction_bound]).tolist()
    sums = total.values.reshape(-1, 4)[get_used_bins(bin_count, max_bin_count)]
    expected_noise = CellNoise.from_aggregate(total, steps_per_count[2])
    # Noise in the squares is added rather than subtracted, since too small a variance costs more than too large a one.
    squared_errors = fit_histogram(sums[:, 1] + math.sqrt(total.variance) / 2) / steps_per_count[1]
    return _RateBins(
        sums[:, 0] / steps_per_count[0],
        CellNoise.from_aggregate(total, steps_per_count[0]),
        squared_errors,
        ScoreBins(
            edges,
            sums[None, :, 2:] / steps_per_count[2],
            expected_noise,
            steps.cluster_size,
            steps.confidence,
        ),
    )


def _measure_errors(model: FittedRegressor, steps: StepSequence, bounds: _ClipBounds) -> dict[str, Estimate]:
    limits = bounds.error, bounds.deviation
    moments = steps.measure_joint_moments(model.centre, limits)
    target_mean = model.centre + bounds.deviation * _estimate_target_shift(moments)
    squared_moments = steps.measure_joint_moments(target_mean, limits, "square")
    row_count = bounds.undetected_row_count
    return {
        "rmse": _widen_for_clipping(
            partial(_estimate_rmse, error_bound=bounds.error), squared_moments, row_count
        ),
        "r2": _widen_for_clipping(
            partial(_estimate_r2, bound_ratio=bounds.error / bounds.deviation), squared_moments, row_count
        ),
        "mean_error": _widen_for_clipping(
            partial(_estimate_mean_error, error_bound=bounds.error), moments, row_count / 2
        ),
    }


def _estimate_clip_bounds(model: FittedRegressor | FittedPoisson, steps: StepSequence) -> _ClipBounds:
    range_width = model.bounds[1] - model.bounds[0]
    upper_edges = range_width / 2.0 ** np.arange(ERROR_BIN_COUNT)[::-1]
    counts = steps.measure_counts([model.centre], upper_edges[:-1])
    stderr = math.sqrt(counts.variance)
    highest_bins = [_find_highest_bin(histogram, stderr) for histogram in counts.cells.reshape(2, -1)]
    clip_bounds = upper_edges[highest_bins] * (1.5 if stderr > 0.1 else 1)
    undetected_row_count = 2 * stderr if clip_bounds.min() < range_width else 0.0
    error_bound, deviation_bound = np.minimum(clip_bounds, range_width).tolist()
    return _ClipBounds(error_bound, deviation_bound, undetected_row_count)


def _find_highest_bin(histogram: Float64Array, stderr: float) -> int:
    """Return the index of the highest bin with rows. The threshold is lower next to the mode than far above it."""
    window_sums = np.convolve(histogram, np.ones(3), "same")
    if window_sums.max() < 7 * stderr + 0.5:
        return ERROR_BIN_COUNT - 1
    index = int(np.max(np.flatnonzero(histogram > 8 * stderr + 0.5), initial=window_sums.argmax()))
    while index + 1 < ERROR_BIN_COUNT and histogram[index + 1] > 1.5 * stderr + 0.5:
        index += 1
    return index


def _widen_for_clipping(
    estimate_metric: Callable[[NoisyCounts], Estimate], moments: NoisyCounts, undetected_row_count: float
) -> Estimate:
    """Widen a metric's interval for undetected rows in which either variable was clipped to half its value."""
    estimates = [estimate_metric(moments)]
    for corner in ((0, 2), (2, 0)):
        cells = moments.cells.copy()
        cells[corner] += undetected_row_count
        estimates.append(estimate_metric(moments._replace(cells=cells)))
    low = min(estimate.low for estimate in estimates)
    high = max(estimate.high for estimate in estimates)
    return estimates[0]._replace(low=low, high=high)


def _estimate_target_shift(moments: NoisyCounts) -> float:
    """Return the mean deviation of the target as a fraction of its clipping bound, shrunk for noise."""
    shift = float(np.sum(moments.cells * (2 * SECOND_VALUE_WEIGHTS - 1))) / moments.row_count
    noise_variance = 6 * moments.variance / moments.row_count**2
    shrinkage = max(1 - noise_variance / (shift**2 + 1e-30), 0)
    return min(max(shift * shrinkage, -1), 1)


def _estimate_upper_sum(moments: NoisyCounts, weights: Float64Array) -> float:
    """Return a conservative estimate of a weighted sum that cannot be negative."""
    return max(float(np.sum(moments.cells * weights)), 0) + math.sqrt(moments.variance)


def _estimate_mean_error(moments: NoisyCounts, error_bound: float) -> Estimate:
    variance = estimate_variance_bound(moments, FIRST_VALUE_WEIGHTS, FIRST_SQUARE_WEIGHTS)
    return transform_estimate(
        moments.estimate_mean(FIRST_VALUE_WEIGHTS, variance), 2 * error_bound, -error_bound
    )


def _estimate_absolute_error(moments: NoisyCounts, error_bound: float) -> Estimate:
    variance = estimate_variance_bound(moments, FIRST_VALUE_WEIGHTS, FIRST_SQUARE_WEIGHTS)
    return transform_estimate(moments.estimate_mean(FIRST_VALUE_WEIGHTS, variance), error_bound)


def _estimate_rmse(squared_moments: NoisyCounts, error_bound: float) -> Estimate:
    """Estimate the RMSE. Squared errors are skewed, so their variance is modeled as proportional to their mean."""
    sum_of_squares = _estimate_upper_sum(squared_moments, FIRST_VALUE_WEIGHTS)
    sum_of_fourth_powers = _estimate_upper_sum(squared_moments, FIRST_SQUARE_WEIGHTS)
    dispersion = sum_of_fourth_powers / sum_of_squares - sum_of_squares / squared_moments.row_count
    mean_square = squared_moments.estimate_mean(
        FIRST_VALUE_WEIGHTS, RATIO_VARIABLE * min(max(dispersion, 0), 1)
    )
    mean_square = mean_square._replace(mostly_noise=mean_square.high > 4 * mean_square.value)
    return transform_estimate(mean_square, error_bound, 0, 0.5)


def _estimate_r2(squared_moments: NoisyCounts, bound_ratio: float) -> Estimate:
    """Estimate R². `bound_ratio` is the errors' clipping bound divided by that of the deviations."""
    error_scale = float(bound_ratio) ** 2
    error_moment = _estimate_upper_sum(squared_moments, FIRST_SQUARE_WEIGHTS) * error_scale**2
    deviation_moment = _estimate_upper_sum(squared_moments, SECOND_SQUARE_WEIGHTS)
    cross_moment = np.sum(squared_moments.cells * FIRST_VALUE_WEIGHTS * SECOND_VALUE_WEIGHTS) * error_scale
    cross_moment = np.clip(cross_moment, 0, math.sqrt(error_moment * deviation_moment))
    sampling_variance = Polynomial([error_moment, -2 * cross_moment, deviation_moment])
    unexplained = squared_moments.estimate_ratio(
        FIRST_VALUE_WEIGHTS * error_scale, SECOND_VALUE_WEIGHTS, sampling_variance, 1 - MIN_R2
    )
    if unexplained.mostly_noise and unexplained.low < 1:
        # There is too little evidence to report a negative R².
        unexplained = unexplained._replace(value=min(unexplained.value, 1))
    return transform_estimate(unexplained, -1, 1)
