"""The evidence that an enclave sends, the claims that a verifier derives from it, and evidence directories."""

import contextlib
import importlib
import os
import secrets
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import ModuleType
from typing import Annotated

import msgspec

from veilsum.config.enclave import Platform
from veilsum.errors import AttestationError, InputError, describe_missing_extra

REPORT_DATA_BYTES = 64
RENEWAL_PERIOD = timedelta(days=7)
MAX_FILES = 16
MAX_FILE_BYTES = 2**18  # the largest real file, Intel's collateral, has about 21,000 bytes

# The file that each platform's hardware signs.
REPORT_FILES: dict[Platform, str] = {
    "sev-snp": "report.bin",
    "tdx": "quote.bin",
    "sgx": "quote.bin",
    "nitro": "document.cbor",
    "simulated": "simulated.bin",
}
_AMD_FILE_STEMS = ("vcek", "vlek", "ask", "asvk", "ark", "cert_chain", "crl")
# The files in which the vendor endorses the signing key.
ENDORSEMENT_FILES: dict[Platform, tuple[str, ...]] = {
    "sev-snp": tuple(f"{stem}.{suffix}" for stem in _AMD_FILE_STEMS for suffix in ("der", "pem")),
    "tdx": ("collateral.json",),
    "sgx": ("collateral.json",),
    "nitro": (),
    "simulated": (),
}

type EvidenceFiles = Mapping[str, bytes]
_FileName = Annotated[str, msgspec.Meta(max_length=32)]
_FileContent = Annotated[bytes, msgspec.Meta(max_length=MAX_FILE_BYTES)]


class Evidence(msgspec.Struct, frozen=True):
    """A signed report and the endorsements needed to verify it offline. It is untrusted until verified."""

    platform: Platform
    files: Annotated[dict[_FileName, _FileContent], msgspec.Meta(max_length=MAX_FILES)]


class Claims(msgspec.Struct, frozen=True, omit_defaults=True):
    """The statements of verified evidence.

    Attributes:
        platform: The platform that signed the report.
        measurement: The measurement of the code, in the format of a policy's `measurements`.
        report_data: The data that the enclave bound to the report. On Nitro, this is the document's `user_data`.
        expires: When the first certificate, CRL or collateral expires.
        cpu: SEV-SNP: the most specific name for the CPU in a policy's `tcb`.
        tcb: SEV-SNP: the reported level of each firmware component.
        status: TDX and SGX: Intel's TCB status.
        advisories: TDX and SGX: the IDs of Intel's advisories for the platform.
        details: The platform's other signed fields, with bytes in hexadecimal.
    """

    platform: Platform
    measurement: str
    report_data: bytes
    expires: datetime | None = None
    cpu: str | None = None
    tcb: dict[str, int] = {}
    status: str | None = None
    advisories: tuple[str, ...] = ()
    details: dict[str, str | int] = {}

    @property
    def simulated(self) -> bool:
        """Whether the evidence is simulated, and so proves nothing."""
        return self.platform == "simulated"

    @property
    def expires_soon(self) -> bool:
        """Whether the endorsements need renewal. Each Nitro document has its own, which are valid for only hours."""
        return (
            self.platform != "nitro"
            and self.expires is not None
            and self.expires - datetime.now(UTC) <= RENEWAL_PERIOD
        )


def build_check_error(check_name: str, cause: str) -> AttestationError:
    """Build the error for a failed check. docs/attestation.md lists the values of `check_name`."""
    return AttestationError(f"Attestation failed the {check_name} check: {cause}")


@contextlib.contextmanager
def translate_errors(check_name: str, cause: str) -> Iterator[None]:
    """Convert any exception from a library into a failure of the check `check_name`.

    On malicious input, parsers raise many exception types, some of them only when a parsed field is accessed.
    """
    try:
        yield
    except AttestationError:
        raise
    except BaseException as error:
        is_rust_panic = type(error).__name__ == "PanicException"
        if not isinstance(error, Exception) and not is_rust_panic:
            raise
        raise build_check_error(check_name, cause) from error


def import_extra(module_name: str) -> ModuleType:
    """Import a module of the `enclave` extra, or raise an `AttestationError` that says how to install it."""
    try:
        return importlib.import_module(module_name)
    except ImportError:
        raise AttestationError(describe_missing_extra("This platform", "enclave")) from None


def require_file(files: EvidenceFiles, name: str) -> bytes:
    """Return the content of the file `name`, or fail the `files` check."""
    if name not in files:
        raise build_check_error("files", f"the evidence has no {name}.")
    return files[name]


def check_size(files: EvidenceFiles) -> None:
    """Fail the `size` check if there are too many files or one is too large."""
    if len(files) > MAX_FILES or any(len(content) > MAX_FILE_BYTES for content in files.values()):
        raise build_check_error(
            "size", f"evidence may have at most {MAX_FILES} files, each of at most {MAX_FILE_BYTES:,} bytes."
        )


def load_evidence(directory: Path, platform: Platform) -> Evidence:
    """Read the report and the endorsements of `platform` from `directory`."""
    report_file = REPORT_FILES[platform]
    files = read_evidence_files(directory, (report_file, *ENDORSEMENT_FILES[platform]))
    if report_file not in files:
        raise build_check_error(
            "files",
            f"{platform} evidence is a directory that contains {report_file}, and {directory} is not.",
        )
    return Evidence(platform, files)


def read_evidence_files(
    directory: Path, names: tuple[str, ...], *, follow_symlinks: bool = True
) -> dict[str, bytes]:
    """Read the files among `names` that exist in `directory`."""
    extra_flags = 0 if follow_symlinks else getattr(os, "O_NOFOLLOW", 0)  # Windows has no O_NOFOLLOW

    def open_descriptor(path: str, flags: int) -> int:
        return os.open(path, flags | extra_flags)

    files = {}
    try:
        for name in names:
            if (directory / name).is_file():
                with open(directory / name, "rb", opener=open_descriptor) as file:
                    files[name] = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise build_check_error(
            "files", f"{error.filename or directory} cannot be read ({error.strerror})."
        ) from None
    check_size(files)
    return files


def write_evidence_files(directory: Path, files: EvidenceFiles) -> None:
    """Write `files` to `directory`. Each is replaced atomically, because a running enclave may be reading it."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            temporary_path = directory / f".{name}.{secrets.token_hex(8)}"
            temporary_path.write_bytes(content)
            temporary_path.replace(directory / name)
    except OSError as error:
        raise InputError(
            f"{directory} cannot be written ({error.strerror}). Choose another directory."
        ) from None
