"""The sums would be correct even with predictable secrets, so these tests check the values that the server sees."""

from itertools import combinations

from tests.secagg.harness import COLLECT, COLLECT_2, INTRODUCE, UNMASK, ProtocolHarness
from veilsum.secagg import crypto
from veilsum.secagg.messages import Masked, Revealed


def unseal_replies(harness, message_type):
    return {
        site: harness.unseal_reply(site, reply, message_type)
        for site, reply in harness.collect_replies().items()
    }


def test_channel_keys_are_unique():
    introductions = [ProtocolHarness().run_until(INTRODUCE).decode_request(0) for _ in range(2)]
    assert (
        len({advert.key for introduction in introductions for advert in introduction.adverts.values()}) == 8
    )


def test_self_masks_are_unique():
    commitments = set()
    for round_index in (COLLECT, COLLECT, COLLECT_2, COLLECT_2):
        replies = unseal_replies(ProtocolHarness().run_until(round_index), Masked)
        commitments |= {masked.commitment for masked in replies.values()}
    assert len(commitments) == 20


def test_mask_key_requires_threshold_of_shares():
    harness = ProtocolHarness(site_count=6).run_until(COLLECT)
    public_key = harness.decode_request(0).offers[5].key
    revealed = unseal_replies(harness.run_round(dropped=[5]).run_until(UNMASK), Revealed)

    def can_reconstruct(holders):
        secret = crypto.reconstruct_secret({site: revealed[site].shares[5] for site in holders})
        return crypto.get_public_bytes(crypto.derive_mask_key(secret)) == public_key

    outcomes = [set(map(can_reconstruct, combinations(revealed, share_count))) for share_count in range(1, 6)]
    assert outcomes == [{False}] * 4 + [{True}]
