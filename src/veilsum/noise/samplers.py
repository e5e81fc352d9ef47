"""Exact samplers for the discrete Laplace and discrete Gaussian distributions, and for shares of Laplace noise.

Claim: the samples have exactly the stated distribution. Assumption: `approximate_exp` is accurate to FLOAT_MARGIN / 2.
docs/noise.md gives the argument.

**Rejection sampling.** A magnitude m ≥ 0 is drawn with P(m) ∝ f(m) = exp(−m^power/divisor). The envelope consists of
tiles of equal area that cover the region under f, stacked in columns that are 2^low_bits integers wide. A proposal
selects a tile and then a point (m, U) in it, and is accepted if U < f(m). An accepted point is uniform under f, so m
has the target distribution. Most tiles lie entirely under f and need no U.

**The acceptance test** decides U < exp(−x). U is a real number, uniform from prefix/denominator to
(prefix + 1)/denominator, whose remaining digits have not been drawn. Floats decide the comparison when neither those
digits nor rounding error could change it. Otherwise exact arithmetic decides it, drawing digits until it is certain.
"""

import decimal
import functools
import math
from collections.abc import Callable
from fractions import Fraction

import msgspec
import numpy as np
from numpy.typing import NDArray

from veilsum.noise import csprng

# Since x e^-x < 1, a few roundings in x change exp(−x) by a few times 2^-53. This margin therefore allows NumPy's
# `exp` an error of 60,000 ulps.
FLOAT_MARGIN = 2.0**-36

TILE_COUNT = 2**16
COLUMN_COUNT = 2**11
TAIL_TILE = TILE_COUNT - 1  # the tile that covers everything beyond the last column
_TAIL_EXPONENT = 32  # the columns extend until f is below e^-32
# The top 16 bits of a 64-bit word select the tile. The other 48 are the low bits of m, enough for a scale of 2^54.
_MAX_LOW_BITS = 48
# A 32-bit word holds the tile, the sign and this many low bits.
MAX_PACKED_LOW_BITS = 15

CHUNK_SIZE = 2**15  # samples per pass, so that the working arrays stay in the processor's cache
_SHARE_CHUNK_SIZE = 2**12  # smaller, because sampling a share keeps one array per cycle

# Until glibc has freed a larger block once, it returns each chunk's memory to the kernel and faults it in again, which
# doubles the time of a process's first large sample. These pages are never touched.
np.empty(2**23, np.uint8)

type Int64Array = NDArray[np.int64]


class TargetDensity(msgspec.Struct, frozen=True):
    """The unnormalized density f(m) = exp(−m^power/divisor) on the integers m ≥ 0."""

    power: int
    divisor: Fraction

    def compute_exponent(self, magnitude: int) -> Fraction:
        """Return −ln f(`magnitude`) exactly."""
        return Fraction(magnitude**self.power) / self.divisor

    def approximate_exponents(self, magnitudes: Int64Array) -> NDArray[np.float64]:
        """Return −ln f(`magnitudes`) in floats."""
        # With a divisor below 0.01, f(m) is far smaller than FLOAT_MARGIN for every m > 0.
        return magnitudes.astype(np.float64) ** self.power / max(float(self.divisor), 0.01)


class Envelope(msgspec.Struct, frozen=True):
    """The tiles that cover a density.

    Tile i spans the m with m >> low_bits == columns[i]. A tile at level l spans U from l/row_count to
    (l + 1)/row_count.
    """

    density: TargetDensity
    low_bits: int
    row_count: int
    columns: NDArray[np.uint16]
    inner_count: int  # the first `inner_count` tiles lie entirely under the density
    edge_levels: Int64Array  # the levels of the remaining tiles


def sample_geometric(scale: Fraction, size: int) -> Int64Array:
    """Return `size` samples with P(g) ∝ exp(−g/`scale`) for g ≥ 0."""
    envelope = build_envelope(TargetDensity(1, scale))
    return _collect_samples(
        lambda count: propose_magnitudes(envelope, _get_proposal_count(count)), size, CHUNK_SIZE
    )


def sample_laplace(scale: Fraction, size: int) -> Int64Array:
    """Return `size` samples with P(z) ∝ exp(−|z|/`scale`)."""
    return _sample_symmetric(TargetDensity(1, scale), size)


def sample_gaussian(variance: Fraction, size: int) -> Int64Array:
    """Return `size` samples with P(z) ∝ exp(−z²/(2 `variance`))."""
    return _sample_symmetric(TargetDensity(2, 2 * variance), size)


def sample_laplace_shares(scale: Fraction, share_count: int, size: int) -> Int64Array:
    """Return `size` differences of two negative binomials NB(1/`share_count`).

    The sum of any `share_count` such shares is discrete Laplace noise with the given `scale`.
    """
    samples = _collect_samples(
        lambda count: _sample_negative_binomial(scale, share_count, count), 2 * size, _SHARE_CHUNK_SIZE
    )
    return samples[:size] - samples[size:]


def approximate_exp(exponents: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return exp(−`exponents`) to within FLOAT_MARGIN / 2, without underflow."""
    return np.exp(-np.minimum(exponents, 100.0))


def is_below_exp(
    float_exponents: NDArray[np.float64],
    get_exact_exponent: Callable[[int], Fraction],
    prefixes: Int64Array,
    denominator: int,
) -> NDArray[np.bool_]:
    """Decide U < exp(−x) exactly for each of `prefixes`.

    `get_exact_exponent(i)` is the i-th x ≥ 0, and `float_exponents[i]` is its floating-point approximation.
    """
    differences = approximate_exp(float_exponents) - prefixes / denominator
    is_below = differences > 0
    is_uncertain = np.abs(differences) <= FLOAT_MARGIN + 1 / denominator
    for index in is_uncertain.nonzero()[0]:
        is_below[index] = is_below_exp_exact(
            get_exact_exponent(int(index)), int(prefixes[index]), denominator
        )
    return is_below


def is_below_exp_exact(exponent: Fraction, prefix: int, denominator: int) -> bool:
    """Decide U < exp(−`exponent`), that is `exponent` < −ln U, drawing as many digits of U as necessary."""
    while True:
        prefix = prefix << 32 | int.from_bytes(csprng.draw_bytes(4))
        denominator <<= 32
        if prefix:
            low, high = _bound_negative_log(prefix, denominator)
            if not low <= exponent <= high:
                return exponent < low


@functools.lru_cache(maxsize=64)
def build_envelope(density: TargetDensity) -> Envelope:
    """Cover `density` with TILE_COUNT tiles."""
    low_bits = _choose_low_bits(density)
    heights = approximate_exp(density.approximate_exponents(np.arange(COLUMN_COUNT + 1) << low_bits))
    # Rounding up adds at most one tile to each column, so the total stays within TILE_COUNT.
    row_count = int((TAIL_TILE - COLUMN_COUNT - 1) / heights[:-1].sum())
    inner_counts = np.maximum(row_count * (heights[1:] - FLOAT_MARGIN), 0).astype(np.int64)
    edge_counts = np.ceil(row_count * (heights[:-1] + FLOAT_MARGIN)).astype(np.int64) - inner_counts
    # Unused tiles go above the density in the first column, where every proposal is rejected.
    edge_counts[0] += TAIL_TILE - inner_counts.sum() - edge_counts.sum()

    column_indices = np.arange(COLUMN_COUNT, dtype=np.uint16)
    columns = np.concatenate(
        [column_indices.repeat(inner_counts), column_indices.repeat(edge_counts), [np.uint16(COLUMN_COUNT)]]
    )
    level_offsets = inner_counts + edge_counts - edge_counts.cumsum()
    edge_levels = np.arange(edge_counts.sum()) + level_offsets.repeat(edge_counts)
    return Envelope(density, low_bits, row_count, columns, int(inner_counts.sum()), np.append(edge_levels, 0))


def propose_magnitudes(envelope: Envelope, proposal_count: int) -> Int64Array:
    """Make `proposal_count` proposals and return the accepted magnitudes. Over 90% are accepted."""
    words = csprng.draw_uint64(proposal_count)
    tiles = (words >> 48).view(np.int64)
    magnitudes = envelope.columns.take(tiles).astype(np.int64)
    magnitudes <<= envelope.low_bits
    magnitudes |= words.view(np.int64) & ((1 << envelope.low_bits) - 1)
    is_accepted = tiles < envelope.inner_count
    edge_indices = (~is_accepted).nonzero()[0]
    if not edge_indices.size:
        return magnitudes
    is_accepted[edge_indices], magnitudes[edge_indices] = _test_edge_proposals(
        envelope, tiles[edge_indices], magnitudes[edge_indices]
    )
    return magnitudes[is_accepted]


def propose_signed(envelope: Envelope, proposal_count: int) -> tuple[Int64Array, Int64Array]:
    """Return `proposal_count` proposals with uniform signs, and the indices of the rejected ones.

    Negative zero is rejected, because zero would otherwise be twice as likely as it should be. This requires
    `low_bits` ≤ MAX_PACKED_LOW_BITS, and is faster than `propose_magnitudes` for large sizes, such as the gradient of a
    neural network.
    """
    proposals = np.empty(proposal_count, np.int64)
    index_chunks = []
    word_chunks = []
    for start in range(0, proposal_count, CHUNK_SIZE):
        words = csprng.draw_uint32(min(proposal_count - start, CHUNK_SIZE))
        chunk = np.left_shift(envelope.columns.take(words >> 16), envelope.low_bits, dtype=np.int32)
        chunk |= words.view(np.int32) & ((1 << envelope.low_bits) - 1)
        undecided = ((words >= envelope.inner_count << 16) | (chunk == 0)).nonzero()[0]
        index_chunks.append(start + undecided)
        word_chunks.append(words[undecided])
        chunk *= _extract_signs(words)
        proposals[start : start + CHUNK_SIZE] = chunk

    undecided_indices = np.concatenate(index_chunks)
    undecided_words = np.concatenate(word_chunks)
    tiles = (undecided_words >> 16).astype(np.int64)
    magnitudes = np.abs(proposals[undecided_indices])
    signs = _extract_signs(undecided_words)
    is_accepted = tiles < envelope.inner_count
    is_edge = ~is_accepted
    is_accepted[is_edge], magnitudes[is_edge] = _test_edge_proposals(
        envelope, tiles[is_edge], magnitudes[is_edge]
    )
    proposals[undecided_indices] = magnitudes * signs
    is_negative_zero = (magnitudes == 0) & (signs < 0)
    return proposals, undecided_indices[~is_accepted | is_negative_zero]


def _sample_negative_binomial(scale: Fraction, share_count: int, size: int) -> Int64Array:
    """Sample NB(1/`share_count`) by thinning the cycles of a uniform permutation of a geometric number of items.

    The numbers of cycles of each length k are independent Poisson(q^k/k), with q = exp(−1/scale). Keeping each cycle
    with probability 1/share_count makes them Poisson(q^k/(k share_count)), and their total length is then
    NB(1/share_count). Removing the cycle through any one of n items leaves a uniform number from 0 to n − 1 of items.
    """
    remaining_counts = [sample_geometric(scale, size)]
    while np.count_nonzero(remaining_counts[-1]):
        remaining_counts.append(csprng.draw_uniform_below(np.maximum(remaining_counts[-1], 1)))
    remaining = np.array(remaining_counts)
    cycle_lengths = remaining[:-1] - remaining[1:]
    is_selected = csprng.draw_uniform_below(np.full(cycle_lengths.shape, share_count, np.int64)) == 0
    cycle_lengths *= is_selected
    samples: Int64Array = cycle_lengths.sum(axis=0)
    return samples


def _sample_symmetric(density: TargetDensity, size: int) -> Int64Array:
    envelope = build_envelope(density)
    if size >= CHUNK_SIZE and 0 < envelope.low_bits <= MAX_PACKED_LOW_BITS:
        return _sample_symmetric_packed(density, size)
    return _collect_samples(
        lambda count: _assign_signs(propose_magnitudes(envelope, _get_proposal_count(count))),
        size,
        CHUNK_SIZE,
    )


def _sample_symmetric_packed(density: TargetDensity, size: int) -> Int64Array:
    """Make one proposal per element. Replace each rejected one by an accepted surplus proposal, or by a new sample."""
    samples, rejected_indices = propose_signed(build_envelope(density), _get_proposal_count(size))
    missing_indices, rejected_surplus = np.split(rejected_indices, [np.searchsorted(rejected_indices, size)])
    replacements = np.delete(samples[size:], rejected_surplus - size)[: missing_indices.size]
    new_samples = _sample_symmetric(density, missing_indices.size - replacements.size)
    samples[missing_indices] = np.concatenate([replacements, new_samples])
    return samples[:size]


def _assign_signs(magnitudes: Int64Array) -> Int64Array:
    """Apply uniform signs in place. Drop negative zero, or zero would be twice as likely as it should be."""
    is_negative = csprng.draw_bits(magnitudes.size).view(np.int8)
    magnitudes *= 1 - 2 * is_negative
    if np.count_nonzero(magnitudes) == magnitudes.size:
        return magnitudes
    return magnitudes[(magnitudes != 0) | (is_negative == 0)]


def _collect_samples(propose: Callable[[int], Int64Array], size: int, chunk_size: int) -> Int64Array:
    """Return the first `size` accepted samples. They are independent, so discarding the surplus adds no bias."""
    samples = np.empty(size, np.int64)
    filled_count = 0
    while filled_count < size:
        missing_count = size - filled_count
        accepted = propose(min(missing_count, chunk_size))[:missing_count]
        samples[filled_count : filled_count + accepted.size] = accepted
        filled_count += accepted.size
    return samples


def _get_proposal_count(size: int) -> int:
    """Return enough proposals that one pass nearly always yields `size` samples."""
    return size + size // 16 + 2


def _choose_low_bits(density: TargetDensity) -> int:
    """Return the smallest log₂ of the column width at which the columns reach f < exp(−_TAIL_EXPONENT)."""
    min_power = math.ceil(_TAIL_EXPONENT * density.divisor)
    return next(
        bits for bits in range(_MAX_LOW_BITS + 1) if (COLUMN_COUNT << bits) ** density.power >= min_power
    )


def _extract_signs(words: NDArray[np.uint32]) -> NDArray[np.int32]:
    """Return −1 where bit 15 is set, and 1 elsewhere."""
    return (words << 16).view(np.int32) >> 31 | 1


def _test_edge_proposals(
    envelope: Envelope, tiles: Int64Array, magnitudes: Int64Array
) -> tuple[NDArray[np.bool_], Int64Array]:
    """Return whether each proposal in a tile that may cross the density is accepted, and its magnitude."""
    is_accepted = _is_under_density(envelope, magnitudes, envelope.edge_levels[tiles - envelope.inner_count])
    for index in (tiles == TAIL_TILE).nonzero()[0]:
        is_accepted[index], magnitudes[index] = propose_tail(envelope)
    return is_accepted, magnitudes


def _is_under_density(envelope: Envelope, magnitudes: Int64Array, levels: Int64Array) -> NDArray[np.bool_]:
    density = envelope.density
    return is_below_exp(
        density.approximate_exponents(magnitudes),
        lambda index: density.compute_exponent(int(magnitudes[index])),
        prefixes=levels << 32 | csprng.draw_uint32(magnitudes.size),
        denominator=envelope.row_count << 32,
    )


def propose_tail(envelope: Envelope, zero_bits: int = 0) -> tuple[bool, int]:
    """Make one proposal in the tail tile, and return whether it is accepted and its magnitude.

    The tile is divided into strips k = 1, 2, …, each as wide as all the columns together. Strip k has height
    2^-k/(row_count × COLUMN_COUNT) ≥ 2^(−k − 27), and f is below e^(−32k) there, so the strips cover f.
    `zero_bits` is the number of leading bits of U within its strip that the caller has already drawn as zero.
    """
    strip_width = COLUMN_COUNT << envelope.low_bits
    strip_index = 1
    while csprng.draw_bits(1)[0]:
        strip_index += 1
    magnitude = strip_index * strip_width + int(csprng.draw_uint64(1)[0]) % strip_width
    denominator = envelope.row_count * COLUMN_COUNT << strip_index + zero_bits
    is_accepted = is_below_exp_exact(envelope.density.compute_exponent(magnitude), 0, denominator)
    return is_accepted, magnitude if is_accepted else 0


def _bound_negative_log(prefix: int, denominator: int) -> tuple[Fraction, Fraction]:
    """Return an interval that contains −ln U."""
    bit_count = max(prefix, denominator).bit_length()
    # `decimal` rounds both operations correctly, here to a relative error below 2^-bit_count, and |ln U| < bit_count.
    context = decimal.Context(prec=bit_count // 3 + 2, rounding=decimal.ROUND_HALF_EVEN, traps=[])
    negative_log = -Fraction(context.ln(context.divide(prefix, denominator)))
    error = Fraction(bit_count + 1, 1 << bit_count)
    return negative_log - error - Fraction(1, prefix), negative_log + error
