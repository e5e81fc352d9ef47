"""Confidence bounds and hypothesis tests for the audit. Each is wrong with probability at most its `alpha`."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from veilsum.plan import Float64Array

THRESHOLD_COUNT = 200


def compute_rate_lower_bound(success_count: ArrayLike, trial_count: int, alpha: float) -> Float64Array:
    """Return the one-sided Clopper–Pearson lower bound on a binomial rate."""
    successes = np.asarray(success_count, np.float64)
    lower_bound: Float64Array = np.where(
        successes > 0, special.betaincinv(np.maximum(successes, 1), trial_count - successes + 1, alpha), 0.0
    )
    return lower_bound


def exceeds_rate(success_count: int, trial_count: int, rate: float, alpha: float) -> bool:
    """Return whether the observed success rate is significantly above `rate`."""
    return bool(compute_rate_lower_bound(success_count, trial_count, alpha) > rate)


def bound_epsilon_from_counts(
    true_positives: ArrayLike, false_positives: ArrayLike, trial_count: int, delta: float, alpha: float
) -> Float64Array:
    """Return a lower bound on ε from an attack's outcomes in `trial_count` trials on each of two neighboring datasets.

    Under (ε, δ)-DP, TPR ≤ e^ε FPR + δ. Each rate is bounded at `alpha` / 2, in the direction that weakens the attack.
    """
    min_true_positive_rate = compute_rate_lower_bound(true_positives, trial_count, alpha / 2)
    true_negatives = trial_count - np.asarray(false_positives)
    max_false_positive_rate = 1 - compute_rate_lower_bound(true_negatives, trial_count, alpha / 2)
    bound: Float64Array = np.log(np.maximum((min_true_positive_rate - delta) / max_false_positive_rate, 1))
    return bound


def bound_epsilon_from_scores(
    absent_scores: Float64Array, present_scores: Float64Array, delta: float, alpha: float
) -> float:
    """Return a lower bound on ε from independent attack scores. A higher score suggests that the canary is present.

    The first quarter of the trials chooses the threshold and the tail to test. Only the remaining trials are counted,
    so that the choice does not bias the bound.
    """
    split = len(absent_scores) // 4
    upper_bound, upper_threshold = _choose_threshold(
        absent_scores[:split], present_scores[:split], delta, alpha
    )
    lower_bound, lower_threshold = _choose_threshold(
        -present_scores[:split], -absent_scores[:split], delta, alpha
    )
    if lower_bound > upper_bound:
        negatives, positives, threshold = -present_scores, -absent_scores, lower_threshold
    else:
        negatives, positives, threshold = absent_scores, present_scores, upper_threshold
    true_positives = np.count_nonzero(positives[split:] >= threshold)
    false_positives = np.count_nonzero(negatives[split:] >= threshold)
    trial_count = len(absent_scores) - split
    return float(bound_epsilon_from_counts(true_positives, false_positives, trial_count, delta, alpha))


def bound_gaussian_sigma(sum_of_squares: float, draw_count: int, alpha: float) -> float:
    """Return an upper bound on the σ of Gaussian noise z, from the sum of z², which has a gamma distribution.

    Other independent noise in the draws can only raise the sum (Anderson 1955).
    """
    if not draw_count:
        return math.inf
    return math.sqrt(sum_of_squares / (2 * special.gammaincinv(draw_count / 2, alpha)))


def bound_laplace_scale(sum_of_magnitudes: float, draw_count: int, alpha: float) -> float:
    """Return an upper bound on the scale of continuous Laplace noise z, from the sum of |z|, as for a Gaussian."""
    if not draw_count:
        return math.inf
    return float(sum_of_magnitudes / special.gammaincinv(draw_count, alpha))


def bound_discrete_laplace_scale(sum_of_magnitudes: float, draw_count: int, alpha: float) -> float:
    """Return an upper bound on the scale of discrete Laplace noise, whose grid may be as coarse as its scale.

    By the Chernoff bound, a scale is rejected if its likelihood is below `alpha` times the maximum likelihood.
    """

    def compute_log_likelihood(inverse_scale: float) -> float:
        return draw_count * math.log(math.tanh(inverse_scale / 2)) - inverse_scale * sum_of_magnitudes

    # The search is over the inverse of the scale.
    accepted = math.asinh(draw_count / sum_of_magnitudes) if sum_of_magnitudes else 100.0
    min_log_likelihood = compute_log_likelihood(accepted) + math.log(alpha)
    rejected = accepted * 1e-30
    for _ in range(50):
        middle = math.sqrt(rejected * accepted)
        if compute_log_likelihood(middle) < min_log_likelihood:
            rejected = middle
        else:
            accepted = middle
    return 1 / rejected


def compute_gaussian_epsilon(sensitivity: float, delta: float) -> float:
    """Return the ε of Gaussian noise with σ = 1 on a value with this L2 `sensitivity` (Balle and Wang 2018).

    This deliberately does not use `veilsum.accounting`, which the audit tests.
    """
    if not sensitivity:
        return 0.0
    low = 0.0
    high = sensitivity * (sensitivity / 2 + 40)
    for _ in range(200):
        epsilon = (low + high) / 2
        near = epsilon / sensitivity - sensitivity / 2
        far = epsilon / sensitivity + sensitivity / 2
        # δ = Q(near) − e^ε Q(far). This form of the second term cannot overflow.
        scaled_tail = math.exp(-near * near / 2) * special.erfcx(far / math.sqrt(2)) / 2
        if special.ndtr(-near) - scaled_tail > delta:
            low = epsilon
        else:
            high = epsilon
    return low


def _choose_threshold(
    negative_scores: Float64Array, positive_scores: Float64Array, delta: float, alpha: float
) -> tuple[float, float]:
    """Return the highest lower bound on ε that a threshold gives on these scores, and that threshold."""
    negative_scores = np.sort(negative_scores)
    positive_scores = np.sort(positive_scores)
    trial_count = len(negative_scores)
    indices = trial_count - np.unique(np.geomspace(1, trial_count, THRESHOLD_COUNT).astype(int))
    thresholds = np.concatenate([positive_scores[indices], np.nextafter(negative_scores[indices], math.inf)])
    true_positives = trial_count - np.searchsorted(positive_scores, thresholds)
    false_positives = trial_count - np.searchsorted(negative_scores, thresholds)
    bounds = bound_epsilon_from_counts(true_positives, false_positives, trial_count, delta, alpha)
    return float(bounds.max()), float(thresholds[bounds.argmax()])
