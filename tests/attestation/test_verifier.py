"""Cases that real evidence cannot cover: veilsum's own report data, revocation, and validly signed bad claims."""

import json
import sys
import tomllib
from datetime import datetime, timedelta, timezone

import cbor2
import msgspec
import pytest

from tests.attestation import pki
from tests.attestation.authority import AUTHORITIES, GENOA, MINIMUM_TCB, NITRO, REPORT_DATA, SGX, TDX
from tests.attestation.evidence_builders import extract_nitro_payload, get_root, sign_nitro_payload
from veilsum.attestation import AttestationError, Evidence, verify, verify_evidence
from veilsum.attestation.verifier import parse_time
from veilsum.config.enclave import STATUSES, parse_policy
from veilsum.errors import InputError

pytestmark = pytest.mark.usefixtures("pinned_roots")

HIGHER_TCB = MINIMUM_TCB | {"snp": 24}


def get_files(authority):
    return authority.get_evidence(REPORT_DATA).files


def verify_authority(authority, files=None, **policy_overrides):
    evidence = Evidence(authority.platform, files or get_files(authority))
    policy = parse_policy(authority.policy_table | policy_overrides, deployed=True)
    return verify_evidence(evidence, policy, REPORT_DATA)


def expect_failure(check_name):
    return pytest.raises(AttestationError, match=f"the {check_name} check")


@pytest.mark.parametrize("name", AUTHORITIES)
def test_evidence_binds_all_report_data(name):
    authority = AUTHORITIES[name]
    policy = parse_policy(tomllib.loads(authority.toml)["enclave"], deployed=True)
    encoded = msgspec.msgpack.encode(authority.get_evidence(REPORT_DATA))
    evidence = msgspec.msgpack.decode(encoded, type=Evidence)
    claims = verify_evidence(evidence, policy, REPORT_DATA)
    assert (claims.measurement, claims.simulated) == (authority.measurement, False)
    for other_data in (b"\xff" + REPORT_DATA[1:], REPORT_DATA[:63] + b"\xff", REPORT_DATA[:32], b""):
        with expect_failure("report data"):
            verify_evidence(evidence, policy, other_data)


@pytest.mark.parametrize(
    ("name", "fault"),
    [(name, fault) for name, authority in AUTHORITIES.items() for fault in authority.list_faults()],
)
def test_each_fault_fails_its_check(name, fault):
    faulty_authority, check_name = AUTHORITIES[name].list_faults()[fault]
    with expect_failure(check_name):
        verify_evidence(faulty_authority.get_evidence(REPORT_DATA), AUTHORITIES[name].policy, REPORT_DATA)


@pytest.mark.parametrize("name", ["genoa", "tdx", "nitro"])
def test_forged_chain_with_pinned_root_is_rejected(name):
    authority = AUTHORITIES[name]
    forged_files = get_files(authority.with_changes(forged_root=True))
    if name == "nitro":
        bundle = cbor2.loads(extract_nitro_payload(forged_files))["cabundle"]
        forged_files = get_files(
            authority.with_changes(fields={"cabundle": [get_root("nitro").der, *bundle[1:]]})
        )
    genuine_files = {
        file_name: content
        for file_name, content in get_files(authority).items()
        if file_name in ("ark.pem", "crl.der", "collateral.json")
    }
    with expect_failure("chain"):
        verify_authority(authority, forged_files | genuine_files)


@pytest.mark.parametrize(
    ("changes", "check_name"),
    [
        ({"fields": {0x0A: b"\x07"}}, "migration"),
        ({"fields": {0x30: b"\x01"}}, "VMPL"),
        ({"fields": {0x34: b"\x02"}}, "signature"),
        ({"fields": {0x48: b"\x1c"}}, "signature"),
        ({"fields": {0x1A0: b"\xff"}}, "certificate"),
        ({"fields": {0x1F7: b"\x01"}}, "TCB"),
        ({"version": 1}, "format"),
        ({"version": 6}, "format"),
        *(({"certified_tcb": {name: level - 1}}, "certificate") for name, level in MINIMUM_TCB.items()),
    ],
)
def test_validly_signed_report_with_bad_field_is_rejected(changes, check_name):
    with expect_failure(check_name):
        verify_authority(GENOA.with_changes(**changes))


def test_masked_chip_id_and_vlek_are_accepted():
    assert verify_authority(GENOA.with_changes(fields={0x1A0: bytes(64)})).details["chip_id"] == "00" * 64
    assert verify_authority(GENOA.with_changes(signer="vlek")).details["signer"] == "vlek"


def test_vlek_presented_as_vcek_is_rejected():
    files = get_files(GENOA.with_changes(signer="vlek", fields={0x48: b"\0"}))
    with expect_failure("certificate"):
        verify_authority(GENOA, files | {"vcek.der": files["vlek.der"]})


def test_crl_is_required_by_policy_and_checked_when_present():
    files = get_files(GENOA)
    del files["crl.der"]
    with expect_failure("revocation"):
        verify_authority(GENOA, files)
    assert verify_authority(GENOA, files, require_crl=False).expires == pki.NOW + timedelta(3650)
    with expect_failure("revocation"):
        verify_authority(GENOA.with_changes(revoked=True), require_crl=False)
    with expect_failure("revocation"):
        verify_authority(GENOA, files | {"crl.der": get_root("genoa", forged=True).issue_crl()})


def test_most_specific_minimum_tcb_applies_and_unlisted_cpu_is_rejected():
    tcb = {"genoa": HIGHER_TCB, "genoa-17": HIGHER_TCB, "genoa-17-1": MINIMUM_TCB}
    assert verify_authority(GENOA, tcb=tcb).cpu == "genoa-17-1"
    assert verify_authority(GENOA, tcb={"genoa": MINIMUM_TCB, "genoa-160": HIGHER_TCB}).tcb == MINIMUM_TCB
    for tcb in (
        {"genoa": MINIMUM_TCB, "genoa-17": HIGHER_TCB},
        {"milan": MINIMUM_TCB},
        {"genoa-160": MINIMUM_TCB},
    ):
        with expect_failure("TCB"):
            verify_authority(GENOA, tcb=tcb)


def test_report_without_model_must_meet_every_minimum_of_its_generation():
    authority = GENOA.with_changes(version=2)
    assert verify_authority(authority, tcb={"genoa": MINIMUM_TCB, "milan": HIGHER_TCB}).cpu == "genoa"
    with expect_failure("TCB"):
        verify_authority(authority, tcb={"genoa": MINIMUM_TCB, "genoa-160": HIGHER_TCB})


def test_root_of_another_vendor_is_rejected():
    with expect_failure("root"):
        verify_authority(NITRO.with_changes(fields={"cabundle": [get_root("genoa").der]}))


def test_nitro_optional_fields_may_be_null_absent_or_unknown():
    document = cbor2.loads(extract_nitro_payload(get_files(NITRO)))
    del document["nonce"], document["public_key"]
    indefinite_length_map = b"\xbf" + cbor2.dumps(document | {"unknown": [1]})[1:] + b"\xff"
    assert verify_authority(NITRO, sign_nitro_payload(indefinite_length_map)).report_data == REPORT_DATA
    assert verify_authority(NITRO.with_changes(fields={"public_key": b"\x01"})).details["public_key"] == "01"
    for user_data in (None, REPORT_DATA + b"\0"):
        with expect_failure("report data"):
            verify_authority(NITRO.with_changes(fields={"user_data": user_data, "nonce": REPORT_DATA}))


def test_ambiguous_or_invalid_signed_document_is_rejected():
    payload = extract_nitro_payload(get_files(NITRO))

    def append_entry(key, value):
        return bytes([payload[0] + 1]) + payload[1:] + cbor2.dumps(key) + cbor2.dumps(value)

    tagged_payloads = [append_entry("unknown", cbor2.CBORTag(tag, b"1")) for tag in (2, 28, 999)]
    for modified in (append_entry("user_data", REPORT_DATA), payload + b"\0", *tagged_payloads):
        with expect_failure("format"):
            verify_authority(NITRO, sign_nitro_payload(modified))
    for fields in ({"digest": "SHA256"}, {"cabundle": []}, {"user_data": "AAAA"}, {"pcrs": None}):
        with expect_failure("format"):
            verify_authority(NITRO.with_changes(fields=fields))
    for header in ({1: -7}, {4: b"id"}, {1: -35, 2: [9]}):
        with expect_failure("signature"):
            verify_authority(NITRO, sign_nitro_payload(payload, header))
    with expect_failure("chain"):
        verify_authority(NITRO.with_changes(path_length=0))


def test_allowed_intel_statuses_are_accepted_but_revoked_never_is():
    assert (
        verify_authority(SGX.with_changes(status="OutOfDate"), statuses=["OutOfDate"]).status == "OutOfDate"
    )
    assert verify_authority(SGX, statuses=["OutOfDate"]).status == "UpToDate"
    with pytest.raises(AttestationError, match="Revoked"):
        verify_authority(SGX.with_changes(status="Revoked"), statuses=STATUSES)


@pytest.mark.parametrize(
    "fields",
    [
        {"tcb_info": {"tcbEvaluationDataNumber": 17}},
        {"qe_identity": {"tcbEvaluationDataNumber": 17}},
        {"tcb_info": {"id": "SGX"}},
        {"tcb_info": {"fmspc": "00" * 6}},
        {"qe_identity": {"id": "QE"}},
        {"qe_identity": {"mrsigner": "00" * 32}},
    ],
)
def test_outdated_or_mismatched_collateral_is_rejected(fields):
    with pytest.raises(AttestationError):
        verify_authority(TDX.with_changes(fields=fields))


def test_revoked_chip_cannot_substitute_another_crl():
    files = get_files(TDX.with_changes(revoked=True))
    collateral = json.loads(files["collateral.json"])
    forged_ca = pki.get_credential("Intel SGX PCK Platform CA", pki.get_key("p256", "forger"))
    sibling_ca = pki.get_credential(
        "Intel SGX PCK Processor CA", pki.get_key("p256", "processor"), get_root("intel")
    )
    for crl in (collateral["root_ca_crl"], forged_ca.issue_crl().hex(), sibling_ca.issue_crl().hex(), ""):
        modified = json.dumps(collateral | {"pck_crl": crl}).encode()
        with pytest.raises(AttestationError):
            verify_authority(TDX, files | {"collateral.json": modified})


def test_collateral_may_omit_root_and_crl_issuer_chain():
    files = get_files(TDX)
    escaped_root = json.dumps(get_root("intel").pem.decode())[1:-1].encode()
    collateral = json.loads(files["collateral.json"].replace(escaped_root, b""))
    assert collateral["tcb_info_issuer_chain"].count("BEGIN") == 1
    modified = json.dumps(collateral | {"pck_crl_issuer_chain": ""}).encode()
    assert verify_authority(TDX, files | {"collateral.json": modified}) == verify_authority(TDX)


@pytest.mark.parametrize(("name", "module_name"), [("nitro", "cbor2"), ("tdx", "dcap_qvl")])
def test_missing_extra_error_gives_install_command(name, module_name, monkeypatch):
    files = get_files(AUTHORITIES[name])
    monkeypatch.setitem(sys.modules, module_name, None)
    with pytest.raises(AttestationError, match=r'pip install "\.\[enclave\]"'):
        verify_authority(AUTHORITIES[name], files)


def test_missing_or_oversized_report_file_is_rejected(tmp_path):
    for directory in (tmp_path, tmp_path / "absent"):
        with expect_failure("files"):
            verify(directory, **GENOA.policy_table)
    (tmp_path / "report.bin").write_bytes(bytes(2**20))
    with expect_failure("size"):
        verify(tmp_path, **GENOA.policy_table)


def test_parse_time_converts_to_utc_and_rejects_invalid_values():
    local_time = datetime(2026, 1, 1, 8, tzinfo=timezone(timedelta(hours=8)))
    values = (local_time, datetime(2026, 1, 1), "2026-01-01", "2026-01-01T00:00:00Z", 1767225600)
    assert {parse_time(value).isoformat() for value in values} == {"2026-01-01T00:00:00+00:00"}
    for invalid_value in ("soon", float("nan"), 1e30, []):
        with pytest.raises(InputError, match="not a valid time"):
            parse_time(invalid_value)
