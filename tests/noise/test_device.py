"""The sampler for tensors, against the exact distribution and against the decisions of exact arithmetic."""

from fractions import Fraction

import mpmath
import numpy as np
import pytest
from scipy import stats
lazy import torch

from tests.noise.oracles import to_mpf
from veilsum.noise import Gaussian, csprng, samplers
lazy from veilsum.noise import device as device_noise

pytest.importorskip("torch")

HEIGHT_BITS = 0x9E3779B9  # the mocked leading 32 bits of a proposal's height within its tile
VARIANCES = [2**20, 2**44, 2**50, 2**90]  # whose words have 16, 16, 32 and 64 bits


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device(request.param)


@pytest.mark.parametrize("variance", VARIANCES)
def test_samples_are_gaussian_and_ignore_torch_seeds(device, variance, monkeypatch):
    monkeypatch.setattr(device_noise, "CHUNK_SIZE", 2**16)
    draws = []
    for _ in range(2):
        torch.manual_seed(0)
        noise = device_noise.PendingNoise(Gaussian(Fraction(variance)), 200_001, device)
        draws.append(noise.add_to(torch.full((200_001,), 7, device=device)).cpu().numpy() - 7)
    samples = np.concatenate(draws) / variance**0.5
    assert samples.std() == pytest.approx(1, abs=0.007)
    assert stats.kstest(samples, "norm").pvalue > 1e-8
    assert abs(np.corrcoef(*draws)[0, 1]) < 0.015
    assert stats.chisquare(np.bincount(np.concatenate(draws) % 64)).pvalue > 1e-8
    with pytest.raises(IndexError):
        noise.add_to(torch.zeros(200_001, dtype=torch.int64, device=device))


@pytest.mark.parametrize("variance", VARIANCES)
@pytest.mark.parametrize("float_margin", [samplers.FLOAT_MARGIN, 1e-4], ids=["floats", "exact"])
def test_proposal_is_accepted_exactly_when_under_density(device, variance, float_margin, monkeypatch):
    density = samplers.TargetDensity(2, 2 * Fraction(variance))
    device_envelope = device_noise._copy_envelope(density, device)
    envelope = device_envelope.envelope
    word_dtype = np.dtype(f"i{device_envelope.word_dtype.itemsize}")
    min_word = np.iinfo(word_dtype).min
    rng = np.random.default_rng(1)
    # The first proposals are positive zero, negative zero and the tail.
    tiles = np.concatenate(
        [
            [0, 0, samplers.TAIL_TILE],
            rng.integers(0, envelope.inner_count, 97),
            rng.integers(envelope.inner_count, samplers.TAIL_TILE, 400),
        ]
    )
    words = np.append([0, min_word], rng.integers(min_word, -(min_word + 1), 498)).astype(word_dtype)
    monkeypatch.setattr(csprng, "draw_uint32", lambda size: np.full(size, HEIGHT_BITS, np.uint32))
    monkeypatch.setattr(device_noise, "FLOAT_MARGIN", float_margin)

    expected = [0]
    for tile, word in zip(tiles[3:].tolist(), words[3:].tolist(), strict=True):
        magnitude = int(envelope.columns[tile]) << envelope.low_bits | word % 2**envelope.low_bits
        level = envelope.edge_levels[tile - envelope.inner_count] if tile >= envelope.inner_count else 0
        height = (level + HEIGHT_BITS / 2**32) / envelope.row_count
        if height < mpmath.exp(-to_mpf(density.compute_exponent(magnitude))) and (magnitude or word >= 0):
            expected.append(-magnitude if word < 0 else magnitude)
    key_stream = np.concatenate([tiles.astype(np.uint16).view(np.uint8), words.view(np.uint8)])
    assert (
        device_noise.propose_samples(device_envelope, torch.from_numpy(key_stream).to(device)).tolist()
        == expected
    )


def test_tail_is_tested_exactly_when_its_leading_bits_are_zero(device, monkeypatch):
    density = samplers.TargetDensity(2, Fraction(2**41))
    device_envelope = device_noise._copy_envelope(density, device)
    envelope = device_envelope.envelope
    strip_denominator = envelope.row_count * samplers.COLUMN_COUNT << 1
    first_height = mpmath.exp(-to_mpf(density.compute_exponent(samplers.COLUMN_COUNT << envelope.low_bits)))
    assert first_height * strip_denominator < 2.0**-device_noise.TAIL_ZERO_BITS

    denominators = []
    monkeypatch.setattr(
        csprng, "draw_uint32", lambda size: np.array([2**16 - 1, 2**16] * 2, np.uint32)[:size]
    )
    monkeypatch.setattr(csprng, "draw_bits", lambda size: np.zeros(size, np.uint8))
    monkeypatch.setattr(
        samplers, "is_below_exp_exact", lambda _, __, denominator: not denominators.append(denominator)
    )
    key_stream = torch.full((16,), 255, dtype=torch.uint8, device=device)
    samples = device_noise.propose_samples(device_envelope, key_stream)
    assert denominators == [strip_denominator << 16] * 2
    assert (samples <= -(samplers.COLUMN_COUNT << envelope.low_bits)).tolist() == [True, True]
