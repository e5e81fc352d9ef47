"""Estimate a column's clipping bounds, or a contribution bound, for later releases to use.

A range takes six histograms. The first counts the rows. One with a bin for each power of two finds the bulk of the
values, whatever their sign and magnitude, and two with equal bins refine it. One whose bins double in width away
from the bulk follows both tails for as long as they exceed the noise. The last counts the values outside the result.

A contribution bound takes one histogram of the privacy units' contributions. Raising the bound by one removes one
unit of bias for each privacy unit above it, and adds about 1/ε of noise. The best bound therefore has a few times
1/ε units above it, which is where the histogram's tail falls below its noise.

The choice of edges and of the result depends only on earlier noisy histograms, so it is post-processing.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from veilsum.aggregates.base import QUANTIZATION_LEVELS
from veilsum.aggregates.grouping import Grid
from veilsum.aggregates.privacy_units import ContributionHistogram
from veilsum.aggregates.quantiles import RankHistogram
from veilsum.analyses.base import build_row_bound, choose_plan, describe_row_weighting, parse_filter
from veilsum.config.overrides import NO_RANGE
from veilsum.config.requests import BoundsEstimate, BoundsRequest
from veilsum.config.schema import MAX_CONTRIBUTION_BOUND, PrivacyUnit, StudyConfig
from veilsum.errors import QueryError
from veilsum.noise import Laplace
from veilsum.plan import Float64Array, Int64Array, NoisyAggregate, Plan, StepRunner, WeightedAggregates
from veilsum.sql.expressions import (
    ClippedTail,
    ClippedTails,
    Column,
    Expr,
    Operator,
    build_literal,
    find_column,
    format_number,
)

_FALSE_POSITIVE_RATE = 1e-4  # The probability that any empty bin of a histogram appears occupied.
_BULK_FRACTION = 0.75
_MAX_GAP_BINS = 12  # Beyond a longer gap, a bin counts only if it is significant at `_FALSE_POSITIVE_RATE`.

_MAX_MAGNITUDE = 1e30  # As for declared bounds.
_MIN_MAGNITUDE = 1e-29  # Anything smaller counts as zero.
_POWERS_OF_TWO = 2.0 ** np.arange(-100, 101)
_REFINEMENT_BIN_COUNT = 256
_RANGE_STEP_SHARES = (0.05, 0.3, 0.14, 0.14, 0.28, 0.09)  # Of the six histograms, in order.
# The rows that a range may clip undetected, in standard deviations of the last histogram's noise. The histogram that
# follows the tails is three times as precise.
_HIDDEN_TAIL_STDDEVS = 1 / 3
_TAIL_EXCESS_RATIO = 2  # The mean excess over a threshold, relative to it, of a Pareto tail with index 1.5.

_LOG_GRID_KNEES = [10.0**exponent for exponent in range(-30, 31, 6)]
_LOG_GRID_SCALE_FACTOR = 2.0**44
_MAX_FINITE_EDGE = 1e300

_ROUND_MANTISSAS = (1, 1.5, 2, 3, 4, 5, 6, 8)

type _Range = tuple[float, float]


class _NoisyHistogram(NamedTuple):
    """Noisy counts of rows or privacy units.

    Attributes:
        counts: The count in each bin.
        noise_stddev: The standard deviation of one bin's noise.
        tail_scale: The scale of the noise's exponential tails, or 0 if it is Gaussian.
    """

    counts: Float64Array
    noise_stddev: float
    tail_scale: float

    @classmethod
    def from_aggregate(cls, aggregate: NoisyAggregate, steps_per_count: int) -> Self:
        tail_scale = float(aggregate.noise.scale) if isinstance(aggregate.noise, Laplace) else 0.0
        return cls(
            counts=aggregate.values / steps_per_count,
            noise_stddev=math.sqrt(aggregate.variance) / steps_per_count,
            tail_scale=tail_scale / steps_per_count,
        )

    def find_bulk(
        self, total_count: float, false_positive_rate: float = _FALSE_POSITIVE_RATE
    ) -> tuple[int, int] | None:
        """Return the first and last of the bins that hold most of `total_count`, or None if no bin is significant.

        Adjacent bins are merged into larger blocks until the significant blocks hold that much.
        """
        bulk = None
        bulk_count = 0.0
        for block_size in (1, 2, 4, 8, 16, 32)[: max(len(self.counts).bit_length() - 3, 1)]:
            starts, count = self._find_occupied_blocks(block_size, false_positive_rate)
            if count > 1.1 * bulk_count:
                bulk = self._trim_empty_bins(int(starts[0]), int(starts[-1]) + block_size - 1)
                bulk_count = count
            if bulk and bulk_count >= _BULK_FRACTION * total_count:
                break
        return bulk

    def find_last_occupied_bin(self, start_index: int) -> int:
        """Return the last significant bin from `start_index` on, or a later one nearby that is probably occupied."""
        last_index = start_index
        for block_size in (1, 4):
            starts, _ = self._find_occupied_blocks(block_size, _FALSE_POSITIVE_RATE)
            if starts.size and (first_index := int(starts[-1])) > last_index:
                _, last_index = self._trim_empty_bins(first_index, first_index + block_size - 1)
        # A false positive costs more after a longer gap, so the threshold rises with the gap.
        thresholds = self._compute_threshold(np.arange(1.0, _MAX_GAP_BINS + 1))
        while True:
            next_counts = self.counts[last_index + 1 : last_index + 1 + _MAX_GAP_BINS]
            occupied = np.flatnonzero(next_counts > thresholds[: len(next_counts)])
            if not occupied.size:
                return last_index
            last_index += int(occupied[-1]) + 1

    def describe_fraction(self, selected_counts: Float64Array) -> str:
        """Describe the fraction of the total that is in `selected_counts`, as an upper bound if noise dominates it."""
        count = float(selected_counts.sum())
        stddev = self.noise_stddev * math.sqrt(len(selected_counts))
        total = max(float(self.counts.sum()), count, 1e-9)
        if count > 2 * stddev + 1e-3:
            return f"about {_format_percent(count / total)}"
        return f"probably under {_format_percent(min((max(count, 0) + 2 * stddev) / total, 1))}"

    def _compute_threshold(self, log_odds: float | Float64Array, block_size: int = 1) -> Float64Array:
        """Return a bound that noise in `block_size` bins exceeds with probability about exp(−log_odds) or less."""
        return (
            np.hypot(self.noise_stddev * np.sqrt(2 * log_odds * block_size), self.tail_scale * log_odds)
            + 1e-3
        )

    def _find_occupied_blocks(self, block_size: int, false_positive_rate: float) -> tuple[Int64Array, float]:
        """Return the first bin of each significant block of `block_size` bins, and the total count of those blocks."""
        starts = np.arange(0, len(self.counts), block_size)
        block_counts = np.add.reduceat(self.counts, starts)
        threshold = self._compute_threshold(math.log(len(starts) / false_positive_rate), block_size)
        is_occupied = block_counts > threshold
        return starts[is_occupied], float(block_counts[is_occupied].sum())

    def _trim_empty_bins(self, first_index: int, last_index: int) -> tuple[int, int]:
        """Return the range of bins without those at either end whose counts do not exceed the noise."""
        is_occupied = self.counts[first_index : last_index + 1] > 1.5 * self.noise_stddev + 1e-3
        occupied = first_index + np.flatnonzero(is_occupied)
        if occupied.size:
            return int(occupied[0]), int(occupied[-1])
        return first_index, min(last_index, len(self.counts) - 1)


type _HistogramRunner = Callable[[Float64Array], _NoisyHistogram]  # Runs one step with the given edges.


class _BoundsSearch(NamedTuple):
    """The steps of a search before they are calibrated, and its estimator."""

    steps: WeightedAggregates
    bound_description: str
    estimate: Callable[[StepRunner], BoundsEstimate]


def plan_bounds(
    config: StudyConfig, request: BoundsRequest
) -> tuple[Plan, Callable[[StepRunner], BoundsEstimate]]:
    """Return the plan of a `find` request and its estimator."""
    where = parse_filter(request.where, config.columns)
    if request.find == "range":
        search = _plan_range(config, request, where)
    else:
        search = _plan_contribution_bound(config, request, where)
    sites_per_person = config.trust.sites_per_person
    plan = choose_plan(
        lambda _: search.steps,
        request.cost,
        sites_per_person,
        [search.bound_description],
        sites_per_person=sites_per_person,
        # A search is limited by its noisiest steps, and the last step has one of the smallest shares.
        select_steps=lambda steps: steps[-1:],
    )
    return plan, search.estimate


def _get_requested_column(config: StudyConfig, request: BoundsRequest) -> Column:
    if request.column is None:
        raise QueryError(f'Finding {request.find} needs a column. Add column = "…".')
    return find_column(config.columns, request.column)


def _format_percent(fraction: float) -> str:
    """Format `fraction` as a percentage with two significant digits, and at least 0.01%."""
    percent = float(f"{100 * fraction:.2g}")
    return f"{max(percent, 0.01):g}%"


# Clipping bounds


def _plan_range(config: StudyConfig, request: BoundsRequest, where: Expr | None) -> _BoundsSearch:
    column = _get_requested_column(config, request)
    if column.value.kind != "number":
        raise QueryError(f"Only numbers have a range to find, but {column.name} is {column.value.kind}.")
    if config.declarations[column.name].values:
        raise QueryError(f"{column.name} lists its values, so it has no range to find. Use it as it is.")
    aggregate = RankHistogram(
        grid=_build_log_grid(column.value),
        where=where,
        contribution_bound=build_row_bound(config),
        edge_count=2 * len(_POWERS_OF_TWO) + 3,
    )
    steps = [(aggregate, share) for share in _RANGE_STEP_SHARES]
    return _BoundsSearch(
        steps, describe_row_weighting(config), functools.partial(_estimate_range, column, aggregate)
    )


def _build_log_grid(value: Expr) -> Grid:
    """Return a grid that resolves about ten digits of `value` at any magnitude from 1e-30 to 1e30.

    The sum over the knees of x / (|x| + knee) increases much like a signed logarithm, and needs only the arithmetic
    that every engine has.
    """

    def apply_operator(operator: Operator, *arguments: Expr) -> Expr:
        return Expr(operator, "number", arguments)

    magnitude = apply_operator("abs", value)
    terms = [
        apply_operator("/", value, apply_operator("+", magnitude, build_literal(knee)))
        for knee in _LOG_GRID_KNEES
    ]
    total = functools.reduce(functools.partial(apply_operator, "+"), terms)
    # An infinite value makes the sum null. The value itself is then used, and the grid clips it.
    transformed = apply_operator("coalesce", total, value)
    return Grid(transformed, -len(_LOG_GRID_KNEES), len(_LOG_GRID_KNEES), _LOG_GRID_SCALE_FACTOR)


def _measure_histogram(
    run_step: StepRunner, aggregate: RankHistogram, edges: Float64Array
) -> _NoisyHistogram:
    """Run one step for the bins between sorted `edges`. The first and last bins include the values beyond them."""
    inner_edges = np.clip(edges[1:-1], -_MAX_FINITE_EDGE, _MAX_FINITE_EDGE)
    transformed = sum(inner_edges / (np.abs(inner_edges) + knee) for knee in _LOG_GRID_KNEES)
    grid_points = np.floor((transformed + len(_LOG_GRID_KNEES)) * _LOG_GRID_SCALE_FACTOR + 0.5)
    unused_edges = np.full(aggregate.edge_count - len(inner_edges), np.inf)
    histogram = _NoisyHistogram.from_aggregate(
        run_step(np.append(grid_points, unused_edges)), aggregate.row_weight
    )
    return histogram._replace(counts=histogram.counts[: len(edges) - 1])


def _estimate_range(column: Column, aggregate: RankHistogram, run_step: StepRunner) -> BoundsEstimate:
    measure_histogram = functools.partial(_measure_histogram, run_step, aggregate)
    limits = column.bounds or (-_MAX_MAGNITUDE, _MAX_MAGNITUDE)
    if limits[0] == limits[1]:
        return BoundsEstimate(ranges={column.name: limits})
    row_count = float(measure_histogram(np.array(limits)).counts[0])
    bulk = _find_bulk_range(measure_histogram, limits, row_count, has_bounds=column.bounds is not None)
    if bulk is None:
        return _build_fallback_range(column, "values")
    full_range = _extend_over_tails(measure_histogram, bulk, limits)
    if max(map(abs, full_range)) < _MIN_MAGNITUDE:
        return _build_fallback_range(column, "values other than 0")
    low, high = _round_outward(full_range, limits)
    # The upper edge is just above `high`, because a value equal to the bound is inside the range.
    histogram = measure_histogram(np.array([-np.inf, low, high + 1e-9 * abs(high) + 1e-40, np.inf]))
    fraction = histogram.describe_fraction(histogram.counts[[0, 2]])
    note = f"Of the values of {column.name}, {fraction} lie outside [{format_number(low)}, {format_number(high)}]."
    tails = _estimate_clipped_tails(histogram, bulk, (low, high), limits)
    return BoundsEstimate(
        ranges={column.name: (low, high)}, notes=(note,), clipped_tails={column.name: tails} if tails else {}
    )


def _estimate_clipped_tails(
    histogram: _NoisyHistogram, bulk: _Range, found_range: _Range, limits: _Range
) -> ClippedTails | None:
    """Return an allowance for the values beyond each end of `found_range`, or None if it equals `limits`.

    `histogram` counts the rows below, within and above the range. The noise hides a few rows, and `limits` are
    usually too wide to bound them usefully, so their mean excess is extrapolated from the length of the visible tail.
    """
    if found_range == limits:
        return None
    hidden_row_count = _HIDDEN_TAIL_STDDEVS * histogram.noise_stddev

    def estimate_tail(side: int) -> ClippedTail:
        count = float(histogram.counts[2 * side])
        is_significant = count > 3 * histogram.noise_stddev + 1e-3
        end = found_range[side]
        if end == 0 and not is_significant:  # The range stops at zero because the column has one sign.
            return ClippedTail(0.0, 0.0)
        tail_length = abs(end - bulk[side])
        row_count = count + 2 * histogram.noise_stddev if is_significant else hidden_row_count
        return ClippedTail(row_count, min(_TAIL_EXCESS_RATIO * tail_length, abs(limits[side] - end)))

    return estimate_tail(0), estimate_tail(1)


def _find_bulk_range(
    measure_histogram: _HistogramRunner, limits: _Range, row_count: float, *, has_bounds: bool
) -> _Range | None:
    """Return the range of most of the values, or None if no histogram has a significant bin."""
    edges = _restrict_edges(np.concatenate((-_POWERS_OF_TWO, [0], _POWERS_OF_TWO)), limits)
    bulk = None
    if bins := measure_histogram(edges).find_bulk(row_count):
        bulk = float(edges[bins[0]]), float(edges[bins[1] + 1])
    elif not has_bounds:
        return None
    for _ in range(2):
        bulk = _refine_bulk_range(measure_histogram, bulk, limits, row_count) or bulk
    return bulk


def _refine_bulk_range(
    measure_histogram: _HistogramRunner, bulk: _Range | None, limits: _Range, row_count: float
) -> _Range | None:
    """Return the range of most of the values from equal bins around `bulk`, or across `limits` if it is unknown."""
    low, high = limits
    if bulk:
        margin = (bulk[1] - bulk[0]) / 8
        low, high = _clip_range(_widen_range(bulk, margin, margin), limits)
    edges = np.linspace(low, high, _REFINEMENT_BIN_COUNT + 1)
    histogram = measure_histogram(np.concatenate(([-np.inf], edges, [np.inf])))
    counts = histogram.counts[1:-1].copy()
    # Values beyond a limit are clipped to it.
    if low == limits[0]:
        counts[0] += histogram.counts[0]
    if high == limits[1]:
        counts[-1] += histogram.counts[-1]
    # Within a known bulk, a false positive only keeps the range from shrinking, so a higher rate is acceptable.
    bins = histogram._replace(counts=counts).find_bulk(row_count, false_positive_rate=0.02 if bulk else 1e-3)
    if bins is None or counts[bins[0] : bins[1] + 1].sum() < row_count / 2:
        return None
    return float(edges[bins[0]]), float(edges[bins[1] + 1])


def _extend_over_tails(measure_histogram: _HistogramRunner, bulk: _Range, limits: _Range) -> _Range:
    """Extend `bulk` to the last occupied bins, and as far again for values that the noise hides in a long tail."""
    first_width = max((bulk[1] - bulk[0]) / 8, 1e-8 * abs(bulk[0]))
    offsets = first_width * (2.0 ** np.arange(len(_POWERS_OF_TWO)) - 1)
    edges = _restrict_edges(np.concatenate((bulk[0] - offsets, bulk[1] + offsets, [0])), limits)
    histogram = measure_histogram(edges)
    # Many columns have one sign, so bins on the other side of zero need more evidence.
    has_opposite_sign = np.where(edges[:-1] < 0, bulk[0] >= 0, bulk[1] <= 0)
    counts = histogram.counts - 2 * histogram.noise_stddev * has_opposite_sign
    low_index, high_index = np.searchsorted(edges, bulk).tolist()
    last_reversed_bin = histogram._replace(counts=counts[::-1]).find_last_occupied_bin(
        len(counts) - 1 - low_index
    )
    last_bin = histogram._replace(counts=counts).find_last_occupied_bin(high_index - 1)
    low = float(edges[-2 - last_reversed_bin])
    high = float(edges[last_bin + 1])
    min_margin = (high - low) / 10
    lower_margin, upper_margin = (
        min(max(tail_length, min_margin), 8 * min_margin) for tail_length in (bulk[0] - low, high - bulk[1])
    )
    return _widen_range((low, high), lower_margin, upper_margin)


def _restrict_edges(edges: Float64Array, limits: _Range) -> Float64Array:
    """Return the distinct `edges` within `limits`, sorted, with the limits as the first and last edges."""
    inner_edges = np.unique(edges[(edges > limits[0]) & (edges < limits[1])])
    return np.concatenate(([limits[0]], inner_edges, [limits[1]]))


def _clip_range(value_range: _Range, limits: _Range) -> _Range:
    return max(value_range[0], limits[0]), min(value_range[1], limits[1])


def _widen_range(value_range: _Range, lower_margin: float, upper_margin: float) -> _Range:
    """Widen `value_range` by the margins, but not across zero."""
    low, high = value_range
    min_margin = 1e-7 * abs(low)
    sign_limits = (0 if low >= 0 else -math.inf, 0 if high < _MIN_MAGNITUDE <= -low else math.inf)
    return _clip_range(
        (low - max(lower_margin, min_margin), high + max(upper_margin, min_margin)), sign_limits
    )


def _round_outward(value_range: _Range, limits: _Range) -> _Range:
    """Round outward to multiples of 1, 2 or 5 times a power of ten that is at most a tenth of the range's width."""
    low, high = value_range
    exponent = math.floor(math.log10(high - low)) - 1
    mantissa = next((digit for digit in (5, 2) if digit * 10.0 ** (exponent + 1) <= high - low), 1)
    step = mantissa * 10.0**exponent
    # Parsing decimal text gives the nearest float, which multiplying by a power of ten may not.
    low, high = (
        float(f"{mantissa * step_count}e{exponent}")
        for step_count in (math.floor(low / step), math.ceil(high / step))
    )
    return _clip_range((low, high), limits)


def _build_fallback_range(column: Column, missing: str) -> BoundsEstimate:
    """Return the declared bounds. If there are none, return the empty range, which later releases reject."""
    advice = (
        "Its declared bounds stand"
        if column.bounds
        else "Declare min and max, or spend more under a new name"
    )
    note = f"There are too few {missing} to find the range of {column.name} at this cost. {advice}."
    return BoundsEstimate(ranges={column.name: column.bounds or NO_RANGE}, notes=(note,))


# Contribution bounds


def _plan_contribution_bound(
    config: StudyConfig, request: BoundsRequest, where: Expr | None
) -> _BoundsSearch:
    unit = config.privacy_unit
    if unit is None:
        raise QueryError(
            f"{request.find} bounds one person's contribution, but each row is a unit here. "
            'Use { column = "…", max_rows = … } as the study\'s unit.'
        )
    integer_edges = tuple(edge for edge in _list_round_numbers(1, MAX_CONTRIBUTION_BOUND) if edge % 1 == 0)
    declared_bound: float
    column_name = ""
    if request.find == "max_rows":
        if request.column is not None:
            raise QueryError(
                "max_rows counts all of a person's rows, so it takes no column. Remove the column."
            )
        aggregate = ContributionHistogram(
            unit.id_expression, "rows", integer_edges, QUANTIZATION_LEVELS, where=where
        )
        declared_bound = unit.max_rows
    elif request.find == "max_groups":
        value = _get_requested_column(config, request).value
        aggregate = ContributionHistogram(
            unit.id_expression, "values", integer_edges, QUANTIZATION_LEVELS, value, where=where
        )
        declared_bound = unit.max_groups
    else:
        column = _get_requested_column(config, request)
        column_name = column.name
        aggregate = _build_total_histogram(unit, column, where)
        declared_bound = column.max_total or unit.max_rows * max(abs(aggregate.low), abs(aggregate.high))

    def estimate_bound(run_step: StepRunner) -> BoundsEstimate:
        bound, note = _estimate_contribution_bound(aggregate, request.find, declared_bound, run_step)
        if request.find == "max_rows":
            return BoundsEstimate(max_rows=int(bound), notes=(note,))
        if request.find == "max_groups":
            return BoundsEstimate(max_groups=int(bound), notes=(note,))
        return BoundsEstimate(max_totals={column_name: bound}, notes=(note,))

    return _BoundsSearch([(aggregate, 1)], f"each {unit.column} counts once", estimate_bound)


def _build_total_histogram(unit: PrivacyUnit, column: Column, where: Expr | None) -> ContributionHistogram:
    """Return the histogram of each privacy unit's sum of the absolute values of `column`."""
    low, high = column.bounds or (0.0, 0.0)
    max_magnitude = max(abs(low), abs(high))
    if not 1e-100 <= max_magnitude <= 1e100:
        raise QueryError(
            f"max_total needs min and max for single rows of {column.name}. Declare or find them."
        )
    return ContributionHistogram(
        privacy_unit_id=unit.id_expression,
        statistic="total",
        edges=_list_round_numbers(max_magnitude / 1000, max_magnitude * MAX_CONTRIBUTION_BOUND),
        max_contribution=QUANTIZATION_LEVELS,
        value=column.value,
        low=low,
        high=high,
        resolution=2.0 ** math.ceil(math.log2(max_magnitude / QUANTIZATION_LEVELS)),
        where=where,
    )


def _list_round_numbers(minimum: float, maximum: float) -> tuple[float, ...]:
    """Return the numbers from `minimum` to `maximum` that are one of `_ROUND_MANTISSAS` times a power of ten."""
    exponents = range(math.floor(math.log10(minimum)), math.floor(math.log10(maximum)) + 1)
    numbers = (float(f"{mantissa}e{exponent}") for exponent in exponents for mantissa in _ROUND_MANTISSAS)
    return tuple(number for number in numbers if minimum <= number <= maximum)


def _estimate_contribution_bound(
    aggregate: ContributionHistogram, bound_name: str, declared_bound: float, run_step: StepRunner
) -> tuple[float, str]:
    """Return the upper edge of the last occupied bin, or `declared_bound` if there is none, and a note."""
    histogram = _NoisyHistogram.from_aggregate(run_step(np.empty(0)), aggregate.max_contribution)
    bulk = histogram.find_bulk(histogram.counts.sum())
    if bulk is None:
        problem = f"There are too few people to find {bound_name} at this cost."
        return declared_bound, f"{problem} It stays at {format_number(declared_bound)}."
    last_bin = min(histogram.find_last_occupied_bin(bulk[1]), len(aggregate.edges) - 1)
    bound = aggregate.edges[last_bin]
    fraction = histogram.describe_fraction(histogram.counts[last_bin + 1 :])
    return bound, f"Of all people, {fraction} exceed {bound_name} = {format_number(bound)}."
