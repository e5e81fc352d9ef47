"""The commands that set up, run and monitor a deployment."""

import logging
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import typer

from veilsum.cli import approvals
from veilsum.cli.options import FormatOption, KeyOption, OutputFormat, StudyArgument
from veilsum.errors import BudgetExceeded, InputError, PartyError
lazy from veilsum.analyses import registry
lazy from veilsum.cli import output
lazy from veilsum.config.schema import StudyConfig
lazy from veilsum.protocol.enclave import estimate_enclave_mebibytes
lazy from veilsum.results.base import cost_to_dict
lazy from veilsum.results.render import render_text
lazy from veilsum.results.table import Block, Paragraph, ResultTable
lazy from veilsum.transport import api, enrollment
lazy from veilsum.transport.client import AnalystClient
lazy from veilsum.transport.credentials import generate_coordinator_key, generate_identity_key
lazy from veilsum.transport.server import CoordinatorServer
lazy from veilsum.transport.worker import serve_enclave, serve_site

MAX_REPORTED_FINDINGS = 10

ListenOption = Annotated[
    str | None,
    typer.Option("--listen", metavar="HOST[:PORT]", help="The address to bind. Default: the study's url."),
]
DataOption = Annotated[str | None, typer.Option("--data", metavar="FILE|URL", help="This site's table.")]
MetricsOption = Annotated[
    str | None,
    typer.Option(
        "--metrics", metavar="[HOST:]PORT", help="Serve Prometheus metrics. The default host is loopback."
    ),
]

app = typer.Typer()
app.add_typer(approvals.app)


@app.command("host")
def host_deployment(
    study_path: StudyArgument,
    url: Annotated[
        str, typer.Option(metavar="https://HOST:PORT", help="Where the others reach this machine.")
    ],
    analyst_names: Annotated[
        list[str], typer.Option("--analyst", metavar="NAME", help="An analyst to invite. May be repeated.")
    ],
    output_directory: Annotated[
        Path, typer.Option("--out", metavar="DIRECTORY", help="Where to keep the coordinator's files.")
    ] = Path("veilsum-coordinator"),
    listen_address: ListenOption = None,
    metrics_address: MetricsOption = None,
) -> None:
    """Invite a study's sites and analysts, wait until all have joined, and run the coordinator."""
    _configure_logging()
    host = enrollment.EnrollmentHost(study_path, output_directory, url, analyst_names)
    if host.awaited_names:
        output.print_message(
            f"Send each party its own file from {host.invitation_directory}, privately. Each runs `veilsum join FILE`."
        )
    if host.wait_for_parties(listen_address):
        output.print_message(f"The deployment's study file is {host.study_path}. Make any later edit there.")
        print(f"Fingerprint: {enrollment.compute_fingerprint(host.study_path)}", flush=True)
        CoordinatorServer(host.study_path, host.key_path, None, listen_address, [host.route]).run(
            metrics_address
        )


@app.command("join")
def join_deployment(
    invitation_path: Annotated[
        Path, typer.Argument(metavar="INVITATION", help="The file from `veilsum host`.")
    ],
    data: DataOption = None,
    approval: Annotated[
        Literal["manual", "automatic"] | None,
        typer.Option(
            help="Whether a site's owner must approve each request. Default: as last time, or manual."
        ),
    ] = None,
    confirmed_fingerprint: Annotated[
        str | None,
        typer.Option(
            "--confirm", metavar="FINGERPRINT", help="The fingerprint that the other parties confirmed."
        ),
    ] = None,
    output_directory: Annotated[
        Path | None,
        typer.Option(
            "--out", metavar="DIRECTORY", help="Where to keep this party's files. Default: veilsum-NAME."
        ),
    ] = None,
    metrics_address: MetricsOption = None,
) -> None:
    """Generate a key, fetch the study file and confirm its fingerprint. A site then runs until stopped."""
    _configure_logging()
    invitation = enrollment.read_invitation(invitation_path)
    if (invitation.role == "site") != (data is not None):
        advice = "Pass --data with its table." if data is None else "Leave --data out."
        raise InputError(f"This invitation is for the {invitation.role} {invitation.name!r}. {advice}")
    directory = output_directory or Path(f"veilsum-{invitation.name}")
    study_path = directory / enrollment.STUDY_FILE_NAME
    key_path = directory / f"{invitation.name}.key"
    if not study_path.exists():
        try:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"{directory} cannot be created: {error.strerror}. Choose another with --out."
            ) from None
        unconfirmed_path = directory / enrollment.UNCONFIRMED_FILE_NAME
        config = enrollment.fetch_study_file(invitation, key_path, unconfirmed_path)
        _confirm_study_file(config, unconfirmed_path, confirmed_fingerprint)
        unconfirmed_path.rename(study_path)
    elif not (key_path.exists() and enrollment.matches_invitation(study_path, invitation)):
        raise InputError(
            f"{directory} holds another study, coordinator or party. Choose another directory with --out, or start "
            "the site in it with `veilsum site`."
        )

    if invitation.role == "site":
        command = ["veilsum", "console", str(study_path), "--site", invitation.name]
        output.print_message(f"To see and decide requests, run: {shlex.join(command)}")
        serve_site(study_path, key_path, data, approval, metrics_address, default_approval="manual")
    else:
        command = ["veilsum", "preflight" if invitation.role == "analyst" else "enclave", str(study_path)]
        output.print_message(f"You have joined. Next: {shlex.join([*command, '--key', str(key_path)])}")


@app.command("keygen")
def generate_key(
    key_path: Annotated[Path, typer.Argument(metavar="FILE", help="The file to write the private key to.")],
    for_coordinator: Annotated[
        bool, typer.Option("--coordinator", help="Generate a TLS key and a self-signed certificate.")
    ] = False,
) -> None:
    """Generate a private key, and print its public key for the study file."""
    print(generate_coordinator_key(key_path) if for_coordinator else generate_identity_key(key_path))


@app.command("coordinator")
def run_coordinator(
    study_path: StudyArgument,
    key_path: Annotated[Path, typer.Option("--key", metavar="FILE", help="The TLS key.")],
    certificate_path: Annotated[
        Path | None,
        typer.Option("--certificate", metavar="FILE", help="The key's chain from a certificate authority."),
    ] = None,
    listen_address: ListenOption = None,
    metrics_address: MetricsOption = None,
) -> None:
    """Run the coordinator of a deployment until stopped. It holds no data."""
    _configure_logging()
    CoordinatorServer(study_path, key_path, certificate_path, listen_address).run(metrics_address)


@app.command("site")
def run_site(
    study_path: StudyArgument,
    key_path: KeyOption = None,
    data: DataOption = None,
    approval: Annotated[
        Literal["manual", "automatic"] | None,
        typer.Option(
            help="Whether the owner must approve each request. Default: as last time, or automatic."
        ),
    ] = None,
    metrics_address: MetricsOption = None,
) -> None:
    """Run a site of a deployment until stopped. It makes only outbound connections."""
    _configure_logging()
    serve_site(study_path, key_path, data, approval, metrics_address)


@app.command("enclave")
def run_enclave(
    study_path: StudyArgument,
    key_path: KeyOption = None,
    evidence_directory: Annotated[
        Path | None,
        typer.Option(
            "--evidence",
            metavar="DIRECTORY",
            help="Certificates and collateral, from `veilsum attest fetch`.",
        ),
    ] = None,
    print_memory: Annotated[
        bool, typer.Option("--memory", help="Print the memory that the enclave needs, in MiB, and exit.")
    ] = False,
) -> None:
    """Run the enclave, which unmasks aggregates and adds their noise. It makes only outbound connections."""
    if print_memory:
        print(estimate_enclave_mebibytes(registry.load_study_config(study_path)))
        return
    _configure_logging()
    serve_enclave(registry.load_study_config(study_path), key_path, evidence_directory)


@app.command("status")
def show_status(
    study_path: StudyArgument, key_path: KeyOption = None, output_format: FormatOption = OutputFormat.table
) -> None:
    """Show the sites and the releases under way. Fail, with the reasons, if a release could not run now."""
    report = AnalystClient(registry.load_study_config(study_path), key_path).run_preflight(
        include_releases=False
    )
    status = report.status
    problems = [finding for finding in report.findings if finding.level != "ok"]
    failed_parties = {finding.party for finding in problems if finding.level == "error"}
    site_rows = [
        {
            "site": name,
            "online": site.online,
            "ready": site.online and name not in failed_parties,
            "silent_seconds": site.silent_seconds,
            "received_bytes": site.received_bytes,
        }
        for name, site in status.sites.items()
    ]
    if output_format == OutputFormat.json:
        output.print_json(
            {
                "ready": not failed_parties,
                "sites": site_rows,
                "waiting": len(status.pending_releases),
                "releases": [
                    {
                        "name": release.name,
                        "analyst": release.analyst,
                        **msgspec.to_builtins(release.progress),
                    }
                    for release in status.pending_releases
                ],
                "spent": cost_to_dict(status.spent),
                "problems": msgspec.to_builtins(problems),
            }
        )
    elif output_format == OutputFormat.csv:
        output.print_csv(site_rows)
    else:
        lines = [f"Releases under way: {len(status.pending_releases)}. Spent: {status.spent}."]
        lines += map(_describe_pending_release, status.pending_releases)
        lines += [
            f"Warning: {_describe_finding(finding)}" for finding in problems if finding.level == "warning"
        ]
        print(render_text([ResultTable.from_records(site_rows, significant_digits=4), Paragraph(lines)]))
    _raise_findings([finding for finding in problems if finding.level == "error"], "A release could not run.")


@app.command("preflight")
def run_preflight(
    study_path: StudyArgument, key_path: KeyOption = None, output_format: FormatOption = OutputFormat.table
) -> None:
    """Check every party's version, study file, ledger and data, and the declared releases. Nothing is charged."""
    report = AnalystClient(registry.load_study_config(study_path), key_path).run_preflight(
        include_releases=True
    )
    problems = [finding for finding in report.findings if finding.level != "ok"]
    if output_format == OutputFormat.json:
        output.print_json({"ready": not problems, "findings": msgspec.to_builtins(report.findings)})
    elif output_format == OutputFormat.csv:
        output.print_csv(msgspec.to_builtins(report.findings))
    else:
        blocks: list[Block] = [_build_preflight_table(report.findings)]
        if not problems:
            blocks.append(Paragraph(["Every party is ready. Nothing was charged."]))
        print(render_text(blocks))
    _raise_findings(problems, "The deployment is not ready. Nothing was charged.")


def _confirm_study_file(config: StudyConfig, path: Path, confirmed_fingerprint: str | None) -> None:
    """Raise InputError unless the user confirms that the other parties hold the file at `path`."""
    deployment = api.require_deployment(config)
    fingerprint = enrollment.compute_fingerprint(path)
    for line in (
        f"The study {config.name!r} has a budget of {config.budget} and the trust model {config.trust.model}.",
        f"Sites: {', '.join(site.name for site in config.sites)}. Analysts: {', '.join(deployment.analysts)}.",
        f"Read {path}. Then compare its fingerprint with every other party's, by telephone or in a meeting.",
    ):
        output.print_message(line)
    print(f"Fingerprint: {fingerprint}", flush=True)
    if confirmed_fingerprint is not None:
        if "".join(filter(str.isalnum, confirmed_fingerprint)).upper() != fingerprint.replace("-", ""):
            raise InputError(
                "The fingerprint differs from the one in --confirm. Check it for typing errors. If it still differs, "
                "the parties hold different study files or keys: do not continue."
            )
    elif not (sys.stdin.isatty() and typer.confirm("Does every party have this fingerprint?", err=True)):
        raise InputError(
            "The study file is not confirmed yet. Repeat this command with --confirm FINGERPRINT."
        )


def _build_preflight_table(findings: Sequence[api.Finding]) -> ResultTable:
    """Return a row for each party and a column for each check."""
    checks = ("connection", "version", "study file", "ledger", "data", "releases", "approval", "budget")
    cells_by_party: dict[str, dict[str, str]] = {}
    for finding in findings:
        cells = cells_by_party.setdefault(finding.party, {})
        if finding.level != "ok":
            cells[finding.check] = finding.level.upper()
        else:
            cells.setdefault(finding.check, finding.detail or "ok")
    rows = [[party, *(cells.get(check, "") for check in checks)] for party, cells in cells_by_party.items()]
    return ResultTable(["party", *checks[:-1], "budget left"], rows)


def _describe_pending_release(release: api.PendingRelease) -> str:
    progress = release.progress
    if progress.awaiting_approval:
        state = f"Waiting for approval at {api.format_site_names(progress.awaiting_approval)}."
    else:
        state = (
            progress.interruption or f"{progress.completed_steps} of {progress.step_count} steps are done."
        )
    return f"{release.name or 'A query'}, from {release.analyst}: {state}"


def _describe_finding(finding: api.Finding) -> str:
    party = (
        finding.party.strip("[]").capitalize() if finding.party.startswith("[") else f"Site {finding.party!r}"
    )
    return f"{party}: {finding.detail}"


def _raise_findings(findings: Sequence[api.Finding], summary: str) -> None:
    """Print `findings`, if there are any, and raise the error that selects the exit status."""
    if not findings:
        return
    sys.stdout.flush()
    if any(finding.check == "budget" and finding.party.startswith("[") for finding in findings):
        findings = [
            finding for finding in findings if finding.check != "budget" or finding.party.startswith("[")
        ]
    for finding in findings[:MAX_REPORTED_FINDINGS]:
        output.print_message(_describe_finding(finding))
    if len(findings) > MAX_REPORTED_FINDINGS:
        summary += f" --format json lists {len(findings) - MAX_REPORTED_FINDINGS} more problems."
    if all(finding.check == "budget" for finding in findings):
        raise BudgetExceeded(summary)
    raise PartyError(summary)


def _configure_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    logging.getLogger("veilsum").setLevel(logging.INFO)
