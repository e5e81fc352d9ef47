"""Choose the two-way marginals to measure, and estimate the strength of each relation. This is post-processing.

The *deviation* of a pair is its joint distribution minus the product of its one-way distributions p and q. Its prior
is Gaussian, with variance φ²·pᵢqⱼ/df in cell (i, j), where φ² is the pair's mean square contingency and df its
degrees of freedom. The prior of φ² is estimated from all pairs, so a table of mostly independent columns needs more
evidence for each relation than one of related columns.
"""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
lazy from scipy.special import gammaincinv

from veilsum.analyses.synthesis.histograms import estimate_posteriors
from veilsum.plan import Float64Array, Int64Array

type Pair = tuple[int, int]  # column indices in increasing order

CONTINGENCIES = np.geomspace(1e-5, 20, 30)  # the support of the prior of φ²
TARGET_WEIGHT = 2.5  # the importance of a pair with the target, relative to any other pair
MAX_SCREENING_ERROR = 0.2  # the standard error of a correlation beyond which fewer pairs are screened


class PairMeasurement(NamedTuple):
    """A noisy two-way marginal, as fractions of all rows.

    Attributes:
        groups: The group of each cell of the first column, and of the second.
        table: The noisy table. Only its interaction matters: constants may be added to its rows and columns.
        stddev: The standard deviation of the noise in each element.
    """

    groups: tuple[Int64Array, Int64Array]
    table: Float64Array
    stddev: float

    def transpose(self) -> PairMeasurement:
        return PairMeasurement(self.groups[::-1], self.table.T, self.stddev)

    def compute_deviation(
        self, first: Float64Array, second: Float64Array
    ) -> tuple[Float64Array, Float64Array]:
        """Return the noisy deviation and the table under independence, given the columns' cell probabilities."""
        independent = np.outer(np.bincount(self.groups[0], first), np.bincount(self.groups[1], second))
        deviation = self.table - independent
        deviation -= deviation.mean(axis=0)
        deviation -= deviation.mean(axis=1, keepdims=True)
        return deviation, independent


type PairMeasurements = Mapping[Pair, Sequence[PairMeasurement]]


def get_pair_weight(pair: Pair, target_indices: Collection[int]) -> float:
    """Return the importance of `pair`."""
    return TARGET_WEIGHT if any(index in target_indices for index in pair) else 1.0


def choose_screened_pairs(
    indices: Sequence[int], target_indices: Collection[int], max_pair_count: float
) -> list[Pair]:
    """Return every pair of `indices` if there are at most `max_pair_count`.

    Otherwise return the pairs with the target, then those that are declared nearest to each other. A wide table with
    few rows cannot resolve all pairs, and related columns tend to be declared together.
    """
    pairs = sorted(
        itertools.combinations(indices, 2),
        key=lambda pair: (-get_pair_weight(pair, target_indices), pair[1] - pair[0]),
    )
    return pairs[: max(int(max_pair_count), len(indices) * (1 + len(target_indices)))]


def estimate_contingencies(
    measurements: PairMeasurements, probabilities: Sequence[Float64Array]
) -> dict[Pair, Float64Array]:
    """Return each pair's posterior over `CONTINGENCIES`, given the cell `probabilities` of each column."""
    if not measurements:
        return {}
    log_likelihoods = np.zeros((len(measurements), len(CONTINGENCIES)))
    for row, ((first, second), pair_measurements) in zip(log_likelihoods, measurements.items(), strict=True):
        for measurement in pair_measurements:
            deviation, independent = measurement.compute_deviation(
                probabilities[first], probabilities[second]
            )
            degrees = count_degrees_of_freedom(deviation.shape)
            # Centering leaves `degrees` dimensions, which are spread evenly over the cells.
            fraction = degrees / deviation.size
            variances = measurement.stddev**2 + CONTINGENCIES[:, None] / degrees * independent.ravel()
            row -= 0.5 * (deviation.ravel() ** 2 / variances + fraction * np.log(variances)).sum(axis=1)
        max_contingency = max(min(measurement.table.shape) for measurement in pair_measurements) - 1
        row[2 * max_contingency < CONTINGENCIES] = -np.inf
    return dict(zip(measurements, estimate_posteriors(log_likelihoods, prior_weight=10.0), strict=True))


def estimate_association(
    measurement: PairMeasurement, first: Float64Array, second: Float64Array, posterior: Float64Array
) -> Float64Array:
    """Return the posterior median of Cramér's V, and its 95% credible interval.

    Args:
        measurement: The pair's noisy table.
        first: The cell probabilities of its first column.
        second: The cell probabilities of its second column.
        posterior: Its distribution over `CONTINGENCIES`.
    """
    deviation, independent = measurement.compute_deviation(first, second)
    degrees = count_degrees_of_freedom(deviation.shape)
    independent = np.maximum(independent.ravel(), 1e-12)
    prior_variances = CONTINGENCIES[:, None] / degrees * independent
    gains = prior_variances / (prior_variances + measurement.stddev**2)
    # Given the prior's φ², these are the moments of each cell's deviation / √independent, and of their sum of squares.
    squared_means = (gains * deviation.ravel()) ** 2 / independent
    variances = gains * measurement.stddev**2 / independent * (degrees / deviation.size)
    means = (squared_means + variances).sum(axis=1)
    spreads = (4 * squared_means * variances + 2 * variances**2).sum(axis=1) * (deviation.size / degrees)
    mean = posterior @ means
    variance = posterior @ (spreads + (means - mean) ** 2)
    # The gamma distribution with those moments approximates the posterior of the table's own φ².
    contingencies = gammaincinv(mean**2 / variance, [0.5, 0.025, 0.975]) * variance / mean
    associations: Float64Array = np.sqrt(np.minimum(contingencies / (min(deviation.shape) - 1), 1))
    return associations


def compute_association(counts: Float64Array) -> float:
    """Return Cramér's V of a table of `counts`, less the part that sampling error alone would give."""
    row_count = counts.sum()
    expected = np.maximum(np.outer(counts.sum(axis=1), counts.sum(axis=0)) / row_count, 1e-9)
    chi_square = ((counts - expected) ** 2 / expected).sum() - count_degrees_of_freedom(counts.shape)
    return math.sqrt(np.clip(chi_square / row_count / (min(counts.shape) - 1), 0, 1))


def count_degrees_of_freedom(shape: Sequence[int]) -> int:
    """Return the dimension of the deviation of a table of `shape`."""
    return math.prod(size - 1 for size in shape)


class PairCandidate(NamedTuple):
    """A pair that the last round can measure.

    Attributes:
        posterior: Its distribution over `CONTINGENCIES`.
        shape: Its numbers of bins.
        effective_cell_count: The size of a uniform table that would have the same L1 error.
        precision: The inverse variance with which one cell is already known.
        weight: Its importance.
    """

    posterior: Float64Array
    shape: tuple[int, int]
    effective_cell_count: float
    precision: float
    weight: float


def allocate_shares(
    candidates: Sequence[PairCandidate], full_stddevs: Float64Array, share_exponent: float, min_share: float
) -> Float64Array:
    """Return the share of each of `candidates` that minimizes their expected weighted L1 error. Most get none.

    Args:
        candidates: The pairs.
        full_stddevs: The noise in one cell of each pair if it had a share of 1.
        share_exponent: The power of the share to which a measurement's precision is proportional.
        min_share: The least share that is worth a measurement.
    """
    levels = np.append(0, np.geomspace(min_share, 1, 30))
    errors = np.empty((len(candidates), len(levels)))
    for row, candidate, stddev in zip(errors, candidates, full_stddevs, strict=True):
        cell_count = candidate.effective_cell_count
        prior_precisions = count_degrees_of_freedom(candidate.shape) * cell_count / CONTINGENCIES
        precisions = prior_precisions[:, None] + candidate.precision + levels**share_exponent / stddev**2
        row[:] = candidate.weight * cell_count * (candidate.posterior @ precisions**-0.5)
    # Bisect the Lagrange multiplier. The errors are not convex in the share, so a weak pair gets no share at all.
    log_low = -60.0
    log_high = 20.0
    for _ in range(40):
        log_price = (log_low + log_high) / 2
        if levels[(errors + math.exp(log_price) * levels).argmin(axis=1)].sum() >= 1:
            log_low = log_price
        else:
            log_high = log_price
    shares: Float64Array = levels[(errors + math.exp(log_low) * levels).argmin(axis=1)]
    return shares
