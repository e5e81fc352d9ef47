"""The time to verify a directory of evidence from real hardware, including reading its files."""

import functools
import json
from collections.abc import Iterator

from benchmarks.harness import PUBLIC_DATA_DIRECTORY, Row, measure_cpu_seconds
from veilsum.attestation import verify
from veilsum.attestation.evidence import load_evidence
from veilsum.attestation.verifier import read_measurement

# Each evidence directory, and the policy keys that it needs.
CASES = {
    "sev-snp/milan-v2": {},
    "sev-snp/milan-vlek": {"vmpl": 1},
    "sev-snp/genoa-azure-crl": {},
    "sev-snp/turin-v5": {},
    "tdx/phala-v4": {},
    "tdx/google-v5": {},
    "sgx/phala-v3": {"statuses": ["ConfigurationAndSWHardeningNeeded"]},
    "nitro/evervault-nonce": {},
}


def run() -> Iterator[Row]:
    for name, policy_keys in CASES.items():
        directory = PUBLIC_DATA_DIRECTORY / "attestation" / name
        expected = json.loads((directory / "expected.json").read_text())
        evidence = load_evidence(directory, expected["platform"])
        verify_directory = functools.partial(
            verify,
            directory,
            evidence.platform,
            [read_measurement(evidence)],
            expected["verify_at"],
            **policy_keys,
        )
        first_seconds = measure_cpu_seconds(verify_directory, 1)
        best_seconds = measure_cpu_seconds(verify_directory, 20)
        byte_count = sum(map(len, evidence.files.values()))
        yield Row(
            f"verify {name}, {byte_count / 1e3:.1f} kB",
            f"{best_seconds * 1e3:.1f} ms (first call {first_seconds * 1e3:.1f} ms)",
        )
