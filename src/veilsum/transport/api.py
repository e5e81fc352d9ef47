"""The coordinator's HTTP API: routes, headers, size limits, the login statement and the analyst's messages.

docs/protocol.md specifies the wire format. A client validates that each reply is well formed and matches its request.
It cannot verify that the numbers in the reply are correct.
"""

import functools
import importlib.metadata
from collections.abc import Iterable
from decimal import Decimal
from typing import Annotated, Literal, Self

import msgspec

from veilsum import errors
from veilsum.accounting import PrivacyCost
from veilsum.analyses import registry
from veilsum.analyses.registry import AnyRequest
from veilsum.config import identity
from veilsum.config.requests import Release
from veilsum.config.schema import DeploymentConfig, StudyConfig
from veilsum.ledger import LedgerEntry
from veilsum.protocol import messages

HEALTH_PATH = "/health"
ENROLLMENT_PATH = "/enroll"
SITE_PATH = f"/v{messages.VERSION}/site"
ANALYST_PATH = f"/v{messages.VERSION}/analyst"

CHALLENGE_HEADER = "veilsum-challenge"
MESSAGE_ID_HEADER = "veilsum-message"
VERSION_HEADER = "veilsum-protocol"  # in a 426 response: the protocol version of the coordinator
INSTANCE_HEADER = "veilsum-instance"  # a random id of the process of a site or of the enclave
PREFER_HEADER = "prefer"  # RFC 7240
PREFER_NO_WAIT = "wait=0"
CREDENTIAL_PREFIX = "Veilsum "

MAX_MESSAGE_BYTES = 256 * 2**20
MAX_ANALYST_REQUEST_BYTES = 4 * 2**20
MAX_PAGE_ENTRIES = 200
POLL_TIMEOUT_SECONDS = 20

_MAX_REASON_LENGTH = 4000
_MAX_NAMED_SITES = 10
# No sum of valid privacy amounts lies outside these limits.
_MAX_AMOUNT = Decimal("1e30")
_MIN_AMOUNT_EXPONENT = -100


class RequestDeclined(errors.PartyError):
    """A site's owner declined the release. Nothing was charged."""


_DEFAULT_ERROR_KIND = "party"
_ERROR_TYPES: dict[str, type[errors.Error]] = {
    "budget": errors.BudgetExceeded,
    "input": errors.QueryError,
    "attestation": errors.AttestationError,
    "declined": RequestDeclined,
}


class _AnalystMessage(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The base of the analyst's messages. Each subclass sets an explicit `tag`, encoded under the key "type"."""


class SubmitRelease(_AnalystMessage, frozen=True, tag="submit_release"):
    """Requests a release. The client repeats it until it is done; the authorization's id makes it idempotent.

    It attaches to an equivalent release that is under way, unless both are unnamed and have the same `client_id`.
    """

    config_digests: dict[str, bytes]
    release: Release[AnyRequest]
    client_id: Annotated[str, msgspec.Meta(max_length=32)] = ""
    declarations: dict[
        str, Release[AnyRequest]
    ] = {}  # the analyst's [releases], which the coordinator may lack
    is_waiting: bool = True  # if false, the reply is the progress, at once


class GetStoredRelease(_AnalystMessage, frozen=True, tag="get_stored_release"):
    """Requests the stored answer of a named release. It carries no authorization, so it is never charged."""

    config_digests: dict[str, bytes]
    release: Release[AnyRequest]


class GetEntry(_AnalystMessage, frozen=True, tag="get_entry"):
    """Requests the answered entry of the release `name`. The reply is a `LedgerPage` with zero or one entries."""

    name: str


class CheckReleases(_AnalystMessage, frozen=True, tag="check_releases"):
    """Requests a check that `releases`, which the analyst's study file declares, can all be made."""

    config_digests: dict[str, bytes]
    releases: dict[str, Release[AnyRequest]] = {}


class RunPreflight(_AnalystMessage, frozen=True, tag="run_preflight"):
    """Requests a `PreflightReport`, for which every site checks itself and `releases`. It is never charged."""

    config_digests: dict[str, bytes]
    releases: dict[str, Release[AnyRequest]] = {}


class RecoverEntries(_AnalystMessage, frozen=True, tag="recover_entries"):
    """Requests that the coordinator import the charges and answers that only the sites' ledgers have."""


class GetLedgerPage(_AnalystMessage, frozen=True, tag="get_ledger_page"):
    """Requests the spent budget and up to `limit` ledger entries whose number is greater than `after`."""

    after: int = 0
    limit: int = 0


class GetWeights(_AnalystMessage, frozen=True, tag="get_weights"):
    """Requests a `WeightsPage` of the file of a released network."""

    sha256: str
    offset: int


class WeightsPage(_AnalystMessage, frozen=True, tag="weights_page"):
    """Part of a network's file. The client checks the whole against the hash in the answer."""

    content: bytes


class GetStatus(_AnalystMessage, frozen=True, tag="get_status"):
    """Requests a `DeploymentStatus`."""


class ReleaseRunning(_AnalystMessage, frozen=True, tag="release_progress"):
    """The progress of a release that is queued, waiting or running."""

    completed_steps: int
    step_count: int
    awaiting_approval: tuple[str, ...] = ()  # the sites whose owners have not decided
    interruption: str = ""  # why it cannot continue until a party returns


class ReleaseDone(_AnalystMessage, frozen=True, tag="release_completed"):
    """The ledger entry of a completed release."""

    entry: LedgerEntry[AnyRequest]
    replayed: bool
    receipts: dict[str, dict[int, bytes]] = {}  # signatures by release name and site index


class LedgerPage(_AnalystMessage, frozen=True, tag="ledger_page"):
    """The spent budget and the requested ledger entries."""

    spent: PrivacyCost
    entries: list[LedgerEntry[AnyRequest]] = []
    receipts: dict[str, dict[int, bytes]] = {}  # signatures by release name and site index


class SiteStatus(msgspec.Struct, frozen=True):
    """The connection state of one site, or of the enclave."""

    online: bool
    silent_seconds: float | None  # None if the site has never connected
    received_bytes: int
    duplicate: str = ""  # describes a second process that recently connected with the same key


class PendingRelease(msgspec.Struct, frozen=True):
    """A release that is queued, waiting or running."""

    name: str | None
    analyst: str
    progress: ReleaseRunning


class DeploymentStatus(_AnalystMessage, frozen=True, tag="status"):
    """The state of each site, the releases under way, and the spent budget."""

    sites: dict[str, SiteStatus]
    pending_releases: list[PendingRelease]
    spent: PrivacyCost


CheckName = Literal["connection", "version", "study file", "ledger", "budget", "data", "releases", "approval"]


class Finding(msgspec.Struct, frozen=True):
    """The outcome of one check. An error prevents releases; a warning does not."""

    party: str
    check: CheckName
    level: Literal["ok", "warning", "error"]
    detail: str = ""


class PreflightReport(_AnalystMessage, frozen=True, tag="preflight_report"):
    """The status of the deployment, and the checks of every party."""

    status: DeploymentStatus
    findings: list[Finding]


class RecoveryDone(_AnalystMessage, frozen=True, tag="recovery_done"):
    """The number of charges and answers that the coordinator imported."""

    imported_count: int


class RequestFailed(_AnalystMessage, frozen=True, tag="error"):
    """An error at the coordinator. `kind` selects the exception type that the client raises."""

    kind: str
    reason: str

    @classmethod
    def from_error(cls, error: errors.Error) -> Self:
        for kind, error_type in _ERROR_TYPES.items():
            if isinstance(error, error_type):
                return cls(kind, str(error))
        return cls(_DEFAULT_ERROR_KIND, str(error))

    def to_error(self) -> errors.Error:
        error_type = _ERROR_TYPES.get(self.kind, errors.PartyError)
        return error_type(self.reason[:_MAX_REASON_LENGTH])


AnalystRequest = (
    SubmitRelease
    | GetStoredRelease
    | GetEntry
    | CheckReleases
    | GetLedgerPage
    | GetStatus
    | RunPreflight
    | RecoverEntries
    | GetWeights
)
AnalystResponse = (
    ReleaseRunning
    | ReleaseDone
    | LedgerPage
    | DeploymentStatus
    | PreflightReport
    | RecoveryDone
    | WeightsPage
    | RequestFailed
)

analyst_request_decoder = msgspec.msgpack.Decoder(AnalystRequest)
analyst_response_decoder = msgspec.msgpack.Decoder(AnalystResponse)


@functools.cache
def get_package_version() -> str:
    """Return the installed version of veilsum."""
    try:
        return importlib.metadata.version("veilsum")
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


def require_deployment(config: StudyConfig) -> DeploymentConfig:
    """Return the deployment settings of `config`. Raise StudyError if it has none."""
    if config.deployment is None:
        raise errors.StudyError(
            "This study is not a deployment. Add [coordinator] and [analysts]: see docs/deploy.md."
        )
    return config.deployment


def get_worker_keys(config: StudyConfig) -> dict[str, bytes]:
    """Return the public key of each party that polls for messages, in index order: the sites, then the enclave."""
    worker_keys = {site.name: site.key or b"" for site in config.sites}
    if config.enclave:
        worker_keys["[enclave]"] = config.enclave.key or b""
    return worker_keys


def format_site_names(names: Iterable[str]) -> str:
    """Return "site 'a'" or "sites 'a', 'b'", with at most `_MAX_NAMED_SITES` names."""
    quoted_names = [repr(name) for name in names]
    text = f"{'site' if len(quoted_names) == 1 else 'sites'} {', '.join(quoted_names[:_MAX_NAMED_SITES])}"
    if len(quoted_names) > _MAX_NAMED_SITES:
        text += f" and {len(quoted_names) - _MAX_NAMED_SITES} more"
    return text


def build_login_statement(config: StudyConfig, challenge: str) -> bytes:
    """Return the bytes that a party signs to log in.

    They include the study's name and url, so one coordinator cannot relay the signature to another.
    """
    url = require_deployment(config).url
    return b"veilsum login 1\0" + identity.compute_digest([config.name, url, challenge])


def describe_version_mismatch(coordinator_version: str, client_version: str) -> str:
    return (
        f"The coordinator uses protocol version {coordinator_version}, but the party that contacted it uses version "
        f"{client_version}. Install the same version of veilsum on every party."
    )


def decode_reply(body: bytes) -> AnalystResponse:
    """Decode and validate a reply from the coordinator. If it is a `RequestFailed`, raise the error that it reports."""
    reply: AnalystResponse = messages.decode_message(analyst_response_decoder, body)
    match reply:
        case RequestFailed():
            raise reply.to_error()
        case ReleaseRunning():
            require_valid_reply(0 <= reply.completed_steps <= reply.step_count)
        case ReleaseDone():
            require_valid_reply(reply.entry.answer is not None and _is_valid_entry(reply.entry))
        case LedgerPage():
            require_valid_reply(are_valid_costs([reply.spent]) and all(map(_is_valid_entry, reply.entries)))
        case DeploymentStatus():
            require_valid_reply(are_valid_costs([reply.spent]))
        case PreflightReport():
            require_valid_reply(are_valid_costs([reply.status.spent]))
    return reply


def expect_reply[T](reply: object, expected_type: type[T]) -> T:
    """Return `reply`. Raise ProtocolError if it is not an `expected_type`."""
    require_valid_reply(isinstance(reply, expected_type))
    assert isinstance(reply, expected_type)
    return reply


def require_valid_reply(condition: bool) -> None:
    """Raise ProtocolError unless `condition` holds."""
    if not condition:
        raise errors.ProtocolError(
            "The coordinator's reply does not match the request. Check that both run the same version of veilsum."
        )


def _is_valid_entry(entry: LedgerEntry) -> bool:
    if entry.answer is not None:
        try:
            msgspec.json.decode(entry.answer.decode(), type=registry.StoredAnswer)
        except msgspec.DecodeError, ValueError, RecursionError:
            return False
    charge = entry.charge
    fallback_budget = PrivacyCost(charge.fallback_epsilon or Decimal(0))
    return are_valid_costs([charge.cost, charge.request_record.request.cost, fallback_budget])


def are_valid_costs(costs: Iterable[PrivacyCost]) -> bool:
    """Return whether `costs`, which another party sent, are safe to add, compare and format."""
    return all(
        _is_valid_amount(amount)
        for cost in costs
        for amount in msgspec.structs.astuple(cost)
        if isinstance(amount, Decimal)
    )


def _is_valid_amount(amount: Decimal) -> bool:
    if not amount.is_finite():
        return False
    return 0 <= amount < _MAX_AMOUNT and int(amount.as_tuple().exponent) >= _MIN_AMOUNT_EXPONENT
