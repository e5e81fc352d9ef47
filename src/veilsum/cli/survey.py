"""The `veilsum survey` commands. They exchange files, so that each role can run on its own machine."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, BinaryIO, Literal

import typer

from veilsum.cli.options import (
    DelimiterOption,
    FormatOption,
    HeaderOption,
    KeepRowsOption,
    OutputFormat,
    QuotingOption,
    RowNamesOption,
    SkipAfterHeaderOption,
    SkipFooterOption,
    SkipRowsOption,
    TrailingDelimitersOption,
    build_read_table,
)
from veilsum.errors import InputError
from veilsum.results.render import render_text
lazy from veilsum.cli import output
lazy from veilsum.config.schema import ReadOptions
lazy from veilsum.results.table import ResultTable, add_noise_columns
lazy from veilsum.survey import Device, Key, Survey
lazy from veilsum.survey.answer_files import read_answers
lazy from veilsum.survey.config import format_description
lazy from veilsum.survey.reports import describe_left_out

SurveyArgument = Annotated[Path, typer.Argument(metavar="SURVEY", help="The survey file.")]
ReportsArgument = Annotated[
    list[Path], typer.Argument(metavar="REPORTS...", help="Report files, or directories of them.")
]
OutputOption = Annotated[Path, typer.Option("--out", metavar="FILE", help="A new file for the reports.")]

app = typer.Typer(
    help="Survey devices that each hold one answer.", no_args_is_help=True, rich_markup_mode=None
)


@app.command("keygen")
def generate_key(
    key_path: Annotated[Path, typer.Argument(metavar="FILE", help="The file to write the private key to.")],
) -> None:
    """Generate a shuffler's or an analyser's key, and print its public key for the survey file."""
    print(Key.generate(key_path).public)


@app.command("plan")
def plan_survey(
    survey_path: SurveyArgument,
    output_path: Annotated[
        Path | None,
        typer.Option("--out", metavar="FILE", help="Write the survey with every default resolved."),
    ] = None,
) -> None:
    """Show a survey's randomiser and its privacy guarantee."""
    survey = Survey.load(survey_path)
    print(f"Devices answer by {survey.config.randomizer.name}.\n{survey.guarantee}")
    if output_path:
        with _create_output_file(output_path) as file:
            file.write(format_description(survey.config.description).encode())


@app.command("randomize")
def randomize_answers(
    survey_path: SurveyArgument,
    output_path: OutputOption,
    answers_path: Annotated[
        Path | None,
        typer.Argument(metavar="[ANSWERS]", help="A table with a header, and one row for each device."),
    ] = None,
    column_names: Annotated[
        list[str] | None, typer.Option("--column", metavar="NAME", help="A column of ANSWERS. Default: all.")
    ] = None,
    encoding: Annotated[
        str, typer.Option(metavar="NAME", help="The encoding of ANSWERS, such as cp1252 or utf-16.")
    ] = "utf-8",
    decimal: Annotated[Literal[".", ","] | None, typer.Option(help="The decimal mark of ANSWERS.")] = None,
    thousands: Annotated[
        Literal[".", ",", " ", "'"] | None,
        typer.Option(metavar="MARK", help="The thousands separator of ANSWERS."),
    ] = None,
    skip: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, help="The number of lines to skip at the top of ANSWERS."),
    ] = None,
    sheet: Annotated[
        str | None, typer.Option(metavar="NAME", help="The sheet of ANSWERS. Default: the first.")
    ] = None,
    quoting: QuotingOption = None,
    header: HeaderOption = None,
    delimiter: DelimiterOption = None,
    skip_footer: SkipFooterOption = None,
    skip_after_header: SkipAfterHeaderOption = None,
    skip_rows: SkipRowsOption = None,
    keep_rows: KeepRowsOption = None,
    row_names: RowNamesOption = False,
    trailing_delimiters: TrailingDelimitersOption = False,
    answer: Annotated[
        str | None, typer.Option(metavar="TEXT", help="This device's answer. Separate numbers with commas.")
    ] = None,
    ledger_path: Annotated[
        Path | None, typer.Option("--ledger", metavar="FILE", help="This device's ledger.")
    ] = None,
    budget: Annotated[str | None, typer.Option(metavar="E", help="This device's lifetime ε.")] = None,
    delta: Annotated[str, typer.Option(metavar="D", help="This device's lifetime δ.")] = "0",
    trusted_shufflers: Annotated[
        list[str] | None,
        typer.Option("--trust", metavar="KEY", help="The public key of a shuffler that this device trusts."),
    ] = None,
) -> None:
    """Create one device's report, or a report for each row of a file."""
    survey = _load_deployable_survey(survey_path)
    values = survey.config.description.values
    if answer is not None and ledger_path and budget and not (answers_path or column_names):
        device = Device(ledger_path, budget, delta, trusted_shufflers or ())
        with _create_output_file(output_path) as file:
            file.write(device.report(survey, answer if values else answer.split(","), strict=True))
        output.print_message(f"{survey.guarantee} Budget left: {device.remaining}.")
    elif answers_path and answer is None and not (ledger_path or budget or trusted_shufflers):
        read_table = build_read_table(
            header=header,
            sheet=None,
            encoding=encoding,
            delimiter=delimiter,
            decimal=decimal,
            thousands=thousands,
            skip=skip,
            skip_footer=skip_footer,
            skip_after_header=skip_after_header,
            skip_rows=tuple(skip_rows or ()),
            keep_rows=tuple(keep_rows or ()),
            row_names=row_names,
            trailing_delimiters=trailing_delimiters,
            quoting=quoting,
        )
        read_options = ReadOptions(sheet=sheet, **read_table)
        with _create_output_file(output_path) as file:
            reports = survey.randomize(read_answers(answers_path, column_names or (), read_options, values))
            file.write(bytes(reports))
        output.print_message(
            f"Created {len(reports):,} reports. {survey.guarantee} No ledger was charged: each run spends ε again."
        )
    else:
        raise InputError(
            "Pass either a file of ANSWERS, or one device's --answer with its --ledger and --budget."
        )


@app.command("shuffle")
def shuffle_reports(
    survey_path: SurveyArgument,
    report_paths: ReportsArgument,
    output_path: OutputOption,
    key_path: Annotated[Path, typer.Option("--key", metavar="FILE", help="The shuffler's key.")],
) -> None:
    """Write one batch in a random order, with nothing that links a report to its sender."""
    survey = _load_deployable_survey(survey_path)
    with _create_output_file(output_path) as file:
        batch = survey.shuffle(_read_report_files(report_paths), Key.load(key_path))
        file.write(bytes(batch))
    output.print_message(f"Shuffled {len(batch):,} reports. {describe_left_out(batch.left_out)}".strip())


@app.command("estimate")
def print_estimate(
    survey_path: SurveyArgument,
    report_paths: ReportsArgument,
    key_path: Annotated[
        Path | None, typer.Option("--key", metavar="FILE", help="The analyser's key, if the survey has one.")
    ] = None,
    consistent: Annotated[
        bool, typer.Option("--consistent", help="Keep counts non-negative, and means within their bounds.")
    ] = False,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Estimate counts or means from reports."""
    survey = _load_deployable_survey(survey_path)
    key = Key.load(key_path) if key_path else None
    estimate = survey.estimate(_read_report_files(report_paths), key, consistent=consistent)
    if output_format == OutputFormat.json:
        output.print_json(estimate.to_dict())
    elif output_format == OutputFormat.csv:
        output.print_csv_table(
            ResultTable.from_columns(add_noise_columns(estimate.columns, estimate.mostly_noise))
        )
        output.print_message(" ".join(estimate.caption()))
    else:
        print(render_text(estimate.build_blocks()))


def _load_deployable_survey(path: Path) -> Survey:
    """Load the survey at `path`, and reject it if it is a dry run."""
    survey = Survey.load(path)
    if survey.config.is_dry_run:
        raise InputError(
            f"{path.name} is shuffled, so its reports must be encrypted. Set shuffler and analyser, each to a public "
            "key that `veilsum survey keygen` prints."
        )
    return survey


@contextlib.contextmanager
def _create_output_file(path: Path) -> Iterator[BinaryIO]:
    """Yield a new file at `path`, and delete it if the block fails.

    The file is created before the work, because a shuffle cannot be repeated.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("xb")
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Name a new file.") from None
    try:
        with file:
            yield file
    except BaseException as error:
        path.unlink()
        if isinstance(error, OSError):
            raise InputError(f"{path} cannot be written: {error.strerror}.") from None
        raise


def _read_report_files(paths: list[Path]) -> Iterator[bytes]:
    """Yield the content of each file in `paths`, and of each file directly inside a directory in `paths`."""
    try:
        for path in paths:
            file_paths = filter(Path.is_file, sorted(path.iterdir())) if path.is_dir() else [path]
            for file_path in file_paths:
                yield file_path.read_bytes()
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}. Check its path.") from None
