"""A coordinator that modifies its requests. Each attack is rejected or reveals nothing."""

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from msgspec.structs import replace

from tests.secagg.harness import (
    COLLECT,
    COLLECT_2,
    CONFIRM,
    CONFIRM_2,
    HELLO,
    INTRODUCE,
    UNMASK,
    UNMASK_2,
    ProtocolHarness,
    build_roster,
    compute_expected_sum,
    get_identity,
)
from veilsum.secagg import SecAggClient, crypto
from veilsum.secagg.messages import Confirm, Hello, Masked, Revealed, Signed, Unmask, pack_message

ATTACKER_KEY = crypto.get_public_bytes(X25519PrivateKey.generate())


def omit_sites(entries, *sites):
    return {site: entry for site, entry in entries.items() if site not in sites}


def replace_entry(entries, site, **fields):
    return entries | {site: replace(entries[site], **fields)}


def flip_bit(data, index=0):
    return data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]


def request_signature(harness, site, absent):
    reply = harness.clients[site].handle_message(pack_message(Confirm(absent)))
    return harness.unseal_reply(site, reply, Signed).signature


def assert_first_sum_is_still_masked(harness):
    true_sum = np.array(compute_expected_sum(range(harness.roster.size), 0), np.uint64)
    assert not (harness.sums[0].vector == true_sum).any()


# Each attack is the round, the fields that it changes in site 0's request, and the expected error message.
ATTACKS = {
    "low-order server key": (HELLO, lambda request: {"key": bytes(32)}, "low order"),
    "extra advert": (
        INTRODUCE,
        lambda request: {"adverts": request.adverts | {5: request.adverts[1]}},
        "active neighbors",
    ),
    "omitted advert": (
        INTRODUCE,
        lambda request: {"adverts": omit_sites(request.adverts, 1)},
        "active neighbors",
    ),
    "substituted channel key": (
        INTRODUCE,
        lambda request: {"adverts": replace_entry(request.adverts, 1, key=ATTACKER_KEY)},
        "did not sign",
    ),
    "extra nonce": (INTRODUCE, lambda request: {"nonces": request.nonces + bytes(16)}, "one nonce for each"),
    "modified own nonce": (
        INTRODUCE,
        lambda request: {"nonces": flip_bit(request.nonces)},
        "this site's fresh nonce",
    ),
    "modified peer nonce": (
        INTRODUCE,
        lambda request: {"nonces": flip_bit(request.nonces, 16)},
        "site 1's nonce",
    ),
    "modified peer nonce and advert": (
        INTRODUCE,
        lambda request: {
            "nonces": flip_bit(request.nonces, 16),
            "adverts": replace_entry(request.adverts, 1, nonce=flip_bit(request.adverts[1].nonce)),
        },
        "did not sign",
    ),
    "too few sites introduced": (
        INTRODUCE,
        lambda request: {
            "absent": (3, 4),
            "nonces": request.nonces[:48],
            "adverts": omit_sites(request.adverts, 3, 4),
        },
        "more sites than may drop",
    ),
    "skipped step": (COLLECT, lambda request: {"step": 1}, "step 1 when step 0"),
    "substituted mask key": (
        COLLECT,
        lambda request: {"offers": replace_entry(request.offers, 1, key=ATTACKER_KEY)},
        "did not sign",
    ),
    "swapped offers": (
        COLLECT,
        lambda request: {"offers": request.offers | {1: request.offers[2], 2: request.offers[1]}},
        "did not sign",
    ),
    "extra offer": (
        COLLECT,
        lambda request: {"offers": request.offers | {5: request.offers[1]}},
        "active neighbors",
    ),
    "omitted offer": (COLLECT, lambda request: {"offers": omit_sites(request.offers, 1)}, "active neighbors"),
    "withheld key share": (
        COLLECT,
        lambda request: {"offers": replace_entry(request.offers, 1, sealed_shares={})},
        "withheld",
    ),
    "swapped key share": (
        COLLECT,
        lambda request: {
            "offers": replace_entry(request.offers, 1, sealed_shares=request.offers[2].sealed_shares)
        },
        "failed authentication",
    ),
    "too few peers": (
        COLLECT,
        lambda request: {"absent": (3, 4), "offers": omit_sites(request.offers, 3, 4)},
        "more sites than",
    ),
    "too few survivors": (CONFIRM, lambda request: {"absent": (3, 4)}, "more sites than may drop"),
    "unknown dropout": (CONFIRM, lambda request: {"absent": (5,)}, "not in the roster"),
    "duplicate dropout": (CONFIRM, lambda request: {"absent": (3, 3)}, "not strictly ascending"),
    "recipient listed as dropout": (CONFIRM, lambda request: {"absent": (0,)}, "listed this site as absent"),
    "too few signatures": (
        UNMASK,
        lambda request: {"signatures": omit_sites(request.signatures, 1)},
        "too few signatures",
    ),
    "duplicate signature": (
        UNMASK,
        lambda request: {"signatures": request.signatures | {1: request.signatures[2]}},
        "did not sign",
    ),
    "duplicate own signature": (
        UNMASK,
        lambda request: {"signatures": request.signatures | {1: request.signatures[0]}},
        "did not sign",
    ),
    "unknown witness": (
        UNMASK,
        lambda request: {"signatures": request.signatures | {5: bytes(64)}},
        "not a witness",
    ),
    "swapped self-mask share": (
        UNMASK,
        lambda request: {"sealed_shares": request.sealed_shares | {1: request.sealed_shares[2]}},
        "failed authentication",
    ),
}


@pytest.mark.parametrize("attack", ATTACKS)
def test_modified_request_is_rejected(attack):
    round_index, get_changes, expected_message = ATTACKS[attack]
    harness = ProtocolHarness().run_until(round_index)
    request = harness.decode_request(0)
    harness.assert_rejects(0, replace(request, **get_changes(request)), expected_message)


@pytest.mark.parametrize(("dropouts", "round_count"), [(0, 4), (1, 8)])
def test_replayed_or_reordered_request_is_rejected(dropouts, round_count):
    other_release = ProtocolHarness(dropouts=dropouts)
    future_requests = [other_release.run_until(index).requests[0] for index in range(round_count)]
    for round_index in range(round_count):
        for other_index in set(range(round_count)) - {round_index}:
            if dropouts and {round_index, other_index} == {CONFIRM, CONFIRM_2}:
                continue  # these requests are identical; the site's signature identifies the step
            harness = ProtocolHarness(dropouts=dropouts)
            past_requests = [harness.run_until(index).requests[0] for index in range(round_index + 1)]
            requests = past_requests if other_index < round_index else future_requests
            harness.assert_rejects(0, requests[other_index], "out of turn|was due|did not sign")


@pytest.mark.parametrize(("dropouts", "second_collect"), [(0, COLLECT + 1), (1, COLLECT_2)])
def test_repeated_step_is_rejected(dropouts, second_collect):
    harness = ProtocolHarness(dropouts=dropouts).run_until(second_collect)
    harness.assert_rejects(0, replace(harness.decode_request(0), step=0), "step 0 when step 1")


def test_offers_from_earlier_step_are_rejected():
    harness = ProtocolHarness()
    old_offers = harness.run_until(COLLECT).decode_request(0).offers
    request = harness.run_until(COLLECT_2).decode_request(0)
    harness.assert_rejects(0, replace(request, offers=old_offers), "did not sign this mask key")


def test_self_mask_shares_from_earlier_step_are_rejected():
    harness = ProtocolHarness()
    old_shares = harness.run_until(UNMASK).decode_request(0).sealed_shares
    request = harness.run_until(UNMASK_2).decode_request(0)
    harness.assert_rejects(0, replace(request, sealed_shares=old_shares), "failed authentication")


def test_signatures_from_earlier_step_are_rejected():
    harness = ProtocolHarness()
    old_signatures = harness.run_until(UNMASK).decode_request(0).signatures
    request = harness.run_until(UNMASK_2).decode_request(0)
    harness.assert_rejects(0, replace(request, signatures=old_signatures), "did not sign this survivor")


@pytest.mark.parametrize("round_index", [INTRODUCE, COLLECT, UNMASK])
def test_replay_of_earlier_attempt_with_same_server_key_is_rejected(round_index, monkeypatch):
    server_key = X25519PrivateKey.generate()
    fixed_key_type = type("FixedKey", (), {"generate": lambda: server_key})
    monkeypatch.setattr("veilsum.secagg.server.X25519PrivateKey", fixed_key_type)
    old_request = ProtocolHarness().run_until(round_index).requests[0]
    ProtocolHarness().run_until(round_index).assert_rejects(0, old_request, "fresh nonce|did not sign")


@pytest.mark.parametrize(
    ("peer_roster", "peer_context", "peer_hello"),
    [
        (build_roster(5, 1, 1), b"another release", None),
        (build_roster(5, 2, 1), b"release", None),
        (build_roster(5, 1, 0), b"release", None),
        (build_roster(6, 1, 1), b"release", None),
        (build_roster(5, 1, 1), b"release", pack_message(Hello(ATTACKER_KEY))),
    ],
    ids=["release", "colluders", "dropouts", "sites", "server key"],
)
def test_peer_from_another_release_is_rejected(peer_roster, peer_context, peer_hello, monkeypatch):
    harness = ProtocolHarness()
    harness.clients[1] = SecAggClient(peer_roster, 1, get_identity(1), peer_context, None)
    harness.requests[1] = peer_hello or harness.requests[1]
    with monkeypatch.context() as patch:  # the server skips its own signature check
        patch.setattr(crypto, "verify_site_signature", lambda *_: None)
        harness.run_round()
    harness.assert_rejects(0, harness.requests[0], "Site 1 did not sign")


def test_dropout_cannot_be_readmitted():
    harness = ProtocolHarness().run_until(COLLECT).run_round(dropped=[4]).run_until(COLLECT_2)
    harness.assert_rejects(0, replace(harness.decode_request(0), absent=()), "readmitted")
    harness = ProtocolHarness().run_round(dropped=[4]).run_until(CONFIRM)
    harness.assert_rejects(0, Confirm(()), "readmitted")


def test_inconsistent_parameters_leave_sum_masked_without_dropouts():
    harness = ProtocolHarness(dropouts=0).run_until(COLLECT)
    harness.requests[0] = pack_message(
        replace(harness.decode_request(0), parameters=b"weights that isolate site 0")
    )
    assert_first_sum_is_still_masked(harness.run_round())


def test_no_site_can_be_absent_without_dropouts():
    harness = ProtocolHarness(dropouts=0).run_until(COLLECT)
    harness.assert_rejects(0, replace(harness.decode_request(0), absent=(1,)), "more sites than may drop")


@pytest.mark.parametrize(
    "get_changes",
    [
        lambda request: {"parameters": b"x"},
        lambda request: {"absent": (1,), "offers": omit_sites(request.offers, 1)},
    ],
)
def test_site_with_different_step_digest_keeps_its_self_mask(get_changes):
    """The other four sites are a quorum, so the server does not need the target's signature."""
    harness = ProtocolHarness().run_until(COLLECT)
    honest_request = harness.decode_request(4)
    harness.requests[4] = pack_message(replace(honest_request, **get_changes(honest_request)))
    sealed_shares = {
        site: harness.unseal_reply(site, reply, Masked).sealed_shares
        for site, reply in harness.collect_replies().items()
    }
    signatures = {site: request_signature(harness, site, ()) for site in range(4)}
    for site in (0, 2, 3):
        relayed_shares = {peer: sealed_shares[peer][site] for peer in omit_sites(sealed_shares, site)}
        harness.assert_rejects(site, Unmask(signatures, relayed_shares), "from site 4 failed authentication")


def test_two_survivor_lists_cannot_both_reach_quorum():
    """Sites 0 and 1 are told that site 3 left, and sites 2 and 3 that it stayed. Site 4 colludes and signs both."""
    harness = ProtocolHarness().run_until(CONFIRM)
    step_digest = crypto.compute_step_digest(harness.server._session_digest, 0, b"weights 0", ())
    absent_by_site = {0: (3,), 1: (3,), 2: (), 3: ()}
    signatures = {site: request_signature(harness, site, absent) for site, absent in absent_by_site.items()}
    for site, absent in absent_by_site.items():
        colluder_signature = {4: get_identity(4).sign(crypto.encode_survivors_statement(step_digest, absent))}
        matching_signatures = {
            peer: signatures[peer] for peer in signatures if absent_by_site[peer] == absent
        }
        if site % 2:
            harness.assert_rejects(
                site, Unmask(matching_signatures | colluder_signature, {}), "too few signatures"
            )
        else:
            harness.assert_rejects(
                site, Unmask(signatures | colluder_signature, {}), "did not sign this survivor list"
            )


def test_both_shares_of_one_site_are_never_revealed():
    harness = ProtocolHarness().run_until(COLLECT)
    replies = harness.collect_replies()
    dropout_shares = harness.unseal_reply(4, replies.pop(4), Masked).sealed_shares
    request = harness.deliver_replies(replies).run_until(UNMASK).decode_request(0)
    with_dropout_share = replace(request, sealed_shares=request.sealed_shares | {4: dropout_shares[0]})
    harness.assert_rejects(0, with_dropout_share, "active neighbors")
    reply = harness.clients[1].handle_message(harness.requests[1])
    assert sorted(harness.unseal_reply(1, reply, Revealed).shares) == [0, 1, 2, 3, 4]
    harness.assert_rejects(1, Confirm(()), "out of turn")


def test_sparse_graph_counts_only_witness_signatures():
    harness = ProtocolHarness(24).run_until(CONFIRM)
    assert (harness.roster.witnesses, harness.roster.quorum) == (range(4), 3)
    signatures = {site: request_signature(harness, site, (11,)) for site in (8, 9, 10)}
    harness.assert_rejects(10, Unmask(signatures, {}), "not a witness")


def test_sparse_graph_server_cannot_choose_neighbors():
    harness = ProtocolHarness(24).run_until(INTRODUCE)
    request = harness.decode_request(0)
    adverts = omit_sites(request.adverts, 1) | {12: harness.decode_request(11).adverts[12]}
    harness.assert_rejects(0, replace(request, adverts=adverts), "active neighbors")


def test_sparse_graph_session_covers_nonces_of_non_neighbors():
    harness = ProtocolHarness(24, dropouts=0).run_until(INTRODUCE)
    request = harness.decode_request(0)
    harness.requests[0] = pack_message(replace(request, nonces=flip_bit(request.nonces, 16 * 12)))
    assert_first_sum_is_still_masked(harness.run_to_end())
