"""Each release's share of the budget and expected precision, and what would mend a release that is starved of budget.

The fields of the structs are keys in the JSON output.
"""

import math
from collections.abc import Iterator, Sequence
from decimal import Decimal

import msgspec
from msgspec.structs import replace

from veilsum.accounting.joint import GaussianCost, JointAllocation
from veilsum.analyses import joint, registry
from veilsum.config.overrides import list_placeholder_bounds
from veilsum.config.requests import MAX_WEIGHT, Release, Request
from veilsum.config.schema import StudyConfig
from veilsum.config.validation import error_context
from veilsum.errors import DataError, QueryError
from veilsum.plan import MAX_UNITS, Plan
from veilsum.simulation.accuracy import explain_unpredictable, find_minimum, round_up
from veilsum.simulation.monte_carlo import Simulation
from veilsum.simulation.population import Population
from veilsum.simulation.precision import EstimatePrecision, PrecisionPredictor, TestPower

MAX_WIDTH_RATIO = 2.0  # By default, a release with wider intervals than this is starved.
_MAX_SUGGESTED_SHARE = 0.9
_MAX_SUGGESTED_COST = 100.0
_BISECTION_COUNT = 6


class Remedy(msgspec.Struct, frozen=True):
    """Changes that each, by itself, bring a starved release's width ratio down to `width_ratio`. None means none does.

    Attributes:
        width_ratio: The target.
        weight: The release's weight, with the other weights unchanged.
        share: The share of the joint charge that `weight` gives.
        cost: The ε or ρ of the study's budget if the release shares it, or else of the release itself.
        symbol: "ε" or "ρ".
        rows: The row count.
    """

    width_ratio: float
    weight: float | None
    share: float | None
    cost: float | None
    symbol: str
    rows: int | None


class PrecisionForecast(msgspec.Struct, frozen=True):
    """The share and expected precision of one release.

    Attributes:
        name: The name of the release.
        weight: Its weight, or None if it states its own cost.
        share: Its fraction of the joint charge, or None if it states its own cost.
        width_ratio: The median width ratio of its primary estimates, or None if they are unbounded or it has none.
        estimates: The predicted interval of each estimate.
        tests: The predicted power of each test.
        remedy: What would mend the release, if it is starved.
        note: Why there is no prediction, if a row count was given.
    """

    name: str
    weight: float | None
    share: float | None
    width_ratio: float | None = None
    estimates: list[EstimatePrecision] = []
    tests: list[TestPower] = []
    remedy: Remedy | None = None
    note: str | None = None


def forecast_study(
    config: StudyConfig,
    row_count: int | None,
    population: Population | None = None,
    *,
    charged: Sequence[JointAllocation] = (),
    max_ratio: float | None = MAX_WIDTH_RATIO,
) -> list[PrecisionForecast]:
    """Return the forecast of each declared release. It reads no private data and spends nothing.

    Args:
        config: The study.
        row_count: A public estimate of the row count. If it is None, only the shares are set.
        population: The assumed rows. The default assumes nothing beyond the declarations.
        charged: The allocations in the study's ledger.
        max_ratio: The width ratio above which a release is starved. None skips the search for remedies.
    """
    population = population or Population(config)
    forecasts = []
    for name, release in config.releases.items():
        plan = plan_ahead(config, release, charged)
        forecasts.append(
            forecast_release(config, name, release.request, plan, row_count, population, max_ratio)
        )
    return forecasts


def plan_ahead(config: StudyConfig, release: Release, charged: Sequence[JointAllocation] = ()) -> Plan | None:
    """Return the plan of `release`, or None if it uses found bounds that only the ledger holds."""
    request = release.request
    if not set(request.using) <= config.releases.keys():
        return None
    if release.name is None:
        return joint.plan_release(config, release)[0]
    release = joint.attach_allocation(config, release, charged)
    with error_context(f"[releases.{release.name}]"):
        placeholders = tuple(list_placeholder_bounds(config, request))
        if len(placeholders) != len(request.using):
            raise QueryError("using must name releases that find a range or a contribution bound.")
        return joint.plan_release(config, replace(release, found_bounds=placeholders))[0]


def state_cost(request: Request, plan: Plan | None) -> Request:
    """Return `request` with a cost of its own that gives the noise of its share in `plan`, for a simulation."""
    if plan is None or plan.share is None:
        return request
    if plan.share.kind != "gaussian":
        return replace(request, cost=plan.share.cost)
    return replace(request, cost=GaussianCost(plan.cost.epsilon, plan.cost.delta))


def forecast_release(
    config: StudyConfig,
    name: str,
    request: Request,
    plan: Plan | None,
    row_count: int | None,
    population: Population,
    max_ratio: float | None,
) -> PrecisionForecast:
    """Return the forecast of one release, given its `plan` from `plan_ahead`. See `forecast_study`."""
    share = plan.share if plan else None
    forecast = PrecisionForecast(name, share.weight if share else None, share.fraction if share else None)
    if row_count is None:
        return forecast
    if reason := explain_unpredictable(config, request):
        return replace(forecast, note=reason)
    try:
        simulation = Simulation(config, state_cost(request, plan), row_count, population)
    except DataError as error:
        return replace(forecast, note=str(error))
    predictor = PrecisionPredictor(simulation)
    assumed_predictors = None if population.data else population.list_assumed_predictors(config, request)
    estimates, tests, ratio = predictor.predict(assumed_predictors)
    remedy = None
    if plan and ratio and max_ratio and ratio > max_ratio:
        remedy = _find_remedy(config, name, plan, predictor, ratio, max_ratio)
        factor = predictor.find_row_factor(ratio, max_ratio)
        if factor and factor * row_count <= MAX_UNITS:
            remedy = replace(remedy, rows=math.ceil(round_up(factor * row_count)))
    width_ratio = ratio if ratio and math.isfinite(ratio) else None
    return replace(forecast, width_ratio=width_ratio, estimates=estimates, tests=tests, remedy=remedy)


def describe_remedy(forecast: PrecisionForecast) -> str:
    """Return sentences that say how starved the release of `forecast` is, and what would mend it."""
    remedy = forecast.remedy
    assert remedy is not None
    problem = "mostly unbounded"
    if forecast.width_ratio:
        problem = f"{forecast.width_ratio:.2g} times as wide as without privacy"
    options = list(_list_options(forecast, remedy))
    advice = f"Any one of these brings that to {remedy.width_ratio:g} times: {'; '.join(options)}."
    if not options:
        advice = "No realistic budget or row count mends that. Use fewer groups or terms."
    return f"The intervals of {forecast.name} will be {problem}. {advice}"


def _list_options(forecast: PrecisionForecast, remedy: Remedy) -> Iterator[str]:
    if remedy.weight and remedy.share:
        yield f"weight = {remedy.weight:g} ({remedy.share:.0%} of the joint charge, which leaves the others less)"
    if remedy.cost:
        yield f"{'a budget of' if forecast.weight else 'its own'} {remedy.symbol} = {remedy.cost:g}"
    if remedy.rows:
        yield f"{remedy.rows:,} rows"


def _find_joint_remedy(
    config: StudyConfig, name: str, plan: Plan, required_precision: float, remedy: Remedy
) -> Remedy:
    """Add the weight, and the budget, at which the allocation gives the release `name` its `required_precision`."""
    share = plan.share
    assert share is not None
    release = config.releases[name]
    other_weights = share.weight / share.fraction - share.weight

    def is_enough(edited: StudyConfig) -> bool:
        edited_plan = plan_ahead(edited, edited.releases[name])
        return edited_plan is not None and joint.get_precision(edited_plan) >= required_precision

    def is_enough_weight(weight: float) -> bool:
        edited_release = replace(release, request=replace(release.request, weight=weight))
        return is_enough(replace(config, releases=config.releases | {name: edited_release}))

    def is_enough_budget(amount: float) -> bool:
        budget = config.budget.scale_privacy_loss(Decimal(f"{amount / budget_amount:.6g}"))
        return is_enough(replace(config, budget=budget, trust=replace(config.trust, fallback_epsilon=None)))

    max_weight = min(other_weights * _MAX_SUGGESTED_SHARE / (1 - _MAX_SUGGESTED_SHARE), MAX_WEIGHT)
    if max_weight > share.weight and (
        weight := find_minimum(is_enough_weight, share.weight, (share.weight, max_weight), _BISECTION_COUNT)
    ):
        weight = min(round_up(weight), MAX_WEIGHT)
        remedy = replace(remedy, weight=weight, share=weight / (weight + other_weights))
    budget_amount = float(config.budget.epsilon or config.budget.rho)
    search_range = (budget_amount, max(budget_amount, _MAX_SUGGESTED_COST))
    amount = find_minimum(is_enough_budget, budget_amount, search_range, _BISECTION_COUNT)
    return replace(remedy, cost=amount and round_up(amount))


def _find_remedy(
    config: StudyConfig, name: str, plan: Plan, predictor: PrecisionPredictor, ratio: float, max_ratio: float
) -> Remedy:
    """Return the weight and the cost that mend the release `name`, whose intervals have the width `ratio`."""
    simulation = predictor.simulation
    cost = simulation.request.cost
    remedy = Remedy(max_ratio, None, None, None, "ρ" if cost.rho else "ε", None)
    factor = predictor.find_cost_factor(ratio, max_ratio)
    if factor is None:
        return remedy
    if plan.share is None:
        amount = factor * float(cost.epsilon or cost.rho)
        return replace(remedy, cost=round_up(amount) if amount <= _MAX_SUGGESTED_COST else None)
    request = replace(simulation.request, cost=cost.scale_privacy_loss(Decimal(f"{factor:.4g}")))
    required_precision = joint.get_precision(registry.plan_release(simulation.config, request)[0])
    return _find_joint_remedy(config, name, plan, required_precision, remedy)
