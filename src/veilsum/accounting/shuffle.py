"""Privacy amplification by shuffling: the central (ε, δ) of n locally private reports in a random order.

Claim: the reported ε and δ are upper bounds. Neighboring datasets differ in one person's answer; participation is not
hidden. Assumption: the n reports come from honest devices. Both bounds reduce to fair coin flips, because some of the
other devices happen to send what the one person would send under either answer.
"""

import decimal
import functools
import math
import numbers
from collections.abc import Callable
from decimal import Decimal
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy from scipy import special

from veilsum.accounting.budget import Amount, PrivacyCost
from veilsum.errors import InputError

MAX_REPORTS = 10**10
MAX_LOCAL_EPSILON = 30.0  # above this, even MAX_REPORTS reports give no amplification

# The relative adjustment of each binomial tail, in the direction that increases δ. It is well above the error of
# SciPy's `betainc`.
_TERM_ERROR = 1e-10
# An expectation over a binomial is bounded bucket by bucket, each at its worst-case end. The edges of the buckets are
# in standard deviations from the mean.
_FINE_BUCKET_EDGES = np.concatenate(
    [np.arange(-14, -4, 0.25), np.arange(-4, 3, 0.1), np.arange(3, 8), [10, 14, 20, 40]]
)
_COARSE_BUCKET_EDGES = np.concatenate([[-12, -9, -7, -6, -5], np.arange(-4, 2.1, 0.25)])

type Float64Array = NDArray[np.float64]


class _BinomialBuckets(NamedTuple):
    """A partition of a binomial's support into inclusive ranges, along the last axis."""

    min_counts: Float64Array
    max_counts: Float64Array
    probabilities: Float64Array


def shuffled_epsilon(
    local_epsilon: Amount, reports: float, delta: Amount, values: int | None = None
) -> float:
    """Return the central ε of shuffled reports that are each `local_epsilon`-DP.

    Args:
        local_epsilon: The ε of each device's local randomizer.
        reports: The number of reports from honest devices.
        delta: The δ of the central guarantee. It must be positive.
        values: The domain size, if every device uses randomized response. This selects the tighter privacy blanket
            bound (Balle, Bell, Gascón and Nissim 2019). By default, the bound holds for any local randomizer
            (Feldman, McMillan and Talwar 2021).

    Returns:
        An ε for which the shuffled reports are (ε, `delta`)-DP, rounded up. It never exceeds `local_epsilon`.

    Raises:
        InputError: If an argument is out of range.
    """
    max_epsilon, target_delta = _validate_arguments(local_epsilon, reports, delta, values)
    report_count = int(reports)
    domain_size = None if values is None else int(values)
    if max_epsilon > MAX_LOCAL_EPSILON:
        return max_epsilon

    def is_valid(epsilon: float) -> bool:
        return compute_shuffled_delta(max_epsilon, report_count, epsilon, domain_size) <= target_delta

    epsilon = _bisect_boundary(is_valid, valid=max_epsilon, invalid=max_epsilon * 1e-9)
    return min(max_epsilon, float(_round_to_three_digits(epsilon, decimal.ROUND_CEILING)))


@functools.lru_cache(maxsize=256)
def calibrate_local_epsilon(
    epsilon: Amount, reports: int, delta: Amount, values: int | None = None
) -> Decimal:
    """Return the largest local ε for which the shuffled reports are (`epsilon`, `delta`)-DP, rounded down.

    `reports` and `values` are as in `shuffled_epsilon`.
    """
    target_epsilon, target_delta = _validate_arguments(epsilon, reports, delta, values)
    min_local_epsilon = PrivacyCost.from_amounts(epsilon).epsilon
    if target_epsilon >= MAX_LOCAL_EPSILON:
        return min_local_epsilon

    def is_valid(local_epsilon: float) -> bool:
        return compute_shuffled_delta(local_epsilon, reports, target_epsilon, values) <= target_delta

    local_epsilon = _bisect_boundary(is_valid, valid=target_epsilon, invalid=MAX_LOCAL_EPSILON)
    return max(min_local_epsilon, _round_to_three_digits(local_epsilon, decimal.ROUND_FLOOR))


def compute_shuffled_delta(
    local_epsilon: float, reports: int, epsilon: float, values: int | None = None
) -> float:
    """Return an upper bound on the central δ at `epsilon`. The other parameters are as in `shuffled_epsilon`."""
    if epsilon >= local_epsilon:
        return 0.0
    if local_epsilon > MAX_LOCAL_EPSILON:
        return 1.0
    if values is None:
        delta = _compute_clones_delta(local_epsilon, reports, epsilon)
    else:
        delta = _compute_blanket_delta(local_epsilon, reports, epsilon, values)
    return delta * (1 + 1e-6)  # covers the rounding of the probabilities, and of ε and δ to floats


def _compute_clones_delta(local_epsilon: float, report_count: int, epsilon: float) -> float:
    """Bound δ for any randomizer.

    With probability e^−ε₀, each other device is a clone of the person under a uniform choice of the two answers.
    """
    clones = _bucket_binomial(np.array(report_count - 1.0), math.exp(-local_epsilon), _FINE_BUCKET_EDGES)
    gain, loss = _compute_gain_and_loss(local_epsilon, epsilon)
    excess = _compute_expected_excess(clones.min_counts + 1, gain, loss, np.zeros(1))
    return 2 * float(clones.probabilities @ excess) / (math.exp(local_epsilon) + 1)


def _compute_blanket_delta(
    local_epsilon: float, report_count: int, epsilon: float, domain_size: int
) -> float:
    """Bound δ for randomized response, by δ ≤ E(Σ Lᵢ)₊/n over the devices that answer uniformly at random.

    A device reports any given value at random with probability q. L is `gain` for one of the person's two answers,
    −`loss` for the other, and 1 − e^ε for any other value. More reports of the two answers concentrate their mean, and
    more reports of other values only lower the sum. This determines the worst-case end of each bucket.
    """
    q = 1 / (math.exp(local_epsilon) + domain_size - 1)
    buckets = _bucket_binomial(np.array(float(report_count)), 2 * q, _FINE_BUCKET_EDGES)
    min_counts, max_counts, probabilities = (column[buckets.max_counts > 0] for column in buckets)
    other_values = _bucket_binomial(
        report_count - max_counts, (domain_size - 2) * q / (1 - 2 * q), _COARSE_BUCKET_EDGES
    )
    offsets = other_values.min_counts * math.expm1(epsilon) / max_counts[:, None]
    gain, loss = _compute_gain_and_loss(local_epsilon, epsilon)
    excess = _compute_expected_excess(np.maximum(min_counts, 1)[:, None], gain, loss, offsets)
    expected_excess = (other_values.probabilities * excess).sum(axis=1)
    return float((probabilities * max_counts) @ expected_excess) / report_count


def _compute_gain_and_loss(local_epsilon: float, epsilon: float) -> tuple[float, float]:
    """Return e^ε₀ − e^ε and e^(ε₀ + ε) − 1."""
    return math.exp(epsilon) * math.expm1(local_epsilon - epsilon), math.expm1(local_epsilon + epsilon)


def _compute_expected_excess(
    trial_counts: Float64Array, gain: float, loss: float, offsets: Float64Array
) -> Float64Array:
    """Return E(mean − offset)₊ for the mean of independent trials that are `gain` or −`loss` with equal probability.

    The result decreases with the number of trials.
    """
    # The most losing trials for which the mean still reaches the offset.
    max_losses = np.floor(trial_counts * (gain - offsets) / (gain + loss))
    gain_term = (gain - offsets) * _compute_binomial_cdf(max_losses, trial_counts, 0.5) * (1 + _TERM_ERROR)
    loss_term = (
        (gain + loss) / 2 * _compute_binomial_cdf(max_losses - 1, trial_counts - 1, 0.5) * (1 - _TERM_ERROR)
    )
    return np.maximum(gain_term - loss_term, 0)


def _bucket_binomial(
    trial_counts: Float64Array, probability: float, z_scores: Float64Array
) -> _BinomialBuckets:
    """Partition the support of Binomial(`trial_counts`, `probability`) at `z_scores`, along a new last axis."""
    trial_counts = trial_counts[..., None]
    mean = trial_counts * probability
    inner_edges = np.clip(np.floor(mean + z_scores * np.sqrt(mean * (1 - probability) + 1)), -1, trial_counts)
    edges = np.concatenate([np.full_like(trial_counts, -1), inner_edges, trial_counts], axis=-1)
    if edges.ndim == 1:
        edges = np.unique(edges)
    # Each side of the mean is computed from its own tail, which avoids cancellation.
    lower_tail = _compute_binomial_cdf(edges, trial_counts, probability)
    upper_tail = _compute_binomial_cdf(edges, trial_counts, probability, complement=True)
    probabilities = np.where(edges[..., 1:] < mean, np.diff(lower_tail), -np.diff(upper_tail))
    return _BinomialBuckets(edges[..., :-1] + 1, edges[..., 1:], probabilities)


def _compute_binomial_cdf(
    counts: Float64Array, trial_counts: Float64Array, probability: float, *, complement: bool = False
) -> Float64Array:
    """Return P(Binomial(`trial_counts`, `probability`) ≤ `counts`), or one minus that if `complement` is set."""
    in_range = (counts >= 0) & (counts < trial_counts)
    a = np.where(in_range, counts + 1, 1)
    b = np.where(in_range, trial_counts - counts, 1)
    if complement:
        return np.where(in_range, special.betainc(a, b, probability), counts < 0)
    # `betainc` is several times faster than `betaincc`, but 1 − probability loses precision for a tiny probability.
    cdf = (
        special.betainc(b, a, 1 - probability) if probability > 1e-4 else special.betaincc(a, b, probability)
    )
    return np.where(in_range, cdf, counts >= 0)


def _bisect_boundary(is_valid: Callable[[float], bool], *, valid: float, invalid: float) -> float:
    """Bisect geometrically between `valid` and `invalid`. The result is `valid` or has passed `is_valid`."""
    while abs(math.log(valid / invalid)) > 2e-4:
        middle = math.sqrt(valid * invalid)
        if is_valid(middle):
            valid = middle
        else:
            invalid = middle
    return valid


def _round_to_three_digits(number: float, rounding: str) -> Decimal:
    return decimal.Context(prec=3, rounding=rounding).create_decimal_from_float(number)


def _validate_arguments(
    epsilon: Amount, reports: float, delta: Amount, values: int | None
) -> tuple[float, float]:
    """Validate all four arguments, and return `epsilon` and `delta` as floats."""
    cost = PrivacyCost.from_amounts(epsilon, delta)
    if not cost.delta:
        raise InputError(
            "delta is 0, but amplification by shuffling requires delta > 0. Pass a value such as 1e-7."
        )
    _validate_count("reports", reports, minimum=1)
    if values is not None:
        _validate_count("values", values, minimum=2)
    return float(cost.epsilon), float(cost.delta)


def _validate_count(name: str, count: float, *, minimum: int) -> None:
    """Require an integer value of any numeric type, such as 1e5."""
    if (
        isinstance(count, bool)
        or not isinstance(count, numbers.Real)
        or not minimum <= count <= MAX_REPORTS
        or count % 1
    ):
        raise InputError(f"{name} must be an integer from {minimum} to 10^10, not {count!r:.60}.")
