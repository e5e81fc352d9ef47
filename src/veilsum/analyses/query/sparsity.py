"""Find the groups that cannot be told from empty, and keep flooring from inflating the total of a sparse table.

Both use noisy values only, so they are post-processing.
"""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from veilsum.aggregates.grouped import BernsteinBlock, GroupedSums, SumBlock
from veilsum.aggregates.privacy_units import DistinctUnitCount
from veilsum.aggregates.quantiles import MultiplesHistogram, RankHistogram
from veilsum.inference.intervals import NORMAL_CRITICAL_VALUE, EstimateArray
from veilsum.noise import Laplace
from veilsum.plan import Aggregate, Float64Array, NoisyAggregate
from veilsum.sql.expressions import Expr

# The probability that noise makes any of a result's empty groups appear to have rows, for each measured count.
FALSE_POSITIVE_RATE = 0.002


class NoisyTotals(NamedTuple):
    """An unbiased, unclipped count or sum for each group.

    Attributes:
        values: The totals.
        variance: The variance of the noise in each total.
        fourth_cumulant: The fourth cumulant of that noise, which is 0 if it is Gaussian.
        resolution: The most that one grid step adds to a total.
    """

    values: Float64Array
    variance: Float64Array
    fourth_cumulant: Float64Array
    resolution: Float64Array

    @classmethod
    def from_cells(cls, result: NoisyAggregate, cells: Float64Array, weights: Float64Array) -> Self:
        """Sum each row of `cells` with `weights`, which has one element for each column or for each cell."""
        weights = np.broadcast_to(weights, cells.shape)
        kurtosis = 3 * result.share_count / result.draw_count if isinstance(result.noise, Laplace) else 0
        return cls(
            values=(cells * weights).sum(axis=1),
            variance=np.asarray(result.variance * (weights**2).sum(axis=1)),
            fourth_cumulant=np.asarray(kurtosis * result.variance**2 * (weights**4).sum(axis=1)),
            resolution=np.asarray(np.abs(weights).max(axis=1)),
        )

    def find_positive(self) -> NDArray[np.bool_]:
        """Return which totals are significantly above zero.

        The Bonferroni correction is adaptive (Guo 2009): half of the empty groups have a total of at most zero,
        which estimates their number. The critical value is the Cornish–Fisher expansion.
        """
        empty_count = min(2 * (int((self.values <= 0).sum()) + 1), max(len(self.values), 1))
        z = -statistics.NormalDist().inv_cdf(FALSE_POSITIVE_RATE / empty_count)
        kurtosis = self.fourth_cumulant / (self.variance**2 + 1e-300)
        critical_value = z + (z**3 - 3 * z) / 24 * kurtosis
        threshold: Float64Array = critical_value * np.sqrt(self.variance) + self.resolution / 2
        return self.values > threshold


class StepRecord(NamedTuple):
    """A step that has run. `cells` has a row of noisy values for each group of the result, as has `parameters`."""

    aggregate: Aggregate
    result: NoisyAggregate
    cells: Float64Array
    parameters: Float64Array


class GroupOccupancy(NamedTuple):
    """What the noisy counts of a query show about the rows of each group.

    Attributes:
        row_counts: The largest count that is significantly above zero, or 0 if there is none.
        value_counts: For each measured expression, the number of rows in which it is not null.
    """

    row_counts: Float64Array
    value_counts: Mapping[Expr | None, NoisyTotals]

    @classmethod
    def from_steps(cls, steps: Sequence[StepRecord], min_row_counts: Float64Array) -> Self:
        """Pool the counts in `steps`. `min_row_counts` has the counts that partition selection has established."""
        measurements: dict[Expr | None, list[NoisyTotals]] = {}
        lower_bounds = []
        for step in steps:
            for expression, is_count, totals in _list_totals(step):
                if is_count:
                    measurements.setdefault(expression, []).append(totals)
                else:
                    lower_bounds.append(totals)
        value_counts = {expression: _pool_totals(totals) for expression, totals in measurements.items()}
        row_counts = min_row_counts
        for totals in (*value_counts.values(), *lower_bounds):
            row_counts = np.maximum(row_counts, totals.values * totals.find_positive())
        return cls(row_counts, value_counts)

    def find_groups_with_values(self, expression: Expr) -> NDArray[np.bool_]:
        """Return which groups appear to have a row in which `expression` is not null.

        A more precise count of the group's rows suffices, unless the count of `expression` is significantly lower.
        """
        counts = self.value_counts[expression]
        max_counts = counts.values + NORMAL_CRITICAL_VALUE * np.sqrt(counts.variance)
        return counts.find_positive() | ((self.row_counts > 0) & (max_counts >= self.row_counts))


def preserve_total(estimates: EstimateArray, totals: NoisyTotals) -> EstimateArray:
    """Return non-negative `estimates` whose sum is as near to the sum of `totals` as the small groups allow.

    Flooring each value at zero would add a bias for each empty group. That excess is subtracted from the groups that
    cannot be told from zero; if their sum is negative, they all become 0. The other groups never change, because the
    noise of many empty groups would swamp theirs. Each interval is extended to contain its estimate.
    """
    is_integer = np.issubdtype(estimates.value.dtype, np.integer)
    values = np.rint(totals.values) if is_integer else totals.values.copy()
    if not (values < 0).any():
        return estimates
    is_adjusted = ~totals.find_positive()
    values[is_adjusted] = _project_onto_simplex(values[is_adjusted], values[is_adjusted].sum())
    if is_integer:
        # Rounding the cumulative sums preserves the total, and spreads the remainders evenly over the groups.
        fractions, values = np.modf(values)
        values += np.diff(np.rint(np.cumsum(fractions)), prepend=0)
    value: NDArray[Any] = values.astype(np.int64) if is_integer else values
    return estimates._replace(
        value=value, low=np.minimum(estimates.low, value), high=np.maximum(estimates.high, value)
    )


def _project_onto_simplex(values: Float64Array, total: float) -> Float64Array:
    """Return max(`values` − shift, 0) for the shift at which the sum is `total` (Duchi et al. 2008)."""
    if total <= 0:
        return np.zeros_like(values)
    shifts = (np.cumsum(np.sort(values)[::-1]) - total) / np.arange(1, len(values) + 1)
    projection: Float64Array = np.maximum(values - shifts.max(), 0)
    return projection


def _pool_totals(measurements: Sequence[NoisyTotals]) -> NoisyTotals:
    """Return the inverse-variance weighted mean of independent `measurements` of the same totals."""
    values, variance, fourth_cumulant, resolution = (
        np.array(field, np.float64) for field in zip(*measurements, strict=True)
    )
    weights = 1 / (variance + 1e-100)
    weights /= weights.sum(axis=0)
    return NoisyTotals(
        values=(weights * values).sum(axis=0),
        variance=(weights**2 * variance).sum(axis=0),
        fourth_cumulant=(weights**4 * fourth_cumulant).sum(axis=0),
        resolution=(weights * resolution).sum(axis=0),
    )


def _list_totals(step: StepRecord) -> Iterator[tuple[Expr | None, bool, NoisyTotals]]:
    """Yield (expression, is_count, totals) for each measurement of the groups' sizes in `step`.

    With `is_count`, `totals` counts the non-null values of `expression`, or all rows if that is None. Otherwise it
    is a lower bound on the number of rows.
    """
    aggregate, result, cells, parameters = step

    def sum_cells(columns: Float64Array, weights: Float64Array | float) -> NoisyTotals:
        return NoisyTotals.from_cells(result, columns, np.asarray(weights, np.float64))

    match aggregate:
        case DistinctUnitCount():
            yield None, False, sum_cells(cells, 1 / aggregate.max_contribution)
        case MultiplesHistogram():
            yield aggregate.grid.value, True, sum_cells(cells, 1 / aggregate.row_weight)
        case RankHistogram():
            # A bin between equal edges is known to be empty, so its noise is discarded.
            has_width = np.diff(parameters, axis=1, prepend=-np.inf, append=np.inf) > 0
            yield aggregate.grid.value, True, sum_cells(cells, has_width / aggregate.row_weight)
        case GroupedSums():
            block_ends = np.cumsum([block.element_count for block in aggregate.blocks])
            for block, block_cells in zip(aggregate.blocks, np.hsplit(cells, block_ends[:-1]), strict=True):
                weight = 1 / max(block.max_contribution, 1)
                if isinstance(block, SumBlock):
                    yield None, False, sum_cells(block_cells, weight)
                    yield None, False, sum_cells(block_cells, -weight)
                elif isinstance(block, BernsteinBlock) and block.counts_nulls:
                    yield block.value, True, sum_cells(block_cells[:, :-1], weight)
                    yield None, True, sum_cells(block_cells, weight)
                else:
                    yield block.value, True, sum_cells(block_cells, weight)
