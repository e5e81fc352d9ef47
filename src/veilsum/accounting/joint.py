"""Joint accounting: one charge for several releases whose noise is fixed beforehand.

A `JointAllocation` gives each release a *share*: a bound on the privacy loss of its steps. Claim: any plans that stay
within their shares, run once each, together cost at most `JointAllocation.cost`. That holds even if a plan is chosen
after earlier answers were seen, and if other releases run in between (docs/privacy.md).

- Gaussian steps compose to one Gaussian mechanism whose μ² = 2ρ is the sum of theirs (Dong, Roth and Su 2022).
- An ε-DP step is dominated by randomized response, whose privacy loss is ±ε (Kairouz, Oh and Viswanath 2015).
- Poisson-sampled Gaussian steps are dominated by the pairs in `pld`, one for adding a person and one for removing one.
- Dominating pairs compose adaptively (Zhu, Dong and Wang 2022). So with L the total loss of the pure and sampled steps,
  all steps spend δ(ε) = E δ_Gaussian(ε − L), where δ_Gaussian is the analytic formula.
- The δ of partition selection and the cost of an additive share are added to that.
"""

import decimal
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Literal, NamedTuple

import msgspec
import numpy as np
lazy from scipy import special

from veilsum.accounting.budget import PrivacyCost
from veilsum.accounting.dpsgd import MAX_PLD_SIGMA, MIN_PLD_SIGMA
from veilsum.accounting.gaussian import (
    CALIBRATION_SLACK,
    compute_gaussian_delta,
    gaussian_sigma,
    partition_site_counts,
)
from veilsum.accounting.pld import Float64Array, compose_sampled_steps

MAX_LOSS_POINTS = 2**12
# Calibration picks a scale from a geometric grid, so that parties whose floats differ in the last bit agree.
_GRID_POINTS_PER_OCTAVE = 4096
_MAX_OCTAVES = 64
# The fraction of δ that is left unspent. It covers the floating-point error of the masses.
_DELTA_SLACK = 1e-6
_ROUND_DOWN = decimal.Context(prec=9, rounding=decimal.ROUND_FLOOR)
_ROUND_UP = decimal.Context(prec=9, rounding=decimal.ROUND_CEILING)

# Pairs of a step's ε and the number of steps that have it, in decreasing order of ε.
type StepEpsilons = tuple[tuple[Decimal, int], ...]


class GaussianCost(PrivacyCost, frozen=True):
    """The cost of a Gaussian share, under any kind of budget. It is passed to planners, and is never stored or sent.

    A real release has it as ρ. A simulation has it as the (ε, δ) that gives the same noise.
    """

    @property
    def effective_epsilon(self) -> float:
        rho = self.rho or round_down(1 / (2 * gaussian_sigma(self.epsilon, self.delta) ** 2))
        return PrivacyCost(rho=rho).effective_epsilon

    @property
    def prefers_gaussian(self) -> bool:
        return True


class SampledSteps(msgspec.Struct, frozen=True):
    """`count` equal Gaussian steps, which include each of a person's `contributions` with probability `rate`."""

    count: int
    rate: float
    contributions: int

    def get_noise_multiplier(self, rho: Decimal | float) -> float:
        """Return the σ, over the sensitivity of one contribution, at which the steps cost `rho` without sampling."""
        return self.contributions * math.sqrt(self.count / (2 * float(rho)))


class JointShare(msgspec.Struct, frozen=True, omit_defaults=True):
    """The part of a joint charge that one release may use. Ledgers store it.

    Attributes:
        weight: The release's declared weight.
        fraction: `weight` over the total weight of the allocation.
        kind: "gaussian" allows Gaussian steps of `cost.rho` in total. "laplace" allows the pure steps in
            `step_epsilons`, of `cost.epsilon` in total, and `cost.delta` for partition selection. "additive" allows any
            plan whose own charge is at most `cost`.
        cost: The cost at which the release is planned.
        step_epsilons: The bound on each step of a "laplace" share.
        sampling: The only steps that a "gaussian" share allows, if it is accounted with amplification by sampling.
    """

    weight: float
    fraction: float
    kind: Literal["gaussian", "laplace", "additive"]
    cost: PrivacyCost
    step_epsilons: StepEpsilons = ()
    sampling: SampledSteps | None = None

    def __post_init__(self) -> None:
        _validate_amounts([*msgspec.structs.astuple(self.cost), *(value for value, _ in self.step_epsilons)])
        if not 0 < self.fraction <= 1 or not (self.cost.epsilon or self.cost.rho):
            raise ValueError("A joint share needs a positive cost and a fraction of at most 1.")

    def covers_steps(self, epsilons: Sequence[Fraction]) -> bool:
        """Return whether pure steps with these `epsilons` are dominated by this "laplace" share."""
        total = sum(epsilons)
        if total > self.cost.epsilon or not self.step_epsilons:
            return False
        if total <= self.step_epsilons[0][0]:  # together they are one pure step
            return True
        bounds = (epsilon for epsilon, count in self.step_epsilons for _ in range(count))
        return all(epsilon <= next(bounds, 0) for epsilon in sorted(epsilons, reverse=True))


class JointAllocation(msgspec.Struct, frozen=True, omit_defaults=True):
    """One charge, and the shares of the releases that draw on it. Ledgers store it.

    Attributes:
        cost: The charge, in the unit of the budget.
        shares: The share of each release, by name.
        fallback_cost: The charge to the fallback budget, if the study has one.
        fallback_ratio: The fallback budget divided by the budget.
        fallback_divisor: Under `layered`, the divisor of the noise scale of each share that is not additive.
        site_names: If not empty, the calibration assumes that every release is joined by all of these sites.
    """

    cost: PrivacyCost
    shares: dict[str, JointShare]
    fallback_cost: PrivacyCost | None = None
    fallback_ratio: Decimal = Decimal(1)
    fallback_divisor: Decimal = Decimal(1)
    site_names: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        costs = (self.cost, self.fallback_cost or self.cost)
        _validate_amounts(amount for cost in costs for amount in msgspec.structs.astuple(cost))
        _validate_amounts([self.fallback_ratio, self.fallback_divisor])
        if not (self.fallback_ratio and self.fallback_divisor):
            raise ValueError("fallback_ratio and fallback_divisor must be positive.")

    def describe_share(self, name: str) -> str:
        """Describe the share of the release `name`, as in "25% of a joint ε = 1, δ = 1e-6"."""
        return f"{100 * self.shares[name].fraction:.3g}% of a joint {self.cost}"


class JointAccount(NamedTuple):
    """The (ε, δ) within which the shares that are not additive must stay.

    Attributes:
        epsilon: The target ε.
        delta: The target δ, without that of partition selection.
        sites_per_person: k. A person at j of those sites has j/k of each step's sensitivity, and may lose j/k of
            `epsilon` and `delta`.
        sites_join_together: Whether all sites are charged before any total is revealed. If not, a coordinator can
            choose j after seeing answers. Each j then gets `delta`/k², so that the first site pays for all of them.
    """

    epsilon: Fraction
    delta: float
    sites_per_person: int = 1
    sites_join_together: bool = True

    def admits(self, shares: Collection[JointShare], scale: Fraction = Fraction(1)) -> bool:
        """Return whether `shares` fit the account when each noise scale is divided by `scale`."""
        is_pure = not any(share.cost.rho for share in shares)
        if is_pure and scale * sum(Fraction(share.cost.epsilon) for share in shares) <= self.epsilon:
            return True
        site_count = self.sites_per_person
        for low, high in partition_site_counts(site_count):
            epsilon = float(self.epsilon) * low / site_count * (1 - CALIBRATION_SLACK)
            delta_fraction = low / site_count if self.sites_join_together else 1 / site_count**2
            delta = self.delta * delta_fraction * (1 - _DELTA_SLACK)
            if (
                not delta
                or _compute_delta(shares, float(scale), Fraction(high, site_count), epsilon, delta) > delta
            ):
                return False
        return True


class _LossDistribution(NamedTuple):
    """Privacy losses with upper bounds on their probabilities."""

    losses: Float64Array
    masses: Float64Array
    infinity_mass: float = 0.0


def find_max_scale(is_admitted: Callable[[Fraction], bool]) -> Fraction:
    """Return the largest scale on the calibration grid that `is_admitted`, which must be monotone, accepts."""

    def get_scale(index: int) -> Fraction:
        return Fraction(round_down(2 ** (index / _GRID_POINTS_PER_OCTAVE)))

    low = 0
    step = _GRID_POINTS_PER_OCTAVE
    while not is_admitted(get_scale(low)):
        low -= step
        assert low > -_MAX_OCTAVES * step
    while low < _MAX_OCTAVES * step and is_admitted(get_scale(low + step)):
        low += step
    while step := step // 2:
        if is_admitted(get_scale(low + step)):
            low += step
    return get_scale(low)


def round_down(amount: Fraction | float) -> Decimal:
    """Round `amount` down to nine significant digits."""
    return _ROUND_DOWN.divide(*map(Decimal, amount.as_integer_ratio()))


def count_step_epsilons(epsilons: Iterable[Fraction]) -> StepEpsilons:
    """Round each of `epsilons` up to nine significant digits, and count the steps that have each value."""
    counts = Counter(_ROUND_UP.divide(*map(Decimal, epsilon.as_integer_ratio())) for epsilon in epsilons)
    return tuple(sorted(counts.items(), reverse=True))


def _validate_amounts(amounts: Iterable[Decimal]) -> None:
    """Reject amounts from another party on which exact arithmetic would fail or take very long."""
    for amount in amounts:
        if not (amount.is_finite() and 0 <= amount < 10**40 and -99 <= int(amount.as_tuple().exponent) <= 40):
            raise ValueError(f"The amount {amount!s:.40} of a joint allocation is out of range.")


def _compute_delta(
    shares: Collection[JointShare], scale: float, site_fraction: Fraction, epsilon: float, target_delta: float
) -> float:
    """Return an upper bound on the δ of `shares` at `epsilon`, to a relative error below `_DELTA_SLACK`.

    Args:
        shares: The Gaussian and Laplace shares.
        scale: The divisor of each noise scale.
        site_fraction: The fraction of their contributions that the person makes.
        epsilon: The ε at which δ is evaluated.
        target_delta: The δ near which the bound is tight.
    """
    sensitivity = scale * float(site_fraction)
    rho = 0.0
    step_counts: Counter[Decimal] = Counter()
    # The distributions of the sampled steps, for removing the person and for adding the person.
    sampled_pairs = []
    for share in shares:
        for step_epsilon, count in share.step_epsilons:
            step_counts[step_epsilon] += count
        if pair := _compose_sampled_share(share, scale, site_fraction, target_delta):
            sampled_pairs.append(pair)
        else:
            rho += float(share.cost.rho) * sensitivity**2
    mu = math.sqrt(2 * rho)
    if not step_counts and not sampled_pairs:
        return compute_gaussian_delta(1 / mu, epsilon)
    deltas = []
    with np.errstate(under="ignore"):
        pure_steps = [
            _compose_randomized_responses(float(step_epsilon) * sensitivity, count)
            for step_epsilon, count in sorted(step_counts.items())
        ]
        for sampled_steps in zip(*sampled_pairs, strict=True) if sampled_pairs else [()]:
            total = _add_losses([*sampled_steps, *pure_steps], negligible_mass=target_delta * 1e-12)
            deltas.append(
                total.infinity_mass + total.masses @ _compute_gaussian_deltas(mu, epsilon - total.losses)
            )
    return float(np.nan_to_num(np.max(deltas), nan=1.0))


def _compose_sampled_share(
    share: JointShare, scale: float, site_fraction: Fraction, target_delta: float
) -> list[_LossDistribution] | None:
    """Return the share's losses under each relation, or None if it must be accounted without sampling."""
    sampling = share.sampling
    if sampling is None:
        return None
    sigma = sampling.get_noise_multiplier(share.cost.rho) / scale * (1 - 1e-12)
    if not MIN_PLD_SIGMA <= sigma <= MAX_PLD_SIGMA:
        return None
    contributions = math.ceil(sampling.contributions * site_fraction)
    plds = compose_sampled_steps(sigma, sampling.rate, sampling.count, target_delta, contributions)
    if plds is None:
        return None
    return [
        _LossDistribution(
            *_discretize(pld.losses + pld.loss_error, pld.masses, MAX_LOSS_POINTS // 2), pld.infinity_mass
        )
        for pld in plds
    ]


def _compose_randomized_responses(epsilon: float, count: int) -> _LossDistribution:
    flips = np.arange(count + 1)
    log_factorials = np.array([math.lgamma(flip_count + 1) for flip_count in range(count + 1)])
    log_binomials = log_factorials[-1] - log_factorials - log_factorials[::-1]
    masses = np.exp(log_binomials - flips * epsilon - count * math.log1p(math.exp(-epsilon)))
    return _LossDistribution(*_discretize((count - 2 * flips) * epsilon, masses, MAX_LOSS_POINTS))


def _add_losses(distributions: Iterable[_LossDistribution], negligible_mass: float) -> _LossDistribution:
    """Return the distribution of the sum of independent losses. One of `negligible_mass` is counted as infinite."""
    losses, masses, infinity_mass = _LossDistribution(np.zeros(1), np.ones(1))
    for distribution in distributions:
        losses = np.add.outer(losses, distribution.losses).ravel()
        masses = np.multiply.outer(masses, distribution.masses).ravel()
        is_retained = masses > negligible_mass
        infinity_mass += distribution.infinity_mass + float(masses[~is_retained].sum())
        losses, masses = _discretize(losses[is_retained], masses[is_retained], MAX_LOSS_POINTS)
    return _LossDistribution(losses, masses, infinity_mass)


def _discretize(
    losses: Float64Array, masses: Float64Array, max_points: int
) -> tuple[Float64Array, Float64Array]:
    """Split each mass between two adjacent grid losses, which can only increase δ (Doroshenko et al. 2022)."""
    if len(losses) <= max_points:
        return losses, masses
    grid, spacing = np.linspace(losses.min(), losses.max(), max_points, retstep=True)
    indices = np.minimum(np.searchsorted(grid, losses, side="right"), len(grid) - 1) - 1
    upper_masses = masses * np.minimum(np.expm1(grid[indices] - losses) / math.expm1(-spacing), 1)
    lower_totals = np.bincount(indices, masses - upper_masses, len(grid))
    return grid, (lower_totals + np.bincount(indices + 1, upper_masses, len(grid))).astype(np.float64)


def _compute_gaussian_deltas(mu: float, epsilons: Float64Array) -> Float64Array:
    """Return an upper bound on δ = Φ(μ/2 − ε/μ) − e^ε Φ(−μ/2 − ε/μ) at each of `epsilons`, which may be negative."""
    if not mu:
        return -np.expm1(np.minimum(epsilons, 0))
    log_first = special.log_ndtr(mu / 2 - epsilons / mu)
    log_tail = special.log_ndtr(-mu / 2 - epsilons / mu)
    # Each logarithm is moved, in the direction that increases δ, by far more than its rounding error.
    first_terms = np.exp(log_first + 1e-13 * (1 - log_first))
    second_terms = np.exp(epsilons + log_tail - 1e-13 * (1 + np.abs(epsilons) - log_tail))
    deltas: Float64Array = np.clip(first_terms - second_terms, 0, 1)
    return deltas
