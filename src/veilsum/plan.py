"""The interfaces between analyses, datasets and trust models, and the calibration of a plan's noise.

An analysis builds a `Plan` of aggregates and reads their noisy totals. A trust model decides who adds the noise.
Neither depends on the other.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any, ClassVar, NamedTuple, Protocol, Self, cast

import msgspec
import numpy as np
from numpy.typing import NDArray

from veilsum.accounting import PrivacyCost
from veilsum.accounting.budget import compute_max_pure_epsilon, round_rho_up
from veilsum.accounting.gaussian import calibrate_multisite_sigma
from veilsum.accounting.joint import JointAllocation, JointShare
from veilsum.config.schema import NetworkFactory
from veilsum.noise import Gaussian, Laplace, Noise
from veilsum.sql.expressions import Expr, Scalar
lazy from veilsum.sql.builder import EngineQuery, Relation
lazy from veilsum.sql.compiler import Dialect

# MAX_UNITS privacy units of at most MAX_CONTRIBUTION each sum to at most 2^60, which leaves room for noise.
MAX_UNITS = 2**32
MAX_CONTRIBUTION = 2**28

Int64Array = NDArray[np.int64]
Float64Array = NDArray[np.float64]

type QueryBuilder = Callable[[Relation, Dialect], EngineQuery]
type QueryColumns = Mapping[str, NDArray[Any]]
# The keys that partition selection has released, by the expression that they are values of.
type SelectedKeys = Mapping[Expr, tuple[Scalar, ...]]
# An aggregate's exact values: dense, or by key if only the keys that occur are listed.
type BoundedValues = Int64Array | Mapping[Any, int]


class SqlTable(Protocol):
    """Rows in a SQL engine. Query results are exact and not private."""

    @property
    def relation(self) -> Relation: ...

    def prepare_query(self, cache_key: object, build_query: QueryBuilder) -> None:
        """Compile the query without reading a row, and raise any error that this reveals."""

    def run_query(self, cache_key: object, build_query: QueryBuilder) -> QueryColumns:
        """Return the query's columns by name. Keys with the same `repr` must build the same query."""

    def require_row_access(self) -> None:
        """Raise `QueryError` if the engine returns only sums. The outcome does not depend on the rows."""


class Dataset(Protocol):
    """One data owner's loaded data: a table in a SQL engine, or arrays in memory."""

    def as_table(self) -> SqlTable:
        """Return the data as a table, or raise `DataError` if it is arrays."""


class EvaluationContext:
    """The state that the steps of one release share at one data owner.

    Attributes:
        networks: The network factories in the owner's own study file, by name.
    """

    def __init__(self, networks: Mapping[str, NetworkFactory] | None = None) -> None:
        self.networks = networks or {}
        self._entries: dict[Hashable, tuple[Hashable, Any]] = {}

    def get_cached[T](self, key: Hashable, compute: Callable[[], T], *, slot: str | None = None) -> T:
        """Return the value for `key`, calling `compute` if it is not cached.

        Keys that name the same `slot` evict each other, which limits the memory that large values take.
        """
        location = slot or key
        entry = self._entries.get(location)
        if entry is None or entry[0] != key:
            entry = key, compute()
            self._entries[location] = entry
        return cast(T, entry[1])


class Aggregate(Protocol):
    """A sum of integer vectors of bounded norm.

    The sensitivities bound one contribution at one site, for any cell values and for any parameters that a
    coordinator sends. `aggregates.base.BaseAggregate` has the usual values of the other members.
    """

    tag: ClassVar[str]  # identifies the type in the plan digest

    @property
    def output_size(self) -> int:
        """The number of elements in the sum."""

    @property
    def parameter_count(self) -> int:
        """The number of floats that the coordinator sends with the step."""

    @property
    def l1_sensitivity(self) -> int:
        """The largest L1 norm of one contribution."""

    @property
    def l2_sensitivity_squared(self) -> int:
        """The largest squared L2 norm of one contribution."""

    @property
    def contributions_per_unit(self) -> int:
        """The most contributions that one privacy unit makes at one site."""

    @property
    def sampling_rate(self) -> float:
        """The probability that a contribution is included in a step."""

    @property
    def spends_delta(self) -> bool:
        """Whether the step costs δ even with Laplace noise."""

    @property
    def is_selection(self) -> bool:
        """Whether the step releases a selection instead of a noisy sum, and so needs a single table."""

    @property
    def row_condition(self) -> Expr | None:
        """The condition that a table row must meet to contribute, or None if there is none."""

    def get_mechanism_name(self, distribution: str) -> str:
        """Return the name of the mechanism that releases this aggregate with noise from `distribution`."""

    def apply_selected_keys(self, selected_keys: SelectedKeys) -> Self:
        """Return the aggregate with `selected_keys` as its groups. Its sensitivities do not change."""

    def validate_dataset(self, dataset: Dataset, context: EvaluationContext) -> None:
        """Raise if `dataset` cannot compute this aggregate. This precedes the charge, so it reads no row."""

    def compute_sums(
        self, dataset: Dataset, parameters: Float64Array, context: EvaluationContext
    ) -> Int64Array:
        """Return the `output_size` exact sums. They are not private."""

    def compute_bounded_values(
        self, dataset: Dataset, parameters: Float64Array, context: EvaluationContext
    ) -> BoundedValues:
        """Return the exact values whose change the sensitivities bound, without sampling, for an audit."""


class Step(msgspec.Struct, frozen=True):
    """An aggregate and the noise that its total must carry."""

    aggregate: Aggregate
    noise: Noise

    def describe_mechanism(self) -> str:
        """Return the mechanism's name, with its noise scale as a multiple of the sensitivity."""
        if isinstance(self.noise, Laplace):
            name = self.aggregate.get_mechanism_name("discrete Laplace")
            l1_bound = self.aggregate.l1_sensitivity
            return f"{name}, scale {float(self.noise.scale / l1_bound):.6g} × the L1 bound {l1_bound}"
        name = self.aggregate.get_mechanism_name("discrete Gaussian")
        l2_bound = math.isqrt(self.aggregate.l2_sensitivity_squared - 1) + 1
        sigma = math.sqrt(self.noise.variance)
        return f"{name}, σ {sigma / l2_bound:.6g} × the L2 bound {l2_bound}"


class PoissonSampling(NamedTuple):
    """The sampling of a plan's steps: each of a person's `max_contributions` is included with probability `rate`."""

    rate: float
    max_contributions: int


class Plan(msgspec.Struct, frozen=True):
    """The steps of a release and their joint cost. Each party derives it from the study file, without data."""

    steps: tuple[Step, ...]
    cost: PrivacyCost  # in the privacy definition of the request
    zcdp_cost: PrivacyCost  # as ρ, plus the δ of partition selection
    bound_descriptions: tuple[str, ...]  # the clipping and contribution bounds that affect the result
    sampling: PoissonSampling | None = None
    extra_guarantee: str = ""  # a sentence, if the plan protects more than the study's privacy unit
    step_epsilons: tuple[Fraction, ...] = ()  # the ε of each step, if all have Laplace noise
    precision: float = 0  # of the steps that determine the result's accuracy, if the planner named them
    # Both are set for a release of a joint plan. Its `cost` is then a guarantee only: `allocation.cost` is charged.
    allocation: JointAllocation | None = None
    share: JointShare | None = None

    @property
    def mechanism(self) -> str:
        """A description of each distinct step's noise and sensitivity."""
        step_counts: Counter[str] = Counter()
        for step, repeats in itertools.groupby(self.steps):
            step_counts[step.describe_mechanism()] += len(list(repeats))
        return "; ".join(
            description if count == 1 else f"{count} steps of {description}"
            for description, count in step_counts.items()
        )

    def get_budget_charge(self, budget: PrivacyCost) -> PrivacyCost:
        """Return the plan's cost in the privacy definition of `budget`. For a joint plan, that is the whole charge."""
        if self.allocation:
            return self.allocation.cost
        return self.zcdp_cost if budget.rho else self.cost


class NoisyAggregate(msgspec.Struct, frozen=True):
    """A noisy total. Each element carries `draw_count` independent shares, each 1/`share_count` of `noise`."""

    values: Float64Array
    noise: Noise
    share_count: int = 1
    draw_count: int = 1
    keys: tuple[Scalar, ...] = ()  # the key of each element, if the step is a partition selection

    @property
    def variance(self) -> float:
        """The variance of the noise in each element."""
        return self.draw_count * self.noise.get_share_variance(self.share_count)


# Runs the next step of a plan with the given parameters. An estimator may stop early, but cannot repeat a step.
StepRunner = Callable[[Float64Array], NoisyAggregate]

# The aggregates of a release with their weights. Each gets its fraction of the total weight as its share of the cost.
WeightedAggregates = Sequence[tuple[Aggregate, float]]


def calibrate_laplace_plan(
    weighted_aggregates: WeightedAggregates,
    cost: PrivacyCost,
    max_contributions: int,
    bound_descriptions: Sequence[str],
) -> Plan:
    """Return a plan with discrete Laplace noise that costs at most `cost`.

    Claim: a step with L1 sensitivity Δ and scale Δ/εᵢ is εᵢ-DP, and therefore εᵢ²/2-zCDP. The εᵢ add up to ε.
    δ is charged only if an aggregate spends it.

    Args:
        weighted_aggregates: The aggregate of each step, with its weight.
        cost: The cost of all steps together.
        max_contributions: The most contributions of one person, at all sites together.
        bound_descriptions: The clipping and contribution bounds that affect the result.
    """
    steps = []
    step_epsilons = []
    for aggregate, fraction in _normalize_weights(weighted_aggregates):
        if cost.rho:
            epsilon = compute_max_pure_epsilon(Fraction(cost.rho) * fraction)
        else:
            epsilon = Fraction(cost.epsilon) * fraction
        steps.append(Step(aggregate, Laplace(max_contributions * aggregate.l1_sensitivity / epsilon)))
        step_epsilons.append(epsilon)
    zcdp_total = sum((epsilon**2 / 2 for epsilon in step_epsilons), Fraction(0))
    delta = cost.delta if any(step.aggregate.spends_delta for step in steps) else Decimal(0)
    return Plan(
        steps=tuple(steps),
        cost=PrivacyCost(cost.epsilon, delta, cost.rho),
        zcdp_cost=PrivacyCost(delta=delta, rho=cost.rho or round_rho_up(zcdp_total)),
        bound_descriptions=tuple(bound_descriptions),
        step_epsilons=tuple(step_epsilons),
    )


def calibrate_gaussian_plan(
    weighted_aggregates: WeightedAggregates,
    cost: PrivacyCost,
    max_contributions: int,
    bound_descriptions: Sequence[str],
    *,
    sites_per_person: int,
) -> Plan:
    """Return a plan with discrete Gaussian noise that costs at most `cost`.

    Claim: Gaussian steps, even adaptive ones, compose to one Gaussian mechanism whose Δ²/σ² = 2ρ is the sum of
    theirs (Dong, Roth and Su 2022). For (ε, δ), that mechanism is calibrated analytically (Balle and Wang 2018) so
    that j of a person's k sites cost at most j/k of (ε, δ). They cost (j/k)² of ρ.

    Args:
        weighted_aggregates: The aggregate of each step, with its weight.
        cost: The cost of all steps together.
        max_contributions: The most contributions of one person, at all sites together.
        bound_descriptions: The clipping and contribution bounds that affect the result.
        sites_per_person: k, the number of sites over which those contributions are split equally.
    """
    rho = Fraction(cost.rho)
    if not rho:
        sigma = calibrate_multisite_sigma(cost.epsilon, cost.delta, sites_per_person)
        rho = 1 / (2 * Fraction(sigma) ** 2)
    steps = []
    for aggregate, fraction in _normalize_weights(weighted_aggregates):
        variance = max_contributions**2 * aggregate.l2_sensitivity_squared / (2 * rho * fraction)
        steps.append(Step(aggregate, Gaussian(variance)))
    zcdp_cost = PrivacyCost(rho=cost.rho or round_rho_up(rho))
    return Plan(
        steps=tuple(steps),
        cost=zcdp_cost if cost.rho else cost,
        zcdp_cost=zcdp_cost,
        bound_descriptions=tuple(bound_descriptions),
    )


def compute_precision(steps: Iterable[Step]) -> float:
    """Return the sum over `steps` of (L1 sensitivity)² / (noise variance).

    That is the precision with which one privacy unit's contribution is measured, whatever the aggregate's quantization.
    """
    # The variance of discrete Laplace noise underflows to zero at a very large ε.
    return sum(
        step.aggregate.l1_sensitivity**2 / (step.noise.get_share_variance() + 1e-300) for step in steps
    )


def _normalize_weights(weighted_aggregates: WeightedAggregates) -> list[tuple[Aggregate, Fraction]]:
    """Return each aggregate with its exact fraction of the total weight."""
    total_weight = sum(Fraction(weight) for _, weight in weighted_aggregates)
    return [(aggregate, Fraction(weight) / total_weight) for aggregate, weight in weighted_aggregates]
