"""Specifications of discrete Laplace and Gaussian noise, which can be drawn in shares. Scales are in grid steps."""

import math
from fractions import Fraction
from typing import ClassVar

import msgspec
import numpy as np

from veilsum.errors import InputError
from veilsum.noise import samplers
from veilsum.noise.samplers import Int64Array

# At this scale a sample exceeds 2^62, where a sum could overflow 64 bits, with probability e^-256.
MAX_SCALE = 2**54

# A discrete Gaussian is a randomized rounding of a continuous one whose variance is this much smaller (Peikert 2010).
ROUNDING_VARIANCE = 4
MIN_VARIANCE = 2**20


class Laplace(msgspec.Struct, frozen=True):
    """Discrete Laplace noise: P(z) ∝ exp(−|z|/scale) on the integers.

    Adding it to each element of an integer vector with L1 sensitivity Δ is (Δ/scale)-DP.
    """

    tag: ClassVar[str] = "laplace"

    scale: Fraction

    def __post_init__(self) -> None:
        _validate_scale("scale", self.scale, MAX_SCALE)

    def draw_samples(self, size: int, share_count: int = 1) -> Int64Array:
        """Return one share for each of `size` elements. Any `share_count` shares sum to the full noise."""
        _validate_counts(size, share_count)
        scale = Fraction(self.scale)
        if share_count == 1:
            return samplers.sample_laplace(scale, size)
        return samplers.sample_laplace_shares(scale, share_count, size)

    def get_share_variance(self, share_count: int = 1) -> float:
        """Return the variance of one of `share_count` shares."""
        _validate_counts(0, share_count)
        rate = 1 / max(float(self.scale), 1e-3)
        return 2 * math.exp(-rate) / math.expm1(-rate) ** 2 / share_count


class Gaussian(msgspec.Struct, frozen=True):
    """Discrete Gaussian noise that is as private, on an integer vector, as continuous noise of this variance.

    The equivalence holds up to a factor of 1 ± 3e-34 per sample, which `gaussian_sigma` accounts for
    (Peikert 2010; for sums of shares, Kairouz, Liu and Steinke 2021).
    """

    tag: ClassVar[str] = "gaussian"

    variance: Fraction

    def __post_init__(self) -> None:
        _validate_scale("variance", self.variance, MAX_SCALE**2)

    def draw_samples(self, size: int, share_count: int = 1) -> Int64Array:
        """Return one share for each of `size` elements. Any `share_count` shares sum to at least the full noise."""
        _validate_counts(size, share_count)
        return samplers.sample_gaussian(self.get_exact_share_variance(share_count), size)

    def get_share_variance(self, share_count: int = 1) -> float:
        """Return the variance of one of `share_count` shares."""
        _validate_counts(0, share_count)
        return float(self.get_exact_share_variance(share_count))

    def get_exact_share_variance(self, share_count: int = 1) -> Fraction:
        """Return the variance parameter of the discrete Gaussian that one of `share_count` shares follows."""
        return max((Fraction(self.variance) + ROUNDING_VARIANCE) / share_count, Fraction(MIN_VARIANCE))


Noise = Laplace | Gaussian


def _validate_scale(name: str, value: object, maximum: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Fraction | int) or value <= 0:
        raise InputError(f"The noise {name} must be a positive Fraction, not {value!r:.60}.")
    if value > maximum:
        raise InputError(
            "The noise scale would exceed 2^54 grid steps, which could overflow 64-bit sums. "
            "Use a larger epsilon, or release fewer values at once."
        )


def _validate_counts(size: int, share_count: int) -> None:
    are_integers = isinstance(size, int | np.integer) and isinstance(share_count, int | np.integer)
    if not are_integers or size < 0 or share_count < 1:
        raise InputError(
            f"Received size={size} and share_count={share_count}; expected integers with size ≥ 0 and share_count ≥ 1."
        )
