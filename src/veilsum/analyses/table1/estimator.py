"""Table 1: the baseline characteristics of a study's participants, by group and overall.

Each variable has a share of ε, which is not split over groups or levels. Overall counts and means are sums of the
groups' cells, so they cost nothing more. Overall quartiles have steps of their own.

Every variable has a cell for missing values, and every table has a group for rows with no group. These are usually
empty, so they count only if they exceed what noise could produce. A count describes the sample, so its interval
allows for noise only.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Literal, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from veilsum.aggregates.grouped import BernsteinBlock, GroupedSums
from veilsum.aggregates.grouping import Grouping
from veilsum.analyses.base import (
    Label,
    PlanningContext,
    Subplan,
    describe_clipping,
    get_max_contributions,
    get_stored_labels,
)
from veilsum.analyses.clinical import (
    CategoricalFactor,
    StoredClinicalAnswer,
    build_clinical_context,
    build_count_aggregate,
    build_moments_aggregate,
    check_distinct_columns,
    check_stored_estimates,
    check_stored_shape,
    describe_clustering,
    get_bounded_column,
    get_categorical_column,
    plan_clinical_steps,
)
from veilsum.analyses.quantiles import plan_quantiles
from veilsum.analyses.query.group_domain import find_group_domain
from veilsum.config.requests import Request
from veilsum.config.schema import StudyConfig
from veilsum.errors import QueryError
from veilsum.inference.intervals import NORMAL_CRITICAL_VALUE, Estimate, EstimateArray, compute_critical_value
from veilsum.inference.moments import NoisyCells, describe_rounding
from veilsum.plan import Aggregate, Float64Array, Plan, StepRunner, WeightedAggregates
from veilsum.results.counts import compute_detection_limit, fit_to_totals, round_rows
from veilsum.sql.expressions import Column, Expr, find_column

Table1Statistic = Literal["n", "count", "percent", "mean", "sd", "median", "q1", "q3", "missing"]

MAX_COLUMNS = 200
MAX_GROUPS = 100
MAX_LEVELS = 1_000
MAX_CELLS = 100_000

_QUARTILE_LEVELS: dict[Table1Statistic, float] = {"median": 0.5, "q1": 0.25, "q3": 0.75}
COUNT_STATISTICS = ("n", "count", "missing")
# A categorical variable has a weight of 1. A variance needs more precision than a percentage does.
_MOMENTS_WEIGHT = 2.0
# Relative to the quartiles by group. The whole table has more rows than any group, so it needs less.
_OVERALL_QUARTILES_WEIGHT = 0.5
_SINGLE_CELL_DETECTION_STDDEVS = (
    4.5  # Higher than for their total, because up to `MAX_GROUPS` cells are tested.
)


class Table1Request(Request, frozen=True, tag="table1"):
    """A request for Table 1. `quartiles` selects all numeric columns, none, or the listed ones."""

    columns: tuple[str, ...]
    by: str | None = None
    quartiles: bool | tuple[str, ...] = True
    interval: Literal["noise", "total"] = "total"
    where: str | None = None


class Table1Row(msgspec.Struct, frozen=True):
    """One statistic of one variable.

    Its `estimates` are the overall one, then one for each group. `blanks` has the indices of those, other than
    counts, that are only noise.
    """

    variable: str | None  # None for the size of each group.
    level: Label | None
    statistic: Table1Statistic
    estimates: tuple[Estimate, ...] = msgspec.field(name="figures")
    blanks: tuple[int, ...] = ()

    def get_estimate(self, index: int) -> Estimate | None:
        """Return the estimate at `index`, or None if it is only noise. A count is if it cannot be told from zero."""
        estimate = self.estimates[index]
        if self.statistic in COUNT_STATISTICS:
            return None if estimate.mostly_noise and estimate.low <= 0 else estimate
        return None if index in self.blanks else estimate


class StoredTable1(StoredClinicalAnswer, frozen=True, tag="table1"):
    """Table 1, as a ledger stores it.

    `counts_are_consistent` is false in answers from version 0.1.0. Their groups need not add up to the overall
    counts, and the intervals of their counts include any sampling error.
    """

    by: CategoricalFactor | None
    rows: Annotated[tuple[Table1Row, ...], msgspec.Meta(min_length=1)] = msgspec.field(name="lines")
    includes_sampling_error: bool = msgspec.field(name="sampling")
    counts_are_consistent: bool = False

    def __post_init__(self) -> None:
        column_count = 1 + (len(self.by.labels) if self.by else 0)
        for row in self.rows:
            check_stored_shape(len(row.estimates) == column_count)
            check_stored_estimates(row.estimates)


class _VariablePlan(NamedTuple):
    """The aggregates of one variable. The last cell of each group in `sums` counts its nulls."""

    column: Column
    sums: GroupedSums
    overall_quartiles: Subplan | None
    group_quartiles: Subplan | None


class _Table1Design(NamedTuple):
    """The public inputs of the estimator. `complete_names` has the columns that the study declares never null."""

    variables: list[_VariablePlan]
    by: CategoricalFactor | None
    complete_names: set[str]
    cluster_size: int


class _StatisticEstimates(NamedTuple):
    """One statistic of a variable for each group of a panel, and whether each estimate is only noise."""

    level: Label | None
    statistic: Table1Statistic
    estimates: EstimateArray
    is_blank: NDArray[np.bool_]


def plan_table1(
    config: StudyConfig, request: Table1Request
) -> tuple[Plan, Callable[[StepRunner], StoredTable1]]:
    """Return the plan of a Table 1 request and its estimator."""
    if not 0 < len(request.columns) <= MAX_COLUMNS:
        raise QueryError(f"columns must name from 1 to {MAX_COLUMNS} columns, not {len(request.columns):,}.")
    group_columns = [] if request.by is None else [get_categorical_column(config, request.by, MAX_GROUPS)]
    columns = [_get_variable(config, name) for name in request.columns]
    check_distinct_columns(*columns, *group_columns)
    by = CategoricalFactor.from_column(group_columns[0]) if group_columns else None
    group_count = len(by.labels) if by else 1
    if sum(len(column.labels) + 1 for column in columns) * group_count > MAX_CELLS:
        raise QueryError(f"The table would have over {MAX_CELLS:,} cells. Use fewer columns or groups.")

    numeric_columns = [column for column in columns if not column.labels]
    context = build_clinical_context(
        config, group_columns, request.where, includes_sampling_error=request.interval == "total"
    )
    plan_variables = functools.partial(
        _plan_variables, columns, _select_quartile_columns(config, request, numeric_columns)
    )
    clipping = [describe_clipping(column) for column in numeric_columns]
    plan, variables = plan_clinical_steps(
        config, request.cost, context, plan_variables, _list_steps, clipping
    )
    cluster_size = get_max_contributions(config) if context.includes_sampling_error else 0
    complete_names = {
        column.name
        for column in (*columns, *group_columns)
        if not _can_be_null(config, column, context.where)
    }
    return plan, functools.partial(
        _estimate_table1, _Table1Design(variables, by, complete_names, cluster_size)
    )


def _can_be_null(config: StudyConfig, column: Column, where: Expr | None) -> bool:
    if not column.labels:
        return column.nullable
    return bool(find_group_domain([column], where, config.columns).is_possible[-1])


def _get_variable(config: StudyConfig, name: str) -> Column:
    column = find_column(config.columns, name)
    if column.value.kind == "number" and not column.labels:
        column, _ = get_bounded_column(config, name)
        return column
    return get_categorical_column(config, name, MAX_LEVELS)


def _select_quartile_columns(
    config: StudyConfig, request: Table1Request, numeric_columns: list[Column]
) -> list[Column]:
    if isinstance(request.quartiles, bool):
        return numeric_columns if request.quartiles else []
    columns = [find_column(config.columns, name) for name in request.quartiles]
    for column in columns:
        if column not in numeric_columns:
            raise QueryError(
                f"quartiles names {column.name}, which is not a number with min and max in columns."
            )
    return columns


def _plan_variables(
    columns: list[Column], quartile_columns: list[Column], context: PlanningContext
) -> list[_VariablePlan]:
    levels = tuple(_QUARTILE_LEVELS.values())
    overall_context = msgspec.structs.replace(context, groupings=())
    variables = []
    for column in columns:
        if column.labels:
            sums = build_count_aggregate(context, Grouping.from_column(column))
        else:
            sums = build_moments_aggregate(context, column)
        overall_quartiles = group_quartiles = None
        if column in quartile_columns:
            overall_quartiles = plan_quantiles(column, levels, overall_context)
            if context.groupings:
                group_quartiles = plan_quantiles(column, levels, context)
        variables.append(_VariablePlan(column, sums, overall_quartiles, group_quartiles))
    return variables


def _list_steps(variables: list[_VariablePlan]) -> WeightedAggregates:
    """Return the sums of all variables, then the quartiles of each."""
    steps: list[tuple[Aggregate, float]] = [
        (variable.sums, 1.0 if variable.column.labels else _MOMENTS_WEIGHT) for variable in variables
    ]
    for variable in variables:
        if variable.overall_quartiles:
            scale = _OVERALL_QUARTILES_WEIGHT if variable.group_quartiles else 1.0
            steps += [(aggregate, weight * scale) for aggregate, weight in variable.overall_quartiles.steps]
        if variable.group_quartiles:
            steps += variable.group_quartiles.steps
    return steps


# Estimation


def _estimate_table1(design: _Table1Design, run_step: StepRunner) -> StoredTable1:
    tables = [_measure_cells(design, variable, run_step) for variable in design.variables]
    group_count = len(design.by.labels) if design.by else 0
    notes = describe_clustering(design.cluster_size)
    sizes, variance, kurtosis = _combine_group_sizes(design, tables)
    if design.by:
        limit = compute_detection_limit(variance, kurtosis)
        if design.by.name not in design.complete_names and sizes[-1] > limit:
            notes += (f"Overall includes rows with no {design.by.name}.",)
        else:
            sizes = sizes[:-1]
            tables = [cells.with_values(cells.values[:-1]) for cells in tables]
    integer_sizes = np.maximum(np.rint(sizes), 0)

    size_panels = []
    for panel_sizes, integers, summed_count in zip(
        _split_values(sizes, group_count),
        _split_values(integer_sizes, group_count),
        (len(sizes), 1),
        strict=False,
    ):
        margin = compute_critical_value(np.array(kurtosis / summed_count)) * math.sqrt(
            variance * summed_count
        )
        estimates = tables[0]._replace(cluster_size=0).estimate_derived_counts(panel_sizes, margin)
        size_panels.append(estimates._replace(value=integers))
    rows = [Table1Row(None, None, "n", _join_panels(size_panels))]
    for variable, cells in zip(design.variables, tables, strict=True):
        counts = _fit_counts(cells, integer_sizes, is_complete=variable.column.name in design.complete_names)
        (*summary_rows, missing_row), rounding_notes = _estimate_variable(design, variable, cells, counts)
        notes += rounding_notes
        quartile_rows = _estimate_quartiles(variable, group_count, run_step)
        rows += [*summary_rows, *(_mark_quartiles(row, summary_rows) for row in quartile_rows), missing_row]
    return StoredTable1(design.by, tuple(rows), bool(design.cluster_size), True, notes=notes)


def _measure_cells(design: _Table1Design, variable: _VariablePlan, run_step: StepRunner) -> NoisyCells:
    """Return a variable's cells, shaped (groups, cells). With `by`, the last group has the rows with no group."""
    cells = NoisyCells.from_aggregate(run_step(np.empty(0)), variable.sums, design.cluster_size)
    return cells.with_values(np.atleast_2d(cells.values))


def _split_values(values: Float64Array, group_count: int) -> list[Float64Array]:
    """Return the overall panel, which is the sum of `values` over groups, then the panel of any declared groups."""
    overall = values.sum(axis=0, keepdims=True)
    return [overall, values[:group_count]] if group_count else [overall]


def _join_panels(panels: Iterable[EstimateArray]) -> tuple[Estimate, ...]:
    return tuple(estimate for panel in panels for estimate in panel.to_estimates())


def _combine_group_sizes(
    design: _Table1Design, tables: Sequence[NoisyCells]
) -> tuple[Float64Array, float, float]:
    """Return the precision-weighted mean of the variables' group totals, and its noise variance and kurtosis."""
    summed_values = [
        cells.values[:, :-1] if variable.column.name in design.complete_names else cells.values
        for variable, cells in zip(design.variables, tables, strict=True)
    ]
    cell_counts = np.array([values.shape[1] for values in summed_values])
    variances = cell_counts * np.array([cells.variance for cells in tables]) + 1e-30
    weights = (1 / variances) / (1 / variances).sum()
    sizes = weights @ np.array([values.sum(axis=1) for values in summed_values])
    return sizes, float(weights**2 @ variances), tables[0].kurtosis * float((weights**2 / cell_counts).sum())


def _fit_counts(cells: NoisyCells, sizes: Float64Array, *, is_complete: bool) -> Float64Array:
    """Return non-negative counts that add up to `sizes`. The missing values are zero unless they exceed the noise."""
    present, missing = cells.values[:, :-1], cells.values[:, -1]
    if is_complete:
        fitted = fit_to_totals(present, sizes)
    elif _exceeds_noise(cells.with_values(missing)):
        return fit_to_totals(cells.values, sizes)
    else:
        # Undetected missing values are spread in proportion, which leaves the percentages unbiased.
        totals = np.maximum(present.sum(axis=1), 1)
        fitted = fit_to_totals(present, totals) * (sizes / totals)[:, None]
    return np.pad(fitted, ((0, 0), (0, 1)))


def _exceeds_noise(cells: NoisyCells) -> bool:
    """Return whether the total of `cells`, or any one of them, is too large to be noise."""
    cell_count = len(cells.values)
    total_limit = compute_detection_limit(cells.variance * cell_count, cells.kurtosis / cell_count)
    cell_limit = compute_detection_limit(cells.variance, cells.kurtosis, _SINGLE_CELL_DETECTION_STDDEVS)
    return bool(cells.values.sum() > total_limit or cells.values.max() > cell_limit)


def _estimate_variable(
    design: _Table1Design, variable: _VariablePlan, cells: NoisyCells, counts: Float64Array
) -> tuple[list[Table1Row], tuple[str, ...]]:
    """Return a variable's rows other than its quartiles, and notes. The last row counts its missing values."""
    name = variable.column.name
    group_count = len(design.by.labels) if design.by else 0
    panels = (_split_values(values, group_count) for values in (cells.values, counts, round_rows(counts)))
    statistics_by_panel = [
        _estimate_panel(variable, cells.with_values(values, summed_cell_count), fitted, integers)
        for values, fitted, integers, summed_cell_count in zip(*panels, (len(counts), 1), strict=False)
    ]
    rows = []
    notes = []
    for statistics in zip(*statistics_by_panel, strict=True):
        level, statistic, _, _ = statistics[0]
        estimates = _join_panels(panel.estimates for panel in statistics)
        if statistic == "missing" and name in design.complete_names:
            estimates = (Estimate(0, 0, 0),) * len(estimates)
        blanks = np.flatnonzero(np.concatenate([panel.is_blank for panel in statistics])).tolist()
        rows.append(Table1Row(name, level, statistic, estimates, tuple(blanks)))
        if any(panel.estimates.has_rounding_marks() for panel in statistics):
            notes.append(describe_rounding(f"the {statistic} of {name}", name))
    return rows, tuple(notes)


def _estimate_panel(
    variable: _VariablePlan, cells: NoisyCells, fitted_counts: Float64Array, integer_counts: Float64Array
) -> Iterator[_StatisticEstimates]:
    column = variable.column
    present_cells = cells.with_values(cells.values[:, :-1])
    # A cell far below zero would otherwise get the interval [0, 0], and look exact.
    clipped_cells = cells._replace(values=np.maximum(cells.values, 0), cluster_size=0)
    counts = clipped_cells.estimate_counts()._replace(value=integer_counts)
    no_blanks = np.zeros(len(integer_counts), bool)
    (block,) = variable.sums.blocks
    if isinstance(block, BernsteinBlock):
        yield from _estimate_moments(column, block, present_cells)
    else:
        percents, is_blank = _estimate_percents(present_cells, fitted_counts[:, :-1])
        for index, level in enumerate(get_stored_labels(column)):
            yield _StatisticEstimates(level, "count", counts.select_column(index), no_blanks)
            yield _StatisticEstimates(level, "percent", percents.select_column(index), is_blank[:, index])
    yield _StatisticEstimates(None, "missing", counts.select_column(-1), no_blanks)


def _estimate_percents(
    cells: NoisyCells, fitted_counts: Float64Array
) -> tuple[EstimateArray, NDArray[np.bool_]]:
    """Return the percentages of `fitted_counts`, and whether the noise interval of each spans nearly all values.

    A percentage is marked if its noise exceeds its sampling error, so that the groups differ mostly by noise.
    """
    totals = fitted_counts.sum(axis=1, keepdims=True)
    fractions = np.where(totals > 0, fitted_counts / np.maximum(totals, 1e-300), 1 / fitted_counts.shape[1])
    proportions = cells.estimate_proportions()
    noise_variance = cells.variance * ((1 - fractions) ** 2 + (fitted_counts.shape[1] - 1) * fractions**2)
    sampling_variance = max(cells.cluster_size, 1) * (totals * fractions * (1 - fractions) + 1)
    mostly_noise = proportions.mostly_noise | (noise_variance > sampling_variance)
    percents = EstimateArray(100 * fractions, 100 * proportions.low, 100 * proportions.high, mostly_noise)
    return percents, mostly_noise & (np.sqrt(noise_variance) > totals / 4)


def _estimate_moments(
    column: Column, block: BernsteinBlock, cells: NoisyCells
) -> Iterator[_StatisticEstimates]:
    """Yield the mean and the SD. One is blank where a query would mark it, and marked at a lower level of noise."""
    assert column.bounds is not None
    moments = cells.to_moments(block, column.bounds)
    noise_only = cells._replace(cluster_size=0).to_moments(block, column.bounds)
    stddev, stddev_noise = (
        each.estimate_dispersion(is_sample=True, is_stddev=True) for each in (moments, noise_only)
    )
    mean = moments.widen_mean(moments.estimate_mean(), column.clipped_tails)
    effective_sizes = np.maximum(cells.values.sum(axis=1), 1) / max(cells.cluster_size, 1)
    sampling_margin = NORMAL_CRITICAL_VALUE * stddev.value / np.sqrt(effective_sizes)
    resolution = (column.bounds[1] - column.bounds[0]) * 1e-3 * (cells.variance < 1)
    statistics: list[tuple[Table1Statistic, EstimateArray, EstimateArray, Float64Array]] = [
        ("mean", mean, noise_only.estimate_mean(), sampling_margin),
        ("sd", stddev, stddev_noise, np.maximum(sampling_margin, stddev.value / 10)),
    ]
    for statistic, estimates, noise, max_margin in statistics:
        is_blank = estimates.mostly_noise
        if estimates.mostly_rounding is not None:
            is_blank = is_blank & ~estimates.mostly_rounding
        mostly_noise = estimates.mostly_noise | (
            (noise.high - noise.low) / 2 > np.maximum(max_margin, resolution)
        )
        yield _StatisticEstimates(None, statistic, estimates._replace(mostly_noise=mostly_noise), is_blank)


def _estimate_quartiles(variable: _VariablePlan, group_count: int, run_step: StepRunner) -> list[Table1Row]:
    if variable.overall_quartiles is None:
        return []
    panels = [variable.overall_quartiles.estimate(run_step, 1)]
    if variable.group_quartiles:
        panels.append(variable.group_quartiles.estimate(run_step, group_count + 1))
    rows = []
    for index, statistic in enumerate(_QUARTILE_LEVELS):
        # The slice drops the last group, which holds the rows with no group.
        estimates = _join_panels(panel[index] for panel in panels)[: group_count + 1]
        blanks = tuple(index for index, estimate in enumerate(estimates) if estimate.mostly_noise)
        rows.append(Table1Row(variable.column.name, None, statistic, estimates, blanks))
    return rows


def _mark_quartiles(row: Table1Row, moment_rows: Sequence[Table1Row]) -> Table1Row:
    """Mark the quartiles of each group whose mean is marked. They have less of the budget for a harder task."""
    estimates = tuple(
        estimate._replace(
            mostly_noise=estimate.mostly_noise or (mean.mostly_noise and estimate.high > estimate.low)
        )
        for estimate, mean in zip(row.estimates, moment_rows[0].estimates, strict=True)
    )
    return msgspec.structs.replace(row, estimates=estimates)
