"""Aggregates for quantiles, computed from the weight of the rows at each point of a fine public grid.

Claim for the histograms: a privacy unit changes them by at most `l1_sensitivity`, for any parameters. It adds at
most that much weight to the points, and a point's bin depends only on the parameters.

Claim for the exponential mechanism (McSherry and Talwar 2007): with `Laplace` noise of scale s, all selections
together are (l1_sensitivity / s)-DP. A candidate covers the ranks from the weight below it to the weight up to and
including it. Its distance d is how far the target rank, level × weight + shift, lies outside that range, and it is
sampled exactly with probability ∝ exp(−d / scale). A unit that adds weight w to a group raises the target by
level × w and each rank by 0 to w, so every d changes by at most m × w, where m = max(level, 1 − level). With
scale = 2 m s k for each of the group's k selections, each costs w / (s k). A unit's w add up to at most
`l1_sensitivity` over all groups.
"""

import itertools
import math
from fractions import Fraction
from typing import ClassVar, NamedTuple, Self

import numpy as np
from msgspec.structs import replace

from veilsum.aggregates.base import QUANTIZATION_LEVELS, BaseAggregate, SelectionAggregate
from veilsum.aggregates.contribution_bounds import RowBound
from veilsum.aggregates.grouped import CountBlock, GroupedSums
from veilsum.aggregates.grouping import Grid, Grouping, count_groups
from veilsum.noise import Laplace, csprng, samplers
from veilsum.plan import (
    MAX_UNITS,
    BoundedValues,
    Dataset,
    EvaluationContext,
    Float64Array,
    Int64Array,
    NoisyAggregate,
    SelectedKeys,
)
from veilsum.sql.expressions import Expr

MIN_ROW_WEIGHT = 2**8

# Abstaining has this many times the base measure of all candidates, and the largest possible distance. It therefore
# usually wins in a group that is too small to estimate, and almost never otherwise.
ABSTENTION_WEIGHT = 16

# The sampler's segments are a quarter of a scale wide, out to 40 scales on each side. This affects only speed.
_SEGMENTS_PER_SCALE = 4
_SEGMENTS_PER_SIDE = 40 * _SEGMENTS_PER_SCALE

# The occupied points of `GridAggregate.grid_counts`: their sorted flat indices, and their weights as one column.
GridWeights = tuple[Int64Array, Int64Array]


class GridAggregate(BaseAggregate, frozen=True, kw_only=True):
    """An aggregate of weights on `grid`. Each row has the weight `row_weight` at one point in one group."""

    grid: Grid
    groupings: tuple[Grouping, ...] = ()
    where: Expr | None = None
    contribution_bound: RowBound | None = None

    @property
    def rows_per_unit(self) -> int:
        return self.contribution_bound.max_rows if self.contribution_bound else 1

    @property
    def row_weight(self) -> int:
        return max(QUANTIZATION_LEVELS // self.rows_per_unit, MIN_ROW_WEIGHT)

    @property
    def grid_counts(self) -> GroupedSums:
        """The weight at each point of each group. This aggregate enforces the sensitivities."""
        count = CountBlock(self.row_weight, self.grid.value)
        return GroupedSums((count,), (*self.groupings, self.grid), self.where, self.contribution_bound)

    @property
    def group_count(self) -> int:
        return count_groups(self.groupings)

    @property
    def l1_sensitivity(self) -> int:
        return self.row_weight * self.rows_per_unit

    @property
    def l2_sensitivity_squared(self) -> int:
        return self.l1_sensitivity**2

    @property
    def row_condition(self) -> Expr | None:
        return self.where

    def apply_selected_keys(self, selected_keys: SelectedKeys) -> Self:
        groupings = tuple(grouping.apply_selected_keys(selected_keys) for grouping in self.groupings)
        return replace(self, groupings=groupings)

    def validate_dataset(self, dataset: Dataset, context: EvaluationContext) -> None:
        self.grid_counts.validate_dataset(dataset, context)

    def get_grid_weights(self, dataset: Dataset, context: EvaluationContext) -> GridWeights:
        """Return the occupied points and their weights. Consecutive steps on one grid share one query."""
        grid_counts = self.grid_counts
        return context.get_cached(
            grid_counts, lambda: grid_counts.compute_sparse_sums(dataset.as_table()), slot="grid_weights"
        )


class RankHistogram(GridAggregate, frozen=True, kw_only=True):
    """For each group, the weight in each bin. The parameters are `edge_count` bin edges for each group.

    After the edges are sorted, bin i holds the points p with edge[i − 1] ≤ p < edge[i]. The first and last bins are
    open-ended, so each point is in exactly one bin for any edges.
    """

    tag: ClassVar[str] = "rank_histogram"

    edge_count: int

    @property
    def output_size(self) -> int:
        return self.group_count * (self.edge_count + 1)

    @property
    def parameter_count(self) -> int:
        return self.group_count * self.edge_count

    def compute_sums(
        self, dataset: Dataset, parameters: Float64Array, context: EvaluationContext
    ) -> Int64Array:
        indices, weights = self.get_grid_weights(dataset, context)
        group_starts = self.grid.group_count * np.arange(self.group_count + 1)
        return self._sum_bins(indices, weights[:, 0], group_starts, parameters)

    def _sum_bins(
        self, indices: Int64Array, weights: Int64Array, group_starts: Int64Array, parameters: Float64Array
    ) -> Int64Array:
        edges = np.ceil(np.clip(np.nan_to_num(parameters), 0, self.grid.group_count - 1)).astype(np.int64)
        sorted_edges = np.sort(edges.reshape(self.group_count, self.edge_count), axis=1)
        bin_starts = group_starts[:-1, None] + np.pad(sorted_edges, ((0, 0), (1, 0)))
        return _sum_between_cuts(indices, weights, np.append(bin_starts, group_starts[-1]))


class MultiplesHistogram(RankHistogram, frozen=True, kw_only=True):
    """Two fixed bins for each group: the points that are multiples of `stride`, then the other points."""

    tag: ClassVar[str] = "stride_histogram"

    stride: int
    edge_count: int = 1

    @property
    def parameter_count(self) -> int:
        return 0

    def _sum_bins(
        self, indices: Int64Array, weights: Int64Array, group_starts: Int64Array, parameters: Float64Array
    ) -> Int64Array:
        is_multiple = indices % self.grid.group_count % self.stride == 0
        multiple_weights = _sum_between_cuts(indices, weights * is_multiple, group_starts)
        group_weights = _sum_between_cuts(indices, weights, group_starts)
        return np.column_stack((multiple_weights, group_weights - multiple_weights)).ravel()


class ExponentialQuantiles(SelectionAggregate, GridAggregate, frozen=True, kw_only=True):
    """For each group and level, two grid points selected by the exponential mechanism, on a single table.

    The parameters are a stride, then two limits for each group, then a shift in rows for each output point. The
    candidates are the multiples of the stride within the limits, and a point's target is the rank
    level × rows + shift. Two equal shifts share one selection. An output of NaN means that the mechanism abstained.
    `Laplace` noise of scale s stands for a pure ε of l1_sensitivity / s for all selections together.
    """

    tag: ClassVar[str] = "exponential_quantiles"

    levels: tuple[float, ...]

    @property
    def output_size(self) -> int:
        return self.group_count * len(self.levels) * 2

    @property
    def parameter_count(self) -> int:
        return 1 + 2 * self.group_count + self.output_size

    def compute_bounded_values(
        self, dataset: Dataset, parameters: Float64Array, context: EvaluationContext
    ) -> BoundedValues:
        indices, weights = self.get_grid_weights(dataset, context)
        return dict(zip(indices.tolist(), weights[:, 0].tolist(), strict=True))

    def run_selection(
        self,
        dataset: Dataset,
        parameters: Float64Array,
        context: EvaluationContext,
        noise: Laplace,
        row_multiplier: int,
    ) -> NoisyAggregate:
        indices, weights = self.get_grid_weights(dataset, context)
        if row_multiplier != 1:  # avoids copying up to one weight for each row
            weights = weights * row_multiplier
        return NoisyAggregate(select_quantiles(self, noise, (indices, weights), parameters), noise)


class QuantileCandidates(NamedTuple):
    """The candidate points from `low` to `high`. Points above `high` stand for abstaining."""

    low: int
    high: int
    occupied_points: Int64Array  # sorted, and possibly repeated
    ranks: Int64Array  # the weight before each occupied point, then the total weight

    @classmethod
    def from_weights(cls, points: Int64Array, weights: Int64Array, low: int, high: int) -> Self:
        """Return the candidates for sorted `points`. Weight outside [low, high] moves to the nearer limit."""
        return cls(low, high, np.clip(points, low, high), _compute_prefix_sums(weights))

    @property
    def total_weight(self) -> int:
        return int(self.ranks[-1])

    def get_rank_range(self, first: Int64Array, last: Int64Array) -> tuple[Int64Array, Int64Array]:
        """Return the weight below each point of `first`, and the weight up to and including each point of `last`.

        For abstaining, these are the total weight and 0, which gives it the largest distance from any target.
        """
        lower_ranks = self.ranks[self.occupied_points.searchsorted(first)]
        upper_ranks = self.ranks[self.occupied_points.searchsorted(last, "right")]
        is_candidate = first <= self.high
        return lower_ranks, upper_ranks * is_candidate


class _QuantileParameters(NamedTuple):
    stride: int
    limits: Int64Array  # shaped (groups, 2), in strides
    shifts: Float64Array  # shaped (groups, levels, 2), in rows


def select_quantiles(
    aggregate: ExponentialQuantiles, noise: Laplace, grid_weights: GridWeights, parameters: Float64Array
) -> Float64Array:
    """Return two grid points for each group and level, or NaN where the mechanism abstains."""
    indices, weights = grid_weights
    point_count = aggregate.grid.group_count
    stride, limits, shifts = _parse_quantile_parameters(aggregate, parameters)
    group_starts = np.searchsorted(indices, point_count * np.arange(aggregate.group_count + 1))
    selected: list[float] = []
    for group, (start, stop) in enumerate(itertools.pairwise(group_starts)):
        nearest_points = (indices[start:stop] - group * point_count + stride // 2) // stride
        low, high = limits[group].tolist()
        candidates = QuantileCandidates.from_weights(nearest_points, weights[start:stop, 0], low, high)
        selected += _select_group_quantiles(aggregate, noise, candidates, shifts[group].tolist())
    return np.array(selected, np.float64) * stride


def sample_candidate(candidates: QuantileCandidates, target: Fraction, scale: Fraction) -> float:
    """Sample a point with probability ∝ exp(−distance / scale) by rejection. Return NaN for abstaining.

    Each candidate has an integer envelope of height at least `max_height` × exp(−distance / scale). A unit square
    under the envelopes is drawn uniformly, and is accepted if (its level + U) / max_height < exp(−distance / scale)
    for a uniform real U, which `samplers.is_below_exp` decides exactly. Floating-point error therefore affects only
    the rejection rate. So does the division into segments, in which all candidates have the height of the nearest.
    """
    starts = _compute_segment_starts(candidates, target, scale)
    abstention_length = ABSTENTION_WEIGHT * (candidates.high + 1 - candidates.low)
    lengths = np.append(np.diff(starts), abstention_length)
    max_height = 2**62 >> int(lengths.sum()).bit_length()
    lower_ranks, upper_ranks = candidates.get_rank_range(starts, starts + lengths - 1)
    min_exponents = _compute_rank_distances(lower_ranks, upper_ranks, target) / float(scale)
    envelope = (samplers.approximate_exp(min_exponents) + samplers.FLOAT_MARGIN) * max_height + 1
    heights = np.minimum(envelope, max_height).astype(np.int64)
    cumulative_areas = np.cumsum(heights * lengths)
    while True:
        proposal = int(csprng.draw_uniform_below(cumulative_areas[-1:])[0])
        segment = int(np.searchsorted(cumulative_areas, proposal, side="right"))
        offset, level = divmod(int(cumulative_areas[segment]) - 1 - proposal, int(heights[segment]))
        point = starts[segment : segment + 1] + offset
        lower_rank, upper_rank = (int(ranks[0]) for ranks in candidates.get_rank_range(point, point))
        exponent = max(lower_rank - target, target - upper_rank, Fraction(0)) / scale
        is_accepted = samplers.is_below_exp(
            np.array([float(exponent)]), [exponent].__getitem__, np.array([level]), max_height
        )
        if is_accepted[0]:
            return float(point[0]) if point[0] <= candidates.high else math.nan


def _parse_quantile_parameters(
    aggregate: ExponentialQuantiles, parameters: Float64Array
) -> _QuantileParameters:
    """Return a valid stride, limits and shifts for any `parameters`."""
    finite = np.clip(np.nan_to_num(parameters), -MAX_UNITS, MAX_UNITS)
    group_count = aggregate.group_count
    shifts_start = 1 + 2 * group_count
    stride = max(int(finite[0]), 1)
    limits = np.clip(finite[1:shifts_start], 0, aggregate.grid.max_index).astype(np.int64) // stride
    return _QuantileParameters(
        stride, np.sort(limits.reshape(group_count, 2)), finite[shifts_start:].reshape(group_count, -1, 2)
    )


def _select_group_quantiles(
    aggregate: ExponentialQuantiles, noise: Laplace, candidates: QuantileCandidates, shifts: list[list[float]]
) -> list[float]:
    """Return one group's point for each level and shift. Equal (level, shift) pairs share one selection."""
    requested = [
        (level, shift) for level, pair in zip(aggregate.levels, shifts, strict=True) for shift in pair
    ]
    distinct = set(requested)
    total_weight = candidates.total_weight
    points = {}
    for level_and_shift in distinct:
        level, shift = map(Fraction, level_and_shift)
        scale = 2 * max(level, 1 - level) * noise.scale * len(distinct)
        # A target outside the ranks adds a constant to every distance, so clipping it changes no probability.
        target = level * total_weight + shift * aggregate.row_weight
        clipped_target = min(max(target, Fraction(0)), Fraction(total_weight))
        points[level_and_shift] = sample_candidate(candidates, clipped_target, scale)
    return [points[level_and_shift] for level_and_shift in requested]


def _compute_segment_starts(candidates: QuantileCandidates, target: Fraction, scale: Fraction) -> Int64Array:
    """Return the first point of each segment. The last segment stands for abstaining.

    Rank thresholds are spaced evenly around `target`. A point at which the rank reaches a threshold is a segment by
    itself, so no longer segment has ranks on both sides of one.
    """
    total_weight = candidates.total_weight
    spacing = min(math.ceil(scale / _SEGMENTS_PER_SCALE), total_weight // _SEGMENTS_PER_SIDE + 1)
    thresholds = math.floor(target) + spacing * np.arange(-_SEGMENTS_PER_SIDE, _SEGMENTS_PER_SIDE + 2)
    thresholds = thresholds[(thresholds > 0) & (thresholds <= total_weight)]
    crossings = candidates.occupied_points[candidates.ranks.searchsorted(thresholds) - 1]
    limits = [candidates.low, candidates.high + 1]
    starts: Int64Array = np.sort(np.concatenate((limits, crossings, crossings + 1)))
    is_distinct = np.append(True, starts[1:] != starts[:-1])
    return starts.compress(is_distinct)


def _compute_rank_distances(
    lower_ranks: Int64Array, upper_ranks: Int64Array, target: Fraction
) -> Float64Array:
    """Return how far `target` lies outside each rank range, to within a few roundings.

    The integers are subtracted exactly before anything is converted to a float.
    """
    floor = math.floor(target)
    ceiling = math.ceil(target)
    above_target = (lower_ranks - ceiling) + float(ceiling - target)
    below_target = (floor - upper_ranks) + float(target - floor)
    distances: Float64Array = np.maximum(np.maximum(above_target, below_target), 0)
    return distances


def _sum_between_cuts(indices: Int64Array, weights: Int64Array, cuts: Int64Array) -> Int64Array:
    """Return the weight from each of the sorted `cuts` up to, but excluding, the next."""
    return np.diff(_compute_prefix_sums(weights)[np.searchsorted(indices, cuts)])


def _compute_prefix_sums(weights: Int64Array) -> Int64Array:
    """Return the sum of the weights before each index, then the total."""
    prefix_sums = np.zeros(len(weights) + 1, np.int64)
    np.cumsum(weights, out=prefix_sums[1:])
    return prefix_sums
