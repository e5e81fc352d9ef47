"""The command that writes a study's released results as a manuscript."""

from pathlib import Path
from typing import Annotated

import typer

import veilsum
from veilsum.cli.options import KeyOption, StudyArgument
lazy from veilsum.cli import output

app = typer.Typer()


@app.command("manuscript")
def write_manuscript(
    study_path: StudyArgument,
    output_directory: Annotated[
        Path, typer.Option("--out", metavar="DIRECTORY", help="The directory to write to.")
    ],
    releases: Annotated[
        list[str] | None,
        typer.Option(
            "--release", metavar="NAME", help="Show this release; repeat it for several. Default: all."
        ),
    ] = None,
    site: Annotated[str | None, typer.Option(metavar="NAME", help="Read this site's own ledger.")] = None,
    key: KeyOption = None,
) -> None:
    """Write the released results as a Word file, with figures as SVG and PDF. Reads no data and costs nothing."""
    document_path, *figure_paths = veilsum.report.write_manuscript(
        study_path, output_directory, releases=releases or None, site=site, key=key
    )
    output.print_message(
        f"Wrote {document_path}{f' and {len(figure_paths)} figure files' if figure_paths else ''}."
    )
