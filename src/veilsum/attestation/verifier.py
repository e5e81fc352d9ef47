"""Verification of evidence against a policy: the checks that all platforms share, and the simulated platform.

Claim: accepted evidence was signed by the vendor's hardware, with debugging disabled, for code on the allow-list that
requested this report data. Assumption: the vendor's keys and firmware are secure, and the verifier's clock is correct.
Source: the roles of RFC 9334, with the verifier inside the relying party.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from veilsum.attestation import nitro, sev_snp, tdx
from veilsum.attestation.evidence import (
    REPORT_DATA_BYTES,
    Claims,
    Evidence,
    EvidenceFiles,
    build_check_error,
    check_size,
    load_evidence,
    require_file,
)
from veilsum.config.enclave import STATUSES, Platform, Policy, parse_policy
from veilsum.errors import InputError, StudyError

_SIMULATED_LABEL = b"veilsum simulated enclave v1\n"
_SIMULATED_MEASUREMENT = "simulated"


class _PlatformVerifier(NamedTuple):
    """The functions that each platform provides."""

    # Verifies the signatures, and checks the platform's state against the policy at the given time.
    verify_report: Callable[[EvidenceFiles, Policy, datetime], Claims]
    # Returns the measurement that the report states, without verifying it.
    read_measurement: Callable[[EvidenceFiles], str]


def verify(
    folder: str | os.PathLike[str],
    platform: str,
    measurements: Iterable[str] = (),
    at: datetime | str | float | None = None,
    report_data: bytes | None = None,
    *,
    tcb: Mapping[str, Mapping[str, int]] | None = None,
    vmpl: int | None = None,
    require_crl: bool | None = None,
    statuses: Sequence[str] | None = None,
    min_tcb_evaluation: int | None = None,
) -> Claims:
    """Verify the evidence in a directory, offline.

    The policy arguments are the keys of a study's `[enclave]` table.

    Args:
        folder: The evidence directory.
        platform: `"sev-snp"`, `"tdx"`, `"sgx"`, `"nitro"` or `"simulated"`.
        measurements: The allow-list of measurements, in hexadecimal.
        at: The verification time, for auditing old evidence: a datetime, an ISO 8601 string or Unix seconds. It is
            in UTC unless it has a time zone. The default is now.
        report_data: The 64 bytes that the report must bind. Without it, nothing proves that the evidence is fresh.
        tcb: SEV-SNP: the minimum level of each firmware component, by CPU model. By default there is no minimum.
        vmpl: SEV-SNP: the highest VM privilege level number that may request the report. The default is 0.
        require_crl: SEV-SNP: whether to reject evidence without a CRL. The default is false.
        statuses: TDX and SGX: the TCB statuses to accept in addition to `UpToDate`.
        min_tcb_evaluation: TDX and SGX: the minimum `tcbEvaluationDataNumber`. The default is 0.

    Returns:
        The verified claims.

    Raises:
        AttestationError: If the policy is invalid or the evidence fails a check. The message names the check.
        InputError: If `at` or `report_data` has an invalid type or format.
    """
    if not isinstance(report_data, bytes | None):
        raise InputError("report_data must be 64 bytes. To pass hexadecimal digits, use bytes.fromhex.")
    if isinstance(measurements, Iterable) and not isinstance(measurements, str):
        allow_list = list(measurements)
    else:
        allow_list = [measurements] if measurements else []
    platform_options = {
        "tcb": tcb,
        "vmpl": vmpl,
        "require_crl": require_crl,
        "statuses": statuses,
        "min_tcb_evaluation": min_tcb_evaluation,
    }
    table: dict[str, object] = {"platform": platform, "measurements": allow_list}
    table |= {key: value for key, value in platform_options.items() if value is not None}
    try:
        policy = parse_policy(table, deployed=False)
    except StudyError as error:
        raise build_check_error("policy", str(error)) from None
    return verify_evidence(load_evidence(Path(folder), policy.platform), policy, report_data, parse_time(at))


def verify_evidence(
    evidence: Evidence, policy: Policy, report_data: bytes | None, at: datetime | None = None
) -> Claims:
    """Return the claims of `evidence` if it satisfies `policy` and binds `report_data`, or raise `AttestationError`.

    If `report_data` is None, nothing proves that the evidence is fresh. `at` replaces the current time in audits.
    """
    if evidence.platform != policy.platform:
        raise build_check_error(
            "platform",
            f"the evidence is from {evidence.platform!r:.20}, but the policy requires {policy.platform!r}.",
        )
    check_size(evidence.files)
    claims = _VERIFIERS[policy.platform].verify_report(evidence.files, policy, parse_time(at))
    if not policy.simulated and claims.measurement not in policy.measurements:
        raise build_check_error(
            "measurement",
            f"{claims.measurement} is not on the allow-list. Add it to measurements only if you know what it runs.",
        )
    if report_data is not None and (
        len(report_data) != REPORT_DATA_BYTES or claims.report_data != report_data
    ):
        raise build_check_error("report data", "the evidence was created for another nonce, key or study.")
    return claims


def verify_endorsements(evidence: Evidence) -> Claims:
    """Verify that some policy could accept `evidence` now.

    This ignores the measurement and the report data. It is a diagnostic for the enclave's operator, and a site must
    never rely on it.
    """
    check_size(evidence.files)
    most_permissive_policy = Policy(evidence.platform, vmpl=3, statuses=STATUSES)
    return _VERIFIERS[evidence.platform].verify_report(
        evidence.files, most_permissive_policy, datetime.now(UTC)
    )


def read_measurement(evidence: Evidence) -> str:
    """Return the measurement that `evidence` states, without verifying it."""
    return _VERIFIERS[evidence.platform].read_measurement(evidence.files)


def parse_time(at: datetime | str | float | None) -> datetime:
    """Convert a datetime, an ISO 8601 string or Unix seconds to UTC. A naive time is UTC, and None is now."""
    if at is None:
        return datetime.now(UTC)
    try:
        if not isinstance(at, datetime):
            at = datetime.fromisoformat(at) if isinstance(at, str) else datetime.fromtimestamp(at, UTC)
        return at.astimezone(UTC) if at.tzinfo else at.replace(tzinfo=UTC)
    except ValueError, TypeError, OverflowError, OSError:
        raise InputError(
            f"{at!r:.50} is not a valid time. Use ISO 8601, as in 2026-01-31T12:00:00Z."
        ) from None


def create_simulated_report(report_data: bytes) -> dict[str, bytes]:
    """Create evidence for a dry run without hardware. Anyone can create it, so it proves nothing."""
    return {"simulated.bin": _SIMULATED_LABEL + report_data}


def _verify_simulated_report(files: EvidenceFiles, policy: Policy, at: datetime) -> Claims:
    content = require_file(files, "simulated.bin")
    if not content.startswith(_SIMULATED_LABEL) or len(content) != len(_SIMULATED_LABEL) + REPORT_DATA_BYTES:
        raise build_check_error("format", "simulated.bin is not a simulated report.")
    return Claims("simulated", _SIMULATED_MEASUREMENT, content.removeprefix(_SIMULATED_LABEL))


_VERIFIERS: dict[Platform, _PlatformVerifier] = {
    "sev-snp": _PlatformVerifier(sev_snp.verify_report, sev_snp.read_measurement),
    "tdx": _PlatformVerifier(tdx.verify_report, tdx.read_measurement),
    "sgx": _PlatformVerifier(tdx.verify_report, tdx.read_measurement),
    "nitro": _PlatformVerifier(nitro.verify_report, nitro.read_measurement),
    "simulated": _PlatformVerifier(_verify_simulated_report, lambda _: _SIMULATED_MEASUREMENT),
}
