"""Download of certificates and collateral from AMD and Intel. No other module of this package uses the network."""

import os
from pathlib import Path
lazy import asyncio
lazy from concurrent.futures import ThreadPoolExecutor

from cryptography.hazmat.primitives.serialization import Encoding
lazy import httpx

from veilsum.attestation import certificates, sev_snp, tdx
from veilsum.attestation.evidence import (
    ENDORSEMENT_FILES,
    MAX_FILE_BYTES,
    Claims,
    Evidence,
    EvidenceFiles,
    import_extra,
    load_evidence,
    write_evidence_files,
)
from veilsum.attestation.verifier import verify_endorsements
from veilsum.config.enclave import GENERATIONS, Platform
from veilsum.errors import AttestationError, InputError, suggest_name

AMD_URL = "https://kdsintf.amd.com"
INTEL_URL = "https://api.trustedservices.intel.com"
TIMEOUT_SECONDS = 60

# The query parameter of AMD's key distribution service for each firmware component.
_SPL_PARAMETERS = {
    "fmc": "fmcSPL",
    "bootloader": "blSPL",
    "tee": "teeSPL",
    "snp": "snpSPL",
    "microcode": "ucodeSPL",
}


def fetch_collateral(
    directory: str | os.PathLike[str], platform: Platform, url: str | None = None, cpu: str | None = None
) -> Claims:
    """Download the endorsements for the report in a directory. Nothing is written unless they verify.

    Args:
        directory: The evidence directory.
        platform: `"sev-snp"`, `"tdx"` or `"sgx"`.
        url: The URL of a mirror, which need not be trusted. The default is the vendor's service.
        cpu: `"milan"`, `"genoa"` or `"turin"`, for a SEV-SNP report that does not identify its CPU.

    Returns:
        The claims of the completed evidence. They are not checked against any study's policy.

    Raises:
        AttestationError: If a download fails or the result does not verify.
        InputError: If `platform` or `cpu` is invalid, or `directory` cannot be written.
    """
    if not ENDORSEMENT_FILES.get(platform):
        raise InputError(f"Only sev-snp, tdx and sgx have collateral to fetch, not {platform!r:.40}.")
    files = load_evidence(Path(directory), platform).files
    if platform == "sev-snp":
        endorsements = _fetch_amd_certificates(files, (url or AMD_URL).rstrip("/"), cpu)
    else:
        endorsements = _fetch_intel_collateral(files, url or INTEL_URL)
    claims = verify_endorsements(Evidence(platform, files | endorsements))
    write_evidence_files(Path(directory), endorsements)
    return claims


def _fetch_amd_certificates(files: EvidenceFiles, url: str, cpu: str | None) -> dict[str, bytes]:
    report = sev_snp.parse_report(files)
    generation = cpu or _get_cpu_generation(report.cpuid)
    if generation not in GENERATIONS:
        raise InputError(f"There is no CPU {cpu!r:.40}. {suggest_name(generation, GENERATIONS)}")
    base_url = f"{url}/{report.signer}/v1/{generation.title()}"
    endorsements = {}
    if report.signer == "vcek":  # only the host can supply a VLEK
        hardware_id = report.get_hardware_id(generation)
        if not any(hardware_id):
            raise AttestationError("The host masks the chip ID, so only the host can supply the VCEK.")
        levels = report.get_tcb_levels(generation)["reported"]
        query = "&".join(f"{_SPL_PARAMETERS[component]}={level}" for component, level in levels.items())
        endorsements["vcek.der"] = _download_file(f"{base_url}/{hardware_id.hex()}?{query}")
    chain = certificates.load_certificates(_download_file(f"{base_url}/cert_chain"), "AMD's chain")
    issuer_file = "ask.pem" if report.signer == "vcek" else "asvk.pem"
    endorsements[issuer_file] = chain[0].public_bytes(Encoding.PEM)
    endorsements["ark.pem"] = chain[-1].public_bytes(Encoding.PEM)
    endorsements["crl.der"] = _download_file(f"{base_url}/crl")
    return endorsements


def _get_cpu_generation(cpuid: tuple[int, ...]) -> str:
    match cpuid:
        case (0x19, model, _):
            return "milan" if model < 0x10 else "genoa"
        case (0x1A, _, _):
            return "turin"
    raise InputError("The report does not identify a known CPU. Pass --cpu milan, genoa or turin.")


def _download_file(url: str) -> bytes:
    try:
        with httpx.stream("GET", url, timeout=TIMEOUT_SECONDS) as response:
            if response.status_code != 200:
                message = f"{url} responded with status {response.status_code}."
                if response.status_code == 429:
                    message += " The service is rate-limited, so wait a minute and retry."
                raise AttestationError(message)
            content = b""
            for chunk in response.iter_bytes():
                content += chunk
                if len(content) > MAX_FILE_BYTES:
                    raise AttestationError(f"{url} sent more than {MAX_FILE_BYTES:,} bytes.")
            return content
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise AttestationError(f"{url} could not be reached ({error}). Check the network or --url.") from None


def _fetch_intel_collateral(files: EvidenceFiles, url: str) -> dict[str, bytes]:
    tdx.parse_quote(files)  # report a malformed quote as such, not as a network error

    async def download_collateral() -> str:
        request = import_extra("dcap_qvl").get_collateral(url, files["quote.bin"])
        collateral = await asyncio.wait_for(request, TIMEOUT_SECONDS)
        return str(collateral.to_json())

    try:
        with ThreadPoolExecutor(1) as executor:  # the calling thread may already run an event loop
            return {"collateral.json": executor.submit(asyncio.run, download_collateral()).result().encode()}
    except (ValueError, RuntimeError, TimeoutError) as error:
        raise AttestationError(
            f"{url} returned no collateral ({str(error)!r:.200}). Check the network or --url."
        ) from None
