"""Arguments and options that several commands share."""

import csv
import enum
from pathlib import Path
from typing import Annotated, Any

import typer


class OutputFormat(enum.StrEnum):
    """The values of `--format`."""

    table = "table"
    json = "json"
    csv = "csv"


StudyArgument = Annotated[Path, typer.Argument(metavar="STUDY", help="The study file.")]
FormatOption = Annotated[
    OutputFormat, typer.Option("--format", help="The output format.", case_sensitive=False)
]
KeyOption = Annotated[
    Path | None,
    typer.Option("--key", metavar="FILE", help="Your key file in a deployment. Default: $VEILSUM_KEY."),
]
EpsilonOption = Annotated[str | None, typer.Option("--epsilon", metavar="E", help="The ε to spend.")]
DeltaOption = Annotated[
    str,
    typer.Option("--delta", metavar="D", help="The maximum δ to spend; used only if it improves accuracy."),
]
RhoOption = Annotated[
    str | None, typer.Option("--rho", metavar="R", help="The ρ to spend instead, if the budget is in ρ.")
]
NameOption = Annotated[
    str | None,
    typer.Option("--name", metavar="N", help="Name the release, so that repeating it costs nothing."),
]
WhyOption = Annotated[str, typer.Option("--why", help="The purpose of the release, recorded in the ledger.")]
UsingOption = Annotated[
    list[str] | None,
    typer.Option("--using", metavar="NAME", help="Apply the bounds from this `find` release."),
]
WhereOption = Annotated[
    str | None, typer.Option("--where", metavar="SQL", help="Use only the rows that match.")
]
TrustOption = Annotated[
    str | None, typer.Option("--trust", metavar="MODEL", help="A trust model instead of the study's.")
]
TableOption = Annotated[
    str | None,
    typer.Option("--table", metavar="NAME", help="An entry of [tables] instead of the main table."),
]
RowsOption = Annotated[
    int | None, typer.Option("--rows", metavar="N", help="The approximate number of rows, over all sites.")
]
QuotingOption = Annotated[
    bool | None,
    typer.Option("--quoting/--no-quoting", help="Whether quotes enclose cells in a delimited file."),
]
HeaderOption = Annotated[
    str | None, typer.Option("--header", metavar="NAME,NAME,…", help="The headers of a file that has none.")
]
EncodingOption = Annotated[
    str | None, typer.Option("--encoding", metavar="NAME", help="Such as gb18030, cp1252 or utf-16.")
]
DelimiterOption = Annotated[
    str | None, typer.Option("--delimiter", metavar="D", help='One character, or "whitespace".')
]
SkipOption = Annotated[
    int | None, typer.Option("--skip", metavar="N", min=0, help="Lines to ignore at the top.")
]
SheetOption = Annotated[
    str | None, typer.Option("--sheet", metavar="NAME", help="A sheet's name, or its number from 1.")
]
SkipFooterOption = Annotated[
    int | None, typer.Option("--skip-footer", metavar="N", min=0, help="Lines to ignore at the bottom.")
]
SkipAfterHeaderOption = Annotated[
    int | None,
    typer.Option("--skip-after-header", metavar="N", min=0, help="Lines to ignore below the header."),
]
SkipRowsOption = Annotated[
    list[str] | None,
    typer.Option("--skip-rows", metavar="LABEL", help="The label of rows to ignore. May be repeated."),
]
KeepRowsOption = Annotated[
    list[str] | None,
    typer.Option("--keep-rows", metavar="LABEL", help="The label of rows that are records. May be repeated."),
]
RowNamesOption = Annotated[
    bool, typer.Option("--row-names", help="Each row starts with a cell that has no header.")
]
TrailingDelimitersOption = Annotated[
    bool, typer.Option("--trailing-delimiters", help="Rows may end in extra empty cells.")
]


def build_read_table(*, header: str | None, sheet: str | None, **options: object) -> dict[str, Any]:
    """Return the [read] table that the command-line options describe, without those that are None."""
    if header is not None:
        options["header"] = tuple(name.strip() for row in csv.reader(header.splitlines()) for name in row)
    # Four or more digits, such as 2024, are a sheet's name.
    options["sheet"] = int(sheet) if sheet and sheet.isdecimal() and len(sheet) < 4 else sheet
    return {key: value for key, value in options.items() if value is not None}
