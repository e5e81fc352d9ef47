"""The enclave's side of attestation: request a report from the hardware, and add the cached endorsements."""

import contextlib
import ctypes
import logging
import secrets
import struct
import threading
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple
lazy import fcntl  # unavailable on Windows

from veilsum.attestation import nitro, sev_snp
from veilsum.attestation.certificates import format_time
from veilsum.attestation.evidence import (
    ENDORSEMENT_FILES,
    REPORT_DATA_BYTES,
    Claims,
    Evidence,
    import_extra,
    read_evidence_files,
)
from veilsum.attestation.verifier import create_simulated_report, verify_endorsements
from veilsum.config.enclave import Platform, Policy
from veilsum.errors import AttestationError, InputError

TSM_DIRECTORY = Path("/sys/kernel/config/tsm/report")
NSM_DEVICE = Path("/dev/nsm")
GRAMINE_DIRECTORY = Path("/dev/attestation")

_NSM_IOCTL_CODE = 0xC0200A00
_NSM_RESPONSE_BYTES = 0x3000
_NSM_MESSAGE = struct.Struct("=4Q")  # the address and length of the request, then of the response
_WARNING_INTERVAL = timedelta(hours=1)

_logger = logging.getLogger("veilsum")
_gramine_lock = threading.Lock()


class _AttestationDevice(NamedTuple):
    """How to obtain a platform's report, and the environment that this requires."""

    request_report: Callable[[bytes], dict[str, bytes]]
    requirement: str


class Attester:
    """Creates evidence inside the guest, without using the network.

    Args:
        policy: The study's attestation policy.
        directory: The cache of endorsements. It is read for every report, so renewing them needs no restart.
    """

    def __init__(self, policy: Policy, directory: Path | None = None) -> None:
        self.policy = policy
        self.directory = directory
        self._last_warning_time = datetime.min.replace(tzinfo=UTC)

    def get_evidence(self, report_data: bytes) -> Evidence:
        """Return a fresh report that binds `report_data`, with endorsements that verify."""
        platform = self.policy.platform
        device_files = request_evidence(platform, report_data).files
        cached_files = {}
        if self.directory:
            # The host writes this directory and sees the evidence, so a symlink would let it read the enclave's files.
            cached_files = read_evidence_files(
                Path(self.directory), ENDORSEMENT_FILES[platform], follow_symlinks=False
            )
        # After a firmware update, either the cache or the host may still have the old certificate.
        candidates = [device_files | cached_files]
        if cached_files | device_files != candidates[0]:
            candidates.append(cached_files | device_files)
        errors = []
        for files in candidates:
            evidence = Evidence(platform, files)
            try:
                claims = verify_endorsements(evidence)
            except AttestationError as error:
                errors.append(error)
                continue
            self._warn_if_expiring(claims)
            return evidence
        raise AttestationError(
            f"No site would accept this enclave's evidence. {errors[0]} "
            "After a change of host or firmware, run veilsum attest report and veilsum attest fetch again."
        )

    def _warn_if_expiring(self, claims: Claims) -> None:
        now = datetime.now(UTC)
        if claims.expires and claims.expires_soon and now - self._last_warning_time >= _WARNING_INTERVAL:
            self._last_warning_time = now
            _logger.warning(
                "Sites will reject this enclave from %s, when its certificates or collateral expire. "
                "Renew them with: veilsum attest fetch %s --platform %s",
                format_time(claims.expires),
                self.directory or "DIRECTORY",
                claims.platform,
            )


def request_evidence(platform: Platform, report_data: bytes) -> Evidence:
    """Return the hardware's signed report and any certificates from the host. There is no fallback platform."""
    if len(report_data) != REPORT_DATA_BYTES:
        raise InputError(
            f"The report data must be exactly {REPORT_DATA_BYTES} bytes, not {len(report_data)}."
        )
    device = _DEVICES[platform]
    try:
        return Evidence(platform, device.request_report(report_data))
    except (OSError, ValueError) as error:
        raise AttestationError(
            f"This machine returned no {platform} report ({error}). Run it {device.requirement}, "
            'or use platform = "simulated" for a dry run.'
        ) from None


def _request_tsm_report(provider: str, report_data: bytes) -> tuple[bytes, bytes]:
    """Return the report and the host's certificate table, through Linux's configfs-tsm."""
    entry = TSM_DIRECTORY / f"veilsum-{secrets.token_hex(8)}"
    entry.mkdir()
    try:
        actual_provider = (entry / "provider").read_bytes().decode().strip()
        if actual_provider != provider:
            raise AttestationError(
                f"This guest's reports come from {actual_provider}, not {provider}. Check the platform."
            )
        is_sev_snp = provider == "sev_guest"
        attributes = {}
        if is_sev_snp:
            # Under a secure VM service module, the guest may not request VMPL 0, which is the default.
            min_privilege_level = (entry / "privlevel_floor").read_bytes()
            if int(min_privilege_level):
                attributes["privlevel"] = min_privilege_level
        attributes["inblob"] = report_data
        initial_generation = int((entry / "generation").read_bytes())
        for name, content in attributes.items():
            (entry / name).write_bytes(content)
        report = (entry / "outblob").read_bytes()
        certificate_table = (entry / "auxblob").read_bytes() if is_sev_snp else b""
        if int((entry / "generation").read_bytes()) != initial_generation + len(attributes):
            raise AttestationError(
                "Another process modified the report request. Stop that process and retry."
            )
        return report, certificate_table
    finally:
        with contextlib.suppress(OSError):
            entry.rmdir()


def _request_snp_report(report_data: bytes) -> dict[str, bytes]:
    report, certificate_table = _request_tsm_report("sev_guest", report_data)
    return {"report.bin": report, **sev_snp.parse_certificate_table(certificate_table)}


def _request_tdx_quote(report_data: bytes) -> dict[str, bytes]:
    quote, _ = _request_tsm_report("tdx_guest", report_data)
    return {"quote.bin": quote}


def _request_sgx_quote(report_data: bytes) -> dict[str, bytes]:
    if (GRAMINE_DIRECTORY / "attestation_type").read_bytes().strip() != b"dcap":
        raise AttestationError(
            'Gramine is not configured for DCAP quotes. Set sgx.remote_attestation = "dcap" in the manifest.'
        )
    with _gramine_lock:  # all threads of the enclave share one report data buffer
        (GRAMINE_DIRECTORY / "user_report_data").write_bytes(report_data)
        return {"quote.bin": (GRAMINE_DIRECTORY / "quote").read_bytes()}


def _request_nitro_document(report_data: bytes) -> dict[str, bytes]:
    request = {"Attestation": {"user_data": report_data, "nonce": None, "public_key": None}}
    encoded_response = _call_nsm(import_extra("cbor2").dumps(request))
    response = nitro.decode_cbor(encoded_response, dict[str, dict[str, bytes] | str])
    attestation = response.get("Attestation")
    if not isinstance(attestation, dict) or "document" not in attestation:
        raise AttestationError(f"The Nitro device returned no document: {response.get('Error')!r:.100}.")
    return {"document.cbor": attestation["document"]}


def _call_nsm(encoded_request: bytes) -> bytes:
    """Send one ioctl to the Nitro Secure Module. The driver overwrites the response length with the actual one."""
    request = ctypes.create_string_buffer(encoded_request, len(encoded_request))
    response = ctypes.create_string_buffer(_NSM_RESPONSE_BYTES)
    message = bytearray(
        _NSM_MESSAGE.pack(ctypes.addressof(request), len(request), ctypes.addressof(response), len(response))
    )
    with NSM_DEVICE.open("r+b", buffering=0) as device:
        fcntl.ioctl(device.fileno(), _NSM_IOCTL_CODE, message)
    *_, response_length = _NSM_MESSAGE.unpack(message)
    return response.raw[:response_length]


_DEVICES: dict[Platform, _AttestationDevice] = {
    "sev-snp": _AttestationDevice(
        _request_snp_report, "as root in a SEV-SNP guest, on Linux 6.7 or later with configfs mounted"
    ),
    "tdx": _AttestationDevice(
        _request_tdx_quote, "as root in a TDX guest, on Linux 6.7 or later, whose host runs a quote service"
    ),
    "sgx": _AttestationDevice(_request_sgx_quote, "under gramine-sgx"),
    "nitro": _AttestationDevice(_request_nitro_document, "inside a Nitro enclave"),
    "simulated": _AttestationDevice(create_simulated_report, "anywhere"),
}
