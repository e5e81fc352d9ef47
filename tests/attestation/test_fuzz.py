"""For any input, the verifier either raises AttestationError or returns the claims that were signed."""

import json
import os
import random

import cbor2
import pytest

from tests.attestation.authority import AUTHORITIES, GENOA, NITRO, REPORT_DATA, TDX
from tests.attestation.devices import build_certificate_table
from tests.attestation.evidence_builders import extract_nitro_payload
from veilsum.attestation import AttestationError, Evidence, sev_snp, verify_evidence
from veilsum.attestation.evidence import ENDORSEMENT_FILES, REPORT_FILES

pytestmark = pytest.mark.usefixtures("pinned_roots")

ROUND_COUNT = int(os.environ.get("VEILSUM_FUZZ_ROUNDS", "500"))
UNEXPECTED_VALUES = [None, True, -1, 2**64 - 1, 1.5, "", "\x1b[2J", [], [[]], {}, {"a": {}}]


def mutate_bytes(content, rng):
    start = rng.randrange(min(len(content), rng.choice([16, 700, len(content)])))
    end = start + rng.choice([1, 2, 4, 48, 500])
    filler = rng.choice([bytes(end - start), b"\xff" * (end - start), rng.randbytes(end - start), b""])
    bit_flipped = content[:start] + bytes([content[start] ^ 1 << rng.randrange(8)]) + content[start + 1 :]
    overwritten = content[:start] + filler + content[end:]
    duplicated = content[:end] + content[start:]
    truncated = content[:start]
    return rng.choice([bit_flipped, overwritten, overwritten, duplicated, truncated])


def try_verify(authority, files):
    """Return the claims, or None if the evidence is rejected with a short, printable message."""
    try:
        return verify_evidence(Evidence(authority.platform, files), authority.policy, REPORT_DATA)
    except AttestationError as error:
        assert str(error).isprintable()
        assert len(str(error)) < 700
        return None


@pytest.mark.parametrize("name", ["turin", "tdx", "sgx", "nitro"])
def test_mutated_bytes_never_change_claims(name):
    authority = AUTHORITIES[name]
    rng = random.Random(name)
    files = authority.get_evidence(REPORT_DATA).files
    signed_claims = try_verify(authority, files)
    assert signed_claims
    accepted_count = 0
    for _ in range(ROUND_COUNT):
        file_name = rng.choice([*files, REPORT_FILES[authority.platform]])
        original = files[file_name]
        mutated = mutate_bytes(original, rng)
        claims = try_verify(authority, files | {file_name: mutated})
        assert claims in (None, signed_claims)
        only_padding_differs = file_name == "report.bin" and mutated.rstrip(b"\0") == original.rstrip(b"\0")
        if claims and mutated != original and not only_padding_differs:
            assert file_name not in ("report.bin", "document.cbor")  # every byte of these is verified
            accepted_count += 1
    assert accepted_count < ROUND_COUNT / 4


def test_signed_document_with_unexpected_field_values():
    document = cbor2.loads(extract_nitro_payload(NITRO.get_evidence(REPORT_DATA).files))
    for field in document:
        for value in [*UNEXPECTED_VALUES, b"", [b""], {0: b""}]:
            files = NITRO.with_changes(fields={field: value}).get_evidence(REPORT_DATA).files
            assert not try_verify(NITRO, files) or field in ("module_id", "timestamp", "nonce", "public_key")


def test_collateral_with_unexpected_field_values():
    files = TDX.get_evidence(REPORT_DATA).files
    collateral = json.loads(files["collateral.json"])
    for field in collateral:
        for value in [*UNEXPECTED_VALUES, "[" * 10_000, collateral["pck_crl_issuer_chain"]]:
            modified = json.dumps(collateral | {field: value}).encode()
            assert (
                not try_verify(TDX, files | {"collateral.json": modified}) or field == "pck_crl_issuer_chain"
            )


@pytest.mark.parametrize(
    "content",
    [
        b"\x81" * 30_000,
        b"\x9b" + b"\xff" * 8,
        b"\x5b" + b"\x7f" * 8,
        b"\xd8\x1c\x81\xd8\x1d\x00",
        b"[" * 200_000,
    ],
    ids=["deep CBOR", "long array", "long string", "cycle", "deep JSON"],
)
def test_resource_exhausting_input_is_rejected(content):
    for authority in AUTHORITIES.values():
        files = authority.get_evidence(REPORT_DATA).files
        assert not any(try_verify(authority, files | {file_name: content}) for file_name in files)


def test_certificate_table_yields_only_its_own_bytes():
    table = build_certificate_table(GENOA.get_evidence(REPORT_DATA).files)
    rng = random.Random(0)
    for _ in range(ROUND_COUNT):
        mutated = mutate_bytes(table[:96], rng) + table[96:]
        for name, content in sev_snp.parse_certificate_table(mutated).items():
            assert name in ENDORSEMENT_FILES["sev-snp"]
            assert content
            assert content in mutated
