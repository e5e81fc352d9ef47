"""Counts, sums, means, variances and proportions from noisy cells.

Each estimate is restricted to its feasible range and has a 95% interval. Each row's value is rounded to a grid, by up
to half a step. Equal values have equal errors, so intervals allow for the worst case.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from veilsum.aggregates.grouped import BernsteinBlock, GroupedSums
from veilsum.inference.equations import CellNoise
from veilsum.inference.intervals import (
    NORMAL_CRITICAL_VALUE,
    EstimateArray,
    compute_critical_value,
    compute_fieller_interval,
    compute_half_width,
    compute_prior_weight,
    estimate_bounded_mean,
)
from veilsum.plan import Float64Array, NoisyAggregate
from veilsum.sql.expressions import ClippedTails, Expr


class ErrorModel(NamedTuple):
    """The errors that an interval allows for.

    Attributes:
        aggregate: The aggregate whose noise each cell carries.
        cluster_size: The most rows that one sampled privacy unit has. They may be perfectly correlated, which
            multiplies the sampling variance by this number. With 0, intervals cover noise only.
    """

    aggregate: NoisyAggregate
    cluster_size: int = 0

    def combine_cells(self, cells: Float64Array, weights: Float64Array) -> tuple[Float64Array, float]:
        """Return the weighted sum of each row of `cells`, and a 95% bound on its noise."""
        return cells @ weights, compute_half_width(self.aggregate, weights)

    def add_sampling_error(self, noise_margin: Float64Array | float, variance: Float64Array) -> Float64Array:
        """Add in quadrature the 95% sampling margin of a statistic that has `variance` for independent rows."""
        sampling_margin = NORMAL_CRITICAL_VALUE * np.sqrt(self.cluster_size * np.maximum(variance, 0))
        margin: Float64Array = np.hypot(noise_margin, sampling_margin)
        return margin

    def compute_count_margins(
        self, counts: Float64Array, noise_margin: Float64Array | float
    ) -> tuple[Float64Array, Float64Array]:
        """Return the distances from `counts` to their lower and upper confidence limits.

        The sample size is private, so it is treated as random too: counts are Poisson.
        """
        lower_margin = self.add_sampling_error(noise_margin, counts)
        upper_margin = self.add_sampling_error(noise_margin, counts + 4 * self.cluster_size)
        return lower_margin, upper_margin


class NoisyMoments:
    """The statistics of one value in each group, from the noisy cells of its `BernsteinBlock`.

    Internally, the value is scaled to run from 0 at the block's lower bound to 1 at its upper bound.
    """

    def __init__(
        self, errors: ErrorModel, block: BernsteinBlock, cells: Float64Array, bounds: tuple[float, float]
    ) -> None:
        """Take `cells` in grid steps, with a row for each group, and the `bounds` to which estimates are clipped."""
        self._errors = errors
        self._block = block
        self._bounds = bounds
        self._support = np.array([1, 0.5, 0] if block.has_squares else [1.0, 0])
        self._cells = cells[:, : len(self._support)]
        self._rounding_error = _get_rounding_error(block)
        self._range_width = block.max_contribution / block.scale_factor
        self._count_weights = np.full(len(self._support), 1 / block.max_contribution)

    def estimate_count(self, *, is_integer: bool) -> EstimateArray:
        """Estimate the number of non-null values. `is_integer` says that the true counts are integers."""
        return estimate_count(self._errors, self._cells, self._count_weights, is_integer=is_integer)

    def estimate_sum(self) -> EstimateArray:
        """Estimate the sum of the values."""
        low = self._block.low
        width = self._range_width
        support = self._support
        sum_weights = (low + width * support) * self._count_weights
        square_weights = (
            low**2 + 2 * low * width * support + width**2 * (support == 1)
        ) * self._count_weights
        sums, noise_margin = self._errors.combine_cells(self._cells, sum_weights)
        squares, squares_margin = self._errors.combine_cells(self._cells, square_weights)
        counts, count_margin = self._errors.combine_cells(self._cells, self._count_weights)
        rounding_margin = np.maximum(counts + count_margin, 0) * self._rounding_error * width
        estimates = estimate_sum(
            self._errors, sums, noise_margin, self._bounds, squares + squares_margin, rounding_margin
        )
        return estimates.mark_rounding(
            (counts > 0.5) & _is_rounding_dominated(sums, noise_margin, rounding_margin)
        )

    def estimate_mean(self) -> EstimateArray:
        """Estimate the mean of the values."""
        mean, low, high = estimate_bounded_mean(self._errors.aggregate, self._cells, self._support)
        mostly_noise = high - low > 1 / 4
        is_rounding_dominated = _is_rounding_dominated(
            self._block.low / self._range_width + mean, (high - low) / 2, self._rounding_error
        )
        if self._errors.cluster_size:
            _, _, max_variance = self._estimate_scaled_variance()
            sampling_variance = max_variance * self._compute_inverse_count()
            low = mean - self._errors.add_sampling_error(mean - low, sampling_variance)
            high = mean + self._errors.add_sampling_error(high - mean, sampling_variance)
        rounding_error = 0.5 / self._block.max_contribution
        mean, low, high = (
            np.clip(self._block.low + self._range_width * scaled, *self._bounds)
            for scaled in (mean, low - rounding_error, high + rounding_error)
        )
        return EstimateArray(mean, low, high, mostly_noise).mark_rounding(is_rounding_dominated)

    def widen_mean(self, means: EstimateArray, tails: ClippedTails | None) -> EstimateArray:
        """Extend the intervals of `means` over `tails`, all of whose rows may be in any one group."""
        return widen_for_tails(means, tails, np.maximum(self._cells @ self._count_weights, 1))

    def estimate_dispersion(self, *, is_sample: bool, is_stddev: bool) -> EstimateArray:
        """Estimate the variance, or its square root if `is_stddev`. With `is_sample`, divide by n − 1 instead of n."""
        variance, low, high = self._estimate_scaled_variance()
        mostly_noise = high - low > np.maximum(variance, 1e-6)
        # An interval below the floor of `mostly_noise` is only a few grid steps wide.
        is_rounding_dominated = (high - low > variance) & ~mostly_noise
        is_rounding_dominated &= self._rounding_error > 0
        if self._errors.cluster_size:
            # The fourth moment is not measured, but it is at most the variance times the largest squared deviation.
            mean, _, _ = estimate_bounded_mean(self._errors.aggregate, self._cells, self._support)
            sampling_variance = high * (np.maximum(mean, 1 - mean) ** 2 - low) * self._compute_inverse_count()
            low = variance - self._errors.add_sampling_error(variance - low, sampling_variance)
            high = variance + self._errors.add_sampling_error(high - variance, sampling_variance)
        counts, count_margin = self._errors.combine_cells(self._cells, self._count_weights)
        bessel_correction = 1 + is_sample / np.maximum(counts + count_margin - 1, 1)
        is_count_exact = count_margin < 0.5
        max_variance = (
            (self._bounds[1] - self._bounds[0]) ** 2 / 4 * (bessel_correction if is_count_exact else 1)
        )
        exponent = 0.5 if is_stddev else 1
        value, low, high = (
            np.clip(scaled * bessel_correction * self._range_width**2, 0, max_variance) ** exponent
            for scaled in (variance, low, high)
        )
        return EstimateArray(value, low, high, mostly_noise).mark_rounding(is_rounding_dominated)

    def _compute_inverse_count(self) -> Float64Array:
        """Return 1/n, inflated for a small n to approximate Student's t distribution."""
        degrees_of_freedom = np.maximum(self._cells @ self._count_weights - 1, 1)
        inverse_count: Float64Array = (1 + 4 / degrees_of_freedom) / degrees_of_freedom
        return inverse_count

    def _estimate_scaled_variance(self) -> tuple[Float64Array, Float64Array, Float64Array]:
        """Return the variance of the scaled value and its limits, which cover noise only.

        The limits use the delta method, with the smallest count that is consistent with the noise.
        """
        aggregate = self._errors.aggregate
        cells = np.maximum(self._cells, 0)
        cells += compute_prior_weight(aggregate, cells.sum(axis=1))[:, None]
        total_weight = cells.sum(axis=1)
        mean = (cells @ self._support / total_weight)[:, None]
        variance = np.clip(cells[:, 0] / total_weight - mean[:, 0] ** 2, 0, 0.25)
        gradient = (self._support == 1) - 2 * mean * self._support + mean**2 - variance[:, None]
        min_total_weight = np.maximum(total_weight - compute_half_width(aggregate, np.ones(3)), 1e-9)
        # One cell's quantile bounds that of any combination of cells with the same variance.
        noise_margin = (
            compute_half_width(aggregate, np.ones(1)) * np.linalg.norm(gradient, axis=1) / min_total_weight
        )
        margin = noise_margin + 2 / self._block.max_contribution
        return variance, np.maximum(variance - margin, 0), np.minimum(variance + margin, 0.25)


class NoisyCells(NamedTuple):
    """A table of noisy cells in units of rows.

    Attributes:
        values: The cells.
        aggregate: The aggregate whose noise each cell carries.
        steps_per_row: The number of grid steps in one unit of `values`.
        cluster_size: As in `ErrorModel`.
    """

    values: Float64Array
    aggregate: NoisyAggregate
    steps_per_row: float
    cluster_size: int

    @classmethod
    def from_aggregate(cls, aggregate: NoisyAggregate, sums: GroupedSums, cluster_size: int) -> Self:
        """Shape the noisy result of `sums`: an axis for each grouping, then one for a block of several cells."""
        (block,) = sums.blocks
        shape = [grouping.group_count for grouping in sums.groupings]
        if block.element_count > 1:
            shape.append(block.element_count)
        values = aggregate.values.reshape(shape) / block.max_contribution
        return cls(values, aggregate, block.max_contribution, cluster_size)

    @property
    def variance(self) -> float:
        """The variance of one cell's noise."""
        return self.aggregate.variance / self.steps_per_row**2

    @property
    def kurtosis(self) -> float:
        """The excess kurtosis of one cell's noise."""
        return self.noise.kurtosis

    @property
    def noise(self) -> CellNoise:
        return CellNoise.from_aggregate(self.aggregate, self.steps_per_row)

    @property
    def errors(self) -> ErrorModel:
        """The error model of these cells, in grid steps."""
        return ErrorModel(self.aggregate, self.cluster_size)

    def with_values(self, values: Float64Array, summed_cell_count: int = 1) -> Self:
        """Return cells with other `values`, each of which is the sum of `summed_cell_count` of these cells."""
        draw_count = self.aggregate.draw_count * summed_cell_count
        return self._replace(
            values=values, aggregate=msgspec.structs.replace(self.aggregate, draw_count=draw_count)
        )

    def to_effective_rows(self) -> Self:
        """Rescale to the effective sample size, at which rows can be treated as independent.

        With weights that total at most m, a privacy unit's (Σ w·z)² is at most m·Σ w·z² (Cauchy–Schwarz). The
        sampling variance of any sum is therefore at most that of 1/m as many independent rows.
        """
        divisor = max(self.cluster_size, 1)
        return self._replace(
            values=self.values / divisor,
            steps_per_row=self.steps_per_row * divisor,
            cluster_size=min(self.cluster_size, 1),
        )

    def to_moments(self, block: BernsteinBlock, bounds: tuple[float, float]) -> NoisyMoments:
        """Interpret each row as the cells of `block`."""
        return NoisyMoments(self.errors, block, self.values * self.steps_per_row, bounds)

    def estimate_counts(self) -> EstimateArray:
        """Estimate the count in each cell."""
        cells = self.values.reshape(-1, 1) * self.steps_per_row
        weights = np.array([1 / self.steps_per_row])
        counts = estimate_count(self.errors, cells, weights, is_integer=self.steps_per_row == 1)
        counts = counts._replace(mostly_noise=counts.mostly_noise & (self.variance > 1 / 16))
        return counts.map_arrays(lambda array: array.reshape(self.values.shape))

    def estimate_derived_counts(self, counts: Float64Array, noise_margin: Float64Array) -> EstimateArray:
        """Round `counts` that were computed from these cells, and add intervals from the 95% `noise_margin`."""
        lower_margin, upper_margin = self.errors.compute_count_margins(counts, noise_margin)
        value, low, high = (
            np.maximum(np.rint(counts + shift), 0) for shift in (0, -lower_margin, upper_margin)
        )
        return EstimateArray(value, low, high, noise_margin > np.maximum(value, 1) / 2)

    def estimate_proportions(self) -> EstimateArray:
        """Estimate each cell's proportion of its row, with Wilson's score interval widened for the noise."""
        cells = self.to_effective_rows()
        counts = np.maximum(cells.values, 0)
        totals = counts + np.maximum(cells.values.sum(axis=1, keepdims=True) - cells.values, 0)
        other_cell_count = cells.values.shape[1] - 1
        noise_variance = cells.variance
        sample_sizes = totals * cells.cluster_size
        sampling_variance = sample_sizes * (counts + 1) * (totals - counts + 1) / (totals + 2) ** 2
        noise_fraction = noise_variance / (noise_variance + sampling_variance + 1e-300)
        variance_coefficients = (
            noise_variance,
            sample_sizes - 2 * noise_variance,
            noise_variance * (1 + other_cell_count) - sample_sizes,
        )
        critical_value = compute_critical_value(cells.kurtosis * noise_fraction**2)
        low, high = compute_fieller_interval(counts, totals, variance_coefficients, critical_value)
        value = np.where(totals > 0, counts / np.maximum(totals, 1e-300), 1 / (1 + other_cell_count))
        noise_stddev = np.sqrt(noise_variance * ((1 - value) ** 2 + other_cell_count * value**2))
        mostly_noise = noise_stddev > np.maximum(totals, 1) / 16
        return EstimateArray(value, np.clip(low, 0, 1), np.clip(high, 0, 1), mostly_noise)

    def find_nonempty(self, totals: Float64Array, summed_cell_count: int) -> NDArray[np.bool_]:
        """Return which `totals`, each the sum of `summed_cell_count` cells, appear to count at least one row."""
        return totals > 0.5 + math.sqrt(summed_cell_count * self.variance)


def estimate_count(
    errors: ErrorModel, cells: Float64Array, weights: Float64Array, *, is_integer: bool = True
) -> EstimateArray:
    """Estimate the count that is the weighted sum of each row of `cells`.

    If `is_integer` says that the true count is an integer, the interval shrinks to the integers inside it.
    """
    counts, noise_margin = errors.combine_cells(cells, weights)
    lower_margin, upper_margin = errors.compute_count_margins(counts, noise_margin)
    rounded = np.maximum(np.rint(counts), 0)
    rounding_margin = 0.0 if is_integer and not errors.cluster_size else 0.5
    low = np.clip(np.ceil(counts - lower_margin - rounding_margin), 0, rounded)
    high = np.maximum(np.floor(counts + upper_margin + rounding_margin), rounded)
    mostly_noise = (high > low) & (noise_margin > np.maximum(rounded / 2, 0.6))
    return EstimateArray(rounded.astype(np.int64), low.astype(np.int64), high.astype(np.int64), mostly_noise)


def estimate_sum(
    errors: ErrorModel,
    sums: Float64Array,
    noise_margin: float,
    bounds: tuple[float, float],
    sums_of_squares: Float64Array,
    rounding_margin: Float64Array | float = 0.0,
) -> EstimateArray:
    """Estimate sums of values that lie within `bounds`.

    Args:
        errors: The errors to allow for.
        sums: The noisy sums.
        noise_margin: A 95% bound on the noise in each sum.
        bounds: The bounds of one value. They may fix the sign of the sum.
        sums_of_squares: Upper bounds on the sums of the squared values, which give the sampling variance.
        rounding_margin: A bound on the total rounding error of each sum.
    """
    min_sum = 0 if bounds[0] >= 0 else -math.inf
    max_sum = 0 if bounds[1] <= 0 else math.inf
    margin = errors.add_sampling_error(noise_margin, sums_of_squares) + rounding_margin
    value, low, high = (np.clip(sums + shift, min_sum, max_sum) for shift in (0, -margin, margin))
    # Noise that is well below one row's largest value is not marked, even on a sum of zero.
    mostly_noise = noise_margin > np.maximum(np.abs(value), max(map(abs, bounds))) / 2
    return EstimateArray(value, low, high, mostly_noise)


def widen_for_tails(
    estimates: EstimateArray, tails: ClippedTails | None, counts: Float64Array | None = None
) -> EstimateArray:
    """Extend the intervals of sums, or of means of `counts` rows, by the bias from clipping `tails`."""
    if tails is None:
        return estimates
    below, above = (
        tail.mean_excess * (tail.row_count if counts is None else np.minimum(tail.row_count / counts, 1))
        for tail in tails
    )
    return estimates._replace(low=estimates.low - below, high=estimates.high + above)


def describe_rounding(estimate_name: str, column_name: str) -> str:
    """Return the note for an estimate of the column `column_name` that rounding dominates."""
    return (
        f"Rounding dominates {estimate_name} where it is marked ~: the bounds of {column_name} are too wide to tell it "
        "from 0. Declare a narrower min and max, or use a range from `veilsum find`."
    )


def _get_rounding_error(block: BernsteinBlock) -> float:
    """Return the largest rounding error of one value of `block`, as a fraction of its range."""

    def is_on_grid(expression: Expr) -> bool:
        match expression.op:
            case "number":  # A Boolean.
                values: Sequence[object] = (0, 1)
            case "literal":
                values = (expression.value,)
            case "declared":
                values = expression.options
            case "case":
                return all(map(is_on_grid, (*expression.args[1::2], expression.args[-1])))
            case _:
                return False
        numbers = (value for value in values if isinstance(value, int | float))
        return all(float((number - block.low) * block.scale_factor).is_integer() for number in numbers)

    return 0.0 if is_on_grid(block.value) else 0.5 / block.max_contribution


def _is_rounding_dominated(
    values: Float64Array, noise_margin: Float64Array | float, rounding_margin: Float64Array | float
) -> NDArray[np.bool_]:
    """Return where `rounding_margin` exceeds both `noise_margin` and half the magnitude of `values`."""
    return np.greater(rounding_margin, np.maximum(np.abs(values) / 2, noise_margin))
