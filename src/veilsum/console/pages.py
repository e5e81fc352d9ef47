"""The console's pages. Each reads the study file, the ledger and the request database anew.

Templates escape every value, and show control and text-direction characters as escape sequences, so that an analyst's
text stays text. The pages have no script.
"""

import contextlib
import datetime
import importlib.resources
import io
import threading
from collections.abc import Sequence
from http import HTTPStatus
from typing import Any, NamedTuple

import jinja2
import msgspec
from markupsafe import Markup
from msgspec.structs import replace
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from veilsum.accounting import PrivacyCost
from veilsum.analyses import registry
from veilsum.config.requests import Release
from veilsum.config.schema import StudyConfig
from veilsum.console import wording
from veilsum.errors import Error, LedgerError, StudyError
from veilsum.ledger import LedgerEntry, ReleaseOutcome
from veilsum.onboarding.validation import check_study
from veilsum.results.render import HTML_NOISE_MARK, TEXT_NOISE_MARK, escape_text, render_html, write_csv
from veilsum.results.table import ResultTable
from veilsum.threats.warnings import INEFFECTIVE_EPSILON
from veilsum.transport import api, request_summary
from veilsum.transport.control import MAX_REASON_LENGTH
from veilsum.transport.reloading import StudyFile
from veilsum.transport.request_store import RequestStore

PAGE_SIZE = 50
MAX_CHART_STEPS = 400


class _ChartStep(NamedTuple):
    """A period between two charges. Each value is a percentage of the chart's width or height."""

    start: float
    width: float
    height: float


class _HealthCheck(NamedTuple):
    subject: str
    is_passed: bool
    text: str


class ConsolePages:
    """The request handlers of the pages under `base_path`. Starlette runs them in its thread pool."""

    def __init__(self, study_file: StudyFile, site_name: str, base_path: str, form_token: str) -> None:
        self._study_file = study_file
        self._site_name = site_name
        self._data_check_lock = threading.Lock()  # each check loads the whole table
        self._environment = jinja2.Environment(
            loader=jinja2.PackageLoader("veilsum.console"),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            finalize=_make_printable,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        self._environment.globals |= {
            "base_path": base_path,
            "form_token": form_token,
            "site_name": site_name,
            "study_name": study_file.config.name,
            "ineffective_epsilon": INEFFECTIVE_EPSILON,
            "max_reason_length": MAX_REASON_LENGTH,
        }
        self._environment.filters |= {
            "analysis": wording.describe_analysis,
            "argument": request_summary.format_argument,
            "column": lambda name: wording.describe_column(self._config, name),
            "delta_share": lambda cost: wording.describe_delta_share(cost, self._config.budget),
            "fraction": lambda cost: wording.compute_fraction(cost, self._config.budget),
            "outgoing_data": wording.describe_outgoing_data,
            "percent": wording.format_fraction,
            "question": lambda entry: request_summary.encode_question(
                Release(entry.charge.request_record.request)
            ),
            "time": wording.format_time,
        }

    def show_requests(self, request: Request) -> Response:
        store = self._store
        decided_id = request.query_params.get("decided")
        requests = store.list_requests()
        return self._render_page(
            "requests.html",
            pending=[queued for queued in requests if queued.state == "pending"],
            approved=[queued for queued in requests if queued.state == "approved"],
            impacts={
                queued.id: request_summary.compute_impact(self._config, store.ledger, queued.summary)
                for queued in requests
            },
            has_columns=bool(self._config.declarations.keys() - set(self._config.built_in_columns)),
            decided=store.get_request(decided_id) if decided_id else None,
            approval=store.get_approval_mode(),
            **self._read_budget(),
        )

    def decide_request(self, request_id: str, is_approved: bool, reason: str) -> str:
        """Record the owner's decision, and return the request's id."""
        if is_approved:
            return self._store.decide_request(request_id, "approved", "In the console.").id
        return self._store.decide_request(request_id, "declined", "In the console.", reason.strip()).id

    def show_budget(self, request: Request) -> Response:
        entries = self._store.ledger.list_entries()
        budget = self._config.budget.get_spendable()
        remaining_by_number = {}
        spent = PrivacyCost()
        for entry in entries:
            spent += entry.charge.budget_charge
            remaining_by_number[entry.number] = budget.subtract(spent)
        now = datetime.datetime.now(datetime.UTC)
        return self._render_page(
            "budget.html",
            chart_steps=_build_chart_steps(entries, remaining_by_number, budget, now),
            first_date=entries[0].date if entries else now,
            remaining_by_number=remaining_by_number,
            **_paginate(request, entries[::-1]),
            **self._read_budget(),
        )

    def show_results(self, request: Request) -> Response:
        return self._render_page(
            "results.html", **_paginate(request, self._store.ledger.list_entries()[::-1])
        )

    def show_result(self, request: Request) -> Response:
        number = request.path_params["number"]
        entries = self._store.ledger.list_entries(number - 1, 1) if number < 2**62 else []
        if not entries or entries[0].number != number:
            raise HTTPException(HTTPStatus.NOT_FOUND)
        (entry,) = entries
        tables = None
        notes: list[str] = []
        if entry.answer:
            # A site stores whatever the coordinator sent, and must still show the charge.
            with contextlib.suppress(msgspec.DecodeError, Error):
                result = registry.build_result(ReleaseOutcome(entry, replayed=False), self._config)
                tables = [
                    Markup(render_html([block]))
                    for block in [*result.build_blocks(), *result.build_detail_blocks()]
                ]
                # The last two lines of a caption give the cost, bounds and guarantee, which the page shows itself.
                notes = [
                    note.replace(f"marked {TEXT_NOISE_MARK}", f"marked {HTML_NOISE_MARK}")
                    for note in result.caption()[:-2]
                ]
        return self._render_page("result.html", entry=entry, tables=tables, notes=notes)

    def show_data_check(self, request: Request) -> Response:
        health = self._store.get_health()
        data = health.data if health else None
        with self._data_check_lock:
            diagnostics = check_study(replace(self._config, releases={}), self._site_name, data)
        diagnostics = [diagnostic for diagnostic in diagnostics if diagnostic.site]
        return self._render_page(
            "data.html",
            data=data,
            problems=[diagnostic for diagnostic in diagnostics if diagnostic.level != "note"],
            notes=[diagnostic for diagnostic in diagnostics if diagnostic.level == "note"],
        )

    def show_audit_log(self, request: Request) -> Response:
        page_number = _get_page_number(request)
        events = self._store.list_events(offset=(page_number - 1) * PAGE_SIZE, limit=PAGE_SIZE + 1)
        return self._render_page(
            "audit.html",
            items=events[:PAGE_SIZE],
            page_number=page_number,
            has_next_page=len(events) > PAGE_SIZE,
        )

    def export_audit_log(self, request: Request) -> Response:
        buffer = io.StringIO()
        write_csv(
            ResultTable.from_records([event.to_record() for event in self._store.list_events()[::-1]]), buffer
        )
        headers = {"content-disposition": 'attachment; filename="audit-log.csv"'}
        return Response(buffer.getvalue().encode("utf-8-sig"), headers=headers, media_type="text/csv")

    def show_health(self, request: Request) -> Response:
        store = self._store
        return self._render_page(
            "health.html",
            checks=[*self._check_health(store), self._check_ledger(store)],
            health=store.get_health(),
            approval=store.get_approval_mode(),
            config=self._config,
            deployment=api.require_deployment(self._config),
            study_path=self._study_file.path,
        )

    def get_style_sheet(self, request: Request) -> Response:
        style_sheet = (
            importlib.resources.files("veilsum.console").joinpath("templates/console.css").read_bytes()
        )
        return Response(style_sheet, media_type="text/css")

    def render_locked_page(self) -> str:
        """Return the page for a visitor without the token. It reveals nothing about the site."""
        return self._environment.get_template("locked.html").render()

    def render_error_page(self, message: str) -> str:
        return self._environment.get_template("error.html").render(
            message=message, pending_count=0, problem_count=0
        )

    @property
    def _config(self) -> StudyConfig:
        with contextlib.suppress(StudyError):  # the health page reports it
            self._study_file.get_current_config()
        return self._study_file.config

    @property
    def _store(self) -> RequestStore:
        return RequestStore(self._config, self._site_name)

    def _render_page(self, template_name: str, **values: Any) -> Response:
        store = self._store
        pending_count = 0
        with contextlib.suppress(LedgerError):  # the health page must open when the ledger is damaged
            pending_count = sum(request.state == "pending" for request in store.list_requests())
        problem_count = sum(not check.is_passed for check in self._check_health(store))
        template = self._environment.get_template(template_name)
        return HTMLResponse(
            template.render(pending_count=pending_count, problem_count=problem_count, **values)
        )

    def _read_budget(self) -> dict[str, PrivacyCost]:
        total = self._config.budget.get_spendable()
        spent = self._store.ledger.get_spent()
        return {"total": total, "spent": spent, "remaining": total.subtract(spent)}

    def _check_health(self, store: RequestStore) -> list[_HealthCheck]:
        checks = []
        health = store.get_health()
        if health is None or not store.is_site_running():
            text = "It is not running. Decisions made here take effect when it starts."
            checks.append(_HealthCheck("Site program", False, text))
        else:
            loaded_at = wording.format_time(health.data_loaded_at or health.started_at)
            checks += [
                _HealthCheck(
                    "Site program", True, f"Running since {wording.format_time(health.started_at)}."
                ),
                _HealthCheck("Coordinator", health.is_connected, health.connection_error or "Connected."),
                _HealthCheck("Data", not health.data_error, health.data_error or f"Loaded on {loaded_at}."),
            ]
        try:
            self._study_file.get_current_config()
        except StudyError as error:
            checks.append(_HealthCheck("Study file", False, str(error)))
        else:
            checks.append(_HealthCheck("Study file", True, "It is valid."))
        return checks

    def _check_ledger(self, store: RequestStore) -> _HealthCheck:
        try:
            store.ledger.check_writable()
        except Error as error:
            return _HealthCheck("Ledger", False, str(error))
        return _HealthCheck("Ledger", True, "It can record a charge.")


def _make_printable(value: object) -> object:
    if isinstance(value, Markup) or not isinstance(value, str):
        return value
    return "\n".join(map(escape_text, value.replace("\t", "  ").replace("\r\n", "\n").split("\n")))


def _get_page_number(request: Request) -> int:
    text = request.query_params.get("page", "1")
    if not (text.isascii() and text.isdecimal() and len(text) < 10 and int(text) >= 1):
        raise HTTPException(HTTPStatus.NOT_FOUND)
    return int(text)


def _paginate(request: Request, items: Sequence[object]) -> dict[str, Any]:
    page_number = _get_page_number(request)
    end = page_number * PAGE_SIZE
    return {
        "items": items[end - PAGE_SIZE : end],
        "page_number": page_number,
        "has_next_page": len(items) > end,
    }


def _build_chart_steps(
    entries: Sequence[LedgerEntry],
    remaining_by_number: dict[int, PrivacyCost],
    budget: PrivacyCost,
    now: datetime.datetime,
) -> list[_ChartStep]:
    """Return the budget that was left over time. The first twentieth of the width is the time before any charge."""
    if not entries:
        return []
    first_date = entries[0].date
    duration = max((now - first_date).total_seconds(), 1)
    heights_by_start = {0.0: 100.0}
    for entry in entries:
        fraction = min(max((entry.date - first_date).total_seconds() / duration, 0), 1)
        start = 5 + 94 * round(fraction * MAX_CHART_STEPS) / MAX_CHART_STEPS
        heights_by_start[start] = 100 * wording.compute_fraction(remaining_by_number[entry.number], budget)
    starts = sorted(heights_by_start)
    return [
        _ChartStep(start, end - start, heights_by_start[start])
        for start, end in zip(starts, [*starts[1:], 100], strict=True)
    ]
