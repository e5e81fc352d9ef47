"""The trust models: which party adds which noise. This module sees integer sums, and nothing of their meaning.

Claim: every sum that the adversary can unmask contains at least the step's full noise, added by honest parties.

- `central` and `local`: each data holder adds the full noise.
- `distributed`: secure aggregation reveals only a sum over at least n − dropouts sites. At least
  h = n − colluders − dropouts of them are honest, and each adds one of h shares.
- `enclave`: only the enclave can unmask the sum, and it adds the full noise.
- `layered`: as `enclave`, and the sites add shares of a smaller noise, which remains if the enclave is compromised.

Sums and noise are added modulo 2^64. The wrap-around is post-processing, so it cannot weaken privacy.

Under `layered`, the sites' noise is calibrated to the fallback budget, a second and larger ε.
Claim: if a release's noise scale is divided by the divisor computed here, the release costs at most `ratio` times its
charge. The charges fit the budget, so their fallback costs fit `ratio` times the budget, which is at most the fallback
ε. The same holds for j/k of both costs, when j of a person's k = `sites_per_person` sites join the release.
"""

import functools
import math
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from veilsum.accounting import PrivacyCost
from veilsum.accounting.budget import compute_max_pure_epsilon, convert_rho_to_epsilon, format_decimal
from veilsum.accounting.dpsgd import sgd_noise_multiplier
from veilsum.accounting.gaussian import calibrate_multisite_sigma
from veilsum.config.schema import StudyConfig
from veilsum.noise import Gaussian, Laplace, Noise
from veilsum.plan import Float64Array, Int64Array, NoisyAggregate, Plan, Step

# A mixture of noises is described as shares of one noise, each with 1/_MIXTURE_SHARE_COUNT of its variance.
_MIXTURE_SHARE_COUNT = 64

type RingArray = NDArray[np.unsignedinteger[Any]]


def get_share_count(config: StudyConfig) -> int:
    """Return the number of shares that sum to the full noise.

    The site count comes from the study's roster, never from a number that a coordinator sent.
    """
    trust = config.trust
    if trust.model in ("distributed", "layered"):
        return len(config.sites) - trust.colluders - trust.dropouts
    return 1


def get_site_noise(config: StudyConfig, plan: Plan, noise: Noise) -> Noise | None:
    """Return the noise of which each data holder adds a share, given a step's `noise`, or None if they add none."""
    if config.trust.model == "enclave":
        return None
    if config.trust.model != "layered":
        return noise
    ratio = Fraction(plan.allocation.fallback_ratio) if plan.allocation else _get_fallback_ratio(config)
    sites_per_person = config.trust.sites_per_person
    uses_zcdp = bool(config.budget.rho)
    if plan.allocation and plan.share and plan.share.kind != "additive":
        divisor = Fraction(plan.allocation.fallback_divisor)
    elif plan.sampling and not uses_zcdp:
        sample_rate, contributions = plan.sampling
        divisor = compute_sampled_noise_divisor(
            plan.cost, ratio, len(plan.steps), sample_rate, contributions, sites_per_person
        )
    else:
        divisor = compute_noise_divisor(
            plan.cost,
            ratio,
            is_gaussian=isinstance(noise, Gaussian),
            uses_zcdp=uses_zcdp,
            sites_per_person=sites_per_person,
        )
    if isinstance(noise, Laplace):
        return Laplace(noise.scale / divisor)
    return Gaussian(noise.variance / divisor**2)


def add_noise(config: StudyConfig, plan: Plan, step: Step, exact_sums: Int64Array) -> RingArray:
    """Return one data holder's contribution to `step`: `exact_sums` plus the holder's share of the noise."""
    noise = get_site_noise(config, plan, step.noise)
    if noise is None:
        return exact_sums.view(np.uint64)
    noise_share = noise.draw_samples(step.aggregate.output_size, get_share_count(config))
    return exact_sums.view(np.uint64) + noise_share.view(np.uint64)


def add_enclave_noise(step: Step, unmasked_sums: RingArray) -> RingArray:
    """Return the enclave's output for `step`: `unmasked_sums` plus the full noise."""
    return unmasked_sums + step.noise.draw_samples(step.aggregate.output_size).view(np.uint64)


def build_noisy_aggregate(
    config: StudyConfig, plan: Plan, step: Step, noisy_sums: RingArray, holder_count: int
) -> NoisyAggregate:
    """Decode the sum of `holder_count` contributions, and describe the noise that was actually added to it."""
    values = noisy_sums.view(np.int64).astype(np.float64)
    share_count = get_share_count(config)
    if not config.trust.uses_enclave:
        return NoisyAggregate(values, step.noise, share_count, holder_count)
    site_noise = get_site_noise(config, plan, step.noise)
    if site_noise is None:
        return NoisyAggregate(values, step.noise)
    variance = step.noise.get_share_variance() + holder_count * site_noise.get_share_variance(share_count)
    return _build_mixed_aggregate(values, step.noise, variance)


def compute_fallback_cost(config: StudyConfig, plan: Plan) -> PrivacyCost | None:
    """Return the release's charge to the fallback budget, or None unless the trust model is `layered`.

    The fallback cost is tracked separately, and is never added to the release's own cost. A joint plan is charged
    for all of its releases at once, so it has a fallback cost whenever the study has a fallback budget.
    """
    if plan.allocation:
        return plan.allocation.fallback_cost
    if config.trust.model != "layered":
        return None
    return scale_cost(plan.get_budget_charge(config.budget), _get_fallback_ratio(config))


def aggregate_robustly(group_totals: Sequence[NoisyAggregate], median: bool) -> NoisyAggregate:
    """Estimate the sum of `group_totals` robustly against poisoned groups.

    With `median`, the estimate uses the coordinate-wise median. If fewer than half of the groups are poisoned, it lies
    between the values of honest groups (Yin et al. 2018). Otherwise it uses a trimmed mean, which excludes the largest
    minority of groups, choosing those farthest from the median. A poisoned group is then included only if it is nearer
    than an honest one, and an excluded group does not enter the mean.
    """
    group_count = len(group_totals)
    values = np.array([total.values for total in group_totals])
    center = np.median(values, axis=0)
    if not median:
        indices_by_distance = np.argsort(np.linalg.norm(values - center, axis=1))
        included_count = group_count - (group_count - 1) // 2
        center = values[indices_by_distance[:included_count]].mean(axis=0)
    # Relative to the mean of all groups, a median has π/2 times the variance. The trimmed mean includes over half of
    # the groups, so it has at most about twice the variance.
    variance_factor = math.pi / 2 if median else 2
    variance = variance_factor * sum(total.variance for total in group_totals)
    return _build_mixed_aggregate(group_count * center, group_totals[0].noise, variance)


def describe_guarantee(config: StudyConfig) -> str:
    """Describe who is protected from whom. The text is for people: never parse or compare it."""
    trust = config.trust
    subject = f"each {config.privacy_unit.column}" if config.privacy_unit else "each row"
    if trust.model == "central":
        return f"Protects {subject} from everyone except the data holder."
    if trust.sites_per_person > 1:
        if not config.privacy_unit:
            subject = "a person with one row per site"
        subject += f", at up to {trust.sites_per_person} sites,"
    if trust.model == "local":
        return f"Protects {subject} from the coordinator, all other sites and the public."
    if trust.model == "distributed":
        return f"Protects {subject} {_describe_collusion_limit(trust.colluders)}."
    if config.simulated:
        guarantee = (
            "SIMULATED ENCLAVE: no hardware protects this release. "
            f"Protects {subject} from the public and all other sites, but not from the enclave's operator."
        )
    else:
        guarantee = (
            f"Protects {subject} from the coordinator, the enclave's operator, all other sites and the public, if "
            "the enclave's hardware and measured code are secure."
        )
    if trust.model == "enclave" or trust.fallback_epsilon is None:
        return guarantee
    return (
        f"{guarantee} If the enclave is compromised, ε = {format_decimal(trust.fallback_epsilon)} over the study's "
        f"lifetime still protects {_describe_collusion_limit(trust.colluders)}."
    )


def _get_fallback_ratio(config: StudyConfig) -> Fraction:
    assert config.trust.fallback_epsilon is not None
    return compute_fallback_ratio(config.budget, config.trust.fallback_epsilon)


def _build_mixed_aggregate(values: Float64Array, noise: Noise, variance: float) -> NoisyAggregate:
    """Describe a mixture of noises with the given `variance` as a sum of small shares of `noise`."""
    share_variance = noise.get_share_variance(_MIXTURE_SHARE_COUNT)
    if not share_variance:
        return NoisyAggregate(values, noise)
    return NoisyAggregate(values, noise, _MIXTURE_SHARE_COUNT, math.ceil(variance / share_variance))


def _describe_collusion_limit(colluders: int) -> str:
    if not colluders:
        # A site that reads a result can subtract its own share of the noise, so it counts as a colluder.
        return "from the coordinator and the public if no site colludes with them; not from the sites"
    sites = "1 site" if colluders == 1 else f"{colluders} sites"
    return (
        f"from the public, the coordinator and any {sites}, even if they collude; not from a larger coalition"
    )


@functools.lru_cache(maxsize=64)
def compute_fallback_ratio(budget: PrivacyCost, fallback_epsilon: Decimal) -> Fraction:
    """Return the fallback budget divided by `budget`, both in the unit of `budget`: ε or ρ."""
    if not budget.rho:
        return Fraction(fallback_epsilon) / Fraction(budget.epsilon)
    conversion_delta = budget.get_spendable().delta
    low_rho = budget.rho  # implies less than fallback_epsilon
    high_rho = 2 * fallback_epsilon + 1  # implies more than fallback_epsilon
    for _ in range(60):
        middle_rho = (low_rho * high_rho).sqrt()
        if convert_rho_to_epsilon(middle_rho, conversion_delta) <= fallback_epsilon:
            low_rho = middle_rho
        else:
            high_rho = middle_rho
    return Fraction(low_rho) / Fraction(budget.rho)


def compute_noise_divisor(
    cost: PrivacyCost, ratio: Fraction, *, is_gaussian: bool, uses_zcdp: bool, sites_per_person: int
) -> Fraction:
    """Return the divisor of the Laplace scale or Gaussian σ at which a release costs `ratio` times `cost`."""
    if uses_zcdp:
        return compute_max_pure_epsilon(ratio / 2)  # √ratio, rounded down
    if not is_gaussian:
        return ratio
    release_sigma, fallback_sigma = (
        calibrate_multisite_sigma(epsilon, cost.delta, sites_per_person)
        for epsilon in (cost.epsilon, scale_amount(cost.epsilon, ratio))
    )
    return Fraction(release_sigma) / Fraction(fallback_sigma)


def compute_sampled_noise_divisor(
    cost: PrivacyCost,
    ratio: Fraction,
    step_count: int,
    sample_rate: float,
    contributions: int,
    sites_per_person: int,
) -> Fraction:
    """Return the divisor of σ at which Poisson-sampled Gaussian steps cost `ratio` times `cost`."""
    release_multiplier, fallback_multiplier = (
        sgd_noise_multiplier(
            epsilon, sample_rate, step_count, cost.delta, contributions, sites_per_person=sites_per_person
        )
        for epsilon in (cost.epsilon, scale_amount(cost.epsilon, ratio))
    )
    return Fraction(release_multiplier) / Fraction(fallback_multiplier)


def scale_cost(cost: PrivacyCost, ratio: Fraction) -> PrivacyCost:
    """Return `cost` with its ε or ρ scaled by `scale_amount`, and the same δ."""
    return PrivacyCost(scale_amount(cost.epsilon, ratio), cost.delta, scale_amount(cost.rho, ratio))


def scale_amount(amount: Decimal, ratio: Fraction) -> Decimal:
    """Return `amount` × `ratio`, rounded down to nine decimal places but never below `amount`."""
    return max(amount, Decimal(int(Fraction(amount) * ratio * 10**9)).scaleb(-9).normalize())
