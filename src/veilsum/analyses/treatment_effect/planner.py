"""Plan a treatment effect as contingency tables, and combine their noisy cells.

Each table crosses stratum, arm and outcome with some of the subgroup columns. Crossing more columns in one table
avoids splitting the budget, but each margin then adds up the noise of more cells. The planner chooses the division
with the least noise, from the numbers of levels alone.

Every table measures the overall cells, so these are averaged by inverse variance. Each subgroup's levels are then
shifted equally to add up to them, which is the least squares fit to all tables.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from veilsum.aggregates.grouped import GroupedSums
from veilsum.aggregates.grouping import Grouping, count_groups
from veilsum.analyses.base import Label, PlanningContext, get_max_contributions
from veilsum.analyses.clinical import (
    CategoricalFactor,
    Confidence,
    build_clinical_context,
    build_count_aggregate,
    build_outcome,
    check_distinct_columns,
    describe_binary_column,
    describe_clustering,
    get_categorical_column,
    normalize_label,
    plan_clinical_steps,
)
from veilsum.analyses.treatment_effect.estimation import ArmTables, StoredTreatmentEffect, compare_levels
from veilsum.config.requests import Request
from veilsum.config.schema import StudyConfig
from veilsum.errors import QueryError
from veilsum.inference.equations import CellNoise
from veilsum.inference.intervals import CONFIDENCE
from veilsum.inference.moments import NoisyCells
from veilsum.plan import Float64Array, Plan, StepRunner
from veilsum.sql.expressions import Column, find_column

MAX_ARMS = 50
MAX_STRATA = 1_000
MAX_SUBGROUPS = 30
MAX_SUBGROUP_LEVELS = 100
MAX_TABLE_CELLS = 1_000_000

# The candidate shares of the budget for a table with no subgroup column.
_OVERALL_SHARES = (0.0, 0.2, 0.3, 0.4, 0.5, 0.6)
# The overall effect is the primary result, so its noise counts this many times as much as a subgroup's.
_OVERALL_PRIORITY = 2.0


class TreatmentEffectRequest(Request, frozen=True, tag="treatment_effect"):
    """A request to compare the risk of `outcome` between the arms `treated` and `reference` of `treatment`."""

    outcome: str
    treatment: str
    strata: str | None = None
    subgroups: Annotated[tuple[str, ...], msgspec.Meta(max_length=MAX_SUBGROUPS)] = ()
    treated: Label | None = None
    reference: Label | None = None
    value: Label | None = None  # The value of `outcome` that is an event, if not true or 1.
    stratify_subgroups: bool = True
    confidence: Confidence = CONFIDENCE
    where: str | None = None

    def __post_init__(self) -> None:
        # A request's identity is computed from its fields, so equivalent labels must be equal.
        for name in ("treated", "reference", "value"):
            if (label := getattr(self, name)) is not None:
                msgspec.structs.force_setattr(self, name, normalize_label(label))


class _TableDesign(NamedTuple):
    """One step: the subgroup columns that it crosses, its share of the budget, and whether it has strata."""

    subgroup_indices: tuple[int, ...]
    share: float
    is_stratified: bool = True


class _EffectDesign(NamedTuple):
    """The public inputs of the estimator."""

    outcome_name: str
    treatment: CategoricalFactor  # With the treated and the reference arm only.
    arm_indices: list[int]
    strata: Column | None
    subgroups: list[Column]
    cluster_size: int
    confidence: float
    notes: tuple[str, ...]


type _Tables = list[tuple[_TableDesign, GroupedSums]]


def plan_treatment_effect(
    config: StudyConfig, request: TreatmentEffectRequest
) -> tuple[Plan, Callable[[StepRunner], StoredTreatmentEffect]]:
    """Return the plan of a treatment effect and its estimator."""
    outcome_column = find_column(config.columns, request.outcome)
    outcome, event_label = build_outcome(config, request.outcome, request.value)
    treatment = get_categorical_column(config, request.treatment, MAX_ARMS, min_levels=2)
    strata = None if request.strata is None else get_categorical_column(config, request.strata, MAX_STRATA)
    subgroups = [
        get_categorical_column(config, name, MAX_SUBGROUP_LEVELS, min_levels=2) for name in request.subgroups
    ]
    check_distinct_columns(outcome_column, treatment, *subgroups)
    if strata and strata.name in (column.name for column in subgroups):
        raise QueryError(
            f"{strata.name} is in both strata and subgroups. Remove it from subgroups: the effect in each stratum "
            "is in stratum_rows."
        )
    strata_columns = [strata] if strata else []
    check_distinct_columns(outcome_column, treatment, *strata_columns)
    arms = CategoricalFactor.from_column(treatment)
    arm_indices = _find_arm_indices(arms, request)

    def build_tables(context: PlanningContext) -> _Tables:
        def build_sums(table: _TableDesign) -> GroupedSums:
            groupings = [Grouping.from_column(subgroups[index]) for index in table.subgroup_indices]
            base_groupings = context.groupings if table.is_stratified else context.groupings[-1:]
            table_context = msgspec.structs.replace(context, groupings=base_groupings)
            return build_count_aggregate(table_context, Grouping(outcome.value, (True, False)), *groupings)

        pooled_stratum_count = 1 if request.stratify_subgroups or not strata else len(strata.labels)
        base_cell_count = 3 * count_groups(context.groupings) // pooled_stratum_count
        tables = _choose_tables(subgroups, base_cell_count, pooled_stratum_count, context.is_gaussian)
        return [(table, build_sums(table)) for table in tables]

    plan, tables = plan_clinical_steps(
        config,
        request.cost,
        build_clinical_context(config, [*strata_columns, treatment], request.where),
        build_tables,
        lambda tables: [(sums, table.share) for table, sums in tables],
        (),
        scored_step_count=None,
    )
    notes = () if request.value is not None else describe_binary_column(outcome_column)
    if strata and strata.nullable:
        notes += (f"Rows in which {strata.name} is missing are left out.",)
    if any(not table.is_stratified for table, _ in tables):
        notes += ("Subgroups are not stratified, which assumes the same allocation ratio in every stratum.",)
    design = _EffectDesign(
        outcome_name=outcome_column.name + ("" if request.value is None else f" = {event_label}"),
        treatment=CategoricalFactor(arms.name, tuple(arms.labels[index] for index in arm_indices)),
        arm_indices=arm_indices,
        strata=strata,
        subgroups=subgroups,
        cluster_size=get_max_contributions(config),
        confidence=request.confidence,
        notes=notes,
    )
    return plan, functools.partial(_estimate_treatment_effect, design, tables)


def _find_arm_indices(arms: CategoricalFactor, request: TreatmentEffectRequest) -> list[int]:
    """Return the indices of the treated and the reference arm. The default reference is the first other arm."""
    treated = None if request.treated is None else arms.find_level_index(request.treated)
    reference = 1 if treated == 0 else 0
    if request.reference is not None:
        reference = arms.find_level_index(request.reference)
    if treated is None:
        if len(arms.labels) > 2:
            raise QueryError(
                f"{arms.name} has {len(arms.labels)} arms. Choose two, as in treated = {arms.labels[1]!r:.40} and "
                f"reference = {arms.labels[0]!r:.40}."
            )
        treated = 1 - reference
    if treated == reference:
        raise QueryError(
            f"treated and reference are both {arms.labels[treated]!r:.60}. Choose two arms of {arms.name}."
        )
    return [treated, reference]


def _count_levels(column: Column) -> int:
    """Return the number of groups of `column` that can have rows. The overall cells include its null group."""
    return len(column.labels) + (column.nullable or bool(column.bins))


def _choose_tables(
    subgroups: Sequence[Column], base_cell_count: int, pooled_stratum_count: int, is_gaussian: bool
) -> list[_TableDesign]:
    """Return the tables with the least noise.

    Args:
        subgroups: The subgroup columns.
        base_cell_count: The cells of a table for each combination of subgroup levels.
        pooled_stratum_count: The number of strata that subgroup tables do not distinguish, or 1.
        is_gaussian: Whether the noise is Gaussian, as opposed to Laplace.
    """
    if not subgroups:
        return [_TableDesign((), 1.0)]
    level_counts = list(map(_count_levels, subgroups))
    is_stratified = pooled_stratum_count == 1
    overall_shares = _OVERALL_SHARES if is_stratified else _OVERALL_SHARES[1:]
    candidates = []
    for columns_per_table, overall_share in itertools.product(range(1, len(subgroups) + 1), overall_shares):
        bundles = list(itertools.batched(range(len(subgroups)), columns_per_table, strict=False))
        sizes = [math.prod(len(subgroups[index].labels) + 1 for index in bundle) for bundle in bundles]
        if base_cell_count * sum(sizes) <= MAX_TABLE_CELLS:
            tables = [_TableDesign((), overall_share)] if overall_share else []
            share = (1 - overall_share) / len(bundles)
            candidates.append(tables + [_TableDesign(bundle, share, is_stratified) for bundle in bundles])
    if not candidates:
        raise QueryError(
            f"The strata and subgroups make over {MAX_TABLE_CELLS:,} cells, and each adds noise. Use fewer levels."
        )

    def compute_loss(tables: Sequence[_TableDesign]) -> float:
        # Only correctly rounded operations are used, so that every party makes the same choice.
        margin_variances = [
            math.prod(level_counts[index] for index in table.subgroup_indices)
            / (table.share if is_gaussian else table.share * table.share)
            for table in tables
        ]
        if is_stratified:
            overall_variance = 1 / math.fsum(1 / variance for variance in margin_variances)
        else:
            overall_variance = margin_variances[0] * pooled_stratum_count
        level_variances = [
            _compute_level_variance(variance, min(overall_variance, variance), level_counts[index])
            for table, variance in zip(tables, margin_variances, strict=True)
            for index in table.subgroup_indices
        ]
        return _OVERALL_PRIORITY * overall_variance + math.fsum(level_variances) / len(level_variances)

    return min(candidates, key=compute_loss)


def _compute_level_variance(margin_variance: float, overall_variance: float, level_count: int) -> float:
    """Return the variance of a level's cell after the shift. The levels' sum had `margin_variance` before it."""
    return (margin_variance * (level_count - 1) + overall_variance) / (level_count * level_count)


def _read_table(
    design: _EffectDesign, table: _TableDesign, sums: GroupedSums, run_step: StepRunner
) -> tuple[Float64Array, CellNoise]:
    """Return the cells, shaped (strata, arms, outcomes, combinations…), and the noise in a sum over combinations."""
    cells = NoisyCells.from_aggregate(run_step(np.empty(0)), sums, design.cluster_size)
    values = cells.values[:-1] if design.strata and table.is_stratified else cells.values[None]
    levels = [slice(_count_levels(design.subgroups[index])) for index in table.subgroup_indices]
    values = values[:, design.arm_indices][:, :, :2, *levels]
    return values, CellNoise(cells.variance + 1e-18, cells.kurtosis).sum_cells(math.prod(values.shape[3:]))


def _average_margins(
    margins: Sequence[tuple[Float64Array, CellNoise]],
) -> tuple[Float64Array, CellNoise]:
    """Return the inverse-variance weighted mean of independent measurements of the same cells, and its noise."""
    variances, kurtoses = np.array([noise for _, noise in margins]).T
    variance = float(1 / np.sum(1 / variances))
    weights = variance / variances
    cells = np.tensordot(weights, np.array([cells for cells, _ in margins]), 1)
    return cells, CellNoise(variance, float(weights**2 @ kurtoses))


def _estimate_treatment_effect(
    design: _EffectDesign, tables: _Tables, run_step: StepRunner
) -> StoredTreatmentEffect:
    measurements = [_read_table(design, table, sums, run_step) for table, sums in tables]
    margins = [(values.reshape(*values.shape[:3], -1).sum(axis=3), noise) for values, noise in measurements]
    if all(table.is_stratified for table, _ in tables):
        overall_cells, overall_noise = total_cells, total_noise = _average_margins(margins)
    else:
        overall_cells, overall_noise = margins[0]
        pooled_margin = overall_cells.sum(axis=0, keepdims=True), overall_noise.sum_cells(len(overall_cells))
        total_cells, total_noise = _average_margins([pooled_margin, *margins[1:]])
    overall = ArmTables(overall_cells, overall_noise, design.cluster_size)

    subgroups = []
    for (table, _), (values, noise), (margin, _) in zip(tables, measurements, margins, strict=True):
        for axis, index in enumerate(table.subgroup_indices, start=3):
            level_count = values.shape[axis]
            level_cells = np.moveaxis(values, axis, 0).reshape(level_count, *margin.shape, -1).sum(axis=-1)
            level_cells += (total_cells - margin) / level_count
            contrast_noise = CellNoise(noise.variance / level_count, noise.kurtosis * level_count)
            level_noise = contrast_noise._replace(
                variance=_compute_level_variance(noise.variance, total_noise.variance, level_count)
            )
            factor = CategoricalFactor.from_column(design.subgroups[index])
            levels = [overall._replace(cells=cells, noise=level_noise) for cells in level_cells]
            subgroups.append(
                compare_levels(factor, levels[: len(factor.labels)], contrast_noise, design.confidence)
            )
    strata = None
    if design.strata:
        levels = [overall._replace(cells=cells[None]) for cells in overall.cells]
        factor = CategoricalFactor.from_column(design.strata)
        strata = compare_levels(factor, levels, overall_noise, design.confidence)
    return StoredTreatmentEffect(
        outcome=design.outcome_name,
        treatment=design.treatment,
        overall=overall.compare_arms(design.confidence),
        strata=strata,
        subgroups=tuple(subgroups),
        confidence=design.confidence,
        notes=(*design.notes, *describe_clustering(design.cluster_size)),
    )
