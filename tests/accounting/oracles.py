"""Exact privacy curves in arbitrary precision. Callers set the precision with `mpmath.workdps`."""

import mpmath


def compute_exact_gaussian_delta(sigma, epsilon):
    """Return the δ of the Gaussian mechanism at sensitivity 1."""
    sigma = mpmath.mpf(sigma)
    epsilon = mpmath.mpf(epsilon)
    half_width = 1 / (2 * sigma)
    center = epsilon * sigma
    return mpmath.ncdf(half_width - center) - mpmath.exp(epsilon) * mpmath.ncdf(-half_width - center)


def compute_exact_step_deltas(sigma, sample_rate, contributions, epsilon):
    """Return the δ of one sampled Gaussian step, for removing the person and for adding the person."""
    q = mpmath.mpf(sample_rate)
    weights = [
        mpmath.binomial(contributions, j) * q**j * (1 - q) ** (contributions - j)
        for j in range(contributions + 1)
    ]

    def find_threshold(target_ratio):
        low = mpmath.mpf(-1000)
        high = mpmath.mpf(1000)
        for _ in range(70):
            x = (low + high) / 2
            ratio = sum(weight * mpmath.exp(j * (x - j / 2) / sigma**2) for j, weight in enumerate(weights))
            if ratio > target_ratio:
                high = x
            else:
                low = x
        return low

    def compute_mixture_tail(x, sign):
        return sum(weight * mpmath.ncdf(sign * (x - j) / sigma) for j, weight in enumerate(weights))

    max_ratio = mpmath.exp(epsilon)
    upper_threshold = find_threshold(max_ratio)
    lower_threshold = find_threshold(1 / max_ratio)
    remove_delta = compute_mixture_tail(upper_threshold, -1) - max_ratio * mpmath.ncdf(
        -upper_threshold / sigma
    )
    add_delta = mpmath.ncdf(lower_threshold / sigma) - max_ratio * compute_mixture_tail(lower_threshold, 1)
    return remove_delta, add_delta
