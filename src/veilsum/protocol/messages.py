"""The messages between the coordinator, the sites and an enclave, and the digests that bind them to one release.

Secure aggregation's own messages travel in their `body` fields. docs/protocol.md describes the wire format.
"""

import itertools
from collections.abc import Callable, Generator, Mapping
from fractions import Fraction
from typing import Annotated, Any, Literal

import msgspec

from veilsum.analyses.registry import AnyRequest
from veilsum.config import identity
from veilsum.config.requests import Release
from veilsum.errors import AttestationError, BudgetExceeded, DataError, Error, ProtocolError
from veilsum.ledger.history import SpendingHistory
from veilsum.plan import Plan

VERSION = 3
MAX_LISTED_RELEASES = 1000
MAX_STATEMENT_BYTES = 2**11

# Selects the transport's timeout. Only "step" has a charge at stake.
type Stage = Literal["propose", "step", "close"]

# Called with messages by party index, the stage, and the maximum size of an honest reply in bytes. Returns the replies
# that arrived in time. An enclave's index follows the last site's.
type Transport = Callable[[dict[int, bytes], Stage, int], dict[int, bytes]]

# A coroutine that yields messages by site index, receives the replies, and returns a T.
type Rounds[T] = Generator[dict[int, bytes], Mapping[int, bytes], T]

ReleaseId = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{32}\Z")]  # it becomes part of a file name
ReleaseIds = Annotated[list[ReleaseId], msgspec.Meta(max_length=MAX_LISTED_RELEASES)]
Statement = Annotated[bytes, msgspec.Meta(max_length=MAX_STATEMENT_BYTES)]  # a site's signed totals, or empty
Index = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
RefusalKind = Literal["budget", "data", "attestation", "restarted", "pending", "declined", "other"]


class NoAttemptError(ProtocolError):
    """A message continues an attempt that this party does not have, as after a restart."""

    refusal_kind = "restarted"


class ProtocolMessage(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Each subclass sets an explicit `tag`, which is encoded under the key "type"."""


# From the coordinator to a site.


class Propose(ProtocolMessage, frozen=True, tag="propose"):
    """Starts an attempt at a release, and ends any earlier attempt."""

    version: int
    config_digests: dict[str, bytes]
    release: Release[AnyRequest]
    plan_digest: bytes
    body: bytes
    receipts: dict[str, dict[int, bytes]] = {}  # signatures by release name and site index
    release_id: ReleaseId | None = (
        None  # names the charge in every attempt; by default, the authorization's id
    )
    first_step: Index = 0


class GetState(ProtocolMessage, frozen=True, tag="get_state"):
    """Precedes each proposal, and ends any earlier attempt. The reply's body is a `SiteState`."""

    release_id: ReleaseId | None = None
    unanswered_ids: ReleaseIds = []  # in the coordinator's ledger
    statement: Statement = b""  # the latest that the site sent


class GetEntries(ProtocolMessage, frozen=True, tag="get_entries"):
    """Requests a page of the site's ledger. The reply's body is a list of entries."""

    after: Index


class GetReceipts(ProtocolMessage, frozen=True, tag="get_receipts"):
    """Requests a signature on the recorded answer of each named release. The reply's body is a `Receipts`."""

    names: Annotated[list[str], msgspec.Meta(max_length=1001)]  # `using` and one model


class Continue(ProtocolMessage, frozen=True, tag="continue"):
    """Carries the next secure aggregation message."""

    body: bytes


class Close(ProtocolMessage, frozen=True, tag="close"):
    """Ends the attempt, at a site or at an enclave."""

    answer: bytes | None  # as the coordinator reports it; None if the attempt failed
    release_id: ReleaseId | None = None  # by default, that of the current attempt
    is_abandoned: bool = False  # whether the release will never be resumed
    is_uncharged: bool = False  # whether the coordinator has no charge for it


# From a site to the coordinator.


class Reply(ProtocolMessage, frozen=True, tag="reply"):
    body: bytes = b""
    statement: Statement = b""  # set in the reply that follows a charge


class SiteState(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What a site has recorded. None of it depends on the site's rows."""

    step_index: Index | None  # the last step of `GetState.release_id` to which it contributed
    absent: tuple[Index, ...] | None  # the sites outside the survivor list that it signed for that step
    open_ids: ReleaseIds  # the releases that it could resume
    answered_ids: ReleaseIds  # those of `GetState.unanswered_ids` that it has an answer for
    last_release_id: ReleaseId | None
    statement: Statement  # empty if its totals equal those in `GetState.statement`
    history: SpendingHistory


class Refusal(ProtocolMessage, frozen=True, tag="refusal"):
    """Ends the attempt. Of the data, `reason` reveals only whether it could be loaded."""

    kind: RefusalKind
    reason: str


# From the coordinator to an enclave.


class BeginRelease(ProtocolMessage, frozen=True, tag="begin_release"):
    """Starts an attempt at a release, and ends any earlier attempt."""

    proposal: Propose
    nonces: bytes  # by site index: a nonce, and a commitment to the site's seed
    parameter_count: Annotated[int, msgspec.Meta(ge=0, le=2**32)]  # of the first step


class RunStep(ProtocolMessage, frozen=True, tag="run_step"):
    parameters: bytes


class SiteReplies(ProtocolMessage, frozen=True, tag="site_replies"):
    replies: dict[int, bytes]  # encrypted to the enclave, by site index


# From an enclave to the coordinator, which can also receive a `Refusal`.


class ForwardToSites(ProtocolMessage, frozen=True, tag="forward_to_sites"):
    """Messages to relay, by site index. The enclave expects `SiteReplies` next."""

    outgoing: dict[int, bytes]


class EnclaveOutput(ProtocolMessage, frozen=True, tag="enclave_output"):
    """After a step, each group's noisy total and the indices of the sites that contributed to it."""

    totals: tuple[tuple[bytes, tuple[int, ...]], ...] = ()


class MissingSites(ProtocolMessage, frozen=True, tag="missing_sites"):
    """Ends the attempt, because more sites dropped out than the study allows."""

    sites: tuple[int, ...]


Receipts = list[bytes | None]  # in the order of `GetReceipts.names`; None where the site has no record
SiteRequest = GetState | GetEntries | GetReceipts | Propose | Continue | Close
SiteResponse = Reply | Refusal
EnclaveRequest = BeginRelease | RunStep | SiteReplies | Close
EnclaveResponse = ForwardToSites | EnclaveOutput | MissingSites | Refusal

encode_message = msgspec.msgpack.encode

enclave_request_decoder: msgspec.msgpack.Decoder[EnclaveRequest] = msgspec.msgpack.Decoder(EnclaveRequest)
enclave_response_decoder: msgspec.msgpack.Decoder[EnclaveResponse] = msgspec.msgpack.Decoder(EnclaveResponse)
_site_request_decoder: msgspec.msgpack.Decoder[SiteRequest] = msgspec.msgpack.Decoder(SiteRequest)
_site_response_decoder: msgspec.msgpack.Decoder[SiteResponse] = msgspec.msgpack.Decoder(SiteResponse)


def decode_message[T](decoder: msgspec.msgpack.Decoder[T], message: bytes) -> T:
    """Decode an untrusted `message`. The ProtocolError for a malformed one quotes none of it."""
    try:
        return decoder.decode(message)
    except msgspec.DecodeError, ValueError, ArithmeticError, RecursionError:
        raise ProtocolError("A message is malformed. Check that all parties run one version.") from None


def decode_request(message: bytes) -> SiteRequest:
    """Decode a message from the coordinator to a site."""
    return decode_message(_site_request_decoder, message)


def decode_response(message: bytes) -> SiteResponse | None:
    """Decode a site's response. Return None if it is malformed, which counts as no response."""
    try:
        return decode_message(_site_response_decoder, message)
    except ProtocolError:
        return None


def decode_body[T](response: SiteResponse | None, body_type: type[T]) -> T | None:
    """Decode the body of a reply. Return None for a refusal or a malformed reply."""
    if not isinstance(response, Reply):
        return None
    try:
        return decode_message(msgspec.msgpack.Decoder(body_type), response.body)
    except ProtocolError:
        return None


def decode_receipts(message: bytes) -> Receipts:
    """Return the signatures in a reply to `GetReceipts`. A refusal or a malformed reply has none."""
    return decode_body(decode_response(message), Receipts) or []


def build_refusal(error: Error) -> Refusal:
    """Convert `error` to a refusal. The text of a DataError may quote a cell, so it is never sent."""
    if isinstance(error, DataError):
        return Refusal("data", "Its data is not ready. Its owner can see why.")
    if isinstance(error, AttestationError):
        return Refusal("attestation", str(error))
    if isinstance(error, BudgetExceeded):
        return Refusal("budget", str(error))
    return Refusal(getattr(error, "refusal_kind", "other"), str(error))


def compute_plan_digest(plan: Plan) -> bytes:
    """Return a digest of each step's aggregate, dimensions, sensitivities and noise.

    Parties with different plans would add incompatible sums and noise shares. The encoding holds tags and field
    values in declaration order, and no Python name or message text.
    """
    encoded_steps = []
    for step, repeats in itertools.groupby(plan.steps):
        aggregate = step.aggregate
        dimensions = [
            aggregate.output_size,
            aggregate.parameter_count,
            aggregate.l1_sensitivity,
            aggregate.l2_sensitivity_squared,
        ]
        encoded_steps.append(_encode_plan_value([aggregate, dimensions, step.noise, len(list(repeats))]))
    return identity.compute_digest(encoded_steps)


def compute_context_digest(config_digests: dict[str, bytes], release: Release, plan_digest: bytes) -> bytes:
    """Return a digest of a signed release, its study and its plan."""
    encoded_authorization = None
    if authorization := release.authorization:
        encoded_authorization = [authorization.id, authorization.analyst, authorization.signature]
    encoded_release = identity.encode_release(release)
    return identity.compute_digest(
        ["veilsum release", VERSION, config_digests, encoded_release, encoded_authorization, plan_digest]
    )


def compute_attempt_context(context_digest: bytes, proposal: Propose) -> bytes:
    """Return the context to which every signature and key of an attempt is bound.

    It covers the release's id and the first step, so all sites in a sum use the same charge and the same step of it.
    """
    return identity.compute_digest(
        ["veilsum attempt", context_digest, get_release_id(proposal), proposal.first_step]
    )


def get_release_id(proposal: Propose) -> str:
    """Return the id under which each party records the proposed release."""
    if proposal.release_id is not None:
        return proposal.release_id
    if proposal.release.authorization is None:
        raise ProtocolError("The proposal has neither a release_id nor an authorization.")
    return proposal.release.authorization.id


def _encode_plan_value(value: Any) -> object:
    """Encode a struct as `[tag, *fields]`. Round real numbers, whose last digits may differ between machines."""
    if isinstance(value, float):
        return f"{value:.10g}"
    if isinstance(value, Fraction):  # a noise parameter, which numerical calibration may have produced
        return f"{float(value):.6g}"
    if isinstance(value, list | tuple):
        return [_encode_plan_value(item) for item in value]
    if isinstance(value, msgspec.Struct):
        return _encode_plan_value([value.tag, *msgspec.structs.astuple(value)])  # type: ignore[attr-defined]
    return value
