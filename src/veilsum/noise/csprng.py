"""A cryptographically secure random generator: operating-system entropy, expanded with AES-256-CTR.

Each request uses a fresh key and no state is kept between requests. So forked processes and threads share no state,
and there is no seed. The one exception is `derive_from_seed`, with which a restarted enclave redraws the same noise.
"""

import contextlib
import contextvars
import os
from collections.abc import Iterator

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes
from numpy.typing import NDArray

from veilsum.errors import InputError

# Up to this size, reading all bytes from the operating system is faster than initializing a cipher.
_MAX_URANDOM_BYTES = 2048
_ZEROS = memoryview(bytes(2**19))

_seeded_stream: contextvars.ContextVar[CipherContext | None] = contextvars.ContextVar("stream", default=None)


@contextlib.contextmanager
def derive_from_seed(seed: bytes) -> Iterator[None]:
    """Within the block, take this thread's random bytes from the key stream of the secret, 32-byte `seed`.

    Use a seed for one purpose only. A sampler that runs in the block must draw all its bytes on the calling thread.
    """
    token = _seeded_stream.set(_create_key_stream(seed))
    try:
        yield
    finally:
        _seeded_stream.reset(token)


def _create_key_stream(key: bytes) -> CipherContext:
    return Cipher(algorithms.AES256(key), modes.CTR(bytes(16))).encryptor()


def draw_bytes(count: int) -> bytes:
    """Return `count` uniformly random bytes."""
    cipher = _seeded_stream.get()
    if cipher is None:
        if count <= _MAX_URANDOM_BYTES:
            return os.urandom(count)
        cipher = _create_key_stream(os.urandom(32))
    return b"".join(cipher.update(_ZEROS[: count - offset]) for offset in range(0, count, len(_ZEROS)))


def fill_bytes(buffer: memoryview) -> None:
    """Overwrite `buffer` with uniformly random bytes from a fresh key. Several threads can do so in parallel."""
    _create_key_stream(os.urandom(32)).update_into(bytes(len(buffer)), buffer)


def draw_uint64(size: int) -> NDArray[np.uint64]:
    """Return a read-only array of `size` uniform 64-bit integers."""
    return np.frombuffer(draw_bytes(8 * size), np.uint64)


def draw_uint32(size: int) -> NDArray[np.uint32]:
    """Return a read-only array of `size` uniform 32-bit integers."""
    return np.frombuffer(draw_bytes(4 * size), np.uint32)


def draw_bits(size: int) -> NDArray[np.uint8]:
    """Return `size` uniform zeros and ones."""
    return np.unpackbits(np.frombuffer(draw_bytes((size + 7) // 8), np.uint8), count=size)


def draw_poisson_sample(size: int, rate: float) -> NDArray[np.int64]:
    """Select each index below `size` independently, with probability `rate` rounded down to a multiple of 2^-32."""
    return np.flatnonzero(draw_uint32(size) < int(rate * 2**32))


def draw_uniform_below(bounds: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return an exactly uniform integer from 0 to bound − 1 for each element of `bounds`."""
    if bounds.size and bounds.min() < 1:
        raise InputError(
            f"bounds contains {bounds.min()}, but a uniform draw requires a bound of at least 1."
        )
    return _draw_remainders(bounds.astype(np.uint64).ravel()).view(np.int64).reshape(bounds.shape)


def _draw_remainders(bounds: NDArray[np.uint64]) -> NDArray[np.uint64]:
    words = draw_uint64(bounds.size)
    remainders = words % bounds
    # Words in the last, incomplete period would cause modulo bias. In uint64, −bound is 2^64 − bound.
    is_biased = words - remainders > -bounds
    if np.count_nonzero(is_biased):
        remainders[is_biased] = _draw_remainders(bounds[is_biased])
    return remainders
