import decimal
import math
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

from veilsum import InputError
from veilsum.accounting import PrivacyCost
from veilsum.accounting.budget import compute_max_pure_epsilon


def test_ten_tenths_fill_budget_exactly():
    spent = sum([PrivacyCost.from_amounts(0.1, 1e-8)] * 10, PrivacyCost())
    budget = PrivacyCost.from_amounts(1, 1e-7)
    assert spent == budget
    assert spent.fits_within(PrivacyCost.from_amounts(1.0, "1e-7"))
    assert not (spent + PrivacyCost.from_amounts(1e-6)).fits_within(budget)
    assert not (spent + PrivacyCost(delta=Decimal("1e-30"))).fits_within(budget)


def test_addition_ignores_caller_decimal_context():
    with decimal.localcontext(prec=2):
        total = PrivacyCost.from_amounts(1e12) + PrivacyCost.from_amounts(1e-6)
        assert total.epsilon == Decimal("1000000000000.000001")


@pytest.mark.parametrize("value", [np.float32(0.5), np.float64(0.5), "0.5", Decimal("0.50")])
def test_amount_is_parsed_from_its_string_form(value):
    assert PrivacyCost.from_amounts(value).epsilon == Decimal("0.5")


@pytest.mark.parametrize(
    "epsilon", [math.nan, math.inf, 0, -1, "sNaN", "x", None, True, [1], 1e-9, 1e13, "0." + "1" * 99]
)
def test_invalid_epsilon_is_rejected(epsilon):
    with pytest.raises(InputError, match="epsilon"):
        PrivacyCost.from_amounts(epsilon)


@pytest.mark.parametrize("delta", [math.nan, math.inf, -1e-9, 1, 2, None, 1e-99])
def test_invalid_delta_is_rejected(delta):
    with pytest.raises(InputError, match="delta"):
        PrivacyCost.from_amounts(1, delta)


def test_str_lists_nonzero_amounts():
    assert str(PrivacyCost.from_amounts("100.0", 1e-7)) == "ε = 100, δ = 1e-7"
    assert str(PrivacyCost.from_amounts(0.3).subtract(PrivacyCost.from_amounts(1))) == "ε = 0"
    assert str(PrivacyCost(delta=Decimal("1e-7"))) == "ε = 0, δ = 1e-7"
    assert str(PrivacyCost.from_amounts(None, 1e-7, rho=0.05)) == "ρ = 0.05, δ = 1e-7"


@pytest.mark.parametrize("rho", [Fraction(text) for text in ("1e-12", "1/3", "1/2", "1e18")], ids=str)
def test_max_pure_epsilon_is_largest_that_fits_rho(rho):
    epsilon = compute_max_pure_epsilon(rho)
    assert epsilon**2 / 2 <= rho < (epsilon + Fraction(1, 2**64)) ** 2 / 2
