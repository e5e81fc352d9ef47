"""Validation of short X.509 certificate chains against the vendors' pinned roots.

This module checks each link itself, because cryptography's path validation implements the Web PKI profile and rejects
AMD's RSA-PSS chains.
"""

import itertools
import threading
import warnings
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, utils

from veilsum.attestation.evidence import build_check_error, translate_errors

# The vendors' root certificates, keyed by the SHA-256 of their DER encoding. No option adds to them.
PINNED_ROOTS = {
    "69d063b45344d26a2e94e1f4210de49ef555308287d4c174445c95639a540bcd": "milan",  # ARK-Milan
    "4c6598d19c18719c5dfd4a7d335f674e5bfe1d8f800cea2cf270c10d103db2f1": "genoa",  # ARK-Genoa
    "1f084161a44bb6d93778a904877d4819cafa5d05ef4193b2ded9dd9c73dd3f6a": "turin",  # ARK-Turin
    "44a0196b2b99f889b8e149e95b807a350e7424964399e885a7cbb8ccfab674d3": "intel",  # Intel SGX Root CA
    "641a0321a3e244efe456463195d606317ed7cdcc3c1756e09893f3c68f79bb5b": "nitro",  # aws.nitro-enclaves, G1
}
MAX_CHAIN_LENGTH = 8
# A Nitro certificate becomes valid seconds before it is used. Freshness comes from the nonce, not from this date.
CLOCK_SKEW = timedelta(minutes=5)

_PEM_MARKER = b"-----BEGIN "
_DER_SEQUENCE_PREFIX = b"\x30\x82"
_warning_filter_lock = threading.Lock()


class ValidityPeriod(NamedTuple):
    """The inclusive period in which a certificate, a CRL or collateral is valid."""

    start: datetime
    end: datetime


def load_certificates(content: bytes, name: str) -> list[x509.Certificate]:
    """Parse one DER certificate or several PEM certificates. Errors refer to `content` as `name`."""
    with (
        translate_errors("format", f"{name} is not a certificate in DER or PEM."),
        _warning_filter_lock,
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings(
            "ignore", "Parsed a serial number"
        )  # AMD's chip certificates have serial number 0
        if _is_pem(content):
            certificates = x509.load_pem_x509_certificates(content)
        else:
            certificates = [x509.load_der_x509_certificate(content)]
    if len(certificates) > MAX_CHAIN_LENGTH:
        raise build_check_error("size", f"{name} contains more than {MAX_CHAIN_LENGTH} certificates.")
    return certificates


def get_root_name(certificate: x509.Certificate) -> str | None:
    """Return the name of `certificate` in PINNED_ROOTS, or None if it is not pinned."""
    return PINNED_ROOTS.get(certificate.fingerprint(hashes.SHA256()).hex())


def find_pinned_roots(
    candidates: Iterable[x509.Certificate], root_names: Collection[str], vendor: str
) -> list[x509.Certificate]:
    """Return the `candidates` that are pinned under one of `root_names`, or fail the `root` check if none is."""
    roots = [certificate for certificate in candidates if get_root_name(certificate) in root_names]
    if not roots:
        raise build_check_error(
            "root", f"the evidence contains no {vendor} root certificate that veilsum pins."
        )
    return roots


def is_issued_by(certificate: x509.Certificate, issuer: x509.Certificate) -> bool:
    """Return whether `certificate` names `issuer` and has a valid signature from it."""
    try:
        certificate.verify_directly_issued_by(issuer)
    except ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm:
        return False
    return True


def check_chain(chain: Sequence[x509.Certificate], at: datetime) -> datetime:
    """Validate `chain`, which runs from a pinned root to a leaf, and return its earliest expiry."""
    with translate_errors("chain", "a certificate is malformed."):
        for depth, (issuer, certificate) in enumerate(itertools.pairwise(chain), 1):
            if not is_issued_by(certificate, issuer):
                raise build_check_error(
                    "chain", f"certificate {depth} below the root is not signed by the preceding certificate."
                )
            if not _may_issue(issuer, intermediate_count=len(chain) - depth - 1):
                raise build_check_error(
                    "chain",
                    f"the issuer of certificate {depth} below the root is not authorized to issue it.",
                )
        periods = [get_validity_period(certificate) for certificate in chain]
        return check_dates(periods, at, remedy="get fresh evidence")


def get_validity_period(certificate: x509.Certificate) -> ValidityPeriod:
    """Return the validity period of `certificate`, in UTC."""
    return ValidityPeriod(certificate.not_valid_before_utc, certificate.not_valid_after_utc)


def check_dates(periods: Collection[ValidityPeriod], at: datetime, remedy: str) -> datetime:
    """Check that all `periods` contain `at`, and return the earliest end. The error suggests `remedy`."""
    start = max(period.start for period in periods)
    end = min(period.end for period in periods)
    if not start - CLOCK_SKEW <= at <= end:
        raise build_check_error(
            "date",
            f"the evidence is valid from {format_time(start)} to {format_time(end)}, but the time is "
            f"{format_time(at)}. Check this machine's clock, or {remedy}.",
        )
    return end


def check_crl(content: bytes, root: x509.Certificate, issuer: x509.Certificate, at: datetime) -> datetime:
    """Check that `content` is a current CRL from `root` that does not revoke `issuer`, and return its expiry."""
    with translate_errors("revocation", "the CRL is malformed."):
        crl = x509.load_pem_x509_crl(content) if _is_pem(content) else x509.load_der_x509_crl(content)
        if crl.issuer != root.subject or not crl.is_signature_valid(root.public_key()):  # type: ignore[arg-type]
            raise build_check_error("revocation", "the CRL is not signed by the chain's root.")
        if crl.get_revoked_certificate_by_serial_number(issuer.serial_number) is not None:
            raise build_check_error("revocation", "the vendor has revoked a certificate in the chain.")
        if crl.next_update_utc is None or at > crl.next_update_utc:
            raise build_check_error(
                "date", f"the CRL is out of date at {format_time(at)}. Renew it with veilsum attest fetch."
            )
        return crl.next_update_utc


def check_signature(leaf: x509.Certificate, signed_data: bytes, r: int, s: int) -> None:
    """Verify the signature (`r`, `s`) by `leaf`, with ECDSA P-384 and SHA-384, which both AMD and AWS use."""
    with translate_errors(
        "signature", "the report was modified, or was not signed by its certificate's key."
    ):
        key = leaf.public_key()
        if not isinstance(key, ec.EllipticCurvePublicKey) or not isinstance(key.curve, ec.SECP384R1):
            raise build_check_error("signature", "the signing key is not on the curve P-384.")
        key.verify(utils.encode_dss_signature(r, s), signed_data, ec.ECDSA(hashes.SHA384()))


def format_time(time: datetime) -> str:
    """Format a UTC time for a message."""
    return f"{time:%Y-%m-%d %H:%M:%S} UTC"


def _is_pem(content: bytes) -> bool:
    return not content.startswith(_DER_SEQUENCE_PREFIX) and _PEM_MARKER in content


def _may_issue(issuer: x509.Certificate, intermediate_count: int) -> bool:
    """Return whether `issuer` is a CA that allows `intermediate_count` further CAs between itself and the leaf."""
    extensions = {type(extension.value): extension.value for extension in issuer.extensions}
    constraints = extensions.get(x509.BasicConstraints)
    key_usage = extensions.get(x509.KeyUsage)
    if constraints is None or not constraints.ca or (key_usage is not None and not key_usage.key_cert_sign):
        return False
    return constraints.path_length is None or intermediate_count <= constraints.path_length
