"""Frequency oracles: three local randomizers for an answer that is one of `value_count` values.

Each is ε-DP by the argument in `randomizer`. A payload *supports* its sender's value with probability p, and each
other value with probability q.
"""

from decimal import Decimal
from fractions import Fraction
from typing import Any, ClassVar, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from veilsum.noise import csprng
from veilsum.plan import Float64Array, Int64Array
from veilsum.survey.randomizer import (
    BoolArray,
    ByteArray,
    FrequencyMethod,
    compute_odds_ratio,
    compute_truth_probability,
    get_word_dtype,
    sample_bernoulli,
    sample_packed_bernoulli,
    sample_uniform_integers,
    view_as_words,
)

MAX_HADAMARD_ROWS = 10  # summing a Hadamard payload takes 2^row_count steps

_MIN_REPORTS_FOR_BYTE_HISTOGRAMS = 2048
_BITS_BY_BYTE = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).astype(np.float64)


class FrequencyOracle(msgspec.Struct, frozen=True):
    """The estimator that the frequency oracles share. Each subclass completes the `Randomizer` interface."""

    value_count: int
    epsilon: Decimal

    @property
    def support_probabilities(self) -> tuple[Fraction, Fraction]:
        """The probabilities p and q."""
        raise NotImplementedError

    @property
    def count_per_support(self) -> float:
        """The amount that one supporting payload adds to an estimated count."""
        p, q = self.support_probabilities
        return float(1 / (p - q))

    @property
    def rounded_parameters(self) -> tuple[int, ...]:
        return ()

    def compute_variance(self, report_count: float, true_counts: Float64Array) -> Float64Array:
        """Return the variance of the estimate of each of `true_counts`."""
        p, q = self.support_probabilities
        support_variance = (report_count - true_counts) * float(q * (1 - q)) + true_counts * float(
            p * (1 - p)
        )
        return support_variance * self.count_per_support**2

    def estimate_from_sums(self, sums: NDArray[Any], report_count: int) -> tuple[Float64Array, Float64Array]:
        _, q = self.support_probabilities
        counts = (self._count_support(sums, report_count) - report_count * float(q)) * self.count_per_support
        return counts, self.compute_variance(report_count, np.clip(counts, 0, report_count))

    def _count_support(self, sums: NDArray[Any], report_count: int) -> NDArray[Any]:
        """Return the number of payloads that support each value."""
        return sums


class RandomizedResponse(FrequencyOracle, frozen=True):
    """Randomized response (Warner 1965; Kairouz, Oh and Viswanath 2014): the true value, or a uniform one."""

    name: ClassVar[str] = "randomised response"
    method: ClassVar[FrequencyMethod | None] = "response"

    @property
    def payload_size(self) -> int:
        return self._word_dtype.itemsize

    @property
    def elements_per_report(self) -> int:
        return 8

    @property
    def support_probabilities(self) -> tuple[Fraction, Fraction]:
        odds_ratio = compute_odds_ratio(self.epsilon)
        total_weight = odds_ratio + self.value_count - 1
        return odds_ratio / total_weight, 1 / total_weight

    def randomize(self, answers: Int64Array) -> ByteArray:
        truth_probability = compute_truth_probability(self.epsilon, Fraction(1, self.value_count))
        is_truthful = sample_bernoulli(truth_probability, answers.size)
        responses = np.where(is_truthful, answers, sample_uniform_integers(self.value_count, answers.size))
        return responses.astype(self._word_dtype)[:, None].view(np.uint8)

    def decode_payloads(self, payloads: ByteArray) -> NDArray[Any]:
        """Return the index of the value that each payload reports."""
        return view_as_words(payloads, self._word_dtype)[:, 0]

    def is_valid(self, payloads: ByteArray) -> BoolArray:
        return self.decode_payloads(payloads) < self.value_count

    def sum_payloads(self, payloads: ByteArray) -> Int64Array:
        return np.bincount(self.decode_payloads(payloads), minlength=self.value_count)

    @property
    def _word_dtype(self) -> np.dtype[Any]:
        # The all-ones word is never a value, so the shuffler can use it to mark a withheld report.
        return get_word_dtype(self.value_count.bit_length())


class UnaryEncoding(FrequencyOracle, frozen=True):
    """Optimized unary encoding (Wang, Blocki, Li and Jha 2017): one bit for each value, with p = 1/2."""

    name: ClassVar[str] = "optimised unary encoding"
    method: ClassVar[FrequencyMethod | None] = "unary"

    @property
    def payload_size(self) -> int:
        return (self.value_count + 7) // 8

    @property
    def elements_per_report(self) -> int:
        return 2 * self.payload_size

    @property
    def support_probabilities(self) -> tuple[Fraction, Fraction]:
        return Fraction(1, 2), 1 / (compute_odds_ratio(self.epsilon) + 1)

    def randomize(self, answers: Int64Array) -> ByteArray:
        _, q = self.support_probabilities
        packed_bits = sample_packed_bernoulli(q, answers.size * self.payload_size)
        # XOR with a fair bit makes the true value's bit fair.
        fair_bits = csprng.draw_bits(answers.size) << (7 - (answers.astype(np.uint8) & 7))
        byte_indices = np.arange(0, packed_bits.size, self.payload_size) + (answers >> 3)
        packed_bits[byte_indices] ^= fair_bits
        payloads = packed_bits.reshape(-1, self.payload_size)
        if self._padding_mask:
            payloads[:, -1] &= 255 - self._padding_mask
        return payloads

    def is_valid(self, payloads: ByteArray) -> BoolArray:
        return (payloads[:, -1] & self._padding_mask) < 1

    def sum_payloads(self, payloads: ByteArray) -> Float64Array:
        if len(payloads) < _MIN_REPORTS_FOR_BYTE_HISTOGRAMS:
            bits = np.unpackbits(payloads, axis=1, count=self.value_count)
            bit_counts: Float64Array = bits.sum(axis=0, dtype=np.uint16).astype(np.float64)
            return bit_counts
        byte_histograms = np.array([np.bincount(column, minlength=256) for column in payloads.T])
        return (byte_histograms @ _BITS_BY_BYTE).ravel()[: self.value_count]

    @property
    def _padding_mask(self) -> int:
        """The unused bits of a payload's last byte."""
        return (1 << (-self.value_count % 8)) - 1


class HadamardResponse(FrequencyOracle, frozen=True):
    """Hadamard response: random rows of the Hadamard matrix, with their signs in the true value's column.

    The signs are randomized jointly, as one of 2^row_count values. This is optimized local hashing (Wang, Blocki, Li
    and Jha 2017) with a linear hash, so one fast Walsh-Hadamard transform counts every value (Acharya, Sun and Zhang
    2019). Each word of a payload is a row index, with its sign in the next higher bit.
    """

    row_count: int

    name: ClassVar[str] = "Hadamard response"
    method: ClassVar[FrequencyMethod | None] = "hadamard"

    @classmethod
    def from_epsilon(cls, value_count: int, epsilon: Decimal) -> Self:
        """Build the oracle with the lowest variance, for which 2^row_count is near e^ε + 1."""
        odds_ratio = compute_odds_ratio(epsilon)
        row_count = min(
            range(1, MAX_HADAMARD_ROWS + 1),
            key=lambda count: (odds_ratio - 1 + 2**count) ** 2 / (2**count - 1),
        )
        return cls(value_count, epsilon, row_count)

    @property
    def payload_size(self) -> int:
        return self.row_count * self._word_dtype.itemsize

    @property
    def elements_per_report(self) -> int:
        return 8

    @property
    def support_probabilities(self) -> tuple[Fraction, Fraction]:
        odds_ratio = compute_odds_ratio(self.epsilon)
        return odds_ratio / (odds_ratio + 2**self.row_count - 1), Fraction(1, 2**self.row_count)

    def randomize(self, answers: Int64Array) -> ByteArray:
        sign_bit = self._matrix_size
        dtype = self._word_dtype
        words = np.frombuffer(csprng.draw_bytes(answers.size * self.payload_size), dtype) & (2 * sign_bit - 1)
        truth_probability = compute_truth_probability(self.epsilon, Fraction(1, 2**self.row_count))
        is_truthful = sample_bernoulli(truth_probability, answers.size)
        # A sign is correct if the word has even parity on the bits of the value and the sign bit. The mask is zero
        # for a payload that stays uniformly random.
        parity_masks = ((answers.astype(dtype) | sign_bit) * is_truthful).repeat(self.row_count)
        words ^= (np.bitwise_count(words & parity_masks) & 1).astype(dtype) * sign_bit
        payloads: ByteArray = words.astype(dtype, copy=False).view(np.uint8).reshape(-1, self.payload_size)
        return payloads

    def is_valid(self, payloads: ByteArray) -> BoolArray:
        max_words: NDArray[Any] = view_as_words(payloads, self._word_dtype).T.copy().max(axis=0)
        return max_words <= 2 * self._matrix_size - 1

    def sum_payloads(self, payloads: ByteArray) -> Int64Array:
        """Return, for each matrix row, the signed count of the non-empty subsets of a payload whose product it is."""
        word_columns = view_as_words(payloads, self._word_dtype).T.astype(np.int64, order="C")
        products = np.zeros(len(payloads), np.int64)
        signed_row_counts = np.zeros(2 * self._matrix_size, np.int64)
        # In Gray code order, each subset differs from the previous one in one word.
        for subset_index in range(1, 2**self.row_count):
            changed_word = (subset_index & -subset_index).bit_length() - 1
            products ^= word_columns[changed_word]
            np.add.at(signed_row_counts, products, 1)
        return signed_row_counts[: self._matrix_size] - signed_row_counts[self._matrix_size :]

    def _count_support(self, sums: NDArray[Any], report_count: int) -> NDArray[Any]:
        """Apply the fast Walsh-Hadamard transform to `sums`.

        Over all subsets of a payload's rows, the signs add up to 2^row_count if all match a value, and otherwise
        to 0. The empty subset contributes `report_count`.
        """
        transformed = sums
        for level in range(self._matrix_size.bit_length() - 1):
            lower, upper = np.moveaxis(transformed.reshape(-1, 2, 1 << level), 1, 0)
            transformed = np.stack([lower + upper, lower - upper], axis=1).ravel()
        support_counts: Int64Array = (report_count + transformed[: self.value_count]) >> self.row_count
        return support_counts

    @property
    def _matrix_size(self) -> int:
        return 1 << (self.value_count - 1).bit_length()

    @property
    def _word_dtype(self) -> np.dtype[Any]:
        return get_word_dtype(self._matrix_size.bit_length())
