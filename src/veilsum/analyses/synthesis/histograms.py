"""Estimate one column's distribution from its noisy histograms, and choose its cells and bins.

A *cell* is a category, an interval or null, which is last. A *bin* is a set of cells that the model does not
distinguish in its relations with other columns. All counts are in rows. Everything here is post-processing.
"""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy from scipy.optimize import nnls

from veilsum.aggregates.marginals import MAX_DECIMAL_PLACES, MAX_EDGES
from veilsum.analyses.synthesis.columns import get_numeric_range
from veilsum.plan import Float64Array, Int64Array
from veilsum.sql.expressions import Column

MAX_CATEGORY_BINS = 256
MAX_NUMERIC_BINS = 16
MAX_DECLARED_BINS = 100  # a column with more is first measured on a subset of its edges
MIN_BIN_STDDEVS = 2.0  # the least count of a bin, in standard deviations of the noise

_GRID_CELLS = 24  # the most cells in the uniform part of a public grid
_MAX_GEOMETRIC_EDGES = 16
_MAX_SPLIT = 20  # the most cells into which the second round splits one segment
_MIN_CELL_SHARE = 1 / 400
_SEGMENT_PENALTY = 6.0  # the decrease in χ² that justifies one more segment
_NULL_STDDEVS = 3.5  # the evidence that a column has nulls
_MIN_POOLED_CATEGORIES = 20  # the fewest categories from which a prior is estimated
_TAIL_CELLS = 12


class NoisyCounts(NamedTuple):
    """Counts with independent noise of standard deviation `stddev`."""

    counts: Float64Array
    stddev: float


class Histogram:
    """The evidence on one column's distribution, and the estimate from it.

    Attributes:
        counts: The estimated count of each cell.
        stddev: The approximate standard deviation of the noise in the count of one bin.
        edges: For a number or date, the start of each interval, then the end of the last.
        decimal_places: The precision of a number or date, or None if it is continuous or a category.
        is_ordered: Whether adjacent cells have similar values.
    """

    counts: Float64Array
    stddev: float
    edges: Float64Array
    decimal_places: int | None = None
    is_ordered: bool = True

    def add_measurement(self, groups: Int64Array, measurement: NoisyCounts) -> None:
        """Record a histogram in which cell i is in group `groups[i]`."""
        raise NotImplementedError

    def update_counts(self, row_count: float) -> None:
        """Estimate `counts` from all measurements, so that they add up to `row_count`."""
        raise NotImplementedError

    def group_cells(self, max_groups: int, min_count: float) -> Int64Array:
        """Return the group of each cell. There are at most `max_groups`, with about `min_count` rows or more."""
        raise NotImplementedError

    def choose_bins(self, stddev: float) -> Int64Array:
        """Return the bin of each cell, for pairs that will be measured with noise of `stddev`."""
        raise NotImplementedError

    def get_final_groups(self, bins: Int64Array) -> Int64Array:
        """Return the groups of the last histogram to measure, given the model's `bins`. Null is a group of its own."""
        raise NotImplementedError

    def get_sampling_cells(self) -> tuple[Float64Array, Float64Array, Int64Array]:
        """Return the edges and counts of the cells to draw values from, and the index of the cell that has each."""
        return self.edges, self.counts, np.arange(len(self.counts))


class CategoryHistogram(Histogram):
    """The histogram of a column with declared values. Each measurement has one group for each cell."""

    def __init__(self, column: Column, first: NoisyCounts) -> None:
        self.edges = np.empty(0)
        self._is_nullable = column.nullable
        # A long list of numbers is more often one of codes than a scale.
        self.is_ordered = (
            column.value.kind in ("number", "date")
            and len(column.values) <= MAX_DECLARED_BINS
            and column.values == tuple(sorted(column.values))
        )
        self._measurements = [first]

    def add_measurement(self, groups: Int64Array, measurement: NoisyCounts) -> None:
        self._measurements.append(measurement)

    def update_counts(self, row_count: float) -> None:
        counts, stddev = average_measurements(self._measurements)
        self.stddev = stddev
        has_nulls = self._is_nullable and counts[-1] > _NULL_STDDEVS * stddev
        cells = slice(None) if has_nulls else slice(-1)
        estimates = counts[cells]
        if len(estimates) >= _MIN_POOLED_CATEGORIES:
            estimates = _shrink_counts(estimates + (row_count - estimates.sum()) / len(estimates), stddev)
        self.counts = np.zeros(len(counts))
        self.counts[cells] = _project_to_simplex(estimates, row_count)

    def group_cells(self, max_groups: int, min_count: float) -> Int64Array:
        if self.is_ordered:
            return _merge_neighbors(self.counts, np.ones(len(self.counts) - 2), max_groups, min_count)
        return _pack_categories(self.counts, max_groups, min_count)

    def choose_bins(self, stddev: float) -> Int64Array:
        return self.group_cells(MAX_CATEGORY_BINS, MIN_BIN_STDDEVS * stddev)

    def get_final_groups(self, bins: Int64Array) -> Int64Array:
        return np.arange(len(bins))


class NumericHistogram(Histogram):
    """The histogram of a number or date, whose cells adapt to a first measurement on the public grid.

    Runs of grid cells with no evidence of different densities become one segment, and a segment with enough rows is
    split. So an empty part of a loose range is one cell, and the occupied part has many.
    """

    def __init__(
        self, column: Column, first: NoisyCounts, decimals: NoisyCounts | None, min_count: float
    ) -> None:
        """Choose the cells.

        Args:
            column: The column.
            first: The counts in the cells of `build_public_grid`, then that of null.
            decimals: The counts by number of decimal places, or None for a date.
            min_count: The least count that the next measurement can resolve.
        """
        self._column = column
        self.decimal_places = _choose_decimal_places(column, decimals) if decimals else 0
        grid = self._round_edges(build_public_grid(column))
        grid_counts = first.counts[:-1]
        if self.decimal_places is not None:
            # A cell may contain no value of that precision, except for those that were clipped to a bound.
            is_used = np.diff(grid) > 0
            is_used[[0, -1]] = True
            grid = np.append(grid[:-1][is_used], grid[-1])
            grid_counts = grid_counts[is_used]
            grid, grid_counts = _merge_empty_ends(grid, grid_counts)
        self._grid = grid
        min_count = max(min_count, _MIN_CELL_SHARE * grid_counts.sum())
        boundaries = _find_segments(grid_counts / first.stddev, np.diff(grid))
        self._segment_edges = grid[boundaries]
        segment_counts = np.add.reduceat(grid_counts, boundaries[:-1])
        self.edges = self._split_segments(segment_counts, min_count)
        self._observations = [(_compute_overlaps(grid, self.edges), NoisyCounts(grid_counts, first.stddev))]
        self._null_measurements = [NoisyCounts(first.counts[-1:], first.stddev)]

    def add_measurement(self, groups: Int64Array, measurement: NoisyCounts) -> None:
        counts, stddev = measurement
        self._observations.append((build_indicators(groups[:-1]).T, NoisyCounts(counts[:-1], stddev)))
        self._null_measurements.append(NoisyCounts(counts[-1:], stddev))

    def update_counts(self, row_count: float) -> None:
        (null_count,), null_stddev = average_measurements(self._null_measurements)
        self.stddev = null_stddev
        if not self._column.nullable or null_count < _NULL_STDDEVS * null_stddev:
            null_count = 0.0
        null_count = min(null_count, row_count)
        value_count = row_count - null_count
        matrix, targets = self._build_least_squares(value_count)
        counts = _solve_nonnegative(matrix, targets)
        is_kept = ~self._find_spurious_cells(counts)
        if not is_kept.all():
            counts[~is_kept] = 0
            counts[is_kept] = _solve_nonnegative(matrix[:, is_kept], targets)
        if not counts.any():
            counts = np.diff(self.edges)
        self.counts = np.append(counts * (value_count / counts.sum()), null_count)

    def group_cells(self, max_groups: int, min_count: float) -> Int64Array:
        inner_edges = self.edges[1:-1]
        # Analysts group by declared bins and by round numbers, so those edges are the last to be removed.
        edge_costs = np.where(np.isin(inner_edges, (self._grid[:-1] + self._grid[1:]) / 2), 5.0, 1.0)
        edge_costs[np.isin(inner_edges, self._grid)] = 12.0
        edge_costs[np.isin(inner_edges, self._round_edges(np.array(self._column.bins)))] = 100.0
        return _merge_neighbors(self.counts, edge_costs, max_groups, min_count)

    def choose_bins(self, stddev: float) -> Int64Array:
        return self.group_cells(get_max_bin_count(self._column), MIN_BIN_STDDEVS * stddev)

    def get_final_groups(self, bins: Int64Array) -> Int64Array:
        return np.append(bins[:-1], bins[:-1].max() + 1)

    def get_sampling_cells(self) -> tuple[Float64Array, Float64Array, Int64Array]:
        """Split each cell in a tail so that its density decays. Uniform values would spread over a loose range."""
        edges = [self.edges[:1]]
        counts = []
        for index, count in enumerate(self.counts[:-1]):
            start, end = self.edges[index : index + 2]
            scale, direction = min((self._estimate_decay(index, sign), sign) for sign in (-1, 1))
            if end - start < 2 * scale or _is_point(start, end):
                edges.append(np.array([end]))
                counts.append(np.array([count]))
                continue
            origin = start if direction > 0 else end
            cuts = self._round_edges(origin + direction * np.linspace(0, 6 * scale, _TAIL_CELLS + 1))
            cuts = np.unique(np.clip([start, *cuts, end], start, end))
            shares = np.abs(np.diff(np.exp(-np.minimum(np.abs(cuts - origin) / scale, 6))))
            edges.append(cuts[1:])
            counts.append(count * shares / shares.sum())
        counts.append(self.counts[-1:])
        owners = np.repeat(np.arange(len(counts)), [len(part) for part in counts])
        return np.concatenate(edges), np.concatenate(counts), owners

    def _round_edges(self, edges: Float64Array) -> Float64Array:
        """Return the least value of the column's precision that is at least each of `edges`."""
        if self.decimal_places is None:
            return edges
        factor = 10.0**self.decimal_places
        nearest = np.rint(edges * factor)
        rounded: Float64Array = np.where(nearest / factor < edges, nearest + 1, nearest) / factor
        return rounded

    def _split_segments(self, segment_counts: Float64Array, min_count: float) -> Float64Array:
        """Return edges that split each segment into cells of at least about `min_count` rows."""
        edges = [self._segment_edges]
        declared_edges = np.array(self._column.bins)
        for (start, end), count in zip(itertools.pairwise(self._segment_edges), segment_counts, strict=True):
            piece_count = min(count / min_count, _MAX_SPLIT)
            if piece_count < 2 or _is_point(start, end):
                continue
            cuts = _list_multiples(start, end, _round_step_up((end - start) / piece_count))
            for candidates in (cuts, declared_edges[:: len(declared_edges) // MAX_DECLARED_BINS + 1]):
                rounded = self._round_edges(candidates)
                edges.append(rounded[(start < rounded) & (rounded < end)])
        all_edges = np.unique(np.concatenate(edges))
        if len(all_edges) > MAX_EDGES:
            return self._split_segments(segment_counts, 2 * min_count)
        return all_edges

    def _build_least_squares(self, value_count: float) -> tuple[Float64Array, Float64Array]:
        """Return the measurements, the total and a prior of uniform segments, as equations with unit variance."""
        equations = [(matrix / stddev, counts / stddev) for matrix, (counts, stddev) in self._observations]
        min_stddev = min(measurement.stddev for _, measurement in self._observations)
        cell_count = len(self.edges) - 1
        equations.append(
            (np.full((1, cell_count), 10 / min_stddev), np.array([10 * value_count / min_stddev]))
        )

        membership = _compute_overlaps(self._segment_edges, self.edges)
        shares = np.diff(self.edges) / (np.diff(self._segment_edges) @ membership)
        uniform = shares[:, None] * (
            membership.T @ membership
        )  # maps counts to their segment's uniform counts
        prior_stddevs = np.full(cell_count, min_stddev / 100)
        if len(self._observations) > 1:
            counts, stddev = self._observations[1][1]
            expected = uniform @ counts
            # The density varies less within one cell of the grid than across many.
            grid_cell_counts = np.diff(np.searchsorted(self._grid, self._segment_edges)) @ membership
            variations = np.minimum(0.25 * np.sqrt(grid_cell_counts), 0.8)
            excess = np.sqrt(np.maximum((counts - expected) ** 2 - 3 * stddev**2, 0))
            prior_stddevs = np.maximum(np.maximum(variations * expected, excess), prior_stddevs)
        equations.append(((np.eye(cell_count) - uniform) / prior_stddevs[:, None], np.zeros(cell_count)))
        matrices, targets = zip(*equations, strict=True)
        return np.vstack(matrices), np.concatenate(targets)

    def _find_spurious_cells(self, counts: Float64Array) -> NDArray[np.bool_]:
        """Return whether each cell is sparse, within the noise, and not a tail. Its rows would be false outliers."""
        stddev = min(measurement.stddev for _, measurement in self._observations[:2])
        densities = counts / np.maximum(np.diff(self.edges), 1e-100)
        is_interval = ~_is_point(self.edges[:-1], self.edges[1:]) & (counts > 0)
        if not is_interval.any():
            return np.zeros(len(counts), bool)
        # The lower quartile, because an integer that most rows share has a far higher density than the other values.
        weights = np.minimum(counts, 10 * stddev)[is_interval]
        typical_density = np.quantile(densities[is_interval], 0.25, weights=weights, method="inverted_cdf")
        relative_densities = np.where(self._find_public_points(), 0, densities / typical_density)
        is_spurious = (counts < np.where(relative_densities < 0.01, 3.5, 2) * stddev) & (
            relative_densities < 0.1
        )
        # A cell next to real values is a tail, and `get_sampling_cells` keeps its rows close to them.
        is_real = np.pad(relative_densities >= 0.1, 1)
        is_isolated: NDArray[np.bool_] = is_spurious & ~(is_real[:-2] | is_real[2:])
        return is_isolated

    def _find_public_points(self) -> NDArray[np.bool_]:
        """Return whether each cell holds only zero or a bound. Its density says nothing of the adjacent values."""
        points = np.array([0.0, *get_numeric_range(self._column)])
        point_ends = self._round_edges(np.array(list(map(_get_point_end, points))))
        return np.isin(self.edges[:-1], points) & np.isin(self.edges[1:], point_ends)

    def _estimate_decay(self, index: int, direction: int) -> float:
        """Return the scale of an exponential tail that enters cell `index` in `direction` (±1), or infinity.

        The scale follows from the width of the preceding range that has as many rows as the cell.
        """
        preceding = np.arange(index - direction, -1 if direction > 0 else len(self.edges) - 1, -direction)
        counts = np.cumsum(np.where(self._find_public_points(), 0, self.counts[:-1])[preceding])
        if not len(counts) or not 0 < self.counts[index] <= counts[-1]:
            return math.inf
        widths = np.cumsum(np.diff(self.edges)[preceding])
        return max(2 * float(np.interp(self.counts[index], [0, *counts], [0, *widths])), 1e-100)


def build_public_grid(column: Column) -> Float64Array:
    """Return the edges of the first histogram of a number or date. The last is just above the upper bound.

    They are the declared bins, a uniform grid of round numbers, a geometric grid around zero for a skewed or loose
    range, and a cell of its own for each value at which rows tend to accumulate: zero and the bounds.
    """
    low, high = get_numeric_range(column)
    points = [low, high]
    parts = [np.array(column.bins[:: len(column.bins) // MAX_DECLARED_BINS + 1])]
    if high > low:
        step = _round_step_up((high - low) / _GRID_CELLS)
        if len(column.bins) <= MAX_NUMERIC_BINS // 2:
            parts.append(_list_multiples(low, high, step))
        if column.value.kind == "number" and low < step and high > -step:
            points.append(0.0)
            if len(column.bins) <= MAX_NUMERIC_BINS // 2:
                magnitudes = _list_magnitudes(min(1.0, step / 10), step)
                parts += [magnitudes, -magnitudes]
    point_ends = [_get_point_end(point) for point in points]
    edges = np.unique(np.concatenate([*parts, points, point_ends]))
    return edges[(edges >= low) & (edges <= _get_point_end(high))]


def get_max_bin_count(column: Column) -> int:
    """Return the most bins that the model has for `column`. Declared bins are kept if there are enough of them."""
    if column.values:
        return min(len(column.values) + 1, MAX_CATEGORY_BINS)
    if len(column.bins) > MAX_NUMERIC_BINS // 2:
        return min(len(column.bins), MAX_DECLARED_BINS)
    return MAX_NUMERIC_BINS


def build_indicators(groups: Int64Array) -> Float64Array:
    """Return a matrix with a row for each of `groups`, which is 1 in that group's column."""
    return (groups[:, None] == np.arange(groups.max() + 1)).astype(np.float64)


def _get_point_end(value: float) -> float:
    """Return the end of the interval that holds only `value`. It is never subnormal."""
    return math.nextafter(value, math.inf) if value else 1e-100


def _is_point(start: float | Float64Array, end: float | Float64Array) -> Any:
    return np.less_equal(end - start, np.maximum(2 * np.spacing(np.abs(start)), 1e-100))


def _round_step_up(step: float) -> float:
    """Return the least number of the form 1, 2 or 5 times a power of ten that is at least `step`."""
    power = 10.0 ** math.floor(math.log10(step))
    return next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= step)


def _list_multiples(start: float, end: float, step: float) -> Float64Array:
    """Return the multiples of `step` from `start` to `end`, each as the double nearest to a short decimal."""
    factors = range(math.ceil(start / step), math.floor(end / step) + 1)
    return np.array([float(f"{factor * step:.15g}") for factor in factors])


def _list_magnitudes(smallest: float, limit: float) -> Float64Array:
    """Return about geometrically spaced round numbers from `smallest` up to, but not including, `limit`."""
    exponents = range(math.floor(math.log10(smallest)), math.ceil(math.log10(limit)))
    factors = (1, 2, 5) if 3 * len(exponents) <= _MAX_GEOMETRIC_EDGES else (1,)
    magnitudes = np.array([float(f"{factor}e{exponent}") for exponent in exponents for factor in factors])
    return magnitudes[(magnitudes >= smallest) & (magnitudes < limit)]


def _choose_decimal_places(column: Column, decimals: NoisyCounts) -> int | None:
    """Return the fewest decimal places beyond which there is no evidence of values, or None if there are many."""
    low, high = get_numeric_range(column)
    counts = decimals.counts[:-1]
    for decimal_places in range(MAX_DECIMAL_PLACES + 1):
        finer_counts = counts[decimal_places + 1 :]
        finer_stddev = decimals.stddev * math.sqrt(len(finer_counts))
        if max(finer_counts.sum() / finer_stddev, finer_counts.max() / decimals.stddev) > 3:
            continue
        factor = 10**decimal_places
        if max(abs(low), abs(high)) * factor > 2**52:
            return None
        # Rounding would destroy a narrow range, so that needs evidence, and not only a lack of contrary evidence.
        step_count = math.floor(high * factor) - math.ceil(low * factor)
        is_evident = counts.sum() > 10 * finer_stddev
        is_likely = finer_counts.sum() < 0.15 * counts.sum()
        if step_count >= (1 if is_evident else 5 if is_likely else 30):
            return decimal_places
    return None


def _merge_empty_ends(grid: Float64Array, counts: Float64Array) -> tuple[Float64Array, Float64Array]:
    """Add the count of each outermost cell that has no width to the adjacent cell."""
    counts = counts.copy()
    if grid[0] == grid[1]:
        counts[1] += counts[0]
        grid, counts = grid[1:], counts[1:]
    if grid[-1] == grid[-2]:
        counts[-2] += counts[-1]
        grid, counts = grid[:-1], counts[:-1]
    return grid, counts


def _find_segments(scores: Float64Array, widths: Float64Array) -> Int64Array:
    """Return the boundaries of the runs of constant density that minimize χ² plus a penalty for each run.

    `scores` are counts with unit noise. This is optimal partitioning by dynamic programming.
    """
    costs = np.zeros(len(scores) + 1)
    best_starts = np.zeros(len(scores) + 1, np.int64)
    for end in range(1, len(scores) + 1):
        products = np.cumsum((scores * widths)[:end][::-1])[::-1]
        squares = np.cumsum((widths**2)[:end][::-1])[::-1]
        candidates = costs[:end] - np.maximum(products, 0) ** 2 / squares + _SEGMENT_PENALTY
        best_starts[end] = candidates.argmin()
        costs[end] = candidates.min()
    boundaries = [len(scores)]
    while boundaries[-1]:
        boundaries.append(int(best_starts[boundaries[-1]]))
    return np.array(boundaries[::-1])


def _compute_overlaps(outer_edges: Float64Array, cell_edges: Float64Array) -> Float64Array:
    """Return the fraction of each cell (column) that lies in each interval of `outer_edges` (row)."""
    starts = np.maximum(outer_edges[:-1, None], cell_edges[:-1])
    ends = np.minimum(outer_edges[1:, None], cell_edges[1:])
    return np.maximum(ends - starts, 0) / np.diff(cell_edges)


def _solve_nonnegative(matrix: Float64Array, targets: Float64Array) -> Float64Array:
    solution: Float64Array = nnls(matrix, targets, maxiter=100 * matrix.shape[1])[0]
    return solution


def average_measurements(measurements: list[NoisyCounts]) -> NoisyCounts:
    """Return the inverse-variance weighted mean of `measurements` of the same counts."""
    precisions = np.array([measurement.stddev**-2 for measurement in measurements])
    counts = np.average([measurement.counts for measurement in measurements], axis=0, weights=precisions)
    return NoisyCounts(counts, float(precisions.sum() ** -0.5))


def _shrink_counts(counts: Float64Array, stddev: float) -> Float64Array:
    """Return each small count's posterior median under a prior that is estimated from all small counts."""
    is_small = counts < 8 * stddev
    if is_small.sum() < _MIN_POOLED_CATEGORIES:
        return counts
    support = stddev * np.linspace(0, 10**0.5, 80) ** 2
    log_likelihoods = -0.5 * ((counts[is_small, None] - support) / stddev) ** 2
    posteriors = estimate_posteriors(log_likelihoods, prior_weight=1.0)
    shrunk = counts.copy()
    shrunk[is_small] = support[(posteriors.cumsum(axis=1) < 0.5).sum(axis=1)]
    return shrunk


def estimate_posteriors(log_likelihoods: Float64Array, prior_weight: float) -> Float64Array:
    """Return each row's posterior over the columns, under the prior that expectation–maximization fits to all rows.

    The prior is smoothed with `prior_weight` rows that are uniform over the columns.
    """
    likelihoods = np.exp(log_likelihoods - log_likelihoods.max(axis=1, keepdims=True))
    posteriors: Float64Array = likelihoods / likelihoods.sum(axis=1, keepdims=True)
    for _ in range(40):
        posteriors = likelihoods * (posteriors.sum(axis=0) + prior_weight / likelihoods.shape[1])
        posteriors /= posteriors.sum(axis=1, keepdims=True)
    return posteriors


def _project_to_simplex(counts: Float64Array, total: float) -> Float64Array:
    """Return the nearest non-negative counts that add up to `total`."""
    shifts = (np.cumsum(np.sort(counts)[::-1]) - total) / np.arange(1, len(counts) + 1)
    projected: Float64Array = np.maximum(counts - shifts.max(), 0)
    return projected


def _merge_neighbors(
    counts: Float64Array, edge_costs: Float64Array, max_groups: int, min_count: float
) -> Int64Array:
    """Group ordered cells by repeatedly removing the cheapest edge. Null is a group of its own if it is frequent."""
    has_null_group = counts[-1] >= max(min_count, 0.1 * counts.sum() / max_groups)
    sizes = counts[:-1] + 1e-9 * counts.sum()
    starts = np.arange(len(sizes))
    while len(sizes) > 1:
        # This is the loss of entropy, which keeps a rare value apart from a frequent one for longer than a sum would.
        merged = sizes[:-1] + sizes[1:]
        losses = merged * np.log(merged) - (sizes * np.log(sizes))[:-1] - (sizes * np.log(sizes))[1:]
        losses *= edge_costs[starts[1:] - 1]
        if len(sizes) + has_null_group <= max_groups:
            is_too_small = np.minimum(sizes[:-1], sizes[1:]) < min_count
            if not is_too_small.any() or len(sizes) + has_null_group <= 2:
                break
            losses[~is_too_small] = np.inf
        index = int(losses.argmin())
        sizes[index] = merged[index]
        sizes = np.delete(sizes, index + 1)
        starts = np.delete(starts, index + 1)
    groups = np.searchsorted(starts, np.arange(len(counts) - 1), side="right") - 1
    return np.append(groups, len(sizes) if has_null_group else sizes.argmax())


def _pack_categories(counts: Float64Array, max_groups: int, min_count: float) -> Int64Array:
    """Group unordered cells: in decreasing order of count, each joins the smallest group."""
    order = np.argsort(-counts, kind="stable")
    remainders = np.cumsum(counts[order][::-1])[::-1]
    # With i large cells in groups of their own, the remainder can fill remainders[i] / min_count more groups.
    group_count = int((np.arange(len(counts)) + remainders / min_count).min())
    group_count = min(max(group_count, 2), max_groups, int(np.count_nonzero(counts)))
    sizes = np.zeros(group_count)
    groups = np.empty(len(counts), np.int64)
    for cell in order:
        groups[cell] = sizes.argmin()
        sizes[groups[cell]] += counts[cell]
    return groups
