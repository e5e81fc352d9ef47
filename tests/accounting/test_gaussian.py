import math
from decimal import Decimal

import mpmath
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.accounting.oracles import compute_exact_gaussian_delta
from veilsum.accounting import compute_gaussian_delta, gaussian_sigma
from veilsum.errors import InputError

EPSILONS = ["1e-6", "1e-4", "0.01", "0.1", "0.8", "1", "3", "10", "50", "710", "1e4", "1e6", "1e9", "1e12"]
DELTAS = ["1e-30", "1e-18", "1e-10", "1e-7", "1e-5", "0.01", "0.5", "0.999"]


@pytest.fixture(autouse=True, scope="module")
def use_high_precision():
    with mpmath.workdps(80):
        yield


@pytest.mark.parametrize("epsilon", EPSILONS)
def test_calibrated_sigma_is_valid_and_tight(epsilon):
    # The logarithm of the factor between discrete and continuous noise, over 2^60 draws.
    log_factor = 2**60 * mpmath.mpf("3e-34")
    for delta in DELTAS:
        sigma = gaussian_sigma(Decimal(epsilon), Decimal(delta))
        continuous_delta = compute_exact_gaussian_delta(sigma, mpmath.mpf(epsilon) - 2 * log_factor)
        assert mpmath.exp(log_factor) * continuous_delta <= mpmath.mpf(delta)
        assert compute_exact_gaussian_delta(sigma * (1 - 1e-5), epsilon) > mpmath.mpf(delta)


@given(st.floats(-6, 12), st.floats(-30, -1e-9))
def test_calibrated_sigma_is_valid_for_arbitrary_parameters(log_epsilon, log_delta):
    epsilon = 10**log_epsilon
    delta = 10**log_delta
    sigma = gaussian_sigma(epsilon, delta)
    assert compute_exact_gaussian_delta(sigma, str(epsilon)) <= mpmath.mpf(str(delta))


@pytest.mark.parametrize("epsilon", [float(epsilon) for epsilon in EPSILONS])
def test_delta_is_tight_upper_bound(epsilon):
    for a in range(-40, 41):
        root = math.sqrt(a * a + 2 * epsilon)
        sigma = (a + root) / (2 * epsilon) if a > 0 else 1 / (root - a)  # solves εσ − 1/2σ = a
        exact_delta = compute_exact_gaussian_delta(sigma, epsilon)
        assert (
            exact_delta <= compute_gaussian_delta(sigma, epsilon) <= min(1, max(exact_delta * 1.01, 1e-196))
        )


def test_delta_at_zero_epsilon_is_total_variation_distance():
    assert compute_gaussian_delta(2, 0) == pytest.approx(math.erf(0.25 / math.sqrt(2)))


def test_randomized_rounding_factor_is_within_documented_bound():
    """Peikert's argument requires Σ exp(−(k − x)²/8) over the integers k to be almost constant in x."""
    normalizers = [
        mpmath.fsum(mpmath.exp(-((k - mpmath.mpf(x) / 8) ** 2) / 8) for k in range(-60, 60)) for x in range(8)
    ]
    assert max(normalizers) / min(normalizers) - 1 < 3e-34


@pytest.mark.parametrize(
    ("epsilon", "delta"),
    [(0, 1e-6), (-1, 1e-6), (math.nan, 1e-6), (1, 0), (1, 1), (1, math.nan), (True, 0.1)],
)
def test_calibration_rejects_invalid_cost(epsilon, delta):
    with pytest.raises(InputError):
        gaussian_sigma(epsilon, delta)


@pytest.mark.parametrize(("sigma", "epsilon"), [(0, 1), (math.nan, 1), (math.inf, 1), (1, -1), (1, math.nan)])
def test_delta_rejects_invalid_arguments(sigma, epsilon):
    with pytest.raises(InputError):
        compute_gaussian_delta(sigma, epsilon)
