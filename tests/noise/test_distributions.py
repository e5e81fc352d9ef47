from fractions import Fraction

import mpmath
import numpy as np
import pytest

from tests.noise.oracles import is_gaussian, is_laplace, matches_distribution, passes_chi_square
from veilsum.errors import InputError
from veilsum.noise import MAX_SCALE, Gaussian, Laplace, samplers

SCALES = [
    Fraction(1, 3),
    Fraction(7, 5),
    Fraction(64),
    Fraction(65),
    Fraction(2**24 * 10, 3),
    Fraction(MAX_SCALE),
]
STDDEVS = [2**10, 3001, 10**7, 2**45, MAX_SCALE]


@pytest.mark.parametrize("scale", SCALES, ids=float)
def test_laplace_matches_exact_distribution(scale):
    samples = Laplace(scale).draw_samples(2_000_000)
    assert is_laplace(samples, scale)
    assert samples.astype(float).var() == pytest.approx(Laplace(scale).get_share_variance(), rel=0.02)


@pytest.mark.parametrize("sigma", STDDEVS)
def test_gaussian_matches_exact_distribution(sigma):
    assert is_gaussian(Gaussian(Fraction(sigma**2)).draw_samples(2_000_000), Fraction(sigma**2 + 4))


@pytest.mark.parametrize("variance", [Fraction(1, 2), Fraction(10, 3), Fraction(400)], ids=float)
def test_gaussian_sampler_is_exact_at_small_variance(variance):
    assert is_gaussian(samplers.sample_gaussian(variance, 1_000_000), variance)


@pytest.mark.parametrize("scale_ratio", ["0.5", "0.9", "0.98", "1.02", "1.1"])
def test_oracles_detect_wrong_scale(scale_ratio):
    scale = Fraction(2**24)
    wrong_scale = scale * Fraction(scale_ratio)
    assert not is_laplace(Laplace(wrong_scale).draw_samples(1_000_000), scale)
    assert not is_gaussian(Gaussian(wrong_scale**2).draw_samples(1_000_000), scale**2)


@pytest.mark.parametrize("noise", [Laplace(Fraction(MAX_SCALE)), Gaussian(Fraction(MAX_SCALE**2))])
def test_low_bits_are_uniform_at_max_scale(noise):
    magnitudes = np.abs(noise.draw_samples(200_000))
    for shift in range(0, 44, 4):
        assert passes_chi_square(np.bincount(magnitudes >> shift & 15), np.full(16, 1 / 16))


def test_small_batches_have_same_distribution():
    noise = Laplace(Fraction(3))
    assert is_laplace(np.concatenate([noise.draw_samples(3) for _ in range(10_000)]), noise.scale)


def test_large_sample_has_no_repeated_block():
    assert np.unique(Laplace(Fraction(MAX_SCALE)).draw_samples(200_000)).size > 199_990


@pytest.mark.parametrize("scale", [Fraction(1, 10**12), Fraction(1, 10**400)], ids=["1e-12", "1e-400"])
@pytest.mark.parametrize("share_count", [1, 3])
def test_tiny_scale_gives_zeros(scale, share_count):
    assert not Laplace(scale).draw_samples(10_000, share_count).any()
    assert Laplace(scale).get_share_variance(share_count) == 0


@pytest.mark.parametrize(
    ("scale", "share_count"),
    [(Fraction(4, 5), 2), (Fraction(20), 7), (Fraction(2**25), 4), (Fraction(MAX_SCALE), 2)],
)
def test_laplace_shares_sum_to_full_noise_and_fewer_do_not(scale, share_count):
    shares = np.array([Laplace(scale).draw_samples(100_000, share_count) for _ in range(share_count)])
    assert is_laplace(shares.sum(axis=0), scale)
    assert not is_laplace(shares[1:].sum(axis=0), scale)
    assert shares.astype(float).var() == pytest.approx(
        Laplace(scale).get_share_variance(share_count), rel=0.06
    )


def test_laplace_share_is_difference_of_negative_binomials():
    q = mpmath.exp(-1 / mpmath.mpf(3))
    r = mpmath.mpf(1) / 5
    pmf = np.array([float(mpmath.binomial(k + r - 1, k) * (1 - q) ** r * q**k) for k in range(150)])
    difference_pmf = np.convolve(pmf, pmf[::-1])
    assert matches_distribution(
        Laplace(Fraction(3)).draw_samples(300_000, 5),
        lambda k: difference_pmf[149 + k :].sum(),
        range(-10, 11),
    )


def test_gaussian_shares_sum_to_full_noise_and_fewer_do_not():
    noise = Gaussian(Fraction(2**48))
    shares = np.array([noise.draw_samples(500_000, 5) for _ in range(5)])
    assert is_gaussian(shares.sum(axis=0), noise.variance + 4)
    assert not is_gaussian(shares[1:].sum(axis=0), noise.variance + 4)


@pytest.mark.parametrize(
    ("variance", "share_count", "expected_variance"),
    [(2**22, 1, 2**22 + 4), (2**22, 2, 2**21 + 2), (2**22, 9, 2**20), (1, 1, 2**20)],
)
def test_gaussian_share_includes_rounding_variance_and_respects_minimum(
    variance, share_count, expected_variance
):
    noise = Gaussian(Fraction(variance))
    assert noise.get_share_variance(share_count) == expected_variance
    assert is_gaussian(noise.draw_samples(300_000, share_count), Fraction(expected_variance))


@pytest.mark.parametrize("noise_type", [Laplace, Gaussian])
class TestArguments:
    @pytest.mark.parametrize("scale", [0, Fraction(-1), float("nan"), 1.5, True, "1", MAX_SCALE**2 + 1])
    def test_invalid_scale_is_rejected(self, noise_type, scale):
        with pytest.raises(InputError):
            noise_type(scale)

    @pytest.mark.parametrize(("size", "share_count"), [(-1, 1), (1, 0), (1, -2), (1, 1.5), (2.0, 1)])
    def test_invalid_counts_are_rejected(self, noise_type, size, share_count):
        with pytest.raises(InputError):
            noise_type(Fraction(5)).draw_samples(size, share_count)

    @pytest.mark.parametrize("size", [0, 1, samplers.CHUNK_SIZE + 1, np.int64(3)])
    @pytest.mark.parametrize("share_count", [1, np.int64(3)])
    def test_result_is_writable_int64_array_of_requested_size(self, noise_type, size, share_count):
        samples = noise_type(Fraction(2**80 + 1, 2**50)).draw_samples(size, share_count)
        assert (samples.shape, samples.dtype, samples.flags.writeable) == ((size,), np.int64, True)


def test_laplace_scale_above_limit_is_rejected():
    with pytest.raises(InputError, match="larger epsilon"):
        Laplace(Fraction(MAX_SCALE + 1))
