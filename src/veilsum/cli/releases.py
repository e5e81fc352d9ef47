"""Commands that make and show releases: demo, run, query, find, show and budget."""

from pathlib import Path
from typing import Annotated, Literal

import typer

import veilsum
from veilsum.cli.models import save_declared_models
from veilsum.cli.options import (
    DeltaOption,
    EpsilonOption,
    FormatOption,
    KeyOption,
    NameOption,
    OutputFormat,
    RhoOption,
    StudyArgument,
    TableOption,
    TrustOption,
    UsingOption,
    WhereOption,
    WhyOption,
)
lazy from veilsum.analyses.registry import load_study_config
lazy from veilsum.cli import output
lazy from veilsum.cli.demo import run_demo
lazy from veilsum.ledger import Ledger
lazy from veilsum.study.backends import create_backend, open_site_ledger

app = typer.Typer()


@app.command("demo")
def start_demo(
    output_directory: Annotated[
        Path, typer.Option("--out", help="The directory to write; a number is appended if it exists.")
    ] = Path("veilsum-demo"),
    network: Annotated[
        bool, typer.Option("--network", help="Use separate processes and TLS on loopback.")
    ] = False,
    console: Annotated[
        bool,
        typer.Option(
            "--console", help="Leave the deployment running, with a request to decide in a browser."
        ),
    ] = False,
) -> None:
    """Run a five-site study on real data: statistics, a model and a report."""
    run_demo(output_directory, network, console)


@app.command("run")
def run_study(
    study_path: StudyArgument, key: KeyOption = None, output_format: FormatOption = OutputFormat.table
) -> None:
    """Make every declared release that is not yet made, and show all results."""
    with output.show_release_progress() as progress:
        study = veilsum.Study.load(study_path, key=key, progress=progress)
        results = output.run_and_print_releases(study, output_format)
    save_declared_models(study_path, study.name, results)


@app.command("query")
def run_query(
    study_path: StudyArgument,
    sql: Annotated[str, typer.Argument(metavar="SQL", help="SELECT … FROM data …")],
    epsilon: EpsilonOption = None,
    delta: DeltaOption = "0",
    rho: RhoOption = None,
    interval: Annotated[
        Literal["noise", "total"], typer.Option(help="With total, intervals also allow for sampling error.")
    ] = "noise",
    using: UsingOption = None,
    trust: TrustOption = None,
    name: NameOption = None,
    why: WhyOption = "",
    key: KeyOption = None,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Make one release from a SQL query."""
    with output.show_release_progress() as progress:
        study = veilsum.Study.load(study_path, key=key, progress=progress)
        result = study.query(
            sql,
            epsilon,
            delta,
            rho=rho,
            interval=interval,
            using=using or (),
            trust=trust,
            name=name,
            why=why,
        )
    output.print_result(result, output_format)
    output.print_remaining_budget(study)


@app.command("find")
def find_bounds(
    study_path: StudyArgument,
    what: Annotated[str, typer.Argument(metavar="WHAT", help="range, max_rows, max_groups or max_total.")],
    column: Annotated[str | None, typer.Argument(metavar="[COLUMN]", help="For all but max_rows.")] = None,
    epsilon: EpsilonOption = None,
    delta: DeltaOption = "0",
    rho: RhoOption = None,
    where: WhereOption = None,
    using: UsingOption = None,
    trust: TrustOption = None,
    table: TableOption = None,
    name: NameOption = None,
    why: WhyOption = "",
    key: KeyOption = None,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Release a column's clamping bounds or a contribution bound, for later releases to use."""
    with output.show_release_progress() as progress:
        study = veilsum.Study.load(study_path, key=key, progress=progress)
        result = study.find(
            what,
            column,
            epsilon=epsilon,
            delta=delta,
            rho=rho,
            where=where,
            using=using or (),
            trust=trust,
            table=table,
            name=name,
            why=why,
        )
    output.print_result(result, output_format)
    output.print_remaining_budget(study)


@app.command("show")
def show_result(
    study_path: StudyArgument,
    release: Annotated[
        str, typer.Argument(metavar="RELEASE", help="Its number in `veilsum budget`, or its name.")
    ],
    key: KeyOption = None,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Print a stored result, at no cost."""
    output.print_result(veilsum.Study.load(study_path, key=key).result(release), output_format)


@app.command("budget")
def show_budget(
    study_path: StudyArgument,
    site: Annotated[
        str | None, typer.Option(metavar="NAME", help="Read this site's own ledger instead.")
    ] = None,
    key: KeyOption = None,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Show the total, spent and remaining budget, and each charge."""
    config = load_study_config(study_path)
    ledger = create_backend(config, key=key) if site is None else open_site_ledger(config, site)
    output.print_budget(config, ledger.get_spent(), ledger.list_entries(), output_format)
    if history := Ledger.from_config(config, site).read_history().describe(config.budget):
        output.print_message(history)
