"""The commands of a site's owner: requests and console. They run on the site's machine, beside its study file."""

import getpass
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from veilsum.cli.options import FormatOption, OutputFormat, StudyArgument
lazy from veilsum.analyses.registry import load_study_config
lazy from veilsum.cli import output
lazy from veilsum.console.server import serve_console
lazy from veilsum.results.base import cost_to_dict
lazy from veilsum.results.render import render_text
lazy from veilsum.results.table import Paragraph, ResultTable
lazy from veilsum.transport.request_store import QueuedRequest, RequestStore, open_request_store
lazy from veilsum.transport.request_summary import RequestImpact, compute_impact, format_question

SiteOption = Annotated[
    str, typer.Option("--site", metavar="NAME", help="The site that runs on this machine.")
]
RequestIdArgument = Annotated[str, typer.Argument(metavar="ID", help="Its id in `veilsum requests list`.")]

app = typer.Typer()
requests_app = typer.Typer(
    no_args_is_help=True, help="List, approve and decline a site's requests; show its audit log."
)
app.add_typer(requests_app, name="requests")


@requests_app.command("list")
def list_requests(
    study_path: StudyArgument,
    site_name: SiteOption,
    include_decided: Annotated[
        bool, typer.Option("--all", help="Include the requests that were decided.")
    ] = False,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Show the requests that await approval, oldest first."""
    config = load_study_config(study_path)
    store = open_request_store(config, site_name)
    requests = [
        request
        for request in store.list_requests(include_closed=include_decided)
        if include_decided or request.state == "pending"
    ]
    impacts = [compute_impact(config, store.ledger, request.summary) for request in requests]
    if output_format == OutputFormat.table:
        blocks = [
            Paragraph(_describe_request(request, impact))
            for request, impact in zip(requests, impacts, strict=True)
        ]
        print(render_text(blocks or [Paragraph(["No request awaits approval."])]))
        return
    records = [
        _build_request_record(request, impact) for request, impact in zip(requests, impacts, strict=True)
    ]
    if output_format == OutputFormat.json:
        output.print_json({"requests": records})
        return
    keys = ("id", "state", "received", "analyst", "name", "why")
    output.print_csv(
        [
            {key: record[key] for key in keys}
            | {"question": format_question(record["question"]), "columns": "; ".join(record["columns"])}
            | record["charge"]
            for record in records
        ]
    )


@requests_app.command("approve")
def approve_request(study_path: StudyArgument, request_id: RequestIdArgument, site_name: SiteOption) -> None:
    """Let one request run, once. It is charged when every site has approved it."""
    request = _open_store(study_path, site_name).decide_request(request_id, "approved", _describe_user())
    output.print_message(f"Request {request.id} of {request.summary.analyst} is approved.")


@requests_app.command("decline")
def decline_request(
    study_path: StudyArgument,
    request_id: RequestIdArgument,
    site_name: SiteOption,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="A message for the analyst.")] = "",
) -> None:
    """Refuse one request, or withdraw an approval that has not been charged."""
    request = _open_store(study_path, site_name).decide_request(
        request_id, "declined", _describe_user(), reason
    )
    output.print_message(f"Request {request.id} of {request.summary.analyst} is {request.state}.")


@requests_app.command("log")
def show_audit_log(
    study_path: StudyArgument, site_name: SiteOption, output_format: FormatOption = OutputFormat.table
) -> None:
    """Show the site's audit log: every request, with its analyst, question, time and outcome."""
    events = _open_store(study_path, site_name).list_events()[::-1]
    if output_format == OutputFormat.json:
        output.print_json({"events": [event.to_record() for event in events]})
    elif output_format == OutputFormat.csv:
        output.print_csv([event.to_record() for event in events])
    else:
        rows = [
            [
                f"{event.time:%Y-%m-%d %H:%M:%S}",
                event.analyst or "(unsigned)",
                event.outcome,
                event.name or "",
                _truncate_text(event.question),
                event.detail,
            ]
            for event in events
        ]
        print(
            render_text(
                [ResultTable(["time (UTC)", "analyst", "outcome", "name", "question", "detail"], rows)]
            )
        )


@app.command("console")
def run_console(
    study_path: StudyArgument,
    site_name: SiteOption,
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help="The port on loopback. Default: 8470, or any free one."),
    ] = None,
    is_token_replaced: Annotated[bool, typer.Option("--new-token", help="Invalidate earlier links.")] = False,
) -> None:
    """Serve a web page on which a site's owner decides requests and sees the budget, results and health."""
    serve_console(
        study_path, site_name, port, lambda url: print(url, flush=True), replace_token=is_token_replaced
    )


def _open_store(study_path: Path, site_name: str) -> RequestStore:
    return open_request_store(load_study_config(study_path), site_name)


def _describe_user() -> str:
    try:
        return f"By {getpass.getuser()}, on the command line."
    except OSError:
        return "On the command line."


def _truncate_text(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= output.MAX_REQUEST_WIDTH else text[: output.MAX_REQUEST_WIDTH - 1] + "…"


def _describe_request(request: QueuedRequest, impact: RequestImpact) -> list[str]:
    summary = request.summary
    fields = {
        "name": summary.name,
        "why": summary.why or "(not stated)",
        "question": format_question(summary.question),
        "tables": ", ".join(summary.tables),
        "columns": ", ".join(summary.columns) or "(none)",
    }
    if request.state in ("pending", "approved"):
        fields["cost"] = f"{impact.charge}. {impact.note}".strip()
        fields["left after"] = str(impact.remaining) if impact.fits_budget else "(the budget is too small)"
    heading = (
        f"{request.id}  {request.state}, from {summary.analyst}, {request.received_at:%Y-%m-%d %H:%M} UTC"
    )
    return [heading, *(f"  {label:<12}{text}" for label, text in fields.items() if text)]


def _build_request_record(request: QueuedRequest, impact: RequestImpact) -> dict[str, Any]:
    summary = request.summary
    return {
        "id": request.id,
        "state": request.state,
        "received": request.received_at.isoformat(),
        **{
            key: msgspec.to_builtins(getattr(summary, key))
            for key in (
                "analyst",
                "name",
                "why",
                "question",
                "columns",
                "bounds",
                "mechanism",
                "trust",
                "guarantee",
            )
        },
        "tables": summary.tables,
        "declared": summary.is_declared,
        **cost_to_dict(summary.cost),
        "charge": cost_to_dict(impact.charge),
        "remaining": cost_to_dict(impact.remaining),
        "note": impact.note,
    }
