import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.noise.oracles import passes_chi_square
from veilsum.errors import InputError
from veilsum.noise import csprng

FORK_SCRIPT = """
import os, random, numpy
from veilsum.noise.mechanisms import laplace
laplace(numpy.zeros(10_000), 1, 1)
child_pid = os.fork()
random.seed(0)
numpy.random.seed(0)
os.write(1, f"{laplace([0, 0, 0], 1, 1).tobytes().hex()}\\n".encode())
os.write(1, f"{laplace(numpy.zeros(10_000), 1, 1)[:3].tobytes().hex()}\\n".encode())
if child_pid:
    os.wait()
"""


def is_uniform(samples, value_count):
    return passes_chi_square(np.bincount(samples), np.full(value_count, 1 / value_count))


def test_large_request_is_aes_256_keystream_of_system_key(monkeypatch):
    monkeypatch.setattr(os, "urandom", bytes)
    # The encryptions of counters 0 and 1 under the zero key: test case 13 of the GCM specification.
    expected = "dc95c078a2408989ad48a21492842087530f8afbc74536b9a963b4f1c4cb738b"
    assert csprng.draw_bytes(10_000)[:32].hex() == expected


@pytest.mark.parametrize("count", [0, 1, 2048, 2049, 2**19, 2**20 + 5])
def test_draw_bytes_returns_requested_length(count):
    assert len(csprng.draw_bytes(count)) == count


def test_output_is_uniform_and_does_not_repeat():
    words = csprng.draw_uint64(300_000)
    assert is_uniform(words.view(np.uint8), 256)
    assert np.unique(words).size >= words.size - 1
    assert is_uniform(csprng.draw_bits(100_001), 2)
    assert is_uniform(csprng.draw_uint32(100_000) >> 28, 16)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_child_draws_different_noise_despite_equal_seeds():
    lines = subprocess.run(
        [sys.executable, "-c", FORK_SCRIPT], check=True, capture_output=True
    ).stdout.split()
    assert len(set(lines)) == 4


@pytest.mark.parametrize("count", [32, 100_000])
def test_threads_draw_different_bytes(count):
    with ThreadPoolExecutor(8) as executor:
        assert len({data[:32] for data in executor.map(csprng.draw_bytes, [count] * 200)}) == 200


def test_each_sample_is_uniform_below_its_own_bound():
    samples = csprng.draw_uniform_below(np.tile([1, 3, 10], (50_000, 1)))
    assert not samples[:, 0].any()
    assert is_uniform(samples[:, 1], 3)
    assert is_uniform(samples[:, 2], 10)


def test_large_bound_has_no_modulo_bias():
    # Without rejection, the three thirds of the range would have probabilities 3/8, 3/8 and 2/8.
    assert is_uniform(csprng.draw_uniform_below(np.full(50_000, 3 << 61)) >> 61, 3)


@pytest.mark.parametrize("bound", [0, -1])
def test_empty_range_is_rejected(bound):
    with pytest.raises(InputError):
        csprng.draw_uniform_below(np.array([5, bound]))
