"""Privacy accounting and noise calibration for DP-SGD with Poisson sampling (Abadi et al. 2016).

Claim: the reported ε is an upper bound for adding or removing one person. It is the minimum of three bounds that are
each valid alone: the privacy loss distribution (`pld`), Rényi DP (RDP), and the Gaussian mechanism without sampling.
"""

import functools
import math
import numbers
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from veilsum.accounting.budget import Amount, PrivacyCost, parse_decimal
from veilsum.accounting.gaussian import (
    CALIBRATION_SLACK,
    calibrate_multisite_sigma,
    compute_gaussian_epsilon,
    partition_site_counts,
)
from veilsum.accounting.pld import compute_pld_epsilon, log_sum_exp
from veilsum.errors import InputError

MAX_STEPS = 10_000_000
MAX_CONTRIBUTION_COUNT = 1000
MIN_RATE = 1e-9
RDP_ORDERS = (*range(2, 33), 40, 48, 64, 80, 96, 128, 192, 256, 512, 1024)

# The PLD bound is used only in this range. Below it the noise gives no privacy; above it rounding dominates the loss.
MIN_PLD_SIGMA = 0.02
MAX_PLD_SIGMA = 1e6
# Calibration picks σ from a geometric grid, so that parties whose floats differ in the last bit pick the same value.
_GRID_POINTS_PER_OCTAVE = 2048


class _SamplingSchedule(NamedTuple):
    """The validated parameters of a DP-SGD run, other than its noise."""

    sample_rate: float
    step_count: int
    delta: float
    contributions: int


def sgd_epsilon(
    noise_multiplier: float, sample_rate: float, steps: int, delta: Amount, contributions: int = 1
) -> float:
    """Return the ε of DP-SGD with Poisson sampling, for adding or removing one person.

    Args:
        noise_multiplier: The standard deviation of the Gaussian noise, divided by the clipping norm.
        sample_rate: The probability that an example is included in a step.
        steps: The number of steps.
        delta: The δ of the guarantee. It must be positive.
        contributions: The maximum number of examples per person.

    Returns:
        An upper bound on the true ε, typically within 0.2% of it.

    Raises:
        InputError: If an argument is out of range.
    """
    sigma = float(parse_decimal("noise_multiplier", noise_multiplier))
    if not 1e-9 <= sigma <= 1e12:
        raise InputError(
            f"noise_multiplier is {sigma:g}, but must lie between 1e-9 and 1e12. A typical value is 1."
        )
    return _compute_epsilon(sigma, _validate_schedule(sample_rate, steps, delta, contributions))


def sgd_noise_multiplier(
    epsilon: Amount,
    sample_rate: float,
    steps: int,
    delta: Amount,
    contributions: int = 1,
    *,
    sites_per_person: int = 1,
) -> float:
    """Return the noise multiplier at which DP-SGD is (`epsilon`, `delta`)-DP: the inverse of `sgd_epsilon`.

    Args:
        epsilon: The target ε.
        sample_rate: The probability that an example is included in a step.
        steps: The number of steps.
        delta: The target δ. It must be positive.
        contributions: The maximum number of examples per person, over all sites.
        sites_per_person: The number k of sites over which a person's `contributions` are split equally. For every j
            from 1 to k, the examples at j sites then cost at most j/k of (`epsilon`, `delta`). This can require more
            noise than j = k alone.

    Returns:
        The multiplier, rounded up by at most 0.04%, so that training never spends more than `epsilon`.

    Raises:
        InputError: If an argument is out of range, or `contributions` is not a multiple of `sites_per_person`.
    """
    target_epsilon = float(PrivacyCost.from_amounts(epsilon).epsilon)
    schedule = _validate_schedule(sample_rate, steps, delta, contributions)
    site_count = _validate_count("sites_per_person", sites_per_person, MAX_CONTRIBUTION_COUNT)
    if contributions % site_count:
        raise InputError(
            f"contributions={contributions} must be a multiple of sites_per_person={site_count}. "
            "Pass the total over all of a person's sites."
        )
    return _calibrate_multiplier(target_epsilon, schedule, site_count)


def compute_rdp_epsilon(sigma: float, sample_rate: float, step_count: int, delta: float) -> float:
    """Return the RDP bound on ε, for one contribution per person and 0 < `sample_rate` < 1.

    It is looser than the PLD bound, but has a closed form. At an integer order α, E(P/Q)^α is a binomial sum, which
    also bounds the opposite direction (Mironov, Talwar and Zhang 2019). The conversion to ε is that of Canonne, Kamath
    and Steinke 2020.
    """
    log_factorials = np.array([math.lgamma(n + 1) for n in range(RDP_ORDERS[-1] + 1)])

    def compute_epsilon(order: int) -> float:
        j = np.arange(order + 1)
        log_binomials = log_factorials[order] - log_factorials[j] - log_factorials[order - j]
        log_weights = log_binomials + j * math.log(sample_rate) + (order - j) * math.log1p(-sample_rate)
        log_terms = log_weights + j * (j - 1) / (2 * sigma**2)
        log_moment = float(log_sum_exp(log_terms)) * (1 + 1e-12) + 1e-13 * order
        return (step_count * log_moment - math.log(delta * order)) / (order - 1) + math.log1p(-1 / order)

    return max(0.0, min(map(compute_epsilon, RDP_ORDERS))) * (1 + 1e-12)


def _validate_schedule(
    sample_rate: object, steps: object, delta: object, contributions: object
) -> _SamplingSchedule:
    float_rate = float(parse_decimal("sample_rate", sample_rate))
    if not MIN_RATE <= float_rate <= 1:
        raise InputError(f"sample_rate is {float_rate:g}, but must be a probability from 1e-9 to 1.")
    float_delta = float(PrivacyCost.from_amounts(1, delta).delta)
    if not float_delta:
        raise InputError("delta is 0, but Gaussian noise requires delta > 0. Pass a value such as 1e-7.")
    return _SamplingSchedule(
        sample_rate=float_rate,
        step_count=_validate_count("steps", steps, MAX_STEPS),
        delta=float_delta,
        contributions=_validate_count("contributions", contributions, MAX_CONTRIBUTION_COUNT),
    )


def _validate_count(name: str, value: object, maximum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not 1 <= int(value) <= maximum:
        raise InputError(f"{name} must be an integer from 1 to {maximum:,}, not {value!r:.60}.")
    return int(value)


def _compute_epsilon(sigma: float, schedule: _SamplingSchedule) -> float:
    """Return the smallest applicable bound. The RDP and unsampled bounds cover cases where the PLD bound is loose."""
    sample_rate, step_count, delta, contributions = schedule
    composed_sigma = sigma / (contributions * math.sqrt(step_count)) * (1 - 1e-15)
    bounds = [compute_gaussian_epsilon(composed_sigma, delta)]
    if sample_rate < 1 and MIN_PLD_SIGMA <= sigma <= MAX_PLD_SIGMA:
        bounds.append(compute_pld_epsilon(sigma, sample_rate, step_count, delta, contributions))
    if sample_rate < 1 and contributions == 1:
        bounds.append(compute_rdp_epsilon(sigma, sample_rate, step_count, delta))
    return min(bounds)


@functools.lru_cache(maxsize=256)
def _calibrate_multiplier(epsilon: float, schedule: _SamplingSchedule, sites_per_person: int) -> float:
    """Return the smallest σ on the grid that satisfies the constraint of every site count.

    Amplification by sampling is non-linear in the number of contributions, so no single site count is the worst case.
    """
    sample_rate, step_count, delta, contributions = schedule
    unit_sigma = calibrate_multisite_sigma(epsilon, delta, sites_per_person)
    unsampled_sigma = unit_sigma * contributions * math.sqrt(step_count) * (1 + 1e-6)
    if sample_rate == 1:
        return unsampled_sigma

    def compute_excess(low: int, high: int, grid_index: int) -> float:
        """Return ln(ε spent / ε allowed), for the contributions of `high` sites and the allowed cost of `low` sites."""
        fraction = low / sites_per_person
        partial_schedule = schedule._replace(
            delta=delta * fraction * (1 - CALIBRATION_SLACK),
            contributions=contributions // sites_per_person * high,
        )
        spent_epsilon = _compute_epsilon(2 ** (grid_index / _GRID_POINTS_PER_OCTAVE), partial_schedule)
        return math.log(max(spent_epsilon, 1e-300) / (epsilon * fraction)) + CALIBRATION_SLACK

    # Many small steps converge to a Gaussian mechanism (Bu et al. 2020), which gives the initial guess.
    initial_sigma = min(unsampled_sigma, 1 / math.sqrt(math.log1p((sample_rate * unsampled_sigma) ** -2)))
    initial_index = round(math.log2(initial_sigma) * _GRID_POINTS_PER_OCTAVE)
    # This index is valid for every site count, even without sampling.
    max_index = math.ceil(math.log2(unsampled_sigma) * _GRID_POINTS_PER_OCTAVE)
    first_constraint, *other_constraints = (
        functools.partial(compute_excess, low, high) for low, high in partition_site_counts(sites_per_person)
    )
    index = _find_min_index(first_constraint, initial_index, max_index)
    for constraint in other_constraints:
        # Adding noise is post-processing, so the constraints that are already satisfied stay satisfied.
        if index < max_index and constraint(index) > 0:
            index = max(index + 1, _find_min_index(constraint, index + 1, max_index))
    return float(2 ** (index / _GRID_POINTS_PER_OCTAVE))


def _find_min_index(compute_excess: Callable[[int], float], initial_index: int, max_index: int) -> int:
    """Return the smallest grid index whose excess is not positive, given that `max_index` is such an index.

    The search uses the secant method within a bracket, and falls back to bisection.
    """
    low = max_index - 40 * _GRID_POINTS_PER_OCTAVE
    high = max_index
    index = initial_index
    slope = -1.5 * math.log(2) / _GRID_POINTS_PER_OCTAVE
    previous_index: int | None = None
    previous_excess = 0.0
    for iteration in range(100):
        index = min(max(index, low + 1), high - 1)
        excess = compute_excess(index)
        if excess > 0:
            low = index
        else:
            high = index
        if high - low == 1:
            break
        if previous_index is not None:
            slope = min((excess - previous_excess) / (index - previous_index), -1e-5)
        previous_index = index
        previous_excess = excess
        secant_step = min(max(-excess / slope, -_GRID_POINTS_PER_OCTAVE), _GRID_POINTS_PER_OCTAVE)
        index = math.ceil(index + secant_step) if iteration < 16 else (low + high) // 2
    return high
