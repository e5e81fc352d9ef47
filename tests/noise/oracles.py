"""Exact probabilities, and goodness-of-fit tests with a false-positive rate of about 1e-10."""

import itertools

import mpmath
import numpy as np
from scipy import special

SIGNIFICANCE_LEVEL = 1e-10


def to_mpf(fraction):
    return mpmath.mpf(fraction.numerator) / fraction.denominator


def passes_chi_square(counts, probabilities):
    expected = np.sum(counts) * np.asarray(probabilities, float)
    assert expected.min() > 20, "too few samples for a chi-square test"
    statistic = ((counts - expected) ** 2 / expected).sum()
    return special.chdtrc(len(expected) - 1, statistic) > SIGNIFICANCE_LEVEL


def matches_distribution(samples, survival_function, bin_edges):
    """Return whether integer `samples` fit the distribution with P(Z ≥ k) = `survival_function(k)`."""
    bin_edges = sorted({int(edge) for edge in bin_edges})
    counts = np.bincount(np.searchsorted(bin_edges, samples, side="right"), minlength=len(bin_edges) + 1)
    tail_masses = [1, *map(survival_function, bin_edges), 0]
    return passes_chi_square(
        counts, [mass - next_mass for mass, next_mass in itertools.pairwise(tail_masses)]
    )


def is_laplace(samples, scale):
    def compute_survival(k):
        if k < 1:
            return 1 - compute_survival(1 - k)
        return mpmath.exp(-k / to_mpf(scale)) / (1 + mpmath.exp(-1 / to_mpf(scale)))

    max_edge = np.log(len(samples) / 2000) * float(scale)
    bin_edges = list(np.linspace(-max_edge, max_edge, 31))
    if scale < 100:
        bin_edges += [0, 1]  # zero is frequent enough for its own bin
    return matches_distribution(samples, compute_survival, bin_edges)


def is_gaussian(samples, variance):
    sigma = mpmath.sqrt(to_mpf(variance))

    def compute_survival(k):
        if sigma > 500:  # the midpoint rule is then accurate to 1e-7
            return mpmath.ncdf(-(k - 0.5) / sigma)
        support = np.arange(-20_000, 20_000)
        weights = np.exp(-(support**2) / (2 * float(variance)))
        return weights[support >= k].sum() / weights.sum()

    max_edge = -special.ndtri(500 / len(samples)) * float(sigma)
    return matches_distribution(samples, compute_survival, np.linspace(-max_edge, max_edge, 31))
