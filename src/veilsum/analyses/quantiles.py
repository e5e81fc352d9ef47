"""Quantiles in three stages: count the rows, locate each target rank, then measure a confidence interval around it.

The steps and their shares of the cost are fixed in advance. Later steps take parameters that depend on earlier noisy
results, which is post-processing. The sensitivities are enforced in `veilsum.aggregates.quantiles`.

A *position* is an index on a lattice: the integers if the values appear to be integers, and otherwise the fine grid.
Edge e lies between positions e − 1 and e. Arrays are shaped (group, level, 2, …), because NumPy's default quantile
interpolates between two adjacent rows. If the noise is far below one row, both rows are targets. Otherwise the two
targets are equal.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from veilsum.aggregates.grouping import Grid
from veilsum.aggregates.quantiles import ExponentialQuantiles, MultiplesHistogram, RankHistogram
from veilsum.analyses.base import PlanningContext, Subplan, widen_empty_bounds
from veilsum.errors import QueryError
from veilsum.inference.intervals import NORMAL_CRITICAL_VALUE, EstimateArray
from veilsum.plan import Float64Array, NoisyAggregate, StepRunner, WeightedAggregates
from veilsum.sql.expressions import Column

MAX_LEVELS = 100

_MAX_GRID_POINTS = 10**7  # Unless more are needed to include every integer.
_MAX_INTEGER_GRID_WIDTH = 2**26
_EDGES_PER_TARGET = 24  # In each histogram. Edges that are not needed repeat other edges.
_EDGES_PER_SIDE = _EDGES_PER_TARGET // 2
_MAX_EXACT_STDDEV = 0.05  # A count with less noise than this rounds to its true value.
_WINDOW_STDDEVS = 2.5  # An edge can end a search window if its rank differs from the target by this much.
_INTERVAL_STDDEVS = 2.12  # This covers 95% of one Laplace draw. Sums of draws and Gaussian draws need less.

type _IndexArray = NDArray[np.intp]


class _BudgetShares(NamedTuple):
    """The share of the cost of each stage, in the order of the steps."""

    row_count: float
    narrowing: tuple[float, ...]  # One equal share for each narrowing histogram.
    exponential_mechanism: float  # Zero if it is not used.
    interval: float


class _RankTargets(NamedTuple):
    """The ranks to locate. Each is level × row count + offset.

    Attributes:
        levels: The quantile levels.
        offsets: The offset of each target, in rows.
        interpolation_weight: How far each quantile lies from its first target towards its second.
        row_counts: The noisy number of rows in each group.
        noise_stddev: The standard deviation of one cell's noise in that count, in rows.
        is_exact: Whether the noise is small enough for counts to round to their true values.
        is_lossless: Whether every value is known to lie on the lattice.
        stride: The number of grid points from one position to the next.
        max_position: The last position of the lattice.
        row_weight: The number of grid steps that one row adds to a histogram.
    """

    levels: Float64Array
    offsets: Float64Array
    interpolation_weight: Float64Array
    row_counts: Float64Array
    noise_stddev: float
    is_exact: bool
    is_lossless: bool
    stride: int
    max_position: int
    row_weight: int

    @property
    def ranks(self) -> Float64Array:
        return self.levels * self.row_counts + self.offsets

    def interpolate(self, positions: Float64Array) -> Float64Array:
        """Combine the `positions` of each level's two targets into one."""
        return positions[..., 0] + self.interpolation_weight * (positions[..., 1] - positions[..., 0])


class _RankErrors(NamedTuple):
    """For each edge, the noisy number of rows below it minus its target rank."""

    value: Float64Array
    variance: Float64Array
    row_counts: Float64Array  # In each group, according to the same histogram.


class _SearchWindow(NamedTuple):
    """The edges between which each target probably lies, and their rank errors."""

    low: Float64Array
    high: Float64Array
    low_error: Float64Array
    high_error: Float64Array


def plan_quantiles(column: Column, levels: tuple[float, ...], context: PlanningContext) -> Subplan:
    """Return the steps that estimate the quantiles of a bounded `column`, with one estimate for each of `levels`.

    The levels share their histograms, so the total weight is the square root of the number of distinct levels.
    """
    distinct_levels = tuple(sorted(set(levels)))
    if len(distinct_levels) > MAX_LEVELS:
        raise QueryError(f"The query asks for over {MAX_LEVELS} quantiles of {column.name}. Ask for fewer.")
    assert column.bounds is not None
    grid = _build_grid(column, column.bounds)
    groupings = context.groupings
    where = context.where
    row_bound = context.row_bound
    row_counts = MultiplesHistogram(
        grid=grid,
        groupings=groupings,
        where=where,
        contribution_bound=row_bound,
        stride=_get_integer_stride(grid),
    )
    edge_count = 2 * len(distinct_levels) * _EDGES_PER_TARGET
    histogram = RankHistogram(
        grid=grid, groupings=groupings, where=where, contribution_bound=row_bound, edge_count=edge_count
    )
    selection = ExponentialQuantiles(
        grid=grid, groupings=groupings, where=where, contribution_bound=row_bound, levels=distinct_levels
    )
    shares = _allocate_budget(distinct_levels, context)
    stages: WeightedAggregates = [
        (row_counts, shares.row_count),
        *((histogram, share) for share in shares.narrowing),
        (selection, shares.exponential_mechanism),
        (histogram, shares.interval),
    ]
    steps = [(aggregate, share * math.sqrt(len(distinct_levels))) for aggregate, share in stages if share]
    return Subplan(
        steps, functools.partial(_estimate_quantiles, column.bounds, levels, context, row_counts, shares)
    )


def _build_grid(column: Column, bounds: tuple[float, float]) -> Grid:
    """Return a grid whose step is a power of ten, so that values with few decimal places lie exactly on it."""
    low, high = widen_empty_bounds(bounds)
    if not 1e-100 <= high - low <= 1e100:
        raise QueryError(
            f"The bounds of {column.name} are too far apart or too close: they span {high - low:g}, and the "
            "supported range is 1e-100 to 1e100. Rescale it."
        )
    scale_factor = 10.0 ** math.floor(math.log10(_MAX_GRID_POINTS / (high - low)))
    if high - low <= _MAX_INTEGER_GRID_WIDTH:
        scale_factor = max(scale_factor, 1.0)
    return Grid(column.value, low, high, scale_factor)


def _get_integer_stride(grid: Grid) -> int:
    """Return the number of grid points from one integer to the next, or 1 if the bounds do not suggest integers."""
    has_integer_bounds = grid.low % 1 == grid.high % 1 == 0 and grid.high - grid.low > 1
    return max(int(grid.scale_factor), 1) if has_integer_bounds else 1


def _allocate_budget(levels: tuple[float, ...], context: PlanningContext) -> _BudgetShares:
    """Choose between the exponential mechanism and narrowing histograms.

    The exponential mechanism needs a single table and pure ε. Unlike histograms, it splits its cost over the levels,
    and it is inaccurate in the tails.
    """
    if not context.is_single_table or context.is_gaussian or len(levels) > 1 or not 0.1 <= levels[0] <= 0.9:
        return _BudgetShares(row_count=0.06, narrowing=(0.18,) * 4, exponential_mechanism=0, interval=0.22)
    if levels == (0.5,):
        return _BudgetShares(row_count=0.05, narrowing=(), exponential_mechanism=0.75, interval=0.2)
    # Away from the median, the mechanism may select a point beyond the data, so histograms restrict it first.
    return _BudgetShares(row_count=0.05, narrowing=(0.12,) * 2, exponential_mechanism=0.54, interval=0.17)


def _estimate_quantiles(
    bounds: tuple[float, float],
    levels: tuple[float, ...],
    context: PlanningContext,
    row_counts: MultiplesHistogram,
    shares: _BudgetShares,
    run_step: StepRunner,
    _group_count: int,
) -> list[EstimateArray]:
    distinct_levels = sorted(set(levels))
    targets = _build_rank_targets(row_counts, run_step(np.empty(0)), np.array(distinct_levels))
    positions = _locate_targets(run_step, targets, shares, is_gaussian=context.is_gaussian)
    low, high = _estimate_position_interval(run_step, targets, positions, context.row_cluster_size)
    if targets.is_exact:
        # An empty group is then known to be empty: it has no position, and the widest interval.
        has_rows = targets.row_counts > 0
        positions = np.where(has_rows, positions, np.nan)
        low = np.where(has_rows, low, 0)
        high = np.where(has_rows, high, targets.max_position)
    is_unknown = np.isnan(positions)
    # The interval's histogram can correct the narrowing histograms, but the exponential mechanism is more precise.
    if not shares.exponential_mechanism:
        positions = np.clip(positions, low, high)
    positions = np.where(is_unknown, (low + high) / 2, positions)

    grid = row_counts.grid
    value, low, high = (
        np.clip(_convert_positions(grid, targets, level_positions), *bounds)
        for level_positions in _interpolate_positions(targets, positions, low, high)
    )
    mostly_noise = is_unknown.any(axis=2) | (high - low > (grid.high - grid.low) / 4)
    estimates = EstimateArray(value, low, high, mostly_noise)
    return [estimates.select_column(distinct_levels.index(level)) for level in levels]


def _interpolate_positions(
    targets: _RankTargets, positions: Float64Array, low: Float64Array, high: Float64Array
) -> tuple[Float64Array, Float64Array, Float64Array]:
    """Return one position for each level, in increasing order, with limits that allow for rounding to the lattice."""
    value = np.sort(targets.interpolate(np.round(positions)), axis=1)
    rounding_error = 0.0 if targets.is_lossless else 0.5
    low = np.minimum(targets.interpolate(low) - rounding_error, value)
    high = np.maximum(targets.interpolate(high) + rounding_error, value)
    return value, low, high


def _convert_positions(grid: Grid, targets: _RankTargets, positions: Float64Array) -> Float64Array:
    """Convert lattice `positions` to the column's units."""
    scaled_values = grid.low * grid.scale_factor + positions * targets.stride
    # Only non-negative powers of ten are exact in floating point.
    if grid.scale_factor >= 1:
        return scaled_values / grid.scale_factor
    return scaled_values * float(f"{1 / grid.scale_factor:.0e}")


# Stage 1: count the rows


def _build_rank_targets(
    histogram: MultiplesHistogram, aggregate: NoisyAggregate, levels: Float64Array
) -> _RankTargets:
    """Derive the targets from `aggregate`, which counts each group's integer and non-integer values."""
    counts = aggregate.values.reshape(-1, 2) / histogram.row_weight
    noise_stddev = math.sqrt(aggregate.variance) / histogram.row_weight
    row_counts = np.maximum(counts.sum(axis=1), 0)[:, None, None]
    levels = levels[None, :, None]
    is_exact = noise_stddev < _MAX_EXACT_STDDEV
    if is_exact:
        # A count of weighted rows may be fractional, so only counts that are close to an integer are rounded.
        is_near_integer = np.abs(row_counts - np.round(row_counts)) < 8 * noise_stddev + 1e-3
        row_counts = np.where(is_near_integer, np.round(row_counts), row_counts)
    fractional_index = levels * np.maximum(row_counts - 1, 0)
    ranks = np.concatenate((np.floor(fractional_index), np.ceil(fractional_index)), axis=2) + 0.5
    if is_exact:
        offsets = np.minimum(ranks, row_counts - np.minimum(row_counts, 1) / 2) - levels * row_counts
    else:
        offsets = 0.5 - levels

    total_stddev = noise_stddev * math.sqrt(len(counts))
    integer_count, other_count = counts.sum(axis=0)
    are_integers = bool(
        integer_count > 3 * total_stddev and other_count < min(4 * total_stddev + 1e-3, integer_count / 3)
    )
    stride = histogram.stride if are_integers else 1
    return _RankTargets(
        levels=levels,
        offsets=np.broadcast_to(offsets, ranks.shape),
        interpolation_weight=fractional_index[..., 0] % 1,
        row_counts=row_counts,
        noise_stddev=noise_stddev,
        is_exact=is_exact,
        is_lossless=stride > 1 and total_stddev < _MAX_EXACT_STDDEV,
        stride=stride,
        max_position=histogram.grid.max_index // stride,
        row_weight=histogram.row_weight,
    )


def _measure_rank_errors(run_step: StepRunner, targets: _RankTargets, edges: Float64Array) -> _RankErrors:
    """Run one histogram step. All of a group's `edges` cut the same histogram, so levels do not split its cost."""
    group_edges = np.clip(edges, 0, targets.max_position + 1).reshape(len(edges), -1)
    sort_order = np.argsort(group_edges, axis=1)
    sorted_edges = np.take_along_axis(group_edges, sort_order, axis=1)
    aggregate = run_step(((sorted_edges - 0.5) * targets.stride).ravel())
    # A bin between equal edges is known to be empty, so its noise is discarded.
    has_width = np.diff(sorted_edges, axis=1, prepend=0, append=targets.max_position + 1) > 0
    counts = aggregate.values.reshape(has_width.shape) * has_width / targets.row_weight
    rows_below, row_counts = _accumulate_bins(counts, sort_order, edges.shape)
    bins_below, bin_counts = _accumulate_bins(has_width.astype(np.float64), sort_order, edges.shape)
    levels = targets.levels[..., None]
    squared_weights = (1 - levels) ** 2 * bins_below + levels**2 * (bin_counts - bins_below)
    return _RankErrors(
        value=rows_below - levels * row_counts - targets.offsets[..., None],
        variance=squared_weights * aggregate.variance / targets.row_weight**2,
        row_counts=row_counts,
    )


def _accumulate_bins(
    bins: Float64Array, sort_order: _IndexArray, shape: tuple[int, ...]
) -> tuple[Float64Array, Float64Array]:
    """Return the sum of `bins` below each edge, in the edges' original order and `shape`, and each group's total."""
    cumulative_sums = np.cumsum(bins, axis=1)
    sums_below = np.empty(sort_order.shape)
    np.put_along_axis(sums_below, sort_order, cumulative_sums[:, :-1], axis=1)
    return sums_below.reshape(shape), cumulative_sums[:, -1, None, None, None]


# Stage 2: locate the targets


def _locate_targets(
    run_step: StepRunner, targets: _RankTargets, shares: _BudgetShares, *, is_gaussian: bool
) -> Float64Array:
    """Return the position of each target, or NaN where there are too few rows to locate it."""

    def predict_stddev(share: float) -> float:
        return float(targets.noise_stddev * (shares.row_count / share) ** (0.5 if is_gaussian else 1))

    if shares.narrowing:
        noise_stddev = predict_stddev(shares.narrowing[0])
        window, positions = _narrow_window(run_step, targets, len(shares.narrowing), noise_stddev)
        if not shares.exponential_mechanism:
            return positions
    else:
        window = _build_full_window(targets)
    return _run_exponential_mechanism(run_step, targets, window, predict_stddev(shares.exponential_mechanism))


def _run_exponential_mechanism(
    run_step: StepRunner, targets: _RankTargets, window: _SearchWindow, noise_stddev: float
) -> Float64Array:
    """Select each position from the candidates in `window`, which is extended by half its width on each side."""
    offsets = _move_targets_inward(targets, 8 * targets.levels.size * noise_stddev).offsets
    padding = (window.high - window.low) / 2
    min_candidates = (window.low - padding).min(axis=(1, 2))
    max_candidates = (window.high + padding).max(axis=(1, 2))
    limits = np.stack((min_candidates, max_candidates), axis=1)
    aggregate = run_step(np.concatenate(([targets.stride], limits.ravel() * targets.stride, offsets.ravel())))
    return aggregate.values.reshape(offsets.shape) / targets.stride


def _build_full_window(targets: _RankTargets) -> _SearchWindow:
    ranks = targets.ranks
    return _SearchWindow(
        low=np.zeros_like(ranks),
        high=np.full_like(ranks, targets.max_position + 1),
        low_error=-ranks,
        high_error=targets.row_counts - ranks,
    )


def _move_targets_inward(targets: _RankTargets, margin_rows: float) -> _RankTargets:
    """Keep each target `margin_rows` from both ends. Otherwise the empty range beyond the data would score as well."""
    if targets.is_exact:
        return targets
    ranks = targets.ranks
    margin = np.minimum(margin_rows, targets.row_counts / 4)
    return targets._replace(
        offsets=targets.offsets + np.clip(ranks, margin, targets.row_counts - margin) - ranks
    )


def _narrow_window(
    run_step: StepRunner, targets: _RankTargets, step_count: int, noise_stddev: float
) -> tuple[_SearchWindow, Float64Array]:
    """Run `step_count` histograms in nested windows. Return the last window and the precision-weighted positions."""
    targets = _move_targets_inward(targets, 2 * noise_stddev)
    window = _build_full_window(targets)
    step_positions = []
    precisions = []
    for _ in range(step_count):
        window, positions, variance = _run_narrowing_step(run_step, targets, window, noise_stddev)
        step_positions.append(positions)
        precisions.append(1 / (variance + 1e-9))
    clipped = np.clip(step_positions, window.low, window.high - 1)
    positions = clipped[-1] if targets.is_exact else np.average(clipped, axis=0, weights=np.array(precisions))
    is_unnarrowed = window.high - window.low > targets.max_position
    return window, np.where(is_unnarrowed, np.nan, positions)


def _run_narrowing_step(
    run_step: StepRunner, targets: _RankTargets, window: _SearchWindow, noise_stddev: float
) -> tuple[_SearchWindow, Float64Array, Float64Array]:
    """Return the next window, the interpolated position of each target, and the variance of that position's rank."""
    inner_edges = _choose_window_edges(targets, window, noise_stddev)
    errors = _measure_rank_errors(run_step, targets, inner_edges)
    edges = _pad_last_axis(window.low, inner_edges, window.high)
    edge_errors = _pad_last_axis(window.low_error, errors.value, window.high_error)
    low_index, high_index = _find_window_ends(targets, errors, inner_edges, noise_stddev)
    next_window = _SearchWindow(
        low=_take_along_last_axis(edges, low_index),
        high=_take_along_last_axis(edges, high_index),
        low_error=_take_along_last_axis(edge_errors, low_index),
        high_error=_take_along_last_axis(edge_errors, high_index),
    )
    positions, bin_row_counts = _find_zero_crossing(edges, edge_errors, targets.levels)
    # The error of linear interpolation is a fraction of the rows in the bin.
    return next_window, positions, errors.variance.mean(axis=-1) + (bin_row_counts / 8) ** 2


def _choose_window_edges(targets: _RankTargets, window: _SearchWindow, noise_stddev: float) -> Float64Array:
    """Return evenly spaced edges. Each bin adds noise, so a window with few rows gets few distinct edges."""
    signal_to_noise = np.maximum(window.high_error - window.low_error, 0) / max(noise_stddev, 1e-12)
    edge_count = np.clip(np.round((signal_to_noise / 1.5) ** (2 / 3)), 3, _EDGES_PER_TARGET)[..., None]
    fractions = (np.floor(np.arange(_EDGES_PER_TARGET) * edge_count / _EDGES_PER_TARGET) + 1) / (
        edge_count + 1
    )
    # Skewed values under a loose upper bound, such as incomes, lie close to the lower bound and need more edges there.
    is_skewed = (
        (window.low == 0)
        & (window.high < targets.max_position / 8)
        & (window.high_error > (0.9 - targets.levels) * targets.row_counts)
    )
    fractions = np.where(is_skewed[..., None], fractions**2.5, fractions)
    edges: Float64Array = np.round(window.low[..., None] + fractions * (window.high - window.low)[..., None])
    return edges


def _find_window_ends(
    targets: _RankTargets, errors: _RankErrors, edges: Float64Array, noise_stddev: float
) -> tuple[_IndexArray, _IndexArray]:
    """Return the indices of the next window's ends. Index 0 is the current low end, and `edges` start at 1."""
    margin = _WINDOW_STDDEVS * np.sqrt(errors.variance)
    low = _count_leading_true(errors.value < -margin)
    high = _EDGES_PER_TARGET + 1 - _count_leading_true((errors.value > margin)[..., ::-1])

    # In a thin tail, no edge is significantly past the target. There the window ends at the first bin that looks empty.
    looks_empty = (np.diff(edges) > 0) & (np.diff(errors.value) < noise_stddev)
    bin_starts = np.arange(1, _EDGES_PER_TARGET)
    tail_high = np.where(looks_empty & (bin_starts >= low[..., None]), bin_starts + 1, _EDGES_PER_TARGET + 1)
    tail_low = np.where(looks_empty & (bin_starts < high[..., None]), bin_starts, 0)

    # A tail is thin if the rows beyond the target are within the noise while the rows on its other side are not.
    rows_below = targets.ranks[..., None]
    rows_above = errors.row_counts - rows_below
    in_upper_tail = (
        (rows_above < 2 * margin).any(axis=-1)
        & (rows_below > 2 * margin).any(axis=-1)
        & (targets.levels > 0.6)
    )
    in_lower_tail = (
        (rows_below < 2 * margin).any(axis=-1)
        & (rows_above > 2 * margin).any(axis=-1)
        & (targets.levels < 0.4)
    )
    return (
        np.where(in_lower_tail, np.maximum(low, tail_low.max(axis=-1)), low),
        np.where(in_upper_tail, np.minimum(high, tail_high.min(axis=-1)), high),
    )


def _find_zero_crossing(
    edges: Float64Array, edge_errors: Float64Array, levels: Float64Array
) -> tuple[Float64Array, Float64Array]:
    """Return where the rank error first crosses zero, searching from the bulk of the data, and that bin's row count."""
    inner_errors = edge_errors[..., 1:-1]
    bin_index = np.where(
        levels >= 0.5,
        _count_leading_true(inner_errors < 0),
        _EDGES_PER_TARGET - _count_leading_true(inner_errors[..., ::-1] > 0),
    )
    rows_below = np.maximum(-_take_along_last_axis(edge_errors, bin_index), 1e-9)
    rows_above = np.maximum(_take_along_last_axis(edge_errors, bin_index + 1), 1e-9)
    low = _take_along_last_axis(edges, bin_index)
    high = _take_along_last_axis(edges, bin_index + 1)
    positions = low + (high - low) * rows_below / (rows_below + rows_above) - 0.5
    return np.clip(positions, low, np.maximum(high - 1, low)), rows_below + rows_above


# Stage 3: measure the confidence interval


def _estimate_position_interval(
    run_step: StepRunner, targets: _RankTargets, positions: Float64Array, cluster_size: int
) -> tuple[Float64Array, Float64Array]:
    """Return the 95% confidence limits of each target's position, from one histogram centered on `positions`.

    This is a fixed-sequence test. Edges are tested from the outside in, each at 2.5%, until one is not significant.
    A limit is wrong only if the first edge past the true quantile is significant, so the number of edges needs no
    correction, and a poor estimate only widens the interval. `cluster_size` is as in `ErrorModel`.
    """
    end = targets.max_position + 1
    centers = np.nan_to_num(positions, nan=targets.max_position / 2).round()
    distances = _choose_edge_distances(targets, centers, cluster_size)
    edges = np.concatenate(
        (centers[..., None] - distances[..., ::-1], centers[..., None] + 1 + distances), axis=-1
    )
    edges = np.clip(edges, 0, end)
    errors = _measure_rank_errors(run_step, targets, edges)
    rank_errors = errors.value
    margin = _INTERVAL_STDDEVS * np.sqrt(errors.variance)
    if cluster_size:
        max_row_counts = np.maximum(errors.row_counts, 0) + margin.max(axis=-1, keepdims=True)
        # The population's quantile has the rank level × row count, with no offset.
        rank_errors = rank_errors + targets.offsets[..., None]
        sampling_margin = _compute_sampling_margin(targets.levels, max_row_counts[..., 0], cluster_size)
        margin = np.hypot(margin, sampling_margin[..., None])
    # Ranks are integers, and the quantile may lie anywhere between two rows.
    margin = margin + 0.5 * (cluster_size or not targets.is_exact)

    is_below = (rank_errors < -margin) | (edges == 0)
    is_above = (rank_errors > margin) | (edges == end)
    edges = _pad_last_axis(0, edges, end)
    low = _take_along_last_axis(edges, _count_leading_true(is_below))
    high = _take_along_last_axis(edges, _EDGES_PER_TARGET + 1 - _count_leading_true(is_above[..., ::-1])) - 1
    return np.minimum(low, high), np.maximum(low, high)


def _compute_sampling_margin(
    levels: Float64Array, row_counts: Float64Array, cluster_size: int
) -> Float64Array:
    """Return a 95% bound on the error of a binomial rank, with a skewness term, for perfectly correlated clusters."""
    skewness_term = (NORMAL_CRITICAL_VALUE**2 - 1) / 6 * np.abs(1 - 2 * levels) * cluster_size
    return NORMAL_CRITICAL_VALUE * np.sqrt(cluster_size * row_counts * levels * (1 - levels)) + skewness_term


def _choose_edge_distances(targets: _RankTargets, centers: Float64Array, cluster_size: int) -> Float64Array:
    """Return a geometric sequence of distances from `centers` that spans the likely half-widths of the interval.

    Each distinct edge adds noise, so there are fewer when noise is the main error.
    """
    noise_stddev = targets.noise_stddev * np.sqrt(targets.levels.size)
    row_counts = np.maximum(targets.row_counts, 1)
    rank_error = np.hypot(
        noise_stddev, _compute_sampling_margin(targets.levels, targets.row_counts, cluster_size)
    )
    relative_error = np.minimum(rank_error / row_counts, 1)
    span = _estimate_span(targets, centers)
    # Uniform values would need `relative_error` of their span. Concentrated values need less, and tails need more.
    tail_mass = np.maximum(np.minimum(targets.levels, 1 - targets.levels), 0.01)
    nearest = np.maximum(span * relative_error / np.sqrt(tail_mass) / 80, 1)[..., None]
    farthest = np.sqrt(span * targets.max_position) * np.minimum(
        (relative_error + 8 / row_counts) / tail_mass, 0.3
    )
    edge_count = np.round(6 * np.maximum(rank_error, 10) / max(noise_stddev, 1e-12))
    edge_count = np.clip(edge_count, 6, _EDGES_PER_SIDE)[..., None]
    exponents = np.floor(np.arange(_EDGES_PER_SIDE) * edge_count / _EDGES_PER_SIDE) / (edge_count - 1)
    distances: Float64Array = (
        np.round(nearest * (np.maximum(farthest, 2)[..., None] / nearest) ** exponents) - 1
    )
    return distances


def _estimate_span(targets: _RankTargets, centers: Float64Array) -> Float64Array:
    """Return how many positions the values may span. An estimate near a bound implies a narrow span."""
    levels = np.clip(targets.levels, 0.01, 0.99)
    uniform_span = np.minimum(centers / levels, (targets.max_position - centers) / (1 - levels))
    span: Float64Array = np.clip(10 * uniform_span, targets.max_position / 1e4, targets.max_position)
    return span


# Array helpers


def _count_leading_true(mask: NDArray[np.bool_]) -> _IndexArray:
    """Return the number of true elements before the first false one along the last axis."""
    counts: _IndexArray = np.logical_and.accumulate(mask, axis=-1).sum(axis=-1)
    return counts


def _take_along_last_axis(array: Float64Array, indices: _IndexArray) -> Float64Array:
    return np.take_along_axis(array, indices[..., None], axis=-1)[..., 0]


def _pad_last_axis(
    first: Float64Array | float, inner: Float64Array, last: Float64Array | float
) -> Float64Array:
    """Return `inner` with `first` prepended and `last` appended along the last axis."""
    prefix, suffix = (np.broadcast_to(padding, inner.shape[:-1])[..., None] for padding in (first, last))
    return np.concatenate((prefix, inner, suffix), axis=-1)
