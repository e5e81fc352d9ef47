from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from veilsum.errors import InputError
from veilsum.secagg import SecAggClient, simulate
from veilsum.secagg.simulation import FixedPointCodec


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int8])
@pytest.mark.parametrize(
    ("site_count", "dropouts", "dropped"), [(2, 0, []), (5, 1, []), (5, 1, [2]), (30, 3, [0, 7, 29])]
)
def test_sum_excludes_dropped_sites(site_count, dropouts, dropped, dtype):
    vectors = np.random.default_rng(0).uniform(-8, 8, (site_count, 20_000)).astype(dtype)
    expected = np.delete(vectors, dropped, axis=0).sum(axis=0, dtype=np.float64)
    np.testing.assert_allclose(
        simulate(vectors, dropouts=dropouts, dropped=dropped), expected, rtol=0, atol=1e-5
    )


@pytest.mark.parametrize("site_count", [2, 10, 50, 1100])
def test_all_sites_at_bound_do_not_overflow(site_count):
    assert simulate([[8.0, -8.0, 0.0]] * site_count).tolist() == [8.0 * site_count, -8.0 * site_count, 0.0]


@given(st.integers(1, 10**6), st.floats(1e-300, 1e4), st.sampled_from([np.float32, np.float64]))
def test_codec_avoids_overflow_and_bounds_rounding_error(site_count, bound, dtype):
    bound = min(bound, 1e15 / site_count**2)
    codec = FixedPointCodec.from_bound(site_count, bound)
    extremes = np.array([1, -1], dtype) * bound
    encoded = codec.encode_values(extremes, np.empty(2)).view(f"i{codec.byte_width}").tolist()
    assert all(abs(element) * site_count < 2 ** (8 * codec.byte_width - 1) for element in encoded)
    assert site_count / (2 * Fraction(codec.scale)) < Fraction(1, 1000)


@pytest.mark.parametrize("value", [9, 10**6, -(10**6), np.nextafter(8, 9), np.nan, np.inf, -np.inf])
def test_value_outside_bound_is_rejected(value):
    with pytest.raises(InputError, match="Vector 1 contains NaN or a value outside ±8"):
        simulate([[1.0, 1.0], [0.0, value], [1.0, 1.0]])


def test_large_bound_uses_64_bit_ring():
    assert simulate([[9.001], [1e9], [-1e9]], bound=1e9) == pytest.approx([9.001], abs=1e-6)


def test_float32_clipped_to_bound_is_accepted():
    assert simulate(np.clip(np.ones((2, 1), np.float32), -0.1, 0.1), bound=0.1) == pytest.approx([0.2])


def test_shape_is_preserved():
    assert simulate([85, 92], bound=200) == 177
    assert simulate([[], []]).shape == (0,)
    assert simulate([np.eye(2), np.tri(2).T]).tolist() == [[2, 1], [0, 2]]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"vectors": [[1], [1, 2]]}, "same shape"),
        ({"vectors": [[1], [[1], [1, 2]]]}, "same shape"),
        ({"vectors": [["1"], ["2"]]}, "real numbers"),
        ({"vectors": [[1j], [None]]}, "real numbers"),
        ({"vectors": 3}, "real numbers"),
        ({"vectors": []}, "at least 2 sites"),
        ({"vectors": [[1]]}, "at least 2 sites"),
        ({"dropouts": 2}, "at least 6 sites"),
        ({"dropped": [0]}, "Raise dropouts"),
        ({"dropouts": 1, "dropped": [0, 1]}, "Raise dropouts"),
        *(
            ({"dropouts": 1, "dropped": dropped}, "indices from 0 to 4")
            for dropped in ([5], [-1], [0.5], 2, [[1]])
        ),
        *(({"bound": bound}, "finite number above 0") for bound in (0, -1, np.nan, np.inf, "8")),
        ({"bound": 1e300}, "too large"),
    ],
)
def test_invalid_argument_is_rejected(arguments, expected_message):
    with pytest.raises(InputError, match=expected_message):
        simulate(**{"vectors": [[1.0]] * 5} | arguments)


def test_site_uploads_about_four_bytes_per_value(monkeypatch):
    reply_sizes = []
    original_handle_message = SecAggClient.handle_message

    def record_reply_size(client, message):
        reply = original_handle_message(client, message)
        reply_sizes.append(len(reply))
        return reply

    monkeypatch.setattr(SecAggClient, "handle_message", record_reply_size)
    simulate(np.ones((22, 100_000), np.float32), dropouts=6)
    assert 4 < sum(reply_sizes) / (22 * 100_000) <= 4.1
