import math
from fractions import Fraction

import numpy as np
import pytest
from scipy import stats

from veilsum.inference import intervals
from veilsum.noise import Gaussian, Laplace
from veilsum.plan import NoisyAggregate

SCALE = 10**6


def build_laplace_aggregate(scale=SCALE, share_count=1, draw_count=1):
    return NoisyAggregate(np.empty(0), Laplace(Fraction(scale)), share_count, draw_count)


def test_half_width_matches_exact_quantiles():
    half_width = intervals.compute_half_width(build_laplace_aggregate(), np.array([2.0]))
    assert half_width == pytest.approx(2 * SCALE * math.log(20), rel=1e-5)
    two_draw_quantile = (
        intervals.compute_half_width(build_laplace_aggregate(), np.array([1.0, 0.0, -1.0])) / SCALE
    )
    assert (1 + two_draw_quantile / 2) * math.exp(-two_draw_quantile) == pytest.approx(0.05, rel=1e-4)
    gaussian_aggregate = NoisyAggregate(
        np.empty(0), Gaussian(Fraction(SCALE**2)), share_count=4, draw_count=5
    )
    expected = stats.norm.ppf(0.975) * 5 * SCALE * math.sqrt(5 / 4)
    assert intervals.compute_half_width(gaussian_aggregate, np.array([3.0, 4.0])) == pytest.approx(
        expected, rel=1e-5
    )


@pytest.mark.parametrize(("share_count", "draw_count"), [(1, 1), (4, 5), (2, 3), (1, 2), (1, 5), (1, 40)])
def test_integer_count_interval_has_nominal_coverage(share_count, draw_count):
    for epsilon in np.geomspace(0.05, 20, 60):
        half_width = math.floor(
            intervals.compute_half_width(
                build_laplace_aggregate(1 / epsilon, share_count, draw_count), np.ones(1)
            )
        )
        negative_binomial = stats.nbinom(draw_count / share_count, -math.expm1(-epsilon))
        k = np.arange(negative_binomial.ppf(1 - 1e-10) + 1)
        coverage = negative_binomial.pmf(k) @ (
            negative_binomial.cdf(k + half_width) - negative_binomial.cdf(k - half_width - 1)
        )
        assert coverage >= 0.95
        assert coverage <= 0.96 or epsilon > 0.1


@pytest.mark.parametrize("row_count", [0.5, 5, 50, 5000])
@pytest.mark.parametrize("mean", [0, 0.1, 0.5, 0.97])
@pytest.mark.parametrize(("share_count", "draw_count"), [(1, 1), (4, 5)])
def test_bounded_mean_is_covered_for_any_denominator(row_count, mean, share_count, draw_count):
    gammas = np.random.default_rng(0).gamma(draw_count / share_count, SCALE, (2, 2, 40_000))
    cells = np.array([[mean], [1 - mean]]) * row_count * SCALE + gammas[0] - gammas[1]
    value, low, high = intervals.estimate_bounded_mean(
        build_laplace_aggregate(SCALE, share_count, draw_count), cells.T, np.array([1.0, 0])
    )
    assert np.all((low >= 0) & (low <= value) & (value <= high) & (high <= 1))
    coverage = np.mean((low <= mean) & (mean <= high))
    assert coverage > 0.946
    assert coverage < 0.955 or row_count < 5000 or mean == 0
    if row_count < 1:
        assert np.median(high - low) == 1
        assert np.mean(np.abs(value - 0.5) < 0.4) > 0.9
