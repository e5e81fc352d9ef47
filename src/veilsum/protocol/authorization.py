"""Analysts' signed authorizations, and the checks that a site and an enclave apply to a proposal.

Claim: a coordinator cannot start, alter or repeat a release by itself. Every attempt needs a listed analyst's signature
on the study, the release (with the bounds and model that it depends on) and a fresh id, and a ledger accepts each id
once. Assumption: the analysts' private keys are secret.
"""

import secrets
from typing import NamedTuple

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from msgspec.structs import replace

from veilsum.analyses import joint
from veilsum.analyses.regression.evaluation import EvaluationRequest
from veilsum.config import identity, overrides
from veilsum.config.identity import RequestRecord
from veilsum.config.requests import Release, SignedAuthorization, validate_release
from veilsum.config.schema import StudyConfig
from veilsum.errors import ProtocolError
from veilsum.plan import Plan
from veilsum.protocol import messages


class AcceptedProposal(NamedTuple):
    """What a party derives from a valid proposal."""

    config: StudyConfig  # with the release's own trust model
    plan: Plan
    context: bytes


def sign_release(
    release: Release, config_digests: dict[str, bytes], analyst: str, private_key: Ed25519PrivateKey
) -> Release:
    """Return `release` with a new authorization from `analyst`."""
    authorization_id = secrets.token_hex(16)
    signature = private_key.sign(_encode_statement(release, config_digests, authorization_id, analyst))
    return replace(release, authorization=SignedAuthorization(authorization_id, analyst, signature))


def accept_proposal(
    config: StudyConfig,
    config_digests: dict[str, bytes],
    proposal: messages.Propose,
    parameter_count: int | None = None,
    *,
    allow_undeclared: bool = False,
) -> AcceptedProposal:
    """Validate `proposal`, and derive its plan from this party's own `config`.

    If `parameter_count` is given, no code that the study names is run. A wrong count gives a different plan digest.
    `allow_undeclared` is as for `check_authorization`.
    """
    if proposal.version != messages.VERSION:
        raise ProtocolError(
            f"It uses protocol version {messages.VERSION}, but the coordinator uses version {proposal.version}. "
            "Install the same version of veilsum on every party."
        )
    check_config_digests(config_digests, proposal.config_digests, "Its")
    release = validate_release(proposal.release)
    check_authorization(config, config_digests, release, allow_undeclared=allow_undeclared)
    plan, _ = joint.plan_release(config, _inline_undeclared_model(config, release), parameter_count)
    if messages.compute_plan_digest(plan) != proposal.plan_digest:
        raise ProtocolError(
            "It derives a different plan for this release. Install the same version of veilsum on every party."
        )
    context = messages.compute_context_digest(config_digests, release, proposal.plan_digest)
    return AcceptedProposal(overrides.apply_trust_override(config, release.request), plan, context)


def check_signature(config: StudyConfig, config_digests: dict[str, bytes], release: Release) -> None:
    """Raise ProtocolError unless an analyst whom `config` lists signed `release` and `config_digests`."""
    analysts = config.deployment.analysts if config.deployment else {}
    authorization = release.authorization
    if authorization is None or authorization.analyst not in analysts:
        raise ProtocolError("The release is not signed by an analyst whom the study lists.")
    statement = _encode_statement(release, config_digests, authorization.id, authorization.analyst)
    if not verify_signature(analysts[authorization.analyst], authorization.signature, statement):
        raise ProtocolError("The analyst's signature does not match the release.")


def check_authorization(
    config: StudyConfig, config_digests: dict[str, bytes], release: Release, *, allow_undeclared: bool = False
) -> None:
    """Raise ProtocolError unless `config` allows `release`. A study without a deployment allows any release.

    `allow_undeclared` has the effect of `interactive = true`. It is for a site whose owner approves each request, and
    for an enclave, which receives nothing from a site that refuses.
    """
    deployment = config.deployment
    if deployment is None:
        return
    check_signature(config, config_digests, release)
    if is_declared(config, release):
        return
    if not (deployment.interactive or allow_undeclared):
        raise ProtocolError(
            "The study does not declare this release. Add it to every copy under [releases], or have every "
            "party set interactive = true."
        )
    if release.request.trust not in (None, config.trust.model, "local"):
        raise ProtocolError(
            f"Only a declared release may rely on {release.request.trust}, which is not the study's trust model."
        )


def check_config_digests(expected: dict[str, bytes], received: dict[str, bytes], owner_label: str) -> None:
    """Raise ProtocolError if the digests differ. `owner_label` is a possessive that begins the message."""
    if differing_parts := identity.find_differing_keys(expected, received):
        raise ProtocolError(
            f"{owner_label} study file differs in {', '.join(differing_parts[:5]):.300}. Agree on one file."
        )


def verify_signature(public_key: bytes, signature: bytes, statement: bytes) -> bool:
    """Return whether `signature` is a valid Ed25519 signature on `statement`."""
    try:
        Ed25519PublicKey.from_public_bytes(public_key).verify(signature, statement)
    except InvalidSignature:
        return False
    return True


def is_declared(config: StudyConfig, release: Release) -> bool:
    """Return whether `config` declares the request of `release` under its name."""
    declared_release = config.releases.get(release.name or "")
    if declared_release is None:
        return False
    declared_record = RequestRecord.from_request(config, declared_release.request)
    return declared_record.find_difference(RequestRecord.from_request(config, release.request)) is None


def _inline_undeclared_model(config: StudyConfig, release: Release) -> Release:
    """Replace the name of an evaluated model that `config` does not declare by the signed model itself."""
    request = release.request
    if not isinstance(request, EvaluationRequest) or not isinstance(request.model, str):
        return release
    if release.model is None or request.model in config.releases:
        return release
    return replace(release, request=replace(request, model=release.model))


def _encode_statement(
    release: Release, config_digests: dict[str, bytes], authorization_id: str, analyst: str
) -> bytes:
    content = [config_digests, identity.encode_release(release), authorization_id, analyst]
    return b"veilsum order 2\0" + identity.compute_digest(content)
