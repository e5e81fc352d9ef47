"""The envelope is checked tile by tile, because no feasible sample size would reveal one misplaced tile."""

from fractions import Fraction

import mpmath
import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.noise.oracles import matches_distribution, passes_chi_square, to_mpf
from veilsum.noise import MAX_SCALE, csprng, samplers
from veilsum.noise.samplers import COLUMN_COUNT, TAIL_TILE, TILE_COUNT, TargetDensity, build_envelope

DENSITIES = [
    *(
        TargetDensity(1, Fraction(scale))
        for scale in ["1e-12", "0.02", "0.7", 64, "64.001", "1e9", MAX_SCALE]
    ),
    *(
        TargetDensity(2, 2 * Fraction(variance))
        for variance in [1, 2**20, 2**20 + 4, "3e27", MAX_SCALE**2 + 4]
    ),
]
DENOMINATOR = 1000 << 32
HEIGHT_BITS = 0x9E3779B9  # the mocked leading 32 bits of a proposal's height within its tile


def format_density(density):
    return f"{density.power}-{float(density.divisor):g}"


def evaluate_density(density, magnitude):
    return mpmath.exp(-to_mpf(density.compute_exponent(int(magnitude))))


def get_tile_levels(envelope):
    """Return the level of every tile except the tail. The inner tiles of a column fill it from the bottom."""
    inner_columns = envelope.columns[: envelope.inner_count]
    inner_levels = np.arange(inner_columns.size) - np.searchsorted(inner_columns, inner_columns)
    return np.concatenate([inner_levels, envelope.edge_levels[:-1]])


def compute_expected_proposals(envelope, tiles, low_words):
    """Return each proposal's magnitude, and whether it lies under the density at the height HEIGHT_BITS."""
    magnitudes = (
        envelope.columns[tiles].astype(np.int64) << envelope.low_bits | low_words % 2**envelope.low_bits
    )
    heights = (get_tile_levels(envelope)[tiles] + HEIGHT_BITS / 2**32) / envelope.row_count
    is_under = [
        height < evaluate_density(envelope.density, magnitude)
        for magnitude, height in zip(magnitudes, heights, strict=True)
    ]
    return magnitudes, np.array(is_under)


def compute_threshold(exponent, denominator):
    """Return exp(−`exponent`) × `denominator`, rounded down."""
    with mpmath.workdps(200):
        return int(mpmath.exp(-to_mpf(exponent)) * denominator)


# The acceptance test.


@given(st.fractions(Fraction(1, 1000), 15, max_denominator=10**9))
def test_float_and_exact_comparisons_agree(exponent):
    offsets = np.array([-1000, -70, -60, -1, 1, 60, 70, 1000])
    prefixes = compute_threshold(exponent, DENOMINATOR) + offsets
    results = samplers.is_below_exp(
        np.full(offsets.size, float(exponent)), lambda _: exponent, prefixes, DENOMINATOR
    )
    assert results.tolist() == [
        samplers.is_below_exp_exact(exponent, int(prefix), DENOMINATOR) for prefix in prefixes
    ]
    assert results.tolist() == (offsets < 0).tolist()


@pytest.mark.parametrize("error_sign", [-1, 1])
def test_float_error_within_margin_does_not_change_result(error_sign):
    exponent = Fraction(1, 7)
    float_exponents = np.full(4, float(exponent) + error_sign * samplers.FLOAT_MARGIN / 2)
    prefixes = compute_threshold(exponent, DENOMINATOR) + np.array([-20, -1, 1, 20])
    results = samplers.is_below_exp(float_exponents, lambda _: exponent, prefixes, DENOMINATOR)
    assert results.tolist() == [True, True, False, False]


@pytest.mark.parametrize("exponent", [Fraction(1, 10**30), Fraction(2, 3), Fraction(100)], ids=float)
@pytest.mark.parametrize("offset", [-1, 1])
def test_tie_over_hundreds_of_bits_is_resolved_correctly(exponent, offset, monkeypatch):
    prefix, suffix = divmod(compute_threshold(exponent, DENOMINATOR << 320) + offset, 1 << 320)
    suffix_words = [suffix.to_bytes(40)[start : start + 4] for start in range(0, 40, 4)]
    words = iter(suffix_words + [b"\x80\0\0\0"] * 3)
    monkeypatch.setattr(csprng, "draw_bytes", lambda _: next(words))
    results = samplers.is_below_exp(
        np.array([float(exponent)]), lambda _: exponent, np.array([prefix]), DENOMINATOR
    )
    assert results[0] == (offset < 0)


@given(st.integers(1, 2**200), st.integers(1, 2**200))
def test_interval_contains_negative_logarithm(prefix, denominator):
    low, high = samplers._bound_negative_log(prefix, denominator)
    with mpmath.workdps(200):
        assert to_mpf(low) <= -mpmath.log(mpmath.mpf(prefix + 1) / denominator)
        assert to_mpf(high) >= -mpmath.log(mpmath.mpf(prefix) / denominator)


def test_exact_comparison_has_expected_probability():
    success_count = sum(samplers.is_below_exp_exact(Fraction(3, 4), 0, 1) for _ in range(10_000))
    assert passes_chi_square(
        np.array([success_count, 10_000 - success_count]), [np.exp(-0.75), -np.expm1(-0.75)]
    )


# The envelope.


@pytest.mark.parametrize("density", DENSITIES, ids=format_density)
def test_tiles_cover_density_once_and_inner_tiles_lie_under_it(density):
    envelope = build_envelope(density)
    assert envelope.columns.size == TILE_COUNT
    assert envelope.low_bits <= 48
    assert density.compute_exponent(COLUMN_COUNT << envelope.low_bits) >= 32
    assert envelope.row_count * COLUMN_COUNT <= 2**27

    columns = envelope.columns[:TAIL_TILE]
    levels = get_tile_levels(envelope)
    tile_counts = np.bincount(columns, minlength=COLUMN_COUNT)
    assert tile_counts.size == COLUMN_COUNT
    expected_levels = np.concatenate([np.arange(count) for count in tile_counts])
    assert np.array_equal(levels[np.lexsort([levels, columns])], expected_levels)

    inner_counts = np.bincount(columns[: envelope.inner_count], minlength=COLUMN_COUNT)
    with mpmath.workdps(40):
        for column in range(COLUMN_COUNT):
            min_magnitude = column << envelope.low_bits
            max_magnitude = (column + 1 << envelope.low_bits) - 1
            assert int(tile_counts[column]) >= envelope.row_count * evaluate_density(density, min_magnitude)
            assert int(inner_counts[column]) <= envelope.row_count * evaluate_density(density, max_magnitude)


@pytest.mark.parametrize("density", DENSITIES, ids=format_density)
def test_float_error_on_this_machine_is_far_below_margin(density):
    magnitudes = np.random.default_rng(0).integers(0, COLUMN_COUNT << build_envelope(density).low_bits, 1000)
    magnitudes = np.concatenate([magnitudes, magnitudes // 16])
    with mpmath.workdps(40):
        expected = [float(evaluate_density(density, magnitude)) for magnitude in magnitudes]
    actual = samplers.approximate_exp(density.approximate_exponents(magnitudes))
    assert np.abs(actual - expected).max() < samplers.FLOAT_MARGIN / 1000


@pytest.mark.parametrize(
    "density", [DENSITIES[2], DENSITIES[5], DENSITIES[9], DENSITIES[10]], ids=format_density
)
def test_proposal_is_accepted_exactly_when_under_density(density, monkeypatch):
    envelope = build_envelope(density)
    rng = np.random.default_rng(1)
    tiles = np.concatenate(
        [rng.integers(0, TAIL_TILE, 1000), rng.integers(envelope.inner_count, TAIL_TILE, 3000)]
    )
    low_words = rng.integers(0, 2**48, tiles.size)
    monkeypatch.setattr(csprng, "draw_uint64", lambda _: (tiles << 48 | low_words).view(np.uint64))
    monkeypatch.setattr(csprng, "draw_uint32", lambda size: np.full(size, HEIGHT_BITS, np.uint32))
    magnitudes, is_under = compute_expected_proposals(envelope, tiles, low_words)
    assert np.array_equal(samplers.propose_magnitudes(envelope, tiles.size), magnitudes[is_under])


@pytest.mark.parametrize(
    "density", [DENSITIES[4], DENSITIES[9], TargetDensity(2, Fraction(2**47))], ids=format_density
)
def test_signed_proposal_is_accepted_exactly_when_under_density_and_not_negative_zero(density, monkeypatch):
    envelope = build_envelope(density)
    assert 0 < envelope.low_bits <= samplers.MAX_PACKED_LOW_BITS
    rng = np.random.default_rng(1)
    # The first two proposals are positive zero and negative zero.
    tiles = np.concatenate(
        [[0, 0], rng.integers(0, TAIL_TILE, 1000), rng.integers(envelope.inner_count, TAIL_TILE, 2000)]
    )
    low_words = np.append([0, 2**15], rng.integers(0, 2**16, 3000))
    first_draw = iter([(tiles << 16 | low_words).astype(np.uint32)])
    monkeypatch.setattr(
        csprng, "draw_uint32", lambda size: next(first_draw, np.full(size, HEIGHT_BITS, np.uint32))
    )
    magnitudes, is_under = compute_expected_proposals(envelope, tiles, low_words)
    is_negative = low_words >= 2**15
    proposals, rejected_indices = samplers.propose_signed(envelope, tiles.size)
    assert np.array_equal(rejected_indices, np.flatnonzero(~is_under | ((magnitudes == 0) & is_negative)))
    assert np.array_equal(proposals, np.where(is_negative, -magnitudes, magnitudes))


@pytest.mark.parametrize(
    ("density", "survival_function"),
    [
        (TargetDensity(1, Fraction(2**40)), lambda k: mpmath.exp(-k / 2**40)),
        (TargetDensity(2, Fraction(2**80)), lambda k: mpmath.erfc(k / 2**40)),
    ],
)
def test_distribution_holds_when_every_proposal_uses_exact_arithmetic(
    density, survival_function, monkeypatch
):
    envelope = build_envelope(density)
    envelope = msgspec.structs.replace(
        envelope, inner_count=0, edge_levels=np.append(get_tile_levels(envelope), 0)
    )
    monkeypatch.setattr(samplers, "FLOAT_MARGIN", np.inf)
    samples = samplers.propose_magnitudes(envelope, 10_000)
    assert matches_distribution(samples, survival_function, np.linspace(0.1, 1.5, 8) * 2**40)


def test_tail_tile_accepts_in_proportion_to_density():
    # A real envelope accepts under 1e-9 of its tail proposals. This density has a tail heavy enough to measure.
    envelope = build_envelope(TargetDensity(1, Fraction(64)))
    envelope = msgspec.structs.replace(envelope, density=TargetDensity(1, Fraction(240)), row_count=1)
    proposals = (samplers.propose_tail(envelope) for _ in range(20_000))
    outcomes = [magnitude if is_accepted else 0 for is_accepted, magnitude in proposals]
    bin_edges = [COLUMN_COUNT, COLUMN_COUNT + 100, COLUMN_COUNT + 300]
    assert matches_distribution(outcomes, lambda k: mpmath.exp(-k / 240) / -mpmath.expm1(-1 / 240), bin_edges)


def test_tail_is_unbounded(monkeypatch):
    envelope = build_envelope(TargetDensity(1, Fraction(64)))
    strip_bits = iter([1, 1, 1, 1, 0])
    height_words = iter([bytes(4)] * 20 + [b"\xff" * 4])
    monkeypatch.setattr(csprng, "draw_uint64", lambda _: np.array([TAIL_TILE << 48 | 7], np.uint64))
    monkeypatch.setattr(csprng, "draw_uint32", lambda _: np.array([2**31], np.uint32))
    monkeypatch.setattr(csprng, "draw_bits", lambda _: [next(strip_bits)])
    monkeypatch.setattr(csprng, "draw_bytes", lambda _: next(height_words))
    assert samplers.propose_magnitudes(envelope, 1).tolist() == [5 * COLUMN_COUNT + 7]
