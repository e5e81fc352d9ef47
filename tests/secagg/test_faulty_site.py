"""A site that sends an invalid reply becomes a dropout, or causes a PartyError. The sum is never incorrect."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.secagg.harness import (
    COLLECT,
    CONFIRM,
    HELLO,
    INTRODUCE,
    ROUNDS,
    UNMASK,
    VECTOR_SIZE,
    ProtocolHarness,
    compute_expected_sum,
    get_identity,
)
from veilsum.errors import PartyError, ProtocolError
from veilsum.secagg import crypto
from veilsum.secagg.client import ClientSession
from veilsum.secagg.messages import Advert, Masked, Ready, Revealed, Signed, pack_message

HONEST_SITES = (0, 1, 2, 3)


def assert_last_sum_excludes_site_4(harness):
    last_sum = harness.run_to_end().sums[-1]
    assert last_sum.vector.tolist() == compute_expected_sum(HONEST_SITES, 1)
    assert last_sum.sites == HONEST_SITES


def create_faulty_harness(monkeypatch, message_type, get_changes):
    """Create a harness in which site 4 modifies its replies of `message_type` before sealing them correctly."""
    original_seal_reply = ClientSession.seal_reply

    def seal_reply(session, message, *arguments):
        if session.member.index == 4 and isinstance(message, message_type):
            message = replace(message, **get_changes(message))
        return original_seal_reply(session, message, *arguments)

    monkeypatch.setattr(ClientSession, "seal_reply", seal_reply)
    return ProtocolHarness()


@st.composite
def generate_corruption(draw):
    """Return a function that deletes, inserts or overwrites a few bytes of a message."""
    position = draw(st.integers(0, 2000))
    deleted_count = draw(st.integers(0, 4))
    inserted = draw(st.binary(max_size=4))

    def corrupt_message(data):
        index = position % len(data)
        return data[:index] + inserted + data[index + deleted_count :]

    return corrupt_message


@pytest.mark.parametrize(
    ("message_type", "get_changes"),
    [
        (Ready, lambda reply: {"offer": None}),
        (Ready, lambda reply: {"offer": replace(reply.offer, sealed_shares={})}),
        (Ready, lambda reply: {"offer": replace(reply.offer, signature=bytes(64))}),
        (Masked, lambda reply: {"sealed_shares": {}}),
        (Masked, lambda reply: {"sealed_shares": reply.sealed_shares | {0: b"short"}}),
        (Signed, lambda reply: {"signature": bytes(64)}),
        (Revealed, lambda reply: {"shares": {}}),
        (Revealed, lambda reply: {"shares": reply.shares | {9: reply.shares[0]}}),
        (Revealed, lambda reply: {"offer": replace(reply.offer, key=bytes(range(32)))}),
    ],
)
def test_invalid_reply_causes_dropout(message_type, get_changes, monkeypatch):
    assert_last_sum_excludes_site_4(create_faulty_harness(monkeypatch, message_type, get_changes))


@pytest.mark.parametrize(
    "vector", [np.zeros(VECTOR_SIZE + 1, np.uint64), np.zeros(VECTOR_SIZE, np.uint32), np.zeros(0, np.uint64)]
)
def test_wrong_vector_length_causes_dropout(vector):
    harness = ProtocolHarness()
    harness.clients[4] = harness.create_client(4, lambda step, parameters: vector)
    assert_last_sum_excludes_site_4(harness)


def test_signed_low_order_key_causes_dropout(monkeypatch):
    low_order_key = bytes(32)
    nonce = bytes(16)
    harness = ProtocolHarness()
    statement = crypto.encode_advert_statement(harness.server._release_digest, 4, nonce, low_order_key)
    advert = pack_message(Advert(nonce, low_order_key, get_identity(4).sign(statement)))
    assert_last_sum_excludes_site_4(harness.deliver_replies(harness.collect_replies() | {4: advert}))

    def substitute_mask_key(reply):
        statement = crypto.encode_offer_statement(faulty_harness.server._session_digest, 0, 4, low_order_key)
        return {"offer": replace(reply.offer, key=low_order_key, signature=get_identity(4).sign(statement))}

    faulty_harness = create_faulty_harness(monkeypatch, Ready, substitute_mask_key)
    assert_last_sum_excludes_site_4(faulty_harness)


@pytest.mark.parametrize("round_index", [HELLO, INTRODUCE, COLLECT, CONFIRM, UNMASK])
def test_site_cannot_reply_for_another_or_unknown_site(round_index):
    harness = ProtocolHarness().run_until(round_index)
    replies = harness.collect_replies()
    assert_last_sum_excludes_site_4(harness.deliver_replies(replies | {4: replies[3], 7: replies[3]}))


def test_replayed_reply_is_not_added():
    harness = ProtocolHarness(dropouts=0).run_until(COLLECT)
    first_replies = harness.collect_replies()
    harness.deliver_replies(first_replies)
    with pytest.raises(PartyError):
        harness.deliver_replies(harness.collect_replies() | {4: first_replies[4]})


@pytest.mark.parametrize(("owner", "dropped"), [(0, []), (1, [1])], ids=["self mask", "mask key"])
def test_invalid_share_raises_instead_of_corrupting_sum(owner, dropped, monkeypatch):
    harness = create_faulty_harness(
        monkeypatch, Revealed, lambda reply: {"shares": reply.shares | {owner: b"\xff" * 36}}
    )
    harness.run_until(COLLECT).run_round(dropped).run_until(UNMASK)
    with pytest.raises(ProtocolError, match=f"do not reconstruct site {owner}'s mask"):
        harness.run_round(dropped=[] if dropped else [2])


@settings(max_examples=60)
@given(st.sampled_from(ROUNDS[:5]), generate_corruption())
def test_corrupted_reply_never_corrupts_sum(round_index, corrupt_message):
    harness = ProtocolHarness(4).run_until(round_index)
    replies = harness.collect_replies()
    harness.deliver_replies(replies | {3: corrupt_message(replies[3])}).run_to_end()
    for step, secure_sum in enumerate(harness.sums):
        assert secure_sum.vector.tolist() == compute_expected_sum(secure_sum.sites, step)


@settings(max_examples=100)
@given(st.sampled_from(ROUNDS[:5]), generate_corruption())
def test_corrupted_request_is_answered_or_rejected(round_index, corrupt_message):
    harness = ProtocolHarness(4).run_until(round_index)
    try:
        assert isinstance(harness.clients[0].handle_message(corrupt_message(harness.requests[0])), bytes)
    except ProtocolError:
        harness.assert_rejects(0, b"", "earlier error")
