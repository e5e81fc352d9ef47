"""Remote attestation: obtain evidence of the code that an enclave runs, and verify it offline."""

from veilsum.attestation.attester import Attester
from veilsum.attestation.evidence import Claims, Evidence
from veilsum.attestation.vendors import fetch_collateral
from veilsum.attestation.verifier import verify, verify_evidence
from veilsum.config.enclave import Policy
from veilsum.errors import AttestationError

__all__ = [
    "AttestationError",
    "Attester",
    "Claims",
    "Evidence",
    "Policy",
    "fetch_collateral",
    "verify",
    "verify_evidence",
]
