"""The messages with which the coordinator asks a site about its owner's decisions and its readiness.

They share the site's message slot with the release protocol. None of them reads a row or charges a ledger.
"""

from typing import Annotated, Literal

import msgspec

from veilsum.accounting import PrivacyCost
from veilsum.analyses.registry import AnyRequest
from veilsum.config.requests import Release
from veilsum.errors import ProtocolError
from veilsum.protocol import messages

MAX_REASON_LENGTH = 600
MAX_REPLY_BYTES = 2**20

ApprovalMode = Literal["automatic", "manual"]


class GetDecision(messages.ProtocolMessage, frozen=True, tag="get_decision"):
    """Requests the `Decision` on the release that was proposed with `authorization_id`."""

    authorization_id: Annotated[str, msgspec.Meta(max_length=32)]


class ReportFailure(messages.ProtocolMessage, frozen=True, tag="report_failure"):
    """Reports that `release` will not run, so that the site logs it and removes it from its queue."""

    config_digests: dict[str, bytes]
    release: Release[AnyRequest]
    reason: str


class GetReadiness(messages.ProtocolMessage, frozen=True, tag="get_readiness"):
    """Requests a `SiteReadiness`. `releases` are those that the analyst intends to request."""

    config_digests: dict[str, bytes]
    releases: list[Release[AnyRequest]]


class Decision(messages.ProtocolMessage, frozen=True, tag="decision"):
    """The state of a request at a site. The site's response to a new proposal gives the details."""

    state: Literal["pending", "approved", "declined", "unknown"]


class SiteReadiness(messages.ProtocolMessage, frozen=True, tag="readiness"):
    """A site's checks of itself. Of its rows, this reveals only whether they could be loaded."""

    version: Annotated[str, msgspec.Meta(max_length=100)]
    approval: ApprovalMode
    spent: PrivacyCost | None  # None if the ledger cannot be read
    problems: dict[Literal["study file", "ledger", "data", "releases"], str]


ControlRequest = GetDecision | ReportFailure | GetReadiness
ControlResponse = Decision | SiteReadiness | messages.Reply | messages.Refusal


class _Envelope(msgspec.Struct):
    type: str


_CONTROL_TAGS = ("get_decision", "report_failure", "get_readiness")
_envelope_decoder = msgspec.msgpack.Decoder(_Envelope)
_request_decoder: msgspec.msgpack.Decoder[ControlRequest] = msgspec.msgpack.Decoder(ControlRequest)
_response_decoder: msgspec.msgpack.Decoder[ControlResponse] = msgspec.msgpack.Decoder(ControlResponse)


def decode_request(message: bytes) -> ControlRequest | messages.SiteRequest:
    """Decode any message from the coordinator to a site."""
    if messages.decode_message(_envelope_decoder, message).type in _CONTROL_TAGS:
        return messages.decode_message(_request_decoder, message)
    return messages.decode_request(message)


def decode_response(message: bytes) -> ControlResponse | None:
    """Decode a site's response to a control message. Return None if it is malformed."""
    try:
        return messages.decode_message(_response_decoder, message)
    except ProtocolError:
        return None
