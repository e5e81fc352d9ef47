"""Planning code that the analyses share: the choice of noise, contribution bounds and quantized blocks.

Everything here depends on the study's configuration and the request only, so every party derives the same plan.
"""

import datetime
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Self

import msgspec

from veilsum.accounting import PrivacyCost
from veilsum.aggregates.base import QUANTIZATION_LEVELS
from veilsum.aggregates.contribution_bounds import RowBound
from veilsum.aggregates.grouped import BernsteinBlock, SumBlock
from veilsum.aggregates.grouping import Grouping
from veilsum.config.schema import StudyConfig
from veilsum.errors import QueryError
from veilsum.inference.intervals import EstimateArray
from veilsum.noise import Gaussian
from veilsum.plan import (
    Plan,
    Step,
    StepRunner,
    WeightedAggregates,
    calibrate_gaussian_plan,
    calibrate_laplace_plan,
    compute_precision,
)
from veilsum.sql.expressions import Column, Expr, format_number
from veilsum.sql.parser import parse_condition

# A group's label as a ledger stores it: a declared value or the name of a bin, with dates in ISO format.
Label = bool | int | float | str


class PlanningContext(msgspec.Struct, frozen=True, kw_only=True):
    """The rows and groups that a statistic covers, and the public facts from which its steps are chosen.

    Attributes:
        groupings: The groups to estimate the statistic for.
        where: The condition that selects rows, if any.
        row_bound: The bound on one privacy unit's rows, or None if each row is a unit.
        is_single_table: Whether the study has no sites.
        sites_per_person: The number of sites at which one privacy unit can have rows.
        includes_sampling_error: Whether confidence intervals allow for sampling error as well as noise.
        is_gaussian: Whether the noise is Gaussian, as opposed to Laplace.
        counts_summed_rows: Whether each sum also counts its rows, which bounds its rounding error.
    """

    groupings: tuple[Grouping, ...]
    where: Expr | None
    row_bound: RowBound | None
    is_single_table: bool
    sites_per_person: int
    includes_sampling_error: bool
    is_gaussian: bool = False
    counts_summed_rows: bool = False

    @classmethod
    def from_config(
        cls,
        config: StudyConfig,
        group_columns: Sequence[Column],
        where: Expr | None,
        *,
        includes_sampling_error: bool,
    ) -> Self:
        """Build the context, with Laplace noise, of a statistic that is grouped by `group_columns`."""
        return cls(
            groupings=tuple(map(Grouping.from_column, group_columns)),
            where=where,
            row_bound=build_row_bound(config),
            is_single_table=not config.sites,
            sites_per_person=config.trust.sites_per_person,
            includes_sampling_error=includes_sampling_error,
        )

    @property
    def unit_cluster_size(self) -> int:
        """The `ErrorModel.cluster_size` of a statistic to which a privacy unit contributes once at each site."""
        return self.sites_per_person if self.includes_sampling_error else 0

    @property
    def row_cluster_size(self) -> int:
        """The `ErrorModel.cluster_size` of a statistic to which each row contributes."""
        return self.unit_cluster_size * (self.row_bound.max_rows if self.row_bound else 1)

    @property
    def count_resolution(self) -> int:
        """The grid steps that one row adds to an aggregate that consists of counts only.

        Discrete Laplace noise is most accurate at one step a row. Gaussian noise and weighted rows need a fine grid.
        """
        return QUANTIZATION_LEVELS if self.is_gaussian or self.row_bound else 1


class Subplan(NamedTuple):
    """Consecutive steps of a plan, with the function that estimates statistics from them.

    Attributes:
        steps: The aggregates and their weights. A total weight of 1 is the share of one summed value.
        estimate: Runs all of `steps` in order, and returns the estimates of each statistic. Its second argument
            is the number of groups, which an earlier partition selection may determine.
    """

    steps: WeightedAggregates
    estimate: Callable[[StepRunner, int], list[EstimateArray]]


def choose_plan(
    build_steps: Callable[[bool], WeightedAggregates],
    cost: PrivacyCost,
    max_contributions: int,
    bound_descriptions: Sequence[str],
    *,
    sites_per_person: int,
    select_steps: Callable[[Sequence[Step]], Iterable[Step]] | None = None,
) -> Plan:
    """Return the Laplace plan or, if `cost` allows it and it is more precise, the Gaussian plan.

    Plans are compared by `compute_precision`. A Gaussian share of a joint plan always gets the Gaussian plan.

    Args:
        build_steps: Returns the weighted aggregates for Gaussian noise if given true, else for Laplace noise.
        cost: The privacy cost to calibrate to.
        max_contributions: The number of contributions that one privacy unit can make at all sites together.
        bound_descriptions: The clipping and contribution bounds, as shown with the result.
        sites_per_person: The number of sites at which one privacy unit can have rows.
        select_steps: Returns the steps that determine the result's accuracy. By default, all steps are scored.
    """
    plans = []
    if not cost.prefers_gaussian:
        plans.append(calibrate_laplace_plan(build_steps(False), cost, max_contributions, bound_descriptions))
    if cost.allows_gaussian:
        plans.append(
            calibrate_gaussian_plan(
                build_steps(True),
                cost,
                max_contributions,
                bound_descriptions,
                sites_per_person=sites_per_person,
            )
        )
    scored_plans = (
        msgspec.structs.replace(plan, precision=compute_precision((select_steps or tuple)(plan.steps)))
        for plan in plans
    )
    return max(scored_plans, key=lambda plan: plan.precision)


def can_rounding_exceed_noise(cost: PrivacyCost) -> bool:
    """Return whether the rounding error of a sum can matter at `cost`.

    At ε, the 95% noise margin is at least 3 × 2²⁴ / ε grid steps, and n rows are rounded by at most n / 2 steps. At
    ε = 10, a million rows therefore err by a tenth of the margin. ρ = 25 gives about the same margin.
    """
    return cost.epsilon > 10 or cost.rho > 25


def uses_gaussian_noise(plan: Plan) -> bool:
    """Return whether `choose_plan` chose the Gaussian plan."""
    return isinstance(plan.steps[0].noise, Gaussian)


def parse_filter(text: str | None, columns: Mapping[str, Column]) -> Expr | None:
    """Parse a request's `where` condition, if it has one."""
    return None if text is None else parse_condition(text, columns)


def build_row_bound(config: StudyConfig) -> RowBound | None:
    """Return the bound on one privacy unit's rows at one site, or None if each row is a unit."""
    unit = config.privacy_unit
    return RowBound(unit.id_expression, unit.max_rows) if unit else None


def get_max_contributions(config: StudyConfig) -> int:
    """Return the largest total weight of one privacy unit's rows at all sites together."""
    max_rows = config.privacy_unit.max_rows if config.privacy_unit else 1
    return max_rows * config.trust.sites_per_person


def describe_row_weighting(config: StudyConfig) -> str:
    """Describe the contribution bound of an aggregate that scales a unit's rows down to a total of `max_rows`."""
    unit = config.privacy_unit
    if unit is None:
        return "each row counts once"
    return f"the rows of each {unit.column} count as at most {unit.max_rows}"


def describe_row_truncation(config: StudyConfig) -> tuple[str, ...]:
    """Describe the contribution bound, if any, of an aggregate that drops a unit's rows beyond `max_rows`."""
    unit = config.privacy_unit
    return (f"at most {unit.max_rows} rows of each {unit.column} used",) if unit else ()


def describe_clipping(column: Column) -> str:
    """Describe the bounds to which `column` is clipped."""
    return f"{column.name} clipped to [{', '.join(map(format_number, column.bounds or ()))}]"


def get_stored_labels(column: Column) -> tuple[Label, ...]:
    """Return the labels of the groups of `column`, with dates converted to text."""
    return tuple(label.isoformat() if isinstance(label, datetime.date) else label for label in column.labels)


def widen_empty_bounds(bounds: tuple[float, float]) -> tuple[float, float]:
    """Return `bounds`, with a larger upper bound if the two are equal, as they are for a constant."""
    low, high = bounds
    return low, high if high > low else low + max(1.0, abs(low))


def build_sum_block(value: Expr, bounds: tuple[float, float]) -> SumBlock:
    """Return the block that measures only the sum of `value`, clipped to `bounds`."""
    low, high = bounds
    if not high:
        # A constant zero gets an upper bound of 1, so that its sensitivity is positive.
        high = 0.0 if low else 1.0
    return SumBlock(value, low, high, _compute_scale_factor(max(abs(low), abs(high))))


def build_bernstein_block(
    value: Expr, bounds: tuple[float, float], *, counts_nulls: bool, has_squares: bool
) -> BernsteinBlock:
    """Return the block that measures the count, sum and mean of `value`, clipped to `bounds`."""
    low, high = widen_empty_bounds(bounds)
    return BernsteinBlock(value, low, high, _compute_scale_factor(high - low), counts_nulls, has_squares)


def _compute_scale_factor(value_range: float) -> float:
    """Return the grid steps per unit of a value that spans `value_range`.

    The factor is rounded down to an integer if that loses under 0.1%, so that integer values stay exact.
    """
    if not 1e-100 <= value_range <= 1e100:
        raise QueryError(
            f"The bounds of an expression are too far apart or too close: they span {value_range:g}, and the "
            "supported range is 1e-100 to 1e100. Rescale it."
        )
    scale_factor = QUANTIZATION_LEVELS / value_range
    return float(math.floor(scale_factor)) if scale_factor >= 1024 else scale_factor
