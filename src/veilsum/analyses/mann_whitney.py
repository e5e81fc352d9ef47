"""The Mann–Whitney test, from a noisy histogram of each of two groups.

A column with declared values or bins is counted in those. For any other number, a few cheap steps first locate the
quantiles of both groups together, and the histograms use those as edges. Rows in one bin are ties. With k bins of equal
mass, that moves the probability of superiority towards 1/2 by about 1/k² of its distance, which its interval
allows for.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import msgspec
import numpy as np
from numpy.typing import NDArray

from veilsum.aggregates.grouped import GroupedSums
from veilsum.aggregates.grouping import Grid, Grouping
from veilsum.aggregates.quantiles import RankHistogram
from veilsum.analyses.base import PlanningContext, describe_clipping, get_max_contributions
from veilsum.analyses.clinical import (
    CategoricalFactor,
    ClinicalResult,
    Confidence,
    StoredClinicalAnswer,
    build_clinical_context,
    build_count_aggregate,
    check_distinct_columns,
    check_stored_estimates,
    check_stored_shape,
    describe_clustering,
    describe_noisy_test,
    estimate_noisy_count,
    estimate_to_dict,
    format_p_value,
    format_point_estimate,
    get_bounded_column,
    get_categorical_column,
    make_unique_key,
    plan_clinical_steps,
)
from veilsum.analyses.hypothesis_tests import MAX_TWO_SAMPLE_LEVELS, TwoSampleRequest, find_group_indices
from veilsum.config.fitted_model import NoisyCount
from veilsum.config.schema import StudyConfig
from veilsum.inference.equations import CellNoise
from veilsum.inference.intervals import CONFIDENCE, Estimate, FiniteFloat, HypothesisTestOutcome
from veilsum.inference.moments import NoisyCells
from veilsum.inference.ranks import (
    build_concordance_equation,
    compute_rank_sum_variance,
    fit_histogram,
    interpolate_quantiles,
)
from veilsum.ledger.ledger import ReleaseOutcome
from veilsum.plan import Aggregate, Float64Array, Plan, StepRunner, WeightedAggregates
from veilsum.results.table import Block, Cell, Paragraph, ResultTable, format_estimate_cells
from veilsum.sql.expressions import Column, Expr, build_predicate, find_column

MAX_LEVELS = 1_000
MAX_BINS = 256
MIN_BINS = 8

_GRID_POINTS = 2**24
_MAX_TIE_WIDTH = 2**-11  # A narrower bin, as a fraction of the range, is taken to hold a single value.
_PILOT_BINS = 12
_PILOT_STEP_COUNT = 3
_PILOT_SHARE = 0.15
_ROWS_PER_BIN_VARIANCE = 40  # Each bin needs this many rows for each unit of a cell's noise variance.


class MannWhitneyRequest(TwoSampleRequest, frozen=True, tag="mann_whitney"):
    """A request to test whether `column` tends to be larger in one of two groups."""

    confidence: Confidence = CONFIDENCE


class StoredMannWhitneyTest(StoredClinicalAnswer, frozen=True, tag="mann_whitney"):
    """A Mann–Whitney test, as a ledger stores it. The statistic of `test` is a signed z."""

    column: str
    by: CategoricalFactor
    sizes: tuple[Estimate, Estimate]
    superiority: Estimate
    u_statistic: FiniteFloat
    test: HypothesisTestOutcome
    confidence: Confidence

    def __post_init__(self) -> None:
        check_stored_shape(len(self.by.labels) == 2)
        check_stored_estimates((*self.sizes, self.superiority))


class MannWhitneyTest(ClinicalResult):
    """A Mann–Whitney (Wilcoxon rank-sum) test. `rows` has each group's `n`, whose interval covers noise only.

    Attributes:
        superiority: The probability that a row of the first group exceeds one of the second, with ties as half.
        superiority_low: Its lower confidence limit.
        superiority_high: Its upper confidence limit.
        statistic: U of the first group, which is `superiority` times the product of the groups' sizes.
        z: The standardized statistic.
        p_value: The two-sided p-value, which allows for the noise.
    """

    def __init__(self, outcome: ReleaseOutcome, answer: StoredMannWhitneyTest) -> None:
        self._stored = answer
        self.superiority: float = answer.superiority.value
        self.superiority_low: float = answer.superiority.low
        self.superiority_high: float = answer.superiority.high
        self.statistic: float = answer.u_statistic
        self.z: float = answer.test.statistic
        self.p_value: float = answer.test.p_value
        self._test_fields = {
            **estimate_to_dict("superiority", answer.superiority),
            "statistic": self.statistic,
            "z": self.z,
            "p_value": self.p_value,
        }
        super().__init__(
            outcome,
            {make_unique_key(answer.by.name, ["n", *self._test_fields]): list(answer.by.labels)},
            {"n": answer.sizes},
            (*describe_noisy_test(answer.test), *answer.notes),
            count_names=["n"],
            confidence=answer.confidence,
        )
        self.rows = [row | self._test_fields for row in self.rows]

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | self._test_fields | {"test_mostly_noise": self._stored.test.mostly_noise}

    def build_blocks(self) -> list[Block]:
        stored = self._stored
        first, second = stored.by.labels
        value, interval = format_estimate_cells(
            *stored.superiority[:3], noise_dominated=stored.superiority.mostly_noise
        )
        heading = self._get_interval_heading()
        lines: list[Cell] = [
            t"Probability that {stored.column} is higher in {first} than in {second}, with ties as half: "
            t"{value} ({heading} {interval})",
            f"Mann–Whitney test: U = {self.statistic:,.0f}, z = {self.z:.2f}, {format_p_value(self.p_value)}",
        ]
        sizes: list[list[Cell]] = [
            [label, format_point_estimate(size, 0)]
            for label, size in zip(stored.by.labels, stored.sizes, strict=True)
        ]
        return [ResultTable([stored.by.name, "n"], sizes, [1]), Paragraph(lines)]

    def _find_noise_dominated_rows(self) -> dict[str, list[int]]:
        return self.mostly_noise | {"superiority": [0, 1] if self._stored.superiority.mostly_noise else []}


class _Histograms(NamedTuple):
    """Both groups' noisy counts. `is_wide` selects the bins that may hold values which the column distinguishes."""

    cells: Float64Array
    noise: CellNoise
    is_wide: NDArray[np.bool_]


class _RankDesign(NamedTuple):
    """The public inputs of the estimator."""

    column: Column
    by: CategoricalFactor  # With the two compared groups only.
    cluster_size: int
    confidence: float


def plan_mann_whitney(
    config: StudyConfig, request: MannWhitneyRequest
) -> tuple[Plan, Callable[[StepRunner], StoredMannWhitneyTest]]:
    """Return the plan of a Mann–Whitney test and its estimator."""
    group_column = get_categorical_column(config, request.by, MAX_TWO_SAMPLE_LEVELS, min_levels=2)
    column = find_column(config.columns, request.column)
    check_distinct_columns(group_column, column)
    factor = CategoricalFactor.from_column(group_column)
    group_indices = find_group_indices(factor, request.groups)
    bound_descriptions = []
    if column.labels:
        column = get_categorical_column(config, column.name, MAX_LEVELS, min_levels=2)
        if column.values and column.value.kind != "text":
            column = msgspec.structs.replace(column, values=tuple(sorted(column.values)))
    else:
        column, _ = get_bounded_column(config, column.name)
        bound_descriptions.append(describe_clipping(column))
    is_first, is_second = (_build_membership(group_column, index) for index in group_indices)
    context = build_clinical_context(config, (), request.where)
    where = build_predicate("or", is_first, is_second).value
    if context.where:
        where = build_predicate("and", context.where, where).value
    context = msgspec.structs.replace(context, where=where, groupings=(Grouping(is_first, (True, False)),))
    plan, steps = plan_clinical_steps(
        config,
        request.cost,
        context,
        functools.partial(_build_steps, column),
        lambda steps: steps,
        bound_descriptions,
        scored_step_count=None,
    )
    by = CategoricalFactor(factor.name, tuple(factor.labels[index] for index in group_indices))
    design = _RankDesign(column, by, get_max_contributions(config), request.confidence)
    return plan, functools.partial(_estimate_mann_whitney, design, [aggregate for aggregate, _ in steps])


def _build_membership(column: Column, index: int) -> Expr:
    """Return the condition that a row is in the group of `column` at `index`."""
    if not column.bins:
        return Expr("in", "bool", (column.value,), options=(column.values[index],))
    low, high = (Expr("literal", "number", value=edge) for edge in column.bins[index : index + 2])
    is_below = Expr("<=" if index == len(column.bins) - 2 else "<", "bool", (column.value, high))
    return Expr("and", "bool", (Expr(">=", "bool", (column.value, low)), is_below))


def _build_steps(column: Column, context: PlanningContext) -> WeightedAggregates:
    if column.labels:
        return [(build_count_aggregate(context, Grouping.from_column(column)), 1.0)]
    assert column.bounds is not None
    low, high = column.bounds
    grid = Grid(column.value, low, high, _GRID_POINTS / (high - low or 1))
    pilot = RankHistogram(
        grid=grid, where=context.where, contribution_bound=context.row_bound, edge_count=_PILOT_BINS - 1
    )
    histograms = msgspec.structs.replace(pilot, groupings=context.groupings, edge_count=MAX_BINS - 1)
    return [*[(pilot, _PILOT_SHARE / _PILOT_STEP_COUNT)] * _PILOT_STEP_COUNT, (histograms, 1 - _PILOT_SHARE)]


def _measure_numbers(aggregates: Sequence[RankHistogram], run_step: StepRunner) -> _Histograms:
    """Count each group in bins of about equal pooled mass."""
    *pilots, histograms = aggregates
    top = histograms.grid.max_index + 1
    edges = top * np.linspace(0, 1, _PILOT_BINS + 1) ** 2  # Skewed values are usually near the lower bound.
    row_counts = []
    for _ in pilots:
        measured_edges = np.ceil(edges)
        pilot = run_step(measured_edges[1:-1])
        pilot_noise = CellNoise.from_aggregate(pilot, histograms.row_weight)
        counts = pilot.values / histograms.row_weight
        row_counts.append(counts.sum())
        counts += math.sqrt(pilot_noise.variance) / 2  # so that pure noise barely moves the edges
        edges = interpolate_quantiles(measured_edges, counts, _PILOT_BINS)
    # The noise variance of the last step is smaller than a pilot's by their ratio of shares, or by its square.
    share_ratio = _PILOT_SHARE / _PILOT_STEP_COUNT / (1 - _PILOT_SHARE)
    variance = pilot_noise.variance * share_ratio ** (2 if pilot_noise.kurtosis else 1)
    bin_count = np.clip(np.mean(row_counts) / (_ROWS_PER_BIN_VARIANCE * variance + 1e-9), MIN_BINS, MAX_BINS)
    inner_edges = np.unique(np.ceil(interpolate_quantiles(measured_edges, counts, int(bin_count))[1:-1]))
    # The unused edges are at the top of the grid, so the bins after them are known to be empty.
    padded_edges = np.pad(inner_edges, (0, MAX_BINS - 1 - len(inner_edges)), constant_values=top)
    total = run_step(np.tile(padded_edges, histograms.group_count))
    cells = total.values.reshape(-1, MAX_BINS)[:2, : len(inner_edges) + 1] / histograms.row_weight
    is_wide = np.diff(inner_edges, prepend=0, append=top) > _MAX_TIE_WIDTH * top
    return _Histograms(cells, CellNoise.from_aggregate(total, histograms.row_weight), is_wide)


def _widen_for_bins(superiority: Estimate, histograms: _Histograms) -> Estimate:
    """Extend the interval away from 1/2, by twice the expected effect of counting pairs in a wide bin as ties.

    Within a bin, the probability of superiority differs from 1/2 in about the proportion of the bin's mass.
    """
    first, second = (counts / (counts.sum() + 1e-9) for counts in map(fit_histogram, histograms.cells))
    lost_fraction = float((first * second * (first + second)) @ histograms.is_wide)
    factor = 1 / max(1 - lost_fraction, 0.01)
    low, high = (
        min(max(0.5 + factor * (limit - 0.5), 0), 1) for limit in (superiority.low, superiority.high)
    )
    return superiority._replace(low=min(low, superiority.low), high=max(high, superiority.high))


def _estimate_mann_whitney(
    design: _RankDesign, aggregates: Sequence[Aggregate], run_step: StepRunner
) -> StoredMannWhitneyTest:
    if isinstance(sums := aggregates[0], GroupedSums):
        table = NoisyCells.from_aggregate(run_step(np.empty(0)), sums, design.cluster_size)
        cells = table.values[:2, :-1]  # Drop the null groups.
        histograms = _Histograms(cells, table.noise, np.zeros(cells.shape[1], bool))
    else:
        histograms = _measure_numbers(cast("Sequence[RankHistogram]", aggregates), run_step)
    cells, noise, _ = histograms
    first, second = cells
    equation = build_concordance_equation(cells[:, :, None], np.tri(2, k=-1).T, noise, design.cluster_size)
    superiority = _widen_for_bins(equation.estimate(design.confidence), histograms)
    test = equation.test_value(0.5, design.cluster_size * compute_rank_sum_variance(first, second))
    size_noise = noise.sum_cells(len(first))
    first_size, second_size = (
        estimate_noisy_count(NoisyCount(size, size_noise.variance), size_noise.kurtosis, design.confidence)
        for size in cells.sum(axis=1).tolist()
    )
    notes = describe_clustering(design.cluster_size)
    if design.column.values and design.column.value.kind == "text":
        notes += (f"The values of {design.column.name} are ranked in their declared order, from the lowest.",)
    return StoredMannWhitneyTest(
        column=design.column.name,
        by=design.by,
        sizes=(first_size, second_size),
        superiority=superiority,
        u_statistic=superiority.value * equation.denominator,
        test=msgspec.structs.replace(
            test, statistic=math.copysign(math.sqrt(test.statistic), superiority.value - 0.5)
        ),
        confidence=design.confidence,
        notes=notes,
    )
