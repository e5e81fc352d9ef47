"""Local randomizers for the mean of numbers in [−1, 1], and of vectors with an L2 norm of at most 1.

Each sends one byte for each reported coordinate, and is ε-DP by the argument in `randomizer`. Floating-point
arithmetic decides only which payloads are favored, never how many, so it can affect only accuracy.
"""

import functools
import math
from decimal import ROUND_FLOOR, Context, Decimal
from fractions import Fraction
from typing import ClassVar, Self

import msgspec
import numpy as np
from numpy.typing import NDArray
lazy from scipy import special

from veilsum.noise import csprng
from veilsum.plan import Float64Array, Int64Array
from veilsum.survey.randomizer import (
    MAX_EFFECTIVE_EPSILON,
    BoolArray,
    ByteArray,
    FrequencyMethod,
    compute_odds_ratio,
    compute_truth_probability,
    get_word_dtype,
    sample_bernoulli,
    sample_uniform_integers,
    sample_unit_floats,
    view_as_words,
)

# The byte values 0 and 1 encode a sign, and the others encode a grid point.
_SIGN_POINTS = 2
_GRID_POINTS = 254
_EPSILON_PER_COORDINATE = Decimal(
    "2.5"
)  # below this, splitting ε costs more than reporting fewer coordinates
_START_INDEX_DTYPE = get_word_dtype(16)

_PAIR_COUNTS = (8, 16, 32, 64, 128, 256)
_MIN_RELATIVE_GAIN = 0.99  # relative to the largest pair count; more candidates cost the device time
_QUANTIZATION_STDDEVS = 6  # the range of a signed byte, in standard deviations of a coordinate
_QUADRATURE_NODES = 200


class WindowMechanism(msgspec.Struct, frozen=True):
    """Reports one of `point_count` grid points, favoring a window of `window_size` consecutive ones."""

    point_count: int
    window_size: int
    epsilon: Decimal

    @property
    def truth_probability(self) -> Fraction:
        return compute_truth_probability(self.epsilon, Fraction(self.window_size, self.point_count))

    @property
    def point_spacing(self) -> float:
        """The difference between the unbiased estimates of adjacent points."""
        return 2 / float(self.truth_probability * (self.point_count - self.window_size))

    def sample_points(self, values: Float64Array) -> Float64Array:
        """Return the index of a randomized grid point for each of `values`."""
        max_start = self.point_count - self.window_size
        window_starts = np.floor((values + 1) / 2 * max_start + sample_unit_floats(values.size))
        window_starts = np.clip(window_starts, 0, max_start)
        window_points = window_starts + sample_uniform_integers(self.window_size, values.size)
        uniform_points = sample_uniform_integers(self.point_count, values.size)
        return np.where(sample_bernoulli(self.truth_probability, values.size), window_points, uniform_points)

    def compute_point_estimates(self) -> Float64Array:
        """Return the unbiased estimate that corresponds to each grid point."""
        return (np.arange(self.point_count) - (self.point_count - 1) / 2) * self.point_spacing

    def compute_variance_coefficients(self) -> tuple[float, float]:
        """Return a and b such that the variance of the estimate of x is at most a + b x²."""
        probability = float(self.truth_probability)
        if self.point_count == _SIGN_POINTS:
            return probability**-2, -1.0
        window_term = probability * (self.window_size**2 + 2)
        uniform_term = (1 - probability) * (self.point_count**2 - 1)
        return (window_term + uniform_term) / 12 * self.point_spacing**2, 1 / probability - 1


class HybridPiecewiseMechanism(msgspec.Struct, frozen=True):
    """The hybrid mechanism of Wang et al. 2019, on a grid.

    Independently of the answer, the device picks either a randomized sign (Duchi, Jordan and Wainwright 2018) or a
    grid point that favors a window around the answer, with the width found by Zhao et al. 2020. Of `dimension`
    coordinates it reports `reported_count` consecutive ones from a random start, and splits ε among them.
    """

    dimension: int
    reported_count: int
    sign_mechanism: WindowMechanism
    grid_mechanism: WindowMechanism
    sign_weight: int  # the probability of using `sign_mechanism`, times 256

    name: ClassVar[str] = "the hybrid piecewise mechanism"
    method: ClassVar[FrequencyMethod | None] = None

    @classmethod
    def from_epsilon(cls, dimension: int, epsilon: Decimal) -> Self:
        """Build the mechanism with the lowest worst-case variance."""
        reported_count = max(1, min(dimension, int(epsilon / _EPSILON_PER_COORDINATE)))
        coordinate_epsilon = Context(prec=30, rounding=ROUND_FLOOR).divide(epsilon, reported_count)
        coordinate_epsilon = min(coordinate_epsilon, MAX_EFFECTIVE_EPSILON)
        window_size = max(1, round(_GRID_POINTS / (1 + math.exp(coordinate_epsilon / 3))))
        sign_mechanism = WindowMechanism(_SIGN_POINTS, 1, coordinate_epsilon)
        grid_mechanism = WindowMechanism(_GRID_POINTS, window_size, coordinate_epsilon)

        # The sign's variance peaks at 0 and the grid's at ±1. This mixture has the same variance everywhere.
        max_sign_variance, _ = sign_mechanism.compute_variance_coefficients()
        constant, quadratic = grid_mechanism.compute_variance_coefficients()
        mixture_variance = (constant + quadratic * max_sign_variance) / (1 + quadratic)
        sign_weight = (
            256 if max_sign_variance <= mixture_variance else round(256 * quadratic / (1 + quadratic))
        )
        return cls(dimension, reported_count, sign_mechanism, grid_mechanism, sign_weight)

    @property
    def payload_size(self) -> int:
        if self._reports_all_coordinates:
            return self.reported_count
        return self.reported_count + _START_INDEX_DTYPE.itemsize

    @property
    def elements_per_report(self) -> int:
        return 8 * self.reported_count + self.dimension

    @property
    def rounded_parameters(self) -> tuple[int, ...]:
        return self.grid_mechanism.window_size, self.sign_weight

    @property
    def max_variance(self) -> float:
        """The worst-case variance of one reported coordinate."""
        sign_probability = self.sign_weight / 256
        sign_coefficients = np.array(self.sign_mechanism.compute_variance_coefficients())
        grid_coefficients = np.array(self.grid_mechanism.compute_variance_coefficients())
        constant, quadratic = (
            sign_probability * sign_coefficients + (1 - sign_probability) * grid_coefficients
        )
        return float(constant + max(quadratic, 0))

    def randomize(self, answers: Float64Array) -> ByteArray:
        if self._reports_all_coordinates:
            start_indices = np.zeros(len(answers), np.int64)
        else:
            start_indices = sample_uniform_integers(self.dimension, len(answers))
        values = np.take_along_axis(answers, self._get_coordinate_indices(start_indices), axis=1).ravel()
        uses_sign = sample_bernoulli(Fraction(self.sign_weight, 256), values.size)
        points = np.empty(values.size, np.uint8)
        points[uses_sign] = self.sign_mechanism.sample_points(values[uses_sign])
        points[~uses_sign] = _SIGN_POINTS + self.grid_mechanism.sample_points(values[~uses_sign])
        payloads = points.reshape(-1, self.reported_count)
        if self._reports_all_coordinates:
            return payloads
        return np.hstack([payloads, start_indices.astype(_START_INDEX_DTYPE)[:, None].view(np.uint8)])

    def is_valid(self, payloads: ByteArray) -> BoolArray:
        is_valid_point = np.repeat(
            [self.sign_weight > 0, self.sign_weight < 256], [_SIGN_POINTS, _GRID_POINTS]
        )
        has_valid_points = is_valid_point[payloads[:, : self.reported_count]].all(axis=1)
        is_valid_payload: BoolArray = has_valid_points & (
            self._decode_start_indices(payloads) < self.dimension
        )
        return is_valid_payload

    def sum_payloads(self, payloads: ByteArray) -> Float64Array:
        """Return two rows: the sum of the estimates of each coordinate, and their number."""
        estimate_by_point = np.concatenate(
            [self.sign_mechanism.compute_point_estimates(), self.grid_mechanism.compute_point_estimates()]
        )
        estimates = estimate_by_point[payloads[:, : self.reported_count]].ravel()
        coordinates = self._get_coordinate_indices(self._decode_start_indices(payloads)).ravel()
        totals = np.bincount(coordinates, weights=estimates, minlength=self.dimension)
        counts = np.bincount(coordinates, minlength=self.dimension)
        return np.array([totals, counts], np.float64)

    def estimate_from_sums(self, sums: Float64Array, report_count: int) -> tuple[Float64Array, Float64Array]:
        """The variance includes the sampling of coordinates, for a population variance of at most 1."""
        totals, counts = sums
        divisors = np.maximum(counts, 1)
        return totals / divisors, (self.max_variance + 1 - counts / report_count) / divisors

    @property
    def _reports_all_coordinates(self) -> bool:
        return self.reported_count == self.dimension

    def _decode_start_indices(self, payloads: ByteArray) -> Int64Array:
        if self._reports_all_coordinates:
            return np.zeros(len(payloads), np.int64)
        return view_as_words(payloads[:, self.reported_count :], _START_INDEX_DTYPE)[:, 0].astype(np.int64)

    def _get_coordinate_indices(self, start_indices: Int64Array) -> Int64Array:
        return (start_indices[:, None] + np.arange(self.reported_count)) % self.dimension


class PrivUnit(msgspec.Struct, frozen=True):
    """PrivUnit (Bhowmick et al. 2018) over finitely many random directions.

    PrivUnit has the lowest variance in a large family of randomizers (Asi, Feldman and Talwar 2022). It sends a random
    direction, favoring a spherical cap around the answer. In floating point, the cap's area would vary slightly with
    the answer. So here the device draws `pair_count` pairs of opposite candidate directions, independently of its
    answer, and then picks one, favoring the nearest `favored_count`. That choice is exactly ε-DP for any candidates.
    """

    dimension: int
    epsilon: Decimal
    pair_count: int
    favored_count: int

    name: ClassVar[str] = "PrivUnit on random candidates"
    method: ClassVar[FrequencyMethod | None] = None

    @classmethod
    def from_epsilon(cls, dimension: int, epsilon: Decimal) -> Self:
        """Build the mechanism with the fewest candidates whose gain is close to the highest."""
        excess_odds = float(compute_odds_ratio(epsilon) - 1)
        # For each pair count, the gain with 1, 2, … favored candidates.
        gains = {
            count: _compute_mean_cosines(dimension, count)
            / (1 + 2 * count / (excess_odds * np.arange(1, count + 1)))
            for count in _PAIR_COUNTS
        }
        min_gain = _MIN_RELATIVE_GAIN * gains[_PAIR_COUNTS[-1]].max()
        pair_count = next(count for count in _PAIR_COUNTS if gains[count].max() >= min_gain)
        return cls(dimension, epsilon, pair_count, int(gains[pair_count].argmax()) + 1)

    @property
    def payload_size(self) -> int:
        return self.dimension

    @property
    def elements_per_report(self) -> int:
        return self.pair_count * self.dimension

    @property
    def rounded_parameters(self) -> tuple[int, ...]:
        return self.pair_count, self.favored_count

    @property
    def truth_probability(self) -> Fraction:
        return compute_truth_probability(self.epsilon, Fraction(self.favored_count, 2 * self.pair_count))

    @property
    def gain(self) -> float:
        """The factor by which the expected reported direction is shorter than the answer."""
        mean_cosine = _compute_mean_cosines(self.dimension, self.pair_count)[self.favored_count - 1]
        return float(self.truth_probability) * float(mean_cosine)

    def randomize(self, answers: Float64Array) -> ByteArray:
        report_count = len(answers)
        report_indices = np.arange(report_count)
        random_words = np.frombuffer(
            csprng.draw_bytes(2 * report_count * self.elements_per_report), np.uint16
        )
        normal_draws = _get_normal_quantiles().take(random_words)
        candidates = normal_draws.reshape(report_count, self.pair_count, self.dimension)
        norms = np.sqrt(np.einsum("npd,npd->np", candidates, candidates))
        unit_answers = _round_to_unit_sphere(answers).astype(np.float32)
        cosines = np.einsum("npd,nd->np", candidates, unit_answers) / norms
        nearest_first = np.argsort(-np.hstack([cosines, -cosines]), axis=1)

        is_truthful = sample_bernoulli(self.truth_probability, report_count)
        ranks = csprng.draw_uniform_below(np.where(is_truthful, self.favored_count, 2 * self.pair_count))
        is_opposite, pair_indices = np.divmod(nearest_first[report_indices, ranks], self.pair_count)
        scales = (1 - 2 * is_opposite) / norms[report_indices, pair_indices]
        directions = candidates[report_indices, pair_indices] * scales[:, None]
        quantized = np.clip(np.rint(directions / self._quantization_step), -127, 127)
        payloads: ByteArray = quantized.astype(np.int8).view(np.uint8)
        return payloads

    def is_valid(self, payloads: ByteArray) -> BoolArray:
        max_rounding_error = self._quantization_step * math.sqrt(self.dimension) / 2
        norms = np.linalg.norm(self._decode_directions(payloads), axis=1)
        is_valid_payload: BoolArray = norms <= 1.001 + max_rounding_error
        return is_valid_payload

    def sum_payloads(self, payloads: ByteArray) -> Float64Array:
        """Return two rows: the sum of each coordinate, and the sum of its squares."""
        directions = self._decode_directions(payloads)
        return np.array([directions.sum(axis=0), np.square(directions).sum(axis=0)])

    def estimate_from_sums(self, sums: Float64Array, report_count: int) -> tuple[Float64Array, Float64Array]:
        """The variance is empirical, so it includes the variation between people."""
        totals, squared_totals = sums
        means = totals / report_count
        # One additional report of full length prevents an underestimate from few reports.
        mean_squares = (squared_totals + 1) / report_count
        return means / self.gain, (mean_squares - means**2) / (report_count * self.gain**2)

    @property
    def _quantization_step(self) -> float:
        return min(1, _QUANTIZATION_STDDEVS / math.sqrt(self.dimension)) / 127

    def _decode_directions(self, payloads: ByteArray) -> Float64Array:
        return payloads.view(np.int8) * self._quantization_step


def _round_to_unit_sphere(answers: Float64Array) -> Float64Array:
    """Return a unit vector parallel or opposite to each answer, whose expectation is that answer."""
    norms = np.linalg.norm(answers, axis=1)
    signs = np.where(2 * sample_unit_floats(len(answers)) - 1 < norms, 1.0, -1.0)
    unit_vectors: Float64Array = answers * (signs / np.maximum(norms, 1e-100))[:, None]
    return unit_vectors


@functools.cache
def _get_normal_quantiles() -> NDArray[np.float32]:
    """Return the table that maps a uniform 16-bit word to a standard normal sample."""
    return np.array(special.ndtri((np.arange(2**16) + 0.5) / 2**16), np.float32)


@functools.lru_cache(maxsize=64)
def _compute_mean_cosines(dimension: int, pair_count: int) -> Float64Array:
    """Return the mean cosine between an answer and its nearest 1, 2, …, `pair_count` candidates.

    A squared cosine is Beta(1/2, (dimension − 1)/2). The j-th largest cosine exceeds x if at least j of the pairs do,
    and its mean is the integral of that probability over x.
    """
    max_angle = min(math.pi / 2, 8 / math.sqrt(dimension))
    nodes, weights = special.roots_legendre(_QUADRATURE_NODES)
    angles = (nodes + 1) / 2 * max_angle
    pair_tails = special.betainc((dimension - 1) / 2, 0.5, np.cos(angles) ** 2)
    ranks = np.arange(1, pair_count + 1)
    rank_tails = special.betainc(ranks[:, None], pair_count - ranks[:, None] + 1, pair_tails)
    integrals = rank_tails @ (np.cos(angles) * weights)
    mean_cosines: Float64Array = np.cumsum(integrals * max_angle / 2) / ranks
    return mean_cosines
