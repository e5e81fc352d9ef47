"""Estimates, intervals and tests from estimating equations that are linear in their parameter.

A parameter θ is defined by a score, numerator − θ·denominator, whose mean is zero at the true θ. Both terms are
statistics of noisy cells. The interval contains each θ whose score is within its critical value (Fieller 1954). No
step divides by a noisy count, so the interval stays valid when the noise is as large as the counts, and then becomes
unbounded.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from veilsum.inference.intervals import (
    UNTESTABLE,
    Estimate,
    HypothesisTestOutcome,
    NullDistribution,
    compute_critical_value,
    compute_fieller_interval,
)
from veilsum.noise import Laplace
from veilsum.plan import Float64Array, NoisyAggregate

MAX_RATIO = 1e9  # A ledger stores finite numbers, so this stands for an unbounded ratio.

_TOLERANCE = 1e-12
_SEARCH_POINTS = 81
_SEARCH_ROUNDS = 4

type Quadratic = tuple[float, float, float]  # The coefficients of 1, θ and θ².


class CellNoise(NamedTuple):
    """The variance and excess kurtosis of the independent noise in each cell of a table."""

    variance: float
    kurtosis: float

    @classmethod
    def from_aggregate(cls, aggregate: NoisyAggregate, steps_per_row: float) -> CellNoise:
        """Return the noise in each element of `aggregate`, in rows. Laplace shares sum to a difference of gammas."""
        is_laplace = isinstance(aggregate.noise, Laplace)
        kurtosis = 3 * aggregate.share_count / aggregate.draw_count if is_laplace else 0.0
        return cls(aggregate.variance / steps_per_row**2, kurtosis)

    def sum_cells(self, cell_count: int) -> CellNoise:
        """Return the noise in a sum of `cell_count` cells."""
        return CellNoise(self.variance * cell_count, self.kurtosis / cell_count)


class EstimatingEquation(NamedTuple):
    """The score numerator − θ·denominator, for a parameter θ from `low` to `high`.

    Attributes:
        numerator: The noisy numerator.
        denominator: The noisy denominator, whose true value is positive.
        sampling_variance: The variance of the score due to sampling, if θ is the true value.
        numerator_gradient: The derivative of the numerator with respect to each noisy cell.
        denominator_gradient: The same for the denominator.
        noise: The noise in each cell.
        low: The smallest feasible θ.
        high: The largest feasible θ.
    """

    numerator: float
    denominator: float
    sampling_variance: Quadratic
    numerator_gradient: Float64Array
    denominator_gradient: Float64Array
    noise: CellNoise
    low: float = 0.0
    high: float = MAX_RATIO

    @property
    def noise_variance(self) -> Quadratic:
        """The variance of the score due to noise."""
        first, second = np.broadcast_arrays(self.numerator_gradient, self.denominator_gradient)
        variance = self.noise.variance
        return (
            variance * float(np.sum(first**2)),
            -2 * variance * float(np.sum(first * second)),
            variance * float(np.sum(second**2)),
        )

    def compute_point_estimate(self) -> float:
        """Return the feasible θ whose score is nearest to zero.

        If `high` is unbounded, a term that the noise hides is raised to half of the noise's standard deviation.
        """
        constant, _, quadratic = self.noise_variance
        numerator = self.numerator - self.low * self.denominator
        denominator = self.denominator
        if self.high == MAX_RATIO:
            numerator = max(numerator, math.sqrt(constant) / 2)
            denominator = max(denominator, math.sqrt(quadratic) / 2)
        if denominator <= _TOLERANCE:
            if self.high < MAX_RATIO:
                return (self.low + self.high) / 2
            return self.high if numerator > _TOLERANCE else 1.0
        return min(self.low + max(numerator, 0) / denominator, self.high)

    def estimate(self, confidence: float) -> Estimate:
        """Return θ with its interval. It is mostly noise if the noise more than doubles the interval's width."""
        value = self.compute_point_estimate()
        leverages = self.compute_leverages(value)
        critical_value = compute_critical_value(
            self.noise.kurtosis * float(leverages @ leverages), confidence
        )
        constant, linear, quadratic = np.add(self.sampling_variance, self.noise_variance)
        # The limits are solved for θ − low. Clipping a term to its feasible range only shrinks the true score.
        denominator = max(self.denominator, 0)
        numerator = max(self.numerator - self.low * self.denominator, 0)
        if self.high < MAX_RATIO:
            numerator = min(numerator, (self.high - self.low) * denominator)
        limits = compute_fieller_interval(
            np.array(numerator),
            np.array(denominator),
            (
                constant + linear * self.low + quadratic * self.low**2,
                linear + 2 * quadratic * self.low,
                quadratic,
            ),
            critical_value,
        )
        low, high = (min(self.low + float(limit), self.high) for limit in limits)
        mostly_noise = bool(leverages.sum() > 3 / 4)
        return Estimate(value, min(low, value), max(high, value), mostly_noise)

    def test_value(self, value: float, sampling_variance: float | None = None) -> HypothesisTestOutcome:
        """Test that θ is `value`. `sampling_variance` replaces the equation's own at that value."""
        equation = self
        if sampling_variance is not None:
            equation = self._replace(sampling_variance=(sampling_variance, 0, 0))
        variance = float(equation.compute_variance(np.array(value)))
        if variance <= 2 * _TOLERANCE:
            return UNTESTABLE
        statistic = (self.numerator - value * self.denominator) ** 2 / variance
        distribution = NullDistribution(1, equation.compute_leverages(value), self.noise.kurtosis)
        return distribution.evaluate_statistic(statistic)

    def compute_variance(self, values: Float64Array) -> Float64Array:
        """Return the total variance of the score at each of `values`, which is positive."""
        sampling_variance, noise_variance = (
            np.maximum(constant + values * (linear + values * quadratic), 0)
            for constant, linear, quadratic in (self.sampling_variance, self.noise_variance)
        )
        variance: Float64Array = sampling_variance + noise_variance + _TOLERANCE
        return variance

    def compute_leverages(self, value: float) -> Float64Array:
        """Return the fraction of the score's variance at `value` that is due to each cell's noise."""
        gradient = (self.numerator_gradient - value * self.denominator_gradient).ravel()
        return self.noise.variance * gradient**2 / self.compute_variance(np.array(value))


def to_unbounded_ratio(ratio: Estimate) -> Estimate:
    """Return the stored `ratio` with infinity in place of `MAX_RATIO`."""
    value, low, high = (math.inf if number >= MAX_RATIO else number for number in ratio[:3])
    return Estimate(value, low, high, ratio.mostly_noise)


def build_proportion_equation(
    successes: float, failures: float, noise: CellNoise, cluster_size: int
) -> EstimatingEquation:
    """Return the equation of a proportion. With no noise, its interval is Wilson's (1927)."""
    size = cluster_size * max(successes + failures, 0)
    return EstimatingEquation(
        successes, successes + failures, (0, size, -size), np.array([1.0, 0.0]), np.ones(2), noise, high=1.0
    )


def run_homogeneity_test(equations: Sequence[EstimatingEquation]) -> HypothesisTestOutcome:
    """Test whether independent `equations`, with the same range and noise, have a common solution.

    The statistic is the smallest sum of squared standardized scores at any θ (Hansen, Heaton and Yaron 1996).
    """
    if len(equations) < 2:
        return UNTESTABLE
    low = equations[0].low
    high = equations[0].high
    numerators, denominators = np.array([equation[:2] for equation in equations]).T
    sampling_coefficients = np.array([equation.sampling_variance for equation in equations]).T
    noise_coefficients = np.array([equation.noise_variance for equation in equations]).T

    def to_values(positions: Float64Array) -> Float64Array:
        return np.exp(20 * positions - 10) if high == MAX_RATIO else low + (high - low) * positions

    positions = np.linspace(0, 1, _SEARCH_POINTS)
    for _ in range(_SEARCH_ROUNDS):
        values = to_values(positions)
        powers = np.vander(values, 3, increasing=True)
        variances = np.maximum(powers @ sampling_coefficients, 0) + powers @ noise_coefficients + _TOLERANCE
        statistics = np.sum((numerators - values[:, None] * denominators) ** 2 / variances, axis=1)
        best = int(np.argmin(statistics))
        start, end = positions[np.clip([best - 1, best + 1], 0, _SEARCH_POINTS - 1)].tolist()
        positions = np.linspace(start, end, _SEARCH_POINTS)
    df = len(equations) - 1
    leverages = np.concatenate([equation.compute_leverages(values[best]) for equation in equations])
    distribution = NullDistribution(df, leverages * df / len(equations), equations[0].noise.kurtosis)
    return distribution.evaluate_statistic(float(statistics[best]))
