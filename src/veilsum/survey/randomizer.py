"""The interface of a local randomizer, and the exact sampling routines that the randomizers share.

Claim: every randomizer is ε-DP by itself, whatever other parties do. The true answer favors a fixed fraction f of
the possible payloads. With probability γ the device sends a uniformly random payload (the privacy blanket of Balle,
Bell, Gascón and Nissim 2019), and otherwise a uniformly random favored one. The likelihood ratio of a payload under
two answers is therefore at most 1 + (1 − γ)/(γ f), and γ is the rational number that makes this just under e^ε.

Assumption: the bytes from `csprng` are uniform. No floating-point number affects these probabilities.
"""

import decimal
from decimal import Decimal
from fractions import Fraction
from typing import Any, ClassVar, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from veilsum.noise import csprng
from veilsum.plan import Float64Array, Int64Array

# Beyond this ε no device would ever alter its answer, so a larger ε is applied as this one.
MAX_EFFECTIVE_EPSILON = Decimal(60)

type ByteArray = NDArray[np.uint8]  # unless stated otherwise, with one row for each report
type BoolArray = NDArray[np.bool_]

FrequencyMethod = Literal["response", "unary", "hadamard"]


class Randomizer(Protocol):
    """An ε-DP map from an encoded answer to a payload of `payload_size` bytes, with its unbiased estimator."""

    name: ClassVar[str]
    method: ClassVar[FrequencyMethod | None]  # the value of `method` in a survey file; None for a mean

    @property
    def payload_size(self) -> int:
        """The number of bytes in one payload."""

    @property
    def elements_per_report(self) -> int:
        """The approximate number of array elements needed to randomize or to sum one report."""

    @property
    def rounded_parameters(self) -> tuple[int, ...]:
        """The parameters that were chosen with floating-point arithmetic.

        They enter the survey's fingerprint, so two machines that disagree on one reject each other's reports.
        """

    def randomize(self, answers: NDArray[Any]) -> ByteArray:
        """Return a payload for each encoded answer."""

    def is_valid(self, payloads: ByteArray) -> BoolArray:
        """Return whether an honest device could have sent each payload."""

    def sum_payloads(self, payloads: ByteArray) -> NDArray[Any]:
        """Return the sufficient statistics of valid `payloads`. Those of separate batches can be added."""

    def estimate_from_sums(self, sums: NDArray[Any], report_count: int) -> tuple[Float64Array, Float64Array]:
        """Return unbiased estimates and their variances."""


def compute_odds_ratio(epsilon: Decimal) -> Fraction:
    """Return a rational number just under e^ε. `exp` is correctly rounded, so its predecessor is a lower bound."""
    context = decimal.Context(prec=30)
    return Fraction(context.next_minus(context.exp(min(epsilon, MAX_EFFECTIVE_EPSILON))))


def compute_truth_probability(epsilon: Decimal, favored_fraction: Fraction) -> Fraction:
    """Return 1 − γ: the probability of drawing from the favored payloads only."""
    odds = (compute_odds_ratio(epsilon) - 1) * favored_fraction
    return odds / (1 + odds)


def sample_bernoulli(probability: Fraction, size: int) -> BoolArray:
    """Return `size` independent Booleans, each true with exactly `probability`."""
    packed = sample_packed_bernoulli(probability, byte_count=(size + 7) // 8)
    return np.unpackbits(packed, count=size).view(np.bool_)


def sample_packed_bernoulli(probability: Fraction, byte_count: int) -> ByteArray:
    """Return `byte_count` bytes of independent bits, each set with exactly `probability`.

    Each sample draws fair bits until one is set. If that takes i draws, the sample is the i-th binary digit of
    `probability`.
    """
    if probability == 1:
        return np.full(byte_count, 255, np.uint8)
    leading_digits, remainder = divmod(256 * probability, 1)
    samples = np.zeros(byte_count, np.uint8)
    undecided = np.full(byte_count, 255, np.uint8)
    random_bits = np.frombuffer(csprng.draw_bytes(8 * byte_count), np.uint8).reshape(8, byte_count)
    for digit_index, draws in enumerate(random_bits):
        decided = undecided & draws
        undecided ^= decided
        if (leading_digits << digit_index) & 128:
            samples |= decided
    if remainder:
        indices = np.flatnonzero(undecided != 0)
        if indices.size:
            samples[indices] |= undecided[indices] & sample_packed_bernoulli(remainder, indices.size)
    return samples


def sample_uniform_integers(bound: int, size: int) -> Int64Array:
    """Return `size` independent integers that are uniform on [0, `bound`)."""
    return csprng.draw_uniform_below(np.full(size, bound, np.int64))


def sample_unit_floats(size: int) -> Float64Array:
    """Return `size` uniform floats in (0, 1), for the randomized rounding of answers. Privacy never rests on them."""
    return (csprng.draw_uint32(size) + 0.5) / 2**32


def get_word_dtype(bit_count: int) -> np.dtype[Any]:
    """Return the smallest little-endian unsigned integer type that holds `bit_count` bits, up to 32."""
    if bit_count <= 8:
        return np.dtype("<u1")
    return np.dtype("<u2" if bit_count <= 16 else "<u4")


def view_as_words(payloads: ByteArray, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return the rows of `payloads` as integers of type `dtype`."""
    return np.ascontiguousarray(payloads).view(dtype)
