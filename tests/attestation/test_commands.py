"""The `veilsum attest` commands, run against this directory's mock devices and vendors."""

import csv
import json

import pytest
from typer.testing import CliRunner

from tests.attestation.authority import AUTHORITIES, GENOA, REPORT_DATA
from veilsum.attestation.evidence import write_evidence_files
from veilsum.cli.attest import app
from veilsum.errors import AttestationError, InputError


def run_attest(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize("name", ["turin", "tdx", "sgx", "nitro"])
def test_report_fetch_and_verify(name, install_device, vendor_server, tmp_path):
    authority = AUTHORITIES[name]
    directory = tmp_path / "evidence"
    install_device(authority)
    result = run_attest(
        "report", directory, "--platform", authority.platform, "--report-data", REPORT_DATA.hex()
    )
    assert result.stdout == authority.measurement + "\n"

    if name != "nitro":
        vendor_server.publish_endorsements(authority)
        result = run_attest("fetch", directory, "--platform", authority.platform, "--url", vendor_server.url)
        assert "expires" in result.stdout

    study_path = tmp_path / "study.toml"
    study_path.write_text(f'{authority.toml}key = "an identity"\n')
    arguments = ("verify", directory, "--study", study_path)
    result = run_attest(*arguments, "--report-data", REPORT_DATA.hex(), "--format", "json")
    claims = json.loads(result.stdout)
    assert (claims["measurement"], claims["report_data"]) == (authority.measurement, REPORT_DATA.hex())
    assert (result.exit_code, result.stderr) == (0, "Verified.\n")
    with pytest.raises(AttestationError, match="measurement check"):
        run_attest(*arguments, "--measurement", authority.with_changes(code="other").measurement)


def test_verify_reports_skipped_checks(pinned_roots, tmp_path):
    write_evidence_files(tmp_path, GENOA.get_evidence(REPORT_DATA).files)
    arguments = ("verify", tmp_path, "--platform", "sev-snp", "--measurement", GENOA.measurement)
    result = run_attest(*arguments)
    assert "{ bootloader = 10, tee = 2, snp = 23, microcode = 213 }" in result.stdout
    assert "may be a replay" in result.stderr
    assert "No minimum firmware levels" in result.stderr
    csv_lines = run_attest(*arguments, "--format", "csv").stdout.splitlines()
    assert next(csv.DictReader(csv_lines))["cpu"] == "genoa-17-1"
    with pytest.raises(AttestationError, match="date check"):
        run_attest(*arguments, "--at", "2099-01-01")


def test_status_option_accepts_additional_status(pinned_roots, tmp_path):
    authority = AUTHORITIES["sgx"].with_changes(status="OutOfDate")
    write_evidence_files(tmp_path, authority.get_evidence(REPORT_DATA).files)
    arguments = ("verify", tmp_path, "--platform", "sgx", "--measurement", authority.measurement)
    with pytest.raises(AttestationError, match="TCB status check"):
        run_attest(*arguments)
    assert "OutOfDate" in run_attest(*arguments, "--status", "OutOfDate").stdout


def test_verify_warns_about_simulated_evidence(tmp_path):
    run_attest("report", tmp_path, "--platform", "simulated")
    assert "proves nothing" in run_attest("verify", tmp_path, "--platform", "simulated").stderr


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("verify .", "Pass --platform or --study"),
        ("verify . --platform snp-sev", "There is no platform"),
        ("verify . --platform simulated --report-data xyz", "hexadecimal"),
        ("verify . --study absent.toml", "cannot be opened"),
        ("verify . --study empty.toml", r"no \[enclave\] table"),
        ("report . --platform simulated --report-data 00", "exactly 64 bytes"),
        ("report empty.toml --platform simulated", "cannot be written"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, expected_message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.toml").touch()
    with pytest.raises(InputError, match=expected_message):
        run_attest(*arguments.split())
