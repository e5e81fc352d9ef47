"""Make noisy counts consistent: non-negative integers that add up to their totals. This is post-processing."""

import numpy as np

from veilsum.plan import Float64Array

# Noise alone exceeds this many standard deviations once in about 4,000 draws.
DETECTION_STDDEVS = 3.5

_MARGIN_FIT_ITERATIONS = 30


def compute_detection_limit(
    variance: float, kurtosis: float = 0, stddevs: float = DETECTION_STDDEVS
) -> float:
    """Return the noisy count above which a cell is taken to have rows.

    The Cornish–Fisher term raises the limit for noise with excess `kurtosis`, such as Laplace noise.
    """
    return 0.5 + float(np.sqrt(variance)) * (stddevs + (stddevs**3 - 3 * stddevs) / 24 * kurtosis)


def fit_to_totals(
    counts: Float64Array, totals: Float64Array, variances: Float64Array | float = 1.0
) -> Float64Array:
    """Return, for each row of `counts`, the nearest non-negative row that adds up to its element of `totals`.

    Distance is weighted by inverse `variances`, so each count moves in proportion to its variance.
    """
    variances = np.broadcast_to(variances, counts.shape)
    order = np.argsort(-counts / variances, axis=1)
    count_sums, variance_sums = (
        np.cumsum(np.take_along_axis(array, order, axis=1), axis=1) for array in (counts, variances)
    )
    multipliers = ((count_sums - totals[:, None]) / variance_sums).max(axis=1, keepdims=True)
    fitted: Float64Array = np.maximum(counts - multipliers * variances, 0)
    return fitted


def round_rows(counts: Float64Array) -> Float64Array:
    """Round `counts` to integers such that each row keeps its rounded total."""
    return np.diff(np.rint(np.cumsum(counts, axis=1)), prepend=0)


def fit_to_margins(
    counts: Float64Array, variances: Float64Array, row_totals: Float64Array, column_totals: Float64Array
) -> Float64Array:
    """Return non-negative integers near `counts` that have both margins, which are integers with the same sum."""
    for _ in range(_MARGIN_FIT_ITERATIONS):
        counts = fit_to_totals(counts.T, column_totals, variances.T).T
        counts = fit_to_totals(counts, row_totals, variances)
    # Scale down any column that is still too large, so that rounding down leaves no negative remainder.
    counts = counts * np.minimum(column_totals / np.maximum(counts.sum(axis=0), 1e-300), 1)
    rounded: Float64Array = np.floor(counts)
    row_remainders = row_totals - rounded.sum(axis=1)
    column_remainders = column_totals - rounded.sum(axis=0)
    cells = list(zip(*np.unravel_index(np.argsort(rounded - counts, axis=None), counts.shape), strict=True))
    for max_increment in (1, np.inf):
        for row, column in cells:
            increment = min(row_remainders[row], column_remainders[column], max_increment)
            rounded[row, column] += increment
            row_remainders[row] -= increment
            column_remainders[column] -= increment
    return rounded
