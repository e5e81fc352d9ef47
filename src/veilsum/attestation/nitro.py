"""Verification of AWS Nitro Enclaves attestation documents.

Claim: AWS's hypervisor signed these registers and this user data, for an enclave that is not in debug mode.
Assumption: AWS is honest and its hypervisor is secure. Source: COSE_Sign1, RFC 9052 section 4.
"""

import collections
import io
from datetime import datetime
from typing import Annotated, Literal, NoReturn

import msgspec

from veilsum.attestation import certificates
from veilsum.attestation.evidence import (
    Claims,
    EvidenceFiles,
    build_check_error,
    import_extra,
    require_file,
    translate_errors,
)
from veilsum.config.enclave import Policy

MAX_DOCUMENT_BYTES = 2**15  # the device's response buffer has 12,288 bytes
_MEASURED_PCR_COUNT = 3
_SIGN1_TAG = b"\xd2"
_ALGORITHM_LABEL = 1
_CRITICAL_LABEL = 2
_ES384 = -35

_CoseHeader = dict[int | str, object]


class CoseSign1(msgspec.Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """The COSE_Sign1 envelope of a document."""

    protected: bytes
    unprotected: _CoseHeader
    payload: bytes
    signature: Annotated[bytes, msgspec.Meta(min_length=96, max_length=96)]


class NitroDocument(msgspec.Struct, frozen=True):
    """The payload of an attestation document."""

    module_id: str
    digest: Literal["SHA384"]
    timestamp: int
    pcrs: dict[int, bytes]
    certificate: bytes
    cabundle: Annotated[list[bytes], msgspec.Meta(min_length=1, max_length=certificates.MAX_CHAIN_LENGTH)]
    user_data: bytes | None = None
    nonce: bytes | None = None
    public_key: bytes | None = None


def decode_cbor[T](content: bytes, item_type: type[T]) -> T:
    """Decode exactly one CBOR item. Tags and duplicate keys are rejected, so the encoding is unambiguous."""
    cbor2 = import_extra("cbor2")
    stream = io.BytesIO(content)
    tag_decoders: dict[int, object] = collections.defaultdict(lambda: _reject_tag)
    with translate_errors("format", "this is not a Nitro attestation document, or it is truncated."):
        item = cbor2.load(stream, semantic_decoders=tag_decoders, allow_duplicate_keys=False, max_depth=8)
        if stream.tell() != len(content):
            raise build_check_error("format", "the document has trailing bytes.")
        return msgspec.convert(item, item_type, builtin_types=(bytes,))


def read_measurement(files: EvidenceFiles) -> str:
    """Return the measurement that the document states, without verifying it."""
    document = decode_cbor(_parse_sign1(files).payload, NitroDocument)
    return _format_measurement(_get_measured_pcrs(document))


def verify_report(files: EvidenceFiles, policy: Policy, at: datetime) -> Claims:
    """Verify the document and its certificates at the time `at`. `policy` has no Nitro-specific keys."""
    sign1 = _parse_sign1(files)
    header = decode_cbor(sign1.protected, _CoseHeader)
    if header.get(_ALGORITHM_LABEL) != _ES384 or _CRITICAL_LABEL in header:
        raise build_check_error(
            "signature", "the document is not signed with ES384, or has critical headers."
        )
    document = decode_cbor(sign1.payload, NitroDocument)
    chain = [
        certificates.load_certificates(content, "an entry of the document's chain")[0]
        for content in [*document.cabundle, document.certificate]
    ]
    certificates.find_pinned_roots(chain[:1], ["nitro"], "AWS")
    expires = certificates.check_chain(chain, at)
    signed_data = import_extra("cbor2").dumps(["Signature1", sign1.protected, b"", sign1.payload])
    certificates.check_signature(
        chain[-1], signed_data, r=int.from_bytes(sign1.signature[:48]), s=int.from_bytes(sign1.signature[48:])
    )
    measured_pcrs = _get_measured_pcrs(document)
    if not all(any(pcr) for pcr in measured_pcrs):
        raise build_check_error(
            "debug", "PCR0, PCR1 or PCR2 is zero, as in debug mode. Run the enclave without --debug-mode."
        )
    other_pcrs = {
        f"pcr{index}": pcr
        for index, pcr in document.pcrs.items()
        if index >= _MEASURED_PCR_COUNT and any(pcr)
    }
    optional_fields = {"nonce": document.nonce, "public_key": document.public_key, **other_pcrs}
    return Claims(
        "nitro",
        _format_measurement(measured_pcrs),
        document.user_data or b"",
        expires,
        details={
            "module_id": document.module_id,
            "timestamp_ms": document.timestamp,
            **{name: value.hex() for name, value in optional_fields.items() if value},
        },
    )


def _reject_tag(*_: object) -> NoReturn:
    raise ValueError("CBOR tags are not allowed")


def _parse_sign1(files: EvidenceFiles) -> CoseSign1:
    content = require_file(files, "document.cbor")
    if len(content) > MAX_DOCUMENT_BYTES:
        raise build_check_error("size", f"a Nitro document has at most {MAX_DOCUMENT_BYTES:,} bytes.")
    return decode_cbor(content.removeprefix(_SIGN1_TAG), CoseSign1)


def _get_measured_pcrs(document: NitroDocument) -> list[bytes]:
    for index in range(_MEASURED_PCR_COUNT):
        if len(document.pcrs.get(index, b"")) != 48:
            raise build_check_error("register", f"PCR{index} is missing or is not a SHA-384 digest.")
    return [document.pcrs[index] for index in range(_MEASURED_PCR_COUNT)]


def _format_measurement(pcrs: list[bytes]) -> str:
    return ":".join(pcr.hex() for pcr in pcrs)
