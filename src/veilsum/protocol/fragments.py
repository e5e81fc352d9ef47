"""Carries messages and replies that exceed a transport's size limit, such as a large network's, in fragments.

A fragment starts with the byte 0xC1, with which no MessagePack value starts, so other messages pass unchanged. This
layer needs no trust: whoever handles the reassembled message authenticates it as if it had arrived whole.
"""

import enum
import struct
from collections.abc import Callable

from veilsum.protocol import messages
from veilsum.protocol.messages import Stage, Transport

FRAGMENT_BYTES = 64 * 2**20
MAX_TOTAL_BYTES = 2**31 - 1  # of a reassembled message

_MARKER = 0xC1
_HEADER = struct.Struct(">BBQQ")  # the marker, the kind, the fragment's offset and the total size


class _Kind(enum.IntEnum):
    MESSAGE_PART = 1
    ACKNOWLEDGEMENT = 2  # of a part that is not the last
    REPLY_PART = 3
    GET_REPLY_PART = 4


class FragmentHandler:
    """Reassembles the messages for one party's `handle_message`, and splits its replies."""

    def __init__(self, handle_message: Callable[[bytes], bytes]) -> None:
        self._handle_message = handle_message
        self._message = bytearray()
        self._reply = b""

    def handle_message(self, message: bytes) -> bytes:
        """Return the reply to a fragment or to a whole message."""
        kind, offset, total_size = _parse_header(message)
        if kind == _Kind.GET_REPLY_PART and offset < total_size == len(self._reply):
            return self._build_reply_part(offset)
        self._reply = b""
        if kind is None or not offset:
            self._message = bytearray()
        if kind is not None:
            end = offset + len(message) - _HEADER.size
            if (
                kind != _Kind.MESSAGE_PART
                or offset != len(self._message)
                or not end <= total_size <= MAX_TOTAL_BYTES
            ):
                self._message = bytearray()
                error = messages.NoAttemptError(
                    "A fragment is out of order. The party may have been restarted."
                )
                return messages.encode_message(messages.build_refusal(error))
            self._message += memoryview(message)[_HEADER.size :]
            if end < total_size:
                return _HEADER.pack(_MARKER, _Kind.ACKNOWLEDGEMENT, end, total_size)
            message = bytes(self._message)
            self._message = bytearray()
        reply = self._handle_message(message)
        if len(reply) <= FRAGMENT_BYTES:
            return reply
        self._reply = reply
        return self._build_reply_part(0)

    def _build_reply_part(self, offset: int) -> bytes:
        part = _build_part(_Kind.REPLY_PART, self._reply, offset)
        if offset + FRAGMENT_BYTES >= len(self._reply):
            self._reply = b""
        return part


def exchange_in_fragments(
    transport: Transport, outgoing: dict[int, bytes], stage: Stage, max_reply_bytes: int
) -> dict[int, bytes]:
    """Implement `Transport` for messages of any size, over a `transport` to parties that use `FragmentHandler`.

    A party whose fragments are out of order, or whose reply would exceed `max_reply_bytes`, has not replied.
    """
    max_fragment_bytes = min(max_reply_bytes, FRAGMENT_BYTES) + _HEADER.size
    sent_sizes = dict.fromkeys(outgoing, 0)
    partial_replies: dict[int, bytearray] = {}
    replies: dict[int, bytes] = {}

    def build_next_message(party: int) -> bytes:
        message = outgoing[party]
        offset = sent_sizes[party]
        sent_sizes[party] += FRAGMENT_BYTES
        return message if len(message) <= FRAGMENT_BYTES else _build_part(_Kind.MESSAGE_PART, message, offset)

    requests = {party: build_next_message(party) for party in outgoing}
    while requests:
        responses = transport(requests, stage, max_fragment_bytes)
        requests = {}
        for party, response in responses.items():
            kind, offset, total_size = _parse_header(response)
            if kind is None:
                replies[party] = response
            elif kind == _Kind.ACKNOWLEDGEMENT and sent_sizes[party] < len(outgoing[party]):
                requests[party] = build_next_message(party)
            elif kind == _Kind.REPLY_PART and total_size <= max_reply_bytes:
                reply = partial_replies.setdefault(party, bytearray())
                # Every part but the last is full, so a party cannot prolong the exchange.
                if offset != len(reply) or len(response) - _HEADER.size != min(
                    total_size - offset, FRAGMENT_BYTES
                ):
                    continue
                reply += memoryview(response)[_HEADER.size :]
                if len(reply) < total_size:
                    requests[party] = _HEADER.pack(_MARKER, _Kind.GET_REPLY_PART, len(reply), total_size)
                else:
                    replies[party] = bytes(partial_replies.pop(party))
    return replies


def _build_part(kind: _Kind, content: bytes, offset: int) -> bytes:
    header = _HEADER.pack(_MARKER, kind, offset, len(content))
    return b"".join([header, memoryview(content)[offset : offset + FRAGMENT_BYTES]])


def _parse_header(message: bytes) -> tuple[int | None, int, int]:
    """Return a fragment's kind, offset and total size. The kind is None for a whole message."""
    if len(message) < _HEADER.size or message[0] != _MARKER:
        return None, 0, 0
    _, kind, offset, total_size = _HEADER.unpack_from(message)
    return kind, offset, total_size
