"""Messages above a transport's size limit, as in the steps of a large network, travel in fragments."""

import os

import pytest

from veilsum.protocol import fragments, messages
from veilsum.protocol.fragments import FragmentHandler, exchange_in_fragments

LIMIT = 100


@pytest.fixture(autouse=True)
def small_fragments(monkeypatch):
    monkeypatch.setattr(fragments, "FRAGMENT_BYTES", LIMIT)


def create_transport(handlers):
    def deliver_messages(outgoing, stage, max_reply_bytes):
        replies = {party: handlers[party](message) for party, message in outgoing.items()}
        assert max(map(len, [*outgoing.values(), *replies.values()])) <= LIMIT + 18
        return replies

    return deliver_messages


@pytest.mark.parametrize("reply_factor", [0, 1, 3])
def test_messages_and_replies_of_any_size_arrive_whole(reply_factor):
    outgoing = {party: b"\x80" + os.urandom(size) for party, size in enumerate([0, 99, 100, 199, 200, 1000])}
    handlers = [FragmentHandler(lambda message: message * reply_factor).handle_message for _ in outgoing]
    for _ in range(2):
        replies = exchange_in_fragments(create_transport(handlers), outgoing, "step", 4000)
        assert replies == {party: message * reply_factor for party, message in outgoing.items()}


def test_reply_above_its_limit_is_dropped():
    handlers = [FragmentHandler(lambda _, size=size: bytes(size)).handle_message for size in (500, 501)]
    assert exchange_in_fragments(create_transport(handlers), {0: b"", 1: b""}, "step", 500) == {0: bytes(500)}


@pytest.mark.parametrize("cause", ["restart", "size"])
def test_party_refuses_fragments_after_a_restart_or_above_its_limit(cause, monkeypatch):
    def handle_message(message):
        return FragmentHandler(pytest.fail).handle_message(message)

    if cause == "size":
        monkeypatch.setattr(fragments, "MAX_TOTAL_BYTES", 150)
    monkeypatch.setattr(fragments, "FRAGMENT_BYTES", 110)
    replies = exchange_in_fragments(
        lambda outgoing, *_: {0: handle_message(outgoing[0])}, {0: bytes(300)}, "step", 500
    )
    assert messages.decode_response(replies[0]).kind == "restarted"
