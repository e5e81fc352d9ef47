"""Commands that prepare and review a study without spending: init, check, plan, advise, audit and report."""

import itertools
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
lazy import msgspec

import veilsum
from veilsum.cli.options import (
    DelimiterOption,
    DeltaOption,
    EncodingOption,
    EpsilonOption,
    FormatOption,
    HeaderOption,
    KeyOption,
    OutputFormat,
    QuotingOption,
    RhoOption,
    RowsOption,
    SheetOption,
    SkipOption,
    StudyArgument,
    TrustOption,
    build_read_table,
)
from veilsum.errors import InputError
lazy from veilsum.analyses.registry import load_study_config
lazy from veilsum.cli import output
lazy from veilsum.config.schema import ReadOptions
lazy from veilsum.onboarding.template import render_template, write_template
lazy from veilsum.onboarding.validation import Diagnostic, check_study
lazy from veilsum.results.render import render_text
lazy from veilsum.results.table import ResultTable
lazy from veilsum.threats.preview import format_preview_sections

NOT_PRIVATE_WARNING = (
    "These figures are exact and NOT private. They are for the data's owner: do not share them."
)

_LEVEL_MARKS = {"note": "  ", "warning": "? ", "error": "! "}
_YES_NO = ("yes", "no")
# For each option of `advise`: its prompt, and its choices (none for a number).
_ADVISOR_QUESTIONS = {
    "protect": (
        "Protect the published results, the computation, or both?",
        ("results", "computation", "both"),
    ),
    "parties": ("How many sites or devices hold the data?", ()),
    "error": ("How much error is acceptable: 1.1, 1.5 or 10 times one table's?", ("low", "medium", "high")),
    "basics": ("Are TLS, key management and clean logs in place?", _YES_NO),
    "vendor": ("Is the hardware vendor trusted?", _YES_NO),
    "provable": ("Does a regulator want a provable bound?", _YES_NO),
}

AssumeOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KEY=VALUE",
        help="A rate (died=0.1), a share (sex.F=0.4), a mean (age=70, age.sd=9) or an effect (died~arm=0.8).",
    ),
]
DataOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Predict from these synthetic or public rows.")
]

app = typer.Typer()


@app.command("init")
def create_study_file(
    data: Annotated[str, typer.Argument(metavar="DATA", help="A file, or a pattern in quotes.")],
    output_path: Annotated[
        Path | None,
        typer.Option("--out", metavar="FILE", help="Write the study file here; never overwrites."),
    ] = None,
    header: HeaderOption = None,
    encoding: EncodingOption = "utf-8",
    delimiter: DelimiterOption = None,
    skip: SkipOption = None,
    sheet: SheetOption = None,
    quoting: QuotingOption = None,
) -> None:
    """Generate a study file from the data's header alone."""
    read_options = ReadOptions(
        **build_read_table(
            header=header, encoding=encoding, delimiter=delimiter, skip=skip, sheet=sheet, quoting=quoting
        )
    )
    if output_path is None:
        print(render_template(data, read_options), end="")
        return
    write_template(data, read_options, output_path)
    output.print_message(
        f"Wrote {output_path}. Choose its unit and budget, describe its columns, then run veilsum check on it."
    )


@app.command("check")
def check_data(
    study_path: StudyArgument,
    site: Annotated[str | None, typer.Option(metavar="NAME", help="Check only this site.")] = None,
    data: Annotated[
        str | None, typer.Option(metavar="FILE", help="The table to check, instead of the study's.")
    ] = None,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Show the data's owner what is unreadable, missing, undeclared, clipped or over a contribution bound.

    The output is exact and not private. Nothing is charged.
    """
    diagnostics = check_study(load_study_config(study_path), site, data)
    errors = [diagnostic for diagnostic in diagnostics if diagnostic.level == "error"]
    if output_format == OutputFormat.json:
        output.print_json(
            {"private": False, "usable": not errors, "findings": msgspec.to_builtins(diagnostics)}
        )
    elif output_format == OutputFormat.csv:
        output.print_csv(msgspec.to_builtins(diagnostics))
    else:
        _print_diagnostics(diagnostics)
    if output_format != OutputFormat.table:
        output.print_message(NOT_PRIVATE_WARNING)
    if errors:
        first_error = ": ".join(filter(None, [errors[0].site, errors[0].subject, errors[0].detail]))
        remainder = f" {len(errors) - 1} more are listed." if len(errors) > 1 else ""
        raise InputError(f"The study is not ready. {first_error}{remainder}")


@app.command("plan")
def preview_study(
    study_path: StudyArgument,
    rows: RowsOption = None,
    sql: Annotated[
        str | None,
        typer.Option("--sql", metavar="SQL", help="Preview this query instead of the declared releases."),
    ] = None,
    epsilon: EpsilonOption = None,
    delta: DeltaOption = "0",
    rho: RhoOption = None,
    trust: TrustOption = None,
    assume: AssumeOption = None,
    data: DataOption = None,
    max_ratio: Annotated[
        float,
        typer.Option(
            metavar="R", help="A release is starved if privacy widens its intervals more than this."
        ),
    ] = 2.0,
    target: Annotated[
        list[str] | None,
        typer.Option(metavar="[NAME=]MAE", help="Find the ε or the rows for this mean absolute error."),
    ] = None,
    sites: Annotated[
        int | None, typer.Option(metavar="N", help="Compare one table with N sites. Default: 5.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Plot the errors against ε, as PNG, SVG or PDF.")
    ] = None,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Show who is protected from whom, and the precision and power to expect. Spends nothing."""
    if output_format == OutputFormat.csv and rows is None and data is None:
        raise InputError("CSV holds the errors, which need --rows. For the threat model, use --format json.")
    preview = veilsum.threats.plan(
        study_path,
        rows,
        sql=sql,
        epsilon=epsilon,
        delta=delta,
        rho=rho,
        trust=trust,
        target=_parse_targets(target),
        sites=sites,
        assume=_parse_assumptions(assume or []),
        data=data,
        max_ratio=max_ratio,
    )
    if plot:
        preview.plot(plot)
        output.print_message(f"Wrote {plot}.")
    if output_format == OutputFormat.json:
        output.print_json(preview.to_dict())
    elif output_format == OutputFormat.csv:
        output.print_csv(preview.errors)
    else:
        _print_sections(format_preview_sections(preview))


def _build_advisor_option(name: str) -> Any:
    question, choices = _ADVISOR_QUESTIONS[name]
    return typer.Option(f"--{name}", metavar="|".join(choices) or "N", help=question)


@app.command("advise")
def recommend_trust_model(
    protect: Annotated[str | None, _build_advisor_option("protect")] = None,
    parties: Annotated[str | None, _build_advisor_option("parties")] = None,
    error: Annotated[str | None, _build_advisor_option("error")] = None,
    basics: Annotated[str | None, _build_advisor_option("basics")] = None,
    vendor: Annotated[str | None, _build_advisor_option("vendor")] = None,
    provable: Annotated[str | None, _build_advisor_option("provable")] = None,
    epsilon: Annotated[str, typer.Option("--epsilon", metavar="E", help="The intended budget.")] = "1",
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Recommend a trust model from six questions. Prompts for those that no option answers."""
    options = dict(zip(_ADVISOR_QUESTIONS, (protect, parties, error, basics, vendor, provable), strict=True))
    answers = {name: _parse_answer(name, text) for name, text in options.items() if text is not None}
    answers |= {name: _prompt_for_answer(name) for name in options if name not in answers}
    advice = veilsum.threats.advise(**answers, epsilon=epsilon)
    if output_format == OutputFormat.json:
        output.print_json(advice.to_dict())
    elif output_format == OutputFormat.csv:
        rows = [
            {"technique": name, "chosen": False, "why": reason} for name, reason in advice.ruled_out.items()
        ]
        rows.append({"technique": advice.model, "chosen": True, "why": " ".join(advice.reasons)})
        output.print_csv(rows)
    else:
        _print_sections(advice.format_sections())


@app.command("audit")
def audit_study(
    study_path: StudyArgument,
    confidence: Annotated[
        float, typer.Option(metavar="C", help="The probability that correct code passes the whole audit.")
    ] = 0.9999,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Test the study's privacy empirically, on synthetic rows. Reads no data and charges nothing.

    Exit status 1 means that a violation was found.
    """
    with output.show_progress() as progress:
        audit_report = veilsum.audit.run(study_path, confidence=confidence, progress=progress)
    if output_format == OutputFormat.json:
        output.print_json(audit_report.to_dict())
    elif output_format == OutputFormat.csv:
        output.print_csv(audit_report.rows)
        output.print_message(audit_report.summary)
    else:
        print(audit_report)
    if audit_report.faults:
        raise typer.Exit(1)
    if not audit_report.audited:
        raise typer.Exit(2)


@app.command("report")
def write_report(
    study_path: StudyArgument,
    output_path: Annotated[
        Path | None,
        typer.Option("--out", metavar="FILE", help="The file to write. Default: standard output."),
    ] = None,
    purpose: Annotated[str, typer.Option(metavar="TEXT", help="The purpose of the study.")] = "",
    rows: RowsOption = None,
    assume: AssumeOption = None,
    data: DataOption = None,
    site: Annotated[str | None, typer.Option(metavar="NAME", help="Report this site's own ledger.")] = None,
    key: KeyOption = None,
    requested_format: Annotated[
        str | None,
        typer.Option("--format", metavar="html|json", help="Default: html, or json for a .json file."),
    ] = None,
) -> None:
    """Write the ethics application or, once budget is spent, a report of what was released. Costs nothing."""
    output_format = veilsum.report.resolve_output_format(output_path, requested_format)
    assumptions = _parse_assumptions(assume or [])
    report = veilsum.report.build(
        study_path, purpose=purpose, rows=rows, assume=assumptions, data=data, site=site, key=key
    )
    if output_path is not None:
        report.save(output_path, output_format)
        output.print_message(f"Wrote {output_path}.")
    elif output_format == "json":
        output.print_json(report.to_dict())
    else:
        print(report.html(), end="")


def _print_diagnostics(diagnostics: Sequence[Diagnostic]) -> None:
    output.print_heading(NOT_PRIVATE_WARNING)
    for title, section in itertools.groupby(diagnostics, _get_section_title):
        output.print_heading(title, gap=True)
        rows = [row for diagnostic in section for row in _format_diagnostic(diagnostic)]
        table = ResultTable(
            ["  subject", "finding", "count", "share", "detail"], rows, numeric_columns=(2, 3)
        )
        print(render_text([table]), flush=True)


def _get_section_title(diagnostic: Diagnostic) -> str:
    if diagnostic.kind in ("release", "budget"):
        return "Releases"
    return f"Site {diagnostic.site}" if diagnostic.site else "Data"


def _format_diagnostic(diagnostic: Diagnostic) -> list[list[str]]:
    """Return a table row for `diagnostic`, and another for its fix if it has one."""
    count = "" if diagnostic.count is None else f"{diagnostic.count:,}"
    share = ""
    if diagnostic.share is not None:
        share = "<0.1%" if 0 < diagnostic.share < 0.001 else f"{diagnostic.share:.1%}"
    rows = [
        [
            _LEVEL_MARKS[diagnostic.level] + diagnostic.subject,
            diagnostic.kind,
            count,
            share,
            diagnostic.detail,
        ]
    ]
    if diagnostic.fix:
        rows.append(["", "", "", "", f"→ {diagnostic.fix}"])
    return rows


def _parse_targets(option_values: list[str] | None) -> float | dict[str, float] | None:
    """Parse the values of `--target` into one error for all estimates, or an error for each named estimate."""
    if not option_values:
        return None
    targets = {}
    for option_value in option_values:
        name, _, number = option_value.rpartition("=")
        try:
            targets[name] = float(number)
        except ValueError:
            raise InputError(
                "--target takes a number, or an estimate's name and a number, as in age=0.5."
            ) from None
    if "" in targets and len(option_values) > 1:
        raise InputError("Give one --target for all estimates, or name the estimate in each.")
    return targets.get("", targets)


def _parse_assumptions(option_values: list[str]) -> dict[str, float]:
    """Parse the values of `--assume`. Each is KEY=VALUE, or several of those separated by commas."""
    assumptions = {}
    for option_value in option_values:
        items = option_value.split(",")
        for item in items if all("=" in item for item in items) else [option_value]:
            key, _, number = item.rpartition("=")
            try:
                assumptions[key.strip()] = float(number[:-1]) / 100 if number.endswith("%") else float(number)
            except ValueError:
                key = ""
            if not key:
                raise InputError(f"--assume takes a key and a number, as in died=0.1, not {item!r:.60}.")
    return assumptions


def _print_sections(sections: Iterable[tuple[str, str]]) -> None:
    for index, (title, body) in enumerate(sections):
        output.print_heading(title, gap=index > 0)
        print(body)


def _prompt_for_answer(name: str) -> Any:
    question, choices = _ADVISOR_QUESTIONS[name]
    while True:
        print(question, f"[{'/'.join(choices) or 'a number'}] ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line:
            print(file=sys.stderr)
            raise InputError(f"That question has no answer. Type one, or give --{name}.")
        try:
            return _parse_answer(name, line)
        except InputError as error:
            if (
                not sys.stdin.isatty()
            ):  # Asking again would shift a script's later answers to the wrong questions.
                raise
            print(error, file=sys.stderr)


def _parse_answer(name: str, text: str) -> Any:
    """Parse the answer to the question `name`. A prefix of a choice selects it."""
    _, choices = _ADVISOR_QUESTIONS[name]
    answer = text.strip().lower().replace(",", "").replace("_", "")
    if not choices and answer.isdecimal() and len(answer) < 11 and int(answer):
        return int(answer)
    for choice in choices:
        if answer and choice.startswith(answer):
            return choice == "yes" if choices == _YES_NO else choice
    expected = " or ".join(choices) or "a whole number from 1"
    raise InputError(f"{name} cannot be {text.strip()!r:.40}. Answer {expected}.")
