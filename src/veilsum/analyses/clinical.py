"""What Table 1, the hypothesis tests and survival analysis share: column checks, planning and result formatting.

A stored answer may come from an untrusted coordinator, so each stored type validates its shape when it is decoded.
Any answer that decodes can be printed.
"""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec

from veilsum.accounting import PrivacyCost
from veilsum.aggregates.grouped import CountBlock, GroupedSums
from veilsum.aggregates.grouping import Grouping
from veilsum.analyses.base import (
    Label,
    PlanningContext,
    build_bernstein_block,
    choose_plan,
    describe_row_weighting,
    get_stored_labels,
    parse_filter,
    uses_gaussian_noise,
)
from veilsum.config.fitted_model import NoisyCount
from veilsum.config.schema import StudyConfig
from veilsum.errors import QueryError, suggest_name
from veilsum.inference.intervals import CONFIDENCE, Estimate, HypothesisTestOutcome, compute_critical_value
from veilsum.ledger.ledger import ReleaseOutcome
from veilsum.plan import Plan, WeightedAggregates
from veilsum.results.base import TOTAL_INTERVAL, Result, StoredTable
from veilsum.results.table import INTERVAL_SUFFIXES, Number
from veilsum.sql.expressions import (
    Column,
    Expr,
    build_comparison,
    build_constant,
    coerce_type,
    find_column,
    normalize_name,
)

MAX_OUTCOME_LEVELS = 10_000

Confidence = Annotated[float, msgspec.Meta(ge=0.5, le=0.9999)]  # The level of a confidence interval.


class CategoricalFactor(msgspec.Struct, frozen=True):
    """The name and levels of a categorical column, as a ledger stores them."""

    name: str
    labels: Annotated[tuple[Label, ...], msgspec.Meta(min_length=1)]

    @classmethod
    def from_column(cls, column: Column) -> CategoricalFactor:
        return cls(column.name, get_stored_labels(column))

    def find_level_index(self, label: Label) -> int:
        """Return the index of the level that `label` names, ignoring case."""
        level_texts = [normalize_label(level) for level in self.labels]
        text = normalize_label(label)
        try:
            return [normalize_name(level_text) for level_text in level_texts].index(normalize_name(text))
        except ValueError:
            raise QueryError(
                f"{text!r:.60} is not a group of {self.name}. {suggest_name(text, level_texts)}"
            ) from None


class StoredClinicalAnswer(msgspec.Struct, frozen=True, kw_only=True, tag_field="analysis"):
    """The fields that all stored clinical answers have."""

    notes: tuple[str, ...] = ()
    version: Literal[1] = 1


class ClinicalResult(Result):
    """A result whose `rows` repeat the values that describe a whole table or group, so that CSV output has them too.

    Attributes:
        confidence: The level of the confidence intervals.
    """

    def __init__(
        self,
        outcome: ReleaseOutcome,
        keys: Mapping[str, list[Any]],
        estimates: Mapping[str, Sequence[Estimate]],
        notes: tuple[str, ...],
        *,
        count_names: Collection[str] = (),
        interval: str = TOTAL_INTERVAL,
        confidence: float = CONFIDENCE,
    ) -> None:
        """Build the rows from the columns in `keys` and `estimates`. Estimates in `count_names` become integers."""
        self.confidence: float = confidence
        columns = dict(keys)
        mostly_noise = {}
        for name, column in estimates.items():
            rows = [estimate_to_dict(name, estimate, is_count=name in count_names) for estimate in column]
            columns |= {name + suffix: [row[name + suffix] for row in rows] for suffix in INTERVAL_SUFFIXES}
            mostly_noise[name] = [index for index, estimate in enumerate(column) if estimate.mostly_noise]
        super().__init__(outcome, StoredTable(columns, mostly_noise, interval, notes))

    @property
    def columns(self) -> dict[str, list[Any]]:
        return {name: [row[name] for row in self.rows] for name in self.rows[0]}

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"confidence": self.confidence}

    def caption(self) -> list[str]:
        return [f"Intervals are {100 * self.confidence:.12g}%, {self.interval}.", *super().caption()[1:]]

    def _get_interval_heading(self) -> str:
        return super()._get_interval_heading().replace(f"{CONFIDENCE:.0%}", f"{100 * self.confidence:.12g}%")


# Columns


def get_categorical_column(config: StudyConfig, name: str, max_levels: int, min_levels: int = 1) -> Column:
    """Return the column `name`, which must have from `min_levels` to `max_levels` declared values or bins."""
    column = find_column(config.columns, name)
    level_count = len(column.labels)
    if not level_count:
        raise QueryError(f"{column.name} has no public groups. Declare its values or bins in [columns].")
    if not min_levels <= level_count <= max_levels:
        raise QueryError(
            f"This analysis needs from {min_levels} to {max_levels:,} groups, but {column.name} has {level_count:,}. "
            "Derive a column with that many."
        )
    return column


def get_bounded_column(config: StudyConfig, name: str) -> tuple[Column, tuple[float, float]]:
    """Return the column `name` as a number, and its bounds, which it must have."""
    column = coerce_type(find_column(config.columns, name), "number")
    if column.bounds is None:
        raise QueryError(
            f"{column.name} has no bounds. Declare its min and max in [columns], or use a range from `veilsum find`."
        )
    return column, column.bounds


def get_binary_column(config: StudyConfig, name: str, hint: str = "") -> Column:
    """Return the column `name`, which must be Boolean or 0 and 1, as a Boolean. `hint` is added to the error.

    Any other number becomes null, because clipping or rounding an outcome code would change its meaning.
    """
    column = find_column(config.columns, name)
    if column.value.kind == "bool":
        return build_comparison("=", column, build_constant(True))
    if column.value.kind != "number" or column.bounds != (0, 1) or not set(column.values) <= {0, 1}:
        raise QueryError(
            f"{column.name} must be true or false, or 0 or 1. {hint}Derive such a column in [columns], as in "
            "died = { sql = \"status = 'dead'\" }."
        )
    if not column.values:
        column = Column(column.name, Expr("declared", "number", (column.value,), options=(0, 1)))
    return build_comparison(">=", column, build_constant(0.5))


def build_outcome(config: StudyConfig, name: str, value: Label | None) -> tuple[Column, Label]:
    """Return whether the column `name` equals `value`, by default true or 1, and the label of that value."""
    if value is None:
        return get_binary_column(config, name, hint="Say which value to count with value = …. Or: "), True
    column = get_categorical_column(config, name, MAX_OUTCOME_LEVELS)
    if column.bins:
        raise QueryError(
            f"{column.name} has bins, not values. Derive a column of true and false in [columns]."
        )
    factor = CategoricalFactor.from_column(column)
    index = factor.find_level_index(value)
    return build_comparison("=", column, build_constant(column.values[index])), factor.labels[index]


def describe_binary_column(column: Column) -> tuple[str, ...]:
    """Return a note on the rows that `get_binary_column` excludes, unless `column` declares its values."""
    if column.value.kind != "number" or column.values:
        return ()
    return (
        f"Rows in which {column.name} is neither 0 nor 1 are left out. If it has other codes, such as 1 and 2, "
        f'declare them as its values and derive the outcome, as in sql = "{column.name} = 2".',
    )


def check_distinct_columns(*columns: Column) -> None:
    """Reject a request that uses a column twice."""
    names = set()
    for column in columns:
        if column.name in names:
            raise QueryError(f"{column.name} is named twice. Use each column once.")
        names.add(column.name)


def normalize_label(label: Label) -> str:
    """Return `label` as text that is the same for 1, 1.0 and "1"."""
    return label if isinstance(label, str) else repr(label).lower().removesuffix(".0")


# Planning


def build_clinical_context(
    config: StudyConfig,
    group_columns: Sequence[Column],
    where: str | None,
    *,
    includes_sampling_error: bool = True,
) -> PlanningContext:
    """Return the context of an analysis of the rows that match the condition `where`."""
    condition = parse_filter(where, config.columns)
    return PlanningContext.from_config(
        config, group_columns, condition, includes_sampling_error=includes_sampling_error
    )


def build_count_aggregate(context: PlanningContext, *extra_groupings: Grouping) -> GroupedSums:
    """Return the contingency table of the context's groups and `extra_groupings`. Each row is in one cell."""
    groupings = (*context.groupings, *extra_groupings)
    return GroupedSums((CountBlock(context.count_resolution),), groupings, context.where, context.row_bound)


def build_moments_aggregate(context: PlanningContext, column: Column) -> GroupedSums:
    """Return four cells for each group: three for the count, mean and variance of `column`, and one for nulls."""
    assert column.bounds is not None
    block = build_bernstein_block(column.value, column.bounds, counts_nulls=True, has_squares=True)
    return GroupedSums((block,), context.groupings, context.where, context.row_bound)


def plan_clinical_steps[T](
    config: StudyConfig,
    cost: PrivacyCost,
    context: PlanningContext,
    build_design: Callable[[PlanningContext], T],
    list_steps: Callable[[T], WeightedAggregates],
    bound_descriptions: Sequence[str],
    *,
    scored_step_count: int | None = 1,
) -> tuple[Plan, T]:
    """Return the plan whose noise is more precise, and the design that its steps come from.

    Precision is that of the first `scored_step_count` steps, or of all if it is None. Table 1 lists its counts and
    means first, and they take priority over the many small steps of its quartiles.
    """

    @functools.cache
    def get_design(is_gaussian: bool) -> T:
        return build_design(msgspec.structs.replace(context, is_gaussian=is_gaussian))

    plan = choose_plan(
        lambda is_gaussian: list_steps(get_design(is_gaussian)),
        cost,
        context.sites_per_person,
        [describe_row_weighting(config), *bound_descriptions],
        sites_per_person=context.sites_per_person,
        select_steps=lambda steps: steps[:scored_step_count],
    )
    return plan, get_design(uses_gaussian_noise(plan))


def plan_single_step(
    config: StudyConfig,
    cost: PrivacyCost,
    context: PlanningContext,
    build_aggregate: Callable[[PlanningContext], GroupedSums],
    bound_descriptions: Sequence[str] = (),
) -> tuple[Plan, GroupedSums]:
    """Return the plan that spends all of `cost` on one aggregate, and that aggregate."""
    return plan_clinical_steps(
        config, cost, context, build_aggregate, lambda sums: [(sums, 1.0)], bound_descriptions
    )


def describe_clustering(cluster_size: int) -> tuple[str, ...]:
    """Return a note, if `cluster_size` is above 1, that says how sampling error treats one person's rows."""
    if cluster_size <= 1:
        return ()
    return (
        f"Sampling error allows for up to {cluster_size:,} rows of one person being perfectly correlated, "
        "so it is conservative.",
    )


# Stored answers


def estimate_noisy_count(count: NoisyCount, kurtosis: float, confidence: float) -> Estimate:
    """Return `count` rounded, with an interval that covers noise only. `kurtosis` is that of its noise."""
    margin = compute_critical_value(kurtosis, confidence) * math.sqrt(count.variance)
    value, low, high = (float(max(round(count.value + shift), 0)) for shift in (0, -margin, margin))
    return Estimate(value, low, high, margin > max(value, 1.2) / 2)


def check_stored_shape(is_consistent: bool) -> None:
    """Reject a stored answer whose fields have inconsistent lengths."""
    if not is_consistent:
        raise ValueError("its fields have inconsistent lengths")


def check_stored_estimates(estimates: Iterable[Estimate]) -> None:
    """Reject a stored answer that has an estimate outside its own confidence interval."""
    if not all(estimate.low <= estimate.value <= estimate.high for estimate in estimates):
        raise ValueError("an estimate lies outside its interval")


# Results


def estimate_to_dict(name: str, estimate: Estimate, *, is_count: bool = False) -> dict[str, float]:
    """Return the columns `name`, `name_low` and `name_high` of a row, as integers if `is_count`."""
    values = (estimate.value, estimate.low, estimate.high)
    return {
        name + suffix: round(value) if is_count else value
        for suffix, value in zip(INTERVAL_SUFFIXES, values, strict=True)
    }


def replace_infinities(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return `row` for JSON, which has no infinity: an unbounded value is None."""
    return {key: None if value in (-math.inf, math.inf) else value for key, value in row.items()}


def make_unique_key(name: str, reserved_names: Collection[str]) -> str:
    """Return `name` with a suffix if it would collide with one of `reserved_names` or with its interval's columns."""
    while any(name == reserved + suffix for reserved in reserved_names for suffix in INTERVAL_SUFFIXES):
        name += "_group"
    return name


def format_point_estimate(estimate: Estimate, decimal_places: int) -> Number:
    """Return the table cell of the value of `estimate`."""
    return Number(f"{estimate.value:,.{decimal_places}f}", estimate.mostly_noise)


def format_p_value(p_value: float) -> str:
    """Return `p_value` as a paper reports it, such as "p = 0.042"."""
    if p_value < 1e-4:
        return "p < 0.0001"
    return f"p = {p_value:.3f}" if p_value >= 0.01 else f"p = {p_value:.4f}"


def format_chi_square(test_name: str, test: HypothesisTestOutcome) -> str:
    """Return the line that reports a test with a χ² statistic."""
    return (
        f"{test_name} test: χ² = {test.statistic:,.2f} on {test.df:,.0f} df, {format_p_value(test.p_value)}"
    )


def describe_noisy_test(test: HypothesisTestOutcome | None) -> tuple[str, ...]:
    """Return a note if noise dominates `test`."""
    if test is None or not test.mostly_noise:
        return ()
    return (
        "The test is mostly noise: its p-value is valid, but at this ε it can detect only large effects.",
    )
