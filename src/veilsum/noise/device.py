"""The exact discrete Gaussian sampler of `samplers`, for PyTorch tensors on any device.

Claim: the samples have exactly the distribution of `Gaussian.draw_samples`. Assumption: the device's float64 `exp` is
accurate to `samplers.FLOAT_MARGIN` / 2, which is tested before the first sample.

All randomness is the host's AES-256-CTR key stream: no generator of PyTorch or of the device is used. The device
looks up each proposal's tile in the same envelope, and runs the acceptance test in floats. The few proposals that
floats cannot decide, and those in the tail, return to the host's exact arithmetic.

This module is valid Python 3.12, because it also runs on GPU images.
"""

import functools
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from veilsum.noise import csprng, samplers
from veilsum.noise.distributions import Gaussian
from veilsum.noise.samplers import FLOAT_MARGIN, TAIL_TILE, TILE_COUNT, Envelope, TargetDensity

CHUNK_SIZE = 2**23  # samples per pass, which limits the temporary memory on the device
MAX_THREAD_COUNT = 8
# U is below 2^-16 of a tail strip's height wherever it is below the density, which is at most 2^-18 of that height.
TAIL_ZERO_BITS = 16


class _DeviceEnvelope(NamedTuple):
    envelope: Envelope
    word_dtype: torch.dtype  # of a word that holds a proposal's sign and low bits
    column_starts: Tensor  # the smallest magnitude in each tile
    edge_levels: Tensor


class PendingNoise:
    """One sample of `size` elements, whose key stream the host generates while the device computes the sums."""

    def __init__(self, noise: Gaussian, size: int, device: torch.device) -> None:
        self._envelope = _copy_envelope(TargetDensity(2, 2 * noise.get_exact_share_variance()), device)
        self._device = device
        threads = ThreadPoolExecutor(MAX_THREAD_COUNT)
        self._key_streams: list[Future[Tensor]] = [
            threads.submit(self._draw_key_stream, min(size - start, CHUNK_SIZE))
            for start in range(0, size, CHUNK_SIZE)
        ]
        threads.shutdown(wait=False)

    def add_to(self, sums: Tensor) -> Tensor:
        """Add the noise to the `size` int64 `sums` in place, and return them. A second call raises `IndexError`."""
        for chunk in sums.split(CHUNK_SIZE):  # type: ignore[no-untyped-call]
            key_stream = self._key_streams.pop(0).result()
            while True:
                # The samples are independent, so discarding the surplus adds no bias.
                samples = propose_samples(self._envelope, key_stream.to(self._device, non_blocking=True))
                filled_count = min(len(samples), len(chunk))
                chunk[:filled_count] += samples[:filled_count]
                chunk = chunk[filled_count:]
                if not len(chunk):
                    break
                key_stream = self._draw_key_stream(len(chunk))
        return sums

    def _draw_key_stream(self, sample_count: int) -> Tensor:
        proposal_count = (sample_count + sample_count // 14 + 16) // 4 * 4  # a multiple of 4 aligns the words
        byte_count = proposal_count * (2 + self._envelope.word_dtype.itemsize)
        key_stream = torch.empty(
            byte_count, dtype=torch.uint8, device="cpu", pin_memory=self._device.type == "cuda"
        )
        csprng.fill_bytes(key_stream.numpy().data)
        return key_stream


def propose_samples(device_envelope: _DeviceEnvelope, key_stream: Tensor) -> Tensor:
    """Return the accepted proposals. `key_stream` has 16 bits for each one's tile, then a word for each one."""
    envelope, word_dtype, column_starts, edge_levels = device_envelope
    proposal_count = len(key_stream) // (2 + word_dtype.itemsize)
    tiles = key_stream[: 2 * proposal_count].view(torch.int16).int() & (TILE_COUNT - 1)
    words = key_stream[2 * proposal_count :].view(word_dtype)
    magnitudes = column_starts.index_select(0, tiles)
    magnitudes |= words & ((1 << envelope.low_bits) - 1)

    is_accepted = tiles < envelope.inner_count
    edge_indices = (~is_accepted & (tiles != TAIL_TILE)).nonzero().flatten()
    levels = edge_levels[tiles[edge_indices] - envelope.inner_count]
    is_accepted[edge_indices] = _is_under_density(envelope, magnitudes[edge_indices], levels)
    tail_indices = (tiles == TAIL_TILE).nonzero().flatten()
    for position in np.flatnonzero(
        csprng.draw_uint32(len(tail_indices)) >> 32 - TAIL_ZERO_BITS == 0
    ).tolist():
        index = int(tail_indices[position])
        is_accepted[index], magnitudes[index] = samplers.propose_tail(envelope, TAIL_ZERO_BITS)

    is_negative = words < 0
    is_accepted &= ~(is_negative & (magnitudes == 0))  # or zero would be twice as likely as it should be
    return torch.where(is_negative, -magnitudes, magnitudes)[is_accepted]


def _is_under_density(envelope: Envelope, magnitudes: Tensor, levels: Tensor) -> Tensor:
    """Decide U < f(m) exactly, as `samplers.is_below_exp` does."""
    height_bits = torch.from_numpy(csprng.draw_uint32(len(levels)).view(np.int32).copy()).to(levels.device)
    prefixes = levels << 32 | height_bits.long() & (2**32 - 1)
    denominator = envelope.row_count << 32
    differences = _approximate_density(envelope.density, magnitudes) - prefixes.double() / denominator
    is_below = differences > 0
    for index in (differences.abs() <= FLOAT_MARGIN + 1 / denominator).nonzero().flatten().tolist():
        exponent = envelope.density.compute_exponent(int(magnitudes[index]))
        is_below[index] = samplers.is_below_exp_exact(exponent, int(prefixes[index]), denominator)
    return is_below


def _approximate_density(density: TargetDensity, magnitudes: Tensor) -> Tensor:
    return (magnitudes.double().square() / -float(density.divisor)).exp()


@functools.lru_cache(maxsize=4)
def _copy_envelope(density: TargetDensity, device: torch.device) -> _DeviceEnvelope:
    envelope = samplers.build_envelope(density)
    word_dtype = next(
        dtype for dtype in (torch.int16, torch.int32, torch.int64) if envelope.low_bits < 8 * dtype.itemsize
    )
    host_starts = envelope.columns.astype(np.int64) << envelope.low_bits
    column_starts = torch.from_numpy(host_starts).to(device)
    expected_heights = samplers.approximate_exp(density.approximate_exponents(host_starts))
    errors = _approximate_density(density, column_starts).cpu().numpy() - expected_heights
    if not np.abs(errors).max() < FLOAT_MARGIN / 1000:
        raise RuntimeError(f"exp on {device} is too inaccurate for exact noise. Use another device.")
    return _DeviceEnvelope(
        envelope, word_dtype, column_starts, torch.from_numpy(envelope.edge_levels).to(device)
    )
