"""The command that releases synthetic data, or draws more rows from an earlier release."""

from pathlib import Path
from typing import Annotated

import typer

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
from veilsum.errors import InputError
lazy from veilsum.analyses.registry import load_study_config
lazy from veilsum.analyses.synthesis.result import TABLE_SUFFIXES, SyntheticData, check_output_path
lazy from veilsum.cli import output
lazy from veilsum.study import Study

app = typer.Typer()


@app.command("synthesize")
def synthesize_rows(
    study_path: StudyArgument,
    epsilon: EpsilonOption = None,
    delta: DeltaOption = "0",
    rho: RhoOption = None,
    output_path: Annotated[
        Path | None,
        typer.Option("--out", metavar="FILE", help="Write the rows to this .csv or .parquet file."),
    ] = None,
    report_path: Annotated[
        Path | None,
        typer.Option("--report", metavar="FILE", help="Write the quality report to this .html file."),
    ] = None,
    columns: Annotated[
        list[str] | None, typer.Option(metavar="A,B,…", help="Default: every column with a range or values.")
    ] = None,
    target: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Measure this column's relations more accurately.")
    ] = None,
    where: WhereOption = None,
    row_count: Annotated[
        int | None, typer.Option("--rows", metavar="N", min=1, help="Default: the noisy number of real rows.")
    ] = None,
    release: Annotated[
        str | None,
        typer.Option("--from", metavar="RELEASE", help="Draw from this earlier release, at no cost."),
    ] = None,
    sample_index: Annotated[
        int, typer.Option("--sample", metavar="N", min=0, max=2**32, help="Another number gives other rows.")
    ] = 0,
    using: UsingOption = None,
    trust: TrustOption = None,
    table: TableOption = None,
    name: NameOption = None,
    why: WhyOption = "",
    key: KeyOption = None,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Release a model of the table, write synthetic rows, and show their quality."""
    if output_path:
        _check_not_study_data(study_path, check_output_path(output_path, TABLE_SUFFIXES))
    if report_path:
        check_output_path(report_path, (".html",))
    if release is not None and any(
        (epsilon, delta != "0", rho, columns, target, where, using, trust, table, name, why)
    ):
        raise InputError("--from draws from an earlier release. Remove the options that define a new one.")
    column_names = [part.strip() for option_value in columns or () for part in option_value.split(",")]
    with output.show_release_progress() as progress:
        study = Study.load(study_path, key=key, progress=progress)
        if release is not None:
            result = study.result(release)
        else:
            result = study.synthesize(
                columns=column_names or None,
                target=target,
                where=where,
                epsilon=epsilon,
                delta=delta,
                rho=rho,
                using=using or (),
                trust=trust,
                table=table,
                name=name,
                why=why,
            )
    if not isinstance(result, SyntheticData):
        raise InputError(f"The release {release!r:.60} is not synthetic data. Use veilsum show.")
    output.print_result(result, output_format)
    output.print_remaining_budget(study)
    # This precedes writing, so that it is shown even if writing fails.
    output.print_message(
        f"To draw rows at no cost: veilsum synthesize STUDY --from {result.number} --out FILE"
    )
    if output_path:
        result.save(output_path, row_count, sample_index=sample_index)
        output.print_message(f"Wrote synthetic rows to {output_path}.")
    if report_path:
        result.save_report(report_path)
        output.print_message(f"Wrote the quality report to {report_path}.")


def _check_not_study_data(study_path: Path, output_path: Path) -> None:
    """Raise InputError if `output_path` would replace the study's real rows, or be loaded with them."""
    config = load_study_config(study_path)
    resolved_path = output_path.resolve()
    data_paths = [table.path for table in config.source.public_tables]
    for owner_source in (config.source, *(site.source for site in config.sites)):
        data_paths += [source.path for source in owner_source.list_private_sources() if source.path]
    for data_path in map(Path.resolve, data_paths):
        if resolved_path.is_relative_to(data_path) or resolved_path.full_match(data_path):
            raise InputError(
                f"--out {output_path} is part of the study's data ({data_path}). Choose another path."
            )
