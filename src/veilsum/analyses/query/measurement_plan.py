"""Plan the steps of one measurement, and estimate its noisy table from their results.

Counts, sums, means and variances are measured in one step, with the blocks that need the least noise.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from veilsum.aggregates.base import QUANTIZATION_LEVELS
from veilsum.aggregates.contribution_bounds import SumBound, build_has_id_condition
from veilsum.aggregates.grouped import BernsteinBlock, Block, CountBlock, GroupedSums, SumBlock
from veilsum.aggregates.prefix_selection import pack_keys
from veilsum.aggregates.privacy_units import DistinctUnitCount, PartitionSelection
from veilsum.aggregates.quantiles import ExponentialQuantiles
from veilsum.aggregates.relational import wrap_aggregate
from veilsum.analyses.base import (
    PlanningContext,
    Subplan,
    build_bernstein_block,
    build_sum_block,
    can_rounding_exceed_noise,
    describe_clipping,
    describe_row_weighting,
)
from veilsum.analyses.quantiles import plan_quantiles
from veilsum.analyses.query import key_selection
from veilsum.analyses.query.group_domain import GroupDomain, find_group_domain
from veilsum.analyses.query.key_selection import SelectedGroups
from veilsum.analyses.query.parser import (
    ESTIMATE_COLUMNS,
    IS_EMPTY_COLUMN,
    KEY_COLUMN,
    POSITION_COLUMN,
    RANK_COLUMN,
    AggregateCall,
    Measurement,
    QueryRequest,
)
from veilsum.analyses.query.postprocessing import NoisyTable
from veilsum.analyses.query.sparsity import GroupOccupancy, NoisyTotals, StepRecord, preserve_total
from veilsum.config.schema import PrivacyUnit, StudyConfig
from veilsum.errors import QueryError
from veilsum.inference.intervals import EstimateArray, compute_half_width
from veilsum.inference.moments import (
    ErrorModel,
    NoisyMoments,
    describe_rounding,
    estimate_count,
    estimate_sum,
    widen_for_tails,
)
from veilsum.plan import (
    Aggregate,
    Float64Array,
    NoisyAggregate,
    StepRunner,
    WeightedAggregates,
)
from veilsum.sql.builder import UNIT_TABLE
from veilsum.sql.expressions import Column, Expr, format_number
from veilsum.sql.relations import Scan, build_conjunction

MAX_OUTPUT_SIZE = 4_000_000  # In one step.
MAX_ROWS_PER_TOTAL = 2**24  # The largest ratio of `max_total` to the bound of one row.

# How a call's contributions are bounded. Calls share steps only if this is the same.
type _CallKind = Literal["row_sums", "bounded_sum", "unit_count", "quantile"]


class AggregatePlan(NamedTuple):
    """Aggregate calls that share steps. `subplan` returns one estimate for each of `calls`.

    `layout` is empty unless the calls are row sums.
    """

    subplan: Subplan
    calls: list[AggregateCall]
    bound_descriptions: list[str]
    layout: _BlockLayout


class MeasurementPlan(NamedTuple):
    """The steps of a measurement, with everything that is needed to estimate its noisy table.

    Attributes:
        measurement: The aggregates, groups and rows.
        steps: First those of `selections`, then those of each of `aggregate_plans`.
        bound_descriptions: The clipping and contribution bounds.
        domain: The groups that can have rows.
        context: The groups, filter and type of noise.
        selections: The partition selection of each GROUP BY column that has no public groups.
        selection_calls: The calls that the count of the partition selection answers.
        aggregate_plans: The plans of all other calls.
    """

    measurement: Measurement
    steps: WeightedAggregates
    bound_descriptions: list[str]
    domain: GroupDomain
    context: PlanningContext
    selections: list[PartitionSelection]
    selection_calls: list[AggregateCall]
    aggregate_plans: list[AggregatePlan]


def apply_row_bound(config: StudyConfig, max_rows: int) -> StudyConfig:
    """Return `config` with `max_rows` as the bound on a privacy unit's rows, and so also on its groups."""
    unit = config.privacy_unit
    if unit is None or max_rows == unit.max_rows:
        return config
    bounded_unit = msgspec.structs.replace(unit, max_rows=max_rows, max_groups=min(unit.max_groups, max_rows))
    return msgspec.structs.replace(config, privacy_unit=bounded_unit)


def plan_measurement(
    config: StudyConfig,
    request: QueryRequest,
    measurement: Measurement,
    selection_count: int,
    *,
    is_gaussian: bool,
) -> MeasurementPlan:
    """Plan `measurement`, which is part of `request`. The whole query has `selection_count` partition selections."""
    config = apply_row_bound(config, measurement.max_rows)
    selection_calls = [
        call for call in measurement.calls if _is_answered_by_selection(call, measurement, config)
    ]
    other_calls = [call for call in measurement.calls if call not in selection_calls]
    domain = find_group_domain(measurement.groups, measurement.where, measurement.columns)
    where = None if measurement.relation else measurement.where
    context = msgspec.structs.replace(
        PlanningContext.from_config(
            config, domain.columns, where, includes_sampling_error=request.interval == "total"
        ),
        is_gaussian=is_gaussian,
        counts_summed_rows=can_rounding_exceed_noise(request.cost),
    )
    aggregate_plans = _plan_aggregates(other_calls, context, config, domain)
    selections = key_selection.plan_selections(
        config,
        request.cost,
        key_selection.list_unlisted_columns(measurement),
        where,
        selection_count=selection_count,
        max_key_combinations=MAX_OUTPUT_SIZE // _count_cells(_list_steps(aggregate_plans)),
    )
    selection_steps = [
        step
        for selection in selections
        for step in key_selection.list_selection_steps(selection, is_single_table=context.is_single_table)
    ]
    steps = [
        *_wrap_steps(selection_steps, measurement, []),
        *_wrap_steps(
            _list_steps(aggregate_plans), measurement, [] if context.is_single_table else selections
        ),
    ]
    descriptions = _describe_bounds(aggregate_plans, config, has_selections=bool(selections))
    return MeasurementPlan(
        measurement, steps, descriptions, domain, context, selections, selection_calls, aggregate_plans
    )


def _wrap_steps(
    steps: WeightedAggregates, measurement: Measurement, sent_selections: Sequence[PartitionSelection]
) -> WeightedAggregates:
    """Return `steps` over the rows of `measurement`, with the keys of `sent_selections` among their parameters."""
    if measurement.relation is None and not sent_selections:
        return steps
    relation = measurement.relation or Scan(UNIT_TABLE, "", is_private=True)
    key_columns = tuple(selection.value for selection in sent_selections)
    key_count = sent_selections[0].max_keys if sent_selections else 0
    return [
        (wrap_aggregate(aggregate, relation, measurement.constant_count, key_columns, key_count), weight)
        for aggregate, weight in steps
    ]


# Aggregate calls


def _plan_aggregates(
    calls: Sequence[AggregateCall], context: PlanningContext, config: StudyConfig, domain: GroupDomain
) -> list[AggregatePlan]:
    """Partition `calls` by how their contributions are bounded, and plan each part."""
    calls_by_kind: dict[tuple[_CallKind, Column | None], list[AggregateCall]] = {}
    for call in calls:
        calls_by_kind.setdefault(_classify_call(call), []).append(call)

    unit = config.privacy_unit
    aggregate_plans = []
    for (kind, column), shared_calls in calls_by_kind.items():
        description = describe_row_weighting(config)
        layout: _BlockLayout = {}
        if kind == "quantile" and column:
            subplan = plan_quantiles(column, tuple(call.level for call in shared_calls), context)
        elif kind == "bounded_sum" and column and unit:
            subplan, description = _plan_bounded_sum(column, len(shared_calls), context, unit)
        elif kind == "unit_count" and unit:
            subplan, description = _plan_unit_count(column, len(shared_calls), context, unit, domain)
        else:
            layout = _choose_layout(shared_calls, context)
            subplan = _plan_row_sums(shared_calls, layout, context)
        clipping = [
            describe_clipping(call.column)
            for call in shared_calls
            if call.column and call.function not in ("count", "people")
        ]
        aggregate_plans.append(AggregatePlan(subplan, shared_calls, [description, *clipping], layout))
    return aggregate_plans


def _classify_call(call: AggregateCall) -> tuple[_CallKind, Column | None]:
    """Return the kind of `call`, and its column if calls of that kind need separate steps for each column."""
    if call.function == "quantile":
        return "quantile", call.column
    if call.function == "people":
        return "unit_count", call.column
    if call.function == "sum" and call.column and call.column.max_total:
        return "bounded_sum", call.column
    return "row_sums", None


def _plan_bounded_sum(
    column: Column, call_count: int, context: PlanningContext, unit: PrivacyUnit
) -> tuple[Subplan, str]:
    """Return the step that sums a `column` with a `max_total`, and the description of its contribution bound."""
    assert column.bounds is not None and column.max_total is not None
    bounds = column.bounds
    max_total = column.max_total
    block = build_sum_block(column.value, bounds)
    if not 2**10 <= max_total * block.scale_factor <= QUANTIZATION_LEVELS * MAX_ROWS_PER_TOTAL:
        raise QueryError(
            f"max_total of {column.name}, {format_number(max_total)}, is far out of proportion to its min and max. "
            "Bring them closer."
        )
    if context.includes_sampling_error and bounds[0] < 0 < bounds[1]:
        raise QueryError(f'interval = "total" needs {column.name}, which has a max_total, to be of one sign.')
    sum_bound = SumBound(unit.id_expression, math.floor(max_total * block.scale_factor))
    grouped_sums = GroupedSums((block,), context.groupings, context.where, sum_bound)

    def estimate_calls(run_step: StepRunner, group_count: int) -> list[EstimateArray]:
        aggregate = run_step(np.empty(0))
        errors = ErrorModel(aggregate, context.unit_cluster_size)
        cells = aggregate.values.reshape(group_count, -1)
        sums, noise_margin = errors.combine_cells(cells, np.array([1 / block.scale_factor]))
        max_sums_of_squares = max_total * (np.abs(sums) + noise_margin)
        estimates = estimate_sum(errors, sums, noise_margin, bounds, max_sums_of_squares)
        return [widen_for_tails(estimates, column.clipped_tails)] * call_count

    description = (
        f"the total {column.name} of each {unit.column} scaled down to at most {format_number(max_total)}"
    )
    return Subplan([(grouped_sums, 1)], estimate_calls), description


def _plan_unit_count(
    column: Column | None, call_count: int, context: PlanningContext, unit: PrivacyUnit, domain: GroupDomain
) -> tuple[Subplan, str]:
    """Return the step that counts privacy units with a value of `column`, and the description of its bound."""
    conditions = [context.where, build_has_id_condition(column.value) if column else None]
    max_groups = unit.max_groups
    if not any(grouping.uses_selected_keys for grouping in context.groupings):
        max_groups = min(max_groups, max(int(domain.is_possible.sum()), 1))
    steps_per_unit = QUANTIZATION_LEVELS if context.is_gaussian else 1
    unit_count = DistinctUnitCount(
        context.groupings,
        max_contribution=steps_per_unit,
        privacy_unit_id=unit.id_expression,
        max_groups=max_groups,
        where=build_conjunction(list(filter(None, conditions))),
    )

    def estimate_calls(run_step: StepRunner, group_count: int) -> list[EstimateArray]:
        aggregate = run_step(np.empty(0))
        errors = ErrorModel(aggregate, context.unit_cluster_size)
        cells = aggregate.values.reshape(group_count, -1)
        return [estimate_count(errors, cells, np.array([1 / steps_per_unit]))] * call_count

    return Subplan([(unit_count, 1)], estimate_calls), _describe_group_bound(unit, max_groups)


def _list_steps(aggregate_plans: Sequence[AggregatePlan]) -> WeightedAggregates:
    return [step for aggregate_plan in aggregate_plans for step in aggregate_plan.subplan.steps]


def _count_cells(steps: WeightedAggregates) -> int:
    """Return the length of the longest output or parameter vector of `steps`, and reject one that is too long."""
    cell_count = max([1, *(max(aggregate.output_size, aggregate.parameter_count) for aggregate, _ in steps)])
    if cell_count > MAX_OUTPUT_SIZE:
        raise QueryError(f"The query needs over {MAX_OUTPUT_SIZE:,} sums. Group by fewer columns or values.")
    return cell_count


def _describe_bounds(
    aggregate_plans: Sequence[AggregatePlan], config: StudyConfig, *, has_selections: bool
) -> list[str]:
    descriptions = [description for plan in aggregate_plans for description in plan.bound_descriptions]
    if has_selections:
        unit = config.privacy_unit
        descriptions.append(
            _describe_group_bound(unit, unit.max_groups) if unit else describe_row_weighting(config)
        )
    return list(dict.fromkeys(descriptions))


def _describe_group_bound(unit: PrivacyUnit, max_groups: int) -> str:
    if max_groups == 1:
        return f"each {unit.column} counts once"
    return f"each {unit.column} counts in at most {max_groups} groups"


def _is_answered_by_selection(call: AggregateCall, measurement: Measurement, config: StudyConfig) -> bool:
    """Return whether `call` equals the noisy count that selects the groups. It then needs no share of ε."""
    is_only_key = len(measurement.groups) == 1 and bool(key_selection.list_unlisted_columns(measurement))
    if config.sites or not is_only_key or call.column is not None:
        return False
    unit = config.privacy_unit
    return call.function == "people" or unit is None or unit.max_rows == unit.max_groups == 1


# Estimation


def estimate_measurement(plan: MeasurementPlan, run_step: StepRunner, constants: Float64Array) -> NoisyTable:
    """Run the steps of `plan`, whose expressions may read `constants`, and return the groups that are shown."""
    measurement = plan.measurement
    is_single_table = plan.context.is_single_table
    selected = [
        key_selection.select_groups(
            column, selection, _prepend_parameters(run_step, [constants]), is_single_table=is_single_table
        )
        for column, selection in zip(
            key_selection.list_unlisted_columns(measurement), plan.selections, strict=True
        )
    ]
    sent_keys = [
        pack_keys(groups.keys, selection.max_keys)
        for groups, selection in zip(selected, plan.selections, strict=True)
        if not is_single_table
    ]
    labels_by_column, is_shown = _list_group_keys(plan, selected)
    estimates, occupancy = _estimate_shown_groups(
        plan, _prepend_parameters(run_step, [constants, *sent_keys]), selected, is_shown.ravel()
    )

    columns: dict[str, list[Any]] = {
        POSITION_COLUMN: list(range(is_shown.sum())),
        IS_EMPTY_COLUMN: (occupancy.row_counts == 0).tolist(),
    }
    for index, (labels, ranks) in enumerate(
        zip(labels_by_column, np.argwhere(is_shown).T.tolist(), strict=True)
    ):
        columns[f"{KEY_COLUMN}{index}"] = [labels[rank] for rank in ranks]
        columns[f"{RANK_COLUMN}{index}"] = [None if labels[rank] is None else rank for rank in ranks]
    notes = [groups.note for groups in selected]
    for index, call in enumerate(measurement.calls):
        estimate = estimates[call]
        has_value = np.ones(is_shown.sum(), bool)
        if call.column and call.function not in _ADDITIVE_FUNCTIONS:
            has_value = occupancy.find_groups_with_values(call.column.value)
        estimate = _unmark_null_estimates(estimate, has_value)
        for name, array in zip(ESTIMATE_COLUMNS, estimate, strict=False):
            values = np.array(array, object)
            values[~has_value] = None
            columns[f"{name}{index}"] = values.tolist()
        if call.column and estimate.has_rounding_marks():
            notes.append(describe_rounding(call.name, call.column.name))
    return NoisyTable(columns, notes)


def compute_noise_margin(call: AggregateCall, plan: AggregatePlan, noise: NoisyAggregate) -> float | None:
    """Return the 95% bound on the `noise` in a count or a sum, or in a mean times its rows. Others have none."""
    aggregate = plan.subplan.steps[0][0]
    if call.function in _ADDITIVE_FUNCTIONS:
        return compute_half_width(noise, _compute_cell_weights(call, aggregate, plan.layout))
    if call.function != "avg" or call.column is None:
        return None
    sum_weights, count_weights = (
        _compute_cell_weights(msgspec.structs.replace(call, function=function), aggregate, plan.layout)
        for function in ("sum", "count")
    )
    return compute_half_width(noise, sum_weights - np.mean(call.column.bounds or 0) * count_weights)


def _prepend_parameters(run_step: StepRunner, prefix: Sequence[Float64Array]) -> StepRunner:
    return lambda parameters: run_step(np.concatenate([*prefix, parameters]))


def _list_group_keys(
    plan: MeasurementPlan, selected: Sequence[SelectedGroups]
) -> tuple[list[list[Any]], NDArray[np.bool_]]:
    """Return the labels along each axis of an aggregate's groups, and the mask of the groups that are shown."""
    remaining = zip(selected, plan.selections, strict=True)
    labels_by_column: list[list[Any]] = []
    key_counts = {}
    for axis, grouping in enumerate(plan.context.groupings):
        labels: list[Any] = list(plan.domain.labels[axis])
        if grouping.uses_selected_keys:
            groups, selection = next(remaining)
            key_counts[axis] = len(groups.keys)
            padding = 0 if plan.context.is_single_table else selection.max_keys - len(groups.keys)
            labels = [*groups.keys, *[None] * padding]
        labels_by_column.append([*labels, None])
    is_shown = np.broadcast_to(plan.domain.is_possible, tuple(map(len, labels_by_column))).copy()
    # The null group of a column with selected keys holds every row that was not selected, so it is not shown.
    for axis, key_count in key_counts.items():
        np.moveaxis(is_shown, axis, 0)[key_count:] = False
    return labels_by_column, is_shown


def _estimate_shown_groups(
    plan: MeasurementPlan,
    run_step: StepRunner,
    selected: Sequence[SelectedGroups],
    is_shown: NDArray[np.bool_],
) -> tuple[dict[AggregateCall, EstimateArray], GroupOccupancy]:
    """Run the steps after partition selection. Return each call's estimates and the occupancy of the shown groups."""
    remaining_steps = iter(_list_steps(plan.aggregate_plans))
    records: list[StepRecord] = []

    def run_and_record_step(parameters: Float64Array) -> NoisyAggregate:
        aggregate, _ = next(remaining_steps)
        result = run_step(parameters)
        if not isinstance(aggregate, ExponentialQuantiles):  # It selects values, and counts nothing.
            cells, edges = (
                array.reshape(is_shown.size, -1)[is_shown] for array in (result.values, parameters)
            )
            records.append(StepRecord(aggregate, result, cells, edges))
        return result

    estimates = {}
    min_row_counts = np.zeros(is_shown.sum())
    if len(plan.measurement.groups) == 1 and selected and selected[0].counts:
        counts = _estimate_selection_counts(selected[0].counts, plan.context)
        counts = counts.map_arrays(lambda array: array[is_shown])
        estimates = dict.fromkeys(plan.selection_calls, counts)
        min_row_counts = np.maximum(counts.low, 1.0)
    for aggregate_plan in plan.aggregate_plans:
        call_estimates = aggregate_plan.subplan.estimate(run_and_record_step, is_shown.size)
        for call, estimate in zip(aggregate_plan.calls, call_estimates, strict=True):
            shown_estimate = estimate.map_arrays(lambda array: array[is_shown])
            estimates[call] = _remove_flooring_bias(call, shown_estimate, records[-1], aggregate_plan)
    return estimates, GroupOccupancy.from_steps(records, min_row_counts)


def _remove_flooring_bias(
    call: AggregateCall, estimate: EstimateArray, step: StepRecord, aggregate_plan: AggregatePlan
) -> EstimateArray:
    """Adjust a count, or a sum of values of one sign, so that flooring does not inflate its total."""
    if call.function not in _ADDITIVE_FUNCTIONS:
        return estimate
    low, high = (
        call.column.bounds if call.function == "sum" and call.column and call.column.bounds else (0, 1)
    )
    if low < 0 < high or low == high == 0:
        return estimate
    weights = _compute_cell_weights(call, step.aggregate, aggregate_plan.layout)
    if low >= 0:
        return preserve_total(estimate, NoisyTotals.from_cells(step.result, step.cells, weights))
    totals = NoisyTotals.from_cells(step.result, step.cells, -weights)
    return _negate_estimate(preserve_total(_negate_estimate(estimate), totals))


def _unmark_null_estimates(estimate: EstimateArray, has_value: NDArray[np.bool_]) -> EstimateArray:
    mostly_rounding = None if estimate.mostly_rounding is None else estimate.mostly_rounding & has_value
    return estimate._replace(mostly_noise=estimate.mostly_noise & has_value, mostly_rounding=mostly_rounding)


def _negate_estimate(estimate: EstimateArray) -> EstimateArray:
    # Subtraction from 0 avoids a negative zero.
    return estimate._replace(value=0 - estimate.value, low=0 - estimate.high, high=0 - estimate.low)


def _estimate_selection_counts(selection_result: NoisyAggregate, context: PlanningContext) -> EstimateArray:
    """Estimate the count of each selected group, followed by a placeholder for the null group."""
    cells = np.append(selection_result.values, 0)[:, None]
    errors = ErrorModel(selection_result, context.unit_cluster_size)
    return estimate_count(errors, cells, np.array([1 / QUANTIZATION_LEVELS]))


_ADDITIVE_FUNCTIONS = {"count", "people", "sum"}
_DISPERSION_FUNCTIONS = {"variance", "var_pop", "stddev", "stddev_pop"}


class _Argument(NamedTuple):
    """The argument of an aggregate call. Calls with equal arguments share a block."""

    expression: Expr
    bounds: tuple[float, float] | None


# The block of each argument, in order. The key None is for COUNT(*).
type _BlockLayout = dict[_Argument | None, Block]


def _plan_row_sums(calls: Sequence[AggregateCall], layout: _BlockLayout, context: PlanningContext) -> Subplan:
    """Return the one step that answers all of `calls`. Its weight is its number of blocks."""
    sums = GroupedSums(tuple(layout.values()), context.groupings, context.where, context.row_bound)

    def estimate_calls(run_step: StepRunner, group_count: int) -> list[EstimateArray]:
        aggregate = run_step(np.empty(0))
        errors = ErrorModel(aggregate, context.row_cluster_size)
        cells = aggregate.values.reshape(group_count, -1)
        # A row bound gives rows fractional weights, so true counts are integers only without one.
        return [
            _estimate_call(call, layout, errors, cells, is_integer=not context.row_bound) for call in calls
        ]

    return Subplan([(sums, len(layout))], estimate_calls)


def _choose_layout(calls: Sequence[AggregateCall], context: PlanningContext) -> _BlockLayout:
    functions: dict[_Argument | None, set[str]] = {}
    for call in calls:
        functions.setdefault(_get_argument(call), set()).add(call.function)
    summed = [argument for argument in functions if argument and functions[argument] != {"count"}]
    needs_squares = {
        argument
        for argument in summed
        if context.includes_sampling_error or functions[argument] & _DISPERSION_FUNCTIONS
    }
    needs_moments = needs_squares | {
        argument for argument in summed if context.counts_summed_rows or functions[argument] != {"sum"}
    }

    # The cells of a Bernstein block that counts nulls add up to COUNT(*), which then needs no block of its own.
    derives_row_count = None in functions and bool(summed)
    if derives_row_count:
        # A Bernstein block adds no noise to a sum if one bound is zero, and at worst less than another block would.
        needs_moments |= {argument for argument in summed if 0 in (argument.bounds or ())}
        needs_moments = needs_moments or {summed[0]}
        del functions[None]

    count_resolution = QUANTIZATION_LEVELS if summed else context.count_resolution
    layout: _BlockLayout = {}
    for argument in functions:
        if argument is None or argument not in summed:
            layout[argument] = CountBlock(count_resolution, argument.expression if argument else None)
            continue
        assert argument.bounds is not None  # The parser requires bounds of everything that is summed.
        if argument in needs_moments:
            layout[argument] = build_bernstein_block(
                argument.expression,
                argument.bounds,
                counts_nulls=derives_row_count,
                has_squares=argument in needs_squares,
            )
        else:
            layout[argument] = build_sum_block(argument.expression, argument.bounds)
    return layout


def _get_argument(call: AggregateCall) -> _Argument | None:
    return _Argument(call.column.value, call.column.bounds) if call.column else None


def _estimate_call(
    call: AggregateCall, layout: _BlockLayout, errors: ErrorModel, cells: Float64Array, *, is_integer: bool
) -> EstimateArray:
    """Estimate `call` from `cells`, which has a row for each group and the columns of every block in `layout`."""
    argument = _get_argument(call)
    if argument not in layout:
        return estimate_count(errors, cells, _compute_row_count_weights(layout), is_integer=is_integer)
    block = layout[argument]
    block_cells = cells[:, _find_block_columns(layout, argument)]
    if isinstance(block, CountBlock):
        return estimate_count(
            errors, block_cells, np.array([1 / block.max_contribution]), is_integer=is_integer
        )
    assert argument is not None and argument.bounds is not None
    tails = call.column.clipped_tails if call.column else None
    if isinstance(block, SumBlock):
        sums, noise_margin = errors.combine_cells(block_cells, np.array([1 / block.scale_factor]))
        return widen_for_tails(
            estimate_sum(errors, sums, noise_margin, argument.bounds, np.zeros(len(cells))), tails
        )

    moments = NoisyMoments(errors, block, block_cells, argument.bounds)
    match call.function:
        case "count":
            return moments.estimate_count(is_integer=is_integer)
        case "sum":
            return widen_for_tails(moments.estimate_sum(), tails)
        case "avg":
            return moments.widen_mean(moments.estimate_mean(), tails)
    return moments.estimate_dispersion(
        is_sample=call.function in ("variance", "stddev"), is_stddev=call.function in ("stddev", "stddev_pop")
    )


def _find_block_columns(layout: _BlockLayout, argument: _Argument | None) -> slice:
    """Return the columns of a group's cells that belong to the block of `argument`."""
    preceding_blocks = list(layout.values())[: list(layout).index(argument)]
    start = sum(block.element_count for block in preceding_blocks)
    return slice(start, start + layout[argument].element_count)


def _compute_cell_weights(call: AggregateCall, aggregate: Aggregate, layout: _BlockLayout) -> Float64Array:
    """Return the weights of a group's cells in `aggregate` whose sum is the unclipped count or sum `call`."""
    if isinstance(aggregate, DistinctUnitCount):
        return np.array([1 / aggregate.max_contribution])
    assert isinstance(aggregate, GroupedSums)
    argument = _get_argument(call)
    layout = layout or {argument: aggregate.blocks[0]}
    if argument not in layout:
        return _compute_row_count_weights(layout)
    block = layout[argument]
    weights = np.zeros(sum(block.element_count for block in aggregate.blocks))
    block_weights = weights[_find_block_columns(layout, argument)]
    if isinstance(block, BernsteinBlock):
        support = np.linspace(1, 0, block.element_count - block.counts_nulls)
        block_weights[: len(support)] = (
            block.low / block.max_contribution + support / block.scale_factor
            if call.function == "sum"
            else 1 / block.max_contribution
        )
    else:
        block_weights[:] = 1 / (block.scale_factor if isinstance(block, SumBlock) else block.max_contribution)
    return weights


def _compute_row_count_weights(layout: _BlockLayout) -> Float64Array:
    """Return the cell weights that estimate COUNT(*) as the mean of the Bernstein blocks' totals."""
    blocks = list(layout.values())
    bernstein_count = sum(isinstance(block, BernsteinBlock) for block in blocks)
    block_weights = [
        1 / (block.max_contribution * bernstein_count) if isinstance(block, BernsteinBlock) else 0.0
        for block in blocks
    ]
    return np.repeat(block_weights, [block.element_count for block in blocks])
