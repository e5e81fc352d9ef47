"""Joint plans: the declared releases that state no cost share the budget by weight, as one charge.

Every party derives the allocation from its own study file. Once a ledger has been charged for it, the stored allocation
stands, whatever is edited afterwards. `accounting.joint` has the privacy argument.

Privacy depends on `check_allocation`, on the shares fitting their `JointAccount`, and on `_fits_share`, which compares
a finished plan with its share. The choice of mechanisms affects only accuracy.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from msgspec.structs import replace

from veilsum import trust
from veilsum.accounting import PrivacyCost, sgd_epsilon, sgd_noise_multiplier
from veilsum.accounting.budget import MIN_DELTA, MIN_EPSILON, MIN_RHO
from veilsum.accounting.gaussian import compute_gaussian_epsilon, gaussian_sigma
from veilsum.accounting.joint import (
    GaussianCost,
    JointAccount,
    JointAllocation,
    JointShare,
    SampledSteps,
    count_step_epsilons,
    find_max_scale,
    round_down,
)
from veilsum.analyses import registry
from veilsum.config import overrides
from veilsum.config.requests import BoundsEstimate, BoundsRequest, Release, Request, TrainingRequest
from veilsum.config.schema import StudyConfig
from veilsum.config.validation import error_context
from veilsum.errors import BudgetExceeded, InputError, ProtocolError, QueryError
from veilsum.noise import Gaussian
from veilsum.plan import Plan, compute_precision

MAX_JOINT_RELEASES = 250
# A Laplace plan with more steps, or more distinct values of ε, is accounted as one pure step.
_MAX_STEP_COUNT = 1024
_MAX_DISTINCT_EPSILONS = 32
# An ε-DP step is μ-GDP with μ² ≤ ε² π/2 (Dong, Roth and Su 2022), so it costs at most this multiple of its ρ = ε²/2.
_PURE_TO_GAUSSIAN_FACTOR = Fraction(1571, 1000)

# The last derivation, since each release of a study asks for the same one.
_last_derivation: list[tuple[StudyConfig, list[JointAllocation], JointAllocation]] = []


class _Option(NamedTuple):
    """One way to run a release: its share at a trial cost, and the precision that this gives."""

    share: JointShare
    precision: float


class _Member(NamedTuple):
    """The mechanisms that a release supports. At least one is set."""

    gaussian: _Option | None
    laplace: _Option | None


def attach_allocation(config: StudyConfig, release: Release, charged: Sequence[JointAllocation]) -> Release:
    """Return `release` with the allocation that it draws on, or with none if it states its own cost.

    Args:
        config: This party's study.
        release: The release.
        charged: The allocations in this party's ledger, oldest first.
    """
    if not release.request.is_joint:
        return replace(release, allocation=None)
    declared = config.releases.get(release.name or "")
    if declared is None or not declared.request.is_joint:
        raise QueryError(
            "Only a release that this party's study file declares with no epsilon shares the budget. "
            "State epsilon, or declare the release in every copy of the study file."
        )
    for allocation in charged:
        if release.name in allocation.shares:
            return replace(release, allocation=allocation)
    return replace(release, allocation=derive_allocation(config, charged))


def check_allocation(config: StudyConfig, release: Release, charged: Sequence[JointAllocation]) -> None:
    """Raise unless `release.allocation` is the one in `charged` or, if there is none, the one that `config` gives."""
    if release.allocation != attach_allocation(config, release, charged).allocation:
        raise ProtocolError(
            f"It derives a different share of the budget for {release.name!r:.60}. Every copy of the study file needs "
            "the same [budget], and the same [releases] with the same weights. A site that has not paid the joint "
            "charge needs them as they were when the other parties paid it."
        )


def plan_release(
    config: StudyConfig, release: Release, parameter_count: int | None = None
) -> tuple[Plan, registry.Estimator]:
    """Return the plan and estimator of any release, at its own cost or within its share of `release.allocation`.

    If `parameter_count` is given, no code that the study names is run, and there is no usable estimator.
    """

    def plan_request(request: Request) -> tuple[Plan, registry.Estimator]:
        if parameter_count is None:
            return registry.plan_release(config, request, release.found_bounds)
        plan = registry.plan_without_loading_code(config, request, release.found_bounds, parameter_count)
        return plan, lambda _run_step: None

    allocation = release.allocation
    if allocation is None and not release.request.is_joint:
        return plan_request(release.request)
    if allocation is None or not release.request.is_joint or release.name not in allocation.shares:
        raise ProtocolError("release.allocation must hold a share if and only if the request states no cost.")
    if allocation.site_names and allocation.site_names != _list_sites_that_join(config, [release.request]):
        raise QueryError(
            "The joint charge was calibrated for every site joining every release. Restore [sites], dropouts = 0 "
            f"and the trust model of {release.name!r}, or state its epsilon."
        )
    share = allocation.shares[release.name]
    request = apply_share(release.request, share)
    plan, estimator = plan_request(request)
    if share.kind == "gaussian" and plan.step_epsilons:
        rho = round_down(Fraction(share.cost.rho) / _PURE_TO_GAUSSIAN_FACTOR)
        plan, estimator = plan_request(replace(request, cost=GaussianCost(rho=rho)))
    if not _fits_share(plan, share, config.budget):
        raise QueryError(
            f"The steps of {release.name!r} no longer fit the share that was fixed for it when the joint charge was "
            "made. Undo the change to the release, or state its epsilon."
        )
    cost = _compute_own_cost(plan, share, allocation.cost)
    return replace(plan, cost=cost, allocation=allocation, share=share), estimator


def plan_declared_release(config: StudyConfig, name: str) -> Plan:
    """Return the plan of the declared release `name` before any charge, with placeholders for found bounds."""
    release = attach_allocation(config, config.releases[name], ())
    found_bounds = tuple(overrides.list_placeholder_bounds(config, release.request))
    return plan_release(config, replace(release, found_bounds=found_bounds))[0]


def apply_share(request: Request, share: JointShare) -> Request:
    """Return `request` at the cost of `share`, for a planner. The result must not be stored or sent."""
    return replace(request, cost=GaussianCost(rho=share.cost.rho) if share.kind == "gaussian" else share.cost)


def derive_allocation(config: StudyConfig, charged: Sequence[JointAllocation] = ()) -> JointAllocation:
    """Return the allocation of the declared releases that state no cost and have no share in `charged`.

    They share the budget less its reserve, the declared releases that state their cost, and `charged`.
    """
    for cached_config, cached_charged, allocation in _last_derivation[:]:
        if cached_config is config and cached_charged == list(charged):
            return allocation
    requests = {
        name: release.request
        for name, release in config.releases.items()
        if release.request.is_joint and not any(name in allocation.shares for allocation in charged)
    }
    if len(requests) > MAX_JOINT_RELEASES:
        raise QueryError(
            f"{len(requests):,} releases state no epsilon; at most {MAX_JOINT_RELEASES:,} can share the budget."
        )
    allocation = allocate_cost(config, requests, _compute_shared_cost(config, list(requests), charged))
    _last_derivation[:] = [(config, list(charged), allocation)]
    return allocation


def allocate_cost(config: StudyConfig, requests: Mapping[str, Request], cost: PrivacyCost) -> JointAllocation:
    """Divide `cost` among `requests` by weight, and choose the mechanism of each."""
    weights = {name: Fraction(str(request.weight)) for name, request in requests.items()}
    total_weight = sum(weights.values())
    fractions = {name: weight / total_weight for name, weight in weights.items()}
    shares = {
        name: JointShare(
            request.weight, float(fractions[name]), "additive", _scale_cost(cost, fractions[name])
        )
        for name, request in requests.items()
    }
    allocation = JointAllocation(cost, shares)
    if config.trust.fallback_epsilon is not None:
        ratio = round_down(trust.compute_fallback_ratio(config.budget, config.trust.fallback_epsilon))
        fallback_cost = trust.scale_cost(cost, Fraction(ratio))
        allocation = replace(allocation, fallback_cost=fallback_cost, fallback_ratio=ratio)
    # Adding is exact for pure ε, and for ρ.
    if cost.rho or not cost.delta:
        return allocation
    return _allocate_approximate_cost(config, requests, allocation)


def _compute_shared_cost(
    config: StudyConfig, names: Sequence[str], charged: Sequence[JointAllocation]
) -> PrivacyCost:
    spendable = config.budget.get_spendable()
    committed = sum((allocation.cost for allocation in charged), spendable.multiply(config.reserve))
    for name, release in config.releases.items():
        request = release.request
        if config.budget.rho and not request.is_joint:
            committed += _plan_trial(config, name, request).zcdp_cost
        else:
            committed += request.cost
    cost = spendable.subtract(committed)
    if cost.epsilon >= MIN_EPSILON or cost.rho >= MIN_RHO:
        return cost
    cause = "An earlier joint charge, the" if charged else "The"
    if config.reserve:
        advice = "Lower [budget] reserve, or state its epsilon."
    elif charged:
        advice = "Remove it. Releases already made can still be shown."
    else:
        advice = "Lower their cost, or remove it so that they share too."
    raise BudgetExceeded(
        f"The release {names[0]!r} states no epsilon, so it shares what is left of {spendable}. {cause} reserve and "
        f"the releases that state their cost leave nothing. Nothing was charged. {advice}"
    )


def _scale_cost(cost: PrivacyCost, fraction: Fraction) -> PrivacyCost:
    return PrivacyCost(
        *(round_down(Fraction(amount) * fraction) for amount in (cost.epsilon, cost.delta, cost.rho))
    )


def _plan_trial(config: StudyConfig, name: str, request: Request) -> Plan:
    """Plan `request` with placeholders for the answers that it depends on, and without running any code."""
    with error_context(f"[releases.{name}]"):
        found_bounds = overrides.list_placeholder_bounds(config, request)
        found_bounds += [BoundsEstimate()] * (len(request.using) - len(found_bounds))
        return registry.plan_without_loading_code(config, request, found_bounds, 1)


def _allocate_approximate_cost(
    config: StudyConfig, requests: Mapping[str, Request], allocation: JointAllocation
) -> JointAllocation:
    """Replace the additive shares of `allocation` by Gaussian and Laplace shares that fill its (ε, δ) exactly."""
    cost = allocation.cost
    # Rounded, so that parties whose floats differ in the last bit agree.
    total_rho = float(f"{1 / (2 * gaussian_sigma(cost.epsilon, max(cost.delta, MIN_DELTA)) ** 2):.4g}")
    members = {
        name: member
        for name, request in requests.items()
        if (member := _list_options(config, name, request, allocation.shares[name], total_rho))
    }
    if not members:
        return allocation
    added_cost = sum(
        (share.cost for name, share in allocation.shares.items() if name not in members), PrivacyCost()
    )
    for member in members.values():
        if member.laplace:
            added_cost += PrivacyCost(delta=member.laplace.share.cost.delta)
    accounted_cost = cost.subtract(added_cost)
    site_names = _list_sites_that_join(config, requests.values())
    account = JointAccount(
        Fraction(accounted_cost.epsilon),
        float(accounted_cost.delta),
        config.trust.sites_per_person,
        sites_join_together=bool(site_names),
    )

    # Laplace noise is more precise for a count with a large share, but takes more from the other releases.
    laplace_only = {name for name, member in members.items() if not member.gaussian}
    laplace_preferred = laplace_only | {
        name
        for name, (gaussian, laplace) in members.items()
        if gaussian and laplace and laplace.precision > gaussian.precision
    }
    candidates = [laplace_only] if laplace_only == laplace_preferred else [laplace_only, laplace_preferred]
    shares = max(
        (_calibrate_shares(members, names, account, total_rho) for names in candidates),
        key=lambda shares: _score_shares(members, shares),
    )
    shares = _merge_unstable_steps(config, requests, shares, account)

    fallback_account = account._replace(epsilon=account.epsilon * Fraction(allocation.fallback_ratio))
    if account._replace(delta=0.0).admits(shares.values()):
        # The steps' ε add up to the account's, so they need none of its δ.
        unused_delta = PrivacyCost(delta=accounted_cost.delta)
        cost = cost.subtract(unused_delta)
        fallback_account = fallback_account._replace(delta=0.0)
        if allocation.fallback_cost:
            allocation = replace(allocation, fallback_cost=allocation.fallback_cost.subtract(unused_delta))
    if allocation.fallback_cost:
        divisor = find_max_scale(lambda scale: fallback_account.admits(shares.values(), scale))
        allocation = replace(allocation, fallback_divisor=round_down(divisor))
    return replace(allocation, cost=cost, shares=allocation.shares | shares, site_names=site_names)


def _list_options(
    config: StudyConfig, name: str, request: Request, share: JointShare, total_rho: float
) -> _Member | None:
    """Plan `request` with each kind of noise. Return None if it must keep its additive `share`."""
    if not set(request.using) <= config.releases.keys():  # its bounds are in the ledger only
        return None
    rho = round_down(total_rho * share.fraction)
    plan = _plan_trial(config, name, replace(request, cost=GaussianCost(delta=share.cost.delta, rho=rho)))
    if sampling := _get_sampled_steps(plan):
        if _uses_found_max_rows(config, request):  # a sampled share fixes the number of contributions
            return None
        # Give it the noise at which, by itself, it has the (ε, δ) of an unsampled release of its weight.
        delta = float(share.cost.delta) / share.fraction
        epsilon = max(compute_gaussian_epsilon(1 / math.sqrt(2 * rho), delta), float(MIN_EPSILON))
        sigma = sgd_noise_multiplier(
            f"{epsilon:.4g}", sampling.rate, sampling.count, f"{delta:.4g}", sampling.contributions
        )
        cost = PrivacyCost(rho=round_down(sampling.count * (sampling.contributions / sigma) ** 2 / 2))
        return _Member(_Option(replace(share, kind="gaussian", cost=cost, sampling=sampling), 1.0), None)
    gaussian = None
    if not plan.step_epsilons:
        gaussian = _Option(replace(share, kind="gaussian", cost=PrivacyCost(rho=rho)), get_precision(plan))
    try:
        laplace_cost = PrivacyCost(share.cost.epsilon, plan.zcdp_cost.delta)
        plan = _plan_trial(config, name, replace(request, cost=laplace_cost))
    except InputError:
        if gaussian:  # the analysis needs Gaussian noise
            return _Member(gaussian, None)
        raise
    step_epsilons = count_step_epsilons(plan.step_epsilons)
    # Found bounds can change how a plan divides its ε.
    if request.using or len(plan.steps) > _MAX_STEP_COUNT or len(step_epsilons) > _MAX_DISTINCT_EPSILONS:
        step_epsilons = ((laplace_cost.epsilon, 1),)
    laplace_share = replace(share, kind="laplace", cost=laplace_cost, step_epsilons=step_epsilons)
    return _Member(gaussian, _Option(laplace_share, get_precision(plan)))


def _uses_found_max_rows(config: StudyConfig, request: Request) -> bool:
    used_requests = (config.releases[name].request for name in request.using)
    return any(isinstance(used, BoundsRequest) and used.find == "max_rows" for used in used_requests)


def _get_sampled_steps(plan: Plan) -> SampledSteps | None:
    """Return the steps of `plan` if they are all the same, and sample with a rate below 1."""
    if plan.sampling is None or plan.sampling.rate == 1 or plan.steps.count(plan.steps[0]) < len(plan.steps):
        return None
    return SampledSteps(len(plan.steps), *plan.sampling)


def get_precision(plan: Plan) -> float:
    """Return a measure of the precision of `plan` that is comparable between its Laplace and Gaussian forms."""
    return min(plan.precision or compute_precision(plan.steps), 1e100)


def _calibrate_shares(
    members: Mapping[str, _Member], laplace_names: Collection[str], account: JointAccount, total_rho: float
) -> dict[str, JointShare]:
    """Return the largest shares that fit `account`, with Laplace noise for `laplace_names` and Gaussian for the rest.

    A Gaussian release starts from its fraction of `total_rho`, and a Laplace release from its fraction of ε. All noise
    is then scaled by one factor.
    """
    shares = {}
    for name, member in members.items():
        option = member.laplace if name in laplace_names else member.gaussian
        assert option is not None
        share = option.share
        if share.kind == "laplace":
            # Many small pure steps cost about ε²/2 each, which is less than their sum suggests.
            own_rho = sum(float(epsilon) ** 2 / 2 * count for epsilon, count in share.step_epsilons)
            factor = max(1.0, math.sqrt(total_rho * share.fraction / own_rho))
            share = _scale_share(share, Fraction(f"{factor:.4g}"))
        shares[name] = share
    return _fill_account(shares, account)


def _fill_account(shares: Mapping[str, JointShare], account: JointAccount) -> dict[str, JointShare]:
    def scale_shares(scale: Fraction) -> dict[str, JointShare]:
        return {name: _scale_share(share, scale) for name, share in shares.items()}

    return scale_shares(find_max_scale(lambda scale: account.admits(scale_shares(scale).values())))


def _scale_share(share: JointShare, scale: Fraction) -> JointShare:
    """Return `share` with its noise scale divided by `scale`."""
    epsilon = round_down(Fraction(share.cost.epsilon) * scale)
    rho = round_down(Fraction(share.cost.rho) * scale**2)
    step_epsilons = count_step_epsilons(
        Fraction(step_epsilon) * scale for step_epsilon, count in share.step_epsilons for _ in range(count)
    )
    return replace(share, cost=PrivacyCost(epsilon, share.cost.delta, rho), step_epsilons=step_epsilons)


def _score_shares(members: Mapping[str, _Member], shares: Mapping[str, JointShare]) -> float:
    """Return the weighted mean of the logarithms of the releases' precisions."""
    score = 0.0
    for name, share in shares.items():
        option = members[name].gaussian if share.kind == "gaussian" else members[name].laplace
        assert option is not None
        trial = option.share.cost
        gain = share.cost.rho / trial.rho if trial.rho else (share.cost.epsilon / trial.epsilon) ** 2
        score += share.fraction * math.log(option.precision * float(gain))
    return score


def _merge_unstable_steps(
    config: StudyConfig, requests: Mapping[str, Request], shares: dict[str, JointShare], account: JointAccount
) -> dict[str, JointShare]:
    """Account a Laplace release as one pure step if it divides its calibrated ε otherwise than its trial ε."""
    while True:
        merged = {
            name: replace(share, step_epsilons=((share.cost.epsilon, 1),))
            for name, share in shares.items()
            if sum(count for _, count in share.step_epsilons) > 1
            and not share.covers_steps(
                _plan_trial(config, name, apply_share(requests[name], share)).step_epsilons
            )
        }
        if not merged:
            return shares
        shares = _fill_account(shares | merged, account)


def _list_sites_that_join(config: StudyConfig, requests: Collection[Request]) -> tuple[str, ...]:
    """Return the site names if a person can be at several, and no total is revealed until all have been charged."""
    can_vary = config.trust.dropouts or any(
        (request.trust or config.trust.model) == "local"
        or (isinstance(request, TrainingRequest) and request.robust)
        for request in requests
    )
    if can_vary or config.trust.sites_per_person == 1:
        return ()
    return tuple(site.name for site in config.sites)


def _fits_share(plan: Plan, share: JointShare, budget: PrivacyCost) -> bool:
    if share.kind == "additive":
        return (plan.zcdp_cost if budget.rho else plan.cost).fits_within(share.cost)
    if share.sampling and share.sampling != _get_sampled_steps(plan):
        return False
    is_pure = len(plan.step_epsilons) == len(plan.steps)
    if share.kind == "laplace":
        return is_pure and plan.cost.delta <= share.cost.delta and share.covers_steps(plan.step_epsilons)
    if is_pure and not share.sampling:
        rho = sum(epsilon**2 for epsilon in plan.step_epsilons) / 2 * _PURE_TO_GAUSSIAN_FACTOR
        return not plan.zcdp_cost.delta and rho <= share.cost.rho
    is_gaussian = all(isinstance(step.noise, Gaussian) for step in plan.steps)
    return is_gaussian and plan.zcdp_cost.fits_within(share.cost)


def _compute_own_cost(plan: Plan, share: JointShare, joint_cost: PrivacyCost) -> PrivacyCost:
    """Return the guarantee of the release by itself, which is never weaker than that of the whole joint plan."""
    if share.kind == "additive":
        return plan.cost
    cost = plan.cost
    if share.kind == "gaussian":
        epsilon = compute_gaussian_epsilon(1 / math.sqrt(2 * share.cost.rho), float(joint_cost.delta))
        if sampling := share.sampling:
            sigma = sampling.get_noise_multiplier(share.cost.rho)
            epsilon = sgd_epsilon(
                sigma, sampling.rate, sampling.count, joint_cost.delta, sampling.contributions
            )
        cost = PrivacyCost(max(Decimal(f"{epsilon * 1.0005:.4g}"), MIN_EPSILON), joint_cost.delta)
    return cost if cost.fits_within(joint_cost) else joint_cost
