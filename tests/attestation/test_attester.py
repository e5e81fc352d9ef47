from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.attestation.authority import AUTHORITIES, GENOA, NITRO, REPORT_DATA, SGX, TDX
from tests.attestation.devices import build_certificate_table
from veilsum.attestation import AttestationError, Attester, verify_evidence
from veilsum.attestation.attester import request_evidence
from veilsum.attestation.evidence import write_evidence_files


def create_cached_attester(authority, directory):
    """Create an attester whose cache contains an old report and its endorsements."""
    write_evidence_files(directory / "cache", authority.get_evidence(bytes(64)).files)
    return Attester(authority.policy, directory / "cache")


@pytest.mark.parametrize("name", AUTHORITIES)
def test_fresh_report_is_combined_with_cached_endorsements(name, install_device, tmp_path, caplog):
    authority = AUTHORITIES[name]
    device = install_device(authority)
    evidence = create_cached_attester(authority, tmp_path).get_evidence(REPORT_DATA)
    assert verify_evidence(evidence, authority.policy, REPORT_DATA).report_data == REPORT_DATA
    assert not getattr(device, "entries", None)
    assert not caplog.records


@pytest.mark.parametrize("name", AUTHORITIES)
def test_missing_device_has_no_fallback(name, tmp_path):
    with pytest.raises(AttestationError, match=r"returned no .* report .* Run it"):
        create_cached_attester(AUTHORITIES[name], tmp_path).get_evidence(REPORT_DATA)


@pytest.mark.parametrize("name", ["genoa", "tdx"])
def test_empty_cache_error_suggests_fetch_command(name, install_device):
    install_device(AUTHORITIES[name])
    with pytest.raises(AttestationError, match=r"files check.*veilsum attest fetch"):
        Attester(AUTHORITIES[name].policy, None).get_evidence(REPORT_DATA)


@pytest.mark.parametrize("guid_attribute", ["bytes", "bytes_le"])
def test_host_certificates_suffice_without_cache(guid_attribute, install_device):
    table = build_certificate_table(GENOA.get_evidence(REPORT_DATA).files, guid_attribute)
    install_device(GENOA).certificate_table = table
    evidence = Attester(GENOA.policy, None).get_evidence(REPORT_DATA)
    assert set(evidence.files) == {"report.bin", "vcek.der", "ask.der", "ark.der"}


@pytest.mark.parametrize("stale_source", ["host", "cache"])
def test_firmware_update_needs_only_one_current_certificate(stale_source, install_device, tmp_path):
    updated = GENOA.with_changes(tcb={"snp": 24})
    host, cache = (GENOA, updated) if stale_source == "host" else (updated, GENOA)
    install_device(updated).certificate_table = build_certificate_table(host.get_evidence(REPORT_DATA).files)
    evidence = create_cached_attester(cache, tmp_path).get_evidence(REPORT_DATA)
    assert verify_evidence(evidence, GENOA.policy, REPORT_DATA).tcb["snp"] == 24


def test_guest_under_service_module_requests_its_own_vmpl(install_device, tmp_path):
    install_device(GENOA).min_privilege_level = 2
    evidence = create_cached_attester(GENOA, tmp_path).get_evidence(REPORT_DATA)
    with pytest.raises(AttestationError, match="requested at VMPL 2"):
        verify_evidence(evidence, GENOA.policy, REPORT_DATA)


def test_concurrent_writer_and_wrong_provider_are_rejected(install_device):
    device = install_device(TDX)
    device.has_concurrent_writer = True
    with pytest.raises(AttestationError, match="Another process"):
        request_evidence("tdx", REPORT_DATA)
    with pytest.raises(AttestationError, match="come from tdx_guest"):
        request_evidence("sev-snp", REPORT_DATA)
    assert not device.entries


def test_threads_do_not_swap_report_data_under_gramine(install_device, tmp_path):
    install_device(SGX)
    attester = create_cached_attester(SGX, tmp_path)
    requested = [bytes([index]) * 64 for index in range(8)]
    with ThreadPoolExecutor(8) as executor:
        results = list(executor.map(attester.get_evidence, requested))
    assert [verify_evidence(evidence, SGX.policy, None).report_data for evidence in results] == requested


def test_device_errors_are_reported(install_device):
    install_device(SGX).attestation_type = b"none"
    with pytest.raises(AttestationError, match="remote_attestation"):
        request_evidence("sgx", REPORT_DATA)
    install_device(NITRO).response_override = {"Error": "InternalError"}
    with pytest.raises(AttestationError, match="InternalError"):
        request_evidence("nitro", REPORT_DATA)


@pytest.mark.parametrize("name", ["genoa", "tdx"])
def test_expiry_warns_once_and_renewal_needs_no_restart(name, install_device, tmp_path, caplog):
    authority = AUTHORITIES[name]
    install_device(authority)
    attester = create_cached_attester(authority.with_changes(validity_days=6), tmp_path)
    attester.get_evidence(REPORT_DATA)
    attester.get_evidence(REPORT_DATA)
    (record,) = caplog.records
    assert record.levelname == "WARNING"
    assert "veilsum attest fetch" in record.message

    create_cached_attester(authority.with_changes(validity_days=-0.5), tmp_path)
    with pytest.raises(AttestationError, match="date check"):
        attester.get_evidence(REPORT_DATA)

    create_cached_attester(authority, tmp_path)
    claims = verify_evidence(attester.get_evidence(REPORT_DATA), authority.policy, REPORT_DATA)
    assert claims.report_data == REPORT_DATA
