"""Privacy costs and budgets, and the conversion from zero-concentrated DP (zCDP) to (ε, δ)-DP.

Amounts are exact decimals, so ten charges of 0.1 fit in a budget of 1.0. Under zCDP (Bun and Steinke 2016), costs
add as ρ, and the implied ε grows roughly as the square root of the total.
"""

import decimal
import functools
import math
import numbers
from decimal import Decimal
from fractions import Fraction
from typing import Self

import msgspec

from veilsum.errors import InputError

MIN_EPSILON = Decimal("1e-6")
MAX_EPSILON = Decimal("1e12")
MIN_RHO = Decimal("1e-12")
MAX_RHO = Decimal("1e18")
MIN_DELTA = Decimal("1e-30")
MAX_DIGITS = 40

# Precise enough for any sum of amounts within the limits. An inexact result raises instead of being rounded.
_EXACT_CONTEXT = decimal.Context(prec=200, traps=[decimal.Inexact, decimal.InvalidOperation])
_ROUND_UP_CONTEXT = decimal.Context(prec=12, rounding=decimal.ROUND_CEILING)
_ZERO = Decimal(0)

Amount = Decimal | float | str


class PrivacyCost(msgspec.Struct, frozen=True):
    """An amount of privacy loss: either (ε, δ), or ρ together with the δ of partition selection.

    In both forms, the costs of adaptively chosen releases add.

    Attributes:
        epsilon: The ε of (ε, δ)-DP.
        delta: The δ of (ε, δ)-DP.
        rho: The ρ of zCDP, or 0 if the budget is stated in ε.
    """

    epsilon: Decimal = _ZERO
    delta: Decimal = _ZERO
    rho: Decimal = _ZERO

    @classmethod
    def from_amounts(cls, epsilon: object, delta: object = 0, rho: object = None) -> Self:
        """Validate user-supplied amounts. A float is read as the decimal that it prints as.

        Raises:
            InputError: If an amount is out of range, or if not exactly one of `epsilon` and `rho` is given.
        """
        exact_delta = parse_decimal("delta", delta) or _ZERO
        if exact_delta and not MIN_DELTA <= exact_delta < 1:
            raise InputError(
                f"delta is {exact_delta}, but must be 0, or at least 1e-30 and less than 1. "
                "A typical value is 1e-7."
            )
        if (epsilon is None) == (rho is None):
            raise InputError("State epsilon or rho, but not both: it sets how much privacy budget to spend.")
        if rho is not None:
            exact_rho = parse_decimal("rho", rho)
            if not MIN_RHO <= exact_rho <= MAX_RHO:
                raise InputError(
                    f"rho is {exact_rho}, but must lie between 1e-12 and 1e18. A typical budget is 0.05."
                )
            return cls(delta=exact_delta, rho=exact_rho)
        exact_epsilon = parse_decimal("epsilon", epsilon)
        if not MIN_EPSILON <= exact_epsilon <= MAX_EPSILON:
            raise InputError(
                f"epsilon is {exact_epsilon}, but must lie between 1e-6 and 1e12. Typical values are 0.1 to 1."
            )
        return cls(epsilon=exact_epsilon, delta=exact_delta)

    @property
    def allows_gaussian(self) -> bool:
        """Whether this cost can pay for Gaussian noise."""
        return bool(self.delta or self.rho)

    @property
    def prefers_gaussian(self) -> bool:
        """Whether a planner must choose Gaussian noise where it has the choice."""
        return False

    @property
    def effective_epsilon(self) -> float:
        """ε, or the ε that ρ implies at δ = 1e-7. Use it to tune an analysis, never for accounting."""
        return float(self.epsilon or convert_rho_to_epsilon(self.rho, Decimal("1e-7")))

    def __add__(self, other: PrivacyCost) -> PrivacyCost:
        return PrivacyCost(
            epsilon=_EXACT_CONTEXT.add(self.epsilon, other.epsilon),
            delta=_EXACT_CONTEXT.add(self.delta, other.delta),
            rho=_EXACT_CONTEXT.add(self.rho, other.rho),
        )

    def subtract(self, other: PrivacyCost) -> PrivacyCost:
        """Return this cost minus `other`, with each amount clamped at zero."""
        return PrivacyCost(
            epsilon=max(_ZERO, _EXACT_CONTEXT.subtract(self.epsilon, other.epsilon)),
            delta=max(_ZERO, _EXACT_CONTEXT.subtract(self.delta, other.delta)),
            rho=max(_ZERO, _EXACT_CONTEXT.subtract(self.rho, other.rho)),
        )

    def multiply(self, factor: Decimal) -> PrivacyCost:
        """Return this cost with each amount multiplied by `factor`, exactly."""
        amounts = (self.epsilon, self.delta, self.rho)
        return PrivacyCost(*(_EXACT_CONTEXT.multiply(amount, factor) or _ZERO for amount in amounts))

    def scale_privacy_loss(self, factor: Decimal) -> Self:
        """Return this cost with its ε or ρ multiplied by `factor`, for a simulation. δ is unchanged."""
        return msgspec.structs.replace(self, epsilon=self.epsilon * factor, rho=self.rho * factor)

    def fits_within(self, budget: PrivacyCost) -> bool:
        """Return whether none of ε, δ and ρ exceeds its amount in `budget`."""
        return self.epsilon <= budget.epsilon and self.delta <= budget.delta and self.rho <= budget.rho

    def get_spendable(self) -> PrivacyCost:
        """Return the part of this budget that releases may spend.

        A ρ budget reserves half of its δ for the conversion to ε. Partition selection may spend the other half.
        """
        if not self.rho:
            return self
        return PrivacyCost(delta=_EXACT_CONTEXT.divide(self.delta, 2), rho=self.rho)

    def with_implied_epsilon(self, budget: PrivacyCost) -> PrivacyCost:
        """Return a ρ cost together with the (ε, δ) that it implies under `budget`. Other costs are unchanged."""
        if not self.rho or self.epsilon:
            return self
        conversion_delta = budget.get_spendable().delta
        return PrivacyCost(
            epsilon=convert_rho_to_epsilon(self.rho, conversion_delta),
            delta=_EXACT_CONTEXT.add(self.delta, conversion_delta),
            rho=self.rho,
        )

    def __str__(self) -> str:
        terms = []
        if self.rho:
            terms.append(f"ρ = {format_decimal(self.rho)}")
        if self.epsilon:
            terms.append(f"ε = {format_decimal(self.epsilon)}")
        if not terms:
            terms.append("ε = 0")
        if self.delta:
            terms.append(f"δ = {format_decimal(self.delta)}")
        return ", ".join(terms)


def parse_decimal(name: str, value: object) -> Decimal:
    """Return `value` as the decimal that it prints as.

    Raises:
        InputError: If `value` is not a finite number. The message refers to it as `name`.
    """
    error = InputError(f"{name} must be a finite number of at most {MAX_DIGITS} digits, not {value!r:.60}.")
    if isinstance(value, bool) or not isinstance(value, numbers.Real | Decimal | str):
        raise error
    try:
        number = Decimal(str(value))
    except decimal.InvalidOperation, ValueError:
        raise error from None
    if not number.is_finite() or len(number.as_tuple().digits) > MAX_DIGITS:
        raise error
    return number


def format_decimal(amount: Decimal) -> str:
    """Format `amount` without trailing zeros, in scientific notation below 1e-4: 0.5, 100, 1e-7."""
    normalized = _EXACT_CONTEXT.normalize(amount)
    return f"{normalized:e}" if 0 < normalized < Decimal("1e-4") else f"{normalized:f}"


def round_rho_up(rho: Fraction) -> Decimal:
    """Round `rho` up to 12 significant digits, which is exact for ε²/2 if ε has few digits."""
    return _ROUND_UP_CONTEXT.divide(Decimal(rho.numerator), Decimal(rho.denominator))


def compute_max_pure_epsilon(rho: Fraction) -> Fraction:
    """Return the largest multiple ε of 2^-64 with ε²/2 ≤ `rho`."""
    return Fraction(math.isqrt(math.floor(2 * rho * 2**128)), 2**64)


@functools.lru_cache(maxsize=256)
def convert_rho_to_epsilon(rho: Decimal, delta: Decimal) -> Decimal:
    """Return an ε for which `rho`-zCDP implies (ε, `delta`)-DP, rounded up to six significant digits.

    Every Rényi order α > 1 gives a valid ε (Canonne, Kamath and Steinke 2020), so a grid search over α suffices.
    """
    if not rho:
        return Decimal(0)
    float_rho = float(rho)
    log_inverse_delta = -math.log(delta)

    def compute_epsilon(order_minus_one: float) -> float:
        return (
            (1 + order_minus_one) * float_rho
            + (log_inverse_delta - math.log1p(order_minus_one)) / order_minus_one
            - math.log1p(1 / order_minus_one)
        )

    initial_guess = math.sqrt(log_inverse_delta / float_rho)
    epsilon = min(compute_epsilon(initial_guess * 2 ** (index / 32)) for index in range(-256, 33))
    context = decimal.Context(prec=6, rounding=decimal.ROUND_CEILING)
    return context.create_decimal_from_float(max(epsilon, 0.0) * (1 + 1e-12))
