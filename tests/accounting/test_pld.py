import itertools
import math

import mpmath
import numpy as np
import pytest

from tests.accounting.oracles import compute_exact_step_deltas
from veilsum.accounting import gaussian_sigma, sgd_epsilon
from veilsum.accounting.pld import (
    GaussianMixture,
    choose_window,
    compute_composed_epsilon,
    compute_pld_epsilon,
    discretize_losses,
)


@pytest.mark.parametrize(
    ("sigma", "sample_rate", "contributions"), [(0.5, 0.01, 1), (2, 0.5, 1), (1, 0.9, 1), (3, 0.1, 4)]
)
@pytest.mark.parametrize("delta", [1e-3, 1e-9, 1e-30])
def test_single_step_epsilon_is_tight_upper_bound_for_both_relations(
    sigma, sample_rate, contributions, delta
):
    def compute_exact_delta(epsilon, relation_index):
        return compute_exact_step_deltas(sigma, sample_rate, contributions, epsilon)[relation_index]

    with mpmath.workdps(60), np.errstate(under="ignore"):
        mixture = GaussianMixture.from_sampling(sigma, sample_rate, contributions, delta * 1e-4)
        for relation_index, pld in enumerate(discretize_losses(mixture)):
            epsilon = compute_composed_epsilon(pld, 1, delta, choose_window(pld, 1, delta))
            assert compute_exact_delta(epsilon, relation_index) <= delta
            smaller_epsilon = epsilon * 0.995 - pld.spacing
            assert smaller_epsilon <= 0 or compute_exact_delta(smaller_epsilon, relation_index) > delta


@pytest.mark.parametrize(("epsilon", "delta"), [(0.1, 1e-5), (3, 1e-12), (3, 1e-30), (200, 1e-7)])
@pytest.mark.parametrize("step_count", [10, 100_000])
def test_composition_matches_analytic_gaussian(epsilon, delta, step_count):
    """At a sample rate near 1 the exact ε is known, even where δ is far below the FFT's rounding error."""
    sigma = gaussian_sigma(epsilon, delta) * math.sqrt(step_count)
    assert epsilon * (1 - 1e-7) <= compute_pld_epsilon(sigma, 1 - 1e-12, step_count, delta) <= epsilon * 1.003
    assert sgd_epsilon(sigma, 1, step_count, delta) == pytest.approx(epsilon, rel=1e-6)


def test_any_window_gives_upper_bound():
    pld, _ = discretize_losses(GaussianMixture.from_sampling(1.1, 0.01, 1, 1e-13))
    default_window = choose_window(pld, 10_000, 1e-5)
    for span, min_loss, tilt in itertools.product([1, 4, 8], [0, 3, 7], [0.01, 3, 10]):
        window = default_window._replace(span=span, min_loss=min_loss, tilt=tilt)
        assert compute_composed_epsilon(pld, 10_000, 1e-5, window) >= 5.1926
