"""The commands that look after a study's ledgers: verify, backup, recover, reset and abandon."""

import datetime
import sys
from pathlib import Path
from typing import Annotated

import typer

from veilsum.cli.options import FormatOption, OutputFormat
from veilsum.errors import InputError
lazy from veilsum.cli import output
lazy from veilsum.config.requests import MAX_PURPOSE_LENGTH
lazy from veilsum.ledger import maintenance
lazy from veilsum.results.base import cost_to_dict
lazy from veilsum.results.render import escape_text
lazy from veilsum.study.maintenance import abandon_release, list_targets, recover_ledgers

app = typer.Typer(no_args_is_help=True, help="Verify, back up, recover or reset a study's ledgers.")

TargetArgument = Annotated[
    Path, typer.Argument(metavar="STUDY", help="The study file, or the ledger of a study that has none.")
]
SiteOption = Annotated[str | None, typer.Option("--site", metavar="NAME", help="Only this site's ledger.")]


@app.command("verify")
def verify_ledgers(
    study_path: TargetArgument, site: SiteOption = None, output_format: FormatOption = OutputFormat.table
) -> None:
    """Check that each ledger is intact, and is neither a copy nor behind the spending record."""
    summaries = []
    for target in list_targets(study_path, site):
        summaries.append(
            maintenance.verify_ledger(target.path, target.record if target.is_recorded else None)
        )
        if target.ledger:
            target.ledger.get_spent()  # raises if the study contradicts it
    rows = [
        {
            "ledger": summary.path.name,
            "format": summary.format_version,
            "charges": summary.charge_count,
            **cost_to_dict(summary.spent),
        }
        for summary in summaries
    ]
    if output_format == OutputFormat.csv:
        output.print_csv(rows)
    elif output_format == OutputFormat.json:
        details = [
            {
                "unfinished": summary.unfinished_numbers,
                "events": [event._asdict() for event in summary.events],
            }
            for summary in summaries
        ]
        output.print_json({"ledgers": [row | detail for row, detail in zip(rows, details, strict=True)]})
    else:
        for summary in summaries:
            _print_summary(summary)


@app.command("backup")
def back_up_ledgers(
    study_path: TargetArgument,
    output_directory: Annotated[
        Path | None,
        typer.Option(
            "--out", metavar="DIRECTORY", help="Default: NAME.ledger-backup-TIME beside the ledger."
        ),
    ] = None,
    site: SiteOption = None,
) -> None:
    """Write a verified copy of each ledger. This is safe while a release is running."""
    targets = [target for target in list_targets(study_path, site) if target.path.exists()]
    if not targets:
        raise InputError(f"{study_path} has no ledger here, so there is nothing to back up.")
    first_path = targets[0].path
    time = datetime.datetime.now(datetime.UTC)
    output_directory = output_directory or first_path.with_name(
        f"{first_path.name}-backup-{time:%Y%m%dT%H%M%S.%fZ}"
    )
    for target in targets:
        print(maintenance.back_up_ledger(target.path, output_directory))
    config = targets[0].record.config
    study_name = config.name if config else first_path.stem
    maintenance.back_up_directory(first_path.with_name(f"{study_name}.weights"), output_directory)


@app.command("recover")
def recover_study_ledgers(
    study_path: TargetArgument,
    site: SiteOption = None,
    key_path: Annotated[
        Path | None,
        typer.Option(
            "--key", metavar="FILE", help="A site's or analyst's key, to ask the running coordinator."
        ),
    ] = None,
) -> None:
    """Restore the charges and answers that a missing, damaged, old or copied ledger lacks."""
    targets = list_targets(study_path, site)
    for target, count in zip(targets, recover_ledgers(targets, key_path), strict=True):
        summary = maintenance.verify_ledger(target.path)
        spent = f"; {summary.spent} spent" if summary.format_version else ""
        print(f"{target.path.name}: recovered {count} {'entry' if count == 1 else 'entries'}{spent}.")
        if not target.is_recorded and key_path is None:
            output.print_message("A running coordinator also recovers from the sites when they connect.")
        if target.ledger:
            target.ledger.get_spent()  # raises if it is still behind


@app.command("reset")
def reset_ledgers(
    study_path: TargetArgument,
    site: SiteOption = None,
    why: Annotated[str, typer.Option("--why", help="The reason, which is recorded.")] = "",
    is_confirmed: Annotated[bool, typer.Option("--yes", help="Do not ask for confirmation.")] = False,
) -> None:
    """Start again with a full budget. Use this only for test data: it voids the guarantee for real people."""
    targets = list_targets(study_path, site)
    if len(why) > MAX_PURPOSE_LENGTH:
        raise InputError(f"--why must be text of at most {MAX_PURPOSE_LENGTH:,} characters.")
    if sys.stdin.isatty() and not is_confirmed:
        typer.confirm(
            "A reset forgets what was released about the people in the data. Is it test data?", abort=True
        )
    for target in targets:
        archive_path = maintenance.reset_ledger(target.record, why.encode(errors="replace").decode())
        kept = f" The old one is kept as {archive_path.name}." if archive_path else ""
        print(f"{target.path.name}: reset, and the reset is recorded.{kept}")


@app.command("abandon")
def abandon_unfinished_release(
    study_path: TargetArgument,
    number: Annotated[int, typer.Argument(metavar="NUMBER", help="Its number in `veilsum budget`.")],
    site: SiteOption = None,
) -> None:
    """Give up a release that cannot be resumed. Its charge stands, and asking again is a new release."""
    target = list_targets(study_path, site)[0]
    abandon_release(target, number)
    print(f"{target.path.name}: release {number} is abandoned. Its charge stands.")


def _print_summary(summary: maintenance.LedgerSummary) -> None:
    if summary.format_version is None:
        print(f"{summary.path.name}: not written yet, and no spending is recorded for it.")
        return
    charges = f"{summary.charge_count:,} {'charge' if summary.charge_count == 1 else 'charges'}"
    print(f"{summary.path.name}: verified. {charges}; {summary.spent} spent.")
    if summary.unfinished_numbers:
        print(
            f"  Unfinished, and resumed by asking again: {', '.join(map(str, summary.unfinished_numbers))}."
        )
    for event in summary.events:
        print(f"  {event.date[:10]}: {escape_text(event.description)}")
