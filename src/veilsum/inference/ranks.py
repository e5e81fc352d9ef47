"""Rank statistics from noisy histograms of samples over the same ordered bins.

Products of cells from different samples have independent noise, so sums over pairs are unbiased even where cells are
negative. Sampling variances use the nearest non-negative histograms.
"""

import numpy as np
lazy from scipy import optimize

from veilsum.inference.equations import CellNoise, EstimatingEquation
from veilsum.plan import Float64Array


def compute_suffix_sums(counts: Float64Array) -> Float64Array:
    """Return, along the last axis, the sum of each element and all later ones."""
    return np.cumsum(counts[..., ::-1], axis=-1)[..., ::-1]


def fit_nonincreasing(values: Float64Array) -> Float64Array:
    """Return the nearest non-increasing, non-negative sequence, by isotonic regression."""
    fitted: Float64Array = np.maximum(optimize.isotonic_regression(values, increasing=False).x, 0)
    return fitted


def fit_histogram(counts: Float64Array) -> Float64Array:
    """Return non-negative counts whose cumulative sums are nearest to those of `counts`.

    Clipping each count at zero would instead add rows to every empty bin.
    """
    return -np.diff(fit_nonincreasing(compute_suffix_sums(counts)), append=0)


def interpolate_quantiles(edges: Float64Array, counts: Float64Array, bin_count: int) -> Float64Array:
    """Return the edges of `bin_count` bins of equal mass, if `counts` are uniform between adjacent `edges`."""
    masses = fit_histogram(counts)
    masses += (masses.sum() + 1) * 1e-6  # so that the cumulative sums increase strictly
    levels = np.append(0, np.cumsum(masses)) / masses.sum()
    return np.interp(np.linspace(0, 1, bin_count + 1), levels, edges)


def count_lower_rows(counts: Float64Array) -> Float64Array:
    """Return, for each bin along the last axis, the rows in lower bins plus half of its own."""
    return np.cumsum(counts, axis=-1) - counts / 2


def build_concordance_equation(
    cells: Float64Array, pair_weights: Float64Array, noise: CellNoise, cluster_size: int
) -> EstimatingEquation:
    """Return the equation of θ, the probability that the first row of a pair has the higher value, with ties as half.

    With two samples, θ is the area under a ROC curve. Its sampling variance is that of DeLong, DeLong and
    Clarke-Pearson (1988) at the estimate. Elsewhere it is proportional to θ(1 − θ), which skews the interval away from
    0 and 1.

    Args:
        cells: The histogram of each sample, shaped (samples, bins, 1). With a last axis of 2, each row is divided
            between the two edges of its bin. Pairs within a bin are then ordered as if the densities were linear.
        pair_weights: The weight of a pair, by the sample of its first row and that of its second.
        noise: The noise in each cell.
        cluster_size: The most rows that one person has.
    """
    wins, pairs, win_gradient, pair_gradient = _count_pairs(cells, pair_weights)
    counts = np.array([fit_histogram(row) for row in cells.sum(axis=2)])[:, :, None]
    feasible_wins, feasible_pairs, row_wins, row_pairs = _count_pairs(counts, pair_weights)
    scale = 1.0
    if feasible_pairs >= 1:
        concordance = feasible_wins / feasible_pairs
        variance = float(np.sum(counts * (row_wins - concordance * row_pairs) ** 2))
        # Samples that do not overlap show no variance, so one row's weight goes to the scale of equal distributions.
        null_scale = float(np.sum(counts * row_pairs**2)) / 3
        prior_weight = null_scale / feasible_pairs**2
        scale = (variance + prior_weight * null_scale) / (concordance * (1 - concordance) + prior_weight)
    scale *= cluster_size
    denominator = pairs if feasible_pairs else 0.0
    return EstimatingEquation(
        wins, denominator, (0, scale, -scale), win_gradient, pair_gradient, noise, high=1.0
    )


def compute_rank_sum_variance(first: Float64Array, second: Float64Array) -> float:
    """Return the variance of Mann and Whitney's U if both samples have one distribution, corrected for ties."""
    pooled = fit_histogram(first + second)
    size = float(pooled.sum())
    if size < 2:
        return 0.0
    squared_deviations = float(pooled @ (count_lower_rows(pooled) - size / 2) ** 2)
    return max(float(first.sum()), 0) * max(float(second.sum()), 0) * squared_deviations / (size * (size - 1))


def _count_pairs(
    cells: Float64Array, pair_weights: Float64Array
) -> tuple[float, float, Float64Array, Float64Array]:
    """Return the weight of the concordant pairs and of all pairs, and their derivatives with respect to `cells`."""
    counts = cells.sum(axis=2)
    sizes = counts.sum(axis=1)
    positions = np.arange(cells.shape[2])
    lower_rows = (count_lower_rows(counts) - cells @ positions)[:, :, None] + counts[:, :, None] * positions
    wins_as_first = np.tensordot(pair_weights, lower_rows, 1)
    wins_as_second = np.tensordot(pair_weights.T, sizes[:, None, None] - lower_rows, 1)
    pair_gradient = ((pair_weights + pair_weights.T) @ sizes)[:, None, None]
    wins = float(np.sum(cells * wins_as_first))
    return wins, float(sizes @ pair_weights @ sizes), wins_as_first + wins_as_second, pair_gradient
