"""The `veilsum attest` commands, which obtain and verify an enclave's attestation evidence."""

from pathlib import Path
from typing import Annotated, Any

import typer
lazy import msgspec

from veilsum.cli.options import FormatOption, OutputFormat
from veilsum.errors import InputError, StudyError, suggest_name
lazy from veilsum.attestation.attester import request_evidence
lazy from veilsum.attestation.evidence import (
    ENDORSEMENT_FILES,
    REPORT_DATA_BYTES,
    Claims,
    write_evidence_files,
)
lazy from veilsum.attestation.vendors import fetch_collateral
lazy from veilsum.attestation.verifier import read_measurement, verify
lazy from veilsum.cli.output import print_csv, print_json, print_message
lazy from veilsum.config.enclave import PLATFORMS, Platform, parse_policy
lazy from veilsum.config.loader import read_study_file
lazy from veilsum.config.validation import error_context
lazy from veilsum.results.render import format_value

app = typer.Typer(help="Obtain and verify evidence of the code that an enclave runs.", no_args_is_help=True)

_PLATFORM_OPTION = typer.Option("--platform", metavar="NAME", help="sev-snp, tdx, sgx, nitro or simulated.")
DirectoryArgument = Annotated[Path, typer.Argument(metavar="DIRECTORY", help="The evidence directory.")]
ReportDataOption = Annotated[
    str | None, typer.Option(metavar="HEX", help="The 64 bytes of report data that the evidence binds.")
]


@app.command("verify")
def verify_directory(
    directory: DirectoryArgument,
    platform: Annotated[str | None, _PLATFORM_OPTION] = None,
    measurements: Annotated[
        list[str] | None,
        typer.Option(
            "--measurement", "--measurements", metavar="HEX", help="An allowed measurement. May be repeated."
        ),
    ] = None,
    study: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Read the policy from this study file. Other options override it."),
    ] = None,
    statuses: Annotated[
        list[str] | None,
        typer.Option(
            "--status", metavar="NAME", help="TDX, SGX: also accept this TCB status. May be repeated."
        ),
    ] = None,
    min_tcb_evaluation: Annotated[
        int | None, typer.Option(metavar="N", help="TDX, SGX: the minimum TCB evaluation number.")
    ] = None,
    vmpl: Annotated[int | None, typer.Option(metavar="N", help="SEV-SNP: the highest VMPL allowed.")] = None,
    require_crl: Annotated[
        bool, typer.Option("--require-crl", help="SEV-SNP: reject evidence without a CRL.")
    ] = False,
    report_data: ReportDataOption = None,
    at: Annotated[
        str | None, typer.Option(metavar="TIME", help="The verification time, in ISO 8601. Default: now.")
    ] = None,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Verify an evidence directory against a policy, offline."""
    overrides = {
        "platform": platform,
        "measurements": measurements or None,
        "statuses": statuses or None,
        "min_tcb_evaluation": min_tcb_evaluation,
        "vmpl": vmpl,
        "require_crl": require_crl or None,
    }
    policy_table = _read_enclave_table(study) if study else {}
    policy_table |= {key: value for key, value in overrides.items() if value is not None}
    policy_table["platform"] = _parse_platform(policy_table.get("platform"))
    claims = verify(directory, at=at, report_data=_parse_report_data(report_data), **policy_table)
    _print_claims(claims, output_format)
    if claims.simulated:
        print_message("This evidence is simulated, so it proves nothing.")
        return
    print_message("Verified." if report_data else "Verified, but without --report-data it may be a replay.")
    if claims.tcb and not policy_table.get("tcb"):
        print_message("No minimum firmware levels were checked. Set tcb in a study file, and pass --study.")


@app.command("report")
def write_report(
    directory: DirectoryArgument,
    platform: Annotated[str, _PLATFORM_OPTION],
    report_data: ReportDataOption = None,
) -> None:
    """Inside the enclave: write its evidence to a directory, and print its measurement."""
    report_bytes = _parse_report_data(report_data)
    if report_bytes is None:
        report_bytes = bytes(REPORT_DATA_BYTES)
    evidence = request_evidence(_parse_platform(platform), report_bytes)
    write_evidence_files(directory, evidence.files)
    print(read_measurement(evidence))
    next_command = "fetch" if ENDORSEMENT_FILES[evidence.platform] else "verify"
    print_message(
        f"Wrote {', '.join(evidence.files)} to {directory}, unverified. Next: veilsum attest {next_command}."
    )


@app.command("fetch")
def fetch_endorsements(
    directory: DirectoryArgument,
    platform: Annotated[str, _PLATFORM_OPTION],
    url: Annotated[
        str | None,
        typer.Option("--url", metavar="URL", help="The URL of a mirror. Default: AMD's or Intel's service."),
    ] = None,
    cpu: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="milan, genoa or turin, if the report does not identify its CPU."),
    ] = None,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Download the vendor's certificates and collateral into an evidence directory."""
    _print_claims(fetch_collateral(directory, _parse_platform(platform), url, cpu), output_format)
    print_message(f"Saved in {directory}. Fetch again before it expires.")


def _parse_platform(name: object) -> Platform:
    for platform in PLATFORMS:
        if platform == name:
            return platform
    cause = "Pass --platform or --study" if name is None else f"There is no platform {name!r:.40}"
    raise InputError(f"{cause}. {suggest_name(str(name), PLATFORMS)}")


def _read_enclave_table(study_path: Path) -> dict[str, Any]:
    """Read and validate only the [enclave] table, so that the rest of the study file may be incomplete."""
    with error_context(str(study_path)):
        table = read_study_file(study_path).get("enclave")
    if not isinstance(table, dict):
        raise StudyError(f"{study_path} has no [enclave] table.")
    table.pop("key", None)
    with error_context(f"{study_path}, [enclave]"):
        parse_policy(table, deployed=False)
    return table


def _parse_report_data(hex_digits: str | None) -> bytes | None:
    try:
        return None if hex_digits is None else bytes.fromhex(hex_digits)
    except ValueError:
        raise InputError("--report-data must be 128 hexadecimal digits.") from None


def _print_claims(claims: Claims, output_format: OutputFormat) -> None:
    fields = msgspec.to_builtins(claims) | {"report_data": claims.report_data.hex()}
    if output_format == OutputFormat.json:
        print_json(fields)
        return
    fields |= fields.pop("details", {})
    if claims.tcb:  # in the syntax of a study file's tcb entry
        fields["tcb"] = "{ " + ", ".join(f"{name} = {level}" for name, level in claims.tcb.items()) + " }"
    if claims.advisories:
        fields["advisories"] = " ".join(claims.advisories)
    if output_format == OutputFormat.csv:
        print_csv([fields])
        return
    name_width = max(map(len, fields))
    for name, value in fields.items():
        print(f"{name:{name_width}}  {format_value(value)}")
