"""Choose the clipping radius from noisy histograms of the rows' norms, and allow for the bias that clipping leaves.

A smaller radius adds less noise, but removes an *excess* from the sum of the scores' norms. Under a correct model, the
part that is removed by weighting rows has no direction. No model is quite correct, so a fraction of it is taken as
possible bias. The part that is clipped from residuals is bias as far as the two signs do not cancel.
"""

import math
from typing import NamedTuple

import numpy as np
lazy from scipy.special import erfcx

from veilsum.aggregates.regression import MAX_ROW_SUM, NORM_EDGES
from veilsum.analyses.regression.schedule import Measurement
from veilsum.plan import Float64Array

# The standard deviation of the bias's norm, as a fraction of the whole excess and of the residuals' net excess.
MISFIT_FRACTION = 0.2
SKEW_FRACTION = 0.6
LINEAR_SKEW_FRACTION = 1.3
TAIL_MISFIT_FRACTION = 0.4  # Likewise, of the excess that is due to outlying terms.
TAIL_WEIGHT = 0.6  # The importance of those few terms' bias in the choice of the radius.
PRIOR_SKEWED_SHARE = (
    0.3  # The share of the scores' norms in residuals outside the envelope, until it is measured.
)
PRIOR_SCALE_STDDEV = 1.0  # The relative error of that share.
PRIOR_TAIL_RATIO = 0.3  # The expected count of a bin in a tail, relative to its inner neighbour.
SIGNIFICANT_STDERRS = 4.8  # A false count far out in a tail would multiply the radius.
MIN_SLOPE = (
    0.8  # Concern for predictions does not lower the radius below where this much of the scores is kept.
)

_POINTS_PER_BIN = 4


class NormHistograms(NamedTuple):
    """Weighted counts of rows at each of `radii`: for residuals inside the envelope, above it and below it."""

    radii: Float64Array
    counts: Float64Array
    typical_radius: float  # the radius of a row with a typical design row and a large residual

    @property
    def total_norm(self) -> float:
        """The sum of the unclipped scores' norms."""
        return float(self.counts.sum(axis=0) @ self.radii) + 1e-300


class RadiusChoice(NamedTuple):
    """A radius, the fraction of the scores that it keeps, and the standard deviations of the bias in their sum.

    `bias` may have any direction, and `tail_bias` has that of the terms in which rows are outliers.
    """

    radius: float
    slope: float
    bias: float
    tail_bias: float


def decode_histograms(total: Measurement, prior: NormHistograms) -> NormHistograms:
    """Denoise a measurement of `Statistic.SCORE_NORMS` at the typical radius. Return `prior` if it is only noise."""
    bin_count = len(NORM_EDGES) + 1
    noisy_counts = total.values[: 3 * bin_count].reshape(3, -1) / MAX_ROW_SUM
    stderr = total.stddev / MAX_ROW_SUM
    if noisy_counts.max() < SIGNIFICANT_STDERRS * stderr:
        return prior
    prior_counts = prior.counts.reshape(3, bin_count, -1).sum(axis=2) * [[0], [1], [1]]
    # Scale each prior by the evidence in its tail, where no single bin may be significant.
    tails = prior_counts * (np.append(0, NORM_EDGES) > 1.9)
    precision = (stderr / PRIOR_SCALE_STDDEV) ** 2
    scales = (np.sum(tails * noisy_counts, axis=1) + precision) / (np.sum(tails**2, axis=1) + precision)
    prior_counts *= np.clip(scales, 0, 3)[:, None]
    counts = np.array(
        [_denoise_histogram(*rows, stderr) for rows in zip(noisy_counts, prior_counts, strict=True)]
    )
    # Within a bin, the density changes at the rate at which it does between its neighbours.
    padded = np.pad(counts, ((0, 0), (1, 1))) + 1e-9
    ratios = np.clip(np.sqrt(padded[:, 2:] / padded[:, :-2]), 0.1, 10)
    positions = (np.arange(_POINTS_PER_BIN) + 0.5) / _POINTS_PER_BIN
    densities = ratios[:, :, None] ** positions
    counts = counts[:, :, None] * densities / densities.sum(axis=2, keepdims=True)
    return prior._replace(counts=counts.reshape(3, -1))


def build_prior_histograms(typical_radius: float, total_norm: float, *, is_linear: bool) -> NormHistograms:
    """Return log-normal histograms. A linear model's residuals are taken to be skewed."""
    radii = _list_radii(typical_radius)
    densities = np.exp(-0.5 * (np.log(radii / (typical_radius * np.array([[1], [1.6], [1.6]]))) / 0.45) ** 2)
    skewed_share = PRIOR_SKEWED_SHARE * is_linear
    totals = total_norm * np.array([1 - skewed_share, 0.8 * skewed_share, 0.2 * skewed_share])
    return NormHistograms(radii, densities * (totals / (densities @ radii))[:, None], typical_radius)


def choose_radius(
    histograms: NormHistograms, noise: float, coordinate_share: float, max_radius: float, *, is_linear: bool
) -> RadiusChoice:
    """Return the radius that minimizes a coefficient's error from noise and bias.

    Args:
        histograms: The rows' norms.
        noise: The standard deviation of the noise in an element of the sum, at a radius of 1.
        coordinate_share: The share of a score's squared norm that is in the coefficient's direction.
        max_radius: The radius above which noise would harm predictions.
        is_linear: Whether the model is linear. The skew of its errors may then be all in one group of rows.
    """
    radii = histograms.radii
    skew_fraction = LINEAR_SKEW_FRACTION if is_linear else SKEW_FRACTION
    slopes, biases, tail_biases = _compute_clipping_effects(histograms, radii, skew_fraction)
    bias_variances = coordinate_share * (biases**2 + TAIL_WEIGHT * tail_biases**2)
    errors = np.sqrt((noise * radii) ** 2 + bias_variances) / slopes
    errors[(radii > max_radius) & (np.append(0, slopes[:-1]) > MIN_SLOPE)] = np.inf
    errors[slopes < 0.5] = np.inf
    best = errors.argmin()
    return RadiusChoice(*(float(values[best]) for values in (radii, slopes, biases, tail_biases)))


def evaluate_radius(histograms: NormHistograms, radius: float) -> RadiusChoice:
    """Return the effect of clipping at `radius`."""
    return RadiusChoice(
        radius, *(float(effect[0]) for effect in _compute_clipping_effects(histograms, np.array([radius])))
    )


def _compute_clipping_effects(
    histograms: NormHistograms, radii: Float64Array, skew_fraction: float = SKEW_FRACTION
) -> tuple[Float64Array, ...]:
    """Return the slope, bias and tail bias of `RadiusChoice` at each of `radii`.

    A row that is k times the typical norm is so because of a few terms. The others have 1/k of its excess.
    """
    excesses = np.maximum(histograms.radii[:, None] - radii, 0)
    inside, above, below = histograms.counts @ excesses
    total = inside + above + below
    ordinary = histograms.counts[0] * np.minimum(histograms.typical_radius / histograms.radii, 1) @ excesses
    biases = np.hypot(MISFIT_FRACTION * (ordinary + above + below), skew_fraction * (above - below))
    tail_biases = TAIL_MISFIT_FRACTION * (inside - ordinary)
    return np.maximum(1 - total / histograms.total_norm, 1e-6), biases, tail_biases


def _list_radii(radius: float) -> Float64Array:
    """Return evenly spaced points, on a logarithmic scale, in each bin of a measurement at `radius`."""
    ratio = NORM_EDGES[1] / NORM_EDGES[0]
    positions = (np.arange((len(NORM_EDGES) + 1) * _POINTS_PER_BIN) + 0.5) / _POINTS_PER_BIN
    radii: Float64Array = radius * NORM_EDGES[0] * ratio ** (positions - 1)
    return radii


def _denoise_histogram(noisy_counts: Float64Array, prior_counts: Float64Array, stderr: float) -> Float64Array:
    """Keep the significant counts. Outwards from the mode, shrink the others towards a prior or a tail."""
    counts = np.where(noisy_counts > SIGNIFICANT_STDERRS * stderr, noisy_counts, 0)
    mode = int(counts.argmax())  # 0 if no count is significant
    for direction, stop in ((1, len(counts)), (-1, -1)):
        for index in range(mode + direction, stop, direction):
            prior_mean = max(PRIOR_TAIL_RATIO * counts[index - direction], prior_counts[index])
            if prior_mean > 0.3 * stderr and noisy_counts[index] > 3 * stderr:
                counts[index] = noisy_counts[index]
            elif not counts[index] and prior_mean > 1e-3 * stderr:
                # Under an exponential prior, the posterior is a normal distribution truncated at zero.
                center = noisy_counts[index] / stderr - stderr / prior_mean
                counts[index] = stderr * max(
                    center + math.sqrt(2 / math.pi) / erfcx(-center / math.sqrt(2)), 0
                )
    return counts
