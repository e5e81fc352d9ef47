"""Estimates with confidence intervals, and the interval and p-value methods that the analyses share.

Intervals use the noise that an aggregate actually carries. When sites add shares of the noise, that is more than
the plan requires.

A ratio m of noisy counts has a Fieller interval, so variances are given as polynomials in m. With no noise, the
interval of a proportion is Wilson's (1927).

The null distribution of a test statistic allows for both sampling error and noise.
Laplace noise is normal noise whose variance is drawn from a gamma distribution. Given the variances, a whitened sum
of squares is approximately a scaled χ² variable (Satterthwaite 1946), so its tail is a mixture of χ² tails.
"""

import functools
import math
from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import Annotated, Any, NamedTuple, Self

import msgspec
import numpy as np
from numpy.polynomial import Polynomial
from numpy.typing import NDArray
lazy from scipy import optimize, special

from veilsum.noise import Laplace
from veilsum.plan import Float64Array, Int64Array, NoisyAggregate

CONFIDENCE = 0.95
NORMAL_CRITICAL_VALUE = 1.959963984540054

# The candidate means at which `estimate_bounded_mean` evaluates the noise quantile. It interpolates between them.
_KNOTS = np.linspace(0, 1, 17)

FiniteFloat = Annotated[float, msgspec.Meta(ge=-1e300, le=1e300)]


class Estimate(NamedTuple):
    """A point estimate with its confidence interval. Ledgers store it as an array of these four fields."""

    value: FiniteFloat
    low: FiniteFloat
    high: FiniteFloat
    mostly_noise: bool = False


class EstimateArray(NamedTuple):
    """The fields of `Estimate` as arrays of one shape, usually with one element for each group.

    `mostly_rounding` selects the marked estimates whose main error is rounding to the grid, if any can be.
    """

    value: Float64Array | Int64Array
    low: Float64Array | Int64Array
    high: Float64Array | Int64Array
    mostly_noise: NDArray[np.bool_]
    mostly_rounding: NDArray[np.bool_] | None = None

    def map_arrays(self, function: Callable[[Any], Any]) -> EstimateArray:
        """Return the result of applying `function` to each array."""
        mostly_rounding = None if self.mostly_rounding is None else function(self.mostly_rounding)
        return EstimateArray._make((*map(function, self[:4]), mostly_rounding))

    def mark_rounding(self, is_rounding_dominated: NDArray[np.bool_]) -> EstimateArray:
        """Return these estimates, with those in `is_rounding_dominated` marked too."""
        return self._replace(
            mostly_noise=self.mostly_noise | is_rounding_dominated, mostly_rounding=is_rounding_dominated
        )

    def has_rounding_marks(self) -> bool:
        """Return whether rounding dominates any estimate."""
        return self.mostly_rounding is not None and bool(self.mostly_rounding.any())

    def select_column(self, column_index: int) -> EstimateArray:
        """Return one column of two-dimensional estimates."""
        return self.map_arrays(lambda array: array[:, column_index])

    def to_estimates(self) -> tuple[Estimate, ...]:
        """Return the elements in C order.

        A value may have been moved to keep it feasible, so each interval is extended to contain its value.
        """
        elements = zip(*(array.ravel().tolist() for array in self[:4]), strict=True)
        return tuple(
            Estimate(value, min(low, value), max(high, value), mostly_noise)
            for value, low, high, mostly_noise in elements
        )


def compute_half_width(aggregate: NoisyAggregate, weights: Float64Array) -> float:
    """Return a 95% bound on |Σ weightsᵢ · noiseᵢ|, where each noiseᵢ is that of one element of `aggregate`.

    The bound includes half a grid step for each element, because the noise is discrete. That matters when one
    step is one person.
    """
    magnitudes = np.abs(weights[weights != 0])
    max_magnitude = magnitudes.max()
    relative_weights = tuple(np.round(magnitudes / max_magnitude, 9))
    quantile = _compute_noise_quantile(relative_weights, _get_gamma_shape(aggregate))
    return float(quantile * max_magnitude * _get_noise_scale(aggregate) + 0.5 * magnitudes.sum())


def compute_normal_critical_value(confidence: float) -> float:
    """Return the half-width of an interval at the level `confidence`, in standard deviations of a normal error."""
    return NORMAL_CRITICAL_VALUE if confidence == CONFIDENCE else NormalDist().inv_cdf((1 + confidence) / 2)


def compute_critical_value[T: (float, Float64Array)](kurtosis: T, confidence: float = CONFIDENCE) -> T:
    """Return the half-width of an interval, in standard deviations, for errors with this excess `kurtosis`.

    This is the Cornish–Fisher expansion. For one Laplace draw at 95% it is 2% too large.
    """
    z = compute_normal_critical_value(confidence)
    return z + (z**3 - 3 * z) / 24 * kurtosis


def compute_fieller_interval(
    numerator: Float64Array,
    denominator: Float64Array,
    variance_coefficients: Sequence[Float64Array | float],
    critical_value: Float64Array | float,
) -> tuple[Float64Array, Float64Array]:
    """Return the confidence limits of a non-negative ratio (Fieller 1954).

    The interval contains each r ≥ 0 for which numerator − r·denominator is within `critical_value` standard
    deviations of zero. The upper limit is infinite if `denominator` is not distinguishable from zero.

    Args:
        numerator: The estimated numerators.
        denominator: The estimated denominators.
        variance_coefficients: (v₀, v₁, v₂), where numerator − r·denominator has the variance v₀ + v₁r + v₂r².
        critical_value: The half-width of the interval in standard deviations.
    """
    constant, linear, quadratic = (critical_value**2 * coefficient for coefficient in variance_coefficients)
    # The limits are the roots of a·r² − 2b·r + c.
    a = denominator**2 - quadratic
    b = numerator * denominator + linear / 2
    c = numerator**2 - constant
    root_term = b + np.sqrt(np.maximum(b**2 - a * c, 0))
    low = np.divide(c, root_term, out=np.zeros_like(root_term), where=(c > 0) & (root_term > 0))
    high = np.divide(root_term, a, out=np.full_like(root_term, np.inf), where=a > 0)
    return low, high


def estimate_bounded_mean(
    aggregate: NoisyAggregate, cells: Float64Array, support: Float64Array
) -> tuple[Float64Array, Float64Array, Float64Array]:
    """Return the estimate and confidence limits of the mean of `support`, weighted by each row of the true cells.

    The interval covers noise only. It contains each m for which Σ (supportᵢ − m)·cellsᵢ is within the exact 95%
    quantile of its noise, which is tighter for Laplace noise than a bound from the variance. It is valid however
    small the total of the cells is, and widens to [0, 1] as that total vanishes.

    Args:
        aggregate: The aggregate whose noise each cell carries.
        cells: Noisy weights in grid steps, with a row for each group.
        support: The value that each column of `cells` stands for, evenly spaced from 1 down to 0.
    """
    # Clipping either sum at zero can only shrink the tested difference at the true mean.
    value_sum = np.maximum(cells @ support, 0)
    complement_sum = np.maximum(cells @ (1 - support), 0)
    knot_quantiles = _compute_knot_quantiles(tuple(support), _get_gamma_shape(aggregate))
    noise_bounds = knot_quantiles * _get_noise_scale(aggregate) + 0.5
    low = _solve_lower_limit(value_sum, complement_sum, noise_bounds)
    high = 1 - _solve_lower_limit(complement_sum, value_sum, noise_bounds)
    prior_weight = compute_prior_weight(aggregate, value_sum + complement_sum)
    mean = (value_sum + prior_weight) / (value_sum + complement_sum + 2 * prior_weight)
    return np.clip(mean, low, high), low, high


def compute_prior_weight(aggregate: NoisyAggregate, total_weight: Float64Array) -> Float64Array:
    """Return a pseudo-count that shrinks a noise-dominated estimate to the midpoint and decays as 1/total_weight."""
    return aggregate.variance / (total_weight + math.sqrt(aggregate.variance) + 1e-9) + 1e-9


def _solve_lower_limit(
    value_sum: Float64Array, complement_sum: Float64Array, noise_bounds: Float64Array
) -> Float64Array:
    """Return the smallest m with value_sum − m·(value_sum + complement_sum) ≤ bound(m).

    `noise_bounds` holds bound(m) at each knot. The bound is convex, so its interpolant is the maximum of its chords.
    """
    chord_slopes = np.diff(noise_bounds) / np.diff(_KNOTS)
    excess_at_zero = value_sum[:, None] - (noise_bounds[:-1] - chord_slopes * _KNOTS[:-1])
    decline_rate = (value_sum + complement_sum)[:, None] + chord_slopes
    crossings = np.divide(
        excess_at_zero, decline_rate, out=np.ones_like(decline_rate), where=decline_rate > 0
    )
    limit: Float64Array = np.where(value_sum <= noise_bounds[0], 0.0, np.clip(crossings.min(axis=1), 0, 1))
    return limit


def _get_gamma_shape(aggregate: NoisyAggregate) -> float | None:
    """Return the shape of the two gamma variables whose difference is an element's noise, or None if it is Gaussian."""
    return aggregate.draw_count / aggregate.share_count if isinstance(aggregate.noise, Laplace) else None


def _get_noise_scale(aggregate: NoisyAggregate) -> float:
    """Return the scale parameter of Laplace noise, or the standard deviation of Gaussian noise."""
    if isinstance(aggregate.noise, Laplace):
        return float(aggregate.noise.scale)
    return math.sqrt(aggregate.variance)


@functools.lru_cache(maxsize=64)
def _compute_knot_quantiles(support: tuple[float, ...], gamma_shape: float | None) -> Float64Array:
    """Return the noise quantile for the weights `support` − m at each knot m. It is symmetric about m = 1/2."""
    lower_half = [
        _compute_noise_quantile(tuple(point - knot for point in support), gamma_shape)
        for knot in _KNOTS[: len(_KNOTS) // 2 + 1]
    ]
    return np.array(lower_half + lower_half[-2::-1])


@functools.lru_cache(maxsize=1024)
def _compute_noise_quantile(weights: tuple[float, ...], gamma_shape: float | None) -> float:
    """Return the 95% quantile of |Σ weightsᵢ · Zᵢ|, for independent noise variables Zᵢ of unit scale.

    For a difference of gammas, this applies Newton's method to the inverted characteristic function.
    """
    norm = math.hypot(*weights)
    if gamma_shape is None:
        return NORMAL_CRITICAL_VALUE * norm
    stddev = norm * math.sqrt(2 * gamma_shape)
    # At this spacing, the midpoint rule errs by the mass beyond 23 standard deviations. Truncation errs by under 1e-6.
    midpoints = np.arange(512) + 0.5
    frequencies = midpoints / 4
    log_terms = np.log1p(np.outer(frequencies, weights) ** 2 / stddev**2)
    characteristic = np.exp(-gamma_shape * log_terms.sum(axis=1))
    quantile = NORMAL_CRITICAL_VALUE
    for _ in range(4):
        residual = characteristic @ (np.sin(quantile * frequencies) / midpoints) - CONFIDENCE * math.pi / 2
        quantile -= float(residual / (characteristic @ np.cos(quantile * frequencies) / 4))
    return quantile * stddev


RATIO_VARIABLE = Polynomial([0, 1])
BERNOULLI_VARIANCE = RATIO_VARIABLE * (1 - RATIO_VARIABLE)

# A normal variable needs this multiple of a Laplace draw's variance to have the same 95% bound. Sums need less.
LAPLACE_VARIANCE_INFLATION = 1.17


class NoisyCounts(NamedTuple):
    """A table of noisy row counts.

    Attributes:
        cells: The counts, in rows.
        variance: The noise variance of each count, inflated if the noise is Laplace.
        cluster_size: The most rows that one privacy unit has. They may be perfectly correlated, which multiplies
            the sampling variance by at most this number.
        confidence: The level of the confidence intervals.
    """

    cells: Float64Array
    variance: float
    cluster_size: int
    confidence: float = CONFIDENCE

    @classmethod
    def from_aggregate(cls, aggregate: NoisyAggregate, steps_per_row: int, cluster_size: int) -> Self:
        """Convert `aggregate` from grid steps to rows."""
        inflation = LAPLACE_VARIANCE_INFLATION if isinstance(aggregate.noise, Laplace) else 1
        variance = aggregate.variance / steps_per_row**2 * inflation
        return cls(aggregate.values / steps_per_row, variance + 1e-12, cluster_size)

    @property
    def row_count(self) -> float:
        """The total of the cells, or 1 if that is larger."""
        return max(float(self.cells.sum()), 1)

    def estimate_mean(self, values: Float64Array, row_variance: Polynomial = BERNOULLI_VARIANCE) -> Estimate:
        """Estimate the mean of the rows, where the rows of each cell have the corresponding element of `values`.

        The values lie in [0, 1]. `row_variance` is the variance of one row if the mean is m.
        """
        return self.estimate_ratio(values, np.ones(1), row_variance * self.row_count)

    def estimate_ratio(
        self,
        numerator_weights: Float64Array,
        denominator_weights: Float64Array,
        sampling_variance: Polynomial,
        max_ratio: float = 1,
    ) -> Estimate:
        """Estimate the ratio of two weighted sums of the cells. See `solve_ratio` for the last two parameters."""
        numerator_weights, denominator_weights, _ = np.broadcast_arrays(
            numerator_weights, denominator_weights, self.cells
        )
        numerator = float(np.sum(numerator_weights * self.cells))
        denominator = float(np.sum(denominator_weights * self.cells))
        squared_weights = build_noise_polynomial(numerator_weights, denominator_weights)
        return self.solve_ratio(numerator, denominator, squared_weights, sampling_variance, max_ratio)

    def solve_ratio(
        self,
        numerator: float,
        denominator: float,
        squared_weights: Polynomial,
        sampling_variance: Polynomial,
        max_ratio: float = 1,
    ) -> Estimate:
        """Estimate the ratio m of two statistics of the cells.

        Args:
            numerator: The noisy numerator.
            denominator: The noisy denominator.
            squared_weights: The sum of the squared weights of the cells in numerator − m·denominator.
            sampling_variance: The variance of numerator − m·denominator if the rows are independent.
            max_ratio: The largest feasible ratio. The smallest is 0.
        """
        if denominator <= 0:
            return Estimate(max_ratio / 2, 0, max_ratio, mostly_noise=True)
        ratio = min(max(numerator / denominator, 0), max_ratio)
        noise_variance = squared_weights * self.variance
        variance = noise_variance + sampling_variance * self.cluster_size
        coefficients = np.pad(variance.coef, (0, 3))[:3].tolist()
        limits = compute_fieller_interval(
            np.array(denominator * ratio),
            np.array(denominator),
            coefficients,
            compute_normal_critical_value(self.confidence),
        )
        low, high = map(float, limits)
        if math.isinf(high):
            return Estimate(ratio, 0, max_ratio, mostly_noise=True)
        noise_limit = denominator * max(ratio, 0.5) / 2
        mostly_noise = NORMAL_CRITICAL_VALUE**2 * noise_variance(ratio) > noise_limit**2
        return Estimate(
            ratio, max(min(low, high, ratio), 0), min(max(high, ratio), max_ratio), bool(mostly_noise)
        )


def build_noise_polynomial(numerator_weights: Float64Array, denominator_weights: Float64Array) -> Polynomial:
    """Return Σ (numerator_weightsᵢ − m·denominator_weightsᵢ)² as a polynomial in m."""
    return Polynomial(
        [
            np.sum(numerator_weights**2),
            -2 * np.sum(numerator_weights * denominator_weights),
            np.sum(denominator_weights**2),
        ]
    )


def transform_estimate(estimate: Estimate, scale: float, shift: float = 0, power: float = 1) -> Estimate:
    """Apply x ↦ shift + scale·x^power to `estimate` and its confidence limits."""
    value, *limits = (shift + scale * x**power for x in (estimate.value, estimate.low, estimate.high))
    return Estimate(value, min(limits), max(limits), estimate.mostly_noise)


def estimate_variance_bound(
    counts: NoisyCounts, value_weights: Float64Array, square_weights: Float64Array
) -> Polynomial:
    """Return a conservative estimate of the variance of a value in [0, 1], as a constant polynomial.

    Weighting the cells of `counts` by `value_weights` gives the sum of the value, and by `square_weights` the sum
    of its square.
    """
    mean = np.clip(np.sum(counts.cells * value_weights) / counts.row_count, 0, 1)
    mean_square = (np.sum(counts.cells * square_weights) + math.sqrt(3 * counts.variance)) / counts.row_count
    return Polynomial([np.clip(mean_square - mean**2, 0, 0.25)])


# The mixture is a quadrature over the gamma's quantiles at these normal scores.
_NORMAL_SCORES = np.linspace(-6, 12, 73)
_QUADRATURE_WEIGHTS = np.exp(-(_NORMAL_SCORES**2) / 2) / np.exp(-(_NORMAL_SCORES**2) / 2).sum()


class HypothesisTestOutcome(msgspec.Struct, frozen=True):
    """The outcome of a hypothesis test, as a ledger stores it."""

    statistic: FiniteFloat
    df: Annotated[float, msgspec.Meta(ge=0)]
    p_value: Annotated[float, msgspec.Meta(ge=0, le=1)]
    mostly_noise: bool  # The noise variance exceeds the sampling variance.


UNTESTABLE = HypothesisTestOutcome(statistic=0.0, df=0.0, p_value=1.0, mostly_noise=True)


class NullDistribution(NamedTuple):
    """The distribution of a sum of `df` squared errors, each with unit variance.

    Attributes:
        df: The degrees of freedom.
        leverages: For each noisy cell, the amount that its noise contributes to the mean of the sum.
        kurtosis: The excess kurtosis of one cell's noise.
        denominator_df: The degrees of freedom of the estimated variance, as in Student's t distribution.
    """

    df: int
    leverages: Float64Array
    kurtosis: float
    denominator_df: float = math.inf

    def evaluate_statistic(self, statistic: float) -> HypothesisTestOutcome:
        """Return the outcome of a test whose sum of squares is `statistic`."""
        mostly_noise = bool(self.leverages.sum() > self.df / 2)
        return HypothesisTestOutcome(statistic, float(self.df), self.compute_p_value(statistic), mostly_noise)

    def compute_p_value(self, statistic: float) -> float:
        """Return the probability that the sum of squares exceeds `statistic`."""
        means, dfs, weights = self._build_mixture()
        if math.isinf(self.denominator_df):
            tails = special.chdtrc(dfs, statistic * dfs / means)
        else:
            tails = special.fdtrc(dfs, self.denominator_df, statistic / means)
        return min(float(weights @ tails), 1.0)

    def compute_critical_statistic(self) -> float:
        """Return the statistic whose p-value is 5%."""
        root = optimize.brentq(lambda z: self.compute_p_value(z * z) - 1 + CONFIDENCE, 1, 1e3, xtol=1e-9)
        return float(root) ** 2

    def _build_mixture(self) -> tuple[Float64Array, Float64Array, Float64Array]:
        """Return the mean, degrees of freedom and weight of each scaled χ² component.

        One gamma distribution, with the same first two moments, replaces the gammas of all the cells.
        """
        noise_mean = self.leverages.sum()
        noise_variance = self.kurtosis / 3 * (self.leverages**2).sum()
        if noise_variance < 1e-12:
            return np.full(1, float(self.df)), np.full(1, float(self.df)), np.ones(1)
        gamma_shape = float(noise_mean**2 / noise_variance)
        noise_multipliers = _compute_gamma_quantiles(gamma_shape)
        means = np.maximum(self.df + noise_mean * (noise_multipliers - 1), 1e-12)
        # Unequal variances among the squares reduce the effective degrees of freedom.
        heterogeneity = (1 - 1 / self.df) * noise_variance * noise_multipliers**2 / (1 + 1 / gamma_shape)
        return means, means**2 / (means**2 / self.df + heterogeneity), _QUADRATURE_WEIGHTS


@functools.lru_cache(maxsize=4)
def _compute_gamma_quantiles(shape: float) -> Float64Array:
    """Return the quantiles at `_NORMAL_SCORES` of the gamma distribution with this `shape` and mean 1."""
    quantiles: Float64Array = special.gammainccinv(shape, special.ndtr(-_NORMAL_SCORES)) / shape
    return quantiles
