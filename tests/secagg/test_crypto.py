from fractions import Fraction
from itertools import combinations
from math import prod

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from veilsum.errors import ProtocolError
from veilsum.secagg import crypto
from veilsum.secagg.messages import MAX_SITES


def unpack_limbs(data):
    return np.frombuffer(data, "<u4").tolist()


def interpolate_at_zero(shares):
    """Interpolate in exact fractions, independently of the field arithmetic under test."""
    weights = [
        prod(Fraction(other + 1, other - holder) for other in shares if other != holder) for holder in shares
    ]
    columns = zip(*map(unpack_limbs, shares.values()), strict=True)
    values = [sum(weight * limb for weight, limb in zip(weights, column, strict=True)) for column in columns]
    return [value.numerator * pow(value.denominator, -1, crypto.PRIME) % crypto.PRIME for value in values]


@given(st.lists(st.integers(0, MAX_SITES - 1), min_size=1, max_size=12, unique=True), st.data())
def test_any_threshold_of_shares_reconstructs_secret(holders, data):
    secret = crypto.generate_secret()
    threshold = data.draw(st.integers(1, len(holders)))
    shares = crypto.split_secret(secret, holders, threshold)
    selected = {holder: shares[holder] for holder in data.draw(st.permutations(holders))[:threshold]}
    assert crypto.reconstruct_secret(selected) == secret
    assert interpolate_at_zero(selected) == unpack_limbs(secret)


def test_too_few_shares_reconstruct_no_limb_of_secret():
    secret = crypto.generate_secret()
    shares = crypto.split_secret(secret, range(5), 4)
    reconstructions = [
        unpack_limbs(crypto.reconstruct_secret({holder: shares[holder] for holder in holders}))
        for holders in combinations(range(5), 3)
    ]
    assert (np.array(reconstructions) == unpack_limbs(secret)).sum() <= 1


def test_shares_of_fixed_secret_are_uniform_and_independent():
    shares = [crypto.split_secret(bytes(36), [0], 2)[0] for _ in range(1000)]
    limbs = np.array([unpack_limbs(share) for share in shares]).ravel()
    bit_frequencies = (limbs[:, None] >> np.arange(31) & 1).mean(axis=0)
    assert np.abs(bit_frequencies - 0.5).max() < 0.04  # 7.6 standard deviations
    assert len(set(limbs.tolist())) > 8990


def test_channel_never_repeats_nonce_and_enforces_order():
    sender = crypto.create_share_channel(bytes(32), b"", 0, 1)
    receiver = crypto.create_share_channel(bytes(32), b"", 0, 1)
    first = sender.seal(bytes(36), b"")
    second = sender.seal(bytes(36), b"")
    reverse_direction = crypto.create_share_channel(bytes(32), b"", 1, 0).seal(bytes(36), b"")
    assert len({first, second, reverse_direction}) == 3
    with pytest.raises(ProtocolError, match="failed authentication"):
        receiver.unseal(second, b"")


def test_mask_is_aes_256_ctr_keystream_across_blocks():
    """The first block under the zero key is a published AES-256 test vector."""
    vector = np.zeros(100_001, "<u4")
    crypto.apply_masks(vector, [crypto.Mask(bytes(32), is_added=True)])
    assert vector[:4].tobytes().hex() == "dc95c078a2408989ad48a21492842087"
    assert len(np.unique(vector[:-1].view("<u8"))) == 50_000
    crypto.apply_masks(vector, [crypto.Mask(bytes(32), is_added=False)])
    assert not vector.any()
