"""Parsing and verification of AMD SEV-SNP attestation reports.

Claim: an accepted report was signed by a key that AMD certifies for the firmware levels that the report states.
Assumption: AMD's keys are secure, and so is firmware at or above the policy's minimum levels.
Source: AMD's SEV-SNP firmware ABI (56860), and its VCEK certificate and KDS interface specification (57230).
"""

import struct
import uuid
from datetime import datetime

import msgspec
from cryptography import x509

from veilsum.attestation import certificates
from veilsum.attestation.evidence import (
    ENDORSEMENT_FILES,
    Claims,
    EvidenceFiles,
    build_check_error,
    require_file,
    translate_errors,
)
from veilsum.config.enclave import GENERATIONS, MinimumTcb, Policy
from veilsum.config.validation import get_encoded_fields

# The layout of a report.
_REPORT_SIZE = 0x4A0
_SIGNED_SIZE = 0x2A0
_PADDING_OFFSET = 0x330
_TCB_OFFSETS = {"reported": 0x180, "current": 0x38, "committed": 0x1E0, "launch": 0x1F0}
_COMPONENT_OFFSETS = {"bootloader": 0, "tee": 1, "snp": 6, "microcode": 7}
_TURIN_COMPONENT_OFFSETS = {"fmc": 0, "bootloader": 1, "tee": 2, "snp": 3, "microcode": 7}
_SIGNERS = {0: "vcek", 1: "vlek"}
_ECDSA_P384_SHA384 = 1
_POLICY_MIGRATION_AGENT = 1 << 18
_POLICY_DEBUG = 1 << 19

# The layout of the host's certificate table.
_TABLE_ENTRY = struct.Struct("<16sII")  # GUID, offset and length
_FILE_NAMES_BY_GUID = {
    uuid.UUID("63da758d-e664-4564-adc5-f4b93be8accd"): "vcek.der",
    uuid.UUID("a8074bc2-a25a-483e-aae6-39c045a0b8a1"): "vlek.der",
    uuid.UUID("4ab7b379-bbac-4fe4-a02f-05aef327c782"): "ask.der",
    uuid.UUID("c0b406a4-a803-4952-9743-3fb6014cd0ae"): "ark.der",
    uuid.UUID("92f81bc3-5811-4d3d-97ff-d19f88dc67ea"): "crl.der",
}

# AMD's certificate extensions, relative to the prefix.
_AMD_OID_PREFIX = "1.3.6.1.4.1.3704.1."
_TCB_OIDS = {"bootloader": "3.1", "tee": "3.2", "snp": "3.3", "microcode": "3.8", "fmc": "3.9"}
_HARDWARE_ID_OID = "4"
_PROVIDER_ID_OID = "5"


class SnpReport(msgspec.Struct, frozen=True):
    """The fields of an attestation report."""

    signed_data: bytes
    signature_r: int
    signature_s: int
    version: int
    guest_policy: int
    vmpl: int
    platform_info: int
    signer: str  # "vcek" or "vlek"
    report_data: bytes
    measurement: bytes
    host_data: bytes
    chip_id: bytes
    cpuid: tuple[int, ...]  # family, model and stepping; empty in version 2

    def get_tcb_levels(self, generation: str) -> dict[str, dict[str, int]]:
        """Return the level of each firmware component in the reported, current, committed and launch TCB."""
        component_offsets = _TURIN_COMPONENT_OFFSETS if generation == "turin" else _COMPONENT_OFFSETS
        return {
            tcb_name: {
                name: self.signed_data[tcb_offset + offset] for name, offset in component_offsets.items()
            }
            for tcb_name, tcb_offset in _TCB_OFFSETS.items()
        }

    def get_hardware_id(self, generation: str) -> bytes:
        """Return the chip ID as AMD's certificates state it."""
        return self.chip_id[:8] if generation == "turin" else self.chip_id


def parse_report(files: EvidenceFiles) -> SnpReport:
    """Parse report.bin, without verifying it."""
    content = require_file(files, "report.bin")

    def read_integer(offset: int, size: int) -> int:
        return int.from_bytes(content[offset : offset + size], "little")

    if len(content) < _REPORT_SIZE or any(content[_PADDING_OFFSET:]):
        raise build_check_error(
            "format",
            f"a SEV-SNP report has {_REPORT_SIZE:,} bytes and ends in zeros, but report.bin does not.",
        )
    version = read_integer(0, 4)
    if not 2 <= version <= 5:
        raise build_check_error(
            "format", f"the report has version {version}, but veilsum reads versions 2 to 5."
        )
    signer = _SIGNERS.get(read_integer(0x48, 4) >> 2 & 7)
    if signer is None or read_integer(0x34, 4) != _ECDSA_P384_SHA384:
        raise build_check_error("signature", "the report is not signed with ECDSA P-384 by a VCEK or a VLEK.")
    return SnpReport(
        signed_data=content[:_SIGNED_SIZE],
        signature_r=read_integer(_SIGNED_SIZE, 72),
        signature_s=read_integer(_SIGNED_SIZE + 72, 72),
        version=version,
        guest_policy=read_integer(0x08, 8),
        vmpl=read_integer(0x30, 4),
        platform_info=read_integer(0x40, 8),
        signer=signer,
        report_data=content[0x50:0x90],
        measurement=content[0x90:0xC0],
        host_data=content[0xC0:0xE0],
        chip_id=content[0x1A0:0x1E0],
        cpuid=tuple(content[0x188:0x18B]) if version >= 3 else (),
    )


def parse_certificate_table(table: bytes) -> dict[str, bytes]:
    """Return the files in the host's certificate table. The table is optional, so invalid entries are skipped."""
    # Hosts write a GUID in either byte order.
    names = {
        encoded: name for guid, name in _FILE_NAMES_BY_GUID.items() for encoded in (guid.bytes, guid.bytes_le)
    }
    files = {}
    for entry_offset in range(0, len(table) - _TABLE_ENTRY.size + 1, _TABLE_ENTRY.size):
        guid, offset, length = _TABLE_ENTRY.unpack_from(table, entry_offset)
        if not any(guid):
            break
        if guid in names and length and offset + length <= len(table):
            files[names[guid]] = table[offset : offset + length]
    return files


def read_measurement(files: EvidenceFiles) -> str:
    """Return the measurement that the report states, without verifying it."""
    return parse_report(files).measurement.hex()


def verify_report(files: EvidenceFiles, policy: Policy, at: datetime) -> Claims:
    """Verify the report and its certificates at the time `at`, and check the guest and firmware against `policy`."""
    report = parse_report(files)
    root, issuer, leaf = _build_chain(files, report.signer)
    expires = certificates.check_chain([root, issuer, leaf], at)
    crl = _get_der_or_pem(files, "crl")
    if crl is not None:
        expires = min(expires, certificates.check_crl(crl, root, issuer, at))
    elif policy.require_crl:
        raise build_check_error("revocation", "the policy requires a CRL. Get one with veilsum attest fetch.")
    certificates.check_signature(leaf, report.signed_data, report.signature_r, report.signature_s)
    # The root certificate determines the TCB layout, because a report could state any CPUID.
    generation = str(certificates.get_root_name(root))
    _check_certificate_extensions(report, generation, leaf)
    _check_guest(report, policy)
    cpu_names = _list_cpu_names(generation, report.cpuid)
    tcb_levels = report.get_tcb_levels(generation)
    for minimum_tcb in _select_minimum_tcbs(policy, cpu_names, generation):
        _check_minimum_tcb(tcb_levels, minimum_tcb)
    return Claims(
        "sev-snp",
        report.measurement.hex(),
        report.report_data,
        expires,
        cpu=cpu_names[0],
        tcb=tcb_levels["reported"],
        details={
            "version": report.version,
            "signer": report.signer,
            "vmpl": report.vmpl,
            "guest_policy": hex(report.guest_policy),
            "platform_info": hex(report.platform_info),
            "host_data": report.host_data.hex(),
            "chip_id": report.chip_id.hex(),
        },
    )


def _get_der_or_pem(files: EvidenceFiles, stem: str) -> bytes | None:
    return files.get(f"{stem}.der", files.get(f"{stem}.pem"))


def _build_chain(
    files: EvidenceFiles, signer: str
) -> tuple[x509.Certificate, x509.Certificate, x509.Certificate]:
    """Return the root, the intermediate and the leaf. Tools bundle the first two in many different ways."""
    leaf_content = _get_der_or_pem(files, signer)
    if leaf_content is None:
        raise build_check_error(
            "files", f"the evidence has no {signer}.der. Get AMD's certificates with veilsum attest fetch."
        )
    leaf = certificates.load_certificates(leaf_content, signer)[0]
    candidates = []
    for name in ENDORSEMENT_FILES["sev-snp"]:
        if name in files and not name.startswith("crl"):
            candidates += certificates.load_certificates(files[name], name)
    roots = certificates.find_pinned_roots(candidates, GENERATIONS, "AMD")
    with translate_errors("chain", "a certificate is malformed."):
        for issuer in candidates:
            if issuer in roots or not certificates.is_issued_by(leaf, issuer):
                continue
            for root in roots:
                if root.subject == issuer.issuer:
                    return root, issuer, leaf
    issuer_name = "ASK" if signer == "vcek" else "ASVK"
    raise build_check_error(
        "chain", f"the evidence has no {issuer_name} that links the {signer.upper()} to AMD's root."
    )


def _check_certificate_extensions(report: SnpReport, generation: str, leaf: x509.Certificate) -> None:
    """Check that `leaf` certifies the report's TCB levels, key type and chip.

    The signing key is derived from the TCB levels, so old firmware cannot sign under a newer certificate.
    """
    key_name = report.signer.upper()
    with translate_errors("certificate", f"the {key_name}'s extensions are malformed."):
        extensions = {
            extension.oid.dotted_string.removeprefix(_AMD_OID_PREFIX): extension.value.public_bytes()
            for extension in leaf.extensions
        }
    for component, level in report.get_tcb_levels(generation)["reported"].items():
        der_integer = bytes([2, 1, level] if level < 128 else [2, 2, 0, level])
        if extensions.get(_TCB_OIDS[component]) != der_integer:
            raise build_check_error(
                "certificate",
                f"the report's {component} level, {level}, is not the level that AMD certified.",
            )
    required_oid = _PROVIDER_ID_OID if report.signer == "vlek" else _HARDWARE_ID_OID
    if required_oid not in extensions:
        raise build_check_error(
            "certificate", f"the report is signed by a {key_name}, but the certificate is not a {key_name}."
        )
    hardware_id = report.get_hardware_id(generation)
    # A host may mask the chip ID with zeros. AMD has encoded the ID both as raw bytes and as a DER octet string.
    encodings = (hardware_id, bytes([4, len(hardware_id)]) + hardware_id)
    if report.signer == "vcek" and any(hardware_id) and extensions[_HARDWARE_ID_OID] not in encodings:
        raise build_check_error("certificate", "the VCEK is for another chip.")


def _check_guest(report: SnpReport, policy: Policy) -> None:
    if report.guest_policy & _POLICY_DEBUG:
        raise build_check_error(
            "debug", "the host can read this guest's memory. Launch the guest with debugging disabled."
        )
    if report.guest_policy & _POLICY_MIGRATION_AGENT:
        raise build_check_error(
            "migration",
            "an unmeasured migration agent could export this guest's memory. Launch the guest without one.",
        )
    if report.vmpl > policy.vmpl:
        raise build_check_error(
            "VMPL",
            f"the report was requested at VMPL {report.vmpl}, but the policy allows at most {policy.vmpl}. "
            "Raise vmpl only if the measurement covers the code at that level.",
        )


def _list_cpu_names(generation: str, cpuid: tuple[int, ...]) -> list[str]:
    """Return the keys of a policy's `tcb` that match this CPU, from the most specific to the least."""
    if not cpuid:
        return [generation]
    _, model, stepping = cpuid
    return [f"{generation}-{model}-{stepping}", f"{generation}-{model}", generation]


def _select_minimum_tcbs(policy: Policy, cpu_names: list[str], generation: str) -> list[MinimumTcb]:
    if not policy.tcb:
        return []
    matches = [policy.tcb[name] for name in cpu_names if name in policy.tcb]
    if not matches:
        raise build_check_error(
            "TCB",
            f"the policy has no minimum levels for {cpu_names[0]}. Add them to tcb if that CPU is acceptable.",
        )
    if cpu_names[0] == generation:
        # A version 2 report does not identify its model, so it must satisfy the minimum of every model.
        return [minimum_tcb for name, minimum_tcb in policy.tcb.items() if name.startswith(generation)]
    return matches[:1]


def _check_minimum_tcb(tcb_levels: dict[str, dict[str, int]], minimum_tcb: MinimumTcb) -> None:
    """Check every TCB, including the launch TCB: an update does not repair a guest that booted on bad firmware."""
    min_levels = get_encoded_fields(minimum_tcb)
    for tcb_name, levels in tcb_levels.items():
        for component, level in levels.items():
            if level < (min_levels[component] or 0):
                raise build_check_error(
                    "TCB",
                    f"the {tcb_name} {component} level is {level}, below the minimum of {min_levels[component]}. "
                    "Update the host's firmware and restart the guest.",
                )
