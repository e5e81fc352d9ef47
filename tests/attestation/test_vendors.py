from urllib.parse import parse_qsl

import pytest

from tests.attestation.authority import AUTHORITIES, GENOA
from veilsum.attestation import AttestationError, fetch_collateral, verify
from veilsum.attestation.evidence import REPORT_FILES, write_evidence_files
from veilsum.errors import InputError

pytestmark = pytest.mark.usefixtures("pinned_roots")


def write_report(authority, directory):
    """Write only the files that the guest and its host supply."""
    files = authority.get_evidence(bytes(64)).files
    names = (REPORT_FILES[authority.platform], "vlek.der")
    write_evidence_files(directory, {name: files[name] for name in names if name in files})


@pytest.mark.parametrize("name", ["milan", "genoa", "turin", "vlek", "tdx", "sgx"])
def test_fetched_collateral_verifies_offline(name, vendor_server, tmp_path):
    authority = GENOA.with_changes(signer="vlek") if name == "vlek" else AUTHORITIES[name]
    write_report(authority, tmp_path)
    vendor_server.publish_endorsements(authority)
    claims = fetch_collateral(tmp_path, authority.platform)
    vendor_server.requested_paths.clear()
    assert verify(tmp_path, **authority.policy_table) == claims
    assert not vendor_server.requested_paths


def test_vcek_request_includes_turin_tcb_levels(vendor_server, tmp_path):
    write_report(AUTHORITIES["turin"], tmp_path)
    vendor_server.publish_endorsements(AUTHORITIES["turin"])
    fetch_collateral(tmp_path, "sev-snp", vendor_server.url + "/")
    path, query = vendor_server.requested_paths[0].split("?")
    assert path == "/vcek/v1/Turin/0102030405060708"
    assert dict(parse_qsl(query)) == {
        "fmcSPL": "4",
        "blSPL": "10",
        "teeSPL": "2",
        "snpSPL": "23",
        "ucodeSPL": "213",
    }


def test_version_2_report_requires_cpu_argument(vendor_server, tmp_path):
    write_report(GENOA.with_changes(version=2), tmp_path)
    vendor_server.publish_endorsements(GENOA)
    for cpu, expected_message in ((None, "--cpu"), ("genova", "Did you mean 'genoa'")):
        with pytest.raises(InputError, match=expected_message):
            fetch_collateral(tmp_path, "sev-snp", cpu=cpu)
    assert fetch_collateral(tmp_path, "sev-snp", cpu="genoa").cpu == "genoa"


@pytest.mark.parametrize("name", ["genoa", "tdx"])
def test_missing_or_forged_collateral_writes_nothing(name, vendor_server, tmp_path):
    authority = AUTHORITIES[name]
    write_report(authority, tmp_path)
    initial_paths = sorted(tmp_path.iterdir())
    with pytest.raises(AttestationError, match=r"status 404|returned no collateral"):
        fetch_collateral(tmp_path, authority.platform)
    vendor_server.publish_endorsements(authority.with_changes(forged_root=True))
    with pytest.raises(AttestationError, match=r"(root|chain) check"):
        fetch_collateral(tmp_path, authority.platform)
    assert sorted(tmp_path.iterdir()) == initial_paths


@pytest.mark.parametrize(
    ("status", "body_size", "expected_message"), [(429, 0, "wait a minute"), (200, 2**20, "sent more than")]
)
def test_rate_limit_and_oversized_response_are_reported(
    status, body_size, expected_message, vendor_server, tmp_path
):
    write_report(GENOA, tmp_path)
    vendor_server.publish_endorsements(GENOA)
    vendor_server.responses["/vcek/v1/Genoa/crl"] = (status, bytes(body_size), {})
    with pytest.raises(AttestationError, match=expected_message):
        fetch_collateral(tmp_path, "sev-snp")


@pytest.mark.parametrize("name", ["genoa", "tdx"])
def test_malformed_url_is_reported(name, tmp_path):
    write_report(AUTHORITIES[name], tmp_path)
    with pytest.raises(AttestationError, match="--url"):
        fetch_collateral(tmp_path, AUTHORITIES[name].platform, "/no/scheme")


def test_nitro_has_no_collateral_to_fetch(tmp_path):
    with pytest.raises(InputError, match="collateral to fetch"):
        fetch_collateral(tmp_path, "nitro")
