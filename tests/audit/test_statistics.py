import math
from fractions import Fraction

import numpy as np
import pytest
from scipy import stats

from veilsum.accounting import gaussian_sigma
from veilsum.audit import statistics
from veilsum.noise import Laplace


@pytest.mark.parametrize("success_count", [0, 1, 37, 100])
def test_rate_lower_bound_matches_clopper_pearson(success_count):
    expected = stats.binomtest(success_count, 100, alternative="greater").proportion_ci(0.999).low
    assert statistics.compute_rate_lower_bound(success_count, 100, 0.001) == pytest.approx(expected, abs=1e-9)


def test_epsilon_bound_has_false_positive_rate_within_alpha():
    """Identical distributions have ε = 0. A threshold chosen on the counted trials would usually give more."""
    rng = np.random.default_rng(0)
    bounds = [statistics.bound_epsilon_from_scores(*rng.normal(size=(2, 400)), 0, 0.2) for _ in range(200)]
    assert sum(bound > 0 for bound in bounds) <= 40


@pytest.mark.parametrize("tail", ["upper", "lower"])
def test_leak_is_detected_in_either_tail(tail):
    rng = np.random.default_rng(1)
    uniform_scores = rng.random(20_000)
    leaky_scores = rng.random(20_000) + (rng.random(20_000) < 0.1)
    scores = (uniform_scores, leaky_scores) if tail == "upper" else (-leaky_scores, -uniform_scores)
    assert statistics.bound_epsilon_from_scores(*scores, 0, 1e-6) > 4
    assert statistics.bound_epsilon_from_scores(*scores, 0.1, 1e-6) == 0


@pytest.mark.parametrize("scale", [Fraction(1, 4), Fraction(1), Fraction(2**24)], ids=str)
def test_laplace_scale_has_tight_upper_bound(scale):
    sum_of_magnitudes = float(np.abs(Laplace(scale).draw_samples(200_000)).sum())
    assert scale < statistics.bound_discrete_laplace_scale(sum_of_magnitudes, 200_000, 1e-9) < 1.06 * scale


def test_scale_bound_for_all_zero_noise_has_likelihood_alpha():
    scale = statistics.bound_discrete_laplace_scale(0, 100, 1e-6)
    assert stats.dlaplace(1 / scale).pmf(0) ** 100 == pytest.approx(1e-6, rel=1e-6)


def test_sigma_bound_matches_chi_square_quantile():
    expected = math.sqrt(90 / stats.chi2(100).ppf(0.01))
    assert statistics.bound_gaussian_sigma(90, 100, 0.01) == pytest.approx(expected)


@pytest.mark.parametrize("epsilon", [0.01, 0.6, 30, 1e6])
def test_gaussian_epsilon_agrees_with_accountant(epsilon):
    computed = statistics.compute_gaussian_epsilon(1 / gaussian_sigma(epsilon, 1e-7), 1e-7)
    assert epsilon * (1 - 1e-6) < computed <= epsilon
