"""Analytic calibration of the Gaussian mechanism at L2 sensitivity 1 (Balle and Wang 2018, theorem 8).

Each site keeps its own ledger, which adds a constraint (docs/privacy.md). Claim: if a release that j of a person's k
sites join costs at most j/k of its (ε, δ) for every j, and each of those j sites charges the full (ε, δ), then the
person's total cost is at most the mean of the k ledgers' totals.
"""

import functools
import math
from decimal import Decimal
from fractions import Fraction

from veilsum.accounting.budget import PrivacyCost
from veilsum.errors import InputError

# The fraction of ε and δ that calibration leaves unspent. It covers their rounding to floats, and the factor between
# discrete and continuous Gaussian noise (docs/noise.md).
CALIBRATION_SLACK = 1e-9

# The relative adjustment of each term of δ, in the direction that increases δ. A term's floating-point error is below
# 3e-13 up to _TAIL_CUTOFF standard deviations.
_TERM_ERROR = 1e-12
_TAIL_CUTOFF = 30
_MASS_BEYOND_CUTOFF = 1e-197

_RANGE_DIVISOR = 32  # high − low < high / 32: exact up to 32 sites, and about 3% conservative above


def compute_gaussian_delta(sigma: float, epsilon: float) -> float:
    """Return an upper bound on the δ at which noise with standard deviation `sigma` is (`epsilon`, δ)-DP.

    With a, b = εσ ∓ 1/2σ and Q the standard normal tail, δ = Q(a) − e^ε Q(b). Since b² − a² = 2ε, the second term
    equals φ(a) Q(b)/φ(b), which cannot overflow.

    Raises:
        InputError: If `sigma` is not positive, `epsilon` is negative, or either is not finite.
    """
    if not (0 < sigma < math.inf and 0 <= epsilon < math.inf):
        raise InputError(f"sigma is {sigma} and epsilon is {epsilon}, but both must be finite and positive.")
    # Fractions avoid the cancellation that floats would suffer at large ε.
    center = Fraction(epsilon) * Fraction(sigma)
    half_width = 1 / (2 * Fraction(sigma))
    exact_a = center - half_width
    if abs(exact_a) > _TAIL_CUTOFF:
        return _MASS_BEYOND_CUTOFF if exact_a > 0 else 1.0
    a = float(exact_a)
    b = float(center + half_width)
    first_term = _compute_normal_tail(a) * (1 + _TERM_ERROR)
    second_term = _compute_normal_density(a) * _compute_mills_ratio(b) * (1 - _TERM_ERROR)
    return min(1.0, first_term - second_term)


def compute_gaussian_epsilon(sigma: float, delta: float) -> float:
    """Return an upper bound on the ε at which noise with standard deviation `sigma` is (ε, `delta`)-DP."""
    low = 0.0
    high = (1 + 40 * sigma) / sigma**2
    for _ in range(48):
        middle = (low + high) / 2
        if compute_gaussian_delta(sigma, middle) <= delta:
            high = middle
        else:
            low = middle
    return high


def gaussian_sigma(epsilon: Decimal | float, delta: Decimal | float) -> float:
    """Return the smallest standard deviation that is (`epsilon`, `delta`)-DP, rounded up.

    Raises:
        InputError: If `epsilon` or `delta` is out of range, or `delta` is 0.
    """
    cost = PrivacyCost.from_amounts(epsilon, delta)
    if not cost.delta:
        raise InputError(
            "delta is 0, but Gaussian noise requires delta > 0. Pass a value such as 1e-7, or use Laplace noise."
        )
    return _bisect_sigma(
        float(cost.epsilon) * (1 - CALIBRATION_SLACK), float(cost.delta) * (1 - CALIBRATION_SLACK)
    )


@functools.lru_cache(maxsize=256)
def calibrate_multisite_sigma(
    epsilon: Decimal | float, delta: Decimal | float, sites_per_person: int
) -> float:
    """Return a σ at which sensitivity t is (tε, tδ)-DP, for each t = j / `sites_per_person` up to 1.

    With μ = 1/σ, the δ of sensitivity t at tε is t ∫ φ(ε/m − tm/2) dm over 0 < m < μ. If ε ≥ μ²/2, the integrand
    increases with t, so t = 1 is the worst case. Otherwise a smaller t can need more noise.
    """
    sigma = gaussian_sigma(epsilon, delta)
    target_epsilon = float(epsilon) * (1 - CALIBRATION_SLACK)
    target_delta = float(delta) * (1 - CALIBRATION_SLACK)
    if 2 * target_epsilon * sigma**2 >= 1:
        return sigma
    for low, high in partition_site_counts(sites_per_person):
        fraction = low / sites_per_person
        sensitivity = high / sites_per_person
        sigma = max(sigma, sensitivity * _bisect_sigma(target_epsilon * fraction, target_delta * fraction))
    return sigma


def partition_site_counts(sites_per_person: int) -> list[tuple[int, int]]:
    """Return O(log `sites_per_person`) inclusive ranges (low, high) that cover 1 to `sites_per_person`.

    The privacy loss and the allowed cost both increase with the site count, so one check covers a range: the loss at
    `high` against the allowed cost at `low`. The first range is (1, 1), which is often the binding constraint.
    """
    ranges = [(1, 1)]
    high = sites_per_person
    while high > 1:
        low = high - (high - 1) // _RANGE_DIVISOR
        ranges.append((low, high))
        high = low - 1
    return ranges


@functools.lru_cache(maxsize=1024)
def _bisect_sigma(epsilon: float, delta: float) -> float:
    # The initial `high` satisfies every valid PrivacyCost. A fraction of such a cost can need a wider bracket.
    low = 1e-7
    high = 1e8
    while compute_gaussian_delta(high, epsilon) > delta:
        high *= 2
    while high > low * (1 + CALIBRATION_SLACK):
        middle = math.sqrt(low * high)
        if compute_gaussian_delta(middle, epsilon) <= delta:
            high = middle
        else:
            low = middle
    return high


def _compute_normal_tail(x: float) -> float:
    return math.erfc(x / math.sqrt(2)) / 2


def _compute_normal_density(x: float) -> float:
    return math.exp(-x * x / 2) / math.sqrt(math.tau)


def _compute_mills_ratio(x: float) -> float:
    """Return Q(x)/φ(x). For large x both underflow, and Laplace's continued fraction converges in a few terms."""
    if x < 10:
        return _compute_normal_tail(x) / _compute_normal_density(x)
    denominator = x
    for term_index in range(16, 0, -1):
        denominator = x + term_index / denominator
    return 1 / denominator
