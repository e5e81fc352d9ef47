"""Verification of Intel TDX and SGX quotes.

dcap-qvl checks the signatures, the CRLs, the dates, the quoting enclave and the debug bit, and looks up the platform's
TCB status in Intel's collateral. This module adds the checks that dcap-qvl leaves to its caller.

The collateral consists of the TCB info, the quoting enclave's identity and two CRLs. Nothing read from it is trusted
until dcap-qvl has verified it. Its dates are also checked here, so that errors and warnings can state the expiry.
"""

import json
from datetime import datetime
from typing import Any

import msgspec
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from veilsum.attestation import certificates
from veilsum.attestation.certificates import ValidityPeriod
from veilsum.attestation.evidence import (
    Claims,
    EvidenceFiles,
    build_check_error,
    import_extra,
    require_file,
    translate_errors,
)
from veilsum.config.enclave import Policy

# Attributes of dcap-qvl's report, by platform.
_MEASUREMENT_FIELDS = {"tdx": ("mr_td", "rt_mr0", "rt_mr1", "rt_mr2"), "sgx": ("mr_enclave",)}
_DETAIL_FIELDS = {
    "tdx": (
        "rt_mr3",
        "mr_config_id",
        "mr_owner",
        "mr_owner_config",
        "mr_seam",
        "tee_tcb_svn",
        "td_attributes",
    ),
    "sgx": ("mr_signer", "cpu_svn", "attributes"),
}
_SIGNER_CHAIN_FIELDS = ("tcb_info_issuer_chain", "qe_identity_issuer_chain")
# dcap-qvl has a single error type, so the name of the failed check comes from a keyword in its message.
_CHECK_NAMES_BY_KEYWORD = {
    "debug": "debug",
    "revoked": "revocation",
    "chain": "chain",
    "signature": "signature",
    "tcb": "TCB",
}


class _Collateral(msgspec.Struct, frozen=True):
    """Intel's collateral, parsed but not yet verified."""

    dcap_collateral: Any  # a dcap_qvl.QuoteCollateralV3
    root_der: bytes  # the pinned root certificate
    expires: datetime
    evaluation_number: int


class _CollateralMetadata(msgspec.Struct, frozen=True, rename="camel"):
    """The fields that the TCB info and the quoting enclave's identity have in common."""

    issue_date: datetime
    next_update: datetime
    tcb_evaluation_data_number: int


def parse_quote(files: EvidenceFiles) -> Any:
    """Parse quote.bin with dcap-qvl, without verifying it."""
    dcap_qvl = import_extra("dcap_qvl")
    with translate_errors("format", "quote.bin is not a TDX or SGX quote, or it is truncated."):
        return dcap_qvl.parse_quote(require_file(files, "quote.bin"))


def read_measurement(files: EvidenceFiles) -> str:
    """Return the measurement that the quote states, without verifying it."""
    return _format_measurement(parse_quote(files))


def verify_report(files: EvidenceFiles, policy: Policy, at: datetime) -> Claims:
    """Verify the quote and its collateral at the time `at`, and check the TCB status against `policy`."""
    quote = parse_quote(files)
    platform = _get_platform(quote)
    if platform != policy.platform:
        raise build_check_error(
            "platform", f"the quote is from {platform}, but the policy requires {policy.platform}."
        )
    collateral = _load_collateral(files, quote.cert_chain_pem_bytes(), at)
    with translate_errors("quote", "dcap-qvl could not verify the quote."):
        verified = _verify_with_dcap(files["quote.bin"], collateral, at)
    advisories = tuple(verified.advisory_ids)
    _check_status(verified.status, advisories, collateral.evaluation_number, policy)
    details = {name: getattr(quote.report, name).hex() for name in _DETAIL_FIELDS[platform]}
    return Claims(
        policy.platform,
        _format_measurement(quote),
        quote.report.report_data,
        collateral.expires,
        status=verified.status,
        advisories=advisories,
        details={"version": quote.header.version, "tcb_evaluation": collateral.evaluation_number, **details},
    )


def _get_platform(quote: Any) -> str:
    return "tdx" if quote.is_tdx() else "sgx"


def _format_measurement(quote: Any) -> str:
    return ":".join(getattr(quote.report, name).hex() for name in _MEASUREMENT_FIELDS[_get_platform(quote)])


def _load_collateral(files: EvidenceFiles, quote_chain: bytes | None, at: datetime) -> _Collateral:
    """Parse collateral.json, and check its root, its signers and its dates."""
    if "collateral.json" not in files:
        raise build_check_error(
            "files", "the evidence has no collateral.json. Get it with veilsum attest fetch."
        )
    with translate_errors("format", "collateral.json is not Intel's collateral in dcap-qvl's JSON format."):
        fields = json.loads(files["collateral.json"])
        supplied_chain = fields.get("pck_certificate_chain")  # present if the quote contains no chain
        pck_pem = supplied_chain.encode() if supplied_chain else quote_chain or b""
        pck_chain = certificates.load_certificates(pck_pem, "the PCK certificate chain")
        tcb_chain, qe_chain = (
            certificates.load_certificates(fields[name].encode(), name) for name in _SIGNER_CHAIN_FIELDS
        )
        root = certificates.find_pinned_roots([*pck_chain, *tcb_chain, *qe_chain], ["intel"], "Intel")[0]
        signers = [tcb_chain[0], qe_chain[0]]
        for name, signer in zip(_SIGNER_CHAIN_FIELDS, signers, strict=True):
            # Each chip's key also chains to the root, one level lower. A compromised chip must not sign its own status.
            if not certificates.is_issued_by(signer, root):
                raise build_check_error("chain", "the collateral is not signed by Intel's TCB signing key.")
            fields[name] = (signer.public_bytes(Encoding.PEM) + root.public_bytes(Encoding.PEM)).decode()
        dcap_collateral = import_extra("dcap_qvl").QuoteCollateralV3.from_json(json.dumps(fields))
        documents = [
            msgspec.json.decode(text, type=_CollateralMetadata)
            for text in (dcap_collateral.tcb_info, dcap_collateral.qe_identity)
        ]
        crls = [x509.load_der_x509_crl(der) for der in (dcap_collateral.root_ca_crl, dcap_collateral.pck_crl)]
        expires = _check_collateral_dates([*pck_chain, *signers], documents, crls, at)
    # The two documents are signed separately, so a host could pair a new one with an old one.
    evaluation_number = min(document.tcb_evaluation_data_number for document in documents)
    return _Collateral(dcap_collateral, root.public_bytes(Encoding.DER), expires, evaluation_number)


def _check_collateral_dates(
    used_certificates: list[x509.Certificate],
    documents: list[_CollateralMetadata],
    crls: list[x509.CertificateRevocationList],
    at: datetime,
) -> datetime:
    periods = [certificates.get_validity_period(certificate) for certificate in used_certificates]
    periods += [ValidityPeriod(document.issue_date, document.next_update) for document in documents]
    # A CRL that was issued after `at` is acceptable, so only its end restricts the period.
    periods += [ValidityPeriod(periods[0].start, crl.next_update_utc or at) for crl in crls]
    return certificates.check_dates(periods, at, remedy="renew the collateral with veilsum attest fetch")


def _verify_with_dcap(quote: bytes, collateral: _Collateral, at: datetime) -> Any:
    try:
        return import_extra("dcap_qvl").verify_with_root_ca(
            quote, collateral.dcap_collateral, collateral.root_der, int(at.timestamp())
        )
    except ValueError as error:
        message = " ".join(str(error).removeprefix("Verification failed: ").split())
        check_name = next(
            (name for keyword, name in _CHECK_NAMES_BY_KEYWORD.items() if keyword in message.lower()), "quote"
        )
        raise build_check_error(check_name, f"dcap-qvl reports {message[:200]!r}.") from None


def _check_status(status: str, advisories: tuple[str, ...], evaluation_number: int, policy: Policy) -> None:
    if status not in policy.statuses:
        advisory_list = f" ({', '.join(advisories)})" if advisories else ""
        raise build_check_error(
            "TCB status",
            f"Intel rates the platform {status}{advisory_list}. "
            "Update the platform, or add that status to statuses if the risk is acceptable.",
        )
    if evaluation_number < policy.min_tcb_evaluation:
        raise build_check_error(
            "TCB evaluation",
            f"the collateral's evaluation number is {evaluation_number}, below min_tcb_evaluation = "
            f"{policy.min_tcb_evaluation}. Renew it with veilsum attest fetch.",
        )
