"""Print results, budgets and progress as a table, JSON or CSV."""

import contextlib
import json
import re
import sys
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

import typer
lazy from rich.console import Console
lazy from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from veilsum.accounting.budget import PrivacyCost, format_decimal, parse_decimal
from veilsum.cli.options import OutputFormat
from veilsum.config.schema import StudyConfig
from veilsum.ledger import LedgerEntry
from veilsum.results.base import ReleaseResult, cost_to_dict, entry_to_dict, summarize_budget
from veilsum.results.render import escape_text, render_text, write_csv
from veilsum.results.table import Cell, ResultTable
lazy from veilsum.protocol.coordinator import ProgressCallback
lazy from veilsum.study import Study

MAX_REQUEST_WIDTH = 48

# Characters that a terminal would obey, apart from the ASCII controls that JSON escapes anyway.
_TERMINAL_CONTROLS = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def print_message(line: str) -> None:
    """Print `line` to standard error."""
    print(escape_text(line), file=sys.stderr)


def print_heading(line: str, gap: bool = False) -> None:
    """Print `line` in bold, after a blank line if `gap` is true."""
    if gap:
        print()
    typer.secho(escape_text(line), bold=True)


def print_json(value: object) -> None:
    """Print `value` as one line of JSON."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    print(_TERMINAL_CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text))


def print_csv(rows: Sequence[Mapping[str, Any]]) -> None:
    """Print `rows` as CSV, with a column for each key that occurs."""
    print_csv_table(ResultTable.from_records(rows))


def print_csv_table(table: ResultTable) -> None:
    """Print `table` as CSV."""
    write_csv(table, sys.stdout)


@contextlib.contextmanager
def show_progress() -> Generator[Callable[[str, int, int], None] | None]:
    """Yield a callback that takes a label and the completed and total steps, or None if there is no terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn())
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task("")

    def update_bar(label: str, completed_steps: int, total_steps: int) -> None:
        bar.update(task, description=escape_text(label), completed=completed_steps, total=total_steps)
        if completed_steps == total_steps:
            bar.stop()
        else:
            bar.start()

    try:
        yield update_bar
    finally:
        bar.stop()


@contextlib.contextmanager
def show_release_progress() -> Generator[ProgressCallback | None]:
    """Yield a `progress` argument for `Study.load` that shows a bar for each release."""
    with show_progress() as update_bar:
        if update_bar is None:
            yield None
        else:
            yield lambda release, completed, total: update_bar(release.name or "query", completed, total)


def print_result(result: ReleaseResult, output_format: OutputFormat) -> None:
    """Print one result. With CSV, its caption goes to standard error."""
    if output_format == OutputFormat.json:
        print_json(result.to_dict())
    elif output_format == OutputFormat.csv:
        print_csv_table(_build_csv_table(result))
        print_message(" ".join(result.caption()))
    else:
        print(result)


def run_and_print_releases(study: Study, output_format: OutputFormat) -> dict[str, ReleaseResult]:
    """Run the declared releases of `study`, and print their results. Each table is printed as soon as it is made."""
    results = {}
    for name, result in study.releases():
        results[name] = result
        if output_format == OutputFormat.table:
            print_heading(name)
            print(result, end="\n\n")
    if output_format == OutputFormat.json:
        print_json({"releases": {name: result.to_dict() for name, result in results.items()}})
    elif output_format == OutputFormat.csv:
        rows = []
        for name, result in results.items():
            table = _build_csv_table(result)
            header = list(map(str, table.header))
            rows += [{"release": name} | dict(zip(header, row, strict=True)) for row in table.rows]
        print_csv(rows)
        for name, result in results.items():
            print_message(f"{name}: {' '.join(result.caption())}")
    if not results:
        print_message("The study declares no releases. Add a [releases.NAME] table, or use veilsum query.")
    print_remaining_budget(study)
    return results


def print_remaining_budget(study: Study) -> None:
    """Print the remaining budget to standard error, after any pending output."""
    sys.stdout.flush()
    print_message(f"Budget left: {study.remaining}.")


def print_budget(
    config: StudyConfig, spent: PrivacyCost, entries: Sequence[LedgerEntry], output_format: OutputFormat
) -> None:
    """Print the total, spent and remaining budget, and the charge of each of `entries`."""
    totals = summarize_budget(config.budget, spent)
    amounts = {name: cost_to_dict(cost, include_rho=bool(config.budget.rho)) for name, cost in totals.items()}
    charges = [entry_to_dict(entry) for entry in entries]
    if output_format == OutputFormat.json:
        print_json(amounts | {"charges": charges})
    elif output_format == OutputFormat.csv:
        total_rows = [{"item": name} | cost for name, cost in amounts.items()]
        print_csv([*total_rows, *map(_build_charge_row, charges)])
    else:
        _print_budget_tables(config, totals, [_build_charge_row(charge) for charge in charges])


def _build_csv_table(result: ReleaseResult) -> ResultTable:
    columns = result.build_export_columns()
    if result.simulated:  # The file outlives the caption, and must not lose this warning.
        columns["simulated"] = [True] * len(result)
    return ResultTable.from_columns(columns)


def _print_budget_tables(
    config: StudyConfig, totals: Mapping[str, PrivacyCost], charge_rows: Sequence[Mapping[str, Any]]
) -> None:
    symbols = ["ε", "δ", "ρ"] if config.budget.rho else ["ε", "δ"]
    total_rows = []
    for name, cost in totals.items():
        amounts = (cost.epsilon, cost.delta, cost.rho)[: len(symbols)]
        total_rows.append([name, *map(format_decimal, amounts)])
    print(render_text([ResultTable([config.name, *symbols], total_rows, numeric_columns=(1, 2, 3))]))
    if config.trust.fallback_epsilon:
        fallback_epsilon = format_decimal(config.trust.fallback_epsilon)
        print(
            f"If the enclave is compromised, ε = {fallback_epsilon} holds instead. It is spent in proportion."
        )
    if charge_rows:
        table = ResultTable(
            header=["number", "date", "name", *symbols, "question", "why"],
            rows=[_format_charge_row(row) for row in charge_rows],
            numeric_columns=(0, *range(3, 3 + len(symbols))),
        )
        print(f"\n{render_text([table])}")


def _build_charge_row(charge: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten the JSON form of a charge into one CSV row."""
    request = charge["question"]
    request_text = request.get("sql") or "; ".join(f"{key} {value}" for key, value in request.items())
    copied_keys = ("epsilon", "delta", "number", "date", "name", "why", "mechanism", "rho", "simulated")
    return {
        "item": "charge" if charge["answer"] else "unfinished charge",
        **{key: charge[key] for key in copied_keys if key in charge},
        "question": " ".join(request_text.split()),
        "bounds": "; ".join(charge["bounds"]),
    }


def _format_charge_row(row: Mapping[str, Any]) -> list[Cell]:
    request_text = row["question"]
    if len(request_text) > MAX_REQUEST_WIDTH:
        request_text = request_text[: MAX_REQUEST_WIDTH - 1] + "…"
    name = row["name"] or ""
    if row["item"] != "charge":
        name += " (unfinished)"
    if "simulated" in row:
        name += " (simulated enclave)"
    amounts = [
        format_decimal(parse_decimal(key, row[key])) for key in ("epsilon", "delta", "rho") if key in row
    ]
    return [row["number"], row["date"][:10], name.strip(), *amounts, request_text, row["why"]]
